"""`Learner` draws a batch, updates the agent and writes back by key. `UpdatePacer` says when."""

import contextlib
import copy
import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from rlbuffers.agents import Agent
from rlbuffers.envs.collector import Interval
from rlbuffers.graphs.cache import CacheEntry
from rlbuffers.graphs.captured import Captured
from rlbuffers.graphs.sums import Sums
from rlbuffers.ops.torch_internals import pytree
from rlbuffers.replay.batch import Batch
from rlbuffers.replay.buffer import ReplayBuffer, settings_of
from rlbuffers.replay.drawer import sequences
from rlbuffers.replay.layout.spec import Draw
from rlbuffers.replay.samplers import Prioritized, keeps_priorities, picks
from rlbuffers.training.config.schema import RunConfig
from rlbuffers.training.demonstrations import Demonstrations
from rlbuffers.training.errors import UsageError


class GuardCache:
    """Remembers which calls of captured functions have checked their guards since Python values
    could last change. Those replay without checking. Whoever may change a value must `clear`."""

    def __init__(self) -> None:
        self._checked: dict[Captured, list[tuple[dict[str, Any], CacheEntry]]] = {}

    def clear(self) -> None:
        self._checked.clear()

    def call(self, function: Captured, /, *inputs: Any, **variant: Any) -> Any:
        """A call with inputs always checks, since their shapes choose its graph."""
        was_captured = function.captured
        checked = [] if inputs else self._checked.setdefault(function, [])
        known = next((entry for keywords, entry in checked if keywords == variant), None)
        if known is None:
            result = function(*inputs, **variant)
        else:
            result = function.repeat_unchecked(known, **variant)
        entry = function.repeatable
        if not (was_captured and function.captured) or (variant and entry is None):
            self.clear()  # its Python has run, or its graph may have changed what guards read
        elif entry is None or known not in (None, entry):
            self._checked.pop(function, None)
        elif known is None:
            checked.append((variant, entry))
        return result


class Learner:
    """With `capture`, each variant of `update` is one graph, with its draw if the buffer allows.

    With `compile`, those graphs are compiled. `on_compiling` is told when that begins and ends, and
    `compile_seconds` is how long it has taken. `demonstrations`, if they are set before the first
    update, take their share of each batch.
    """

    def __init__(
        self,
        agent: Agent,
        buffer: ReplayBuffer,
        batch_size: int,
        capture: bool,
        relabels_on_host: bool = False,
        compile: bool = False,
    ) -> None:
        self.compile_seconds = 0.0
        self.on_compiling: Callable[[bool], None] = lambda is_compiling: None
        self.guards = GuardCache()
        self.demonstrations: Demonstrations | None = None
        self._agent = agent
        self._buffer = buffer
        self._batch_size = batch_size
        # Draws that work on the CPU stay outside, and the graph gets the batch.
        self._samples_eagerly = relabels_on_host or not buffer.capturable
        step: Any = self._learn if self._samples_eagerly else self._sample_and_learn
        name = f"{type(agent).__name__}.update"
        if capture:
            options: Any = {"compile": compile, "while_compiling": self._compiling}
            step = Captured(step, buffer.device, name=name, **options)
        self._step = step
        self._has_variants = type(agent).next_variant is not Agent.next_variant
        self._variant: dict[str, Hashable] = {}  # of the latest update
        self._drawn_slot = _draw_of(agent, buffer).drawn_slot
        self._losses = Sums(buffer.device)

    @property
    def captured(self) -> bool:
        """Whether the latest update had a graph. Another variant may not have one yet."""
        return isinstance(self._step, Captured) and self._step.captured

    @property
    def compiled(self) -> bool:
        return isinstance(self._step, Captured) and self._step.compiled

    def update(self, follows_update: bool = False) -> None:
        """Queues one update. With `follows_update`, nothing else has run since the last."""
        variant = self._agent.next_variant()
        if variant != self._variant:
            if not isinstance(variant, Mapping):
                raise ValueError(f"next_variant must return a dict of keywords, not {variant!r}.")
            self._variant = dict(variant)
        if not self._agent.steady and (self._has_variants or not follows_update):
            self.guards.clear()
        if self._samples_eagerly:
            batch = self._sample()
            self._write_back(batch.key, *self._run_step(batch))
        else:
            self._run_step()

    def mean_losses(self) -> dict[str, float]:
        """Returns each scalar's mean over the updates that have returned it since the last call.

        It waits for the GPU.
        """
        return self._losses.take_means()

    @contextlib.contextmanager
    def _compiling(self) -> Iterator[None]:
        start = perf_counter()
        self.on_compiling(True)
        try:
            yield
        finally:
            self.compile_seconds += perf_counter() - start
            self.on_compiling(False)

    def _run_step(self, *batch: Batch) -> Any:
        if isinstance(self._step, Captured):
            return self.guards.call(self._step, *batch, **self._variant)
        return self._step(*batch, **self._variant)

    def _sample(self) -> Batch:
        length = self._agent.sequence_length
        if length is None:
            batch = self._buffer.sample(self._own_rows())
        else:
            batch = self._buffer.sample_sequences(
                self._batch_size, length, **self._agent.sequence_options
            )
        sampler = self._buffer.sampler
        if isinstance(sampler, Prioritized) and (sampler.normalize != "batch" or picks(sampler)):
            # One tiny priority in the buffer would shrink all gradients to below Adam's epsilon.
            batch.weight /= batch.weight.max()
        if self.demonstrations:
            is_weighted = isinstance(sampler, Prioritized) or picks(sampler)
            return self.demonstrations.appended_to(batch, is_weighted)
        return batch

    def _own_rows(self) -> int:
        """How many rows of a batch, from the first on, are from the run's own buffer."""
        return self._batch_size - (self.demonstrations.count if self.demonstrations else 0)

    def _sample_and_learn(self, /, **variant: Hashable) -> None:
        batch = self._sample()
        self._write_back(batch.key, *self._learn(batch, **variant))

    def _learn(self, batch: Batch, /, **variant: Hashable) -> tuple[Tensor | None, dict[str, Any]]:
        """Returns `td_error`, and the values to write back."""
        outputs = self._agent.update(copy.copy(batch), **variant)  # it may assign to its batch
        values = {}
        if isinstance(outputs, dict) and isinstance(outputs.get("write_back"), dict):
            outputs = dict(outputs)
            values = pytree.tree_map_only(Tensor, Tensor.detach, outputs.pop("write_back"))
        if not isinstance(outputs, dict) or not all(
            isinstance(v, Tensor) for v in outputs.values()
        ):
            raise ValueError(f"update must return a dict of tensors, but returned {outputs!r}.")
        scalars = {name: value for name, value in outputs.items() if value.dim() == 0}
        self._losses.add(scalars)
        td_error = outputs.get("td_error") if keeps_priorities(self._buffer.sampler) else None
        return None if td_error is None else td_error.detach(), values

    def _write_back(self, keys: Tensor, td_error: Tensor | None, values: dict[str, Any]) -> None:
        if "reward" in values and keys.dim() == 1 and self._buffer.n_step > 1:
            raise ValueError(
                f"update writes back rewards, but its batch has sums of {self._buffer.n_step}, and "
                f"the buffer keeps single ones. Set buffer.n_step=1."
            )
        if self.demonstrations:
            self.demonstrations.write_back(keys, values)
            own = slice(self._own_rows())
            keys, values = keys[own], dict(Batch(values)[own])
            td_error = None if td_error is None else td_error[own]
        if values:
            self._buffer.update(keys, **values)
        if not keeps_priorities(self._buffer.sampler):
            return
        if td_error is None:
            raise ValueError(
                f"A prioritised buffer needs td_error from {type(self._agent).__name__}.update. "
                f"Return it, or use buffer/sampler=uniform."
            )
        drawn = keys if keys.dim() == 1 else keys[:, self._drawn_slot]
        self._buffer.update_priorities(drawn, td_error)


class UpdatePacer:
    """Runs the updates that `replay_ratio` makes due. With `wait`, it also waits for the GPU."""

    def __init__(
        self, config: RunConfig, learner: Learner, ranks: int = 1, wait: bool = False
    ) -> None:
        self.updates = 0  # in this process
        self._config = config
        self._learner = learner
        self._ranks = ranks
        self._wait = wait

    def learn(self, interval: Interval, new_steps: int) -> None:
        config, steps, ranks = self._config, interval.env_steps, self._ranks
        due = updates_by(config, steps, ranks) - updates_by(config, steps - new_steps, ranks)
        for i in range(due):
            self._learner.update(follows_update=i > 0)
            self.updates += 1
            interval.updates += 1
        interval.lap("learn")
        if self._wait:
            torch.cuda.synchronize()
            interval.lap("wait")


def updates_by(config: RunConfig, env_steps: int, ranks: int) -> int:
    """Returns how many updates are due by that step. It depends on nothing else, so that ranks and
    resumed runs agree on it."""
    if config.offline:
        return env_steps
    learning_steps = max(env_steps - config.learning_starts, 0) / ranks
    return math.floor(learning_steps * config.replay_ratio + 1e-9)


def check_sequences(agent: Agent, buffer: ReplayBuffer, first_steps: float) -> None:
    """Refuses options that no draw could follow. A ring has `first_steps` at the first update."""
    name, length = type(agent).__name__, agent.sequence_length
    if length is None and agent.sequence_options:
        raise UsageError(f"{name} has sequence_options, so it needs a sequence_length.")
    try:
        draw = _draw_of(agent, buffer)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{name}'s sequences cannot be drawn: {error}") from None
    if draw.full and length is not None and first_steps + draw.drawn_slot < length:
        raise UsageError(
            f"{name} draws full sequences of {length}, but learning_starts gives each environment "
            f"only {first_steps:.0f} steps. Raise it."
        )


def _draw_of(agent: Agent, buffer: ReplayBuffer) -> Draw:
    spec, length = settings_of(buffer).spec(buffer.device), agent.sequence_length
    if length is None:
        return spec.draw
    return sequences(spec, spec.draw.source, length, **agent.sequence_options)[0]
