"""`DeviceWriter`: checks the shapes and types of an `add`, and launches a kernel for the rest."""

import functools
import struct
from collections import deque
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from rlbuffers.memory.field import NUMPY_TYPES, Field
from rlbuffers.memory.graph_safety import capturing, works_on_host
from rlbuffers.memory.nest import leaf_values
from rlbuffers.memory.values import (
    checked_array,
    from_stored,
    is_foreign,
    narrowed,
    wrong_shape,
)
from rlbuffers.ops import faults
from rlbuffers.ops.launch import Launcher, programs_for
from rlbuffers.replay.adding import step as arguments
from rlbuffers.replay.adding.step import FLAG, Finals
from rlbuffers.replay.device_writer import form
from rlbuffers.replay.device_writer.values_gpu import ADDRESS_TAG
from rlbuffers.replay.device_writer.write_gpu import write_steps
from rlbuffers.replay.layout.schema import Leaf
from rlbuffers.replay.settings import Settings

_EXACT_BELOW = 2**53  # for integers as float64
_POSITION = Field((), "int64")


class Tables(NamedTuple):
    """What the write kernel works on, in the order of its parameters."""

    arena: Tensor
    mirror: Tensor  # of the index
    rings: Tensor  # [envs, words of a RING]
    newest_rows: Tensor
    outcomes: Tensor  # [envs] int32: of the steps that the index does not have yet, else 0
    sizes: Tensor  # [queues, envs] int32: the entries of each ring
    touched: Tensor  # int64 words of `tree.TOUCH`, else -1
    envs: int
    ring_rows: int


class Destination(Protocol):
    """What the writer needs of a storage. `commit` enters the steps in the index."""

    tables: Tables

    def begin_step(self) -> None: ...

    def commit(self) -> None: ...


class DeviceWriter:
    def __init__(self, settings: Settings, storage: Destination) -> None:
        self._settings, self._storage = settings, storage
        self._device = device = storage.tables.mirror.device
        self._named = form.named_arguments(settings)
        self._finals = self._named[-3 - len(settings.schema.leaves["obs"]) : -3]
        self._optional = self._named[-3:-1]  # the discount and the priority
        self._batch_shape = () if settings.num_envs is None else (settings.num_envs,)
        self._shapes = [self._batch_shape + field.shape for _, field in self._named]
        leaves = tuple(settings.schema.leaves["obs"])
        self._site = _site(tuple(self._named), leaves, settings.autoreset)
        self._fault = faults.record(self._site, device)
        self._launchers: dict[Any, tuple[Launcher, int]] = {}
        self._foreign: deque[tuple[torch.cuda.Event, list[Tensor]]] = deque()

    def __call__(
        self, step: tuple[Any, ...], info: Any, env_ids: Any, final_obs: Any, mask: Any
    ) -> None:
        """As `Writer.add`."""
        settings, device = self._settings, self._device
        envs = None if env_ids is None else self._envs(env_ids)
        batch_shape = self._batch_shape if envs is None or not self._batch_shape else (len(envs),)
        values = arguments.flat_values(settings.schema, step)
        same_step = settings.autoreset == "same_step" or final_obs is not None
        same_step |= settings.autoreset is None and arguments.has_finals(info)
        finals = None
        if same_step:
            count = batch_shape[0] if batch_shape else None
            finals = arguments.finals_in(final_obs, info, settings.schema.nests["obs"], count)
        if finals is not None and finals.dense is None:
            finals = self._made_dense(finals, batch_shape)
        if finals is not None:
            values += finals.dense or []

        shapes = self._shapes if envs is None else [batch_shape + f.shape for _, f in self._named]
        tensors, has_foreign = [], False
        for number, value in enumerate(values):
            if not (
                type(value) is Tensor
                and value.shape == shapes[number]
                and value.device == device
                and value.dtype in NUMPY_TYPES
                and value.is_contiguous()
                and not value.is_neg()
            ):
                has_foreign |= is_foreign(value)
                value = self._tensor(value, *self._named[number], batch_shape)
            tensors.append(value)
        has_discount, has_priority = "discount" in step[-1], "priority" in step[-1]
        for name, field in self._optional if has_discount or has_priority else ():
            if name in step[-1]:
                has_foreign |= is_foreign(step[-1][name])
                tensors.append(self._tensor(step[-1][name], name, field, batch_shape))
        given = None if finals is None else finals.given
        if given is not None:
            tensors.append(self._tensor(given, "the mask of final_obs", FLAG, batch_shape))
        if mask is not None:
            has_foreign |= is_foreign(mask)
            tensors.append(self._tensor(mask, "mask", FLAG, batch_shape))
        if envs is not None:
            positions = np.full(settings.envs, -1)
            positions[envs] = np.arange(len(envs))
            tensors.append(self._tensor(positions, "env_ids", _POSITION, positions.shape))
        optional = (finals is not None, has_discount, has_priority, given is not None)
        self._launch(tensors, (*optional, mask is not None, envs is not None, same_step))
        if has_foreign and device.type == "cuda" and not capturing():
            self._hold(tensors)

    def _launch(self, tensors: list[Tensor], present: tuple[bool, ...]) -> None:
        storage, addresses = self._storage, [tensor.data_ptr() for tensor in tensors]
        key = (*[t.dtype for t in tensors], present, not any([a & 3 for a in addresses]))
        launch, programs = self._launchers.get(key) or self._compile(key)
        tagged = tuple([2 * address + ADDRESS_TAG for address in addresses])
        storage.begin_step()
        launch(programs, *storage.tables, self._fault, self._site.number, tagged)
        storage.commit()

    def _compile(self, key: tuple[Any, ...]) -> tuple[Launcher, int]:
        *dtypes, present, aligned = key
        shape, args, moves = form.described(self._settings, dtypes, form.Present(*present), aligned)
        constants = {"FORM": shape, "ARGS": args, "MOVES": moves}
        launch = Launcher(write_steps, self._device, num_warps=shape.warps, **constants)
        self._launchers[key] = launch, programs_for(self._settings.envs, shape.tile)
        return self._launchers[key]

    def _envs(self, env_ids: Any) -> np.ndarray:
        works_on_host("Checking env_ids", "Pass the entries of all environments, and mask=.")
        return arguments.env_numbers(env_ids, self._settings.envs)

    def _tensor(self, value: Any, name: str, field: Field, batch_shape: tuple[int, ...]) -> Tensor:
        """Contiguous, on the GPU, and of a type that the kernel reads. No value is looked at."""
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
        """From an observation or None for each environment, as Gymnasium's own have them."""
        listed, nest = finals.listed or [], self._settings.schema.nests["obs"]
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
        for j, (name, field) in enumerate(self._finals):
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


@functools.cache
def _site(
    named: tuple[tuple[str, Field], ...], leaves: tuple[Leaf, ...], autoreset: str | None
) -> faults.Site:
    def describe(env: int, bits: int, detail: int) -> ValueError:
        at, value = f" (environment {env})", struct.unpack("d", struct.pack("q", bits))[0]
        if detail == form.NO_FINAL:
            return arguments.no_final(env)
        if detail >= form.NOT_SLIDING:
            return arguments.not_sliding(leaves[detail - form.NOT_SLIDING], at, autoreset)
        name, field = named[detail]
        try:  # the host has the words for each kind of bad value
            narrowed(np.array(value), field, name + at)
        except ValueError as error:
            return error
        return arguments.bad_number(name, at, value)

    return faults.register(lambda *fault: arguments.dropped(describe(*fault)))
