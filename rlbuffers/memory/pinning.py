"""Host memory at its exact size, ordinary or page-locked.

torch's own pinned allocator rounds up to a power of two, which can double a large buffer.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlbuffers.memory.graph_safety import capturing
from rlbuffers.ops.torch_internals import current_device

# CUDA takes a copy of up to this size out of ordinary memory at the call, without waiting for the
# GPU. So that memory needs neither pinning nor a guard against being used again.
INLINE_BYTES = 64 << 10

_CURRENT_GPU = torch.device("cuda")
_RELAXED_CAPTURE_MODE = 2
_PORTABLE_AND_MAPPED = 3  # flags of cudaHostRegister: every GPU's kernels may address the memory

# Pinned mappings that nothing uses any more, but that could not be released at that moment.
_unreleased: list[tuple[mmap.mmap, int, torch.device, int]] = []


class PinningError(RuntimeError):
    """The driver refused to page-lock memory."""


def host_bytes(nbytes: int) -> Tensor:
    """Zeroed, page-aligned uint8 memory. Pages become resident when they are first written."""
    return torch.from_numpy(np.frombuffer(_mapping(nbytes), np.uint8, nbytes))


def pinned_bytes(nbytes: int, device: torch.device) -> Tensor:
    """Zeroed, page-locked uint8 memory, released after its last view and `device`'s queued work."""
    release_dropped()
    mapping = _mapping(nbytes)
    # Without this, a fork copies every pinned page at once, or moves them from under the GPU.
    _advise(mapping, "MADV_DONTFORK")
    array = np.frombuffer(mapping, np.uint8, nbytes)
    address = array.ctypes.data
    _register(address, len(mapping), device)
    weakref.finalize(array, release_dropped, (mapping, address, device, os.getpid())).atexit = False
    return torch.from_numpy(array)


def resolve_device(device: Any) -> torch.device:
    """The CPU, or a CUDA device with its index. None means CUDA where there is one."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if not isinstance(device, (torch.device, str, int)):
        raise ValueError(f"device={device!r} names no device.")
    if (resolved := _named_device(device)) is _CURRENT_GPU:
        return _named_device(current_device())
    return resolved


@functools.cache
def _named_device(device: str | int | torch.device) -> torch.device:
    try:
        resolved = torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"device={device!r} names no device: {error}") from None
    if resolved.type != "cuda":
        return torch.device("cpu") if resolved.type == "cpu" else resolved
    if not torch.cuda.is_available():
        raise ValueError(
            f'device="{device}" was asked for, but torch finds no CUDA GPU. Use "cpu".'
        )
    if resolved.index is None:
        return _CURRENT_GPU
    if resolved.index >= torch.cuda.device_count():
        raise ValueError(f"{device} was asked for, but there are {torch.cuda.device_count()} GPUs.")
    return resolved


def _mapping(nbytes: int) -> mmap.mmap:
    mapping = mmap.mmap(-1, max(nbytes, 1), access=mmap.ACCESS_COPY)
    _advise(mapping, "MADV_HUGEPAGE")  # random rows otherwise miss the TLB at every read
    return mapping


def _advise(mapping: mmap.mmap, advice: str) -> None:
    with contextlib.suppress(AttributeError, OSError):
        mapping.madvise(getattr(mmap, advice))


def _register(address: int, nbytes: int, device: torch.device) -> None:
    # A refusal stays pending as the calling thread's last CUDA error, where it would fail the
    # next launch, and torch has no call that clears it. So another thread asks.
    runtime: Any = torch.cuda.cudart()
    outcome = []

    def register() -> None:
        torch.cuda.set_device(device)
        with _beside_captures():
            outcome.append(runtime.cudaHostRegister(address, nbytes, _PORTABLE_AND_MAPPED))

    thread = threading.Thread(target=register)
    thread.start()
    thread.join()
    if outcome != [runtime.cudaError.success]:
        cause = runtime.cudaGetErrorString(outcome[0]) if outcome else "CUDA did not start"
        raise PinningError(f"CUDA refused to pin {nbytes:,} bytes: {cause}")


def release_dropped(*dropped: tuple[mmap.mmap, int, torch.device, int]) -> None:
    _unreleased.extend(dropped)
    # After a fork the range is not ours to unmap. During a capture, waiting would spoil it.
    while _unreleased and _unreleased[-1][3] == os.getpid() and not capturing():
        _, address, device, _ = entry = _unreleased.pop()
        runtime: Any = torch.cuda.cudart()
        # This call waits for the GPU's queued work. Synchronising the device would do so too, but
        # it would spoil a capture on any other thread.
        with torch.cuda.device(device), _beside_captures():
            runtime.cudaHostUnregister(address)
        del entry  # the last reference: this unmaps


@contextlib.contextmanager
def _beside_captures() -> Iterator[None]:
    """Lets this thread pin and unpin memory while another one captures a CUDA graph."""
    exchange = ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode
    mode = ctypes.c_int(_RELAXED_CAPTURE_MODE)
    exchange(ctypes.byref(mode))
    try:
        yield
    finally:
        exchange(ctypes.byref(mode))
