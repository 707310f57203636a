"""Turns a step of PettingZoo's, with a dict by agent for each argument, into one of arrays."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from rlbuffers.memory.field import Field
from rlbuffers.memory.nest import Nest, filled, leaf_values, named_fields
from rlbuffers.memory.values import as_array, checked_array, to_stored
from rlbuffers.replay.adding.columns import ARGUMENTS
from rlbuffers.replay.adding.step import FLAG
from rlbuffers.replay.layout.schema import Schema


class ByAgent:
    """Goes before a writer's `add`. An agent that a dict lacks gets zeros, or a frame of them."""

    def __init__(self, agents: tuple[Any, ...], schema: Schema, add: Callable[..., None]) -> None:
        self._agents, self._fields, self._add = agents, schema.fields, add
        self._latest: list[np.ndarray] | None = None  # the leaves of the open episode's next_obs

    def __call__(self, step: tuple[Any, ...], *options: Any) -> None:
        if not isinstance(step[2], Mapping):
            self._add(step, *options)
            self._latest = None
            return
        arrays = self._as_arrays(*step)
        self._add(arrays, *options)
        *_, next_obs, terminated, truncated, _ = arrays
        latest = leaf_values(self._fields["obs"], next_obs, "next_obs")
        self._latest = None if terminated or truncated else latest

    def _as_arrays(self, *step: Any) -> tuple[Any, ...]:
        obs, action, reward, next_obs, terminated, truncated, extras = step
        flags = Field((len(self._agents),), FLAG.dtype)
        stopped, cut = (
            to_stored(self._stacked(value, flags, name), flags, name, flags.shape)
            for name, value in (("terminated", terminated), ("truncated", truncated))
        )
        self._require_who_acted(action, dict(zip(ARGUMENTS, step, strict=False)))
        if isinstance(discounts := extras.get("discount"), Mapping):
            extras = extras | {"discount": dict.fromkeys(self._agents, 1) | dict(discounts)}
        extras = {
            name: self._stacked(value, self._fields[name], name)
            if name in self._fields and self._is_by_agent(value)
            else value
            for name, value in extras.items()
        }
        alive = self._among(terminated) & ~stopped
        given = checked_array(extras.get("discount", alive), flags, "discount", flags.shape)
        # An agent's time limit truncates the episode for all, so that no return runs past it.
        acted = self._among(action) if isinstance(action, Mapping) else alive
        is_cut = (alive & cut & acted).any() or not (alive & ~cut).any()
        obs, next_obs = self._observations(obs, next_obs)
        return (
            obs,
            self._stacked(action, self._fields["action"], "action"),
            self._stacked(reward, self._fields["reward"], "reward"),
            next_obs,
            not alive.any(),
            is_cut,
            extras | {"discount": given * alive},
        )

    def _observations(self, obs: Any, next_obs: Any) -> tuple[Any, Any]:
        """Both as arrays, in which absent agents neither break the episode nor a stack's slide."""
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

    def _require_who_acted(self, action: Any, arguments: Mapping[str, Any]) -> None:
        acted = [agent for agent in self._agents if isinstance(action, Mapping) and agent in action]
        if isinstance(action, Mapping) and not action:
            raise ValueError("action is empty: no agent has taken this step.")
        for (name, value), agent in itertools.product(arguments.items(), acted):
            if isinstance(value, Mapping) and agent not in value:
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
