"""What SAC and TD3 share: bounded continuous actions, an actor, and two critics with targets."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rlbuffers.agents.agent import Agent
from rlbuffers.agents.encoder import Network
from rlbuffers.agents.learning import adam, make_target
from rlbuffers.checks import real_number
from rlbuffers.graphs.branches import run_in_parallel


class ActorCritic(Agent):
    """The networks work with scaled actions, which are flat and run from -1 to 1.

    The environment's action is `centre + radius * scaled`. The actor gives `outputs` numbers for
    each dimension of the action: 1 for a deterministic policy, 2 for a mean and a log std.
    A critic gives `atoms` numbers. The other options are as for `TD3`.
    """

    centre: Tensor
    radius: Tensor
    bounds: Tensor

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        network: Network,
        outputs: int,
        learning_rate: float,
        tau: float,
        *,
        atoms: int = 1,
        critic_hidden: Sequence[int] | None = None,
        actor_keys: Sequence[str] | None = None,
        weight_decay: float = 0,
    ) -> None:
        super().__init__()
        action_space = _bounded_box(action_space, type(self).__name__)
        self.action_shape, self.action_size = action_space.shape, math.prod(action_space.shape)
        self.tau = real_number(tau, "tau", 0, 1)
        low, high = (torch.tensor(bound).float() for bound in (action_space.low, action_space.high))
        self.register_buffer("centre", (high + low) / 2)
        self.register_buffer("radius", (high - low) / 2)
        # Rounding may move a float64 bound outwards, and an action past a float32 one.
        low = low.where(low.double() >= torch.tensor(action_space.low), low.nextafter(high))
        high = high.where(high.double() <= torch.tensor(action_space.high), high.nextafter(low))
        self.register_buffer("bounds", torch.stack([low, high]), persistent=False)

        critic_input = spaces.Tuple([observation_space, spaces.Box(-1, 1, (self.action_size,))])
        seen = _Part(network, observation_space, actor_keys) if actor_keys else None
        self.actor = _with_head(seen or network(observation_space), outputs * self.action_size)
        critic: Any = network if critic_hidden is None else partial(network, hidden=critic_hidden)  # type: ignore[call-arg]
        self.critics = nn.ModuleList(_with_head(critic(critic_input), atoms) for _ in range(2))
        self.target_critics = make_target(self.critics)
        self.critic_optimizer = adam(
            self.critics.parameters(), learning_rate, weight_decay=weight_decay
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "bounds"):  # pickled by release 0.1.0
            bounds = torch.stack([self.centre - self.radius, self.centre + self.radius])
            self.register_buffer("bounds", bounds, persistent=False)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        """The range of actions stays that of this agent's space, wherever the weights are from."""
        state.update({f"{prefix}centre": self.centre, f"{prefix}radius": self.radius})
        super()._load_from_state_dict(state, prefix, *others)

    def _unscale_action(self, action: Tensor) -> Tensor:
        action = torch.addcmul(self.centre, action.view(-1, *self.action_shape), self.radius)
        return action.clamp(*self.bounds)

    def _scale_action(self, action: Tensor) -> Tensor:
        return ((action - self.centre) / self.radius.clamp(min=1e-30)).reshape(len(action), -1)


def _bounded_box(space: spaces.Space, agent: str) -> spaces.Box:
    needs = f"{agent} needs a bounded Box of floats as its action space, but this one is {space}."
    if not isinstance(space, spaces.Box) or space.dtype.kind != "f":
        raise ValueError(f"{needs} For a Discrete, use DQN (agent=dqn).")
    # Many environments write the largest float where they mean no bound.
    largest = min(float(np.finfo(dtype).max) for dtype in (space.dtype, np.float32))
    if (np.abs([space.low, space.high]) >= largest).any():
        raise ValueError(
            f"{needs} If the wrapper ClipAction has removed the bounds, leave it out: {agent} "
            f"stays within them. Otherwise, give the space the bounds that actions should keep to."
        )
    return space


def q_values(critics: Any, obs: Any, action: Tensor) -> Tensor:
    """Q(obs, action) by each critic, [critics, B]; or their logits, [critics, B, atoms]."""
    values = run_in_parallel(*(partial(critic, (obs, action)) for critic in critics))
    return torch.stack(values).squeeze(2).float()


class _Part(nn.Module):
    """An encoder that sees only some keys of a dict observation."""

    def __init__(self, network: Network, space: spaces.Space, keys: Sequence[str]) -> None:
        super().__init__()
        if not isinstance(space, spaces.Dict) or not set(keys) <= set(space):
            raise ValueError(f"actor_keys is {keys!r}, which are not all keys of {space}.")
        self.keys = list(keys)
        self.encoder = network(spaces.Dict({key: space[key] for key in keys}))
        self.out_features = self.encoder.out_features

    def forward(self, obs: Any) -> Tensor:
        return self.encoder({key: obs[key] for key in self.keys})


def _with_head(encoder: Any, outputs: int) -> nn.Module:
    return nn.Sequential(encoder, nn.Linear(encoder.out_features, outputs))
