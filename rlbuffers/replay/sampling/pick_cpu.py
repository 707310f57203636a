"""Chooses transitions. `pick_gpu` makes the same uniform choices, bit for bit."""

from typing import Any

import numpy as np

from rlbuffers.replay.jit import address, inlined, prefetch
from rlbuffers.replay.layout.draw import PRIORITY
from rlbuffers.replay.layout.index_cpu import header, order, start
from rlbuffers.replay.layout.tree import FAN


@inlined
def random_bits(state: np.ndarray, number: int) -> Any:
    """63 random bits: those at `number` in the unused part of the stream, which is SplitMix64."""
    z = np.uint64(state[0].drawn + number) * np.uint64(0x9E3779B97F4A7C15)
    z += np.uint64(state[0].seed)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64((z ^ (z >> np.uint64(31))) >> np.uint64(1))


@inlined
def random_fraction(state: np.ndarray, number: int) -> float:
    """From 0 up to 1."""
    return (random_bits(state, number) >> 10) * 2.0**-53


@inlined
def pick_rows(
    index: np.ndarray,
    state: np.ndarray,
    tree: np.ndarray,
    source: int,
    number: int,
    stride: int,
    rows: np.ndarray,
) -> None:
    """Fills `rows` with live rows, from the random numbers `number`, `number + stride`, ..."""
    if source == PRIORITY:
        _pick_by_priority(header(index).first_leaf, state, tree, number, stride, rows)
        return
    transitions = np.uint64(header(index).transitions)
    for i in range(len(rows)):
        rows[i] = np.uint64(random_bits(state, number + i * stride)) % transitions
    ranks_to_rows(index, rows)


@inlined
def ranks_to_rows(index: np.ndarray, ranks: np.ndarray) -> None:
    """Replaces each rank with the row of its transition."""
    queues, ring_rows = order(index), header(index).ring_rows
    queues_address = address(index) + 8 * header(index).order_word
    envs = _rings_of(index, ranks)
    for i, rank in enumerate(ranks):
        env = envs[i]
        place = start(index, env).oldest + rank - start(index, env).rank
        ranks[i] = env * ring_rows + place - ring_rows * (place >= ring_rows)
        prefetch(queues_address + 4 * ranks[i])
    for i, place in enumerate(ranks):  # a pass of its own lets the cache misses overlap
        ranks[i] = queues[place]


@inlined
def _rings_of(index: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """For each rank, the last ring that starts at or before it.

    No branch depends on a rank, since it could not be predicted.
    """
    count, envs = header(index).envs, np.zeros(len(ranks), np.int64)
    if count == 1:
        return envs
    # Rings tend to be filled alike, so two steps of interpolation mostly land on it or beside it.
    envs_per_rank = count / header(index).transitions
    missed, misses = np.empty(len(ranks), np.int64), 0
    for i, rank in enumerate(ranks):
        env = np.int64(rank * envs_per_rank)
        env = np.int64(env + (rank - start(index, env).rank) * envs_per_rank)
        env = min(max(env, 0), count - 1)
        env += (start(index, env + 1).rank <= rank) - (start(index, env).rank > rank)
        found = (start(index, env).rank <= rank) & (rank < start(index, env + 1).rank)
        envs[i], missed[misses] = env * found, i
        misses += not found
    # The others take a binary search, all a level at a time, so that their loads overlap.
    span = count
    while span > 1:
        half = span >> 1
        for j in range(misses):
            at = np.uint64(missed[j])
            envs[at] += half * (start(index, envs[at] + half).rank <= ranks[at])
        span -= half
    return envs


@inlined
def _pick_by_priority(
    first_leaf: int, state: np.ndarray, tree: np.ndarray, number: int, stride: int, rows: np.ndarray
) -> None:
    total, left = tree[first_leaf : first_leaf + FAN].sum(), np.empty(len(rows))
    for i in range(len(rows)):
        rows[i], left[i] = -1, random_fraction(state, number + i * stride) * total
    # All go down one level at a time, so that their cache misses overlap.
    level = 0
    while level <= first_leaf:
        for i in range(len(rows)):
            rows[i], left[i] = _descend(tree, first_leaf, rows[i], left[i])
            if level < first_leaf:
                children = address(tree) + 8 * (first_leaf + FAN * (rows[i] + 1))
                prefetch(children)
                prefetch(children + 64)
        level = FAN * (level + 1)
    rows -= first_leaf


@inlined
def _descend(tree: np.ndarray, first_leaf: int, node: int, left: float) -> tuple[int, float]:
    """The child in whose share `left` falls, and what is left within it.

    Where rounding leaves too much, it is the last child that has a share: never an empty one.
    """
    first = FAN * (node + 1)
    # Counting needs no branch, where the choice itself could not be predicted.
    running, passed, before = 0.0, 0, 0.0
    for child in range(FAN - 1):
        running += tree[np.uint64(first_leaf + first + child)]
        passed += running <= left
        before = max(before, running * (running <= left))
    while passed and tree[first_leaf + first + passed] == 0:
        passed -= 1
    return first + passed, left - before


@inlined
def lowest_priority(tree: np.ndarray) -> float:
    lowest = np.inf
    for top in range(FAN):
        if tree[top] > 0:
            lowest = min(lowest, tree[top])
    return lowest


@inlined
def priority_of(index: np.ndarray, tree: np.ndarray, row: int) -> float:
    return tree[2 * header(index).first_leaf + row]


@inlined
def weight_of(index: np.ndarray, tree: np.ndarray, source: int, row: int, lowest: float) -> float:
    """The importance weight, given the lowest priority that is held."""
    if source != PRIORITY:
        return 1.0
    return (lowest / priority_of(index, tree, row)) ** header(index).beta
