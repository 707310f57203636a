"""Saves and loads a buffer's settings and storage. docs/resuming.md has the format."""

from rlbuffers.replay.snapshot.file import Mismatch, Reader, arguments_for, as_array, write

__all__ = ["Mismatch", "Reader", "arguments_for", "as_array", "write"]
