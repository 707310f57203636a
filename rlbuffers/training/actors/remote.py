"""`Remote`: the collector that asks Ray's actors for chunks.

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
from rlbuffers.envs.rollout import episode_charts
from rlbuffers.ops.torch_internals import pytree
from rlbuffers.replay.buffer import ReplayBuffer
from rlbuffers.training.actors.worker import Delivery, EnvironmentCrashed, Weights, Worker
from rlbuffers.training.config.schema import RunConfig
from rlbuffers.training.loop.collector import Progress, Stretch
from rlbuffers.training.loop.learner import Learner
from rlbuffers.training.loop.paced import Paced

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
    """From each chunk's lag in updates, and the seconds that its actor worked and waited."""
    lag, worked, waited = map(sum, zip(*delivered, strict=True))
    return {
        "actors/policy_lag": lag / len(delivered),
        "actors/waiting": waited / (waited + worked),
        "actors/learner_waiting": learner_seconds["wait"] / sum(learner_seconds.values()),
    }


class Remote(Paced):
    suspicion: str | None = None

    def __init__(
        self,
        config: RunConfig,
        agent: Agent,
        buffer: ReplayBuffer,
        learner: Learner,
        normalizer: Normalizer | None,
    ) -> None:
        super().__init__(config, agent, learner, world_size=1)
        self._buffer, self._normalizer, envs = buffer, normalizer, config.env.num_envs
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
        self._delivered: list[tuple[int, float, float]] = []  # in this stretch

    def start(self, seed: int, env_steps: int) -> None:
        self._buffer.end_episodes()
        for slot in self._slots:
            self._await(slot)

    def step(self, progress: Progress, stretch: Stretch) -> None:
        """Takes one answer, if one comes soon."""
        self._lap_start = perf_counter()
        ready = self._answered()
        self._lap(stretch, "wait")
        if not ready:
            return self._check_patience(stretch)
        slot, updates = self._requests.pop(ready[0])
        try:
            delivery = ray.get(ready[0])
        except RayError as error:
            return self._note_failure(slot, error, progress, stretch)
        slot.heard_at = perf_counter()
        if updates is None:
            slot.down = None
            for _ in range(self._config.actors.chunks_ahead):
                self._request(slot, progress)
            return
        slot.failures = 0
        self._delivered.append((progress.updates - updates, delivery.seconds, delivery.waited))
        self._store(slot, delivery, progress, stretch)
        self._request(slot, progress)
        self._lap(stretch, "add")
        self._agent.on_step(progress.env_steps)
        self._learn(progress, stretch, self._chunk_steps)
        self._check_patience(stretch)

    def flush(self, stretch: Stretch) -> None:
        if not self._delivered:
            return
        stretch.charts = {
            "actors/alive": sum(slot.down is None for slot in self._slots),
            "actors/failures": self._failures,
            **pace_charts(self._delivered, stretch.seconds),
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
        """Oldest first, and of each actor only its oldest. `ray.wait` alone may choose any."""
        oldest: dict[int, Any] = {}
        for answer, request in self._requests.items():
            oldest.setdefault(request.slot.number, answer)
        answers = list(oldest.values())
        ray.wait(answers, timeout=_POLL_SECONDS)
        return ray.wait(answers, num_returns=len(answers), timeout=0)[0]

    def _store(self, slot: _Slot, delivery: Delivery, progress: Progress, stretch: Stretch) -> None:
        self.suspicion = self.suspicion or delivery.suspicion
        with self._normalizing(slot.rings), self._adding(progress.env_steps, stretch):
            self._buffer.extend(delivery.chunk, slot.rings)
        progress.env_steps += self._chunk_steps
        if delivery.episodes:
            stretch.episodes[progress.env_steps] = episode_charts(delivery.episodes)

    @contextlib.contextmanager
    def _normalizing(self, rings: range) -> Iterator[None]:
        """Shows the normalizer the steps that these rings get meanwhile. Their numbers differ."""
        if self._normalizer is None:
            yield
            return
        newest = torch.tensor(rings)[:, None], torch.arange(self._config.actors.chunk_steps)
        before = self._buffer.key_at(*newest)
        yield
        keys = self._buffer.key_at(*newest)
        if len(keys := keys[(keys >= 0) & ~torch.isin(keys, before)]):
            self._normalizer.observe(self._buffer.get(keys).obs)

    def _request(self, slot: _Slot, progress: Progress) -> None:
        weights = self._weights
        if weights is None or progress.updates >= weights.updates + self._config.actors.sync_every:
            state = pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, self._agent.state_dict())
            weights = self._weights = Weights(progress.updates, ray.put(state))
        ahead = sum(request.updates is not None for request in self._requests.values())
        answer = slot.handle.collect.remote(weights, progress.env_steps + ahead * self._chunk_steps)
        self._requests[answer] = _Request(slot, weights.updates)

    def _await(self, slot: _Slot) -> None:
        """Forgets the actor's requests, and asks only to hear when it is up."""
        pause = min(2**slot.failures, _LONGEST_PAUSE) if slot.failures else 0
        answer = slot.handle.begin.options(max_task_retries=-1).remote(self._failures, pause)
        self._requests = {k: v for k, v in self._requests.items() if v.slot is not slot}
        self._requests[answer] = _Request(slot, None)
        slot.down = answer, perf_counter() + pause + self._config.actors.timeout

    def _note_failure(
        self, slot: _Slot, error: RayError, progress: Progress, stretch: Stretch
    ) -> None:
        self._buffer.end_episodes(slot.rings)
        slot.failures, self._failures = slot.failures + 1, self._failures + 1
        raised = error.cause if isinstance(error, RayTaskError) else None
        slot.cause = self._death(slot) if isinstance(error, RayActorError) else str(raised or error)
        failed = f"Actor {slot.number} failed at step {progress.env_steps:,}"
        if raised is not None and not isinstance(raised, EnvironmentCrashed):
            stretch.dead_end = f"{failed}: {slot.cause.rstrip('.')}."
        elif slot.failures >= self._config.actors.max_failures:
            stretch.dead_end = f"{failed}, {slot.failures} times in a row: {slot.cause}."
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

    def _check_patience(self, stretch: Stretch) -> None:
        """An answer may have come in time, and still be behind others in the queue."""
        config = self._config.actors
        for slot in self._slots:
            if (
                slot.down
                and perf_counter() > slot.down[1]
                and ray.wait([slot.down[0]], timeout=0)[1]
            ):
                before = f" Before that: {slot.cause}." if slot.cause else ""
                stretch.dead_end = (
                    f"Actor {slot.number} has not started within actors.timeout={config.timeout:g} "
                    f"seconds. The {config.count} actors need a CPU each, and the cluster has "
                    f"{ray.cluster_resources().get('CPU', 0):g}.{before}"
                )
