"""Takes the leaves out of a user's containers, and puts others in their places.

Dicts, lists, tuples, their subclasses, dataclasses and registered pytrees are entered. torch's own
pytree functions take several times as long, and leave dataclasses and subclasses whole.
"""

import copy
import dataclasses
import operator
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from rlbuffers.ops.torch_internals import pytree

_LEAVES = {Tensor, int, float, bool, str, type(None)}


def flatten(nest: Any, leaves: list[Any], structure: list[Any]) -> None:
    """Appends the leaves in order, and values that are equal only for nests of the same form."""
    kind = type(nest)
    if kind is dict:
        names, parts = tuple(nest), nest.values()
    elif kind is tuple or kind is list:
        names, parts = len(nest), nest  # type: ignore[assignment]
    elif opened := _open(nest):
        names, parts, _ = opened
    else:
        return leaves.append(nest)
    start = len(leaves)
    for part in parts:
        if type(part) in _LEAVES:
            leaves.append(part)
        else:
            flatten(part, leaves, structure)
    structure.append((kind, names, start, len(leaves)))


def leaves_of(nest: Any) -> list[Any]:
    leaves: list[Any] = []
    flatten(nest, leaves, [])
    return leaves


def refill(nest: Any, leaves: Iterator[Any]) -> Any:
    """A nest like this one, with the next of `leaves` in the place of each leaf."""
    kind = type(nest)
    if kind is dict:
        return {
            name: next(leaves) if type(part) in _LEAVES else refill(part, leaves)
            for name, part in nest.items()
        }
    if kind is tuple or kind is list:
        return kind([next(leaves) if type(p) in _LEAVES else refill(p, leaves) for p in nest])
    if not (opened := _open(nest)):
        return next(leaves)
    parts = refill(opened.parts, leaves)
    # Not every class can be built from its parts, so one that holds nothing new is kept.
    same = all(map(operator.is_, leaves_of(parts), leaves_of(opened.parts)))
    return nest if same else opened.rebuild(parts)


def nodes_of(nest: Any) -> list[Any]:
    """Every container and leaf, in an order that `refill` keeps."""
    opened = _open(nest)
    return [nest, *(node for part in (opened.parts if opened else ()) for node in nodes_of(part))]


def contents(node: Any) -> list[tuple[Any, Any]] | None:
    """The names and parts of a container that can be changed in place; else None."""
    if isinstance(node, list | dict | UserDict):
        return list(enumerate(node) if isinstance(node, list) else node.items())
    return list(vars(node).items()) if hasattr(node, "__dict__") and _open(node) else None


def set_contents(node: Any, items: list[tuple[Any, Any]]) -> None:
    if isinstance(node, list):
        node[:] = [part for _, part in items]
        return
    mapping = node if isinstance(node, dict | UserDict) else vars(node)
    mapping.clear()
    for name, part in items:
        mapping[name] = part


class _Opened(NamedTuple):
    names: Any
    parts: Any
    rebuild: Callable[[list[Any]], Any]


def _open(nest: Any) -> _Opened | None:
    kind: Any = type(nest)
    if kind in _LEAVES:
        return None
    if node := pytree.SUPPORTED_NODES.get(kind):
        parts, context = node.flatten_fn(nest)
        return _Opened(repr(context), list(parts), lambda new: node.unflatten_fn(new, context))
    if isinstance(nest, list | tuple):
        named = hasattr(kind, "_fields")
        return _Opened(len(nest), list(nest), (lambda new: kind(*new)) if named else kind)
    if dataclasses.is_dataclass(kind):
        fields = (f.name for f in dataclasses.fields(nest) if hasattr(nest, f.name))
        names = tuple(dict.fromkeys([*fields, *getattr(nest, "__dict__", ())]))
        parts = [getattr(nest, name) for name in names]
        return _Opened(names, parts, lambda new: _with_attributes(nest, names, new))
    if isinstance(nest, Mapping):
        return _Opened(tuple(nest), list(nest.values()), lambda new: _with_values(nest, new))
    return None


def _with_attributes(instance: Any, names: tuple[str, ...], values: list[Any]) -> Any:
    result = copy.copy(instance)
    for name, value in zip(names, values, strict=True):
        object.__setattr__(result, name, value)  # frozen ones too
    return result


def _with_values(mapping: Any, values: list[Any]) -> Any:
    items = dict(zip(mapping, values, strict=True))
    if not isinstance(mapping, dict | UserDict):
        return type(mapping)(items)
    result = copy.copy(mapping)
    for key, value in items.items():
        result[key] = value
    return result
