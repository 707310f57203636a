"""Divides the copies of a batch into the jobs of the GPU's gather.

A job that is compiled into the kernel runs fastest, but compiling takes ever longer with each. So
only a few are. The others are rows of a table, and the kernel has code for each kind among them.
An encoded leaf is always compiled in, since its tile is a segment of one frame.
"""

import math
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

import torch

from rlbuffers.memory.field import type_name
from rlbuffers.ops.launch import programs_for, tile_shape
from rlbuffers.replay.layout.block import BlockLayout, LeafCopy
from rlbuffers.replay.layout.schema import RowFormat

TILE_ROWS = 32  # slots of a program that several jobs share, or that does a row of the table
MOST_COMPILED = 4
SEGMENT_BYTES = 4096  # of a frame, which a decoder gives as words of four bytes
_NARROW = 32  # words, at most, of a leaf that shares its programs with others
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Kind:
    """What the code of a job depends on. Words are the widest that fit, unless they are converted.

    It is no named tuple, since Triton drops the names of one that is inside another tuple.
    """

    stored: str  # the type in the arena
    wanted: str  # the type in the block
    row_words: int
    encoded: bool  # then `row_words` and `offset` count bytes
    paired: bool  # it loads the frames of next_obs too, which later slots may share
    fills_next: bool  # there is a column for next_obs
    in_runs: bool  # a frame is several runs, as for a stack on the last axis
    reach: int  # how many later slots of a sequence can share a frame
    tile_rows: int
    tile_columns: int


@dataclass(frozen=True)
class Job(Kind):
    """A `LeafCopy` in words."""

    offset: int  # of the frame in a row
    frame_words: int
    run_words: int
    stack: int
    row_word: int
    column: int
    before: int
    next_column: int
    next_before: int
    frames: int  # that a slot may need: those of obs, then those of next_obs
    first_frame: int = 0  # of those, where a job does only some
    shares: bool = False  # its programs do the next job too

    @property
    def chunks(self) -> int:
        """Tiles across a frame."""
        return programs_for(self.frame_words, self.tile_columns)


_LISTED = (
    *("offset", "frame_words", "run_words", "stack", "row_word"),
    *("column", "before", "next_column", "next_before"),
)
TABLE_COLUMNS = ("kind", "frame", "chunk", *_LISTED)


class Jobs(NamedTuple):
    compiled: tuple[Job, ...]
    kinds: tuple[Kind, ...]
    table: list[tuple[int, ...]]  # a row for each chunk of each frame of the other jobs

    @classmethod
    def of(
        cls, layout: BlockLayout, row_format: RowFormat, sequences: bool, most_rows: int | None
    ) -> "Jobs":
        compiled = [_job(copy, layout, row_format, sequences) for copy in layout.copies]
        compiled = [
            replace(j, tile_rows=min(j.tile_rows, most_rows or j.tile_rows)) for j in compiled
        ]
        listed = []
        if len(compiled) > MOST_COMPILED:
            wide = [job for job in compiled if job.tile_columns > _NARROW]
            wide.sort(key=lambda job: (not job.encoded, -job.frames * job.frame_words))
            wide = wide[: max(MOST_COMPILED, sum(job.encoded for job in wide))]
            compiled, listed = wide, [job for job in compiled if job not in wide]
        kinds: dict[Kind, int] = {}
        table = []
        for job in (replace(job, tile_rows=TILE_ROWS, tile_columns=_NARROW) for job in listed):
            kind = Kind(**{field.name: getattr(job, field.name) for field in fields(Kind)})
            number, values = kinds.setdefault(kind, len(kinds)), [getattr(job, n) for n in _LISTED]
            table += [(number, f, c, *values) for f in range(job.frames) for c in range(job.chunks)]
        return cls(tuple(_share_programs(compiled)), tuple(kinds), table)


def _share_programs(jobs: list[Job]) -> list[Job]:
    """Has one program copy all the narrow leaves of its slots. Neighbours in a row share sectors,
    which then come from its cache, and cross the bus once."""
    narrow = [job for job in jobs if job.stack == 1 and job.tile_columns <= _NARROW]
    if len(narrow) < 2:
        return jobs
    rows = min(TILE_ROWS, *(job.tile_rows for job in narrow))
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


def _job(copy: LeafCopy, layout: BlockLayout, row_format: RowFormat, sequences: bool) -> Job:
    leaf, field = copy.leaf, copy.leaf.field
    encoded = leaf in row_format.encoded
    run = leaf.inner * field.store.itemsize
    stored, wanted = field.store, field.dtype
    if stored == wanted:
        stored = wanted = _WORDS[math.gcd(run, 4 if encoded else 8)]
    word = stored.itemsize
    words, paired = leaf.frame_bytes // word, copy.next_column >= 0 or copy.stack > 1
    rows, columns = (1, SEGMENT_BYTES // word) if encoded else tile_shape(words, word)
    arena_word = 1 if encoded else word
    return Job(
        stored=type_name(stored),
        wanted=type_name(wanted),
        offset=row_format.offset(leaf) // arena_word,
        row_words=row_format.row_bytes // arena_word,
        encoded=encoded,
        frame_words=words,
        run_words=run // word,
        stack=copy.stack,
        row_word=copy.row_word,
        column=copy.column,
        before=layout.columns[copy.column].before,
        next_column=copy.next_column,
        next_before=layout.columns[copy.next_column].before,
        frames=copy.stack * (2 if paired else 1),
        paired=paired,
        fills_next=copy.next_column >= 0,
        in_runs=run // word != words,
        reach=copy.stack if paired and sequences else 0,
        tile_rows=rows,
        tile_columns=columns,
    )
