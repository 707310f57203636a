"""Checks one leaf of a step against its ring's newest frames, and writes it into rows."""

import triton
import triton.language as tl

from rlbuffers.ops.launch import nth
from rlbuffers.replay.device_writer import form
from rlbuffers.replay.device_writer.values_gpu import bits_type, load_stored

ABSENT = tl.constexpr(form.ABSENT)
_DIFFERS = tl.constexpr(form.NO_FAULT + 1)
_NO_FAULT = tl.constexpr(form.NO_FAULT)


@triton.jit
def _frame(
    addresses: tl.tuple,
    ARG: tl.constexpr,
    at: tl.tensor,
    wanted: tl.tensor,
    frame: tl.tensor,
    column: tl.tensor,
    MOVE: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Columns of one frame of an argument, [rings, columns], and a fault for each element."""
    RUN: tl.constexpr = MOVE.run_elements
    element = column + frame * RUN
    if MOVE.stack > 1 and MOVE.frame_elements > RUN:
        element += column // RUN * ((MOVE.stack - 1) * RUN)
    inside = wanted[:, None] & (column < MOVE.frame_elements)
    bits, bad = load_stored(addresses, ARG, at[:, None] * ARG.elements + element, inside)
    return bits, tl.where(bad, ARG.number, _NO_FAULT)


@triton.jit
def _next_frame(
    step: tl.tuple,
    wanted: tl.tensor,
    frame: tl.tensor,
    column: tl.tensor,
    MOVE: tl.constexpr,
    ARGS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """`_frame` of the step's own value. For obs, that is next_obs, the final one, or a stand-in."""
    addresses, at, has_final, no_final = step
    usual = wanted if MOVE.obs == ABSENT else wanted & ~has_final & ~no_final
    bits, fault = _frame(addresses, nth(ARGS, MOVE.new), at, usual, frame, column, MOVE)
    if MOVE.final != ABSENT:  # what is not loaded is zero
        final, found = _frame(
            addresses, nth(ARGS, MOVE.final), at, wanted & has_final, frame, column, MOVE
        )
        bits, fault = bits | final, tl.maximum(fault, found)
    if MOVE.stand_in != ABSENT:
        own, _ = _frame(addresses, nth(ARGS, MOVE.obs), at, wanted & no_final, frame, column, MOVE)
        bits |= own
    return bits, fault


@triton.jit
def check_leaf(
    step: tl.tuple,
    read: tl.tensor,
    newest: tl.tuple,
    MOVE: tl.constexpr,
    STACK: tl.constexpr,
    ARGS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """For one leaf and each ring: its fault, whether obs differs from the ring's newest frames,
    and whether next_obs fails to slide."""
    newest_ptr, env, head = newest
    addresses, at, _, _ = step
    fault = _zeros(env, MOVE, ARGS).to(tl.int32) + _NO_FAULT
    jumps = fault > 0
    for start in range(0, MOVE.frame_elements, MOVE.columns):
        column = start + tl.arange(0, MOVE.columns)[None, :]
        earlier = _zeros(env, MOVE, ARGS)
        for frame in range(MOVE.stack):
            if MOVE.obs != ABSENT:
                obs, found = _frame(addresses, nth(ARGS, MOVE.obs), at, read, frame, column, MOVE)
                row = env * STACK + (head + STACK - MOVE.stack + frame) % STACK
                inside = read[:, None] & (column < MOVE.frame_elements)
                held = tl.load(_in_rows(newest_ptr, row, column, obs, MOVE), mask=inside, other=0)
                fault = tl.maximum(fault, tl.where(obs != held, tl.maximum(found, _DIFFERS), found))
                jumps |= (obs != earlier) & (frame > 0)
            earlier, found = _next_frame(step, read, frame, column, MOVE, ARGS)
            fault = tl.maximum(fault, found)
    worst = tl.max(fault, 1)
    jumped = tl.max(jumps.to(tl.int32), 1) > 0 if MOVE.stack > 1 else env < 0
    return worst, worst == _DIFFERS, jumped


@triton.jit
def is_newest(
    addresses: tl.tuple,
    at: tl.tensor,
    wanted: tl.tensor,
    newest: tl.tuple,
    NEXT_OBS: tl.constexpr,
    MOVES: tl.constexpr,
    STACK: tl.constexpr,
    ARGS: tl.constexpr,
) -> tl.tensor:
    """Which of the `wanted` rings have the step's obs, or its next_obs, as their newest frames."""
    same = wanted
    for j in tl.static_range(len(MOVES)):
        if nth(MOVES, j).obs != ABSENT:
            same &= ~_differs(addresses, at, wanted, newest, NEXT_OBS, nth(MOVES, j), STACK, ARGS)
    return same


@triton.jit
def _differs(
    addresses: tl.tuple,
    at: tl.tensor,
    wanted: tl.tensor,
    newest: tl.tuple,
    NEXT_OBS: tl.constexpr,
    MOVE: tl.constexpr,
    STACK: tl.constexpr,
    ARGS: tl.constexpr,
) -> tl.tensor:
    newest_ptr, env, head = newest
    NUMBER: tl.constexpr = MOVE.new if NEXT_OBS else MOVE.obs
    differs = _zeros(env, MOVE, ARGS) != 0
    for start in range(0, MOVE.frame_elements, MOVE.columns):
        column = start + tl.arange(0, MOVE.columns)[None, :]
        inside = wanted[:, None] & (column < MOVE.frame_elements)
        for frame in range(MOVE.stack):
            given = _frame(addresses, nth(ARGS, NUMBER), at, wanted, frame, column, MOVE)[0]
            row = env * STACK + (head + STACK - MOVE.stack + frame) % STACK
            held = tl.load(_in_rows(newest_ptr, row, column, given, MOVE), mask=inside, other=0)
            differs |= given != held
    return tl.max(differs.to(tl.int32), 1) > 0


@triton.jit
def _zeros(env: tl.tensor, MOVE: tl.constexpr, ARGS: tl.constexpr) -> tl.tensor:
    """A tile of a leaf."""
    COLUMNS: tl.constexpr = MOVE.columns
    return tl.zeros([env.shape[0], COLUMNS], bits_type(nth(ARGS, MOVE.new).stored))


@triton.jit
def _in_rows(
    rows_ptr: tl.tensor, row: tl.tensor, column: tl.tensor, like: tl.tensor, MOVE: tl.constexpr
) -> tl.tensor:
    typed_ptr = rows_ptr.to(tl.pointer_type(like.dtype))
    return typed_ptr + row[:, None] * MOVE.row_elements + MOVE.offset + column


@triton.jit
def _store(rows: tl.tuple, column: tl.tensor, bits: tl.tensor, MOVE: tl.constexpr) -> None:
    """Writes columns of a row of the arena, and of one of `newest` unless that is -1."""
    arena_ptr, row, newest_ptr, newest_row, wanted = rows
    inside = wanted[:, None] & (column < MOVE.frame_elements)
    tl.store(_in_rows(arena_ptr, row, column, bits, MOVE), bits, mask=inside)
    inside &= newest_row[:, None] >= 0
    tl.store(_in_rows(newest_ptr, newest_row, column, bits, MOVE), bits, mask=inside)


@triton.jit
def write_own_row(rows: tl.tuple, step: tl.tuple, MOVE: tl.constexpr, ARGS: tl.constexpr) -> None:
    for start in range(0, MOVE.frame_elements, MOVE.columns):
        column = start + tl.arange(0, MOVE.columns)[None, :]
        bits = _next_frame(step, rows[4], MOVE.stack - 1, column, MOVE, ARGS)[0]
        _store(rows, column, bits, MOVE)


@triton.jit
def write_first_row(
    rows: tl.tuple, step: tl.tuple, rows_back: tl.tensor, MOVE: tl.constexpr, ARGS: tl.constexpr
) -> None:
    """A row before an episode's first step has a frame of obs, and zeros."""
    addresses, at, _, _ = step
    for start in range(0, MOVE.frame_elements, MOVE.columns):
        column = start + tl.arange(0, MOVE.columns)[None, :]
        if MOVE.obs != ABSENT:
            frame = MOVE.stack - rows_back
            wanted = rows[4] & (frame >= 0)
            bits = _frame(addresses, nth(ARGS, MOVE.obs), at, wanted, frame, column, MOVE)[0]
        else:
            bits = _zeros(at, MOVE, ARGS)
        _store(rows, column, bits, MOVE)
