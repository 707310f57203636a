"""`Arena`: named values of mixed types in one block of bytes."""

import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlbuffers.memory.field import NUMPY_TYPES, Field
from rlbuffers.memory.free import require_free
from rlbuffers.memory.graph_safety import (
    capturing,
    held_for_graphs,
    reads_memory_of,
    this_thread,
    works_on_host,
)
from rlbuffers.memory.layout import Place, pack, round_up, views_at
from rlbuffers.memory.nest import Nest, checked_nest, filled, leaf_values, named_fields
from rlbuffers.memory.pinning import INLINE_BYTES, host_bytes, pinned_bytes, resolve_device
from rlbuffers.memory.values import from_stored, to_stored
from rlbuffers.ops.debug import checked

_WIDEST = 8  # bytes of a field's type
_SHARED = frozenset(NUMPY_TYPES.values())


class _Layout:
    """What an arena shares with its snapshots."""

    def __init__(self, fields: Mapping[str, Nest]) -> None:
        if not isinstance(fields, Mapping) or not fields:
            raise ValueError(f"fields must be a dict of names to Fields, but is {fields!r}.")
        self.nests = {name: checked_nest(nest, name) for name, nest in fields.items()}
        self.leaves = {name: named_fields(nest, name) for name, nest in self.nests.items()}
        flat = [leaf for group in self.leaves.values() for leaf in group]
        for name, field in flat:
            if field.store != field.dtype or field.stack > 1 or field.compress or field.finite:
                raise ValueError(
                    f"{name} is {field}, but store, stack and compress are for ReplayBuffer, and "
                    f"so is finite. An arena keeps a value as its dtype."
                )
        offsets, self.nbytes = pack(
            (math.prod(field.shape) * field.dtype.itemsize, field.dtype.itemsize)
            for _, field in flat
        )
        self.padded_bytes = round_up(max(self.nbytes, 1), _WIDEST)
        following = iter(offsets)
        self.places = {
            name: [Place.contiguous(f.dtype, f.shape, next(following)) for _, f in group]
            for name, group in self.leaves.items()
        }


class Arena:
    """Fields in the given order, each aligned to its type, in one zeroed block of exact size.

    `pin` page-locks the block; by default it does so where there is a GPU.
    """

    # For a small pinned block: its array, and ordinary memory as an array and as a tensor.
    _inline: tuple[np.ndarray, np.ndarray, Tensor] | None

    def __init__(self, fields: Mapping[str, Nest], *, pin: bool | None = None) -> None:
        layout = _Layout(fields)
        size = layout.padded_bytes
        require_free(size, torch.device("cpu"), "This arena", "Use smaller fields.")
        pin = torch.cuda.is_available() if pin is None else pin
        if pin and not torch.cuda.is_available():
            raise ValueError("pin=True needs a CUDA GPU, and torch finds none. Leave pin out.")
        with torch.inference_mode(False):
            block = pinned_bytes(size, resolve_device("cuda")) if pin else host_bytes(size)
        self._adopt(layout, block)
        self._pinned_by = os.getpid() if pin else None
        if pin and size <= INLINE_BYTES:
            ordinary = np.empty(size, np.uint8)
            self._inline = block.numpy(), ordinary, torch.from_numpy(ordinary)

    def _adopt(self, layout: _Layout, padded: Tensor) -> None:
        self._layout = layout
        self._typed = {torch.uint8: padded}  # empty once the arena is closed
        self._targets: dict[str, list[Tensor]] = {}  # the views that assignments write to
        self._pinned_by = None
        self._inline = None
        # For each stream that has copied from the block: an event after its latest copy.
        self._copies: dict[torch.cuda.Stream, torch.cuda.Event] = {}
        self._captured_on: set[torch.device] = set()

    @property
    def block(self) -> Tensor:
        """All bytes, as 1-D uint8."""
        return self._padded()[: self._layout.nbytes]

    @property
    def nbytes(self) -> int:
        return self.block.numel()

    @property
    def device(self) -> torch.device:
        return self._padded().device

    def keys(self) -> list[str]:
        return list(self._layout.nests)

    def __iter__(self) -> Iterator[str]:
        return iter(self._layout.nests)

    def __getitem__(self, name: str) -> Any:
        """A raw view. Writing to it checks nothing, and can change a copy that is still queued."""
        views, nest = self._views(name), self._layout.nests[name]
        return views[0] if type(nest) is Field else filled(nest, iter(views))

    def __setitem__(self, name: str, value: Any) -> None:
        """Checks `value`, waits for queued copies of the block, and writes it."""
        if (targets := self._targets.get(name)) is None:
            targets = self._targets[name] = self._views(name)
        elif self._pinned_by:
            self._padded()
        if this_thread.tracer:
            works_on_host("Assigning to an Arena", "Assign before the call.")
        nest, leaves = self._layout.nests[name], self._layout.leaves[name]
        if type(nest) is Field:  # as the other branch, in half the time
            source = _checked(value, name, nest)
            if self._copies or self._captured_on:
                self._wait_for_copies()
            targets[0].copy_(source)
            return
        parts = zip(leaf_values(nest, value, name), leaves, strict=True)
        sources = [_checked(part, *leaf).clone() for part, leaf in parts]  # they may be our views
        self._wait_for_copies()
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)

    @checked("Arena.to")
    def to(self, device: Any) -> "Arena":
        """A snapshot on `device`, made with one copy. A copy to a GPU does not wait for it."""
        device, block = resolve_device(device), self._padded()
        queued = device.type == "cuda"
        if this_thread.tracer or (queued and capturing()):
            reads_memory_of(self)
            self._captured_on |= {device} if queued else set()
            block = block.to(device, non_blocking=queued, copy=True)
        elif not (queued and self._pinned_by):
            block = block.to(device, non_blocking=queued, copy=True)
        elif self._inline:  # quicker than an event and its wait
            pinned, ordinary, block = self._inline
            ordinary[:] = pinned
            block = block.to(device, None, True)
        else:
            block, stream = block.to(device, None, True), torch.cuda.current_stream(device)
            self._copies[stream] = stream.record_event()
        moved = object.__new__(type(self))
        moved.__dict__.update(self.__dict__)
        moved._adopt(self._layout, block)
        return moved

    def close(self) -> None:
        """Lets go of the block. An arena in one of torch's own graphs keeps it until this call."""
        self._typed, self._targets, self._inline = {}, {}, None
        held_for_graphs.discard(self)

    def __repr__(self) -> str:
        return f"Arena({self._layout.nests})"

    def __getstate__(self) -> dict[str, Any]:
        return {"_fields": self._layout.nests, "_block": self.block if self._typed else None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        layout, block = _Layout(state["_fields"]), state["_block"]
        whole = torch.zeros(0, dtype=torch.uint8) if block is None else block
        if len(whole) != layout.padded_bytes:
            whole = torch.cat([whole, whole.new_zeros(layout.padded_bytes - len(whole))])
        self._adopt(layout, whole)
        if block is None:
            self.close()

    def __copy__(self) -> "Arena":
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin

    def _padded(self) -> Tensor:
        """The block, with the few bytes after it that let it be viewed as any type."""
        if not self._typed:
            raise ValueError("This arena is closed.")
        if self._pinned_by and self._pinned_by != os.getpid():
            raise RuntimeError("A fork cannot use a pinned arena. For one that it can: pin=False.")
        return self._typed[torch.uint8]

    def _views(self, name: str) -> list[Tensor]:
        if (places := self._layout.places.get(name)) is None:
            raise KeyError(f"This arena has no field {name!r}. It has: {self.keys()}.")
        if self._pinned_by or not self._typed:
            self._padded()  # raises if it may not be used
        return views_at(places, self._typed)

    def _wait_for_copies(self) -> None:
        while self._copies:
            self._copies.popitem()[1].synchronize()
        for device in self._captured_on:  # a replay leaves no event to wait for
            torch.cuda.current_stream(device).synchronize()


def _checked(value: Any, name: str, field: Field) -> Tensor:
    """`value` as a tensor that the field can hold."""
    if type(value) is np.ndarray and value.flags.carray and value.dtype in _SHARED:
        value = torch.from_numpy(value)
    fits = type(value) is Tensor and value.dtype is field.dtype and value.shape == field.shape
    if fits and not value.requires_grad and value.is_contiguous():
        return value
    return from_stored(to_stored(value, field, name, field.shape), field)
