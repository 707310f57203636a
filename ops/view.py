"""Typed views of a block of bytes."""

import math
import operator
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx.node import has_side_effect


def view_bytes(block: Tensor, dtype: torch.dtype, shape: Sequence[int], offset: int = 0) -> Tensor:
    """The bytes of `block` (1-D uint8, any device) from `offset` on, as a contiguous tensor.

    The view copies nothing and keeps the block's memory alive. A range outside the block, or an
    address that `dtype` cannot be read from, raises `ValueError` before anything is launched.
    """
    if not isinstance(block, Tensor):
        raise ValueError(f"block must be a 1-D uint8 tensor, but is a {type(block).__name__}.")
    if block.dtype != torch.uint8 or block.dim() != 1 or not block.is_contiguous():
        raise ValueError(
            f"block must be a contiguous 1-D uint8 tensor, but is {block.dtype} with shape "
            f"{tuple(block.shape)} and strides {block.stride()}."
        )
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"dtype must be a torch dtype such as torch.float32, but is {dtype!r}.")
    compiling = torch.compiler.is_compiling()
    if not compiling:
        try:
            shape = [operator.index(size) for size in shape]
            offset = operator.index(offset)
        except TypeError:
            raise ValueError(
                f"shape must be a sequence of integers and offset an integer, but they are "
                f"{shape!r} and {offset!r}."
            ) from None
    if any(size < 0 for size in shape):
        raise ValueError(f"shape {tuple(shape)} has a negative size.")
    end = offset + math.prod(shape) * dtype.itemsize
    if offset < 0 or end > block.numel():
        raise ValueError(
            f"{dtype} of shape {tuple(shape)} at offset {offset} needs bytes {offset} to {end}, "
            f"but the block has {block.numel()}."
        )
    if compiling:
        torch.ops.rlbuffers.require_aligned(block, offset, dtype.itemsize)
    else:
        _require_aligned(block, offset, dtype.itemsize)
    window = block[offset:end]
    if not compiling and window.storage_offset() % dtype.itemsize:
        # The address is aligned but the storage starts at an odd one, which `view` refuses.
        window = torch.from_dlpack(window)
    return window.view(dtype).view(tuple(shape))


def _require_aligned(block: Tensor, offset: int, itemsize: int) -> None:
    # `Tensor.view` looks at the offset alone, and a misaligned load kills the CUDA context.
    address = block.data_ptr() + offset
    if address % itemsize:
        raise ValueError(
            f"offset {offset} of this block is address {address:#x}, which is not aligned to the "
            f"{itemsize} bytes of the dtype. Move the offset, or clone the block."
        )


# Addresses do not exist while tracing, so compiled code checks them in an op of its own.
_library = torch.library.Library("rlbuffers", "FRAGMENT")
_library.define("require_aligned(Tensor block, SymInt offset, int itemsize) -> ()")
_library.impl("require_aligned", _require_aligned, "CompositeExplicitAutograd")
_library.impl("require_aligned", lambda block, offset, itemsize: None, "Meta")
has_side_effect(torch.ops.rlbuffers.require_aligned.default)
has_side_effect(torch.ops.rlbuffers.require_aligned)
