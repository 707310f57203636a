"""The kernel's side of `faults`: `if claim(words, site): report(words, ...)`."""

import triton
import triton.language as tl

from rlbuffers.ops.faults import WORDS

_POSITION = tl.constexpr(WORDS.index("position"))
_VALUE = tl.constexpr(WORDS.index("value"))
_DETAIL = tl.constexpr(WORDS.index("detail"))


@triton.jit
def claim(report_ptr: tl.tensor, site: tl.tensor) -> tl.tensor:
    """Whether this program is the one to fill the report. It crosses the bus: call it on a fault.

    Atomics on mapped host memory are atomic among one device's threads, and each device has
    reports of its own.
    """
    empty = tl.zeros((), tl.int64)
    return tl.atomic_cas(report_ptr, empty, empty + site) == 0


@triton.jit
def report(report_ptr: tl.tensor, position: tl.tensor, value: tl.tensor, detail: tl.tensor) -> None:
    """Fills a claimed report with three integer scalars."""
    tl.store(report_ptr + _POSITION, position)
    tl.store(report_ptr + _VALUE, value)
    tl.store(report_ptr + _DETAIL, detail)
