"""`torch.gather` and its kin, with every index screened."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlbuffers.ops.debug import checked
from rlbuffers.ops.indexing.errors import Caller, OnBadIndex
from rlbuffers.ops.indexing.lookup import Read, can_fuse, lookup
from rlbuffers.ops.indexing.screening import check_index, divert, leaves_to_torch, with_spare


@checked("safe_gather")
def safe_gather(
    input: Tensor,
    dim: int,
    index: Tensor,
    *,
    sparse_grad: bool = False,
    out: Tensor | None = None,
    name: str = "safe_gather",
    on_bad_index: OnBadIndex = "raise",
) -> Tensor:
    """`torch.gather`. A bad index reads as zero, gets no gradient, and is reported by `name`."""
    caller = Caller(name, on_bad_index)
    check_index(caller, input, index)
    dim, size = _axis(name, input, dim)
    _check_fits(name, "input", input, index, but=dim)
    if can_fuse(input, index) and not sparse_grad and input.dim() == index.dim() > 0:
        for axis, length in enumerate(index.shape):
            if axis != dim and length != input.shape[axis]:
                input = input.narrow(axis, 0, length)
        return _into(out, lookup(input, index, Read(caller, dim, whole_slices=False)), name)
    if leaves_to_torch(caller, index, size):
        return _into(out, torch.gather(input, dim, index, sparse_grad=sparse_grad), name)
    safe = divert(caller, index, size)
    source = input if size else with_spare(input, dim)
    found = torch.gather(source, dim, safe.clamp(max=max(size - 1, 0)), sparse_grad=sparse_grad)
    return _into(out, found.masked_fill(safe == size, 0), name)


@checked("safe_index_select")
def safe_index_select(
    input: Tensor,
    dim: int,
    index: Tensor,
    *,
    out: Tensor | None = None,
    name: str = "safe_index_select",
    on_bad_index: OnBadIndex = "raise",
) -> Tensor:
    """`torch.index_select`. A bad index selects zeros, and is reported by `name`."""
    caller = Caller(name, on_bad_index)
    check_index(caller, input, index)
    dim, size = _axis(name, input, dim)
    if index.dim() > 1:
        raise ValueError(f"{name} needs a vector of indices, not shape {tuple(index.shape)}.")
    if can_fuse(input, index) and input.dim() and index.dim():
        return _into(out, lookup(input, index, Read(caller, dim, whole_slices=True)), name)
    if leaves_to_torch(caller, index, size):
        return _into(out, torch.index_select(input, dim, index), name)
    safe = divert(caller, index, size)
    source = input if size else with_spare(input, dim)
    found = torch.index_select(source, dim, safe.clamp(max=max(size - 1, 0)))
    along_dim = [safe.numel() if axis == dim else 1 for axis in range(input.dim())]
    return _into(out, found.masked_fill((safe == size).view(along_dim), 0), name)


@checked("safe_scatter")
def safe_scatter(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor | float | None = None,
    *,
    value: float | None = None,
    reduce: str | None = None,
    out: Tensor | None = None,
    name: str = "safe_scatter",
    on_bad_index: OnBadIndex = "raise",
) -> Tensor:
    """`torch.scatter`, of a tensor or a number. A bad index is skipped, and reported by `name`."""
    if (src is None) == (value is None):
        raise TypeError(f"{name} needs either src or value.")
    options = {} if reduce is None else {"reduce": reduce}
    written = value if src is None else src
    caller = Caller(name, on_bad_index)
    return _into(out, _write(torch.scatter, caller, input, dim, index, written, options), name)


@checked("safe_scatter_add")
def safe_scatter_add(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Tensor,
    *,
    out: Tensor | None = None,
    name: str = "safe_scatter_add",
    on_bad_index: OnBadIndex = "raise",
) -> Tensor:
    """`torch.scatter_add`. A bad index is skipped, and reported by `name`."""
    caller = Caller(name, on_bad_index)
    return _into(out, _write(torch.scatter_add, caller, input, dim, index, src, {}), name)


def _write(
    scatter: Callable[..., Tensor],
    caller: Caller,
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Any,
    options: dict[str, str],
) -> Tensor:
    check_index(caller, input, index)
    dim, size = _axis(caller.name, input, dim)
    _check_fits(caller.name, "input", input, index, but=dim)
    if isinstance(src, Tensor):
        _check_fits(caller.name, "src", src, index, but=None)
    if leaves_to_torch(caller, index, size):
        return scatter(input, dim, index, src, **options)
    safe = divert(caller, index, size)
    written = scatter(with_spare(torch.atleast_1d(input), dim), dim, safe, src, **options)
    return written.narrow(dim, 0, size).contiguous().view(input.shape)


def _axis(name: str, input: Tensor, dim: int) -> tuple[int, int]:
    """`dim` counted from the front, and its size. As in torch, a scalar is a vector of one."""
    shape = input.shape or (1,)
    if not -len(shape) <= dim < len(shape):
        raise IndexError(f"{name} got dim={dim} for a tensor of shape {tuple(input.shape)}.")
    return dim % len(shape), shape[dim]


def _check_fits(name: str, role: str, tensor: Tensor, index: Tensor, *, but: int | None) -> None:
    have = tensor.shape or (1,)
    need = index.shape or (1,)
    fits = len(have) == len(need)
    for axis in range(len(have)):
        fits = fits and (axis == but or need[axis] <= have[axis])
    if not fits and index.numel():
        where = "in any" if but is None else f"in any but dimension {but}"
        raise ValueError(
            f"{name} got indices of shape {tuple(index.shape)} for {role} of shape "
            f"{tuple(tensor.shape)}. They need as many dimensions, and may not be longer {where}."
        )


def _into(out: Tensor | None, result: Tensor, name: str) -> Tensor:
    if out is None:
        return result
    if out.dtype != result.dtype or out.device != result.device:
        raise ValueError(
            f"{name} gives {result.dtype} on {result.device}, "
            f"but out is {out.dtype} on {out.device}."
        )
    if out.shape != result.shape:
        out.resize_(result.shape)
    return out.copy_(result)
