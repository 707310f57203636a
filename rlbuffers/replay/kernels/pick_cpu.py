"""Chooses transitions. `pick_gpu` makes the same uniform choices, bit for bit."""

from typing import Any

import numpy as np

from rlbuffers.replay import index as ix
from rlbuffers.replay.draw import PRIORITY
from rlbuffers.replay.kernels.common_cpu import inlined
from rlbuffers.replay.tree import FAN


@inlined
def random_bits(state: np.ndarray, number: int) -> Any:
    """63 random bits: those at `number` in the unused part of the stream, which is SplitMix64."""
    z = np.uint64(state[ix.DRAWN] + number) * np.uint64(0x9E3779B97F4A7C15)
    z += np.uint64(state[ix.SEED])
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64((z ^ (z >> np.uint64(31))) >> np.uint64(1))


@inlined
def random_fraction(state: np.ndarray, number: int) -> float:
    """From 0 up to 1."""
    return (random_bits(state, number) >> 10) * 2.0**-53


@inlined
def pick_row(
    index: np.ndarray, state: np.ndarray, tree: np.ndarray, source: int, number: int
) -> int:
    if source != PRIORITY:
        return index[index[ix.LIST] + random_bits(state, number) % index[ix.COUNT]]
    first_leaf = index[ix.FIRST_LEAF]
    total = 0.0
    for top in range(FAN):
        total += tree[first_leaf + top]
    left, node = random_fraction(state, number) * total, -1
    while node < first_leaf:
        node, left = descend(tree, first_leaf, node, left)
    return node - first_leaf


@inlined
def descend(tree: np.ndarray, first_leaf: int, node: int, left: float) -> tuple[int, float]:
    """The child in whose share `left` falls, and what is left within it.

    Where rounding leaves too much, it is the last child that has a share: never an empty one.
    """
    first = FAN * (node + 1)
    chosen, before, running = first, 0.0, 0.0
    for child in range(first, first + FAN):
        share = tree[first_leaf + child]
        take = (share > 0) & (running <= left)
        chosen = child if take else chosen
        before = running if take else before
        running += share
    return chosen, left - before


@inlined
def lowest_priority(tree: np.ndarray) -> float:
    lowest = np.inf
    for top in range(FAN):
        if tree[top] > 0:
            lowest = min(lowest, tree[top])
    return lowest


@inlined
def priority_of(index: np.ndarray, tree: np.ndarray, row: int) -> float:
    return tree[2 * index[ix.FIRST_LEAF] + row]
