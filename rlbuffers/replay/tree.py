"""The layout of the priority tree.

Each node has FAN children: those of node n are FAN * (n + 1) onwards, and nodes 0 to FAN - 1 are
the top. The leaf of a row is node FIRST_LEAF + row. One float64 array holds the lowest priority
under each inner node, and then the sum under every node. Zero means that there is no transition.

A node is always worked out afresh from its children, never adjusted by a difference, so sums do
not drift.
"""

import numpy as np

from rlbuffers.memory.layout import round_up

FAN = 16
CEILING = 1e250  # priorities are capped here, so that no sum overflows


def inner_levels(rows: int) -> int:
    levels = 1
    while FAN ** (levels + 1) < rows:
        levels += 1
    return levels


def first_leaf(rows: int) -> int:
    return sum(FAN**level for level in range(1, inner_levels(rows) + 1))


def tree_words(rows: int) -> int:
    return 2 * first_leaf(rows) + round_up(rows, FAN)


def leaves_of(rows: int) -> slice:
    """Where in the array the rows' priorities are."""
    return slice(2 * first_leaf(rows), 2 * first_leaf(rows) + rows)


def rebuild(tree: np.ndarray, rows: int) -> None:
    """Works out every inner node from the leaves."""
    start = first_leaf(rows)
    lows, sums = tree[:start], tree[start:]
    below_sums = below_lows = sums[start:]
    while start:
        start = start // FAN - 1
        level = slice(start, start + len(below_sums) // FAN)
        sums[level] = below_sums.reshape(-1, FAN).sum(axis=1)
        lowest = np.where(below_lows > 0, below_lows, np.inf).reshape(-1, FAN).min(axis=1)
        lows[level] = np.where(lowest < np.inf, lowest, 0)
        padded = slice(start, round_up(level.stop, FAN))
        below_sums, below_lows = sums[padded], lows[padded]
