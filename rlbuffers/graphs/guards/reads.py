"""`Reads`: what one watched call has touched so far, over all its frames.

An object is *lasting* if it outlives the call: it was reached from the function, a global or a
closure, or an earlier call met it too. Only the slots of lasting objects matter.
"""

import functools
import gc
import types
import weakref
from collections.abc import Callable
from types import CodeType
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from rlbuffers.graphs.causes import Cause, is_trusted
from rlbuffers.graphs.guards.checks import Label, is_constant
from rlbuffers.graphs.guards.conditions import Number
from rlbuffers.graphs.guards.slots import (
    MISSING,
    PEEK,
    Slots,
    attributes_of,
    is_a,
    is_trusted_class,
    random_state,
    unwrapped,
)

_CACHE = type(functools.cache(len))
# They cannot be changed, and hand out the objects that they were made with.
_WRAPPERS: tuple[type, ...] = (
    *(tuple, frozenset, functools.partial, types.MethodType, types.BuiltinMethodType),
    *(property, staticmethod, classmethod, types.MappingProxyType, _CACHE),
    *(type({}.keys()), type({}.values()), type({}.items())),
)


class Reads:
    """`meet` is given each lasting tensor and optimiser, before the call can change it."""

    def __init__(self, meet: Callable[[Any], None]) -> None:
        self._meet = meet
        self._lasting: dict[int, tuple[Any, str]] = {}
        self._functions: dict[CodeType, list[types.FunctionType]] = {}
        self._inner_code: set[CodeType] = set()  # of the functions that this call may define
        self.groups: set[int] = set()  # the ids of the optimisers' parameter groups
        self.parameters: set[int] = set()  # and of those groups' lists, which optimisers guard
        self.scripts: set[int] = set()  # the ids of the TorchScript modules that are guarded
        # Not a bound method: in a circle, all that was read would live until a collection.
        self.slots = Slots(functools.partial(Reads.has_slots, weakref.proxy(self)))
        self.tests: dict[Any, tuple[Number, Label]] = {}
        self.tested_counts: set[tuple[CodeType, int | None]] = set()  # lines that test a len()
        self.others: dict[int, weakref.ref[Any]] = {}  # objects that may turn out to be lasting
        self.causes: list[Cause] = []

    def keep(self, value: Any, variable: str = "") -> None:
        """Makes a value lasting, under the name that messages are to give it."""
        value = unwrapped(value)
        if self.is_lasting(value) or value is None or value is MISSING or is_constant(value):
            return
        self._lasting[id(value)] = value, variable or type(value).__name__
        if is_a(value, Tensor | Optimizer):
            self._meet(value)
        if is_a(value, Optimizer):
            self._keep_groups(value, variable)
        elif is_a(value, types.FunctionType):
            self._functions.setdefault(value.__code__, []).append(value)
        for part in parts_of(value):
            self.keep(part, variable)

    def keep_generator(self, generator: Any, variable: str) -> None:
        """Keeps the state of a generator that code may draw from without naming it."""
        self.keep(generator, variable)
        if read := random_state(generator):
            self.slots.summary(generator, "random", read).variable = variable

    def note(self, value: Any) -> None:
        """If the value is not known to last, the next call will see whether it has."""
        if type(value).__weakrefoffset__ and not self.is_lasting(value) and not is_a(value, Tensor):
            self.others[id(value)] = weakref.ref(value)

    def is_lasting(self, value: Any) -> bool:
        return id(value) in self._lasting

    def has_slots(self, owner: Any) -> bool:
        if is_a(owner, type):
            return not is_trusted_class(owner)
        if is_a(owner, types.ModuleType):
            return not is_trusted(owner.__name__)
        return self.is_lasting(owner)

    def lasting(self, identity: int) -> tuple[Any, str]:
        """The value of this id, and its name."""
        return self._lasting[identity]

    def name_of(self, value: Any) -> str:
        return self._lasting.get(id(value), (None, type(value).__name__))[1]

    def functions_of(self, code: CodeType, variables: dict[str, Any]) -> list[Any] | None:
        """The lasting functions that a frame may belong to; None if there must be one, and it
        cannot be found. A frame shows only the values of its closure, and not the cells."""
        self._inner_code.update(part for part in code.co_consts if isinstance(part, CodeType))

        def is_running(function: Any) -> bool:
            cells = (PEEK.cell(function, cell) for cell in function.__closure__ or ())
            pairs = zip(code.co_freevars, cells, strict=True)
            return all(slot.value is variables.get(name, MISSING) for name, slot in pairs)

        functions = list(filter(is_running, self._functions.get(code, ())))
        if functions or code in self._inner_code or set(code.co_freevars) <= {"__class__"}:
            return functions
        referrers = (each for each in gc.get_referrers(code) if is_a(each, types.FunctionType))
        return list(filter(is_running, referrers)) or None

    def _keep_groups(self, optimizer: Optimizer, variable: str) -> None:
        """Their settings are noted now, since they are others for the length of a step."""
        for group in vars(optimizer).get("param_groups", ()):
            self.groups.add(id(group))
            self.parameters.add(id(group["params"]))
            self.keep(group, f"{variable}.param_groups")
            for name in group:
                self.slots.entry(group, group, name).variable = f"an optimiser's {name}"


def parts_of(value: Any) -> list[Any]:
    """What a function, a tuple or the like was made with. It lasts as long as the whole."""
    if is_a(value, types.FunctionType):
        if not is_trusted(value.__globals__.get("__name__") or ""):
            return [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        # A decorator such as no_grad holds the user's function in a cell.
        held = (part for cell in value.__closure__ or () for part in gc.get_referents(cell))
        return [part for part in held if is_a(part, (types.FunctionType, *_WRAPPERS))]
    if is_a(value, _CACHE):  # others may add to it, which changes no result that it has
        results = (
            [*part.values()] if is_a(part, dict) else [part] for part in gc.get_referents(value)
        )
        return [part for parts in results for part in parts]
    if is_a(value, _WRAPPERS):
        return [part for part in gc.get_referents(value) if not is_a(part, types.ModuleType)]
    if is_a(value, weakref.ref):
        return [weakref.ref.__call__(value)]
    wrapped = (attributes_of(value) or {}).get("__wrapped__")
    return [] if wrapped is None else [wrapped]
