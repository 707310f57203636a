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
        # Each environment owes a fixed number. Taking the first to end would favour short ones.
        owed = np.bincount(np.arange(episodes) % rollout.envs.num_envs).tolist()
        returns, quiet, steps = list[float](), 0, 0
        while len(returns) < episodes:
            if on_step:
                on_step(rollout)
            actor.request(rollout.obs, rollout.is_first)
            ended = rollout.step(actor.wait())
            quiet, steps = quiet + 1, steps + 1
            if quiet >= self._max_steps:
                ended = self._cut_short(ended, owed, seed + steps)
            for episode in ended:
                if episode.env < len(owed) and owed[episode.env]:
                    owed[episode.env] -= 1
                    returns.append(episode.total_reward)
                    quiet = 0
        return returns

    def _cut_short(self, ended: list[Episode], owed: list[int], seed: int) -> list[Episode]:
        done = {episode.env for episode in ended}
        stuck = [self._rollout.unfinished(env) for env in range(len(owed)) if env not in done]
        if any(owed[episode.env] for episode in stuck):
            warnings.warn(
                f"An evaluation episode was cut off after {self._max_steps:,} steps. Give the "
                f"environment a time limit, or raise eval.max_episode_steps.",
                RuntimeWarning,
                stacklevel=1,
            )
        self._rollout.reset(seed)
        return ended + stuck
