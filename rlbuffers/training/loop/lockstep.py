"""`Lockstep`: the collector for environments that give NumPy arrays."""

from typing import Any

import torch
from gymnasium.vector import VectorEnv

from rlbuffers.envs.rollout import Rollout, episode_charts
from rlbuffers.ops.torch_internals import pytree
from rlbuffers.training.loop.collector import Progress, Stretch
from rlbuffers.training.loop.finite import FiniteCheck
from rlbuffers.training.loop.stepper import Stepper


class Lockstep(Stepper):
    def _open(self, envs: VectorEnv, capture: bool) -> None:
        env = self._config.env
        self._rollout = Rollout(envs, clip_rewards=env.clip_rewards, life_loss=env.life_loss)
        self._finite = FiniteCheck(envs.single_observation_space)
        self._unstored: tuple[int, dict[str, Any]] | None = None  # a step's number and extras

    @property
    def suspicion(self) -> str | None:
        return self._finite.first_fault

    def start(self, seed: int, env_steps: int) -> None:
        self._rollout.reset(seed)
        self._finite.check([(None, self._rollout.obs)], env_steps)
        self._rollout.envs.action_space.seed(seed)
        self._buffer.end_episodes()

    def step(self, progress: Progress, stretch: Stretch) -> None:
        """One vector step. The action is queued before the updates and is waited for alone, so the
        GPU learns while the CPU steps the environments.

        With `overlap_add`, the previous step is stored meanwhile too. The updates wait for it, so
        they draw from the same steps either way.
        """
        config, rollout, steps = self._config, self._rollout, progress.env_steps
        self._request(rollout.obs, rollout.is_first, steps, stretch)
        if not config.overlap_add:
            self._update(progress, stretch)
        action = self._actor.wait()
        if steps < config.random_steps:
            action = rollout.envs.action_space.sample()
        self._lap(stretch, "wait")

        self._in_envs(stretch, steps, rollout.begin_step, action)
        if config.overlap_add:
            self.flush(stretch)
            self._update(progress, stretch)
        episodes = self._in_envs(stretch, steps, rollout.end_step)

        self._finite.check(rollout.last_observations(), steps + self._env_steps_per_step)
        if config.overlap_add:
            self._unstored = steps, pytree.tree_map(torch.clone, self._actor.extras)
        else:
            self._add(stretch, steps, self._actor.extras)
        progress.env_steps += self._env_steps_per_step
        if episodes:
            stretch.episodes[progress.env_steps] = episode_charts(episodes)
        self._lap(stretch, "add")

    def flush(self, stretch: Stretch) -> None:
        if unstored := self._unstored:
            self._unstored = None
            self._add(stretch, *unstored)
            self._lap(stretch, "add")

    def _update(self, progress: Progress, stretch: Stretch) -> None:
        self._learn(progress, stretch, self._env_steps_per_step)
        if not self._config.overlap and self._buffer.device.type == "cuda":
            torch.cuda.synchronize()
            self._lap(stretch, "wait")

    def _add(self, stretch: Stretch, steps: int, extras: dict[str, Any]) -> None:
        if not stretch.dead_end:
            with self._adding(steps, stretch):
                self._rollout.add_to(self._buffer, **extras)
