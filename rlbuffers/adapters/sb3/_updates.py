"""The parts of an update that the algorithms share. None waits for the GPU."""

from functools import partial
from typing import Any

import torch
from stable_baselines3.common.policies import ContinuousCritic
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from rlbuffers.graphs.branches import run_in_parallel
from rlbuffers.ops.torch_internals import (
    GLOBAL_MODULE_HOOKS,
    foreach_copy,
    foreach_lerp,
    has_hooks,
    hooks_of_tensor,
)

# What SB3 logs, and if the batch has weights, the TD errors.
Update = tuple[dict[str, Tensor], Tensor | None]


def q_values(critic: Any, obs: Any, action: Tensor, kind: Any = ContinuousCritic) -> list[Tensor]:
    """The output of each of the critic's networks. In a plain `kind`, they run side by side."""
    # Reading `forward` makes it a guard, so a graph notices when it is replaced.
    is_plain = type(critic) is kind and getattr(critic.forward, "__func__", None) is kind.forward
    if not is_plain or has_hooks(critic) or any(GLOBAL_MODULE_HOOKS):
        outputs = critic(obs, action)
        return list(outputs.unbind(1) if isinstance(outputs, Tensor) else outputs)
    with torch.set_grad_enabled(torch.is_grad_enabled() and not critic.share_features_extractor):
        features = critic.extract_features(obs, critic.features_extractor)
    both = torch.cat([features, action], dim=1)
    return run_in_parallel(*(partial(network, both) for network in critic.q_networks))


def smallest(qs: list[Tensor]) -> Tensor:
    return qs[0] if len(qs) == 1 else torch.cat(qs, 1).min(1, keepdim=True)[0]


def td_target(samples: Any, gamma: float, next_value: Tensor) -> Tensor:
    discounts = gamma if samples.discounts is None else samples.discounts
    return samples.rewards + (1 - samples.dones) * discounts * next_value


def weighted(loss: Any, q: Tensor, q_target: Tensor, weights: Tensor | None) -> Tensor:
    if weights is None:
        return loss(q, q_target)
    return (weights * loss(q, q_target, reduction="none")).mean()


def squared_errors(qs: list[Tensor], q_target: Tensor, weights: Tensor | None) -> Tensor:
    """The sum of the critics' mean squared errors."""
    first, *others = (weighted(F.mse_loss, q, q_target, weights) for q in qs)
    return sum(others, first)


def td_errors(qs: list[Tensor], q_target: Tensor, weights: Tensor | None) -> Tensor | None:
    """[B]: the largest over the critics. Quantiles count by their mean. Only priorities need it."""
    if weights is None:
        return None
    return (torch.stack(qs, 1).detach().mean(2) - q_target.mean(1, keepdim=True)).abs().amax(1)


def step(optimizer: Optimizer, loss: Tensor, through: nn.Module | None = None) -> Tensor:
    """The module that the loss comes `through` gets no gradients, unless hooks would see them."""
    optimizer.zero_grad()
    groups = optimizer.param_groups
    learned = [p for group in groups for p in group["params"] if p.requires_grad]
    if through is not None and _sees_gradients(through):
        loss.backward()
    elif learned:
        loss.backward(inputs=learned)
    optimizer.step()
    return loss.detach()


def _sees_gradients(network: nn.Module) -> bool:
    on_modules = any(GLOBAL_MODULE_HOOKS) or any(map(has_hooks, network.modules()))
    return on_modules or any(any(hooks_of_tensor(p)) for p in network.parameters())


@torch.no_grad()
def polyak_update(
    target: nn.Module,
    online: nn.Module,
    tau: float,
    target_stats: list[Tensor],
    stats: list[Tensor],
) -> None:
    foreach_lerp(list(target.parameters()), list(online.parameters()), tau)
    if stats:
        foreach_copy(target_stats, stats)
