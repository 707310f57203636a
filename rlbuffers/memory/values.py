"""Turns what a caller passes into an array of a field's stored type, or says why it cannot."""

import contextlib
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch

from rlbuffers.memory.field import NUMPY_TYPES, Field, type_name

_SCALARS = (float, bool, np.floating, np.bool_, np.int64)
_DLPACK_CPU = 1


def as_array(value: Any, name: str, exact: bool = False) -> np.ndarray:
    """`value` as a host array of real numbers; a view where that is possible.

    With `exact`, Python integers are never rounded, at the price of an object array.
    """
    if is_foreign(value):
        value = torch.from_dlpack(value)
    if isinstance(value, torch.Tensor):
        if value.dtype == torch.bfloat16:
            value = value.float()
        array = (_fetched(value) if value.is_cuda else value).numpy(force=True)
    elif isinstance(value, list | tuple) and value and not isinstance(value[0], int | float):
        items = [as_array(item, name, exact) for item in value]
        shapes = {item.shape for item in items}
        if len(shapes) > 1:
            raise ValueError(f"{name} has items of different shapes: {sorted(shapes)}.")
        mixed = exact and len({item.dtype for item in items}) > 1
        array = np.stack(items, dtype=object if mixed else None)
    else:
        try:
            array = np.asarray(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(f"{name} is not an array of numbers: {error}") from None
        if exact and array.dtype.kind == "f" and isinstance(value, list | tuple):
            array = np.array(value, dtype=object)
    kind = array.dtype.kind
    if kind not in "biuf" and not (kind == "O" and all(map(_is_number, array.flat))):
        raise ValueError(f"{name} must hold real numbers, but is {_brief(value)}.")
    return array


def is_foreign(value: Any) -> bool:
    """Whether it is another library's array that only DLPack can read, as those on a GPU are."""
    if isinstance(value, np.ndarray | torch.Tensor) or not hasattr(value, "__dlpack_device__"):
        return False
    is_for_numpy = hasattr(value, "__array__") and str(getattr(value, "dtype", "")) != "bfloat16"
    return not is_for_numpy or value.__dlpack_device__()[0] != _DLPACK_CPU


def _fetched(tensor: torch.Tensor) -> torch.Tensor:
    """A copy into new pageable memory is several times slower than one into torch's pinned cache.
    That cache is never given back, so the largest tensors stay out of it."""
    if 1 << 20 <= tensor.nbytes <= 1 << 26:
        with contextlib.suppress(RuntimeError):  # pinning may be refused
            return torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor.detach())
    return tensor


def to_stored(
    value: Any,
    field: Field,
    name: str,
    shape: tuple[int, ...],
    envs: Sequence[int] | np.ndarray | None = None,
) -> np.ndarray:
    """`value`, checked, in the field's stored type. The result may share the caller's memory.

    `shape` is what it must have. For the errors, `envs` numbers the entries of its first axis:
    an array for environments, or a range for steps.
    """
    return narrowed(checked_array(value, field, name, shape, envs), field, name, envs)


def checked_array(
    value: Any, field: Field, name: str, shape: tuple[int, ...], envs: Any = None
) -> np.ndarray:
    """The first half of `to_stored`, which refuses a shape or a type, but no value."""
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        array = value
    elif isinstance(value, _SCALARS):
        array = np.asarray(value)
    else:
        array = as_array(value, name, exact=not field.store.is_floating_point)
    if array.shape != shape:
        raise wrong_shape(name, array.shape, field, shape, envs)
    return array


def wrong_shape(name: str, given: Any, field: Field, shape: Any, envs: Any) -> ValueError:
    why = "" if envs is None else f": {field.shape} for each {_entry(envs)}"
    return ValueError(f"{name} has shape {tuple(given)}, but {shape} was expected{why}.")


def narrowed(array: np.ndarray, field: Field, name: str, envs: Any = None) -> np.ndarray:
    """The second half of `to_stored`."""
    store, stored = field.store, array
    if array.dtype != NUMPY_TYPES[store] or store == torch.bfloat16:
        stored = (_to_float if store.is_floating_point else _to_integer)(array, field, name, envs)
    if field.finite and store.is_floating_point:
        is_bits = store == torch.bfloat16
        finite = stored & 0x7F80 != 0x7F80 if is_bits else np.isfinite(stored)
        if not finite.all():
            _refuse(array, int(finite.argmin()), name, envs, "the field has finite=True.")
    return stored


def from_stored(array: np.ndarray, field: Field) -> torch.Tensor:
    """A copy of what `to_stored` returned, as a tensor of the stored type."""
    return torch.from_numpy(np.array(array, order="C")).view(field.store)


def _to_float(array: np.ndarray, field: Field, name: str, envs: Any) -> np.ndarray:
    try:
        return _round(array, field.store)
    except (FloatingPointError, OverflowError):
        limit = torch.finfo(field.store).max
    exact = array.astype(object)
    beyond = np.asarray((abs(exact) > limit) & (abs(exact) != np.inf), dtype=bool)
    if field.overflow == "clamp":
        exact[beyond] = np.where(exact[beyond] > 0, limit, -limit)
        return _round(exact, field.store)
    # Some values beyond the limit round down to it. The largest surely does not.
    worst = np.argmax(np.where(beyond, abs(exact), 0))
    wider = "float32 or bfloat16" if field.store == torch.float16 else "a wider type"
    end = "65504" if field.store == torch.float16 else f"{limit:.4g}"
    remedy = f'Store it as {wider}, or pass overflow="clamp".'
    _refuse(array, int(worst), name, envs, f"{type_name(field.store)} ends at {end}.\n{remedy}")


@np.errstate(over="raise", under="ignore", invalid="ignore")
def _round(array: np.ndarray, store: torch.dtype) -> np.ndarray:
    """Rounds to the nearest value of `store`, and raises where a finite one becomes infinite."""
    if array.dtype.kind == "O":
        array = array.astype(np.float64)
    if store != torch.bfloat16:
        return array.astype(NUMPY_TYPES[store])
    single = torch.from_numpy(array.astype(np.float32))
    half = single.bfloat16()
    if half.isinf().sum() != single.isinf().sum():
        raise FloatingPointError
    return half.view(torch.int16).numpy()


@np.errstate(invalid="ignore")
def _to_integer(array: np.ndarray, field: Field, name: str, envs: Any) -> np.ndarray:
    dtype = NUMPY_TYPES[field.store]
    if np.can_cast(array.dtype, dtype):
        return array.astype(dtype)
    low, high = (0, 1) if dtype == np.bool_ else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if array.dtype == np.float16:
        array = array.astype(np.float32)
    # `high + 1` is a power of two, so it is exact as a float, where `high` may not be.
    below, above = np.asarray(array < low, bool), np.asarray(array >= high + 1, bool)
    outside = below | above
    kind = type_name(field.store)
    if outside.any() and field.overflow != "clamp":
        remedy = 'Store it as a wider type, or pass overflow="clamp".'
        if dtype == np.bool_:
            _refuse(array, int(outside.argmax()), name, envs, "it must be 0 or 1.")
        _refuse(
            array, int(outside.argmax()), name, envs, f"{kind} holds {low} to {high}.\n{remedy}"
        )
    inside = np.where(outside, 0, array) if outside.any() else array
    if inside.dtype.kind in "fO":
        broken = np.asarray(inside % 1 != 0, bool)
        if broken.any():
            _refuse(array, int(broken.argmax()), name, envs, f"{kind} holds whole numbers only.")
    result = inside.astype(dtype)
    if inside is not array:
        result[below], result[above] = low, high
    return result


def _refuse(array: np.ndarray, position: int, name: str, envs: Any, problem: str) -> NoReturn:
    i = position * len(array) // array.size if array.ndim else 0
    raise ValueError(f"{name}{where(envs, i)} holds {array.flat[position]}, but {problem}")


def where(envs: Any, i: int) -> str:
    """Names entry `i` of the first axis, to follow a field's name."""
    return "" if envs is None else f" ({_entry(envs)} {envs[i]})"


def _entry(envs: Any) -> str:
    return "step" if isinstance(envs, range) else "environment"


def _is_number(item: Any) -> bool:
    return isinstance(item, int | float | np.integer | np.floating | np.bool_)


def _brief(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
