"""Sorts what a watched call has touched: into guards, stores that a replay repeats, and causes."""

import operator
import weakref
from typing import Any, NamedTuple

from torch import nn

from rlbuffers.graphs.causes import CHANGES_SETTING, Cause
from rlbuffers.graphs.guards.checks import Guard, Label
from rlbuffers.graphs.guards.slots import (
    MISSING,
    Slot,
    attributes_of,
    is_a,
    is_trusted_class,
    random_state,
)
from rlbuffers.graphs.guards.stores import Store, form_of, nodes_in, tensors_held
from rlbuffers.graphs.guards.watch import Watch
from rlbuffers.graphs.trace import Trace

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
    """Sums up a watched call once it has returned. `start` is the function's own line."""
    slots = [slot for slot in watch.reads.slots if id(slot.owner) not in watch.reads.parameters]
    changed = [slot for slot in slots if slot.has_changed()]
    stored = [s for s in changed if s.write and any(map(trace.is_new, tensors_held(s.now())))]
    replaced = {id(node) for slot in stored for node in nodes_in(slot.value)}
    outcome = Outcome([], [], [], [], replaced)
    slots = [slot for slot in slots if id(slot.owner) not in replaced or slot in stored]
    for slot in changed:
        if slot not in slots:
            continue
        if id(slot.owner) in watch.reads.groups and slot.where:
            outcome.causes.append(
                Cause(slot.stored_at or slot.where, CHANGES_SETTING, slot.variable)
            )
        elif slot in stored:
            _sort_store(slot, trace, outcome)
        elif slot.key == "training" and is_a(slot.owner, nn.Module):
            outcome.guards.append(slot.guard())
            outcome.stores.append(Store.of(slot))
        elif where := slot.stored_at or slot.where:
            outcome.causes.append(Cause(where, _advice_on(slot), slot.variable))
        elif not watch.reads.causes:  # which would explain it, as a scheduler's step does
            outcome.causes.append(Cause(start, _advice_on(slot), slot.variable))
    outcome.guards.extend(slot.guard() for slot in slots if slot.guarded and slot not in changed)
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
    outcome.guards.extend(_guards_of_kinds([owner for owner, _ in owners.values()], start))
    return outcome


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
        label = slot.label._replace(is_mode=len(form_of(slot.value)) == 1)
        outcome.guards.append(Guard(lambda: form_of(read()), form_of(slot.value), True, label))


def _advice_on(slot: Slot) -> str:
    if random_state(slot.owner):
        return _DRAWS
    return _COUNTS if slot.write and slot.by_value and slot.value is not MISSING else _CHANGES


def _guards_of_kinds(owners: list[Any], start: str) -> list[Guard]:
    """An object can be given another class, as by `replace_layers`, or other attributes at once."""
    owners = [o for o in owners if attributes_of(o) is not None and type(o).__weakrefoffset__]
    users = [weakref.ref(owner) for owner in owners if not is_trusted_class(type(owner))]
    modules = [weakref.ref(o) for o in owners if is_a(o, nn.Module) and is_trusted_class(type(o))]

    def read() -> tuple[list[type], list[int]]:
        objects = list(map(operator.call, users))
        kinds = [*map(type, objects), *map(type, map(operator.call, modules))]
        return kinds, list(map(id, map(vars, objects)))

    return [Guard.of(read, Label("an object's class or __dict__", start))]
