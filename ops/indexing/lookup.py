"""Reading through indices on a GPU, in as many kernels as torch's unchecked ops take."""

import functools
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlbuffers.ops.eager import is_plain
from rlbuffers.ops.indexing import screening
from rlbuffers.ops.indexing.errors import Caller
from rlbuffers.ops.torch_internals import direct_apply

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_DTYPES = frozenset((*_FLOATS, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64))


class Read(NamedTuple):
    """A gather along `dim`, or with `whole_slices` a selection. The rest is for tables."""

    caller: Caller
    dim: int
    whole_slices: bool
    padding_idx: int = -1
    scale_grad_by_freq: bool = False


def can_fuse(source: Tensor, index: Tensor) -> bool:
    return (
        is_plain(source, index)
        and screening.uses_kernel(index)
        and source.dtype in _DTYPES
        and source.layout == torch.strided
        and not source.is_neg()
        and index.numel() > 0
    )


def lookup(source: Tensor, index: Tensor, read: Read) -> Tensor:
    """Screens and reads in one launch. For a gather, the other dimensions must match `index`."""
    if source.requires_grad and torch.is_grad_enabled():
        return _apply_lookup(source, index, read)
    return _forward(source, index, read)[0]


def _forward(source: Tensor, index: Tensor, read: Read) -> tuple[Tensor, Tensor]:
    site = screening.site_for(read.caller, index)
    return _kernels().read(source, read.dim, index, site, read.whole_slices, read.padding_idx)


@functools.cache
def _kernels() -> ModuleType:
    """Loads Triton at first use, and spares later calls an import statement."""
    from rlbuffers.ops.indexing import kernels

    return kernels


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, index: Tensor, read: Read) -> Tensor:
        out, safe = _forward(source, index, read)
        ctx.save_for_backward(safe)
        ctx.read = read
        ctx.shape = source.shape
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (safe,) = ctx.saved_tensors
        read = ctx.read
        shape = list(ctx.shape)
        size = shape[read.dim]
        shape[read.dim] += 1
        if read.caller.is_table and grad.numel():
            total = torch.ops.aten.embedding_dense_backward.default(
                grad, safe, size + 1, size, read.scale_grad_by_freq
            )
        elif not grad.numel():
            total = grad.new_zeros(shape)
        elif read.whole_slices:
            total = grad.new_zeros(shape).index_add_(read.dim, safe, grad)
        else:
            total = grad.new_zeros(shape).scatter_add_(read.dim, safe, grad)
        return total.narrow(read.dim, 0, size), None, None


_apply_lookup = direct_apply(_Lookup)
