"""Refuses files whose arrays have the right names and shapes, but would give false steps."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from rlbuffers.ops.torch_internals import pytree
from rlbuffers.replay.write.datasets.resets import refuse_resets
from rlbuffers.training.datasets.layout import FileArray, arrays_in, squeezed
from rlbuffers.training.datasets.limits import PIECE_BYTES

_NOTES = ("infos", "info", "metadata")  # groups, as D4RL has them, that hold no part of a step
_IDLE_STEPS = 16  # an agent may stay in a discrete state 0 for fewer steps than this


def refuse_unfilled_rows(steps: Mapping[str, Any]) -> None:
    """Refuses a file that ends in rows of zeros, as a buffer does that was not full."""
    arrays = [leaf for leaf in pytree.tree_leaves(dict(steps)) if leaf is not None]
    count, filled = len(steps["reward"]), 0
    for start in reversed(range(0, count, rows := _piece_rows(arrays))):
        used = np.any([_flat(array[start : start + rows]).any(1) for array in arrays], 0)
        if used.any():
            filled = start + np.flatnonzero(used)[-1] + 1
            break
    is_continuous = any(leaf.dtype.kind == "f" for leaf in pytree.tree_leaves(steps["obs"]))
    if count - filled >= (2 if is_continuous else _IDLE_STEPS):
        raise ValueError(
            f"Its last {count - filled:,} rows are zeros in every array, as in a buffer that was "
            f"not full. Save only [:{filled}] of each."
        )


def refuse_stored_resets(steps: Mapping[str, Any], next_obs: str | None) -> None:
    """`next_obs` is the file's name for the next observations, if it has them."""

    def read(start: int, stop: int) -> dict[str, Any]:
        def rows(part: str, shift: int = 0) -> Any:
            return pytree.tree_map(lambda leaf: leaf[start + shift : stop + shift], steps[part])

        following = rows("next_obs") if next_obs else rows("obs", 1)
        return {"obs": rows("obs"), "reward": rows("reward"), "next_obs": following}

    known = slice(None if next_obs else -1)  # the last row has no following one
    refuse_resets(read, steps["terminated"][known], steps["truncated"][known], next_obs)


def refuse_unread_next_obs(
    file: Mapping[str, Any], unused: list[str], obs: Any, ended: np.ndarray
) -> None:
    """The following rows must not stand in for next observations that the file has."""
    suspects = [name for name in unused if _sounds_like_next_obs(name)] or [
        path
        for path, array in arrays_in(file, [name for name in unused if name.lower() not in _NOTES])
        if any(_may_follow(array, leaf, ended) for leaf in pytree.tree_leaves(obs))
    ]
    if suspects:
        raise ValueError(
            f"{suspects[0]} may be the next observations, but is no name that is known for them. "
            f"Save it as next_observations. If it is something else, leave it out, or save it as "
            f"infos/{suspects[0]}."
        )


def _sounds_like_next_obs(name: str) -> bool:
    rest, marks = re.subn("next|prime|new", "", re.sub(r"[-_ ]", "", name.lower()))
    return bool(marks) and (rest in ("", "s", "o") or rest.startswith(("ob", "state")))


def _may_follow(array: Any, obs: FileArray, ended: np.ndarray) -> bool:
    """An array of the shape of `obs` may hold its next values, unless its own values show not."""
    if len(array) != len(obs) or squeezed(array.shape[1:]) != squeezed(obs.shape[1:]):
        return False
    rows = _piece_rows([obs])
    theirs, ours = (_flat(each[:rows]).astype(np.float64) for each in (array, obs))
    if ours.shape[1] == 1 and 2 * len(np.unique(theirs)) <= len(np.unique(ours)):
        return False  # a flag or a discount has the shape of a scalar observation too
    if not (inner := np.flatnonzero(~ended[: len(ours) - 1])).size:
        return True
    # True next values are no further from `obs` than the following rows are, in any order of rows.
    distance = np.abs(theirs[inner] - ours[inner]).mean()
    return bool(0 < distance <= 2 * np.abs(ours[inner + 1] - ours[inner]).mean())


def refuse_time_limits(
    steps: Mapping[str, Any], name: str, says_why: bool, time_limit: int | None
) -> None:
    """Refuses a file whose only flag, `name`, may be set at time limits too.

    With `says_why`, its name is one for terminations, which is believed unless the steps belie it.
    """
    flag = steps["terminated"]
    breaks = _breaks(steps)
    stops = np.flatnonzero(np.append((flag[:-1] | breaks), True))
    lengths = np.diff(stops, prepend=-1)
    longest = lengths.max()
    at_longest = flag[stops[lengths == longest]]
    if not flag[-1] and lengths[-1] == longest:
        at_longest = at_longest[:-1]  # the last episode is still open
    sign = None
    if 2 * np.count_nonzero(breaks & ~flag[:-1]) > np.count_nonzero(~flag[:-1]):
        sign = None if says_why else "the steps are not in time order"
    elif longest > 1 and len(at_longest) and at_longest.all():
        if len(at_longest) > 1:
            sign = f"{len(at_longest):,} episodes end after {longest:,} steps and none later"
        elif time_limit and longest >= time_limit:
            sign = f"an episode ends after {longest:,} steps, and the time limit is {time_limit:,}"
    if sign:
        raise ValueError(
            f"{name} may mark time limits as well as terminations: {sign}. Save the time limits "
            f"as timeouts, and only the other ends as terminals. If there are no time limits, save "
            f"timeouts that are all false."
        )


def _breaks(steps: Mapping[str, Any]) -> np.ndarray:
    """Says for each row but the last whether the following one starts elsewhere than it leads."""
    breaks = np.zeros(len(steps["reward"]) - 1, bool)
    if steps["next_obs"] is None:
        return breaks
    leaves = (pytree.tree_leaves(steps[part]) for part in ("obs", "next_obs"))
    for obs, next_obs in zip(*leaves, strict=True):
        for start in range(0, len(breaks), rows := _piece_rows([obs])):
            stop = min(start + rows, len(breaks))
            breaks[start:stop] |= _flat(obs[start + 1 : stop + 1] != next_obs[start:stop]).any(1)
    return breaks


def _piece_rows(arrays: list[Any]) -> int:
    return max(PIECE_BYTES // (8 * sum(math.prod(array.shape[1:]) for array in arrays)), 2)


def _flat(rows: np.ndarray) -> np.ndarray:
    return rows.reshape(len(rows), -1)
