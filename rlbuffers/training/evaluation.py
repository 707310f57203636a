"""Plays a policy on environments of its own, and scores whole episodes."""

import contextlib
import itertools
import random
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from gymnasium.vector import VectorEnv

from rlbuffers.agents import Agent
from rlbuffers.envs.rollout import ArrayRollout, is_ale, seed_for
from rlbuffers.envs.vector import ForScoring
from rlbuffers.ops import BadIndexError, check
from rlbuffers.ops.torch_internals import pytree
from rlbuffers.replay.recorder import Recorder
from rlbuffers.training.build import build_agent
from rlbuffers.training.config.envs import has_long_episodes, opened
from rlbuffers.training.config.schema import EvalConfig, RunConfig
from rlbuffers.training.errors import RunFailed, UsageError
from rlbuffers.training.inference import Inference

_REHEARSED_STEPS = 16


def final_episodes(config: RunConfig) -> int:
    return config.eval.final_episodes or (10 if has_long_episodes(config.env) else 100)


def evaluation_seed(config: RunConfig, env_steps: int, final: bool) -> int:
    """The final evaluation has other seeds than a periodic one at the same step."""
    return seed_for(config.seed, env_steps, int(final), 0)


def recording_seed(config: RunConfig, env_steps: int) -> int:
    """No evaluation has this seed. Otherwise, a run that learns from the record and has the same
    seed and length would be scored on the very episodes that it was shown."""
    return seed_for(config.seed, env_steps, 2, 0)


class Evaluator:
    """A `recorder` gets the steps of the episodes that are scored, but none that only resets.

    `life_loss` is as for `ArrayRollout`.
    """

    def __init__(
        self,
        agent: Agent,
        envs: VectorEnv,
        device: torch.device,
        capture: bool,
        config: EvalConfig,
        *,
        recorder: Recorder | None = None,
        life_loss: bool = False,
    ) -> None:
        self.envs = envs
        self._agent = agent
        self._config = config
        self._rollout = ArrayRollout(envs, recorder, life_loss=life_loss)
        self._recorder = recorder
        self._successes: list[bool | None] = []
        spaces = (envs.single_observation_space, envs.single_action_space)
        self._inference = Inference(
            agent, spaces, envs.num_envs, device, explore=False, capture=capture
        )

    @property
    def success_rate(self) -> float | None:
        """The share of successes in the latest evaluation, if the task tells of successes."""
        is_told = any(each is not None for each in self._successes)
        return self._successes.count(True) / len(self._successes) if is_told else None

    def returns(
        self, episodes: int, seed: int, on_step: Callable[[ArrayRollout], None] | None = None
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
        self, episodes: int, seed: int, on_step: Callable[[ArrayRollout], None] | None
    ) -> list[float]:
        rollout, inference = self._rollout, self._inference
        count = rollout.envs.num_envs
        rollout.reset(seed)
        rollout.envs.action_space.seed(seed)
        inference.reset()
        self._successes = []
        generator = np.random.default_rng([seed, 1])  # `seed` alone is the action space's
        # Each environment plays a fixed number of episodes. Taking the first episodes to end, from
        # whichever environment, would favour short ones.
        remaining = np.bincount(np.arange(episodes) % count, minlength=count)
        # Not every vector environment can reset one part. So an episode that was cut off runs on,
        # unscored, until it ends or no other is being scored.
        is_waiting = np.zeros(count, bool)
        # Where only `reset` draws new starts, an environment waits for that after each episode.
        in_rounds = getattr(rollout.envs, "may_repeat_starts", False)
        returns: list[float] = []
        steps = offset = 0
        while remaining.any():
            if is_waiting[remaining > 0].all():
                offset = max(steps, offset + count)  # a reset uses `count` seeds in a row
                rollout.reset(seed + offset)
                is_waiting[:] = False
            if on_step:
                on_step(rollout)
            inference.request(rollout.obs, rollout.is_first)
            ended = rollout.step(self._with_random_actions(inference.wait(), generator))
            steps += 1
            if self._recorder is not None:
                rollout.store(mask=(remaining > 0) & ~is_waiting & ~rollout.only_reset)
            scored = [episode for episode in ended if not is_waiting[episode.env]]
            is_waiting[[episode.env for episode in ended]] = in_rounds
            for episode in rollout.reaching(self._config.max_episode_steps):
                if is_waiting[episode.env]:
                    continue
                is_waiting[episode.env] = True
                scored.append(episode)
                if self._recorder is not None:
                    self._recorder.end_episodes([episode.env])
                if remaining[episode.env]:
                    self._warn_of_cut()
            for episode in scored:
                if remaining[episode.env]:
                    remaining[episode.env] -= 1
                    returns.append(episode.total_reward)
                    self._successes.append(episode.success)
        return returns

    def _with_random_actions(self, action: Any, generator: np.random.Generator) -> Any:
        envs = self._rollout.envs
        if (
            self._config.epsilon
            and (is_random := generator.random(envs.num_envs) < self._config.epsilon).any()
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


class _Rehearsed(Exception):
    """Ends a rehearsal in the middle of its episode."""


def rehearse(config: RunConfig, eval_envs: VectorEnv, device: torch.device) -> None:
    """Plays the first steps of an evaluation, so that one that cannot work fails before training.

    It has an agent and an environment of its own, and restores the global generators, so the run
    is as it would be without it. Only a simulator or an emulator, which is slow to make, is
    `eval_envs` itself: each evaluation resets it with a seed.
    """
    steps = itertools.count()

    def stop_in_time(rollout: ArrayRollout) -> None:
        if not np.isfinite(rollout.returns).all():
            raise ValueError("a reward is not finite")
        if next(steps) == min(_REHEARSED_STEPS, config.eval.max_episode_steps - 1):
            raise _Rehearsed

    with _generators_restored(device), contextlib.ExitStack() as stack:
        envs = eval_envs
        if not (isinstance(envs, ForScoring) or is_ale(envs.unwrapped)):
            envs = stack.enter_context(opened(config.env, 1, config.eval.env))
        agent, _ = build_agent(
            config, envs.single_observation_space, envs.single_action_space, device
        )
        try:
            with contextlib.suppress(_Rehearsed):
                Evaluator(agent, envs, device, False, config.eval).returns(1, 0, stop_in_time)
            check()
        except (RunFailed, BadIndexError):  # these name their cause already
            raise
        except Exception as error:
            raise UsageError(
                f"A trial evaluation on {config.env.id} failed, so nothing was trained: {error!r}. "
                f"Evaluations use eval.env, and the agent's act with explore=False. "
                f"HYDRA_FULL_ERROR=1 shows the traceback."
            ) from error


@contextlib.contextmanager
def _generators_restored(device: torch.device) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
