"""`Stepper`: what the collectors share that step all of a rank's environments in this process."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from time import perf_counter
from typing import Any, TypeVar

from gymnasium.vector import VectorEnv

from rlbuffers.agents import Agent, Normalizer
from rlbuffers.replay.buffer import ReplayBuffer
from rlbuffers.training.config.schema import RunConfig
from rlbuffers.training.errors import RunFailed
from rlbuffers.training.loop.actor import Actor
from rlbuffers.training.loop.collector import Stretch
from rlbuffers.training.loop.learner import Learner
from rlbuffers.training.loop.paced import Paced

T = TypeVar("T")


class Stepper(Paced, ABC):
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
        super().__init__(config, agent, learner, world_size)
        self._buffer, self._normalizer = buffer, normalizer
        self._env_steps_per_step = envs.num_envs * world_size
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

    def _is_all_captured(self) -> bool:
        return self._learner.captured and self._actor.captured

    def _observe(self, obs: Any) -> None:
        assert self._normalizer is not None
        # A simulation that diverges passes through huge numbers before it reaches NaN.
        self._normalizer.observe(obs, over_ranks=self._world_size > 1, robust=self._on_device)

    def _request(self, obs: Any, is_first: Any, steps: int, stretch: Stretch) -> None:
        """Begins a vector step, by queueing the agent's `act`."""
        self._lap_start = perf_counter()
        self._agent.on_step(steps)
        if not self._actor.captured:
            self._last_eager = steps
        previous = steps - self._env_steps_per_step
        self._actor.request(obs, is_first, self._is_unchanged_since(previous, stretch))
        self._lap(stretch, "act")

    def _in_envs(self, stretch: Stretch, steps: int, call: Callable[..., T], *arguments: Any) -> T:
        try:
            result = call(*arguments)
        except Exception as error:
            name = self._config.env.id
            raise RunFailed(f"{name} crashed at step {steps:,}: {error!r}") from error
        self._lap(stretch, "env")
        return result
