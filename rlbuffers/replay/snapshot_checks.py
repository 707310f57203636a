"""Checks that a loaded index agrees with itself. Kernels trust that, and no checksum shows it."""

from typing import Any

import numpy as np

from rlbuffers.replay import index as ix
from rlbuffers.replay import tree
from rlbuffers.replay.core import Core
from rlbuffers.replay.snapshot_header import Header

_CHUNK = 1 << 18  # rows; this bounds the memory that checking takes


def used_rows(buffer: Core) -> list[slice]:
    ring, heads = buffer._spec.ring, buffer._writer.rings.envs[:, ix.HEAD].tolist()
    return [slice(env * ring, env * ring + min(head, ring)) for env, head in enumerate(heads)]


def check_rings(buffer: Core, header: Header) -> None:
    heads, open_steps, fillers = buffer._writer.rings.envs.T
    _require((heads >= 0) & (heads < 2**56 // header.envs), "write positions")
    _require((open_steps >= 0) & (open_steps <= heads) & (fillers >> 1 == 0), "open episodes")
    used = sum(rows.stop - rows.start for rows in used_rows(buffer))
    _require(header.transitions <= used == header.used_rows, "counts of rows")


def check_and_complete_index(buffer: Core) -> None:
    """Also works out what a snapshot leaves out: the longest episode, and the list's inverse."""
    index, places = buffer._storage.index, buffer._writer.rings.places
    highest = buffer._storage.state.numpy(force=True).view(np.float64)[ix.HIGHEST]
    _require(1 <= highest <= tree.CEILING, "priorities")
    listed = ix.live_rows(index)
    for start in range(0, len(listed), _CHUNK):
        rows = listed[start : start + _CHUNK]
        _require((rows >= 0) & (rows < len(places)), "lists of transitions")
        places[rows] = np.arange(start, start + len(rows))
    count = index[ix.LONGEST] = 0
    for used in used_rows(buffer):
        for start in range(used.start, used.stop, _CHUNK):
            count += _check_rows(buffer, slice(start, min(start + _CHUNK, used.stop)), highest)
    _require(count == len(listed), "lists of transitions")


def _check_rows(buffer: Core, part: slice, highest: float) -> int:
    """Of one ring. Returns how many of them are live."""
    storage, rings, spec = buffer._storage, buffer._writer.rings, buffer._spec
    index, ring = storage.index, spec.ring
    rows, records = np.arange(part.start, part.stop), ix.records(index)[part]
    head = rings.envs[part.start // ring, ix.HEAD]
    position, live = head - 1 - (head - 1 - rows) % ring, records[:, 0] & ix.LIVE != 0
    _require(records[:, 0] >> ix.FLAG_BITS == position // ring * spec.rows + rows, "keys")
    _require(position[live] >= max(head - ring, 0) + spec.schema.stack, "live rows")
    places = rings.places[part][live]
    _require(places < index[ix.COUNT], "lists of transitions")
    _require(ix.live_rows(index)[places] == rows[live], "lists of transitions")
    rewards = records.view(np.float32)[live, ix.REWARD : ix.REWARD + spec.schema.rewards]
    _require(np.isfinite(rewards), "rewards")
    if spec.prioritized:
        given = storage.tree[tree.leaves_of(spec.rows)][part].numpy(force=True)
        _require(np.where(live, (given > 0) & (given <= highest), given == 0), "priorities")
    oldest = int(records.view(np.int32)[live, ix.AGE].max(initial=0))
    index[ix.LONGEST] = max(index[ix.LONGEST], oldest + 1)
    return int(live.sum())


def _require(condition: Any, what: str) -> None:
    if not np.all(condition):
        raise ValueError(f"its {what} are inconsistent")
