"""`Storage`: everything that a buffer holds, and what each kind of storage must do with it."""

import functools
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from rlbuffers.memory.graph_safety import works_on_host
from rlbuffers.replay.adding.journal import Journal, journal_steps
from rlbuffers.replay.batch import Batch
from rlbuffers.replay.layout import index as ix
from rlbuffers.replay.layout import tree
from rlbuffers.replay.layout.draw import BAD_KEY, Draw
from rlbuffers.replay.layout.schema import Leaf
from rlbuffers.replay.layout.segments import padded_bytes
from rlbuffers.replay.layout.spec import Spec

if TYPE_CHECKING:
    from rlbuffers.replay.packing.packer import Packer  # loads Numba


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


def describe_draw(position: int, key: int, detail: int) -> ValueError:
    """For the fault of a draw on a GPU."""
    if detail != BAD_KEY:
        return nothing_to_draw()
    remark = " An earlier get() or a sampler's pick() gave it, and got zeros with weight 0."
    return names_none(key, position, remark)


def changes_on_host() -> None:
    works_on_host(
        "Adding to a buffer, like changing its settings,",
        "Do so between replays: the graph will see the change.",
    )


class Storage(ABC):
    """A change goes through `journal` and `commit`. Every call takes effect in stream order."""

    name: str
    sets_priorities_at_once = sys.maxsize  # more keys than this take several launches
    writes_in_place: bool  # the writer puts rows in the arena itself, and not in a journal
    writes_on_gpu = False
    checks_keys = False  # in its kernels, which report one that names no transition
    arena: Tensor  # [rows, arena_row_bytes] uint8
    packer: "Packer | None" = None  # where a leaf is compressed
    directory: str | None = None  # of the files that hold the rows
    state: Tensor  # the int64 words of a SAMPLER_STATE
    tree: Tensor  # float64
    words: Tensor  # those of the index, where batches are made

    def __init__(self, spec: Spec) -> None:
        schema = spec.schema
        self.spec = spec
        sizes = (schema.stack, schema.rewards, schema.discounts, spec.queues)
        self.index = ix.Index(spec.envs, spec.ring_rows, *sizes)
        # A host copy of the rows that hold each ring's latest next_obs, to compare the next obs
        # with. A ring's n-th row is at n % stack, so a step writes only one.
        self.newest_rows = np.zeros((spec.envs, schema.stack, schema.row_bytes), np.uint8)
        self.pending: Journal | None = None
        self._renewals = 0

    def seed(self, seed: int) -> None:
        """Starts the sampler's state afresh."""
        state = np.zeros(1, ix.SAMPLER_STATE)
        state["seed"] = np.random.SeedSequence(seed % 2**64).generate_state(1, "u8").view(np.int64)
        state["max_priority"] = 1.0
        self.state.copy_(torch.from_numpy(state.view(np.int64)))

    def read_state(self) -> np.void:
        """The sampler's state, on the host. This waits for the GPU."""
        return self.state.numpy(force=True).view(ix.SAMPLER_STATE)[0]

    def raise_max_priority(self, priority: float) -> None:
        self.state.view(torch.float64)[ix.word_of(ix.SAMPLER_STATE, "max_priority")].clamp_(
            priority
        )

    def advance_stream(self) -> np.random.Generator:
        """Uses up one number of the sampler's stream, as the seed of a generator on the host."""
        state = self.read_state()
        seed = np.array([state["seed"], state["drawn"]]).view(np.uint64)
        self.state[ix.word_of(ix.SAMPLER_STATE, "drawn")] += 1
        return np.random.default_rng(seed)

    def clear(self) -> None:
        """Doing so again, after all or part of it, is the same as once."""
        self.index.clear()
        self.index_changed()
        self.tree.zero_()
        self.state.view(torch.float64)[ix.word_of(ix.SAMPLER_STATE, "max_priority")] = 1.0

    @functools.cached_property
    def records(self) -> Tensor:
        """[rows, record_words] of `words`."""
        end = int(self.index.header["order_word"])
        return self.words[ix.HEADER_WORDS : end].view(self.spec.rows, -1)

    @functools.cached_property
    def _ranks(self) -> tuple[Tensor, Tensor]:
        """Where each ring ends, and where it starts."""
        starts = self.words[int(self.index.header["starts_word"]) :][: self.spec.envs + 1]
        ranks = starts.view(torch.int32).view(len(starts), -1)[:, ix.word_of(ix.START, "rank")]
        return ranks[1:], ranks[:-1]

    def ring_sizes(self) -> Tensor:
        self.tell_graphs()
        sizes = torch.sub(*self._ranks, out=self.words.new_empty(self.spec.envs))
        return sizes.to(self.spec.device)

    def priorities(self, keys: Tensor) -> Tensor:
        """0 for a key that names no transition."""
        self.tell_graphs()
        keys = keys.to(self.words.device)
        given = self.tree[tree.leaves_of(self.spec.rows)].take(keys % self.spec.rows)
        return given.where(self._holds(keys), 0).to(self.spec.device)

    def holds(self, keys: np.ndarray) -> np.ndarray:
        """Whether each key names a transition that is still there."""
        return self.index.holds(keys)

    def losses(self) -> tuple[int, bytes]:
        """A value that stays the same until a transition goes."""
        return self._renewals, self.rings()["evicted"].tobytes()

    def _holds(self, keys: Tensor) -> Tensor:
        marks = self.records[:, ix.word_of(ix.RECORD, "mark")]
        return ix.names_live(marks.take(keys % self.spec.rows), keys)

    def _column(self, leaf: Leaf | None) -> tuple[Tensor, int]:
        """The table of bytes that has this leaf, or the reward; and the offset in its rows."""
        if leaf is None:
            return self.records.view(torch.uint8), 4 * ix.word_of(ix.RECORD, "reward")
        return self.arena, leaf.arena_offset

    def set(self, name: str, value: float) -> None:
        """Changes a setting in the index's header."""
        journal, word = self.journal(), ix.word_of(ix.HEADER, name)
        self.index.header[name] = value
        journal.patches[:1] = (word, self.index.words[word])
        journal.used[0]["patches"] = len(journal.patches[:1])
        self.commit()

    def journal(self, steps: int = 0) -> Journal:
        """An empty journal, with room for the rows of `steps`. It is `pending` until `commit`."""
        changes_on_host()
        if self.pending is not None:  # its write to a disk has failed
            self.commit()
        if self.packer:
            self.packer.begin(steps)
        journal = self._next_journal()
        journal.used[0] = (0, 0, 0)
        self.pending = journal
        return journal

    def reserve(self, rings: int, rows: int) -> None:
        """Makes room for `rows` more in that many rings, or raises and changes nothing."""
        changes_on_host()
        if self.packer:
            self.packer.reserve(rings, rows)

    def commit(self) -> None:
        """If Ctrl-C comes between the writer and this call, the buffer's guard makes it."""
        if self.pending is not None:
            self._apply(self.pending)
            self.pending = None

    def catch_up(self) -> None:
        """Applies the pending journal as far as it goes, for a call that interrupts its writer."""
        if self.pending is not None:
            self._apply(self.pending)

    def read_rows(self, rows: slice | np.ndarray) -> np.ndarray:
        """As plain rows, on the host. Call `wait` first."""
        schema, arena = self.spec.schema, self.arena
        stored = arena.numpy()[rows] if arena.is_cpu else arena[rows].numpy(force=True)
        if not self.packer:
            return stored
        plain = np.zeros((len(stored), schema.row_bytes), np.uint8)
        for leaf in schema.all_leaves:
            values = leaf.in_arena(stored)
            if leaf.packed:
                values = self._unpacked(values.copy(), padded_bytes(leaf.frame_bytes))
            leaf.in_row(plain)[:] = values[:, : leaf.frame_bytes]
        return plain

    def find_rows(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A table of plain rows on the host, and where each of `rows` is in it."""
        if self.arena.is_cpu and not self.packer:
            return self.arena.numpy(), rows
        distinct, places = np.unique(rows, return_inverse=True)
        return self.read_rows(distinct), places.reshape(rows.shape)

    def write_rows(self, rows: np.ndarray, plain: np.ndarray) -> None:
        """The reverse of `read_rows`. No row may come twice."""
        if self.writes_in_place:
            self.arena.numpy()[rows] = plain
            return
        for first in range(0, len(rows), size := journal_steps(self.spec)):
            count = len(targets := rows[first : first + size])
            journal = self.journal(count)
            journal.rows[:count], journal.targets[:count] = plain[first : first + size], targets
            journal.used[0]["targets"] = count
            self.commit()

    @abstractmethod
    def tell_graphs(self) -> None:
        """To be called by work on the tensors, for whoever is recording a graph."""

    @abstractmethod
    def key_at(self, env: Tensor, age: Tensor) -> Tensor:
        """As `Index.key_at`. Both are contiguous int64, of one shape."""

    @abstractmethod
    def _unpacked(self, references: np.ndarray, frame_bytes: int) -> np.ndarray:
        """The padded frames that they stand for."""

    @abstractmethod
    def _next_journal(self) -> Journal:
        """One that is free to be written."""

    @abstractmethod
    def _apply(self, journal: Journal) -> None:
        """Doing so twice in a row is the same as once."""

    @abstractmethod
    def batch(self, draw: Draw, batch_shape: tuple[int, ...], keys: Tensor | None = None) -> Batch:
        """The shape is (samples,) or (samples, length).

        `keys`, if given, must name live transitions, unless the storage `checks_keys`.
        """

    def empty_batch(self, draw: Draw, batch_shape: tuple[int, ...]) -> Batch:
        """For a draw with nothing to draw: zeros, with key -1, and an error for later."""
        return self.batch(draw, batch_shape)

    @abstractmethod
    def set_priorities(self, keys: Tensor, errors: Tensor) -> None:
        """Both are 1-D: int64, and float32 or float64."""

    @abstractmethod
    def rewrite(self, keys: Tensor, values: list[tuple[Leaf | None, Tensor]]) -> None:
        """Each value is [len(keys), bytes] uint8, of a leaf or, with None, of the reward.

        Of a key given twice, the last counts.
        """

    def wait(self) -> None:  # noqa: B027
        """Returns once the host can read and write the tensors."""

    # These are for a storage whose steps the GPU writes, so that `index` falls behind.

    def own_writer(self, settings: Any) -> Callable[..., None] | None:
        """What takes the place of `Writer.add`."""
        return None

    def size(self) -> int:
        return len(self.index)

    def rings(self) -> np.ndarray:
        """The rings' current counters."""
        return self.index.rings

    def fetch_index(self) -> None:  # noqa: B027
        """Brings `index` and `newest_rows` up to date."""

    def fetch_records(self) -> None:
        """`fetch_index`, and also the rewards that a GPU has rewritten."""
        self.fetch_index()

    def lend_index(self) -> None:  # noqa: B027
        """Lets the host write steps, until `return_index`."""

    def return_index(self) -> None:  # noqa: B027
        """Tells the GPU's writer what the host has written."""

    def index_changed(self) -> None:
        """To be called after `index` was rewritten without a journal."""
        self._renewals += 1
