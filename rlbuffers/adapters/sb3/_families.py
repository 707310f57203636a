"""The updates that several algorithms share, each of which then adds only its loss."""

from abc import abstractmethod
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rlbuffers.adapters.sb3._captured import CapturedAlgorithm
from rlbuffers.adapters.sb3._updates import Update, polyak_update, step, td_errors, td_target
from rlbuffers.graphs.branches import run_in_parallel


class QLearning(CapturedAlgorithm):
    """DQN and QR-DQN. Their values are [B, 1], or [B, quantiles]."""

    exploration_rate: float
    max_grad_norm: Any

    @abstractmethod
    def _values_of_actions(self, obs: Any, actions: Tensor) -> Tensor: ...

    @abstractmethod
    def _greedy_target_values(self, obs: Any) -> Tensor: ...

    @abstractmethod
    def _loss_of_values(self, q: Tensor, q_target: Tensor, weights: Tensor | None) -> Tensor: ...

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, Any]:
        if deterministic or np.random.rand() >= self.exploration_rate:
            return super().predict(observation, state, episode_start, deterministic)
        if not self.policy.is_vectorized_observation(observation):
            return np.array(self.action_space.sample()), state
        part = next(iter(observation.values())) if isinstance(observation, dict) else observation
        return np.array([self.action_space.sample() for _ in part]), state

    def _stepped_optimizers(self) -> list[Optimizer]:
        return [self.policy.optimizer]

    def _update_variant(self, gradient_step: int) -> bool:
        return False

    def _captured_update(self, samples: Any, weights: Tensor | None, variant: bool) -> Update:
        @torch.no_grad()
        def target(samples: Any) -> Tensor:
            next_q = self._greedy_target_values(samples.next_observations)
            return td_target(samples, self.gamma, next_q)

        q_target, q = run_in_parallel(
            partial(target, samples),
            partial(self._values_of_actions, samples.observations, samples.actions.long()),
        )
        loss = self._loss_of_values(q, q_target, weights)
        self.policy.optimizer.zero_grad()
        loss.backward()
        if self.max_grad_norm is not None:
            nn.utils.clip_grad_norm_(self.policy.parameters(), self.max_grad_norm)
        self.policy.optimizer.step()
        return {"loss": loss}, td_errors([q], q_target, weights)


class MaximumEntropy(CapturedAlgorithm):
    """SAC, TQC and CrossQ, whose actors are paid for their entropy."""

    critic: Any
    ent_coef_optimizer: Any
    ent_coef_tensor: Tensor
    log_ent_coef: Any
    target_entropy: Any

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        super().train(gradient_steps, batch_size)

    def _stepped_optimizers(self) -> list[Optimizer]:
        optimizers = [self.actor.optimizer, self.critic.optimizer, self.ent_coef_optimizer]
        return [optimizer for optimizer in optimizers if optimizer is not None]

    def _entropy_coefficient(self) -> Tensor:
        if self.ent_coef_optimizer is None or self.log_ent_coef is None:
            return self.ent_coef_tensor
        return self.log_ent_coef.detach().exp()

    def _step_entropy_coefficient(self, log_prob: Tensor) -> dict[str, Tensor]:
        """Returns what SB3 logs of the step, which is nothing if the coefficient is fixed."""
        if self.ent_coef_optimizer is None or self.log_ent_coef is None:
            return {}
        gap = log_prob.detach() + float(self.target_entropy)
        return {"ent_coef_loss": step(self.ent_coef_optimizer, -(self.log_ent_coef * gap).mean())}


class SoftActorCritic(MaximumEntropy):
    """SAC and TQC. Each network of their critic gives [B, 1], or [B, quantiles]."""

    critic_target: Any
    target_update_interval: int
    batch_norm_stats: list[Tensor]
    batch_norm_stats_target: list[Tensor]

    @abstractmethod
    def _outputs_of_critic(self, critic: Any, obs: Any, action: Tensor) -> list[Tensor]: ...

    @abstractmethod
    def _value_for_target(self, qs: list[Tensor]) -> Tensor: ...

    @abstractmethod
    def _value_for_actor(self, qs: list[Tensor]) -> Tensor: ...

    @abstractmethod
    def _loss_of_critic(
        self, qs: list[Tensor], q_target: Tensor, weights: Tensor | None
    ) -> Tensor: ...

    def _update_variant(self, gradient_step: int) -> bool:
        return gradient_step % self.target_update_interval == 0

    def _captured_update(self, samples: Any, weights: Tensor | None, variant: bool) -> Update:
        @torch.no_grad()
        def target(samples: Any, ent_coef: Tensor) -> Tensor:
            next_obs = samples.next_observations
            next_action, next_log_prob = self.actor.action_log_prob(next_obs)
            next_qs = self._outputs_of_critic(self.critic_target, next_obs, next_action)
            soft_value = self._value_for_target(next_qs) - ent_coef * next_log_prob.reshape(-1, 1)
            return td_target(samples, self.gamma, soft_value)

        obs, ent_coef = samples.observations, self._entropy_coefficient()
        (action, log_prob), q_target, qs = run_in_parallel(
            partial(self.actor.action_log_prob, obs),
            partial(target, samples, ent_coef),
            partial(self._outputs_of_critic, self.critic, obs, samples.actions),
            shared=self.policy,
        )
        log_prob = log_prob.reshape(-1, 1)
        logged = {"ent_coef": ent_coef, **self._step_entropy_coefficient(log_prob)}
        critic_loss = self._loss_of_critic(qs, q_target, weights)
        logged["critic_loss"] = step(self.critic.optimizer, critic_loss)
        q_of_policy = self._value_for_actor(self._outputs_of_critic(self.critic, obs, action))
        actor_loss = (ent_coef * log_prob - q_of_policy).mean()
        logged["actor_loss"] = step(self.actor.optimizer, actor_loss, through=self.critic)
        if variant:
            statistics = self.batch_norm_stats_target, self.batch_norm_stats
            polyak_update(self.critic_target, self.critic, self.tau, *statistics)
        return logged, td_errors(qs, q_target, weights)
