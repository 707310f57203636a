"""Works out what a snapshot leaves out. `check` has seen that its index agrees with itself."""

import numpy as np

from rlbuffers.replay.layout import index as ix
from rlbuffers.replay.layout import tree
from rlbuffers.replay.snapshot.header import Header
from rlbuffers.replay.storage.base import Storage

_CHUNK = 1 << 16  # rows; this bounds the memory that rebuilding takes


def rebuild(storage: Storage, header: Header, earlier_heads: np.ndarray) -> None:
    """Makes the queues, the longest episode and the priority tree from the rows' own entries.

    The buffer has given out keys up to `earlier_heads`, and will give none of those again.
    """
    index, rings = storage.index, storage.index.rings
    # The first ring holds the total of `added`. It is taken to have evicted all that are gone.
    rings["added"][0] = rings["evicted"][0] = rings["added"][0] - header.transitions

    index.header["longest_episode"] = 0
    for env, offset in index.used_places(_CHUNK):
        # Each ring's rows, oldest first. `offset` counts from its oldest row.
        position = np.maximum(rings["head"][env] - index.ring_rows, 0) + offset
        rows = env * index.ring_rows + position % index.ring_rows
        live = index.marks[rows] & ix.LIVE != 0
        env, rows, position = env[live], rows[live], position[live]
        longest = int(index.ages[rows].max(initial=0)) + 1
        index.header["longest_episode"] = max(index.header["longest_episode"], longest)
        _enqueue(index.queues[ix.TRANSITIONS], env, rows)
        if len(index.queues) > ix.EPISODES:
            before = env * index.ring_rows + (position - 1) % index.ring_rows
            opens = index.marks[before] & ix.LIVE == 0
            _enqueue(index.queues[ix.EPISODES], env[opens], rows[opens])

    for queue in index.queues:
        queue.renew_starts()
    index.header["transitions"] = header.transitions
    index.skip_laps(earlier_heads)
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
