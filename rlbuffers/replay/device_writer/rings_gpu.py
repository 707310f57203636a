"""What both kernels of an `add` work out: what a step does to its ring, and to which rows."""

import triton
import triton.language as tl

from rlbuffers.replay.adding.episode_rule import FILLER_ANYWHERE, FILLER_AT_FINAL, episode_rule
from rlbuffers.replay.layout import index as ix
from rlbuffers.replay.layout.index_gpu import (
    ENDED,
    LIVE,
    STAND_IN,
    header_word,
    record,
    shared,
    words_of,
)
from rlbuffers.replay.layout.tree_gpu import TOUCH_WORDS

# A step's outcome has the flags of its mark, where LIVE says that the ring has a step. Then these:
FILLER = tl.constexpr(1 << ix.FLAG_BITS)
DROPPED = tl.constexpr(2 << ix.FLAG_BITS)
BAD = tl.constexpr(4 << ix.FLAG_BITS)  # dropped for a bad value
CONTINUES = tl.constexpr(8 << ix.FLAG_BITS)
NEXT_STEP_RESET = tl.constexpr(16 << ix.FLAG_BITS)
RESTARTS = tl.constexpr(32 << ix.FLAG_BITS)  # these two are for the ring's counters
FILLER_LIKE = tl.constexpr(64 << ix.FLAG_BITS)

AT_FINAL = tl.constexpr(FILLER_AT_FINAL)
ANYWHERE = tl.constexpr(FILLER_ANYWHERE)

_RING = words_of(ix.RING)
_RING_WORDS = tl.constexpr(ix.RING.itemsize // 8)

_episode_rule = shared(episode_rule)


@triton.constexpr_function
def _word(name: str) -> int:
    return dict(_RING.value)[name]


@triton.jit
def ring_word(rings_ptr: tl.tensor, env: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    return rings_ptr + env * _RING_WORDS + _word(NAME)


@triton.jit
def touched_of(touched_ptr: tl.tensor, env: tl.tensor, STACK: tl.constexpr) -> tl.tensor:
    """A ring's entries: one for the step's own row, and one for each row that it can evict."""
    return touched_ptr + env * (STACK + 2) * TOUCH_WORDS


@triton.jit
def has(flags: tl.tensor, FLAG: tl.constexpr) -> tl.tensor:
    return flags & FLAG != 0


@triton.jit
def apply_rule(
    outcome: tl.tensor, open_steps: tl.tensor, STACK: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The results of `episode_rule`. A ring without a step is not closed, and gets no rows."""
    next_filler = tl.where(has(outcome, DROPPED) | has(outcome, STAND_IN), ANYWHERE, AT_FINAL)
    closes, breaks, age, new_rows, open_steps, filler = _episode_rule(
        open_steps,
        has(outcome, FILLER).to(tl.int32),
        has(outcome, DROPPED).to(tl.int32),
        has(outcome, CONTINUES).to(tl.int32),
        has(outcome, ENDED).to(tl.int32),
        tl.where(has(outcome, NEXT_STEP_RESET), next_filler, 0),
        STACK,
    )
    stepped = has(outcome, LIVE)
    closes, breaks = stepped & (closes != 0), stepped & (breaks != 0)
    return closes, breaks, age, tl.where(stepped, new_rows, 0), open_steps, filler


@triton.jit
def ring_at(env: tl.tensor, head: tl.tensor, ring_rows: tl.tensor) -> tuple[tl.tensor, ...]:
    lap = head // ring_rows
    return env, lap, head - lap * ring_rows, ring_rows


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
