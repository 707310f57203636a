"""`Writer`: turns calls of `add` into episodes in the rings."""

from collections.abc import Callable

import numpy as np

from rlbuffers.checks import whole_number
from rlbuffers.replay.adding import write_cpu
from rlbuffers.replay.adding.bulk import Pieces, Trajectory
from rlbuffers.replay.adding.episode_rule import FILLER_ANYWHERE
from rlbuffers.replay.adding.intake import Intake
from rlbuffers.replay.adding.journal import Destination
from rlbuffers.replay.adding.staging import Staging
from rlbuffers.replay.adding.steps_cpu import FINE, SAME_STEP, Written
from rlbuffers.replay.layout.index import filled_rows
from rlbuffers.replay.settings import Settings


class Writer(Intake):
    def __init__(self, settings: Settings, storage: Destination, defers: bool) -> None:
        super().__init__(settings, storage.index.rings, defers)
        self._storage, self._index = storage, storage.index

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
        added_before = rings["added"].sum()
        fillers = np.where(rings["filler"][used], FILLER_ANYWHERE, 0)  # new rows will be the newest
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
                    fault, step, part, *_ = self._write(staging, ring_of_step, SAME_STEP, False)
                    if fault != FINE:
                        raise staging.error(fault, step, part, ring_of_step, self._autoreset)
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

    def _write(self, staging: Staging, envs: np.ndarray, autoreset: int, drop_bad: bool) -> Written:
        storage, index = self._storage, self._index
        found = write_cpu.write_steps(
            index.words,
            index.rings,
            storage.newest_rows,
            storage.journal(len(envs)),
            storage.writes_in_place,
            staging.steps,
            envs,
            autoreset,
            drop_bad,
        )
        storage.commit()
        return found
