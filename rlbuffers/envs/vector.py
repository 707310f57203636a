"""Gives a simulator the form that the rest of the package steps."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector.utils import batch_space

from rlbuffers.envs.spaces import autoreset_mode_of, batched_parts
from rlbuffers.ops.torch_internals import pytree


class AsVectorEnv(gym.vector.VectorEnv):
    """A batched `gymnasium.Env`, such as Isaac Lab's, as the `VectorEnv` that it is."""

    def __init__(self, env: gym.Env) -> None:
        self._env = env
        self.metadata = {"autoreset_mode": autoreset_mode_of(env)}
        self.single_observation_space, self.single_action_space, self.num_envs = batched_parts(env)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def reset(self, **options: Any) -> Any:
        return self._env.reset(**options)

    def step(self, actions: Any) -> Any:
        return self._env.step(actions)

    def close_extras(self, **_: Any) -> None:
        self._env.close()


class AsNumpy(gym.vector.VectorWrapper):
    """Environments that take and give tensors on `device`, with arrays. Each step waits."""

    def __init__(self, env: gym.vector.VectorEnv, device: torch.device) -> None:
        super().__init__(env)
        self._device = device

    def reset(self, **options: Any) -> Any:
        return _as_arrays(self.env.reset(**self._as_tensors(options)))

    def step(self, actions: Any) -> Any:
        return _as_arrays(self.env.step(self._as_tensors(actions)))

    def _as_tensors(self, nest: Any) -> Any:
        return pytree.tree_map_only(
            np.ndarray, lambda a: torch.tensor(a, device=self._device), nest
        )


class ForScoring(AsNumpy):
    """A robot that explodes loses the rewards that are not finite, and gets no NaN action."""

    # Simulators often restart an environment from the state that the last `reset` drew for it.
    may_repeat_starts = True

    def step(self, actions: Any) -> Any:
        obs, reward, *rest = super().step(pytree.tree_map(np.nan_to_num, actions))
        return obs, np.where(np.isfinite(reward), reward, 0), *rest


def _as_arrays(nest: Any) -> Any:
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.numpy(force=True), nest)
