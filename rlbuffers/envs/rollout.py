"""`Rollout`: steps vector environments, keeps track of their episodes, and stores their steps.

`ArrayRollout` is here. `TensorRollout` does the same without ever waiting for a GPU.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import batch_space

from rlbuffers.envs.spaces import autoreset_of, fields_of
from rlbuffers.memory.nest import leaf_values, named_fields
from rlbuffers.ops.torch_internals import pytree
from rlbuffers.replay.buffer import ReplayBuffer
from rlbuffers.replay.recorder import Recorder


class Rollout(Protocol):
    """A step is `send`, `receive` and `store`. `obs` and `is_first` are then what to act on."""

    envs: gym.vector.VectorEnv
    on_device: bool  # whether observations and actions are tensors, and not arrays
    obs: Any
    is_first: Any

    def reset(self, seed: int | None) -> None:
        """Begins new episodes, and closes those that are open in the buffer."""

    def random_actions(self) -> Any:
        """Draws an action for each environment."""

    def send(self, action: Any) -> None:
        """Starts a step. Workers or a simulator may take it in the background."""

    def receive(self) -> None:
        """Takes the result of that step."""

    def rewards(self) -> tuple[Any, Any]:
        """Returns that step's rewards [N] as they are stored, and where it ended an episode.

        The reward of a step that only resets is NaN. Call this before `store`.
        """

    def store(self, **extras: Any) -> None:
        """Adds the step that was received last to the buffer."""

    def take_charts(self) -> dict[str, float]:
        """Returns the means of the episodes that have ended since the last call. It may wait."""

    def find_non_finite(self) -> str | None:
        """Says where the latest observations hold NaN or infinity, if the host can see that."""


class Episode(NamedTuple):
    env: int
    total_reward: float
    length: int
    success: bool | None = None  # the last step's info["is_success"]


class _Transition(NamedTuple):
    """The positional arguments of `add`."""

    obs: Any
    action: Any
    reward: Any
    next_obs: Any
    terminated: Any
    truncated: Any


class ArrayRollout:
    """The `Rollout` for NumPy arrays. `returns` are those of the open episodes, unclipped.

    Evaluations need no `buffer`. With `life_loss`, a step that lowers `info["lives"]` is stored as
    terminated, while the episode and its return go on. A step can be stored until the next one is
    received.
    """

    on_device = False

    def __init__(
        self,
        envs: gym.vector.VectorEnv,
        buffer: ReplayBuffer | Recorder | None = None,
        *,
        clip_rewards: bool = False,
        life_loss: bool = False,
    ) -> None:
        self.envs = envs
        self._buffer = buffer
        self._clip_rewards = clip_rewards
        self._life_loss = life_loss
        self._lost_life: list[int] = []  # the environments, in the latest step
        self._mode = autoreset_of(envs)
        # An environment may write its next observation over the last. ALE's makes a new array.
        self._may_overwrite = not is_ale(envs)
        self._send, self._receive = step_in_halves(envs)
        # EnvPool's own `action_space` is that of one environment.
        self._action_space = batch_space(envs.single_action_space, envs.num_envs)
        self._nest = fields_of(envs.single_observation_space, "obs")
        leaves = enumerate(named_fields(self._nest, "obs"))
        self._floats = {i: name for i, (name, field) in leaves if field.dtype.is_floating_point}
        self._uncharted: list[Episode] = []

    def reset(self, seed: int | None) -> None:
        self.obs, info = self.envs.reset(seed=seed)
        self._action_space.seed(seed)
        count = self.envs.num_envs
        self._lives: Any = np.array(info.get("lives", np.zeros(count))) if self._life_loss else None
        self.is_first: Any = np.ones(count, bool)
        self.returns = np.zeros(count)
        self._lengths = np.zeros(count, np.int64)
        self._ended = np.zeros(count, bool)
        self.only_reset = np.zeros(count, bool)  # in the latest step
        self._latest = _Transition(None, None, None, self.obs, None, None)
        self._info: Any = {}
        if self._buffer is not None:
            self._buffer.end_episodes()

    def random_actions(self) -> Any:
        return self._action_space.sample()

    def step(self, action: Any) -> list[Episode]:
        """Takes a whole step, and returns the episodes that ended. They are not charted."""
        self.send(action)
        return self._finish_step()

    def send(self, action: Any) -> None:
        self._action = action
        self._send(action)

    def receive(self) -> None:
        self._uncharted += self._finish_step()

    def rewards(self) -> tuple[Any, Any]:
        step = self._latest
        reward = np.where(self.only_reset, np.nan, np.reshape(step.reward, -1))
        return reward, np.logical_or(step.terminated, step.truncated)

    def store(self, **extras: Any) -> None:
        buffer, step = self._buffer, self._latest
        assert buffer is not None
        if np.ndim(step.reward) == 2:
            step = step._replace(reward=as_stored(np.asarray(step.reward), buffer))
        if buffer.num_envs is None:
            step = _entry(step, 0)
        buffer.add(*step, info=self._info, **extras)
        if self._lost_life and self._mode == "next_step":  # no step that only resets will follow
            buffer.end_episodes(self._lost_life)

    def take_charts(self) -> dict[str, float]:
        if not (episodes := self._uncharted):
            return {}
        self._uncharted = []
        returns = sum(episode.total_reward for episode in episodes)
        return episode_charts(len(episodes), returns, sum(episode.length for episode in episodes))

    def find_non_finite(self) -> str | None:
        if not self._floats:
            return None
        # A batch has None for its environment, and each final observation has its own.
        observations: list[tuple[int | None, Any]] = [(None, self._latest.next_obs)]
        finals = self._info.get("final_obs") if self._mode == "same_step" else None
        if isinstance(finals, np.ndarray) and finals.dtype == object:
            observations += [(env, obs) for env, obs in enumerate(finals) if obs is not None]
        for env, obs in observations:
            values = leaf_values(self._nest, obs, "obs")
            for i, name in self._floats.items():
                if not (finite := np.isfinite(values[i])).all():
                    place = np.unravel_index(finite.argmin(), finite.shape)
                    value = np.asarray(values[i])[place]
                    return f"environment {place[0] if env is None else env} gave {value} in {name}"
        return None

    def reaching(self, length: int) -> list[Episode]:
        """Returns the open episodes that the latest step has made this long."""
        envs = (self._lengths == length).nonzero()[0].tolist()
        return [Episode(e, float(self.returns[e]), length, self._success(e)) for e in envs]

    def _finish_step(self) -> list[Episode]:
        obs, action = self.obs, self._action
        if self._may_overwrite:
            obs = obs.copy() if isinstance(obs, np.ndarray) else _copy_obs(obs)
        self.obs, reward, terminated, truncated, self._info = self._receive()
        stored_reward = np.clip(reward, -1, 1) if self._clip_rewards else reward
        self._latest = _Transition(obs, action, stored_reward, self.obs, terminated, truncated)
        self.returns += reward if np.ndim(reward) == 1 else np.sum(reward, axis=1)
        self._lengths += 1
        ended = np.logical_or(terminated, truncated)
        if self._mode == "next_step":  # after an end comes a step that only resets
            self.is_first = self.only_reset = self._ended
            self._ended = ended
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
            self._latest = self._latest._replace(next_obs=final_obs)
            self.obs, _ = self.envs.reset(options={"reset_mask": ended})
        return episodes

    def _success(self, env: int) -> bool | None:
        has_ended = self._latest.terminated[env] or self._latest.truncated[env]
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
        self._latest = self._latest._replace(terminated=self._latest.terminated | lost)
        self.is_first = self.is_first | lost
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


def episode_charts(count: float, returns: float, lengths: float) -> dict[str, float]:
    """Turns the sums over `count` episodes into means, under their tags."""
    if not count:
        return {}
    return {"charts/episodic_return": returns / count, "charts/episodic_length": lengths / count}


def is_ale(envs: gym.vector.VectorEnv) -> bool:
    return type(envs).__module__ == "ale_py.vector_env"


def step_in_halves(envs: Any) -> tuple[Callable[[Any], None], Callable[[], tuple[Any, ...]]]:
    """Returns a call that takes the actions, and one that returns what `step` would."""
    # A subclass does not inherit `steps_in_halves`, since it may have a `step` of its own.
    if is_ale(envs) or vars(type(envs)).get("steps_in_halves"):
        return envs.send, envs.recv
    if type(envs) is gym.vector.AsyncVectorEnv and envs.copy:
        return envs.step_async, envs.step_wait
    actions = deque[Any](maxlen=1)
    return actions.append, lambda: envs.step(actions.pop())


def _entry(batch: Any, env: int) -> Any:
    return pytree.tree_map(lambda leaf: leaf[env], batch)


def _copy_obs(obs: Any) -> Any:
    return pytree.tree_map_only(np.ndarray, np.copy, obs)
