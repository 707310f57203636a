"""How Triton kernels read the index, the sampler's state and priorities, and write to a block.

Constants are wrapped as `constexpr` so that Triton's cache of compiled kernels notices a change.
"""

import struct
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from rlbuffers.replay.layout import block, tree
from rlbuffers.replay.layout import index as ix

FLAG_BITS = tl.constexpr(ix.FLAG_BITS)
LIVE = tl.constexpr(ix.LIVE)
TERMINATED = tl.constexpr(ix.TERMINATED)
TRUNCATED = tl.constexpr(ix.TRUNCATED)
STAND_IN = tl.constexpr(ix.STAND_IN)
ENDED = tl.constexpr(ix.ENDED)
TRANSITIONS = tl.constexpr(ix.TRANSITIONS)
EPISODES = tl.constexpr(ix.EPISODES)


def shared(function: Callable[..., Any]) -> Any:
    """Compiles plain arithmetic that Numba compiles too.

    The interpreter runs a plain function as it is, and asks that any other sees Triton's language.
    """
    return function if triton.knobs.runtime.interpret else triton.jit(function)


START_WORDS = tl.constexpr(ix.START.itemsize // 4)
_HEADER_WORDS = tl.constexpr(ix.HEADER_WORDS)
_STRUCTS = {
    "header": ix.HEADER,
    "record": ix.RECORD,
    "start": ix.START,
    "ring": ix.RING,
    "state": ix.SAMPLER_STATE,
    "plan": block.PLAN,
}
_WORDS = tl.constexpr(
    tuple(
        ((name, member), ix.word_of(dtype, member))
        for name, dtype in _STRUCTS.items()
        for member in dtype.names or ()
    )
)


@triton.constexpr_function
def word_of(struct: str, member: str) -> int:
    """As `index.word_of`, for the name of one of `_STRUCTS`."""
    return dict(_WORDS.value)[struct, member]


@triton.constexpr_function
def moved_as(name: str) -> Any:
    """The type in which values of the named type are loaded and stored."""
    return getattr(tl, {"bfloat16": "uint16", "bool": "uint8"}.get(name, name))


@triton.jit
def setting(index_ptr: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    """A float64 member of the header."""
    return tl.load(index_ptr + word_of("header", NAME)).to(tl.float64, bitcast=True)


@triton.jit
def record(index_ptr: tl.tensor, row: tl.tensor) -> tl.tensor:
    """A pointer to the row's record, which begins with its mark."""
    return index_ptr + _HEADER_WORDS + row * tl.load(index_ptr + word_of("header", "record_words"))


@triton.jit
def age_of(index_ptr: tl.tensor, row: tl.tensor, mask: tl.tensor) -> tl.tensor:
    age_ptr = record(index_ptr, row).to(tl.pointer_type(tl.int32)) + word_of("record", "age")
    return tl.load(age_ptr, mask=mask, other=0)


@triton.jit
def rewards_of(
    index_ptr: tl.tensor, row: tl.tensor, mask: tl.tensor, REWARDS: tl.constexpr
) -> tl.tensor:
    """[rows, REWARDS], padded with zeros to a power of two."""
    j = tl.arange(0, triton.next_power_of_2(REWARDS))[None, :]
    reward_ptr = record(index_ptr, row).to(tl.pointer_type(tl.float32)) + word_of(
        "record", "reward"
    )
    return tl.load(reward_ptr[:, None] + j, mask=mask[:, None] & (j < REWARDS), other=0.0)


@triton.jit
def discounts_of(
    index_ptr: tl.tensor,
    row: tl.tensor,
    mask: tl.tensor,
    REWARDS: tl.constexpr,
    DISCOUNTS: tl.constexpr,
) -> tl.tensor:
    """The discount for each of `rewards_of`, or 1."""
    j = tl.minimum(tl.arange(0, triton.next_power_of_2(REWARDS)), DISCOUNTS - 1)[None, :]
    reward_ptr = record(index_ptr, row).to(tl.pointer_type(tl.float32)) + word_of(
        "record", "reward"
    )
    return tl.load(reward_ptr[:, None] + REWARDS + j, mask=mask[:, None], other=1.0)


@triton.jit
def queue_of(index_ptr: tl.tensor, QUEUE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Pointers to the queue's `order` and `starts`, and the rows of a ring."""
    INT32_PTR: tl.constexpr = tl.pointer_type(tl.int32)
    base_ptr = index_ptr
    if QUEUE == EPISODES:
        base_ptr += tl.load(index_ptr + word_of("header", "episodes_offset"))
    order_ptr = (base_ptr + tl.load(index_ptr + word_of("header", "order_word"))).to(INT32_PTR)
    starts_ptr = (base_ptr + tl.load(index_ptr + word_of("header", "starts_word"))).to(INT32_PTR)
    return order_ptr, starts_ptr, tl.load(index_ptr + word_of("header", "ring_rows"))


@triton.jit
def rank_of(queue: tl.tuple, env: tl.tensor) -> tl.tensor:
    """How many entries the rings before `env` have."""
    return tl.load(queue[1] + START_WORDS * env + word_of("start", "rank")).to(tl.int64)


@triton.jit
def entry_of(queue: tl.tuple, env: tl.tensor, n: tl.tensor) -> tl.tensor:
    """The row that is `n` after the ring's oldest, for `n` from 0 up to a lap."""
    order_ptr, starts_ptr, ring_rows = queue
    place = n + tl.load(starts_ptr + START_WORDS * env + word_of("start", "oldest"))
    place = tl.where(place < ring_rows, place, place - ring_rows)
    return tl.load(order_ptr + env * ring_rows + place).to(tl.int64)


@triton.jit
def shifted(index_ptr: tl.tensor, row: tl.tensor, by: tl.tensor) -> tl.tensor:
    """The row `by` rows on in the same ring. `by` is at most one lap, either way."""
    ring_rows = tl.load(index_ptr + word_of("header", "ring_rows"))
    place = (row.to(tl.int32) % ring_rows.to(tl.int32)).to(tl.int64) + by
    return row + by + tl.where(place < 0, ring_rows, tl.where(place >= ring_rows, -ring_rows, 0))


@triton.jit
def holds(index_ptr: tl.tensor, key: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Whether the key names a transition that is still there."""
    mask = mask & (key >= 0)
    row = key % tl.load(index_ptr + word_of("header", "rows"))
    mark = tl.load(record(index_ptr, row), mask=mask, other=0)
    return mask & (mark >> FLAG_BITS == key) & (mark & LIVE != 0)


TOUCH_WORDS = tl.constexpr(tree.TOUCH.itemsize // 8)
TOUCH_PRIORITY = tl.constexpr(ix.word_of(tree.TOUCH, "priority"))
_MAX_PRIORITY_BITS = tl.constexpr(struct.unpack("q", struct.pack("d", tree.MAX_PRIORITY))[0])


@triton.jit
def limited_bits(index_ptr: tl.tensor, priority: tl.tensor) -> tl.tensor:
    """The nearest priority that the sampler allows, as bits, which order as it does."""
    bits = tl.maximum(priority, setting(index_ptr, "min_priority")).to(tl.int64, bitcast=True)
    return tl.minimum(bits, _MAX_PRIORITY_BITS)


_ALIGNMENT = tl.constexpr(block.ALIGNMENT)
PLAN_WORDS = tl.constexpr(block.PLAN_WORDS)

# Name, number, bytes of a slot in the columns before it, and type. A bool is stored as a byte.
_FIXED_COLUMNS = tl.constexpr(
    tuple(
        (name, number, column.before, str(column.dtype).removeprefix("torch."))
        for number, (name, column) in enumerate(block.fixed_columns().items())
    )
)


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
