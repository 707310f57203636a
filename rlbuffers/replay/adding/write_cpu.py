"""Writes steps into the rings, and notes every change in a journal.

All storages keep their index with this code. A GPU storage then applies the journal with
`write_gpu`; on the host the rows are already in place.
"""

from typing import Any

import numpy as np

from rlbuffers.replay.adding.episode_rule import episode_rule
from rlbuffers.replay.adding.journal import Journal
from rlbuffers.replay.adding.steps_cpu import (
    FINE,
    Steps,
    check,
    lacks_target,
    make_row,
    obs_is_newest,
    obs_is_previous_next_obs,
)
from rlbuffers.replay.jit import address, copy_bytes, inlined, lean_kernel
from rlbuffers.replay.layout import index as ix
from rlbuffers.replay.layout.index_cpu import (
    header,
    order,
    order_word,
    record,
    record_word,
    rewards,
    shifted,
    start,
    start_word,
)
from rlbuffers.replay.layout.tree import HIGHEST, MAX_PRIORITY

_TRANSITIONS_WORD = ix.word_of(ix.HEADER, "transitions")
_LONGEST_EPISODE_WORD = ix.word_of(ix.HEADER, "longest_episode")

_episode_rule = inlined(episode_rule)


@lean_kernel
def write_steps(
    index: np.ndarray,
    rings: np.ndarray,
    newest_rows: np.ndarray,
    journal: Journal,
    in_place: bool,
    steps: Steps,
    envs: np.ndarray,
    next_step_reset: bool,
    drop_bad: bool,
) -> tuple[int, int, int, int]:
    """Checks all steps, and writes step i to the ring of `envs[i]`. Unless `drop_bad`, one bad
    step keeps all from being written.

    Returns what `check` found, and how many episodes were broken.
    """
    for i, env in enumerate(envs):
        steps.flags[i].is_filler = next_step_reset and rings[env].filler != 0
    fault, step, part = check(steps, len(envs), header(index).rewards)
    if (fault != FINE and not drop_bad) or len(envs) == 0:
        return fault, step, part, 0
    stack, row_bytes = newest_rows.shape[1:]
    first_env, last_env, all_breaks = len(rings), 0, 0
    for i, env in enumerate(envs):
        ring, flags = rings[env], steps.flags[i]
        if flags.is_masked:
            continue
        newest = address(newest_rows) + env * stack * row_bytes
        continues = ring.open_steps > 0 and obs_is_newest(steps, i, newest, ring.head, stack)
        ends = flags.terminated or flags.truncated
        is_dropped = flags.is_bad or lacks_target(steps, i)
        closes, breaks, age, new_rows, ring.open_steps, ring.filler = _episode_rule(
            ring.open_steps, flags.is_filler, is_dropped, continues, ends, next_step_reset, stack
        )
        if closes:
            _truncate_newest(index, journal, ring, env)
        ring.breaks += breaks
        ring.dropped += flags.is_bad
        all_breaks += breaks
        for rows_back in range(new_rows - 1, -1, -1):
            made = newest + _divided(ring.head, stack)[1] * row_bytes
            make_row(made, steps, i, rows_back)
            row = _append_row(index, journal, in_place, ring, env, made)
            if rows_back == 0:
                _fill_record(index, journal, row, steps, i, age)
                _enter(index, journal, ring, env, row, age)
                _touch(journal, row, _priority(index, flags))
                ring.episodes += age == 0
        first_env, last_env = min(first_env, env), max(last_env, env)
    for queue in range(2 if header(index).episodes_offset else 1):
        _update_starts(index, journal, rings, queue, first_env, last_env)
    header(index).transitions = start(index, ix.TRANSITIONS, len(rings)).rank
    _patch(journal, _TRANSITIONS_WORD)
    _patch(journal, _LONGEST_EPISODE_WORD)
    if not in_place:  # there is a mirror to apply them to
        _fill_in_patches(index, journal)
    return fault, step, part, all_breaks


@lean_kernel
def end_episodes(index: np.ndarray, rings: np.ndarray, journal: Journal, envs: np.ndarray) -> None:
    """Closes the open episodes of `envs` as truncated. No filler step is then expected."""
    for env in envs:
        if rings[env].open_steps:
            _truncate_newest(index, journal, rings[env], env)
        rings[env].open_steps = rings[env].filler = 0
    _fill_in_patches(index, journal)


@lean_kernel
def check_and_find_episodes(
    steps: Steps, reward_size: int, newest_rows: np.ndarray, open_steps: int, opens: np.ndarray
) -> tuple[int, int, int, int, int]:
    """A dry run of successive steps of one environment, a chunk at a time.

    Sets `opens` for each step that begins an episode. Returns what `check` found, the number of
    breaks, and `open_steps` for the next chunk. `newest_rows`, [stack, row_bytes], carries over.
    """
    stack, row_bytes = newest_rows.shape
    count, all_breaks = len(opens), 0
    for i in range(count):
        if i == 0:
            continues = obs_is_newest(steps, 0, address(newest_rows), 0, stack)
        else:
            continues = obs_is_previous_next_obs(steps, i)
        ends = steps.flags[i].terminated or steps.flags[i].truncated
        _, breaks, age, _, open_steps, _ = _episode_rule(
            open_steps, False, False, continues, ends, False, stack
        )
        opens[i] = age == 0
        all_breaks += breaks
    for j in range(stack):
        make_row(address(newest_rows) + j * row_bytes, steps, count - 1, stack - 1 - j)
    fault, step, part = check(steps, count, reward_size)
    return fault, step, part, all_breaks, open_steps


@inlined
def _truncate_newest(index: np.ndarray, journal: Journal, ring: Any, env: int) -> None:
    ring_rows = header(index).ring_rows
    row = env * ring_rows + (ring.head - 1) % ring_rows
    record(index, row).mark |= ix.TRUNCATED
    _patch(journal, record_word(index, row))


@inlined
def _append_row(
    index: np.ndarray, journal: Journal, in_place: bool, ring: Any, env: int, source: int
) -> int:
    """Copies the address `source` to the ring's next row, which holds no transition yet."""
    lap, place = _divided(ring.head, header(index).ring_rows)
    row = env * header(index).ring_rows + place
    ring.head += 1

    dependent = shifted(index, row, header(index).stack)  # its obs begins with the frame here
    if record(index, dependent).mark & ix.LIVE:
        _evict(index, journal, ring, env, dependent)

    record(index, row).mark = (lap * header(index).rows + row) << ix.FLAG_BITS
    _patch(journal, record_word(index, row))
    entry, row_bytes = journal.used[0].targets, journal.rows.shape[1]
    copy_bytes(address(journal.rows) + (row if in_place else entry) * row_bytes, source, row_bytes)
    journal.targets[entry] = row
    journal.used[0].targets += 1
    return row


@inlined
def _fill_record(
    index: np.ndarray, journal: Journal, row: int, steps: Steps, i: int, age: int
) -> None:
    flags = steps.flags[i]
    end = ix.TERMINATED if flags.terminated else ix.TRUNCATED if flags.truncated else 0
    record(index, row).mark |= ix.LIVE | end | (ix.STAND_IN if flags.stand_in else 0)
    record(index, row).age = age
    for j in range(steps.floats.shape[1]):
        rewards(index, row)[j] = steps.floats[i, j]
    for word in range(1, header(index).record_words):  # the mark is in the journal already
        _patch(journal, record_word(index, row) + word)
    header(index).longest_episode = max(header(index).longest_episode, age + 1)


@inlined
def _priority(index: np.ndarray, flags: Any) -> float:
    if not flags.has_priority:
        return HIGHEST
    return min(max(flags.priority, header(index).min_priority), MAX_PRIORITY)


@inlined
def _enter(index: np.ndarray, journal: Journal, ring: Any, env: int, row: int, age: int) -> None:
    """Queues the transition; and its episode, if the ring holds no other step of that."""
    if header(index).episodes_offset and (age == 0 or ring.added == ring.evicted):
        _enqueue(index, journal, ix.EPISODES, env, ring.episodes_added, row)
        ring.episodes_added += 1
    _enqueue(index, journal, ix.TRANSITIONS, env, ring.added, row)
    ring.added += 1


@inlined
def _enqueue(index: np.ndarray, journal: Journal, queue: int, env: int, n: int, row: int) -> None:
    place = env * header(index).ring_rows + _divided(n, header(index).ring_rows)[1]
    order(index, queue)[place] = row
    _patch(journal, order_word(index, queue) + place // 2)


@inlined
def _update_starts(
    index: np.ndarray,
    journal: Journal,
    rings: np.ndarray,
    queue: int,
    first_env: int,
    last_env: int,
) -> None:
    """Renews the running sum, after the rings from `first_env` to `last_env` have changed."""
    rank = np.int64(start(index, queue, first_env).rank)
    for env in range(first_env, len(rings)):
        ring = rings[env]
        episodes = ring.episodes_added - ring.episodes_evicted
        rank += episodes if queue == ix.EPISODES else ring.added - ring.evicted
        if start(index, queue, env + 1).rank != rank:
            start(index, queue, env + 1).rank = rank
            _patch(journal, start_word(index, queue, env + 1))
        elif env >= last_env:
            return


@inlined
def _evict(index: np.ndarray, journal: Journal, ring: Any, env: int, row: int) -> None:
    """`row` is the ring's oldest transition."""
    record(index, row).mark &= ~ix.LIVE
    ring.evicted += 1
    _dequeue(index, journal, ix.TRANSITIONS, env, ring.evicted)
    is_last = record(index, row).mark & ix.ENDED != 0 or ring.added == ring.evicted
    if header(index).episodes_offset and is_last:
        ring.episodes_evicted += 1
        _dequeue(index, journal, ix.EPISODES, env, ring.episodes_evicted)
    _patch(journal, record_word(index, row))
    _touch(journal, row, 0.0)


@inlined
def _dequeue(index: np.ndarray, journal: Journal, queue: int, env: int, evicted: int) -> None:
    start(index, queue, env).oldest = evicted % header(index).ring_rows
    _patch(journal, start_word(index, queue, env))


@inlined
def _divided(count: int, size: int) -> tuple[int, int]:
    """`divmod`, which is slow, only where it is needed."""
    return (0, count) if count < size else (count, 0) if size == 1 else divmod(count, size)


@inlined
def _patch(journal: Journal, word: int) -> None:
    journal.patches[journal.used[0].patches].word = word
    journal.used[0].patches += 1


@inlined
def _touch(journal: Journal, row: int, priority: float) -> None:
    touch = journal.touched[journal.used[0].touched]
    touch.row, touch.priority = row, priority
    journal.used[0].touched += 1


@inlined
def _fill_in_patches(index: np.ndarray, journal: Journal) -> None:
    # Values come last, since a word may change twice, and a GPU applies patches in any order.
    for entry in range(journal.used[0].patches):
        journal.patches[entry].value = index[journal.patches[entry].word]
