"""`Merge`: gives the episodes of another buffer, or of a dataset, to the rings of a buffer."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from rlbuffers.memory.nest import Nest, named_fields
from rlbuffers.ops.torch_internals import pytree
from rlbuffers.replay.adding.bulk import Source, Trajectory, spread
from rlbuffers.replay.adding.columns import ARGUMENTS, NO_FINAL, Columns, as_columns
from rlbuffers.replay.adding.held import Held
from rlbuffers.replay.adding.step import OPTIONAL
from rlbuffers.replay.adding.writer import Writer
from rlbuffers.replay.layout import tree
from rlbuffers.replay.layout.index import filled_rows
from rlbuffers.replay.layout.schema import Schema, without
from rlbuffers.replay.samplers import same_priorities
from rlbuffers.replay.settings import Settings
from rlbuffers.replay.storage.base import Storage, changes_on_host


class Contents(NamedTuple):
    """Of the buffer that is taken from."""

    settings: Settings
    storage: Storage


class Adaptation(NamedTuple):
    """How a source is made to suit a trainer. By default it is taken as it is."""

    share: slice = slice(None)  # of the episodes, such as one rank's
    newest_rows: float = math.inf  # older episodes are left out once this many rows are taken
    priorities: bool = True
    rewards: Callable[[np.ndarray], np.ndarray] | None = None
    any_extras: bool = False  # those that the source lacks are zeros, and its others are left out
    must_fit: bool = False  # raise, and do not evict


class Merge:
    """Checks all of `source`, which is `Contents` or the arguments of `from_transitions`."""

    def __init__(
        self,
        settings: Settings,
        storage: Storage,
        writer: Writer,
        source: Contents | Mapping[str, Any],
        adaptation: Adaptation,
    ) -> None:
        changes_on_host()
        storage.fetch_index()
        schema, index = settings.schema, storage.index
        self._storage, self._max_priority = storage, 0.0
        if isinstance(source, Contents):
            trajectory = self._from_buffer(settings, source, adaptation)
        else:
            own = Schema({k: v for k, v in schema.fields.items() if k in source})
            steps = Columns(own, as_columns(source, own.fields))
            trajectory = Trajectory(schema, _Adapted(steps, schema, adaptation))
            if settings.n_step > 1:
                writer.warn_of_breaks(trajectory.breaks, trajectory.steps)
        heads, episodes = filled_rows(index.rings), _chosen(trajectory, adaptation, schema.stack)
        pieces = spread(*episodes, heads, index.ring_rows, schema.stack)
        rows = np.bincount(pieces.envs, pieces.stops - pieces.starts + schema.stack, index.envs)
        if adaptation.must_fit and (heads + rows).max() > index.ring_rows:
            raise ValueError(
                f"It does not fit in {settings.capacity:,} rows: one of the {index.envs} rings "
                f"would need {int((heads + rows).max()):,} of its {index.ring_rows:,}. Raise the "
                f"capacity."
            )
        self._added_before = index.rings["added"].copy()
        self._add = writer.adder(trajectory, pieces) if len(pieces.envs) else None

    def _from_buffer(self, settings: Settings, source: Contents, how: Adaptation) -> Trajectory:
        ours, theirs, storage = settings.schema, source.settings.schema, source.storage
        _require_same_shapes(theirs, ours, how.any_extras)
        if len(agents := {settings.agents, source.settings.agents} - {None}) > 1:
            raise ValueError(f"The buffers' agents differ: {' and '.join(map(str, agents))}.")
        storage.wait()
        storage.fetch_records()
        priorities = None
        if how.priorities and same_priorities(settings.priorities, source.settings.priorities):
            priorities = storage.tree[tree.leaves_of(storage.spec.rows)].numpy(force=True)
            self._max_priority = storage.read_state()["max_priority"]
        held = Held(theirs, storage.index, storage.find_rows, priorities)
        steps = _Adapted(held, ours, how)
        # With other types, values may be out of range; with other stacks, frames may not slide.
        if without(ours.fields, "compress") != without(theirs.fields, "compress"):
            Trajectory(ours, steps)
        return Trajectory(ours, steps, held.episode_ends)

    def make(self) -> None:
        if self._add is not None:
            self._storage.raise_max_priority(self._max_priority)
            self._add()

    def held(self) -> int:
        """How many of the source's transitions the buffer holds."""
        rings = self._storage.index.rings
        return int((rings["added"] - np.maximum(self._added_before, rings["evicted"])).sum())


class _Adapted:
    """A `Source` with the extras of `schema`."""

    def __init__(self, source: Source, schema: Schema, adaptation: Adaptation) -> None:
        self._source, self._rewards = source, adaptation.rewards
        self._extras = {name: schema.nests[name] for name in schema.extras}

    def __len__(self) -> int:
        return len(self._source)

    def read(self, start: int, stop: int) -> dict[str, Any]:
        data = self._source.read(start, stop)
        step = {name: data[name] for name in (*ARGUMENTS, NO_FINAL, *OPTIONAL) if name in data}
        if self._rewards:  # one that is not finite stays so, to be refused
            reward = step["reward"]
            step["reward"] = np.where(np.isfinite(reward), self._rewards(reward), reward)
        for name, nest in self._extras.items():
            step[name] = data[name] if name in data else _zeros(nest, stop - start)
        return step


def _chosen(trajectory: Trajectory, how: Adaptation, stack: int) -> tuple[np.ndarray, np.ndarray]:
    """Where the episodes to be taken begin and end."""
    bounds = np.append(0, trajectory.episode_ends)
    firsts, ends = bounds[:-1][how.share], bounds[1:][how.share]
    rows = ends - firsts + stack
    newest = rows.sum() - rows.cumsum() < how.newest_rows
    return firsts[newest], ends[newest]


def _zeros(nest: Nest, steps: int) -> Any:
    return pytree.tree_map(lambda field: np.zeros((steps, *field.shape), np.float32), nest)


def _require_same_shapes(theirs: Schema, ours: Schema, any_extras: bool) -> None:
    names = theirs.nests.keys(), ours.nests.keys()
    compared = names[0] & names[1] if any_extras else names[0] | names[1]
    compared |= {"reward", "discount"} if theirs.discount else {"reward"}  # it is 1 by default
    there, here = (
        {
            label: f"has shape {field.shape}"
            for name, nest in schema.fields.items()
            if name in compared
            for label, field in named_fields(nest, name)
        }
        for schema in (theirs, ours)
    )
    found = [
        f"{name} {there.get(name, 'is missing')} there, and {here.get(name, 'is missing')} here"
        for name in there | here
        if there.get(name) != here.get(name)
    ]
    if found:
        more = f"; and {len(found) - 3} more" if len(found) > 3 else ""
        raise ValueError(f"The source's fields do not match: {'; '.join(found[:3])}{more}.")
