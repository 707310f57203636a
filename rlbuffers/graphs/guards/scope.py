"""`Scope`: follows the expressions of one running frame to the slots that they touch."""

import functools
import operator
import sys
import types
from collections import deque
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.jit import ScriptModule

from rlbuffers.graphs.causes import Cause, at, is_trusted, is_users, locate, module_of
from rlbuffers.graphs.guards.bytecode import (
    Accesses,
    Attribute,
    Constant,
    Expression,
    Import,
    Item,
    Length,
    LooseName,
    NamedAttribute,
    Operation,
    Use,
    Variable,
)
from rlbuffers.graphs.guards.checks import Label, is_constant
from rlbuffers.graphs.guards.conditions import OPERATORS, TESTS, Number, is_number
from rlbuffers.graphs.guards.reads import Reads
from rlbuffers.graphs.guards.slots import (
    CONTAINERS,
    MISSING,
    PEEK,
    Slot,
    attributes_of,
    is_a,
    random_state,
    unwrapped,
    weakly,
)
from rlbuffers.ops.torch_internals import MODULE_MEMBERS, settings_of_script

_METHODS = (types.FunctionType, staticmethod, classmethod)
_ARRAY_FORM = ("shape", "ndim", "size", "dtype")
_HIDDEN_CLOSURE = "belongs to a closure that cannot be found. Make it a method or a plain function."


class Found(NamedTuple):
    """A value, how the user would name it, and the slot that it was in."""

    value: Any
    variable: str = ""
    slot: Slot | None = None


_UNKNOWN = Found(MISSING)
_INERT = Found(None)  # not known either, but it leads to no lasting object


class Scope:
    """Made as the frame begins, so it sees each slot before the frame can change it.

    Of trusted code, only what it does with its arguments is followed. `escaping` are the values
    that the frame may do anything with, each with its line.
    """

    def __init__(self, reads: Reads, frame: FrameType, accesses: Accesses) -> None:
        self.reads = reads
        self.frame = frame
        self.any_name = accesses.any_name
        self.trusted = is_trusted(module_of(frame))
        self.loose = dict(accesses.loose)
        self.escaping: list[tuple[Found, int | None]] = []
        self.escaped: set[int] = set()  # the ids of the lasting ones that are done
        self.line: int | None = None
        self._variables = dict(frame.f_locals)
        self._cells = {} if self.trusted else self._find_cells()
        for expression, use, line in accesses.known:
            self.line = line
            self.use(self._find(expression, use), use)
        if "super" in frame.f_code.co_names and (own := self._variables.get("__class__")):
            for base in own.__mro__[1:]:
                self.use(Found(base, "super()"), "escape")
        del self._variables  # autograd looks at how many references a tensor has

    @property
    def where(self) -> str:
        return self._callers_line or at(self.frame.f_code, self.line)

    def refuse(self, text: str, variable: str = "") -> None:
        self.reads.causes.append(Cause(self.where, text, variable))

    def open(self, slot: Slot, variable: str) -> Found:
        if not slot.where:
            slot.variable = variable
            slot.where = self.where
        value = slot.now() if slot.write else slot.value
        is_shared = is_a(slot.owner, type | types.ModuleType)
        if value is slot.value and (is_shared or self.reads.is_lasting(slot.owner)):
            self.reads.keep(value, variable)  # what the call has put there itself does not last
        self.reads.note(value := unwrapped(value))
        self.any_name |= is_a(value, operator.attrgetter)
        return Found(value, variable, slot)

    def use(self, found: Found, use: Use) -> Found:
        if slot := found.slot:
            slot.guarded = True
            if use == "store":
                slot.stored_at = self.where
            else:
                slot.loaded = True
        if use == "escape":
            self.escaping.append((found, self.line))
        return found

    def guard(self, slot: Slot, variable: str) -> Found:
        return self.use(self.open(slot, variable), "identity")

    def attribute(self, found: Found, name: str) -> Found:
        owner = found.value
        slots = self.reads.slots
        variable = found.variable if name in MODULE_MEMBERS else f"{found.variable}.{name}"
        if owner is None or is_constant(owner):
            return _INERT
        if name == "__dict__":
            return self._own_attributes(found)
        if name == "__class__":
            return Found(type(owner), variable)
        if is_a(owner, ScriptModule):
            self._guard_script(found)
            if name == "training":
                return _INERT
        if not (tried := slots.lookups(owner, name)):
            self.use(found, "escape")
            return _UNKNOWN
        *passed, slot = tried
        is_descriptor = is_a(slot.owner, type) and hasattr(type(slot.value), "__get__")
        # Trusted code calls so many methods that guarding against their replacement would be slow.
        if not is_descriptor or name == "forward" or not (self.trusted or is_a(owner, Tensor)):
            for each in passed:
                self.guard(each, variable)
        if is_descriptor:
            return self._described(found, self.guard(slot, variable), name)
        has_fallback = hasattr(type(owner), "__getattr__") and not is_a(owner, nn.Module)
        if slot.value is MISSING and has_fallback:
            self.use(found, "escape")  # it may be a dict whose items are its attributes
        return self.open(slot, variable)

    def may_read_whole(self, value: Any) -> bool:
        """Trusted code may copy a config attribute by attribute, but knows its own objects."""
        if is_a(value, types.ModuleType | types.FunctionType):
            return not self.trusted and self.reads.has_slots(value)
        is_own = is_a(value, nn.Module) or type(value).__module__.startswith(("rlbuffers", "torch"))
        return not (self.trusted and is_own)

    @functools.cached_property
    def _callers_line(self) -> str | None:
        return None if is_users(self.frame) else locate(self.frame)

    def _guard_script(self, found: Found) -> None:
        """TorchScript keeps a module's attributes in C++, and reads them there."""
        reads = self.reads
        if id(found.value) not in reads.scripts:
            for part, name in settings_of_script(found.value):
                reads.keep(part, found.variable)
                reads.scripts.add(id(part))
                self.guard(reads.slots.member(part, name), f"{found.variable}.{name}")

    def _find_cells(self) -> dict[str, Slot]:
        code = self.frame.f_code
        slots = self.reads.slots
        cells = dict[str, Slot]()
        if (functions := self.reads.functions_of(code, self._variables)) is None:
            self.refuse(_HIDDEN_CLOSURE)
        is_editable = is_users(self.frame)  # as by a notebook that reloads a module
        for function in functions or ():
            self.reads.keep(function)
            for name in ("__code__", "__defaults__", "__kwdefaults__"):
                if is_editable and getattr(function, name) is not None:
                    self.guard(slots.member(function, name), f"{code.co_name}.{name}")
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                if cells.setdefault(name, slot := slots.cell(function, cell)) is not slot:
                    self.guard(slot, name)  # either function may be the one that runs
        return cells

    def _find(self, expression: Expression, use: Use = "identity") -> Found:
        match expression:
            case Constant(value):
                return Found(value, repr(value))
            case Variable(name, "global"):
                return self._global(name)
            case Variable(name, "argument" | "closure"):
                return self._local(name)
            case Attribute(Import(""), "__dict__") if not self.trusted:
                self.reads.keep(self.frame.f_globals, "globals()")
                return Found(self.frame.f_globals, "globals()")
            case Import(module) if not self.trusted:
                return Found(sys.modules.get(module), module)
            case Attribute(of, name, called):
                how: Any = "store" if use == "store" else "call" if called else "read"
                return self._member(self._value(of), LooseName(name, how))
            case NamedAttribute(of, named):
                owner = self._value(of)
                given = self._value(named).value
                if is_a(given, str):
                    return self._member(owner, LooseName(given, "look for"))
                self.any_name = True
                self.use(owner, "escape")
            case Item(of, key):
                return self._item(self._value(of), self._value(key))
            case Length(of):
                return self._length(self._value(of))
            case Operation(symbol, operands) if not self._is_guarded_test(expression):
                for operand in operands:
                    self.use(self._find(operand), "identity" if symbol == "hasattr" else "escape")
        return _UNKNOWN

    def _value(self, expression: Expression) -> Found:
        return self.use(self._find(expression), "identity")

    def _member(self, owner: Found, loose: LooseName) -> Found:
        if owner.value is not MISSING:
            return self.attribute(owner, loose.name)
        self.any_name |= loose.name == "__dict__"
        self.loose.setdefault(loose, self.line)
        return _UNKNOWN

    def _global(self, name: str) -> Found:
        namespace = self.frame.f_globals
        if self.trusted or (name not in namespace and name in self.frame.f_builtins):
            return _INERT
        self.reads.keep(namespace, "globals()")
        return self.open(self.reads.slots.entry(namespace, namespace, name), name)

    def _local(self, name: str) -> Found:
        if slot := self._cells.get(name):
            return self.open(slot, name)
        self.reads.note(value := unwrapped(self._variables.get(name, MISSING)))
        return Found(value, name if is_users(self.frame) else self.reads.name_of(value))

    def _described(self, owner: Found, descriptor: Found, name: str) -> Found:
        """What a method or a property gives. One that is written in Python has its own frame."""
        value = descriptor.value
        if is_a(value, _METHODS) or (is_a(owner.value, np.ndarray) and name in _ARRAY_FORM):
            if random_state(owner.value):
                self.use(owner, "escape")
            return _INERT
        if is_a(value, property) and _is_buffers(value.fget) and not is_a(owner.value, type):
            return self._setting(owner.value, name, descriptor.variable)
        if not is_a(value, property) and not is_a(type(value).__get__, types.FunctionType):
            self.use(owner, "escape")
        return _INERT if is_a(owner.value, Tensor) else _UNKNOWN

    def _setting(self, owner: Any, name: str, variable: str) -> Found:
        """A property of the buffer's has no effects, and only those with plain values change."""
        if is_constant(value := getattr(owner, name)):
            return self.open(self.reads.slots.member(owner, name), variable)
        if self.reads.is_lasting(owner):
            self.reads.keep(value, variable)
        return Found(value, variable)

    def _own_attributes(self, found: Found) -> Found:
        own = attributes_of(found.value)
        variable = f"vars({found.variable})"
        if own is None or not self.may_read_whole(found.value):
            return _UNKNOWN
        if self.reads.is_lasting(found.value):
            self.reads.keep(own, variable)
        return Found(own, variable)

    def _item(self, found: Found, key: Found) -> Found:
        container = found.value
        index = key.value
        slots = self.reads.slots
        if container is None or is_a(container, Tensor):
            self.use(key, "escape")
            return _INERT
        get = getattr(type(container), "__getitem__", None)
        if is_constant(index) and get is dict.__getitem__:
            return self.open(slots.entry(container, container, index), item_name(found, index))
        if type(index) is int and get in (list.__getitem__, deque.__getitem__):
            place = index
            if index < 0:
                self.use(self._length(found), "identity")
                place += PEEK.size(container).value
            return self.open(slots.element(container, place), item_name(found, index))
        self.use(found, "escape")
        self.use(key, "escape")
        return _UNKNOWN

    def _length(self, found: Found) -> Found:
        if is_a(found.value, CONTAINERS):
            return self.open(self.reads.slots.size(found.value), f"len({found.variable})")
        return _UNKNOWN  # it cannot change, or it comes from a method that is watched

    def _is_guarded_test(self, test: Operation) -> bool:
        """Guards only the outcome of a test on numbers, such as `len(buffer) < 1000`."""
        if test.symbol not in TESTS or self.trusted or (number := self._number(test)) is None:
            return False
        if number.sources:
            label = Label(number.variable, self.where, is_mode=True)
            self.reads.tests.setdefault((id(test), number.key), (number, label))
        if not all(isinstance(source, Slot) for source in number.sources):
            self.reads.tested_counts.add((self.frame.f_code, self.line))
        return True

    def _number(self, expression: Expression) -> Number | None:
        if isinstance(expression, Operation):
            operands = [self._number(operand) for operand in expression.operands]
            if expression.symbol in OPERATORS and all(operands):
                return Number.combined(expression.symbol, list(filter(None, operands)))
            return None
        if isinstance(expression, Length):
            owner, name, _ = self._value(expression.of)
            if _is_buffers(getattr(type(owner), "__len__", None)) and self.reads.is_lasting(owner):
                return Number.of(functools.partial(len, weakly(owner)), owner, f"len({name})")
        value, variable, slot = self._find(expression)
        if not is_number(value):
            return None
        if slot is None or not self.reads.has_slots(slot.owner):
            return Number.constant(value)
        slot.loaded = True
        return Number.of(slot.read, slot, variable)


def item_name(container: Found, key: Any) -> str:
    return f"{container.variable}[{key!r}]" if is_constant(key) else container.variable


def _is_buffers(function: Any) -> bool:
    return (getattr(function, "__module__", None) or "").startswith("rlbuffers.replay.")
