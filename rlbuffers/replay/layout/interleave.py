"""Joins and splits stacks along an inner axis, as for images whose channels come last.

A frame is then many runs of a few bytes. Vector shuffles move those several times as fast as a loop
does, but need constant sizes. So each pair of sizes is compiled to functions of its own.
"""

import functools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from rlbuffers.replay.jit import address, c_function, interleave_runs, kernel, separate_runs
from rlbuffers.replay.layout.schema import Leaf

_RUNS_AT_ONCE = 32  # with 16, runs of 3 bytes take over twice as long under AVX-512
_MOST_BYTES = 48  # of one run of all frames; wider vectors are slow to compile, and gain little

Separator = Callable[[np.ndarray, np.ndarray], None]


def interleaver(leaf: Leaf, stack: int) -> int:
    """The address of `interleave(out, first_frame, frame_stride, runs)`, or 0 if none would pay."""
    sizes = _sizes(leaf, stack)
    return _interleaver(*sizes).address if sizes else 0


def separator(leaf: Leaf) -> Separator | None:
    """`separate(frames, stacks)` for contiguous bytes, [N, stack, frame] and [n <= N, all]."""
    sizes = _sizes(leaf, leaf.field.stack)
    return _separator(*sizes) if sizes else None


def _sizes(leaf: Leaf, stack: int) -> tuple[int, int] | None:
    run_bytes = leaf.inner * leaf.field.store.itemsize
    pays = leaf.outer >= _RUNS_AT_ONCE and stack > 1 and 0 < run_bytes * stack <= _MOST_BYTES
    return (run_bytes, stack) if pays else None


@functools.cache
def _interleaver(run_bytes: int, stack: int) -> Any:
    def interleave(out: int, first_frame: int, frame_stride: int, runs: int) -> None:
        for start in range(0, runs, _RUNS_AT_ONCE):
            at = min(start, runs - _RUNS_AT_ONCE) * run_bytes  # the last piece may overlap
            joined = out + at * stack
            interleave_runs(joined, first_frame + at, frame_stride, _RUNS_AT_ONCE, run_bytes, stack)

    interleave.__qualname__ += f"_{run_bytes}_{stack}"  # each gets a file in the cache
    return c_function(interleave, *[numba.int64] * 4)


@functools.cache
def _separator(run_bytes: int, stack: int) -> Separator:
    def separate(frames: np.ndarray, stacks: np.ndarray) -> None:
        frame_bytes, piece = frames.shape[2], _RUNS_AT_ONCE * run_bytes
        for i in range(len(stacks)):
            for start in range(0, frame_bytes, piece):
                at = min(start, frame_bytes - piece)
                joined, first = address(stacks[i]) + at * stack, address(frames[i]) + at
                separate_runs(joined, first, frame_bytes, _RUNS_AT_ONCE, run_bytes, stack)

    separate.__qualname__ += f"_{run_bytes}_{stack}"
    return kernel(separate)
