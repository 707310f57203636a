"""`Reads`: follows the accesses of each running frame to the slots that they touch.

An object is *lasting* if it outlives the call: it was reached from the function, a global or a
closure, or an earlier call met it too. Only the slots of lasting objects matter.
"""

import functools
import gc
import io
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import CodeType, FrameType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.optim import Optimizer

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
    Operation,
    Use,
    Variable,
)
from rlbuffers.graphs.guards.checks import Label, is_constant
from rlbuffers.graphs.guards.conditions import OPERATORS, TESTS, Number, is_number
from rlbuffers.graphs.guards.slots import (
    MISSING,
    MOST_BYTES,
    MOST_ITEMS,
    Slot,
    Slots,
    attributes_of,
    hidden_state,
    is_a,
    is_trusted_class,
    random_state,
    weakly,
)
from rlbuffers.ops.torch_internals import MODULE_MEMBERS, hooks_of_tensor

_SEQUENCES = (list, deque)
_WRAPPERS = (  # they cannot be changed, and hand out the objects that they were made with
    *(tuple, frozenset, functools.partial, types.MethodType, types.BuiltinMethodType),
    *(property, staticmethod, classmethod, types.MappingProxyType, type(functools.cache(len))),
    *(type({}.keys()), type({}.values()), type({}.items())),
)
_METHODS = (types.FunctionType, staticmethod, classmethod)
_ARRAY_FORM = ("shape", "ndim", "size", "dtype")
_TOO_LARGE = "reads {}, which is too large to check at each call. Keep it in a tensor."
_ITERATES = "takes from the iterator {}. Do that outside, and pass what it gives."
_HIDDEN_CLOSURE = "belongs to a closure that cannot be found. Make it a method or a plain function."


class Found(NamedTuple):
    """A value, how the user would name it, and the slot that it was in."""

    value: Any
    variable: str = ""
    slot: Slot | None = None


_UNKNOWN = Found(MISSING)
_INERT = Found(None)  # not known either, but it leads to no lasting object
_PEEK = Slots(lambda owner: False)  # for a look that leaves no slot behind


@dataclass
class Scope:
    """One running frame. Of trusted code, only what it does with its arguments is followed."""

    frame: FrameType
    accesses: Accesses
    variables: dict[str, Any]
    trusted: bool
    cells: dict[str, Slot] = field(default_factory=dict)
    loose: dict[LooseName, int | None] = field(default_factory=dict)
    escaping: list[tuple[Found, int | None]] = field(default_factory=list)
    escaped: set[int] = field(default_factory=set)
    line: int | None = None

    @functools.cached_property
    def _caller(self) -> str | None:
        return None if is_users(self.frame) else locate(self.frame)

    @property
    def where(self) -> str:
        return self._caller or at(self.frame.f_code, self.line)


class Reads:
    """`meet` is given each lasting tensor and optimiser, before the frame can change it."""

    def __init__(self, meet: Callable[[Any], None]) -> None:
        self._meet = meet
        self._lasting: dict[int, tuple[Any, str]] = {}
        self._functions: dict[CodeType, list[types.FunctionType]] = {}
        self._inner_code: set[CodeType] = set()  # of the functions that this call may define
        self._groups: set[int] = set()  # the optimisers' parameter groups
        self.slots = Slots(self._has_slots)
        self.tests: dict[Any, tuple[Number, Label]] = {}
        self.counted_in_tests: set[tuple[CodeType, int | None]] = set()
        self.others: dict[int, weakref.ref[Any]] = {}  # objects that may turn out to be lasting
        self.causes: list[Cause] = []

    def keep(self, value: Any, variable: str = "") -> None:
        """Makes a value lasting."""
        value = _unwrapped(value)
        if id(value) in self._lasting or value is None or value is MISSING or is_constant(value):
            return
        self._lasting[id(value)] = value, variable or type(value).__name__
        if is_a(value, Tensor | Optimizer):
            self._meet(value)
        if is_a(value, Optimizer):
            self._keep_groups(value, variable)
        elif is_a(value, types.FunctionType):
            self._functions.setdefault(value.__code__, []).append(value)
        for part in _parts_of(value):
            self.keep(part, variable)

    def watch_generator(self, generator: Any, variable: str) -> None:
        self.keep(generator, variable)
        if read := random_state(generator):
            self.slots.summary(generator, "random", read).variable = variable

    def is_lasting(self, value: Any) -> bool:
        return id(value) in self._lasting

    def name_of(self, value: Any) -> str:
        return self._lasting.get(id(value), (None, type(value).__name__))[1]

    def enter(self, frame: FrameType, accesses: Accesses) -> Scope:
        scope = Scope(frame, accesses, dict(frame.f_locals), is_trusted(module_of(frame)))
        scope.loose.update(accesses.loose)
        if not scope.trusted:
            self._find_function(scope)
        for expression, use, line in accesses.known:
            scope.line = line
            self._use(scope, self._find(scope, expression), use)
        seen: dict[int, Any] = {}
        for found, line in list(scope.escaping):  # now that all the loose names are known
            scope.line = line
            self._escape(scope, found, accesses.any_name, seen)
        scope.escaping.clear()
        scope.variables.clear()
        return scope

    def escape(self, scope: Scope, found: Found) -> None:
        """The frame may read all that is in the value, and its attributes of the loose names."""
        self._escape(scope, found, scope.accesses.any_name, {})

    def _escape(self, scope: Scope, found: Found, any_name: bool, seen: dict[int, Any]) -> None:
        """Other objects than lasting ones are not held for long: autograd counts references."""
        value = _unwrapped(found.value)
        if value is None or value is MISSING or is_constant(value):
            return
        found = Found(value, found.variable)
        if id(value) in scope.escaped or id(value) in seen:
            return
        seen[id(value)] = value
        if self.is_lasting(value):
            scope.escaped.add(id(value))
        if is_a(value, Tensor):
            for hooks in hooks_of_tensor(value) if self.is_lasting(value) else ():
                self.keep(hooks)
                self.escape(scope, Found(hooks, f"the hooks of {found.variable}"))
            return
        self._note_other(value)
        for part in self._contents(scope, found):
            self._escape(scope, part, any_name, seen)
        for part in self._loose_attributes(scope, found, any_name):
            self._escape(scope, part, False, seen)

    # Expressions

    def _find(self, scope: Scope, expression: Expression) -> Found:
        match expression:
            case Constant(value):
                return Found(value, repr(value))
            case Variable():
                return self._variable(scope, expression)
            case Import(module) if not scope.trusted:
                return Found(sys.modules.get(module), module)
            case Attribute(of, name, called):
                if (owner := self._value(scope, of)).value is not MISSING:
                    return self._attribute(scope, owner, name)
                scope.loose.setdefault(LooseName(name, "call" if called else "read"), scope.line)
            case Item(of, key):
                return self._item(scope, self._value(scope, of), self._value(scope, key))
            case Length(of):
                return self._length(scope, self._value(scope, of))
            case Operation(symbol, operands) if symbol not in TESTS or not self._test(
                scope, expression
            ):
                for operand in operands:
                    use: Use = "identity" if symbol == "hasattr" else "escape"
                    self._use(scope, self._find(scope, operand), use)
        return _UNKNOWN

    def _value(self, scope: Scope, expression: Expression) -> Found:
        self._use(scope, found := self._find(scope, expression), "identity")
        return found

    def _use(self, scope: Scope, found: Found, use: Use) -> None:
        if slot := found.slot:
            slot.guarded = True
            if use == "store":
                slot.stored_at = scope.where
            else:
                slot.loaded = True
        if use == "escape":
            scope.escaping.append((found, scope.line))

    def _variable(self, scope: Scope, variable: Variable) -> Found:
        name = variable.name
        if variable.scope == "global":
            if scope.trusted:
                return _INERT
            namespace = scope.frame.f_globals
            if name not in namespace and name in scope.frame.f_builtins:
                return _INERT
            self._lasting.setdefault(id(namespace), (namespace, "globals()"))
            return self._open(scope, self.slots.entry(namespace, namespace, name), name)
        if slot := scope.cells.get(name):
            return self._open(scope, slot, name)
        self._note_other(value := _unwrapped(scope.variables.get(name, MISSING)))
        return Found(value, name if is_users(scope.frame) else self.name_of(value))

    def _attribute(self, scope: Scope, found: Found, name: str) -> Found:
        owner, variable = found.value, _member_name(found.variable, name)
        if owner is None or is_constant(owner):
            return _INERT
        if name == "__dict__":
            return self._own_attributes(scope, found)
        if name == "__class__":
            return Found(type(owner), variable)
        if name == "training" and is_a(owner, ScriptModule):
            return self._open(scope, self.slots.member(owner, name), variable)
        if not (slots := self.slots.lookups(owner, name)):
            self._use(scope, found, "escape")
            return _UNKNOWN
        *passed, slot = slots
        is_descriptor = is_a(slot.owner, type) and hasattr(type(slot.value), "__get__")
        # Trusted code calls so many methods that guarding against their replacement would be slow.
        if not is_descriptor or name == "forward" or not (scope.trusted or is_a(owner, Tensor)):
            for each in passed:
                self._guard(scope, each, variable)
        if is_descriptor:
            return self._described(scope, found, self._guard(scope, slot, variable), name)
        if (
            slot.value is MISSING
            and hasattr(type(owner), "__getattr__")
            and not is_a(owner, nn.Module)
        ):
            self._use(scope, found, "escape")  # it may be a dict whose items are its attributes
        return self._open(scope, slot, variable)

    def _described(self, scope: Scope, owner: Found, descriptor: Found, name: str) -> Found:
        """What a method or a property gives. One that is written in Python has its own frame."""
        value, kind = descriptor.value, type(descriptor.value)
        if is_a(value, _METHODS) or (is_a(owner.value, np.ndarray) and name in _ARRAY_FORM):
            if random_state(owner.value):
                self._use(scope, owner, "escape")
            return _INERT
        if is_a(value, property) and _is_buffers(value.fget) and not is_a(owner.value, type):
            return self._setting(scope, owner.value, name, descriptor.variable)
        if not is_a(value, property) and not is_a(kind.__get__, types.FunctionType):
            self._use(scope, owner, "escape")
        return _INERT if is_a(owner.value, Tensor) else _UNKNOWN

    def _setting(self, scope: Scope, owner: Any, name: str, variable: str) -> Found:
        """A property of the buffer's has no effects, and only those with plain values change."""
        if is_constant(value := getattr(owner, name)):
            return self._open(scope, self.slots.member(owner, name), variable)
        if self.is_lasting(owner):
            self.keep(value, variable)
        return Found(value, variable)

    def _own_attributes(self, scope: Scope, found: Found) -> Found:
        if (own := attributes_of(found.value)) is None or not self._is_read_whole(
            scope, found.value
        ):
            return _UNKNOWN
        if self.is_lasting(found.value):
            self.keep(own, f"vars({found.variable})")
        return Found(own, f"vars({found.variable})")

    def _item(self, scope: Scope, found: Found, key: Found) -> Found:
        container, index = found.value, key.value
        if container is None or is_a(container, Tensor):
            self._use(scope, key, "escape")
            return _INERT
        get = getattr(type(container), "__getitem__", None)
        variable = f"{found.variable}[{index!r}]" if is_constant(index) else ""
        if variable and get is dict.__getitem__:
            return self._open(scope, self.slots.entry(container, container, index), variable)
        if type(index) is int and get in (list.__getitem__, deque.__getitem__):
            if index < 0:
                self._use(scope, self._length(scope, found), "identity")
                index += len(container)
            return self._open(scope, self.slots.element(container, index), variable)
        self._use(scope, found, "escape")
        self._use(scope, key, "escape")
        return _UNKNOWN

    def _length(self, scope: Scope, found: Found) -> Found:
        if is_a(found.value, (dict, set, *_SEQUENCES)):
            return self._open(scope, self.slots.size(found.value), f"len({found.variable})")
        return _UNKNOWN  # it cannot change, or it comes from a method that is watched

    def _open(self, scope: Scope, slot: Slot, variable: str) -> Found:
        if not slot.where:
            slot.variable, slot.where = variable, scope.where
        value = slot.now() if slot.write else slot.value
        is_shared = is_a(slot.owner, type | types.ModuleType)
        if value is slot.value and (is_shared or self.is_lasting(slot.owner)):
            self.keep(value, variable)  # what the call has put there itself does not last
        self._note_other(value := _unwrapped(value))
        return Found(value, variable, slot)

    # Conditions

    def _test(self, scope: Scope, test: Operation) -> bool:
        """Guards only the outcome of a test on numbers, such as `len(buffer) < 1000`."""
        if scope.trusted or (number := self._number(scope, test)) is None:
            return False
        if number.sources:
            label = Label(number.variable, scope.where, is_mode=True)
            self.tests.setdefault((id(test), number.key), (number, label))
        if any(not isinstance(source, Slot) for source in number.sources):
            self.counted_in_tests.add((scope.frame.f_code, scope.line))
        return True

    def _number(self, scope: Scope, expression: Expression) -> Number | None:
        if isinstance(expression, Operation):
            operands = [self._number(scope, operand) for operand in expression.operands]
            if expression.symbol in OPERATORS and all(operands):
                return Number.combined(expression.symbol, list(filter(None, operands)))
            return None
        if isinstance(expression, Length):
            owner = self._value(scope, expression.of)
            if _is_buffers(getattr(type(owner.value), "__len__", None)) and self.is_lasting(
                owner.value
            ):
                return Number.of(
                    functools.partial(len, weakly(owner.value)),
                    owner.value,
                    f"len({owner.variable})",
                )
        value, variable, slot = self._find(scope, expression)
        if not is_number(value):
            return None
        if slot is None or not self._has_slots(slot.owner):
            return Number.constant(value)
        slot.loaded = True
        return Number.of(slot.read, slot, variable)

    # What escapes

    def _contents(self, scope: Scope, found: Found) -> Iterable[Found]:
        value, variable = found.value, found.variable
        lasting = self.is_lasting(value)
        if lasting and (read := random_state(value)):
            self._open(scope, self.slots.summary(value, "random", read), variable)
        elif is_a(value, (dict, set, *_SEQUENCES)) and len(value) > MOST_ITEMS:
            self._open(scope, self.slots.size(value), variable)
            self._refuse_if(lasting, scope, _TOO_LARGE, variable)
        elif is_a(value, np.ndarray) and value.nbytes > MOST_BYTES:
            self._refuse_if(lasting, scope, _TOO_LARGE, variable)
        elif is_a(value, dict):
            return self._entries(scope, value, value, variable)
        elif is_a(value, _SEQUENCES):
            self._guard(scope, size := self.slots.size(value), variable)
            elements = (self.slots.element(value, i) for i in range(size.now()))
            return [self._guard(scope, slot, f"{variable}[{slot.key}]") for slot in elements]
        elif lasting and (read := hidden_state(value)):
            self._guard(scope, self.slots.summary(value, "contents", read), variable)
            holds_objects = is_a(value, set) or (is_a(value, np.ndarray) and value.dtype.hasobject)
            for part in (
                parts := list(value.flat if is_a(value, np.ndarray) else value)
                if holds_objects
                else []
            ):
                self.keep(part, variable)
            return [Found(part, variable) for part in parts]
        elif _is_opaque_iterator(value):
            self._refuse_if(lasting, scope, _ITERATES, variable)
            if not lasting and not is_a(value, types.GeneratorType):
                return [Found(part, self.name_of(part)) for part in gc.get_referents(value)]
        return [
            Found(part, variable) for part in _parts_of(value) if not is_a(part, types.FunctionType)
        ]

    def _entries(
        self, scope: Scope, owner: Any, mapping: dict[Any, Any], variable: str
    ) -> list[Found]:
        keys = functools.partial(tuple, dict.keys(mapping))
        self._guard(scope, self.slots.summary(mapping, "keys", keys), variable)
        names = list(keys())
        if id(mapping) in self._groups and "lr" not in scope.frame.f_code.co_consts:
            names = [name for name in names if name != "lr"]  # replays follow it by themselves
        slots = (self.slots.entry(owner, mapping, name) for name in names)
        return [self._guard(scope, slot, _item_name(variable, slot.key)) for slot in slots]

    def _loose_attributes(self, scope: Scope, found: Found, any_name: bool) -> list[Found]:
        value, line = found.value, scope.line
        own = attributes_of(value)
        if (own is None and is_trusted_class(type(value)) and not is_a(value, type)) or (
            is_a(value, type) and is_trusted_class(value)
        ):
            return []
        names = dict(scope.loose)
        if any_name and self._is_read_whole(scope, value):
            names |= dict.fromkeys((LooseName(name, "read") for name in _all_names(value)), line)
            if own is not None and self.is_lasting(value):
                size = self.slots.summary(value, "attributes", own.__len__)
                self._guard(scope, size, f"the attributes of {found.variable}")
        parts = []
        for (name, use), scope.line in names.items():
            *_, slot = _PEEK.lookups(value, name) or [None]
            held = slot.value if slot else MISSING
            is_read = held is not MISSING and (use != "call" or not is_constant(held))
            if name == "__dict__" or not (is_read or (use == "store" and own is not None)):
                continue
            part = self._attribute(scope, found, name)
            self._use(scope, part, "store" if use == "store" else "identity")
            parts += [part] if use != "store" else []
        scope.line = line
        return parts

    def _guard(self, scope: Scope, slot: Slot, variable: str) -> Found:
        self._use(scope, found := self._open(scope, slot, variable), "identity")
        return found

    def _is_read_whole(self, scope: Scope, value: Any) -> bool:
        """Trusted code may copy a config attribute by attribute, but knows its own objects."""
        is_own = is_a(value, nn.Module) or type(value).__module__.startswith(("rlbuffers", "torch"))
        return not is_a(value, types.ModuleType | types.FunctionType) and not (
            scope.trusted and is_own
        )

    def _refuse_if(self, condition: bool, scope: Scope, text: str, variable: str) -> None:
        if condition:
            self.causes.append(Cause(scope.where, text, variable))

    # Functions and lasting objects

    def _find_function(self, scope: Scope) -> None:
        """A frame shows only the values of its closure. The cells are its function's."""
        code = scope.frame.f_code
        self._inner_code.update(part for part in code.co_consts if isinstance(part, CodeType))

        def is_running(function: Any) -> bool:
            cells = (_PEEK.cell(function, cell) for cell in function.__closure__ or ())
            pairs = zip(code.co_freevars, cells, strict=True)
            return all(slot.value is scope.variables.get(name, MISSING) for name, slot in pairs)

        functions = list(filter(is_running, self._functions.get(code, ())))
        if not functions and set(code.co_freevars) - {"__class__"} and code not in self._inner_code:
            referrers = (each for each in gc.get_referrers(code) if is_a(each, types.FunctionType))
            functions = list(filter(is_running, referrers))
            self._refuse_if(not functions, scope, _HIDDEN_CLOSURE, "")
        for function in functions:
            self.keep(function)
            self._guard(scope, self.slots.member(function, "__code__"), code.co_name)
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                slot = self.slots.cell(function, cell)
                if scope.cells.setdefault(name, slot) is not slot:  # either function may be running
                    self._guard(scope, slot, name)

    def _keep_groups(self, optimizer: Optimizer, variable: str) -> None:
        """Their settings are noted now, since they are others for the length of a step."""
        for group in vars(optimizer).get("param_groups", ()):
            self._groups.add(id(group))
            self.keep(group, f"{variable}.param_groups")
            for name in group:
                self.slots.entry(group, group, name).variable = f"an optimiser's {name}"

    def _has_slots(self, owner: Any) -> bool:
        if is_a(owner, type):
            return not is_trusted_class(owner)
        if is_a(owner, types.ModuleType):
            return not is_trusted(owner.__name__)
        return self.is_lasting(owner)

    def _note_other(self, value: Any) -> None:
        if type(value).__weakrefoffset__ and not self.is_lasting(value) and not is_a(value, Tensor):
            self.others[id(value)] = weakref.ref(value)


def _parts_of(value: Any) -> list[Any]:
    """What a function, a tuple or the like was made with. It lasts as long as the whole."""
    if is_a(value, types.FunctionType):
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        if not is_trusted(value.__globals__.get("__name__") or ""):
            return defaults
        # A decorator such as no_grad holds the user's function in a cell.
        held = (part for cell in value.__closure__ or () for part in gc.get_referents(cell))
        return [part for part in held if is_a(part, (types.FunctionType, *_WRAPPERS))]
    if is_a(value, _WRAPPERS):
        return [part for part in gc.get_referents(value) if not is_a(part, types.ModuleType)]
    if is_a(value, weakref.ref):
        return [weakref.ref.__call__(value)]
    wrapped = (attributes_of(value) or {}).get("__wrapped__")
    return [] if wrapped is None else [wrapped]


def _unwrapped(value: Any) -> Any:
    if not is_a(value, weakref.ProxyTypes):
        return value
    try:
        return value.__reduce_ex__.__self__
    except ReferenceError:
        return MISSING


def _is_buffers(function: Any) -> bool:
    return getattr(function, "__module__", "").startswith("rlbuffers.replay.")


def _is_opaque_iterator(value: Any) -> bool:
    advance = getattr(type(value), "__next__", None)
    return is_a(advance, types.WrapperDescriptorType) and not is_a(value, io.IOBase)


def _all_names(value: Any) -> list[str]:
    own = attributes_of(value) or {}
    names = [
        *own,
        *(n for kind in type(value).__mro__ if not is_trusted_class(kind) for n in vars(kind)),
    ]
    if is_a(value, nn.Module):
        names = [name for name in names if not name.startswith("_")]
        names += [name for members in MODULE_MEMBERS for name in own.get(members, ())]
    return [name for name in names if isinstance(name, str) and not name.startswith("__")]


def _member_name(owner: str, name: str) -> str:
    return owner if name in MODULE_MEMBERS else f"{owner}.{name}"


def _item_name(container: str, key: Any) -> str:
    return f"{container}[{key!r}]" if is_constant(key) else container
