"""Checks one step of each ring and writes it, as `adding.write_cpu` does. A lane is a ring.

Rings share nothing but the running sum of their sizes, which a second kernel renews.
"""

import triton
import triton.language as tl

from rlbuffers.ops.fault_kernels import claim, report
from rlbuffers.ops.launch import kernel, nth
from rlbuffers.replay.adding.episode_rule import episode_rule
from rlbuffers.replay.device_writer import form
from rlbuffers.replay.device_writer.index_gpu import append_marks, enqueue, fill_record, row_and_key
from rlbuffers.replay.device_writer.rows_gpu import (
    ABSENT,
    DETAIL,
    check_leaf,
    problem_of,
    write_first_row,
    write_own_row,
)
from rlbuffers.replay.device_writer.values_gpu import (
    can_be_bad,
    from_bits,
    load_given,
    load_stored,
)
from rlbuffers.replay.layout import index as ix
from rlbuffers.replay.layout.index_gpu import (
    FLAG_BITS,
    LIVE,
    STAND_IN,
    TERMINATED,
    TRUNCATED,
    header_word,
    words_of,
)

_NO_FINAL = tl.constexpr(form.NO_FINAL)
_NOT_SLIDING = tl.constexpr(form.NOT_SLIDING)
_RING = words_of(ix.RING)
_RING_WORDS = tl.constexpr(ix.RING.itemsize // 8)

# The interpreter runs a plain function as it is, and asks that any other sees Triton's language.
_episode_rule = episode_rule if triton.knobs.runtime.interpret else triton.jit(episode_rule)


@triton.constexpr_function
def _ring_word(name: str) -> int:
    return dict(_RING.value)[name]


@kernel(unaligned=("fault_ptr",))
def write_steps(
    arena_ptr: tl.tensor,
    index_ptr: tl.tensor,
    rings_ptr: tl.tensor,
    newest_ptr: tl.tensor,
    sizes_ptr: tl.tensor,
    touched_ptr: tl.tensor,
    fault_ptr: tl.tensor,
    site: tl.int64,
    addresses: tl.tuple,
    FORM: tl.constexpr,
    ARGS: tl.constexpr,
    MOVES: tl.constexpr,
) -> None:
    """Reads all of a step to see what the episode rule needs, then writes its rows and records.

    `newest` has each ring's last rows, as on the host. `sizes` and `touched` are results.
    """
    env = tl.program_id(0).to(tl.int64) * FORM.tile + tl.arange(0, FORM.tile)
    exists = env < tl.load(index_ptr + header_word("envs"))
    at, stepped = _positions(addresses, env, exists, FORM, ARGS)
    ring_ptr = rings_ptr + env * _RING_WORDS
    head = tl.load(ring_ptr + _ring_word("head"), mask=exists, other=0)
    open_steps = tl.load(ring_ptr + _ring_word("open_steps"), mask=exists, other=0)
    is_filler = tl.load(ring_ptr + _ring_word("filler"), mask=exists, other=0) != 0
    is_filler &= tl.full([], FORM.next_step, tl.int1)
    read = stepped & ~is_filler

    terminated, problem = _flag(addresses, nth(ARGS, FORM.terminated), at, read)
    truncated, other_problem = _flag(addresses, nth(ARGS, FORM.truncated), at, read)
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

    reward, reward_problem = _reward(addresses, nth(ARGS, FORM.reward), at, read, FORM.rewards)
    problem = tl.maximum(tl.maximum(problem, other_problem), reward_problem)
    continues, stand_in = open_steps > 0, no_final
    for j in tl.static_range(len(MOVES)):
        newest = (newest_ptr, env, head)
        found, differs, jumps = check_leaf(step, read, newest, nth(MOVES, j), FORM.stack, ARGS)
        jumped = (_NOT_SLIDING + nth(MOVES, j).number + 1) * DETAIL
        problem = tl.maximum(problem, found)
        problem = tl.where((problem == 0) & jumps & ~terminated, jumped, problem)
        continues &= ~differs
        stand_in |= jumps
    is_bad = read & (problem != 0)

    closes, breaks, age, new_rows, next_open_steps, filler = _episode_rule(
        open_steps,
        is_filler.to(tl.int64),
        (is_bad | lacks_target).to(tl.int64),
        continues.to(tl.int64),
        ends.to(tl.int64),
        int(FORM.next_step),
        FORM.stack,
    )
    new_rows = tl.where(stepped, new_rows, 0)
    kept = new_rows > 0
    added = tl.load(ring_ptr + _ring_word("added"), mask=exists, other=0)
    evicted = tl.load(ring_ptr + _ring_word("evicted"), mask=exists, other=0)
    ring_rows = tl.load(index_ptr + header_word("ring_rows"))
    lap = head // ring_rows
    ring = (env, lap, head - lap * ring_rows, ring_rows)
    row, key = row_and_key(index_ptr, ring, new_rows - 1)
    evictions = append_marks(index_ptr, touched_ptr, ring, new_rows, stepped & (closes != 0), FORM)
    if FORM.prioritized:
        tl.store(touched_ptr + env * (FORM.stack + 2), row, mask=kept)
    end = tl.where(terminated, TERMINATED, tl.where(truncated, TRUNCATED, 0))
    flags = LIVE | end | tl.where(stand_in, STAND_IN, 0)
    fill_record(index_ptr, row, kept, key << FLAG_BITS | flags, age, reward, FORM.rewards)
    enqueue(index_ptr, env, row, kept, added, evicted + evictions)

    tl.store(ring_ptr + _ring_word("head"), head + new_rows, mask=kept)
    tl.store(ring_ptr + _ring_word("open_steps"), next_open_steps, mask=stepped)
    tl.store(ring_ptr + _ring_word("filler"), filler, mask=stepped)
    tl.store(ring_ptr + _ring_word("added"), added + 1, mask=kept)
    tl.store(ring_ptr + _ring_word("evicted"), evicted + evictions, mask=kept)
    _count(ring_ptr + _ring_word("episodes"), kept & (age == 0))
    _count(ring_ptr + _ring_word("breaks"), stepped & (breaks != 0))
    _count(ring_ptr + _ring_word("dropped"), is_bad)
    size = added + kept.to(tl.int64) - evicted - evictions
    tl.store(sizes_ptr + env, size.to(tl.int32), mask=exists)

    newest_row = env * FORM.stack + (head + new_rows - 1) % FORM.stack
    for j in tl.static_range(len(MOVES)):
        write_own_row((arena_ptr, row, newest_ptr, newest_row, kept), step, nth(MOVES, j), ARGS)
    if tl.max(new_rows, 0) > 1:
        for n in range(FORM.stack):
            row = row_and_key(index_ptr, ring, n)[0]
            # In `newest`, the step's own row has taken the place of the first.
            newest_row = tl.where(n > 0, env * FORM.stack + (head + n) % FORM.stack, -1)
            rows = (arena_ptr, row, newest_ptr, newest_row, new_rows > 1)
            for j in tl.static_range(len(MOVES)):
                write_first_row(rows, step, FORM.stack - n, nth(MOVES, j), ARGS)

    problem = tl.where(is_bad & tl.full([], FORM.reports_bad_steps, tl.int1), problem, 0)
    problem = tl.where(is_missing, (_NO_FINAL + 1) * DETAIL, problem)
    if tl.max(problem, 0) > 0:
        _report_first(fault_ptr, site, addresses, env, at, problem, ARGS)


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
    return bits != 0, tl.where(bad, (ARG.number + 1) * DETAIL, at * 0)


@triton.jit
def _reward(
    addresses: tl.tuple, ARG: tl.constexpr, at: tl.tensor, read: tl.tensor, REWARDS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    j = tl.arange(0, triton.next_power_of_2(REWARDS))[None, :]
    inside = read[:, None] & (j < REWARDS)
    bits, bad = load_stored(addresses, ARG, at[:, None] * REWARDS + j, inside)
    return from_bits(bits, ARG).to(tl.float32), problem_of(bad, j, ARG)


@triton.jit
def _count(counter_ptr: tl.tensor, happened: tl.tensor) -> None:
    tl.atomic_add(counter_ptr, 1, mask=happened, sem="relaxed")


@triton.jit
def _report_first(
    fault_ptr: tl.tensor,
    site: tl.tensor,
    addresses: tl.tuple,
    env: tl.tensor,
    at: tl.tensor,
    problem: tl.tensor,
    ARGS: tl.constexpr,
) -> None:
    """Records the ring, the value as the bits of a float64, and the detail."""
    first = tl.min(tl.where(problem > 0, env, tl.max(env, 0)), 0)
    position = tl.sum(tl.where(env == first, at, 0), 0)
    its_problem = tl.sum(tl.where(env == first, problem, 0), 0)
    detail, element = (its_problem // DETAIL) - 1, its_problem % DETAIL
    value = tl.zeros([], tl.float64)
    for k in tl.static_range(len(ARGS)):
        if can_be_bad(nth(ARGS, k)):
            place = position * nth(ARGS, k).elements + element
            value += load_given(addresses, nth(ARGS, k), place, detail == k).to(tl.float64)
    if claim(fault_ptr, site):
        report(fault_ptr, first, value.to(tl.int64, bitcast=True), detail)
