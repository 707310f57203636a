"""The frame of a snapshot file: its start, its header, two sections, and a checksum after each."""

import contextlib
import io
import os
import struct
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
import torch
import xxhash

from rlbuffers.files import MemoryFile
from rlbuffers.replay.codecs import codec_for
from rlbuffers.replay.samplers import Prioritized, keeps_priorities, same_priorities
from rlbuffers.replay.settings import Settings
from rlbuffers.replay.snapshot import check, contents, header
from rlbuffers.replay.snapshot.header import Header
from rlbuffers.replay.store.storage import Storage

MAGIC = b"RLBUFFER"
VERSIONS = (1, 2)
_PREFIX = struct.Struct("<8sII")  # the magic, the version, and the bytes of the header
_DIGEST_BYTES = 8
_AS_SAVED = ("capacity", "num_envs", "n_step", "gamma", "autoreset", "missing_final", "on_bad_step")


class Mismatch(ValueError):
    """A snapshot is whole, but of another kind of buffer."""


class _SelfClosing(io.BufferedReader):
    # A finaliser written in Python would swallow a Ctrl-C that came while it ran.
    __del__ = io.BufferedReader.close


def write(file: Any, settings: Settings, storage: Storage, task: str | None = None) -> None:
    """The host must be able to read all of the storage: see `HostWriter.settled_storage`."""
    digest = xxhash.xxh3_64()

    def put(data: Any) -> None:
        file.write(data)
        digest.update(data)

    encoded = header.encode(settings, storage, task)
    put(_PREFIX.pack(MAGIC, header.format_version(settings), len(encoded)) + encoded)
    put(digest.digest())
    for section in (contents.index_section, contents.rows_section):
        for array in section(storage):
            put(_bytes_of(np.ascontiguousarray(array)))
        put(digest.digest())


def as_array(settings: Settings, storage: Storage) -> np.ndarray:
    """What `write` writes."""
    if not codec_for(settings.schema).stores_plain_rows:  # its size is not known in advance
        write(grown := io.BytesIO(), settings, storage)
        return np.frombuffer(grown.getbuffer(), np.uint8)
    encoded = header.encode(settings, storage)
    file = MemoryFile(np.empty(_file_size(header.decode(encoded), len(encoded)), np.uint8))
    write(file, settings, storage)
    return file.array


class Reader:
    """Reads and checks the header. The rest can then be read, more than once.

    `source` names the file in errors.
    """

    def __init__(self, file: Any, source: str) -> None:
        self._file, self.source, self._digest = file, source, xxhash.xxh3_64()
        with self._blaming_the_source():
            self.header = self._read_header()
        self._after_header = file.seek(0, os.SEEK_CUR), self._digest.copy()
        self._index_is_checked = False

    @classmethod
    def of_state_dict(cls, state: Any) -> Self:
        data = state.get("snapshot") if isinstance(state, Mapping) else None
        if not isinstance(data, torch.Tensor) or data.dtype != torch.uint8 or data.dim() != 1:
            raise ValueError('This is no state_dict of a buffer: it has no uint8 "snapshot".')
        return cls(MemoryFile(data.contiguous().numpy(force=True)), "The state_dict")

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Self:
        """The file stays open for as long as the reader lives."""
        return cls(_SelfClosing(io.FileIO(os.path.expanduser(path))), str(path))

    def verify_for(self, settings: Settings) -> None:
        """Raises unless the file is whole, and can go into a buffer with these settings."""
        if found := header.differences(self.header.settings, settings):
            raise Mismatch(f"{self.source} does not fit this buffer: {'; '.join(found)}.")
        self.verify()

    def verify(self) -> None:
        """Raises unless the file is whole, and its index agrees with itself."""
        with self._reading_the_sections():
            self._check_the_index()
            for _ in contents.saved_rows(self.header, self._fill):
                pass
            self._verify_the_end()

    def read_into(self, storage: Storage, earlier_heads: np.ndarray) -> None:
        """If this raises, the storage is of no further use. `earlier_heads` is for `rebuild`."""
        if not self._index_is_checked:
            with self._reading_the_sections():
                self._check_the_index()
        storage.engine.wait()
        with self._reading_the_sections():
            contents.read_index_section(storage, self.header, self._fill)
            self._verify("its index")
            contents.read_rows_section(storage, self.header, self._fill)
            self._verify_the_end()
            contents.rebuild(storage, self.header, earlier_heads)
        storage.engine.wait()

    def _check_the_index(self) -> None:
        """Reads on to the end of its section."""
        index_bytes, _ = contents.section_bytes(self.header)
        for start in range(0, index_bytes, contents.CHUNK_BYTES):
            self._fill(np.empty(min(contents.CHUNK_BYTES, index_bytes - start), np.uint8))
        self._verify("its index")
        end = self._file.seek(0, os.SEEK_CUR)
        check.check_index(self.header, self._read_in_the_index)
        self._file.seek(end)
        self._index_is_checked = True

    def _read_in_the_index(self, offset: int, nbytes: int) -> np.ndarray:
        self._file.seek(self._after_header[0] + offset)
        array = np.empty(nbytes, np.uint8)
        if self._file.readinto(array.data) != nbytes:
            raise ValueError("it is cut short")
        return array

    @contextlib.contextmanager
    def _reading_the_sections(self) -> Iterator[None]:
        self._file.seek(self._after_header[0])
        self._digest = self._after_header[1].copy()
        with self._blaming_the_source():
            yield

    def _read_header(self) -> Header:
        file_size = self._file.seek(0, os.SEEK_END)
        self._file.seek(0)
        start = self._read(min(_PREFIX.size, file_size))
        if not start:
            raise ValueError("it is empty")
        if not MAGIC.startswith(start[: len(MAGIC)]):
            raise ValueError("it is not a saved ReplayBuffer")
        _, version, length = _PREFIX.unpack(start + self._read(_PREFIX.size - len(start)))
        if version not in VERSIONS:
            raise ValueError(
                f"it has format version {version}, and this release reads versions up to "
                f"{VERSIONS[-1]}. Either it is damaged, or rlbuffers needs an upgrade"
            )
        if length > header.MAX_BYTES:
            limit = header.MAX_BYTES
            raise ValueError(f"its header claims {length:,} bytes, past the limit of {limit:,}")
        if length > file_size:
            raise ValueError("it is cut short within its header")
        data = self._read(length)
        self._verify(f"its header (format version {version})")
        decoded = header.decode(data)
        if version != header.format_version(decoded.settings):
            raise ValueError(f"its format version {version} does not match its features")
        if (least := _file_size(decoded, length)) > file_size:
            raise ValueError(
                f"it is cut short: it should have at least {least:,} bytes, and has {file_size:,}"
            )
        return decoded

    def _read(self, nbytes: int) -> bytes:
        self._fill(data := np.empty(nbytes, np.uint8))
        return data.tobytes()

    def _fill(self, array: np.ndarray) -> None:
        target = _bytes_of(array)
        if self._file.readinto(target) != len(target):
            raise ValueError("it is cut short")
        self._digest.update(target)

    def _verify(self, part: str) -> None:
        if self._digest.digest() != self._read(_DIGEST_BYTES):
            raise ValueError(f"it is damaged: the checksum of {part} does not match")

    def _verify_the_end(self) -> None:
        self._verify("its rows")
        end = self._file.seek(0, os.SEEK_CUR)
        if extra := self._file.seek(0, os.SEEK_END) - end:
            raise ValueError(f"it has {extra:,} bytes past its end")

    @contextlib.contextmanager
    def _blaming_the_source(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise ValueError(f"{self.source} cannot be loaded: {str(error).rstrip('.')}.") from None


def _bytes_of(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _file_size(decoded: Header, header_bytes: int) -> int:
    return _PREFIX.size + header_bytes + sum(contents.section_bytes(decoded)) + 3 * _DIGEST_BYTES


def arguments_for(reader: Reader, relabel: Any, sampler: Any) -> dict[str, Any]:
    """The arguments that build a buffer for a snapshot, with the code that a file cannot hold.

    For `relabel` and `sampler`, None asks for the saved one, and False does without code.
    """
    saved = reader.header.settings
    if reader.header.relabel and relabel is None:
        raise ValueError(
            f"{reader.source} was saved with a Hindsight ({reader.header.relabel}), whose "
            f"functions are not stored. Pass it again: "
            f"load(..., relabel=Hindsight(reward_fn, ...))."
        )
    if saved.own_sampler and sampler is None:
        raise ValueError(
            f"{reader.source} was saved with the sampler {saved.own_sampler}, whose code is not "
            f"stored. Pass it again: load(..., sampler={saved.own_sampler}(...)), or sampler=False."
        )
    if sampler is None or sampler is False:
        sampler = saved.sampler
    given = sampler if keeps_priorities(sampler) else None
    if (given, saved.priorities) != (None, None) and not same_priorities(given, saved.priorities):
        raise ValueError(
            f"{reader.source} has the priorities of {saved.priorities}, so it cannot be loaded "
            f"with {sampler!r}. Make a buffer with that sampler, and call its add_from(path)."
        )
    if isinstance(sampler, Prioritized) and isinstance(saved.sampler, Prioritized):
        sampler.beta = saved.sampler.beta
    settings = {name: getattr(saved, name) for name in (*_AS_SAVED, "agents")}
    return {
        **settings,
        "fields": saved.schema.fields,
        "sampler": sampler,
        "relabel": relabel or None,
    }
