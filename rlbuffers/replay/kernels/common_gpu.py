"""What the Triton kernels share: constants, tile shapes, and reading the index.

Constants are wrapped as `constexpr` so that Triton's cache of compiled kernels notices a change.
"""

import triton
import triton.language as tl

from rlbuffers.replay import block, draw, tree
from rlbuffers.replay import index as ix

_wrap = tl.constexpr

HEADER, COUNT, ROWS, RING, STACK = map(_wrap, (ix.HEADER, ix.COUNT, ix.ROWS, ix.RING, ix.STACK))
RECORD, LIST, FIRST_LEAF = map(_wrap, (ix.RECORD, ix.LIST, ix.FIRST_LEAF))
LONGEST, N_STEP, GAMMA, RATIO = map(_wrap, (ix.LONGEST, ix.N_STEP, ix.GAMMA, ix.RATIO))
ALPHA, BETA, EPS, FLOOR = map(_wrap, (ix.ALPHA, ix.BETA, ix.EPS, ix.FLOOR))
LIVE, ENDED, STAND_IN, FLAG_BITS = map(_wrap, (ix.LIVE, ix.ENDED, ix.STAND_IN, ix.FLAG_BITS))
TERMINATED, TRUNCATED, AGE, REWARD = map(_wrap, (ix.TERMINATED, ix.TRUNCATED, ix.AGE, ix.REWARD))
SEED, DRAWN, HIGHEST = map(_wrap, (ix.SEED, ix.DRAWN, ix.HIGHEST))
OBS_ROW, STEP_ROW, GOAL_ROW = map(_wrap, (block.OBS_ROW, block.STEP_ROW, block.GOAL_ROW))
AHEAD, JOINED, PLAN_WORDS = map(_wrap, (block.AHEAD, block.JOINED, block.PLAN_WORDS))
UNIFORM, PRIORITY, GIVEN = map(_wrap, (draw.UNIFORM, draw.PRIORITY, draw.GIVEN))
FINAL, EPISODE = map(_wrap, (draw.FINAL, draw.EPISODE))
FAN, ALIGNMENT = map(_wrap, (tree.FAN, block.ALIGNMENT))

_TILE_BYTES = 4096


def tile_shape(words: int, word_bytes: int) -> tuple[int, int]:
    """The rows and columns that one program copies, of rows that are `words` words wide."""
    tile = min(_TILE_BYTES // word_bytes, 1024)
    columns = min(1 << (words - 1).bit_length(), tile)
    return min(tile // columns, 256), columns


def programs_for(count: int, tile: int) -> int:
    return -(-count // tile)


@triton.jit
def column(
    block: tl.tensor,
    slots: tl.tensor,
    BEFORE: tl.constexpr,
    NUMBER: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """A typed pointer to a column of the block: see `block.column_offset`."""
    start = (slots * BEFORE // ALIGNMENT + NUMBER) * ALIGNMENT
    return (block + start).to(tl.pointer_type(DTYPE))


@triton.jit
def setting(words: tl.tensor, WORD: tl.constexpr) -> tl.tensor:
    """A float64 word of the header or the state."""
    return tl.load(words + WORD).to(tl.float64, bitcast=True)


@triton.jit
def record(index: tl.tensor, row: tl.tensor) -> tl.tensor:
    """A pointer to the row's record."""
    return index + HEADER + row * tl.load(index + RECORD)


@triton.jit
def age_of(index: tl.tensor, row: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(record(index, row).to(tl.pointer_type(tl.int32)) + AGE, mask=mask, other=0)


@triton.jit
def shifted(index: tl.tensor, row: tl.tensor, by: tl.tensor) -> tl.tensor:
    """The row `by` rows on in the same ring. `by` is at most one lap, either way."""
    ring = tl.load(index + RING)
    place = (row.to(tl.int32) % ring.to(tl.int32)).to(tl.int64) + by
    return row + by + tl.where(place < 0, ring, tl.where(place >= ring, -ring, 0))


@triton.jit
def holds(index: tl.tensor, key: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Whether the key names a transition that is still there."""
    mask = mask & (key >= 0)
    mark = tl.load(record(index, key % tl.load(index + ROWS)), mask=mask, other=0)
    return mask & (mark >> FLAG_BITS == key) & (mark & LIVE != 0)
