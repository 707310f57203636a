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
from rlbuffers.ops.launch import Launcher, kernel, programs_for
from rlbuffers.replay.draw.gpu.pick import FAN, priority_of
from rlbuffers.replay.layout import tree
from rlbuffers.replay.layout.gpu import (
    LIVE,
    TOUCH_PRIORITY,
    TOUCH_WORDS,
    holds,
    limited_bits,
    record,
    setting,
    word_of,
)
from rlbuffers.replay.samplers import not_finite

_TILE = 256
ONE_PROGRAM = 2 * _TILE  # up to this many entries, barriers in one launch beat a launch a phase


def _describe(position: int, bits: int, _: int) -> ValueError:
    return not_finite(position, struct.unpack("d", struct.pack("q", bits))[0], skipped=True)


_NOT_FINITE = faults.register(_describe)


@kernel(unaligned=("keys_ptr", "errors_ptr", "fault_ptr"))
def _set_priorities(
    index_ptr: tl.tensor,
    state_ptr: tl.tensor,
    tree_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    errors_ptr: tl.tensor,
    fault_ptr: tl.tensor,
    site: tl.int64,
    count: tl.int64,
    first_phase: tl.int64,
    end_phase: tl.int64,
    RESET: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """priority = max((|error| + eps) ** alpha, min_priority); of a key given twice, the larger.

    With RESET, `keys_ptr` has a journal's `touched`, and each live row of it gets its priority.
    """
    first_leaf = tl.load(index_ptr + word_of("header", "first_leaf"))
    # Positive floats order as their bits do, so integer atomics find the largest.
    leaves_ptr = tree_ptr.to(tl.pointer_type(tl.int64)) + 2 * first_leaf
    highest_ptr = state_ptr + word_of("state", "max_priority")
    phase = first_phase + 0
    while phase < end_phase:
        start = tl.program_id(0).to(tl.int64) * TILE
        while start < count:
            entry = start + tl.arange(0, TILE)
            key_ptr = keys_ptr + (entry * TOUCH_WORDS if RESET else entry)
            key = tl.load(key_ptr, mask=entry < count, other=-1)
            row = key % tl.load(index_ptr + word_of("header", "rows"))
            if RESET:
                changes = key >= 0
            else:
                error = tl.load(errors_ptr + entry, mask=key >= 0, other=0.0).to(tl.float64)
                finite = tl.abs(error) < float("inf")
                changes = holds(index_ptr, key, finite)
            if phase == 0:
                tl.store(leaves_ptr + row, 0, mask=changes)
                if not RESET:
                    _report_first(fault_ptr, site, entry, error, ~finite, count)
            elif phase == 1:
                if RESET:
                    live = tl.load(record(index_ptr, row), mask=changes, other=0) & LIVE != 0
                    bits = tl.load(key_ptr + TOUCH_PRIORITY, mask=entry < count, other=0)
                    bits = tl.where(live, tl.where(bits < 0, tl.load(highest_ptr), bits), 0)
                else:
                    bits = tl.where(
                        changes, _priority_bits(index_ptr, tl.where(finite, error, 0.0)), 0
                    )
                tl.atomic_max(leaves_ptr + row, bits, mask=changes, sem="relaxed")
                tl.atomic_max(highest_ptr, tl.max(bits, 0), sem="relaxed")
            else:
                _refresh_ancestor(tree_ptr, first_leaf, row, changes, phase - 1)
            start += tl.num_programs(0) * TILE
        tl.debug_barrier()
        phase += 1


@triton.jit
def _report_first(
    fault_ptr: tl.tensor,
    site: tl.tensor,
    entry: tl.tensor,
    error: tl.tensor,
    bad: tl.tensor,
    count: tl.tensor,
) -> None:
    first = tl.min(tl.where(bad, entry, count), 0)
    if first < count:  # noqa: SIM102 - Triton's `and` would evaluate the claim either way
        if claim(fault_ptr, site):
            bits = tl.sum(tl.where(entry == first, error.to(tl.int64, bitcast=True), 0), 0)
            report(fault_ptr, first, bits, first * 0)


@triton.jit
def _priority_bits(index_ptr: tl.tensor, error: tl.tensor) -> tl.tensor:
    base, alpha = tl.abs(error) + setting(index_ptr, "eps"), setting(index_ptr, "alpha")
    power = tl.exp(alpha * tl.log(tl.where(base > 0, base, 1.0)))
    power = tl.where((base == 0) & (base + alpha > 0), 0.0, power)  # 0 ** 0 is 1
    return limited_bits(index_ptr, power)


@triton.jit
def _refresh_ancestor(
    tree_ptr: tl.tensor, first_leaf: tl.tensor, row: tl.tensor, mask: tl.tensor, height: tl.tensor
) -> None:
    node = first_leaf + tl.where(mask, row, 0)
    climbed = height * 0
    while climbed < height:
        node = node // FAN - 1
        climbed += 1
    children = FAN * (node[:, None] + 1) + tl.arange(0, FAN)[None, :]
    below = tl.where(height == 1, first_leaf, 0)  # a leaf's lowest is its own priority
    # Other threads have just written these, so the loads must pass by this one's cache.
    total = tl.sum(tl.load(tree_ptr + first_leaf + children, cache_modifier=".cg"), 1)
    lows = tl.load(tree_ptr + below + children, cache_modifier=".cg")
    lowest = tl.min(tl.where(lows > 0, lows, float("inf")), 1)
    tl.store(tree_ptr + first_leaf + node, total, mask=mask)
    tl.store(tree_ptr + node, tl.where(total > 0, lowest, 0.0), mask=mask)


@kernel(unaligned=("keys_ptr", "weights_ptr"))
def _normalize_weights(
    index_ptr: tl.tensor,
    tree_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    samples: tl.int64,
    key_stride: tl.int64,
    TILE: tl.constexpr,
) -> None:
    """weight = (lowest priority among the keys / the key's priority) ** beta; 0 for a key of -1.

    It starts from the priorities, since weights relative to the buffer can underflow float32.
    One program does it all, so that the minimum needs no second launch.
    """
    lows = tl.full((TILE,), float("inf"), tl.float64)
    start = tl.program_id(0).to(tl.int64)
    while start < samples:
        sample = start + tl.arange(0, TILE)
        key = tl.load(keys_ptr + sample * key_stride, mask=sample < samples, other=-1)
        priority = _priority_of_key(index_ptr, tree_ptr, key)
        lows = tl.where((priority > 0) & (priority < lows), priority, lows)
        start += TILE
    lowest = tl.min(lows, 0)
    start = tl.program_id(0).to(tl.int64)
    while start < samples:
        sample = start + tl.arange(0, TILE)
        key = tl.load(keys_ptr + sample * key_stride, mask=sample < samples, other=-1)
        priority = _priority_of_key(index_ptr, tree_ptr, key)
        ratio = tl.where(priority > 0, lowest, 1.0) / tl.where(priority > 0, priority, 1.0)
        weight = tl.where(priority > 0, tl.exp(setting(index_ptr, "beta") * tl.log(ratio)), 0.0)
        tl.store(weights_ptr + sample, weight.to(tl.float32), mask=sample < samples)
        start += TILE


@triton.jit
def _priority_of_key(index_ptr: tl.tensor, tree_ptr: tl.tensor, key: tl.tensor) -> tl.tensor:
    row = tl.maximum(key, 0) % tl.load(index_ptr + word_of("header", "rows"))
    return tl.where(key >= 0, priority_of(index_ptr, tree_ptr, row), 0.0)


class Priorities:
    """Launches these kernels. `tables` is the index, the state and the tree."""

    def __init__(
        self, tables: tuple[Tensor, ...], rows: int, device: torch.device, own_faults: faults.Faults
    ) -> None:
        self._tables = tables
        self._phases = 2 + tree.inner_levels(rows)
        self._fault = own_faults.report_for(_NOT_FINITE, device)
        self._launchers = {
            dtype: Launcher(_set_priorities, device, num_warps=8, RESET=dtype is None, TILE=_TILE)
            for dtype in (None, torch.float32, torch.float64)
        }
        self._normalize = Launcher(_normalize_weights, device, num_warps=8, TILE=_TILE)

    def set(self, keys: Tensor, errors: Tensor) -> None:
        """An error that is not finite is skipped, and reported."""
        self._run(self._launchers[errors.dtype], keys, errors, len(keys))

    def reset(self, touched: Tensor, count: int) -> None:
        """`touched` has the int64 words of a journal's. A row of -1 is skipped."""
        self._run(self._launchers[None], touched, touched, count)

    def normalize_weights(self, keys: Tensor, weights: Tensor) -> None:
        """Rewrites the weights of a batch. `keys` has one for each, and may have a stride."""
        index, _, priorities = self._tables
        self._normalize(1, index, priorities, keys, weights, len(weights), keys.stride(0))

    def _run(self, launch: Launcher, keys: Tensor, errors: Tensor, count: int) -> None:
        arguments = (*self._tables, keys, errors, self._fault, _NOT_FINITE.number, count)
        if count <= ONE_PROGRAM:
            launch(1, *arguments, 0, self._phases)
        else:
            for phase in range(self._phases):
                launch(programs_for(count, _TILE), *arguments, phase, phase + 1)
