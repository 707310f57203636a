"""`Storage`: where the rows live, and which kernels make a batch of them."""

import warnings
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlbuffers.memory.free import require_free
from rlbuffers.memory.pinning import PinningError, host_bytes
from rlbuffers.replay import index as ix
from rlbuffers.replay import tree
from rlbuffers.replay.batch import Batch
from rlbuffers.replay.draw import Draw
from rlbuffers.replay.schema import Leaf, Schema


class Spec(NamedTuple):
    """What a storage is built for."""

    schema: Schema
    envs: int
    ring: int
    device: torch.device
    draw: Draw  # that of `sample`
    prioritized: bool
    goal: Leaf | None

    @property
    def rows(self) -> int:
        return self.envs * self.ring

    @property
    def arena_bytes(self) -> int:
        return self.rows * self.schema.row_bytes

    @property
    def index_words(self) -> int:
        return ix.index_words(self.rows, self.schema.rewards)

    @property
    def journal_sizes(self) -> tuple[int, int, int]:
        steps = max(self.envs, bulk_steps(self.schema))
        return ix.journal_sizes(steps, self.schema.stack, self.schema.rewards)

    @property
    def tree_words(self) -> int:
        return tree.tree_words(self.rows) if self.prioritized else 2


def bulk_steps(schema: Schema) -> int:
    """How many steps of a bulk load go in one journal: about what stays in the cache."""
    return max(1, min((1 << 19) // ((schema.stack + 1) * schema.row_bytes), 2048))


class Storage(ABC):
    """The arena, the index, the sampler's state and the priority tree.

    A change goes through `journal` and `commit`. Every call takes effect in stream order.
    """

    name: str
    arena: Tensor  # [rows, row_bytes] uint8
    state: Tensor  # int64
    tree: Tensor  # float64

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.pending: ix.Journal | None = None
        self.index = index = host_bytes(8 * spec.index_words).numpy().view(np.int64)
        index[ix.ROWS], index[ix.RING], index[ix.STACK] = spec.rows, spec.ring, spec.schema.stack
        index[ix.REWARDS] = spec.schema.rewards
        index[ix.RECORD] = ix.record_words(spec.schema.rewards)
        index[ix.LIST] = ix.HEADER + spec.rows * index[ix.RECORD]
        index[ix.FIRST_LEAF], index[ix.N_STEP] = tree.first_leaf(spec.rows), 1

    def set(self, word: int, value: float) -> None:
        """Changes a setting in the header."""
        journal = self.journal()
        (self.index.view(np.float64) if word >= ix.GAMMA else self.index)[word] = value
        journal.patches[0], journal.counts[ix.PATCHES] = (word, self.index[word]), 1
        self.commit()

    def journal(self) -> ix.Journal:
        """An empty journal. It is `pending` until `commit` has carried it out."""
        journal = self._next_journal()
        journal.counts.fill(0)
        self.pending = journal
        return journal

    def commit(self) -> None:
        """Ctrl-C can come between the writer and this call. The buffer's next call makes it."""
        if self.pending is not None:
            self._carry_out(self.pending)
            self.pending = None

    @abstractmethod
    def _next_journal(self) -> ix.Journal:
        """One that is free to be written."""

    @abstractmethod
    def _carry_out(self, journal: ix.Journal) -> None:
        """Doing so twice in a row is the same as once."""

    @abstractmethod
    def batch(self, draw: Draw, lead: tuple[int, ...], keys: Tensor | None = None) -> Batch:
        """`lead` is (samples,) or (samples, length). `keys`, if given, name live transitions."""

    @abstractmethod
    def set_priorities(self, keys: Tensor, errors: Tensor) -> None:
        """Both are 1-D: int64, and float32 or float64."""

    @abstractmethod
    def rewrite(self, keys: Tensor, values: list[tuple[Leaf, Tensor]]) -> None:
        """Each value is [len(keys), bytes] uint8. Of a key given twice, the last counts."""

    def wait(self) -> None:  # noqa: B027
        """Returns once the host can read and write the tensors."""

    def index_changed(self) -> None:  # noqa: B027
        """To be called after `index` was rewritten without a journal."""


def open_storage(name: Any, spec: Spec) -> Storage:
    from rlbuffers.replay.host_storage import HostStorage

    if name not in ("auto", "pinned", "device", "host"):
        raise ValueError(f'storage must be "auto", "pinned", "device" or "host", not {name!r}.')
    if name in ("pinned", "device") and spec.device.type != "cuda":
        raise ValueError(
            f'storage="{name}" makes batches on a CUDA GPU, but the device is {spec.device}. '
            f'Use storage="host" or "auto".'
        )
    on_gpu = spec.device.type == "cuda" and name != "host"
    _require_room(spec, on_gpu, arena_on_gpu=name == "device")
    if not on_gpu:
        return HostStorage(spec)
    try:
        return _gpu_storage(spec, "pinned" if name == "auto" else name)
    except (PinningError, KernelError) as error:
        if name != "auto":
            raise RuntimeError(f'storage="{name}" cannot be used: {error}') from error
        warnings.warn(
            f'Using storage="host", which is slower and cannot be captured, because: {error}',
            RuntimeWarning,
            stacklevel=3,
        )
    return HostStorage(spec)


class KernelError(RuntimeError):
    """Triton is missing, or cannot build kernels on this machine."""


def _gpu_storage(spec: Spec, name: str) -> Storage:
    try:
        from rlbuffers.replay.gpu_storage import GpuStorage
    except ImportError as error:
        raise KernelError(f"Triton cannot be imported ({error}).") from error
    return GpuStorage(spec, name)


def _require_room(spec: Spec, on_gpu: bool, arena_on_gpu: bool) -> None:
    index, priorities = 8 * spec.index_words, 8 * spec.tree_words
    steps_in_transit = 3 * spec.envs * spec.schema.stack * spec.schema.row_bytes
    host = index + 4 * spec.rows + steps_in_transit + (0 if arena_on_gpu else spec.arena_bytes)
    what = f"A buffer of {spec.rows:,} rows of {spec.schema.row_bytes:,} bytes"
    remedy = 'Lower the capacity, or store less, as with store="float16" or a frame stack.'
    require_free(host + (0 if on_gpu else priorities), torch.device("cpu"), what, remedy)
    if on_gpu:
        device = index + priorities + (spec.arena_bytes if arena_on_gpu else 0)
        require_free(device, spec.device, what, remedy)
    if spec.rows > ix.MAX_ROWS:
        raise ValueError(f"capacity is {spec.rows:,}, but a buffer holds {ix.MAX_ROWS:,} at most.")
