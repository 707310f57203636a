"""`Journal`: what one call changed on the host, for a storage to repeat where batches are made."""

from typing import NamedTuple, Protocol

import numpy as np

from rlbuffers.replay.layout.index import Index, record_words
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


class Destination(Protocol):
    """What a writer needs of a storage."""

    index: Index
    newest_rows: np.ndarray
    writes_in_place: bool  # a journal's `rows` is the arena

    def journal(self, steps: int = 0) -> Journal: ...

    def commit(self) -> None: ...


def bulk_steps(schema: Schema) -> int:
    """How many steps of a bulk load go in one journal: about what stays in the cache."""
    return max(1, min((1 << 19) // ((schema.stack + 1) * schema.row_bytes), 2048))


def journal_steps(spec: Spec) -> int:
    """The most steps that one call writes."""
    return max(spec.envs, bulk_steps(spec.schema))


def journal_sizes(spec: Spec) -> tuple[int, int, int]:
    """The most targets, patches and touched rows that one call can need."""
    steps, rows = journal_steps(spec), spec.schema.stack + 1
    # A row patches its mark, and if it evicts, another mark and an entry of `starts`. A step also
    # patches the rest of its record, its entry of `order`, and the mark of a broken episode.
    step_patches = (2 + spec.queues) * rows + record_words(spec.schema.record_floats) + spec.queues
    # A call patches the ranks in `starts` and two words of the header. A chunk may close each ring.
    call_patches = (spec.queues + 1) * spec.envs + 2
    return steps * rows, steps * step_patches + call_patches, steps * (rows + 1)
