"""Twin delayed DDPG (Fujimoto et al. 2018), with the Huber loss that `LossAdjusted` is made for."""

import functools
import inspect
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from rlbuffers.agents.actor_critic import ActorCritic, critic_outputs
from rlbuffers.agents.encoder import Encoder, Network
from rlbuffers.agents.layers import acting
from rlbuffers.agents.learning import Delay, adam, gradient_step, make_target, polyak_update
from rlbuffers.agents.values import head_for_atoms, head_of_old_pickle
from rlbuffers.checks import real_number, whole_number
from rlbuffers.replay.batch import Batch

_SMALLEST_SIZE = 1e-8  # of the values that TD3+BC divides by


class TD3(ActorCritic):
    """The actor and the targets move at every `policy_delay`-th update. Noises are standard
    deviations, on actions that run from -1 to 1.

    bc_weight: above 0, it is TD3+BC (Fujimoto and Gu 2021). The actor also learns to take the
        batch's actions, with this weight against values that are scaled to a mean size of 1. The
        paper's alpha is its inverse, so 0.4 gives the paper's 2.5.

    These options are for thousands of environments, as in `FastTD3`:
    atoms: above 1, critics learn a distribution of returns over so many values, `v_min` to `v_max`.
    clipped_double_q: bootstraps from the lower of the two critics, and if false from their mean.
    exploration_noise_max: the environments' noises are spread from `exploration_noise` up to this.
    critic_hidden: the critics' `hidden`, where it differs from the network's.
    actor_keys: the keys of a dict observation that the actor sees. The critics see all.
    """

    capturable = True
    steady = True
    # The defaults for pickles that lack them.
    clipped_double_q = True
    bc_weight = 0.0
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
        bc_weight: float = 0.0,
    ) -> None:
        value_head = head_for_atoms(atoms, v_min, v_max)
        super().__init__(
            observation_space,
            action_space,
            network,
            actor_outputs=1,
            learning_rate=learning_rate,
            tau=tau,
            value_size=value_head.size,
            critic_hidden=critic_hidden,
            actor_keys=actor_keys,
            weight_decay=weight_decay,
        )
        self.value_head = value_head
        self.bc_weight = real_number(bc_weight, "bc_weight", 0)
        self.clipped_double_q = clipped_double_q
        self.exploration_noise = real_number(exploration_noise, "exploration_noise", 0)
        if exploration_noise_max is not None:
            self.exploration_noise_max = real_number(
                exploration_noise_max, "exploration_noise_max", self.exploration_noise
            )
        self.target_noise = real_number(target_noise, "target_noise", 0)
        self.target_noise_limit = real_number(target_noise_limit, "target_noise_limit", 0)
        self.policy_due = Delay(whole_number(policy_delay, "policy_delay", 1))
        self.target_actor = make_target(self.actor)
        self.actor_optimizer = adam(
            self.actor.parameters(), learning_rate, weight_decay=weight_decay
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "value_head"):  # pickled by release 0.1.0, which counted in a tensor
            self.value_head = head_of_old_pickle(self)
            old = self.policy_due
            self.policy_due = Delay(old.period, int(old.calls)).to(old.calls.device)

    def act(self, obs: Any, state: Any, is_first: Tensor, explore: bool) -> tuple[Tensor, None]:
        with acting(self.actor, explore):
            action = self.actor(obs).float().tanh()
        if explore and self.exploration_noise_max is not None:
            bounds = (self.exploration_noise, self.exploration_noise_max)
            noise = torch.linspace(*bounds, len(action), device=action.device)[:, None]
            action = torch.addcmul(action, torch.randn_like(action), noise).clamp(-1, 1)
        elif explore:
            action = action.add(torch.randn_like(action), alpha=self.exploration_noise).clamp(-1, 1)
        return self.action_scale.unscale(action), None

    def next_variant(self) -> Mapping[str, Hashable]:
        # An override that does not name the keyword may not pass it on, so `update` counts then.
        return {"step_actor": self.policy_due()} if _takes_step_actor(type(self).update) else {}

    def update(self, batch: Batch, step_actor: bool | None = None) -> dict[str, Tensor]:
        """`step_actor` comes from `next_variant`, and if false, the actor's loss is not computed.
        Without it, the call counts itself, and always returns that loss."""
        counts_itself = step_actor is None
        if step_actor is None:
            step_actor = self.policy_due()

        target = self._critic_target(batch)
        outputs = critic_outputs(self.critics, batch.obs, self.action_scale.scale(batch.action))
        losses, td_error = self.value_head.loss(outputs, target, self.huber_threshold)
        critic_loss = self._critic_loss(batch.weight * losses)
        gradient_step(self.critic_optimizer, critic_loss)
        metrics = {
            "critic_loss": critic_loss.detach(),
            "q_values": self.value_head.mean(outputs.detach()).mean(),
            "td_error": td_error.detach().abs().amax(0),
        }

        if step_actor or counts_itself:
            actor_loss = self._actor_loss(batch)
            metrics["actor_loss"] = actor_loss.detach()
            if step_actor:
                gradient_step(self.actor_optimizer, actor_loss)
        self._move_targets(step_actor)
        return metrics

    def _actor_loss(self, batch: Batch) -> Tensor:
        action = self.actor(batch.obs).tanh()
        values = self._values_for_actor(batch.obs, action)
        if not self.bc_weight:
            return -values.mean()
        size = values.detach().abs().mean().clamp(min=_SMALLEST_SIZE)
        cloning_loss = (action - self.action_scale.scale(batch.action)).square().mean()
        return cloning_loss - values.mean() / (self.bc_weight * size)

    @torch.no_grad()
    def _critic_target(self, batch: Batch) -> Tensor:
        """What the critics learn towards. The next action has noise, which smooths the target."""
        next_action = self._next_actor()(batch.next_obs).float().tanh()
        noise = self.target_noise * torch.randn_like(next_action)
        noise = noise.clamp(-self.target_noise_limit, self.target_noise_limit)
        next_action = (next_action + noise).clamp(-1, 1)
        outputs = critic_outputs(self.target_critics, batch.next_obs, next_action)
        head = self.value_head
        if self.clipped_double_q:
            next_distribution = head.distribution(head.lower(outputs))
        else:
            next_distribution = self._unclipped(head.distribution(outputs))
        return head.target(batch.reward, batch.discount, next_distribution)

    # `FastTD3` differs in the methods from here on.

    def _next_actor(self) -> nn.Module:
        return self.target_actor

    def _unclipped(self, of_each_critic: Tensor) -> Tensor:
        return of_each_critic.mean(0)

    def _critic_loss(self, losses: Tensor) -> Tensor:
        return losses.mean()

    def _values_for_actor(self, obs: Any, action: Tensor) -> Tensor:
        critics = [self.critics[0]] if self.clipped_double_q else self.critics
        return self.value_head.mean(critic_outputs(critics, obs, action))

    def _move_targets(self, actor_stepped: bool) -> None:
        if actor_stepped:
            polyak_update(self.target_critics, self.critics, self.tau)
            polyak_update(self.target_actor, self.actor, self.tau)


@functools.cache
def _takes_step_actor(update: Any) -> bool:
    return "step_actor" in inspect.signature(update, follow_wrapped=False).parameters
