"""The two sections of a snapshot: which parts of a storage they hold, and in which order.

Everything goes a chunk at a time, and a chunk may span many rings.
"""

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from rlbuffers.replay.layout import index as ix
from rlbuffers.replay.layout import tree
from rlbuffers.replay.layout.received import Received
from rlbuffers.replay.snapshot import packed_rows
from rlbuffers.replay.snapshot.header import Header
from rlbuffers.replay.snapshot.packed_rows import Fill
from rlbuffers.replay.storage.base import Storage

CHUNK_BYTES = 1 << 20  # small enough to be hashed while it is still in the cache
_DEVICE_CHUNK_BYTES = 16 << 20  # large enough to hide the cost of starting a copy

_PER_RING = ("head", "open_steps", "filler")
_TOTALS = ("added", "episodes", "breaks")


def index_parts(header: Header) -> dict[str, range]:
    """Which bytes of the index's section each of its parts takes."""
    settings, schema = header.settings, header.settings.schema
    sizes = {
        "rings": 8 * len(_PER_RING) * settings.envs,
        "totals": 8 * len(_TOTALS),
        "state": ix.SAMPLER_STATE.itemsize,
        "newest_rows": settings.envs * schema.stack * schema.row_bytes,
        "list": 8 * header.transitions,
        "records": 8 * header.used_rows * ix.record_words(schema.record_floats),
        "priorities": 8 * header.used_rows * (settings.priorities is not None),
    }
    ends = itertools.accumulate(sizes.values())
    return {name: range(end - sizes[name], end) for name, end in zip(sizes, ends, strict=True)}


def section_bytes(header: Header) -> tuple[int, int]:
    """Of the index and of the rows. Packed rows take at least this much."""
    schema, index = header.settings.schema, index_parts(header)["priorities"].stop
    if schema.packed:
        return index, packed_rows.least_bytes(schema, header.used_rows)
    return index, header.used_rows * schema.row_bytes


def index_section(storage: Storage) -> Iterator[np.ndarray]:
    index = storage.index
    rings = index.rings.copy()
    rings["head"] = ix.written_rows(rings)  # the marks say how many laps were skipped
    yield np.stack([rings[name] for name in _PER_RING], axis=1)
    yield np.array([index.rings[name].sum() for name in _TOTALS])
    yield storage.state.numpy(force=True)
    yield storage.newest_rows[_oldest_first(storage)]
    yield from index.live_rows()
    for table in _row_tables(storage):
        yield from _used_part(table, index)


def rows_section(storage: Storage) -> Iterator[np.ndarray]:
    schema = storage.spec.schema
    size = packed_rows.chunk_rows(schema) if schema.packed else _chunk_rows(storage.arena)
    chunks = map(storage.read_rows, _used_rows(storage.index, size))
    return packed_rows.packed(schema, chunks) if schema.packed else chunks


def read_index_section(storage: Storage, header: Header, fill: Fill) -> None:
    """Takes the place of what the storage holds. `rebuild.rebuild` must follow."""
    index = storage.index
    for rows in _used_rows(index, CHUNK_BYTES // 8):
        index.records[rows] = 0
    storage.tree.zero_()
    index.rings[:] = 0

    fill(per_ring := np.empty((index.envs, len(_PER_RING)), np.int64))
    for name, column in zip(_PER_RING, per_ring.T, strict=True):
        index.rings[name] = column
    index.rings["origin"] = header.origins
    index.received = Received.from_lists(header.chunks)
    # The format has only the sums of these counters, so the first ring takes them.
    fill(totals := np.empty(len(_TOTALS), np.int64))
    for name, total in zip(_TOTALS, totals, strict=True):
        index.rings[name][0] = total
    index.rings["dropped"][0] = header.dropped

    fill(state := np.empty(len(storage.state), np.int64))
    storage.state.copy_(torch.from_numpy(state))
    fill(newest_rows := np.empty_like(storage.newest_rows))
    storage.newest_rows[_oldest_first(storage)] = newest_rows
    # The list of live rows says nothing that the marks do not.
    for first in range(0, header.transitions, CHUNK_BYTES // 8):
        fill(np.empty(min(CHUNK_BYTES // 8, header.transitions - first), np.int64))
    for table in _row_tables(storage):
        _fill_used_part(table, index, fill)


def saved_rows(header: Header, fill: Fill) -> Iterator[np.ndarray]:
    """Reads the rows of the file as plain ones, `packed_rows.chunk_rows` at a time."""
    schema, count = header.settings.schema, header.used_rows
    if schema.packed:
        yield from packed_rows.unpacked(schema, count, fill)
        return
    for first in range(0, count, size := packed_rows.chunk_rows(schema)):
        fill(rows := np.empty((min(size, count - first), schema.row_bytes), np.uint8))
        yield rows


def read_rows_section(storage: Storage, header: Header, fill: Fill) -> None:
    """The file may be packed where the storage is not, and the other way round."""
    index, schema = storage.index, header.settings.schema
    if not (schema.packed or storage.packer or storage.directory):
        _fill_used_part(storage.arena, index, fill)
        return
    places = index.used_places(packed_rows.chunk_rows(schema))
    for (env, place), rows in zip(places, saved_rows(header, fill), strict=True):
        storage.write_rows(env * index.ring_rows + place, rows)


def _row_tables(storage: Storage) -> list[Tensor]:
    """The tables beside the arena that have an entry for each row."""
    tables = [torch.from_numpy(storage.index.records)]
    if storage.spec.prioritized:
        tables.append(storage.tree[tree.leaves_of(storage.spec.rows)])
    return tables


def _oldest_first(storage: Storage) -> tuple[np.ndarray, np.ndarray]:
    """An index into `newest_rows` that puts each ring's rows in order."""
    envs, stack = storage.newest_rows.shape[:2]
    heads = storage.index.rings["head"]
    return np.arange(envs)[:, None], (heads[:, None] + np.arange(stack)) % stack


def _used_rows(index: ix.Index, chunk_rows: int) -> Iterator[slice | np.ndarray]:
    """The rows that have been written, in the arena's order. Neighbours come as a slice."""
    for env, place in index.used_places(chunk_rows):
        rows = env * index.ring_rows + place
        first, last = int(rows[0]), int(rows[-1])
        yield slice(first, last + 1) if last - first + 1 == len(rows) else rows


def _chunk_rows(table: Tensor) -> int:
    return max(1, (CHUNK_BYTES if table.is_cpu else _DEVICE_CHUNK_BYTES) // table[0].nbytes)


def _used_part(table: Tensor, index: ix.Index) -> Iterator[np.ndarray]:
    for rows in _used_rows(index, _chunk_rows(table)):
        yield table.numpy()[rows] if table.is_cpu else table[rows].numpy(force=True)


def _fill_used_part(table: Tensor, index: ix.Index, fill: Fill) -> None:
    for rows in _used_rows(index, _chunk_rows(table)):
        if table.is_cpu and isinstance(rows, slice):
            fill(table[rows].numpy())
            continue
        count = rows.stop - rows.start if isinstance(rows, slice) else len(rows)
        chunk = torch.empty(count, *table.shape[1:], dtype=table.dtype, device="cpu")
        fill(chunk.numpy())
        if table.is_cpu:
            table.numpy()[rows] = chunk.numpy()
        else:
            table[rows] = chunk.to(table.device)
