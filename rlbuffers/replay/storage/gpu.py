"""Storage that Triton kernels read: an arena in pinned host memory, or on the GPU.

Only kernels touch the arena and the mirrored index. An `add` puts its rows in a pinned journal and
queues a kernel that applies it, so the stream orders it against samples, graph replays
included, and it need not wait for them.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlbuffers.memory.graph_safety import reads_memory_of
from rlbuffers.memory.layout import pack, round_up
from rlbuffers.memory.pinning import host_bytes, pinned_bytes
from rlbuffers.ops import faults, view_bytes
from rlbuffers.replay.adding.journal import PATCH, USED, Journal, journal_sizes, journal_steps
from rlbuffers.replay.adding.write_gpu import Rewrite, WriteJournal
from rlbuffers.replay.batch import Batch
from rlbuffers.replay.layout.block import BlockLayout
from rlbuffers.replay.layout.draw import GIVEN, PRIORITY, Draw
from rlbuffers.replay.layout.index import HEADER_WORDS, SAMPLER_STATE
from rlbuffers.replay.layout.schema import Leaf
from rlbuffers.replay.layout.spec import Spec
from rlbuffers.replay.layout.tree import TOUCH
from rlbuffers.replay.packing.copies import COPY, Copies
from rlbuffers.replay.packing.copies_gpu import MakeCopies, address_on
from rlbuffers.replay.packing.packer import Packer
from rlbuffers.replay.packing.pages import Memory
from rlbuffers.replay.packing.records_gpu import UnpackFrames
from rlbuffers.replay.samplers import not_finite
from rlbuffers.replay.sampling.gather_gpu import ONE_LAUNCH_PROGRAMS, Gather
from rlbuffers.replay.sampling.pick_gpu import KeyAt
from rlbuffers.replay.sampling.plan_gpu import Plan, transition_plan
from rlbuffers.replay.sampling.priorities_gpu import ONE_PROGRAM, Priorities
from rlbuffers.replay.sampling.sequences_gpu import sequence_plan
from rlbuffers.replay.storage.base import KernelError, Storage, changes_on_host, describe_draw
from rlbuffers.replay.storage.slabs import device_slab, pinned_slab

_JOURNAL_BYTES = 8 << 20
_MOST_JOURNALS = 64
_FEW_LISTED_ROWS = 32
_DRAW_FAULT = faults.register(describe_draw)


class _PinnedJournal(NamedTuple):
    """A journal in pinned memory, and the same memory as tensors."""

    journal: Journal
    changes: tuple[Tensor, ...]  # the journal's rows, targets and patches, for the kernel
    touched: Tensor
    copies: Copies  # a packer's payload takes the place of the rows
    copy_table: Tensor


class _Kernels(NamedTuple):
    """Those of one kind of draw."""

    layout: BlockLayout
    plan: Plan
    gather: Gather
    plan_and_gather: Gather | None  # for small batches


@contextlib.contextmanager
def _blaming_triton() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise KernelError(f"Triton could not run a kernel: {error}") from error


class GpuStorage(Storage):
    """With the CPU as its device, it runs under Triton's interpreter, which is how CI tests it."""

    writes_in_place = False
    checks_keys = True
    sets_priorities_at_once = ONE_PROGRAM

    def __init__(self, spec: Spec, name: str) -> None:
        super().__init__(spec)
        self.name, device = name, spec.device
        self._cuda = device.type == "cuda"
        if name == "device":
            arena = torch.zeros(spec.arena_bytes, dtype=torch.uint8, device=device)
        else:
            arena = self._host_memory(spec.arena_bytes)
        self.arena = arena.view(spec.rows, -1)
        self.state = torch.zeros(SAMPLER_STATE.itemsize // 8, dtype=torch.int64, device=device)
        self.tree = torch.zeros(spec.tree_bytes // 8, dtype=torch.float64, device=device)
        self.words = torch.zeros(len(self.index.words), dtype=torch.int64, device=device)
        self.words[:HEADER_WORDS] = torch.from_numpy(self.index.words[:HEADER_WORDS])
        self._tables = (self.words, self.state, self.tree)

        if spec.schema.packed:
            with _blaming_triton():
                self.packer = self._packer()
            self._make_copies, self._unpack = MakeCopies(device), UnpackFrames(device)
        self._journals, self._current = self._pinned_journals(), 0
        self._halves = [torch.cuda.Event(), torch.cuda.Event()] if self._cuda else None
        self._write = WriteJournal(spec.schema.arena_row_bytes, device)
        self._priorities = Priorities(self._tables, spec.rows, device) if spec.prioritized else None
        self._key_at = KeyAt(self.words)
        self._rewrites: dict[int, Rewrite] = {}
        self._rewards_may_differ = False  # from the host's
        # Made now, since each copies a table to the GPU, and its first use may be in a capture.
        self._kernels: dict[Draw, _Kernels] = {}
        self._gathers: dict[tuple[int, ...], Gather] = {}
        sequences = (Draw(GIVEN, sequences=True, arrival=arrival) for arrival in (False, True))
        for draw in {spec.draw, spec.draw._replace(source=GIVEN), Draw(GIVEN), *sequences}:
            self._build(draw)
        with _blaming_triton():
            self._trial_launch()
        self.set("fault_site", _DRAW_FAULT.number)
        self.set("fault_address", address_on(device, faults.record(_DRAW_FAULT, device)))

    def _trial_launch(self) -> None:
        """Finds a Triton that cannot work now, while there is a storage to fall back on.

        The kernels of `add` and `sample` each run twice, since a `Launcher` takes another path
        from its second launch on.
        """
        kernels, drawn = self._kernels[self.spec.draw], 0
        sized = kernels.layout.sized((1,))
        for n_step in (2, 1):
            self.set("n_step", n_step)
            if self.words[:HEADER_WORDS].tolist() != self.index.words[:HEADER_WORDS].tolist():
                raise RuntimeError("the write kernel did not change the index")
            for ways in (kernels, kernels._replace(plan_and_gather=None)):
                block = torch.zeros(sized.nbytes, dtype=torch.uint8, device=self.spec.device)
                self._fill(ways, block, (1,), 1, self.state, drawn=1)
                key, drawn = kernels.layout.batch(block, sized).key, drawn + 1
                if key != -1 or self.read_state()["drawn"] != drawn:
                    raise RuntimeError("the kernels of sample() gave a wrong result")
            if self.packer:
                self._trial_of_packing(seed=n_step)
            if self._priorities:  # row 0 holds no transition, so this changes nothing
                self._priorities.reset(self.state.new_zeros(2), 1)

    def _trial_of_packing(self, seed: int) -> None:
        """Writes two rows that differ in some words, and reads them. Neither is a transition."""
        schema, random = self.spec.schema, np.random.default_rng(seed)
        rows = np.zeros((2, schema.row_bytes), np.uint8)
        for frames in (leaf.in_row(rows) for leaf in schema.packed):
            frames[:] = random.integers(256, size=frames.shape[1])
            frames[1, random.random(frames.shape[1]) < 0.05] ^= 1
        self.write_rows(np.arange(2), rows)
        self.wait()
        if not np.array_equal(self.read_rows(slice(0, 2)), rows):
            raise RuntimeError("compressed frames did not come back as they were written")

    def _packer(self) -> Packer:
        """Key frames stay on the GPU, so that only records cross the bus."""
        spec, device = self.spec, self.spec.device
        address_of = functools.partial(address_on, device)
        keys = Memory(functools.partial(device_slab, device=device), address_of)
        pinned = Memory(functools.partial(pinned_slab, device=device), address_of)
        pages = keys if self.name == "device" else pinned
        return Packer(spec, journal_steps(spec), self.arena, pages, keys)

    def _unpacked(self, references: np.ndarray, frame_bytes: int) -> np.ndarray:
        shape, device = (len(references), frame_bytes), self.spec.device
        frames = torch.empty(shape, dtype=torch.uint8, device=device)
        self._unpack(self._moved(torch.from_numpy(references)), frames)
        return frames.numpy(force=True)

    def _next_journal(self) -> Journal:
        following = (self._current + 1) % len(self._journals)
        half, place = divmod(following, len(self._journals) // 2)
        if place == 0 and self._halves:
            # The journals are used in a circle. One event for each half says when it is free.
            self._halves[1 - half].record(torch.cuda.current_stream(self.spec.device))
            self._halves[half].synchronize()
        self._current = following
        return self._journals[following].journal

    def _apply(self, journal: Journal) -> None:
        changes_on_host()
        pinned = self._journals[self._current]
        rows, patches, touched = journal.used.item()
        if rows and self.packer:
            count, rows = self.packer.pack(journal.targets, rows, pinned.copies), 0
            self._make_copies(pinned.changes[0], pinned.copy_table, count)
        if rows or patches:
            self._write(self.arena, self.words, pinned.changes, rows, patches)
        if touched and self._priorities:
            self._priorities.reset(pinned.touched, touched)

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
        if self._priorities and self.spec.normalize_batch and draw.source == PRIORITY:
            drawn_keys = batch.key[:, draw.drawn_slot] if draw.sequences else batch.key
            self._priorities.normalize_weights(drawn_keys, batch.weight)
        return batch

    def set_priorities(self, keys: Tensor, errors: Tensor) -> None:
        assert self._priorities
        self.tell_graphs()
        if self._cuda and not errors.is_cuda:  # on the host, a bad error can be refused at once
            bad = (~errors.isfinite() & (keys.cpu() >= 0)).nonzero()
            if len(bad):
                raise not_finite(int(bad[0]), float(errors[bad[0]]), skipped=False)
        self._priorities.set(self._moved(keys), self._moved(errors))
        faults.poll(self.spec.device)  # afterwards, so that an old fault costs this call nothing

    def rewrite(self, keys: Tensor, values: list[tuple[Leaf | None, Tensor]]) -> None:
        self.tell_graphs()
        # Two threads that wrote one row at once could leave a mix of both values.
        keys = self._moved(keys)
        ordered, order = keys.sort(stable=True)
        ordered[:-1].masked_fill_(ordered[:-1] == ordered[1:], -1)
        keys = torch.empty_like(keys).scatter_(0, order, ordered)
        for leaf, value in values:
            if (nbytes := value.shape[1]) not in self._rewrites:
                self._rewrites[nbytes] = Rewrite(nbytes, self.spec.device)
            self._rewards_may_differ |= leaf is None  # for good, since a graph may do it again
            table, offset = self._column(leaf)
            self._rewrites[nbytes](table, self.words, keys, self._moved(value), offset)

    def fetch_records(self) -> None:
        self.fetch_index()
        if self._rewards_may_differ:
            torch.from_numpy(self.index.records).copy_(self.records)

    def wait(self) -> None:
        if self._cuda:
            torch.cuda.synchronize(self.spec.device)

    def index_changed(self) -> None:
        super().index_changed()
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
        spec, over_the_bus = self.spec, self.name != "device"
        layout = BlockLayout(spec, draw, widen_later=False)
        return Gather(
            layout, spec.schema, draw, spec.device, over_the_bus=over_the_bus, plans=plans
        )

    def _host_memory(self, nbytes: int) -> Tensor:
        return pinned_bytes(nbytes, self.spec.device) if self._cuda else host_bytes(nbytes)

    def _pinned_journals(self) -> list[_PinnedJournal]:
        packer, (targets, patches, touched) = self.packer, journal_sizes(self.spec)
        parts: list[tuple[torch.dtype, tuple[int, ...]]] = [
            (torch.uint8, (packer.payload_bytes,) if packer else (targets, self.arena.shape[1])),
            (torch.int64, (targets,)),
            (torch.int64, (2 * patches,)),
            (torch.int64, (touched * TOUCH.itemsize // 8,)),
            (torch.int64, (packer.most_copies * COPY.itemsize // 8 if packer else 0,)),
        ]
        offsets, size = pack((int(np.prod(shape)) * dtype.itemsize, 128) for dtype, shape in parts)
        size = round_up(size, 128)
        count = 2 * min(max(_JOURNAL_BYTES // (2 * size), 1), _MOST_JOURNALS // 2)
        memory = self._host_memory(count * size)
        journals = []
        for start in range(0, count * size, size):
            rows, targets_view, patches_view, touched_view, table = (
                view_bytes(memory, *part, start + at)
                for part, at in zip(parts, offsets, strict=True)
            )
            journal = Journal(
                rows=packer.rows if packer else rows.numpy(),
                targets=targets_view.numpy(),
                patches=patches_view.numpy().view(PATCH),
                touched=touched_view.numpy().view(TOUCH),
                used=np.zeros(1, USED),
            )
            changes = (rows, targets_view, patches_view)
            listed = Copies(rows.numpy().reshape(-1), table.numpy().view(COPY))
            journals.append(_PinnedJournal(journal, changes, touched_view, listed, table))
        return journals
