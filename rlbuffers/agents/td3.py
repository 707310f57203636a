"""Twin delayed DDPG (Fujimoto et al. 2018), with the Huber loss that `LossAdjusted` is made for."""

from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor

from rlbuffers.agents.actor_critic import ActorCritic, q_values
from rlbuffers.agents.encoder import Encoder, Network
from rlbuffers.agents.layers import acting
from rlbuffers.agents.learning import Every, adam, gradient_step, make_target, polyak_update
from rlbuffers.agents.losses import huber
from rlbuffers.checks import real_number, whole_number
from rlbuffers.ops.torch_internals import skip_step_where
from rlbuffers.replay.batch import Batch


class TD3(ActorCritic):
    """The actor and the targets move at every `policy_delay`-th update. Noises are standard
    deviations, on actions that run from -1 to 1."""

    capturable = True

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
        super().__init__(
            observation_space,
            action_space,
            network,
            outputs=1,
            learning_rate=learning_rate,
            tau=tau,
        )
        self.exploration_noise = real_number(exploration_noise, "exploration_noise", 0)
        self.target_noise = real_number(target_noise, "target_noise", 0)
        self.target_noise_limit = real_number(target_noise_limit, "target_noise_limit", 0)
        self.policy_due = Every(whole_number(policy_delay, "policy_delay", 1))
        self.target_actor = make_target(self.actor)
        self.actor_optimizer = adam(self.actor.parameters(), learning_rate)

    def act(self, obs: Any, state: Any, is_first: Tensor, explore: bool) -> tuple[Tensor, None]:
        with acting(self.actor, explore):
            action = self.actor(obs).float().tanh()
        if explore:
            action = action.add(torch.randn_like(action), alpha=self.exploration_noise).clamp(-1, 1)
        return self._unscale_action(action), None

    def update(self, batch: Batch) -> dict[str, Tensor]:
        q_target = self._q_target(batch)
        q = q_values(self.critics, batch.obs, self._scale_action(batch.action))
        td_error = q - q_target
        critic_loss = (batch.weight * huber(td_error)).mean()
        gradient_step(self.critic_optimizer, critic_loss)

        # A graph cannot branch, so the actor's step is always queued, and skipped on the device.
        due = self.policy_due()
        skip_step_where(self.actor_optimizer, 1 - due)
        action = self.actor(batch.obs).tanh()
        actor_loss = -self.critics[0]((batch.obs, action)).float().mean()
        gradient_step(self.actor_optimizer, actor_loss)
        tau = self.tau * due
        polyak_update(self.target_critics, self.critics, tau)
        polyak_update(self.target_actor, self.actor, tau)
        return {
            "critic_loss": critic_loss.detach(),
            "actor_loss": actor_loss.detach(),
            "q_values": q.detach().mean(),
            "td_error": td_error.detach().abs().amax(0),
        }

    @torch.no_grad()
    def _q_target(self, batch: Batch) -> Tensor:
        """Clipped double Q-learning, with target policy smoothing."""
        next_action = self.target_actor(batch.next_obs).float().tanh()
        noise = self.target_noise * torch.randn_like(next_action)
        noise = noise.clamp(-self.target_noise_limit, self.target_noise_limit)
        next_action = (next_action + noise).clamp(-1, 1)
        next_q = q_values(self.target_critics, batch.next_obs, next_action).amin(0)
        return torch.addcmul(batch.reward, batch.discount, next_q)
