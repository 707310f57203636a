"""Gives the arrays of a file the shapes and the nesting of a buffer's fields."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rlbuffers.memory.field import Field
from rlbuffers.memory.nest import Nest

LAYOUT = "Save each array with one row for each step, episode after episode."


class FileArray:
    """An array in a file, with axes of length 1 added or removed. It is read only when sliced."""

    chunks = None  # tells `as_columns` to leave it in its file

    def __init__(self, array: Any, shape: tuple[int, ...]) -> None:
        self._array = array
        self.shape = shape
        self.dtype = array.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> np.ndarray:
        values = np.asarray(self._array[rows])
        return values.reshape(len(values), *self.shape[1:])


def fitted(value: Any, nest: Nest, name: str, steps: int) -> Any:
    """Returns `value` as a nest of `FileArray`. `name` is what the file calls it."""
    if isinstance(nest, tuple):
        raise ValueError(f"{name} is a tuple here, which no such file holds. Use a Minari dataset.")
    keys = [] if isinstance(nest, Field) else list(nest)
    given = list(value) if isinstance(value, Mapping) else []
    if set(given) != set(keys) or not (keys or hasattr(value, "shape")):
        has = f"has the parts {', '.join(given[:12])}" if given else "has no parts"
        wanted = ", ".join(f"{name}/{key}" for key in keys) or "one array"
        raise ValueError(f"{name} {has}, but the environment needs it saved as {wanted}.")
    if not isinstance(nest, Field):
        return {key: fitted(value[key], part, f"{name}/{key}", steps) for key, part in nest.items()}
    if value.dtype.kind not in "biuf":
        raise ValueError(f"{name} must be a plain array of numbers, but holds {value.dtype}.")
    shape, needed = tuple(value.shape or ()), (steps, *nest.shape)
    if shape[:1] != (steps,) or squeezed(shape[1:]) != squeezed(nest.shape):
        remedy = f"{LAYOUT} Check that it is from this environment."
        if shape[:1] > (steps,) and squeezed(shape[1:]) == squeezed(nest.shape):
            remedy = (
                f"{LAYOUT} Of an episode's T + 1 observations, [:-1] are observations and [1:] "
                f"are next_observations."
            )
        raise ValueError(f"{name} has shape {shape}, but {needed} was expected. {remedy}")
    return FileArray(value, needed)


def squeezed(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]


def arrays_in(group: Mapping[str, Any], names: list[str]) -> Iterator[tuple[str, Any]]:
    """Yields the arrays of numbers under these names, with their paths."""
    for name in names:
        try:
            value = group[name]
        except (ValueError, KeyError):  # such as pickled notes, or a link to another file
            continue
        if isinstance(value, Mapping):
            yield from ((f"{name}/{path}", each) for path, each in arrays_in(value, list(value)))
        elif getattr(value, "shape", None) and value.dtype.kind in "biuf":
            yield name, value
