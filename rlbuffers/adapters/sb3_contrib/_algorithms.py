"""sb3-contrib's off-policy algorithms, each with its update in a form that never waits."""

from typing import Any

import sb3_contrib
import torch
from sb3_contrib.crossq.policies import CrossQCritic
from sb3_contrib.tqc.policies import Critic
from torch import Tensor
from torch.nn import functional as F

from rlbuffers.adapters.sb3._families import MaximumEntropy, QLearning, SoftActorCritic
from rlbuffers.adapters.sb3._updates import (
    Update,
    q_values,
    smallest,
    squared_errors,
    step,
    td_errors,
    td_target,
)
from rlbuffers.adapters.sb3_contrib._renorm import renormalize_without_waiting


class QRDQN(QLearning, sb3_contrib.QRDQN):
    """`sb3_contrib.QRDQN`, with our buffer and a captured update and policy."""

    def _values_of_actions(self, obs: Any, actions: Tensor) -> Tensor:
        return _quantiles_of(self.quantile_net(obs), actions)

    def _greedy_target_values(self, obs: Any) -> Tensor:
        quantiles = self.quantile_net_target(obs)
        return _quantiles_of(quantiles, quantiles.mean(1).argmax(1, keepdim=True))

    def _loss_of_values(self, q: Tensor, q_target: Tensor, weights: Tensor | None) -> Tensor:
        return q.shape[1] * _quantile_huber_loss(q[:, None], q_target, weights)


class TQC(SoftActorCritic, sb3_contrib.TQC):
    """`sb3_contrib.TQC`, with our buffer and a captured update and policy."""

    def _outputs_of_critic(self, critic: Any, obs: Any, action: Tensor) -> list[Tensor]:
        return q_values(critic, obs, action, Critic)

    def _value_for_target(self, qs: list[Tensor]) -> Tensor:
        dropped = self.top_quantiles_to_drop_per_net * self.critic.n_critics
        return torch.cat(qs, 1).sort()[0][:, : self.critic.quantiles_total - dropped]

    def _value_for_actor(self, qs: list[Tensor]) -> Tensor:
        return torch.cat(qs, 1).mean(1, keepdim=True)

    def _loss_of_critic(self, qs: list[Tensor], q_target: Tensor, weights: Tensor | None) -> Tensor:
        return _quantile_huber_loss(torch.stack(qs, 1), q_target, weights)


class CrossQ(MaximumEntropy, sb3_contrib.CrossQ):
    """`sb3_contrib.CrossQ`, with our buffer and a captured update and policy."""

    def _make_policy_capturable(self) -> None:
        super()._make_policy_capturable()
        renormalize_without_waiting(self.policy)

    def _entropy_coefficient(self) -> Tensor:
        """Unlike SAC's, it keeps the learned value if its optimiser is taken away."""
        if self.log_ent_coef is None:
            return self.ent_coef_tensor
        return self.log_ent_coef.detach().exp()

    def _update_variant(self, gradient_step: int) -> bool:
        return self._n_updates % self.policy_delay == 0

    def _captured_update(self, samples: Any, weights: Tensor | None, variant: bool) -> Update:
        actor, critic = self.actor, self.critic
        obs, next_obs = samples.observations, samples.next_observations
        ent_coef = self._entropy_coefficient()
        actor.set_bn_training_mode(False)
        with torch.no_grad():
            next_action, next_log_prob = actor.action_log_prob(next_obs)

        # One pass, so that the batch's statistics are those of both distributions of actions.
        both = torch.cat([obs, next_obs]), torch.cat([samples.actions, next_action])
        critic.set_bn_training_mode(True)  # the actor may share its extractor
        joint = q_values(critic, *both, CrossQCritic)
        critic.set_bn_training_mode(False)
        qs = [q[: len(obs)] for q in joint]
        next_q = smallest([q.detach()[len(obs) :] for q in joint])
        q_target = td_target(samples, self.gamma, next_q - ent_coef * next_log_prob.reshape(-1, 1))
        critic_loss = 0.5 * squared_errors(qs, q_target, weights)
        logged = {"ent_coef": ent_coef, "critic_loss": step(critic.optimizer, critic_loss)}

        if variant:
            actor.set_bn_training_mode(True)
            action, log_prob = actor.action_log_prob(obs)
            actor.set_bn_training_mode(False)
            log_prob = log_prob.reshape(-1, 1)
            logged |= self._step_entropy_coefficient(log_prob)
            q_of_policy = smallest(q_values(critic, obs, action, CrossQCritic))
            actor_loss = (ent_coef * log_prob - q_of_policy).mean()
            logged["actor_loss"] = step(actor.optimizer, actor_loss, through=critic)
        return logged, td_errors(qs, q_target, weights)


def _quantiles_of(quantiles: Tensor, actions: Tensor) -> Tensor:
    """From [B, quantiles, actions] and [B, 1], to [B, quantiles]."""
    return quantiles.gather(2, actions[:, None].expand(-1, quantiles.shape[1], 1)).squeeze(2)


def _quantile_huber_loss(quantiles: Tensor, targets: Tensor, weights: Tensor | None) -> Tensor:
    """The mean over all pairs of [B, networks, quantiles] and [B, targets]."""
    count = quantiles.shape[2]
    levels = (
        torch.arange(count, device=quantiles.device, dtype=torch.float)[:, None] + 0.5
    ) / count
    quantiles, targets = torch.broadcast_tensors(quantiles[..., None], targets[:, None, None])
    asymmetry = torch.where(targets < quantiles, 1 - levels, levels)
    losses = asymmetry * F.smooth_l1_loss(quantiles, targets, reduction="none")
    if weights is None:
        return losses.mean()
    return (weights * losses.flatten(1).mean(1, keepdim=True)).mean()
