"""`Guards`: the Python values that a graph has baked in, checked before each replay."""

import functools
import itertools
import operator
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from rlbuffers.graphs.causes import Cause
from rlbuffers.ops.torch_internals import dict_version

_MOST_WRITES_IN_A_ROW = 8
_CONSTANTS = (bool, int, float, complex, str, bytes, np.generic, torch.dtype, torch.device)


def is_constant(value: Any) -> bool:
    """Whether the value cannot change, so that any equal one does as well."""
    kind = type(value)
    if kind is tuple or kind is torch.Size:
        return all(part is None or is_constant(part) for part in value)
    return issubclass(kind, _CONSTANTS)


def is_equal(value: Any, expected: Any) -> bool:
    """A NaN is equal to itself, and 2.0 is not equal to 2."""
    return value is expected or (type(value) is type(expected) and bool(value == expected))


class Label(NamedTuple):
    """What a message says of a guard. A mode, such as `training`, switches among a few values."""

    variable: str
    where: str
    is_mode: bool = False
    advice: str = "Keep it in a tensor and write that in place, or pass it as a tensor or an array."

    def unsettled(self) -> Cause:
        return Cause(self.where, f"reads {{}}, which keeps changing. {self.advice}", self.variable)


class Guard(NamedTuple):
    """`read` must give `expected`: the same object, or with `by_value` an equal one.

    If it reads only from some dicts, it is `within` those, and is skipped until one is written.
    """

    read: Callable[[], Any]
    expected: Any
    by_value: bool
    label: Label
    within: Sequence[dict[Any, Any]] = ()

    @classmethod
    def of(cls, read: Callable[[], Any], label: Label, within: Sequence[Any] = ()) -> "Guard":
        """A guard that holds while `read` gives the value that it gives now."""
        return cls(read, read(), True, label, within)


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
        self.dead: list[Label] = []
        self._checker: list[_Checker] = []  # one, until a death
        self._references: list[weakref.ref[Any]] = []
        kept: list[Any] = []  # so that their ids stay their own
        lists = [self._checker, kept, *holding]
        checks = []

        def watch(value: Any, label: Label) -> None:
            bury = functools.partial(_bury, self.dead, label._replace(is_mode=False), lists)
            try:
                self._references.append(weakref.ref(value, bury))
            except TypeError:
                kept.append(value)

        for guard in guards:
            if not guard.by_value:
                watch(guard.expected, guard.label)
            checks.append(guard if guard.by_value else guard._replace(expected=id(guard.expected)))
        for owner, label in owners:
            watch(owner, label)
        self._kept = kept
        self._checker.append(_Checker(checks))

    def hold(self) -> bool:
        return any(map(_Checker.hold, self._checker)) and not self.dead

    def failed(self) -> list[Label]:
        checks = [check for checker in self._checker for check in checker.checks]
        return self.dead or [check.label for check in checks if not _holds(check)]


class _Checker:
    """An update has hundreds of guards, and they are checked while the GPU waits. Most are within
    dicts that are seldom written, so it looks at those dicts' versions.

    In its `checks`, a guard that is not by value expects an id.
    """

    def __init__(self, checks: list[Guard]) -> None:
        self.checks = checks
        self._within: dict[int, list[Guard]] = {}
        for check in checks:
            for each in check.within:
                self._within.setdefault(id(each), []).append(check)
        dicts = {id(each): each for check in checks for each in check.within}.values()
        self._empty = list(filter(self._stays_empty, dicts))  # as those for hooks do
        self._dicts = list(itertools.filterfalse(self._stays_empty, dicts))
        self._versions: list[int | None] = [None] * len(self._dicts)
        self._writes: dict[int, int] = {}  # for how many calls in a row each was found written
        self._suspect: Guard | None = None  # the one that failed last, to be tried first
        self._set_always([check for check in checks if not check.within])

    def hold(self) -> bool:
        if self._suspect is not None and not _holds(self._suspect):
            return False
        self._suspect = None
        if any(self._empty) or not (self._always_hold() or self._all_hold(self._always)):
            return False
        if (versions := list(map(dict_version, self._dicts))) != self._versions:
            return self._review(versions)
        self._writes = {}
        return True

    def _review(self, versions: list[Any]) -> bool:
        states = zip(self._dicts, versions, self._versions, strict=True)
        written = [id(each) for each, new, old in states if new != old]
        if not all(self._all_hold(self._within[each]) for each in written):
            return False
        self._versions = versions
        self._writes = {each: self._writes.get(each, 0) + 1 for each in written}
        for busy in (each for each in written if self._writes[each] > _MOST_WRITES_IN_A_ROW):
            place = list(map(id, self._dicts)).index(busy)
            del self._dicts[place], self._versions[place]
            self._set_always(self._always + self._within[busy])
        return True

    def _set_always(self, checks: list[Guard]) -> None:
        self._always = checks
        self._read_same = [check.read for check in checks if not check.by_value]
        self._read_equal = [check.read for check in checks if check.by_value]
        self._ids = [check.expected for check in checks if not check.by_value]
        self._values = [check.expected for check in checks if check.by_value]
        self._types = list(map(type, self._values))

    def _always_hold(self) -> bool:
        """Checks as `_all_hold` does, without a Python call for each guard."""
        try:
            same = list(map(id, map(operator.call, self._read_same))) == self._ids
            values = list(map(operator.call, self._read_equal))
            return same and list(map(type, values)) == self._types and values == self._values
        except Exception:
            return False

    def _all_hold(self, checks: list[Guard]) -> bool:
        self._suspect = next(itertools.filterfalse(_holds, checks), None)
        return self._suspect is None

    def _stays_empty(self, mapping: dict[Any, Any]) -> bool:
        if type(mapping) not in (dict, OrderedDict) or mapping:
            return False
        return any(c.by_value and c.expected in ((), 0) for c in self._within[id(mapping)])


def _holds(check: Guard) -> bool:
    try:
        value = check.read()
        if not check.by_value:
            return id(value) == check.expected
        return is_equal(value, check.expected)
    except Exception:  # a slot is gone, or holds what cannot be compared
        return False


def _bury(dead: list[Label], label: Label, lists: list[list[Any]], _: Any) -> None:
    if not dead:  # the others die of what is let go here
        dead.append(label)
        for each in lists:
            each.clear()
