"""`TensorRollout`: steps environments that give tensors, without reading one on the host."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rlbuffers.envs.rollout import as_stored, episode_charts, step_in_halves
from rlbuffers.envs.spaces import autoreset_of, fields_of, leaves_of_space
from rlbuffers.graphs.captured import Captured
from rlbuffers.memory.field import kept_as
from rlbuffers.memory.nest import filled, leaf_values
from rlbuffers.ops.torch_internals import pytree
from rlbuffers.replay.buffer import ReplayBuffer
from rlbuffers.replay.write.step import final_name


class TensorRollout:
    """The `Rollout` for tensors. `store` rewrites `obs` and `is_first` in place.

    The environments must reset themselves. With `capture`, adding and counting are one graph.
    """

    on_device = True

    def __init__(
        self,
        envs: gym.vector.VectorEnv,
        buffer: ReplayBuffer,
        device: torch.device,
        *,
        clip_rewards: bool = False,
        capture: bool = False,
    ) -> None:
        self.envs = envs
        self._buffer = buffer
        self._clip_rewards = clip_rewards
        self._nest = fields_of(envs.single_observation_space, "obs")
        self._next_step = autoreset_of(envs) == "next_step"
        self._send, self._receive = step_in_halves(envs)
        self._random_actions = _RandomActions(envs.single_action_space, envs.num_envs, device)
        self._store: Callable[..., None] = self._add_and_count
        if capture and buffer.writer == "device":
            self._store = Captured(self._store, device, name="Adding a step")
        self.obs: Any = None
        self.is_first, self._ended = torch.ones(2, envs.num_envs, dtype=torch.bool, device=device)
        # For each open episode: 1, its return and its length. Then their sums over ended ones.
        self._open = torch.zeros(3, envs.num_envs, dtype=torch.float64, device=device)
        self._totals = torch.zeros(3, dtype=torch.float64, device=device)

    def reset(self, seed: int | None) -> None:
        obs, _ = self.envs.reset(seed=seed)
        if self.obs is None:
            self.obs = filled(self._nest, map(torch.empty_like, self._leaves(obs)))
        self._keep(obs)
        self.is_first.fill_(True)
        self._ended.zero_()
        self._open.zero_()
        self._open[0] = 1
        self._buffer.end_episodes()

    def random_actions(self) -> Any:
        return self._random_actions()

    def send(self, action: Any) -> None:
        self._action = action
        # A robot that has exploded gets NaN from its policy, and would never come back from that.
        self._send(pytree.tree_map(torch.nan_to_num, action))

    def receive(self) -> None:
        self._result = self._receive()

    def rewards(self) -> tuple[Tensor, Tensor]:
        reward, *flags = self._outcome()
        reward = self._clipped(reward.float())
        if self._next_step:
            reward = reward.masked_fill(self._ended, torch.nan)
        return reward, torch.logical_or(*flags)

    def store(self, **extras: Any) -> None:
        next_obs, *_, info = self._result
        reward, *flags = self._outcome()
        name = final_name(info)
        finals = {key: info[key] for key in (name, f"_{name}") if name and key in info}
        next_obs = filled(self._nest, iter(self._leaves(next_obs)))
        self._store(self._action, next_obs, reward, *flags, finals, extras)

    def take_charts(self) -> dict[str, float]:
        totals = self._totals.tolist()
        self._totals.zero_()
        return episode_charts(*totals)

    def find_non_finite(self) -> None:
        """Looking would wait for the GPU. The buffer counts such steps instead."""

    @torch.no_grad()
    def _add_and_count(
        self,
        action: Any,
        next_obs: Any,
        reward: Tensor,
        terminated: Tensor,
        truncated: Tensor,
        info: dict[str, Any],
        extras: dict[str, Any],
    ) -> None:
        stored = self._clipped(reward)
        self._buffer.add(
            self.obs, action, stored, next_obs, terminated, truncated, info=info, **extras
        )
        ended = torch.logical_or(terminated, truncated)
        self._open[1] += reward.nan_to_num(0, 0, 0).reshape(len(ended), -1).sum(1)
        if self._next_step:  # after an end comes a step that only resets
            self._open[2] += ~self._ended
            self.is_first.copy_(self._ended)
            self._ended.copy_(ended)
        else:
            self._open[2] += 1
            self.is_first.copy_(ended)
        self._totals += (self._open * ended).sum(1)
        self._open[1:].masked_fill_(ended, 0)
        self._keep(next_obs)

    def _outcome(self) -> list[Tensor]:
        """The latest step's reward, `terminated` and `truncated`."""
        device = self.is_first.device
        reward, *flags = (torch.as_tensor(part, device=device) for part in self._result[1:-1])
        return [as_stored(reward, self._buffer), *flags]

    def _clipped(self, reward: Tensor) -> Tensor:
        if not self._clip_rewards:
            return reward
        return reward.clamp(-1, 1).where(reward.isfinite(), reward)

    def _keep(self, obs: Any) -> None:
        for own, given in zip(self._leaves(self.obs), self._leaves(obs), strict=True):
            own.copy_(given)

    def _leaves(self, obs: Any) -> list[Tensor]:
        return leaf_values(self._nest, obs, "obs")


def device_of(obs: Any) -> torch.device | None:
    """Returns the device of an observation's tensors, or None if it has none."""
    parts = list(obs.values()) if hasattr(obs, "keys") else obs  # a TensorDict is no pytree
    leaves = (leaf for leaf in pytree.tree_leaves(parts) if isinstance(leaf, Tensor))
    return next((leaf.device for leaf in leaves), None)


class _RandomActions:
    """Uniformly random actions on a device. Where a Box has no bounds, they lie within ±1."""

    def __init__(self, space: gym.Space, count: int, device: torch.device) -> None:
        self._nest = fields_of(space, "action")
        self._ranges = []
        for _, leaf in leaves_of_space(space, "action"):
            low, high = (
                torch.as_tensor(x, dtype=torch.float64, device=device) for x in _range(leaf)
            )
            self._ranges.append((low, high - low, (count, *leaf.shape), kept_as(leaf.dtype)))

    def __call__(self) -> Any:
        def draw(low: Tensor, span: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
            value = low + span * torch.rand(shape, dtype=torch.float64, device=low.device)
            return (value if dtype.is_floating_point else value.floor()).to(dtype)

        return filled(self._nest, (draw(*each) for each in self._ranges))


def _range(space: Any) -> tuple[Any, Any]:
    """Returns the lowest action, and a bound that all actions are below."""
    if isinstance(space, spaces.Box):
        low = np.where(space.bounded_below, space.low, np.minimum(space.high, 1) - 2.0)
        high = np.where(space.bounded_above, space.high, np.maximum(space.low, -1) + 2.0)
        return low, high + float(space.dtype.kind != "f")
    if isinstance(space, spaces.MultiBinary):
        return 0, 2
    count = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return space.start, space.start + count
