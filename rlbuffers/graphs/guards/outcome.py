"""Sorts what a watched call has touched: into guards, stores that a replay repeats, and causes."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import nn

from rlbuffers.graphs.causes import Cause
from rlbuffers.graphs.guards.checks import Guard, Label
from rlbuffers.graphs.guards.slots import (
    MISSING,
    Slot,
    attributes_of,
    is_a,
    is_trusted_class,
    random_state,
    weakly,
)
from rlbuffers.graphs.guards.stores import Store, form_of, nodes_in, tensors_held
from rlbuffers.graphs.guards.watch import Watch
from rlbuffers.graphs.trace import Trace
from rlbuffers.ops.torch_internals import MODULE_CALL_READS

_COUNTS = "changes {}. Do that outside, or keep it in a tensor and write that in place."
_CHANGES = "changes {}. Return the new value, and keep it outside."
_DRAWS = "draws from {}. Draw outside and pass the result, or use torch's random functions."
_REPLACES = "reads the tensor in {}, and then replaces it. Write it in place, as with copy_()."
_STORES_GRAPH = "stores a tensor that requires grad in {}. Detach it, or use torch.no_grad()."


class Outcome(NamedTuple):
    guards: list[Guard]
    owners: list[tuple[Any, Label]]
    stores: list[Store]
    causes: list[Cause]
    replaced: set[int]  # the ids of the values that the stores took the place of, and their parts


def outcome_of(watch: Watch, trace: Trace, start: str) -> Outcome:
    """After the call. `start` is the function's own line."""
    slots = list(watch.reads.slots)
    changed = [slot for slot in slots if slot.has_changed()]
    stored = [s for s in changed if s.write and any(map(trace.is_new, tensors_held(s.now())))]
    replaced = {id(node) for slot in stored for node in nodes_in(slot.value)}
    outcome = Outcome([], [], [], [], replaced)
    slots = [slot for slot in slots if id(slot.owner) not in replaced or slot in stored]
    for slot in changed:
        if slot not in slots:
            continue
        if slot in stored:
            _sort_store(slot, trace, outcome)
        elif slot.key == "training" and is_a(slot.owner, nn.Module):
            outcome.guards.append(slot.guard())
            outcome.stores.append(Store.of(slot))
        elif where := slot.stored_at or slot.where:
            outcome.causes.append(Cause(where, _advice_on(slot), slot.variable))
        elif not watch.reads.causes:  # which would explain it, as a scheduler's step does
            outcome.causes.append(Cause(start, _advice_on(slot), slot.variable))
    outcome.guards.extend(_guards_of([s for s in slots if s.guarded and s not in changed], start))
    written = {cause.variable for cause in outcome.causes}
    outcome.causes.extend(
        c for c in watch.reads.causes if not c.variable or c.variable not in written
    )
    for number, label in [*watch.reads.tests.values(), *watch.counts.values()]:
        if not all(isinstance(source, Slot) and source.guarded for source in number.sources):
            outcome.guards.append(Guard.of(number.read, label))
            outcome.owners.extend(
                (each, label) for each in number.sources if type(each) is not Slot
            )
    owners = {id(slot.owner): (slot.owner, slot.label) for slot in slots if slot.where}
    outcome.owners.extend(owners.values())
    outcome.guards.extend(_kinds_of(owners.values()))
    return outcome


def _guards_of(slots: list[Slot], start: str) -> list[Guard]:
    """Half of the slots only say that a module has no hooks. One quick guard does for those."""
    of_calls = [s for s in slots if s.key in MODULE_CALL_READS and is_a(s.owner, nn.Module)]
    vacant = {s for s in of_calls if s.value is MISSING or (is_a(s.value, dict) and not s.value)}
    empty = {id(slot.value) for slot in vacant}
    attributes, names = [vars(slot.owner) for slot in vacant], [slot.key for slot in vacant]

    def has_hooks() -> bool:
        return any(map(dict.get, attributes, names))

    others = (slot for slot in slots if slot not in vacant and id(slot.owner) not in empty)
    return [Guard.of(has_hooks, Label("a module's hooks", start)), *map(Slot.guard, others)]


def _sort_store(slot: Slot, trace: Trace, outcome: Outcome) -> None:
    where = slot.stored_at or slot.where
    if any(map(trace.touched, tensors_held(slot.value))):
        outcome.causes.append(Cause(where, _REPLACES, slot.variable))
    # After a backward pass, the tensor's graph is gone in a plain call too.
    if not trace.freed_graph and any(tensor.requires_grad for tensor in tensors_held(slot.now())):
        outcome.causes.append(Cause(where, _STORES_GRAPH, slot.variable))
    outcome.stores.append(store := Store.of(slot))
    if slot.loaded:  # as in `if self.last is None`
        read = store.read
        label = slot.label._replace(is_mode=True)
        outcome.guards.append(Guard(lambda: form_of(read()), form_of(slot.value), True, label))


def _advice_on(slot: Slot) -> str:
    if random_state(slot.owner):
        return _DRAWS
    return _COUNTS if slot.write and slot.by_value and slot.value is not MISSING else _CHANGES


def _kinds_of(owners: Iterable[tuple[Any, Label]]) -> Iterable[Guard]:
    """An object can be given another class, as by `replace_layers`, or other attributes at once."""
    for owner, label in owners:
        own, is_users = attributes_of(owner), not is_trusted_class(type(owner))
        if own is not None and (is_users or is_a(owner, nn.Module)):
            read = functools.partial(getattr, weakly(owner))
            yield Guard(functools.partial(read, "__class__"), owner.__class__, False, label)
            if is_users:
                yield Guard(functools.partial(read, "__dict__"), own, False, label)
