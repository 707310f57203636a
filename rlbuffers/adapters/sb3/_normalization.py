"""What `VecNormalize` does to a batch, done on the batch's device."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor

from rlbuffers.ops.torch_internals import pytree

_METHODS = ("normalize_obs", "_normalize_obs", "normalize_reward")


class Normalization(NamedTuple):
    """The statistics are arrays, so that they can be the inputs of a captured call.

    The methods need them as tensors.
    """

    obs_moments: Any = None  # the mean and the deviation, stacked; by key for a Dict
    clip_obs: float = 0.0
    return_deviation: Any = None
    clip_reward: float = 0.0

    @classmethod
    def of(cls, env: VecNormalize | None) -> "Normalization":
        if env is None:
            return cls()

        def moments(running: Any) -> np.ndarray:
            return np.array([running.mean, np.sqrt(running.var + env.epsilon)])

        return cls(
            _for_each_key(moments, env.obs_rms) if env.norm_obs else None,
            env.clip_obs,
            np.array(np.sqrt(env.ret_rms.var + env.epsilon)) if env.norm_reward else None,
            env.clip_reward,
        )

    @property
    def changes_rewards(self) -> bool:
        return self.return_deviation is not None

    def to(self, device: torch.device) -> "Normalization":
        def moved(statistic: Any) -> Tensor | None:
            if statistic is None:
                return None
            return torch.as_tensor(statistic).to(device, non_blocking=device.type == "cuda")

        if self.obs_moments is None and self.return_deviation is None:
            return self
        moments, deviation = _for_each_key(moved, self.obs_moments), moved(self.return_deviation)
        return Normalization(moments, self.clip_obs, deviation, self.clip_reward)

    def obs(self, obs: Any) -> Any:
        def leaf(value: Tensor, moments: Tensor) -> Tensor:
            return ((value - moments[0]) / moments[1]).clamp(-self.clip_obs, self.clip_obs).float()

        if isinstance(self.obs_moments, dict):
            return obs | {key: leaf(obs[key], moments) for key, moments in self.obs_moments.items()}
        return obs if self.obs_moments is None else leaf(obs, self.obs_moments)

    def reward(self, reward: Tensor) -> Tensor:
        if self.return_deviation is None:
            return reward
        scaled = (reward / self.return_deviation).float()
        return scaled.clamp(-self.clip_reward, self.clip_reward)


class OwnRule:
    """Takes the place of `Normalization` by calling the environment's methods, on the host."""

    changes_rewards = True

    def __init__(self, env: VecNormalize) -> None:
        self._env = env

    def to(self, device: torch.device) -> "OwnRule":
        return self

    def obs(self, obs: Any) -> Any:
        device = pytree.tree_leaves(obs)[0].device
        arrays = self._env.normalize_obs(pytree.tree_map(lambda x: x.numpy(force=True), obs))
        return pytree.tree_map(lambda array: torch.tensor(array, device=device), arrays)

    def reward(self, reward: Tensor) -> Tensor:
        columns = reward.reshape(len(reward), -1).numpy(force=True)  # SB3's shape
        return reward.new_tensor(self._env.normalize_reward(columns)).reshape(reward.shape)


AnyNormalization = Normalization | OwnRule


def _for_each_key(function: Callable[[Any], Any], statistics: Any) -> Any:
    """For a Dict's statistics or a Box's. `tree_map` would take 2% of a step."""
    if isinstance(statistics, dict):
        return {key: function(each) for key, each in statistics.items()}
    return function(statistics)


def with_normalized_obs(samples: Any, normalization: AnyNormalization) -> Any:
    obs, next_obs = map(normalization.obs, (samples.observations, samples.next_observations))
    return samples._replace(observations=obs, next_observations=next_obs)


def normalization_of(env: VecNormalize | None) -> AnyNormalization:
    return Normalization.of(env) if env is None or is_standard(env) else OwnRule(env)


def is_standard(env: VecNormalize | None) -> bool:
    """Whether it normalises as `Normalization` does, and not by a rule of its own."""
    return env is None or all(
        getattr(getattr(env, name), "__func__", None) is getattr(VecNormalize, name)
        for name in _METHODS
    )
