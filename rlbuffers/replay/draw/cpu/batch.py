"""Plans and gathers a batch in shares, as a C function that any number of threads can run at once.

Such a function takes one pointer, so its arguments are a struct, with arrays as addresses.
"""

import ctypes
import functools
import time
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch

from rlbuffers.ops.torch_internals import openmp_parallel
from rlbuffers.replay.draw.cpu.gather import (
    LEAF_COPY,
    Task,
    copy_table,
    gather,
    gather_encoded,
    room_bytes,
)
from rlbuffers.replay.draw.cpu.plan import plan_transitions
from rlbuffers.replay.jit import address, array_at, c_function, fetch_add, kernel, struct_at
from rlbuffers.replay.layout import index as ix
from rlbuffers.replay.layout.block import COLUMN, PLAN, BlockLayout
from rlbuffers.replay.layout.schema import RowFormat
from rlbuffers.replay.layout.spec import Draw

_COUNTERS = ("slots_taken", "slots_done")
_OF_ONE_CALL = ("slots", "share", "block", "keys", "offsets", "columns")
_ARRAYS = ("index", "index_words", "state", "tree", "tree_words", "arena")
_COPIES = ("copies", "copy_count", "encoded", "encoded_count", "decoder", "room_bytes")
_OPTIONS = ("row_bytes", "planned", "source", "relabel", "random_numbers")
_JOB = np.dtype(
    [(name, np.int64) for name in (*_COUNTERS, *_OF_ONE_CALL, *_ARRAYS, *_COPIES, *_OPTIONS)]
)
_SLOTS_TAKEN, _SLOTS_DONE = (8 * ix.word_of(_JOB, name) for name in _COUNTERS)

_BYTES_FOR_A_MISS = 400  # what could be copied while a slot waits for its random reads
_MOST_SLOTS = 4096  # of a share, so that what its plan prefetched is still in the cache
_SHARE_BYTES = 500_000  # about the most of a share, so that the threads finish together


class Batcher:
    """Fills the blocks of one kind of draw. `tables` is the index, state and tree.

    `decoder` is the address of the codec's. If `planned`, blocks come with their plan.
    """

    def __init__(
        self,
        tables: tuple[np.ndarray, ...],
        arena: np.ndarray,
        row_format: RowFormat,
        decoder: int,
        layout: BlockLayout,
        draw: Draw,
        planned: bool,
    ) -> None:
        index, state, tree = tables
        copies = copy_table(layout, row_format, encoded=False)
        encoded = copy_table(layout, row_format, encoded=True)
        self._kept_alive = (*tables, arena, copies, encoded)
        self._jobs = np.zeros(1, _JOB)
        self._job = job = self._jobs[0]
        job["index"], job["index_words"] = index.ctypes.data, len(index)
        job["state"] = state.ctypes.data
        job["tree"], job["tree_words"] = tree.ctypes.data, len(tree)
        job["arena"], job["row_bytes"] = arena.ctypes.data, arena.shape[1]
        job["copies"], job["copy_count"] = copies.ctypes.data, len(copies)
        job["encoded"], job["encoded_count"] = encoded.ctypes.data, len(encoded)
        job["decoder"], job["room_bytes"] = decoder, room_bytes(encoded)
        job["planned"], job["source"], job["relabel"] = planned, draw.source, draw.relabel
        job["random_numbers"] = draw.random_numbers
        self._address = self._jobs.ctypes.data
        self._work = _compiled().ctypes
        self._team = Team()

    def __call__(
        self, block: np.ndarray, keys: np.ndarray, offsets: np.ndarray, slots: int, nbytes: int
    ) -> None:
        work = nbytes + slots * _BYTES_FOR_A_MISS
        threads = self._team.size(work)
        shares = max(2 * threads - 1, nbytes // _SHARE_BYTES)
        share = min(-(-slots // shares), _MOST_SLOTS)
        _begin(self._address, slots, share, block, keys, offsets)
        self._team.run(self._work, self._address, threads, work)
        if self._job["slots_done"] != slots:  # a C function cannot raise
            raise MemoryError("There was no memory left to make a batch in.")


@kernel
def _begin(
    job_address: int,
    slots: int,
    share: int,
    block: np.ndarray,
    keys: np.ndarray,
    offsets: np.ndarray,
) -> None:
    """Fills in one call's part of the job. Python would take longer to find the addresses."""
    job = struct_at(job_address, _JOB)
    job.slots_taken, job.slots_done, job.slots, job.share = 0, 0, slots, share
    job.block, job.keys = address(block), address(keys)
    job.offsets, job.columns = address(offsets), len(offsets)


@functools.cache
def _compiled() -> Any:
    return c_function(_work, numba.types.voidptr)


def _work(job_ptr: Any) -> None:
    """Takes shares of the slots until none is left, and plans and gathers each."""
    jobs = numba.carray(job_ptr, 1, _JOB)
    job = jobs[0]
    index = array_at(job.index, job.index_words, np.int64)
    state = array_at(job.state, 1, ix.SAMPLER_STATE)
    tree = array_at(job.tree, job.tree_words, np.float64)
    keys = array_at(job.keys, job.slots, np.int64)  # read only where the source is GIVEN
    offsets = array_at(job.offsets, job.columns, np.int64)
    plans = array_at(job.block + offsets[COLUMN.plan], job.slots, PLAN)
    copies = array_at(job.copies, job.copy_count, LEAF_COPY)
    encoded = array_at(job.encoded, job.encoded_count, LEAF_COPY)
    room = np.empty(job.room_bytes, np.uint8)
    task = Task(job.arena, job.row_bytes, index, job.block, offsets, plans)
    while True:
        first = fetch_add(address(jobs) + _SLOTS_TAKEN, job.share)
        if first >= job.slots:
            break
        end = min(first + job.share, job.slots)
        if not job.planned:
            plan_transitions(
                index,
                state,
                tree,
                keys,
                job.block,
                offsets,
                first,
                end,
                job.source,
                job.relabel,
                job.random_numbers,
            )
        gather(task, copies, first, end)
        gather_encoded(task, encoded, first, end, job.decoder, room)
        fetch_add(address(jobs) + _SLOTS_DONE, end - first)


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
    """Runs a C function on torch's own OpenMP threads.

    Those are often still spinning from torch's last operation, and then start in microseconds. A
    pool of Python threads takes longer to wake than a batch of a megabyte takes to copy. In a fork
    the team is one thread, since OpenMP would wait for ever for the parent's.
    """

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
