"""Many steps of one environment at once: checked whole, then written a chunk at a time."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from rlbuffers.memory.field import Field, kept_as
from rlbuffers.memory.nest import Nest, filled, leaf_values, named_fields, require_keys
from rlbuffers.memory.values import as_array
from rlbuffers.ops.torch_internals import pytree
from rlbuffers.replay.adding.journal import bulk_steps
from rlbuffers.replay.adding.staging import Staging
from rlbuffers.replay.adding.steps_cpu import FINE
from rlbuffers.replay.adding.write_cpu import check_and_count
from rlbuffers.replay.layout.schema import Schema

_ARGUMENTS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")
_SCALAR = Field((), "bool")


def by_name(*arguments: Any) -> dict[str, Any]:
    """The six arguments of `add` and the dict of extras, as one dict."""
    *step, extras = arguments
    if taken := sorted(extras.keys() & set(_ARGUMENTS)):
        raise ValueError(f"extras may not have {taken}, which are arguments of their own.")
    return {**dict(zip(_ARGUMENTS, step, strict=True)), **extras}


def fields_of(data: Mapping[str, Any]) -> dict[str, Nest]:
    def read(value: Any, name: str) -> Nest:
        if isinstance(value, Mapping):
            return {key: read(part, f"{name}.{key}") for key, part in value.items()}
        if isinstance(value, tuple):
            return tuple(read(part, f"{name}.{i}") for i, part in enumerate(value))
        array = value if isinstance(value, torch.Tensor) else as_array(value, name)
        return Field(
            tuple(array.shape[1:]), "float32" if name == "reward" else kept_as(array.dtype)
        )

    skipped = ("next_obs", "terminated", "truncated")
    return {name: read(value, name) for name, value in data.items() if name not in skipped}


class Trajectory:
    """Steps that `add` would accept, and the `rows` that they take in a ring."""

    def __init__(self, fields: Mapping[str, Nest], data: Mapping[str, Any]) -> None:
        schema = Schema(fields)
        scalars = dict.fromkeys(("reward", "terminated", "truncated"), _SCALAR)
        nests = {**schema.nests, "next_obs": schema.nests["obs"], **scalars}
        require_keys(data, nests, "The data")
        self._data, lengths = {}, dict[str, int]()
        for name, nest in nests.items():
            values = zip(named_fields(nest, name), leaf_values(nest, data[name], name), strict=True)
            arrays = {
                label: as_array(value, label, exact=not field.store.is_floating_point)
                for (label, field), value in values
            }
            lengths |= {label: len(array) for label, array in arrays.items() if array.ndim}
            self._data[name] = filled(nest, iter(arrays.values()))
        self._length = lengths.get("reward", 0)
        if not self._length or set(lengths.values()) != {self._length}:
            raise ValueError(
                f"Every argument needs one entry for each step, but they have {lengths}."
            )
        for name in ("terminated", "truncated"):
            if name not in lengths:  # a single flag is that of the last step
                self._data[name] = np.append(np.zeros(self._length - 1, bool), self._data[name])

        self._staging = Staging(schema, min(bulk_steps(schema), self._length), batched=True)
        self._staged = range(0)
        self.rows = open_steps = 0
        newest_rows = np.zeros((schema.stack, schema.row_bytes), np.uint8)
        for staging, positions in self.chunks():
            fault, step, part, rows, open_steps = check_and_count(
                staging.steps, len(positions), newest_rows, open_steps
            )
            if fault != FINE:
                staging.refuse(fault, step, part, positions, None)
            self.rows += rows

    def chunks(self) -> Iterator[tuple[Staging, range]]:
        """The staging area, filled with each chunk of steps in turn, and their positions."""
        size = len(self._staging.steps.reward)
        leaves, structure = pytree.tree_flatten(self._data)
        for start in range(0, self._length, size):
            positions = range(start, min(start + size, self._length))
            if positions != self._staged:  # a short episode is still there from the first pass
                parts = [leaf[start : positions.stop] if leaf.ndim else leaf for leaf in leaves]
                chunk = pytree.tree_unflatten(parts, structure)
                step: list[Any] = [*(chunk.pop(name) for name in _ARGUMENTS), chunk]
                self._staging.fill(positions, *step)
                self._staged = positions
            yield self._staging, positions
