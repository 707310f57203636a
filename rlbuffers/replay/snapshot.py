"""Writes and reads snapshots, a chunk at a time. docs/resuming.md has the format."""

import contextlib
import math
import os
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import xxhash
from torch import Tensor

from rlbuffers.replay import index as ix
from rlbuffers.replay import snapshot_header, tree
from rlbuffers.replay.core import Core
from rlbuffers.replay.snapshot_header import Header

B = TypeVar("B", bound=Core)

MAGIC = b"RLBUFFER"
VERSION = 1
_PREFIX = struct.Struct("<8sII")  # the magic, the version, and the bytes of the header
_DIGEST_BYTES = 8
_CHUNK = 1 << 20  # small enough to be hashed while it is still in the cache


class Mismatch(ValueError):
    """A snapshot is whole, but of another kind of buffer."""


class _Tables(NamedTuple):
    """Everything but the rows, in the order of the file. The last two cover used rows only."""

    envs: np.ndarray
    totals: np.ndarray
    state: np.ndarray
    last_obs: np.ndarray
    live: np.ndarray
    records: np.ndarray
    priorities: np.ndarray


def write(buffer: Core, file: Any) -> None:
    storage, rings, spec = buffer._storage, buffer._writer.rings, buffer._spec
    storage.wait()
    used = _used(rings.envs, spec.ring)
    digest = xxhash.xxh3_64()

    def put(data: Any) -> None:
        file.write(data)
        digest.update(data)

    def put_all(*parts: Any) -> None:
        for part in parts:
            for chunk in _chunks(torch.as_tensor(part, device=getattr(part, "device", "cpu"))):
                put(chunk.numpy(force=True).data)

    header = _encoded_header(buffer)
    put(_PREFIX.pack(MAGIC, VERSION, len(header)) + header)
    put(digest.digest())
    put_all(rings.envs, rings.totals, storage.state, rings.last_obs, ix.live_rows(storage.index))
    put_all(*(ix.records(storage.index)[rows] for rows in used))
    if spec.prioritized:
        put_all(*(storage.tree[tree.leaves_of(spec.rows)][rows] for rows in used))
    put(digest.digest())
    put_all(*(storage.arena[rows] for rows in used))
    put(digest.digest())


def size(buffer: Core) -> int:
    header = _encoded_header(buffer)
    return _file_size(snapshot_header.decode(header), len(header))


def load(cls: type[B], file: Any, source: str, device: Any, storage: str, relabel: Any) -> B:
    reader = _Reader(file, source)
    header = reader.header
    if header.relabel and relabel is None:
        raise ValueError(
            f"{source} was saved with a Hindsight ({header.relabel}), whose functions are not "
            f"stored. Pass it again: load(..., relabel=Hindsight(reward_fn, ...))."
        )
    options = {**header.options, "relabel": relabel, "device": device, "storage": storage}
    buffer = cls(header.capacity, header.schema.fields, **options, seed=0)
    reader.read_rows(buffer._storage.arena)
    _install(buffer, reader)
    return buffer


def restore(buffer: Core, file: Any, source: str) -> None:
    reader = _Reader(file, source)
    header = reader.header
    if found := snapshot_header.differences(header, buffer):
        raise Mismatch(f"{source} does not fit this buffer: {'; '.join(found)}.")
    reader.read_rows(None)
    buffer.n_step, buffer.gamma = header.options["n_step"], header.options["gamma"]
    if hasattr(buffer.sampler, "beta"):
        buffer.sampler.beta = header.options["sampler"].beta
    buffer._storage.wait()
    try:
        reader.read_rows(buffer._storage.arena)
        _install(buffer, reader)
    except BaseException:
        buffer.close()  # half of two buffers must never be sampled
        raise


class _Reader:
    """Reads and checks the header and the tables. The rows can then be read, more than once."""

    def __init__(self, file: Any, source: str) -> None:
        self._file, self._source, self._digest = file, source, xxhash.xxh3_64()
        with self._blaming_the_source():
            self.header = self._read_header()
            self.tables = _Tables(*(np.empty(*kind) for kind in _table_kinds(self.header)))
            for table in self.tables:
                self._read_into(torch.from_numpy(table))
            self._verify("its index")
            self.used = _used(self.tables.envs, self.header.ring)
            self.rows = _checked_rows(self.header, self.tables, self.used)
        self._rows_start = file.seek(0, os.SEEK_CUR), self._digest.copy()

    def read_rows(self, arena: Tensor | None) -> None:
        """With no arena, it only checks them."""
        self._file.seek(self._rows_start[0])
        self._digest = self._rows_start[1].copy()
        with self._blaming_the_source():
            if arena is None:
                left = self.header.used_rows * self.header.schema.row_bytes
                for start in range(0, left, _CHUNK):
                    self._read(min(_CHUNK, left - start))
            else:
                for rows in self.used:
                    self._read_into(arena[rows])
            self._verify("its rows")

    def _read_header(self) -> Header:
        file_size = self._file.seek(0, os.SEEK_END)
        self._file.seek(0)
        start = self._read(min(_PREFIX.size, file_size))
        if not start:
            raise ValueError("it is empty")
        if not MAGIC.startswith(start[: len(MAGIC)]):
            raise ValueError("it is not a saved ReplayBuffer")
        _, version, length = _PREFIX.unpack(start + self._read(_PREFIX.size - len(start)))
        if version != VERSION:
            raise ValueError(
                f"it has format version {version}, and this release reads version {VERSION}. "
                f"Either it is damaged, or rlbuffers needs an upgrade"
            )
        if length > snapshot_header.MAX_BYTES:
            limit = snapshot_header.MAX_BYTES
            raise ValueError(f"its header claims {length:,} bytes, past the limit of {limit:,}")
        if length > file_size:
            raise ValueError("it is cut short within its header")
        data = self._read(length)
        self._verify("its header")
        header = snapshot_header.decode(data)
        if (claimed := _file_size(header, length)) != file_size:
            fault = "it is cut short" if claimed > file_size else "it has bytes past its end"
            raise ValueError(f"{fault}: it should have {claimed:,} bytes, and has {file_size:,}")
        return header

    def _read(self, nbytes: int) -> bytes:
        self._fill(memoryview(data := bytearray(nbytes)))
        return bytes(data)

    def _read_into(self, target: Tensor) -> None:
        for chunk in _chunks(target):
            host = chunk if chunk.is_cpu else torch.empty_like(chunk, device="cpu")
            self._fill(host.numpy().data)
            if host is not chunk:
                chunk.copy_(host)

    def _fill(self, target: memoryview) -> None:
        if self._file.readinto(target) != len(target):
            raise ValueError("it is cut short")
        self._digest.update(target)

    def _verify(self, part: str) -> None:
        if self._digest.digest() != self._read(_DIGEST_BYTES):
            raise ValueError(f"it is damaged: the checksum of {part} does not match")

    @contextlib.contextmanager
    def _blaming_the_source(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise ValueError(
                f"{self._source} cannot be loaded: {str(error).rstrip('.')}."
            ) from None


def _checked_rows(header: Header, tables: _Tables, used: list[slice]) -> np.ndarray:
    """The row of each record. Kernels trust the tables to agree, which no checksum shows."""

    def require(condition: Any, what: str) -> None:
        if not np.all(condition):
            raise ValueError(f"its {what} are inconsistent")

    ring, stack, total = header.ring, header.schema.stack, header.envs * header.ring
    require(total <= ix.MAX_ROWS, "capacity and the limit on rows")
    heads, open_steps, fillers = tables.envs.T
    require((heads >= 0) & (heads < 2**56 // header.envs), "write positions")
    require(sum(rows.stop - rows.start for rows in used) == header.used_rows, "counts of rows")
    require((open_steps >= 0) & (open_steps <= heads) & (fillers >> 1 == 0), "open episodes")
    rows = np.concatenate([np.arange(rows.start, rows.stop) for rows in used])
    head, marks = heads[rows // ring], tables.records[:, 0]
    position = head - 1 - (head - 1 - rows) % ring
    require(marks >> ix.FLAG_BITS == position // ring * total + rows, "keys")
    live = marks & ix.LIVE != 0
    require(position[live] >= np.maximum(head[live] - ring, 0) + stack, "live rows")
    require(np.array_equal(np.sort(tables.live), rows[live]), "lists of transitions")
    rewards = tables.records.view(np.float32)[live, ix.REWARD : ix.REWARD + header.schema.rewards]
    require(np.isfinite(rewards), "rewards")
    highest = tables.state.view(np.float64)[ix.HIGHEST]
    require(1 <= highest <= tree.CEILING, "priorities")
    if header.options["sampler"]:
        given = tables.priorities
        require(np.where(live, (given > 0) & (given <= highest), given == 0), "priorities")
    return rows


def _install(buffer: Core, reader: _Reader) -> None:
    storage, rings, spec, tables = (
        buffer._storage,
        buffer._writer.rings,
        buffer._spec,
        reader.tables,
    )
    index, records = storage.index, ix.records(storage.index)
    rings.envs[:], rings.totals[:], rings.last_obs[:] = tables.envs, tables.totals, tables.last_obs
    records[:] = 0
    records[reader.rows] = tables.records
    index[ix.COUNT] = len(tables.live)
    index[ix.LONGEST] = int(records.view(np.int32)[tables.live, ix.AGE].max(initial=0)) + 1
    ix.live_rows(index)[:] = tables.live
    rings.places[tables.live] = np.arange(len(tables.live))
    storage.index_changed()
    storage.state.copy_(torch.from_numpy(tables.state))
    if spec.prioritized:
        nodes = np.zeros(spec.tree_words)
        nodes[tree.leaves_of(spec.rows)][reader.rows] = tables.priorities
        tree.rebuild(nodes, spec.rows)
        storage.tree.copy_(torch.from_numpy(nodes))
    storage.wait()


def _encoded_header(buffer: Core) -> bytes:
    used = _used(buffer._writer.rings.envs, buffer._spec.ring)
    return snapshot_header.encode(buffer, sum(rows.stop - rows.start for rows in used))


def _used(envs: np.ndarray, ring: int) -> list[slice]:
    heads = envs[:, ix.HEAD].tolist()
    return [slice(env * ring, env * ring + min(head, ring)) for env, head in enumerate(heads)]


def _table_kinds(header: Header) -> list[tuple[tuple[int, ...], Any]]:
    schema, used = header.schema, header.used_rows
    return [
        ((header.envs, 3), np.int64),
        ((3,), np.int64),
        ((3,), np.int64),
        ((header.envs, schema.stack, schema.row_bytes), np.uint8),
        ((header.transitions,), np.int64),
        ((used, ix.record_words(schema.rewards)), np.int64),
        ((used if header.options["sampler"] else 0,), np.float64),
    ]


def _file_size(header: Header, header_bytes: int) -> int:
    tables = sum(math.prod(shape) * np.dtype(kind).itemsize for shape, kind in _table_kinds(header))
    rows = header.used_rows * header.schema.row_bytes
    return _PREFIX.size + header_bytes + tables + rows + 3 * _DIGEST_BYTES


def _chunks(tensor: Tensor) -> Iterator[Tensor]:
    if tensor.numel():
        flat = tensor.view(-1).view(torch.uint8)
        step = _CHUNK if tensor.is_cpu else 16 * _CHUNK
        yield from (flat[start : start + step] for start in range(0, len(flat), step))
