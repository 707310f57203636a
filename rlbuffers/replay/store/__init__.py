"""A buffer's contents: a `Storage` is `Rows`, a `Codec` and an `Engine`. `open_storage` chooses."""

import collections
import os
import warnings
from typing import Any

import torch

from rlbuffers.checks import stacklevel_of_user
from rlbuffers.memory.free import require_free
from rlbuffers.memory.pinning import PinningError
from rlbuffers.ops.faults import Faults
from rlbuffers.replay.layout.index import MAX_ROWS
from rlbuffers.replay.store.codec import Codec
from rlbuffers.replay.store.cpu import CpuEngine, unfilled_bytes
from rlbuffers.replay.store.disk import DiskRows
from rlbuffers.replay.store.engine import KernelError
from rlbuffers.replay.store.rows import DeviceRows, PinnedRows, Rows
from rlbuffers.replay.store.storage import Storage

_CPU = torch.device("cpu")


def open_storage(name: Any, codec: Codec, directory: Any, faults: Faults) -> Storage:
    """`name` is the buffer's argument `storage`."""
    device = codec.spec.device
    check_storage(name, device, directory)
    if name == "disk":
        return on_cpu(DiskRows(directory), codec, faults)
    if name == "host" or device.type != "cuda":
        return on_cpu(Rows(), codec, faults)
    try:
        return on_gpu(DeviceRows(device) if name == "device" else PinnedRows(device), codec, faults)
    except (PinningError, KernelError) as error:
        if name != "auto":
            raise RuntimeError(f'storage="{name}" cannot be used: {error}') from error
        warnings.warn(
            f'Using storage="host", which is slower and cannot be captured, because: {error}',
            RuntimeWarning,
            stacklevel=stacklevel_of_user(),
        )
    return on_cpu(Rows(), codec, faults)


def on_cpu(rows: Rows, codec: Codec, faults: Faults) -> Storage:
    _require_room(rows, codec, {_CPU: codec.spec.tree_bytes})
    return Storage(rows, codec, CpuEngine(rows, codec, faults))


def on_gpu(rows: Rows, codec: Codec, faults: Faults) -> Storage:
    spec = codec.spec
    _require_room(rows, codec, {spec.device: spec.index_bytes + spec.tree_bytes})
    try:
        from rlbuffers.replay.store.gpu import GpuEngine
    except ImportError as error:
        raise KernelError(f"Triton cannot be imported ({error}).") from error
    return Storage(rows, codec, GpuEngine(rows, codec, faults))


def check_storage(name: Any, device: torch.device, directory: Any = None) -> None:
    if name not in ("auto", "pinned", "device", "host", "disk"):
        raise ValueError(
            f'storage must be "auto", "pinned", "device", "host" or "disk", not {name!r}.'
        )
    if name in ("pinned", "device") and device.type != "cuda":
        raise ValueError(
            f'storage="{name}" makes batches on a CUDA GPU, but the device is {device}. '
            f'Use storage="host" or "auto".'
        )
    if name == "disk" and not (isinstance(directory, str | os.PathLike) and os.fspath(directory)):
        raise ValueError(
            f'storage="disk" needs a directory on a disk, but it is {directory!r}. There is no '
            f"default, since the temporary folder is often memory."
        )
    if name != "disk" and directory is not None:
        raise ValueError(f'directory is for storage="disk", so with "{name}" it must be None.')


def _require_room(rows: Rows, codec: Codec, engine_needs: dict[torch.device, int]) -> None:
    """A disk is asked only when its file is made."""
    spec = codec.spec
    staged_steps = 3 * spec.envs * spec.schema.stack * spec.schema.row_bytes
    needs = collections.Counter({_CPU: spec.index_bytes + staged_steps + codec.table_bytes})
    needs.update(engine_needs)
    if rows.place is not None:
        needs[rows.place] += spec.rows * codec.format.row_bytes
    what = f"A buffer of {spec.rows:,} rows of {spec.schema.row_bytes:,} bytes"
    remedy = (
        'Lower the capacity, or store less, as with store="float16", a frame stack or compress.'
    )
    for device, nbytes in needs.items():
        require_free(nbytes, device, what, remedy, unfilled_bytes() if device == _CPU else 0)
    if spec.rows > MAX_ROWS:
        raise ValueError(f"capacity is {spec.rows:,}, but a buffer holds {MAX_ROWS:,} at most.")
    if rows.place is not None:
        codec.warn_of_room(what, needs[rows.place], rows.place)
