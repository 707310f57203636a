"""Builds objects from config nodes, checked against the annotations of their constructors.

So the signature is the schema, for a user's classes as for ours.
"""

import collections.abc
import contextlib
import dataclasses
import difflib
import functools
import inspect
import pkgutil
import types
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from rlbuffers.checks import whole_number
from rlbuffers.training.errors import UsageError


class UnknownKey(UsageError):
    key: str


def build(node: Mapping[str, Any], path: str, /, *arguments: Any, **given: Any) -> Any:
    """Calls the node's `_target_` with its other keys, and with `given`."""
    if not isinstance(node, Mapping) or "_target_" not in node:
        raise UsageError(f"{path} must name a class or function in `_target_`, but is {node!r}.")
    target = locate(node["_target_"], f"{path}._target_")
    if taken := sorted(node.keys() & given.keys()):
        raise UsageError(f"{path}.{taken[0]} is the trainer's to set. Leave it out.")
    values = checked_arguments(target, node, path) | given
    if node.get("_partial_"):
        return functools.partial(target, *arguments, **values)
    return call(target, path, *arguments, **values)


def call(target: Any, path: str, /, *arguments: Any, **values: Any) -> Any:
    try:
        with contextlib.suppress(ValueError):  # some built-ins have no signature
            inspect.signature(target).bind(*arguments, **values)
    except TypeError as error:
        raise UsageError(f"{path or 'The config'}: {target.__name__}: {error}.") from None
    return target(*arguments, **values)


def checked_arguments(target: Any, node: Mapping[str, Any], path: str) -> dict[str, Any]:
    hints, takes_any_keyword = parameters(target)
    values = {}
    for key, value in node.items():
        if key in ("_target_", "_partial_", "_convert_"):
            continue
        name = f"{path}.{key}" if path else key
        if key not in hints and not takes_any_keyword:
            raise unknown_key(name, (f"{path}.{known}".lstrip(".") for known in hints))
        values[key] = convert(value, hints.get(key, Any), name)
    return values


def parameters(target: Any) -> tuple[dict[str, Any], bool]:
    """Returns the keywords that `target` takes, with their types, and whether it takes others.

    `**options` is followed to the base class, and from a class method to the constructor.
    """
    owner = target if isinstance(target, type) else getattr(target, "__self__", None)
    chain = [] if owner is target else [target]
    if isinstance(owner, type):
        chain += [vars(base)["__init__"] for base in owner.__mro__ if "__init__" in vars(base)]
    found: dict[str, Any] = {}
    for function in chain:
        try:
            hints = get_type_hints(function)
        except (NameError, TypeError):  # annotations that exist only for a type checker
            hints = {}
        listed = inspect.signature(function).parameters.values()
        named = [p.name for p in listed if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        found = {name: hints.get(name, Any) for name in named if name != "self"} | found
        if all(p.kind != p.VAR_KEYWORD for p in listed):
            return found, False
    return found, True


def convert(value: Any, hint: Any, path: str) -> Any:
    origin, parts = get_origin(hint), get_args(hint)
    if isinstance(value, Mapping) and "_target_" in value and origin is not dict:
        return build(value, path)
    if origin in (Union, types.UnionType):
        if value is None and type(None) in parts:
            return None
        *others, last = (part for part in parts if part is not type(None))
        if isinstance(value, list) and get_origin(others[0] if others else None) is list:
            return convert(value, others[0], path)  # its error is the one that helps
        for part in others:
            with contextlib.suppress(UsageError):
                return convert(value, part, path)
        return convert(value, last, path)
    if origin is Literal:
        return _require(value in parts, value, f"one of {list(parts)}", path)
    if origin is collections.abc.Callable:
        return (
            locate(value, path)
            if isinstance(value, str)
            else _require(False, value, "a dotted name", path)
        )
    if origin in (list, collections.abc.Sequence):
        _require(isinstance(value, list), value, "a list", path)
        return [convert(item, parts[0], f"{path}[{i}]") for i, item in enumerate(value)]
    if (origin or hint) is tuple and isinstance(value, list):  # YAML has no tuples
        return tuple(value)
    if origin in (dict, Mapping) or dataclasses.is_dataclass(hint):
        _require(isinstance(value, Mapping), value, "a group of keys", path)
        return value if origin else call(hint, path, **checked_arguments(hint, value, path))
    if hint is int:
        try:
            return whole_number(value, path)
        except ValueError as error:
            raise UsageError(str(error)) from None
    if hint is float:
        return float(_require(type(value) in (int, float), value, "a number", path))
    if hint in (bool, str):
        return _require(
            type(value) is hint, value, "text" if hint is str else "true or false", path
        )
    return value


def locate(name: Any, path: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise UsageError(
            f"{path} is {name!r}, which cannot be imported ({error}). Check the name, and that "
            f"its module is installed or on PYTHONPATH."
        ) from None


def unknown_key(name: str, known: Iterable[str]) -> UsageError:
    close = difflib.get_close_matches(name, sorted(set(known)), n=2, cutoff=0.8)
    remedy = f"Did you mean {' or '.join(close)}?" if close else "--help lists them all."
    error = UnknownKey(f"{name} is not a setting. {remedy}")
    error.key = name
    return error


def _require(condition: bool, value: Any, expected: str, path: str) -> Any:
    if not condition:
        raise UsageError(f"{path} must be {expected}, but is {value!r}.")
    return value
