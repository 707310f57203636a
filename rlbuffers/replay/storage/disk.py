"""Host storage whose rows lie in a scratch file. The index and the key frames stay in memory.

The file has no name, so it goes with the buffer or the process. Its blocks are taken in advance,
since a write to a mapped file on a full disk kills the process. But a copy-on-write file system
needs new blocks for every write. So the mapping is written only where that is known to be safe.
"""

import bisect
import ctypes
import errno
import functools
import io
import itertools
import mmap
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rlbuffers.memory.free import readable
from rlbuffers.replay.adding.journal import Journal
from rlbuffers.replay.layout.block import COLUMN, PLAN, BlockLayout
from rlbuffers.replay.layout.draw import Draw
from rlbuffers.replay.layout.schema import Leaf
from rlbuffers.replay.layout.segments import LARGEST_RECORD
from rlbuffers.replay.layout.spec import Spec
from rlbuffers.replay.packing.pages import Memory
from rlbuffers.replay.sampling.batch_cpu import Batcher
from rlbuffers.replay.sampling.plan_cpu import plan_transitions
from rlbuffers.replay.storage.host import Fill, HostStorage

_LARGEST_REQUEST = 128 << 10  # bytes; Linux may read no more than this for one call
_GROWTH = 1 / 8  # each slab keeps a file open, so there must be few

_OVERWRITE_IN_PLACE = (0xEF53, 0x58465342)  # ext4 and XFS, as `statfs` names them

_libc = ctypes.CDLL(None)
_madvise = _libc.madvise
_madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class DiskStorage(HostStorage):
    name = "disk"
    directory: str

    def __init__(self, spec: Spec, directory: str | os.PathLike[str]) -> None:
        self.directory = str(Path(directory).expanduser().absolute())
        self._files = _ScratchFiles(self.directory)
        self._rewrites: list[tuple[np.ndarray, np.ndarray]] = []  # addresses, and bytes for each
        super().__init__(spec)
        self._writes_mappings = _file_system(self.directory) in _OVERWRITE_IN_PLACE

    def _arena_memory(self) -> Tensor:
        return self._files.allocate(self.spec.arena_bytes)

    def _page_memory(self) -> Memory:
        return Memory(self._files.allocate, growth=_GROWTH)

    def _journal_rows(self, count: int) -> np.ndarray:
        return self.packer.rows if self.packer else np.zeros((count, self._rows.shape[1]), np.uint8)

    def _apply(self, journal: Journal) -> None:
        if not self.packer and (count := journal.used.item()[0]):
            targets, row_bytes = journal.targets[:count], self._rows.shape[1]
            for first, end in _runs(np.diff(targets) != 1):
                address = self._address + int(targets[first]) * row_bytes
                self._files.write(address, journal.rows[first:end].reshape(-1).data)
        for addresses, values in self._rewrites:
            for address, value in zip(addresses.tolist(), values, strict=True):
                self._files.write(address, value.data)
        self._rewrites = []
        super()._apply(journal)

    def _make_copies(self, count: int) -> None:
        if self._writes_mappings:
            return super()._make_copies(count)
        payload, write = self._copies.payload.data, self._files.write
        for target, source, nbytes in self._copies.table[:count].tolist():
            write(target, payload[source : source + nbytes])

    def rewrite(self, keys: Tensor, values: list[tuple[Leaf | None, Tensor]]) -> None:
        """What goes to the file is pending, like a step, until it has been written."""
        if self._writes_mappings:
            return super().rewrite(keys, values)
        super().rewrite(keys, [(leaf, value) for leaf, value in values if leaf is None])
        given = keys.numpy(force=True)
        held = self.index.holds(given)
        addresses = self._address + given[held] % self.spec.rows * self._rows.shape[1]
        self.journal()
        self._rewrites = [
            (addresses + leaf.arena_offset, value.numpy(force=True)[held])
            for leaf, value in values
            if leaf is not None
        ]
        self.commit()

    @functools.cached_property
    def _address(self) -> int:
        """Of the arena."""
        return self.arena.data_ptr()

    def _filler(self, layout: BlockLayout, draw: Draw) -> Fill:
        """Plans first, so that the disk gets all requests before the gather waits for one."""
        gather = Batcher(self._tables, self._rows, layout, draw, planned=True)
        tables, spec, arena = self._tables, self.spec, self._rows

        def fill(block: np.ndarray, keys: np.ndarray, offsets: np.ndarray, *sizes: int) -> None:
            if not draw.sequences:
                options = (draw.source, draw.relabel, draw.random_numbers)
                plan_transitions(*tables, keys, block.ctypes.data, offsets, 0, sizes[0], *options)
            plans = np.ndarray(sizes[0], PLAN, block, offsets[COLUMN.plan])
            _request_rows(spec, arena, _planned_rows(spec, plans))
            gather(block, keys, offsets, *sizes)

        return fill

    def read_rows(self, rows: slice | np.ndarray) -> np.ndarray:
        numbers = np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows
        _request_rows(self.spec, self._rows, numbers)
        return super().read_rows(rows)

    def find_rows(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        _request_rows(self.spec, self._rows, rows.reshape(-1))
        return super().find_rows(rows)


class _ScratchFiles:
    """Those of one storage, by the addresses of their mappings."""

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._starts: list[int] = []  # ascending
        self._files: dict[int, _ScratchFile] = {}

    def allocate(self, nbytes: int) -> Tensor:
        file = _ScratchFile(self._directory, nbytes)
        self._files[file.bytes.data_ptr()] = file
        bisect.insort(self._starts, file.bytes.data_ptr())
        return file.bytes

    def write(self, address: int, data: memoryview) -> None:
        """The address may also be in memory, as that of a key frame is."""
        start = self._starts[bisect.bisect_right(self._starts, address) - 1]
        file, offset = self._files[start], address - start
        if not 0 <= offset < file.nbytes:
            ctypes.memmove(address, data.tobytes(), len(data))
            return
        while data:
            try:
                written = os.pwrite(file.fileno(), data, offset)
            except OSError as error:
                raise OSError(
                    error.errno,
                    f"{error.strerror}. The buffer keeps what it was given, and its next call "
                    f"writes it again. Make room in {self._directory}.",
                ) from None
            data, offset = data[written:], offset + written


class _ScratchFile(io.FileIO):
    __del__ = io.FileIO.close

    def __init__(self, directory: str, nbytes: int) -> None:
        os.makedirs(directory, exist_ok=True)
        if nbytes > (free := shutil.disk_usage(directory).free):
            raise OSError(
                errno.ENOSPC,
                f"The buffer needs {readable(nbytes)} more in {directory}, but {readable(free)} is "
                f"free. Lower the capacity, or choose another directory.",
            )
        with tempfile.TemporaryFile(dir=directory) as file:
            os.posix_fallocate(file.fileno(), 0, nbytes)
            super().__init__(os.dup(file.fileno()), "r+")
        mapping = mmap.mmap(self.fileno(), nbytes)
        mapping.madvise(mmap.MADV_RANDOM)  # or each miss would read its neighbours too
        self.bytes = torch.from_numpy(np.frombuffer(mapping, np.uint8))
        self.nbytes = nbytes


def _file_system(directory: str) -> int:
    """Its type, which is the first member of a `struct statfs`; or 0."""
    members = (ctypes.c_long * 32)()
    return members[0] if _libc.statfs(os.fsencode(directory), members) == 0 else 0


def _planned_rows(spec: Spec, plans: np.ndarray) -> np.ndarray:
    """All that a gather reads for them. Some come twice."""
    plans = plans[plans["obs_row"] >= 0]
    newest, back = plans["obs_row"].astype(np.int64)[:, None], np.arange(spec.schema.stack)
    first = newest - newest % spec.ring_rows
    shifts = (-back, plans["ahead"][:, None] - back)
    frames = [(first + (newest + shift) % spec.ring_rows).reshape(-1) for shift in shifts]
    rows = np.concatenate([*frames, plans["step_row"], plans["goal_row"]])
    return rows[rows >= 0]


def _request_rows(spec: Spec, arena: np.ndarray, rows: np.ndarray) -> None:
    _request(arena.ctypes.data + rows * arena.shape[1], arena.shape[1])
    for leaf in spec.schema.packed:
        _request(leaf.in_arena(arena)[rows].view(np.int64)[:, 1:].reshape(-1), LARGEST_RECORD)


def _request(addresses: np.ndarray, nbytes: int) -> None:
    """Has the system start to read `nbytes` from each address. It does not wait."""
    starts = np.sort(addresses)
    for first, end in _runs(np.diff(starts) > nbytes + mmap.PAGESIZE) if len(starts) else ():
        start, stop = int(starts[first]), int(starts[end - 1]) + nbytes
        for at in range(start - start % mmap.PAGESIZE, stop, _LARGEST_REQUEST):
            _madvise(at, min(stop - at, _LARGEST_REQUEST), mmap.MADV_WILLNEED)


def _runs(gaps: np.ndarray) -> Iterator[tuple[int, int]]:
    """The first and the end of each run of a list, given where a gap follows an entry."""
    return itertools.pairwise([0, *(np.flatnonzero(gaps) + 1).tolist(), len(gaps) + 1])
