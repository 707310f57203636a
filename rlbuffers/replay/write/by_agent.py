"""Turns a step of PettingZoo's, with a dict by agent for each argument, into one of arrays."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from rlbuffers.memory.field import Field
from rlbuffers.memory.nest import Nest, filled, leaf_values, named_fields
from rlbuffers.memory.values import as_array, checked_array, to_stored
from rlbuffers.replay.layout.schema import Schema
from rlbuffers.replay.write.step import FLAG, TRANSITION, Step


class ByAgent:
    """An agent that a dict lacks gets zeros, or a frame of them."""

    def __init__(self, agents: tuple[Any, ...], schema: Schema) -> None:
        self._agents = agents
        self._fields = schema.fields
        self._latest: list[np.ndarray] | None = None  # the leaves of the open episode's next_obs
        self._proposed: list[np.ndarray] | None = None  # the same, after the step that is under way

    def stacked(self, step: Step) -> Step:
        """The step with arrays, whose first axis is for the agents. One that has those stays."""
        self._proposed = None
        if not isinstance(step.reward, Mapping):
            return step
        fields, flags = self._fields, Field((len(self._agents),), FLAG.dtype)
        stopped, cut = (
            to_stored(self._stacked(value, flags, name), flags, name, flags.shape)
            for name, value in (("terminated", step.terminated), ("truncated", step.truncated))
        )
        self._require_who_acted(step)
        alive = self._among(step.terminated) & ~stopped
        discount = alive if step.discount is None else step.discount
        if isinstance(discount, Mapping):
            discount = dict.fromkeys(self._agents, 1) | dict(discount)
            discount = self._stacked(discount, fields["discount"], "discount")
        # An agent's time limit truncates the episode for all, so that no return runs past it.
        acted = self._among(step.action) if isinstance(step.action, Mapping) else alive
        obs, next_obs = self._observations(step.obs, step.next_obs)
        terminated = not alive.any()
        truncated = (alive & cut & acted).any() or not (alive & ~cut).any()
        if not (terminated or truncated):
            self._proposed = leaf_values(fields["obs"], next_obs, "next_obs")
        return step._replace(
            obs=obs,
            action=self._stacked(step.action, fields["action"], "action"),
            reward=self._stacked(step.reward, fields["reward"], "reward"),
            next_obs=next_obs,
            terminated=terminated,
            truncated=truncated,
            discount=checked_array(discount, flags, "discount", flags.shape) * alive,
            extras={
                name: self._stacked(value, fields[name], name)
                if name in fields and self._is_by_agent(value)
                else value
                for name, value in step.extras.items()
            },
        )

    def note_added(self) -> None:
        """Notes that the latest step of `stacked` has been accepted."""
        self._latest = self._proposed

    def _observations(self, obs: Any, next_obs: Any) -> tuple[Any, Any]:
        """Makes arrays, in which absent agents neither break the episode nor a stack's slide."""
        nest = self._fields["obs"]
        before = leaf_values(nest, self._stacked(obs, nest, "obs"), "obs")
        after = leaf_values(nest, self._stacked(next_obs, nest, "next_obs"), "next_obs")
        was_there, is_there = self._among(obs), self._among(next_obs)
        if self._latest is not None and not was_there.all():
            pairs = list(zip(before, self._latest, strict=True))
            if all(np.array_equal(given[was_there], last[was_there]) for given, last in pairs):
                before = [_by_row(was_there, given, last) for given, last in pairs]
        for i, (_, field) in enumerate(named_fields(nest, "obs")):
            if field.stack > 1 and not (was_there & is_there).all():
                before[i] = _by_row(is_there & ~was_there, _slid(after[i], field, -1), before[i])
                after[i] = _by_row(is_there, after[i], _slid(before[i], field, 1))
        return filled(nest, iter(before)), filled(nest, iter(after))

    def _among(self, values: Mapping[Any, Any]) -> np.ndarray:
        return np.array([agent in values for agent in self._agents])

    def _is_by_agent(self, value: Any) -> bool:
        return isinstance(value, Mapping) and all(key in self._agents for key in value)

    def _require_who_acted(self, step: Step) -> None:
        action = step.action
        acted = [agent for agent in self._agents if isinstance(action, Mapping) and agent in action]
        if isinstance(action, Mapping) and not action:
            raise ValueError("action is empty: no agent has taken this step.")
        for name, agent in itertools.product(TRANSITION, acted):
            if isinstance(value := getattr(step, name), Mapping) and agent not in value:
                raise ValueError(f"{name} lacks the agent {agent!r}, which has an action.")

    def _stacked(self, values: Any, nest: Nest, name: str) -> Any:
        if not self._is_by_agent(values):
            got = list(values) if isinstance(values, Mapping) else type(values).__name__
            raise ValueError(f"{name} must be a dict by the agents {list(self._agents)}: {got}.")
        parts = {agent: leaf_values(nest, values[agent], f"{name}[{agent!r}]") for agent in values}

        def leaf(number: int, label: str, field: Field) -> np.ndarray:
            shape = field.shape[1:]
            rows = [
                checked_array(parts[agent][number], field, f"{label}[{agent!r}]", shape)
                if agent in parts
                else np.zeros(shape, bool)
                for agent in self._agents
            ]
            return as_array(rows, label, exact=not field.store.is_floating_point)

        return filled(nest, (leaf(i, *each) for i, each in enumerate(named_fields(nest, name))))


def _by_row(chosen: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The rows of `first` for the chosen agents, and those of `second` for the others."""
    return np.where(chosen.reshape(-1, *[1] * (first.ndim - 1)), first, second)


def _slid(stacks: np.ndarray, field: Field, steps: int) -> np.ndarray:
    """The stacks one step later (1) or earlier (-1), with zeros for the frame that comes in."""
    frames = np.split(stacks, field.stack, field.stack_axis)
    zeros = np.zeros_like(frames[0])
    moved = [*frames[1:], zeros] if steps > 0 else [zeros, *frames[:-1]]
    return np.concatenate(moved, field.stack_axis)
