"""Many steps at once: checked whole, given to rings, and then written a chunk at a time."""

import heapq
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from rlbuffers.ops.torch_internals import pytree
from rlbuffers.replay.adding.columns import ARGUMENTS, NO_FINAL, Columns
from rlbuffers.replay.adding.journal import bulk_steps
from rlbuffers.replay.adding.resets import refuse_resets
from rlbuffers.replay.adding.staging import Staging
from rlbuffers.replay.adding.steps_cpu import FINE
from rlbuffers.replay.adding.write_cpu import check_and_find_episodes
from rlbuffers.replay.layout.schema import Schema

_CHUNKS_IN_A_READ = 8


class Source(Protocol):
    """Successive steps, episode after episode."""

    def __len__(self) -> int: ...

    def read(self, start: int, stop: int) -> dict[str, Any]:
        """The arguments of `add` by name, and `NO_FINAL`, as arrays in memory."""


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
        self._schema, self._source = schema, source
        self.chunk_steps = max(min(bulk_steps(schema), len(source)), 1)
        self._staging = Staging(schema, self.chunk_steps, batched=True)
        self._staged = range(0)
        self.breaks = 0
        self.episode_ends = self._check() if episode_ends is None else episode_ends
        self.steps = len(source)
        self.rows = self.steps + schema.stack * len(self.episode_ends)

    def _check(self) -> np.ndarray:
        schema, steps = self._schema, len(self._source)
        newest_rows = np.zeros((schema.stack, schema.row_bytes), np.uint8)
        opens, open_steps = np.ones(steps + 1, bool), 0
        ends = {name: np.zeros(steps, bool) for name in ("terminated", "truncated", "no_final")}
        for staging, positions in self.chunks(0, steps, self.chunk_steps):
            chunk_opens = opens[positions.start : positions.stop]
            fault, step, part, breaks, open_steps = check_and_find_episodes(
                staging.steps, schema.rewards, newest_rows, open_steps, chunk_opens
            )
            if fault != FINE:
                raise staging.error(fault, step, part, positions, None)
            self.breaks += breaks
            for name, flags in ends.items():
                flags[positions.start : positions.stop] = staging.steps.flags[name][
                    : len(positions)
                ]
        if isinstance(self._source, Columns):  # a buffer's steps were told from resets when added
            next_obs = None if ends["no_final"].any() else "next_obs"
            refuse_resets(self._source.read, ends["terminated"], ends["truncated"], next_obs)
        return np.flatnonzero(opens[1:]) + 1

    def chunks(self, start: int, stop: int, size: int) -> Iterator[tuple[Staging, range]]:
        """The staging area, filled with each chunk of these steps in turn, and their positions."""
        if range(start, stop) == self._staged and stop - start <= size:
            yield self._staging, self._staged  # a short episode is still there from its check
            return
        self._staged = range(0)
        read_steps = _CHUNKS_IN_A_READ * self.chunk_steps
        for first in range(start, stop, read_steps):
            read = range(first, min(first + read_steps, stop))
            leaves, structure = pytree.tree_flatten(self._source.read(read.start, read.stop))
            for at in range(0, len(read), size):
                chunk = pytree.tree_unflatten([leaf[at : at + size] for leaf in leaves], structure)
                no_final, positions = chunk.pop(NO_FINAL), read[at : at + size]
                self._staging.fill(positions, (*(chunk.pop(name) for name in ARGUMENTS), chunk))
                self._staging.steps.flags["no_final"][: len(positions)] = no_final
                yield self._staging, positions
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
