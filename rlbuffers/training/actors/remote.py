"""`Remote`: the collector that asks Ray's actors for chunks.

The learner asks, and an actor has at most `actors.chunks_ahead` requests, answered or not. So fast
actors wait for the learner. Each chunk is followed by the updates that it makes due, so a fast
learner waits for data.
"""

import sys
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

import ray
import torch
from ray.exceptions import RayActorError, RayError, RayTaskError

from rlbuffers.agents import Agent, Normalizer
from rlbuffers.envs.rollout import episode_charts
from rlbuffers.ops.torch_internals import pytree
from rlbuffers.replay.buffer import ReplayBuffer
from rlbuffers.training.actors.worker import Delivery, Weights, Worker
from rlbuffers.training.config.schema import RunConfig
from rlbuffers.training.loop.collector import Progress, Stretch
from rlbuffers.training.loop.learner import Learner
from rlbuffers.training.loop.paced import Paced

_POLL_SECONDS = 0.2  # the longest that a signal to stop goes unheeded while waiting


@dataclass
class _Slot:
    """What the learner knows of one actor."""

    number: int
    handle: Any
    rings: range
    down_since: float | None = None  # while Ray starts or restarts it
    failures: int = 0  # since its last chunk
    cause: str = ""  # of the latest


class _Request(NamedTuple):
    slot: _Slot
    updates: int | None  # of the weights that a chunk is made with; None for `is_up`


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
        self._restarts = 0
        self._delivered: list[tuple[int, float, float]] = []  # lag, work and wait in this stretch

    def start(self, seed: int, env_steps: int) -> None:
        self._buffer.end_episodes()
        for slot in self._slots:
            self._await(slot)

    def step(self, progress: Progress, stretch: Stretch) -> None:
        """Takes one answer, if one comes soon."""
        self._lap_start = perf_counter()
        ready, _ = ray.wait(list(self._requests), timeout=_POLL_SECONDS)
        self._lap(stretch, "wait")
        if not ready:
            return self._check_patience(stretch)
        slot, updates = self._requests.pop(ready[0])
        try:
            delivery = ray.get(ready[0])
        except RayError as error:
            return self._note_failure(slot, error, progress, stretch)
        if updates is None:
            slot.down_since = None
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
        lag, worked, waited = map(sum, zip(*self._delivered, strict=True))
        stretch.charts = {
            "actors/alive": sum(slot.down_since is None for slot in self._slots),
            "actors/failures": self._restarts,
            "actors/policy_lag": lag / len(self._delivered),
            "actors/waiting": waited / (waited + worked),
            "actors/learner_waiting": stretch.seconds["wait"] / sum(stretch.seconds.values()),
        }
        self._delivered.clear()

    def close(self) -> None:
        """Environments get a moment to close, after the chunks that they are making."""
        closing = [slot.handle.close.remote() for slot in self._slots if slot.down_since is None]
        ray.wait(closing, num_returns=len(closing), timeout=5) if closing else None
        for slot in self._slots:
            ray.kill(slot.handle)

    def _store(self, slot: _Slot, delivery: Delivery, progress: Progress, stretch: Stretch) -> None:
        buffer, self.suspicion = self._buffer, self.suspicion or delivery.suspicion
        with self._adding(progress.env_steps, stretch):
            buffer.extend(delivery.chunk, slot.rings)
        if self._normalizer is not None:
            ages = torch.arange(self._config.actors.chunk_steps)
            keys = buffer.key_at(torch.tensor(slot.rings)[:, None], ages)
            self._normalizer.observe(buffer.get(keys[keys >= 0]).obs)
        progress.env_steps += self._chunk_steps
        if delivery.episodes:
            stretch.episodes[progress.env_steps] = episode_charts(delivery.episodes)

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
        self._requests = {k: v for k, v in self._requests.items() if v.slot is not slot}
        self._requests[slot.handle.is_up.options(max_task_retries=-1).remote()] = _Request(
            slot, None
        )
        slot.down_since = perf_counter()

    def _note_failure(
        self, slot: _Slot, error: RayError, progress: Progress, stretch: Stretch
    ) -> None:
        self._buffer.end_episodes(slot.rings)
        slot.failures, self._restarts = slot.failures + 1, self._restarts + 1
        slot.cause = _cause_of(error)
        if slot.failures >= self._config.actors.max_failures:
            print(error, file=sys.stderr)
            stretch.dead_end = (
                f"Actor {slot.number} has failed {slot.failures} times in a row: {slot.cause}"
            )
            return
        where = f"Actor {slot.number} failed at step {progress.env_steps:,}"
        print(f"{where}, and starts afresh: {slot.cause}", file=sys.stderr)
        self._await(slot)

    def _check_patience(self, stretch: Stretch) -> None:
        config = self._config.actors
        for slot in self._slots:
            if slot.down_since is not None and perf_counter() > slot.down_since + config.timeout:
                before = f" Before that: {slot.cause}" if slot.cause else ""
                stretch.dead_end = (
                    f"Actor {slot.number} has not started within actors.timeout={config.timeout:g} "
                    f"seconds. The {config.count} actors need a CPU each, and the cluster has "
                    f"{ray.cluster_resources().get('CPU', 0):g}.{before}"
                )


def _cause_of(error: RayError) -> str:
    if isinstance(error, RayTaskError):
        return f"{error.cause!r}."
    return "its process died." if isinstance(error, RayActorError) else f"{error!r}."
