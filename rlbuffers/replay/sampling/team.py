"""Runs a C function on torch's own CPU threads.

Those are often still spinning from torch's last operation, and then start in microseconds. A pool
of Python threads takes longer to wake than a batch of a megabyte takes to copy.
"""

import ctypes
import functools
import time
from pathlib import Path
from typing import Any

import torch

from rlbuffers.ops.torch_internals import openmp_parallel

_LEAST_WORK = 200_000  # bytes; less is copied before the threads have started
_SLOWEST_THREAD = 1e9  # bytes a second
_STALL = 2e-3  # seconds beyond what that thread would take
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC


@functools.cache
def _openmp() -> Any:
    start = openmp_parallel()
    if start is not None:
        start.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        start.restype = None
    return start


def _is_forked() -> bool:
    """Linux knows, also of a fork that came before this module was imported."""
    try:
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
    except OSError:
        return True
    return bool(int(flags) & _FORKED_WITHOUT_EXEC)


class Team:
    """An OpenMP team. In a fork it is one thread: OpenMP would wait for ever for the parent's."""

    forks_are_safe = False  # for a parent that never uses torch's threads

    def __init__(self) -> None:
        self._start: Any = _openmp() if self.forks_are_safe or not _is_forked() else None
        self._alone_until = 0.0

    def size(self, work: int) -> int:
        """All threads or one: OpenMP ends the threads that a smaller team leaves out."""
        if work < _LEAST_WORK or self._start is None or time.perf_counter() < self._alone_until:
            return 1
        return torch.get_num_threads()

    def run(self, function: Any, argument: int, threads: int, work: int) -> None:
        """Calls `function(argument)` on each thread, without the GIL, and waits for all."""
        if threads == 1:
            function(argument)
            return
        start = time.perf_counter()
        self._start(function, argument, threads, 0)
        end = time.perf_counter()
        # On a busy machine the team waits for a thread that has no core. Then one is quicker.
        if end - start > _STALL + work / _SLOWEST_THREAD:
            self._alone_until = end + 10 * (end - start)
