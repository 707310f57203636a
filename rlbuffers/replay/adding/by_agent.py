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
    """Goes before a writer's `add`. An agent that a dict lacks gets zeros."""

    def __init__(self, agents: tuple[Any, ...], schema: Schema, add: Callable[..., None]) -> None:
        self._agents, self._fields, self._add = agents, schema.fields, add

    def __call__(self, step: tuple[Any, ...], *options: Any) -> None:
        self._add(self._as_arrays(*step) if isinstance(step[2], Mapping) else step, *options)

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
        alive = np.array([agent in terminated for agent in self._agents]) & ~stopped
        given = checked_array(extras.get("discount", alive), flags, "discount", flags.shape)
        return (
            self._stacked(obs, self._fields["obs"], "obs"),
            self._stacked(action, self._fields["action"], "action"),
            self._stacked(reward, self._fields["reward"], "reward"),
            self._stacked(next_obs, self._fields["obs"], "next_obs"),
            not alive.any(),
            not (alive & ~cut).any(),
            extras | {"discount": given * alive},
        )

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
