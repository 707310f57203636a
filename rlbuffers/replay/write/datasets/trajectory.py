"""`Trajectory`: many steps, which are checked whole, given to rings, and staged a few at a time."""

import heapq
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import numpy as np

from rlbuffers.checks import whole_number
from rlbuffers.replay.layout.index import RING, Index, filled_rows
from rlbuffers.replay.layout.schema import Schema
from rlbuffers.replay.store.journal import bulk_steps
from rlbuffers.replay.write.host import HostWriter
from rlbuffers.replay.write.kernels_cpu import find_episodes
from rlbuffers.replay.write.staging import Staging
from rlbuffers.replay.write.step import Arguments, Step, rows_of

_STAGINGS_IN_A_READ = 8


class Steps(NamedTuple):
    """Successive steps of one environment, as arrays in memory."""

    step: Step
    no_final: np.ndarray  # [n] bool: the step is terminated, and its next_obs is not known


class Source(Protocol):
    """Successive steps, episode after episode."""

    def __len__(self) -> int: ...

    def read(self, start: int, stop: int) -> Steps: ...


class Pieces(NamedTuple):
    """Runs of a source's steps, in order, and the ring that each goes to."""

    starts: np.ndarray
    stops: np.ndarray
    envs: np.ndarray


class Trajectory:
    """Steps that `add` would accept. They are checked, unless their `episode_ends` are given."""

    def __init__(
        self, schema: Schema, source: Source, episode_ends: np.ndarray | None = None
    ) -> None:
        self._schema = schema
        self._source = source
        self._most_steps = max(min(bulk_steps(schema), len(source)), 1)
        self._staging = Staging(Arguments(schema), self._most_steps, batched=True)
        self._staged = range(0)
        self.breaks = 0
        self.episode_ends = self._check() if episode_ends is None else episode_ends
        self.steps = len(source)
        self.rows = self.steps + schema.stack * len(self.episode_ends)

    def in_one_ring(self, index: Index, env: int | None) -> Pieces:
        """All of the steps, for the ring of `env`: by default, the one with the most room."""
        env = int(filled_rows(index.rings).argmin()) if env is None else whole_number(env, "env", 0)
        if env >= index.envs:
            raise ValueError(f"env is {env}, but the last one is {index.envs - 1}.")
        if self.rows > index.ring_rows:
            raise ValueError(
                f"These steps take {self.rows:,} rows, and a ring has {index.ring_rows:,}, so they "
                f"would overwrite their own start. Raise the capacity, or use fewer environments."
            )
        return Pieces(np.array([0]), np.array([self.steps]), np.array([env]))

    def write(self, writer: HostWriter, pieces: Pieces) -> None:
        """Makes each piece episodes of its own. Call it within the writer's `long_change`."""
        most_steps = writer.storage.engine.most_steps(self.rows)
        writer.add_episodes(np.unique(pieces.envs), self._stage_pieces(pieces, most_steps))

    def _stage_pieces(
        self, pieces: Pieces, most_steps: int
    ) -> Iterator[tuple[Staging, np.ndarray]]:
        """Stages the pieces, some steps at a time, and gives the ring of each step.

        The last step of a piece is truncated, unless it is terminated.
        """
        starts, stops, envs = pieces
        gaps = np.flatnonzero(stops[:-1] != starts[1:])
        for start, stop in zip(
            starts[np.append(0, gaps + 1)], stops[np.append(gaps, -1)], strict=True
        ):
            for staged in self._stage(int(start), int(stop), min(most_steps, self._most_steps)):
                first, last = stops.searchsorted([staged.start, staged.stop - 1], "right")
                ends = stops[first : last + 1] - staged.start
                self._staging.steps.scalars["truncated"][ends[ends <= len(staged)] - 1] = True
                counts = np.minimum(ends, len(staged))
                counts[1:] -= ends[:-1]
                yield self._staging, envs[first : last + 1].repeat(counts)

    def _check(self) -> np.ndarray:
        """Returns where the episodes end."""
        schema, staging, steps = self._schema, self._staging, len(self._source)
        rings = np.zeros(1, RING)
        newest_rows = np.zeros((1, schema.stack, schema.row_bytes), np.uint8)
        opens = np.ones(steps + 1, bool)
        for staged in self._stage(0, steps, self._most_steps):
            envs, own_opens = np.zeros(len(staged), np.int64), opens[staged.start : staged.stop]
            if (faulty := find_episodes(rings, newest_rows, staging.steps, envs, own_opens)) >= 0:
                raise staging.error(faulty, staged, None)
        self.breaks = int(rings["breaks"][0])
        return np.flatnonzero(opens[1:]) + 1

    def _stage(self, start: int, stop: int, size: int) -> Iterator[range]:
        """Fills the staging area with these steps, `size` at a time, and gives their positions."""
        if range(start, stop) == self._staged and stop - start <= size:
            yield self._staged  # a short episode is still there from its check
            return
        self._staged = range(0)
        read_steps = _STAGINGS_IN_A_READ * self._most_steps
        for first in range(start, stop, read_steps):
            read = range(first, min(first + read_steps, stop))
            step, no_final = self._source.read(read.start, read.stop)
            for at in range(0, len(read), size):
                positions = read[rows := slice(at, at + size)]
                self._staging.fill(positions, Step(*rows_of(tuple(step), rows)))
                self._staging.steps.scalars["no_final"][: len(positions)] = no_final[rows]
                yield positions
        self._staged = range(start, stop) if stop - start <= size else range(0)


def spread(
    firsts: np.ndarray, ends: np.ndarray, heads: np.ndarray, ring_rows: int, stack: int
) -> Pieces:
    """Gives each episode in turn to the ring that has had the fewest rows.

    One that is longer than a ring is cut into pieces that fit.
    """
    longest = ring_rows - stack
    counts = -((firsts - ends) // longest)
    numbers = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
    starts = firsts.repeat(counts) + numbers * longest
    stops = np.minimum(starts + longest, ends.repeat(counts))
    if (rings := len(heads)) == 1:
        return Pieces(starts, stops, np.zeros(len(starts), np.int64))
    heap = sorted(head * rings + env for env, head in enumerate(heads.tolist()))
    rows = (stops - starts + stack).tolist()
    envs = [heapq.heapreplace(heap, heap[0] + count * rings) % rings for count in rows]
    return Pieces(starts, stops, np.array(envs, np.int64))
