"""`Writer`: turns calls of `add` into episodes in the rings."""

import warnings
from typing import Any

import numpy as np

from rlbuffers.checks import whole_number
from rlbuffers.memory.values import as_array
from rlbuffers.replay.adding import write_cpu
from rlbuffers.replay.adding.bulk import Trajectory
from rlbuffers.replay.adding.journal import Destination
from rlbuffers.replay.adding.staging import Staging
from rlbuffers.replay.adding.steps_cpu import FINE
from rlbuffers.replay.layout.schema import Schema

_BREAKS_BEFORE_WARNING = 16


class Writer:
    def __init__(
        self, schema: Schema, storage: Destination, num_envs: int | None, autoreset: str | None
    ) -> None:
        self._storage, self._index, self._autoreset = storage, storage.index, autoreset
        self._staging = Staging(schema, storage.index.envs, batched=num_envs is not None)
        self._all_envs = np.arange(storage.index.envs, dtype=np.int64)
        self._warned = False

    def add(self, step: tuple[Any, ...], info: Any, env_ids: Any) -> None:
        """`step` is the arguments of `Staging.fill`."""
        envs, staging = self._envs(env_ids), self._staging
        staging.fill(envs, *step)
        if self._autoreset == "same_step":
            staging.take_final_observations(envs, info)
        breaks = self._write(staging, envs, self._autoreset == "next_step")
        staging.release()
        if breaks and not self._warned:
            self._warn_if_most_steps_break()

    def end_episodes(self, env_ids: Any) -> None:
        envs, index = self._envs(env_ids), self._index
        write_cpu.end_episodes(index.words, index.rings, self._storage.journal(), envs)
        self._storage.commit()

    def add_trajectory(self, trajectory: Trajectory, env: int | None) -> None:
        """Writes its steps to one ring as episodes of their own, whatever the autoreset mode."""
        rings, ring_rows = self._index.rings, self._index.ring_rows
        env = int(rings["head"].argmin()) if env is None else whole_number(env, "env", 0)
        if env >= len(rings):
            raise ValueError(f"env is {env}, but the last one is {len(rings) - 1}.")
        if trajectory.rows > ring_rows:
            raise ValueError(
                f"These steps take {trajectory.rows:,} rows, and a ring has {ring_rows:,}, so they "
                f"would overwrite their own start. Raise the capacity, or use fewer environments."
            )
        filler_is_next = rings["filler"][env]
        self.end_episodes([env])
        for staging, positions in trajectory.chunks():
            self._write(staging, np.full(len(positions), env, np.int64), next_step_reset=False)
        self.end_episodes([env])
        rings["filler"][env] = filler_is_next

    def _write(self, staging: Staging, envs: np.ndarray, next_step_reset: bool) -> int:
        """Returns how many episodes the steps broke."""
        storage, index = self._storage, self._index
        fault, step, part, breaks = write_cpu.write_steps(
            index.words,
            index.rings,
            storage.newest_rows,
            storage.journal(),
            storage.writes_in_place,
            staging.steps,
            envs,
            next_step_reset,
        )
        storage.commit()
        if fault != FINE:
            staging.refuse(fault, step, part, envs, self._autoreset)
        return breaks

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

    def _warn_if_most_steps_break(self) -> None:
        added, breaks = self._index.rings["added"].sum(), self._index.rings["breaks"].sum()
        if breaks >= _BREAKS_BEFORE_WARNING and 2 * breaks > added:
            self._warned = True
            warnings.warn(
                f"In {breaks} of {added} steps, obs was not the previous next_obs. Each such break "
                f"ends an episode as truncated, which cuts n-step returns short and takes extra "
                f"rows. Is obs = next_obs missing, or do environments share a ring?",
                RuntimeWarning,
                stacklevel=6,
            )
