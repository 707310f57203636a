"""Chooses transitions. `pick_gpu` makes the same uniform choices, bit for bit."""

from typing import Any

import numpy as np

from rlbuffers.replay.jit import address, inlined, prefetch
from rlbuffers.replay.layout.cpu import (
    header,
    order,
    order_word,
    place_of,
    record,
    shifted,
    start,
)
from rlbuffers.replay.layout.index import ENDED, EPISODES, TRANSITIONS, count_windows
from rlbuffers.replay.layout.spec import BY_EPISODE, PRIORITY, Draw
from rlbuffers.replay.layout.tree import FAN

_count_windows = inlined(count_windows)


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
    """That number of the stream, as a float from 0 up to 1."""
    return (random_bits(state, number) >> 10) * 2.0**-53


@inlined
def pick_rows(
    index: np.ndarray,
    state: np.ndarray,
    tree: np.ndarray,
    draw: Draw,
    length: int,
    number: int,
    stride: int,
    rows: np.ndarray,
) -> None:
    """Fills `rows` with live rows, from the random numbers `number`, `number + stride`, ...

    Within an episode that has windows of `length`, a row is the start of one.
    """
    if draw.source == PRIORITY:
        _pick_by_priority(header(index).first_leaf, state, tree, number, stride, rows)
        return
    count = np.uint64(candidates(index, draw))
    for i in range(len(rows)):
        rows[i] = np.uint64(random_bits(state, number + i * stride)) % count
    if draw.source != BY_EPISODE:
        ranks_to_rows(index, rows)
        return
    envs, queue = rings_of(index, EPISODES, rows), address(index) + 8 * order_word(index, EPISODES)
    for i, rank in enumerate(rows):
        prefetch(queue + 4 * place_of(index, EPISODES, envs[i], rank))
    for i, rank in enumerate(rows):
        bits = np.int64(np.uint64(random_bits(state, number + i * stride)) // count)
        rows[i] = row_in_episode(index, envs[i], rank, bits, draw, length)


@inlined
def candidates(index: np.ndarray, draw: Draw) -> int:
    """How many episodes or transitions a draw chooses among."""
    queue = EPISODES if draw.source == BY_EPISODE else TRANSITIONS
    return start(index, queue, header(index).envs).rank


@inlined
def ranks_to_rows(index: np.ndarray, ranks: np.ndarray) -> None:
    """Replaces each rank with the row of its transition."""
    queues = order(index, TRANSITIONS)
    queues_address = address(index) + 8 * order_word(index, TRANSITIONS)
    envs = rings_of(index, TRANSITIONS, ranks)
    for i, rank in enumerate(ranks):
        ranks[i] = place_of(index, TRANSITIONS, envs[i], rank)
        prefetch(queues_address + 4 * ranks[i])
    for i, place in enumerate(ranks):  # a pass of its own lets the cache misses overlap
        ranks[i] = queues[place]


@inlined
def row_in_episode(
    index: np.ndarray, env: int, rank: int, bits: int, draw: Draw, length: int
) -> int:
    """The start of one of its full windows, chosen by random `bits`; or else its first row."""
    ring_rows, later = header(index).ring_rows, start(index, EPISODES, env + 1).rank - 1 - rank
    first = _entry(index, EPISODES, env, rank)
    if rank == start(index, EPISODES, env).rank:
        first = _entry(index, TRANSITIONS, env, start(index, TRANSITIONS, env).rank)
    newest = _entry(index, TRANSITIONS, env, start(index, TRANSITIONS, env + 1).rank - 1)
    to_next, to_newest = _entry(index, EPISODES, env, rank + 1) - first, newest - first
    steps, windows = _count_windows(
        to_next + ring_rows * (to_next < 0),
        to_newest + ring_rows * (to_newest < 0),
        later,
        np.int64(draw.arrival or record(index, newest).mark & ENDED != 0),
        header(index).stack,
        length,
        np.int64(draw.across_episodes),
        np.int64(draw.final_step),
    )
    return shifted(index, first, np.int64(np.uint64(bits) % np.uint64(max(min(steps, windows), 1))))


@inlined
def _entry(index: np.ndarray, queue: int, env: int, rank: int) -> Any:
    return np.int64(order(index, queue)[place_of(index, queue, env, rank)])


@inlined
def rings_of(index: np.ndarray, queue: int, ranks: np.ndarray) -> np.ndarray:
    """For each rank, the last ring that starts at or before it.

    No branch depends on a rank, since it could not be predicted.
    """
    count, envs = header(index).envs, np.zeros(len(ranks), np.int64)
    if count == 1:
        return envs
    # Rings tend to be filled alike, so two steps of interpolation mostly land on it or beside it.
    envs_per_rank = count / start(index, queue, count).rank
    missed, misses = np.empty(len(ranks), np.int64), 0
    for i, rank in enumerate(ranks):
        env = np.int64(rank * envs_per_rank)
        env = np.int64(env + (rank - start(index, queue, env).rank) * envs_per_rank)
        env = min(max(env, 0), count - 1)
        env += (start(index, queue, env + 1).rank <= rank) - (start(index, queue, env).rank > rank)
        found = (start(index, queue, env).rank <= rank) & (rank < start(index, queue, env + 1).rank)
        envs[i], missed[misses] = env * found, i
        misses += not found
    # The others take a binary search, all a level at a time, so that their loads overlap.
    span = count
    while span > 1:
        half = span >> 1
        for j in range(misses):
            at = np.uint64(missed[j])
            envs[at] += half * (start(index, queue, envs[at] + half).rank <= ranks[at])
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
