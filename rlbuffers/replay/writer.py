"""Turns calls of `add` into episodes in the rings."""

import warnings
from typing import Any

import numpy as np

from rlbuffers.checks import whole_number
from rlbuffers.memory.values import as_array
from rlbuffers.replay import index as ix
from rlbuffers.replay.bulk import Steps
from rlbuffers.replay.inbox import Inbox
from rlbuffers.replay.kernels import write_cpu
from rlbuffers.replay.schema import Schema
from rlbuffers.replay.storage import Storage

_BREAKS_BEFORE_WARNING = 16


class Writer:
    def __init__(
        self, schema: Schema, storage: Storage, num_envs: int | None, autoreset: str | None
    ) -> None:
        envs = num_envs or 1
        self.rings = ix.Rings(
            envs=np.zeros((envs, 3), np.int64),
            totals=np.zeros(3, np.int64),
            places=np.zeros(storage.index[ix.ROWS], np.int32),
            recent=np.zeros((envs, schema.stack, schema.row_bytes), np.uint8),
        )
        self._storage, self._autoreset, self._single = storage, autoreset, num_envs is None
        self._inbox = Inbox(schema, envs, self._single)
        self._all_envs = np.arange(envs, dtype=np.int64)
        self._fillers = self.rings.envs[:, ix.FILLER]
        self._warned = False

    def add(self, step: tuple[Any, ...], info: Any, env_ids: Any) -> None:
        """`step` is the arguments of `Inbox.fill`."""
        envs, inbox = self._envs(env_ids), self._inbox
        inbox.fill(envs, *step)
        if self._autoreset == "same_step":
            inbox.take_final_observations(envs, info)
        self._write(inbox, envs, self._autoreset == "next_step")
        inbox.release()
        if self.rings.totals[ix.BREAKS] >= _BREAKS_BEFORE_WARNING and not self._warned:
            self._warn_of_breaks()

    def end_episodes(self, env_ids: Any) -> None:
        envs, storage = self._envs(env_ids), self._storage
        write_cpu.end_episodes(storage.index, self.rings, storage.journal(), envs)
        storage.commit()

    def add_steps(self, steps: Steps, env: int | None) -> None:
        """Writes the steps to one ring as episodes of their own, whatever the autoreset mode."""
        env = (
            int(self.rings.envs[:, ix.HEAD].argmin())
            if env is None
            else whole_number(env, "env", 0)
        )
        if env >= len(self._all_envs):
            raise ValueError(f"env is {env}, but the last one is {len(self._all_envs) - 1}.")
        if steps.rows > (ring := self._storage.spec.ring):
            raise ValueError(
                f"These steps take {steps.rows:,} rows, and a ring has {ring:,}, so they would "
                f"overwrite their own start. Raise the capacity, or use fewer environments."
            )
        filler_is_next = self._fillers[env]
        self.end_episodes([env])
        for inbox, stretch in steps.chunks():
            self._write(inbox, np.full(len(stretch), env, np.int64), next_step=False)
        self.end_episodes([env])
        self._fillers[env] = filler_is_next

    def _write(self, inbox: Inbox, envs: np.ndarray, next_step: bool) -> None:
        storage = self._storage
        in_place, journal = storage.name == "host", storage.journal()
        answer = write_cpu.write_steps(
            storage.index, self.rings, journal, in_place, inbox.steps, envs, next_step
        )
        storage.commit()
        if answer[0] != write_cpu.FINE:
            inbox.refuse(answer, envs, self._autoreset)

    def _envs(self, env_ids: Any) -> np.ndarray:
        if env_ids is None:
            return self._all_envs
        ids = as_array(list(env_ids) if isinstance(env_ids, range) else env_ids, "env_ids")
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise ValueError(
                f"env_ids must be a list of environment numbers, but is {env_ids!r}. "
                f"For a mask, pass np.flatnonzero(mask)."
            )
        numbers, count = ids.tolist(), len(self._all_envs)
        if numbers and not 0 <= min(numbers) <= max(numbers) < count:
            raise ValueError(f"env_ids is {numbers}, but the environments are 0 to {count - 1}.")
        if len(set(numbers)) < len(numbers):
            raise ValueError(f"env_ids is {numbers}, but an environment can step only once a call.")
        return ids.astype(np.int64) if numbers else self._all_envs[:0]

    def _warn_of_breaks(self) -> None:
        added, breaks = self.rings.totals[ix.ADDED], self.rings.totals[ix.BREAKS]
        if 2 * breaks > added:
            self._warned = True
            warnings.warn(
                f"In {breaks} of {added} steps, obs was not the previous next_obs. Each such break "
                f"ends an episode as truncated, which cuts n-step returns short and takes extra "
                f"rows. Is obs = next_obs missing, or do environments share a ring?",
                RuntimeWarning,
                stacklevel=6,
            )
