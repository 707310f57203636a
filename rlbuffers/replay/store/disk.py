"""`DiskRows`: rows in scratch files.

A file has no name, so it goes with the buffer or the process. Its blocks are taken in advance,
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
from rlbuffers.replay.store.journal import Copies
from rlbuffers.replay.store.rows import Rows

_LARGEST_REQUEST = 128 << 10  # bytes; Linux may read no more than this for one call

_OVERWRITE_IN_PLACE = (0xEF53, 0x58465342)  # ext4 and XFS, as `statfs` names them

_libc = ctypes.CDLL(None)
_madvise = _libc.madvise
_madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class DiskRows(Rows):
    name = "disk"
    place = None
    directory: str
    growth = 1 / 8  # each allocation keeps a file open, so there must be few
    is_slow_to_read = True
    is_written_in_place = False

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.directory = str(Path(directory).expanduser().absolute())
        self._starts: list[int] = []  # of the files' mappings, ascending
        self._files: dict[int, _ScratchFile] = {}

    @functools.cached_property
    def _writes_mappings(self) -> bool:
        return _file_system(self.directory) in _OVERWRITE_IN_PLACE

    def allocate(self, nbytes: int) -> Tensor:
        file = _ScratchFile(self.directory, nbytes)
        self._files[file.bytes.data_ptr()] = file
        bisect.insort(self._starts, file.bytes.data_ptr())
        return file.bytes

    def grow(self, nbytes: int) -> Tensor:
        return self.allocate(nbytes)

    def nearest(self) -> Rows:
        return Rows()

    def prefetch(self, addresses: np.ndarray, nbytes: int) -> None:
        starts = np.sort(addresses)
        for first, end in _runs(np.diff(starts) > nbytes + mmap.PAGESIZE) if len(starts) else ():
            start, stop = int(starts[first]), int(starts[end - 1]) + nbytes
            for at in range(start - start % mmap.PAGESIZE, stop, _LARGEST_REQUEST):
                _madvise(at, min(stop - at, _LARGEST_REQUEST), mmap.MADV_WILLNEED)

    def put(self, arena: Tensor, rows: np.ndarray, offset: int, values: np.ndarray) -> None:
        start, row_bytes = arena.data_ptr() + offset, arena.shape[1]
        if values.shape[1] == row_bytes:  # through the mapping, the old rows would be read first
            for first, end in _runs(np.diff(rows) != 1) if len(rows) else ():
                self._write(start + int(rows[first]) * row_bytes, values[first:end].ravel().data)
        elif self._writes_mappings:
            super().put(arena, rows, offset, values)
        else:
            for row, value in zip(rows.tolist(), values, strict=True):
                self._write(start + row * row_bytes, value.data)

    def make_copies(self, copies: Copies, count: int) -> None:
        if self._writes_mappings:
            return super().make_copies(copies, count)
        for target, source, nbytes in copies.table[:count].tolist():
            self._write(target, copies.payload.data[source : source + nbytes])

    def _write(self, address: int, data: memoryview) -> None:
        """The address may also be in the `nearest` memory."""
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
                    f"writes it again. Make room in {self.directory}.",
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
    """The file system's type, which is the first member of a `struct statfs`; or 0."""
    members = (ctypes.c_long * 32)()
    return members[0] if _libc.statfs(os.fsencode(directory), members) == 0 else 0


def _runs(gaps: np.ndarray) -> Iterator[tuple[int, int]]:
    """The first and the end of each run of a list, given where a gap follows an entry."""
    return itertools.pairwise([0, *(np.flatnonzero(gaps) + 1).tolist(), len(gaps) + 1])
