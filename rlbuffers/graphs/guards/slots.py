"""`Slots`: the places outside a call that hold the Python values which it may read or write.

Looking at a slot runs none of the user's code: no property, `__getattr__` or `__getitem__`.
"""

import array
import contextvars
import ctypes
import gc
import operator
import random
import threading
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import nn

from rlbuffers.graphs.causes import is_trusted
from rlbuffers.graphs.guards.checks import Guard, Label, is_constant, is_equal
from rlbuffers.ops.torch_internals import MODULE_MEMBERS

MISSING: Any = type("Missing", (), {"__slots__": ()})()
_BYTES = (bytearray, array.array, ctypes.Array, ctypes.Structure, ctypes.c_int.__base__)
CONTAINERS = (dict, list, deque, set)

Read = Callable[[], Any]
Write = Callable[[Any], None]


@dataclass(eq=False)
class Slot:
    """`value` is what `read` gave when the call first came near it."""

    owner: Any
    key: Any
    read: Read
    write: Write | None  # None for a summary of the owner, such as its length
    value: Any
    mapping: dict[Any, Any] | None  # the dict that it reads, if it reads one
    variable: str = ""
    where: str = ""
    stored_at: str = ""
    loaded: bool = False
    guarded: bool = False  # if not, it is looked at only to see whether the call changes it

    @property
    def by_value(self) -> bool:
        return self.write is None or is_constant(self.value)

    @property
    def label(self) -> Label:
        return Label(self.variable, self.where, type(self.value) is bool)

    @property
    def safe_read(self) -> Read:
        """A read that gives `MISSING` for an empty slot, and does not raise."""
        return self.read if self.mapping is not None else partial(_try, self.read)

    def now(self) -> Any:
        return _try(self.read)

    def has_changed(self) -> bool:
        return not (is_equal if self.by_value else operator.is_)(self.now(), self.value)

    def guard(self) -> Guard:
        within = () if self.mapping is None else (self.mapping,)
        read = self.safe_read if self.value is MISSING else self.read
        return Guard(read, self.value, self.by_value, self.label, within)


def _try(read: Read) -> Any:
    try:
        return read()
    except (AttributeError, LookupError, ValueError):
        return MISSING


def is_a(value: Any, kinds: Any) -> bool:
    """`isinstance` would ask the value for its `__class__`, which may be a property."""
    return issubclass(type(value), kinds)


def is_trusted_class(kind: type) -> bool:
    is_immutable = kind.__flags__ & 1 << 8
    return bool(is_immutable) or (kind.__module__ != "builtins" and is_trusted(kind.__module__))


def attributes_of(value: Any) -> dict[str, Any] | None:
    try:
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None
    return found if is_a(found, dict) else None


def weakly(value: Any) -> Any:
    try:
        return weakref.proxy(value)
    except TypeError:
        return value


def unwrapped(value: Any) -> Any:
    """The object behind a weak proxy."""
    if not is_a(value, weakref.ProxyTypes):
        return value
    try:
        return value.__reduce_ex__.__self__
    except ReferenceError:
        return MISSING


class Slots:
    """Each place has one slot. Only those of `lasting` owners, which outlive the call, are kept."""

    def __init__(self, is_lasting: Callable[[Any], bool]) -> None:
        self._is_lasting = is_lasting
        self._slots: dict[tuple[Any, ...], Slot] = {}

    def __iter__(self) -> Iterator[Slot]:
        return iter(list(self._slots.values()))

    def __len__(self) -> int:
        return len(self._slots)

    def entry(self, owner: Any, mapping: dict[Any, Any], key: Any) -> Slot:
        """The slot of a key in a dict that is the owner, or that holds the owner's attributes."""
        read = partial(dict.get, mapping, key, MISSING)
        write = partial(mapping.__setitem__, key)
        return self._slot(owner, (id(mapping), key), read, write, mapping)

    def element(self, sequence: list[Any] | deque[Any], index: int) -> Slot:
        kind: Any = list if is_a(sequence, list) else deque
        read, write = (
            partial(kind.__getitem__, sequence, index),
            partial(kind.__setitem__, sequence, index),
        )
        return self._slot(sequence, (id(sequence), index), read, write)

    def cell(self, function: Any, cell: types.CellType) -> Slot:
        read, write = (partial(each, cell, "cell_contents") for each in (getattr, setattr))
        return self._slot(function, (id(cell), "cell_contents"), read, write)

    def member(self, owner: Any, name: str) -> Slot:
        """An attribute that is read without any effect, but not from a dict."""
        read, write = (partial(each, weakly(owner), name) for each in (getattr, setattr))
        return self._slot(owner, (id(owner), "member", name), read, write)

    def summary(self, owner: Any, what: str, read: Read, mapping: Any = None) -> Slot:
        """A slot for what `read` derives from the owner. `mapping` is the dict it reads, if any."""
        return self._slot(owner, (id(owner), "summary", what), read, None, mapping)

    def size(self, container: Any) -> Slot:
        kind: Any = next(k for k in CONTAINERS if is_a(container, k))
        mapping = container if kind is dict else None
        return self.summary(container, "size", partial(kind.__len__, container), mapping)

    def lookups(self, owner: Any, name: str) -> list[Slot]:
        """The slots that Python tries for an attribute, up to the one that it takes.

        If none has it, they end with the one that an assignment would fill.
        """
        is_class = is_a(owner, type)
        classes: list[Slot] = []
        for kind in owner.__mro__ if is_class else type(owner).__mro__:
            if (found := name in vars(kind)) or not is_trusted_class(kind):
                (mapping,) = gc.get_referents(vars(kind))  # the dict behind the read-only view
                read, write = (
                    partial(dict.get, mapping, name, MISSING),
                    partial(setattr, kind, name),
                )
                classes.append(self._slot(kind, (id(mapping), name), read, write, mapping))
            if found:
                break
        inherited = classes[-1].value if classes else MISSING
        if is_class:
            return classes if inherited is not MISSING else classes[::-1]
        if is_a(inherited, types.MemberDescriptorType) or is_a(owner, threading.local):
            return [self.member(owner, name)]
        if hasattr(type(inherited), "__set__") or (own := attributes_of(owner)) is None:
            return classes
        if inherited is MISSING and name not in own and is_a(owner, nn.Module):
            for members in (own.get(kind, {}) for kind in MODULE_MEMBERS):
                if is_a(members, dict) and name in members:
                    return [self.entry(owner, members, name)]
        slot = self.entry(owner, own, name)
        if slot.value is not MISSING:
            return [slot]
        return [slot, *classes] if inherited is not MISSING else [*classes, slot]

    def _slot(
        self,
        owner: Any,
        place: tuple[Any, ...],
        read: Read,
        write: Write | None,
        mapping: Any = None,
    ) -> Slot:
        if (slot := self._slots.get(place)) is None:
            slot = Slot(owner, place[-1], read, write, _try(read), mapping)
            if self._is_lasting(owner):
                self._slots[place] = slot
        return slot


PEEK = Slots(lambda owner: False)  # for a look that leaves no slot behind


def hidden_state(value: Any) -> Read | None:
    """A function that copies an object's contents, where those are in no slot of Python's."""
    if is_a(value, np.ndarray):
        return partial(np.ndarray.tobytes, value)
    if is_a(value, _BYTES):
        return partial(bytes, value)
    if is_a(value, set):
        return partial(set.copy, value)
    if is_a(value, contextvars.ContextVar):
        return partial(value.get, None)
    return None


def random_state(value: Any) -> Read | None:
    """A function that copies the state of a generator of Python's or NumPy's; else None."""
    if is_a(value, random.Random) and not is_a(value, random.SystemRandom):
        return partial(random.Random.getstate, value)
    if is_a(value, np.random.RandomState):
        return lambda: _frozen(value.get_state(legacy=False))
    if is_a(value, np.random.Generator):
        return lambda: _frozen(value.bit_generator.state)
    return None


def _frozen(state: Any) -> Any:
    if isinstance(state, dict):
        return tuple(map(_frozen, state.values()))
    return state.tobytes() if isinstance(state, np.ndarray) else state
