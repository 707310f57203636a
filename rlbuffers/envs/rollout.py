"""`Rollout`: steps Gymnasium environments, and keeps track of their episodes."""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from rlbuffers.envs.spaces import autoreset_of
from rlbuffers.ops.torch_internals import pytree
from rlbuffers.replay.buffer import ReplayBuffer
from rlbuffers.replay.recorder import Recorder


class Episode(NamedTuple):
    env: int
    total_reward: float
    length: int
    success: bool | None = None  # the last step's info["is_success"]


class Rollout:
    """`obs` and `is_first` are what to act on next. `returns` are the open episodes', unclipped.

    With `life_loss`, a step that lowers `info["lives"]` is stored as terminated, while the episode
    and its return go on.
    """

    def __init__(
        self, envs: gym.vector.VectorEnv, *, clip_rewards: bool = False, life_loss: bool = False
    ) -> None:
        self.envs, self._clip_rewards, self._life_loss = envs, clip_rewards, life_loss
        self._lost_life: list[int] = []  # the environments, in the latest step
        self._mode = autoreset_of(envs)
        # An environment may write its next observation over the last. ALE's makes a new array.
        self._may_overwrite = not is_ale(envs)
        self._send, self._receive = step_in_halves(envs)
        self._last_step: tuple[Any, ...] = ()
        self._info: Any = None

    def reset(self, seed: int | None) -> None:
        self.obs, info = self.envs.reset(seed=seed)
        count = self.envs.num_envs
        self._lives: Any = np.array(info.get("lives", np.zeros(count))) if self._life_loss else None
        self.is_first, self._ended = np.ones(count, bool), np.zeros(count, bool)
        self.returns, self._lengths = np.zeros(count), np.zeros(count, np.int64)

    def step(self, action: Any) -> list[Episode]:
        """Steps every environment, and returns the episodes that ended."""
        self.begin_step(action)
        return self.end_step()

    def begin_step(self, action: Any) -> None:
        """Workers, if there are any, start now. Until `end_step`, the latest step stays whole."""
        self._action = action
        self._send(action)

    def end_step(self) -> list[Episode]:
        obs, action = self.obs, self._action
        if self._may_overwrite:
            obs = obs.copy() if isinstance(obs, np.ndarray) else _copy_obs(obs)
        self.obs, reward, terminated, truncated, self._info = self._receive()
        stored_reward = np.clip(reward, -1, 1) if self._clip_rewards else reward
        self._last_step = (obs, action, stored_reward, self.obs, terminated, truncated)
        self.returns += reward if np.ndim(reward) == 1 else np.sum(reward, axis=1)
        self._lengths += 1
        ended = np.logical_or(terminated, truncated)
        if self._mode == "next_step":  # after an end comes a step that only resets
            self.is_first, self._ended = self._ended, ended
            self._lengths -= self.is_first
        else:
            self.is_first = ended
        if self._life_loss:
            self._end_lost_lives(ended)
        if not ended.any():
            return []
        envs = ended.nonzero()[0].tolist()
        episodes = [
            Episode(e, float(self.returns[e]), int(self._lengths[e]), self._success(e))
            for e in envs
        ]
        self.returns[ended] = self._lengths[ended] = 0
        if self._mode is None:
            final_obs = _copy_obs(self.obs)  # the reset may overwrite it
            self._last_step = (*self._last_step[:3], final_obs, *self._last_step[4:])
            self.obs, _ = self.envs.reset(options={"reset_mask": ended})
        return episodes

    def add_to(self, buffer: ReplayBuffer | Recorder, **extras: Any) -> None:
        """Adds the latest step."""
        step = self._last_step
        if np.ndim(step[2]) == 2:
            obs, action, reward, *rest = step
            step = (obs, action, as_stored(np.asarray(reward), buffer), *rest)
        if buffer.num_envs is None:
            step = pytree.tree_map(lambda part: part[0], step)
        buffer.add(*step, info=self._info, **extras)
        if self._lost_life and self._mode == "next_step":  # no step that only resets will follow
            buffer.end_episodes(self._lost_life)

    def reaching(self, length: int) -> list[Episode]:
        """The open episodes that the latest step has made this long."""
        envs = (self._lengths == length).nonzero()[0].tolist()
        return [Episode(e, float(self.returns[e]), length, self._success(e)) for e in envs]

    def last_observations(self) -> list[tuple[Any, Any]]:
        """What the latest step led to: a batch with None, and each final one with its number."""
        finals: Any = self._info.get("final_obs") if self._mode == "same_step" else None
        listed = getattr(finals, "dtype", None) == np.dtype(object)
        pairs = [(env, obs) for env, obs in enumerate(finals) if obs is not None] if listed else []
        return [(None, self._last_step[3]), *pairs]

    def _success(self, env: int) -> bool | None:
        has_ended = self._last_step[4][env] or self._last_step[5][env]
        info = self._info.get("final_info", self._info) if has_ended else self._info
        is_told = isinstance(info, dict) and "is_success" in info
        return bool(np.all(info["is_success"][env])) if is_told else None

    def _end_lost_lives(self, ended: np.ndarray) -> None:
        lives = np.array(self._info["lives"]) if "lives" in self._info else self._lives * 0
        # Gymnasium's mask says which environments have told their lives in this step.
        told = self._info.get("_lives", "lives" in self._info)
        lost = told & (lives < self._lives) & ~ended & ~self.is_first
        self._lives = np.where(told, lives, np.where(ended, 0, self._lives))
        self._lost_life = lost.nonzero()[0].tolist()
        if not self._lost_life:
            return
        *start, terminated, truncated = self._last_step
        self._last_step, self.is_first = (
            (*start, terminated | lost, truncated),
            self.is_first | lost,
        )
        if self._mode == "same_step":
            finals = self._info.get("final_obs")
            self._info = {
                "final_obs": [
                    _entry(finals if end else self.obs, env) for env, end in enumerate(ended)
                ]
            }


def as_stored(reward: Any, buffer: ReplayBuffer | Recorder) -> Any:
    """Rewards of shape [N, 1] become [N], if the buffer keeps one number for a step."""
    if reward.shape[1:] != (1,):
        return reward
    field: Any = buffer.fields["reward"]
    return reward if field.shape else reward[:, 0]


def seed_for(*numbers: int) -> int:
    """Hashes `numbers`, such as a run's seed and a rank, to a seed that fits a signed int32.

    How many there are counts too, so callers pad with zeros to get a stream of their own.
    """
    return int(np.random.SeedSequence([len(numbers), *numbers]).generate_state(1)[0] >> 2)


def episode_charts(episodes: list[Episode]) -> dict[str, float]:
    """The means of the episodes that ended at one step, under their tags."""
    returns, lengths = sum(e.total_reward for e in episodes), sum(e.length for e in episodes)
    return episode_means(len(episodes), returns, lengths)


def episode_means(count: float, returns: float, lengths: float) -> dict[str, float]:
    if not count:
        return {}
    return {"charts/episodic_return": returns / count, "charts/episodic_length": lengths / count}


def is_ale(envs: gym.vector.VectorEnv) -> bool:
    return type(envs).__module__ == "ale_py.vector_env"


def step_in_halves(envs: Any) -> tuple[Callable[[Any], None], Callable[[], tuple[Any, ...]]]:
    """A call that takes the actions, and one that returns what `step` would."""
    if is_ale(envs) or type(envs).__module__ == "rlbuffers.envs.jax_envs":
        return envs.send, envs.recv
    if type(envs) is gym.vector.AsyncVectorEnv and envs.copy:
        return envs.step_async, envs.step_wait
    actions = deque[Any](maxlen=1)
    return actions.append, lambda: envs.step(actions.pop())


def _entry(batch: Any, env: int) -> Any:
    return pytree.tree_map(lambda leaf: leaf[env], batch)


def _copy_obs(obs: Any) -> Any:
    return pytree.tree_map_only(np.ndarray, np.copy, obs)
