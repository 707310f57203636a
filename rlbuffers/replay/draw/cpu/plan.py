"""Plans a batch: picks transitions, says which rows to read, and fills the fixed columns."""

from typing import Any

import numpy as np

from rlbuffers.replay.draw.cpu.pick import (
    candidates,
    lowest_priority,
    pick_rows,
    priority_of,
    random_bits,
    random_fraction,
    ranks_to_rows,
    rings_of,
    row_in_episode,
    weight_of,
)
from rlbuffers.replay.jit import address, array_at, inlined, kernel, prefetch
from rlbuffers.replay.layout import index as ix
from rlbuffers.replay.layout.block import COLUMN, PLAN, FixedColumns
from rlbuffers.replay.layout.cpu import (
    header,
    next_row,
    order,
    place_of,
    record,
    record_word,
    rewards,
    ring_of,
    shifted,
    start,
)
from rlbuffers.replay.layout.spec import (
    BY_EPISODE,
    EPISODE,
    FINAL,
    GIVEN,
    LONGEST_STRETCH,
    PRIORITY,
    TRIES,
    Draw,
)


@kernel
def plan_transitions(
    index: np.ndarray,
    state: np.ndarray,
    tree: np.ndarray,
    keys: np.ndarray,
    block: int,
    offsets: np.ndarray,
    first_slot: int,
    end_slot: int,
    source: int,
    relabel: int,
    random_numbers: int,
) -> None:
    """For each slot: reward = sum of gamma**i * r_i over k steps, and discount = gamma**k.

    k is n_step, or less where the episode's end or the newest step comes first. The steps' own
    discounts, if there are any, go with gamma.
    `block` is the block's address.
    """
    n_step, gamma, reward_size = header(index).n_step, header(index).gamma, header(index).rewards
    discounts, out = header(index).discounts, _columns(index, block, offsets, end_slot)
    rows = out.key[first_slot:end_slot]  # each holds its row until the key takes its place
    if source == GIVEN:
        rows[:] = keys[first_slot:end_slot] % header(index).rows
    else:
        # Numba knows no defaults.
        draw = Draw(
            source,
            relabel,
            sequences=False,
            across_episodes=False,
            full=False,
            final_step=False,
            arrival=False,
        )
        pick_rows(index, state, tree, draw, 1, first_slot * random_numbers, random_numbers, rows)
    for row in rows:  # a pass of its own lets the cache misses overlap
        prefetch(address(index) + 8 * record_word(index, row))
        prefetch(address(index) + 8 * record_word(index, row + n_step) - 1)  # the last step's
    lowest = lowest_priority(tree) if source == PRIORITY else 1.0
    for slot in range(first_slot, end_slot):
        row = last = out.key[slot]
        ring, steps = ring_of(index, row), 1
        # After an episode's end, and after the newest step, comes a row that is not live.
        while steps < n_step and record(index, next_row(ring, last)).mark & ix.LIVE:
            last, steps = next_row(ring, last), steps + 1
        key, last_mark = record(index, row).mark >> ix.FLAG_BITS, record(index, last).mark
        stand_in, goal_row = last_mark & ix.STAND_IN != 0, -1
        if relabel and not stand_in:
            number = slot * random_numbers
            if random_fraction(state, number + 1) < header(index).relabel_ratio:
                goal_row = _goal_row(index, row, relabel, random_bits(state, number + 2))
        plan = out.plan[slot]
        plan.obs_row, plan.step_row, plan.goal_row = shifted(index, row, -1), row, goal_row
        plan.ahead, plan.joined = steps - stand_in, False
        terminated = last_mark & ix.TERMINATED != 0
        out.key[slot], out.steps[slot] = key, steps
        for j in range(reward_size):
            step, total, discount, own = row, 0.0, 1.0, 1.0
            for _ in range(steps):
                total += discount * own * rewards(index, step)[j]
                if discounts:
                    own *= rewards(index, step)[reward_size + min(j, discounts - 1)]
                step, discount = next_row(ring, step), discount * gamma
            out.reward[slot, j] = total
            if j < out.discount.shape[1]:
                out.discount[slot, j] = 0.0 if terminated and goal_row < 0 else discount * own
        out.terminated[slot], out.truncated[slot] = terminated, last_mark & ix.TRUNCATED != 0
        out.mask[slot] = goal_row >= 0
        out.weight[slot] = weight_of(index, tree, source, row, lowest)


@kernel
def plan_sequences(
    index: np.ndarray,
    state: np.ndarray,
    tree: np.ndarray,
    keys: np.ndarray,
    block: np.ndarray,
    offsets: np.ndarray,
    samples: int,
    length: int,
    draw: Draw,
    random_numbers: int,
) -> None:
    """For each sample: a first transition, then the steps that follow it, then padding.

    With `draw.full`, the buffer must hold a full window.
    """
    gamma, reward_size = header(index).gamma, header(index).rewards
    out = _columns(index, address(block), offsets, samples * length)
    lowest = lowest_priority(tree) if draw.source == PRIORITY else 1.0
    first_rows = np.empty(samples, np.int64)
    if draw.source == GIVEN:
        first_rows[:] = keys % header(index).rows
    elif draw.full:
        _pick_full_windows(index, state, tree, draw, length, random_numbers, first_rows)
    else:
        pick_rows(index, state, tree, draw, 1, 0, random_numbers, first_rows)
    for sample, row in enumerate(first_rows):
        out.weight[sample] = weight_of(index, tree, draw.source, row, lowest)
        final = joined = False
        for slot in range(sample * length, (sample + 1) * length):
            goes_on = row >= 0 and not final  # a step follows this slot's obs
            stand_in = record(index, max(row, 0)).mark & ix.STAND_IN != 0
            before = shifted(index, row, -1) if row >= 0 else -1
            step_row = row if goes_on else -1
            is_first = goes_on and record(index, row).age == 0
            if draw.arrival:
                is_first = goes_on and not record(index, before).mark & ix.LIVE
                step_row = -1 if is_first else before if goes_on else row
            is_step = step_row >= 0
            mark = record(index, step_row).mark if is_step else 0
            plan = out.plan[slot]
            plan.obs_row = row if final and not stand_in else before
            plan.step_row, plan.goal_row = step_row, -1
            plan.ahead, plan.joined = goes_on and not stand_in, joined
            out.key[slot], out.steps[slot] = mark >> ix.FLAG_BITS if is_step else -1, is_step
            out.terminated[slot] = mark & ix.TERMINATED != 0
            out.truncated[slot] = mark & ix.TRUNCATED != 0
            out.mask[slot], out.is_first[slot] = row >= 0, is_first
            shows_end = final if draw.final_step and not draw.arrival else mark & ix.ENDED != 0
            out.is_last[slot] = shows_end
            for j in range(reward_size):
                out.reward[slot, j] = rewards(index, step_row)[j] if is_step else 0.0
            for j in range(out.discount.shape[1]):
                discount = gamma if is_step and not mark & ix.TERMINATED else 0.0
                if discount and header(index).discounts:
                    discount *= rewards(index, step_row)[reward_size + j]
                out.discount[slot, j] = discount
            row, final, joined = _following(index, row, final, draw)


@kernel
def find_full_window(index: np.ndarray, length: int, draw: Draw, known_row: int) -> int:
    """A row that starts a window without padding, or -1. It tries `known_row` first."""
    live = known_row >= 0 and record(index, known_row).mark & ix.LIVE != 0
    if live and _is_full(index, known_row, length, draw):
        return known_row
    # From the newest on, since that window will be held for longest.
    steps = _stretch_steps(length, draw)
    for end in range(header(index).transitions, 0, -steps * TRIES):
        envs, firsts, counts = _full_starts(index, max(end - steps * TRIES, 0), end, length, draw)
        for i in range(len(envs) - 1, -1, -1):
            if counts[i]:
                return _row_at(index, envs[i], firsts[i] + counts[i] - 1)
    return -1


@inlined
def _following(index: np.ndarray, row: int, final: bool, draw: Draw) -> tuple[int, bool, bool]:
    """The next slot of a sequence: its row or -1, whether it is a final observation, and whether
    its obs is this slot's next_obs."""
    if row < 0:
        return -1, False, False
    mark = record(index, row).mark
    ended = mark & ix.ENDED != 0
    if ended and draw.final_step and not final:
        return row, True, mark & ix.STAND_IN == 0
    after = shifted(index, row, header(index).stack + 1 if ended else 1)
    next_mark = record(index, after).mark
    # Past the newest step lies the oldest one, which has a lower key.
    if (draw.across_episodes or not ended) and next_mark & ix.LIVE and next_mark > mark:
        return after, False, not ended
    if draw.arrival and not final:
        return row, True, True
    return -1, False, False


@inlined
def _is_full(index: np.ndarray, row: int, length: int, draw: Draw) -> bool:
    """Whether the window that starts at `row` has no padding."""
    final, left = False, length - 1
    while left:
        if left > 1 and not final:  # within an episode, steps lie in consecutive rows
            run = left - 1
            if not _has_step(index, row, run):
                if not draw.across_episodes:
                    return False
                run = _reach(index, row, 1)
            row, left = shifted(index, row, run), left - run
        row, final, _joined = _following(index, row, final, draw)
        if row < 0:
            return False
        left -= 1
    return True


@inlined
def _has_step(index: np.ndarray, row: int, ahead: int) -> bool:
    """Whether the row's episode has a step that far on, which is less than a lap."""
    own, other = record(index, row), record(index, shifted(index, row, ahead))
    is_later = other.mark & ix.LIVE != 0 and other.mark > own.mark
    return is_later and np.int32(other.age - own.age) == ahead


@inlined
def _stretch_steps(length: int, draw: Draw) -> int:
    """As `LONGEST_STRETCH` explains. Across episodes, every second slot may be a final one."""
    final_slots = ((length + 1) // 2 if draw.across_episodes else 1) if draw.final_step else 0
    return min(max(length - final_slots, 1), LONGEST_STRETCH)


@inlined
def _full_starts(
    index: np.ndarray, first_rank: int, end_rank: int, length: int, draw: Draw
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each stretch of these ranks: the ring, first rank and count of its full windows."""
    steps = _stretch_steps(length, draw)
    firsts = np.arange(first_rank, end_rank, steps)
    lasts = np.empty_like(firsts)
    for i, first in enumerate(firsts):
        lasts[i] = min(first + steps, end_rank) - 1
    envs, counts = rings_of(index, ix.TRANSITIONS, lasts), np.empty_like(firsts)
    for i, last in enumerate(lasts):
        first = max(firsts[i], start(index, ix.TRANSITIONS, envs[i]).rank)
        if not draw.across_episodes:
            age = record(index, _row_at(index, envs[i], last)).age
            first = max(first, last - np.int64(np.uint32(age)))
        low, high, middle = first, last + 1, first  # mostly none fits, so the first is tried first
        while low < high:
            fits = _is_full(index, _row_at(index, envs[i], middle), length, draw)
            low, high = (middle + 1, high) if fits else (low, middle)
            middle = (low + high) // 2
        firsts[i], counts[i] = first, low - first
    return envs, firsts, counts


@inlined
def _row_at(index: np.ndarray, env: int, rank: int) -> Any:
    return np.int64(order(index, ix.TRANSITIONS)[place_of(index, ix.TRANSITIONS, env, rank)])


@inlined
def _pick_full_windows(
    index: np.ndarray,
    state: np.ndarray,
    tree: np.ndarray,
    draw: Draw,
    length: int,
    random_numbers: int,
    first_rows: np.ndarray,
) -> None:
    """Rejection sampling; where that fails, a draw from the list of all full windows."""
    ranks, cumulative = np.empty(0, np.int64), np.empty(0)
    for sample in range(len(first_rows)):
        number = sample * random_numbers
        row = _first_full_try(index, state, tree, draw, length, number)
        if row < 0:
            if not len(ranks):
                ranks, cumulative = _all_full_windows(index, tree, draw, length)
            target = random_fraction(state, number + TRIES) * cumulative[-1]
            at = np.searchsorted(cumulative[:-1], target, side="right")
            bits = random_bits(state, number + TRIES)
            row = _rows_of(index, ranks[at : at + 1], bits, draw, length)[0]
        first_rows[sample] = row


@inlined
def _first_full_try(
    index: np.ndarray, state: np.ndarray, tree: np.ndarray, draw: Draw, length: int, number: int
) -> int:
    tries = np.empty(8, np.int64)
    for attempt in range(0, TRIES, len(tries)):
        pick_rows(index, state, tree, draw, length, number + attempt, 1, tries)
        for row in tries:
            if _is_full(index, row, length, draw):
                return int(row)
    return -1


@inlined
def _all_full_windows(
    index: np.ndarray, tree: np.ndarray, draw: Draw, length: int
) -> tuple[np.ndarray, np.ndarray]:
    """The rank of every candidate that has a full window, and the running sum of their shares."""
    total, count, running = candidates(index, draw), 0, 0.0
    ranks, cumulative = np.empty(total, np.int64), np.empty(total)
    if draw.source == BY_EPISODE:
        for rank, row in enumerate(_rows_of(index, np.arange(total), 0, draw, length)):
            if _is_full(index, row, length, draw):
                ranks[count], cumulative[count] = rank, count + 1
                count += 1
    else:
        envs, firsts, counts = _full_starts(index, 0, total, length, draw)
        for i, env in enumerate(envs):
            for rank in range(firsts[i], firsts[i] + counts[i]):
                row = _row_at(index, env, rank)
                running += priority_of(index, tree, row) if draw.source == PRIORITY else 1.0
                ranks[count], cumulative[count] = rank, running
                count += 1
    return ranks[:count], cumulative[:count]


@inlined
def _rows_of(
    index: np.ndarray, ranks: np.ndarray, bits: int, draw: Draw, length: int
) -> np.ndarray:
    """A row for each candidate. Within an episode, `bits` chooses."""
    rows = ranks.copy()
    if draw.source == BY_EPISODE:
        for i, env in enumerate(rings_of(index, ix.EPISODES, ranks)):
            rows[i] = row_in_episode(index, env, ranks[i], bits, draw, length)
    else:
        ranks_to_rows(index, rows)
    return rows


@inlined
def _goal_row(index: np.ndarray, row: int, relabel: int, bits: int) -> int:
    ahead = _reach(index, row, 1)
    behind = _reach(index, row, -1) if relabel == EPISODE else 0
    return shifted(index, row, ahead if relabel == FINAL else bits % (behind + ahead + 1) - behind)


@inlined
def _reach(index: np.ndarray, row: int, direction: int) -> int:
    """How many later (1) or earlier (-1) steps of the row's episode can give a goal."""
    own = record(index, row)
    low, high = 0, min(header(index).longest_episode, header(index).ring_rows)
    while high - low > 1:
        middle = (low + high) // 2
        other = record(index, shifted(index, row, direction * middle))
        # A stand-in step has no true next_obs. Keys tell the laps apart, and ages the episodes.
        usable = other.mark & (ix.LIVE | ix.STAND_IN) == ix.LIVE
        in_order = direction * (other.mark - own.mark) > 0
        same_episode = other.age - own.age == direction * middle
        low, high = (middle, high) if usable and in_order and same_episode else (low, middle)
    return low


@inlined
def _columns(index: np.ndarray, block: int, offsets: np.ndarray, slots: int) -> FixedColumns:
    reward_size, discount_size = header(index).rewards, max(header(index).discounts, 1)
    return FixedColumns(
        plan=array_at(block + offsets[COLUMN.plan], slots, PLAN),
        key=array_at(block + offsets[COLUMN.key], slots, np.int64),
        steps=array_at(block + offsets[COLUMN.steps], slots, np.int64),
        weight=array_at(block + offsets[COLUMN.weight], slots, np.float32),
        terminated=array_at(block + offsets[COLUMN.terminated], slots, np.uint8),
        truncated=array_at(block + offsets[COLUMN.truncated], slots, np.uint8),
        mask=array_at(block + offsets[COLUMN.mask], slots, np.uint8),
        is_first=array_at(block + offsets[COLUMN.is_first], slots, np.uint8),
        is_last=array_at(block + offsets[COLUMN.is_last], slots, np.uint8),
        reward=array_at(block + offsets[COLUMN.reward], (slots, reward_size), np.float32),
        discount=array_at(block + offsets[COLUMN.discount], (slots, discount_size), np.float32),
    )
