"""`Collector`: what the LightningModule asks of a way to gather experience and learn from it."""

from dataclasses import dataclass, field
from typing import Protocol

from rlbuffers.training.config.schema import RunConfig

# The parts of a step whose time is charted, as `time/PHASE_us`.
PHASES = ("act", "learn", "wait", "env", "add")


@dataclass
class Progress:
    """What a checkpoint keeps of the run's course. Steps count over all ranks."""

    env_steps: int = 0
    updates: int = 0
    seconds: float = 0.0
    eval_return: float | None = None  # of the latest periodic evaluation

    def has_finished(self, config: RunConfig) -> bool:
        goal, reached = config.stop_at_return, self.eval_return
        good_enough = goal is not None and reached is not None and reached >= goal
        return good_enough or self.env_steps >= config.total_steps


@dataclass
class Stretch:
    """What the latest `training_step` did, for the callbacks."""

    first_step: int
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PHASES, 0.0))
    # The charts of the episodes that ended, by the step at which they did.
    episodes: dict[int, dict[str, float]] = field(default_factory=dict)
    losses: dict[str, float] = field(default_factory=dict)
    charts: dict[str, float] = field(default_factory=dict)  # the collector's own, by their tags
    dead_end: str | None = None  # why no more steps can be taken; the run then saves and ends


class Collector(Protocol):
    @property
    def suspicion(self) -> str | None:
        """Something odd in the experience so far, which may be the cause of a later failure."""

    def start(self, seed: int, env_steps: int) -> None:
        """Begins new episodes, at the start of a run and after a resume."""

    def step(self, progress: Progress, stretch: Stretch) -> None:
        """Adds some experience to the buffer, runs the updates that are due, and counts both."""

    def flush(self, stretch: Stretch) -> None:
        """Stores what `step` has counted but not yet stored. It ends each stretch."""
