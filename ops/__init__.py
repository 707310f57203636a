"""Tensor operations and layers. This package knows torch, and nothing of replay."""

from rlbuffers.ops.view import view_bytes

__all__ = ["view_bytes"]
