"""Chooses transitions at random, or by their ring and age.

`pick_cpu` makes the same uniform choices, bit for bit, and `Index.key_at` finds the same keys.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlbuffers.ops.launch import Launcher, kernel, programs_for
from rlbuffers.replay.layout import spec, tree
from rlbuffers.replay.layout.gpu import (
    ENDED,
    EPISODES,
    FLAG_BITS,
    TRANSITIONS,
    entry_of,
    queue_of,
    rank_of,
    record,
    setting,
    shared,
    shifted,
    word_of,
)
from rlbuffers.replay.layout.index import count_windows

_count_windows = shared(count_windows)

PRIORITY = tl.constexpr(spec.PRIORITY)
_BY_EPISODE = tl.constexpr(spec.BY_EPISODE)
FAN = tl.constexpr(tree.FAN)
_TILE = 128


@triton.jit
def random_bits(state_ptr: tl.tensor, number: tl.tensor) -> tl.tensor:
    """63 random bits: those at `number` in the unused part of the stream, which is SplitMix64."""
    drawn, seed = (
        tl.load(state_ptr + word_of("state", "drawn")),
        tl.load(state_ptr + word_of("state", "seed")),
    )
    z = (drawn + number).to(tl.uint64, bitcast=True) * 0x9E3779B97F4A7C15
    z += seed.to(tl.uint64, bitcast=True)
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return ((z ^ (z >> 31)) >> 1).to(tl.int64, bitcast=True)


@triton.jit
def random_fraction(state_ptr: tl.tensor, number: tl.tensor) -> tl.tensor:
    """That number of the stream, as a float from 0 up to 1."""
    return (random_bits(state_ptr, number) >> 10).to(tl.float64) * (2.0**-53)


@triton.jit
def pick_row(
    index_ptr: tl.tensor,
    state_ptr: tl.tensor,
    tree_ptr: tl.tensor,
    DRAW: tl.constexpr,
    length: tl.tensor,
    number: tl.tensor,
) -> tl.tensor:
    """A live row for each entry of the vector `number`. In an empty buffer, some row.

    Within an episode that has windows of `length`, it is the start of one.
    """
    if DRAW.source == PRIORITY:
        first_leaf = tl.load(index_ptr + word_of("header", "first_leaf"))
        total = tl.sum(tl.load(tree_ptr + first_leaf + tl.arange(0, FAN)), 0)
        left = random_fraction(state_ptr, number) * total
        node = number * 0 - 1
        level = first_leaf * 0
        while level <= first_leaf:
            node, left = _descend(tree_ptr, first_leaf, node, left)
            level = FAN * (level + 1)
        row = node - first_leaf
    else:
        count, bits = tl.maximum(candidates(index_ptr, DRAW), 1), random_bits(state_ptr, number)
        row = row_of(index_ptr, bits % count, bits // count, DRAW, length)
    return row


@triton.jit
def candidates(index_ptr: tl.tensor, DRAW: tl.constexpr) -> tl.tensor:
    """How many episodes or transitions a draw chooses among."""
    if DRAW.source == _BY_EPISODE:
        count = rank_of(
            queue_of(index_ptr, EPISODES), tl.load(index_ptr + word_of("header", "envs"))
        )
    else:
        count = tl.load(index_ptr + word_of("header", "transitions"))
    return count


@triton.jit
def row_of(
    index_ptr: tl.tensor, rank: tl.tensor, bits: tl.tensor, DRAW: tl.constexpr, length: tl.tensor
) -> tl.tensor:
    """The rows of a vector of candidates' ranks, or of zeros. Within an episode, `bits` chooses."""
    count, steps = candidates(index_ptr, DRAW), queue_of(index_ptr, TRANSITIONS)
    if DRAW.source == _BY_EPISODE:
        episodes = queue_of(index_ptr, EPISODES)
        env = _ring_of(index_ptr, episodes, count, rank)
        n, later = rank - rank_of(episodes, env), rank_of(episodes, env + 1) - 1 - rank
        first = tl.where(n > 0, entry_of(episodes, env, n), entry_of(steps, env, 0))
        size = rank_of(steps, env + 1) - rank_of(steps, env)
        newest = entry_of(steps, env, tl.maximum(size - 1, 0))
        newest_final = rank * 0 + 1
        if DRAW.final_step and not DRAW.arrival:
            newest_final = (tl.load(record(index_ptr, newest)) & ENDED != 0).to(tl.int64)
        to_next, to_newest = entry_of(episodes, env, n + 1) - first, newest - first
        held, windows = _count_windows(
            tl.where(to_next < 0, to_next + steps[2], to_next),
            tl.where(to_newest < 0, to_newest + steps[2], to_newest),
            later,
            newest_final,
            tl.load(index_ptr + word_of("header", "stack")),
            length,
            tl.full([], DRAW.across_episodes, tl.int1).to(tl.int64),
            tl.full([], DRAW.final_step, tl.int1).to(tl.int64),
        )
        choices = tl.where(count > 0, tl.maximum(tl.minimum(held, windows), 1), 1)
        row = shifted(index_ptr, first, bits % choices)
    else:
        env = _ring_of(index_ptr, steps, count, rank)
        row = entry_of(steps, env, rank - rank_of(steps, env))
    return row


@triton.jit
def _ring_of(index_ptr: tl.tensor, queue: tl.tuple, count: tl.tensor, rank: tl.tensor) -> tl.tensor:
    """The last that starts at or before the rank.

    Rings tend to be filled alike, so two steps of interpolation search mostly land beside it. That
    saves most of the binary search, whose loads wait for one another.
    """
    envs = tl.load(index_ptr + word_of("header", "envs"))
    envs_per_rank = envs.to(tl.float32) / tl.maximum(count, 1).to(tl.float32)
    guess = tl.minimum((rank.to(tl.float32) * envs_per_rank).to(tl.int64), envs - 1)
    miss = rank - rank_of(queue, guess)
    guess = (guess.to(tl.float32) + miss.to(tl.float32) * envs_per_rank).to(tl.int64)
    high = tl.minimum(tl.maximum(guess, 0) + 2, envs)
    low = tl.maximum(high - 3, 0)
    near = (rank_of(queue, low) <= rank) & (rank < rank_of(queue, high))
    low, high = tl.where(near, low, 0), tl.where(near, high, envs)
    while tl.max(high - low, 0) > 1:
        middle = (low + high) // 2
        passed = rank_of(queue, middle) <= rank
        low, high = tl.where(passed, middle, low), tl.where(passed, high, middle)
    return low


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
    return tl.load(tree_ptr + 2 * tl.load(index_ptr + word_of("header", "first_leaf")) + row)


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


@kernel(unaligned=("envs_ptr", "ages_ptr", "keys_ptr"))
def _key_at(
    index_ptr: tl.tensor,
    envs_ptr: tl.tensor,
    ages_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    count: tl.int64,
    TILE: tl.constexpr,
) -> None:
    i = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    env = tl.load(envs_ptr + i, mask=i < count, other=-1)
    age = tl.load(ages_ptr + i, mask=i < count, other=-1)
    exists = (env >= 0) & (env < tl.load(index_ptr + word_of("header", "envs")))
    queue, ring = queue_of(index_ptr, TRANSITIONS), tl.where(exists, env, 0)
    size = rank_of(queue, ring + 1) - rank_of(queue, ring)
    exists &= (age >= 0) & (age < size)
    row = entry_of(queue, ring, tl.where(exists, size - 1 - age, 0))
    key = tl.load(record(index_ptr, row)) >> FLAG_BITS
    tl.store(keys_ptr + i, tl.where(exists, key, -1), mask=i < count)


class KeyAt:
    def __init__(self, index: Tensor) -> None:
        self._index, self._launch = index, Launcher(_key_at, index.device, TILE=_TILE)

    def __call__(self, env: Tensor, age: Tensor) -> Tensor:
        """Finds the keys. Both arguments are contiguous int64, of one shape."""
        keys = torch.empty_like(env)
        if count := keys.numel():
            self._launch(programs_for(count, _TILE), self._index, env, age, keys, count)
        return keys
