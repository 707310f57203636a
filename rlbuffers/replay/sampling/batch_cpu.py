"""Plans and gathers a batch in shares, as a C function that any number of threads can run at once.

Such a function takes one pointer, so its arguments are a struct, with arrays as addresses.
"""

import functools
from typing import Any

import numba
import numpy as np

from rlbuffers.replay.jit import address, array_at, c_function, fetch_add, kernel, struct_at
from rlbuffers.replay.layout import index as ix
from rlbuffers.replay.layout.block import COLUMN, PLAN, BlockLayout
from rlbuffers.replay.layout.draw import Draw
from rlbuffers.replay.layout.segments import padded_bytes
from rlbuffers.replay.sampling.gather_cpu import COPY, Task, copy_table, gather, gather_packed
from rlbuffers.replay.sampling.plan_cpu import plan_transitions
from rlbuffers.replay.sampling.team import Team

_COUNTERS = ("slots_taken", "slots_done")
_OF_ONE_CALL = ("slots", "share", "block", "keys", "offsets", "columns")
_ARRAYS = ("index", "index_words", "state", "tree", "tree_words", "arena")
_COPIES = ("copies", "copy_count", "packed", "packed_count", "frame_bytes")
_OPTIONS = ("row_bytes", "planned", "source", "relabel", "random_numbers")
_JOB = np.dtype(
    [(name, np.int64) for name in (*_COUNTERS, *_OF_ONE_CALL, *_ARRAYS, *_COPIES, *_OPTIONS)]
)
_SLOTS_TAKEN, _SLOTS_DONE = (8 * ix.word_of(_JOB, name) for name in _COUNTERS)

_BYTES_FOR_A_MISS = 400  # what could be copied while a slot waits for its random reads
_MOST_SLOTS = 4096  # of a share, so that what its plan prefetched is still in the cache


class Batcher:
    """For one kind of draw. `tables` is the index, state and tree.

    If `planned`, blocks come with their plan.
    """

    def __init__(
        self,
        tables: tuple[np.ndarray, ...],
        arena: np.ndarray,
        layout: BlockLayout,
        draw: Draw,
        planned: bool,
    ) -> None:
        index, state, tree = tables
        copies, packed = copy_table(layout, packed=False), copy_table(layout, packed=True)
        self._kept_alive = (*tables, arena, copies, packed)
        self._jobs = np.zeros(1, _JOB)
        self._job = job = self._jobs[0]
        job["index"], job["index_words"] = index.ctypes.data, len(index)
        job["state"] = state.ctypes.data
        job["tree"], job["tree_words"] = tree.ctypes.data, len(tree)
        job["arena"], job["row_bytes"] = arena.ctypes.data, arena.shape[1]
        job["copies"], job["copy_count"] = copies.ctypes.data, len(copies)
        job["packed"], job["packed_count"] = packed.ctypes.data, len(packed)
        job["frame_bytes"] = padded_bytes((packed["runs"] * packed["run_bytes"]).max(initial=0))
        job["planned"], job["source"], job["relabel"] = planned, draw.source, draw.relabel
        job["random_numbers"] = draw.random_numbers
        self._address, self._work, self._team = self._jobs.ctypes.data, _compiled().ctypes, Team()

    def __call__(
        self, block: np.ndarray, keys: np.ndarray, offsets: np.ndarray, slots: int, nbytes: int
    ) -> None:
        work = nbytes + slots * _BYTES_FOR_A_MISS
        threads = self._team.size(work)
        share = min(-(-slots // (2 * threads - 1)), _MOST_SLOTS)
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
    return c_function(_work)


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
    copies = array_at(job.copies, job.copy_count, COPY)
    packed = array_at(job.packed, job.packed_count, COPY)
    frame = np.empty(job.frame_bytes, np.uint8)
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
        gather_packed(task, packed, first, end, frame)
        fetch_add(address(jobs) + _SLOTS_DONE, end - first)
