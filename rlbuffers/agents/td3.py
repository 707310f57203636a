"""Twin delayed DDPG (Fujimoto et al. 2018), with the Huber loss that `LossAdjusted` is made for."""

from collections.abc import Sequence
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from rlbuffers.agents.actor_critic import ActorCritic, q_values
from rlbuffers.agents.encoder import Encoder, Network
from rlbuffers.agents.layers import acting
from rlbuffers.agents.learning import Every, adam, gradient_step, make_target, polyak_update
from rlbuffers.agents.losses import (
    atoms_between,
    categorical_loss,
    categorical_target,
    expected_values,
    huber,
)
from rlbuffers.checks import real_number, whole_number
from rlbuffers.ops.torch_internals import skip_step_where
from rlbuffers.replay.batch import Batch


class TD3(ActorCritic):
    """The actor and the targets move at every `policy_delay`-th update. Noises are standard
    deviations, on actions that run from -1 to 1.

    These options are for thousands of environments, as in `FastTD3`:
    atoms: above 1, critics learn a distribution of returns over so many values, `v_min` to `v_max`.
    clipped_double_q: bootstraps from the lower of the two critics, and if false from their mean.
    exploration_noise_max: the environments' noises are spread from `exploration_noise` up to this.
    critic_hidden: the critics' `hidden`, where it differs from the network's.
    actor_keys: the keys of a dict observation that the actor sees. The critics see all.
    """

    capturable = True
    steady = True
    support: Tensor
    # For pickles without them.
    atoms, clipped_double_q = 1, True
    exploration_noise_max: float | None = None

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
        atoms: int = 1,
        v_min: float = -10.0,
        v_max: float = 10.0,
        clipped_double_q: bool = True,
        exploration_noise_max: float | None = None,
        critic_hidden: Sequence[int] | None = None,
        actor_keys: Sequence[str] | None = None,
        weight_decay: float = 0.0,
    ) -> None:
        atoms = whole_number(atoms, "atoms", 1)
        super().__init__(
            observation_space,
            action_space,
            network,
            outputs=1,
            learning_rate=learning_rate,
            tau=tau,
            atoms=atoms,
            critic_hidden=critic_hidden,
            actor_keys=actor_keys,
            weight_decay=weight_decay,
        )
        self.atoms, self.clipped_double_q = atoms, clipped_double_q
        self.register_buffer("support", atoms_between(v_min, v_max, atoms), persistent=False)
        self.exploration_noise = real_number(exploration_noise, "exploration_noise", 0)
        if exploration_noise_max is not None:
            self.exploration_noise_max = real_number(
                exploration_noise_max, "exploration_noise_max", self.exploration_noise
            )
        self.target_noise = real_number(target_noise, "target_noise", 0)
        self.target_noise_limit = real_number(target_noise_limit, "target_noise_limit", 0)
        self.policy_due = Every(whole_number(policy_delay, "policy_delay", 1))
        self.target_actor = make_target(self.actor)
        self.actor_optimizer = adam(
            self.actor.parameters(), learning_rate, weight_decay=weight_decay
        )

    def act(self, obs: Any, state: Any, is_first: Tensor, explore: bool) -> tuple[Tensor, None]:
        with acting(self.actor, explore):
            action = self.actor(obs).float().tanh()
        if explore and self.exploration_noise_max is not None:
            bounds = (self.exploration_noise, self.exploration_noise_max)
            noise = torch.linspace(*bounds, len(action), device=action.device)[:, None]
            action = torch.addcmul(action, torch.randn_like(action), noise).clamp(-1, 1)
        elif explore:
            action = action.add(torch.randn_like(action), alpha=self.exploration_noise).clamp(-1, 1)
        return self._unscale_action(action), None

    def update(self, batch: Batch) -> dict[str, Tensor]:
        q_target = self._q_target(batch)
        outputs = q_values(self.critics, batch.obs, self._scale_action(batch.action))
        if self.atoms == 1:
            losses = huber(td_error := outputs - q_target, self.huber_threshold)
        else:
            losses, td_error = categorical_loss(outputs, q_target)
        critic_loss = self._critic_loss(batch.weight * losses)
        gradient_step(self.critic_optimizer, critic_loss)

        # A graph cannot branch, so the actor's step is always queued, and skipped on the device.
        due = self.policy_due()
        skip_step_where(self.actor_optimizer, 1 - due)
        action = self.actor(batch.obs).tanh()
        actor_loss = -self._action_values(batch.obs, action).mean()
        gradient_step(self.actor_optimizer, actor_loss)
        self._move_targets(due)
        return {
            "critic_loss": critic_loss.detach(),
            "actor_loss": actor_loss.detach(),
            "q_values": self._means(outputs.detach()).mean(),
            "td_error": td_error.detach().abs().amax(0),
        }

    @torch.no_grad()
    def _q_target(self, batch: Batch) -> Tensor:
        """Values or probabilities. The next action has noise, which smooths the target."""
        next_action = self._next_actor()(batch.next_obs).float().tanh()
        noise = self.target_noise * torch.randn_like(next_action)
        noise = noise.clamp(-self.target_noise_limit, self.target_noise_limit)
        next_action = (next_action + noise).clamp(-1, 1)
        outputs = q_values(self.target_critics, batch.next_obs, next_action)
        if self.atoms == 1:
            next_q = outputs.amin(0) if self.clipped_double_q else self._unclipped(outputs)
            return torch.addcmul(batch.reward, batch.discount, next_q)
        if self.clipped_double_q:
            first, second = self._means(outputs)
            probabilities = outputs[0].where((first <= second)[:, None], outputs[1]).softmax(-1)
        else:
            probabilities = self._unclipped(outputs.softmax(-1))
        return categorical_target(batch.reward, batch.discount, probabilities, self.support)

    def _next_actor(self) -> nn.Module:
        return self.target_actor

    def _unclipped(self, of_each_critic: Tensor) -> Tensor:
        return of_each_critic.mean(0)

    def _critic_loss(self, losses: Tensor) -> Tensor:
        return losses.mean()

    def _action_values(self, obs: Any, action: Tensor) -> Tensor:
        judges = [self.critics[0]] if self.clipped_double_q else self.critics
        return self._means(q_values(judges, obs, action))

    def _move_targets(self, policy_is_due: Tensor) -> None:
        tau = self.tau * policy_is_due
        polyak_update(self.target_critics, self.critics, tau)
        polyak_update(self.target_actor, self.actor, tau)

    def _means(self, outputs: Tensor) -> Tensor:
        return outputs if self.atoms == 1 else expected_values(outputs, self.support)
