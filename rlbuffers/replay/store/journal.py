"""`Journal`: what one call changed on the host, for an engine to repeat where batches are made."""

from typing import NamedTuple

import numpy as np

from rlbuffers.replay.jit import address, copy_bytes, inlined, lean_kernel
from rlbuffers.replay.layout.index import record_words
from rlbuffers.replay.layout.schema import Schema
from rlbuffers.replay.layout.spec import Spec

# A word of the index, and its final value.
PATCH = np.dtype([("word", np.int64), ("value", np.int64)])

# How many entries of each list are in use.
USED = np.dtype([("targets", np.int64), ("patches", np.int64), ("touched", np.int64)])


class Journal(NamedTuple):
    rows: np.ndarray  # [n, row_bytes] uint8: the new plain rows, or the arena itself
    targets: np.ndarray  # [n] int64: the row that each belongs in
    patches: np.ndarray  # [n] PATCH; empty where there is no mirror to apply them to
    touched: np.ndarray  # [n] tree.TOUCH; it may be empty where there are no priorities
    used: np.ndarray  # [1] USED
    in_place: bool  # `rows` is the arena


class JournalSizes(NamedTuple):
    """The most entries that one call can need."""

    targets: int
    patches: int
    touched: int


def bulk_steps(schema: Schema) -> int:
    """How many steps of a bulk load go in one journal: about what stays in the cache."""
    return max(1, min((1 << 19) // ((schema.stack + 1) * schema.row_bytes), 2048))


def journal_steps(spec: Spec) -> int:
    """The most steps that one call writes."""
    return max(spec.envs, bulk_steps(spec.schema))


def journal_sizes(spec: Spec) -> JournalSizes:
    steps, rows = journal_steps(spec), spec.schema.stack + 1
    # A row patches its mark, and if it evicts, another mark and an entry of `starts`. A step also
    # patches the rest of its record, its entry of `order`, and the mark of a broken episode.
    step_patches = (2 + spec.queues) * rows + record_words(spec.schema.record_floats) + spec.queues
    # A call patches the ranks in `starts` and two words of the header. A chunk may close each ring.
    call_patches = (spec.queues + 1) * spec.envs + 2
    return JournalSizes(steps * rows, steps * step_patches + call_patches, steps * (rows + 1))


# `source` counts bytes of the payload. All three are multiples of 4.
COPY = np.dtype([("target", np.int64), ("source", np.int64), ("nbytes", np.int64)])
LARGEST_COPY = 4096  # what one program of a GPU moves


class Copies(NamedTuple):
    """What a codec makes of a journal's rows: bytes, and where they go, in any order."""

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
