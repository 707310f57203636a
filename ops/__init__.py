"""Tensor operations and layers. This package knows torch, and nothing of replay."""

from rlbuffers.ops.conv import CudnnConv2d
from rlbuffers.ops.debug import debug_enabled, set_debug
from rlbuffers.ops.faults import check
from rlbuffers.ops.indexing import (
    BadIndexError,
    SafeEmbedding,
    safe_gather,
    safe_index_select,
    safe_scatter,
    safe_scatter_add,
)
from rlbuffers.ops.replace import replace_layers
from rlbuffers.ops.residual import AdaptiveMaxPool, ConvPool, ResidualBlock
from rlbuffers.ops.shift import random_shift
from rlbuffers.ops.view import view_bytes

__all__ = [
    "AdaptiveMaxPool",
    "BadIndexError",
    "ConvPool",
    "CudnnConv2d",
    "ResidualBlock",
    "SafeEmbedding",
    "check",
    "debug_enabled",
    "random_shift",
    "replace_layers",
    "safe_gather",
    "safe_index_select",
    "safe_scatter",
    "safe_scatter_add",
    "set_debug",
    "view_bytes",
]
