"""`Lockstep`: the collector that steps all of a rank's environments together, in this process."""

import functools
import math
from collections.abc import Callable
from time import perf_counter
from typing import Any, TypeVar

import torch
from gymnasium.vector import VectorEnv

from rlbuffers.agents import Agent, Normalizer
from rlbuffers.envs.rollout import Rollout, episode_charts
from rlbuffers.ops.torch_internals import pytree
from rlbuffers.replay.buffer import ReplayBuffer
from rlbuffers.training.config.schema import RunConfig
from rlbuffers.training.errors import RunFailed
from rlbuffers.training.loop.actor import Actor
from rlbuffers.training.loop.collector import Progress, Stretch
from rlbuffers.training.loop.finite import FiniteCheck
from rlbuffers.training.loop.learner import Learner

T = TypeVar("T")


class Lockstep:
    def __init__(
        self,
        config: RunConfig,
        agent: Agent,
        buffer: ReplayBuffer,
        envs: VectorEnv,
        learner: Learner,
        world_size: int,
        capture: bool,
        normalizer: Normalizer | None,
    ) -> None:
        self._config, self._agent, self._buffer, self._learner = config, agent, buffer, learner
        self._world_size, self._last_learned = world_size, -1
        self._unstored: tuple[int, dict[str, Any]] | None = None  # a step's number and extras
        self._agent_is_ours = type(agent).__module__.startswith("rlbuffers.agents.")
        self._env_steps_per_step = envs.num_envs * world_size
        self._rollout = Rollout(
            envs, clip_rewards=config.env.clip_rewards, life_loss=config.env.life_loss
        )
        self._finite = FiniteCheck(envs.single_observation_space)
        observe = None
        if normalizer is not None:
            observe = functools.partial(normalizer.observe, over_ranks=world_size > 1)
        self._actor = Actor(
            agent,
            (envs.single_observation_space, envs.single_action_space),
            envs.num_envs,
            buffer.device,
            explore=True,
            capture=capture,
            report_state="state" in buffer.fields,
            observe=observe,
        )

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
        GPU learns while the CPU steps the environments."""
        config, rollout, actor = self._config, self._rollout, self._actor
        steps = progress.env_steps
        self._lap_start = perf_counter()
        self._agent.on_step(steps)
        # Callbacks run between stretches, and our own agents replace nothing within one.
        unchanged = self._agent_is_ours and steps > stretch.first_step
        actor.request(rollout.obs, rollout.is_first, unchanged)
        self._lap(stretch, "act")

        due = self._updates_by(steps) - self._updates_by(steps - self._env_steps_per_step)
        for i in range(due):
            self._learner.update(i > 0 or (unchanged and self._last_learned >= stretch.first_step))
            self._last_learned = steps
            progress.updates += 1
        self._lap(stretch, "learn")

        if not config.overlap and self._buffer.device.type == "cuda":
            torch.cuda.synchronize()
        action = actor.wait()
        if steps < config.random_steps:
            action = rollout.envs.action_space.sample()
        self._lap(stretch, "wait")

        self._in_envs(stretch, steps, rollout.begin_step, action)
        self.flush(stretch)
        episodes = self._in_envs(stretch, steps, rollout.end_step)

        self._finite.check(rollout.last_observations(), steps + self._env_steps_per_step)
        extras = {} if actor.input_state is None else {"state": actor.input_state}
        if config.overlap_add and len(self._buffer):  # the next updates need something to draw
            self._unstored = steps, pytree.tree_map(torch.clone, extras)
        else:
            self._add(stretch, steps, extras)
        progress.env_steps += self._env_steps_per_step
        if episodes:
            stretch.episodes[progress.env_steps] = episode_charts(episodes)
        self._lap(stretch, "add")

    def flush(self, stretch: Stretch) -> None:
        if unstored := self._unstored:
            self._unstored = None
            self._add(stretch, *unstored)
            self._lap(stretch, "add")

    def _in_envs(self, stretch: Stretch, steps: int, call: Callable[..., T], *arguments: Any) -> T:
        try:
            result = call(*arguments)
        except Exception as error:
            name = self._config.env.id
            raise RunFailed(f"{name} crashed at step {steps:,}: {error!r}") from error
        self._lap(stretch, "env")
        return result

    def _add(self, stretch: Stretch, steps: int, extras: dict[str, Any]) -> None:
        if stretch.no_room:
            return
        try:
            self._rollout.add_to(self._buffer, **extras)
        except ValueError as error:
            raise RunFailed(f"The buffer refused step {steps:,}: {error}") from None
        except (MemoryError, OSError) as error:
            stretch.no_room = f"The buffer had no room for step {steps:,}: {error}"

    def _lap(self, stretch: Stretch, phase: str) -> None:
        """Books the time since the last lap."""
        start, self._lap_start = self._lap_start, perf_counter()
        stretch.seconds[phase] += self._lap_start - start

    def _updates_by(self, env_steps: int) -> int:
        """How many updates are due by that step. It depends on nothing else, so that ranks and
        resumed runs agree on it."""
        learning_steps = max(env_steps - self._config.learning_starts, 0) / self._world_size
        return math.floor(learning_steps * self._config.replay_ratio + 1e-9)
