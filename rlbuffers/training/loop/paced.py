"""`Paced`: what all collectors share. It runs the updates that are due, and books the time."""

import contextlib
import math
from collections.abc import Iterator
from time import perf_counter

from rlbuffers.agents import Agent
from rlbuffers.training.config.schema import RunConfig
from rlbuffers.training.errors import RunFailed
from rlbuffers.training.loop.collector import Progress, Stretch
from rlbuffers.training.loop.learner import Learner


def updates_by(config: RunConfig, env_steps: int, world_size: int) -> int:
    """How many updates are due by that step. It depends on nothing else, so that ranks and resumed
    runs agree on it."""
    learning_steps = max(env_steps - config.learning_starts, 0) / world_size
    return math.floor(learning_steps * config.replay_ratio + 1e-9)


class Paced:
    def __init__(self, config: RunConfig, agent: Agent, learner: Learner, world_size: int) -> None:
        self._config, self._agent, self._learner = config, agent, learner
        self._world_size, self._last_learned = world_size, -1
        self._last_eager = -1  # the latest step at which `act` or `update` ran their own Python
        self._lap_start = perf_counter()

    def _learn(self, progress: Progress, stretch: Stretch, new_steps: int) -> None:
        """Queues the updates that the latest `new_steps` have made due."""
        config, steps, ranks = self._config, progress.env_steps, self._world_size
        due = updates_by(config, steps, ranks) - updates_by(config, steps - new_steps, ranks)
        for i in range(due):
            if not self._learner.captured:
                self._last_eager = steps
            self._learner.update(i > 0 or self._is_unchanged_since(self._last_learned, stretch))
            self._last_learned = steps
            progress.updates += 1
        self._lap(stretch, "learn")

    def _is_unchanged_since(self, step: int, stretch: Stretch) -> bool:
        """Callbacks run between stretches, and an eager `act` or `update` may change anything."""
        is_recent = step >= stretch.first_step and step > self._last_eager
        return self._agent.steady and is_recent and self._is_all_captured()

    def _is_all_captured(self) -> bool:
        return self._learner.captured

    @contextlib.contextmanager
    def _adding(self, steps: int, stretch: Stretch) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise RunFailed(f"The buffer refused step {steps:,}: {error}") from None
        except (MemoryError, OSError) as error:
            stretch.dead_end = f"The buffer had no room for step {steps:,}: {error}"

    def _lap(self, stretch: Stretch, phase: str) -> None:
        """Books the time since the last lap."""
        start, self._lap_start = self._lap_start, perf_counter()
        stretch.seconds[phase] += self._lap_start - start
