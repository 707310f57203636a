"""Copies the planned rows from the arena into the block, and widens narrow fields on the way.

The arena may be pinned host memory, so each frame is loaded once and stored everywhere it belongs.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlbuffers.memory.field import type_name
from rlbuffers.ops.launch import Launcher, kernel, programs_for, tile_shape
from rlbuffers.replay.layout.block import BlockLayout, Copy
from rlbuffers.replay.layout.block_gpu import PLAN_WORDS, column, plan_word
from rlbuffers.replay.layout.index_gpu import shifted, state_word

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_NARROW = 32  # words, at most, of a leaf that shares its programs with others
_SHARED_ROWS = 32  # slots of such a program


@dataclass(frozen=True)
class Job:
    """A `Copy` in words: the widest that fit where nothing is converted, else the elements.

    It is no named tuple, since Triton drops the names of one that is inside another tuple.
    """

    stored: str  # the type in the arena
    wanted: str  # the type in the block
    offset: int  # of the frame in a row
    row_words: int
    frame_words: int
    run_words: int
    stack: int
    row_word: int
    column: int
    before: int
    next_column: int
    next_before: int
    frames: int  # that a slot may need: those of obs, then those of next_obs
    first_frame: int  # of those, where a job does only some
    shares: bool  # its programs do the next job too
    reach: int  # how many later slots of a sequence can share a frame
    tile_rows: int
    tile_columns: int
    chunks: int  # tiles across a frame


@kernel()
def _gather(
    arena_ptr: tl.tensor,
    index_ptr: tl.tensor,
    state_ptr: tl.tensor,
    block_ptr: tl.tensor,
    slots: tl.int64,
    drawn: tl.int64,
    JOBS: tl.constexpr,
) -> None:
    """For each slot and job: column[slot] = the `stack` frames that end at the planned row.

    For next_obs, they end `ahead` rows later. The programs are dealt out to the jobs in order.
    """
    program = tl.program_id(0).to(tl.int64)
    if program == 0:  # the plan is made, so its random numbers are used up
        drawn_ptr = state_ptr + state_word("drawn")
        tl.store(drawn_ptr, tl.load(drawn_ptr) + drawn)
    for j in tl.static_range(len(JOBS)):
        program = _copy(arena_ptr, index_ptr, block_ptr, slots, program, _nth(JOBS, j))


@triton.constexpr_function
def _nth(jobs: tuple[Job, ...], number: int) -> Job:
    """A job as a constant. Triton 3.6 cannot pass on what indexing within a kernel gives."""
    return jobs[number]


@triton.jit
def _copy(
    arena_ptr: tl.tensor,
    index_ptr: tl.tensor,
    block_ptr: tl.tensor,
    slots: tl.tensor,
    program: tl.tensor,
    JOB: tl.constexpr,
) -> tl.tensor:
    """Does the job's share of `program`, and returns its number among the later jobs' programs."""
    programs = (slots + JOB.tile_rows - 1) // JOB.tile_rows * JOB.frames * JOB.chunks
    if (program >= 0) & (program < programs):
        frame = JOB.first_frame + program // JOB.chunks % JOB.frames
        slot = program // (JOB.chunks * JOB.frames) * JOB.tile_rows + tl.arange(0, JOB.tile_rows)
        word = (program % JOB.chunks * JOB.tile_columns + tl.arange(0, JOB.tile_columns))[None, :]
        plan_ptr = block_ptr.to(tl.pointer_type(tl.int32)) + slot * PLAN_WORDS
        used = slot < slots
        row = tl.load(plan_ptr + JOB.row_word, mask=used, other=-1).to(tl.int64)
        filled = row >= 0
        # `place` counts frames from the oldest of obs. One that obs has is not loaded for next_obs.
        place = slot * 0 + frame
        if JOB.next_column >= 0:
            ahead = tl.load(plan_ptr + plan_word("ahead"), mask=used, other=0)
            joined = tl.load(plan_ptr + plan_word("joined"), mask=used, other=0) != 0
            place = tl.where(frame < JOB.stack, place, place - JOB.stack + ahead)
            used = used & tl.where(frame < JOB.stack, ~joined, place >= JOB.stack)
            row = shifted(index_ptr, row, place - (JOB.stack - 1))
        words_ptr = arena_ptr.to(tl.pointer_type(_bits(JOB.stored)))
        source_ptr = words_ptr + row[:, None] * JOB.row_words + JOB.offset + word
        inside = (used & filled)[:, None] & (word < JOB.frame_words)
        value = _widened(tl.load(source_ptr, mask=inside, other=0), JOB)

        out_ptr = column(block_ptr, slots, JOB.before, JOB.column, _bits(JOB.wanted))
        for later in tl.static_range(JOB.reach + 1):
            if later > 0:
                later_ptr = plan_ptr + later * PLAN_WORDS
                used = used & (slot + later < slots)
                used = tl.load(later_ptr + plan_word("joined"), mask=used, other=0) != 0
                ahead = tl.load(later_ptr + plan_word("ahead"), mask=used, other=0)
            _store(out_ptr, slot + later, place - later, word, value, used, JOB)
            if JOB.next_column >= 0:
                next_ptr = column(
                    block_ptr, slots, JOB.next_before, JOB.next_column, _bits(JOB.wanted)
                )
                _store(next_ptr, slot + later, place - later - ahead, word, value, used, JOB)
    return program if JOB.shares else program - programs


@triton.jit
def _store(
    out_ptr: tl.tensor,
    slot: tl.tensor,
    place: tl.tensor,
    word: tl.tensor,
    value: tl.tensor,
    used: tl.tensor,
    JOB: tl.constexpr,
) -> None:
    """Writes frame number `place` of each slot's stack, where the stack has such a frame."""
    if JOB.run_words == JOB.frame_words:
        within = word
    else:
        within = word // JOB.run_words * (JOB.stack * JOB.run_words) + word % JOB.run_words
    start = slot * (JOB.stack * JOB.frame_words) + place * JOB.run_words
    inside = (used & (place >= 0) & (place < JOB.stack))[:, None] & (word < JOB.frame_words)
    tl.store(out_ptr + start[:, None] + within, value, mask=inside)


@triton.constexpr_function
def _bits(name: str) -> Any:
    """The type in which values of the named type are moved."""
    return getattr(tl, {"bfloat16": "uint16", "bool": "uint8"}.get(name, name))


@triton.jit
def _widened(value: tl.tensor, JOB: tl.constexpr) -> tl.tensor:
    if JOB.stored != JOB.wanted:
        if JOB.stored == "bfloat16":
            value = (value.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
        if JOB.wanted == "bfloat16":
            value = (value.to(tl.float32).to(tl.uint32, bitcast=True) >> 16).to(tl.uint16)
        else:
            value = value.to(_bits(JOB.wanted))
    return value


class Gather:
    def __init__(
        self,
        layout: BlockLayout,
        row_bytes: int,
        sequences: bool,
        device: torch.device,
        over_the_bus: bool,
    ) -> None:
        jobs = [_job(copy, layout, row_bytes, sequences) for copy in layout.copies]
        jobs = _share_programs(jobs)
        self._work = [(job.tile_rows, job.frames * job.chunks) for job in jobs if not job.shares]
        # Two warps let more programs share an SM, which hides the latency of GPU memory.
        warps = 4 if over_the_bus else 2
        self._launch = Launcher(_gather, device, num_warps=warps, JOBS=tuple(jobs))

    def __call__(
        self, arena: Tensor, index: Tensor, state: Tensor, block: Tensor, slots: int, drawn: int
    ) -> None:
        programs = sum([programs_for(slots, rows) * each for rows, each in self._work])
        self._launch(programs or 1, arena, index, state, block, slots, drawn)


def _share_programs(jobs: list[Job]) -> list[Job]:
    """Has one program copy all the narrow leaves of its slots. Neighbours in a row share sectors,
    which then come from its cache, and cross the bus once."""
    narrow = [job for job in jobs if job.stack == 1 and job.tile_columns <= _NARROW]
    if len(narrow) < 2:
        return jobs
    rows = min(_SHARED_ROWS, *(job.tile_rows for job in narrow))
    parts = [
        replace(job, frames=1, first_frame=frame, shares=True, tile_rows=rows)
        for job in narrow
        for frame in range(job.frames)
    ]
    return [
        *(job for job in jobs if job not in narrow),
        *parts[:-1],
        replace(parts[-1], shares=False),
    ]


def _job(copy: Copy, layout: BlockLayout, row_bytes: int, sequences: bool) -> Job:
    leaf, field = copy.leaf, copy.leaf.field
    run = leaf.inner * field.store.itemsize
    stored, wanted = field.store, field.dtype
    if stored == wanted:
        stored = wanted = _WORDS[math.gcd(run, 8)]
    word = stored.itemsize
    words, paired = leaf.frame_bytes // word, copy.next_column >= 0
    rows, columns = tile_shape(words, word)
    return Job(
        stored=type_name(stored),
        wanted=type_name(wanted),
        offset=leaf.offset // word,
        row_words=row_bytes // word,
        frame_words=words,
        run_words=run // word,
        stack=copy.stack,
        row_word=copy.row_word,
        column=copy.column,
        before=layout.columns[copy.column].before,
        next_column=copy.next_column,
        next_before=layout.columns[copy.next_column].before,
        frames=copy.stack * (2 if paired else 1),
        first_frame=0,
        shares=False,
        reach=copy.stack if paired and sequences else 0,
        tile_rows=rows,
        tile_columns=columns,
        chunks=programs_for(words, columns),
    )
