"""`Rollout`: steps Gymnasium environments, and keeps track of their episodes."""

from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from rlbuffers.envs.spaces import autoreset_of
from rlbuffers.ops.torch_internals import pytree
from rlbuffers.replay.buffer import ReplayBuffer


class Episode(NamedTuple):
    env: int
    total_reward: float
    length: int


class Rollout:
    """`obs` and `is_first` are what to act on next. Returns are of unclipped rewards."""

    def __init__(self, envs: gym.vector.VectorEnv, *, clip_rewards: bool = False) -> None:
        self.envs, self._clip_rewards = envs, clip_rewards
        self._mode = autoreset_of(envs)
        # An environment may write its next observation over the last. ALE's makes a new array.
        self._may_overwrite = type(envs).__module__ != "ale_py.vector_env"
        self._last_step: tuple[Any, ...] = ()
        self._info: Any = None

    def reset(self, seed: int | None) -> None:
        self.obs, _ = self.envs.reset(seed=seed)
        count = self.envs.num_envs
        self.is_first, self._ended = np.ones(count, bool), np.zeros(count, bool)
        self._returns, self._lengths = np.zeros(count), np.zeros(count, np.int64)

    def step(self, action: Any) -> list[Episode]:
        """Steps every environment, and returns the episodes that ended."""
        obs = self.obs
        if self._may_overwrite:
            obs = obs.copy() if isinstance(obs, np.ndarray) else _copy_obs(obs)
        self.obs, reward, terminated, truncated, self._info = self.envs.step(action)
        stored_reward = np.clip(reward, -1, 1) if self._clip_rewards else reward
        self._last_step = (obs, action, stored_reward, self.obs, terminated, truncated)
        self._returns += reward if np.ndim(reward) == 1 else np.sum(reward, axis=1)
        self._lengths += 1
        ended = np.logical_or(terminated, truncated)
        if self._mode == "next_step":  # after an end comes a step that only resets
            self.is_first, self._ended = self._ended, ended
            self._lengths -= self.is_first
        else:
            self.is_first = ended
        if not ended.any():
            return []
        envs = ended.nonzero()[0].tolist()
        episodes = [Episode(e, float(self._returns[e]), int(self._lengths[e])) for e in envs]
        self._returns[ended] = self._lengths[ended] = 0
        if self._mode is None:
            final_obs = _copy_obs(self.obs)  # the reset may overwrite it
            self._last_step = (obs, action, stored_reward, final_obs, terminated, truncated)
            self.obs, _ = self.envs.reset(options={"reset_mask": ended})
        return episodes

    def add_to(self, buffer: ReplayBuffer, **extras: Any) -> None:
        """Adds the latest step."""
        step = self._last_step
        if buffer.num_envs is None:
            step = pytree.tree_map(lambda part: part[0], step)
        buffer.add(*step, info=self._info, **extras)

    def unfinished(self, env: int) -> Episode:
        return Episode(env, float(self._returns[env]), int(self._lengths[env]))


def seed_for(*numbers: int) -> int:
    """Hashes `numbers`, such as a run's seed and a rank, to a seed that fits a signed int32.

    How many there are counts too, so callers pad with zeros to get a stream of their own.
    """
    return int(np.random.SeedSequence([len(numbers), *numbers]).generate_state(1)[0] >> 2)


def episode_charts(episodes: list[Episode]) -> dict[str, float]:
    """The means of the episodes that ended at one step, under their tags."""
    if not episodes:
        return {}
    return {
        "charts/episodic_return": sum(e.total_reward for e in episodes) / len(episodes),
        "charts/episodic_length": sum(e.length for e in episodes) / len(episodes),
    }


def _copy_obs(obs: Any) -> Any:
    return pytree.tree_map_only(np.ndarray, np.copy, obs)
