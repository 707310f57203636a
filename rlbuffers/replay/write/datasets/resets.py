"""Finds the resets of a vector environment in a dataset that has kept them as steps."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rlbuffers.ops.torch_internals import pytree

Reader = Callable[[int, int], dict[str, Any]]  # the obs, reward and next_obs of a range of rows

_MOST_ENDS = 32  # that are looked at
_MOST_ENVS = 1024  # whose rows may take turns
_STEPS_BEFORE = 4  # before each end, which show what an ordinary step is like
_NEARLY_ALL = 0.9
_JUMP = 3  # a reset moves the observation this many times as far as an ordinary step
_CHANCE = 1e-3  # a pattern that is less likely than this is no accident


class _Step(NamedTuple):
    obs: np.ndarray
    next_obs: np.ndarray
    is_unrewarded: bool


def refuse_resets(
    read: Reader, terminated: np.ndarray, truncated: np.ndarray, next_obs: str | None = "next_obs"
) -> None:
    """`next_obs` is what the data calls them, or None if they are only the following rows.

    Under autoreset, the row after an end starts at that end's next_obs. So it does in an episode
    that was cut into pieces, so only a jump or an unlikely lack of reward counts as a reset.
    """
    ended = terminated | truncated
    if np.count_nonzero(ended[:-1]) < 2:
        return
    rows = _Rows(read, len(ended))
    if len(ends := rows.continued(ended)):
        after, before = ends + rows.envs, rows.before(ends, ended)
        usual = max(rows.unrewarded(before), ended.mean())
        is_unlikely = next_obs is not None and usual ** len(ends) < _CHANCE
        is_idle = rows.unrewarded(after) == 1 and not ended[after].any()
        if is_idle and (is_unlikely or rows.jump(after, before)):
            raise ValueError(
                f"The step after each episode's end, such as row {after[0]}, starts at the final "
                f"observation and has no reward: it only resets, as Gymnasium's vector "
                f"environments do by default. Leave those rows out of every array."
            )
    ends = rows.continued(truncated & ~terminated)
    if not (next_obs and len(ends)):
        return
    if rows.jump(ends, rows.before(ends, ended)) or rows.lead_to_start(ends):
        raise ValueError(
            f"At each time limit, such as row {ends[0]}, {next_obs} is the first observation of "
            f'the next episode, as under same-step autoreset. Put info["final_obs"] there, or give '
            f"the steps in time order without {next_obs}."
        )


class _Rows:
    """Single steps of a dataset, in which the rows of `envs` environments take turns."""

    def __init__(self, read: Reader, count: int) -> None:
        self._read = read
        self._step = functools.cache(self._read_step)  # each read of a file is slow
        self.envs = 1
        if not np.array_equal(start := self._step(0).next_obs, self._step(1).obs):
            leaves = _leaves(read(1, min(count, _MOST_ENVS + 1))["obs"])
            following = (np.concatenate([*map(np.ravel, row)]) for row in zip(*leaves, strict=True))
            matches = (n for n, obs in enumerate(following, 1) if np.array_equal(obs, start))
            self.envs = next(matches, 1)

    def continued(self, flags: np.ndarray) -> np.ndarray:
        """Some flagged rows, if the following step starts at the next_obs of nearly all."""
        ends = np.flatnonzero(flags[: -self.envs])
        ends = ends[:: len(ends) // _MOST_ENDS + 1]
        goes_on = [
            np.array_equal(self._step(end).next_obs, self._step(end + self.envs).obs)
            for end in ends
        ]
        return ends[goes_on] if len(ends) > 1 and np.mean(goes_on) >= _NEARLY_ALL else ends[:0]

    def before(self, ends: np.ndarray, ended: np.ndarray) -> np.ndarray:
        """The ordinary steps that lead up to these ends, or the ends if there are none."""
        rows = (ends[:, None] - self.envs * np.arange(1, _STEPS_BEFORE + 1)).ravel()
        rows = rows[rows >= self.envs]
        rows = rows[~ended[rows] & ~ended[rows - self.envs]]
        return rows if len(rows) else ends

    def unrewarded(self, rows: np.ndarray) -> float:
        """The share of these steps that have no reward."""
        return float(np.mean([self._step(row).is_unrewarded for row in rows]))

    def jump(self, rows: np.ndarray, ordinary: np.ndarray) -> bool:
        """Whether most of these steps move the observation much further than the ordinary ones."""
        return bool(np.median(self._moves(rows)) > _JUMP * np.mean(self._moves(ordinary)) > 0)

    def lead_to_start(self, rows: np.ndarray) -> bool:
        """Whether most of these steps end much nearer the first observation than they began."""
        start = self._step(0).obs
        nearer = sum(
            _JUMP * np.abs(step.next_obs - start).sum() < np.abs(step.obs - start).sum()
            for step in map(self._step, rows)
        )
        return bool(nearer >= max(3, 0.75 * len(rows)))

    def _moves(self, rows: np.ndarray) -> list[float]:
        return [np.abs(step.next_obs - step.obs).sum() for step in map(self._step, rows)]

    def _read_step(self, row: int | np.integer) -> _Step:
        data = self._read(int(row), int(row) + 1)
        obs, next_obs = (
            np.concatenate([leaf.ravel() for leaf in _leaves(data[name])]).astype(np.float64)
            for name in ("obs", "next_obs")
        )
        return _Step(obs, next_obs, not np.any(data["reward"]))


def _leaves(nest: Any) -> list[np.ndarray]:
    return [np.asarray(leaf) for leaf in pytree.tree_leaves(nest)]
