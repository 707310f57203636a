"""Checks one step of each ring and writes its rows, as `adding.write_cpu` does.

Its tiles have few rings and many columns. So it leaves the index to `index_gpu`, whose lanes are
rings: here, each warp would repeat that work for each of its rings.
"""

import triton
import triton.language as tl

from rlbuffers.ops.fault_kernels import claim, report
from rlbuffers.ops.launch import kernel, nth
from rlbuffers.replay.device_writer import form
from rlbuffers.replay.device_writer.rings_gpu import (
    ANYWHERE,
    AT_FINAL,
    BAD,
    CONTINUES,
    DROPPED,
    FILLER,
    FILLER_LIKE,
    NEXT_STEP_RESET,
    RESTARTS,
    apply_rule,
    dependents,
    has,
    ring_at,
    ring_word,
    row_and_key,
    touched_of,
)
from rlbuffers.replay.device_writer.rows_gpu import (
    ABSENT,
    check_leaf,
    is_newest,
    write_first_row,
    write_own_row,
)
from rlbuffers.replay.device_writer.values_gpu import (
    can_be_bad,
    from_bits,
    load_given,
    load_stored,
)
from rlbuffers.replay.layout.index_gpu import (
    LIVE,
    STAND_IN,
    TERMINATED,
    TRUNCATED,
    record,
    record_word,
)
from rlbuffers.replay.layout.tree_gpu import TOUCH_PRIORITY, limited_bits

_NO_FAULT = tl.constexpr(form.NO_FAULT)
_NO_FINAL = tl.constexpr(form.NO_FINAL)
_NOT_SLIDING = tl.constexpr(form.NOT_SLIDING)
_SEARCHED = tl.constexpr(32)


# Knowing rows to be aligned, Triton would give a thread four neighbouring words, and then store
# them one by one, since the arguments' rows are not.
@kernel(unaligned=("arena_ptr", "newest_ptr", "fault_ptr"))
def write_steps(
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
    FORM: tl.constexpr,
    ARGS: tl.constexpr,
    MOVES: tl.constexpr,
) -> None:
    """Reads all of a step to see what the episode rule needs, then writes its rows and reward.

    `newest` has each ring's last rows, as on the host. `outcomes`, `sizes` and any priorities in
    `touched` are results.
    """
    env = tl.program_id(0).to(tl.int64) * FORM.tile + tl.arange(0, FORM.tile)
    exists = env < envs
    at, stepped = _positions(addresses, env, exists, FORM, ARGS)
    head = tl.load(ring_word(rings_ptr, env, "head"), mask=exists, other=0)
    open_steps = tl.load(ring_word(rings_ptr, env, "open_steps"), mask=exists, other=0)
    newest = (newest_ptr, env, head)
    is_filler = env < 0
    if FORM.next_step:
        filler = tl.load(ring_word(rings_ptr, env, "filler"), mask=stepped, other=0)
        is_filler = filler == ANYWHERE
        if tl.max((filler == AT_FINAL).to(tl.int32), 0) > 0:
            is_filler |= is_newest(
                addresses, at, filler == AT_FINAL, newest, False, MOVES, FORM.stack, ARGS
            )
    read = stepped & ~is_filler

    terminated, fault = _flag(addresses, nth(ARGS, FORM.terminated), at, read)
    truncated, other_fault = _flag(addresses, nth(ARGS, FORM.truncated), at, read)
    ends = terminated | truncated
    wants_final = ends & tl.full([], FORM.same_step, tl.int1)
    has_final = wants_final & tl.full([], FORM.has_final, tl.int1)
    if FORM.final_given != ABSENT:
        has_final = load_given(addresses, nth(ARGS, FORM.final_given), at, has_final) != 0
    no_final = wants_final & ~has_final
    is_missing = no_final & tl.full([], FORM.final_required, tl.int1)
    lacks_target = is_missing | (no_final & ~terminated)
    read &= ~lacks_target
    step = (addresses, at, has_final, no_final)

    reward, reward_fault = _floats(addresses, nth(ARGS, FORM.reward), at, read, FORM.rewards)
    fault = tl.maximum(tl.maximum(fault, other_fault), reward_fault)
    discount = tl.full(reward.shape, 1.0, tl.float32)
    if FORM.discount != ABSENT:
        discount, other_fault = _floats(addresses, nth(ARGS, FORM.discount), at, read, FORM.rewards)
        fault = tl.maximum(fault, other_fault)
    if FORM.priority != ABSENT:
        priority, other_fault = _floats(addresses, nth(ARGS, FORM.priority), at, read, 1)
        fault = tl.maximum(fault, other_fault)
    if FORM.mask != ABSENT:
        fault = tl.maximum(fault, _flag(addresses, nth(ARGS, FORM.mask), at, read)[1])
    link = tl.load(ring_word(rings_ptr, env, "link"), mask=exists, other=0)
    continues, stand_in = (open_steps > 0) & (link == 0), no_final
    starts_at_newest = read
    for j in tl.static_range(len(MOVES)):
        found, differs, jumps = check_leaf(step, read, newest, nth(MOVES, j), FORM.stack, ARGS)
        jumped = _NOT_SLIDING + nth(MOVES, j).number
        fault = tl.maximum(fault, found)
        fault = tl.where((fault < 0) & jumps & ~terminated, jumped, fault)
        starts_at_newest &= ~differs
        continues &= ~differs
        stand_in |= jumps
    is_bad = read & (fault >= 0)

    outcome = tl.where(terminated, TERMINATED, tl.where(truncated, TRUNCATED, 0))
    outcome |= tl.where(stand_in, STAND_IN, 0) | tl.where(continues, CONTINUES, 0)
    outcome |= tl.where(is_filler, FILLER, 0) | tl.where(is_bad, BAD, 0)
    outcome |= tl.where(is_bad | lacks_target, DROPPED, 0) | NEXT_STEP_RESET * int(FORM.next_step)
    if FORM.counts_restarts:  # as `steps_cpu.count_restart`
        restarts = read & ~is_bad & (open_steps == 0) & (head > 0)
        is_like = restarts & starts_at_newest & ~ends & (tl.max(tl.abs(reward), 1) == 0)
        if tl.max(is_like.to(tl.int32), 0) > 0:
            is_like &= ~is_newest(addresses, at, is_like, newest, True, MOVES, FORM.stack, ARGS)
        outcome |= tl.where(restarts, RESTARTS, 0) | tl.where(is_like, FILLER_LIKE, 0)
    outcome = tl.where(stepped, outcome | LIVE, 0)
    new_rows = apply_rule(outcome, open_steps, FORM.stack)[3]
    kept, ring = new_rows > 0, ring_at(env, head, ring_rows)
    marks = dependents(index_ptr, ring, new_rows, FORM.stack)[3]
    added = tl.load(ring_word(rings_ptr, env, "added"), mask=kept, other=0)
    size = added - tl.load(ring_word(rings_ptr, env, "evicted"), mask=kept, other=0)

    row = row_and_key(index_ptr, ring, new_rows - 1)[0]
    tl.debug_barrier()  # all threads have read `newest`
    newest_row = env * FORM.stack + (head + new_rows - 1) % FORM.stack
    for j in tl.static_range(len(MOVES)):
        write_own_row((arena_ptr, row, newest_ptr, newest_row, kept), step, nth(MOVES, j), ARGS)
    part = tl.arange(0, reward.shape[1])[None, :]
    reward_ptr = record(index_ptr, row).to(tl.pointer_type(tl.float32)) + record_word("reward")
    tl.store(reward_ptr[:, None] + part, reward, mask=kept[:, None] & (part < FORM.rewards))
    if FORM.discounts > 0:
        discount_ptr = reward_ptr[:, None] + FORM.rewards + part
        tl.store(discount_ptr, discount, mask=kept[:, None] & (part < FORM.discounts))
    if FORM.priority != ABSENT:
        own_ptr = touched_of(touched_ptr, env, FORM.stack) + TOUCH_PRIORITY
        tl.store(own_ptr[:, None], limited_bits(index_ptr, priority), mask=kept[:, None])
    size += 1 - tl.sum(has(marks, LIVE).to(tl.int32), 1)
    tl.store(sizes_ptr + env, size.to(tl.int32), mask=kept)
    tl.store(outcomes_ptr + env, outcome, mask=exists)
    if tl.max(new_rows, 0) > 1:
        for n in range(FORM.stack):
            row = row_and_key(index_ptr, ring, n)[0]
            # In `newest`, the step's own row has taken the place of the first.
            newest_row = tl.where(n > 0, env * FORM.stack + (head + n) % FORM.stack, -1)
            rows = (arena_ptr, row, newest_ptr, newest_row, new_rows > 1)
            for j in tl.static_range(len(MOVES)):
                write_first_row(rows, step, FORM.stack - n, nth(MOVES, j), ARGS)

    fault = tl.where(is_bad & tl.full([], FORM.reports_bad_steps, tl.int1), fault, _NO_FAULT)
    fault = tl.where(is_missing, _NO_FINAL, fault)
    if tl.max(fault, 0) >= 0:
        _report_first(fault_ptr, site, addresses, env, at, fault, ARGS)


@triton.jit
def _positions(
    addresses: tl.tuple, env: tl.tensor, exists: tl.tensor, FORM: tl.constexpr, ARGS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Where each ring's step is in the arguments, and whether it has one."""
    at, stepped = env, exists
    if FORM.positions != ABSENT:
        at = load_given(addresses, nth(ARGS, FORM.positions), env, exists)
        stepped = exists & (at >= 0)
    if FORM.mask != ABSENT:
        stepped = load_given(addresses, nth(ARGS, FORM.mask), at, stepped) != 0
    return at, stepped


@triton.jit
def _flag(
    addresses: tl.tuple, ARG: tl.constexpr, at: tl.tensor, read: tl.tensor
) -> tuple[tl.tensor, ...]:
    bits, bad = load_stored(addresses, ARG, at, read)
    return bits != 0, tl.where(bad, ARG.label, _NO_FAULT)


@triton.jit
def _floats(
    addresses: tl.tuple, ARG: tl.constexpr, at: tl.tensor, read: tl.tensor, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """[rings, COLUMNS], padded to a power of two; and a fault for each ring."""
    j = tl.arange(0, triton.next_power_of_2(COLUMNS))[None, :]
    inside = read[:, None] & (j < ARG.elements)
    bits, bad = load_stored(addresses, ARG, at[:, None] * ARG.elements + j, inside)
    value = from_bits(bits, ARG)
    if ARG.stored != "float64":
        value = value.to(tl.float32)
    return value, tl.max(tl.where(bad, ARG.label, _NO_FAULT), 1)


@triton.jit
def _report_first(
    fault_ptr: tl.tensor,
    site: tl.tensor,
    addresses: tl.tuple,
    env: tl.tensor,
    at: tl.tensor,
    fault: tl.tensor,
    ARGS: tl.constexpr,
) -> None:
    """Records the ring, its first bad value as the bits of a float64, and its fault."""
    first = tl.min(tl.where(fault >= 0, env, tl.max(env, 0)), 0)
    position = tl.sum(tl.where(env == first, at, 0), 0)
    detail = tl.sum(tl.where(env == first, fault, 0), 0).to(tl.int64)
    if claim(fault_ptr, site):
        value = tl.zeros([], tl.float64)
        for k in tl.static_range(len(ARGS)):
            if can_be_bad(nth(ARGS, k)):
                value += _first_bad(addresses, nth(ARGS, k), position, detail == nth(ARGS, k).label)
        report(fault_ptr, first, value.to(tl.int64, bitcast=True), detail)


@triton.jit
def _first_bad(
    addresses: tl.tuple, ARG: tl.constexpr, position: tl.tensor, has_one: tl.tensor
) -> tl.tensor:
    place, searching = position * ARG.elements, has_one
    end = place + ARG.elements
    while searching:
        places = place + tl.arange(0, _SEARCHED)
        bad = load_stored(addresses, ARG, places, places < end)[1]
        step = tl.min(tl.where(bad, places - place, _SEARCHED), 0)
        place += step
        searching = (step == _SEARCHED) & (place < end)
    return load_given(addresses, ARG, place, has_one & (place < end)).to(tl.float64)
