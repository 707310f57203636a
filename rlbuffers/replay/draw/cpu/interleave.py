"""Stacks frames along an inner axis, as for images whose channels come last.

A frame is then many runs of a few bytes. Vector shuffles move those several times as fast as a loop
does, but need constant sizes. So each pair of sizes is compiled to a C function of its own.
"""

import functools
from typing import Any

import numba

from rlbuffers.replay.jit import c_function, interleave_runs

_RUNS_AT_ONCE = 32  # with 16, runs of 3 bytes take over twice as long under AVX-512
_MOST_BYTES = 48  # of one run of all frames; wider vectors are slow to compile, and gain little


def interleaver(runs: int, run_bytes: int, stack: int) -> int:
    """The address of `interleave(out, first_frame, frame_stride, runs)`, or 0 if none would pay."""
    pays = runs >= _RUNS_AT_ONCE and stack > 1 and 0 < run_bytes * stack <= _MOST_BYTES
    return _compiled(run_bytes, stack).address if pays else 0


@functools.cache
def _compiled(run_bytes: int, stack: int) -> Any:
    def interleave(out: int, first_frame: int, frame_stride: int, runs: int) -> None:
        for start in range(0, runs, _RUNS_AT_ONCE):
            at = min(start, runs - _RUNS_AT_ONCE) * run_bytes  # the last piece may overlap
            interleave_runs(
                out + at * stack, first_frame + at, frame_stride, _RUNS_AT_ONCE, run_bytes, stack
            )

    interleave.__qualname__ += f"_{run_bytes}_{stack}"  # each gets a file in the cache
    return c_function(interleave, *[numba.int64] * 4)
