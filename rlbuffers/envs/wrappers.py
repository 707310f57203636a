"""What the trainer wraps each of its environments in."""

import copy
import warnings
from typing import Any

import gymnasium as gym
import numpy as np

Step = tuple[Any, Any, bool, bool, dict[str, Any]]

# Stable-Baselines3, CleanRL and Baselines each have classes of these names.
_SHAPING_NAMES = ("ClipRewardEnv", "EpisodicLifeEnv")
_SHAPING = (gym.wrappers.ClipReward, gym.wrappers.NormalizeReward)


class OwnObservations(gym.Wrapper):
    """An environment may write each observation over the last. Gymnasium's vector environments
    would then keep the first of the next episode as the final one, and its stacks one frame."""

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**options)
        return _copied(obs), info

    def step(self, action: Any) -> Step:
        obs, *rest = self.env.step(action)
        return _copied(obs), *rest  # type: ignore[return-value]


class RepeatAction(gym.Wrapper):
    """Takes each action `times` times, or until the episode ends, and sums the rewards."""

    def __init__(self, env: gym.Env, times: int) -> None:
        super().__init__(env)
        self._times = times

    def step(self, action: Any) -> Step:
        total: Any = 0.0
        for _ in range(self._times):
            obs, reward, terminated, truncated, info = self.env.step(action)
            total = total + reward
            if terminated or truncated:
                break
        return obs, total, terminated, truncated, info


class KeepScore(gym.Wrapper):
    """Sums the rewards at its place in a chain of wrappers, for `GiveScore` further out."""

    score: Any = 0.0
    has_ended = False

    def step(self, action: Any) -> Step:
        step = self.env.step(action)
        self.score, self.has_ended = self.score + step[1], step[2] or step[3]
        return step


class GiveScore(gym.Wrapper):
    """Undoes whatever the wrappers between `keeper` and itself do to rewards.

    It cannot undo an early end, after which a wrapper need not be able to go on. So it warns.
    """

    def __init__(self, env: gym.Env, keeper: KeepScore) -> None:
        super().__init__(env)
        self._keeper = keeper

    def step(self, action: Any) -> Step:
        self._keeper.score = 0.0
        obs, _, terminated, truncated, info = self.env.step(action)
        if terminated and not self._keeper.has_ended:
            warnings.warn(
                "One of env.wrappers ended an evaluation episode while the environment went on, so "
                "the score covers a part of it. Set eval.env.wrappers: without that wrapper for "
                "whole episodes, or with it if the end belongs to the task.",
                RuntimeWarning,
                stacklevel=1,
            )
        return obs, self._keeper.score, terminated, truncated, info


def chain_of(env: Any) -> list[Any]:
    """The wrappers from the outside in, and then the environment."""
    is_wrapper = isinstance(env, gym.Wrapper | gym.vector.VectorWrapper)
    return [env, *chain_of(env.env)] if is_wrapper else [env]


def without_shaping(env: Any) -> Any:
    """Takes out the well-known wrappers that clip or scale rewards, or end an episode at a life."""
    if not isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        return env
    inner = without_shaping(env.env)
    vector = (gym.wrappers.vector.ClipReward, gym.wrappers.vector.NormalizeReward)
    if isinstance(env, _SHAPING + vector) or type(env).__name__ in _SHAPING_NAMES:
        return inner
    if isinstance(env, gym.wrappers.AtariPreprocessing):
        env.terminal_on_life_loss = False
    env.env = inner
    return env


def _copied(obs: Any) -> Any:
    return obs.copy() if isinstance(obs, np.ndarray) else copy.deepcopy(obs)
