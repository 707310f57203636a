"""Plans a batch of transitions: picks them, says which rows to read, and fills the fixed columns.

`sequences_gpu` does the same for sequences.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlbuffers.ops.fault_kernels import claim, report
from rlbuffers.ops.launch import Launcher, kernel, programs_for
from rlbuffers.replay.draw.gpu.pick import (
    pick_row,
    random_bits,
    random_fraction,
    weight_of,
)
from rlbuffers.replay.layout import spec
from rlbuffers.replay.layout.gpu import (
    FLAG_BITS,
    LIVE,
    PLAN_WORDS,
    STAND_IN,
    TERMINATED,
    TRUNCATED,
    age_of,
    discounts_of,
    holds,
    record,
    rewards_of,
    setting,
    shifted,
    store_column,
    word_of,
)
from rlbuffers.replay.layout.schema import Schema

_GIVEN = tl.constexpr(spec.GIVEN)
_FINAL = tl.constexpr(spec.FINAL)
_EPISODE = tl.constexpr(spec.EPISODE)
NOTHING_TO_DRAW = tl.constexpr(spec.NOTHING_TO_DRAW)
_BAD_KEY = tl.constexpr(spec.BAD_KEY)


@kernel(unaligned=("keys_ptr",))
def _plan_transitions(
    index_ptr: tl.tensor,
    state_ptr: tl.tensor,
    tree_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    block_ptr: tl.tensor,
    slots: tl.int64,
    DRAW: tl.constexpr,
    RANDOM_NUMBERS: tl.constexpr,
    REWARDS: tl.constexpr,
    DISCOUNTS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Plans a tile of transitions in each program."""
    tables, first = (index_ptr, state_ptr, tree_ptr, keys_ptr), tl.program_id(0).to(tl.int64) * TILE
    plan_tile(tables, block_ptr, slots, first, DRAW, RANDOM_NUMBERS, REWARDS, DISCOUNTS, TILE)


@triton.jit
def plan_tile(
    tables: tl.tuple,
    block_ptr: tl.tensor,
    slots: tl.tensor,
    first_slot: tl.tensor,
    DRAW: tl.constexpr,
    RANDOM_NUMBERS: tl.constexpr,
    REWARDS: tl.constexpr,
    DISCOUNTS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """For each slot: reward = sum of gamma**i * r_i over k steps, and discount = gamma**k.

    k is n_step, or less where the episode's end or the newest step comes first. The steps' own
    discounts, if there are any, go with gamma.
    """
    index_ptr, state_ptr, tree_ptr, _ = tables
    slot = first_slot + tl.arange(0, TILE)
    used, number = slot < slots, slot * RANDOM_NUMBERS
    row, found = first_rows(tables, slot, used, number, DRAW)
    last_mark = tl.load(record(index_ptr, row), mask=found, other=0)
    key = tl.where(found, last_mark >> FLAG_BITS, -1)
    gamma = setting(index_ptr, "gamma")

    last, steps, going = row, row * 0, used & found
    discount = tl.full([TILE], 1.0, tl.float64)
    returns = tl.zeros([TILE, triton.next_power_of_2(REWARDS)], tl.float64)
    own = returns + 1  # the product of their discounts
    while tl.max(going.to(tl.int32), 0) > 0:
        reward = rewards_of(index_ptr, last, going, REWARDS).to(tl.float64)
        if DISCOUNTS > 0:
            reward *= own
            own *= discounts_of(index_ptr, last, going, REWARDS, DISCOUNTS).to(tl.float64)
        returns += discount[:, None] * reward
        steps += going.to(tl.int64)
        discount = tl.where(going, discount * gamma, discount)
        # After an episode's end, and after the newest step, comes a row that is not live.
        after = shifted(index_ptr, last, 1)
        wanted = going & (steps < tl.load(index_ptr + word_of("header", "n_step")))
        next_mark = tl.load(record(index_ptr, after), mask=wanted, other=0)
        going = next_mark & LIVE != 0
        last, last_mark = tl.where(going, after, last), tl.where(going, next_mark, last_mark)

    stand_in = last_mark & STAND_IN != 0
    goal_row = row * 0 - 1
    if DRAW.relabel:
        chosen = random_fraction(state_ptr, number + 1) < setting(index_ptr, "relabel_ratio")
        goal = _goal_row(index_ptr, row, DRAW.relabel, random_bits(state_ptr, number + 2))
        goal_row = tl.where(chosen & ~stand_in & found, goal, goal_row)
    terminated = last_mark & TERMINATED != 0

    out = (block_ptr, slots, slot, used)
    ahead = steps - stand_in.to(tl.int64)
    obs_row, step_row = tl.where(found, shifted(index_ptr, row, -1), -1), tl.where(found, row, -1)
    store_plan(out, obs_row, step_row, goal_row, ahead, joined=row < 0)
    store_column(out, "key", key)
    store_column(out, "steps", steps)
    store_column(out, "terminated", terminated)
    store_column(out, "truncated", last_mark & TRUNCATED != 0)
    store_column(out, "mask", goal_row >= 0)
    discount = tl.where((terminated & (goal_row < 0)) | ~found, 0.0, discount)
    store_returns(out, returns, discount[:, None] * own, REWARDS, DISCOUNTS)
    weight = weight_of(index_ptr, tree_ptr, DRAW.source, row)
    store_column(out, "weight", tl.where(found, weight, 0.0))


@triton.jit
def first_rows(
    tables: tl.tuple, sample: tl.tensor, used: tl.tensor, number: tl.tensor, DRAW: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """A row for each sample, and whether it has a transition. If not, that is reported."""
    index_ptr, state_ptr, tree_ptr, keys_ptr = tables
    if DRAW.source == _GIVEN:
        key = tl.load(keys_ptr + sample, mask=used, other=-1)
        found = holds(index_ptr, key, used)
        row = tl.where(found, key % tl.load(index_ptr + word_of("header", "rows")), 0)
        none = tl.max(sample, 0) + 1
        first = tl.min(tl.where(used & ~found, sample, none), 0)
        if first < none:
            report_draw(index_ptr, first, tl.sum(tl.where(sample == first, key, 0), 0), _BAD_KEY)
    else:
        row = pick_row(index_ptr, state_ptr, tree_ptr, DRAW, 1, number)
        transitions = tl.load(index_ptr + word_of("header", "transitions"))
        if transitions == 0:
            report_draw(index_ptr, transitions, transitions, NOTHING_TO_DRAW)
        found = used & (transitions > 0)
    return row, found


@triton.jit
def report_draw(
    index_ptr: tl.tensor, position: tl.tensor, key: tl.tensor, DETAIL: tl.constexpr
) -> None:
    address = tl.load(index_ptr + word_of("header", "fault_address"))
    if address != 0:
        fault_ptr = address.to(tl.pointer_type(tl.int64))
        if claim(fault_ptr, tl.load(index_ptr + word_of("header", "fault_site"))):
            report(fault_ptr, position, key, position * 0 + DETAIL)


@triton.jit
def _goal_row(
    index_ptr: tl.tensor, row: tl.tensor, RELABEL: tl.constexpr, bits: tl.tensor
) -> tl.tensor:
    ring_rows = tl.load(index_ptr + word_of("header", "ring_rows"))
    ahead = reach(index_ptr, row, 1, ring_rows)
    behind = reach(index_ptr, row, -1, ring_rows) if RELABEL == _EPISODE else ahead * 0
    return shifted(
        index_ptr, row, ahead if RELABEL == _FINAL else bits % (behind + ahead + 1) - behind
    )


@triton.jit
def reach(
    index_ptr: tl.tensor, row: tl.tensor, DIRECTION: tl.constexpr, limit: tl.tensor
) -> tl.tensor:
    """How many later (1) or earlier (-1) steps of the row's episode have a true next_obs.

    It stays below `limit`, which is at most a lap.
    """
    mark, age = tl.load(record(index_ptr, row)), age_of(index_ptr, row, row >= 0)
    span = tl.minimum(tl.load(index_ptr + word_of("header", "longest_episode")), limit)
    low, high = row * 0, row * 0 + span
    while span > 1:
        middle = (low + high) // 2
        other = shifted(index_ptr, row, DIRECTION * middle)
        other_mark = tl.load(record(index_ptr, other))
        # Keys tell the laps apart, and ages the episodes.
        usable = other_mark & (LIVE | STAND_IN) == LIVE
        in_order = DIRECTION * (other_mark - mark) > 0
        same_episode = age_of(index_ptr, other, row >= 0) - age == DIRECTION * middle
        within = usable & in_order & same_episode
        low, high = tl.where(within, middle, low), tl.where(within, high, middle)
        span = (span + 1) // 2
    return low


@triton.jit
def store_plan(
    out: tl.tuple,
    obs_row: tl.tensor,
    step_row: tl.tensor,
    goal_row: tl.tensor,
    ahead: tl.tensor,
    joined: tl.tensor,
) -> None:
    block_ptr, _, slot, used = out
    plan_ptr = block_ptr.to(tl.pointer_type(tl.int32)) + slot * PLAN_WORDS
    tl.store(plan_ptr + word_of("plan", "obs_row"), obs_row.to(tl.int32), mask=used)
    tl.store(plan_ptr + word_of("plan", "step_row"), step_row.to(tl.int32), mask=used)
    tl.store(plan_ptr + word_of("plan", "goal_row"), goal_row.to(tl.int32), mask=used)
    tl.store(plan_ptr + word_of("plan", "ahead"), ahead.to(tl.int32), mask=used)
    tl.store(plan_ptr + word_of("plan", "joined"), joined.to(tl.int32), mask=used)


@triton.jit
def store_returns(
    out: tl.tuple,
    rewards: tl.tensor,
    discounts: tl.tensor,
    REWARDS: tl.constexpr,
    DISCOUNTS: tl.constexpr,
) -> None:
    """Both are as `rewards_of` gives them. Of the discounts, the block may have only the first."""
    block_ptr, slots, slot, used = out
    j = tl.arange(0, triton.next_power_of_2(REWARDS))[None, :]
    places, inside = slot[:, None] * REWARDS + j, used[:, None] & (j < REWARDS)
    store_column((block_ptr, slots, places, inside), "reward", rewards)
    if DISCOUNTS < REWARDS:
        places, inside = slot[:, None] + j, used[:, None] & (j == 0)
    store_column((block_ptr, slots, places, inside), "discount", discounts, 4 * (REWARDS - 1))


class Plan:
    """`tile` is the samples of a program."""

    def __init__(
        self,
        plans: Any,
        schema: Schema,
        draw: spec.Draw,
        device: torch.device,
        *,
        tile: int,
        **options: int,
    ) -> None:
        self._tile = tile
        self._launch = Launcher(
            plans,
            device,
            DRAW=draw,
            RANDOM_NUMBERS=draw.random_numbers,
            REWARDS=schema.rewards,
            DISCOUNTS=schema.discounts,
            TILE=tile,
            **options,
        )

    def __call__(
        self, tables: tuple[Tensor, ...], block: Tensor, batch_shape: tuple[int, ...]
    ) -> None:
        """`tables` is the index, state and tree, and any given keys."""
        self._launch(programs_for(batch_shape[0], self._tile), *tables, block, *batch_shape)


def transition_plan(schema: Schema, draw: spec.Draw, device: torch.device) -> Plan:
    warps = 4 if draw.source == spec.PRIORITY else 1
    return Plan(_plan_transitions, schema, draw, device, tile=32, num_warps=warps)
