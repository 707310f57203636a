"""The two sections of a snapshot: which parts of a storage they hold, and in which order.

Everything goes a chunk at a time, and a chunk may span many rings.
"""

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from rlbuffers.replay.codecs import codec_for
from rlbuffers.replay.layout import index as ix
from rlbuffers.replay.layout import tree
from rlbuffers.replay.layout.chunk import Received
from rlbuffers.replay.snapshot.header import Header
from rlbuffers.replay.store.codec import Fill, file_chunk_rows
from rlbuffers.replay.store.storage import Storage

_REBUILT_ROWS = 1 << 16  # at a time, which bounds the memory that rebuilding takes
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
    """The size of the index's section, and the least that the rows' can have."""
    schema, index = header.settings.schema, index_parts(header)["priorities"].stop
    return index, codec_for(schema).least_file_bytes(schema, header.used_rows)


def index_section(storage: Storage) -> Iterator[np.ndarray]:
    index = storage.index
    rings = index.rings.copy()
    rings["head"] = ix.written_rows(rings)  # the marks say how many laps were skipped
    yield np.stack([rings[name] for name in _PER_RING], axis=1)
    yield np.array([index.rings[name].sum() for name in _TOTALS])
    yield storage.engine.state.numpy(force=True)
    yield storage.newest_rows[_oldest_first(storage)]
    yield from index.live_rows()
    for table in _row_tables(storage):
        yield from _used_part(table, index)


def rows_section(storage: Storage) -> Iterator[np.ndarray]:
    schema = storage.spec.schema
    codec = codec_for(schema)
    size = _chunk_rows(storage.engine.arena) if codec.stores_plain_rows else file_chunk_rows(schema)
    return codec.to_file(schema, map(storage.read_rows, _used_rows(storage.index, size)))


def read_index_section(storage: Storage, header: Header, fill: Fill) -> None:
    """Takes the place of what the storage holds. `rebuild` must follow."""
    index = storage.index
    for rows in _used_rows(index, CHUNK_BYTES // 8):
        index.records[rows] = 0
    storage.engine.tree.zero_()
    index.rings[:] = 0

    fill(per_ring := np.empty((index.envs, len(_PER_RING)), np.int64))
    for name, column in zip(_PER_RING, per_ring.T, strict=True):
        index.rings[name] = column
    index.rings["origin"] = header.origins
    storage.received = Received.from_lists(header.chunks)
    # The format has only the sums of these counters, so the first ring takes them.
    fill(totals := np.empty(len(_TOTALS), np.int64))
    for name, total in zip(_TOTALS, totals, strict=True):
        index.rings[name][0] = total
    index.rings["dropped"][0] = header.dropped

    fill(state := np.empty(len(storage.engine.state), np.int64))
    storage.engine.state.copy_(torch.from_numpy(state))
    fill(newest_rows := np.empty_like(storage.newest_rows))
    storage.newest_rows[_oldest_first(storage)] = newest_rows
    # The list of live rows says nothing that the marks do not.
    for first in range(0, header.transitions, CHUNK_BYTES // 8):
        fill(np.empty(min(CHUNK_BYTES // 8, header.transitions - first), np.int64))
    for table in _row_tables(storage):
        _fill_used_part(table, index, fill)


def saved_rows(header: Header, fill: Fill) -> Iterator[np.ndarray]:
    """Reads the rows of the file as plain ones, `file_chunk_rows` at a time."""
    schema = header.settings.schema
    return codec_for(schema).from_file(schema, header.used_rows, fill)


def read_rows_section(storage: Storage, header: Header, fill: Fill) -> None:
    """The file and the storage may have different codecs."""
    index, schema = storage.index, header.settings.schema
    both_plain = codec_for(schema).stores_plain_rows and storage.codec.stores_plain_rows
    if both_plain and storage.rows.is_written_in_place:
        _fill_used_part(storage.engine.arena, index, fill)
        return
    places = index.used_places(file_chunk_rows(schema))
    for (env, place), rows in zip(places, saved_rows(header, fill), strict=True):
        storage.write_rows(env * index.ring_rows + place, rows)


def _row_tables(storage: Storage) -> list[Tensor]:
    """The tables beside the arena that have an entry for each row."""
    tables = [torch.from_numpy(storage.index.records)]
    if storage.spec.prioritized:
        tables.append(storage.row_priorities)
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


def rebuild(storage: Storage, header: Header, earlier_heads: np.ndarray) -> None:
    """Works out what a snapshot leaves out: the queues, the longest episode and the priority tree.

    The buffer has given out keys up to `earlier_heads`, and will give none of those again.
    """
    index, rings = storage.index, storage.index.rings
    # The first ring holds the total of `added`. It is taken to have evicted all that are gone.
    rings["added"][0] = rings["evicted"][0] = rings["added"][0] - header.transitions

    index.header["longest_episode"] = 0
    for env, offset in index.used_places(_REBUILT_ROWS):
        # Each ring's rows, oldest first. `offset` counts from its oldest row.
        position = np.maximum(rings["head"][env] - index.ring_rows, 0) + offset
        rows = env * index.ring_rows + position % index.ring_rows
        live = index.marks[rows] & ix.LIVE != 0
        env, rows, position = env[live], rows[live], position[live]
        longest = int(index.ages[rows].max(initial=0)) + 1
        index.header["longest_episode"] = max(index.header["longest_episode"], longest)
        _enqueue(index.queues[ix.TRANSITIONS], env, rows)
        if len(index.queues) > ix.EPISODES:
            before = env * index.ring_rows + (position - 1) % index.ring_rows
            opens = index.marks[before] & ix.LIVE == 0
            _enqueue(index.queues[ix.EPISODES], env[opens], rows[opens])

    for queue in index.queues:
        queue.renew_starts()
    index.header["transitions"] = header.transitions
    index.skip_laps(earlier_heads)
    storage.index_changed()
    if storage.spec.prioritized:
        tree.rebuild(storage.engine.tree, index.rows)


def _enqueue(queue: ix.Queue, env: np.ndarray, rows: np.ndarray) -> None:
    """Appends each row to the queue of its ring. `env` is sorted."""
    envs, ring_rows = queue.order.shape
    counts = np.bincount(env, minlength=envs)
    within_ring = np.arange(len(env)) - (counts.cumsum() - counts)[env]
    queue.order[env, (queue.added[env] + within_ring) % ring_rows] = rows
    queue.added[:] += counts
