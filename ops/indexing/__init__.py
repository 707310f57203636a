"""Indexing in which a bad index is an ordinary exception, and never a device assert."""

from rlbuffers.ops.indexing.embedding import SafeEmbedding
from rlbuffers.ops.indexing.errors import BadIndexError
from rlbuffers.ops.indexing.functions import (
    safe_gather,
    safe_index_select,
    safe_scatter,
    safe_scatter_add,
)

__all__ = [
    "BadIndexError",
    "SafeEmbedding",
    "safe_gather",
    "safe_index_select",
    "safe_scatter",
    "safe_scatter_add",
]
