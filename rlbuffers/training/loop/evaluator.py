"""Plays a policy on environments of its own, without exploration or reward clipping."""

import warnings
from collections.abc import Callable

import numpy as np
import torch
from gymnasium.vector import VectorEnv

from rlbuffers.agents import Agent
from rlbuffers.envs.rollout import Episode, Rollout
from rlbuffers.ops import check
from rlbuffers.training.loop.actor import Actor


class Evaluator:
    def __init__(
        self, agent: Agent, envs: VectorEnv, device: torch.device, capture: bool, max_steps: int
    ) -> None:
        self._agent, self._max_steps = agent, max_steps
        self._rollout = Rollout(envs)
        spaces = (envs.single_observation_space, envs.single_action_space)
        self._actor = Actor(agent, spaces, envs.num_envs, device, explore=False, capture=capture)

    def mean_return(
        self, episodes: int, seed: int, on_step: Callable[[Rollout], None] | None = None
    ) -> float:
        modes = [(module, module.training) for module in self._agent.modules()]
        self._agent.eval()
        try:
            returns = self._play(episodes, seed, on_step)
        finally:
            for module, training in modes:
                module.training = training
        check()
        return float(np.mean(returns))

    def _play(
        self, episodes: int, seed: int, on_step: Callable[[Rollout], None] | None
    ) -> list[float]:
        rollout, actor = self._rollout, self._actor
        rollout.reset(seed)
        actor.reset()
        # Each environment plays a fixed number of episodes. Taking the first episodes to end, from
        # whichever environment, would favour short ones.
        remaining = np.bincount(np.arange(episodes) % rollout.envs.num_envs).tolist()
        returns, steps_without_result, steps = list[float](), 0, 0
        while len(returns) < episodes:
            if on_step:
                on_step(rollout)
            actor.request(rollout.obs, rollout.is_first)
            ended = rollout.step(actor.wait())
            steps_without_result, steps = steps_without_result + 1, steps + 1
            if steps_without_result >= self._max_steps:
                ended = self._truncate(ended, remaining, seed + steps)
            for episode in ended:
                if episode.env < len(remaining) and remaining[episode.env]:
                    remaining[episode.env] -= 1
                    returns.append(episode.total_reward)
                    steps_without_result = 0
        return returns

    def _truncate(self, ended: list[Episode], remaining: list[int], seed: int) -> list[Episode]:
        done = {episode.env for episode in ended}
        unfinished = [
            self._rollout.unfinished(env) for env in range(len(remaining)) if env not in done
        ]
        if any(remaining[episode.env] for episode in unfinished):
            warnings.warn(
                f"An evaluation episode was cut off after {self._max_steps:,} steps. Give the "
                f"environment a time limit, or raise eval.max_episode_steps.",
                RuntimeWarning,
                stacklevel=1,
            )
        self._rollout.reset(seed)
        return ended + unfinished
