"""`GpuEngine`: Triton kernels read an arena in pinned host memory, or on the GPU.

Only kernels touch the arena and the mirrored index. An `add` puts its rows in a pinned journal and
queues a kernel that applies it, so the stream orders it against samples, graph replays
included, and it need not wait for them.
"""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlbuffers.memory.graph_safety import capturing, reads_memory_of
from rlbuffers.memory.layout import pack, round_up
from rlbuffers.ops import view_bytes
from rlbuffers.ops.faults import Faults, register
from rlbuffers.ops.launch import Launcher, programs_for
from rlbuffers.replay.batch import Batch
from rlbuffers.replay.draw.gpu.gather import ONE_LAUNCH_PROGRAMS, Gather, decode_frames
from rlbuffers.replay.draw.gpu.jobs import SEGMENT_BYTES
from rlbuffers.replay.draw.gpu.pick import KeyAt
from rlbuffers.replay.draw.gpu.plan import Plan, transition_plan
from rlbuffers.replay.draw.gpu.priorities import ONE_PROGRAM, Priorities
from rlbuffers.replay.draw.gpu.sequences import sequence_plan
from rlbuffers.replay.layout.block import BlockLayout
from rlbuffers.replay.layout.index import HEADER_WORDS, SAMPLER_STATE
from rlbuffers.replay.layout.spec import BAD_KEY, GIVEN, PRIORITY, Draw
from rlbuffers.replay.layout.tree import TOUCH
from rlbuffers.replay.samplers import not_finite
from rlbuffers.replay.store.codec import Codec
from rlbuffers.replay.store.engine import (
    Engine,
    KernelError,
    Rewrite,
    changes_on_host,
    names_none,
    nothing_to_draw,
)
from rlbuffers.replay.store.journal import COPY, PATCH, USED, Copies, Journal, journal_sizes
from rlbuffers.replay.store.journal_gpu import RewriteLeaf, WriteJournal, address_on, make_copies
from rlbuffers.replay.store.rows import PinnedRows, Rows
from rlbuffers.signals import deferred_signals

_JOURNAL_BYTES = 8 << 20
_MOST_JOURNALS = 64
_FEW_LISTED_ROWS = 32


def _describe_draw(position: int, key: int, detail: int) -> ValueError:
    if detail != BAD_KEY:
        return nothing_to_draw()
    remark = " An earlier get() or a sampler's pick() gave it, and got zeros with weight 0."
    return names_none(key, position, remark)


_DRAW_FAULT = register(_describe_draw)


class _PinnedJournal(NamedTuple):
    """A journal and its copies in pinned memory, and then that memory as tensors for kernels."""

    journal: Journal
    copies: Copies
    payload: Tensor
    targets: Tensor
    patches: Tensor
    touched: Tensor
    copy_table: Tensor


class _Kernels(NamedTuple):
    """The kernels of one kind of draw."""

    layout: BlockLayout
    plan: Plan
    gather: Gather
    plan_and_gather: Gather | None  # for small batches


class GpuEngine(Engine):
    """With the CPU as its device, it runs under Triton's interpreter, which is how CI tests it."""

    capturable = True

    def __init__(self, rows: Rows, codec: Codec, faults: Faults) -> None:
        super().__init__(rows, codec, faults)
        spec, device = self.spec, self.spec.device
        self._cuda = device.type == "cuda"
        report = faults.report_for(_DRAW_FAULT, device)
        try:  # this first launch shows whether Triton works, in time to use another engine
            self.index.header["fault_address"] = address_on(device, report)
        except Exception as error:
            raise KernelError(f"Triton could not run a kernel: {error}") from error
        self.index.header["fault_site"] = _DRAW_FAULT.number
        self.state = torch.zeros(SAMPLER_STATE.itemsize // 8, dtype=torch.int64, device=device)
        self.tree = torch.zeros(spec.tree_bytes // 8, dtype=torch.float64, device=device)
        self.words = torch.zeros(len(self.index.words), dtype=torch.int64, device=device)
        self.words[:HEADER_WORDS] = torch.from_numpy(self.index.words[:HEADER_WORDS])
        self._tables = (self.words, self.state, self.tree)

        codec.attach(rows, self.arena)
        self._journals = self._pinned_journals()
        self._current = 0
        self._halves = [torch.cuda.Event(), torch.cuda.Event()] if self._cuda else None
        self._write = WriteJournal(codec.format.row_bytes, device)
        self._make_copies = Launcher(make_copies, device)
        self._decode = Launcher(decode_frames, device, DECODE=codec.gpu_decoder())
        self.priorities = None
        if spec.prioritized:
            self.priorities = Priorities(self._tables, spec.rows, device, faults)
        self._key_at = KeyAt(self.words)
        self._rewrites: dict[int, RewriteLeaf] = {}  # by the leaf's bytes
        self.kept_for_graphs: list[object] = []  # more memory that a graph of this engine may use
        self._rewards_may_differ = False  # from the host's
        # Made now, since each copies a table to the GPU, and its first use may be in a capture.
        self._kernels: dict[Draw, _Kernels] = {}
        self._gathers: dict[tuple[int, ...], Gather] = {}
        sequences = (Draw(GIVEN, sequences=True, arrival=arrival) for arrival in (False, True))
        for draw in {spec.draw, spec.draw._replace(source=GIVEN), Draw(GIVEN), *sequences}:
            self._build(draw)

    def _free_journal(self) -> Journal:
        following = (self._current + 1) % len(self._journals)
        half, place = divmod(following, len(self._journals) // 2)
        if place == 0 and self._halves:
            # The journals are used in a circle. One event for each half says when it is free.
            self._halves[1 - half].record(torch.cuda.current_stream(self.spec.device))
            self._halves[half].synchronize()
        self._current = following
        return self._journals[following].journal

    def apply(self) -> None:
        changes_on_host()
        pinned = self._journals[self._current]
        written, patches, touched = pinned.journal.used.item()
        whole_rows, copies = self.codec.encode(pinned.journal, written, pinned.copies)
        if copies:
            self._make_copies(copies, pinned.payload, pinned.copy_table)
        if whole_rows or patches:
            tensors = (pinned.payload, pinned.targets, pinned.patches)
            self._write(self.arena, self.words, tensors, whole_rows, patches)
        if touched and self.priorities:
            self.priorities.reset(pinned.touched, touched)

    def decode(self, stored: np.ndarray, frame_bytes: int) -> np.ndarray:
        count, stored_bytes = stored.shape
        segments = programs_for(frame_bytes, SEGMENT_BYTES)
        frames = self.words.new_empty((count, segments * SEGMENT_BYTES), dtype=torch.uint8)
        moved = self._moved(torch.from_numpy(stored))
        self._decode(count * segments, moved, frames, stored_bytes, frame_bytes, segments)
        return frames[:, :frame_bytes].numpy(force=True)

    def tell_graphs(self) -> None:
        reads_memory_of(self)

    def key_at(self, env: Tensor, age: Tensor) -> Tensor:
        self.tell_graphs()
        return self._key_at(self._moved(env), self._moved(age))

    def batch(self, draw: Draw, batch_shape: tuple[int, ...], keys: Tensor | None = None) -> Batch:
        self.tell_graphs()
        kernels = self._kernels.get(draw) or self._build(draw)
        sized = kernels.layout.sized(batch_shape)
        block = torch.empty(sized.nbytes, dtype=torch.uint8, device=self.spec.device)
        if sized.slots:
            given = self.state if keys is None else self._moved(keys)
            drawn = batch_shape[0] * draw.random_numbers
            self._fill(kernels, block, batch_shape, sized.slots, given, drawn)
        batch = kernels.layout.batch(block, sized)
        if self.priorities and self.spec.normalize_batch and draw.source == PRIORITY:
            drawn_keys = batch.key[:, draw.drawn_slot] if draw.sequences else batch.key
            self.priorities.normalize_weights(drawn_keys, batch.weight)
        return batch

    def empty_batch(self, draw: Draw, batch_shape: tuple[int, ...]) -> Batch:
        return self.batch(draw, batch_shape)  # the plan reports that it has found nothing

    def set_priorities(self, keys: Tensor, errors: Tensor) -> None:
        assert self.priorities
        self.tell_graphs()
        if self._cuda and not errors.is_cuda:  # on the host, a bad error can be refused at once
            bad = (~errors.isfinite() & (keys.cpu() >= 0)).nonzero()
            if len(bad):
                raise not_finite(int(bad[0]), float(errors[bad[0]]), skipped=False)
        keys, errors = self._moved(keys), self._moved(errors)
        if len(keys) <= ONE_PROGRAM or capturing():
            self.priorities.set(keys, errors)
        else:  # it takes several launches, between which the tree is not whole
            self.pending = functools.partial(self.priorities.set, keys, errors)
            self.commit()
        self.faults.poll(self.spec.device)  # afterwards, so that an old fault costs this nothing

    def rewrite(self, rewrites: list[Rewrite]) -> None:
        self.tell_graphs()
        with deferred_signals():
            for keys, values in rewrites:
                last_keys = _without_repeats(self._moved(keys))
                for leaf, value in values:
                    if (nbytes := value.shape[1]) not in self._rewrites:
                        self._rewrites[nbytes] = RewriteLeaf(nbytes, self.spec.device)
                    self._rewards_may_differ |= leaf is None  # for good: a graph may do it again
                    table, offset = self._column(leaf)
                    self._rewrites[nbytes](table, self.words, last_keys, self._moved(value), offset)

    def fetch_rewards(self) -> None:
        if self._rewards_may_differ:
            torch.from_numpy(self.index.records).copy_(self.records)

    def wait(self) -> None:
        if self._cuda:
            torch.cuda.synchronize(self.spec.device)

    def send_index(self) -> None:
        self.words.copy_(torch.from_numpy(self.index.words))

    def _moved(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.spec.device)

    def _fill(
        self,
        kernels: _Kernels,
        block: Tensor,
        batch_shape: tuple[int, ...],
        slots: int,
        keys: Tensor,
        drawn: int,
    ) -> None:
        gather, tables = kernels.plan_and_gather, (*self._tables, keys)
        if not (gather and 0 < (programs := gather.programs(slots)) <= ONE_LAUNCH_PROGRAMS):
            kernels.plan(tables, block, batch_shape)
            gather, programs = kernels.gather, kernels.gather.programs(slots)
        gather(programs, self.arena, tables, block, slots, drawn)

    def _build(self, draw: Draw) -> _Kernels:
        if (form := (draw.sequences, draw.relabel, draw.arrival)) not in self._gathers:
            self._gathers[form] = self._gather(draw)
        plan_for = sequence_plan if draw.sequences else transition_plan
        gather, plan = self._gathers[form], plan_for(self.spec.schema, draw, self.spec.device)
        # With many leaves, their views take far longer than a launch, and compiling takes long.
        worth_it = not draw.sequences and gather.listed_rows <= _FEW_LISTED_ROWS
        both = self._gather(draw, plans=True) if worth_it else None
        return self._kernels.setdefault(draw, _Kernels(gather.layout, plan, gather, both))

    def _gather(self, draw: Draw, plans: bool = False) -> Gather:
        spec, codec = self.spec, self.codec
        return Gather(
            BlockLayout(spec, draw, widen_later=False),
            spec.schema,
            codec.format,
            codec.gpu_decoder(),
            draw,
            spec.device,
            over_the_bus=self.arena.is_cpu,
            plans=plans,
        )

    def _pinned_journals(self) -> list[_PinnedJournal]:
        codec, sizes = self.codec, journal_sizes(self.spec)
        parts = [
            (torch.uint8, codec.payload_bytes),
            (torch.int64, sizes.targets),
            (torch.int64, sizes.patches * PATCH.itemsize // 8),
            (torch.int64, sizes.touched * TOUCH.itemsize // 8),
            (torch.int64, codec.most_copies * COPY.itemsize // 8),
        ]
        offsets, size = pack((length * dtype.itemsize, 128) for dtype, length in parts)
        size = round_up(size, 128)
        count = 2 * min(max(_JOURNAL_BYTES // (2 * size), 1), _MOST_JOURNALS // 2)
        memory = PinnedRows(self.spec.device).allocate(count * size)
        journals = []
        for start in range(0, count * size, size):
            payload, targets, patches, touched, table = tensors = [
                view_bytes(memory, dtype, (length,), start + offset)
                for (dtype, length), offset in zip(parts, offsets, strict=True)
            ]
            journal = Journal(
                rows=codec.plain_rows(payload.numpy()),
                targets=targets.numpy(),
                patches=patches.numpy().view(PATCH),
                touched=touched.numpy().view(TOUCH),
                used=np.zeros(1, USED),
                in_place=False,
            )
            copies = Copies(payload.numpy(), table.numpy().view(COPY))
            journals.append(_PinnedJournal(journal, copies, *tensors))
        return journals


def _without_repeats(keys: Tensor) -> Tensor:
    """Makes all but the last of equal keys -1. Two threads in one row could mix their values."""
    ordered, order = keys.sort(stable=True)
    ordered[:-1].masked_fill_(ordered[:-1] == ordered[1:], -1)
    return torch.empty_like(keys).scatter_(0, order, ordered)
