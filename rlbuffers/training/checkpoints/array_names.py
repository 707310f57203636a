"""Which arrays of a file are which part of a step, under the names that people give them."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from rlbuffers.training.checkpoints.limits import FLAGS, require_within

# Each part's names, of which D4RL's comes first. If a file has several, the earliest is used.
NAMES = {
    "obs": ("observations", "observation", "obs", "states", "state"),
    "action": ("actions", "action", "acts", "act"),
    "reward": ("rewards", "reward", "rews", "rew"),
    "next_obs": (
        *("next_observations", "next_observation", "next_obs", "obs_next", "new_obs", "obs2"),
        *("next_states", "next_state"),
    ),
    "terminated": ("terminals", "terminal", "terminations", "terminated", "is_terminal"),
    "truncated": ("timeouts", "timeout", "truncations", "truncated"),
    "ended": ("episode_terminals", "dones", "done", "is_last"),  # for either reason
}
_FLAGS = ("terminated", "truncated", "ended")


class Dataset(NamedTuple):
    steps: dict[str, Any]  # the arguments of `from_transitions`
    names: dict[str, str]  # what the file calls those that it has
    notes: list[str]  # what its user should know about how it was read


def read_steps(file: Mapping[str, Any]) -> Dataset:
    """Only the arrays that are used are taken from `file`, and only the flags are read."""
    names = _names_in(file)
    steps = {part: file[name] for part, name in names.items() if part not in _FLAGS}
    if not (shape := getattr(steps["reward"], "shape", ())):
        raise ValueError(f"{names['reward']} must be an array with an entry for each step.")
    flags = {part: _flags(file, names[part], shape[0]) for part in _FLAGS if part in names}
    notes = []
    if unused := sorted(set(file) - set(names.values())):
        notes.append(f"These arrays are not used: {', '.join(unused)}.")
    if "next_obs" not in names:
        _refuse_unread_next_obs(unused)
    if list(flags) == ["ended"] and flags["ended"].any():
        _refuse_time_limits(flags["ended"], names["ended"])
        notes.append(
            f"{names['ended']} does not say why an episode ended, so all are taken as "
            f"terminations. If some were time limits, save those as timeouts beside it."
        )
    never = np.zeros(shape[0], bool)
    ended = flags.get("ended", never)
    terminated = flags.get("terminated", ended & ~flags.get("truncated", never))
    truncated = flags.get("truncated", ended & ~terminated)
    ends = {"terminated": terminated, "truncated": truncated}
    return Dataset({"next_obs": None} | steps | ends, names, notes)


def _names_in(file: Mapping[str, Any]) -> dict[str, str]:
    names = {}
    for part, known in NAMES.items():
        found = [name for each in known for name in file if _plain(name) == _plain(each)]
        if found:
            names[part] = known[0] if known[0] in found else found[0]
    if "terminated" in names and "truncated" in names:
        names.pop("ended", None)
    needed = ["obs", "action", "reward"]
    if "ended" not in names:  # with next observations, a time limit shows as a break
        needed += ["terminated"] if "next_obs" in names else ["terminated", "truncated"]
    if missing := [part for part in needed if part not in names]:
        remedy = "Save them under these names."
        if missing == ["truncated"]:
            remedy = (
                "Without timeouts or next_observations, a time limit would join two episodes. "
                "Save either; timeouts may be all zeros."
            )
        raise ValueError(
            f"It lacks {', '.join(NAMES[part][0] for part in missing)}. It has "
            f"{', '.join(list(file)[:12])}. {remedy}"
        )
    return names


def _plain(name: str) -> str:
    return re.sub(r"[-_ ]", "", name.lower())


def _flags(file: Mapping[str, Any], name: str, steps: int) -> np.ndarray:
    array = file[name]
    if (shape := getattr(array, "shape", None)) not in ((steps,), (steps, 1)):
        raise ValueError(f"{name} has shape {shape}, but needs a flag for each of {steps} steps.")
    require_within(array, FLAGS, name)
    return np.asarray(array[:]).reshape(steps) != 0


def _refuse_unread_next_obs(unused: list[str]) -> None:
    """The following rows must not stand in for next observations that the file has."""
    for name in unused:
        rest, marks = re.subn("next|prime|new", "", _plain(name))
        if marks and (rest in ("", "s", "o") or rest.startswith(("ob", "state"))):
            raise ValueError(
                f"{name} may be the next observations, but is no name that is known for them. "
                f"Save it as next_observations, or leave it out."
            )


def _refuse_time_limits(ended: np.ndarray, name: str) -> None:
    """A time limit shows as several episodes that share the greatest length."""
    lengths = np.diff(np.flatnonzero(ended), prepend=-1)
    longest = lengths.max()
    if longest > 1 and (count := np.count_nonzero(lengths == longest)) > 1:
        raise ValueError(
            f"{name} does not say why an episode ended, and {count:,} episodes end after "
            f"{longest:,} steps, as under a time limit. Save the time limits as timeouts beside "
            f"it, or rename it to terminals if there are none."
        )
