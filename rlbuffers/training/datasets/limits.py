"""Holds the values of a dataset against an environment's spaces."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from rlbuffers.memory.values import as_array

PIECE_BYTES = 1 << 24  # how much of an array is in memory at a time
_ROUNDING = 0.01  # of a bound; an action that was stored as bfloat16 may be this far beyond it


class Limits(NamedTuple):
    """The values that an array may hold. NaN and infinity are never among them."""

    shape: tuple[int, ...]  # of a row
    low: Any = -np.inf
    high: Any = np.inf
    whole: bool = False
    whose: str = "it takes"


FLAGS = Limits((), 0, 1, whole=True)


def require_fit(
    steps: Mapping[str, Any],
    env_spaces: tuple[Space, Space],
    names: Mapping[str, str],
    first_row: int = 0,
) -> None:
    """`steps` has the arguments of `from_transitions`, and `names` what their source calls them.

    A wrong shape or nesting is left for the buffer to refuse.
    """
    obs_space, action_space = env_spaces
    for part, space in (("obs", obs_space), ("next_obs", obs_space), ("action", action_space)):
        for name, leaf_space, array in _leaves(space, steps[part], names.get(part, part)):
            require_within(array, _limits(leaf_space, part == "action"), name, first_row)
    reward = steps["reward"]
    require_within(reward, Limits(np.shape(reward)[1:]), names.get("reward", "reward"), first_row)


def require_within(array: Any, limits: Limits, name: str, first_row: int = 0) -> None:
    """Reads `array`, which may be in a file, a piece at a time."""
    shape, size = tuple(getattr(array, "shape", ())), math.prod(limits.shape)
    if not (shape and size) or shape[1:] not in (limits.shape, limits.shape or (1,)):
        return
    is_bounded = np.isfinite(limits.low).any() or np.isfinite(limits.high).any()
    if not is_bounded and getattr(array.dtype, "kind", "f") in "biu":
        return  # images, which can hold no NaN, need not be read
    low, high = (np.broadcast_to(each, limits.shape).ravel() for each in (limits.low, limits.high))
    lowest, highest = (low, high) if limits.whole else (_widened(low, -1), _widened(high, 1))
    rows = max(PIECE_BYTES // (8 * size), 1)
    for start in range(0, shape[0], rows):
        values = as_array(array[start : start + rows], name).reshape(-1, size)
        fine = np.isfinite(values)
        if is_bounded:
            fine &= (values >= lowest) & (values <= highest)
        if limits.whole and values.dtype.kind == "f":
            fine &= values == np.floor(values)
        if not fine.all():
            row, column = np.argwhere(~fine)[0]
            allowed = "it must be finite"
            if is_bounded:
                numbers = "whole numbers" if limits.whole else "numbers"
                allowed = f"{limits.whose} {numbers} from {low[column]!s} to {high[column]!s}"
            raise ValueError(
                f"{name} holds {values[row, column]!s} in row {first_row + start + row}, but "
                f"{allowed}. Mend the data, or check that it is from this environment."
            )


def _widened(bound: np.ndarray, direction: int) -> np.ndarray:
    margin = _ROUNDING * np.abs(np.where(np.isfinite(bound), bound, 0), dtype=np.float64)
    return bound + direction * margin


def _limits(space: Any, is_action: bool) -> Limits:
    """Environments often leave the Box that they declare for observations, so a dataset may."""
    whose = f"the environment's {'action' if is_action else 'observation'} space has"
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        count = space.n if isinstance(space, spaces.Discrete) else space.nvec
        return Limits(space.shape or (), space.start, space.start + (count - 1), True, whose)
    if isinstance(space, spaces.MultiBinary):
        return Limits(space.shape, 0, 1, True, whose)
    if is_action:
        return Limits(space.shape, space.low, space.high, space.dtype.kind != "f", whose)
    return Limits(space.shape)


def _leaves(space: Any, value: Any, name: str) -> Iterator[tuple[str, Space, Any]]:
    """Yields the parts that both the space and the value have."""
    if isinstance(space, spaces.Dict):
        for key, part in space.items():
            if isinstance(value, Mapping) and key in value:
                yield from _leaves(part, value[key], f"{name}.{key}")
    elif isinstance(space, spaces.Tuple):
        if isinstance(value, tuple | list) and len(value) == len(space):
            for number, part in enumerate(space):
                yield from _leaves(part, value[number], f"{name}.{number}")
    else:
        yield name, space, value
