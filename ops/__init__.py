"""Tensor operations and layers. This package knows torch, and nothing of replay."""

from rlbuffers.ops.debug import debug_enabled, set_debug
from rlbuffers.ops.view import view_bytes

__all__ = ["debug_enabled", "set_debug", "view_bytes"]
