"""The rows of a snapshot that has compressed leaves. docs/resuming.md has the format.

The file has neither addresses nor keyframes: each frame is packed against the one before it. So
it does not depend on the pages of its buffer, and what a kernel reads was never in a file.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from rlbuffers.replay.codecs.delta import format
from rlbuffers.replay.codecs.delta.deltas_cpu import pack_chain, unpack_chain
from rlbuffers.replay.codecs.delta.format import compressed_leaves
from rlbuffers.replay.layout.schema import Leaf, Schema
from rlbuffers.replay.store.codec import Fill, file_chunk_rows


def least_bytes(schema: Schema, rows: int) -> int:
    """What the rows take at least: the other leaves, and a bit for each tile."""
    compressed = compressed_leaves(schema)
    other = sum(leaf.frame_bytes for leaf in schema.all_leaves if leaf not in compressed)
    tiles = sum(leaf.frame_bytes // format.TILE_BYTES for leaf in compressed)
    return rows * (other + tiles // 8)


def to_file(schema: Schema, chunks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """The bytes of the file, for plain rows that come `file_chunk_rows` at a time."""
    chains = {leaf: _Chain(leaf, file_chunk_rows(schema)) for leaf in compressed_leaves(schema)}
    for rows in chunks:
        for leaf in schema.all_leaves:
            values = leaf.in_row(rows)
            yield from chains[leaf].pack(values) if leaf in chains else [values]


def from_file(schema: Schema, count: int, fill: Fill) -> Iterator[np.ndarray]:
    """The file's `count` rows as plain ones, `file_chunk_rows` at a time."""
    size = min(file_chunk_rows(schema), count)
    chains = {leaf: _Chain(leaf, size) for leaf in compressed_leaves(schema) if count}
    for first in range(0, count, size or 1):
        rows = np.zeros((min(size, count - first), schema.row_bytes), np.uint8)
        for leaf in schema.all_leaves:
            if leaf in chains:
                values = chains[leaf].unpack(len(rows), fill)
            else:
                fill(values := np.empty((len(rows), leaf.frame_bytes), np.uint8))
            leaf.in_row(rows)[:] = values
        yield rows


class _Chain:
    """The frames of one leaf. `_frames[0]` is the last of the chunk before; at first, zeros."""

    def __init__(self, leaf: Leaf, size: int) -> None:
        self._leaf, self._most = leaf, format.most_delta_bytes(leaf.frame_bytes)
        self._frames = np.zeros((size + 1, format.padded_bytes(leaf.frame_bytes)), np.uint8)
        self._deltas = np.zeros(size * self._most + format.LARGEST_DELTA, np.uint8)

    def pack(self, values: np.ndarray) -> Iterator[np.ndarray]:
        frames = self._frames[: len(values) + 1]
        frames[1:, : self._leaf.frame_bytes] = values
        nbytes = pack_chain(frames, self._deltas)
        frames[0] = frames[-1]
        yield np.array([nbytes], np.int64)
        yield self._deltas[:nbytes]

    def unpack(self, count: int, fill: Fill) -> np.ndarray:
        fill(length := np.empty(1, np.int64))
        frames, nbytes = self._frames[: count + 1], int(length[0])
        if fits := 0 <= nbytes <= count * self._most:
            fill(self._deltas[:nbytes])
        if not (fits and unpack_chain(self._deltas, nbytes, frames)):
            raise ValueError(f"it is damaged: the frames of {self._leaf.name} cannot be unpacked")
        frames[0] = frames[-1]
        return frames[1:, : self._leaf.frame_bytes]
