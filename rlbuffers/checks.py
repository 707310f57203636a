"""Checks the numbers that users pass as settings."""

import inspect
import math
import operator
from types import FrameType
from typing import Any


def whole_number(value: Any, name: str, least: int | None = None) -> int:
    """`value` as an int. Users write 1e6 for a million, so whole floats pass."""
    try:
        number = int(value) if isinstance(value, float) else operator.index(value)
    except (TypeError, ValueError, OverflowError):
        number = None
    if number is None or number != value or isinstance(value, bool):
        raise ValueError(f"{name} must be a whole number, but is {value!r}.")
    if least is not None and number < least:
        raise ValueError(f"{name} must be at least {least}, but is {number}.")
    return number


def real_number(value: Any, name: str, least: float, most: float = math.inf) -> float:
    """`value` as a finite float within the bounds."""
    try:
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, RuntimeError):
        number = math.nan
    if not (math.isfinite(number) and least <= number <= most):
        span = f"from {least} to {most}" if math.isfinite(most) else f"of {least} or more"
        raise ValueError(f"{name} must be a number {span}, but is {value!r}.")
    return number


def stacklevel_of_user() -> int:
    """The `stacklevel` at which the caller's warning names the first line outside this package."""
    return _user_frame()[0] - 1


def line_of_user() -> str:
    """The file and line outside this package that has led to this call."""
    _, frame = _user_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _user_frame() -> tuple[int, FrameType]:
    """The first frame outside this package, and how many calls lie between it and this one."""
    depth, frame = 0, inspect.currentframe()
    assert frame is not None
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == __package__:
        depth, frame = depth + 1, frame.f_back
    return depth, frame
