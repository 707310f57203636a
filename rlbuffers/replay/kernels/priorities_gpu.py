"""Sets priorities, and works out the nodes above them afresh.

The work goes in phases, each of which must finish before the next: clear the leaves, raise each to
the largest priority given for it, then one phase for each level above.
"""

import struct

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlbuffers.ops import faults
from rlbuffers.ops.fault_kernels import claim, report
from rlbuffers.ops.launch import Launcher, kernel
from rlbuffers.replay import tree as layout
from rlbuffers.replay.kernels.common_gpu import (
    ALPHA,
    EPS,
    FAN,
    FIRST_LEAF,
    FLOOR,
    HIGHEST,
    LIVE,
    ROWS,
    holds,
    programs_for,
    record,
    setting,
)
from rlbuffers.replay.samplers import not_finite

_CEILING_BITS = tl.constexpr(struct.unpack("q", struct.pack("d", layout.CEILING))[0])
_TILE = 256
_ONE_PROGRAM = 2 * _TILE  # up to this many entries, barriers in one launch beat a launch a phase


def _describe(position: int, bits: int, _: int) -> ValueError:
    return not_finite(position, struct.unpack("d", struct.pack("q", bits))[0], skipped=True)


_NOT_FINITE = faults.register(_describe)


@kernel
def _set_priorities(
    index: tl.tensor,
    state: tl.tensor,
    tree: tl.tensor,
    given_keys: tl.tensor,
    given_errors: tl.tensor,
    given_fault: tl.tensor,
    site: tl.int64,
    count: tl.int64,
    first_phase: tl.int64,
    end_phase: tl.int64,
    RESET: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    first_leaf = tl.load(index + FIRST_LEAF)
    # Positive floats order as their bits do, so integer atomics find the largest.
    leaves = tree.to(tl.pointer_type(tl.int64)) + 2 * first_leaf
    phase = first_phase + 0
    while phase < end_phase:
        start = tl.program_id(0).to(tl.int64) * TILE
        while start < count:
            entry = start + tl.arange(0, TILE)
            key = tl.load(given_keys + entry, mask=entry < count, other=-1)
            row = key % tl.load(index + ROWS)
            if RESET:
                changes = key >= 0
            else:
                error = tl.load(given_errors + entry, mask=key >= 0, other=0.0).to(tl.float64)
                finite = tl.abs(error) < float("inf")
                changes = holds(index, key, finite)
            if phase == 0:
                tl.store(leaves + row, 0, mask=changes)
                if not RESET:
                    _record_first(given_fault, site, entry, error, ~finite, count)
            elif phase == 1:
                if RESET:
                    live = tl.load(record(index, row), mask=changes, other=0) & LIVE != 0
                    tl.store(leaves + row, tl.load(state + HIGHEST), mask=live)
                else:
                    bits = tl.where(changes, _priority_bits(index, tl.where(finite, error, 0.0)), 0)
                    tl.atomic_max(leaves + row, bits, mask=changes)
                    tl.atomic_max(state + HIGHEST, tl.max(bits, 0))
            else:
                _refresh_ancestor(tree, first_leaf, row, changes, phase - 1)
            start += tl.num_programs(0) * TILE
        tl.debug_barrier()
        phase += 1


@triton.jit
def _record_first(
    fault: tl.tensor,
    site: tl.tensor,
    entry: tl.tensor,
    error: tl.tensor,
    bad: tl.tensor,
    count: tl.tensor,
) -> None:
    first = tl.min(tl.where(bad, entry, count), 0)
    if first < count:  # noqa: SIM102 - Triton's `and` would evaluate the claim either way
        if claim(fault, site):
            bits = tl.sum(tl.where(entry == first, error.to(tl.int64, bitcast=True), 0), 0)
            report(fault, first, bits, first * 0)


@triton.jit
def _priority_bits(index: tl.tensor, error: tl.tensor) -> tl.tensor:
    base, alpha = tl.abs(error) + setting(index, EPS), setting(index, ALPHA)
    power = tl.exp(alpha * tl.log(tl.where(base > 0, base, 1.0)))
    power = tl.where((base == 0) & (base + alpha > 0), 0.0, power)  # 0 ** 0 is 1
    bits = tl.maximum(power, setting(index, FLOOR)).to(tl.int64, bitcast=True)
    return tl.minimum(bits, _CEILING_BITS)


@triton.jit
def _refresh_ancestor(
    tree: tl.tensor, first_leaf: tl.tensor, row: tl.tensor, mask: tl.tensor, height: tl.tensor
) -> None:
    node = first_leaf + tl.where(mask, row, 0)
    climbed = height * 0
    while climbed < height:
        node = node // FAN - 1
        climbed += 1
    children = FAN * (node[:, None] + 1) + tl.arange(0, FAN)[None, :]
    below = tl.where(height == 1, first_leaf, 0)  # a leaf's lowest is its own priority
    # Other threads have just written these, so the loads must pass by this one's cache.
    total = tl.sum(tl.load(tree + first_leaf + children, cache_modifier=".cg"), 1)
    lows = tl.load(tree + below + children, cache_modifier=".cg")
    lowest = tl.min(tl.where(lows > 0, lows, float("inf")), 1)
    tl.store(tree + first_leaf + node, total, mask=mask)
    tl.store(tree + node, tl.where(total > 0, lowest, 0.0), mask=mask)


class Priorities:
    """`tables` is the index, the state and the tree."""

    def __init__(self, tables: tuple[Tensor, ...], rows: int, device: torch.device) -> None:
        self._tables = tables
        self._phases = 2 + layout.inner_levels(rows)
        self._fault = faults.record(_NOT_FINITE, device)
        self._launchers = {
            dtype: Launcher(_set_priorities, device, num_warps=8, RESET=dtype is None, TILE=_TILE)
            for dtype in (None, torch.float32, torch.float64)
        }

    def set(self, keys: Tensor, errors: Tensor) -> None:
        """An error that is not finite is skipped, and recorded for `check`."""
        self._run(self._launchers[errors.dtype], keys, errors, len(keys))

    def reset(self, rows: Tensor, count: int) -> None:
        """Gives new transitions the highest priority so far, and rows that lost theirs none."""
        self._run(self._launchers[None], rows, rows, count)

    def _run(self, launch: Launcher, keys: Tensor, errors: Tensor, count: int) -> None:
        arguments = (*self._tables, keys, errors, self._fault, _NOT_FINITE.number, count)
        if count <= _ONE_PROGRAM:
            launch(1, *arguments, 0, self._phases)
        else:
            for phase in range(self._phases):
                launch(programs_for(count, _TILE), *arguments, phase, phase + 1)
