"""Refuses, before training, an agent that a checkpoint would not bring back."""

import io
import pickle
import types
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rlbuffers.agents import Agent
from rlbuffers.graphs.captured import Captured
from rlbuffers.memory.containers import leaves_of
from rlbuffers.training.errors import UsageError

_MOST_OBJECTS = 100_000  # an agent may refer to something huge, such as a dataset
_CLOSED = (type, types.ModuleType, types.FunctionType, Tensor, Optimizer, Captured)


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
