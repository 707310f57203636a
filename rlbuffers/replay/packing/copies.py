"""`Copies`: bytes, and the addresses that they are to be copied to."""

from typing import NamedTuple

import numpy as np

from rlbuffers.replay.jit import address, copy_bytes, inlined, lean_kernel

# `source` counts bytes of the payload. All three are multiples of 4.
COPY = np.dtype([("target", np.int64), ("source", np.int64), ("nbytes", np.int64)])
LARGEST_COPY = 4096  # what one program of a GPU moves


class Copies(NamedTuple):
    """No two have the same target, so they can be made in any order."""

    payload: np.ndarray  # uint8
    table: np.ndarray  # COPY


def entries_for(nbytes: int) -> int:
    return -(-nbytes // LARGEST_COPY)


@inlined
def list_copy(table: np.ndarray, count: int, target: int, source: int, nbytes: int) -> int:
    """Appends to the first `count` entries, and returns the new count."""
    for at in range(0, nbytes, LARGEST_COPY):
        entry = table[count]
        entry.target, entry.source = target + at, source + at
        entry.nbytes = min(nbytes - at, LARGEST_COPY)
        count += 1
    return count


@lean_kernel
def make_copies(payload: np.ndarray, table: np.ndarray, count: int) -> None:
    for i in range(count):
        copy_bytes(table[i].target, address(payload) + table[i].source, table[i].nbytes)
