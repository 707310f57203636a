"""Plans a batch: picks transitions, says which rows to read, and fills the small columns."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlbuffers.ops.launch import Launcher, kernel
from rlbuffers.replay import block as col
from rlbuffers.replay import draw as draws
from rlbuffers.replay.kernels.common_gpu import (
    AHEAD,
    COUNT,
    ENDED,
    EPISODE,
    FINAL,
    FLAG_BITS,
    GAMMA,
    GIVEN,
    GOAL_ROW,
    JOINED,
    LIST,
    LIVE,
    LONGEST,
    N_STEP,
    OBS_ROW,
    PLAN_WORDS,
    PRIORITY,
    RATIO,
    REWARD,
    RING,
    ROWS,
    STACK,
    STAND_IN,
    STEP_ROW,
    TERMINATED,
    TRUNCATED,
    age_of,
    column,
    programs_for,
    record,
    setting,
    shifted,
)
from rlbuffers.replay.kernels.pick_gpu import (
    pick_row,
    priority_of,
    random_bits,
    random_fraction,
    weight_of,
)

_KEY, _STEPS, _DISCOUNT, _WEIGHT = map(tl.constexpr, (col.KEY, col.STEPS, col.DISCOUNT, col.WEIGHT))
_TERMINATED, _TRUNCATED, _MASK = map(tl.constexpr, (col.TERMINATED, col.TRUNCATED, col.MASK))
_IS_FIRST, _IS_LAST, _REWARD = map(tl.constexpr, (col.IS_FIRST, col.IS_LAST, col.REWARD))
_TRIES = tl.constexpr(draws.TRIES)


@kernel
def _plan_transitions(
    index: tl.tensor,
    state: tl.tensor,
    tree: tl.tensor,
    given_keys: tl.tensor,
    block: tl.tensor,
    samples: tl.int64,
    BEFORE: tl.constexpr,
    REWARDS: tl.constexpr,
    SOURCE: tl.constexpr,
    RELABEL: tl.constexpr,
    NUMBERS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    slot = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    used = slot < samples
    if SOURCE == GIVEN:
        row = tl.load(given_keys + slot, mask=used, other=0) % tl.load(index + ROWS)
    else:
        row = pick_row(index, state, tree, SOURCE, slot * NUMBERS)
    mark = tl.load(record(index, row))
    key = mark >> FLAG_BITS
    gamma = setting(index, GAMMA)

    last, steps, going = row, row * 0, used
    discount = tl.full([TILE], 1.0, tl.float64)
    sums = tl.zeros([TILE, triton.next_power_of_2(REWARDS)], tl.float64)
    while tl.max(going.to(tl.int32), 0) > 0:
        sums += discount[:, None] * _rewards(index, last, going, REWARDS).to(tl.float64)
        steps += going.to(tl.int64)
        discount = tl.where(going, discount * gamma, discount)
        # After an episode's end, and after the newest step, comes a row that is not live.
        after = shifted(index, last, 1)
        wanted = going & (steps < tl.load(index + N_STEP))
        next_mark = tl.load(record(index, after), mask=wanted, other=0)
        going = next_mark & LIVE != 0
        last, mark = tl.where(going, after, last), tl.where(going, next_mark, mark)

    stand_in = mark & STAND_IN != 0
    goal = row * 0 - 1
    if RELABEL:
        chosen = ~stand_in & (random_fraction(state, slot * NUMBERS + 1) < setting(index, RATIO))
        found = _goal_row(index, row, RELABEL, random_bits(state, slot * NUMBERS + 2))
        goal = tl.where(chosen, found, goal)
    terminated = (mark & TERMINATED != 0) & (goal < 0)
    ahead = steps - stand_in.to(tl.int64)
    _set_plan(block, slot, used, shifted(index, row, -1), row, goal, ahead, row < 0)
    _set_step(
        block, samples, slot, used, key, steps, tl.where(terminated, 0.0, discount), terminated,
        mark & TRUNCATED != 0, goal >= 0, sums, BEFORE, REWARDS,
    )  # fmt: skip
    weight = weight_of(index, tree, SOURCE, row)
    _set(block, samples, slot, used, weight, BEFORE, _WEIGHT, tl.float32)


@kernel
def _plan_sequences(
    index: tl.tensor,
    state: tl.tensor,
    tree: tl.tensor,
    block: tl.tensor,
    samples: tl.int64,
    length: tl.int64,
    BEFORE: tl.constexpr,
    REWARDS: tl.constexpr,
    SOURCE: tl.constexpr,
    ACROSS: tl.constexpr,
    FULL: tl.constexpr,
    FINAL_STEP: tl.constexpr,
    NUMBERS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    sample = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    used = sample < samples
    slots = samples * length
    if FULL:  # TILE is 1: the lanes are the tries of one sample
        number = tl.program_id(0).to(tl.int64) * NUMBERS
        row = sample * 0 + _pick_full(
            index, state, tree, SOURCE, ACROSS, FINAL_STEP, length, number
        )
    else:
        row = pick_row(index, state, tree, SOURCE, sample)
    weight = tl.where(row >= 0, weight_of(index, tree, SOURCE, tl.maximum(row, 0)), 0.0)
    _set(block, slots, sample, used, weight, BEFORE, _WEIGHT, tl.float32)

    final, joined = sample < 0, sample < 0
    t = length * 0
    while t < length:
        slot = sample * length + t
        step = (row >= 0) & ~final
        stored_mark = tl.load(record(index, row), mask=row >= 0, other=0)
        stand_in = stored_mark & STAND_IN != 0
        mark = tl.where(step, stored_mark, 0)
        obs_row = tl.where((row < 0) | (final & ~stand_in), row, shifted(index, row, -1))
        step_row = tl.where(step, row, -1)
        _set_plan(block, slot, used, obs_row, step_row, row * 0 - 1, step & ~stand_in, joined)
        terminated = mark & TERMINATED != 0
        _set_step(
            block, slots, slot, used, tl.where(step, mark >> FLAG_BITS, -1), step,
            tl.where(step & ~terminated, setting(index, GAMMA), 0.0), terminated,
            mark & TRUNCATED != 0, row >= 0, _rewards(index, row, step, REWARDS), BEFORE, REWARDS,
        )  # fmt: skip
        is_first = step & (age_of(index, row, step) == 0)
        _set(block, slots, slot, used, is_first, BEFORE, _IS_FIRST, tl.int8)
        is_last = final if FINAL_STEP else mark & ENDED != 0
        _set(block, slots, slot, used, is_last, BEFORE, _IS_LAST, tl.int8)
        row, final, joined = _following(index, row, final, ACROSS, FINAL_STEP)
        t += 1


@triton.jit
def _following(
    index: tl.tensor,
    row: tl.tensor,
    final: tl.tensor,
    ACROSS: tl.constexpr,
    FINAL_STEP: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The next slot of a sequence: its row or -1, whether it is a final observation, and whether
    its obs is this slot's next_obs."""
    mark = tl.load(record(index, row), mask=row >= 0, other=0)
    ended = mark & ENDED != 0
    to_final = ended & ~final if FINAL_STEP else ended & ~ended
    after = shifted(index, row, tl.where(ended, tl.load(index + STACK) + 1, 1))
    wanted = row >= 0 if ACROSS else (row >= 0) & ~ended
    next_mark = tl.load(record(index, after), mask=wanted, other=0)
    # Past the newest step lies the oldest one, which has a lower key.
    goes_on = (next_mark & LIVE != 0) & (next_mark > mark)
    joined = tl.where(to_final, mark & STAND_IN == 0, goes_on & ~ended)
    return tl.where(to_final, row, tl.where(goes_on, after, -1)), to_final, joined


@triton.jit
def _fits(
    index: tl.tensor,
    row: tl.tensor,
    length: tl.tensor,
    ACROSS: tl.constexpr,
    FINAL_STEP: tl.constexpr,
) -> tl.tensor:
    final = row < -1
    left = length - 1
    while (left > 0) & (tl.max(row, 0) >= 0):
        row, final, _joined = _following(index, row, final, ACROSS, FINAL_STEP)
        left -= 1
    return row >= 0


@triton.jit
def _pick_full(
    index: tl.tensor,
    state: tl.tensor,
    tree: tl.tensor,
    SOURCE: tl.constexpr,
    ACROSS: tl.constexpr,
    FINAL_STEP: tl.constexpr,
    length: tl.tensor,
    number: tl.tensor,
) -> tl.tensor:
    """The first row of a full window, or -1 if a captured draw finds that none is left."""
    lane = tl.arange(0, _TRIES)
    tries = pick_row(index, state, tree, SOURCE, number + lane)
    first = tl.min(tl.where(_fits(index, tries, length, ACROSS, FINAL_STEP), lane, _TRIES), 0)
    chosen = tl.max(tl.where(lane == first, tries, -1), 0)
    if chosen < 0:
        # The first pass adds up the shares of all full windows, and the second finds the drawn one.
        count = tl.load(index + COUNT)
        target = tl.full([], float("inf"), tl.float64)
        for _ in range(2):
            running = tl.zeros([], tl.float64)
            start = count * 0
            while (start < count) & (running <= target):
                place = start + lane
                row = tl.load(index + tl.load(index + LIST) + place, mask=place < count, other=-1)
                fits = _fits(index, row, length, ACROSS, FINAL_STEP)
                share = fits.to(tl.float64)
                if SOURCE == PRIORITY:
                    share *= priority_of(index, tree, tl.maximum(row, 0))
                before = running + (tl.cumsum(share, 0) - share)
                last = tl.max(tl.where(fits & (before <= target), lane, -1), 0)
                chosen = tl.where(last >= 0, tl.max(tl.where(lane == last, row, -1), 0), chosen)
                running += tl.sum(share, 0)
                start += _TRIES
            target = random_fraction(state, number + _TRIES) * running
    return chosen


@triton.jit
def _goal_row(
    index: tl.tensor, row: tl.tensor, RELABEL: tl.constexpr, bits: tl.tensor
) -> tl.tensor:
    ahead = _reach(index, row, 1)
    behind = _reach(index, row, -1) if RELABEL == EPISODE else ahead * 0
    return shifted(index, row, ahead if RELABEL == FINAL else bits % (behind + ahead + 1) - behind)


@triton.jit
def _reach(index: tl.tensor, row: tl.tensor, DIRECTION: tl.constexpr) -> tl.tensor:
    """How many later (1) or earlier (-1) steps of the row's episode can give a goal."""
    mark, age = tl.load(record(index, row)), age_of(index, row, row >= 0)
    span = tl.minimum(tl.load(index + LONGEST), tl.load(index + RING))
    low, high = row * 0, row * 0 + span
    while span > 1:
        middle = (low + high) // 2
        other = shifted(index, row, DIRECTION * middle)
        other_mark = tl.load(record(index, other))
        # A stand-in step has no true next_obs. Keys tell the laps apart, and ages the episodes.
        usable = other_mark & (LIVE | STAND_IN) == LIVE
        in_order = DIRECTION * (other_mark - mark) > 0
        aged = age_of(index, other, row >= 0) - age == DIRECTION * middle
        within = usable & in_order & aged
        low, high = tl.where(within, middle, low), tl.where(within, high, middle)
        span = (span + 1) // 2
    return low


@triton.jit
def _rewards(index: tl.tensor, row: tl.tensor, mask: tl.tensor, REWARDS: tl.constexpr) -> tl.tensor:
    j = tl.arange(0, triton.next_power_of_2(REWARDS))[None, :]
    floats = record(index, row).to(tl.pointer_type(tl.float32))[:, None]
    return tl.load(floats + REWARD + j, mask=mask[:, None] & (j < REWARDS), other=0.0)


@triton.jit
def _set_plan(
    block: tl.tensor,
    slot: tl.tensor,
    used: tl.tensor,
    obs_row: tl.tensor,
    step_row: tl.tensor,
    goal_row: tl.tensor,
    ahead: tl.tensor,
    joined: tl.tensor,
) -> None:
    plan = block.to(tl.pointer_type(tl.int32)) + slot * PLAN_WORDS
    tl.store(plan + OBS_ROW, obs_row.to(tl.int32), mask=used)
    tl.store(plan + STEP_ROW, step_row.to(tl.int32), mask=used)
    tl.store(plan + GOAL_ROW, goal_row.to(tl.int32), mask=used)
    tl.store(plan + AHEAD, ahead.to(tl.int32), mask=used)
    tl.store(plan + JOINED, joined.to(tl.int32), mask=used)


@triton.jit
def _set_step(
    block: tl.tensor,
    slots: tl.tensor,
    slot: tl.tensor,
    used: tl.tensor,
    key: tl.tensor,
    steps: tl.tensor,
    discount: tl.tensor,
    terminated: tl.tensor,
    truncated: tl.tensor,
    mask: tl.tensor,
    rewards: tl.tensor,
    BEFORE: tl.constexpr,
    REWARDS: tl.constexpr,
) -> None:
    _set(block, slots, slot, used, key, BEFORE, _KEY, tl.int64)
    _set(block, slots, slot, used, steps, BEFORE, _STEPS, tl.int64)
    _set(block, slots, slot, used, discount, BEFORE, _DISCOUNT, tl.float32)
    _set(block, slots, slot, used, terminated, BEFORE, _TERMINATED, tl.int8)
    _set(block, slots, slot, used, truncated, BEFORE, _TRUNCATED, tl.int8)
    _set(block, slots, slot, used, mask, BEFORE, _MASK, tl.int8)
    j = tl.arange(0, triton.next_power_of_2(REWARDS))[None, :]
    inside = used[:, None] & (j < REWARDS)
    _set(block, slots, slot[:, None] * REWARDS + j, inside, rewards, BEFORE, _REWARD, tl.float32)


@triton.jit
def _set(
    block: tl.tensor,
    slots: tl.tensor,
    at: tl.tensor,
    used: tl.tensor,
    value: tl.tensor,
    BEFORE: tl.constexpr,
    NUMBER: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    tl.store(column(block, slots, BEFORE[NUMBER], NUMBER, DTYPE) + at, value.to(DTYPE), mask=used)


class Plan:
    def __init__(
        self, layout: col.BlockLayout, rewards: int, draw: draws.Draw, device: torch.device
    ) -> None:
        self._sequences = draw.sequences
        self._tile = 1 if draw.full else 32
        self._launch = Launcher(
            _plan_sequences if draw.sequences else _plan_transitions,
            device,
            num_warps=4 if draw.full or draw.source == draws.PRIORITY else 1,
            BEFORE=tuple(column.before for column in layout.columns[: col.REWARD + 1]),
            REWARDS=rewards,
            SOURCE=draw.source,
            RELABEL=draw.relabel,
            ACROSS=draw.across,
            FULL=draw.full,
            FINAL_STEP=draw.final_step,
            NUMBERS=draw.numbers,
            TILE=self._tile,
        )

    def __call__(
        self, tables: tuple[Tensor, ...], keys: Tensor, block: Tensor, lead: tuple[int, ...]
    ) -> None:
        """`tables` is the index, state and tree. `lead` is (samples,) or (samples, length)."""
        programs = programs_for(lead[0], self._tile)
        if self._sequences:
            self._launch(programs, *tables, block, *lead)
        else:
            self._launch(programs, *tables, keys, block, *lead)
