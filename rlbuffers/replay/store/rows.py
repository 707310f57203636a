"""`Rows`: the memory in which a storage keeps its arena, and whatever its codec keeps beside it."""

import numpy as np
import torch
from torch import Tensor

from rlbuffers.memory.free import free_bytes, readable
from rlbuffers.memory.pinning import PinningError, host_bytes, pinned_bytes
from rlbuffers.replay.store.journal import Copies, make_copies

_CPU = torch.device("cpu")

# The system kills a process that takes the last of its memory, and saving needs some on a GPU too.
_SPARE_BYTES = 128 << 20


class Rows:
    """Rows in ordinary memory. The other kinds differ from this one."""

    name = "host"
    place: torch.device | None = _CPU  # whose memory they take
    directory: str | None = None  # of their files
    growth = 1 / 128  # by which share `grow` is best asked to add to what there is
    is_slow_to_read = False  # so that it pays to call `prefetch` first
    is_written_in_place = True  # a CPU kernel may write to it at any time

    def allocate(self, nbytes: int) -> Tensor:
        """Zeros, which never move."""
        return host_bytes(nbytes)

    def grow(self, nbytes: int) -> Tensor:
        """`allocate` for a buffer in use. Without room, it raises `MemoryError` or `OSError`."""
        assert self.place is not None
        if (free := free_bytes(self.place)) is not None and nbytes + _SPARE_BYTES > free:
            cause = f"only {readable(free)} is free"
        else:
            try:
                return self.allocate(nbytes)
            except (OSError, PinningError, torch.OutOfMemoryError) as error:
                cause = f"the request failed ({error})"
        where = "host memory" if self.place == _CPU else f"memory on {self.place}"
        raise MemoryError(
            f"The buffer's compressed frames need {readable(nbytes)} more of {where}, but {cause}. "
            f"Lower the capacity, or keep the rows on a disk."
        )

    def nearest(self) -> "Rows":
        """The memory that the engine's kernels read fastest."""
        return self

    def address_of(self, memory: Tensor) -> int:
        """The address of allocated memory, as the engine's kernels see it."""
        return memory.data_ptr()

    def prefetch(self, addresses: np.ndarray, nbytes: int) -> None:
        """Starts to read `nbytes` from each address, and does not wait."""

    # The CPU engine writes through these. The GPU engine has kernels for it.

    def put(self, arena: Tensor, rows: np.ndarray, offset: int, values: np.ndarray) -> None:
        """arena[rows[i], offset : offset + bytes] = values[i], where `values` is [n, bytes]."""
        arena.numpy()[rows, offset : offset + values.shape[1]] = values

    def make_copies(self, copies: Copies, count: int) -> None:
        make_copies(copies.payload, copies.table, count)


class DeviceRows(Rows):
    name = "device"

    def __init__(self, device: torch.device) -> None:
        self.place = device

    def allocate(self, nbytes: int) -> Tensor:
        return torch.zeros(nbytes, dtype=torch.uint8, device=self.place)


class PinnedRows(Rows):
    """Host memory that a GPU reads over the bus. Under Triton's interpreter, it is ordinary."""

    name = "pinned"

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def allocate(self, nbytes: int) -> Tensor:
        return host_bytes(nbytes) if self._device == _CPU else pinned_bytes(nbytes, self._device)

    def nearest(self) -> Rows:
        return DeviceRows(self._device)

    def address_of(self, memory: Tensor) -> int:
        from rlbuffers.replay.store.journal_gpu import address_on  # loads Triton

        return address_on(self._device, memory)
