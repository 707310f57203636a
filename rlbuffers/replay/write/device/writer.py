"""`DeviceWriter`: checks the shapes and types of an `add`, and launches kernels for the rest.

The index on the GPU is then the master, and the host's a cache. Replays add steps without any
Python running, so the host never knows that its copy is current. It compares the rings' counters,
which every step changes, and fetches the rest if they differ.
"""

import contextlib
import functools
import struct
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlbuffers.memory.field import NUMPY_TYPES, Field
from rlbuffers.memory.graph_safety import capturing, works_on_host
from rlbuffers.memory.nest import leaf_values
from rlbuffers.memory.values import checked_array, from_stored, is_foreign, narrowed, wrong_shape
from rlbuffers.ops import faults
from rlbuffers.ops.launch import Launcher, programs_for
from rlbuffers.replay.layout.chunk import Chunk
from rlbuffers.replay.layout.index import RING
from rlbuffers.replay.layout.tree import TOUCH
from rlbuffers.replay.settings import Settings
from rlbuffers.replay.store.gpu import GpuEngine
from rlbuffers.replay.store.storage import Storage
from rlbuffers.replay.write.device.apply_gpu import apply_outcomes, sum_episodes
from rlbuffers.replay.write.device.constants import constants_for
from rlbuffers.replay.write.device.judge_gpu import judge_steps
from rlbuffers.replay.write.device.values_gpu import ADDRESS_TAG
from rlbuffers.replay.write.host import DeferringWriter
from rlbuffers.replay.write.step import (
    FLAG,
    NUMBER,
    Argument,
    Arguments,
    Finals,
    Step,
    dropped,
    env_numbers,
    finals_in,
    resets_within,
)

_EXACT_BELOW = 2**53  # for integers as float64
_TILE = 64  # rings of a program. Their words lie far apart, so many small programs are fastest


class _Tables(NamedTuple):
    """What `judge_steps` works on, in the order of its parameters."""

    arena: Tensor
    words: Tensor  # of the index
    rings: Tensor  # [envs, words of a RING]
    newest_rows: Tensor
    outcomes: Tensor  # [envs] int32: of the steps that the index does not have yet, else 0
    sizes: Tensor  # [queues, envs] int32: the entries of each ring
    touched: Tensor  # int64 words of `tree.TOUCH`, else -1
    envs: int
    ring_rows: int


class DeviceWriter(DeferringWriter):
    """The GPU writes the steps of `add`. For all other changes, the host borrows the index."""

    index_is_current = False
    _engine: GpuEngine

    def __init__(self, settings: Settings, storage: Storage) -> None:
        super().__init__(settings, storage)
        spec, engine = storage.spec, self._engine
        self._device = device = spec.device
        zeros = functools.partial(torch.zeros, device=device)
        touches = spec.envs * (spec.schema.stack + 2)
        self._on_device = _Tables(
            arena=engine.arena,
            words=engine.words,
            rings=zeros(spec.envs, RING.itemsize // 8, dtype=torch.int64),
            newest_rows=zeros(storage.newest_rows.shape, dtype=torch.uint8),
            outcomes=zeros(spec.envs, dtype=torch.int32),
            sizes=zeros(spec.queues, spec.envs, dtype=torch.int32),
            touched=torch.full((touches, TOUCH.itemsize // 8), -1, device=device),
            envs=spec.envs,
            ring_rows=spec.ring_rows,
        )
        engine.kept_for_graphs.append(self._on_device)
        self._apply_outcomes = Launcher(
            apply_outcomes,
            device,
            STACK=spec.schema.stack,
            PRIORITIZED=spec.prioritized,
            BY_EPISODE=spec.queues > 1,
            TILE=_TILE,
        )
        self._sum_episodes = Launcher(sum_episodes, device, TILE=_TILE)
        self._judges: dict[Any, tuple[Launcher, int]] = {}  # each with its number of programs
        self._batch_shape = () if settings.num_envs is None else (settings.num_envs,)
        self._shapes = self._shapes_for(self._batch_shape)
        self._site = _site(self._arguments, settings.autoreset)
        self._report = engine.faults.report_for(self._site, device)
        self._foreign: deque[tuple[torch.cuda.Event, list[Tensor]]] = deque()

    def add(self, step: Step) -> None:
        try:
            self._poll()
        finally:  # an earlier call's error costs this one nothing
            self._add(self._with_arrays(step))
            if self._by_agent is not None:
                self._by_agent.note_added()

    def _add(self, step: Step) -> None:
        arguments, device = self._arguments, self._device
        batch_shape, shapes, envs = self._batch_shape, self._shapes, None
        if step.env_ids is not None:
            works_on_host("Checking env_ids", "Pass the entries of all environments, and mask=.")
            envs = env_numbers(step.env_ids, self.settings.envs)
            batch_shape = (len(envs),) if batch_shape else ()
            shapes = self._shapes_for(batch_shape)
        given = list(zip(arguments.required, arguments.required_values(step), strict=True))
        if resets := resets_within(step, self.settings.autoreset):
            given += self._final_values(step, batch_shape)
        if step.discount is not None or step.priority is not None:
            given += arguments.optional_values(step)
        if step.mask is not None:
            given.append((arguments.all[NUMBER.mask], step.mask))

        tensors, has_foreign = {}, False
        for (number, name, field), value in given:
            if not (
                type(value) is Tensor
                and value.shape == shapes[number]
                and value.device == device
                and value.dtype in NUMPY_TYPES
                and value.is_contiguous()
                and not value.is_neg()
            ):
                has_foreign |= is_foreign(value)
                value = self._tensor(value, name, field, batch_shape)
            tensors[number] = value
        if envs is not None:
            positions = np.full(self.settings.envs, -1)
            positions[envs] = np.arange(len(envs))
            tensors[NUMBER.positions] = torch.from_numpy(positions).to(device)
        self._launch(tensors, resets)
        if has_foreign and device.type == "cuda" and not capturing():
            self._hold(list(tensors.values()))

    def _launch(self, tensors: dict[int, Tensor], resets: bool) -> None:
        """`tensors` has the given arguments by number."""
        addresses = [tensor.data_ptr() for tensor in tensors.values()]
        aligned = not any([address & 3 for address in addresses])
        key = (*tensors, *[tensor.dtype for tensor in tensors.values()], resets, aligned)
        if (judge := self._judges.get(key)) is None:
            judge = self._judges[key] = self._judge_for(tensors, resets, aligned)
        launch, programs = judge
        tagged = tuple([2 * address + ADDRESS_TAG for address in addresses])
        self._engine.tell_graphs()
        self._engine.pending = self._apply
        site = self._site.number
        launch(programs, *self._on_device, self._report, site, tagged, reads=tensors.values())
        self._engine.commit()

    def _judge_for(
        self, tensors: dict[int, Tensor], resets: bool, aligned: bool
    ) -> tuple[Launcher, int]:
        dtypes = {number: tensor.dtype for number, tensor in tensors.items()}
        options, arrays, parts = constants_for(
            self.settings, self._arguments, dtypes, resets, aligned
        )
        constants = {"OPTIONS": options, "ARRAYS": arrays, "PARTS": parts}
        launch = Launcher(judge_steps, self._device, num_warps=options.warps, **constants)
        return launch, programs_for(self.settings.envs, options.tile)

    def _apply(self) -> None:
        _, index, rings, _, outcomes, sizes, touched, envs, ring_rows = self._on_device
        programs = programs_for(envs, _TILE)
        self._apply_outcomes(programs, index, rings, outcomes, sizes, touched, envs, ring_rows)
        if len(self.storage.index.queues) > 1:
            self._sum_episodes(programs, index, sizes, envs)
        if self._engine.priorities:
            self._engine.priorities.reset(touched, len(touched))
            touched.fill_(-1)

    def _shapes_for(self, batch_shape: tuple[int, ...]) -> list[tuple[int, ...]]:
        return [batch_shape + argument.field.shape for argument in self._arguments.all]

    def _final_values(self, step: Step, batch_shape: tuple[int, ...]) -> list[tuple[Argument, Any]]:
        count = batch_shape[0] if batch_shape else None
        finals = finals_in(step, self.settings.schema.nests["obs"], count)
        if finals is not None and finals.dense is None:
            finals = self._made_dense(finals, batch_shape)
        if finals is None:
            return []
        values = list(zip(self._arguments.final_obs, finals.dense or [], strict=True))
        if finals.given is not None:
            has_final = self._arguments.all[NUMBER.has_final]
            values.append((has_final._replace(name="the mask of final_obs"), finals.given))
        return values

    def _tensor(self, value: Any, name: str, field: Field, batch_shape: tuple[int, ...]) -> Tensor:
        """The value, contiguous on the GPU, in a type that the kernel reads. It is not checked."""
        shape, envs = batch_shape + field.shape, np.empty(0) if batch_shape else None
        if is_foreign(value):
            value = torch.from_dlpack(value)
        if isinstance(value, Tensor) and (value.device == self._device or not value.is_cpu):
            if value.device != self._device:
                raise ValueError(f"{name} is on {value.device}, but the buffer on {self._device}.")
            if value.shape != shape:
                raise wrong_shape(name, value.shape, field, shape, envs)
            if value.dtype in (torch.uint16, torch.uint32):
                value = value.long()
            if value.dtype in NUMPY_TYPES:
                return value.detach().resolve_neg().contiguous()
        works_on_host(f"Sending {name} to the GPU", "Pass a CUDA tensor.")
        array = checked_array(value, field, name, shape, envs)
        if array.dtype not in NUMPY_TYPES.values() and not (abs(array) >= _EXACT_BELOW).any():
            array = array.astype(np.float64)
        if array.dtype not in NUMPY_TYPES.values():  # huge integers, which the host must narrow
            return from_stored(narrowed(array, field, name), field).to(self._device)
        return torch.from_numpy(np.array(array, order="C")).to(self._device)

    def _made_dense(self, finals: Finals, batch_shape: tuple[int, ...]) -> Finals | None:
        """Makes arrays of an observation or None for each environment, as Gymnasium gives."""
        listed, nest = finals.listed or [], self.settings.schema.nests["obs"]
        given = np.array([each is not None for each in listed], bool)
        if finals.given is not None:
            given &= checked_array(finals.given, FLAG, finals.name, given.shape) != 0
        if not given.any():
            return None
        entries = [
            leaf_values(nest, listed[i], finals.name) for i in np.flatnonzero(given).tolist()
        ]
        if not batch_shape:
            return Finals(finals.name, dense=entries[0])
        ranks, dense = (given.cumsum() - 1).clip(0).tolist(), []
        for j, (_, name, field) in enumerate(self._arguments.final_obs):
            parts = [self._tensor(entry[j], name, field, ()) for entry in entries]
            if len({part.dtype for part in parts}) > 1:  # torch would round them to a narrow float
                wide = torch.float64 if any(p.is_floating_point() for p in parts) else torch.int64
                parts = [part.to(wide) for part in parts]
            dense.append(torch.stack(parts)[ranks])
        return Finals(finals.name, dense=dense, given=given)

    def _hold(self, tensors: list[Tensor]) -> None:
        """Another library would give their memory to its own stream before our kernel has run."""
        while self._foreign and self._foreign[0][0].query():
            self._foreign.popleft()
        self._foreign.append((torch.cuda.current_stream(self._device).record_event(), tensors))

    # The host's copy of the index

    def extend(self, chunk: Chunk, envs: np.ndarray) -> int:
        with self.long_change():
            return super().extend(chunk, envs)

    def end_episodes(self, envs: np.ndarray) -> None:
        with self.long_change():
            super().end_episodes(envs)

    @contextlib.contextmanager
    def long_change(self) -> Iterator[None]:
        with super().long_change():
            self.fetch_index()
            try:
                yield
            finally:
                self.send_rings()

    def rings(self) -> np.ndarray:
        works_on_host("Reading the buffer's index", "Do so outside the graph.")
        return self._on_device.rings.to("cpu", copy=True).numpy().view(RING)[:, 0]

    def size(self) -> int:
        rings = self.rings()
        return int((rings["added"] - rings["evicted"]).sum())

    def holds(self, keys: np.ndarray) -> np.ndarray:
        return self.storage.holds(torch.from_numpy(keys)).numpy(force=True)

    def fetch_index(self) -> None:
        storage = self.storage
        if not np.array_equal(rings := self.rings(), storage.index.rings):
            torch.from_numpy(storage.index.words).copy_(self._on_device.words)
            torch.from_numpy(storage.newest_rows).copy_(self._on_device.newest_rows)
            storage.index.rings[:] = rings  # last, so that an interrupted fetch is made again

    def send_rings(self) -> None:
        index, tables = self.storage.index, self._on_device
        tables.rings.copy_(torch.from_numpy(index.rings.view(np.int64).reshape(index.envs, -1)))
        tables.newest_rows.copy_(torch.from_numpy(self.storage.newest_rows))
        sizes = np.stack([queue.added - queue.evicted for queue in index.queues])
        tables.sizes.copy_(torch.from_numpy(sizes))


_sites: dict[Any, faults.Site] = {}  # buffers with equal arguments share one, since none is dropped


def _site(arguments: Arguments, autoreset: str | None) -> faults.Site:
    def describe(env: int, bits: int, fault: int) -> ValueError:
        value = struct.unpack("d", struct.pack("q", bits))[0]
        return dropped(arguments.error(fault, env, f" (environment {env})", value, autoreset))

    if (key := (*arguments.all, autoreset)) not in _sites:
        _sites[key] = faults.register(describe)
    return _sites[key]
