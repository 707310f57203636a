"""`Extender`: checks that a chunk suits a buffer, and writes it a journal at a time."""

import warnings
from collections.abc import Callable
from typing import Protocol

import numpy as np

from rlbuffers.replay.adding.journal import Destination
from rlbuffers.replay.chunks import extend_cpu, format
from rlbuffers.replay.chunks.format import Chunk
from rlbuffers.replay.settings import Settings

_FEW_CHUNKS = 16  # fewer are not warned of


class Target(Destination, Protocol):
    """What an `Extender` needs of a storage."""

    def reserve(self, rings: int, rows: int) -> None: ...


class Extender:
    """`most_steps` is what one of the storage's journals can take."""

    def __init__(self, settings: Settings, storage: Target, most_steps: int) -> None:
        self._storage, self._schema, self._most = storage, settings.schema, most_steps
        self._signature = format.signature(settings)
        self._entry_bytes = format.entry_bytes(settings.schema)
        self._progress = np.zeros(1, extend_cpu.PROGRESS)
        self._checked_number = self._progress["number"]
        self._chunks, self._closing, self._warned = 0, 0, False

    def added(self) -> int:
        """How many steps of the latest chunk were written."""
        *_, added, closed = self._progress.item()
        self._chunks += 1
        self._closing += closed > 0
        if self._closing >= _FEW_CHUNKS and 2 * self._closing > self._chunks and not self._warned:
            self._warned = True
            warnings.warn(
                f"{self._closing} of {self._chunks} chunks did not follow the last in their rings, "
                f"which cut the open episodes. Each recorder needs env_ids of its own, and its "
                f"chunks must all arrive, in order.",
                RuntimeWarning,
                stacklevel=5,
            )
        return added

    def writer(self, chunk: Chunk, envs: np.ndarray) -> Callable[[], None] | None:
        """None for a chunk to be ignored. If the function is called again, it goes on."""
        fields, address, nbytes, entries, rows = format.body_of(chunk)
        if fields != self._signature:
            found = format.difference(fields, self._signature)
            raise ValueError(f"The chunk's fields are not this buffer's: {found}.")
        if chunk.rings != len(envs) or not chunk.rings:
            raise ValueError(
                f"The chunk has {chunk.rings:,} environments, so env_ids must name as many rings, "
                f"not {len(envs):,}."
            )
        if nbytes != entries * self._entry_bytes + rows * self._schema.row_bytes:
            raise ValueError("The chunk is damaged: its sizes do not add up.")
        if chunk.number < 1:
            raise ValueError("The chunk is damaged: its number is impossible.")
        storage, index, most = self._storage, self._storage.index, self._most
        if index.received.has(chunk.recorder, chunk.number):
            return None
        if not storage.writes_in_place and rows > index.ring_rows:  # no row may be in one twice
            most = min(most, index.ring_rows // (self._schema.stack + 1))
        if entries > most:  # so that it cannot run out of memory half way
            storage.reserve(len(envs), rows)
        self._checked_number[0] = 0

        def write() -> None:
            described = (chunk.recorder, chunk.number, address, entries, self._entry_bytes, rows)
            tables, outcome = (index.words, index.rings, storage.newest_rows), extend_cpu.UNFINISHED
            while outcome == extend_cpu.UNFINISHED:
                journal, in_place = storage.journal(min(most, entries)), storage.writes_in_place
                outcome = extend_cpu.extend(
                    *tables, journal, in_place, envs, self._progress, described, most
                )
                storage.commit()
            if outcome == extend_cpu.DAMAGED:
                raise ValueError("The chunk is damaged: it has a step that no recorder writes.")
            if outcome == extend_cpu.HAS_PRIORITIES:
                raise ValueError("The chunk has priorities. Give the buffer sampler=Prioritized().")
            index.received.note(chunk.recorder, chunk.number)

        return write
