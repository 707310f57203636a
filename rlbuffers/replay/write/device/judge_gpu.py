"""Judges one step of each ring, as `judge_cpu` does, and writes its rows.

Its tiles have few rings and many columns. So it leaves the index to `apply_gpu`, whose lanes are
rings: here, each warp would repeat that work for each of its rings.
"""

import triton
import triton.language as tl

from rlbuffers.ops.fault_kernels import claim, report
from rlbuffers.ops.launch import kernel, nth
from rlbuffers.replay.layout.gpu import (
    LIVE,
    STAND_IN,
    TERMINATED,
    TOUCH_PRIORITY,
    TRUNCATED,
    limited_bits,
    record,
    word_of,
)
from rlbuffers.replay.write import outcome as codes
from rlbuffers.replay.write.device.apply_gpu import (
    BAD,
    CONTINUES,
    FILLER_LIKE,
    FILLER_SHIFT,
    RESTARTS,
    STEPPED,
    apply_rule,
    dependents,
    has,
    ring_at,
    ring_word,
    row_and_key,
    touched_of,
)
from rlbuffers.replay.write.device.rows_gpu import (
    ABSENT,
    check_leaf,
    is_newest,
    write_first_row,
    write_own_row,
)
from rlbuffers.replay.write.device.values_gpu import (
    can_be_bad,
    from_bits,
    load_given,
    load_stored,
)

_NO_FAULT = tl.constexpr(codes.NO_FAULT)
_BAD_VALUE = tl.constexpr(codes.BAD_VALUE)
_NO_FINAL = tl.constexpr(codes.NO_FINAL)
_NOT_SLIDING = tl.constexpr(codes.NOT_SLIDING)
_AT_FINAL = tl.constexpr(codes.FILLER_AT_FINAL)
_ANYWHERE = tl.constexpr(codes.FILLER_ANYWHERE)
_SEARCHED = tl.constexpr(32)


# Knowing rows to be aligned, Triton would give a thread four neighbouring words, and then store
# them one by one, since the arguments' rows are not.
@kernel(unaligned=("arena_ptr", "newest_ptr", "fault_ptr"))
def judge_steps(
    arena_ptr: tl.tensor,
    index_ptr: tl.tensor,
    rings_ptr: tl.tensor,
    newest_ptr: tl.tensor,
    outcomes_ptr: tl.tensor,
    sizes_ptr: tl.tensor,
    touched_ptr: tl.tensor,
    envs: tl.int64,
    ring_rows: tl.int64,
    fault_ptr: tl.tensor,
    site: tl.int64,
    addresses: tl.tuple,
    OPTIONS: tl.constexpr,
    ARRAYS: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """Reads all of a step to see what the episode rule needs, then writes its rows and reward.

    `newest` has each ring's last rows, as on the host. `outcomes`, `sizes` and any priorities in
    `touched` are results.
    """
    env = tl.program_id(0).to(tl.int64) * OPTIONS.tile + tl.arange(0, OPTIONS.tile)
    exists = env < envs
    at, stepped = _positions(addresses, env, exists, OPTIONS, ARRAYS)
    head = tl.load(ring_word(rings_ptr, env, "head"), mask=exists, other=0)
    open_steps = tl.load(ring_word(rings_ptr, env, "open_steps"), mask=exists, other=0)
    newest = (newest_ptr, env, head)
    is_filler = env < 0
    if OPTIONS.next_step:
        filler = tl.load(ring_word(rings_ptr, env, "filler"), mask=stepped, other=0)
        is_filler = filler == _ANYWHERE
        if tl.max((filler == _AT_FINAL).to(tl.int32), 0) > 0:
            is_filler |= is_newest(
                addresses, at, filler == _AT_FINAL, newest, False, PARTS, OPTIONS.stack, ARRAYS
            )
    read = stepped & ~is_filler

    terminated, fault = _flag(addresses, nth(ARRAYS, OPTIONS.terminated), at, read)
    truncated, other_fault = _flag(addresses, nth(ARRAYS, OPTIONS.truncated), at, read)
    ends = terminated | truncated
    wants_final = ends & tl.full([], OPTIONS.resets_within, tl.int1)
    has_final = wants_final & tl.full([], OPTIONS.has_final_obs, tl.int1)
    if OPTIONS.has_final != ABSENT:
        has_final = load_given(addresses, nth(ARRAYS, OPTIONS.has_final), at, has_final) != 0
    no_final = wants_final & ~has_final
    is_missing = no_final & tl.full([], OPTIONS.final_required, tl.int1)
    lacks_target = is_missing | (no_final & ~terminated)
    read &= ~lacks_target
    step = (addresses, at, has_final, no_final)

    reward, reward_fault = _floats(
        addresses, nth(ARRAYS, OPTIONS.reward), at, read, OPTIONS.rewards
    )
    fault = tl.maximum(tl.maximum(fault, other_fault), reward_fault)
    discount = tl.full(reward.shape, 1.0, tl.float32)
    if OPTIONS.discount != ABSENT:
        discount, other_fault = _floats(
            addresses, nth(ARRAYS, OPTIONS.discount), at, read, OPTIONS.rewards
        )
        fault = tl.maximum(fault, other_fault)
    if OPTIONS.priority != ABSENT:
        priority, other_fault = _floats(addresses, nth(ARRAYS, OPTIONS.priority), at, read, 1)
        fault = tl.maximum(fault, other_fault)
    if OPTIONS.mask != ABSENT:
        fault = tl.maximum(fault, _flag(addresses, nth(ARRAYS, OPTIONS.mask), at, read)[1])
    link = tl.load(ring_word(rings_ptr, env, "link"), mask=exists, other=0)
    continues, stand_in = (open_steps > 0) & (link == 0), no_final
    starts_at_newest = read
    for j in tl.static_range(len(PARTS)):
        found, differs, jumps = check_leaf(step, read, newest, nth(PARTS, j), OPTIONS.stack, ARRAYS)
        jumped = _NOT_SLIDING + nth(PARTS, j).number
        fault = tl.maximum(fault, found)
        fault = tl.where((fault < _BAD_VALUE) & jumps & ~terminated, jumped, fault)
        starts_at_newest &= ~differs
        continues &= ~differs
        stand_in |= jumps
    is_bad = read & (fault >= _BAD_VALUE)
    kept = read & ~is_bad

    outcome = tl.where(terminated, TERMINATED, tl.where(truncated, TRUNCATED, 0))
    outcome |= tl.where(stand_in, STAND_IN, 0) | tl.where(continues, CONTINUES, 0)
    outcome = tl.where(kept, outcome | LIVE, tl.where(is_bad, BAD, 0))
    if OPTIONS.next_step:
        next_filler = tl.where(kept & ~stand_in, _AT_FINAL, _ANYWHERE)
        outcome |= tl.where(ends, next_filler, 0) << FILLER_SHIFT
    if OPTIONS.counts_restarts:
        restarts = kept & (open_steps == 0) & (head > 0)
        is_like = restarts & starts_at_newest & ~ends & (tl.max(tl.abs(reward), 1) == 0)
        if tl.max(is_like.to(tl.int32), 0) > 0:
            is_like &= ~is_newest(
                addresses, at, is_like, newest, True, PARTS, OPTIONS.stack, ARRAYS
            )
        outcome |= tl.where(restarts, RESTARTS, 0) | tl.where(is_like, FILLER_LIKE, 0)
    outcome = tl.where(stepped, outcome | STEPPED, 0)
    new_rows = apply_rule(outcome, open_steps, OPTIONS.stack)[3]
    ring = ring_at(env, head, ring_rows)
    marks = dependents(index_ptr, ring, new_rows, OPTIONS.stack)[3]
    added = tl.load(ring_word(rings_ptr, env, "added"), mask=kept, other=0)
    size = added - tl.load(ring_word(rings_ptr, env, "evicted"), mask=kept, other=0)

    row = row_and_key(index_ptr, ring, new_rows - 1)[0]
    tl.debug_barrier()  # all threads have read `newest`
    newest_row = env * OPTIONS.stack + (head + new_rows - 1) % OPTIONS.stack
    for j in tl.static_range(len(PARTS)):
        write_own_row((arena_ptr, row, newest_ptr, newest_row, kept), step, nth(PARTS, j), ARRAYS)
    part = tl.arange(0, reward.shape[1])[None, :]
    reward_ptr = record(index_ptr, row).to(tl.pointer_type(tl.float32)) + word_of(
        "record", "reward"
    )
    tl.store(reward_ptr[:, None] + part, reward, mask=kept[:, None] & (part < OPTIONS.rewards))
    if OPTIONS.discounts > 0:
        discount_ptr = reward_ptr[:, None] + OPTIONS.rewards + part
        tl.store(discount_ptr, discount, mask=kept[:, None] & (part < OPTIONS.discounts))
    if OPTIONS.priority != ABSENT:
        own_ptr = touched_of(touched_ptr, env, OPTIONS.stack) + TOUCH_PRIORITY
        tl.store(own_ptr[:, None], limited_bits(index_ptr, priority), mask=kept[:, None])
    size += 1 - tl.sum(has(marks, LIVE).to(tl.int32), 1)
    tl.store(sizes_ptr + env, size.to(tl.int32), mask=kept)
    tl.store(outcomes_ptr + env, outcome, mask=exists)
    if tl.max(new_rows, 0) > 1:
        for n in range(OPTIONS.stack):
            row = row_and_key(index_ptr, ring, n)[0]
            # In `newest`, the step's own row has taken the place of the first.
            newest_row = tl.where(n > 0, env * OPTIONS.stack + (head + n) % OPTIONS.stack, -1)
            rows = (arena_ptr, row, newest_ptr, newest_row, new_rows > 1)
            for j in tl.static_range(len(PARTS)):
                write_first_row(rows, step, OPTIONS.stack - n, nth(PARTS, j), ARRAYS)

    fault = tl.where(is_bad & tl.full([], OPTIONS.reports_bad_steps, tl.int1), fault, _NO_FAULT)
    fault = tl.where(is_missing, _NO_FINAL, fault)
    if tl.max(fault, 0) != _NO_FAULT:
        _report_first(fault_ptr, site, addresses, env, at, fault, ARRAYS)


@triton.jit
def _positions(
    addresses: tl.tuple,
    env: tl.tensor,
    exists: tl.tensor,
    OPTIONS: tl.constexpr,
    ARRAYS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Where each ring's step is in the arguments, and whether it has one."""
    at, stepped = env, exists
    if OPTIONS.positions != ABSENT:
        at = load_given(addresses, nth(ARRAYS, OPTIONS.positions), env, exists)
        stepped = exists & (at >= 0)
    if OPTIONS.mask != ABSENT:
        stepped = load_given(addresses, nth(ARRAYS, OPTIONS.mask), at, stepped) != 0
    return at, stepped


@triton.jit
def _flag(
    addresses: tl.tuple, ARRAY: tl.constexpr, at: tl.tensor, read: tl.tensor
) -> tuple[tl.tensor, ...]:
    bits, bad = load_stored(addresses, ARRAY, at, read)
    return bits != 0, tl.where(bad, ARRAY.fault, _NO_FAULT)


@triton.jit
def _floats(
    addresses: tl.tuple, ARRAY: tl.constexpr, at: tl.tensor, read: tl.tensor, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """[rings, COLUMNS], padded to a power of two; and a fault for each ring."""
    j = tl.arange(0, triton.next_power_of_2(COLUMNS))[None, :]
    inside = read[:, None] & (j < ARRAY.elements)
    bits, bad = load_stored(addresses, ARRAY, at[:, None] * ARRAY.elements + j, inside)
    value = from_bits(bits, ARRAY)
    if ARRAY.stored != "float64":
        value = value.to(tl.float32)
    return value, tl.max(tl.where(bad, ARRAY.fault, _NO_FAULT), 1)


@triton.jit
def _report_first(
    fault_ptr: tl.tensor,
    site: tl.tensor,
    addresses: tl.tuple,
    env: tl.tensor,
    at: tl.tensor,
    fault: tl.tensor,
    ARRAYS: tl.constexpr,
) -> None:
    """Reports the ring, its first bad value as the bits of a float64, and its fault."""
    first = tl.min(tl.where(fault != _NO_FAULT, env, tl.max(env, 0)), 0)
    position = tl.sum(tl.where(env == first, at, 0), 0)
    detail = tl.sum(tl.where(env == first, fault, 0), 0).to(tl.int64)
    if claim(fault_ptr, site):
        value = tl.zeros([], tl.float64)
        for k in tl.static_range(len(ARRAYS)):
            if can_be_bad(nth(ARRAYS, k)):
                value += _first_bad(
                    addresses, nth(ARRAYS, k), position, detail == nth(ARRAYS, k).fault
                )
        report(fault_ptr, first, value.to(tl.int64, bitcast=True), detail)


@triton.jit
def _first_bad(
    addresses: tl.tuple, ARRAY: tl.constexpr, position: tl.tensor, has_one: tl.tensor
) -> tl.tensor:
    place, searching = position * ARRAY.elements, has_one
    end = place + ARRAY.elements
    while searching:
        places = place + tl.arange(0, _SEARCHED)
        bad = load_stored(addresses, ARRAY, places, places < end)[1]
        step = tl.min(tl.where(bad, places - place, _SEARCHED), 0)
        place += step
        searching = (step == _SEARCHED) & (place < end)
    return load_given(addresses, ARRAY, place, has_one & (place < end)).to(tl.float64)
