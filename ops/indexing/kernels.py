"""One launch that screens indices and, if asked, reads through them."""

import triton
import triton.language as tl
from torch import Tensor

from rlbuffers.ops import faults
from rlbuffers.ops.eager import on_device
from rlbuffers.ops.fault_kernels import claim, report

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


def screen(
    index: Tensor,
    safe: Tensor,
    size: int,
    site: faults.Site | None,
    *,
    spare: int = -1,
    source: Tensor | None = None,
    out: Tensor | None = None,
    whole_slices: bool = False,
) -> None:
    """Copies `index` to `safe`, with `size` in place of each bad index and of `spare`.

    Given `source` [outer, size, inner], it also fills `out` [outer, length, inner], with zeros for
    bad indices. `index` is then [length] for whole slices, and otherwise shaped like `out`.
    All but `source` are contiguous.
    """
    count = index.numel()
    screens = -(-count // _BLOCK)
    rows, length, inner, strides, columns, tiles = 0, 1, 1, (0, 0, 0), 1, 0
    if source is not None and out is not None and out.numel():
        outer, _, inner = source.shape
        rows = out.numel() // inner
        length = rows // outer
        strides = (source.stride(0), source.stride(1), source.stride(2))
        columns = min(1 << (inner - 1).bit_length(), 256)
        tiles = -(-rows // (_BLOCK // columns)) * -(-inner // columns)
    else:
        source = out = None
    # Without a site the record is never touched, and any int64 address will do.
    record = safe if site is None else faults.record(site, index.device)
    with on_device(index.device):
        _index_kernel[(screens + tiles,)](
            index_ptr=index,
            safe_ptr=safe,
            record_ptr=record,
            source_ptr=source,
            out_ptr=out,
            site=0 if site is None else site.number,
            count=count,
            size=size,
            spare=spare,
            screens=screens,
            rows=rows,
            length=length,
            inner=inner,
            outer_stride=strides[0],
            size_stride=strides[1],
            inner_stride=strides[2],
            WHOLE_SLICES=whole_slices,
            BLOCK=_BLOCK,
            COLUMNS=columns,
        )
