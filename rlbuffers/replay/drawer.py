"""`Drawer`: checks what a draw asks for, and has the engine make its batch."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlbuffers.checks import whole_number
from rlbuffers.memory.free import require_free
from rlbuffers.memory.graph_safety import is_recorded, works_on_host
from rlbuffers.ops.torch_internals import pytree
from rlbuffers.replay.batch import Batch
from rlbuffers.replay.draw.cpu.plan import find_full_window
from rlbuffers.replay.layout.spec import GIVEN, Draw, Spec
from rlbuffers.replay.store.engine import names_none
from rlbuffers.replay.write.host import HostWriter

_ALWAYS_FITS = 1 << 28  # bytes of a batch; asking how much is free takes longer than a sample


def sequences(
    spec: Spec,
    source: int,
    length: Any,
    *,
    across_episodes: bool = False,
    full: bool = False,
    final_step: bool = False,
    layout: str = "transition",
) -> tuple[Draw, int]:
    """The draw and the length for these arguments of `sample_sequences`."""
    length = whole_number(length, "length", 1)
    if length > spec.ring_rows:
        raise ValueError(f"length is {length}, but a ring has only {spec.ring_rows} rows.")
    if layout not in ("transition", "arrival"):
        raise ValueError(f'layout must be "transition" or "arrival", but is {layout!r}.')
    if (arrival := layout == "arrival") and length < 2:
        raise ValueError('With layout="arrival" a step takes two slots, so length cannot be 1.')
    if arrival and final_step:
        raise ValueError('layout="arrival" has a slot for every observation. Leave final_step out.')
    if full and source == GIVEN:
        raise ValueError(
            "full=True chooses where sequences start, but so does the sampler's pick. Leave it "
            "out, and see batch.mask for the padding."
        )
    draw = Draw(
        source,
        sequences=True,
        across_episodes=bool(across_episodes),
        full=bool(full),
        final_step=bool(final_step) or arrival,
        arrival=arrival,
    )
    return draw, length


def single_steps(batch: Batch) -> Batch:
    """Sequences of one step, without their time axis."""
    steps = pytree.tree_map(lambda leaf: leaf if leaf is batch.weight else leaf[:, 0], batch)
    del steps.mask
    return steps


class Drawer:
    """Makes batches from a `Draw`, a batch size or keys, and for sequences their length."""

    def __init__(self, writer: HostWriter) -> None:
        self._writer = writer
        self._engine = engine = writer.storage.engine
        self._spec = engine.spec
        self._full_window_row = -1  # where a sequence without padding was last found
        self._slots_that_fit = _ALWAYS_FITS // engine.spec.schema.step_bytes

    def draw(self, draw: Draw, batch_size: Any, length: int | None = None) -> Batch:
        engine, writer, shape = self._engine, self._writer, self.shape(batch_size, length)
        if writer.defers_errors:
            engine.faults.poll(engine.state.device)
        possible = engine.index.header["transitions"]  # as far as the host knows
        if draw.full and writer.index_is_current:
            possible = self._has_full_window(draw, shape[1])
        if possible:
            return engine.batch(draw, shape)
        if writer.defers_errors:
            return engine.empty_batch(draw, shape)
        self.require_transitions()
        other = "" if draw.across_episodes else " Or pass across_episodes=True."
        raise ValueError(
            f"full=True needs a run of {length} {'slots' if draw.final_step else 'steps'}, and the "
            f"buffer holds none. Add more, or shorten the length.{other}"
        )

    def get(self, draw: Draw, keys: Tensor, length: int | None = None) -> Batch:
        """A key that names no transition raises at once, unless the call is being recorded."""
        if not (self._engine.capturable and keys.device == self._spec.device and is_recorded()):
            self._require_held(keys)
        return self.held(draw, keys, length)

    def picked(self, draw: Draw, keys: Tensor, length: int | None = None) -> Batch:
        """As `get`, but it never waits for the GPU."""
        engine = self._engine
        if engine.capturable or self._writer.defers_errors:
            engine.faults.poll(engine.state.device)
        if not engine.capturable:
            self._require_held(keys, " The sampler's pick() gave it.")
        return self.held(draw, keys, length)

    def held(self, draw: Draw, keys: Tensor, length: int | None = None) -> Batch:
        """Draws keys that need no check."""
        shape = self.shape(max(count := keys.shape[0], 1), length)
        return self._engine.batch(draw, (count, *shape[1:]), keys)

    def shape(self, batch_size: Any, length: int | None) -> tuple[int, ...]:
        """The shape of a batch, once it is seen to fit in memory."""
        batch_size = whole_number(batch_size, "batch_size", 1)
        if (slots := batch_size * (length or 1)) > self._slots_that_fit:
            nbytes, device = slots * self._spec.schema.step_bytes, self._spec.device
            require_free(nbytes, device, f"A batch of {slots:,} steps", "Draw fewer at once.")
            self._slots_that_fit = slots
        return (batch_size,) if length is None else (batch_size, length)

    def require_transitions(self) -> None:
        """Raises if the buffer is empty, as far as the host can tell without waiting."""
        if self._writer.index_is_current and not len(self._engine.index):
            raise ValueError("The buffer holds no transition yet. Call add() before sampling.")

    def _require_held(self, keys: Tensor, remark: str = "") -> None:
        """This waits for keys that are on a GPU."""
        works_on_host("Checking keys", 'Pass them on the GPU, with "pinned" or "device" storage.')
        given = keys.numpy(force=True)
        if not (held := self._writer.holds(given)).all():
            position = int(held.argmin())
            raise names_none(int(given[position]), position, remark)

    def _has_full_window(self, draw: Draw, length: int) -> bool:
        index = self._engine.index.words
        self._full_window_row = find_full_window(index, length, draw, self._full_window_row)
        return self._full_window_row >= 0


class Walk(ABC):
    """Goes over the transitions that a buffer holds now, and skips those evicted on the way."""

    @abstractmethod
    def next_keys(self) -> Tensor | None:
        """The keys of the next batch, all still held; None at the end."""


class Epoch(Walk):
    def __init__(self, writer: HostWriter, batch_size: int) -> None:
        works_on_host("epoch()", "Pass its batches to the captured function.")
        writer.fetch_index()
        storage = writer.storage
        self._writer = writer
        self._size = batch_size
        self._done = 0
        self._keys = storage.index.keys()
        self._first_losses = self._losses()
        storage.advance_stream().shuffle(self._keys)
        self._moved = torch.from_numpy(self._keys).to(storage.engine.words.device)

    def _losses(self) -> tuple[int, bytes]:
        """A value that stays the same until a transition goes."""
        return self._writer.storage.renewals, self._writer.rings()["evicted"].tobytes()

    def next_keys(self) -> Tensor | None:
        if self._done < len(self._keys) and self._losses() == self._first_losses:
            self._done += self._size
            return self._moved[self._done - self._size : self._done]
        parts, wanted = [], self._size
        while wanted and self._done < len(self._keys):
            part = slice(self._done, self._done + self._size)
            keys, held = self._moved[part], self._writer.holds(self._keys[part])
            places = np.flatnonzero(held)[:wanted]
            wanted -= len(places)
            self._done = part.stop if wanted else part.start + int(places[-1]) + 1
            parts.append(keys[torch.from_numpy(places)])
        return torch.cat(parts) if wanted < self._size else None


class Episodes(Walk):
    def __init__(self, writer: HostWriter) -> None:
        writer.fetch_index()
        self._writer = writer
        self._left = iter(writer.storage.index.episode_keys())

    def next_keys(self) -> Tensor | None:
        for keys in self._left:
            if len(held := keys[self._writer.holds(keys)]):
                return torch.from_numpy(held)
        return None
