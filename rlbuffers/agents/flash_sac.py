"""FlashSAC (Kim et al. 2026): soft actor-critic with large, normalised networks, categorical
critics, scaled rewards, and noise that is held for several steps."""

import math
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from rlbuffers.agents.actor_critic import ActionScale, seeing
from rlbuffers.agents.agent import Agent
from rlbuffers.agents.encoder import (
    Encoder,
    Network,
    Trunk,
    holds_bytes,
    images_in,
    parts_of_features,
)
from rlbuffers.agents.layers import acting
from rlbuffers.agents.learning import Delay, adam, gradient_step, make_target, polyak_update
from rlbuffers.agents.losses import categorical_loss, squashed_gaussian
from rlbuffers.agents.reward_scale import RewardScale
from rlbuffers.agents.unit_network import UnitNetwork
from rlbuffers.agents.values import CategoricalHead
from rlbuffers.checks import real_number, whole_number
from rlbuffers.graphs.branches import run_in_parallel
from rlbuffers.replay.batch import Batch

_LOG_STD_MIN = -10
_LOG_STD_MAX = 2


class FlashSAC(Agent):
    """The defaults are the paper's.

    network: makes the features that the agent's own networks read. By default it only flattens.
    actor_width, critic_width, blocks: the size of the networks.
    atoms, v_max: critics learn a distribution of returns over so many values from -v_max to v_max.
        Rewards are scaled so that the returns fit.
    learning_rate, final_learning_rate, decay_updates: an optimiser's rate falls from the first to
        the second along a cosine, over so many of its own steps.
    policy_delay: the actor and the temperature learn at the first of each so many updates.
    target_std: the temperature is tuned towards the entropy of a Gaussian with this deviation.
    max_noise_steps: noise is held for k steps up to this, with a probability proportional to k^-2.
    actor_keys: the keys of a dict observation that the actor sees. The critics see all.
    """

    capturable = True
    steady = True

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *,
        network: Network = Trunk,
        actor_width: int = 128,
        critic_width: int = 256,
        blocks: int = 2,
        atoms: int = 101,
        v_max: float = 5.0,
        learning_rate: float = 3e-4,
        final_learning_rate: float | None = None,
        decay_updates: int = 1_000_000,
        tau: float = 0.01,
        policy_delay: int = 2,
        initial_temperature: float = 0.01,
        target_std: float = 0.15,
        max_noise_steps: int = 16,
        actor_keys: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        self.action_scale = ActionScale(action_space, type(self).__name__)
        trunk = network(observation_space)
        _check_trunk(observation_space, trunk)
        action_size = self.action_scale.size
        v_max = real_number(v_max, "v_max", 1e-30)
        atoms = whole_number(atoms, "atoms", 2)
        self.value_head = CategoricalHead(torch.linspace(-v_max, v_max, atoms))
        self.reward_scale = RewardScale(v_max)
        self.noise = HeldNoise(action_size, whole_number(max_noise_steps, "max_noise_steps", 1))

        blocks = whole_number(blocks, "blocks", 0)
        actor_width = whole_number(actor_width, "actor_width", 1)
        critic_width = whole_number(critic_width, "critic_width", 1)
        actor_trunk = seeing(network, observation_space, actor_keys)
        self.actor = Actor(actor_trunk, action_size, actor_width, blocks)
        self.critics = Critics(trunk, action_size, critic_width, blocks, atoms)
        self.target_critics = make_target(self.critics)
        self.target_critics.network.drop_running_statistics()
        self.tau = real_number(tau, "tau", 0, 1)
        self.policy_due = Delay(whole_number(policy_delay, "policy_delay", 1), first_call=True)

        temperature = real_number(initial_temperature, "initial_temperature", 1e-30)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(temperature)))
        variance = real_number(target_std, "target_std", 1e-30) ** 2
        self.target_entropy = action_size * math.log(2 * math.pi * math.e * variance) / 2

        self.learning_rate = real_number(learning_rate, "learning_rate", 0)
        if final_learning_rate is None:
            final_learning_rate = self.learning_rate / 2
        self.final_learning_rate = real_number(final_learning_rate, "final_learning_rate", 0)
        self.decay_updates = whole_number(decay_updates, "decay_updates", 1)
        self.critic_optimizer = adam(self.critics.parameters(), learning_rate)
        self.actor_optimizer = adam([*self.actor.parameters(), self.log_temperature], learning_rate)

    def initial_state(self, num_envs: int) -> dict[str, Tensor]:
        return self.noise.initial_state(num_envs)

    def act(self, obs: Any, state: Any, is_first: Tensor, explore: bool) -> tuple[Tensor, Any]:
        with acting(self.actor.trunk, explore):
            u, log_std = self.actor([obs], batch_statistics=False)
        if explore:
            state = self.noise(state)
            u = torch.addcmul(u, log_std.exp(), state["noise"])
        return self.action_scale.unscale(u.tanh()), state

    def next_variant(self) -> Mapping[str, Hashable]:
        updates, delay = self.policy_due.count, self.policy_due.period
        self.critic_optimizer.param_groups[0]["lr"] = self._rate_after(updates)
        self.actor_optimizer.param_groups[0]["lr"] = self._rate_after(updates // delay)
        return {"step_actor": self.policy_due()}

    def update(self, batch: Batch, step_actor: bool | None = None) -> dict[str, Tensor]:
        """`step_actor` comes from `next_variant`. Without it, this calls that itself."""
        if step_actor is None:
            step_actor = bool(self.next_variant()["step_actor"])
        metrics = self._update_actor(batch) if step_actor else {}
        return metrics | self._update_critics(batch)

    def _update_actor(self, batch: Batch) -> dict[str, Tensor]:
        # The next observations only count for batch norm.
        mean, log_std = self.actor([batch.obs, batch.next_obs], batch_statistics=True)
        action, log_prob = squashed_gaussian(mean, log_std, torch.randn_like(mean))
        logits = self.critics([batch.obs], [action], batch_statistics=False)
        temperature = self.log_temperature.exp()
        min_q = self.value_head.mean(logits).amin(0)
        actor_loss = (temperature.detach() * log_prob - min_q).mean()
        entropy = -log_prob.detach().mean()
        temperature_loss = temperature * (entropy - self.target_entropy)
        # The two losses share no parameter, so one step on their sum is a step on each.
        gradient_step(self.actor_optimizer, actor_loss + temperature_loss)
        self.actor.network.project()
        return {
            "actor_loss": actor_loss.detach(),
            "entropy": entropy,
            "temperature": temperature.detach(),
        }

    def _update_critics(self, batch: Batch) -> dict[str, Tensor]:
        """Both kinds of critic see (s, a) and (s', a') as one batch, so that batch norm treats the
        values that are learned as it does their targets."""
        with torch.no_grad():
            mean, log_std = self.actor([batch.next_obs], batch_statistics=False)
            next_action, next_log_prob = squashed_gaussian(mean, log_std, torch.randn_like(mean))
            divisor = self.reward_scale.divisor()
            bonus = -batch.discount * self.log_temperature.exp() * next_log_prob
            soft_reward = batch.reward / divisor + bonus
        observations = [batch.obs, batch.next_obs]
        actions = [self.action_scale.scale(batch.action), next_action]
        next_logits, logits = run_in_parallel(
            partial(self.target_critics, observations, actions, batch_statistics=True, scored=1),
            partial(self.critics, observations, actions, batch_statistics=True),
        )
        head = self.value_head
        target = head.target(soft_reward, batch.discount, head.lower(next_logits).softmax(-1))
        losses, divergence = categorical_loss(logits, target)
        critic_loss = (batch.weight * losses).mean()
        gradient_step(self.critic_optimizer, critic_loss)
        self.critics.network.project()
        polyak_update(self.target_critics, self.critics, self.tau)
        return {
            "critic_loss": critic_loss.detach(),
            "q_values": head.mean(logits.detach()).mean() * divisor,
            "reward_scale": divisor,
            "td_error": divergence.abs().amax(0),
        }

    def _rate_after(self, steps: int) -> float:
        left = (1 + math.cos(math.pi * min(steps / self.decay_updates, 1))) / 2
        return self.final_learning_rate + left * (self.learning_rate - self.final_learning_rate)


class Actor(nn.Module):
    def __init__(self, trunk: Any, action_size: int, width: int, blocks: int) -> None:
        super().__init__()
        self.trunk = trunk
        self.network = UnitNetwork(1, trunk.out_features, width, blocks, 2 * action_size)

    def forward(self, observations: list[Any], batch_statistics: bool) -> tuple[Tensor, Tensor]:
        """Runs batches of observations as one. Returns the first's mean and log std before tanh."""
        features = [self.trunk(obs) for obs in observations]
        outputs = self.network(_joined(features), batch_statistics, slice(len(features[0])))
        mean, spread = outputs[0].chunk(2, 1)
        return mean, _LOG_STD_MIN + (_LOG_STD_MAX - _LOG_STD_MIN) / 2 * (1 + spread.tanh())


class Critics(nn.Module):
    def __init__(self, trunk: Any, action_size: int, width: int, blocks: int, atoms: int) -> None:
        super().__init__()
        self.trunk = trunk
        self.network = UnitNetwork(2, trunk.out_features + action_size, width, blocks, atoms)

    def forward(
        self,
        observations: list[Any],
        actions: list[Tensor],
        batch_statistics: bool,
        scored: int = 0,
    ) -> Tensor:
        """Runs batches of B rows as one. Returns the logits [2, B, atoms] of the `scored` one."""
        pairs = zip(observations, actions, strict=True)
        inputs = [torch.cat([self.trunk(obs), action], 1) for obs, action in pairs]
        size = len(inputs[0])
        rows = slice(scored * size, (scored + 1) * size)
        return self.network(_joined(inputs), batch_statistics, rows)


class HeldNoise(nn.Module):
    """Gaussian noise that each environment keeps for k steps, with P(k) proportional to k^-2."""

    cumulative: Tensor  # P(at most k), for each k but the largest

    def __init__(self, size: int, max_steps: int) -> None:
        super().__init__()
        self.size = size
        weights = torch.arange(1.0, max_steps + 1) ** -2
        cumulative = weights.cumsum(0)[:-1] / weights.sum()
        self.register_buffer("cumulative", cumulative, persistent=False)

    def initial_state(self, num_envs: int) -> dict[str, Tensor]:
        return {"noise": torch.zeros(num_envs, self.size), "steps_left": torch.zeros(num_envs, 1)}

    def forward(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """The next state, whose `noise` is for this step. `steps_left` counts those after it."""
        noise, steps_left = state["noise"], state["steps_left"]
        is_held = steps_left > 0
        further_steps = (torch.rand_like(steps_left) >= self.cumulative).sum(1, keepdim=True)
        return {
            "noise": noise.where(is_held, torch.randn_like(noise)),
            "steps_left": (steps_left - 1).where(is_held, further_steps),
        }


def _joined(batches: list[Tensor]) -> Tensor:
    return batches[0] if len(batches) == 1 else torch.cat(batches)


def _check_trunk(space: spaces.Space, trunk: Any) -> None:
    if any(part.is_image for part in parts_of_features(trunk)):
        return
    if isinstance(trunk, Encoder) and trunk.hidden:  # as from an experiment of another agent
        raise ValueError(
            "FlashSAC has layers of its own, and network.hidden would put plain ones before them. "
            "Set network.hidden=[], and size it with agent.actor_width and agent.critic_width."
        )
    for name, leaf in images_in(space).items():
        if holds_bytes(leaf):
            raise ValueError(
                f"FlashSAC learns from states, but {name} is an image of shape {leaf.shape}. For "
                f"pixels, use DrQ-v2 (agent=drqv2)."
            )
