"""`Stepper`: what the collectors share that step all of a rank's environments in this process."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any, TypeVar

from gymnasium.vector import VectorEnv

from rlbuffers.agents import Agent, Normalizer
from rlbuffers.replay.buffer import ReplayBuffer
from rlbuffers.training.config.schema import RunConfig
from rlbuffers.training.errors import RunFailed
from rlbuffers.training.loop.actor import Actor
from rlbuffers.training.loop.collector import Progress, Stretch
from rlbuffers.training.loop.learner import Learner

T = TypeVar("T")


class Stepper(ABC):
    _on_device = False  # observations and actions are tensors on the buffer's device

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
        self._world_size, self._last_learned, self._normalizer = world_size, -1, normalizer
        self._agent_is_ours = type(agent).__module__.startswith("rlbuffers.agents.")
        self._env_steps_per_step = envs.num_envs * world_size
        self._lap_start = perf_counter()
        self._actor = Actor(
            agent,
            (envs.single_observation_space, envs.single_action_space),
            envs.num_envs,
            buffer.device,
            explore=True,
            capture=capture,
            report_extras=True,
            observe=None if normalizer is None else self._observe,
            on_device=self._on_device,
        )
        self._open(envs, capture)

    @abstractmethod
    def _open(self, envs: VectorEnv, capture: bool) -> None:
        """Makes what steps the environments."""

    def _observe(self, obs: Any) -> None:
        assert self._normalizer is not None
        # A simulation that diverges passes through huge numbers before it reaches NaN.
        self._normalizer.observe(obs, over_ranks=self._world_size > 1, robust=self._on_device)

    def _request(self, obs: Any, is_first: Any, steps: int, stretch: Stretch) -> None:
        """Begins a vector step, by queueing the agent's `act`."""
        self._lap_start = perf_counter()
        self._agent.on_step(steps)
        self._actor.request(obs, is_first, self._is_unchanged_since(steps - 1, stretch))
        self._lap(stretch, "act")

    def _learn(self, progress: Progress, stretch: Stretch) -> None:
        """Queues the updates that are due."""
        steps = progress.env_steps
        due = self._updates_by(steps) - self._updates_by(steps - self._env_steps_per_step)
        for i in range(due):
            self._learner.update(i > 0 or self._is_unchanged_since(self._last_learned, stretch))
            self._last_learned = steps
            progress.updates += 1
        self._lap(stretch, "learn")

    def _is_unchanged_since(self, step: int, stretch: Stretch) -> bool:
        """Callbacks run between stretches, and our own agents replace nothing within one."""
        return self._agent_is_ours and step >= stretch.first_step

    def _updates_by(self, env_steps: int) -> int:
        """How many updates are due by that step. It depends on nothing else, so that ranks and
        resumed runs agree on it."""
        learning_steps = max(env_steps - self._config.learning_starts, 0) / self._world_size
        return math.floor(learning_steps * self._config.replay_ratio + 1e-9)

    def _in_envs(self, stretch: Stretch, steps: int, call: Callable[..., T], *arguments: Any) -> T:
        try:
            result = call(*arguments)
        except Exception as error:
            name = self._config.env.id
            raise RunFailed(f"{name} crashed at step {steps:,}: {error!r}") from error
        self._lap(stretch, "env")
        return result

    @contextlib.contextmanager
    def _adding(self, steps: int, stretch: Stretch) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise RunFailed(f"The buffer refused step {steps:,}: {error}") from None
        except (MemoryError, OSError) as error:
            stretch.no_room = f"The buffer had no room for step {steps:,}: {error}"

    def _lap(self, stretch: Stretch, phase: str) -> None:
        """Books the time since the last lap."""
        start, self._lap_start = self._lap_start, perf_counter()
        stretch.seconds[phase] += self._lap_start - start
