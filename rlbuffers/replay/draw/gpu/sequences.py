"""Plans a batch of sequences.

Following a sequence slot by slot would make each load wait for the one before. So it goes by runs:
within an episode, steps lie in consecutive rows, and all their slots are planned side by side.
"""

import torch
import triton
import triton.language as tl

from rlbuffers.ops.launch import kernel
from rlbuffers.replay.draw.gpu.pick import (
    PRIORITY,
    candidates,
    pick_row,
    priority_of,
    random_bits,
    random_fraction,
    row_of,
    weight_of,
)
from rlbuffers.replay.draw.gpu.plan import (
    NOTHING_TO_DRAW,
    Plan,
    first_rows,
    reach,
    report_draw,
    store_plan,
    store_returns,
)
from rlbuffers.replay.layout import spec
from rlbuffers.replay.layout.gpu import (
    ENDED,
    FLAG_BITS,
    LIVE,
    STAND_IN,
    TERMINATED,
    TRANSITIONS,
    TRUNCATED,
    age_of,
    discounts_of,
    queue_of,
    rank_of,
    record,
    rewards_of,
    setting,
    shifted,
    store_column,
    word_of,
)
from rlbuffers.replay.layout.schema import Schema

_TRIES = tl.constexpr(spec.TRIES)
_LONGEST_STRETCH = tl.constexpr(spec.LONGEST_STRETCH)
_BY_EPISODE = tl.constexpr(spec.BY_EPISODE)


@kernel(unaligned=("keys_ptr",))
def _plan_sequences(
    index_ptr: tl.tensor,
    state_ptr: tl.tensor,
    tree_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    block_ptr: tl.tensor,
    samples: tl.int64,
    length: tl.int64,
    DRAW: tl.constexpr,
    RANDOM_NUMBERS: tl.constexpr,
    REWARDS: tl.constexpr,
    DISCOUNTS: tl.constexpr,
    TILE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """For each sample: a first transition, then the steps that follow it, then padding.

    A program has `TILE` samples, and plans `LANES` slots of each at a time.
    """
    sample = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    used = sample < samples
    slots = samples * length
    if DRAW.full:  # TILE is 1, since a sample's tries fill a program
        number = tl.program_id(0).to(tl.int64) * RANDOM_NUMBERS
        chosen = _pick_full_window(index_ptr, state_ptr, tree_ptr, DRAW, length, number)
        is_empty = tl.load(index_ptr + word_of("header", "transitions")) == 0
        if is_empty | (chosen < 0):
            report_draw(index_ptr, number, number, NOTHING_TO_DRAW)
        row = sample * 0 + tl.where(is_empty, -1, chosen)
    else:
        tables = (index_ptr, state_ptr, tree_ptr, keys_ptr)
        row, found = first_rows(tables, sample, used, sample, DRAW)
        row = tl.where(found, row, -1)
    weight = weight_of(index_ptr, tree_ptr, DRAW.source, tl.maximum(row, 0))
    store_column((block_ptr, slots, sample, used), "weight", tl.where(row >= 0, weight, 0.0))

    final, joined, left = sample < 0, sample < 0, tl.where(used, length, 0)
    while tl.max(left, 0) > 0:
        run = _run(index_ptr, row, left)
        first_slot, start = (sample + 1) * length - left, length * 0
        while start < tl.max(run, 0):
            k = start + tl.arange(0, TILE * LANES) % LANES
            in_run = k < _each(run, LANES)
            rows = tl.where(in_run, _along(index_ptr, _each(row, LANES), k), -1)
            slot = (rows, _each(final, LANES), tl.where(k > 0, rows >= 0, _each(joined, LANES)))
            out = (block_ptr, slots, _each(first_slot, LANES) + k, in_run)
            _plan_slots(index_ptr, out, slot, DRAW, REWARDS, DISCOUNTS)
            start += LANES
        row, final, joined = _following(index_ptr, _along(index_ptr, row, run - 1), final, DRAW)
        left -= run


@triton.jit
def _run(index_ptr: tl.tensor, row: tl.tensor, left: tl.tensor) -> tl.tensor:
    """How many of the slots that are left lie in consecutive rows from `row`, or are padding."""
    steps = 1 + reach(index_ptr, tl.maximum(row, 0), 1, tl.max(tl.where(row < 0, 0, left), 0))
    return tl.where(row < 0, left, tl.minimum(steps, left))


@triton.jit
def _along(index_ptr: tl.tensor, row: tl.tensor, by: tl.tensor) -> tl.tensor:
    return tl.where(row < 0, row, shifted(index_ptr, row, by))


@triton.jit
def _each(values: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """Repeats a sample's value for each of its lanes."""
    repeated = tl.broadcast(values[:, None], tl.arange(0, LANES)[None, :])[0]
    return tl.reshape(repeated, [repeated.numel])


@triton.jit
def _plan_slots(
    index_ptr: tl.tensor,
    out: tl.tuple,
    slot: tl.tuple,
    DRAW: tl.constexpr,
    REWARDS: tl.constexpr,
    DISCOUNTS: tl.constexpr,
) -> None:
    """`slot` is as `_following` gives it."""
    row, final, joined = slot
    goes_on = (row >= 0) & ~final  # a step follows this slot's obs
    held_mark = tl.load(record(index_ptr, row), mask=row >= 0, other=0)
    stand_in = held_mark & STAND_IN != 0
    before = _along(index_ptr, row, -1)
    if DRAW.arrival:
        earlier_mark = tl.load(record(index_ptr, before), mask=goes_on, other=0)
        is_first = goes_on & (earlier_mark & LIVE == 0)
        step_row = tl.where(is_first, -1, tl.where(goes_on, before, row))
        mark = tl.where(is_first, 0, tl.where(goes_on, earlier_mark, held_mark))
    else:
        is_first = goes_on & (age_of(index_ptr, row, goes_on) == 0)
        step_row, mark = tl.where(goes_on, row, -1), tl.where(goes_on, held_mark, 0)
    is_step, terminated = step_row >= 0, mark & TERMINATED != 0
    discount = tl.where(is_step & ~terminated, setting(index_ptr, "gamma"), 0.0)[:, None]
    if DISCOUNTS > 0:
        discount *= discounts_of(index_ptr, step_row, is_step, REWARDS, DISCOUNTS)

    obs_row, no_goal = tl.where(final & ~stand_in, row, before), row * 0 - 1
    store_plan(out, obs_row, step_row, no_goal, goes_on & ~stand_in, joined)
    store_column(out, "key", tl.where(is_step, mark >> FLAG_BITS, -1))
    store_column(out, "steps", is_step)
    store_column(out, "terminated", terminated)
    store_column(out, "truncated", mark & TRUNCATED != 0)
    store_column(out, "mask", row >= 0)
    rewards = rewards_of(index_ptr, step_row, is_step, REWARDS)
    store_returns(out, rewards, discount, REWARDS, DISCOUNTS)
    store_column(out, "is_first", is_first)
    if DRAW.final_step and not DRAW.arrival:
        store_column(out, "is_last", final)
    else:
        store_column(out, "is_last", mark & ENDED != 0)


@triton.jit
def _following(
    index_ptr: tl.tensor, row: tl.tensor, final: tl.tensor, DRAW: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The next slot of a sequence: its row or -1, whether it is a final observation, and whether
    its obs is this slot's next_obs."""
    mark = tl.load(record(index_ptr, row), mask=row >= 0, other=0)
    ended = mark & ENDED != 0
    after = shifted(
        index_ptr, row, tl.where(ended, tl.load(index_ptr + word_of("header", "stack")) + 1, 1)
    )
    wanted = row >= 0 if DRAW.across_episodes else (row >= 0) & ~ended
    next_mark = tl.load(record(index_ptr, after), mask=wanted, other=0)
    # Past the newest step lies the oldest one, which has a lower key.
    goes_on = (next_mark & LIVE != 0) & (next_mark > mark)
    to_final = ended & ~final if DRAW.final_step else ended & ~ended
    if DRAW.arrival:
        to_final |= (row >= 0) & ~final & ~goes_on
    joined = tl.where(to_final, mark & STAND_IN == 0, goes_on & ~ended)
    return tl.where(to_final, row, tl.where(goes_on, after, -1)), to_final, joined


@triton.jit
def _is_full(
    index_ptr: tl.tensor, row: tl.tensor, length: tl.tensor, DRAW: tl.constexpr
) -> tl.tensor:
    """Whether the window that starts at `row` has no padding."""
    final, left = row < -1, row * 0 + length
    while tl.max(tl.where(row < 0, 0, left), 0) > 0:
        run = tl.where(row < 0, 0, _run(index_ptr, row, left))
        row, final, _joined = _following(index_ptr, _along(index_ptr, row, run - 1), final, DRAW)
        left -= run
    return left == 0


@triton.jit
def _pick_full_window(
    index_ptr: tl.tensor,
    state_ptr: tl.tensor,
    tree_ptr: tl.tensor,
    DRAW: tl.constexpr,
    length: tl.tensor,
    number: tl.tensor,
) -> tl.tensor:
    """The first row of a full window, or -1 if a captured draw finds that none is left.

    It is rejection sampling; where that fails, a draw from all full windows.
    """
    lane = tl.arange(0, _TRIES)
    tries = pick_row(index_ptr, state_ptr, tree_ptr, DRAW, length, number + lane)
    first = tl.min(tl.where(_is_full(index_ptr, tries, length, DRAW), lane, _TRIES), 0)
    chosen = tl.max(tl.where(lane == first, tries, -1), 0)
    if chosen < 0:
        chosen = _search_full_window(index_ptr, state_ptr, tree_ptr, DRAW, length, number + _TRIES)
    return chosen


@triton.jit
def _search_full_window(
    index_ptr: tl.tensor,
    state_ptr: tl.tensor,
    tree_ptr: tl.tensor,
    DRAW: tl.constexpr,
    length: tl.tensor,
    number: tl.tensor,
) -> tl.tensor:
    """A draw from all full windows, or -1. Each lane takes a stretch of the candidates."""
    lane, steps = tl.arange(0, _TRIES), _stretch_steps(length, DRAW)
    count, bits = candidates(index_ptr, DRAW), random_bits(state_ptr, number)
    # The drawn stretch: its first full window, how many it has, and the target's place in them.
    drawn_first, drawn_count, left = count * 0, count * 0, tl.zeros([], tl.float64)
    # The first pass adds up the shares of all stretches, and the second finds the drawn one.
    target = tl.full([], float("inf"), tl.float64)
    for _ in range(2):
        running = tl.zeros([], tl.float64)
        start = count * 0
        while (start < count) & (running <= target):
            first, fits = _full_starts(index_ptr, start + lane * steps, steps, bits, length, DRAW)
            share = fits.to(tl.float64)
            if DRAW.source == PRIORITY:
                share = _add_priorities(index_ptr, tree_ptr, first, fits, float("inf"), DRAW)[0]
            before = running + (tl.cumsum(share, 0) - share)
            last = tl.max(tl.where((fits > 0) & (before <= target), lane, -1), 0)
            if last >= 0:
                drawn_first = tl.sum(tl.where(lane == last, first, 0), 0)
                drawn_count = tl.sum(tl.where(lane == last, fits, 0), 0)
                left = target - tl.sum(tl.where(lane == last, before, 0.0), 0)
            running += tl.sum(share, 0)
            start += _TRIES * steps
        target = random_fraction(state_ptr, number) * running

    firsts, counts = drawn_first + lane * 0, drawn_count + lane * 0
    if DRAW.source == PRIORITY:
        offset = _add_priorities(index_ptr, tree_ptr, firsts, counts, left, DRAW)[1]
    else:
        offset = tl.maximum(tl.minimum(left.to(tl.int64), counts - 1), 0)
    row = row_of(index_ptr, firsts + offset, bits, DRAW, length)
    return tl.max(tl.where(counts > 0, row, -1), 0)


@triton.jit
def _stretch_steps(length: tl.tensor, DRAW: tl.constexpr) -> tl.tensor:
    """As `LONGEST_STRETCH` explains. Across episodes, every second slot may be a final one."""
    steps = length
    if DRAW.final_step:
        steps = length // 2 if DRAW.across_episodes else length - 1
    if DRAW.source == _BY_EPISODE:  # its candidates are episodes, each a stretch of its own
        steps = length * 0
    return tl.minimum(tl.maximum(steps, 1), _LONGEST_STRETCH)


@triton.jit
def _full_starts(
    index_ptr: tl.tensor,
    first: tl.tensor,
    steps: tl.tensor,
    bits: tl.tensor,
    length: tl.tensor,
    DRAW: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """For the stretches from `first`: the rank of each one's first full window, and their count."""
    count = candidates(index_ptr, DRAW)
    exists, last = first < count, tl.minimum(first + steps, count) - 1
    first = tl.minimum(first, last)
    if DRAW.source != _BY_EPISODE:
        last_row = row_of(index_ptr, last, bits, DRAW, length)
        env = last_row // tl.load(index_ptr + word_of("header", "ring_rows"))
        first = tl.maximum(first, rank_of(queue_of(index_ptr, TRANSITIONS), env))
        if not DRAW.across_episodes:
            age = age_of(index_ptr, last_row, exists).to(tl.int64)
            first = tl.where(age < 0, first, tl.maximum(first, last - age))
    # A binary search. Mostly none fits, so the first is tried first.
    low, high, middle = first, tl.where(exists, last + 1, first), first
    while tl.max(high - low, 0) > 0:
        searches = low < high
        row = row_of(index_ptr, tl.minimum(middle, last), bits, DRAW, length)
        fits = _is_full(index_ptr, tl.where(searches, row, -1), length, DRAW)
        low = tl.where(searches & fits, middle + 1, low)
        high = tl.where(searches & ~fits, middle, high)
        middle = (low + high) // 2
    return first, low - first


@triton.jit
def _add_priorities(
    index_ptr: tl.tensor,
    tree_ptr: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    limit: tl.tensor,
    DRAW: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Over `count` ranks from `first`: their sum, and which of them has `limit` in its share."""
    total, reached = (count * 0).to(tl.float64), count * 0
    most = tl.max(count, 0)
    k = most * 0
    while k < most:
        row = row_of(index_ptr, tl.where(k < count, first + k, 0), k, DRAW, k)
        reached = tl.where((k < count) & (total <= limit), k, reached)
        total += tl.where(k < count, priority_of(index_ptr, tree_ptr, row), 0.0)
        k += 1
    return total, reached


def sequence_plan(schema: Schema, draw: spec.Draw, device: torch.device) -> Plan:
    tile, lanes = (1, 128) if draw.full else (32, 8)
    return Plan(_plan_sequences, schema, draw, device, tile=tile, LANES=lanes)
