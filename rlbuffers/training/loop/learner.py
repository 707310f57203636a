"""`Learner`: draws a batch, updates the agent, and writes back by key, all as one graph."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from rlbuffers.agents import Agent
from rlbuffers.graphs.captured import Captured
from rlbuffers.ops.torch_internals import pytree
from rlbuffers.replay.batch import Batch
from rlbuffers.replay.buffer import ReplayBuffer, settings_of
from rlbuffers.replay.drawer import sequences
from rlbuffers.replay.layout.spec import Draw
from rlbuffers.replay.samplers import Prioritized, keeps_priorities
from rlbuffers.training.errors import UsageError


class Learner:
    def __init__(
        self,
        agent: Agent,
        buffer: ReplayBuffer,
        batch_size: int,
        capture: bool,
        relabels_on_host: bool = False,
    ) -> None:
        self._agent, self._buffer, self._batch_size = agent, buffer, batch_size
        # Host storage works on the CPU, so its calls stay outside, and the graph gets the batch.
        self._samples_eagerly = relabels_on_host or not buffer.capturable
        step: Any = self._learn if self._samples_eagerly else self._sample_and_learn
        name = f"{type(agent).__name__}.update"
        self._step = Captured(step, buffer.device, name=name) if capture else step
        self._drawn_slot = _draw_of(agent, buffer).drawn_slot
        self._names: list[str] = []
        self._sums = torch.zeros(0, device=buffer.device)
        self._missing = torch.zeros_like(self._sums)  # counts the updates that did not return one
        self._updates = 0

    @property
    def captured(self) -> bool:
        return isinstance(self._step, Captured) and self._step.captured

    def update(self, unchanged: bool = False) -> None:
        """Queues one update. With `unchanged`, no Python value has changed since the last."""
        self._updates += 1
        if self._samples_eagerly:
            batch = self._sample()
            self._write_back(batch.key, *self._step(batch))
        elif unchanged and self.captured:
            self._step.repeat_unchecked()
        else:
            self._step()

    def mean_losses(self) -> dict[str, float]:
        """The means of the agent's scalars since the last call. It waits for the GPU."""
        sums, missing = torch.stack([self._sums, self._missing]).tolist()
        counts = [self._updates - count for count in missing]
        self._sums.zero_()
        self._missing.zero_()
        self._updates = 0
        columns = zip(self._names, sums, counts, strict=True)
        return {name: total / count for name, total, count in columns if count}

    def _sample(self) -> Batch:
        length = self._agent.sequence_length
        if length is None:
            batch = self._buffer.sample(self._batch_size)
        else:
            batch = self._buffer.sample_sequences(
                self._batch_size, length, **self._agent.sequence_options
            )
        if isinstance(self._buffer.sampler, Prioritized):
            # One tiny priority in the buffer would shrink all gradients to below Adam's epsilon.
            batch.weight /= batch.weight.max()
        return batch

    def _sample_and_learn(self) -> None:
        batch = self._sample()
        self._write_back(batch.key, *self._learn(batch))

    def _learn(self, batch: Batch) -> tuple[Tensor | None, dict[str, Any]]:
        """Returns `td_error`, and the values to write back."""
        outputs, values = self._agent.update(copy.copy(batch)), {}  # it may assign to its batch
        if isinstance(outputs, dict) and isinstance(outputs.get("write_back"), dict):
            outputs = dict(outputs)
            values = pytree.tree_map_only(Tensor, Tensor.detach, outputs.pop("write_back"))
        if not isinstance(outputs, dict) or not all(
            isinstance(v, Tensor) for v in outputs.values()
        ):
            raise ValueError(f"update must return a dict of tensors, but returned {outputs!r}.")
        scalars = {name: value for name, value in outputs.items() if value.dim() == 0}
        self._accumulate(scalars)
        td_error = outputs.get("td_error") if keeps_priorities(self._buffer.sampler) else None
        return None if td_error is None else td_error.detach(), values

    @torch.no_grad()
    def _accumulate(self, scalars: dict[str, Tensor]) -> None:
        # Summing on the device needs no wait, and a NaN or an infinity stays in the sum until
        # `mean_losses` reads it.
        if new := [name for name in scalars if name not in self._names]:
            self._add_names(new)
        if scalars and list(scalars) == self._names:
            self._sums += torch.stack(list(scalars.values()))
            return
        for place, name in enumerate(self._names):
            if name in scalars:
                self._sums[place].add_(scalars[name])
            else:
                self._missing[place].add_(1)

    def _add_names(self, names: list[str]) -> None:
        """Apart from `_accumulate`, where `_updates` would be a guard that changes at each call."""
        self._names += names
        self._sums = nn.functional.pad(self._sums, (0, len(names)))
        self._missing = nn.functional.pad(self._missing, (0, len(names)), value=self._updates - 1)

    def _write_back(self, keys: Tensor, td_error: Tensor | None, values: dict[str, Any]) -> None:
        if "reward" in values and keys.dim() == 1 and self._buffer.n_step > 1:
            raise ValueError(
                f"update writes back rewards, but its batch has sums of {self._buffer.n_step}, and "
                f"the buffer keeps single ones. Set buffer.n_step=1."
            )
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
