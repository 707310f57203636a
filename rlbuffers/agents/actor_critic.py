"""The parts of agents with bounded continuous actions, and the base that SAC and TD3 share."""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rlbuffers.agents.agent import Agent
from rlbuffers.agents.encoder import Network, with_layer_norm
from rlbuffers.agents.learning import adam, make_target
from rlbuffers.checks import real_number, whole_number
from rlbuffers.graphs.branches import run_in_parallel


class ActionScale(nn.Module):
    """Converts between the actions of `space` and scaled ones, which are flat and run from -1 to 1.

    An action is `centre + radius * scaled`. None of that is in the `state_dict`, so the range stays
    that of `space` wherever an agent's weights are from. `agent` is the name for errors.
    """

    centre: Tensor
    radius: Tensor
    bounds: Tensor

    def __init__(self, space: spaces.Space, agent: str = "This agent") -> None:
        super().__init__()
        space = _bounded_box(space, agent)
        self.size = math.prod(space.shape)
        low, high = (torch.tensor(bound).float() for bound in (space.low, space.high))
        self.register_buffer("centre", (high + low) / 2, persistent=False)
        self.register_buffer("radius", (high - low) / 2, persistent=False)
        # Rounding may move a float64 bound outwards, and an action past a float32 one.
        low = low.where(low.double() >= torch.tensor(space.low), low.nextafter(high))
        high = high.where(high.double() <= torch.tensor(space.high), high.nextafter(low))
        self.register_buffer("bounds", torch.stack([low, high]), persistent=False)

    def scale(self, action: Tensor) -> Tensor:
        """The environment's actions [B, ...] as scaled ones, [B, size]."""
        return ((action - self.centre) / self.radius.clamp(min=1e-30)).reshape(len(action), -1)

    def unscale(self, scaled: Tensor) -> Tensor:
        """Scaled actions [B, size] as the environment's, [B, ...]."""
        action = torch.addcmul(self.centre, scaled.view(-1, *self.centre.shape), self.radius)
        return action.clamp(*self.bounds)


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


def with_outputs(encoder: Any, outputs: int) -> nn.Module:
    """The encoder, followed by a linear layer to so many outputs."""
    return nn.Sequential(encoder, nn.Linear(encoder.out_features, outputs))


def seeing(network: Network, space: spaces.Space, keys: Sequence[str] | None) -> Any:
    """An encoder for values of `space`. With `keys`, it sees only those of a dict."""
    return _Part(network, space, keys) if keys else network(space)


def twin_critics(
    network: Network, space: spaces.Space, action_size: int, outputs: int = 1, count: int = 2
) -> nn.ModuleList:
    """Two networks, or `count`, of a value of `space` and a scaled action. The value may be an
    observation, or the features of a shared `Trunk`."""
    both = spaces.Tuple([space, spaces.Box(-1, 1, (action_size,))])
    return nn.ModuleList(with_outputs(network(both), outputs) for _ in range(count))


def critic_outputs(critics: Iterable[nn.Module], obs: Any, action: Tensor) -> Tensor:
    """What each critic says of (obs, action), [critics, B, outputs]."""
    outputs = run_in_parallel(*(partial(critic, (obs, action)) for critic in critics))
    return torch.stack(outputs).float()


class ActorCritic(Agent):
    """An actor, and critics with targets. Each has a whole `network` of its own.

    The actor gives `actor_outputs` numbers for each dimension of the action: 1 for a deterministic
    policy, 2 for a mean and a log std. A critic gives `value_size` numbers. The other options are
    as for `TD3` and `SAC`.
    """

    centre: Tensor
    radius: Tensor

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        network: Network,
        *,
        actor_outputs: int,
        learning_rate: float,
        tau: float,
        value_size: int = 1,
        critic_hidden: Sequence[int] | None = None,
        actor_keys: Sequence[str] | None = None,
        weight_decay: float = 0,
        num_critics: int = 2,
        critic_layer_norm: bool = False,
    ) -> None:
        super().__init__()
        self.action_scale = ActionScale(action_space, type(self).__name__)
        # Stored state dicts have these two keys.
        self.register_buffer("centre", self.action_scale.centre)
        self.register_buffer("radius", self.action_scale.radius)
        self.tau = real_number(tau, "tau", 0, 1)

        action_size = self.action_scale.size
        encoder = seeing(network, observation_space, actor_keys)
        self.actor = with_outputs(encoder, actor_outputs * action_size)
        if critic_hidden is not None:
            network = partial(network, hidden=critic_hidden)  # type: ignore[call-arg]
        if critic_layer_norm:
            network = partial(with_layer_norm, network)
        count = whole_number(num_critics, "num_critics", 1)
        self.critics = twin_critics(network, observation_space, action_size, value_size, count)
        self.target_critics = make_target(self.critics)
        self.critic_optimizer = adam(
            self.critics.parameters(), learning_rate, weight_decay=weight_decay
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "action_scale"):  # pickled by release 0.1.0
            ends = (self.centre - self.radius, self.centre + self.radius)
            low, high = (end.cpu().numpy() for end in getattr(self, "bounds", ends))
            self.action_scale = ActionScale(spaces.Box(low, high)).to(self.centre.device)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        """The range of actions stays that of this agent's space, wherever the weights are from."""
        state.update({f"{prefix}centre": self.centre, f"{prefix}radius": self.radius})
        super()._load_from_state_dict(state, prefix, *others)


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
