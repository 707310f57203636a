"""How Triton kernels find the columns of a block."""

import triton
import triton.language as tl

from rlbuffers.replay.layout import block
from rlbuffers.replay.layout.index_gpu import words_of

_ALIGNMENT = tl.constexpr(block.ALIGNMENT)
_PLAN = words_of(block.PLAN)
PLAN_WORDS = tl.constexpr(block.PLAN_WORDS)

# Name, number, bytes of a slot in the columns before it, and type. A bool is stored as a byte.
_FIXED_COLUMNS = tl.constexpr(
    tuple(
        (name, number, column.before, str(column.dtype).removeprefix("torch."))
        for number, (name, column) in enumerate(block.fixed_columns().items())
    )
)


@triton.constexpr_function
def plan_word(name: str) -> int:
    return dict(_PLAN.value)[name]


@triton.constexpr_function
def _fixed(name: str, wanted: str) -> int | tl.dtype:
    _, number, before, dtype = next(entry for entry in _FIXED_COLUMNS.value if entry[0] == name)
    return {"number": number, "before": before, "dtype": getattr(tl, dtype, tl.int8)}[wanted]


@triton.jit
def column(
    block_ptr: tl.tensor,
    slots: tl.tensor,
    before: tl.tensor,
    number: tl.tensor,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """A typed pointer to a column: see `block.column_offset`."""
    start = (slots * before // _ALIGNMENT + number) * _ALIGNMENT
    return (block_ptr + start).to(tl.pointer_type(DTYPE))


@triton.jit
def store_column(
    out: tl.tuple, NAME: tl.constexpr, value: tl.tensor, WIDER: tl.constexpr = 0
) -> None:
    """Writes to a fixed column. `out` is the block, its number of slots, the places and a mask.

    WIDER: the bytes by which a vector reward makes the columns before it wider.
    """
    block_ptr, slots, places, mask = out
    DTYPE: tl.constexpr = _fixed(NAME, "dtype")
    BEFORE: tl.constexpr = _fixed(NAME, "before") + WIDER
    column_ptr = column(block_ptr, slots, BEFORE, _fixed(NAME, "number"), DTYPE)
    tl.store(column_ptr + places, value.to(DTYPE), mask=mask)
