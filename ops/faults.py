"""Errors that kernels find and the host raises later, so that the good path never waits.

A kernel writes its report over the bus (see `fault_kernels`), as four int64 words in pinned host
memory: site, position, value and a detail of the site's choosing. The host can look at them without
touching the GPU. The layers share one `Faults`, and each buffer has its own. `check` is public.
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

_CPU = torch.device("cpu")


class Site(NamedTuple):
    """A place that can report a fault. Kernels know it by `number`, which is never 0."""

    number: int
    describe: Describe
    warn: bool


WORDS = ("site", "position", "value", "detail")


class _Fault(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int64) for name in WORDS]


class _Report:
    """Room for one fault."""

    def __init__(self, device: torch.device) -> None:
        # The second row takes what `note_if` must write somewhere when there is no fault.
        self.rows = torch.zeros(
            2, len(WORDS), dtype=torch.int64, device=_CPU, pin_memory=device.type == "cuda"
        )
        self.tensor = self.rows[0]
        self.fault = _Fault.from_address(self.tensor.data_ptr())
        self._device = device

    @functools.cached_property
    def rows_on_device(self) -> Tensor:
        """Is made once, since `capture` refuses a call that uses other memory each time."""
        return alias_on(self._device, self.rows)


class _Reports(NamedTuple):
    """A device has two reports, so that a warning cannot hide an error."""

    warning: _Report
    error: _Report


_sites: list[Site] = []  # none is ever dropped, since a captured graph holds their numbers
# A queued kernel may outlive its owner, so only `check`, which has waited, drops any of these.
_in_use: dict["Faults", None] = {}
_lock = threading.RLock()


def register(describe: Describe, *, warn: bool = False) -> Site:
    """A new site. `describe(position, value, detail)` makes the exception for what it reports."""
    with _lock:
        _sites.append(Site(len(_sites) + 1, describe, warn))
        return _sites[-1]


class Faults:
    """Keeps the first fault on each device, of one owner, until it is raised.

    `remark` is the sentence that names the owner in an error.
    """

    def __init__(self, remark: str = "") -> None:
        self._remark = remark
        self._reports: dict[torch.device, _Reports] = {}
        self._deferred: Exception | None = None
        self._is_retired = False

    def report_for(self, site: Site, device: torch.device) -> Tensor:
        """The words to hand to a kernel of this site. `device` is that of the kernel's tensors."""
        return self._report(site, device).tensor

    def note(self, site: Site, position: int, value: int, detail: int) -> None:
        """Reports a fault from the host, unless an earlier one is still held."""
        with _lock:
            fault = self._report(site, _CPU).fault
            if not fault.site:
                fault.position, fault.value, fault.detail = position, value, detail
                fault.site = site.number

    def note_if(
        self, found: Tensor, site: Site, position: Tensor, value: Tensor, detail: int
    ) -> None:
        """`note` in torch's ops, which a CUDA graph can record. Each tensor has the shape [1]."""
        rows = self._report(site, found.device).rows_on_device
        number, details = torch.full_like(value, site.number), torch.full_like(value, detail)
        # Writing the old words back instead could erase a fault that another stream has just noted.
        row = (~found | (rows[0, 0] != 0)).long()
        rows.index_copy_(0, row, torch.stack([number, position, value, details], 1))

    def defer(self, error: Exception) -> None:
        """`note` for an error that the host has in hand."""
        with _lock:
            if not self._report(_DEFERRED, _CPU).fault.site:
                self._deferred = error
                self.note(_DEFERRED, 0, 0, 0)

    def poll(self, device: torch.device) -> None:
        """Raises a fault that has already arrived from `device`. Waits only if there is one."""
        held = self._reports.get(device)
        if held and (held.warning.fault.site or held.error.fault.site) and not is_capturing(device):
            self._drain(device)

    def check(self) -> None:
        """Waits for the devices, and raises the first fault."""
        is_retired = self._is_retired
        for device in list(self._reports):
            if is_capturing(device):
                raise RuntimeError(
                    "check() waits for the GPU, so it cannot be captured. Call it after the replay."
                )
            self._drain(device)
        if is_retired:
            _in_use.pop(self, None)

    def retire(self) -> None:
        """To be called once the owner is gone. `check` still raises what its kernels report."""
        self._is_retired = True

    def forget(self) -> None:
        self._reports.clear()

    def _report(self, site: Site, device: torch.device) -> _Report:
        held = self._reports.get(device)
        if held is None:
            held = self._reports.setdefault(device, _Reports(_Report(device), _Report(device)))
            _in_use[self] = None
        return held.warning if site.warn else held.error

    def _drain(self, device: torch.device) -> None:
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # the site is written first; the rest may be on its way
        for report in self._reports[device]:
            with _lock:
                fault = _Fault.from_buffer_copy(report.fault)
                if not fault.site:
                    continue
                report.fault.site = 0
                site, error = _sites[fault.site - 1], self._deferred
            if site is not _DEFERRED or error is None:
                error = site.describe(fault.position, fault.value, fault.detail)
            if self._remark:
                error.args = (f"{error} {self._remark}",)
            deliver(site, error)


_DEFERRED = register(RuntimeError)
of_layers = Faults()


def deliver(site: Site, error: Exception) -> None:
    """Raises a site's error now, or warns of it."""
    if not site.warn:
        raise error
    warnings.warn(str(error), RuntimeWarning, stacklevel=2)


def check() -> None:
    """Waits for the GPU, then raises the first fault that a layer or a buffer has reported.

    A fault is a bad index, or any other bad value that a kernel of this package has skipped.
    Raising it clears the report, and the CUDA context stays usable.
    """
    for faults in list(_in_use):
        faults.check()


def _forget_all() -> None:
    """A forked child cannot read pinned memory."""
    for faults in _in_use:
        faults.forget()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_all)
