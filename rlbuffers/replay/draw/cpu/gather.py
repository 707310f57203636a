"""Copies the planned rows from the arena into the block, in their stored types."""

from typing import Any, NamedTuple

import numpy as np

from rlbuffers.replay.jit import (
    address,
    call_address,
    copy_bytes,
    inlined,
    lean_kernel,
    pointer_to,
    prefetch,
    zero_bytes,
)
from rlbuffers.replay.layout.block import PLAN_WORDS, BlockLayout
from rlbuffers.replay.layout.cpu import shifted
from rlbuffers.replay.layout.interleave import interleaver
from rlbuffers.replay.layout.schema import RowFormat

# A `LeafCopy`, for Numba. A frame is `runs` runs of `run_bytes`, at `offset` in a row.
LEAF_COPY = np.dtype(
    [
        ("offset", np.int64),
        ("runs", np.int64),
        ("run_bytes", np.int64),
        ("stack", np.int64),
        ("row_word", np.int64),
        ("column", np.int64),
        ("next_column", np.int64),
        ("interleaver", np.int64),  # 0 if it has none
    ]
)

_Shape = tuple[int, int, int]  # a copy's `runs`, `run_bytes` and `stack`, held in registers

FRAME_PADDING = 64  # a decoder may write on to a multiple of this many bytes

_LOOK_AHEAD = 12  # slots; about one trip to memory
_READ_AHEAD = 512  # bytes; the hardware does not prefetch past the end of a page
_LONG_RUN = 8192  # bytes, from which the C library's memcpy is faster than our own pieces


class Task(NamedTuple):
    """What one batch is gathered from and into. `arena` and `block` are addresses."""

    arena: int
    row_bytes: int
    words: np.ndarray  # of the index
    block: int
    offsets: np.ndarray  # of its columns
    plans: np.ndarray


def copy_table(layout: BlockLayout, row_format: RowFormat, *, encoded: bool) -> np.ndarray:
    """The copies that `gather_encoded` makes, or those that `gather` makes."""
    copies = [copy for copy in layout.copies if (copy.leaf in row_format.encoded) == encoded]
    table = np.zeros(len(copies), LEAF_COPY)
    for entry, copy in zip(table, copies, strict=True):
        entry["offset"], entry["runs"] = row_format.offset(copy.leaf), copy.leaf.outer
        entry["run_bytes"] = copy.leaf.frame_bytes // copy.leaf.outer
        entry["stack"], entry["row_word"] = copy.stack, copy.row_word
        entry["column"], entry["next_column"] = copy.column, copy.next_column
        entry["interleaver"] = interleaver(copy.leaf, copy.stack)
    return table


def room_bytes(encoded: np.ndarray) -> int:
    """The size of the `room` that `gather_encoded` needs for this table."""
    frames = np.where(encoded["interleaver"], 2 * encoded["stack"], 1)
    return int(max(frames * encoded["runs"] * encoded["run_bytes"], default=0)) + FRAME_PADDING


@lean_kernel
def gather(task: Task, copies: np.ndarray, first_slot: int, end_slot: int) -> None:
    """For each copy and slot: column[slot] = the `stack` frames that end at the planned row.

    For next_obs, they end `ahead` rows later.
    """
    plans, row_bytes = task.plans, task.row_bytes
    plan_words = pointer_to(address(plans), np.int32)
    for copy in copies:
        runs, run_bytes, stack = shape = copy.runs, copy.run_bytes, copy.stack
        leaf, row_word, paired = task.arena + copy.offset, copy.row_word, copy.next_column >= 0
        column, next_column = _column(task, copy.column), _column(task, copy.next_column)
        interleave = copy.interleaver
        for slot in range(first_slot, end_slot):
            soon = slot + _LOOK_AHEAD
            if soon < end_slot:
                newest = leaf + plan_words[soon * PLAN_WORDS + row_word] * row_bytes
                _prefetch_frame(newest, runs * run_bytes)
                if paired:  # next_obs is elsewhere only where the ring wraps
                    _prefetch_frame(newest + plans[soon].ahead * row_bytes, runs * run_bytes)
            row, at = plan_words[slot * PLAN_WORDS + row_word], slot * runs * run_bytes * stack
            _copy_stack(column + at, task, leaf, row, 0, shape, interleave)
            if paired:
                _copy_stack(next_column + at, task, leaf, row, plans[slot].ahead, shape, interleave)


@lean_kernel
def gather_encoded(
    task: Task, copies: np.ndarray, first_slot: int, end_slot: int, decoder: int, room: np.ndarray
) -> None:
    """`gather` for encoded leaves. Each frame of a slot is decoded once, into `room`."""
    plans, plan_words = task.plans, pointer_to(address(task.plans), np.int32)
    for copy in copies:
        runs, run_bytes, stack = shape = copy.runs, copy.run_bytes, copy.stack
        leaf, paired = task.arena + copy.offset, copy.next_column >= 0
        nbytes = runs * run_bytes * stack
        # An interleaver needs all the frames at once. Others are copied as they come.
        stride = runs * run_bytes if copy.interleaver else 0
        for slot in range(first_slot, end_slot):
            row, ahead = plan_words[slot * PLAN_WORDS + copy.row_word], plans[slot].ahead
            out = _column(task, copy.column) + slot * nbytes
            next_out = _column(task, copy.next_column) + slot * nbytes
            if row < 0:
                zero_bytes(out, nbytes)
                zero_bytes(next_out, nbytes * paired)
                continue
            # The codec prefetches for the next slot, from the rows that are prefetched here.
            soon = plans[slot + 1].obs_row if slot + 1 < end_slot else -1
            later = plans[slot + 2].obs_row if slot + 2 < end_slot else -1
            for by in range(1 - stack, 2) if later >= 0 else range(0):
                prefetch(_frame_at(task, leaf, later, by))
            # `place` counts frames from the oldest of obs.
            newer = min(ahead, stack) * paired
            for number in range(stack + newer):
                place = number if number < stack else number + max(ahead - stack, 0)
                stored = _frame_at(task, leaf, row, place - stack + 1)
                upcoming = _frame_at(task, leaf, soon, place - stack + 1) if soon >= 0 else 0
                frame = address(room) + number * stride
                call_address(decoder, frame, stored, runs * run_bytes, upcoming)
                if not stride and place < stack:
                    _copy_frame(out + place * run_bytes, frame, shape)
                if not stride and paired and place >= ahead:
                    _copy_frame(next_out + (place - ahead) * run_bytes, frame, shape)
            if stride:
                call_address(copy.interleaver, out, address(room), stride, runs)
            if stride and paired:
                call_address(
                    copy.interleaver, next_out, address(room) + newer * stride, stride, runs
                )


@lean_kernel
def decode_frames(decoder: int, stored: np.ndarray, frames: np.ndarray, frame_bytes: int) -> None:
    """frames[i] = the frame that stored[i] stands for. Both are [n, bytes] uint8."""
    for i in range(len(frames)):
        frame = address(frames) + i * frames.shape[1]
        call_address(decoder, frame, address(stored) + i * stored.shape[1], frame_bytes, 0)


@inlined
def _column(task: Task, number: int) -> Any:
    return task.block + task.offsets[number]


@inlined
def _frame_at(task: Task, leaf: int, row: int, by: int) -> Any:
    """`leaf` is its address in the arena's first row."""
    return leaf + (shifted(task.words, row, by) if by else row) * task.row_bytes


@inlined
def _prefetch_frame(frame: int, nbytes: int) -> None:
    prefetch(frame)
    prefetch(frame + min(nbytes, _READ_AHEAD) - 1)
    for line in range(64, min(nbytes, _READ_AHEAD), 64):
        prefetch(frame + line)


@inlined
def _copy_stack(
    out: int, task: Task, leaf: int, row: int, ahead: int, shape: _Shape, interleave: int
) -> None:
    runs, run_bytes, stack = shape
    if row < 0:
        zero_bytes(out, runs * run_bytes * stack)
        return
    if interleave:
        oldest = _frame_at(task, leaf, row, ahead - stack + 1)
        if _frame_at(task, leaf, row, ahead) > oldest:  # else the ring wraps between them
            call_address(interleave, out, oldest, task.row_bytes, runs)
            return
    for frame in range(stack):
        source = _frame_at(task, leaf, row, frame - stack + 1 + ahead)
        _copy_frame(out + frame * run_bytes, source, shape)


@inlined
def _copy_frame(out: int, source: int, shape: _Shape) -> None:
    runs, run_bytes, stack = shape
    # A copy of a constant size compiles to a move, where any other is a call.
    if runs == 1 and run_bytes >= _LONG_RUN:
        copy_bytes(out, source, run_bytes)
    elif runs == 1 and run_bytes >= 64:
        _copy_in_pieces(out, source, run_bytes, 64)
    elif runs == 1 and run_bytes >= 16:
        _copy_in_pieces(out, source, run_bytes, 16)
    elif run_bytes == 1:
        for i in range(runs):
            copy_bytes(out + i * stack, source + i, 1)
    elif run_bytes == 4:
        for i in range(runs):
            copy_bytes(out + 4 * i * stack, source + 4 * i, 4)
    else:
        for i in range(runs):
            copy_bytes(out + i * stack * run_bytes, source + i * run_bytes, run_bytes)


@inlined
def _copy_in_pieces(out: int, source: int, nbytes: int, piece: int) -> None:
    """The last piece may overlap the one before."""
    for at in range(0, nbytes - piece, piece):
        if piece == 64:  # a cache line
            prefetch(source + at + _READ_AHEAD)
        copy_bytes(out + at, source + at, piece)
    copy_bytes(out + nbytes - piece, source + nbytes - piece, piece)
