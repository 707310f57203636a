"""Values that a frame may do anything with, as by looping over one or passing it on.

All that such a value contains is guarded, and so are its attributes of the frame's loose names.
"""

import contextvars
import functools
import gc
import io
import types
from collections import OrderedDict, deque
from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor, nn

from rlbuffers.graphs.guards.bytecode import LooseName
from rlbuffers.graphs.guards.checks import is_constant
from rlbuffers.graphs.guards.reads import parts_of
from rlbuffers.graphs.guards.scope import Found, Scope, item_name
from rlbuffers.graphs.guards.slots import (
    CONTAINERS,
    MISSING,
    PEEK,
    attributes_of,
    hidden_state,
    is_a,
    is_trusted_class,
    random_state,
    unwrapped,
)
from rlbuffers.ops.torch_internals import MODULE_MEMBERS, hooks_of_tensor

MOST_ITEMS = 1000
MOST_BYTES = 1 << 16

# torch's bookkeeping, and the note that our convolution keeps for explain()
_OF_MODULES = (frozenset(vars(nn.Module())) | {"_ran"}) - {"training"}
_TOO_LARGE = "reads {}, which is too large to check at each call. Use it outside, or a tensor."
_ITERATES = "takes from the iterator {}. Do that outside, and pass what it gives."


def follow_escapes(scope: Scope) -> None:
    """Empties `scope.escaping`. Only lasting objects are held for longer than this call."""
    seen: dict[int, Any] = {}
    for found, line in list(scope.escaping):
        scope.line = line
        _escape(scope, found, scope.any_name, seen)
    scope.escaping.clear()


def _escape(scope: Scope, found: Found, any_name: bool, seen: dict[int, Any]) -> None:
    value = unwrapped(found.value)
    if value is None or value is MISSING or is_constant(value):
        return
    if id(value) in scope.escaped or id(value) in seen:
        return
    seen[id(value)] = value
    if scope.reads.is_lasting(value):
        scope.escaped.add(id(value))
    elif is_a(value, Tensor):
        return
    scope.reads.note(value)
    found = Found(value, found.variable)
    for part in _contents(scope, found):
        _escape(scope, part, any_name, seen)
    for part in _loose_attributes(scope, found, any_name):
        _escape(scope, part, any_name and _is_only_data(part.value), seen)


def _contents(scope: Scope, found: Found) -> Iterable[Found]:
    value, variable, _ = found
    slots = scope.reads.slots
    is_lasting = scope.reads.is_lasting(value)
    if is_lasting and (read := random_state(value)):
        scope.open(slots.summary(value, "random", read), variable)
    elif _is_too_large(value):
        if is_a(value, CONTAINERS):  # to see an append
            scope.open(slots.size(value), variable)
        if is_lasting:
            scope.refuse(_TOO_LARGE, variable)
    elif is_a(value, dict):
        return _entries(scope, found)
    elif is_a(value, list | deque):
        scope.guard(size := slots.size(value), variable)
        elements = (slots.element(value, place) for place in range(size.now()))
        return [scope.guard(slot, item_name(found, slot.key)) for slot in elements]
    elif _is_opaque_iterator(value):
        if is_lasting:
            scope.refuse(_ITERATES, variable)
        elif not is_a(value, types.GeneratorType):  # whose frame is watched
            return [Found(part, scope.reads.name_of(part)) for part in gc.get_referents(value)]
    else:
        return _other_contents(scope, found)
    return ()


def _entries(scope: Scope, found: Found) -> list[Found]:
    mapping = found.value
    slots = scope.reads.slots
    keys = functools.partial(tuple, dict.keys(mapping))
    scope.guard(slots.summary(mapping, "keys", keys, mapping), found.variable)
    names = list(keys())
    if id(mapping) in scope.reads.groups and _wants_only_parameters(scope):
        names = [name for name in names if name != "lr"]  # replays follow a rate by themselves
    return [scope.guard(slots.entry(mapping, mapping, n), item_name(found, n)) for n in names]


def _other_contents(scope: Scope, found: Found) -> list[Found]:
    """The parts of a value that are in no slot of their own."""
    value, variable, _ = found
    reads = scope.reads
    if is_a(value, Tensor):
        parts = list(hooks_of_tensor(value))
    elif is_a(value, set):
        parts = list(set.copy(value))
    elif is_a(value, contextvars.ContextVar):
        parts = [value.get(None)]
    elif is_a(value, np.ndarray):
        parts = list(value.flat) if value.dtype.hasobject else []
    else:
        parts = [part for part in parts_of(value) if not is_a(part, types.FunctionType)]
    if reads.is_lasting(value):
        if read := hidden_state(value):
            scope.guard(reads.slots.summary(value, "contents", read), variable)
        for part in parts:
            reads.keep(part, variable)
    return [Found(part, variable) for part in parts]


def _loose_attributes(scope: Scope, found: Found, any_name: bool) -> list[Found]:
    value = found.value
    line = scope.line
    own = attributes_of(found.value)
    is_class = is_a(value, type)
    if is_trusted_class(value if is_class else type(value)) and (is_class or own is None):
        return []
    names = dict(scope.loose)
    if not own and (is_a(value, Tensor) or type(value) is OrderedDict):
        names = {loose: line for loose, line in names.items() if loose.use == "look for"}
    elif any_name and scope.may_read_whole(value):
        names |= dict.fromkeys((LooseName(name, "read") for name in _all_names(value)), line)
        if own is not None and scope.reads.is_lasting(value):
            size = scope.reads.slots.summary(value, "attributes", own.__len__, own)
            scope.guard(size, f"the attributes of {found.variable}")
    parts = []
    for (name, use), scope.line in names.items():
        tried = PEEK.lookups(value, name)
        held = tried[-1].value if tried else MISSING
        # A number cannot be what is called, so `optimizer.step()` does not read `agent.step`.
        is_read = use == "look for" or not (
            held is MISSING or (use == "call" and is_constant(held))
        )
        if use == "store" and own is not None:
            scope.use(scope.attribute(found, name), "store")
        elif is_read and name != "__dict__":
            parts.append(scope.use(scope.attribute(found, name), "identity"))
    scope.line = line
    return parts


def _wants_only_parameters(scope: Scope) -> bool:
    """Whether the frame reads only the parameters of an optimiser's groups. Such code is common,
    and must not make a schedule a guard."""
    keys = _texts_in(scope.frame.f_code)
    return scope.trusted or ("params" in keys and "lr" not in keys)


def _texts_in(code: types.CodeType) -> set[str]:
    inner = (_texts_in(part) for part in code.co_consts if isinstance(part, types.CodeType))
    return {part for part in code.co_consts if isinstance(part, str)}.union(*inner)


def _is_only_data(value: Any) -> bool:
    """Whether it is only data, as a part of a nested config is."""
    public = (each for each in dir(type(value)) if not each.startswith("_"))
    return not any(callable(getattr(type(value), name, None)) for name in public)


def _is_too_large(value: Any) -> bool:
    if is_a(value, CONTAINERS):
        return PEEK.size(value).value > MOST_ITEMS
    return is_a(value, np.ndarray) and value.nbytes > MOST_BYTES


def _is_opaque_iterator(value: Any) -> bool:
    advance = getattr(type(value), "__next__", None)
    return is_a(advance, types.WrapperDescriptorType) and not is_a(value, io.IOBase)


def _all_names(value: Any) -> list[str]:
    own = attributes_of(value) or {}
    classes = value.__mro__ if is_a(value, type) else type(value).__mro__
    names = [*own, *(name for kind in classes if not is_trusted_class(kind) for name in vars(kind))]
    if is_a(value, nn.Module):
        names = [name for name in names if name not in _OF_MODULES]
        names += [name for members in MODULE_MEMBERS for name in own.get(members, ())]
    return [name for name in names if isinstance(name, str) and not name.startswith("__")]
