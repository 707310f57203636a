"""Plays a policy on environments of its own, and scores whole episodes."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium.vector import VectorEnv

from rlbuffers.agents import Agent
from rlbuffers.envs.rollout import Rollout
from rlbuffers.ops import check
from rlbuffers.ops.torch_internals import pytree
from rlbuffers.training.config.schema import EvalConfig
from rlbuffers.training.loop.actor import Actor


class Evaluator:
    def __init__(
        self, agent: Agent, envs: VectorEnv, device: torch.device, capture: bool, config: EvalConfig
    ) -> None:
        self._agent, self._config = agent, config
        self._rollout = Rollout(envs)
        self._successes: list[bool | None] = []
        spaces = (envs.single_observation_space, envs.single_action_space)
        self._actor = Actor(agent, spaces, envs.num_envs, device, explore=False, capture=capture)

    @property
    def success_rate(self) -> float | None:
        """Of the latest evaluation, if the task tells of successes."""
        is_told = any(each is not None for each in self._successes)
        return self._successes.count(True) / len(self._successes) if is_told else None

    def returns(
        self, episodes: int, seed: int, on_step: Callable[[Rollout], None] | None = None
    ) -> list[float]:
        modes = [(module, module.training) for module in self._agent.modules()]
        self._agent.eval()
        try:
            returns = self._play(episodes, seed, on_step)
        finally:
            for module, training in modes:
                module.training = training
        check()
        return returns

    def _play(
        self, episodes: int, seed: int, on_step: Callable[[Rollout], None] | None
    ) -> list[float]:
        rollout, actor, count = self._rollout, self._actor, self._rollout.envs.num_envs
        rollout.reset(seed)
        rollout.envs.action_space.seed(seed)
        actor.reset()
        self._successes = []
        random = np.random.default_rng([seed, 1])  # `seed` alone is the action space's
        # Each environment plays a fixed number of episodes. Taking the first episodes to end, from
        # whichever environment, would favour short ones.
        remaining = np.bincount(np.arange(episodes) % count, minlength=count)
        # Not every vector environment can reset one part. So an episode that was cut off runs on,
        # unscored, until it ends or no other is being scored.
        is_waiting = np.zeros(count, bool)
        # Where only `reset` draws new starts, an environment waits for that after each episode.
        in_rounds = getattr(rollout.envs, "may_repeat_starts", False)
        returns, steps, offset = list[float](), 0, 0
        while remaining.any():
            if is_waiting[remaining > 0].all():
                offset = max(steps, offset + count)  # a reset uses `count` seeds in a row
                rollout.reset(seed + offset)
                is_waiting[:] = False
            if on_step:
                on_step(rollout)
            actor.request(rollout.obs, rollout.is_first)
            ended = rollout.step(self._with_random_actions(actor.wait(), random))
            steps += 1
            scored = [episode for episode in ended if not is_waiting[episode.env]]
            is_waiting[[episode.env for episode in ended]] = in_rounds
            for episode in rollout.reaching(self._config.max_episode_steps):
                if is_waiting[episode.env]:
                    continue
                is_waiting[episode.env] = True
                scored.append(episode)
                if remaining[episode.env]:
                    self._warn_of_cut()
            for episode in scored:
                if remaining[episode.env]:
                    remaining[episode.env] -= 1
                    returns.append(episode.total_reward)
                    self._successes.append(episode.success)
        return returns

    def _with_random_actions(self, action: Any, random: np.random.Generator) -> Any:
        envs = self._rollout.envs
        if (
            self._config.epsilon
            and (is_random := random.random(envs.num_envs) < self._config.epsilon).any()
        ):
            others = pytree.tree_leaves(envs.action_space.sample())
            for part, other in zip(pytree.tree_leaves(action), others, strict=True):
                part[is_random] = other[is_random]
        return action

    def _warn_of_cut(self) -> None:
        warnings.warn(
            f"An evaluation episode was cut off after {self._config.max_episode_steps:,} steps. "
            f"Give the environment a time limit, or raise eval.max_episode_steps.",
            RuntimeWarning,
            stacklevel=1,
        )
