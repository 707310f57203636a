"""`Writer`: turns calls of `add` into episodes in the rings."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from rlbuffers.checks import whole_number
from rlbuffers.ops import faults
from rlbuffers.replay.adding import write_cpu
from rlbuffers.replay.adding.bulk import Pieces, Trajectory
from rlbuffers.replay.adding.journal import Destination
from rlbuffers.replay.adding.staging import Staging
from rlbuffers.replay.adding.step import dropped, env_numbers, no_final
from rlbuffers.replay.adding.steps_cpu import FINE
from rlbuffers.replay.layout.index import filled_rows
from rlbuffers.replay.settings import Settings

_FEW_STEPS = 16  # too few to warn of


class Writer:
    """With `defers`, it stands in for the GPU's writer: a bad step is dropped, and raises later."""

    def __init__(self, settings: Settings, storage: Destination, defers: bool) -> None:
        self._final_required = settings.missing_final == "raise"
        self._drops, self._defers = settings.on_bad_step == "drop", defers
        self._storage, self._index, self._autoreset = storage, storage.index, settings.autoreset
        self._staging = Staging(settings.schema, settings.envs, settings.num_envs is not None)
        self._all_envs = np.arange(settings.envs, dtype=np.int64)
        self._warned = self._warned_of_drops = False

    def add(
        self, step: tuple[Any, ...], info: Any, env_ids: Any, final_obs: Any, mask: Any
    ) -> None:
        """`step` is as `flat_values` takes it."""
        envs, staging = self.checked_envs(env_ids), self._staging
        next_step = self._autoreset == "next_step"
        staging.fill(envs, step)
        if mask is not None:
            staging.take_mask(mask, len(envs))
        if self._autoreset == "same_step" or final_obs is not None:
            missing = staging.take_final_observations(envs, final_obs, info)
            if missing and self._final_required:
                self._refuse(no_final(envs[missing[0]]))
                staging.leave_out(missing)
        breaks, error = self._write(staging, envs, next_step, self._drops or self._defers)
        staging.release()
        if error and not self._drops:
            self._refuse(error)
        elif error:
            self.warn_of_drops(self._index.rings, f" The latest: {error}")
        if breaks and not self._warned:
            self.warn_of_breaks(*(self._index.rings[name].sum() for name in ("breaks", "added")))

    def _refuse(self, error: ValueError) -> None:
        if not self._defers:
            raise error
        faults.defer(dropped(error))

    def end_episodes(self, envs: np.ndarray) -> None:
        index = self._index
        write_cpu.end_episodes(index.words, index.rings, self._storage.journal(), envs)
        self._storage.commit()

    def ring_for(self, trajectory: Trajectory, env: int | None) -> Pieces:
        """All of its steps, for one ring. By default that is the one with the most room."""
        rings, ring_rows = self._index.rings, self._index.ring_rows
        env = int(filled_rows(rings).argmin()) if env is None else whole_number(env, "env", 0)
        if env >= len(rings):
            raise ValueError(f"env is {env}, but the last one is {len(rings) - 1}.")
        if trajectory.rows > ring_rows:
            raise ValueError(
                f"These steps take {trajectory.rows:,} rows, and a ring has {ring_rows:,}, so they "
                f"would overwrite their own start. Raise the capacity, or use fewer environments."
            )
        return Pieces(np.array([0]), np.array([trajectory.steps]), np.array([env]))

    def adder(self, trajectory: Trajectory, pieces: Pieces) -> Callable[[], None]:
        """A function that writes the pieces as episodes of their own, whatever the autoreset mode.

        If it is called again, it goes on from the step that the rings' counters have reached,
        unless it ran out of room.
        """
        rings, (starts, stops, envs) = self._index.rings, pieces
        used = np.unique(envs)
        added_before, fillers = rings["added"].sum(), rings["filler"][used]
        totals = (stops - starts).cumsum()
        run_ends = np.append(np.flatnonzero(stops[:-1] != starts[1:]), len(starts) - 1)
        size, has_room = self._chunk_steps(trajectory), True

        def write_the_rest() -> None:
            if (done := rings["added"].sum() - added_before) == 0:
                self.end_episodes(used)
            for last in run_ends[totals[run_ends] > done]:
                piece = totals.searchsorted(done, "right")
                start = stops[piece] - (totals[piece] - done)
                for staging, chunk in trajectory.chunks(int(start), int(stops[last]), size):
                    first, end = stops.searchsorted((chunk.start, chunk.stop - 1), "right")
                    bounds = np.clip(stops[first : end + 1], None, chunk.stop) - chunk.start
                    lasts = bounds[stops[first : end + 1] <= chunk.stop] - 1
                    staging.steps.flags["truncated"][lasts] = True
                    ring_of_step = envs[first : end + 1].repeat(np.diff(bounds, prepend=0))
                    if error := self._write(staging, ring_of_step, False, False)[1]:
                        raise error
                done = totals[last]

        def add() -> None:
            nonlocal has_room
            try:
                if has_room:
                    write_the_rest()
            except (MemoryError, OSError):  # the steps that fitted stay, as a truncated episode
                has_room = False
                self.end_episodes(used)
                raise
            finally:
                rings["filler"][used] = fillers

        return add

    def _chunk_steps(self, trajectory: Trajectory) -> int:
        """A GPU applies a journal's rows in any order, so no row may be in one twice."""
        ring_rows, stack = self._index.ring_rows, int(self._index.header["stack"])
        if self._storage.writes_in_place or trajectory.rows <= ring_rows:
            return trajectory.chunk_steps
        return min(trajectory.chunk_steps, ring_rows // (stack + 1))

    def _write(
        self, staging: Staging, envs: np.ndarray, next_step_reset: bool, drop_bad: bool
    ) -> tuple[int, ValueError | None]:
        """Returns how many episodes the steps broke, and the error of the first bad step."""
        storage, index = self._storage, self._index
        fault, step, part, breaks = write_cpu.write_steps(
            index.words,
            index.rings,
            storage.newest_rows,
            storage.journal(len(envs)),
            storage.writes_in_place,
            staging.steps,
            envs,
            next_step_reset,
            drop_bad,
        )
        storage.commit()
        if fault == FINE:
            return breaks, None
        return breaks, staging.error(fault, step, part, envs, self._autoreset)

    def checked_envs(self, env_ids: Any) -> np.ndarray:
        return self._all_envs if env_ids is None else env_numbers(env_ids, len(self._all_envs))

    def warn_of_drops(self, rings: np.ndarray, cause: str) -> None:
        """Once, and only if most steps are dropped, which no exploding robot explains."""
        drops, added = rings["dropped"].sum(), rings["added"].sum()
        if self._drops and not self._warned_of_drops and drops > max(added, _FEW_STEPS):
            self._warned_of_drops = True
            message = f"{drops:,} steps were dropped for bad values, and {added:,} kept.{cause}"
            warnings.warn(message, RuntimeWarning, stacklevel=6)

    def warn_of_breaks(self, breaks: int, added: int) -> None:
        """Once, and only if most steps break their episode."""
        if not self._warned and breaks >= _FEW_STEPS and 2 * breaks > added:
            self._warned = True
            warnings.warn(
                f"In {breaks} of {added} steps, obs was not the previous next_obs. Each such break "
                f"ends an episode as truncated, which cuts n-step returns short and takes extra "
                f"rows. Is obs = next_obs missing, do environments share a ring, or is the data "
                f"shuffled?",
                RuntimeWarning,
                stacklevel=6,
            )
