"""Chooses transitions. `pick_cpu` makes the same uniform choices, bit for bit."""

import triton
import triton.language as tl

from rlbuffers.replay.kernels.common_gpu import (
    BETA,
    COUNT,
    DRAWN,
    FAN,
    FIRST_LEAF,
    LIST,
    PRIORITY,
    SEED,
    setting,
)


@triton.jit
def random_bits(state: tl.tensor, number: tl.tensor) -> tl.tensor:
    """63 random bits: those at `number` in the unused part of the stream, which is SplitMix64."""
    z = (tl.load(state + DRAWN) + number).to(tl.uint64, bitcast=True) * 0x9E3779B97F4A7C15
    z += tl.load(state + SEED).to(tl.uint64, bitcast=True)
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return ((z ^ (z >> 31)) >> 1).to(tl.int64, bitcast=True)


@triton.jit
def random_fraction(state: tl.tensor, number: tl.tensor) -> tl.tensor:
    """From 0 up to 1."""
    return (random_bits(state, number) >> 10).to(tl.float64) * (2.0**-53)


@triton.jit
def pick_row(
    index: tl.tensor, state: tl.tensor, tree: tl.tensor, SOURCE: tl.constexpr, number: tl.tensor
) -> tl.tensor:
    """A live row for each entry of the vector `number`. In an empty buffer, row 0."""
    if SOURCE == PRIORITY:
        first_leaf = tl.load(index + FIRST_LEAF)
        total = tl.sum(tl.load(tree + first_leaf + tl.arange(0, FAN)), 0)
        left = random_fraction(state, number) * total
        node = number * 0 - 1
        level = first_leaf * 0
        while level <= first_leaf:
            node, left = descend(tree, first_leaf, node, left)
            level = FAN * (level + 1)
        row = node - first_leaf
    else:
        place = random_bits(state, number) % tl.maximum(tl.load(index + COUNT), 1)
        row = tl.load(index + tl.load(index + LIST) + place)
    return row


@triton.jit
def descend(
    tree: tl.tensor, first_leaf: tl.tensor, node: tl.tensor, left: tl.tensor
) -> tuple[tl.tensor, ...]:
    """The child in whose share `left` falls, and what is left within it.

    Where rounding leaves too much, it is the last child that has a share: never an empty one.
    """
    lane = tl.arange(0, FAN)[None, :]
    first = FAN * (node + 1)
    share = tl.load(tree + first_leaf + first[:, None] + lane)
    earlier = tl.load(tree + first_leaf + first[:, None] + lane - 1, mask=lane > 0, other=0.0)
    running = tl.cumsum(earlier, 1)
    chosen = tl.max(tl.where((share > 0) & (running <= left[:, None]), lane, 0), 1)
    return first + chosen, left - tl.sum(tl.where(lane == chosen[:, None], running, 0.0), 1)


@triton.jit
def priority_of(index: tl.tensor, tree: tl.tensor, row: tl.tensor) -> tl.tensor:
    return tl.load(tree + 2 * tl.load(index + FIRST_LEAF) + row)


@triton.jit
def weight_of(index: tl.tensor, tree: tl.tensor, SOURCE: tl.constexpr, row: tl.tensor) -> tl.tensor:
    if SOURCE == PRIORITY:
        lows = tl.load(tree + tl.arange(0, FAN))
        lowest = tl.min(tl.where(lows > 0, lows, float("inf")), 0)
        priority = priority_of(index, tree, row)
        ratio = tl.where(priority > 0, lowest, 1.0) / tl.where(priority > 0, priority, 1.0)
        weight = tl.exp(setting(index, BETA) * tl.log(ratio)).to(tl.float32)
    else:
        weight = (row * 0 + 1).to(tl.float32)
    return weight
