"""Where a buffer's contents live, and which kernels work on them. `open_storage` chooses."""

import warnings
from typing import Any

import torch

from rlbuffers.memory.free import require_free
from rlbuffers.memory.pinning import PinningError
from rlbuffers.replay.layout.index import MAX_ROWS
from rlbuffers.replay.layout.spec import Spec
from rlbuffers.replay.storage.base import KernelError, Storage


def open_storage(name: Any, spec: Spec) -> Storage:
    from rlbuffers.replay.storage.host import HostStorage  # loads Numba

    check_storage_name(name, spec.device)
    on_gpu = spec.device.type == "cuda" and name != "host"
    _require_room(spec, on_gpu, arena_on_gpu=name == "device")
    if not on_gpu:
        return HostStorage(spec)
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


def check_storage_name(name: Any, device: torch.device) -> None:
    if name not in ("auto", "pinned", "device", "host"):
        raise ValueError(f'storage must be "auto", "pinned", "device" or "host", not {name!r}.')
    if name in ("pinned", "device") and device.type != "cuda":
        raise ValueError(
            f'storage="{name}" makes batches on a CUDA GPU, but the device is {device}. '
            f'Use storage="host" or "auto".'
        )


def _gpu_storage(spec: Spec, name: str) -> Storage:
    try:
        from rlbuffers.replay.storage.gpu import GpuStorage
    except ImportError as error:
        raise KernelError(f"Triton cannot be imported ({error}).") from error
    return GpuStorage(spec, name)


def _require_room(spec: Spec, on_gpu: bool, arena_on_gpu: bool) -> None:
    from rlbuffers.replay.storage.host import unfilled_bytes  # loads Numba

    staged_steps = 3 * spec.envs * spec.schema.stack * spec.schema.row_bytes
    host = spec.index_bytes + staged_steps + (0 if arena_on_gpu else spec.arena_bytes)
    what = f"A buffer of {spec.rows:,} rows of {spec.schema.row_bytes:,} bytes"
    remedy = 'Lower the capacity, or store less, as with store="float16" or a frame stack.'
    host += 0 if on_gpu else spec.tree_bytes
    require_free(host, torch.device("cpu"), what, remedy, promised=unfilled_bytes())
    if on_gpu:
        device = spec.index_bytes + spec.tree_bytes + (spec.arena_bytes if arena_on_gpu else 0)
        require_free(device, spec.device, what, remedy)
    if spec.rows > MAX_ROWS:
        raise ValueError(f"capacity is {spec.rows:,}, but a buffer holds {MAX_ROWS:,} at most.")
