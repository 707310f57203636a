"""`Collector`: the loop that acts, steps the environments and stores the step.

The trainer, its actors and Lightning's `Collect` all use it, on arrays and on tensors.
"""

import warnings
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any, NoReturn, Protocol

import torch

from rlbuffers.envs.rollout import Rollout
from rlbuffers.ops.torch_internals import pytree

# The parts of a step whose time is charted, as `time/PHASE_us`.
PHASES = ("act", "learn", "wait", "env", "add")


class Interval:
    """Counts the steps from `first_step` on, and keeps what there is to chart of them."""

    def __init__(self, first_step: int) -> None:
        self.first_step = self.env_steps = first_step
        self.updates = 0
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self.episodes: dict[int, dict[str, float]] = {}  # their charts, by the step of their end
        self.charts: dict[str, float] = {}  # of the whole interval, by tag
        self.failure: str | None = None  # why no more steps can be taken; a run then saves and ends
        self.start_lap()

    def start_lap(self) -> None:
        self._lap_start = perf_counter()

    def lap(self, phase: str) -> None:
        """Books the time since the last lap under `phase`."""
        now = perf_counter()
        self.seconds[phase] += now - self._lap_start
        self._lap_start = now


class ActionSource(Protocol):
    @property
    def extras(self) -> Mapping[str, Any]:
        """The values to store beside the latest actions."""

    def request(self, obs: Any, is_first: Any) -> None:
        """Starts to choose actions. A GPU may do that in the background."""

    def wait(self) -> Any:
        """Returns the actions of the latest request."""


class Pacer(Protocol):
    def learn(self, interval: Interval, new_steps: int) -> None:
        """Queues the updates that the interval's latest `new_steps` have made due."""


def _reraise(error: Exception, env_steps: int) -> NoReturn:
    raise error


class Collector:
    """Takes vector steps of `rollout` with the actions of `policy`.

    pacer: runs the updates, at the point of a step where they overlap with the environments.
    on_step: is called with the count of steps, before each vector step.
    on_rewards: is called with the rollout's `rewards`, after each vector step.
    ranks: how many processes step in lock-step. Steps count over all of them.
    random_steps: up to this count, random actions take the place of the policy's.
    overlap_add: stores a step of arrays only while the environments take the next, and so after
        the updates of that one.
    chart_each_step: charts episodes of arrays at their own step, and not as one mean in `flush`.
    check_finite: warns of the first observation that is not finite, and keeps it in `non_finite`.
    on_env_error: raises what an exception of the environments is to become.
    on_add_error: does so for the buffer, or returns the interval's `failure`.
    """

    def __init__(
        self,
        rollout: Rollout,
        policy: ActionSource,
        *,
        pacer: Pacer | None = None,
        on_step: Callable[[int], None] | None = None,
        on_rewards: Callable[[Any, Any], None] | None = None,
        ranks: int = 1,
        random_steps: int = 0,
        overlap_add: bool = False,
        chart_each_step: bool = True,
        check_finite: bool = False,
        on_env_error: Callable[[Exception, int], NoReturn] = _reraise,
        on_add_error: Callable[[Exception, int], str] = _reraise,
    ) -> None:
        self.rollout = rollout
        self.non_finite: str | None = None
        self._policy = policy
        self._pacer = pacer
        self._on_step = on_step
        self._on_rewards = on_rewards
        self._new_steps = rollout.envs.num_envs * ranks
        self._random_steps = random_steps
        self._overlap_add = overlap_add and not rollout.on_device
        # A simulator with a stream of its own must have its actions, to work beside the updates.
        self._sends_before_learning = rollout.on_device
        self._chart_each_step = chart_each_step and not rollout.on_device
        self._check_finite = check_finite
        self._on_env_error = on_env_error
        self._on_add_error = on_add_error
        self._unstored: tuple[int, Mapping[str, Any]] | None = None  # a step's number and extras
        self._has_stored = False
        self._has_begun = False  # the next step, by `work_ahead`

    def start(self, seed: int, env_steps: int) -> None:
        """Begins new episodes, at the start of a run and after a resume."""
        self._in_envs(env_steps, self.rollout.reset, seed)
        self._look_for_non_finite(env_steps)

    def step(self, interval: Interval) -> None:
        """Takes one vector step. The actions are queued before the updates and are waited for
        alone, so a GPU learns while the environments step."""
        rollout, policy, steps = self.rollout, self._policy, interval.env_steps
        interval.start_lap()
        if not self._has_begun:
            self._begin(interval)
        self._has_begun = False
        action = policy.wait()
        if steps < self._random_steps:
            action = rollout.random_actions()
        interval.lap("wait")

        self._in_envs(steps, rollout.send, action)
        interval.lap("env")
        self._store_late(interval)
        if self._pacer and self._sends_before_learning:
            self._pacer.learn(interval, self._new_steps)
        self._in_envs(steps, rollout.receive)
        interval.lap("env")

        self._look_for_non_finite(steps + self._new_steps)
        if self._on_rewards:
            self._on_rewards(*rollout.rewards())
        if self._overlap_add and self._has_stored:  # the next updates need something to draw
            self._unstored = steps, pytree.tree_map(torch.clone, policy.extras)
        else:
            self._store(interval, steps, policy.extras)
        interval.env_steps += self._new_steps
        if self._chart_each_step and (charts := rollout.take_charts()):
            interval.episodes[interval.env_steps] = charts
        interval.lap("add")

    def work_ahead(self, interval: Interval) -> None:
        """Begins the next step, if `flush` would otherwise store the last one before its updates.

        So what a run learns does not depend on where its intervals end.
        """
        if self._unstored:
            self._begin(interval)
            self._has_begun = True

    def flush(self, interval: Interval) -> None:
        """Ends an interval: stores its last step and charts its episodes. It may wait for a GPU."""
        self._store_late(interval)
        if charts := self.rollout.take_charts():
            interval.episodes[interval.env_steps] = charts
        interval.lap("wait")

    def _begin(self, interval: Interval) -> None:
        """Queues a step's actions, and the updates that need not wait for those."""
        if self._on_step:
            self._on_step(interval.env_steps)
        self._policy.request(self.rollout.obs, self.rollout.is_first)
        interval.lap("act")
        if self._pacer and not self._sends_before_learning:
            self._pacer.learn(interval, self._new_steps)

    def _in_envs(self, env_steps: int, call: Callable[..., Any], *arguments: Any) -> None:
        try:
            call(*arguments)
        except Exception as error:
            self._on_env_error(error, env_steps)

    def _store_late(self, interval: Interval) -> None:
        if self._unstored:
            steps, extras = self._unstored
            self._unstored = None
            self._store(interval, steps, extras)
            interval.lap("add")

    def _store(self, interval: Interval, env_steps: int, extras: Mapping[str, Any]) -> None:
        if interval.failure:  # a rank steps on, until all can stop together
            return
        try:
            self.rollout.store(**extras)
            self._has_stored = True
        except Exception as error:
            interval.failure = self._on_add_error(error, env_steps)

    def _look_for_non_finite(self, env_steps: int) -> None:
        """Finds the observation that a loss would show only much later."""
        if self._check_finite and not self.non_finite and (found := self.rollout.find_non_finite()):
            self.non_finite = f"At step {env_steps:,}, {found}."
            warnings.warn(self.non_finite, RuntimeWarning, stacklevel=1)
