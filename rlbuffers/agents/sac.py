"""Soft actor-critic with a learned temperature (Haarnoja et al. 2018)."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor, nn

from rlbuffers.agents.actor_critic import ActorCritic, rate
from rlbuffers.agents.encoder import Encoder, Network
from rlbuffers.agents.learning import adam, descend, track
from rlbuffers.checks import real_number
from rlbuffers.graphs.branches import side_by_side
from rlbuffers.replay.batch import Batch


class SAC(ActorCritic):
    """`target_entropy` is by default minus the number of action dimensions."""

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
    ) -> None:
        super().__init__(observation_space, action_space, network, 2, learning_rate, tau)
        temperature = real_number(initial_temperature, "initial_temperature", 1e-30)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(temperature)))
        self.target_entropy = -self.action_size if target_entropy is None else target_entropy
        self.actor_optimizer = adam([*self.actor.parameters(), self.log_temperature], learning_rate)

    def act(self, obs: Any, state: Any, is_first: Tensor, explore: bool) -> tuple[Tensor, None]:
        mean, log_spread = self._policy(obs)
        raw = torch.addcmul(mean, log_spread.exp(), torch.randn_like(mean)) if explore else mean
        return self._for_env(raw.tanh()), None

    def update(self, batch: Batch) -> dict[str, Tensor]:
        temperature = self.log_temperature.detach().exp()
        target, (action, log_chance), q = side_by_side(
            partial(self._target, batch, temperature),
            partial(self._draw, batch.obs),
            partial(self._taken, batch),
            shared=self.actor,
        )
        error = q - target
        critic_loss = (batch.weight * error.square()).mean()
        descend(self.critic_optimizer, critic_loss)

        value = torch.minimum(*rate(self.critics, batch.obs, action))
        actor_loss = (temperature * log_chance - value).mean()
        entropy = -log_chance.detach().mean()
        temperature_loss = self.log_temperature * (entropy - self.target_entropy)
        descend(self.actor_optimizer, actor_loss + temperature_loss)
        track(self.target_critics, self.critics, self.tau)
        return {
            "critic_loss": critic_loss.detach(),
            "actor_loss": actor_loss.detach(),
            "q_values": q.detach().mean(),
            "entropy": entropy,
            "temperature": temperature,
            "td_error": error.detach().abs().amax(0),
        }

    @torch.no_grad()
    def _target(self, batch: Batch, temperature: Tensor) -> Tensor:
        action, log_chance = self._draw(batch.next_obs)
        soft = rate(self.target_critics, batch.next_obs, action).amin(0) - temperature * log_chance
        return torch.addcmul(batch.reward, batch.discount, soft)

    def _taken(self, batch: Batch) -> Tensor:
        return rate(self.critics, batch.obs, self._from_env(batch.action))

    def _policy(self, obs: Any) -> tuple[Tensor, Tensor]:
        mean, log_spread = self.actor(obs).float().chunk(2, 1)
        return mean, log_spread.clamp(-20, 2)

    def _draw(self, obs: Any) -> tuple[Tensor, Tensor]:
        """An action [B, size] from the squashed Gaussian, and its log density [B]."""
        mean, log_spread = self._policy(obs)
        noise = torch.randn_like(mean)
        raw = torch.addcmul(mean, log_spread.exp(), noise)
        # log(1 - tanh(x) ** 2) is 2 * (log 2 + x - softplus(2 x)), which does not underflow.
        surprise = torch.addcmul(log_spread, noise, noise, value=0.5)
        surprise = surprise.add(raw, alpha=2).sub(F.softplus(raw, beta=2), alpha=4)
        constant = self.action_size * (0.5 * math.log(2 * math.pi) + 2 * math.log(2))
        return raw.tanh(), -constant - surprise.sum(1)
