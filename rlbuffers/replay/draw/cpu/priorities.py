"""Sets priorities, and works out the nodes above them afresh."""

import numpy as np

from rlbuffers.replay.draw.cpu.pick import priority_of, weight_of
from rlbuffers.replay.jit import inlined, kernel
from rlbuffers.replay.layout.cpu import header, holds
from rlbuffers.replay.layout.spec import PRIORITY
from rlbuffers.replay.layout.tree import FAN, MAX_PRIORITY


@kernel
def set_priorities(
    index: np.ndarray, state: np.ndarray, tree: np.ndarray, keys: np.ndarray, errors: np.ndarray
) -> int:
    """priority = max((|error| + eps) ** alpha, min_priority); of a key given twice, the larger.

    Returns -1, or the position of an error that is not finite, having changed nothing.
    """
    for entry, key in enumerate(keys):
        if key >= 0 and not np.isfinite(errors[entry]):
            return entry
    settings, first_leaf = header(index), header(index).first_leaf
    nodes = np.empty(len(keys), np.int64)
    for entry, key in enumerate(keys):
        nodes[entry] = first_leaf + key % settings.rows if holds(index, key) else -1
    for node in nodes:
        if node >= 0:
            tree[first_leaf + node] = 0.0
    for entry, node in enumerate(nodes):
        if node >= 0:
            power = (abs(errors[entry]) + settings.eps) ** settings.alpha
            priority = min(max(power, settings.min_priority), MAX_PRIORITY)
            tree[first_leaf + node] = max(tree[first_leaf + node], priority)
            state[0].max_priority = max(state[0].max_priority, priority)
    _refresh_ancestors(tree, first_leaf, nodes)
    return -1


@kernel
def reset_priorities(
    index: np.ndarray, state: np.ndarray, tree: np.ndarray, touched: np.ndarray
) -> None:
    """Gives each row of a journal's `touched` its priority."""
    first_leaf, nodes = header(index).first_leaf, np.empty(len(touched), np.int64)
    for entry, touch in enumerate(touched):
        priority = state[0].max_priority if touch.priority < 0 else touch.priority
        nodes[entry] = first_leaf + touch.row
        tree[first_leaf + nodes[entry]] = priority
        state[0].max_priority = max(state[0].max_priority, priority)
    _refresh_ancestors(tree, first_leaf, nodes)


@kernel
def normalize_weights(
    index: np.ndarray, tree: np.ndarray, keys: np.ndarray, weights: np.ndarray
) -> None:
    """weight = (lowest priority among the keys / the key's priority) ** beta.

    It starts from the priorities, since weights relative to the buffer can underflow float32.
    """
    rows, lowest = header(index).rows, np.inf
    for key in keys:
        lowest = min(lowest, priority_of(index, tree, key % rows))
    for sample, key in enumerate(keys):
        weights[sample] = weight_of(index, tree, PRIORITY, key % rows, lowest)


@inlined
def _refresh_ancestors(tree: np.ndarray, first_leaf: int, nodes: np.ndarray) -> None:
    """Level by level, from the leaves `nodes`, which it uses up. Entries of -1 are skipped."""
    # Near the top most nodes are shared. This remembers the recent ones, to do each about once.
    done = np.full(256, -1, np.int64)
    bits, one = tree.view(np.uint64), np.uint64(1)
    level = first_leaf
    while level > 0:
        lows = first_leaf if level == first_leaf else 0  # a leaf's lowest is its own priority
        for entry, child in enumerate(nodes):
            node = nodes[entry] = child // FAN - 1 if child >= 0 else -1
            if node < 0 or done[node & 255] == node:
                continue
            done[node & 255] = node
            # Positive floats order as their bits do. Less one, the bits of zero are the highest.
            total, lowest = 0.0, np.uint64(2**64 - 1)
            for sibling in range(FAN):
                total += tree[np.uint64(first_leaf + FAN * (node + 1) + sibling)]
                lowest = min(lowest, bits[np.uint64(lows + FAN * (node + 1) + sibling)] - one)
            tree[first_leaf + node], bits[node] = total, lowest + one
        level = level // FAN - 1
