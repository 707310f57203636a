"""How Triton kernels read the index and the sampler's state.

Constants are wrapped as `constexpr` so that Triton's cache of compiled kernels notices a change.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import triton
import triton.language as tl

from rlbuffers.replay.layout import index as ix

FLAG_BITS = tl.constexpr(ix.FLAG_BITS)
LIVE = tl.constexpr(ix.LIVE)
TERMINATED = tl.constexpr(ix.TERMINATED)
TRUNCATED = tl.constexpr(ix.TRUNCATED)
STAND_IN = tl.constexpr(ix.STAND_IN)
ENDED = tl.constexpr(ix.ENDED)
TRANSITIONS = tl.constexpr(ix.TRANSITIONS)
EPISODES = tl.constexpr(ix.EPISODES)


def words_of(struct: np.dtype) -> Any:
    """Each member's name with its place, as a constant that a `constexpr_function` can read."""
    return tl.constexpr(tuple((name, ix.word_of(struct, name)) for name in struct.names or ()))


def shared(function: Callable[..., Any]) -> Any:
    """For plain arithmetic that Numba compiles too.

    The interpreter runs a plain function as it is, and asks that any other sees Triton's language.
    """
    return function if triton.knobs.runtime.interpret else triton.jit(function)


START_WORDS = tl.constexpr(ix.START.itemsize // 4)
_HEADER_WORDS = tl.constexpr(ix.HEADER_WORDS)
_HEADER = words_of(ix.HEADER)
_RECORD = words_of(ix.RECORD)
_START = words_of(ix.START)
_SAMPLER_STATE = words_of(ix.SAMPLER_STATE)


@triton.constexpr_function
def header_word(name: str) -> int:
    return dict(_HEADER.value)[name]


@triton.constexpr_function
def record_word(name: str) -> int:
    return dict(_RECORD.value)[name]


@triton.constexpr_function
def start_word(name: str) -> int:
    return dict(_START.value)[name]


@triton.constexpr_function
def state_word(name: str) -> int:
    return dict(_SAMPLER_STATE.value)[name]


@triton.jit
def setting(index_ptr: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    """A float64 member of the header."""
    return tl.load(index_ptr + header_word(NAME)).to(tl.float64, bitcast=True)


@triton.jit
def record(index_ptr: tl.tensor, row: tl.tensor) -> tl.tensor:
    """A pointer to the row's record, which begins with its mark."""
    return index_ptr + _HEADER_WORDS + row * tl.load(index_ptr + header_word("record_words"))


@triton.jit
def age_of(index_ptr: tl.tensor, row: tl.tensor, mask: tl.tensor) -> tl.tensor:
    age_ptr = record(index_ptr, row).to(tl.pointer_type(tl.int32)) + record_word("age")
    return tl.load(age_ptr, mask=mask, other=0)


@triton.jit
def rewards_of(
    index_ptr: tl.tensor, row: tl.tensor, mask: tl.tensor, REWARDS: tl.constexpr
) -> tl.tensor:
    """[rows, REWARDS], padded with zeros to a power of two."""
    j = tl.arange(0, triton.next_power_of_2(REWARDS))[None, :]
    reward_ptr = record(index_ptr, row).to(tl.pointer_type(tl.float32)) + record_word("reward")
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
    reward_ptr = record(index_ptr, row).to(tl.pointer_type(tl.float32)) + record_word("reward")
    return tl.load(reward_ptr[:, None] + REWARDS + j, mask=mask[:, None], other=1.0)


@triton.jit
def queue_of(index_ptr: tl.tensor, QUEUE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Pointers to its `order` and `starts`, and the rows of a ring."""
    INT32_PTR: tl.constexpr = tl.pointer_type(tl.int32)
    base_ptr = index_ptr
    if QUEUE == EPISODES:
        base_ptr += tl.load(index_ptr + header_word("episodes_offset"))
    order_ptr = (base_ptr + tl.load(index_ptr + header_word("order_word"))).to(INT32_PTR)
    starts_ptr = (base_ptr + tl.load(index_ptr + header_word("starts_word"))).to(INT32_PTR)
    return order_ptr, starts_ptr, tl.load(index_ptr + header_word("ring_rows"))


@triton.jit
def rank_of(queue: tl.tuple, env: tl.tensor) -> tl.tensor:
    """How many entries the rings before `env` have."""
    return tl.load(queue[1] + START_WORDS * env + start_word("rank")).to(tl.int64)


@triton.jit
def entry_of(queue: tl.tuple, env: tl.tensor, n: tl.tensor) -> tl.tensor:
    """The row that is `n` after the ring's oldest, for `n` from 0 up to a lap."""
    order_ptr, starts_ptr, ring_rows = queue
    place = n + tl.load(starts_ptr + START_WORDS * env + start_word("oldest"))
    place = tl.where(place < ring_rows, place, place - ring_rows)
    return tl.load(order_ptr + env * ring_rows + place).to(tl.int64)


@triton.jit
def shifted(index_ptr: tl.tensor, row: tl.tensor, by: tl.tensor) -> tl.tensor:
    """The row `by` rows on in the same ring. `by` is at most one lap, either way."""
    ring_rows = tl.load(index_ptr + header_word("ring_rows"))
    place = (row.to(tl.int32) % ring_rows.to(tl.int32)).to(tl.int64) + by
    return row + by + tl.where(place < 0, ring_rows, tl.where(place >= ring_rows, -ring_rows, 0))


@triton.jit
def holds(index_ptr: tl.tensor, key: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Whether the key names a transition that is still there."""
    mask = mask & (key >= 0)
    row = key % tl.load(index_ptr + header_word("rows"))
    mark = tl.load(record(index_ptr, row), mask=mask, other=0)
    return mask & (mark >> FLAG_BITS == key) & (mark & LIVE != 0)
