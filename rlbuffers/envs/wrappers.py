"""What the trainer wraps each of its environments in."""

import copy
import random
import signal
import warnings
from collections.abc import Iterable
from numbers import Real
from typing import Any

import gymnasium as gym
import numpy as np
import torch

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


class Batchable(gym.Wrapper):
    """Gives what Gymnasium's vector environments can stack: a reward and flags that are scalars,
    and of `info` only the numbers. Its other entries may differ in shape or in kind."""

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        obs, info = self.env.reset(**options)
        return obs, _numbers_in(info)

    def step(self, action: Any) -> Step:
        obs, reward, terminated, truncated, info = self.env.step(action)
        if not isinstance(reward, float):
            if (rewards := np.asarray(reward)).size != 1:
                raise ValueError(
                    f"The reward has shape {rewards.shape}, but must be one number. Weigh its "
                    f"parts with a wrapper in env.wrappers, and in eval.env.wrappers if that is set"
                )
            reward = float(rewards.item())
        return obs, reward, bool(terminated), bool(truncated), _numbers_in(info)


class InOwnProcess(gym.Wrapper):
    """Seeds the worker process that an environment is alone in, and lets it outlast signals."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        # A fork copies the global generators, so environments that use them would all play alike.
        if seed is not None:
            random.seed(seed)
            np.random.seed(seed)
            torch.default_generator.manual_seed(seed)
        return self.env.reset(seed=seed, options=options)

    def outlast(self, signals: Iterable[int]) -> None:
        outlast(signals)


def outlast(signals: Iterable[int]) -> None:
    """Lets this process go on after these signals. Unlike ignored or blocked ones, they still end
    the programs that it starts, which an environment may rely on when it closes."""
    for number in signals:
        signal.signal(number, lambda *_: None)
        signal.siginterrupt(number, False)  # a simulator's native code need not expect EINTR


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
        self.score = self.score + np.asarray(step[1])
        self.has_ended = step[2] or step[3]
        return step


class GiveScore(gym.Wrapper):
    """Undoes whatever the wrappers between `keeper` and itself do to rewards.

    It cannot undo an early end, after which a wrapper need not be able to go on. So it warns.
    Where the task's own reward is a vector, the score is the number that the wrappers make of it.
    """

    def __init__(self, env: gym.Env, keeper: KeepScore) -> None:
        super().__init__(env)
        self._keeper = keeper

    def step(self, action: Any) -> Step:
        self._keeper.score = 0.0
        obs, reward, terminated, truncated, info = self.env.step(action)
        if terminated and not self._keeper.has_ended:
            warnings.warn(
                "One of env.wrappers ended an evaluation episode while the environment went on, so "
                "the score covers a part of it. Set eval.env.wrappers: without that wrapper for "
                "whole episodes, or with it if the end belongs to the task.",
                RuntimeWarning,
                stacklevel=1,
            )
        score = self._keeper.score if np.size(self._keeper.score) == 1 else reward
        return obs, score, terminated, truncated, info


def chain_of(env: Any) -> list[Any]:
    """The wrappers from the outside in, and then the environment."""
    is_wrapper = isinstance(env, gym.Wrapper | gym.vector.VectorWrapper)
    return [env, *chain_of(env.env)] if is_wrapper else [env]


def is_shaping(env: Any) -> bool:
    """Whether `without_shaping` would take out or change this wrapper."""
    if isinstance(env, gym.wrappers.AtariPreprocessing):
        return env.terminal_on_life_loss
    vector = (gym.wrappers.vector.ClipReward, gym.wrappers.vector.NormalizeReward)
    return isinstance(env, _SHAPING + vector) or type(env).__name__ in _SHAPING_NAMES


def without_shaping(env: Any) -> Any:
    """Takes out the well-known wrappers that clip or scale rewards, or end an episode at a life."""
    if not isinstance(env, gym.Wrapper | gym.vector.VectorWrapper):
        return env
    inner = without_shaping(env.env)
    if isinstance(env, gym.wrappers.AtariPreprocessing):
        env.terminal_on_life_loss = False
    if is_shaping(env):
        return inner
    env.env = inner
    return env


def _numbers_in(info: dict[str, Any]) -> dict[str, float]:
    """All as floats, since a vector environment takes an entry's type from the first it sees."""
    numbers = {}
    for key, value in info.items():
        if isinstance(value, np.ndarray | np.bool_) and value.size == 1:
            value = value.item()
        if isinstance(value, float | int | Real):  # the first two are the quicker to test
            numbers[key] = float(value)
    return numbers


def _copied(obs: Any) -> Any:
    return obs.copy() if isinstance(obs, np.ndarray) else copy.deepcopy(obs)
