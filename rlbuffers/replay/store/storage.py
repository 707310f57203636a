"""`Storage`: everything that a buffer holds, and what is done with it alike on every engine."""

import functools
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from rlbuffers.replay.layout import index as ix
from rlbuffers.replay.layout import tree
from rlbuffers.replay.layout.chunk import Received
from rlbuffers.replay.store.codec import Codec
from rlbuffers.replay.store.cpu import CpuEngine
from rlbuffers.replay.store.rows import Rows

if TYPE_CHECKING:
    from rlbuffers.replay.store.gpu import GpuEngine  # loads Triton

_MAX_PRIORITY_WORD = ix.word_of(ix.SAMPLER_STATE, "max_priority")


class Storage:
    """`rows` is where the arena lives, `codec` what its bytes are, and `engine` has the kernels."""

    def __init__(self, rows: Rows, codec: Codec, engine: "CpuEngine | GpuEngine") -> None:
        self.rows = rows
        self.codec = codec
        self.engine = engine
        self.spec = spec = engine.spec
        self.index = engine.index
        # A host copy of the rows that hold each ring's latest next_obs, to compare the next obs
        # with. A ring's n-th row is at n % stack, so a step writes only one.
        self.newest_rows = np.zeros((spec.envs, spec.schema.stack, spec.schema.row_bytes), np.uint8)
        self.received = Received()
        self.renewals = 0  # how often the index has been rewritten without a journal

    @property
    def fixed_bytes(self) -> int:
        """The size of the arena, the index and the priorities."""
        return self.engine.arena.nbytes + self.spec.index_bytes + self.spec.tree_bytes

    # The sampler's state

    def seed(self, seed: int) -> None:
        """Starts the sampler's state afresh."""
        state = np.zeros(1, ix.SAMPLER_STATE)
        state["seed"] = np.random.SeedSequence(seed % 2**64).generate_state(1, "u8").view(np.int64)
        state["max_priority"] = 1.0
        self.engine.state.copy_(torch.from_numpy(state.view(np.int64)))

    def read_state(self) -> np.void:
        """The sampler's state, on the host. This waits for the GPU."""
        return self.engine.state.numpy(force=True).view(ix.SAMPLER_STATE)[0]

    def raise_max_priority(self, priority: float) -> None:
        self.engine.state.view(torch.float64)[_MAX_PRIORITY_WORD].clamp_(priority)

    def advance_stream(self) -> np.random.Generator:
        """Uses up one number of the sampler's stream, as the seed of a generator on the host."""
        state = self.read_state()
        seed = np.array([state["seed"], state["drawn"]]).view(np.uint64)
        self.engine.state[ix.word_of(ix.SAMPLER_STATE, "drawn")] += 1
        return np.random.default_rng(seed)

    # The index. Where a result is a tensor, it is read from the engine's copy, without waiting.

    def set(self, name: str, value: float) -> None:
        """Changes a setting in the index's header."""
        journal, word = self.engine.journal(), ix.word_of(ix.HEADER, name)
        self.index.header[name] = value
        journal.patches[:1] = (word, self.index.words[word])
        journal.used[0]["patches"] = len(journal.patches[:1])
        self.engine.commit()

    def clear(self) -> None:
        self.index.clear()
        self.index_changed()
        self.engine.tree.zero_()
        self.engine.state.view(torch.float64)[_MAX_PRIORITY_WORD] = 1.0

    def index_changed(self) -> None:
        """Tells the engine that `index` was rewritten without a journal."""
        self.renewals += 1
        self.engine.send_index()

    def ring_sizes(self) -> Tensor:
        self.engine.tell_graphs()
        sizes = torch.sub(*self._ranks, out=self.engine.words.new_empty(self.spec.envs))
        return sizes.to(self.spec.device)

    def holds(self, keys: Tensor) -> Tensor:
        """Whether each key names a transition that is still there."""
        keys = keys.to(self.engine.words.device)
        marks = self.engine.records[:, ix.word_of(ix.RECORD, "mark")]
        return ix.names_live(marks.take(keys % self.spec.rows), keys)

    @property
    def row_priorities(self) -> Tensor:
        """The leaves of the priority tree."""
        return self.engine.tree[tree.leaves_of(self.spec.rows)]

    def priorities(self, keys: Tensor) -> Tensor:
        """The priority of each key, or 0 if it names no transition."""
        self.engine.tell_graphs()
        keys = keys.to(self.engine.words.device)
        given = self.row_priorities.take(keys % self.spec.rows)
        return given.where(self.holds(keys), 0).to(self.spec.device)

    @functools.cached_property
    def _ranks(self) -> tuple[Tensor, Tensor]:
        """Where each ring ends, and where it starts."""
        starts = self.engine.words[int(self.index.header["starts_word"]) :][: self.spec.envs + 1]
        ranks = starts.view(torch.int32).view(len(starts), -1)[:, ix.word_of(ix.START, "rank")]
        return ranks[1:], ranks[:-1]

    # Plain rows on the host. Call `engine.wait` first.

    def read_rows(self, rows: slice | np.ndarray) -> np.ndarray:
        schema, arena, row_format = self.spec.schema, self.engine.arena, self.codec.format
        self.engine.prefetch(np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows)
        stored = arena.numpy()[rows] if arena.is_cpu else arena[rows].numpy(force=True)
        if self.codec.stores_plain_rows:
            return stored
        plain = np.zeros((len(stored), schema.row_bytes), np.uint8)
        for leaf in schema.all_leaves:
            values = row_format.columns(leaf, stored)
            if leaf in row_format.encoded:
                values = self.engine.decode(values.copy(), leaf.frame_bytes)
            leaf.in_row(plain)[:] = values
        return plain

    def find_rows(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A table of plain rows, and where each of `rows` is in it."""
        if self.engine.arena.is_cpu and self.codec.stores_plain_rows:
            self.engine.prefetch(rows.reshape(-1))
            return self.engine.arena.numpy(), rows
        distinct, places = np.unique(rows, return_inverse=True)
        return self.read_rows(distinct), places.reshape(rows.shape)

    def write_rows(self, rows: np.ndarray, plain: np.ndarray) -> None:
        """The reverse of `read_rows`. No row may come twice."""
        engine = self.engine
        if engine.writes_in_place:
            engine.arena.numpy()[rows] = plain
            return
        for first in range(0, len(rows), size := engine.most_steps(0)):
            count = len(targets := rows[first : first + size])
            journal = engine.journal(count)
            journal.rows[:count] = plain[first : first + size]
            journal.targets[:count] = targets
            journal.used[0]["targets"] = count
            engine.commit()
