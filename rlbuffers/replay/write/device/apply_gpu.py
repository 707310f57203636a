"""Enters the outcomes of `judge_gpu` in the index, as `apply_cpu` does."""

import triton
import triton.language as tl

from rlbuffers.ops.launch import kernel
from rlbuffers.replay.layout import index as ix
from rlbuffers.replay.layout.gpu import (
    ENDED,
    EPISODES,
    FLAG_BITS,
    LIVE,
    START_WORDS,
    TOUCH_PRIORITY,
    TOUCH_WORDS,
    TRANSITIONS,
    TRUNCATED,
    queue_of,
    record,
    shared,
    word_of,
)
from rlbuffers.replay.write import outcome as flags

CONTINUES = tl.constexpr(flags.CONTINUES)
BAD = tl.constexpr(flags.BAD)
STEPPED = tl.constexpr(flags.STEPPED)
RESTARTS = tl.constexpr(flags.RESTARTS)
FILLER_LIKE = tl.constexpr(flags.FILLER_LIKE)
FILLER_SHIFT = tl.constexpr(flags.FILLER_SHIFT)

_RING_WORDS = tl.constexpr(ix.RING.itemsize // 8)
_MARK_FLAGS = tl.constexpr((1 << ix.FLAG_BITS) - 1)
_SUMMED = tl.constexpr(4096)

_episode_rule = shared(flags.episode_rule)


@triton.jit
def ring_word(rings_ptr: tl.tensor, env: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    return rings_ptr + env * _RING_WORDS + word_of("ring", NAME)


@triton.jit
def touched_of(touched_ptr: tl.tensor, env: tl.tensor, STACK: tl.constexpr) -> tl.tensor:
    """A ring's entries: one for the step's own row, and one for each row that it can evict."""
    return touched_ptr + env * (STACK + 2) * TOUCH_WORDS


@triton.jit
def has(bits: tl.tensor, FLAG: tl.constexpr) -> tl.tensor:
    return bits & FLAG != 0


@triton.jit
def apply_rule(
    outcome: tl.tensor, open_steps: tl.tensor, STACK: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The results of `episode_rule`. A ring without a step is not closed, and gets no rows."""
    closes, breaks, age, new_rows, open_steps = _episode_rule(
        open_steps,
        has(outcome, LIVE).to(tl.int32),
        has(outcome, CONTINUES).to(tl.int32),
        has(outcome, ENDED).to(tl.int32),
        STACK,
    )
    return has(outcome, STEPPED) & (closes != 0), breaks != 0, age, new_rows, open_steps


@triton.jit
def ring_at(env: tl.tensor, head: tl.tensor, ring_rows: tl.tensor) -> tuple[tl.tensor, ...]:
    lap = head // ring_rows
    return env, lap, head - lap * ring_rows, ring_rows


@triton.jit
def row_and_key(index_ptr: tl.tensor, ring: tl.tuple, ahead: tl.tensor) -> tuple[tl.tensor, ...]:
    """The row that is `ahead` of a ring's head, from -1 up to two laps, and its key."""
    env, lap, place, ring_rows = ring
    to = place + ahead
    laps = (to >= ring_rows).to(tl.int64) + (to >= 2 * ring_rows).to(tl.int64)
    laps -= (to < 0).to(tl.int64)
    row = (env - laps) * ring_rows + to
    return row, (lap + laps) * tl.load(index_ptr + word_of("header", "rows")) + row


@triton.jit
def dependents(
    index_ptr: tl.tensor, ring: tl.tuple, new_rows: tl.tensor, STACK: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The obs of the transition `STACK` rows on begins with the frame that a new row overwrites.

    As [rings, new rows]: each new row's number, its ring, and that transition's row and mark.
    """
    env, lap, place, ring_rows = ring
    n = tl.arange(0, triton.next_power_of_2(STACK + 1))[None, :]
    rings = (env[:, None], lap[:, None], place[:, None], ring_rows)
    row = row_and_key(index_ptr, rings, n + STACK)[0]
    return n, rings, row, tl.load(record(index_ptr, row), mask=n < new_rows[:, None], other=0)


@kernel()
def apply_outcomes(
    index_ptr: tl.tensor,
    rings_ptr: tl.tensor,
    outcomes_ptr: tl.tensor,
    sizes_ptr: tl.tensor,
    touched_ptr: tl.tensor,
    envs: tl.int64,
    ring_rows: tl.int64,
    STACK: tl.constexpr,
    PRIORITIZED: tl.constexpr,
    BY_EPISODE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A lane is a ring. It clears the outcomes, so a second launch changes nothing."""
    first = tl.program_id(0).to(tl.int64) * TILE
    env = first + tl.arange(0, TILE)
    exists = env < envs
    outcome = tl.load(outcomes_ptr + env, mask=exists, other=0)
    head = tl.load(ring_word(rings_ptr, env, "head"), mask=exists, other=0)
    open_steps = tl.load(ring_word(rings_ptr, env, "open_steps"), mask=exists, other=0)
    added = tl.load(ring_word(rings_ptr, env, "added"), mask=exists, other=0)
    size = tl.load(sizes_ptr + env, mask=exists, other=0)
    rank = _update_starts(queue_of(index_ptr, TRANSITIONS), sizes_ptr, first, env, envs, size)
    total_ptr = index_ptr + word_of("header", "transitions") + env * 0
    tl.store(total_ptr, rank.to(tl.int64), mask=env == envs - 1)

    closes, breaks, age, new_rows, open_steps = apply_rule(outcome, open_steps, STACK)
    stepped, kept = has(outcome, STEPPED), new_rows > 0
    ring = ring_at(env, head, ring_rows)
    row, key = row_and_key(index_ptr, ring, new_rows - 1)
    touched_ptr = touched_of(touched_ptr, env, STACK)
    ends = _append_marks(index_ptr, touched_ptr, ring, new_rows, closes, STACK, PRIORITIZED)
    if PRIORITIZED:
        tl.store(touched_ptr, row, mask=kept)
    _fill_record(index_ptr, row, kept, key << FLAG_BITS | outcome & _MARK_FLAGS, age)
    evicted = added + 1 - size
    _move_queue(queue_of(index_ptr, TRANSITIONS), env, kept, kept, row, added, evicted)
    if BY_EPISODE:
        came_ptr = ring_word(rings_ptr, env, "episodes_added")
        gone_ptr = ring_word(rings_ptr, env, "episodes_evicted")
        came, gone = tl.load(came_ptr, mask=kept, other=0), tl.load(gone_ptr, mask=kept, other=0)
        opens, gone = kept & ((age == 0) | (size == 1)), tl.where(size == 1, came, gone + ends)
        _move_queue(queue_of(index_ptr, EPISODES), env, kept, opens, row, came, gone)
        tl.debug_barrier()
        tl.store(came_ptr, came + 1, mask=opens)
        tl.store(gone_ptr, gone, mask=kept)
        tl.store(sizes_ptr + envs + env, (came + opens - gone).to(tl.int32), mask=kept)

    tl.store(outcomes_ptr + env, 0, mask=stepped)
    tl.store(ring_word(rings_ptr, env, "head"), head + new_rows, mask=kept)
    tl.store(ring_word(rings_ptr, env, "open_steps"), open_steps, mask=stepped)
    tl.store(ring_word(rings_ptr, env, "link"), 0, mask=stepped)
    tl.store(ring_word(rings_ptr, env, "filler"), outcome >> FILLER_SHIFT, mask=stepped)
    tl.store(ring_word(rings_ptr, env, "added"), added + 1, mask=kept)
    tl.store(ring_word(rings_ptr, env, "evicted"), evicted, mask=kept)
    _count(ring_word(rings_ptr, env, "episodes"), kept & (age == 0))
    _count(ring_word(rings_ptr, env, "breaks"), breaks)
    _count(ring_word(rings_ptr, env, "dropped"), has(outcome, BAD))
    _count(ring_word(rings_ptr, env, "restarts"), has(outcome, RESTARTS))
    _count(ring_word(rings_ptr, env, "filler_like"), has(outcome, FILLER_LIKE))


@kernel()
def sum_episodes(
    index_ptr: tl.tensor, sizes_ptr: tl.tensor, envs: tl.int64, TILE: tl.constexpr
) -> None:
    """Follows `apply_outcomes`, which leaves the rings' counts of episodes after their `sizes`."""
    first = tl.program_id(0).to(tl.int64) * TILE
    env = first + tl.arange(0, TILE)
    size = tl.load(sizes_ptr + envs + env, mask=env < envs, other=0)
    _update_starts(queue_of(index_ptr, EPISODES), sizes_ptr + envs, first, env, envs, size)


@triton.jit
def _move_queue(
    queue: tl.tuple,
    env: tl.tensor,
    changes: tl.tensor,
    gains: tl.tensor,
    row: tl.tensor,
    added: tl.tensor,
    evicted: tl.tensor,
) -> None:
    """`added` counts up to the new entry, and `evicted` beyond those that have just gone."""
    order_ptr, starts_ptr, ring_rows = queue
    tl.store(order_ptr + env * ring_rows + added % ring_rows, row.to(tl.int32), mask=gains)
    oldest_ptr = starts_ptr + START_WORDS * env + word_of("start", "oldest")
    tl.store(oldest_ptr, (evicted % ring_rows).to(tl.int32), mask=changes)


@triton.jit
def _append_marks(
    index_ptr: tl.tensor,
    touched_ptr: tl.tensor,
    ring: tl.tuple,
    new_rows: tl.tensor,
    closes: tl.tensor,
    STACK: tl.constexpr,
    PRIORITIZED: tl.constexpr,
) -> tl.tensor:
    """Closes the open episode, evicts, and marks an episode's first rows. It returns how many of
    the evicted steps ended their episode.

    In a short ring, each of these may write the mark that the one before did. Several threads read
    each value, so the barriers also keep this program's reads before the writes that change them.
    """
    newest = row_and_key(index_ptr, ring, -1)[0]
    tl.atomic_or(record(index_ptr, newest), TRUNCATED, mask=closes, sem="relaxed")
    tl.debug_barrier()
    n, rings, dependent, mark = dependents(index_ptr, ring, new_rows, STACK)
    tl.debug_barrier()
    tl.store(record(index_ptr, dependent), mark - LIVE, mask=has(mark, LIVE))
    tl.debug_barrier()

    rows, keys = row_and_key(index_ptr, rings, n)
    tl.store(record(index_ptr, rows), keys << FLAG_BITS, mask=n < new_rows[:, None] - 1)
    if PRIORITIZED:
        touch_ptr = touched_ptr[:, None] + (1 + n) * TOUCH_WORDS
        tl.store(touch_ptr, dependent, mask=has(mark, LIVE))
        tl.store(touch_ptr + TOUCH_PRIORITY, 0, mask=has(mark, LIVE))
    return tl.sum((has(mark, LIVE) & has(mark, ENDED)).to(tl.int64), 1)


@triton.jit
def _fill_record(
    index_ptr: tl.tensor, row: tl.tensor, kept: tl.tensor, mark: tl.tensor, age: tl.tensor
) -> None:
    record_ptr = record(index_ptr, row)
    tl.store(record_ptr, mark, mask=kept)
    age_ptr = record_ptr.to(tl.pointer_type(tl.int32)) + word_of("record", "age")
    tl.store(age_ptr, age.to(tl.int32), mask=kept)
    longest = tl.max(tl.where(kept, age + 1, 0), 0)
    tl.atomic_max(index_ptr + word_of("header", "longest_episode"), longest, sem="relaxed")


@triton.jit
def _update_starts(
    queue: tl.tuple,
    sizes_ptr: tl.tensor,
    first: tl.tensor,
    env: tl.tensor,
    envs: tl.tensor,
    size: tl.tensor,
) -> tl.tensor:
    """starts[e + 1].rank = sum(sizes[: e + 1]). A program adds up the rings before its own."""
    before, start = tl.zeros([_SUMMED], tl.int32), first * 0
    while start < first:
        earlier = start + tl.arange(0, _SUMMED)
        before += tl.load(sizes_ptr + earlier, mask=earlier < first, other=0)
        start += _SUMMED
    rank = tl.sum(before, 0) + tl.cumsum(size, 0)
    tl.store(queue[1] + START_WORDS * (env + 1) + word_of("start", "rank"), rank, mask=env < envs)
    return rank


@triton.jit
def _count(counter_ptr: tl.tensor, happened: tl.tensor) -> None:
    tl.atomic_add(counter_ptr, 1, mask=happened, sem="relaxed")
