"""Checks that a snapshot's index agrees with itself, while it is still only in the file.

Kernels trust the index, and a checksum shows only that the file is as it was written.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from rlbuffers.replay.layout import index as ix
from rlbuffers.replay.layout import tree
from rlbuffers.replay.snapshot import contents
from rlbuffers.replay.snapshot.header import Header

ReadAt = Callable[[int, int], np.ndarray]  # the bytes at an offset in the index's section

_CHUNK = 1 << 16  # rows; this bounds the memory that checking takes
_MOST = 2**56  # of any count or key

# A transition. `position` counts the rows that its ring had written before it.
_STEP = np.dtype([(name, np.int64) for name in ("env", "position", "mark", "age")])


def check_index(header: Header, read_at: ReadAt) -> None:
    """Raises `ValueError`, and names what is inconsistent."""
    settings, schema, parts = header.settings, header.settings.schema, contents.index_parts(header)
    envs, ring_rows = settings.envs, settings.capacity // settings.envs

    def words(part: str, first: int, count: int) -> np.ndarray:
        return read_at(parts[part].start + 8 * first, 8 * count).view(np.int64)

    heads, open_steps, fillers = words("rings", 0, 3 * envs).reshape(envs, 3).T
    _require((heads >= 0) & (heads < _MOST // envs), "write positions")
    _require(
        (open_steps >= 0) & (open_steps <= heads) & (fillers >= 0) & (fillers <= 2), "open episodes"
    )
    _require((open_steps == 0) | (heads > schema.stack), "open episodes")
    _require((header.origins >= 0) & (header.origins <= heads), "cleared rows")
    used = np.minimum(heads, min(ring_rows, _MOST))
    _require(header.transitions <= used.sum() == header.used_rows, "counts of rows")
    totals = words("totals", 0, 3)
    _require(header.transitions <= totals[0], "counts of transitions")
    _require((totals >= 0) & (totals < _MOST), "counts")
    state = words("state", 0, ix.SAMPLER_STATE.itemsize // 8).view(ix.SAMPLER_STATE)[0]
    _require(1 <= state["max_priority"] <= tree.MAX_PRIORITY, "priorities")
    _require(envs * ring_rows <= ix.MAX_ROWS, "counts of rows")

    episodes = _Episodes(heads, open_steps, schema.stack)
    width, done, transitions = ix.record_words(schema.record_floats), 0, 0
    for env, place in ix.walk(used, _CHUNK):
        records = words("records", done * width, len(env) * width).reshape(-1, width)
        marks, ages, rewards, discounts = ix.columns_of(records, schema.rewards, schema.discounts)
        live, keys = marks & ix.LIVE != 0, marks >> ix.FLAG_BITS
        behind_head = (heads[env] - 1 - place) % ring_rows
        position = heads[env] - 1 - behind_head
        lap, row = np.divmod(keys, envs * ring_rows)
        _require((row == env * ring_rows + place) & (keys < 2 * _MOST), "keys")
        _require(lap >= position // ring_rows, "keys")  # it is higher where laps were skipped
        _require(~live | (used[env] - 1 - behind_head >= schema.stack), "live rows")
        if settings.priorities is not None:
            given = words("priorities", done, len(env)).view(np.float64)
            is_possible = (given > 0) & (given <= state["max_priority"])
            _require(np.where(live, is_possible, given == 0), "priorities")
        _require(np.isfinite(rewards[live]), "rewards")
        _require((discounts[live] >= 0) & (discounts[live] <= 1), "discounts")
        steps = np.empty(np.count_nonzero(live), _STEP)
        steps["env"], steps["position"] = env[live], position[live]
        steps["mark"], steps["age"] = marks[live], ages[live]
        episodes.check(steps)
        done += len(env)
        transitions += len(steps)
    _require(transitions == header.transitions, "counts of transitions")
    episodes.check_the_ends()


class _Episodes:
    """Holds each transition against the next in its ring, where the first row follows the last."""

    def __init__(self, heads: np.ndarray, open_steps: np.ndarray, stack: int) -> None:
        self._heads, self._open_steps, self._stack = heads, open_steps, stack
        self._firsts: list[np.ndarray] = []  # of each ring, in the file's order
        self._lasts: list[np.ndarray] = []
        self._latest = np.empty(0, _STEP)  # of the chunks so far

    def check(self, steps: np.ndarray) -> None:
        """Checks the next transitions, which come in the file's order."""
        if not len(self._latest):
            self._firsts.append(steps[:1].copy())
        steps = np.concatenate([self._latest, steps])
        same_ring = steps["env"][:-1] == steps["env"][1:]
        self._check_pairs(steps[:-1], steps[1:], same_ring)
        self._lasts.append(steps[:-1][~same_ring])
        self._firsts.append(steps[1:][~same_ring])
        self._latest = steps[-1:].copy()

    def check_the_ends(self) -> None:
        if len(self._latest):
            lasts = np.concatenate([*self._lasts, self._latest])
            self._check_pairs(lasts, np.concatenate(self._firsts), np.ones(len(lasts), bool))

    def _check_pairs(self, steps: np.ndarray, nexts: np.ndarray, where: np.ndarray) -> None:
        gap, ended = nexts["position"] - steps["position"], steps["mark"] & ix.ENDED != 0
        next_age = (steps["age"] + 1) * ~ended
        is_followed = where & (gap > 0)
        _require(~is_followed | (nexts["mark"] > steps["mark"]), "keys")
        _require(~is_followed | (gap == 1 + self._stack * ended), "episodes")
        _require(~is_followed | _equal_ages(nexts["age"], next_age), "episodes")
        newest = np.flatnonzero(where & (gap <= 0))  # after it comes the ring's oldest
        env = steps["env"][newest]
        _require(steps["position"][newest] == self._heads[env] - 1, "episodes")
        _require((self._open_steps[env] == 0) == ended[newest], "open episodes")
        _require(_equal_ages(self._open_steps[env], next_age[newest]), "open episodes")


def _equal_ages(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Compares ages in the 32 bits that a record has for them."""
    return first.astype(np.int32) == second.astype(np.int32)


def _require(condition: Any, what: str) -> None:
    if not np.all(condition):
        raise ValueError(f"its {what} are inconsistent")
