"""`ArenaHerReplayBuffer`: SB3's `HerReplayBuffer`, on our hindsight."""

import copy
import warnings
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.her import GoalSelectionStrategy
from torch import Tensor

from rlbuffers.adapters.sb3._buffer import ArenaReplayBuffer
from rlbuffers.checks import real_number
from rlbuffers.replay.batch import Batch
from rlbuffers.replay.hindsight import Hindsight, take_goals

_GOALS = ("achieved_goal", "desired_goal")
OPTIONS = ("n_sampled_goal", "goal_selection_strategy", "copy_info_dict")


class _Rewards:
    """Which steps get new rewards, and the first environment's `compute_reward` for them.

    `infos` has one for each row, if they are kept.
    """

    def __init__(self, env: VecEnv | None, ratio: float) -> None:
        self.env = env
        self.ratio = ratio
        self.infos: np.ndarray | None = None
        self.generator: np.random.Generator | None = None  # without a seed, NumPy's own serves

    def choose(self, batch_size: int) -> np.ndarray:
        # A prioritised batch is in order, so the first steps would always be the same ones.
        order = (self.generator or np.random).permutation(batch_size)
        return order[: int(self.ratio * batch_size)]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"env": None}

    def __call__(self, achieved: Tensor, desired: Tensor) -> Tensor:
        return torch.from_numpy(self.compute(achieved.numpy(), desired.numpy(), None))

    def compute(self, achieved: np.ndarray, desired: np.ndarray, keys: Any) -> np.ndarray:
        if self.env is None:
            raise RuntimeError(
                "Hindsight needs an environment for its compute_reward. Call set_env() first."
            )
        if self.infos is None or keys is None:
            infos: Any = [{} for _ in achieved]
        else:
            infos = copy.deepcopy(self.infos[keys % len(self.infos)])
        (rewards,) = self.env.env_method("compute_reward", achieved, desired, infos, indices=[0])
        if np.size(rewards) != len(achieved):
            raise ValueError(
                f"The environment's compute_reward must give one reward for each goal of a batch, "
                f"but for {len(achieved)} goals it gave the shape {np.shape(rewards)}. Have it "
                f"reduce over the last axis only, as with axis=-1."
            )
        return np.asarray(rewards, np.float32).reshape(-1)


class _Sb3Hindsight(Hindsight):
    """SB3's rule: a fixed number of a batch's steps get a new goal, and all keep their `done`."""

    reward_fn: _Rewards

    def apply(self, batch: Batch) -> Batch:
        goals = take_goals(batch)[0].numpy()  # every step has one
        batch.discount.masked_fill_(batch.terminated, 0)
        chosen = self.reward_fn.choose(len(goals))
        if len(chosen):
            achieved = batch.next_obs["achieved_goal"].numpy()[chosen]
            desired = goals[chosen].reshape(achieved.shape)
            batch.obs["desired_goal"].numpy()[chosen] = desired
            batch.next_obs["desired_goal"].numpy()[chosen] = desired
            keys = batch.key.numpy()[chosen]
            batch.reward.numpy()[chosen] = self.reward_fn.compute(achieved, desired, keys)
        return batch


class ArenaHerReplayBuffer(ArenaReplayBuffer, HerReplayBuffer):
    """It takes the arguments of `HerReplayBuffer`, and the options of `ArenaReplayBuffer`.

    `compute_reward` works on NumPy arrays, so the arena draws on the CPU. A batch then crosses to
    the GPU once, and only the errors for priorities have to come back.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        env: VecEnv | None,
        device: Any = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_sampled_goal: int = 4,
        goal_selection_strategy: GoalSelectionStrategy | str = "future",
        copy_info_dict: bool = False,
        **options: Any,
    ) -> None:
        if not has_like_goals(observation_space):
            raise ValueError(
                f"Hindsight needs a Dict with an achieved_goal and a desired_goal of one shape "
                f"and type, but the observations are {observation_space}."
            )
        if (storage := options.get("storage")) in ("pinned", "device"):
            raise ValueError(
                f"Hindsight draws on the CPU, for compute_reward, so it cannot honour "
                f'storage="{storage}". Leave that out.'
            )
        real_number(n_sampled_goal, "n_sampled_goal", 0)
        super().__init__(
            buffer_size,
            observation_space,
            action_space,
            device,
            n_envs,
            optimize_memory_usage,
            handle_timeout_termination,
            **options,
        )
        if any(self._fields["obs"][goal].stack > 1 for goal in _GOALS):
            raise ValueError(
                "A new goal is a whole achieved_goal, so frame_stack cannot be honoured for the "
                'goals. Give it for other keys only, as in {"observation": 4}.'
            )
        self.n_sampled_goal = n_sampled_goal
        self.copy_info_dict = copy_info_dict
        self._rewards = _Rewards(env, ratio=1 - 1.0 / (n_sampled_goal + 1))
        self.reseed(self.seed)
        self._has_open_episodes = False
        strategy = str(getattr(goal_selection_strategy, "name", goal_selection_strategy)).lower()
        self._check_options(relabel=_Sb3Hindsight(self._rewards, strategy=strategy, ratio=1))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self)  # SB3's would remove `env`, which `_Rewards` leaves out itself

    @property
    def env(self) -> VecEnv | None:
        return self._rewards.env

    @env.setter
    def env(self, env: VecEnv | None) -> None:
        self._rewards.env = env

    @property
    def her_ratio(self) -> float:
        return self._rewards.ratio

    @her_ratio.setter
    def her_ratio(self, ratio: float) -> None:
        self._rewards.ratio = ratio

    @property
    def goal_selection_strategy(self) -> GoalSelectionStrategy:  # type: ignore[override]
        return GoalSelectionStrategy[self._options["relabel"].strategy.upper()]

    @property
    def _arena_device(self) -> torch.device:
        return torch.device("cpu")

    def reseed(self, seed: int | None) -> None:
        super().reseed(seed)
        self._rewards.generator = None if seed is None else np.random.default_rng(seed)

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        super().add(obs, next_obs, action, reward, done, infos)
        self._has_open_episodes = not np.all(done)
        if self.copy_info_dict:
            capacity = self.arena.capacity
            if self._rewards.infos is None:
                self._rewards.infos = np.full(capacity, {})
            keys = self.arena.key_at(np.arange(self.n_envs), 0).numpy()
            self._rewards.infos[keys % capacity] = infos
        else:  # if it has been switched off, new steps must not get the old infos of their rows
            self._rewards.infos = None

    def truncate_last_trajectory(self) -> None:
        if self._has_open_episodes:
            warnings.warn(
                "The last trajectory in the replay buffer will be truncated. To go on with it, "
                "load the buffer with truncate_last_traj=False.",
                stacklevel=2,
            )
            self.arena.end_episodes()
            self._has_open_episodes = False


def has_like_goals(space: spaces.Space) -> bool:
    """Whether an achieved goal can take the place of a desired one as it is."""
    if not isinstance(space, spaces.Dict) or not all(goal in space.spaces for goal in _GOALS):
        return False
    achieved, desired = (space[goal] for goal in _GOALS)
    return (achieved.shape, achieved.dtype) == (desired.shape, desired.dtype)
