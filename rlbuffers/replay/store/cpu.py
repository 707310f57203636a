"""`CpuEngine`: Numba makes a batch on the host. For a GPU, one staged copy then moves it."""

import functools
import weakref

import numpy as np
import torch
from torch import Tensor

from rlbuffers.memory.graph_safety import works_on_host
from rlbuffers.memory.layout import round_up
from rlbuffers.memory.pinning import host_bytes
from rlbuffers.memory.recycling import Recycler
from rlbuffers.ops.faults import Faults
from rlbuffers.replay.batch import Batch
from rlbuffers.replay.draw.cpu import plan, priorities
from rlbuffers.replay.draw.cpu.batch import Batcher
from rlbuffers.replay.draw.cpu.gather import FRAME_PADDING, decode_frames
from rlbuffers.replay.layout.block import COLUMN, PLAN, BlockLayout, SizedLayout
from rlbuffers.replay.layout.index import SAMPLER_STATE
from rlbuffers.replay.layout.schema import Leaf
from rlbuffers.replay.layout.spec import PRIORITY, Draw, Spec
from rlbuffers.replay.layout.tree import TOUCH
from rlbuffers.replay.samplers import not_finite
from rlbuffers.replay.store.codec import Codec
from rlbuffers.replay.store.engine import Engine, Rewrite, nothing_to_draw
from rlbuffers.replay.store.journal import COPY, PATCH, USED, Copies, Journal, journal_sizes
from rlbuffers.replay.store.rows import Rows

_CPU = torch.device("cpu")
_NO_KEYS = np.zeros(0, np.int64)
_live: weakref.WeakValueDictionary[int, "CpuEngine"] = weakref.WeakValueDictionary()


def unfilled_bytes() -> int:
    """What the live engines will yet take. The system counts a page once it has been written."""
    total = 0
    for engine in filter(None, [reference() for reference in _live.valuerefs()]):
        spec = engine.spec
        arena_bytes = engine.arena.nbytes if engine.rows.place == _CPU else 0
        nbytes = spec.index_bytes + spec.tree_bytes + arena_bytes
        total += nbytes * (spec.rows - engine.index.used_rows()) // spec.rows
    return total


class CpuEngine(Engine):
    capturable = False

    def __init__(self, rows: Rows, codec: Codec, faults: Faults) -> None:
        super().__init__(rows, codec, faults)
        spec, sizes = self.spec, journal_sizes(self.spec)
        codec.attach(rows, self.arena)
        self._arena = self.arena.numpy()
        state = np.zeros(1, SAMPLER_STATE)
        self.state = torch.from_numpy(state.view(np.int64))
        self._drawn = state["drawn"]
        self.tree = host_bytes(spec.tree_bytes).view(torch.float64)
        self.words = torch.from_numpy(self.index.words)
        self._tables = (self.index.words, state, self.tree.numpy())

        in_place = rows.is_written_in_place and codec.stores_plain_rows
        payload = np.zeros(0 if in_place else codec.payload_bytes, np.uint8)
        self._copies = Copies(payload, np.zeros(codec.most_copies, COPY))
        self._journal = Journal(
            rows=self._arena if in_place else codec.plain_rows(payload),
            targets=np.zeros(sizes.targets, np.int64),
            patches=np.zeros(0, PATCH),
            touched=np.zeros(sizes.touched * spec.prioritized, TOUCH),
            used=np.zeros(1, USED),
            in_place=in_place,
        )
        self._batchers: dict[Draw, tuple[BlockLayout, Batcher]] = {}
        self._staged = spec.device != _CPU
        self._pin = spec.device.type == "cuda"
        self._blocks = Recycler()
        _live[id(self)] = self

    @property
    def writes_in_place(self) -> bool:
        return self._journal.in_place

    def _free_journal(self) -> Journal:
        return self._journal

    def apply(self) -> None:
        journal = self._journal
        if not journal.in_place:
            written, _, _ = journal.used.item()
            whole_rows, copies = self.codec.encode(journal, written, self._copies)
            if whole_rows:
                values = self._copies.payload[: whole_rows * self._arena.shape[1]].reshape(
                    whole_rows, -1
                )
                self.rows.put(self.arena, journal.targets[:whole_rows], 0, values)
            if copies:
                self.rows.make_copies(self._copies, copies)
        if self.spec.prioritized:
            _, _, touched = journal.used.item()
            priorities.reset_priorities(*self._tables, journal.touched[:touched])

    def decode(self, stored: np.ndarray, frame_bytes: int) -> np.ndarray:
        frames = np.empty((len(stored), round_up(frame_bytes, FRAME_PADDING)), np.uint8)
        decode_frames(self.codec.cpu_decoder(), stored, frames, frame_bytes)
        return frames[:, :frame_bytes]

    def tell_graphs(self) -> None:
        works_on_host(
            f'storage="{self.rows.name}"',
            'Use "pinned" or "device", or call the buffer outside the graph.',
        )

    def key_at(self, env: Tensor, age: Tensor) -> Tensor:
        self.tell_graphs()
        keys = self.index.key_at(env.numpy(force=True), age.numpy(force=True))
        return torch.from_numpy(keys).to(self.spec.device)

    def batch(self, draw: Draw, batch_shape: tuple[int, ...], keys: Tensor | None = None) -> Batch:
        self.tell_graphs()
        layout, fill = self._batchers.get(draw) or self._batcher(draw)
        sized = layout.sized(batch_shape)
        offsets, numbers = sized.offsets, draw.random_numbers
        moved = int(offsets[layout.moved_columns])
        block = self._host_block(moved if self._staged else sized.nbytes)
        raw = block.numpy()
        given = _NO_KEYS if keys is None else np.ascontiguousarray(keys.numpy(force=True), np.int64)
        if draw.sequences:
            plan.plan_sequences(*self._tables, given, raw, offsets, *batch_shape, draw, numbers)
        if self.rows.is_slow_to_read:
            self._plan_and_prefetch(draw, raw, given, sized)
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
        layout, _ = self._batchers.get(draw) or self._batcher(draw)
        sized = layout.sized(batch_shape)
        block = torch.zeros(sized.nbytes, dtype=torch.uint8, device=self.spec.device)
        batch = layout.batch(block, sized)
        batch.key.fill_(-1)
        self.faults.defer(nothing_to_draw())
        return batch

    def set_priorities(self, keys: Tensor, errors: Tensor) -> None:
        self.tell_graphs()
        values = errors.numpy(force=True).astype(np.float64)
        bad = priorities.set_priorities(*self._tables, keys.numpy(force=True), values)
        if bad >= 0:
            raise not_finite(bad, values[bad], skipped=False)

    def rewrite(self, rewrites: list[Rewrite]) -> None:
        self.tell_graphs()
        parts = []
        for keys, values in rewrites:
            given = keys.numpy(force=True)
            held = self.index.holds(given)
            rows = given[held] % self.spec.rows
            parts += [(leaf, rows, value.numpy(force=True)[held]) for leaf, value in values]
        self.pending = functools.partial(self._put_parts, parts)
        self.commit()

    def _put_parts(self, parts: list[tuple[Leaf | None, np.ndarray, np.ndarray]]) -> None:
        for leaf, rows, values in parts:
            table, offset = self._column(leaf)
            memory = self.rows if table is self.arena else Rows()
            memory.put(table, rows, offset, values)

    def _plan_and_prefetch(
        self, draw: Draw, block: np.ndarray, keys: np.ndarray, sized: SizedLayout
    ) -> None:
        """Gives the disk all requests before the gather waits for one."""
        if not draw.sequences:
            place = (block.ctypes.data, sized.offsets, 0, sized.slots)
            options = (draw.source, draw.relabel, draw.random_numbers)
            plan.plan_transitions(*self._tables, keys, *place, *options)
        plans = np.ndarray(sized.slots, PLAN, block, sized.offsets[COLUMN.plan])
        self.prefetch(_planned_rows(self.spec, plans))

    def _normalize_weights(
        self, block: np.ndarray, offsets: np.ndarray, batch_shape: tuple[int, ...], slot: int
    ) -> None:
        samples, (index, _, tree) = batch_shape[0], self._tables
        keys = np.ndarray(batch_shape, np.int64, block, offsets[COLUMN.key])
        weights = np.ndarray(samples, np.float32, block, offsets[COLUMN.weight])
        drawn_keys = np.ascontiguousarray(keys.reshape(samples, -1)[:, slot])
        priorities.normalize_weights(index, tree, drawn_keys, weights)

    def _batcher(self, draw: Draw) -> tuple[BlockLayout, Batcher]:
        layout, codec = BlockLayout(self.spec, draw, widen_later=True), self.codec
        planned = draw.sequences or self.rows.is_slow_to_read
        batcher = Batcher(
            self._tables, self._arena, codec.format, codec.cpu_decoder(), layout, draw, planned
        )
        return self._batchers.setdefault(draw, (layout, batcher))

    def _host_block(self, nbytes: int) -> Tensor:
        if self._pin:
            try:
                return torch.empty(nbytes, dtype=torch.uint8, device=_CPU, pin_memory=True)
            except RuntimeError:  # this engine is the fallback where pinning is refused
                self._pin = False
        return self._blocks.empty(nbytes)


def _planned_rows(spec: Spec, plans: np.ndarray) -> np.ndarray:
    """All the rows that a gather reads for these plans. Some come twice."""
    plans = plans[plans["obs_row"] >= 0]
    newest, back = plans["obs_row"].astype(np.int64)[:, None], np.arange(spec.schema.stack)
    first = newest - newest % spec.ring_rows
    shifts = (-back, plans["ahead"][:, None] - back)
    frames = [(first + (newest + shift) % spec.ring_rows).reshape(-1) for shift in shifts]
    rows = np.concatenate([*frames, plans["step_row"], plans["goal_row"]])
    return rows[rows >= 0]
