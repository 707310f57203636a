"""Checks the numbers that users pass as settings."""

import math
import operator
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
