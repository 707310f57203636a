"""Places values one after another in a block of bytes, and makes the views of them."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rlbuffers.ops.torch_internals import independent_view


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def pack(parts: Iterable[tuple[int, int]]) -> tuple[list[int], int]:
    """The offsets of `parts`, each a (size, alignment) in bytes, and the bytes they take in all."""
    offsets, end = [], 0
    for size, alignment in parts:
        offsets.append(round_up(end, alignment))
        end = offsets[-1] + size
    return offsets, end


class Place(NamedTuple):
    """Where a tensor lies in a block. The strides and the offset count elements of `dtype`."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def contiguous(cls, dtype: torch.dtype, shape: tuple[int, ...], byte: int) -> "Place":
        strides = tuple(math.prod(max(n, 1) for n in shape[i + 1 :]) for i in range(len(shape)))
        return cls(dtype, shape, strides, byte // dtype.itemsize)


def views_at(places: Sequence[Place], typed: dict[torch.dtype, Tensor]) -> list[Tensor]:
    """Unchecked views of the block `typed[torch.uint8]`, whose size every dtype's must divide.

    `typed` collects the block as each dtype, so a caller that keeps it saves that work next time.
    Each view has a version counter of its own, so autograd keeps them apart.
    """
    views = []
    for dtype, shape, strides, offset in places:
        if dtype not in typed:
            typed[dtype] = typed[torch.uint8].view(dtype)
        views.append(independent_view(typed[dtype], shape, strides, offset))
    return views
