"""Nests of fields: a `Field`, or dicts and tuples of nests."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from rlbuffers.memory.field import Field

Nest: TypeAlias = "Field | Mapping[Any, Nest] | tuple[Nest, ...]"


def checked_nest(nest: Any, name: str) -> Nest:
    """A private copy of `nest`, of plain dicts and tuples."""
    if isinstance(nest, Field):
        return nest
    if isinstance(nest, Mapping) and nest:
        if not all(isinstance(key, str | int) for key in nest):
            raise ValueError(f"The keys of {name} must be strings or integers: {list(nest)}.")
        return {key: checked_nest(part, f"{name}.{key}") for key, part in nest.items()}
    if isinstance(nest, tuple | list) and nest:
        return tuple(checked_nest(part, f"{name}.{i}") for i, part in enumerate(nest))
    raise ValueError(
        f'{name} must be a Field, such as Field((4,), "float32"), or a dict or tuple of them, '
        f"but is {nest!r}."
    )


def named_fields(nest: Nest, name: str) -> list[tuple[str, Field]]:
    """The fields of a nest in order, with dotted names."""
    if isinstance(nest, Field):
        return [(name, nest)]
    parts = nest.items() if isinstance(nest, Mapping) else enumerate(nest)
    return [leaf for key, part in parts for leaf in named_fields(part, f"{name}.{key}")]


def leaf_values(nest: Nest, value: Any, name: str) -> list[Any]:
    """The parts of `value` in the order of `named_fields`. It must be nested in the same way."""
    if isinstance(nest, Field):
        return [value]
    if isinstance(nest, tuple):
        if not isinstance(value, tuple | list) or len(value) != len(nest):
            size = f" of {len(value)}" if isinstance(value, tuple | list) else ""
            raise ValueError(
                f"{name} must be a tuple of {len(nest)} parts, but is a "
                f"{type(value).__name__}{size}."
            )
        parts: Any = enumerate(nest)
    else:
        if not hasattr(value, "keys"):
            raise ValueError(
                f"{name} must be a dict with the keys {list(nest)}, but is a "
                f"{type(value).__name__}."
            )
        require_keys(list(value.keys()), nest, name)
        parts = nest.items()
    return [leaf for key, part in parts for leaf in leaf_values(part, value[key], f"{name}.{key}")]


def require_keys(given: Any, expected: Mapping[Any, Any], name: str) -> None:
    for key in given:
        if key not in expected:
            raise ValueError(f"{name} has the unknown field {key!r}. Expected: {list(expected)}.")
    for key in expected:
        if key not in given:
            raise ValueError(f"{name} lacks the field {key!r}. Expected: {list(expected)}.")


def filled(nest: Nest, leaves: Iterator[Any]) -> Any:
    """The nest with the next of `leaves` in the place of each field."""
    if isinstance(nest, Field):
        return next(leaves)
    if isinstance(nest, tuple):
        return tuple([filled(part, leaves) for part in nest])
    return {key: filled(part, leaves) for key, part in nest.items()}
