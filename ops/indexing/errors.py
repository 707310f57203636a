"""What a bad index is reported as."""

import functools
from typing import Any, Literal, NamedTuple

from rlbuffers.ops import faults

OnBadIndex = Literal["raise", "warn", "zero"]


class BadIndexError(IndexError):
    """An index was outside `range(size)`.

    `name` is the layer's or the call's, and `position` is where `index` stood in its tensor.
    """

    def __init__(
        self, name: str, index: int, position: tuple[int, ...], size: int, *, advice: str = ""
    ) -> None:
        valid = f"the valid range is 0 to {size - 1}" if size else "the dimension is empty"
        super().__init__(
            f"{name} got index {index} at position {list(position)}, but {valid}. {advice}".strip()
        )
        self.name = name
        self.index = index
        self.position = position
        self.size = size

    def __reduce__(self) -> tuple[Any, ...]:
        state = {**self.__dict__, "args": self.args}
        return type(self), (self.name, self.index, self.position, self.size), state


class Caller(NamedTuple):
    """Who is indexing, and what it wants done about a bad index."""

    name: str
    on_bad_index: str
    is_table: bool = False


def check_policy(name: str, on_bad_index: str) -> None:
    if on_bad_index not in ("raise", "warn", "zero"):
        raise ValueError(
            f'{name}: on_bad_index must be "raise", "warn" or "zero", not {on_bad_index!r}.'
        )


@functools.cache
def site_of(caller: Caller, inner_shape: tuple[int, ...] | None) -> faults.Site:
    """The site for indices of shape [any, *inner_shape]; None stands for a scalar index."""

    def describe(flat: int, index: int, size: int) -> BadIndexError:
        position: tuple[int, ...] = ()
        if inner_shape is not None:
            for length in reversed(inner_shape):
                flat, last = divmod(flat, length)
                position = (last, *position)
            position = (flat, *position)
        advice = ""
        if index < 0:
            advice = "Negative indices do not count from the end."
        elif caller.is_table:
            advice = f"To hold this id, the table needs {index + 1} rows."
        return BadIndexError(caller.name, index, position, size, advice=advice)

    return faults.register(describe, warn=caller.on_bad_index == "warn")
