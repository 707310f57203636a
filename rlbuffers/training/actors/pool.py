"""`ActorPool`: takes the place of a run's `Collector`, and asks Ray's actors for chunks.

The learner asks, and an actor has at most `actors.chunks_ahead` requests, answered or not. So fast
actors wait for the learner. Each chunk is followed by the updates that it makes due, so a fast
learner waits for data.
"""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from time import perf_counter, sleep
from typing import Any, NamedTuple

import ray
import torch
from ray.exceptions import RayActorError, RayError, RayTaskError

from rlbuffers.agents import Agent, Normalizer
from rlbuffers.envs.collector import Interval
from rlbuffers.ops.torch_internals import pytree
from rlbuffers.replay.buffer import ReplayBuffer
from rlbuffers.training.actors.worker import Delivery, EnvironmentCrashed, Weights, Worker
from rlbuffers.training.collect import explain_add_error
from rlbuffers.training.config.schema import RunConfig
from rlbuffers.training.learner import Learner, UpdatePacer
from rlbuffers.training.returns import ReturnFeed

_LONGEST_PAUSE = 60  # seconds before a new attempt; they double up to this
_CLOSING_SECONDS = 30  # for an environment to end its step and close
_POLL_SECONDS = 0.2  # the longest that a signal to stop goes unheeded while waiting


@dataclass
class _Slot:
    """What the learner knows of one actor."""

    number: int
    handle: Any
    rings: range
    down: tuple[Any, float] | None = None  # while it starts: the answer to `begin`, and by when
    failures: int = 0  # since its last chunk
    cause: str = ""  # of the latest
    heard_at: float = 0.0  # when the learner took its latest answer


class _Request(NamedTuple):
    slot: _Slot
    updates: int | None  # of the weights that a chunk is made with; None for `begin`


def pace_charts(
    delivered: list[tuple[int, float, float]], learner_seconds: dict[str, float]
) -> dict[str, float]:
    """`delivered` has each chunk's lag in updates, and its actor's seconds of work and waiting."""
    lag, worked, waited = map(sum, zip(*delivered, strict=True))
    return {
        "actors/policy_lag": lag / len(delivered),
        "actors/waiting": waited / (waited + worked),
        "actors/learner_waiting": learner_seconds["wait"] / sum(learner_seconds.values()),
    }


class ActorPool:
    """Has the methods of a `Collector`, and its `non_finite`. Each actor runs a real one."""

    def __init__(
        self,
        config: RunConfig,
        agent: Agent,
        buffer: ReplayBuffer,
        learner: Learner,
        normalizer: Normalizer | None,
        return_feed: ReturnFeed | None,
    ) -> None:
        self.non_finite: str | None = None
        self._config = config
        self._agent = agent
        self._buffer = buffer
        self._normalizer = normalizer
        self._return_feed = return_feed
        self._pacer = UpdatePacer(config, learner)
        envs = config.env.num_envs
        self._chunk_steps = config.actors.chunk_steps * envs
        names = ("fields", "autoreset", "missing_final", "on_bad_step")
        options = {name: getattr(buffer, name) for name in names}
        workers: Any = ray.remote(num_cpus=1, max_restarts=-1)(Worker)
        self._slots = [
            _Slot(n, workers.remote(config, n, options), range(n * envs, (n + 1) * envs))
            for n in range(config.actors.count)
        ]
        self._requests: dict[Any, _Request] = {}  # the oldest first, so that none is starved
        self._weights: Weights | None = None
        self._failures = 0
        self._delivered: list[tuple[int, float, float]] = []  # in this interval

    def start(self, seed: int, env_steps: int) -> None:
        self._buffer.end_episodes()
        for slot in self._slots:
            self._await(slot)

    def step(self, interval: Interval) -> None:
        """Takes one answer, if one comes soon."""
        interval.start_lap()
        ready = self._answered()
        interval.lap("wait")
        if not ready:
            return self._check_start_times(interval)
        slot, updates = self._requests.pop(ready[0])
        try:
            delivery = ray.get(ready[0])
        except RayError as error:
            return self._note_failure(slot, error, interval)
        slot.heard_at = perf_counter()
        if updates is None:
            slot.down = None
            for _ in range(self._config.actors.chunks_ahead):
                self._request(slot, interval)
            return
        slot.failures = 0
        self._delivered.append((self._pacer.updates - updates, delivery.seconds, delivery.waited))
        self._store(slot, delivery, interval)
        self._request(slot, interval)
        interval.lap("add")
        self._agent.on_step(interval.env_steps)
        self._pacer.learn(interval, self._chunk_steps)
        self._check_start_times(interval)

    def work_ahead(self, interval: Interval) -> None:
        """Actors store no step late."""

    def flush(self, interval: Interval) -> None:
        if not self._delivered:
            return
        interval.charts |= {
            "actors/alive": sum(slot.down is None for slot in self._slots),
            "actors/failures": self._failures,
            **pace_charts(self._delivered, interval.seconds),
        }
        self._delivered.clear()

    def close(self) -> None:
        """Each actor drops the chunk that it is making, and closes its environments."""
        for answer in reversed(self._requests):  # so that no queued chunk starts meanwhile
            ray.cancel(answer)
        closing = {s.handle.close.remote(): s.number for s in self._slots if s.down is None}
        pending, deadline = list(closing), perf_counter() + _CLOSING_SECONDS
        try:
            while pending and perf_counter() < deadline:
                sleep(_POLL_SECONDS)  # within `ray.wait`, a signal's exit code would become 1
                pending = ray.wait(pending, num_returns=len(pending), timeout=0)[1]
            for answer in pending:
                fault = f"has not closed its environments within {_CLOSING_SECONDS} seconds"
                print(f"Actor {closing[answer]} {fault}, and is killed.", file=sys.stderr)
        finally:
            for slot in self._slots:
                ray.kill(slot.handle)

    def _answered(self) -> list[Any]:
        """Returns each actor's oldest answer if it is ready, oldest first, unlike `ray.wait`."""
        oldest: dict[int, Any] = {}
        for answer, request in self._requests.items():
            oldest.setdefault(request.slot.number, answer)
        answers = list(oldest.values())
        ray.wait(answers, timeout=_POLL_SECONDS)
        return ray.wait(answers, num_returns=len(answers), timeout=0)[0]

    def _store(self, slot: _Slot, delivery: Delivery, interval: Interval) -> None:
        self.non_finite = self.non_finite or delivery.non_finite
        with self._observing(slot.rings):
            try:
                self._buffer.extend(delivery.chunk, slot.rings)
            except Exception as error:
                interval.failure = explain_add_error(error, interval.env_steps)
        interval.env_steps += self._chunk_steps
        if delivery.episode_charts:
            interval.episodes[interval.env_steps] = delivery.episode_charts

    @contextlib.contextmanager
    def _observing(self, rings: range) -> Iterator[None]:
        """Shows the agent's statistics the steps that these rings get meanwhile. Their numbers
        differ."""
        if self._normalizer is None and self._return_feed is None:
            yield
            return
        oldest_first = torch.arange(self._config.actors.chunk_steps).flip(0)
        newest = torch.tensor(rings), oldest_first[:, None]
        before = self._buffer.key_at(*newest)
        yield
        keys = self._buffer.key_at(*newest)
        is_new = (keys >= 0) & ~torch.isin(keys, before)
        if self._normalizer and is_new.any():
            self._normalizer.observe(self._buffer.get(keys[is_new]).obs)
        if self._return_feed:
            self._return_feed.add_stored(keys.where(is_new, -1), rings)

    def _request(self, slot: _Slot, interval: Interval) -> None:
        weights = self._weights
        if (
            weights is None
            or self._pacer.updates >= weights.updates + self._config.actors.sync_every
        ):
            state = pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, self._agent.state_dict())
            weights = self._weights = Weights(self._pacer.updates, ray.put(state))
        ahead = sum(request.updates is not None for request in self._requests.values())
        answer = slot.handle.collect.remote(weights, interval.env_steps + ahead * self._chunk_steps)
        self._requests[answer] = _Request(slot, weights.updates)

    def _await(self, slot: _Slot) -> None:
        """Forgets the actor's requests, and asks only to hear when it is up."""
        pause = min(2**slot.failures, _LONGEST_PAUSE) if slot.failures else 0
        answer = slot.handle.begin.options(max_task_retries=-1).remote(self._failures, pause)
        self._requests = {k: v for k, v in self._requests.items() if v.slot is not slot}
        self._requests[answer] = _Request(slot, None)
        slot.down = answer, perf_counter() + pause + self._config.actors.timeout

    def _note_failure(self, slot: _Slot, error: RayError, interval: Interval) -> None:
        self._buffer.end_episodes(slot.rings)
        slot.failures += 1
        self._failures += 1
        raised = error.cause if isinstance(error, RayTaskError) else None
        slot.cause = self._death(slot) if isinstance(error, RayActorError) else str(raised or error)
        failed = f"Actor {slot.number} failed at step {interval.env_steps:,}"
        if raised is not None and not isinstance(raised, EnvironmentCrashed):
            interval.failure = f"{failed}: {slot.cause.rstrip('.')}."
        elif slot.failures >= self._config.actors.max_failures:
            interval.failure = f"{failed}, {slot.failures} times in a row: {slot.cause}."
        else:
            print(f"{failed}, and starts afresh: {slot.cause}.", file=sys.stderr)
            return self._await(slot)
        print(error, file=sys.stderr)  # with the actor's traceback

    def _death(self, slot: _Slot) -> str:
        """Ray does not say whether it was the actor's `Watchdog` that ended its process."""
        timeout = self._config.actors.timeout
        if perf_counter() - slot.heard_at < timeout:
            return "its process died"
        return f"its process died, or hung for actors.timeout={timeout:g} seconds"

    def _check_start_times(self, interval: Interval) -> None:
        """Fails for an actor that is not up in time. Its answer may be queued behind others."""
        config = self._config.actors
        for slot in self._slots:
            if (
                slot.down
                and perf_counter() > slot.down[1]
                and ray.wait([slot.down[0]], timeout=0)[1]
            ):
                before = f" Before that: {slot.cause}." if slot.cause else ""
                interval.failure = (
                    f"Actor {slot.number} has not started within actors.timeout={config.timeout:g} "
                    f"seconds. The {config.count} actors need a CPU each, and the cluster has "
                    f"{ray.cluster_resources().get('CPU', 0):g}.{before}"
                )
