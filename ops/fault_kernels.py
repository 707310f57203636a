"""The kernel's side of `faults`: `if claim(record, site): report(record, ...)`."""

import triton
import triton.language as tl

from rlbuffers.ops.faults import WORDS

_POSITION = tl.constexpr(WORDS.index("position"))
_VALUE = tl.constexpr(WORDS.index("value"))
_DETAIL = tl.constexpr(WORDS.index("detail"))


@triton.jit
def claim(record_ptr: tl.tensor, site: tl.tensor) -> tl.tensor:
    """Whether this program is the one to fill the record. It crosses the bus: call it on a fault.

    Atomics on mapped host memory are atomic among one device's threads, and each device has
    records of its own.
    """
    empty = tl.zeros((), tl.int64)
    return tl.atomic_cas(record_ptr, empty, empty + site) == 0


@triton.jit
def report(record_ptr: tl.tensor, position: tl.tensor, value: tl.tensor, detail: tl.tensor) -> None:
    """Fills a claimed record with three integer scalars."""
    tl.store(record_ptr + _POSITION, position)
    tl.store(record_ptr + _VALUE, value)
    tl.store(record_ptr + _DETAIL, detail)
