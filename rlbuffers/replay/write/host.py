"""`HostWriter`: writes steps into a storage's rings, and keeps the index on the host."""

import contextlib
import functools
from collections.abc import Iterable

import numpy as np

from rlbuffers.replay.layout.chunk import Chunk
from rlbuffers.replay.settings import Settings
from rlbuffers.replay.store.engine import changes_on_host
from rlbuffers.replay.store.journal import journal_steps
from rlbuffers.replay.store.storage import Storage
from rlbuffers.replay.write import kernels_cpu
from rlbuffers.replay.write.chunks import Extender
from rlbuffers.replay.write.judge_cpu import SAME_STEP, StagedSteps
from rlbuffers.replay.write.outcome import FILLER_ANYWHERE
from rlbuffers.replay.write.staging import Staging
from rlbuffers.replay.write.step import Step, dropped, map_arrays, rows_of
from rlbuffers.replay.write.writer import Writer
from rlbuffers.signals import deferred_signals


class HostWriter(Writer):
    """Others ask the writer about the index, since it alone knows where the latest one is."""

    defers_errors = False  # a later call raises them
    index_is_current = True  # the host's

    def __init__(self, settings: Settings, storage: Storage) -> None:
        super().__init__(settings, storage.index.rings)
        self.storage = storage
        self._engine = storage.engine
        self._tables = (storage.index.words, storage.index.rings, storage.newest_rows)
        self._extender = Extender(settings, storage)

    def add(self, step: Step) -> None:
        envs = self._stage(self._with_arrays(step))
        written = self._write(
            self._staging.steps, envs, self._autoreset, self._writes_around_faults
        )
        self._review(envs, written)

    def add_rollout(self, rollout: Step) -> None:
        """Does what an `add` for each time would, with arrays of [envs, time, ...].

        The buffer must have no autoreset mode: one kernel call checks all steps before it writes
        any, so it could not tell which only reset.
        """
        assert self.settings.autoreset is None
        envs, length = rollout.reward.shape[:2]
        most_rows = length * (self.settings.schema.stack + 1)  # of one ring
        span = max(self._engine.most_steps(most_rows) // envs, 1)
        for start in range(0, length, span):
            times = range(start, min(start + span, length))
            if len(times) == 1 or not self._add_at_once(rollout, times):
                for time in times:  # a bad step now raises, and those before it stay
                    self.add(Step(*rows_of(tuple(rollout), np.s_[:, time])))

    def _add_at_once(self, rollout: Step, times: range) -> bool:
        """Writes the steps of these times. If one is bad, it writes none and returns False."""
        envs, staging = self._all_envs.repeat(len(times)), self._bulk_staging

        def flattened(array: np.ndarray) -> np.ndarray:
            return array[:, times.start : times.stop].reshape(len(envs), *array.shape[2:])

        try:
            staging.fill(envs, Step(*map_arrays(flattened, tuple(rollout))))
        except ValueError:
            return False
        written = self._write(staging.steps, envs, self._autoreset, False)
        staging.release()
        if written[0] >= 0:
            return False
        self._review(envs, written)
        return True

    @functools.cached_property
    def _bulk_staging(self) -> Staging:
        return Staging(self._arguments, journal_steps(self.storage.spec), batched=True)

    def _write(
        self, steps: StagedSteps, envs: np.ndarray, autoreset: int, drop_bad: bool
    ) -> kernels_cpu.Written:
        journal = self._engine.journal(len(envs))
        written = kernels_cpu.write_steps(*self._tables, journal, steps, envs, autoreset, drop_bad)
        self._engine.commit()
        return written

    def extend(self, chunk: Chunk, envs: np.ndarray) -> int:
        return self._extender.extend(chunk, envs)

    def end_episodes(self, envs: np.ndarray) -> None:
        self._end_episodes(envs)

    def add_episodes(self, used: np.ndarray, staged: Iterable[tuple[Staging, np.ndarray]]) -> None:
        """Writes whole episodes to the rings `used`, whatever the autoreset mode.

        They come some steps at a time, with the ring of each step. Call it within
        `long_change`. If room runs out, the steps that fitted stay.
        """
        rings = self._rings
        fillers = np.where(rings["filler"][used], FILLER_ANYWHERE, 0)  # new rows will be the newest
        try:
            self._end_episodes(used)
            for staging, envs in staged:
                faulty, _ = self._write(staging.steps, envs, SAME_STEP, False)
                if faulty >= 0:
                    raise staging.error(faulty, envs, self.settings.autoreset)
        except Exception:
            self._end_episodes(used)
            raise
        finally:
            rings["filler"][used] = fillers

    def _end_episodes(self, envs: np.ndarray) -> None:
        index = self.storage.index
        kernels_cpu.end_episodes(index.words, index.rings, self._engine.journal(), envs)
        self._engine.commit()

    # The index

    def long_change(self) -> contextlib.AbstractContextManager[None]:
        """Within it, the host may change the index in many steps, and no signal handler runs."""
        changes_on_host()
        return deferred_signals()

    def rings(self) -> np.ndarray:
        """The rings' current counters."""
        return self._rings

    def size(self) -> int:
        return len(self.storage.index)

    def holds(self, keys: np.ndarray) -> np.ndarray:
        """Whether each key names a transition that is still there."""
        return self.storage.index.holds(keys)

    def fetch_index(self) -> None:
        """Brings the storage's `index` and `newest_rows` up to date."""

    def send_rings(self) -> None:
        """To be called after the host has changed the rings. `long_change` does so itself."""

    def settled_storage(self) -> Storage:
        """The storage, once the host can read all of it as it is now."""
        self._engine.wait()
        self.fetch_index()
        self._engine.fetch_rewards()
        return self.storage


class DeferringWriter(HostWriter):
    """Behaves as `writer="device"` must: a bad step is dropped, and a later call raises."""

    defers_errors = True

    def __init__(self, settings: Settings, storage: Storage) -> None:
        super().__init__(settings, storage)
        self._writes_around_faults = True
        self._poll = functools.partial(self._engine.faults.poll, self._engine.state.device)

    def add(self, step: Step) -> None:
        try:
            self._poll()
        finally:  # an earlier call's error costs this one nothing
            super().add(step)

    def _refuse(self, error: ValueError) -> None:
        self._engine.faults.defer(dropped(error))
