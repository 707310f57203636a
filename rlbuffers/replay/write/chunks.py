"""Steps on their way between processes: `ChunkWriter` makes chunks, and `Extender` writes them."""

import os
import secrets
import warnings

import numpy as np

from rlbuffers.checks import stacklevel_of_user
from rlbuffers.replay.layout import chunk as format
from rlbuffers.replay.layout.chunk import Body, Chunk
from rlbuffers.replay.layout.index import RING
from rlbuffers.replay.settings import Settings
from rlbuffers.replay.store.storage import Storage
from rlbuffers.replay.write import kernels_cpu
from rlbuffers.replay.write.kernels_cpu import FILLED, OpenChunk
from rlbuffers.replay.write.step import Step
from rlbuffers.replay.write.writer import Writer
from rlbuffers.signals import deferred_signals

_FEW_CHUNKS = 16  # fewer are not warned of


class ChunkWriter(Writer):
    """A recorder's writer. Its rings have no rows, only counters and the newest frames."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, np.zeros(settings.envs, RING))
        schema = settings.schema
        self._signature = format.signature(schema, settings.agents)
        self._newest_rows = np.zeros((settings.envs, schema.stack, schema.row_bytes), np.uint8)
        self._chunk = OpenChunk(
            entries=np.zeros((0, format.entry_bytes(schema)), np.uint8),
            rows=np.zeros((0, schema.row_bytes), np.uint8),
            filled=np.array([(1, 0, 0, 0)], FILLED),
        )
        self._ids: dict[int, int] = {}  # by process, since each fork goes its own way

    @property
    def steps(self) -> int:
        return int(self._chunk.filled["steps"][0])

    def add(self, step: Step) -> None:
        envs = self._stage(self._with_arrays(step))
        tables = (self._with_room(len(envs)), self._rings, self._newest_rows)
        options = (self._autoreset, self._writes_around_faults)
        self._review(envs, kernels_cpu.record_steps(*tables, self._staging.steps, envs, *options))

    def end_episodes(self, envs: np.ndarray) -> None:
        kernels_cpu.record_ends(self._with_room(len(envs)), self._rings, envs)

    def take(self) -> Chunk:
        number, steps, entries, rows = self._chunk.filled.item()
        chunk = format.assembled(
            recorder=self._ids.setdefault(
                os.getpid(), 1 + secrets.randbelow(format.MOST_NUMBERS - 1)
            ),
            number=number,
            rings=len(self._rings),
            steps=steps,
            fields=self._signature,
            entries=self._chunk.entries[:entries],
            rows=self._chunk.rows[:rows],
        )
        self._chunk.filled[0] = (number + 1, 0, 0, 0)  # at once, so that no step is sent twice
        return chunk

    def _with_room(self, steps: int) -> OpenChunk:
        entries, rows, filled = self._chunk
        _, _, used_entries, used_rows = filled.item()
        needed_entries = used_entries + steps
        needed_rows = used_rows + steps * (self.settings.schema.stack + 1)
        if needed_entries > len(entries) or needed_rows > len(rows):
            self._chunk = OpenChunk(
                _grown(entries, needed_entries), _grown(rows, needed_rows), filled
            )
        return self._chunk


def _grown(table: np.ndarray, needed: int) -> np.ndarray:
    return table if needed <= len(table) else np.pad(table, ((0, 2 * needed - len(table)), (0, 0)))


class Extender:
    """Checks that a chunk suits a buffer, and writes it a journal at a time."""

    def __init__(self, settings: Settings, storage: Storage) -> None:
        self._storage = storage
        self._tables = (storage.index.words, storage.index.rings, storage.newest_rows)
        self._signature = format.signature(settings.schema, settings.agents)
        self._entry_bytes = format.entry_bytes(settings.schema)
        self._progress = np.zeros(1, kernels_cpu.PROGRESS)
        self._status = self._progress["status"]
        self._chunks = self._closing_chunks = 0
        self._warned = False

    def extend(self, chunk: Chunk, envs: np.ndarray) -> int:
        """Returns how many steps it has written."""
        storage, body = self._storage, self._checked(chunk, envs)
        if storage.received.has(chunk.recorder, chunk.number):
            return 0
        most = storage.engine.most_steps(body.rows)
        sizes = (body.entries, body.rows, self._entry_bytes, most)
        not_begun = (kernels_cpu.UNCHECKED, 0, 0, 0, 0)
        self._progress[0] = (chunk.recorder, chunk.number, body.address, *sizes, *not_begun)
        if body.entries <= most:
            self._write(chunk, envs, body.entries)
        else:
            storage.codec.reserve(len(envs), body.rows)  # so that it cannot run out half way
            with deferred_signals():
                self._write(chunk, envs, most)
        *_, status, _, _, added, closed = self._progress.item()
        if status == kernels_cpu.DAMAGED:
            raise ValueError("The chunk is damaged: it has a step that no recorder writes.")
        if status == kernels_cpu.HAS_PRIORITIES:
            raise ValueError("The chunk has priorities. Give the buffer sampler=Prioritized().")
        self._count(closed_episodes=closed > 0)
        return added

    def _write(self, chunk: Chunk, envs: np.ndarray, steps: int) -> None:
        """`steps` is the most that one journal gets."""
        engine = self._storage.engine

        def finish() -> None:  # on a full disk, it stays pending, with the chunk
            engine.apply()
            while self._status[0] == kernels_cpu.UNFINISHED:
                journal = engine.next_journal(steps)
                kernels_cpu.write_chunk(*self._tables, journal, envs, self._progress)
                engine.apply()
            if self._status[0] == kernels_cpu.DONE:
                self._storage.received.note(chunk.recorder, chunk.number)

        kernels_cpu.write_chunk(*self._tables, engine.journal(steps, finish), envs, self._progress)
        engine.commit()

    def _checked(self, chunk: Chunk, envs: np.ndarray) -> Body:
        body, row_bytes = format.body_of(chunk), self._storage.spec.schema.row_bytes
        if body.signature != self._signature:
            found = format.difference(body.signature, self._signature)
            raise ValueError(f"The chunk's fields are not this buffer's: {found}.")
        if chunk.rings != len(envs) or not chunk.rings:
            raise ValueError(
                f"The chunk has {chunk.rings:,} environments, so env_ids must name as many rings, "
                f"not {len(envs):,}."
            )
        if body.nbytes != body.entries * self._entry_bytes + body.rows * row_bytes:
            raise ValueError("The chunk is damaged: its sizes do not add up.")
        if chunk.number < 1:
            raise ValueError("The chunk is damaged: its number is impossible.")
        return body

    def _count(self, closed_episodes: bool) -> None:
        """Warns once, if most chunks close episodes."""
        self._chunks += 1
        self._closing_chunks += closed_episodes
        closing = self._closing_chunks
        if closing >= _FEW_CHUNKS and 2 * closing > self._chunks and not self._warned:
            self._warned = True
            warnings.warn(
                f"{closing} of {self._chunks} chunks did not follow the last in their rings, "
                f"which cut the open episodes. Each recorder needs env_ids of its own, and its "
                f"chunks must all arrive, in order.",
                RuntimeWarning,
                stacklevel=stacklevel_of_user(),
            )
