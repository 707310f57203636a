"""`Worker`: one actor's process. It steps its environments, and gives the learner chunks."""

import contextlib
import signal
import time
from collections.abc import Iterator
from time import perf_counter
from typing import Any, NamedTuple

import ray
import torch

from rlbuffers.envs.rollout import Episode, Rollout, seed_for
from rlbuffers.envs.wrappers import outlast
from rlbuffers.ops import check
from rlbuffers.replay.layout.chunk import Chunk
from rlbuffers.replay.recorder import Recorder
from rlbuffers.training.actors.watchdog import Watchdog
from rlbuffers.training.config.envs import WARNING_SIGNALS, opened
from rlbuffers.training.config.schema import RunConfig
from rlbuffers.training.loop.actor import Actor
from rlbuffers.training.loop.finite import FiniteCheck
from rlbuffers.training.parts import build_agent, seed_everything, will_capture

_CPU = torch.device("cpu")


class Weights(NamedTuple):
    updates: int  # that they have had
    state: Any  # Ray's reference to the agent's `state_dict`


class Delivery(NamedTuple):
    chunk: Chunk
    episodes: list[Episode]
    suspicion: str | None
    seconds: float  # that it took
    waited: float  # for the learner, before that


class EnvironmentCrashed(RuntimeError):
    """The one kind of exception after which an actor starts afresh. Others end the run."""


@contextlib.contextmanager
def _in_envs() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise EnvironmentCrashed(repr(error)) from error


def _is_cancelled() -> bool:
    return ray.get_runtime_context().is_canceled()


class Worker:
    """It builds its parts at the first `collect` after `begin`."""

    def __init__(self, config: RunConfig, number: int, recorder_options: dict[str, Any]) -> None:
        self._config, self._number, self._recorder_options = config, number, recorder_options
        self._parts: contextlib.ExitStack | None = None
        self._attempt, self._has_failed = 0, False
        torch.set_num_threads(1)
        self._watchdog = Watchdog(config.actors.timeout)
        outlast(WARNING_SIGNALS)
        # Our own Ray has these blocked, which the processes of an environment would inherit.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM, *WARNING_SIGNALS})

    def begin(self, attempt: int, pause: float) -> None:
        """Returns once Ray has started or restarted this process, and the pause is over."""
        time.sleep(pause)
        self._attempt, self._has_failed = attempt, False

    def collect(self, weights: Weights, env_steps: int) -> Delivery | None:
        """One chunk, which is expected to arrive after `env_steps` of the run.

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
        config, env, self._parts = self._config, self._config.env, contextlib.ExitStack()
        seed_everything(seed := seed_for(config.seed, self._number, env_steps, self._attempt, 0, 0))
        with _in_envs():
            envs = self._parts.enter_context(opened(env, env.num_envs))
        spaces = envs.single_observation_space, envs.single_action_space
        self._agent, _ = build_agent(config, *spaces, _CPU)
        options: Any = {"explore": True, "capture": will_capture(config, self._agent, _CPU)}
        self._actor = Actor(self._agent, spaces, env.num_envs, _CPU, report_extras=True, **options)
        self._recorder = Recorder(num_envs=env.num_envs, **self._recorder_options)
        self._rollout = Rollout(envs, clip_rewards=env.clip_rewards, life_loss=env.life_loss)
        with _in_envs():
            self._rollout.reset(seed)
        envs.action_space.seed(seed)
        self._finite, self._updates = FiniteCheck(spaces[0]), -1
        self._finished = perf_counter()

    def _collect(self, weights: Weights, env_steps: int) -> Delivery | None:
        config, rollout, start, episodes = self._config, self._rollout, perf_counter(), []
        if weights.updates != self._updates:
            self._agent.load_state_dict(ray.get(weights.state))
            self._updates = weights.updates
        for _ in range(config.actors.chunk_steps):
            self._watchdog.feed()
            if _is_cancelled():
                return None
            self._agent.on_step(env_steps)
            self._actor.request(rollout.obs, rollout.is_first)
            action = self._actor.wait()
            if env_steps < config.random_steps:
                action = rollout.envs.action_space.sample()
            with _in_envs():
                episodes += rollout.step(action)
            env_steps += config.env.num_envs
            self._finite.check(rollout.last_observations(), env_steps)
            rollout.add_to(self._recorder, **self._actor.extras)
        check()
        chunk, waited, self._finished = (
            self._recorder.take(),
            start - self._finished,
            perf_counter(),
        )
        return Delivery(chunk, episodes, self._finite.first_fault, self._finished - start, waited)
