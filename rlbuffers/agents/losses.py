"""Targets and losses, as pure functions."""

import torch
import torch.nn.functional as F
from torch import Tensor


def huber(error: Tensor) -> Tensor:
    return F.huber_loss(error, torch.zeros_like(error), reduction="none")


def categorical_target(
    reward: Tensor, discount: Tensor, next_probabilities: Tensor, support: Tensor
) -> Tensor:
    """The distribution of reward + discount * z, projected back onto the evenly spaced `support`.

    reward and discount are [B], support is [atoms], and the probabilities are [B, atoms].
    """
    returns = (reward[:, None] + discount[:, None] * support).clamp(support[0], support[-1])
    distance = (returns[:, :, None] - support).abs() / (support[1] - support[0])
    return (next_probabilities[:, :, None] * (1 - distance).clamp(min=0)).sum(1)


def sequence_targets(
    reward: Tensor, discount: Tensor, next_value: Tensor, mask: Tensor, n_step: int
) -> Tensor:
    """n-step targets along sequences, all [B, T]. Where a sequence stops, they use fewer steps."""
    goes_on = F.pad(mask[:, 1:], (0, 1))
    target = reward + discount * next_value
    for _ in range(n_step - 1):
        later = torch.where(goes_on, target.roll(-1, 1), next_value)
        target = reward + discount * later
    return target
