"""What a step changes in the index: marks, its record, its ring's queue, and the running sum."""

import triton
import triton.language as tl

from rlbuffers.ops.launch import kernel
from rlbuffers.replay.layout.index_gpu import (
    FLAG_BITS,
    LIVE,
    START_WORDS,
    TRUNCATED,
    header_word,
    record,
    record_word,
    start_word,
)


@triton.jit
def append_marks(
    index_ptr: tl.tensor,
    touched_ptr: tl.tensor,
    ring: tl.tuple,
    new_rows: tl.tensor,
    closes: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tensor:
    """Closes the open episode, evicts, and marks an episode's first rows. Counts the evictions.

    In a short ring, each of these may write the mark that the one before did. Several threads read
    each value, so the barriers also keep this program's reads before the writes that change them.
    """
    env, lap, place, ring_rows = ring
    newest = row_and_key(index_ptr, ring, -1)[0]
    tl.atomic_or(record(index_ptr, newest), TRUNCATED, mask=closes, sem="relaxed")
    tl.debug_barrier()

    n = tl.arange(0, triton.next_power_of_2(FORM.stack + 1))[None, :]
    rings = (env[:, None], lap[:, None], place[:, None], ring_rows)
    # The obs of the transition `stack` rows on begins with the frame that a new row overwrites.
    dependent = row_and_key(index_ptr, rings, n + FORM.stack)[0]
    mark = tl.load(record(index_ptr, dependent), mask=n < new_rows[:, None], other=0)
    evicts = mark & LIVE != 0
    tl.debug_barrier()
    tl.store(record(index_ptr, dependent), mark - LIVE, mask=evicts)
    tl.debug_barrier()

    rows, keys = row_and_key(index_ptr, rings, n)
    tl.store(record(index_ptr, rows), keys << FLAG_BITS, mask=n < new_rows[:, None] - 1)
    if FORM.prioritized:
        list_ptr = touched_ptr + env[:, None] * (FORM.stack + 2) + 1
        tl.store(list_ptr + n, dependent, mask=evicts)
    return tl.sum(evicts.to(tl.int64), 1)


@triton.jit
def row_and_key(index_ptr: tl.tensor, ring: tl.tuple, ahead: tl.tensor) -> tuple[tl.tensor, ...]:
    """Of the row that is `ahead` of a ring's head: from -1 up to two laps."""
    env, lap, place, ring_rows = ring
    to = place + ahead
    laps = (to >= ring_rows).to(tl.int64) + (to >= 2 * ring_rows).to(tl.int64)
    laps -= (to < 0).to(tl.int64)
    row = (env - laps) * ring_rows + to
    return row, (lap + laps) * tl.load(index_ptr + header_word("rows")) + row


@triton.jit
def fill_record(
    index_ptr: tl.tensor,
    row: tl.tensor,
    kept: tl.tensor,
    mark: tl.tensor,
    age: tl.tensor,
    reward: tl.tensor,
    REWARDS: tl.constexpr,
) -> None:
    record_ptr = record(index_ptr, row)
    tl.store(record_ptr, mark, mask=kept)
    age_ptr = record_ptr.to(tl.pointer_type(tl.int32)) + record_word("age")
    tl.store(age_ptr, age.to(tl.int32), mask=kept)
    j = tl.arange(0, triton.next_power_of_2(REWARDS))[None, :]
    reward_ptr = record_ptr.to(tl.pointer_type(tl.float32)) + record_word("reward")
    tl.store(reward_ptr[:, None] + j, reward, mask=kept[:, None] & (j < REWARDS))
    longest = tl.max(tl.where(kept, age + 1, 0), 0)
    tl.atomic_max(index_ptr + header_word("longest_episode"), longest, sem="relaxed")


@triton.jit
def enqueue(
    index_ptr: tl.tensor,
    env: tl.tensor,
    row: tl.tensor,
    kept: tl.tensor,
    added: tl.tensor,
    evicted: tl.tensor,
) -> None:
    ring_rows = tl.load(index_ptr + header_word("ring_rows"))
    order_ptr = _table(index_ptr, "order_word") + env * ring_rows + added % ring_rows
    tl.store(order_ptr, row.to(tl.int32), mask=kept)
    oldest_ptr = _table(index_ptr, "starts_word") + START_WORDS * env + start_word("oldest")
    tl.store(oldest_ptr, (evicted % ring_rows).to(tl.int32), mask=kept)


@triton.jit
def _table(index_ptr: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    return (index_ptr + tl.load(index_ptr + header_word(NAME))).to(tl.pointer_type(tl.int32))


@kernel()
def update_starts(index_ptr: tl.tensor, sizes_ptr: tl.tensor, TILE: tl.constexpr) -> None:
    """starts[e + 1].rank = sum(sizes[: e + 1]). A program adds up the tiles before its own."""
    envs, lane = tl.load(index_ptr + header_word("envs")), tl.arange(0, TILE)
    first = tl.program_id(0).to(tl.int64) * TILE
    before, start = tl.zeros([TILE], tl.int32), first * 0
    while start < first:
        before += tl.load(sizes_ptr + start + lane)
        start += TILE
    env = first + lane
    rank = tl.sum(before, 0) + tl.cumsum(tl.load(sizes_ptr + env, mask=env < envs, other=0), 0)
    rank_ptr = _table(index_ptr, "starts_word") + START_WORDS * (env + 1) + start_word("rank")
    tl.store(rank_ptr, rank, mask=env < envs)
    total_ptr = index_ptr + header_word("transitions") + lane * 0
    tl.store(total_ptr, rank.to(tl.int64), mask=env == envs - 1)
