"""Errors that kernels find and the host raises later, so that the good path never waits.

A record is four int64 words in pinned host memory: site, position, value and a detail of the
site's choosing. A kernel writes it over the bus (see `fault_kernels`), and the host can look at it
without touching the GPU. Only `check` is public.
"""

import ctypes
import functools
import os
import threading
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from rlbuffers.ops.eager import is_capturing
from rlbuffers.ops.torch_internals import alias_on

Describe = Callable[[int, int, int], Exception]


class Site(NamedTuple):
    """A place that can record a fault. Kernels know it by `number`, which is never 0."""

    number: int
    describe: Describe
    warn: bool


WORDS = ("site", "position", "value", "detail")


class _Fault(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in WORDS]


class _Record:
    def __init__(self, device: torch.device) -> None:
        # The second row takes what `note_if` must write somewhere when there is no fault.
        self.rows = torch.zeros(
            2, len(WORDS), dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda"
        )
        self.tensor = self.rows[0]
        self.fault = _Fault.from_address(self.tensor.data_ptr())
        self._device = device

    @functools.cached_property
    def rows_on_device(self) -> Tensor:
        """Made once, since `capture` refuses a call that uses other memory each time."""
        return alias_on(self._device, self.rows)


class _Records(NamedTuple):
    """Those of one device. There are two, so that a warning cannot hide an error."""

    warning: _Record
    error: _Record


# Neither is ever dropped: a captured graph holds site numbers and record addresses.
_sites: list[Site] = []
_records: dict[torch.device, _Records] = {}
_lock = threading.RLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_records.clear)  # a child cannot read pinned memory


def register(describe: Describe, *, warn: bool = False) -> Site:
    """A new site. `describe(position, value, detail)` makes the exception for what it records."""
    with _lock:
        _sites.append(Site(len(_sites) + 1, describe, warn))
        return _sites[-1]


_deferred: list[Exception] = []
_DEFERRED = register(lambda *_: _deferred[0])


def record(site: Site, device: torch.device) -> Tensor:
    """The record to hand to a kernel of this site. `device` is that of the kernel's tensors."""
    return _record(site, device).tensor


def note(site: Site, position: int, value: int, detail: int) -> None:
    """Records a fault from the host, unless an earlier one is still held."""
    with _lock:
        fault = _record(site, torch.device("cpu")).fault
        if not fault.site:
            fault.position, fault.value, fault.detail = position, value, detail
            fault.site = site.number


def defer(error: Exception) -> None:
    """`note` for an error that the host has in hand."""
    with _lock:
        if not _record(_DEFERRED, torch.device("cpu")).fault.site:
            _deferred[:] = [error]
            note(_DEFERRED, 0, 0, 0)


def note_if(found: Tensor, site: Site, position: Tensor, value: Tensor, detail: int) -> None:
    """`note` in torch's ops, which a CUDA graph can record. Each tensor has the shape [1]."""
    rows = _record(site, found.device).rows_on_device
    number, details = torch.full_like(value, site.number), torch.full_like(value, detail)
    # Writing the old words back instead could erase a fault that another stream has just noted.
    row = (~found | (rows[0, 0] != 0)).long()
    rows.index_copy_(0, row, torch.stack([number, position, value, details], 1))


def deliver(site: Site, position: int, value: int, detail: int) -> None:
    """Raises a fault now, or warns of it."""
    error = site.describe(position, value, detail)
    if not site.warn:
        raise error
    warnings.warn(str(error), RuntimeWarning, stacklevel=2)


def poll(device: torch.device) -> None:
    """Raises a fault that has already arrived from `device`. Waits only if there is one."""
    held = _records.get(device)
    if held and (held.warning.fault.site or held.error.fault.site) and not is_capturing(device):
        _drain(device)


def check() -> None:
    """Waits for the GPU, then raises the first fault recorded since the last one was raised.

    A fault is a bad index, or any other bad value that a kernel of this package has skipped.
    Raising it clears the record, and the CUDA context stays usable.
    """
    for device in list(_records):
        if is_capturing(device):
            raise RuntimeError(
                "check() waits for the GPU, so it cannot be captured. Call it after the replay."
            )
        _drain(device)


def _record(site: Site, device: torch.device) -> _Record:
    held = _records.get(device)
    if held is None:
        held = _records.setdefault(device, _Records(_Record(device), _Record(device)))
    return held.warning if site.warn else held.error


def _drain(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)  # the site is written first; the rest may be on its way
    for held in _records[device]:
        with _lock:
            fault = _Fault.from_buffer_copy(held.fault)
            if fault.site:
                held.fault.site = 0
        if fault.site:
            deliver(_sites[fault.site - 1], fault.position, fault.value, fault.detail)
