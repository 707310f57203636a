"""`Inference`: asks an agent for actions. Captured, `act` and its copies are one graph."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor

from rlbuffers.agents import Agent
from rlbuffers.agents.layers import in_modes, running_norms
from rlbuffers.envs.spaces import fields_of
from rlbuffers.graphs.captured import Captured
from rlbuffers.memory.arena import Arena
from rlbuffers.memory.field import Field, holds_exactly, kept_as
from rlbuffers.memory.nest import Nest, checked_nest, filled, leaf_values, named_fields
from rlbuffers.ops.torch_internals import pytree, storage_id
from rlbuffers.training.errors import RunFailed, UsageError
from rlbuffers.training.learner import GuardCache


class Inference:
    """Acts for `count` environments, and carries their recurrent state.

    With `report_extras`, `extras` has the latest step's values of the agent's `stored_fields`.
    `observe` gets each batch of observations first, on the device. With `on_device`, observations
    and actions are tensors there, and nothing waits. With `guards`, replays may skip their checks.
    """

    def __init__(
        self,
        agent: Agent,
        env_spaces: tuple[spaces.Space, spaces.Space],
        count: int,
        device: torch.device,
        *,
        explore: bool,
        capture: bool,
        report_extras: bool = False,
        observe: Callable[[Any], None] | None = None,
        on_device: bool = False,
        guards: GuardCache | None = None,
    ) -> None:
        self._agent = agent
        self._explore = explore
        self._observe = observe
        self._guards = guards
        self._norms_in_eval_mode = dict.fromkeys(running_norms(agent), False)
        self._obs_nest, self._action_nest = map(fields_of, env_spaces, ("obs", "action"))
        self._state = self._initial_state(count, device)
        self._count = count
        self._device = device
        self._on_device = on_device
        pin = device.type == "cuda" and not on_device

        fields = {"obs": _batched(self._obs_nest, count), "is_first": Field((count,), "bool")}
        given = Arena(fields, pin=pin)
        self._inputs = given.to(device) if device.type == "cuda" else given
        self._given = given = self._inputs if on_device else given
        self._obs = self._inputs["obs"]
        self._is_first = self._inputs["is_first"]
        # No queued copy can be reading the arrays when they are written, since `wait` comes between
        # each request and the next.
        views = [*self._leaves(given["obs"]), given["is_first"]]
        self._targets = views if on_device else [view.numpy() for view in views]

        fields = {"action": _batched(self._action_nest, count)}
        stored = stored_fields(agent) if report_extras else {}
        outputs = Arena(
            fields | {name: _batched(stored[name], count, True) for name in stored}, pin=pin
        )
        outputs = outputs.to(device) if on_device and device.type == "cuda" else outputs
        self._actions = leaf_values(self._action_nest, outputs["action"], "action")
        self._action_arrays = [] if on_device else [view.numpy() for view in self._actions]
        self.extras = {name: outputs[name] for name in stored}
        self._declared = {name: nest for name, nest in stored.items() if name in agent.extra_fields}

        name = f"{type(agent).__name__}.act"
        self._act = Captured(self._run, device, name=name) if capture else self._run
        self._done_event = torch.cuda.Event() if pin else None

    def reset(self) -> None:
        _copy_state(self._state, self._initial_state(self._count, self._device))

    def request(self, obs: Any, is_first: Any) -> None:
        """Queues the work without waiting for a GPU."""
        for target, value in zip(self._targets, [*self._leaves(obs), is_first], strict=True):
            target[...] = value
        if self._guards and isinstance(self._act, Captured):
            self._guards.call(self._act)
        else:
            self._act()
        if self._done_event is not None:
            self._done_event.record()

    def wait(self) -> Any:
        """Returns the actions as arrays. It does not wait for work queued after the request.

        With `on_device` they are tensors, which the next request overwrites.
        """
        if self._on_device:
            return filled(self._action_nest, iter(self._actions))
        if self._done_event is not None:
            self._done_event.synchronize()
        return filled(self._action_nest, (array.copy() for array in self._action_arrays))

    @torch.no_grad()
    def _run(self) -> None:
        if self._inputs is not self._given:
            self._inputs.block.copy_(self._given.block, non_blocking=True)
        if "state" in self.extras and "state" not in self._declared:
            _copy_state(self.extras["state"], self._state)
        if self._observe:
            self._observe(self._obs)
        with in_modes(self._norms_in_eval_mode):
            result = self._agent.act(self._obs, self._state, self._is_first, self._explore)
        if not isinstance(result, tuple) or len(result) not in (2, 3):
            raise ValueError("act must return (action, state), with None where there is no state.")
        self._keep(self._actions, leaf_values(self._action_nest, result[0], "The action from act"))
        self._keep_extras(result[2] if len(result) == 3 else {})
        if self._state is not None:
            _copy_state(self._state, result[1])
        if self._on_device:  # a NaN would stay in the state, and spoil the steps after its own
            pytree.tree_map_only(Tensor, lambda state: state.nan_to_num_(0, 0, 0), self._state)

    def _keep_extras(self, given: Any) -> None:
        declared = list(self._agent.extra_fields)
        if not isinstance(given, Mapping) or not set(given) <= set(declared):
            got = list(given) if isinstance(given, Mapping) else type(given).__name__
            raise ValueError(f"act's third result must be a dict of the extras {declared}: {got}.")
        for name, nest in self._declared.items():
            targets = leaf_values(nest, self.extras[name], name)
            if name in given:
                parts = leaf_values(nest, given[name], name)
            else:  # a CUDA graph can copy to the host, but not work there
                parts = [torch.zeros(t.shape, dtype=t.dtype, device=self._device) for t in targets]
            self._keep(targets, parts, f" for {name}")

    def _keep(self, targets: list[Tensor], parts: list[Any], what: str = "") -> None:
        for target, part in zip(targets, parts, strict=True):
            if not isinstance(part, Tensor) or part.shape != target.shape:
                got = tuple(part.shape) if isinstance(part, Tensor) else type(part).__name__
                raise ValueError(
                    f"act must return a tensor of shape {tuple(target.shape)}{what}, not {got}."
                )
            if what and not (target.is_floating_point() or holds_exactly(target.dtype, part.dtype)):
                raise ValueError(f"act returned {part.dtype}{what}, whose field is {target.dtype}.")
            target.copy_(part, non_blocking=self._done_event is not None)

    def _leaves(self, obs: Any) -> list[Any]:
        return leaf_values(self._obs_nest, obs, "obs")

    def _initial_state(self, count: int, device: torch.device) -> Any:
        state = self._agent.initial_state(count)
        return pytree.tree_map_only(Tensor, lambda t: t.detach().to(device, copy=True), state)


def stored_fields(agent: Agent) -> dict[str, Nest]:
    """Returns the agent's extra fields, and its recurrent `state` if it learns from sequences."""
    fields = {name: checked_nest(nest, name) for name, nest in agent.extra_fields.items()}
    state = agent.initial_state(1) if agent.sequence_length else None
    taken = {"obs", "action", "reward", "discount"} | ({"state"} if state is not None else set())
    if clash := sorted(taken & fields.keys()):
        raise UsageError(f"extra_fields may not have {clash}: these are no extras.")
    if state is not None:
        fields["state"] = pytree.tree_map_only(
            Tensor, lambda part: Field(part.shape[1:], kept_as(part.dtype)), state
        )
    return fields


def _batched(nest: Nest, count: int, widen: bool = False) -> Nest:
    """Adds an axis. `widen` avoids float16, so that the buffer narrows it and sees an overflow."""
    wider = {torch.float16: torch.float32} if widen else {}
    fields = (
        Field((count, *field.shape), wider.get(field.dtype, field.dtype))
        for _, field in named_fields(nest, "")
    )
    return filled(nest, fields)


def _copy_state(targets: Any, sources: Any) -> None:
    pairs = _paired(targets, sources, "state")
    own = {storage_id(target) for target, _ in pairs}
    # `act` may return one part of its state as another, which must be read before it is written.
    values = [source.clone() if storage_id(source) in own else source for _, source in pairs]
    for (target, _), value in zip(pairs, values, strict=True):
        target.copy_(value, non_blocking=value.is_cuda)


def _paired(target: Any, source: Any, name: str) -> list[tuple[Tensor, Tensor]]:
    """Pairs the tensors of two states: by name in dicts, and by place in lists and tuples."""
    if target is None and source is None:
        return []
    if isinstance(target, Tensor) and isinstance(source, Tensor) and target.shape == source.shape:
        return [(target, source)]
    if isinstance(target, Mapping) and isinstance(source, Mapping) and set(target) == set(source):
        return [p for key in target for p in _paired(target[key], source[key], f"{name}[{key!r}]")]
    listed = isinstance(target, list | tuple) and isinstance(source, list | tuple)
    if listed and len(target) == len(source):
        parts = enumerate(zip(target, source, strict=True))
        return [pair for i, both in parts for pair in _paired(*both, f"{name}[{i}]")]
    if (
        type(target) is type(source)
        and not pytree.tree_is_leaf(target)
        and not (listed or isinstance(target, Mapping))
    ):
        return _paired(pytree.tree_leaves(target), pytree.tree_leaves(source), name)  # registered
    expected, got = pytree.tree_map_only(Tensor, lambda t: list(t.shape), (target, source))
    raise RunFailed(f"act returned {name} as {got}, but initial_state gave {expected}.")
