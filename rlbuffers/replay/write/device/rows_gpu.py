"""Checks one leaf of a step against its ring's newest frames, and writes it into rows."""

import triton
import triton.language as tl

from rlbuffers.ops.launch import nth
from rlbuffers.replay.write import outcome
from rlbuffers.replay.write.device import constants
from rlbuffers.replay.write.device.values_gpu import bits_type, load_stored

ABSENT = tl.constexpr(constants.ABSENT)
_NO_FAULT = tl.constexpr(outcome.NO_FAULT)
_DIFFERS = tl.constexpr(outcome.BAD_VALUE - 1)  # no fault, but found by the same maximum


@triton.jit
def _frame(
    addresses: tl.tuple,
    ARRAY: tl.constexpr,
    at: tl.tensor,
    wanted: tl.tensor,
    frame: tl.tensor,
    column: tl.tensor,
    PART: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Columns of one frame of an argument, [rings, columns], and a fault for each element."""
    RUN: tl.constexpr = PART.run_elements
    element = column + frame * RUN
    if PART.stack > 1 and PART.frame_elements > RUN:
        element += column // RUN * ((PART.stack - 1) * RUN)
    inside = wanted[:, None] & (column < PART.frame_elements)
    bits, bad = load_stored(addresses, ARRAY, at[:, None] * ARRAY.elements + element, inside)
    return bits, tl.where(bad, ARRAY.fault, _NO_FAULT)


@triton.jit
def _next_frame(
    step: tl.tuple,
    wanted: tl.tensor,
    frame: tl.tensor,
    column: tl.tensor,
    PART: tl.constexpr,
    ARRAYS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """`_frame` of the step's own value. For obs, that is next_obs, the final one, or a stand-in."""
    addresses, at, has_final, no_final = step
    usual = wanted if PART.obs == ABSENT else wanted & ~has_final & ~no_final
    bits, fault = _frame(addresses, nth(ARRAYS, PART.new), at, usual, frame, column, PART)
    if PART.final != ABSENT:  # what is not loaded is zero
        final, found = _frame(
            addresses, nth(ARRAYS, PART.final), at, wanted & has_final, frame, column, PART
        )
        bits, fault = bits | final, tl.maximum(fault, found)
    if PART.stand_in != ABSENT:
        own, _ = _frame(
            addresses, nth(ARRAYS, PART.obs), at, wanted & no_final, frame, column, PART
        )
        bits |= own
    return bits, fault


@triton.jit
def check_leaf(
    step: tl.tuple,
    read: tl.tensor,
    newest: tl.tuple,
    PART: tl.constexpr,
    STACK: tl.constexpr,
    ARRAYS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """For one leaf and each ring: its fault, whether obs differs from the ring's newest frames,
    and whether next_obs fails to slide."""
    newest_ptr, env, head = newest
    addresses, at, _, _ = step
    fault = _zeros(env, PART, ARRAYS).to(tl.int32) + _NO_FAULT
    jumps = fault > _NO_FAULT
    for start in range(0, PART.frame_elements, PART.columns):
        column = start + tl.arange(0, PART.columns)[None, :]
        earlier = _zeros(env, PART, ARRAYS)
        for frame in range(PART.stack):
            if PART.obs != ABSENT:
                obs, found = _frame(addresses, nth(ARRAYS, PART.obs), at, read, frame, column, PART)
                row = env * STACK + (head + STACK - PART.stack + frame) % STACK
                inside = read[:, None] & (column < PART.frame_elements)
                held = tl.load(_in_rows(newest_ptr, row, column, obs, PART), mask=inside, other=0)
                fault = tl.maximum(fault, tl.where(obs != held, tl.maximum(found, _DIFFERS), found))
                jumps |= (obs != earlier) & (frame > 0)
            earlier, found = _next_frame(step, read, frame, column, PART, ARRAYS)
            fault = tl.maximum(fault, found)
    worst = tl.max(fault, 1)
    jumped = tl.max(jumps.to(tl.int32), 1) > 0 if PART.stack > 1 else env < 0
    return worst, worst == _DIFFERS, jumped


@triton.jit
def is_newest(
    addresses: tl.tuple,
    at: tl.tensor,
    wanted: tl.tensor,
    newest: tl.tuple,
    NEXT_OBS: tl.constexpr,
    PARTS: tl.constexpr,
    STACK: tl.constexpr,
    ARRAYS: tl.constexpr,
) -> tl.tensor:
    """Which of the `wanted` rings have the step's obs, or its next_obs, as their newest frames."""
    same = wanted
    for j in tl.static_range(len(PARTS)):
        if nth(PARTS, j).obs != ABSENT:
            same &= ~_differs(addresses, at, wanted, newest, NEXT_OBS, nth(PARTS, j), STACK, ARRAYS)
    return same


@triton.jit
def _differs(
    addresses: tl.tuple,
    at: tl.tensor,
    wanted: tl.tensor,
    newest: tl.tuple,
    NEXT_OBS: tl.constexpr,
    PART: tl.constexpr,
    STACK: tl.constexpr,
    ARRAYS: tl.constexpr,
) -> tl.tensor:
    newest_ptr, env, head = newest
    NUMBER: tl.constexpr = PART.new if NEXT_OBS else PART.obs
    differs = _zeros(env, PART, ARRAYS) != 0
    for start in range(0, PART.frame_elements, PART.columns):
        column = start + tl.arange(0, PART.columns)[None, :]
        inside = wanted[:, None] & (column < PART.frame_elements)
        for frame in range(PART.stack):
            given = _frame(addresses, nth(ARRAYS, NUMBER), at, wanted, frame, column, PART)[0]
            row = env * STACK + (head + STACK - PART.stack + frame) % STACK
            held = tl.load(_in_rows(newest_ptr, row, column, given, PART), mask=inside, other=0)
            differs |= given != held
    return tl.max(differs.to(tl.int32), 1) > 0


@triton.jit
def _zeros(env: tl.tensor, PART: tl.constexpr, ARRAYS: tl.constexpr) -> tl.tensor:
    """A tile of a leaf."""
    COLUMNS: tl.constexpr = PART.columns
    return tl.zeros([env.shape[0], COLUMNS], bits_type(nth(ARRAYS, PART.new).stored))


@triton.jit
def _in_rows(
    rows_ptr: tl.tensor, row: tl.tensor, column: tl.tensor, like: tl.tensor, PART: tl.constexpr
) -> tl.tensor:
    typed_ptr = rows_ptr.to(tl.pointer_type(like.dtype))
    return typed_ptr + row[:, None] * PART.row_elements + PART.offset + column


@triton.jit
def _store(rows: tl.tuple, column: tl.tensor, bits: tl.tensor, PART: tl.constexpr) -> None:
    """Writes columns of a row of the arena, and of one of `newest` unless that is -1."""
    arena_ptr, row, newest_ptr, newest_row, wanted = rows
    inside = wanted[:, None] & (column < PART.frame_elements)
    tl.store(_in_rows(arena_ptr, row, column, bits, PART), bits, mask=inside)
    inside &= newest_row[:, None] >= 0
    tl.store(_in_rows(newest_ptr, newest_row, column, bits, PART), bits, mask=inside)


@triton.jit
def write_own_row(rows: tl.tuple, step: tl.tuple, PART: tl.constexpr, ARRAYS: tl.constexpr) -> None:
    _, _, _, _, is_kept = rows
    for start in range(0, PART.frame_elements, PART.columns):
        column = start + tl.arange(0, PART.columns)[None, :]
        bits = _next_frame(step, is_kept, PART.stack - 1, column, PART, ARRAYS)[0]
        _store(rows, column, bits, PART)


@triton.jit
def write_first_row(
    rows: tl.tuple, step: tl.tuple, rows_back: tl.tensor, PART: tl.constexpr, ARRAYS: tl.constexpr
) -> None:
    """A row before an episode's first step has a frame of obs, and zeros."""
    addresses, at, _, _ = step
    _, _, _, _, opens = rows
    for start in range(0, PART.frame_elements, PART.columns):
        column = start + tl.arange(0, PART.columns)[None, :]
        if PART.obs != ABSENT:
            frame = PART.stack - rows_back
            wanted = opens & (frame >= 0)
            bits = _frame(addresses, nth(ARRAYS, PART.obs), at, wanted, frame, column, PART)[0]
        else:
            bits = _zeros(at, PART, ARRAYS)
        _store(rows, column, bits, PART)
