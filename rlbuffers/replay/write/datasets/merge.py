"""`merge`: gives the episodes of another buffer, or of a dataset, to the rings of a buffer."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from rlbuffers.memory.nest import Nest, filled, named_fields
from rlbuffers.memory.values import from_stored
from rlbuffers.ops.torch_internals import pytree
from rlbuffers.replay.jit import address, copy_bytes, lean_kernel
from rlbuffers.replay.layout import index as ix
from rlbuffers.replay.layout.schema import Leaf, Schema, without
from rlbuffers.replay.samplers import same_priorities
from rlbuffers.replay.settings import Settings
from rlbuffers.replay.store.engine import changes_on_host
from rlbuffers.replay.store.storage import Storage
from rlbuffers.replay.write.datasets.columns import Columns, as_columns
from rlbuffers.replay.write.datasets.trajectory import Source, Steps, Trajectory, spread
from rlbuffers.replay.write.host import HostWriter
from rlbuffers.replay.write.step import Step


class Adaptation(NamedTuple):
    """How a source is made to suit a trainer. By default it is taken as it is."""

    share: slice = slice(None)  # of the episodes, such as one rank's
    newest_rows: float = math.inf  # older episodes are left out once this many rows are taken
    priorities: bool = True
    rewards: Callable[[np.ndarray], np.ndarray] | None = None
    any_extras: bool = False  # those that the source lacks are zeros, and its others are left out
    must_fit: bool = False  # raise, and do not evict


def merge(writer: HostWriter, source: HostWriter | Mapping[str, Any], how: Adaptation) -> int:
    """`source` is another buffer's writer, or has the arguments of `from_transitions`.

    All of it is checked first. Returns how many of its transitions the buffer then holds.
    """
    changes_on_host()
    writer.fetch_index()
    settings, schema, index = writer.settings, writer.settings.schema, writer.storage.index
    trajectory, max_priority = read_source(settings, source, how)
    if settings.n_step > 1 and not isinstance(source, HostWriter):
        writer.warn_of_breaks(trajectory.breaks, trajectory.steps)
    heads = ix.filled_rows(index.rings)
    pieces = spread(*_chosen(trajectory, how, schema.stack), heads, index.ring_rows, schema.stack)
    rows = np.bincount(pieces.envs, pieces.stops - pieces.starts + schema.stack, index.envs)
    if how.must_fit and (heads + rows).max() > index.ring_rows:
        raise ValueError(
            f"It does not fit in {settings.capacity:,} rows: one of the {index.envs} rings "
            f"would need {int((heads + rows).max()):,} of its {index.ring_rows:,}. Raise the "
            f"capacity."
        )
    added_before = index.rings["added"].copy()
    if len(pieces.envs):
        with writer.long_change():
            writer.storage.raise_max_priority(max_priority)
            trajectory.write(writer, pieces)
    return int((index.rings["added"] - np.maximum(added_before, index.rings["evicted"])).sum())


def read_source(
    settings: Settings, source: HostWriter | Mapping[str, Any], how: Adaptation
) -> tuple[Trajectory, float]:
    """The source's steps, checked, and the highest priority that goes with them."""
    if isinstance(source, HostWriter):
        return _from_buffer(settings, source, how)
    schema = settings.schema
    own = Schema({name: nest for name, nest in schema.fields.items() if name in source})
    columns = Columns(own, as_columns(source, own.fields))
    return Trajectory(schema, _Adapted(columns, schema, how)), 0.0


def _from_buffer(
    settings: Settings, source: HostWriter, how: Adaptation
) -> tuple[Trajectory, float]:
    ours, theirs = settings.schema, source.settings.schema
    _require_same_shapes(theirs, ours, how.any_extras)
    if len(agents := {settings.agents, source.settings.agents} - {None}) > 1:
        raise ValueError(f"The buffers' agents differ: {' and '.join(map(str, agents))}.")
    storage = source.settled_storage()
    priorities, max_priority = None, 0.0
    if how.priorities and same_priorities(settings.priorities, source.settings.priorities):
        priorities = storage.row_priorities.numpy(force=True)
        max_priority = storage.read_state()["max_priority"]
    episodes = _StoredEpisodes(storage, priorities)
    steps = _Adapted(episodes, ours, how)
    # With other types, values may be out of range; with other stacks, frames may not slide.
    if without(ours.fields, "compress") != without(theirs.fields, "compress"):
        Trajectory(ours, steps)
    return Trajectory(ours, steps, episodes.episode_ends), max_priority


class _Adapted:
    """A `Source` with the extras of `schema`, and with adapted rewards."""

    def __init__(self, source: Source, schema: Schema, how: Adaptation) -> None:
        self._source = source
        self._rewards = how.rewards
        self._extras = {name: schema.nests[name] for name in schema.extras}

    def __len__(self) -> int:
        return len(self._source)

    def read(self, start: int, stop: int) -> Steps:
        step, no_final = self._source.read(start, stop)
        reward = step.reward
        if self._rewards:  # one that is not finite stays so, to be refused
            reward = np.where(np.isfinite(reward), self._rewards(reward), reward)
        extras = {
            name: step.extras[name] if name in step.extras else _zeros(nest, stop - start)
            for name, nest in self._extras.items()
        }
        return Steps(step._replace(reward=reward, extras=extras), no_final)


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


class _StoredEpisodes:
    """A `Source` of the episodes in a storage, the one that ended longest ago first.

    `priorities`, if the steps are to have them, has one for each row.
    """

    def __init__(self, storage: Storage, priorities: np.ndarray | None) -> None:
        self._storage = storage
        self._priorities = priorities
        index = storage.index
        self._heads = index.rings["head"].copy()
        by_rank = np.concatenate([np.zeros(0, np.int64), *index.live_rows()])
        ring_ends = index.starts["rank"][1:].astype(np.int64)
        is_last = index.marks[by_rank] & ix.ENDED != 0
        is_last[ring_ends[ring_ends > 0] - 1] = True
        ends = np.flatnonzero(is_last) + 1
        lengths = np.diff(ends, prepend=0)
        # Rings are filled side by side, so the steps after an episode say how old it is.
        order = np.argsort(ends - ring_ends[ring_ends.searchsorted(ends)], kind="stable")
        self.episode_ends = lengths[order].cumsum()
        shifts = (ends[order] - self.episode_ends).repeat(lengths[order])
        self.rows = by_rank[shifts + np.arange(len(by_rank))]

    def __len__(self) -> int:
        return len(self.rows)

    def read(self, start: int, stop: int) -> Steps:
        schema, index, rows = self._storage.spec.schema, self._storage.index, self.rows[start:stop]
        if not np.array_equal(self._heads, index.rings["head"]):
            raise RuntimeError("The source was added to while its episodes were being taken.")
        # A step's own row, and those with the frames of its obs.
        places = rows % index.ring_rows
        window = np.stack(
            [
                rows - back + index.ring_rows * (places < back)
                for back in range(schema.stack, -1, -1)
            ]
        )
        table, window = self._storage.find_rows(window)

        def nest(name: str, end: int) -> Any:
            values = (_values(table, window[:end], leaf) for leaf in schema.leaves[name])
            return filled(schema.nests[name], values)

        marks, discount = index.marks[rows], None
        if schema.discount:
            discount = index.discounts[rows].reshape(len(rows), *schema.discount.shape)
        step = Step(
            obs=nest("obs", schema.stack),
            action=nest("action", schema.stack + 1),
            reward=index.rewards[rows].reshape(len(rows), *schema.reward.shape),
            next_obs=nest("obs", schema.stack + 1),
            terminated=marks & ix.TERMINATED != 0,
            truncated=marks & ix.TRUNCATED != 0,
            extras={name: nest(name, schema.stack + 1) for name in schema.extras},
            discount=discount,
            priority=None if self._priorities is None else self._priorities[rows],
        )
        return Steps(step, no_final=marks & ix.STAND_IN != 0)


@lean_kernel
def _copy_frames(table: np.ndarray, window: np.ndarray, offset: int, frames: np.ndarray) -> None:
    steps, stack, nbytes = frames.shape
    for step in range(steps):
        for frame in range(stack):
            source = address(table) + window[frame, step] * table.shape[1] + offset
            copy_bytes(address(frames) + (step * stack + frame) * nbytes, source, nbytes)


def _values(table: np.ndarray, window: np.ndarray, leaf: Leaf) -> np.ndarray:
    """The values of a leaf whose newest frames are in the rows `window[-1]` of `table`."""
    field, steps = leaf.field, window.shape[1]
    frames = np.empty((steps, field.stack, leaf.frame_bytes), np.uint8)
    _copy_frames(table, window[-field.stack :], leaf.offset, frames)
    values = leaf.typed(frames).reshape(steps, *field.shape)
    return from_stored(values, field).float().numpy() if field.store == torch.bfloat16 else values
