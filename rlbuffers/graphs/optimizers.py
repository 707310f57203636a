"""Finds the optimisers that step within a call, and has each take a step that a graph can replay.

An optimiser is changed only for the length of its step. Schedulers, `state_dict` and the user see
its own settings, with float rates.
"""

import contextlib
import functools
import inspect
import operator
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import LBFGS, SGD, Adam, AdamW, Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from rlbuffers.graphs.causes import CHANGES_SETTING, Cause, locate
from rlbuffers.graphs.cpu_graph import CpuGraph
from rlbuffers.graphs.guards.checks import Guard, Label, is_constant, is_equal
from rlbuffers.graphs.trace import Trace
from rlbuffers.memory.graph_safety import capturing
from rlbuffers.ops.torch_internals import allow_uncaptured_steps, step_hooks

Group = dict[str, Any]

_FUSABLE = (Adam, AdamW, SGD)
_ADVICE = "Only the rates of torch's optimisers may. Give OneCycleLR cycle_momentum=False."


class _Rate:
    """A group's learning rate, in the tensor that a graph reads."""

    def __init__(self, device: torch.device) -> None:
        dtype = (
            torch.float32 if device.type == "cuda" else torch.float64
        )  # as fused kernels read it
        with torch.inference_mode(False):
            self.tensor = torch.zeros((), dtype=dtype, device=device)
        self.value = 0.0

    def set(self, rate: float | Tensor) -> None:
        if (value := float(rate)) != self.value:
            if capturing():
                raise RuntimeError("it changes a learning rate")
            self.tensor.fill_(value)
            self.value = value


class Optimizers:
    """On a GPU, steps are fused where torch can. On the CPU, which then rounds differently from the
    plain step for a smaller gain, only with `fuse`."""

    def __init__(self, device: torch.device, fuse: bool) -> None:
        self._device = device
        self._fuse = fuse or device.type == "cuda"
        # For each optimiser, by the number of the group. A group without one has its rate baked in.
        self._rates: weakref.WeakKeyDictionary[Optimizer, dict[int, _Rate]] = (
            weakref.WeakKeyDictionary()
        )
        self._all_rates: list[tuple[Optimizer, int, _Rate]] = []  # the same, and quicker to walk
        self._met: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._steps: list[tuple[Group, Group, str]] = []  # each traced one's settings, and its line
        self._stepping: list[tuple[Optimizer, contextlib.ExitStack]] = []

    def found(self) -> list[Optimizer]:
        return list(self._rates)

    def meet(self, optimizer: Optimizer) -> None:
        """Notes an optimiser that the call uses and may not step, as in zero_grad()."""
        self._met.add(optimizer)

    def changed_settings(self) -> list[Cause]:
        """The settings that a traced call changed. A replay steps with those from outside."""
        steps, self._steps = self._steps, []
        return [
            Cause(where, CHANGES_SETTING, f"an optimiser's {name}")
            for group, settings, where in steps
            for name, value in settings.items()
            if not (is_equal if is_constant(value) else operator.is_)(group.get(name), value)
        ]

    def state_ids(self) -> set[int]:
        """The ids of the tensors in the optimisers' states, which `guards` looks after."""
        stepped = (each for each in self._rates if not self._is_called_by_replays(each))
        return {id(part) for optimizer in stepped for part in _state_of(optimizer)}

    def guards(self, where: str) -> list[Guard]:
        """Guards of the optimisers' states and settings, which a graph has baked in."""
        label = Label("an optimiser's state or a setting", where, advice=_ADVICE)
        guards = [_guard_of_objects(_parameters_of, each, label) for each in self._met]
        for optimizer, rates in self._rates.items():
            if self._is_called_by_replays(optimizer):
                continue
            dicts = [vars(optimizer), optimizer.state, *optimizer.state.values()]
            dicts += step_hooks(optimizer)
            guards.append(_guard_of_objects(_state_of, optimizer, label, dicts))
            read = functools.partial(_settings_of, weakref.ref(optimizer), set(rates), self._device)
            guards.append(Guard.of(read, label))
        return guards

    def read_rates(self) -> None:
        for optimizer, number, rate in self._all_rates:
            rate.set(optimizer.param_groups[number]["lr"])

    @contextlib.contextmanager
    def capturable(self, trace: Trace | None) -> Iterator[None]:
        thread = threading.current_thread()

        def before(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
            if threading.current_thread() is not thread:
                return None
            if _is_torchs(optimizer):
                args, kwargs = _with_closure_run(args, kwargs)
            self._stepping.append((optimizer, stack := contextlib.ExitStack()))
            if [entry[0] for entry in self._stepping].count(optimizer) == 1:  # not a super().step()
                self._prepare(optimizer, trace, stack)
            return args, kwargs

        def after(*_: Any) -> None:
            if threading.current_thread() is thread:
                self._stepping.pop()[1].close()

        with register_optimizer_step_pre_hook(before), register_optimizer_step_post_hook(after):
            try:
                yield
            finally:
                while self._stepping:
                    after()

    def _prepare(self, optimizer: Optimizer, trace: Any, stack: contextlib.ExitStack) -> None:
        rates = self._rates.setdefault(optimizer, {})
        self.meet(optimizer)
        if trace is not None:
            where = locate(inspect.currentframe())
            self._steps += [(group, dict(group), where) for group in optimizer.param_groups]
        if self._is_called_by_replays(optimizer):
            stack.enter_context(_paused(trace))
            if trace is not None:
                _step_later(optimizer, trace)
            return
        with _paused(trace):
            for number, group in enumerate(optimizer.param_groups):
                if not (changes := self._changes(optimizer, group)):
                    continue
                if not (isinstance(rate := group["lr"], Tensor) and rate.device == self._device):
                    if number not in rates:
                        rates[number] = _Rate(self._device)
                        self._all_rates.append((weakref.proxy(optimizer), number, rates[number]))
                    rates[number].set(rate)
                    changes["lr"] = rates[number].tensor
                stack.callback(group.update, {name: group[name] for name in changes})
                group.update(changes)
                _move_counts(optimizer, group, self._device)

    def _is_called_by_replays(self, optimizer: Optimizer) -> bool:
        """On the CPU, only fused steps keep their counts in tensors. Others simply run again."""
        return (
            self._device.type == "cpu"
            and _is_torchs(optimizer)
            and not optimizer.param_groups[0].get("fused")
            and not (self._fuse and type(optimizer) in _FUSABLE)
        )

    def _changes(self, optimizer: Optimizer, group: Group) -> Group:
        """The settings with which the group has its counts and its rate on the device."""
        if any(parameter.device != self._device for parameter in group["params"]):
            return {}
        fused = group.get("fused") or (self._fuse and _can_fuse(optimizer, group))
        changes = {"fused": True, "foreach": False} if fused and _is_torchs(optimizer) else {}
        if self._device.type == "cuda" and "capturable" in group:
            allow_uncaptured_steps(optimizer)
            changes["capturable"] = True
        return {name: value for name, value in changes.items() if name in group}


def _guard_of_objects(
    objects_of: Callable[[Any], list[Any]], optimizer: Optimizer, label: Label, within: Any = ()
) -> Guard:
    reference = weakref.ref(optimizer)
    kept = objects_of(optimizer)

    def are_same() -> bool:
        objects = objects_of(reference())
        return len(objects) == len(kept) and all(map(operator.is_, objects, kept))

    return Guard(are_same, True, True, label, within)


def _parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _state_of(optimizer: Optimizer) -> list[Any]:
    """The state's values, and its dicts too, so that a guard watches the right ones."""
    dicts = [optimizer.state, *optimizer.state.values(), *step_hooks(optimizer)]
    return [*dicts, *(value for each in dicts for value in each.values())]


def _settings_of(reference: Any, with_rates: set[int], device: torch.device) -> list[Group]:
    groups = [{**group, "params": None} for group in reference().param_groups]
    for number, settings in enumerate(groups):
        if isinstance(rate := settings.get("lr"), Tensor) and rate.device == device:
            settings["lr"] = id(rate), rate.data_ptr()
        elif number in with_rates:
            del settings["lr"]
    return groups


def make_plain(optimizer: Optimizer) -> None:
    """Prepares for eager steps: not `capturable`, and with its counts where torch wants them."""
    for group in optimizer.param_groups:
        if "capturable" in group:
            group["capturable"] = False
    return_counts(optimizer)


def return_counts(optimizer: Optimizer) -> None:
    """An eager step would wait for the GPU to read each count that a graph had needed there."""
    for group in optimizer.param_groups:
        if group.get("capturable") is False and not group.get("fused"):
            for state in (optimizer.state.get(parameter, {}) for parameter in group["params"]):
                if isinstance(state.get("step"), Tensor):
                    state["step"] = state["step"].cpu()


def _move_counts(optimizer: Optimizer, group: Group, device: torch.device) -> None:
    for state in (optimizer.state.get(parameter, {}) for parameter in group["params"]):
        for name, value in state.items():
            if isinstance(value, Tensor) and value.device != device:
                state[name] = value.to(device)


def _is_torchs(optimizer: Optimizer) -> bool:
    """Whether its step is known: it calls its closure once, first, and then reads gradients."""
    step = inspect.unwrap(type(optimizer).step)
    return step.__module__.startswith("torch.optim.") and not isinstance(optimizer, LBFGS)


def _can_fuse(optimizer: Optimizer, group: Group) -> bool:
    """A fused step is the same arithmetic in one kernel. No other SGD reads a tensor's rate."""
    if type(optimizer) not in _FUSABLE or group["differentiable"]:
        return False
    # A fused SGD takes momentum for all of its parameters or for none, and a layer may join late.
    stepped = [parameter for parameter in group["params"] if parameter.grad is not None]
    if len({bool(optimizer.state.get(parameter)) for parameter in stepped}) > 1:
        return False
    for parameter in group["params"]:
        parts = (parameter.grad, *optimizer.state.get(parameter, {}).values())
        alike = [part for part in parts if isinstance(part, Tensor) and part.dim()]
        if not parameter.is_floating_point() or not all(
            part.layout == torch.strided and part.stride() == parameter.stride() for part in alike
        ):
            return False
    return True


def _with_closure_run(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Lightning computes gradients in the closure, and the step is prepared for those."""
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if closure is None:
        return args, kwargs
    with torch.enable_grad():
        loss = closure()
    return args[:1], {**kwargs, "closure": lambda: loss}


def _step_later(optimizer: Optimizer, trace: Trace) -> None:
    parameters = _parameters_of(optimizer)
    for parameter in parameters:
        trace.note_tensor(parameter)
    grads = [parameter.grad for parameter in parameters]
    trace.worked = True
    read = [grad for grad in grads if grad is not None]
    trace.note_call(type(optimizer).__name__, read)
    if isinstance(trace, CpuGraph):
        trace.add_call(functools.partial(_step, weakref.proxy(optimizer), grads), read)


def _step(optimizer: Optimizer, grads: list[Tensor | None]) -> None:
    parameters = _parameters_of(optimizer)
    before = [parameter.grad for parameter in parameters]
    set_grads(parameters, grads)
    try:
        optimizer.step()
    finally:
        set_grads(parameters, before)


def set_grads(parameters: list[Tensor], grads: list[Tensor | None]) -> None:
    for parameter, grad in zip(parameters, grads, strict=True):
        if parameter.grad is not grad:
            parameter.grad = grad


@contextlib.contextmanager
def _paused(trace: Trace | None) -> Iterator[None]:
    if trace is None:
        yield
        return
    was, trace.paused = trace.paused, True
    try:
        yield
    finally:
        trace.paused = was
