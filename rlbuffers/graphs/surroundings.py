"""`Surroundings`: the modules, parameters and optimisers that a function reaches.

A graph has their addresses and settings baked in, and none of its Python runs. So they are read
before each replay, and what the Python would have done to them is done after it.
"""

import contextlib
import operator
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from rlbuffers.graphs.optimizers import Optimizers, set_grads
from rlbuffers.graphs.trace import Trace
from rlbuffers.graphs.variables import Variable, attributes_of, variables_of
from rlbuffers.ops.torch_internals import foreach_copy


class Reading(NamedTuple):
    """The surroundings at one moment."""

    modules: list[nn.Module]
    parameters: list[Tensor]
    grads: list[Tensor | None]
    training: tuple[bool, ...]
    requires_grad: tuple[bool, ...]

    @property
    def mode(self) -> tuple[Any, ...]:
        """What may switch back and forth between calls. Each value has a graph of its own."""
        return self.training, self.requires_grad, tuple([grad is None for grad in self.grads])


class Surroundings:
    """It holds them weakly. It is a change if one is dropped, or its variable is rebound."""

    def __init__(self, function: Any, optimizers: Optimizers) -> None:
        self._function, self.optimizers = function, optimizers
        self._variables: list[Variable] = []  # that hold something which is watched
        self._other_tensors: list[weakref.ref[Tensor]] = []  # in those, such as buffers
        self._modules: list[weakref.ref[nn.Module]] = []
        self._parameters: list[weakref.ref[Tensor]] = []
        self._known: dict[int, weakref.ref[Any]] = {}
        self._dropped: list[Any] = []
        self._met: list[weakref.ref[nn.Module]] = []  # in the current call
        self._fixed: tuple[list[Any], list[Any]] = ([], [])

    def read(self) -> Reading | None:
        """None if something that a graph has baked in has changed since `settle`."""
        modules: list[Any] = list(map(operator.call, self._modules))
        parameters: list[Any] = list(map(operator.call, self._parameters))
        if self._dropped:
            return None
        (objects, values), (old_objects, old_values) = self._fixed_parts(parameters), self._fixed
        same = len(objects) == len(old_objects) and all(map(operator.is_, objects, old_objects))
        if not same or values != old_values:
            return None
        return Reading(
            modules,
            parameters,
            [parameter.grad for parameter in parameters],
            tuple([module.training for module in modules]),
            tuple([parameter.requires_grad for parameter in parameters]),
        )

    @contextlib.contextmanager
    def discovering(self) -> Iterator[None]:
        thread = threading.current_thread()

        def note(module: nn.Module, args: Any) -> None:
            if threading.current_thread() is thread:
                self._met.append(weakref.ref(module))

        with register_module_forward_pre_hook(note):
            yield

    def settle(self, leaves: Iterable[Tensor] = ()) -> bool:
        """Takes in what the latest call has met, and says whether any of it is new."""
        known = len(self._known)
        # A module that the call has made and dropped again is none of its surroundings.
        modules = [module for module in map(operator.call, self._met) if module is not None]
        self._met.clear()
        # A module that is entered through another method than `__call__` sets off no hook.
        variables = list(variables_of(self._function))
        values = [variable() for variable in variables]
        modules += [value for value in values if issubclass(type(value), nn.Module)]
        self._modules += self.watch(modules)
        optimizers = self.optimizers.found()
        self.watch(optimizers)
        stepped = [p for o in optimizers for group in o.param_groups for p in group["params"]]
        own = [parameter for module in modules for parameter in module.parameters(recurse=False)]
        self._parameters += self.watch([*own, *stepped, *leaves])
        if not self._dropped:
            self._follow(variables)
            self._fixed = self._fixed_parts(list(map(operator.call, self._parameters)))
        return len(self._known) > known

    def watch(self, objects: Iterable[Any]) -> list[weakref.ref[Any]]:
        """Makes the end of any of these a change. It returns references to the new ones."""
        new = {
            id(o): weakref.ref(o, self._dropped.append) for o in objects if id(o) not in self._known
        }
        self._known |= new
        return list(new.values())

    def _follow(self, variables: list[Variable]) -> None:
        for module in map(operator.call, self._modules):
            variables += attributes_of(module) if module is not None else ()
        self._variables = [variable for variable in variables if id(variable()) in self._known]
        held = {id(value): value for value in map(operator.call, self._variables)}
        self._other_tensors = [self._known[i] for i, value in held.items() if type(value) is Tensor]

    def _fixed_parts(self, parameters: list[Any]) -> tuple[list[Any], list[Any]]:
        objects, values = self.optimizers.state()
        others: list[Any] = list(map(operator.call, self._other_tensors))
        values += map(Tensor.data_ptr, parameters + others)
        values += map(id, map(operator.call, self._variables))
        return objects, values


class Effects:
    """What the recorded call did to gradients and flags, which are Python's and not the graph's."""

    def __init__(self, before: Reading, after: Reading, read_grads: list[int]) -> None:
        self._read = [(i, before.grads[i]) for i in read_grads]
        self._left = [
            (i, grad)
            for i, grad in enumerate(after.grads)
            if grad is not before.grads[i] or i in read_grads
        ]
        self._training = _differences(before.training, after.training)
        self._requires_grad = _differences(before.requires_grad, after.requires_grad)
        in_place = all(before.grads[i] is after.grads[i] for i in read_grads)
        self.settles = in_place and before.mode == after.mode  # a second replay needs none of this

    def prepare(self, now: Reading) -> None:
        """Puts gradients that the graph adds to, or steps with, where it reads them."""
        if moved := [(grad, now.grads[i]) for i, grad in self._read if grad is not now.grads[i]]:
            with torch.no_grad():
                foreach_copy(*map(list, zip(*moved, strict=True)))

    def apply(self, now: Reading) -> None:
        for i, grad in self._left:
            if now.grads[i] is not grad:
                now.parameters[i].grad = grad
        for i, flag in self._training:
            now.modules[i].training = flag
        for i, flag in self._requires_grad:
            now.parameters[i].requires_grad = flag


def grads_read(reading: Reading, trace: Trace) -> list[int]:
    """The places of the gradients that the traced call found, and used."""
    return [
        i
        for i, grad in enumerate(reading.grads)
        if grad is not None and not grad.is_sparse and trace.used(grad)
    ]


def restore(reading: Reading) -> None:
    """After a capture that failed. Its gradients are memory that nothing has written."""
    set_grads(reading.parameters, reading.grads)
    for module, flag in zip(reading.modules, reading.training, strict=True):
        module.training = flag
    for parameter, flag in zip(reading.parameters, reading.requires_grad, strict=True):
        parameter.requires_grad = flag


def _differences(before: tuple[bool, ...], after: tuple[bool, ...]) -> list[tuple[int, bool]]:
    return [(i, flag) for i, flag in enumerate(after) if flag != before[i]]
