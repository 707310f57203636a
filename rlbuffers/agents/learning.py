"""The steps that all algorithms share. None reads a tensor on the host during an update."""

import copy
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rlbuffers.agents.layers import running_norms
from rlbuffers.checks import real_number
from rlbuffers.memory.graph_safety import capturing
from rlbuffers.ops.torch_internals import foreach_lerp

M = TypeVar("M", bound=nn.Module)


def adam(
    parameters: Iterable[Tensor], learning_rate: float, eps: float = 1e-8, weight_decay: float = 0
) -> Optimizer:
    """With `weight_decay`, it is AdamW."""
    learning_rate = real_number(learning_rate, "learning_rate", 0)
    if decay := real_number(weight_decay, "weight_decay", 0):
        return torch.optim.AdamW(parameters, learning_rate, eps=eps, weight_decay=decay, fused=True)
    return torch.optim.Adam(parameters, learning_rate, eps=eps, fused=True)


def gradient_step(optimizer: Optimizer, loss: Tensor, max_grad_norm: float | None = None) -> None:
    """One step on `loss`. Only the optimiser's own parameters get gradients."""
    parameters = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
    for parameter in parameters:
        parameter.grad = None
    loss.backward(inputs=parameters)
    if max_grad_norm is not None:
        # With several ranks, it is their mean gradient that is clipped.
        if average := getattr(optimizer, "average_gradients", None):
            average(optimizer)
        nn.utils.clip_grad_norm_(parameters, max_grad_norm, foreach=True)
    optimizer.step()


def make_target(module: M) -> M:
    """A copy that learns nothing itself, not even the statistics of its batch norms."""
    target = copy.deepcopy(module).requires_grad_(False)
    for norm in running_norms(target):
        norm.eval()
    return target


@torch.no_grad()
def polyak_update(target: nn.Module, online: nn.Module, tau: float | Tensor) -> None:
    """target = (1 - tau) * target + tau * online, for each parameter. So 1 copies, and 0 skips.

    The target's buffers, such as the statistics of batch norm, are copied: not all can be averaged.
    """
    target_weights: list[Tensor] = list(target.parameters())
    online_weights: list[Tensor] = list(online.parameters())
    buffers = dict(online.named_buffers())
    for name, target_buffer in target.named_buffers():
        buffer = buffers[name]
        if buffer is target_buffer:
            continue
        if isinstance(tau, Tensor):
            target_buffer.copy_(buffer.where(tau > 0, target_buffer))
        elif tau > 0:
            target_buffer.copy_(buffer)
    if isinstance(tau, Tensor):
        for target_weight, online_weight in zip(target_weights, online_weights, strict=True):
            target_weight.lerp_(online_weight, tau)
    else:
        foreach_lerp(target_weights, online_weights, tau)


class Every(nn.Module):
    """Returns 1.0 at every `period`-th call, else 0.0.

    It counts in a tensor, so one graph serves all calls. That suits a step that is cheap to mask.
    """

    calls: Tensor

    def __init__(self, period: int) -> None:
        super().__init__()
        self.period = period
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self) -> Tensor:
        return (self.calls.add_(1) % self.period == 0).float()


class Delay(nn.Module):
    """Returns True at the last of each `period` calls, or with `first_call` at the first.

    It counts in Python, for `Agent.next_variant`. The tensor `calls` only carries the count to and
    from a `state_dict`.
    """

    calls: Tensor
    first_call = False  # for pickles that lack it

    def __init__(self, period: int, count: int = 0, first_call: bool = False) -> None:
        super().__init__()
        self.period = period
        self.first_call = first_call
        self.count = count
        self.register_buffer("calls", torch.tensor(count))

    def forward(self) -> bool:
        if capturing():
            raise RuntimeError(
                "A CUDA graph cannot count updates. Call agent.next_variant() outside, and capture "
                "agent.update(batch, **variant) once for each variant."
            )
        self.count += 1
        return (self.count - self.first_call) % self.period == 0

    def _save_to_state_dict(self, *args: Any) -> None:
        self.calls.fill_(self.count)
        super()._save_to_state_dict(*args)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        super()._load_from_state_dict(state, prefix, *args)
        self.count = int(state.get(f"{prefix}calls", self.count))
