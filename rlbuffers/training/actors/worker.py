"""`Worker`: one actor's process. It steps its environments, and gives the learner chunks."""

import contextlib
import faulthandler
import math
import signal
import time
from time import monotonic, perf_counter
from typing import Any, NamedTuple, NoReturn

import ray
import torch

from rlbuffers.envs.collector import Collector, Interval
from rlbuffers.envs.rollout import ArrayRollout, seed_for
from rlbuffers.envs.wrappers import outlast
from rlbuffers.ops import check
from rlbuffers.replay.layout.chunk import Chunk
from rlbuffers.replay.recorder import Recorder
from rlbuffers.training.build import build_agent, seed_everything, will_capture
from rlbuffers.training.config.envs import WARNING_SIGNALS, opened
from rlbuffers.training.config.schema import RunConfig
from rlbuffers.training.inference import Inference

_SLACK = 0.25  # seconds between two windings, each of which starts a thread
_STDERR = 2
_CPU = torch.device("cpu")


class Weights(NamedTuple):
    updates: int  # that they have had
    state: Any  # Ray's reference to the agent's `state_dict`


class Delivery(NamedTuple):
    chunk: Chunk
    episode_charts: dict[str, float]  # the means of the episodes that ended in it
    non_finite: str | None
    seconds: float  # that it took
    waited: float  # for the learner, before that


class EnvironmentCrashed(RuntimeError):
    """The one kind of exception after which an actor starts afresh. Others end the run."""


def _crashed(error: Exception, env_steps: int) -> NoReturn:
    raise EnvironmentCrashed(repr(error)) from error


def _is_cancelled() -> bool:
    return ray.get_runtime_context().is_canceled()


class Watchdog:
    """Within its `with` block, the process exits if `feed` is not called for `timeout` seconds.

    It first prints where each thread is. The timer is faulthandler's, which needs no GIL, and so
    also ends a simulator that hangs in native code. Ray then starts the actor again.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._wound_at = -math.inf

    def __enter__(self) -> None:
        self.feed()

    def __exit__(self, *_: Any) -> None:
        faulthandler.cancel_dump_traceback_later()
        self._wound_at = -math.inf

    def feed(self) -> None:
        if (now := monotonic()) > self._wound_at + _SLACK:
            self._wound_at = now
            seconds = min(self._timeout + _SLACK, 1e9)  # the timer takes no more
            faulthandler.dump_traceback_later(seconds, file=_STDERR, exit=True)


class Worker:
    """Builds its environments and its agent at the first `collect` after `begin`."""

    def __init__(self, config: RunConfig, number: int, recorder_options: dict[str, Any]) -> None:
        self._config = config
        self._number = number
        self._recorder_options = recorder_options
        self._parts: contextlib.ExitStack | None = None
        self._attempt = 0
        self._has_failed = False
        torch.set_num_threads(1)
        self._watchdog = Watchdog(config.actors.timeout)
        outlast(WARNING_SIGNALS)
        # Our own Ray has these blocked, which the processes of an environment would inherit.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM, *WARNING_SIGNALS})

    def begin(self, attempt: int, pause: float) -> None:
        """Returns once Ray has started or restarted this process, and the pause is over."""
        time.sleep(pause)
        self._attempt = attempt
        self._has_failed = False

    def collect(self, weights: Weights, env_steps: int) -> Delivery | None:
        """Makes one chunk, which is expected to arrive after `env_steps` of the run.

        After an exception it does nothing, since the learner forgets its other requests. At the
        run's end the learner cancels it, and it stops before the next step.
        """
        if self._has_failed:
            return None
        with self._watchdog:
            try:
                if self._parts is None:
                    self._build(env_steps)
                return self._collect(weights, env_steps)
            except Exception:
                self._has_failed = True
                with contextlib.suppress(Exception):
                    self.close()
                raise

    def close(self) -> None:
        parts, self._parts = self._parts, None
        if parts is not None:
            parts.close()

    def _build(self, env_steps: int) -> None:
        config, env = self._config, self._config.env
        self._parts = contextlib.ExitStack()
        seed = seed_for(config.seed, self._number, env_steps, self._attempt, 0, 0)
        seed_everything(seed)
        try:
            envs = self._parts.enter_context(opened(env, env.num_envs))
        except Exception as error:
            _crashed(error, env_steps)
        spaces = envs.single_observation_space, envs.single_action_space
        self._agent, _ = build_agent(config, *spaces, _CPU)
        inference = Inference(
            self._agent,
            spaces,
            env.num_envs,
            _CPU,
            explore=True,
            capture=will_capture(config, self._agent, _CPU),
            report_extras=True,
        )
        self._recorder = Recorder(num_envs=env.num_envs, **self._recorder_options)
        rollout = ArrayRollout(
            envs, self._recorder, clip_rewards=env.clip_rewards, life_loss=env.life_loss
        )
        self._collector = Collector(
            rollout,
            inference,
            on_step=self._agent.on_step,
            random_steps=config.random_steps,
            check_finite=True,
            chart_each_step=False,
            on_env_error=_crashed,
        )
        self._collector.start(seed, env_steps)
        self._updates = -1  # of the weights that the agent has
        self._finished = perf_counter()

    def _collect(self, weights: Weights, env_steps: int) -> Delivery | None:
        start = perf_counter()
        waited = start - self._finished
        if weights.updates != self._updates:
            self._agent.load_state_dict(ray.get(weights.state))
            self._updates = weights.updates
        interval = Interval(env_steps)
        for _ in range(self._config.actors.chunk_steps):
            self._watchdog.feed()
            if _is_cancelled():
                return None
            self._collector.step(interval)
        self._collector.flush(interval)
        check()
        chunk = self._recorder.take()
        charts = interval.episodes.get(interval.env_steps, {})
        self._finished = perf_counter()
        return Delivery(chunk, charts, self._collector.non_finite, self._finished - start, waited)
