"""Checks that a loaded index agrees with itself, and works out what a snapshot leaves out.

Kernels trust the index, and a checksum shows only that the file is as it was written.
"""

from typing import Any

import numpy as np

from rlbuffers.replay.layout import index as ix
from rlbuffers.replay.layout import tree
from rlbuffers.replay.snapshot.header import Header
from rlbuffers.replay.storage.base import Storage

_CHUNK = 1 << 16  # rows; this bounds the memory that checking takes


def check_rings(index: ix.Index, header: Header) -> None:
    heads, open_steps, fillers = (index.rings[name] for name in ("head", "open_steps", "filler"))
    _require((heads >= 0) & (heads < 2**56 // index.envs), "write positions")
    _require((open_steps >= 0) & (open_steps <= heads) & (fillers >> 1 == 0), "open episodes")
    _require((index.rings["origin"] >= 0) & (index.rings["origin"] <= heads), "cleared rows")
    _require(header.transitions <= index.used_rows() == header.used_rows, "counts of rows")


def rebuild(storage: Storage, header: Header) -> None:
    """Makes the queues, the longest episode and the priority tree from the rows' own entries."""
    index, rings = storage.index, storage.index.rings
    max_priority = storage.read_state()["max_priority"]
    _require(1 <= max_priority <= tree.MAX_PRIORITY, "priorities")
    # The first ring holds the total of `added`. It is taken to have evicted all that are gone.
    evicted = rings["added"][0] - header.transitions
    _require(0 <= evicted < 2**56, "counts of transitions")
    rings["added"][0] = rings["evicted"][0] = evicted

    index.header["longest_episode"], stack = 0, storage.spec.schema.stack
    ends = np.zeros(index.envs, np.int64)
    for env, offset in index.used_places(_CHUNK):
        # Each ring's rows, oldest first. `offset` counts from its oldest row.
        position = np.maximum(rings["head"][env] - index.ring_rows, 0) + offset
        lap, place = np.divmod(position, index.ring_rows)
        rows = env * index.ring_rows + place
        marks = index.marks[rows]
        live = marks & ix.LIVE != 0
        _require(marks >> ix.FLAG_BITS == lap * index.rows + rows, "keys")
        _require(offset[live] >= stack, "live rows")
        if storage.spec.prioritized:
            given = storage.tree[tree.leaves_of(index.rows)][rows].numpy(force=True)
            _require(
                np.where(live, (given > 0) & (given <= max_priority), given == 0), "priorities"
            )
        env, rows, position = env[live], rows[live], position[live]
        _require(np.isfinite(index.rewards[rows]), "rewards")
        _require((index.discounts[rows] >= 0) & (index.discounts[rows] <= 1), "discounts")
        longest = int(index.ages[rows].max(initial=0)) + 1
        index.header["longest_episode"] = max(index.header["longest_episode"], longest)
        _enqueue(index.queues[ix.TRANSITIONS], env, rows)
        if len(index.queues) > ix.EPISODES:
            before = env * index.ring_rows + (position - 1) % index.ring_rows
            opens = index.marks[before] & ix.LIVE == 0
            _enqueue(index.queues[ix.EPISODES], env[opens], rows[opens])
            ends += np.bincount(env[index.marks[rows] & ix.ENDED != 0], minlength=index.envs)

    sizes = rings["added"] - rings["evicted"]
    _require(sizes.sum() == header.transitions, "counts of transitions")
    if len(index.queues) > ix.EPISODES:
        is_open = (rings["open_steps"] > 0) & (sizes > 0)
        _require(rings["episodes_added"] == ends + is_open, "episodes")
    for queue in index.queues:
        queue.renew_starts()
    index.header["transitions"] = header.transitions
    storage.index_changed()
    if storage.spec.prioritized:
        tree.rebuild(storage.tree, index.rows)


def _enqueue(queue: ix.Queue, env: np.ndarray, rows: np.ndarray) -> None:
    """Appends each row to the queue of its ring. `env` is sorted."""
    envs, ring_rows = queue.order.shape
    counts = np.bincount(env, minlength=envs)
    within_ring = np.arange(len(env)) - (counts.cumsum() - counts)[env]
    queue.order[env, (queue.added[env] + within_ring) % ring_rows] = rows
    queue.added[:] += counts


def _require(condition: Any, what: str) -> None:
    if not np.all(condition):
        raise ValueError(f"its {what} are inconsistent")
