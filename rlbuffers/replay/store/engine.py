"""`Engine`: the kernels of a storage, on the CPU or on a GPU, and the tables that they work on."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from rlbuffers.memory.graph_safety import works_on_host
from rlbuffers.ops.faults import Faults
from rlbuffers.replay.batch import Batch
from rlbuffers.replay.layout import index as ix
from rlbuffers.replay.layout.schema import Leaf
from rlbuffers.replay.layout.spec import Draw
from rlbuffers.replay.store.codec import Codec
from rlbuffers.replay.store.journal import Journal, journal_steps
from rlbuffers.replay.store.rows import Rows

# New values for some keys: each [keys, bytes] uint8, of a leaf or, with None, of the reward.
Rewrite = tuple[Tensor, list[tuple[Leaf | None, Tensor]]]


class KernelError(RuntimeError):
    """Triton is missing, or its kernels do not work on this machine."""


def nothing_to_draw() -> ValueError:
    return ValueError(
        "An earlier draw found no transition, or with full=True no run of its length. Its batch "
        "was zeros, with key -1 and weight 0. If steps were dropped, "
        'on_bad_step="raise" names the cause.'
    )


def names_none(key: int, position: int, remark: str = "") -> ValueError:
    return ValueError(
        f"The key {key} at position {position} names no transition in this buffer: it is padding, "
        f"or its rows have been overwritten since.{remark}"
    )


def changes_on_host() -> None:
    works_on_host(
        "Adding to a buffer, like changing its settings,",
        "Do so between replays: the graph will see the change.",
    )


class Engine(ABC):
    """What `CpuEngine` and `GpuEngine` share. Their calls act in stream order.

    A change of the index goes through `journal` and `commit`, which calls `apply`.
    """

    capturable: bool  # a graph can hold its draws, so its kernels check the keys that they get
    arena: Tensor  # [rows, the codec's row_bytes] uint8
    words: Tensor  # those of the index, where batches are made
    state: Tensor  # the int64 words of a SAMPLER_STATE
    tree: Tensor  # float64

    def __init__(self, rows: Rows, codec: Codec, faults: Faults) -> None:
        self.rows = rows
        self.codec = codec
        self.faults = faults
        self.spec = spec = codec.spec
        self.index = ix.Index(spec.schema, spec.envs, spec.ring_rows, spec.queues)
        # What remains of a change whose kernel may have run. Doing it twice is the same as once.
        self.pending: Callable[[], None] | None = None
        self.arena = rows.allocate(spec.rows * codec.format.row_bytes).view(spec.rows, -1)

    def journal(self, steps: int = 0, then: Callable[[], None] | None = None) -> Journal:
        """An empty journal, with room for the rows of `steps`.

        Applying it is pending until `commit`. `then`, which must call `apply`, takes its place.
        """
        changes_on_host()
        if self.pending is not None:  # a write to a disk has failed
            self.commit()
        journal = self.next_journal(steps)
        self.pending = then or self.apply
        return journal

    def next_journal(self, steps: int) -> Journal:
        """`journal` for pending work that goes on, once it has applied the last one."""
        self.codec.begin(steps)
        journal = self._free_journal()
        journal.used[0] = (0, 0, 0)
        return journal

    def commit(self) -> None:
        """If Ctrl-C comes between a writer's kernel and this call, the buffer's guard makes it."""
        if self.pending is not None:
            self.pending()
            self.pending = None

    def most_steps(self, rows: int) -> int:
        """How many steps one journal may take, of a change that writes `rows` in all.

        The rows of a journal are applied in any order, so none may be in it twice.
        """
        spec = self.spec
        if rows <= spec.ring_rows or self.writes_in_place:
            return self._journal_steps
        return min(self._journal_steps, spec.ring_rows // (spec.schema.stack + 1))

    @property
    def writes_in_place(self) -> bool:
        """Whether a journal's `rows` is the arena itself."""
        return False

    @functools.cached_property
    def _journal_steps(self) -> int:
        return journal_steps(self.spec)

    @functools.cached_property
    def records(self) -> Tensor:
        """The records in `words`: [rows, record_words]."""
        end = int(self.index.header["order_word"])
        return self.words[ix.HEADER_WORDS : end].view(self.spec.rows, -1)

    def _column(self, leaf: Leaf | None) -> tuple[Tensor, int]:
        """The table of bytes that has this leaf, or the reward; and the offset in its rows."""
        if leaf is None:
            return self.records.view(torch.uint8), 4 * ix.word_of(ix.RECORD, "reward")
        return self.arena, self.codec.format.offset(leaf)

    @abstractmethod
    def _free_journal(self) -> Journal:
        """A journal that no queued work still reads."""

    @abstractmethod
    def apply(self) -> None:
        """Applies the latest journal, as far as it is written."""

    @abstractmethod
    def batch(self, draw: Draw, batch_shape: tuple[int, ...], keys: Tensor | None = None) -> Batch:
        """Makes a batch, whose shape is (samples,) or (samples, length).

        `keys`, if given, must name live transitions, unless the engine is `capturable`.
        """

    @abstractmethod
    def empty_batch(self, draw: Draw, batch_shape: tuple[int, ...]) -> Batch:
        """Makes zeros with key -1, and reports that there was nothing to draw."""

    @abstractmethod
    def set_priorities(self, keys: Tensor, errors: Tensor) -> None:
        """Sets priorities from errors. Both are 1-D: int64, and float32 or float64."""

    @abstractmethod
    def rewrite(self, rewrites: list[Rewrite]) -> None:
        """A key that names no transition is skipped. Of one given twice, the last counts."""

    @abstractmethod
    def key_at(self, env: Tensor, age: Tensor) -> Tensor:
        """Finds keys as `Index.key_at` does. Both arguments are contiguous int64, of one shape."""

    @abstractmethod
    def decode(self, stored: np.ndarray, frame_bytes: int) -> np.ndarray:
        """The frames that an encoded leaf's bytes in the arena stand for: [n, frame_bytes]."""

    @abstractmethod
    def tell_graphs(self) -> None:
        """To be called by work on the tensors, for whoever is recording a graph."""

    def prefetch(self, rows: np.ndarray) -> None:
        """Starts to read all that these rows need, if that is slow."""
        if self.rows.is_slow_to_read:
            row_bytes = self.arena.shape[1]
            self.rows.prefetch(self.arena.data_ptr() + rows * row_bytes, row_bytes)
            if self.codec.format.encoded:
                for addresses, nbytes in self.codec.referred_to(self.arena.numpy()[rows]):
                    self.rows.prefetch(addresses, nbytes)

    # On the CPU, `words` is the host's index, and these have nothing to do.

    def wait(self) -> None:  # noqa: B027
        """Returns once the host can read and write the tensors."""

    def send_index(self) -> None:  # noqa: B027
        """Copies all of `index` to `words`."""

    def fetch_rewards(self) -> None:  # noqa: B027
        """Brings the rewards that `rewrite` has changed into `index`."""
