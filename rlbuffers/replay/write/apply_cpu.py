"""How Numba kernels apply a step's outcome to its ring. Every change is noted in a journal."""

from typing import Any

import numpy as np

from rlbuffers.replay.jit import address, copy_bytes, inlined, pointer_to, prefetch
from rlbuffers.replay.layout import index as ix
from rlbuffers.replay.layout.cpu import (
    header,
    order,
    order_word,
    record,
    record_word,
    rewards,
    start,
    start_word,
)
from rlbuffers.replay.layout.tree import HIGHEST, MAX_PRIORITY
from rlbuffers.replay.store.journal import Journal
from rlbuffers.replay.write.outcome import (
    BAD,
    CONTINUES,
    FILLER_LIKE,
    FILLER_SHIFT,
    RESTARTS,
    episode_rule,
)

_TRANSITIONS_WORD = ix.word_of(ix.HEADER, "transitions")
_LONGEST_EPISODE_WORD = ix.word_of(ix.HEADER, "longest_episode")
_episode_rule = inlined(episode_rule)


@inlined
def apply(
    index: np.ndarray,
    journal: Journal,
    ring: Any,
    env: int,
    outcome: int,
    floats: int,
    priority: float,
) -> int:
    """Enters a step in the index. `floats` is the address of its rewards and discounts.

    Returns how many rows the ring has gained. The caller must give each its bytes, with `put_row`.
    """
    closes, age, new_rows = advance(ring, outcome, header(index).stack)
    if closes:
        _truncate_newest(index, journal, ring, env)
    for number in range(new_rows):
        row = _append_row(index, journal, ring, env)
        if number == new_rows - 1:
            flags, values = outcome & (ix.ENDED | ix.STAND_IN), pointer_to(floats, np.float32)
            _enter_step(index, journal, ring, env, row, age, flags, values, priority)
    return new_rows


@inlined
def advance(ring: Any, outcome: int, stack: int) -> tuple[int, int, int]:
    """The part of `apply` that needs no index. Returns `closes`, `age` and `new_rows`."""
    closes, breaks, age, new_rows, ring.open_steps = _episode_rule(
        ring.open_steps,
        outcome & ix.LIVE != 0,
        outcome & CONTINUES != 0,
        outcome & ix.ENDED != 0,
        stack,
    )
    ring.filler = outcome >> FILLER_SHIFT
    ring.breaks += breaks
    ring.dropped += outcome & BAD != 0
    if outcome & RESTARTS:
        ring.restarts += 1
        ring.filler_like += outcome & FILLER_LIKE != 0
    return closes, age, new_rows


@inlined
def newest_row(newest_rows: np.ndarray, ring: Any, env: int, rows_back: int) -> int:
    """The address of the copy of the row that is `rows_back` before the ring's last."""
    stack, row_bytes = newest_rows.shape[1:]
    place = _divided(ring.head - 1 - rows_back, stack)[1]
    return address(newest_rows) + (env * stack + place) * row_bytes


@inlined
def put_row(journal: Journal, rows_back: int, source: int) -> None:
    """Copies the address `source` to the row that is `rows_back` before the journal's last."""
    entry, row_bytes = journal.used[0].targets - 1 - rows_back, journal.rows.shape[1]
    place = journal.targets[entry] if journal.in_place else entry
    row = address(journal.rows) + place * row_bytes
    copy_bytes(row, source, row_bytes)
    if journal.in_place:  # for this ring's later steps
        prefetch(row + 4 * row_bytes)
        prefetch(row + 4 * row_bytes + 64)


@inlined
def finish(index: np.ndarray, rings: np.ndarray, journal: Journal, first: int, last: int) -> None:
    """Ends a call that has changed the rings from `first` to `last`."""
    for queue in range(2 if header(index).episodes_offset else 1):
        _update_starts(index, journal, rings, queue, first, last)
    header(index).transitions = start(index, ix.TRANSITIONS, len(rings)).rank
    _patch(journal, _TRANSITIONS_WORD)
    _patch(journal, _LONGEST_EPISODE_WORD)
    fill_in_patches(index, journal)


@inlined
def close_episode(index: np.ndarray, journal: Journal, ring: Any, env: int) -> None:
    """Closes the open episode, if there is one, as truncated. No filler step is then expected."""
    if ring.open_steps:
        _truncate_newest(index, journal, ring, env)
    ring.open_steps = ring.filler = ring.link = 0


@inlined
def _truncate_newest(index: np.ndarray, journal: Journal, ring: Any, env: int) -> None:
    ring_rows = header(index).ring_rows
    row = env * ring_rows + (ring.head - 1) % ring_rows
    record(index, row).mark |= ix.TRUNCATED
    _patch(journal, record_word(index, row))


@inlined
def _append_row(index: np.ndarray, journal: Journal, ring: Any, env: int) -> int:
    """Takes the ring's next row, which holds no transition yet."""
    lap, place = _divided(ring.head, header(index).ring_rows)
    row = env * header(index).ring_rows + place
    ring.head += 1

    # The obs of the transition `stack` rows on begins with the frame here.
    stack, ring_rows = header(index).stack, header(index).ring_rows
    dependent = row + stack - ring_rows * (place + stack >= ring_rows)
    if record(index, dependent).mark & ix.LIVE:
        _evict(index, journal, ring, env, dependent)

    record(index, row).mark = (lap * header(index).rows + row) << ix.FLAG_BITS
    _patch(journal, record_word(index, row))
    journal.targets[journal.used[0].targets] = row
    journal.used[0].targets += 1
    prefetch(address(index) + 8 * record_word(index, row + 8))  # for this ring's later steps
    return row


@inlined
def _enter_step(
    index: np.ndarray,
    journal: Journal,
    ring: Any,
    env: int,
    row: int,
    age: int,
    flags: int,
    floats: Any,
    priority: float,
) -> None:
    """Makes the ring's newest row a transition. `flags` are those of its mark."""
    record(index, row).mark |= ix.LIVE | flags
    record(index, row).age = age
    for j in range(header(index).rewards + header(index).discounts):
        rewards(index, row)[j] = floats[j]
    for word in range(1, header(index).record_words):  # the mark is in the journal already
        _patch(journal, record_word(index, row) + word)
    header(index).longest_episode = max(header(index).longest_episode, age + 1)
    ring.episodes += age == 0

    if header(index).episodes_offset and (age == 0 or ring.added == ring.evicted):
        _enqueue(index, journal, ix.EPISODES, env, ring.episodes_added, row)
        ring.episodes_added += 1
    _enqueue(index, journal, ix.TRANSITIONS, env, ring.added, row)
    ring.added += 1
    limited = min(max(priority, header(index).min_priority), MAX_PRIORITY)
    _touch(journal, row, HIGHEST if priority < 0 else limited)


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
    start(index, queue, env).oldest = _divided(evicted, header(index).ring_rows)[1]
    _patch(journal, start_word(index, queue, env))


@inlined
def _divided(count: int, size: int) -> tuple[Any, Any]:
    """`divmod` of what is not negative. Dividing is slow, so it is done only where needed."""
    if count < size or size == 1:
        return (0, count) if count < size else (count, 0)
    laps = np.int64(np.uint64(count) // np.uint64(size))
    return laps, count - laps * size


@inlined
def _patch(journal: Journal, word: int) -> None:
    if len(journal.patches):
        journal.patches[np.uint64(journal.used[0].patches)].word = word
        journal.used[0].patches += 1


@inlined
def _touch(journal: Journal, row: int, priority: float) -> None:
    if len(journal.touched):
        touch = journal.touched[np.uint64(journal.used[0].touched)]
        touch.row, touch.priority = row, priority
        journal.used[0].touched += 1


@inlined
def fill_in_patches(index: np.ndarray, journal: Journal) -> None:
    # Values come last, since a word may change twice, and a GPU applies patches in any order.
    for entry in range(journal.used[0].patches):
        journal.patches[entry].value = index[journal.patches[entry].word]
