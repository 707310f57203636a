"""`Drawer`: checks what a draw asks for, and has the storage make its batch."""

from typing import Any

from torch import Tensor

from rlbuffers.checks import whole_number
from rlbuffers.memory.free import require_free
from rlbuffers.memory.graph_safety import is_recorded
from rlbuffers.ops import faults
from rlbuffers.ops.torch_internals import pytree
from rlbuffers.replay import by_key
from rlbuffers.replay.batch import Batch
from rlbuffers.replay.layout.draw import GIVEN, NO_RELABEL, Draw
from rlbuffers.replay.layout.spec import Spec
from rlbuffers.replay.storage.base import Storage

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
    options = (bool(across_episodes), bool(full), bool(final_step) or arrival, arrival)
    return Draw(source, NO_RELABEL, True, *options), length


def single_steps(batch: Batch) -> Batch:
    """Sequences of one step, without their time axis."""
    steps = pytree.tree_map(lambda leaf: leaf if leaf is batch.weight else leaf[:, 0], batch)
    del steps.mask
    return steps


class Drawer:
    """Its calls take a draw, a batch size or keys, and for sequences their length."""

    def __init__(self, storage: Storage) -> None:
        self._storage, self._spec = storage, storage.spec
        self._defers = storage.spec.writer == "device"  # so the errors of earlier calls arrive here
        self._full_window_row = -1  # where a sequence without padding was last found
        self._slots_that_fit = _ALWAYS_FITS // storage.spec.schema.step_bytes

    def draw(self, draw: Draw, batch_size: Any, length: int | None = None) -> Batch:
        storage, shape = self._storage, self.shape(batch_size, length)
        if self._defers:
            faults.poll(storage.state.device)
        possible = storage.index.header["transitions"]  # as far as the host knows
        if draw.full and not storage.writes_on_gpu:
            possible = self._has_full_window(draw, shape[1])
        if possible:
            return storage.batch(draw, shape)
        if self._defers:
            return storage.empty_batch(draw, shape)
        self.require_transitions()
        other = "" if draw.across_episodes else " Or pass across_episodes=True."
        raise ValueError(
            f"full=True needs a run of {length} {'slots' if draw.final_step else 'steps'}, and the "
            f"buffer holds none. Add more, or shorten the length.{other}"
        )

    def get(self, draw: Draw, keys: Tensor, length: int | None = None) -> Batch:
        """A key that names no transition raises at once, unless the call is being recorded."""
        if not (self._storage.checks_keys and keys.device == self._spec.device and is_recorded()):
            by_key.require_held(self._storage, keys)
        return self.held(draw, keys, length)

    def picked(self, draw: Draw, keys: Tensor, length: int | None = None) -> Batch:
        """As `get`, but it never waits for the GPU."""
        if self._storage.checks_keys or self._defers:
            faults.poll(self._storage.state.device)
        if not self._storage.checks_keys:
            by_key.require_held(self._storage, keys, " The sampler's pick() gave it.")
        return self.held(draw, keys, length)

    def held(self, draw: Draw, keys: Tensor, length: int | None = None) -> Batch:
        """For keys that need no check."""
        shape = self.shape(max(count := keys.shape[0], 1), length)
        return self._storage.batch(draw, (count, *shape[1:]), keys)

    def shape(self, batch_size: Any, length: int | None) -> tuple[int, ...]:
        """Of a batch, once it is seen to fit in memory."""
        batch_size = whole_number(batch_size, "batch_size", 1)
        if (slots := batch_size * (length or 1)) > self._slots_that_fit:
            nbytes, device = slots * self._spec.schema.step_bytes, self._spec.device
            require_free(nbytes, device, f"A batch of {slots:,} steps", "Draw fewer at once.")
            self._slots_that_fit = slots
        return (batch_size,) if length is None else (batch_size, length)

    def require_transitions(self) -> None:
        """As far as the host can tell without waiting."""
        if not (self._storage.writes_on_gpu or len(self._storage.index)):
            raise ValueError("The buffer holds no transition yet. Call add() before sampling.")

    def _has_full_window(self, draw: Draw, length: int) -> bool:
        from rlbuffers.replay.sampling.plan_cpu import find_full_window  # loads Numba

        index = self._storage.index.words
        self._full_window_row = find_full_window(index, length, draw, self._full_window_row)
        return self._full_window_row >= 0
