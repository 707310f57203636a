"""How Numba kernels read the index. `index` is `Index.words`, and results point into it."""

from typing import Any

import numpy as np

from rlbuffers.replay.jit import address, inlined, pointer_to, struct_at
from rlbuffers.replay.layout import index as ix

_REWARD_OFFSET = 4 * ix.word_of(ix.RECORD, "reward")


@inlined
def header(index: np.ndarray) -> Any:
    return struct_at(address(index), ix.HEADER)


@inlined
def record_word(index: np.ndarray, row: int) -> int:
    """The word at which the row's record begins."""
    return ix.HEADER_WORDS + row * header(index).record_words


@inlined
def record(index: np.ndarray, row: int) -> Any:
    return struct_at(address(index) + 8 * record_word(index, row), ix.RECORD)


@inlined
def rewards(index: np.ndarray, row: int) -> Any:
    """The row's rewards, which its discounts follow."""
    return pointer_to(address(index) + 8 * record_word(index, row) + _REWARD_OFFSET, np.float32)


@inlined
def order_word(index: np.ndarray, queue: int) -> int:
    return header(index).order_word + queue * header(index).episodes_offset


@inlined
def order(index: np.ndarray, queue: int) -> Any:
    """The queue's flat `order`: ring e begins at e * ring_rows."""
    return pointer_to(address(index) + 8 * order_word(index, queue), np.int32)


@inlined
def start_word(index: np.ndarray, queue: int, env: int) -> int:
    return header(index).starts_word + queue * header(index).episodes_offset + env


@inlined
def start(index: np.ndarray, queue: int, env: int) -> Any:
    """An entry of `starts`."""
    return struct_at(address(index) + 8 * start_word(index, queue, env), ix.START)


@inlined
def place_of(index: np.ndarray, queue: int, env: int, rank: int) -> int:
    """Where in the flat `order` the ring's entry of that rank is."""
    ring_rows, ring = header(index).ring_rows, start(index, queue, env)
    place = ring.oldest + rank - ring.rank
    return env * ring_rows + place - ring_rows * (place >= ring_rows)


@inlined
def shifted(index: np.ndarray, row: int, by: int) -> int:
    """The row `by` rows on in the same ring. `by` is at most one lap, either way."""
    ring_rows = header(index).ring_rows
    place = np.int64(np.uint32(row) % np.uint32(ring_rows)) + by
    return row + by + (ring_rows if place < 0 else -ring_rows if place >= ring_rows else 0)


@inlined
def ring_of(index: np.ndarray, row: int) -> tuple[Any, Any]:
    """The first and the last row of the row's ring."""
    first = row - np.int64(np.uint32(row) % np.uint32(header(index).ring_rows))
    return first, first + header(index).ring_rows - 1


@inlined
def next_row(ring: tuple[int, int], row: int) -> int:
    """`shifted` by one, without its division."""
    return ring[0] if row == ring[1] else row + 1


@inlined
def holds(index: np.ndarray, key: int) -> bool:
    """Whether the key names a transition that is still there."""
    mark = record(index, key % header(index).rows).mark
    return mark >> ix.FLAG_BITS == key and mark & ix.LIVE != 0
