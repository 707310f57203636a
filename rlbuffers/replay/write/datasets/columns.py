"""`Columns`: a dataset as people have it, turned into one array for each leaf of the fields."""

from collections import deque
from collections.abc import Mapping, Sized
from typing import Any

import numpy as np
import torch

from rlbuffers.memory.field import Field, kept_as
from rlbuffers.memory.nest import Nest, filled, leaf_values, named_fields, require_keys
from rlbuffers.memory.values import as_array, to_stored
from rlbuffers.ops.torch_internals import pytree
from rlbuffers.replay.layout.schema import Schema
from rlbuffers.replay.write.datasets.labels import Labels
from rlbuffers.replay.write.datasets.resets import refuse_resets
from rlbuffers.replay.write.datasets.trajectory import Steps, Trajectory
from rlbuffers.replay.write.step import (
    FLAG,
    PRIORITY,
    TRANSITION,
    Step,
    no_discount_field,
    rows_of,
    step_of,
)

_ENDS = ("terminated", "truncated")


def by_name(step: Step) -> dict[str, Any]:
    """The reverse of `step_of`."""
    if taken := sorted(step.extras.keys() & set(TRANSITION)):
        raise ValueError(f"extras may not have {taken}, which are arguments of their own.")
    optional = {"discount": step.discount, "priority": step.priority}
    given = {name: value for name, value in optional.items() if value is not None}
    return {**{name: getattr(step, name) for name in TRANSITION}, **step.extras, **given}


def as_columns(
    data: Mapping[str, Any], known: Mapping[str, Nest], final_obs_follows: bool = False
) -> dict[str, Any]:
    """Each value as a nest of arrays, [N, ...]. `known` has the fields that have been chosen."""
    reward = data["reward"]
    zipped = isinstance(reward, tuple)  # rewards are never nested, so this is zip(*transitions)
    steps = len(reward) if isinstance(reward, Sized) and getattr(reward, "shape", None) != () else 0
    labels = Labels()

    def convert(value: Any, nest: Any, name: str) -> Any:
        value = list(value) if isinstance(value, deque) else value
        entries = steps + (final_obs_follows and name.partition(".")[0] == "obs")
        if _lists_steps(value, nest, name, entries, zipped):
            value = _transposed(value, nest, name)
        if isinstance(value, Mapping) or (isinstance(nest, Mapping) and hasattr(value, "keys")):
            parts = nest if isinstance(nest, Mapping) else {}
            return {key: convert(value[key], parts.get(key), f"{name}.{key}") for key in value}
        if isinstance(value, list | tuple) and isinstance(nest, tuple) and len(value) == len(nest):
            return tuple(convert(value[i], part, f"{name}.{i}") for i, part in enumerate(nest))
        if isinstance(value, tuple) and not isinstance(nest, Field):
            return tuple(convert(part, None, f"{name}.{i}") for i, part in enumerate(value))
        return _column(labels.aligned(value, name), nest, name)

    nests = {"reward": Field((), "float32"), **known, **dict.fromkeys(_ENDS, FLAG)}
    columns = {k: convert(v, nests.get(k), k) for k, v in data.items() if k != "next_obs"}
    if data["next_obs"] is None:
        return {**columns, "next_obs": None}
    like_obs = known.get("obs") or pytree.tree_map(lambda column: None, columns["obs"])
    return {**columns, "next_obs": convert(data["next_obs"], like_obs, "next_obs")}


def _lists_steps(value: Any, nest: Any, name: str, entries: int, zipped: bool) -> bool:
    """Whether it has an item for each step, and not one for each part of a tuple of fields."""
    may = isinstance(value, list) or (isinstance(value, tuple) and zipped and len(value) == entries)
    if not (may and isinstance(nest, tuple) and len(value) == len(nest)):
        return may
    if len(value) == entries and all(isinstance(v, tuple) and len(v) == entries for v in value):
        raise ValueError(
            f"{name} is {entries} tuples of {entries}, which could be its steps or its parts. Pass "
            f"a tuple with an array for each part."
        )
    return False


def _transposed(steps: Any, nest: Any, name: str) -> Any:
    """Steps that are dicts or tuples, as a dict or tuple of lists."""
    first = steps[0] if steps else None
    if isinstance(first, Mapping):
        for number, step in enumerate(steps):
            require_keys(step if isinstance(step, Mapping) else (), first, f"{name}[{number}]")
        return {key: [step[key] for step in steps] for key in first}
    if isinstance(first, tuple) and (isinstance(nest, tuple) or (not nest and _is_ragged(first))):
        for number, step in enumerate(steps):
            if not isinstance(step, tuple) or len(step) != len(first):
                raise ValueError(f"{name}[{number}] must be a tuple of {len(first)} parts.")
        return tuple(list(part) for part in zip(*steps, strict=True))
    return list(steps)


def _is_ragged(parts: tuple[Any, ...]) -> bool:
    """Whether one array could not hold them as they are."""

    def kind(part: Any) -> tuple[Any, ...]:
        if isinstance(part, list | tuple | Mapping):
            return (len(part),), None
        shape = tuple(getattr(part, "shape", ()))
        return shape, part.dtype if shape else None

    return len(set(map(kind, parts))) > 1


def _column(value: Any, field: Any, name: str) -> Any:
    """Tensors, and arrays in a file such as HDF5's, stay where they are until they are read."""
    in_a_file = hasattr(value, "chunks") and getattr(value.dtype, "kind", "O") in "biuf"
    if in_a_file or isinstance(value, torch.Tensor):
        return value
    if not isinstance(value, list | tuple) and np.asarray(value).dtype == object:
        value = np.asarray(value).tolist()  # as a DataFrame of mixed types, or of arrays, gives
    exact = isinstance(field, Field) and not field.store.is_floating_point
    return as_array(value, name, exact)


def fields_of(columns: Mapping[str, Any], known: Mapping[str, Nest]) -> dict[str, Nest]:
    def read(column: Any, name: str) -> Nest:
        if isinstance(column, dict):
            return {key: read(part, f"{name}.{key}") for key, part in column.items()}
        if isinstance(column, tuple):
            return tuple(read(part, f"{name}.{i}") for i, part in enumerate(column))
        shape = tuple(column.shape[1:])
        if name in ("reward", "discount"):  # in a batch, [B, 1] would broadcast with [B]
            return Field(() if shape == (1,) else shape, "float32")
        try:
            return Field(shape, kept_as(column.dtype))
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None

    names = [name for name in columns if name not in ("next_obs", "priority", *_ENDS)]
    return {name: known.get(name) or read(columns[name], name) for name in names} | dict(known)


class Columns:
    """A `Source` of the steps in what `as_columns` gives.

    Without `next_obs`, it is the following obs. With `final_obs_follows`, obs then has one more
    entry for the last step. Else no step that ends an episode has one: a terminated step gets a
    stand-in, and any other is left out, which makes the step before it a truncated one.
    """

    def __init__(
        self, schema: Schema, columns: Mapping[str, Any], final_obs_follows: bool = False
    ) -> None:
        self._schema = schema
        obs, given = schema.nests["obs"], columns["next_obs"] is not None
        nests = {**schema.nests, "next_obs": obs, "reward": schema.reward}
        if "discount" in columns and schema.discount is None:
            raise no_discount_field()
        optional = {"discount": schema.discount, "priority": PRIORITY}
        nests |= {name: field for name, field in optional.items() if name in columns and field}
        require_keys(columns, {**nests, **dict.fromkeys(_ENDS)}, "The data")
        self._reward_shape = shape = tuple(getattr(columns["reward"], "shape", ()))
        if not shape or not shape[0]:
            raise ValueError(f"reward needs one entry for each step, but has shape {shape}.")
        self._length = steps = shape[0]
        self._ends = [self._flags(columns[name], name) for name in _ENDS]
        if not given:
            del nests["next_obs"]
        self._nests, self._leaves = nests, {}
        for name, nest in nests.items():
            count = steps + (name == "obs" and final_obs_follows)
            values = leaf_values(nest, columns[name], name)
            self._leaves[name] = [
                (self._checked(value, field, label, count), field.shape)
                for (label, field), value in zip(named_fields(nest, name), values, strict=True)
            ]
        self._kept: np.ndarray | None = None  # the entries that are steps, where some are not
        if not given and not final_obs_follows:
            terminated, truncated = self._ends
            lost = truncated & ~terminated
            lost[-1] = not terminated[-1]
            self._kept = np.flatnonzero(~lost)
            self._ends[1] = np.append(lost[1:], False)
            if not len(self._kept):
                raise ValueError("Without next_obs these steps hold no transition: each is an end.")

    def __len__(self) -> int:
        return self._length if self._kept is None else len(self._kept)

    def checked(self) -> Trajectory:
        """Refuses what `add` would, and the resets of a vector environment among the steps."""
        trajectory = Trajectory(self._schema, self)
        kept = slice(None) if self._kept is None else self._kept
        terminated, truncated = (flags[kept] for flags in self._ends)
        next_obs = None if self._kept is not None and terminated.any() else "next_obs"
        refuse_resets(
            lambda *rows: self.read(*rows).step._asdict(), terminated, truncated, next_obs
        )
        return trajectory

    def read(self, start: int, stop: int) -> Steps:
        kept = None if self._kept is None else self._kept[start:stop]
        if kept is not None:
            start, stop = int(kept[0]), int(kept[-1]) + 1
        here: Any = slice(stop - start) if kept is None else kept - start
        derived = "next_obs" not in self._nests
        data = {}
        for name, nest in self._nests.items():
            end = stop + (derived and name == "obs")
            arrays = (
                as_array(column[start:end], name).reshape(min(end, len(column)) - start, *shape)
                for column, shape in self._leaves[name]
            )
            data[name] = filled(nest, arrays)
        if derived:
            last = self._length - 1 - start
            following = slice(1, None) if kept is None else np.minimum(here + 1, last)
            data["next_obs"] = rows_of(data["obs"], following)
        for name, flags in zip(_ENDS, self._ends, strict=True):
            data[name] = flags[start:stop]
        for name in (*self._nests, *_ENDS):
            data[name] = rows_of(data[name], here)
        return Steps(step_of(data), no_final=data["terminated"] & (kept is not None))

    def _flags(self, column: Any, name: str) -> np.ndarray:
        steps = self._length
        if getattr(column, "shape", None) == ():  # a single flag is that of the last step
            column = np.append(np.zeros(steps - 1, bool), as_array(column, name))
        flags = as_array(self._checked(column, FLAG, name, steps)[:], name).reshape(steps)
        return to_stored(flags, FLAG, name, (steps,), range(steps))

    def _checked(self, column: Any, field: Field, name: str, count: int) -> Any:
        if not hasattr(column, "shape"):
            raise ValueError(f"{name} must be one array, but is a {type(column).__name__}.")
        shape, wanted = tuple(column.shape), (count, *field.shape)
        if shape[:1] != (count,):
            more = ", and one for the final observation" if count > self._length else ""
            raise ValueError(
                f"{name} has shape {shape}, and reward has shape {self._reward_shape}. It needs "
                f"one entry for each step{more}."
            )
        if shape != wanted and (field.shape or shape != (count, 1)):
            raise ValueError(
                f"{name} has shape {shape}, but {wanted} was expected: {field.shape} for each step."
            )
        return column
