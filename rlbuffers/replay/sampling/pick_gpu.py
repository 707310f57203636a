"""Chooses transitions. `pick_cpu` makes the same uniform choices, bit for bit."""

import triton
import triton.language as tl

from rlbuffers.replay.layout import draw, tree
from rlbuffers.replay.layout.index_gpu import (
    START_WORDS,
    header_word,
    setting,
    start_word,
    state_word,
)

PRIORITY = tl.constexpr(draw.PRIORITY)
FAN = tl.constexpr(tree.FAN)


@triton.jit
def random_bits(state_ptr: tl.tensor, number: tl.tensor) -> tl.tensor:
    """63 random bits: those at `number` in the unused part of the stream, which is SplitMix64."""
    drawn, seed = tl.load(state_ptr + state_word("drawn")), tl.load(state_ptr + state_word("seed"))
    z = (drawn + number).to(tl.uint64, bitcast=True) * 0x9E3779B97F4A7C15
    z += seed.to(tl.uint64, bitcast=True)
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return ((z ^ (z >> 31)) >> 1).to(tl.int64, bitcast=True)


@triton.jit
def random_fraction(state_ptr: tl.tensor, number: tl.tensor) -> tl.tensor:
    """From 0 up to 1."""
    return (random_bits(state_ptr, number) >> 10).to(tl.float64) * (2.0**-53)


@triton.jit
def pick_row(
    index_ptr: tl.tensor,
    state_ptr: tl.tensor,
    tree_ptr: tl.tensor,
    SOURCE: tl.constexpr,
    number: tl.tensor,
) -> tl.tensor:
    """A live row for each entry of the vector `number`. In an empty buffer, some row."""
    if SOURCE == PRIORITY:
        first_leaf = tl.load(index_ptr + header_word("first_leaf"))
        total = tl.sum(tl.load(tree_ptr + first_leaf + tl.arange(0, FAN)), 0)
        left = random_fraction(state_ptr, number) * total
        node = number * 0 - 1
        level = first_leaf * 0
        while level <= first_leaf:
            node, left = _descend(tree_ptr, first_leaf, node, left)
            level = FAN * (level + 1)
        row = node - first_leaf
    else:
        transitions = tl.maximum(tl.load(index_ptr + header_word("transitions")), 1)
        row = row_of_rank(index_ptr, random_bits(state_ptr, number) % transitions)
    return row


@triton.jit
def row_of_rank(index_ptr: tl.tensor, rank: tl.tensor) -> tl.tensor:
    """For a vector of ranks, each below the number of transitions, or 0."""
    envs = tl.load(index_ptr + header_word("envs"))
    ring_rows = tl.load(index_ptr + header_word("ring_rows"))
    transitions = tl.maximum(tl.load(index_ptr + header_word("transitions")), 1)
    INT32_PTR: tl.constexpr = tl.pointer_type(tl.int32)
    order_ptr = (index_ptr + tl.load(index_ptr + header_word("order_word"))).to(INT32_PTR)
    starts_ptr = (index_ptr + tl.load(index_ptr + header_word("starts_word"))).to(INT32_PTR)
    ranks_ptr = starts_ptr + start_word("rank")

    # The ring is the last that starts at or before the rank. Rings tend to be filled alike, so two
    # steps of interpolation search mostly land beside it. That saves most of the binary search,
    # whose loads wait for one another.
    envs_per_rank = envs.to(tl.float32) / transitions.to(tl.float32)
    guess = tl.minimum((rank.to(tl.float32) * envs_per_rank).to(tl.int64), envs - 1)
    miss = rank - tl.load(ranks_ptr + START_WORDS * guess)
    guess = (guess.to(tl.float32) + miss.to(tl.float32) * envs_per_rank).to(tl.int64)
    high = tl.minimum(tl.maximum(guess, 0) + 2, envs)
    low = tl.maximum(high - 3, 0)
    near = (tl.load(ranks_ptr + START_WORDS * low) <= rank) & (
        rank < tl.load(ranks_ptr + START_WORDS * high)
    )
    low, high = tl.where(near, low, 0), tl.where(near, high, envs)
    while tl.max(high - low, 0) > 1:
        middle = (low + high) // 2
        passed = tl.load(ranks_ptr + START_WORDS * middle) <= rank
        low, high = tl.where(passed, middle, low), tl.where(passed, high, middle)

    oldest = tl.load(starts_ptr + START_WORDS * low + start_word("oldest"))
    place = rank - tl.load(ranks_ptr + START_WORDS * low) + oldest
    place = tl.where(place < ring_rows, place, place - ring_rows)
    return tl.load(order_ptr + low * ring_rows + place).to(tl.int64)


@triton.jit
def _descend(
    tree_ptr: tl.tensor, first_leaf: tl.tensor, node: tl.tensor, left: tl.tensor
) -> tuple[tl.tensor, ...]:
    """The child in whose share `left` falls, and what is left within it.

    Where rounding leaves too much, it is the last child that has a share: never an empty one.
    """
    lane = tl.arange(0, FAN)[None, :]
    first = FAN * (node + 1)
    sums_ptr = tree_ptr + first_leaf + first[:, None] + lane
    share = tl.load(sums_ptr)
    running = tl.cumsum(tl.load(sums_ptr - 1, mask=lane > 0, other=0.0), 1)
    chosen = tl.max(tl.where((share > 0) & (running <= left[:, None]), lane, 0), 1)
    return first + chosen, left - tl.sum(tl.where(lane == chosen[:, None], running, 0.0), 1)


@triton.jit
def priority_of(index_ptr: tl.tensor, tree_ptr: tl.tensor, row: tl.tensor) -> tl.tensor:
    return tl.load(tree_ptr + 2 * tl.load(index_ptr + header_word("first_leaf")) + row)


@triton.jit
def weight_of(
    index_ptr: tl.tensor, tree_ptr: tl.tensor, SOURCE: tl.constexpr, row: tl.tensor
) -> tl.tensor:
    """The importance weight: (lowest priority / the row's priority) ** beta."""
    if SOURCE == PRIORITY:
        lows = tl.load(tree_ptr + tl.arange(0, FAN))
        lowest = tl.min(tl.where(lows > 0, lows, float("inf")), 0)
        priority = priority_of(index_ptr, tree_ptr, row)
        ratio = tl.where(priority > 0, lowest, 1.0) / tl.where(priority > 0, priority, 1.0)
        weight = tl.exp(setting(index_ptr, "beta") * tl.log(ratio)).to(tl.float32)
    else:
        weight = (row * 0 + 1).to(tl.float32)
    return weight
