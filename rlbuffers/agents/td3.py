"""Twin delayed DDPG (Fujimoto et al. 2018), with the Huber loss that `LossAdjusted` is made for."""

from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor

from rlbuffers.agents.actor_critic import ActorCritic, rate
from rlbuffers.agents.encoder import Encoder, Network
from rlbuffers.agents.learning import Every, adam, descend, target_of, track
from rlbuffers.agents.losses import huber
from rlbuffers.checks import real_number, whole_number
from rlbuffers.ops.torch_internals import skip_step_where
from rlbuffers.replay.batch import Batch


class TD3(ActorCritic):
    """The actor and the targets move at every `policy_delay`-th update. Noises are standard
    deviations, on actions that run from -1 to 1."""

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *,
        network: Network = Encoder,
        learning_rate: float = 3e-4,
        tau: float = 0.005,
        policy_delay: int = 2,
        exploration_noise: float = 0.1,
        target_noise: float = 0.2,
        target_noise_limit: float = 0.5,
    ) -> None:
        super().__init__(observation_space, action_space, network, 1, learning_rate, tau)
        self.exploration_noise = real_number(exploration_noise, "exploration_noise", 0)
        self.target_noise = real_number(target_noise, "target_noise", 0)
        self.target_noise_limit = real_number(target_noise_limit, "target_noise_limit", 0)
        self.policy_due = Every(whole_number(policy_delay, "policy_delay", 1))
        self.target_actor = target_of(self.actor)
        self.actor_optimizer = adam(self.actor.parameters(), learning_rate)

    def act(self, obs: Any, state: Any, is_first: Tensor, explore: bool) -> tuple[Tensor, None]:
        action = self.actor(obs).float().tanh()
        if explore:
            action = action.add(torch.randn_like(action), alpha=self.exploration_noise).clamp(-1, 1)
        return self._for_env(action), None

    def update(self, batch: Batch) -> dict[str, Tensor]:
        with torch.no_grad():
            action, limit = (
                self.target_actor(batch.next_obs).float().tanh(),
                self.target_noise_limit,
            )
            noise = (self.target_noise * torch.randn_like(action)).clamp(-limit, limit)
            value = rate(self.target_critics, batch.next_obs, (action + noise).clamp(-1, 1)).amin(0)
            target = torch.addcmul(batch.reward, batch.discount, value)
        q = rate(self.critics, batch.obs, self._from_env(batch.action))
        error = q - target
        critic_loss = (batch.weight * huber(error)).mean()
        descend(self.critic_optimizer, critic_loss)

        # A graph cannot branch, so the actor's step is always queued, and skipped on the device.
        due = self.policy_due()
        skip_step_where(self.actor_optimizer, 1 - due)
        actor_loss = -self.critics[0]((batch.obs, self.actor(batch.obs).tanh())).float().mean()
        descend(self.actor_optimizer, actor_loss)
        track(self.target_critics, self.critics, share := self.tau * due)
        track(self.target_actor, self.actor, share)
        return {
            "critic_loss": critic_loss.detach(),
            "actor_loss": actor_loss.detach(),
            "q_values": q.detach().mean(),
            "td_error": error.detach().abs().amax(0),
        }
