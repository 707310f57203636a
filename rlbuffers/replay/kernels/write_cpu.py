"""Writes steps into the rings, and notes every change in a journal.

All storages keep their books with this code. A GPU storage then carries the journal out with
`write_gpu`; on the host the rows are already in place.
"""

from typing import Any

import numpy as np

from rlbuffers.replay import index as ix
from rlbuffers.replay.index import Journal, Rings
from rlbuffers.replay.kernels.common_cpu import (
    address,
    copy_bytes,
    inlined,
    kernel,
    record,
    same_bytes,
    shifted,
)

# What `check_steps` answers, with the position of the step and the number of the reward or leaf.
FINE, BAD_REWARD, NOT_SLIDING = range(3)


@kernel
def check_steps(inbox: Any, count: int, frames: np.ndarray) -> tuple[int, int, int]:
    """`frames` has a line for each leaf of obs: its offset in a row, its bytes, and its stack."""
    stack, row_bytes = inbox.obs.shape[1:]
    for i in range(count):
        if inbox.filler[i]:
            continue
        for j in range(inbox.reward.shape[1]):
            if not np.isfinite(inbox.reward[i, j]):
                return BAD_REWARD, i, j
        obs, next_obs = address(inbox.obs[i]), address(inbox.next_obs[i])
        leaf = _differing_leaf(obs, next_obs, 1, frames, stack, row_bytes)
        if leaf >= 0 and not inbox.terminated[i]:
            return NOT_SLIDING, i, leaf
        inbox.stand_in[i] = leaf >= 0
    return FINE, 0, 0


@kernel
def count_rows(
    inbox: Any, count: int, frames: np.ndarray, last_obs: np.ndarray, is_open: bool
) -> tuple[int, bool]:
    """The rows that these steps of one environment take, and whether its episode is then open."""
    stack, row_bytes = inbox.obs.shape[1:]
    rows, last = count, address(last_obs)
    for i in range(count):
        obs = address(inbox.obs[i])
        if not is_open or _differing_leaf(obs, last, 0, frames, stack, row_bytes) >= 0:
            rows += stack
        is_open, last = not (inbox.terminated[i] or inbox.truncated[i]), address(inbox.next_obs[i])
    copy_bytes(address(last_obs), last, stack * row_bytes)
    return rows, is_open


@kernel
def write_steps(
    index: np.ndarray,
    rings: Rings,
    journal: Journal,
    in_place: bool,
    inbox: Any,
    envs: np.ndarray,
    frames: np.ndarray,
    next_step: bool,
) -> None:
    """Writes entry i of the inbox, which `check_steps` has passed, to the ring of `envs[i]`."""
    stack, row_bytes = inbox.obs.shape[1:]
    obs_bytes = stack * row_bytes
    obs, next_obs, last_obs = address(inbox.obs), address(inbox.next_obs), address(rings.last_obs)
    words, floats = index.view(np.int32), index.view(np.float32)
    for i, env in enumerate(envs):
        if inbox.filler[i]:
            rings.envs[env, ix.FILLER] = 0
            continue
        start, last = i * obs_bytes, last_obs + env * obs_bytes
        was_open = rings.envs[env, ix.OPEN_STEPS] > 0
        if was_open and _differing_leaf(obs + start, last, 0, frames, stack, row_bytes) >= 0:
            _close(index, rings, journal, env)
            rings.totals[ix.BREAKS] += 1
        age = rings.envs[env, ix.OPEN_STEPS]
        if age == 0:
            rings.totals[ix.EPISODES] += 1
            for j in range(stack):
                _append(index, rings, journal, in_place, env, obs + start + j * row_bytes)
        newest = next_obs + start + (stack - 1) * row_bytes
        row = _append(index, rings, journal, in_place, env, newest)

        ended = ix.TERMINATED if inbox.terminated[i] else ix.TRUNCATED if inbox.truncated[i] else 0
        at = record(index, row)
        index[at] |= ix.LIVE | ended | (ix.STAND_IN if inbox.stand_in[i] else 0)
        words[2 * at + ix.AGE] = age
        for j in range(inbox.reward.shape[1]):
            floats[2 * at + ix.REWARD + j] = inbox.reward[i, j]
        for word in range(1, index[ix.RECORD]):
            _patch(journal, at + word)
        _enlist(index, rings, journal, row, index[ix.COUNT])
        index[ix.COUNT] += 1
        index[ix.LONGEST] = max(index[ix.LONGEST], age + 1)
        _touch(journal, row)

        rings.totals[ix.ADDED] += 1
        rings.envs[env, ix.OPEN_STEPS] = 0 if ended else age + 1
        rings.envs[env, ix.FILLER] = next_step and ended != 0
        if not ended:
            copy_bytes(last, next_obs + start, obs_bytes)
    _patch(journal, ix.COUNT)
    _patch(journal, ix.LONGEST)
    _seal(index, journal)


@kernel
def end_episodes(index: np.ndarray, rings: Rings, journal: Journal, envs: np.ndarray) -> None:
    for env in envs:
        rings.envs[env, ix.FILLER] = 0
        if rings.envs[env, ix.OPEN_STEPS]:
            _close(index, rings, journal, env)
    _seal(index, journal)


@inlined
def _differing_leaf(
    first: int, second: int, slide: int, frames: np.ndarray, stack: int, row_bytes: int
) -> int:
    """The first leaf in which `second` is not `first` moved on by `slide` frames, or -1."""
    for leaf in range(len(frames)):
        offset, nbytes, depth = frames[leaf, 0], frames[leaf, 1], frames[leaf, 2]
        for j in range(stack - depth, stack - slide):
            at = j * row_bytes + offset
            if not same_bytes(first + at + slide * row_bytes, second + at, nbytes):
                return leaf
    return -1


@inlined
def _close(index: np.ndarray, rings: Rings, journal: Journal, env: int) -> None:
    ring = index[ix.RING]
    at = record(index, env * ring + (rings.envs[env, ix.HEAD] - 1) % ring)
    index[at] |= ix.TRUNCATED
    _patch(journal, at)
    rings.envs[env, ix.OPEN_STEPS] = 0


@inlined
def _append(
    index: np.ndarray, rings: Rings, journal: Journal, in_place: bool, env: int, source: int
) -> int:
    """Writes the next row of the ring, which holds no transition yet, and returns it."""
    lap, place = divmod(rings.envs[env, ix.HEAD], index[ix.RING])
    row = env * index[ix.RING] + place
    rings.envs[env, ix.HEAD] += 1

    loser = shifted(index, row, index[ix.STACK])  # the transition whose oldest frame is here
    at = record(index, loser)
    if index[at] & ix.LIVE:
        index[at] &= ~ix.LIVE
        _patch(journal, at)
        index[ix.COUNT] -= 1
        _enlist(index, rings, journal, index[index[ix.LIST] + index[ix.COUNT]], rings.places[loser])
        _touch(journal, loser)

    at = record(index, row)
    index[at] = (lap * index[ix.ROWS] + row) << ix.FLAG_BITS
    _patch(journal, at)
    entry, row_bytes = journal.counts[ix.TARGETS], journal.rows.shape[1]
    copy_bytes(address(journal.rows) + (row if in_place else entry) * row_bytes, source, row_bytes)
    journal.targets[entry] = row
    journal.counts[ix.TARGETS] += 1
    return row


@inlined
def _enlist(index: np.ndarray, rings: Rings, journal: Journal, row: int, place: int) -> None:
    index[index[ix.LIST] + place] = row
    rings.places[row] = place
    _patch(journal, index[ix.LIST] + place)


@inlined
def _patch(journal: Journal, word: int) -> None:
    journal.patches[journal.counts[ix.PATCHES], 0] = word
    journal.counts[ix.PATCHES] += 1


@inlined
def _touch(journal: Journal, row: int) -> None:
    journal.touched[journal.counts[ix.TOUCHED]] = row
    journal.counts[ix.TOUCHED] += 1


@inlined
def _seal(index: np.ndarray, journal: Journal) -> None:
    # Values are filled in last: a word may change twice, and a GPU applies patches in any order.
    for entry in range(journal.counts[ix.PATCHES]):
        journal.patches[entry, 1] = index[journal.patches[entry, 0]]
