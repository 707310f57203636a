"""SB3's off-policy algorithms, each with SB3's update in a form that never waits for the GPU."""

from functools import partial
from typing import Any

import stable_baselines3 as sb3
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.optim import Optimizer

from rlbuffers.adapters.sb3._captured import CapturedAlgorithm
from rlbuffers.adapters.sb3._families import QLearning, SoftActorCritic
from rlbuffers.adapters.sb3._updates import (
    Update,
    polyak_update,
    q_values,
    smallest,
    squared_errors,
    step,
    td_errors,
    td_target,
    weighted,
)
from rlbuffers.graphs.branches import run_in_parallel


class DQN(QLearning, sb3.DQN):
    """`stable_baselines3.DQN`, with our buffer and a captured update and policy."""

    def _values_of_actions(self, obs: Any, actions: Tensor) -> Tensor:
        return self.q_net(obs).gather(1, actions)

    def _greedy_target_values(self, obs: Any) -> Tensor:
        return self.q_net_target(obs).amax(1, keepdim=True)

    def _loss_of_values(self, q: Tensor, q_target: Tensor, weights: Tensor | None) -> Tensor:
        return weighted(F.smooth_l1_loss, q, q_target, weights)


class SAC(SoftActorCritic, sb3.SAC):
    """`stable_baselines3.SAC`, with our buffer and a captured update and policy."""

    def _outputs_of_critic(self, critic: Any, obs: Any, action: Tensor) -> list[Tensor]:
        return q_values(critic, obs, action)

    def _value_for_target(self, qs: list[Tensor]) -> Tensor:
        return smallest(qs)

    def _value_for_actor(self, qs: list[Tensor]) -> Tensor:
        return smallest(qs)

    def _loss_of_critic(self, qs: list[Tensor], q_target: Tensor, weights: Tensor | None) -> Tensor:
        return 0.5 * squared_errors(qs, q_target, weights)


class TD3(CapturedAlgorithm, sb3.TD3):
    """`stable_baselines3.TD3`, with our buffer and a captured update and policy."""

    def _stepped_optimizers(self) -> list[Optimizer]:
        return [self.actor.optimizer, self.critic.optimizer]

    def _update_variant(self, gradient_step: int) -> bool:
        return self._n_updates % self.policy_delay == 0

    def _captured_update(self, samples: Any, weights: Tensor | None, variant: bool) -> Update:
        @torch.no_grad()
        def target(samples: Any) -> Tensor:
            noise = torch.empty_like(samples.actions).normal_(0, self.target_policy_noise)
            noise = noise.clamp(-self.target_noise_clip, self.target_noise_clip)
            next_action = (self.actor_target(samples.next_observations) + noise).clamp(-1, 1)
            next_q = smallest(q_values(self.critic_target, samples.next_observations, next_action))
            return td_target(samples, self.gamma, next_q)

        q_target, qs = run_in_parallel(
            partial(target, samples),
            partial(q_values, self.critic, samples.observations, samples.actions),
            shared=self.policy,
        )
        critic_loss = squared_errors(qs, q_target, weights)
        logged = {"critic_loss": step(self.critic.optimizer, critic_loss)}
        if variant:
            q_of_policy = self.critic.q1_forward(
                samples.observations, self.actor(samples.observations)
            )
            logged["actor_loss"] = step(
                self.actor.optimizer, -q_of_policy.mean(), through=self.critic
            )
            statistics = self.critic_batch_norm_stats_target, self.critic_batch_norm_stats
            polyak_update(self.critic_target, self.critic, self.tau, *statistics)
            statistics = self.actor_batch_norm_stats_target, self.actor_batch_norm_stats
            polyak_update(self.actor_target, self.actor, self.tau, *statistics)
        return logged, td_errors(qs, q_target, weights)


class DDPG(TD3, sb3.DDPG):
    """`stable_baselines3.DDPG`, with our buffer and a captured update and policy."""
