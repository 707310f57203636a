"""Storage in ordinary memory. Numba makes a batch; for a GPU, one staged copy then moves it."""

import weakref
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from rlbuffers.memory.graph_safety import works_on_host
from rlbuffers.memory.pinning import host_bytes
from rlbuffers.memory.recycling import Recycler
from rlbuffers.ops import faults
from rlbuffers.replay.adding.journal import PATCH, USED, Journal, journal_sizes, journal_steps
from rlbuffers.replay.batch import Batch
from rlbuffers.replay.layout.block import COLUMN, BlockLayout
from rlbuffers.replay.layout.draw import PRIORITY, Draw
from rlbuffers.replay.layout.index import SAMPLER_STATE
from rlbuffers.replay.layout.schema import Leaf
from rlbuffers.replay.layout.spec import Spec
from rlbuffers.replay.layout.tree import TOUCH
from rlbuffers.replay.packing.copies import COPY, Copies, make_copies
from rlbuffers.replay.packing.packer import Packer
from rlbuffers.replay.packing.pages import Memory
from rlbuffers.replay.packing.records_cpu import unpack_frames
from rlbuffers.replay.samplers import not_finite
from rlbuffers.replay.sampling import plan_cpu, priorities_cpu
from rlbuffers.replay.sampling.batch_cpu import Batcher
from rlbuffers.replay.storage.base import Storage, nothing_to_draw
from rlbuffers.replay.storage.slabs import host_slab

Fill = Callable[[np.ndarray, np.ndarray, np.ndarray, int, int], None]  # as a `Batcher` is called

_CPU = torch.device("cpu")
_NO_KEYS = np.zeros(0, np.int64)
_live: weakref.WeakValueDictionary[int, "HostStorage"] = weakref.WeakValueDictionary()


def unfilled_bytes() -> int:
    """What the live storages will yet take. The system counts a page once it has been written."""
    total = 0
    for storage in filter(None, [reference() for reference in _live.valuerefs()]):
        spec = storage.spec
        nbytes = spec.index_bytes + spec.tree_bytes + (0 if storage.directory else spec.arena_bytes)
        total += nbytes * (spec.rows - storage.index.used_rows()) // spec.rows
    return total


class HostStorage(Storage):
    name = "host"

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.arena = self._arena_memory().view(spec.rows, -1)
        self._rows = self.arena.numpy()
        state = np.zeros(1, SAMPLER_STATE)
        self.state, self._drawn = torch.from_numpy(state.view(np.int64)), state["drawn"]
        self.tree = host_bytes(spec.tree_bytes).view(torch.float64)
        self.words = torch.from_numpy(self.index.words)
        self._tables = (self.index.words, state, self.tree.numpy())
        targets, _, touched = journal_sizes(spec)
        self.writes_in_place = not (spec.schema.packed or self.directory)
        if spec.schema.packed:
            pools = (self._page_memory(), Memory(host_slab))
            self.packer = packer = Packer(spec, journal_steps(spec), self.arena, *pools)
            payload = np.zeros(packer.payload_bytes, np.uint8)
            self._copies = Copies(payload, np.zeros(packer.most_copies, COPY))
        self._journal = Journal(
            rows=self._journal_rows(targets),
            targets=np.zeros(targets, np.int64),
            patches=np.zeros(0, PATCH),
            touched=np.zeros(touched * spec.prioritized, TOUCH),
            used=np.zeros(1, USED),
        )
        self._layouts: dict[Draw, tuple[BlockLayout, Fill]] = {}
        self._staged = spec.device != _CPU
        self._pin = spec.device.type == "cuda"
        self._blocks = Recycler()
        _live[id(self)] = self

    def _arena_memory(self) -> Tensor:
        return host_bytes(self.spec.arena_bytes)

    def _page_memory(self) -> Memory:
        return Memory(host_slab)

    def _journal_rows(self, count: int) -> np.ndarray:
        return self.packer.rows if self.packer else self._rows

    def _unpacked(self, references: np.ndarray, frame_bytes: int) -> np.ndarray:
        unpack_frames(references, frames := np.empty((len(references), frame_bytes), np.uint8))
        return frames

    def _next_journal(self) -> Journal:
        return self._journal

    def _apply(self, journal: Journal) -> None:
        if self.packer:
            rows, _, _ = journal.used.item()
            self._make_copies(self.packer.pack(journal.targets, rows, self._copies))
        if self.spec.prioritized:
            _, _, touched = journal.used.item()
            priorities_cpu.reset_priorities(*self._tables, journal.touched[:touched])

    def _make_copies(self, count: int) -> None:
        make_copies(*self._copies, count)

    def tell_graphs(self) -> None:
        works_on_host(
            f'storage="{self.name}"',
            'Use "pinned" or "device", or call the buffer outside the graph.',
        )

    def key_at(self, env: Tensor, age: Tensor) -> Tensor:
        self.tell_graphs()
        keys = self.index.key_at(env.numpy(force=True), age.numpy(force=True))
        return torch.from_numpy(keys).to(self.spec.device)

    def batch(self, draw: Draw, batch_shape: tuple[int, ...], keys: Tensor | None = None) -> Batch:
        self.tell_graphs()
        layout, fill = self._layouts.get(draw) or self._layout(draw)
        sized = layout.sized(batch_shape)
        offsets, numbers = sized.offsets, draw.random_numbers
        moved = int(offsets[layout.moved_columns])
        block = self._host_block(moved if self._staged else sized.nbytes)
        raw = block.numpy()
        given = _NO_KEYS if keys is None else np.ascontiguousarray(keys.numpy(force=True), np.int64)
        if draw.sequences:
            plan_cpu.plan_sequences(*self._tables, given, raw, offsets, *batch_shape, draw, numbers)
        fill(raw, given, offsets, sized.slots, moved)
        if self.spec.normalize_batch and draw.source == PRIORITY:
            self._normalize_weights(raw, offsets, batch_shape, draw.drawn_slot)
        self._drawn[0] += batch_shape[0] * numbers
        if self._staged:
            # torch's pinned allocator does not reuse the staging block until the copy has run.
            staging, used = block, slice(int(offsets[COLUMN.key]), moved)
            block = torch.empty(sized.nbytes, dtype=torch.uint8, device=self.spec.device)
            block[used].copy_(staging[used], non_blocking=self._pin)
        return layout.batch(block, sized)

    def empty_batch(self, draw: Draw, batch_shape: tuple[int, ...]) -> Batch:
        layout, _ = self._layouts.get(draw) or self._layout(draw)
        sized = layout.sized(batch_shape)
        block = torch.zeros(sized.nbytes, dtype=torch.uint8, device=self.spec.device)
        batch = layout.batch(block, sized)
        batch.key.fill_(-1)
        faults.defer(nothing_to_draw())
        return batch

    def set_priorities(self, keys: Tensor, errors: Tensor) -> None:
        self.tell_graphs()
        values = errors.numpy(force=True).astype(np.float64)
        bad = priorities_cpu.set_priorities(*self._tables, keys.numpy(force=True), values)
        if bad >= 0:
            raise not_finite(bad, values[bad], skipped=False)

    def rewrite(self, keys: Tensor, values: list[tuple[Leaf | None, Tensor]]) -> None:
        self.tell_graphs()
        given = keys.numpy(force=True)
        held = self.index.holds(given)
        rows = given[held] % self.spec.rows
        for leaf, value in values:
            table, offset = self._column(leaf)
            table.numpy()[rows, offset : offset + value.shape[1]] = value.numpy(force=True)[held]

    def _normalize_weights(
        self, block: np.ndarray, offsets: np.ndarray, batch_shape: tuple[int, ...], slot: int
    ) -> None:
        samples, (index, _, tree) = batch_shape[0], self._tables
        keys = np.ndarray(batch_shape, np.int64, block, offsets[COLUMN.key])
        weights = np.ndarray(samples, np.float32, block, offsets[COLUMN.weight])
        drawn_keys = np.ascontiguousarray(keys.reshape(samples, -1)[:, slot])
        priorities_cpu.normalize_weights(index, tree, drawn_keys, weights)

    def _layout(self, draw: Draw) -> tuple[BlockLayout, Fill]:
        layout = BlockLayout(self.spec, draw, widen_later=True)
        return self._layouts.setdefault(draw, (layout, self._filler(layout, draw)))

    def _filler(self, layout: BlockLayout, draw: Draw) -> Fill:
        return Batcher(self._tables, self._rows, layout, draw, planned=draw.sequences)

    def _host_block(self, nbytes: int) -> Tensor:
        if self._pin:
            try:
                return torch.empty(nbytes, dtype=torch.uint8, device=_CPU, pin_memory=True)
            except RuntimeError:  # this storage is the fallback where pinning is refused
                self._pin = False
        return self._blocks.empty(nbytes)
