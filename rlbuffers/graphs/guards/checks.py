"""`Guards`: the Python values that a graph has baked in, checked before each replay."""

import functools
import operator
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from rlbuffers.graphs.causes import Cause

CONSTANTS = (bool, int, float, complex, str, bytes, np.generic, torch.dtype, torch.device)


def is_constant(value: Any) -> bool:
    """Whether the value cannot change, so that any equal one does as well."""
    kind = type(value)
    if kind is tuple or kind is torch.Size:
        return all(part is None or is_constant(part) for part in value)
    return issubclass(kind, CONSTANTS)


class Label(NamedTuple):
    """What a message says of a guard. A mode, such as `training`, switches among a few values."""

    variable: str
    where: str
    is_mode: bool = False
    advice: str = "Keep it in a tensor and write that in place, or pass it as a tensor or an array."

    def unsettled(self) -> Cause:
        return Cause(self.where, f"reads {{}}, which keeps changing. {self.advice}", self.variable)


class Guard(NamedTuple):
    """`read` must give `expected`: the same object, or with `by_value` an equal one."""

    read: Callable[[], Any]
    expected: Any
    by_value: bool
    label: Label

    @classmethod
    def of(cls, read: Callable[[], Any], label: Label) -> "Guard":
        """For the value that `read` gives now."""
        return cls(read, read(), True, label)


class Guards:
    """They keep no object alive that can be held weakly, and never hold again once one has died.

    `owners` are the objects that the values are read from. The lists in `holding` are emptied
    at such a death, since they may be all that keeps a dead owner's attributes in memory.
    """

    def __init__(
        self,
        guards: Iterable[Guard] = (),
        owners: Iterable[tuple[Any, Label]] = (),
        holding: Iterable[list[Any]] = (),
    ) -> None:
        guards = sorted(guards, key=lambda guard: guard.by_value)
        same = [guard for guard in guards if not guard.by_value]
        self._labels = [guard.label for guard in guards]
        self._read_same = [guard.read for guard in same]
        self._ids = [id(guard.expected) for guard in same]
        self._read_equal = [guard.read for guard in guards[len(same) :]]
        self._values = [guard.expected for guard in guards[len(same) :]]
        self._suspect: int | None = None  # the guard that failed last, to be tried first
        self.dead: list[Label] = []

        kept: list[Any] = []  # so that their ids stay their own
        lists = [self._read_same, self._read_equal, self._values, kept, *holding]
        self._kept, self._references = kept, []
        for value, label in [*((guard.expected, guard.label) for guard in same), *owners]:
            try:
                bury = functools.partial(_bury, self.dead, label._replace(is_mode=False), lists)
                self._references.append(weakref.ref(value, bury))
            except TypeError:
                kept.append(value)

    def hold(self) -> bool:
        if self._suspect is not None and not self._holds(self._suspect):
            return False
        try:
            held = (
                list(map(operator.call, self._read_equal)) == self._values
                and list(map(id, map(operator.call, self._read_same))) == self._ids
            )
        except Exception:  # a slot is gone, or holds what cannot be compared
            held = False
        if not held:
            self._suspect = next((i for i in range(len(self._labels)) if not self._holds(i)), None)
        return held and not self.dead

    def failed(self) -> list[Label]:
        return self.dead or [label for i, label in enumerate(self._labels) if not self._holds(i)]

    def _holds(self, number: int) -> bool:
        try:
            if (place := number - len(self._ids)) < 0:
                return id(self._read_same[number]()) == self._ids[number]
            return [self._read_equal[place]()] == [self._values[place]]  # a NaN is itself
        except Exception:
            return False


def _bury(dead: list[Label], label: Label, lists: list[list[Any]], _: Any) -> None:
    if not dead:  # the others die of what is let go here
        dead.append(label)
        for each in lists:
            each.clear()
