"""What a checkpoint holds beside the buffer: progress, weights, optimisers and random states.

`require_savable` refuses, before training, an agent that those would not bring back.
"""

import copy
import io
import pickle
import random
import types
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rlbuffers.agents import Agent, RewardScale
from rlbuffers.agents.learning import Delay
from rlbuffers.graphs.captured import Captured
from rlbuffers.memory.containers import leaves_of
from rlbuffers.training.config.schema import RunConfig
from rlbuffers.training.errors import UsageError

_MOST_OBJECTS = 100_000  # an agent may refer to something huge, such as a dataset
_CLOSED = (type, types.ModuleType, types.FunctionType, Tensor, Optimizer, Captured)

GroupOptions = list[list[dict[str, Any]]]  # the plain values of each group of each optimiser


@dataclass
class Progress:
    """What a checkpoint keeps of the run's course. Steps count over all ranks."""

    env_steps: int = 0
    updates: int = 0
    seconds: float = 0.0
    eval_return: float | None = None  # of the latest periodic evaluation

    def has_finished(self, config: RunConfig) -> bool:
        goal, reached = config.stop_at_return, self.eval_return
        good_enough = goal is not None and reached is not None and reached >= goal
        return good_enough or self.env_steps >= config.total_steps


def load_agent(agent: torch.nn.Module, model: dict[str, Any]) -> None:
    saved = {name.removeprefix("agent."): value for name, value in model["state_dict"].items()}
    here = agent.state_dict()

    def shape(state: dict[str, Any], name: str) -> Any:
        return tuple(getattr(state[name], "shape", ())) if name in state else "missing"

    changed = [name for name in saved | here if shape(saved, name) != shape(here, name)]
    if changed:
        lines = [f"  {n} was {shape(saved, n)} and is now {shape(here, n)}" for n in changed[:8]]
        lines += [f"  and {len(changed) - 8} more"] if len(changed) > 8 else []
        raise UsageError("The saved agent has other shapes than this one:\n" + "\n".join(lines))
    agent.load_state_dict(saved)


def start_from(agent: torch.nn.Module, model: dict[str, Any]) -> None:
    """Loads another run's agent, without that run's count of updates and scale of rewards."""
    parts = [part for part in agent.modules() if isinstance(part, Delay | RewardScale)]
    fresh = [copy.deepcopy(part.state_dict()) for part in parts]
    load_agent(agent, model)
    for part, state in zip(parts, fresh, strict=True):
        part.load_state_dict(state)


def optimizer_settings(agent: Agent) -> GroupOptions:
    return [
        [
            {key: value for key, value in group.items() if isinstance(value, int | float | tuple)}
            for group in optimizer.param_groups
        ]
        for optimizer in agent.optimizers()
    ]


def load_optimizers(agent: Agent, saved: dict[str, Any], first_settings: GroupOptions) -> None:
    """`first_settings` are this run's before any step, as `saved` has those of the saved run."""
    if len(saved["optimizers"]) != len(first_settings):
        raise UsageError("The agent now has another number of optimisers than the saved one.")
    for optimizer, state, old_groups, new_groups in zip(
        agent.optimizers(),
        saved["optimizers"],
        saved["first_settings"],
        first_settings,
        strict=True,
    ):
        _load_optimizer(optimizer, state, old_groups, new_groups)


def _load_optimizer(optimizer: Any, state: Any, saved_settings: Any, settings: Any) -> None:
    fresh_groups = [dict(group) for group in optimizer.param_groups]
    optimizer.load_state_dict(state)
    for group, fresh, old, new in zip(
        optimizer.param_groups, fresh_groups, saved_settings, settings, strict=True
    ):
        # A schedule's values come back, but not over a setting that has been overridden since.
        group.update({key: value for key, value in new.items() if value != old.get(key)})
        # The agent may hold a tensor, such as a learning rate, that it changes in place.
        for key, value in fresh.items():
            if torch.is_tensor(value):
                value.copy_(group[key])
                group[key] = value


def random_state(device: torch.device) -> dict[str, Any]:
    """Returns the global generators' states, in types that load with `weights_only`."""
    algorithm, keys, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (algorithm, np.asarray(keys).tolist(), *rest),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
    }


def set_random_state(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if device.type == "cuda" and state["cuda"] is not None:
        torch.cuda.set_rng_state(state["cuda"], device)


def require_savable(agent: Agent) -> None:
    name, state, optimizers = type(agent).__name__, agent.state_dict(), agent.optimizers()
    saved = {leaf.data_ptr() for leaf in leaves_of(state) if isinstance(leaf, Tensor)}
    for path, value in _reachable(agent):
        if isinstance(value, Optimizer) and not any(value is known for known in optimizers):
            raise UsageError(
                f"{name} keeps an optimiser in {path}, where no checkpoint would find it. Make it "
                f"an attribute of the agent, or return it from optimizers()."
            )
        learned = isinstance(value, nn.Parameter) or (
            isinstance(value, Tensor) and value.requires_grad
        )
        if learned and value.is_leaf and value.numel() and value.data_ptr() not in saved:
            raise UsageError(
                f"{name} keeps weights in {path}, which no checkpoint would hold. Make each "
                f"network an attribute of the agent, or part of an nn.ModuleList or nn.ModuleDict, "
                f"and each learned tensor an nn.Parameter."
            )
    others = {key: value for key, value in state.items() if not isinstance(value, Tensor)}
    for key, value in others.items():
        try:
            torch.save(value, file := io.BytesIO())
            torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        except (pickle.PickleError, TypeError, AttributeError):
            raise UsageError(
                f"{name}'s state_dict has {key}, which a checkpoint could not load. Keep it in "
                f"tensors, numbers, text, lists and dicts."
            ) from None


def _reachable(agent: Agent) -> Iterator[tuple[str, Any]]:
    queue: deque[tuple[str, Any]] = deque([("self", agent)])
    seen = {id(agent)}
    while queue and len(seen) < _MOST_OBJECTS:
        path, value = queue.popleft()
        yield path, value
        for place, part in _parts(value):
            if id(part) not in seen:
                seen.add(id(part))
                queue.append((path + place, part))


def _parts(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, Optimizer):
        return [("'s parameters", p) for group in value.param_groups for p in group["params"]]
    if isinstance(value, _CLOSED):
        return []
    if isinstance(value, Mapping):
        return [(f"[{key!r}]", part) for key, part in value.items()]
    if isinstance(value, list | tuple):
        return [(f"[{i}]", part) for i, part in enumerate(value[:_MOST_OBJECTS])]
    named = dict(getattr(value, "__dict__", {}))
    if isinstance(value, nn.Module):
        named = dict(value.named_parameters(recurse=False)) | dict(value.named_children()) | named
    return [(f".{name}", part) for name, part in named.items()]
