"""Soft actor-critic with a learned temperature (Haarnoja et al. 2018)."""

import math
from functools import partial, reduce
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from rlbuffers.agents.actor_critic import ActorCritic, critic_outputs
from rlbuffers.agents.encoder import Encoder, Network
from rlbuffers.agents.layers import acting
from rlbuffers.agents.learning import adam, gradient_step, polyak_update
from rlbuffers.agents.losses import squashed_gaussian
from rlbuffers.checks import real_number, whole_number
from rlbuffers.graphs.branches import run_in_parallel
from rlbuffers.replay.batch import Batch

_LOG_STD_MIN = -20
_LOG_STD_MAX = 2


class SAC(ActorCritic):
    """`target_entropy` is by default minus the number of action dimensions.

    These options are for RLPD (Ball et al. 2023):
    num_critics: how many critics learn. The target and the actor take the lowest of them.
    min_over: each target instead takes the lowest of so many, drawn anew for each update, and the
        actor takes the mean of all.
    critic_layer_norm: puts a layer norm before each ReLU of the critics' hidden layers.
    entropy_in_target: if false, the critics learn the return without the entropy bonus.
    """

    capturable = True
    steady = True
    # The defaults for pickles that lack them.
    min_over: int | None = None
    entropy_in_target = True

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *,
        network: Network = Encoder,
        learning_rate: float = 3e-4,
        tau: float = 0.005,
        initial_temperature: float = 1.0,
        target_entropy: float | None = None,
        num_critics: int = 2,
        min_over: int | None = None,
        critic_layer_norm: bool = False,
        entropy_in_target: bool = True,
    ) -> None:
        super().__init__(
            observation_space,
            action_space,
            network,
            actor_outputs=2,
            learning_rate=learning_rate,
            tau=tau,
            num_critics=num_critics,
            critic_layer_norm=critic_layer_norm,
        )
        if min_over is not None:
            self.min_over = whole_number(min_over, "min_over", 1)
            if min_over > num_critics:
                raise ValueError(f"min_over is {min_over}, but num_critics is only {num_critics}.")
        self.entropy_in_target = entropy_in_target
        temperature = real_number(initial_temperature, "initial_temperature", 1e-30)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(temperature)))
        self.target_entropy = -self.action_scale.size if target_entropy is None else target_entropy
        self.actor_optimizer = adam([*self.actor.parameters(), self.log_temperature], learning_rate)

    def act(self, obs: Any, state: Any, is_first: Tensor, explore: bool) -> tuple[Tensor, None]:
        with acting(self.actor, explore):
            mean, log_std = self._gaussian(obs)
        u = torch.addcmul(mean, log_std.exp(), torch.randn_like(mean)) if explore else mean
        return self.action_scale.unscale(u.tanh()), None

    def update(self, batch: Batch) -> dict[str, Tensor]:
        temperature = self.log_temperature.detach().exp()
        q_target, (action, log_prob), q = run_in_parallel(
            partial(self._q_target, batch, temperature),
            partial(self._sample, batch.obs),
            partial(self._q_taken, batch),
            shared=self.actor,
        )
        td_error = q - q_target
        critic_loss = (batch.weight * td_error.square()).mean()
        gradient_step(self.critic_optimizer, critic_loss)

        actor_loss = (temperature * log_prob - self._value_for_actor(batch.obs, action)).mean()
        entropy = -log_prob.detach().mean()
        temperature_loss = self.log_temperature * (entropy - self.target_entropy)
        # The two losses share no parameter, so one step on their sum is a step on each.
        gradient_step(self.actor_optimizer, actor_loss + temperature_loss)
        polyak_update(self.target_critics, self.critics, self.tau)
        return {
            "critic_loss": critic_loss.detach(),
            "actor_loss": actor_loss.detach(),
            "q_values": q.detach().mean(),
            "entropy": entropy,
            "temperature": temperature,
            "td_error": td_error.detach().abs().amax(0),
        }

    @torch.no_grad()
    def _q_target(self, batch: Batch, temperature: Tensor) -> Tensor:
        next_action, next_log_prob = self._sample(batch.next_obs)
        next_q = _q_values(self.target_critics, batch.next_obs, next_action)
        if self.min_over is not None:
            # Drawn on the device, so that each replay of a graph has a subset of its own.
            chosen = torch.rand(len(next_q), device=next_q.device).topk(self.min_over).indices
            next_q = next_q.index_select(0, chosen)
        value = next_q.amin(0)
        if self.entropy_in_target:
            value = value - temperature * next_log_prob
        return torch.addcmul(batch.reward, batch.discount, value)

    def _value_for_actor(self, obs: Any, action: Tensor) -> Tensor:
        q = _q_values(self.critics, obs, action)
        return reduce(torch.minimum, q.unbind()) if self.min_over is None else q.mean(0)

    def _q_taken(self, batch: Batch) -> Tensor:
        return _q_values(self.critics, batch.obs, self.action_scale.scale(batch.action))

    def _gaussian(self, obs: Any) -> tuple[Tensor, Tensor]:
        """The policy's mean and log std, before tanh."""
        mean, log_std = self.actor(obs).float().chunk(2, 1)
        return mean, log_std.clamp(_LOG_STD_MIN, _LOG_STD_MAX)

    def _sample(self, obs: Any) -> tuple[Tensor, Tensor]:
        """A scaled action [B, size] from the policy, and its log-probability [B]."""
        mean, log_std = self._gaussian(obs)
        return squashed_gaussian(mean, log_std, torch.randn_like(mean))


def _q_values(critics: nn.ModuleList, obs: Any, action: Tensor) -> Tensor:
    """Q(obs, action) by each critic, [critics, B]."""
    return critic_outputs(critics, obs, action).squeeze(2)
