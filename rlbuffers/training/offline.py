"""`OfflineLoop`: takes the place of a run's `Collector`, where no environment is stepped."""

from rlbuffers.agents import Agent
from rlbuffers.envs.collector import Interval
from rlbuffers.training.learner import Learner


class OfflineLoop:
    """Each of its steps is one update, which all ranks take together."""

    non_finite = None  # the data was checked when it was loaded

    def __init__(self, agent: Agent, learner: Learner) -> None:
        self._agent = agent
        self._learner = learner

    def start(self, seed: int, env_steps: int) -> None:
        """There is no episode to begin."""

    def step(self, interval: Interval) -> None:
        interval.start_lap()
        self._agent.on_step(interval.env_steps)
        self._learner.update()
        interval.env_steps += 1
        interval.updates += 1
        interval.lap("learn")

    def work_ahead(self, interval: Interval) -> None:
        """No step is stored late."""

    def flush(self, interval: Interval) -> None:
        """There is no episode to chart."""
