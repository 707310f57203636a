"""`Field`: the shape and types of one value."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from rlbuffers.checks import whole_number

# NumPy has no bfloat16, so on the host its bits are kept as int16.
NUMPY_TYPES: dict[torch.dtype, np.dtype] = {
    torch.bool: np.dtype(np.bool_),
    torch.uint8: np.dtype(np.uint8),
    torch.int8: np.dtype(np.int8),
    torch.int16: np.dtype(np.int16),
    torch.int32: np.dtype(np.int32),
    torch.int64: np.dtype(np.int64),
    torch.float16: np.dtype(np.float16),
    torch.bfloat16: np.dtype(np.int16),
    torch.float32: np.dtype(np.float32),
    torch.float64: np.dtype(np.float64),
}


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def as_dtype(given: Any) -> torch.dtype:
    """The torch dtype for a string, a NumPy dtype or a torch dtype."""
    if isinstance(given, torch.dtype):
        name = type_name(given)
    elif isinstance(given, str) or given is None:
        name = str(given)
    else:
        try:
            name = np.dtype(given).name
        except TypeError:
            name = repr(given)
    for dtype in NUMPY_TYPES:
        if name == type_name(dtype):
            return dtype
    known = ", ".join(map(type_name, NUMPY_TYPES))
    raise ValueError(f"{name} is not a type that a field can have. Use one of: {known}.")


def kept_as(given: Any) -> torch.dtype:
    """The field type for data of this type. Networks want no float64, and torch has no uint32."""
    name = type_name(given) if isinstance(given, torch.dtype) else np.dtype(given).name
    wider = {"float64": "float32", "uint16": "int32", "uint32": "int64", "uint64": "int64"}
    return as_dtype(wider.get(name, name))


@dataclass(frozen=True, init=False, repr=False)
class Field:
    """One value of a step or an arena.

    shape: without a batch or environment axis; `()` for a scalar.
    dtype: what the value is handed out as; a string, or a NumPy or torch dtype.
    store: a narrower type to keep and move the value in.
    overflow: "raise" or "clamp", for a value outside the range of the stored type.
    stack: axis `stack_axis` is this many equal frames, oldest first; each is stored once.
    compress: keep the frames of an observation packed, without loss.
    finite: a buffer refuses NaN and infinity.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    store: torch.dtype
    overflow: str
    stack: int
    stack_axis: int
    compress: bool = False  # which is also what a pickle without it gets
    finite: bool = False

    def __init__(
        self,
        shape: Sequence[int] | int,
        dtype: Any,
        store: Any = None,
        overflow: str = "raise",
        stack: int = 1,
        stack_axis: int = 0,
        compress: bool = False,
        *,
        finite: bool = False,
    ) -> None:
        sizes = shape if isinstance(shape, Sequence | np.ndarray) else [shape]
        shape = tuple(whole_number(size, f"each size of shape {shape}", 0) for size in sizes)
        dtype = as_dtype(dtype)
        store = dtype if store is None else as_dtype(store)
        if not holds_exactly(dtype, store):
            raise ValueError(
                f"{type_name(dtype)} cannot be stored as {type_name(store)}: store must be a "
                f"narrower type, all of whose values are {type_name(dtype)} values."
            )
        if overflow not in ("raise", "clamp"):
            raise ValueError(f'overflow must be "raise" or "clamp", but is {overflow!r}.')
        stack = whole_number(stack, "stack", 1)
        axis = whole_number(stack_axis, "stack_axis")
        if stack > 1 and not -len(shape) <= axis < len(shape):
            raise ValueError(f"shape {shape} has no axis {axis} to hold a stack of {stack} frames.")
        axis = axis % len(shape) if stack > 1 else 0
        if stack > 1 and shape[axis] % stack:
            raise ValueError(
                f"axis {axis} of shape {shape} is not {stack} equal frames. The shape is that of "
                f"the whole stack, as the environment gives it."
            )
        for name, switch in (("compress", compress), ("finite", finite)):
            if not isinstance(switch, bool | np.bool_):
                raise ValueError(f"{name} must be True or False, but is {switch!r}.")
            self.__dict__[name] = bool(switch)
        self.__dict__.update(shape=shape, dtype=dtype, store=store, overflow=overflow)
        self.__dict__.update(stack=stack, stack_axis=axis)

    def __repr__(self) -> str:
        parts = [str(self.shape), repr(type_name(self.dtype))]
        if self.store != self.dtype:
            parts.append(f"store={type_name(self.store)!r}")
        if self.overflow != "raise":
            parts.append(f"overflow={self.overflow!r}")
        if self.stack > 1:
            parts.append(f"stack={self.stack}, stack_axis={self.stack_axis}")
        parts += [f"{name}=True" for name in ("compress", "finite") if getattr(self, name)]
        return f"Field({', '.join(parts)})"


def holds_exactly(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether every value of `narrow` is a value of `wide`."""
    if narrow in (wide, torch.bool):
        return True
    if narrow not in NUMPY_TYPES or narrow.itemsize >= wide.itemsize:
        return False
    return wide.is_floating_point or not narrow.is_floating_point
