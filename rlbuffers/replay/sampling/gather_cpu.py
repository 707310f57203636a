"""Copies the planned rows from the arena into the block, in their stored types."""

import numpy as np

from rlbuffers.replay.jit import (
    address,
    copy_bytes,
    inlined,
    lean_kernel,
    pointer_to,
    prefetch,
    zero_bytes,
)
from rlbuffers.replay.layout.block import PLAN_WORDS, BlockLayout
from rlbuffers.replay.layout.index_cpu import shifted
from rlbuffers.replay.packing.records_cpu import unpack_frame

# A `block.Copy`, for Numba. A frame is `runs` runs of `run_bytes`, at `offset` in a row.
COPY = np.dtype(
    [
        ("offset", np.int64),
        ("runs", np.int64),
        ("run_bytes", np.int64),
        ("stack", np.int64),
        ("row_word", np.int64),
        ("column", np.int64),
        ("next_column", np.int64),
    ]
)

_LOOK_AHEAD = 12  # slots; about one trip to memory
_READ_AHEAD = 512  # bytes; the hardware does not prefetch past the end of a page


def copy_table(layout: BlockLayout, *, packed: bool) -> np.ndarray:
    """For `gather_packed`, or for `gather`."""
    copies = [copy for copy in layout.copies if copy.leaf.packed == packed]
    table = np.zeros(len(copies), COPY)
    for entry, copy in zip(table, copies, strict=True):
        entry["offset"], entry["runs"] = copy.leaf.arena_offset, copy.leaf.outer
        entry["run_bytes"] = copy.leaf.frame_bytes // copy.leaf.outer
        entry["stack"], entry["row_word"] = copy.stack, copy.row_word
        entry["column"], entry["next_column"] = copy.column, copy.next_column
    return table


@lean_kernel
def gather(
    arena: int,
    row_bytes: int,
    index: np.ndarray,
    block: int,
    offsets: np.ndarray,
    plans: np.ndarray,
    copies: np.ndarray,
    first_slot: int,
    end_slot: int,
) -> None:
    """For each slot and copy: column[slot] = the `stack` frames that end at the planned row.

    For next_obs, they end `ahead` rows later. `arena` and `block` are addresses.
    """
    plan_words = pointer_to(address(plans), np.int32)
    for slot in range(first_slot, end_slot):
        if slot + _LOOK_AHEAD < end_slot:
            soon = arena + plans[slot + _LOOK_AHEAD].obs_row * row_bytes
            for line in range(0, min(2 * row_bytes + 63, 512), 64):
                prefetch(soon + line)
        for copy in copies:
            offset, runs, run_bytes, stack = copy.offset, copy.runs, copy.run_bytes, copy.stack
            row, nbytes = plan_words[slot * PLAN_WORDS + copy.row_word], runs * run_bytes * stack
            for is_next in range(2 if copy.next_column >= 0 else 1):
                out = block + offsets[copy.next_column if is_next else copy.column] + slot * nbytes
                if row < 0:
                    zero_bytes(out, nbytes)
                    continue
                for frame in range(stack):
                    by = frame - stack + 1 + is_next * plans[slot].ahead
                    source = arena + (shifted(index, row, by) if by else row) * row_bytes + offset
                    _copy_frame(out + frame * run_bytes, source, runs, run_bytes, stack)


@lean_kernel
def gather_packed(
    arena: int,
    row_bytes: int,
    index: np.ndarray,
    block: int,
    offsets: np.ndarray,
    plans: np.ndarray,
    copies: np.ndarray,
    first_slot: int,
    end_slot: int,
    frame: np.ndarray,
) -> None:
    """`gather` for compressed leaves. Each frame of a slot is unpacked once, into `frame`."""
    plan_words = pointer_to(address(plans), np.int32)
    for copy in copies:
        runs, run_bytes, stack = copy.runs, copy.run_bytes, copy.stack
        nbytes, paired = runs * run_bytes * stack, copy.next_column >= 0
        for slot in range(first_slot, end_slot):
            row, ahead = plan_words[slot * PLAN_WORDS + copy.row_word], plans[slot].ahead
            out = block + offsets[copy.column] + slot * nbytes
            next_out = block + offsets[copy.next_column] + slot * nbytes
            if row < 0:
                zero_bytes(out, nbytes)
                zero_bytes(next_out, nbytes * paired)
                continue
            if slot + 2 < end_slot:
                _prefetch_packed(arena + copy.offset, row_bytes, index, plans, slot, stack)
            # `place` counts frames from the oldest of obs.
            for number in range(stack + min(ahead, stack) * paired):
                place = number if number < stack else number + max(ahead - stack, 0)
                reference = arena + shifted(index, row, place - stack + 1) * row_bytes + copy.offset
                unpack_frame(address(frame), reference, runs * run_bytes)
                if place < stack:
                    _copy_frame(out + place * run_bytes, address(frame), runs, run_bytes, stack)
                if paired and place >= ahead:
                    next_frame = next_out + (place - ahead) * run_bytes
                    _copy_frame(next_frame, address(frame), runs, run_bytes, stack)


@inlined
def _prefetch_packed(
    references: int, row_bytes: int, index: np.ndarray, plans: np.ndarray, slot: int, stack: int
) -> None:
    """The next slot's records, and the references of the slot after, which lead to its own."""
    soon, later = plans[slot + 1].obs_row, plans[slot + 2].obs_row
    for by in range(1 - stack, 2) if soon >= 0 and later >= 0 else range(0):
        prefetch(references + shifted(index, later, by) * row_bytes)
        record = pointer_to(references + shifted(index, soon, by) * row_bytes, np.int64)[1]
        for line in range(0, _READ_AHEAD, 64):
            prefetch(record + line)


@inlined
def _copy_frame(out: int, source: int, runs: int, run_bytes: int, stack: int) -> None:
    # A copy of a constant size compiles to a move, where any other is a call.
    if runs == 1 and run_bytes >= 64:
        for at in range(0, run_bytes - 64, 64):
            prefetch(source + at + _READ_AHEAD)
            copy_bytes(out + at, source + at, 64)
        copy_bytes(out + run_bytes - 64, source + run_bytes - 64, 64)
    elif run_bytes == 1:
        for i in range(runs):
            copy_bytes(out + i * stack, source + i, 1)
    elif run_bytes == 4:
        for i in range(runs):
            copy_bytes(out + 4 * i * stack, source + 4 * i, 4)
    else:
        for i in range(runs):
            copy_bytes(out + i * stack * run_bytes, source + i * run_bytes, run_bytes)
