"""Where a buffer's contents live, and which kernels work on them. `open_storage` chooses."""

import os
import warnings
from typing import Any

import torch

from rlbuffers.memory.free import free_bytes, readable, require_free
from rlbuffers.memory.pinning import PinningError
from rlbuffers.replay.layout.index import MAX_ROWS
from rlbuffers.replay.layout.spec import Spec
from rlbuffers.replay.storage.base import KernelError, Storage

_CPU = torch.device("cpu")


def open_storage(name: Any, spec: Spec, directory: Any = None) -> Storage:
    from rlbuffers.replay.storage.disk import DiskStorage  # loads Numba
    from rlbuffers.replay.storage.host import HostStorage

    if spec.writer == "device" and spec.device.type != "cuda" and name in ("pinned", "device"):
        name = "host"  # a program for a GPU simulator also runs without a GPU
    check_storage(name, spec.device, directory)
    if spec.writer == "device" and spec.device.type == "cuda" and name in ("host", "disk"):
        raise ValueError(f'writer="device" writes to "device" or "pinned" storage, not "{name}".')
    on_gpu = spec.device.type == "cuda" and name not in ("host", "disk")
    rows_on = {"device": spec.device, "disk": None}.get(name, _CPU)
    _require_room(spec, on_gpu, rows_on)
    if not on_gpu:
        return DiskStorage(spec, directory) if name == "disk" else HostStorage(spec)
    try:
        return _gpu_storage(spec, "pinned" if name == "auto" else name)
    except (PinningError, KernelError) as error:
        if name != "auto":
            raise RuntimeError(f'storage="{name}" cannot be used: {error}') from error
        warnings.warn(
            f'Using storage="host", which is slower and cannot be captured, because: {error}',
            RuntimeWarning,
            stacklevel=3,
        )
    return HostStorage(spec)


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


def _gpu_storage(spec: Spec, name: str) -> Storage:
    try:
        from rlbuffers.replay.storage.gpu import GpuStorage
        from rlbuffers.replay.storage.gpu_written import GpuWrittenStorage
    except ImportError as error:
        raise KernelError(f"Triton cannot be imported ({error}).") from error
    return (GpuWrittenStorage if spec.writer == "device" else GpuStorage)(spec, name)


def _require_room(spec: Spec, on_gpu: bool, rows_on: torch.device | None) -> None:
    """`rows_on` is None for a disk, which is asked when its file is made."""
    from rlbuffers.replay.packing.packer import PackedSizes  # loads Numba
    from rlbuffers.replay.storage.host import unfilled_bytes

    packed = PackedSizes(spec) if spec.schema.packed else None
    staged_steps = 3 * spec.envs * spec.schema.stack * spec.schema.row_bytes
    needs = {_CPU: spec.index_bytes + staged_steps + (packed.tables if packed else 0)}
    if on_gpu:
        needs[spec.device] = spec.index_bytes + spec.tree_bytes
        needs[spec.device] += staged_steps // 3 if spec.writer == "device" else 0
    else:
        needs[_CPU] += spec.tree_bytes
    if rows_on is not None:
        needs[rows_on] += spec.arena_bytes
    what = f"A buffer of {spec.rows:,} rows of {spec.schema.row_bytes:,} bytes"
    remedy = (
        'Lower the capacity, or store less, as with store="float16", a frame stack or compress.'
    )
    for device, nbytes in needs.items():
        require_free(nbytes, device, what, remedy, unfilled_bytes() if device == _CPU else 0)
    if spec.rows > MAX_ROWS:
        raise ValueError(f"capacity is {spec.rows:,}, but a buffer holds {MAX_ROWS:,} at most.")
    if packed and rows_on is not None and (free := free_bytes(rows_on)) is not None:
        most = needs[rows_on] + spec.rows * packed.records
        if most > free:
            warnings.warn(
                f"{what} would take {readable(most)} if its frames did not compress, and "
                f"{readable(free)} is free. Frames of games usually take a tenth. If memory runs "
                f"out, add() raises MemoryError.",
                RuntimeWarning,
                stacklevel=4,
            )
