"""Plans a batch of sequences.

Following a sequence slot by slot would make each load wait for the one before. So it goes by runs:
within an episode, steps lie in consecutive rows, and all their slots are planned side by side.
"""

import torch
import triton
import triton.language as tl

from rlbuffers.ops.launch import kernel
from rlbuffers.replay.layout import draw as draws
from rlbuffers.replay.layout.block_gpu import store_column
from rlbuffers.replay.layout.index_gpu import (
    ENDED,
    FLAG_BITS,
    LIVE,
    STAND_IN,
    TERMINATED,
    TRUNCATED,
    age_of,
    discounts_of,
    header_word,
    record,
    rewards_of,
    setting,
    shifted,
)
from rlbuffers.replay.layout.schema import Schema
from rlbuffers.replay.sampling.pick_gpu import (
    PRIORITY,
    candidates,
    pick_row,
    priority_of,
    random_bits,
    random_fraction,
    row_of,
    weight_of,
)
from rlbuffers.replay.sampling.plan_gpu import (
    NOTHING_TO_DRAW,
    Plan,
    first_rows,
    reach,
    report_draw,
    store_plan,
    store_returns,
)

_TRIES = tl.constexpr(draws.TRIES)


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
        is_empty = tl.load(index_ptr + header_word("transitions")) == 0
        if is_empty | ((chosen < 0) & (tl.load(index_ptr + header_word("requires_window")) != 0)):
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
        index_ptr, row, tl.where(ended, tl.load(index_ptr + header_word("stack")) + 1, 1)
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
        # The first pass adds up the shares of all full windows, and the second finds the drawn one.
        count, bits = candidates(index_ptr, DRAW), random_bits(state_ptr, number + _TRIES)
        target = tl.full([], float("inf"), tl.float64)
        for _ in range(2):
            running = tl.zeros([], tl.float64)
            start = count * 0
            while (start < count) & (running <= target):
                rank = start + lane
                row = row_of(index_ptr, tl.minimum(rank, count - 1), bits, DRAW, length)
                row = tl.where(rank < count, row, -1)
                is_full = _is_full(index_ptr, row, length, DRAW)
                share = is_full.to(tl.float64)
                if DRAW.source == PRIORITY:
                    share *= priority_of(index_ptr, tree_ptr, tl.maximum(row, 0))
                before = running + (tl.cumsum(share, 0) - share)
                last = tl.max(tl.where(is_full & (before <= target), lane, -1), 0)
                chosen = tl.where(last >= 0, tl.max(tl.where(lane == last, row, -1), 0), chosen)
                running += tl.sum(share, 0)
                start += _TRIES
            target = random_fraction(state_ptr, number + _TRIES) * running
    return chosen


def sequence_plan(schema: Schema, draw: draws.Draw, device: torch.device) -> Plan:
    tile, lanes = (1, 128) if draw.full else (32, 8)
    return Plan(_plan_sequences, schema, draw, device, tile=tile, LANES=lanes)
