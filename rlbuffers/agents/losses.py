"""Targets and losses, as pure functions."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def huber(error: Tensor, threshold: float = 1.0) -> Tensor:
    """For each element, error ** 2 / 2 up to the threshold, and a straight line beyond."""
    return F.huber_loss(error, torch.zeros_like(error), reduction="none", delta=threshold)


def categorical_target(
    reward: Tensor, discount: Tensor, next_probabilities: Tensor, support: Tensor
) -> Tensor:
    """The distribution of reward + discount * z, projected back onto the evenly spaced `support`.

    reward and discount are [B], support is [atoms], and the probabilities are [..., B, atoms].
    """
    returns = torch.addcmul(reward[:, None], discount[:, None], support)
    last = len(support) - 1
    place = ((returns - support[0]) * (last / (support[-1] - support[0]))).clamp(0, last)
    # Each return gives its mass to the two nearest atoms, in proportion to how near they are.
    lower = place.long().clamp(0, last - 1)  # NaN, too, becomes an index that exists
    upper_mass = next_probabilities * (place - lower)
    lower = lower.expand_as(upper_mass)
    target = torch.zeros_like(upper_mass).scatter_add_(-1, lower, next_probabilities - upper_mass)
    return target.scatter_add_(-1, lower + 1, upper_mass)


def categorical_loss(logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """The cross-entropy [B] of `logits` against the probabilities `target`, both [B, atoms].

    The second result is their KL divergence, without a gradient. Unlike the cross-entropy, it is 0
    for a perfect fit, so it serves as a priority (Hessel et al. 2018).
    """
    cross_entropy = -(target * logits.log_softmax(-1)).sum(-1)
    return cross_entropy, cross_entropy.detach() + torch.xlogy(target, target).sum(-1)


def quantile_loss(
    quantiles: Tensor, target: Tensor, fractions: Tensor, threshold: float = 1.0
) -> tuple[Tensor, Tensor]:
    """The quantile Huber loss [..., B] of `quantiles` [..., B, N], which stand at `fractions`,
    against the returns `target` [..., B, M]. It is summed over N, and averaged over M.

    The second result is the mean absolute error of all pairs, without a gradient: a priority.
    """
    error = target[..., None, :] - quantiles[..., None]
    weight = (fractions[..., None] - (error < 0).float()).abs()
    losses = (weight * huber(error, threshold) / threshold).mean(-1).sum(-1)
    return losses, error.detach().abs().mean((-2, -1))


def scaled_log_policy(q: Tensor, temperature: float) -> Tensor:
    """temperature * log pi, for the policy pi = softmax(q / temperature). Both are [B, actions]."""
    return temperature * (q / temperature).log_softmax(-1)


def soft_quantiles(quantiles: Tensor, temperature: float) -> Tensor:
    """The quantiles [B, N] of a state's soft value, from those of its actions, [B, actions, N].

    Each is the policy's mean of quantile - temperature * log pi (Vieillard et al. 2020).
    """
    log_policy = scaled_log_policy(quantiles.mean(-1), temperature)[..., None]
    return ((log_policy / temperature).exp() * (quantiles - log_policy)).sum(-2)


def sequence_targets(
    reward: Tensor, discount: Tensor, next_value: Tensor, mask: Tensor, n_step: int
) -> Tensor:
    """n-step targets along sequences, all [B, T]. Where a sequence stops, they use fewer steps.

    The n-step target at t is reward + discount * the (n - 1)-step target at t + 1.
    """
    has_next_step = F.pad(mask[:, 1:], (0, 1))
    target = reward + discount * next_value
    for _ in range(n_step - 1):
        bootstrap = torch.where(has_next_step, target.roll(-1, 1), next_value)
        target = reward + discount * bootstrap
    return target


def sequence_priority(td_error: Tensor, num_steps: Tensor) -> Tensor:
    """R2D2's mix of the largest and the mean absolute error of each sequence, [B].

    `td_error` is [B, T], and 0 except at the `num_steps` [B] steps that are learned from.
    """
    abs_error = td_error.abs()
    return 0.9 * abs_error.amax(1) + 0.1 * abs_error.sum(1) / num_steps


def squashed_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The action tanh(u) for u = mean + std * noise, all [B, size], and its log-probability [B].

    For each dimension, -log_prob = noise ** 2 / 2 + log_std + log(2 pi) / 2 + log(1 - tanh(u)**2).
    The last term is computed as 2 log 2 + 2 u - 2 softplus(2 u), which does not underflow.
    """
    u = torch.addcmul(mean, log_std.exp(), noise)
    neg_log_prob = torch.addcmul(log_std, noise, noise, value=0.5)
    # With beta=2, torch's softplus is softplus(2 u) / 2.
    neg_log_prob = neg_log_prob.add(u, alpha=2).sub(F.softplus(u, beta=2), alpha=4)
    constant = mean.shape[1] * (0.5 * math.log(2 * math.pi) + 2 * math.log(2))
    return u.tanh(), -constant - neg_log_prob.sum(1)
