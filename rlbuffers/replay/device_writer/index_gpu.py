"""Enters the steps that `write_gpu` has written in the index: marks, queues and the running sum."""

import triton
import triton.language as tl

from rlbuffers.ops.launch import kernel
from rlbuffers.replay.device_writer.rings_gpu import (
    BAD,
    FILLER_LIKE,
    RESTARTS,
    apply_rule,
    dependents,
    has,
    ring_at,
    ring_word,
    row_and_key,
    touched_of,
)
from rlbuffers.replay.layout.index_gpu import (
    ENDED,
    EPISODES,
    FLAG_BITS,
    LIVE,
    START_WORDS,
    TRANSITIONS,
    TRUNCATED,
    header_word,
    queue_of,
    record,
    record_word,
    start_word,
)
from rlbuffers.replay.layout.tree_gpu import TOUCH_PRIORITY, TOUCH_WORDS

_FLAGS = tl.constexpr((1 << FLAG_BITS.value) - 1)
_SUMMED = tl.constexpr(4096)


@kernel()
def index_steps(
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
    total_ptr = index_ptr + header_word("transitions") + env * 0
    tl.store(total_ptr, rank.to(tl.int64), mask=env == envs - 1)

    closes, breaks, age, new_rows, open_steps, filler = apply_rule(outcome, open_steps, STACK)
    stepped, kept = has(outcome, LIVE), new_rows > 0
    ring = ring_at(env, head, ring_rows)
    row, key = row_and_key(index_ptr, ring, new_rows - 1)
    touched_ptr = touched_of(touched_ptr, env, STACK)
    ends = _append_marks(index_ptr, touched_ptr, ring, new_rows, closes, STACK, PRIORITIZED)
    if PRIORITIZED:
        tl.store(touched_ptr, row, mask=kept)
    _fill_record(index_ptr, row, kept, key << FLAG_BITS | outcome & _FLAGS, age)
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
    tl.store(ring_word(rings_ptr, env, "filler"), filler, mask=stepped)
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
    """Follows `index_steps`, which leaves the rings' counts of episodes after their `sizes`."""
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
    oldest_ptr = starts_ptr + START_WORDS * env + start_word("oldest")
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
    age_ptr = record_ptr.to(tl.pointer_type(tl.int32)) + record_word("age")
    tl.store(age_ptr, age.to(tl.int32), mask=kept)
    longest = tl.max(tl.where(kept, age + 1, 0), 0)
    tl.atomic_max(index_ptr + header_word("longest_episode"), longest, sem="relaxed")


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
    tl.store(queue[1] + START_WORDS * (env + 1) + start_word("rank"), rank, mask=env < envs)
    return rank


@triton.jit
def _count(counter_ptr: tl.tensor, happened: tl.tensor) -> None:
    tl.atomic_add(counter_ptr, 1, mask=happened, sem="relaxed")
