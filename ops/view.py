"""Typed views of a block of bytes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def view_bytes(block: Tensor, dtype: torch.dtype, shape: Sequence[int], offset: int = 0) -> Tensor:
    """The bytes of `block` (1-D uint8) from `offset` on, as a contiguous tensor.

    The view copies nothing and keeps the block's memory alive.
    """
    size = math.prod(shape) * dtype.itemsize
    return block[offset : offset + size].view(dtype).view(tuple(shape))
