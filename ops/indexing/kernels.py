"""One launch that screens indices and, if asked, reads through them."""

import functools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlbuffers.ops import faults
from rlbuffers.ops.fault_kernels import claim, report
from rlbuffers.ops.launch import Launcher

_BLOCK = 1024


@triton.jit
def _first_bad(
    index_ptr: tl.tensor, start: tl.tensor, count: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """The position of the first bad index of a block, or `count`."""
    at = start + tl.arange(0, BLOCK)
    value = tl.load(index_ptr + at, mask=at < count, other=0).to(tl.int64)
    return tl.min(tl.where((at < count) & ((value < 0) | (value >= size)), at, count), axis=0)


@triton.jit(do_not_specialize=["site", "count", "size", "spare", "screens", "rows", "length"])
def _index_kernel(
    index_ptr: tl.tensor,
    safe_ptr: tl.tensor,
    record_ptr: tl.tensor,
    source_ptr: tl.tensor,
    out_ptr: tl.tensor,
    site: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    spare: tl.tensor,
    screens: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    inner: tl.tensor,
    outer_stride: tl.tensor,
    size_stride: tl.tensor,
    inner_stride: tl.tensor,
    WHOLE_SLICES: tl.constexpr,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """safe = where(0 <= index < size, index, size), and out = source[:, index], or 0 if it is bad.

    The first `screens` programs screen the indices. The others each fill one tile of `out`.
    """
    program = tl.program_id(0).to(tl.int64)
    if program < screens:
        at = program * BLOCK + tl.arange(0, BLOCK)
        value = tl.load(index_ptr + at, mask=at < count, other=0).to(tl.int64)
        bad = (at < count) & ((value < 0) | (value >= size))
        tl.store(safe_ptr + at, tl.where(bad | (value == spare), size, value), mask=at < count)
        # Nested, because a kernel evaluates both sides of an `and`.
        if (tl.max(bad.to(tl.int32), axis=0) > 0) & (site != 0):  # noqa: SIM102
            if claim(record_ptr, site):
                # Any block may win the claim, so the winner looks for the first offender.
                start = tl.zeros((), tl.int64)
                first = _first_bad(index_ptr, start, count, size, BLOCK)
                while (first == count) & (start < program * BLOCK):
                    start += BLOCK
                    first = _first_bad(index_ptr, start, count, size, BLOCK)
                report(record_ptr, first, tl.load(index_ptr + first, mask=first < count), size)
    elif source_ptr is not None:
        across = tl.cdiv(inner, COLUMNS)
        tile = (program - screens).to(tl.int32)
        row = (tile // across).to(tl.int64) * (BLOCK // COLUMNS) + tl.arange(0, BLOCK // COLUMNS)
        column = (tile % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
        inside = (row < rows)[:, None] & (column < inner)[None, :]
        target = row[:, None] * inner + column[None, :]
        outer = row // length
        if WHOLE_SLICES:
            chosen = tl.load(index_ptr + (row - outer * length), mask=row < rows, other=0)[:, None]
        else:
            chosen = tl.load(index_ptr + target, mask=inside, other=0)
        wide = chosen.to(tl.int64)
        origin = outer[:, None] * outer_stride + wide * size_stride + column[None, :] * inner_stride
        found = tl.load(source_ptr + origin, mask=inside & (wide >= 0) & (wide < size), other=0)
        tl.store(out_ptr + target, found, mask=inside)


def screen(index: Tensor, size: int, site: faults.Site | None) -> Tensor:
    """A contiguous `index` as int64, with `size` in place of each bad index."""
    launch = _prepare(index.device, _form(index), size, -1)
    return _run(launch, index, site, None, None)


def read(
    source: Tensor,
    dim: int,
    index: Tensor,
    site: faults.Site | None,
    whole_slices: bool,
    spare: int,
) -> tuple[Tensor, Tensor]:
    """A gather or a selection along `dim`, with zeros for bad indices, and what `screen` gives.

    In the latter, the index `spare` counts as bad too.
    """
    index, form, strides = index.contiguous(), _form(source), None
    if not source.is_contiguous():
        source = source.reshape(_around(form[0], dim))
        form, strides = (form[0], *_form(source)[1:]), source.stride()
    size = form[0][dim]
    launch = _prepare(index.device, _form(index), size, spare, form, strides, dim, whole_slices)
    out = source.new_empty(launch.out_shape)
    return out, _run(launch, index, site, source, out)


_Form = tuple[torch.Size, torch.dtype, bool]  # the last is whether the address is aligned


def _form(tensor: Tensor) -> _Form:
    return tensor.shape, tensor.dtype, tensor.data_ptr() % 16 == 0


def _around(shape: torch.Size, dim: int) -> tuple[int, int, int]:
    return math.prod(shape[:dim]), shape[dim], math.prod(shape[dim + 1 :])


class _Launch(NamedTuple):
    launcher: Launcher
    programs: int
    scalars: tuple[int, ...]  # the kernel's arguments after `site`
    out_shape: tuple[int, ...]


@functools.lru_cache(maxsize=1024)
def _prepare(
    device: torch.device,
    index: _Form,
    size: int,
    spare: int,
    source: _Form | None = None,
    strides: tuple[int, ...] | None = None,
    dim: int = 0,
    whole_slices: bool = False,
) -> _Launch:
    """A launch for these arguments, which hold all that Triton compiles into the kernel.

    `strides` are those of the source as [outer, size, inner], or None if it is contiguous.
    """
    out_shape: tuple[int, ...] = index[0]
    count = math.prod(out_shape)
    screens = -(-count // _BLOCK)
    rows, length, inner, columns, tiles = 0, 1, 1, 1, 0
    if source is not None:
        shape = source[0]
        if whole_slices:
            out_shape = (*shape[:dim], *out_shape, *shape[dim + 1 :])
        if math.prod(out_shape):
            outer, _, inner = _around(shape, dim)
            rows = math.prod(out_shape) // inner
            length = rows // outer
            columns = min(1 << (inner - 1).bit_length(), 256)
            tiles = -(-rows // (_BLOCK // columns)) * -(-inner // columns)
    strides = strides or (size * inner, inner, 1)
    launcher = Launcher(
        _index_kernel, device, WHOLE_SLICES=whole_slices, BLOCK=_BLOCK, COLUMNS=columns
    )
    scalars = (count, size, spare, screens, rows, length, inner, *strides)
    return _Launch(launcher, screens + tiles, scalars, out_shape)


def _run(
    launch: _Launch,
    index: Tensor,
    site: faults.Site | None,
    source: Tensor | None,
    out: Tensor | None,
) -> Tensor:
    safe = torch.empty_like(index, dtype=torch.int64)
    # Without a site the record is never touched, and any int64 address will do.
    record, number = (
        (safe, 0)
        if site is None
        else (faults.of_layers.report_for(site, index.device), site.number)
    )
    launch.launcher(launch.programs, index, safe, record, source, out, number, *launch.scalars)
    return safe
