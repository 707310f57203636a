"""SB3's off-policy algorithms, each with SB3's update in a form that never waits for the GPU."""

from functools import partial
from typing import Any

import numpy as np
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.policies import ContinuousCritic
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from rlbuffers.adapters.sb3._captured import CapturedAlgorithm
from rlbuffers.graphs.branches import run_in_parallel
from rlbuffers.ops.torch_internals import (
    GLOBAL_MODULE_HOOKS,
    foreach_copy,
    foreach_lerp,
    has_hooks,
    hooks_of_tensor,
)

Update = tuple[dict[str, Tensor], Tensor]


class DQN(CapturedAlgorithm, sb3.DQN):
    """`stable_baselines3.DQN`, with our buffer and a captured update and policy."""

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
            next_q = self.q_net_target(samples.next_observations).amax(1, keepdim=True)
            return _td_target(samples, self.gamma, next_q)

        q_target, q = run_in_parallel(
            partial(target, samples), partial(self.q_net, samples.observations)
        )
        q = q.gather(1, samples.actions.long())
        loss = _weighted(F.smooth_l1_loss, q, q_target, weights)
        self.policy.optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.policy.parameters(), self.max_grad_norm)
        self.policy.optimizer.step()
        return {"loss": loss}, _td_errors([q], q_target, weights)


class SAC(CapturedAlgorithm, sb3.SAC):
    """`stable_baselines3.SAC`, with our buffer and a captured update and policy."""

    def train(self, gradient_steps: int, batch_size: int = 64) -> None:
        super().train(gradient_steps, batch_size)

    def _stepped_optimizers(self) -> list[Optimizer]:
        optimizers = [self.actor.optimizer, self.critic.optimizer, self.ent_coef_optimizer]
        return [optimizer for optimizer in optimizers if optimizer is not None]

    def _update_variant(self, gradient_step: int) -> bool:
        return gradient_step % self.target_update_interval == 0

    def _captured_update(self, samples: Any, weights: Tensor | None, variant: bool) -> Update:
        if self.use_sde:
            self.actor.reset_noise()
        learned = self.log_ent_coef if self.ent_coef_optimizer is not None else None
        ent_coef = self.ent_coef_tensor if learned is None else learned.detach().exp()

        @torch.no_grad()
        def target(samples: Any, ent_coef: Tensor) -> Tensor:
            next_action, next_log_prob = self.actor.action_log_prob(samples.next_observations)
            next_q = _smallest(
                _q_values(self.critic_target, samples.next_observations, next_action)
            )
            return _td_target(samples, self.gamma, next_q - ent_coef * next_log_prob.reshape(-1, 1))

        (action, log_prob), q_target, q_values = run_in_parallel(
            partial(self.actor.action_log_prob, samples.observations),
            partial(target, samples, ent_coef),
            partial(_q_values, self.critic, samples.observations, samples.actions),
            shared=self.policy,
        )
        log_prob = log_prob.reshape(-1, 1)
        logged = {"ent_coef": ent_coef}
        if learned is not None and self.ent_coef_optimizer is not None:
            gap = log_prob.detach() + float(self.target_entropy)
            logged["ent_coef_loss"] = _step(self.ent_coef_optimizer, -(learned * gap).mean())
        critic_loss = 0.5 * _critic_loss(q_values, q_target, weights)
        logged["critic_loss"] = _step(self.critic.optimizer, critic_loss)
        q_of_policy = _smallest(_q_values(self.critic, samples.observations, action))
        actor_loss = (ent_coef * log_prob - q_of_policy).mean()
        logged["actor_loss"] = _step(self.actor.optimizer, actor_loss, through=self.critic)
        if variant:
            statistics = self.batch_norm_stats_target, self.batch_norm_stats
            _polyak_update(self.critic_target, self.critic, self.tau, *statistics)
        return logged, _td_errors(q_values, q_target, weights)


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
            next_q = _smallest(
                _q_values(self.critic_target, samples.next_observations, next_action)
            )
            return _td_target(samples, self.gamma, next_q)

        q_target, q_values = run_in_parallel(
            partial(target, samples),
            partial(_q_values, self.critic, samples.observations, samples.actions),
            shared=self.policy,
        )
        critic_loss = _critic_loss(q_values, q_target, weights)
        logged = {"critic_loss": _step(self.critic.optimizer, critic_loss)}
        if variant:
            q_of_policy = self.critic.q1_forward(
                samples.observations, self.actor(samples.observations)
            )
            logged["actor_loss"] = _step(
                self.actor.optimizer, -q_of_policy.mean(), through=self.critic
            )
            statistics = self.critic_batch_norm_stats_target, self.critic_batch_norm_stats
            _polyak_update(self.critic_target, self.critic, self.tau, *statistics)
            statistics = self.actor_batch_norm_stats_target, self.actor_batch_norm_stats
            _polyak_update(self.actor_target, self.actor, self.tau, *statistics)
        return logged, _td_errors(q_values, q_target, weights)


class DDPG(TD3, sb3.DDPG):
    """`stable_baselines3.DDPG`, with our buffer and a captured update and policy."""


def _q_values(critic: Any, obs: Any, action: Tensor) -> list[Tensor]:
    """`critic(obs, action)`, with its networks side by side."""
    if type(critic) is not ContinuousCritic or has_hooks(critic) or any(GLOBAL_MODULE_HOOKS):
        return list(critic(obs, action))
    with torch.set_grad_enabled(torch.is_grad_enabled() and not critic.share_features_extractor):
        features = critic.extract_features(obs, critic.features_extractor)
    both = torch.cat([features, action], dim=1)
    return run_in_parallel(*(partial(network, both) for network in critic.q_networks))


def _smallest(q_values: list[Tensor]) -> Tensor:
    return q_values[0] if len(q_values) == 1 else torch.cat(q_values, 1).min(1, keepdim=True)[0]


def _td_target(samples: Any, gamma: float, next_value: Tensor) -> Tensor:
    discounts = gamma if samples.discounts is None else samples.discounts
    return samples.rewards + (1 - samples.dones) * discounts * next_value


def _weighted(loss: Any, q: Tensor, q_target: Tensor, weights: Tensor | None) -> Tensor:
    if weights is None:
        return loss(q, q_target)
    return (weights * loss(q, q_target, reduction="none")).mean()


def _critic_loss(q_values: list[Tensor], q_target: Tensor, weights: Tensor | None) -> Tensor:
    first, *others = (_weighted(F.mse_loss, q, q_target, weights) for q in q_values)
    return sum(others, first)


def _td_errors(q_values: list[Tensor], q_target: Tensor, weights: Tensor | None) -> Any:
    """[B]: the largest over the critics. Only priorities need them."""
    if weights is None:
        return None
    return (torch.cat(q_values, 1).detach() - q_target).abs().amax(1)


def _step(optimizer: Optimizer, loss: Tensor, through: nn.Module | None = None) -> Tensor:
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
def _polyak_update(
    target: nn.Module,
    online: nn.Module,
    tau: float,
    target_stats: list[Tensor],
    stats: list[Tensor],
) -> None:
    foreach_lerp(list(target.parameters()), list(online.parameters()), tau)
    if stats:
        foreach_copy(target_stats, stats)
