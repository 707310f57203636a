"""The rows of a snapshot that has compressed leaves. docs/resuming.md has the format.

The file has neither addresses nor key frames: each frame is packed against the one before it. So
it does not depend on the pages of its buffer, and what a kernel reads was never in a file.
"""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from rlbuffers.replay.layout import segments
from rlbuffers.replay.layout.schema import Leaf, Schema

Fill = Callable[[np.ndarray], None]  # reads the next bytes of the file into a contiguous array

_CHUNK_BYTES = 1 << 20  # of plain rows; the format fixes this


def chunk_rows(schema: Schema) -> int:
    return max(1, _CHUNK_BYTES // schema.row_bytes)


def least_bytes(schema: Schema, rows: int) -> int:
    """What the rows take at least: the other leaves, and a bit for each tile."""
    other = sum(leaf.frame_bytes for leaf in schema.all_leaves if not leaf.packed)
    tiles = sum(leaf.frame_bytes // segments.TILE_BYTES for leaf in schema.packed)
    return rows * (other + tiles // 8)


def packed(schema: Schema, chunks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """The bytes of the file, for plain rows that come `chunk_rows` at a time."""
    chains = {leaf.offset: _Chain(leaf, chunk_rows(schema)) for leaf in schema.packed}
    for rows in chunks:
        for leaf in schema.all_leaves:
            values = leaf.in_row(rows)
            yield from chains[leaf.offset].pack(values) if leaf.packed else [values]


def unpacked(schema: Schema, count: int, fill: Fill) -> Iterator[np.ndarray]:
    """The file's `count` rows as plain ones, `chunk_rows` at a time."""
    size = min(chunk_rows(schema), count)
    chains = {leaf.offset: _Chain(leaf, size) for leaf in schema.packed if count}
    for first in range(0, count, size or 1):
        rows = np.zeros((min(size, count - first), schema.row_bytes), np.uint8)
        for leaf in schema.all_leaves:
            if leaf.packed:
                values = chains[leaf.offset].unpack(len(rows), fill)
            else:
                fill(values := np.empty((len(rows), leaf.frame_bytes), np.uint8))
            leaf.in_row(rows)[:] = values
        yield rows


class _Chain:
    """The frames of one leaf. `_frames[0]` is the last of the chunk before; at first, zeros."""

    def __init__(self, leaf: Leaf, size: int) -> None:
        self._leaf, self._most = leaf, segments.most_record_bytes(leaf.frame_bytes)
        self._frames = np.zeros((size + 1, segments.padded_bytes(leaf.frame_bytes)), np.uint8)
        self._records = np.zeros(size * self._most + segments.LARGEST_RECORD, np.uint8)

    def pack(self, values: np.ndarray) -> Iterator[np.ndarray]:
        from rlbuffers.replay.packing.records_cpu import pack_chain  # loads Numba

        frames = self._frames[: len(values) + 1]
        frames[1:, : self._leaf.frame_bytes] = values
        nbytes = pack_chain(frames, self._records)
        frames[0] = frames[-1]
        yield np.array([nbytes], np.int64)
        yield self._records[:nbytes]

    def unpack(self, count: int, fill: Fill) -> np.ndarray:
        from rlbuffers.replay.packing.records_cpu import unpack_chain  # loads Numba

        fill(length := np.empty(1, np.int64))
        frames, nbytes = self._frames[: count + 1], int(length[0])
        if fits := 0 <= nbytes <= count * self._most:
            fill(self._records[:nbytes])
        if not (fits and unpack_chain(self._records, nbytes, frames)):
            raise ValueError(f"it is damaged: the frames of {self._leaf.name} cannot be unpacked")
        frames[0] = frames[-1]
        return frames[1:, : self._leaf.frame_bytes]
