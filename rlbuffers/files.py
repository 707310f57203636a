"""Files that appear whole or not at all, and bytes in memory that can stand in for a file."""

import contextlib
import io
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np


def replace(path: str | os.PathLike[str], write: Callable[[BinaryIO], object]) -> None:
    """Has `write` fill a draft, which is synced and then takes the place of `path`.

    The draft has one fixed name, so those of killed writers do not pile up.
    """
    import fcntl

    path = Path(path).expanduser().resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.partial")
    while True:
        with open(draft, "ab") as file:
            try:
                with contextlib.suppress(OSError):  # some network file systems have no locks
                    fcntl.flock(file, fcntl.LOCK_EX)
                if not _names(draft, file):  # the writer that we waited for has renamed it
                    continue
                file.truncate(0)
                with contextlib.suppress(OSError):  # there may be no file yet
                    shutil.copymode(path, draft)
                write(file)
                file.flush()
                os.fsync(file.fileno())
                draft.replace(path)
                break
            except BaseException:
                _discard(draft, file)
                raise
    sync(path.parent)


def _discard(draft: Path, file: BinaryIO) -> None:
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:  # it is another writer's
        return
    except OSError:
        pass
    if _names(draft, file):
        draft.unlink()


def _names(path: Path, file: BinaryIO) -> bool:
    return path.exists() and os.path.samestat(path.stat(), os.fstat(file.fileno()))


def sync(path: Path) -> None:
    """Waits until a file's bytes, or a folder's names, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class MemoryFile(io.RawIOBase):
    """Reads and writes a uint8 array in place, where `io.BytesIO` would copy it."""

    def __init__(self, array: np.ndarray) -> None:
        self.array, self._position = array, 0

    def readinto(self, target: Any) -> int:
        data = self.array[self._position : self._position + len(target)]
        target[: len(data)] = data.data
        self._position += len(data)
        return len(data)

    def write(self, data: Any) -> int:
        self.array[self._position : self._position + len(data)] = np.frombuffer(data, np.uint8)
        self._position += len(data)
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, len(self.array))[whence]
        return self._position
