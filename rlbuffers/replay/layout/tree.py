"""The layout of the priority tree.

Each node has FAN children: those of node n are FAN * (n + 1) onwards, and nodes 0 to FAN - 1 are
the top. The leaf of a row is node first_leaf + row. One float64 array holds a min tree and then a
sum tree: the lowest priority under each inner node, and the sum under every node. The two share
their leaves. Zero means that there is no transition.

A node is always worked out afresh from its children, never adjusted by a difference, so sums do
not drift.
"""

import numpy as np
import torch
from torch import Tensor

from rlbuffers.memory.layout import round_up

FAN = 16
MAX_PRIORITY = 1e250  # priorities are capped here, so that no sum overflows

# A row that gained a transition, with its priority or HIGHEST; or that lost one, with 0.
TOUCH = np.dtype([("row", np.int64), ("priority", np.float64)])
HIGHEST = -1.0  # so far; any value whose sign bit is set means this

_CHUNK = 1 << 20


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


def rebuild(tree: Tensor, rows: int) -> None:
    """Works out every inner node from the leaves, a chunk at a time."""
    start = first_leaf(rows)
    lows, sums = tree[:start], tree[start:]
    below_lows, end = sums, len(sums)
    while start:
        for first in range(start, end, _CHUNK):
            children = slice(first, min(first + _CHUNK, end))
            nodes = slice(first // FAN - 1, children.stop // FAN - 1)
            sums[nodes] = sums[children].view(-1, FAN).sum(1)
            low = below_lows[children].view(-1, FAN)
            lows[nodes] = low.where(low > 0, torch.inf).amin(1).nan_to_num(posinf=0)
        below_lows, start, end = lows, start // FAN - 1, round_up(end // FAN - 1, FAN)
