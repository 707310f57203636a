"""Copies the planned rows from the arena into the block, decoding and widening on the way.

The arena may be pinned host memory, so each frame is loaded once and stored everywhere it belongs.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlbuffers.ops.launch import Launcher, kernel, nth, programs_for
from rlbuffers.replay.draw.gpu.jobs import SEGMENT_BYTES, TABLE_COLUMNS, TILE_ROWS, Jobs
from rlbuffers.replay.draw.gpu.plan import plan_tile
from rlbuffers.replay.layout.block import BlockLayout
from rlbuffers.replay.layout.gpu import PLAN_WORDS, column, moved_as, shifted, word_of
from rlbuffers.replay.layout.schema import RowFormat, Schema
from rlbuffers.replay.layout.spec import GIVEN, Draw

# Up to this many programs, planning the same slots in several costs less than a second launch.
ONE_LAUNCH_PROGRAMS = 1024

_TILE_ROWS = tl.constexpr(TILE_ROWS)
_SEGMENT_WORDS = tl.constexpr(SEGMENT_BYTES // 4)
_TABLE_COLUMNS = tl.constexpr(TABLE_COLUMNS)
_ENTRY_WORDS = tl.constexpr(len(TABLE_COLUMNS))


@kernel(unaligned=("keys_ptr",))
def _gather(
    arena_ptr: tl.tensor,
    index_ptr: tl.tensor,
    state_ptr: tl.tensor,
    tree_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    table_ptr: tl.tensor,
    block_ptr: tl.tensor,
    slots: tl.int64,
    drawn: tl.int64,
    JOBS: tl.constexpr,
    KINDS: tl.constexpr,
    TABLE_ROWS: tl.constexpr,
    PLAN_ROWS: tl.constexpr,
    DRAW: tl.constexpr,
    RANDOM_NUMBERS: tl.constexpr,
    REWARDS: tl.constexpr,
    DISCOUNTS: tl.constexpr,
    DECODE: tl.constexpr,
) -> None:
    """For each slot and job: column[slot] = the `stack` frames that end at the planned row.

    For next_obs, they end `ahead` rows later. The programs are dealt out to the compiled jobs in
    order, and then to the rows of the table. With `PLAN_ROWS`, each first plans its own tile.
    """
    program = tl.program_id(0).to(tl.int64)
    if PLAN_ROWS > 0:
        first, later = program * 0, program
        for j in tl.static_range(len(JOBS)):
            first, later = _first_slot(first, slots, later, nth(JOBS, j))
        if TABLE_ROWS > 0:
            first = tl.where(later >= 0, later // TABLE_ROWS * _TILE_ROWS, first)
        tables = (index_ptr, state_ptr, tree_ptr, keys_ptr)
        first -= first % PLAN_ROWS
        plan_tile(
            tables, block_ptr, slots, first, DRAW, RANDOM_NUMBERS, REWARDS, DISCOUNTS, PLAN_ROWS
        )
        tl.debug_barrier()

    memory = (arena_ptr, index_ptr, block_ptr, slots)
    for j in tl.static_range(len(JOBS)):
        program = _compiled_job(memory, program, nth(JOBS, j), DECODE)
    if TABLE_ROWS > 0:  # noqa: SIM102 - one condition is a constant, and the other is not
        if program >= 0:
            entry_ptr = table_ptr + 1 + program % TABLE_ROWS * _ENTRY_WORDS
            for k in tl.static_range(len(KINDS)):
                if _entry(entry_ptr, "kind") == k:
                    _listed_job(memory, program // TABLE_ROWS, entry_ptr, nth(KINDS, k))

    last = tl.program_id(0) == 0
    if PLAN_ROWS > 0:
        # The table's first word is 0 again exactly when every program has come this far.
        share = tl.where(last, 1 - tl.num_programs(0), 1).to(tl.int64)
        last = tl.atomic_add(table_ptr, share) + share == 0
    if last:  # the plan is made, so its random numbers are used up
        drawn_ptr = state_ptr + word_of("state", "drawn")
        tl.store(drawn_ptr, tl.load(drawn_ptr) + drawn)


@triton.constexpr_function
def _table_column(name: str) -> int:
    return list(_TABLE_COLUMNS.value).index(name)


@triton.jit
def _entry(entry_ptr: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    return tl.load(entry_ptr + _table_column(NAME))


@triton.jit
def _programs(slots: tl.tensor, JOB: tl.constexpr) -> tl.tensor:
    return (slots + JOB.tile_rows - 1) // JOB.tile_rows * JOB.frames * JOB.chunks


@triton.jit
def _first_slot(
    first: tl.tensor, slots: tl.tensor, program: tl.tensor, JOB: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Where `program` starts, if it is this job's or a later one's; and its number among those."""
    first = tl.where(program >= 0, program // (JOB.chunks * JOB.frames) * JOB.tile_rows, first)
    return first, program if JOB.shares else program - _programs(slots, JOB)


@triton.jit
def _compiled_job(
    memory: tl.tuple, program: tl.tensor, JOB: tl.constexpr, DECODE: tl.constexpr
) -> tl.tensor:
    """Does the job's share of `program`, and returns its number among the later jobs' programs."""
    programs = _programs(memory[3], JOB)
    if (program >= 0) & (program < programs):
        _copy(
            memory,
            tile=program // (JOB.chunks * JOB.frames),
            frame=JOB.first_frame + program // JOB.chunks % JOB.frames,
            chunk=program % JOB.chunks,
            offset=JOB.offset,
            frame_words=JOB.frame_words,
            run_words=JOB.run_words,
            stack=JOB.stack,
            row_word=JOB.row_word,
            number=JOB.column,
            before=JOB.before,
            next_number=JOB.next_column,
            next_before=JOB.next_before,
            KIND=JOB,
            DECODE=DECODE,
        )
    return program if JOB.shares else program - programs


@triton.jit
def _listed_job(
    memory: tl.tuple, tile: tl.tensor, entry_ptr: tl.tensor, KIND: tl.constexpr
) -> None:
    _copy(
        memory,
        tile=tile,
        frame=_entry(entry_ptr, "frame"),
        chunk=_entry(entry_ptr, "chunk"),
        offset=_entry(entry_ptr, "offset"),
        frame_words=_entry(entry_ptr, "frame_words"),
        run_words=_entry(entry_ptr, "run_words"),
        stack=_entry(entry_ptr, "stack"),
        row_word=_entry(entry_ptr, "row_word"),
        number=_entry(entry_ptr, "column"),
        before=_entry(entry_ptr, "before"),
        next_number=_entry(entry_ptr, "next_column"),
        next_before=_entry(entry_ptr, "next_before"),
        KIND=KIND,
        DECODE=None,
    )


@triton.jit
def _copy(
    memory: tl.tuple,
    tile: tl.tensor,
    frame: tl.tensor,
    chunk: tl.tensor,
    offset: tl.tensor,
    frame_words: tl.tensor,
    run_words: tl.tensor,
    stack: tl.tensor,
    row_word: tl.tensor,
    number: tl.tensor,
    before: tl.tensor,
    next_number: tl.tensor,
    next_before: tl.tensor,
    KIND: tl.constexpr,
    DECODE: tl.constexpr,
) -> None:
    """Copies one chunk of one frame, for a tile of slots. See `Job` for the names."""
    arena_ptr, index_ptr, block_ptr, slots = memory
    slot = tile * KIND.tile_rows + tl.arange(0, KIND.tile_rows)
    word = (chunk * KIND.tile_columns + tl.arange(0, KIND.tile_columns))[None, :]
    plan_ptr = block_ptr.to(tl.pointer_type(tl.int32)) + slot * PLAN_WORDS
    used = slot < slots
    row = tl.load(plan_ptr + row_word, mask=used, other=-1).to(tl.int64)
    filled = row >= 0
    # `place` counts frames from the oldest of obs. One that obs has is not loaded for next_obs.
    place = slot * 0 + frame
    if KIND.paired:
        ahead = tl.load(plan_ptr + word_of("plan", "ahead"), mask=used, other=0)
        joined = tl.load(plan_ptr + word_of("plan", "joined"), mask=used, other=0) != 0
        place = tl.where(frame < stack, place, place - stack + ahead)
        used = used & tl.where(frame < stack, ~joined, place >= stack)
        row = shifted(index_ptr, row, place - (stack - 1))
    in_frame = word < frame_words
    if KIND.encoded:
        value = _decoded(arena_ptr, row, used & filled, chunk, KIND, DECODE)[None, :]
    else:
        words_ptr = arena_ptr.to(tl.pointer_type(moved_as(KIND.stored)))
        source_ptr = words_ptr + row[:, None] * KIND.row_words + offset + word
        value = tl.load(source_ptr, mask=(used & filled)[:, None] & in_frame, other=0)
    value = _widened(value, KIND)

    # In a batch, the runs of a stack's frames alternate.
    within = word // run_words * (stack * run_words) + word % run_words if KIND.in_runs else word
    out_ptr = column(block_ptr, slots, before, number, moved_as(KIND.wanted)) + within
    for later in tl.static_range(KIND.reach + 1):
        if later > 0:
            later_ptr = plan_ptr + later * PLAN_WORDS
            used = used & (slot + later < slots)
            used = tl.load(later_ptr + word_of("plan", "joined"), mask=used, other=0) != 0
            ahead = tl.load(later_ptr + word_of("plan", "ahead"), mask=used, other=0)
        start = (slot + later) * (stack * frame_words)
        _store(out_ptr, start, place - later, stack, run_words, value, used, in_frame)
        if KIND.fills_next:
            next_ptr = column(block_ptr, slots, next_before, next_number, moved_as(KIND.wanted))
            next_place = place - later - ahead
            _store(next_ptr + within, start, next_place, stack, run_words, value, used, in_frame)


@triton.jit
def _decoded(
    arena_ptr: tl.tensor,
    row: tl.tensor,
    wanted: tl.tensor,
    segment: tl.tensor,
    JOB: tl.constexpr,
    DECODE: tl.constexpr,
) -> tl.tensor:
    """A segment of an encoded frame, as words of the stored type. The tile has one slot."""
    STORED: tl.constexpr = moved_as(JOB.stored)
    BITS: tl.constexpr = STORED.primitive_bitwidth
    only_row = tl.max(tl.where(wanted, row, -1), 0)
    frame_bytes = tl.full([], JOB.frame_words * BITS // 8, tl.int64)
    stored_ptr = arena_ptr + only_row * JOB.row_words + JOB.offset
    words = DECODE(stored_ptr, segment, frame_bytes, only_row >= 0)
    if BITS < 32:
        words = tl.interleave(words.to(tl.int16), (words >> 16).to(tl.int16))
    if BITS < 16:
        words = tl.interleave(words.to(tl.int8), (words >> 8).to(tl.int8))
    return words.to(STORED, bitcast=True)


@triton.jit
def _store(
    out_ptr: tl.tensor,
    start: tl.tensor,
    place: tl.tensor,
    stack: tl.tensor,
    run_words: tl.tensor,
    value: tl.tensor,
    used: tl.tensor,
    in_frame: tl.tensor,
) -> None:
    """Writes frame number `place` of each slot's stack, where the stack has such a frame."""
    inside = (used & (place >= 0) & (place < stack))[:, None] & in_frame
    tl.store(out_ptr + (start + place * run_words)[:, None], value, mask=inside)


@triton.jit
def _widened(value: tl.tensor, JOB: tl.constexpr) -> tl.tensor:
    if JOB.stored != JOB.wanted:
        if JOB.stored == "bfloat16":
            value = (value.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
        if JOB.wanted == "bfloat16":
            value = (value.to(tl.float32).to(tl.uint32, bitcast=True) >> 16).to(tl.uint16)
        else:
            value = value.to(moved_as(JOB.wanted))
    return value


@kernel()
def decode_frames(
    stored_ptr: tl.tensor,
    frames_ptr: tl.tensor,
    stored_bytes: tl.int64,
    frame_bytes: tl.int64,
    segments: tl.int64,
    DECODE: tl.constexpr,
) -> None:
    """frames[i] = the frame that stored[i] stands for, padded to whole segments."""
    program = tl.program_id(0).to(tl.int64)
    frame = program // segments
    words = DECODE(stored_ptr + frame * stored_bytes, program % segments, frame_bytes, frame >= 0)
    out_ptr = frames_ptr.to(tl.pointer_type(tl.int32)) + program * _SEGMENT_WORDS
    tl.store(out_ptr + tl.arange(0, _SEGMENT_WORDS), words)


class Gather:
    """Launches the gather, with the codec's `decoder`. With `plans`, it makes its own plan."""

    def __init__(
        self,
        layout: BlockLayout,
        schema: Schema,
        row_format: RowFormat,
        decoder: Any,
        draw: Draw,
        device: torch.device,
        *,
        over_the_bus: bool,
        plans: bool = False,
    ) -> None:
        assert not (plans and draw.sequences)
        self.layout = layout
        plan_rows = _plan_rows(layout, row_format, draw) if plans else 0
        jobs = Jobs.of(layout, row_format, draw.sequences, plan_rows or None)
        work = [(j.tile_rows, j.frames * j.chunks) for j in jobs.compiled if not j.shares]
        work += [(TILE_ROWS, len(jobs.table))] if jobs.table else []
        self.programs = functools.lru_cache(8)(functools.partial(_count_programs, work))
        self.listed_rows = len(jobs.table)
        words = [0, *(word for entry in jobs.table for word in entry)]
        self._table = torch.tensor(words, device=device)
        self._launch = Launcher(
            _gather,
            device,
            num_warps=_warps(plan_rows, over_the_bus),
            JOBS=jobs.compiled,
            KINDS=jobs.kinds,
            TABLE_ROWS=len(jobs.table),
            PLAN_ROWS=plan_rows,
            DRAW=draw if plans else Draw(GIVEN),
            RANDOM_NUMBERS=draw.random_numbers if plans else 0,
            REWARDS=schema.rewards if plans else 1,
            DISCOUNTS=schema.discounts if plans else 0,
            DECODE=decoder,
        )

    def __call__(
        self,
        programs: int,
        arena: Tensor,
        tables: tuple[Tensor, ...],
        block: Tensor,
        slots: int,
        drawn: int,
    ) -> None:
        """`tables` is the index, state and tree, and any given keys."""
        self._launch(programs or 1, arena, *tables, self._table, block, slots, drawn)


def _plan_rows(layout: BlockLayout, row_format: RowFormat, draw: Draw) -> int:
    """The slots of every program that plans: no more than the widest job's tile has, so that none
    plans a slot which it does not copy."""
    jobs = Jobs.of(layout, row_format, draw.sequences, TILE_ROWS)
    return TILE_ROWS if jobs.table else min(job.tile_rows for job in jobs.compiled)


def _warps(plan_rows: int, over_the_bus: bool) -> int:
    if 0 < plan_rows < TILE_ROWS:
        return 1  # each further one would repeat the plan
    # Two let more programs share an SM, which hides the latency of GPU memory.
    return 4 if over_the_bus or plan_rows else 2


def _count_programs(work: list[tuple[int, int]], slots: int) -> int:
    """`work` has, for each job, the slots of a tile and its programs for each tile."""
    return sum(programs_for(slots, rows) * each for rows, each in work)
