"""`Arena`: named values of mixed types in one block of bytes."""

import copy
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from rlbuffers.memory.field import Field
from rlbuffers.memory.free import require_free
from rlbuffers.memory.layout import pack
from rlbuffers.memory.nest import Nest, checked_nest, filled, leaf_values, named_fields
from rlbuffers.memory.pinning import (
    capturing,
    held_for_graphs,
    host_bytes,
    pinned_bytes,
    resolve_device,
)
from rlbuffers.memory.values import from_stored, to_stored
from rlbuffers.ops import view_bytes
from rlbuffers.ops.debug import checked


class Arena:
    """Fields in the given order, each aligned to its type, in one zeroed block of exact size.

    `pin` page-locks the block; by default it does so where there is a GPU.
    """

    def __init__(self, fields: Mapping[str, Nest], *, pin: bool | None = None) -> None:
        if not isinstance(fields, Mapping) or not fields:
            raise ValueError(f"fields must be a dict of names to Fields, but is {fields!r}.")
        self._fields = {name: checked_nest(nest, name) for name, nest in fields.items()}
        leaves = {name: named_fields(nest, name) for name, nest in self._fields.items()}
        flat = [leaf for group in leaves.values() for leaf in group]
        for name, field in flat:
            if field.store != field.dtype or field.stack > 1:
                raise ValueError(
                    f"{name} is {field}, but store and stack are for ReplayBuffer. "
                    f"An arena keeps a value as its dtype."
                )
        offsets, nbytes = pack(
            (math.prod(field.shape) * field.dtype.itemsize, field.dtype.itemsize)
            for _, field in flat
        )
        places = iter(offsets)
        self._leaves: dict[str, list[tuple[str, Field, int]]] = {
            name: [(*leaf, next(places)) for leaf in group] for name, group in leaves.items()
        }
        require_free(nbytes, torch.device("cpu"), "This arena", "Use smaller fields.")
        pin = torch.cuda.is_available() if pin is None else pin
        if pin and not torch.cuda.is_available():
            raise ValueError("pin=True needs a CUDA GPU, and torch finds none. Leave pin out.")
        self._adopt(pinned_bytes(nbytes, resolve_device("cuda")) if pin else host_bytes(nbytes))
        self._pinned_by = os.getpid() if pin else None

    def _adopt(self, block: Tensor) -> None:
        self._block: Tensor | None = block
        self._pinned_by = None
        # For each stream that has copied from the block: an event after its latest copy.
        self._copies: dict[torch.cuda.Stream, torch.cuda.Event] = {}
        self._captured_on: set[torch.device] = set()

    @property
    def block(self) -> Tensor:
        """All bytes, as 1-D uint8."""
        if self._block is None:
            raise ValueError("This arena is closed.")
        if self._pinned_by is not None and self._pinned_by != os.getpid():
            raise RuntimeError("A fork cannot use a pinned arena. For one that it can: pin=False.")
        return self._block

    @property
    def nbytes(self) -> int:
        return self.block.numel()

    @property
    def device(self) -> torch.device:
        return self.block.device

    def keys(self) -> list[str]:
        return list(self._fields)

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __getitem__(self, name: str) -> Any:
        """A raw view. Writing to it checks nothing, and can change a copy that is still queued."""
        views = self._views(name)
        return filled(self._fields[name], iter(views))

    def __setitem__(self, name: str, value: Any) -> None:
        """Checks `value`, waits for queued copies of the block, and writes it."""
        views = self._views(name)
        parts = leaf_values(self._fields[name], value, name)
        stored = [
            from_stored(to_stored(part, field, label, field.shape), field)
            for part, (label, field, _) in zip(parts, self._leaves[name], strict=True)
        ]
        while self._copies:
            self._copies.popitem()[1].synchronize()
        for device in self._captured_on:  # a replay leaves no event to wait for
            torch.cuda.current_stream(device).synchronize()
        for view, part in zip(views, stored, strict=True):
            view.copy_(part)

    @checked("Arena.to")
    def to(self, device: Any) -> "Arena":
        """A snapshot on `device`, made with one copy. A copy to a GPU does not wait for it."""
        device = resolve_device(device)
        queued = device.type == "cuda"
        moved = copy.copy(self)
        moved._adopt(self.block.to(device, non_blocking=queued, copy=True))  # noqa: SLF001
        if queued and capturing():
            held_for_graphs.add(self)
            self._captured_on.add(device)
        elif queued and self.device.type == "cpu":
            stream = torch.cuda.current_stream(device)
            self._copies[stream] = stream.record_event()
        return moved

    def close(self) -> None:
        """Lets go of the block. An arena whose `to` was captured keeps it until this call."""
        self._block = None
        held_for_graphs.discard(self)

    def __repr__(self) -> str:
        return f"Arena({self._fields})"

    def _views(self, name: str) -> list[Tensor]:
        if name not in self._fields:
            raise KeyError(f"This arena has no field {name!r}. It has: {self.keys()}.")
        # `.data` gives each view a version counter of its own, so autograd keeps them apart.
        return [
            view_bytes(self.block, field.dtype, field.shape, offset).data
            for _, field, offset in self._leaves[name]
        ]
