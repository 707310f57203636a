"""Which arrays of a file are which part of a step, under the names that people give them."""

import itertools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from rlbuffers.memory.field import Field
from rlbuffers.memory.nest import Nest
from rlbuffers.training.datasets import misreadings
from rlbuffers.training.datasets.layout import LAYOUT, FileArray, arrays_in, fitted
from rlbuffers.training.datasets.limits import FLAGS, require_within

# Each part's names, of which D4RL's comes first. If a file has several, the earliest is used.
NAMES = {
    "obs": ("observations", "observation", "obs", "states", "state"),
    "action": ("actions", "action", "acts", "act"),
    "reward": ("rewards", "reward", "rews", "rew"),
    "next_obs": (
        *("next_observations", "next_observation", "next_obs", "obs_next", "new_obs", "obs2"),
        *("next_states", "next_state"),
    ),
    "terminated": ("terminals", "terminal", "terminations", "terminated"),
    "truncated": ("timeouts", "timeout", "truncations", "truncated"),
    "ended": ("episode_terminals", "dones", "done"),  # for either reason
}
TASK = "rlbuffers_task"  # in a record: the bytes of the JSON that names its task
_FLAGS = ("terminated", "truncated", "ended")
_KNOWN = {name.replace("_", "") for names in NAMES.values() for name in names}
_SCALAR = Field((), "float32")


class Dataset(NamedTuple):
    steps: dict[str, Any]  # the arguments of `from_transitions`
    names: dict[str, str]  # what the file calls those that it has
    notes: list[str]  # what its user should know about how it was read


def read_steps(
    file: Mapping[str, Any], fields: Mapping[str, Nest], time_limit: int | None
) -> Dataset:
    """Reads the steps of `file` in the shapes of `fields`. All but the flags stay in the file."""
    _refuse_rows_of_observations(file)
    names = _names_in(file)
    arrays = {part: file[name] for part, name in names.items()}
    if not (shape := getattr(arrays["reward"], "shape", ())) or not shape[0]:
        raise ValueError(f"{names['reward']} must be an array with an entry for each step.")
    nests = {"reward": _SCALAR, **fields, "next_obs": fields["obs"]}
    steps = {
        part: fitted(arrays[part], nests.get(part, _SCALAR), names[part], shape[0])
        for part in dict.fromkeys(["reward", *names])
    }
    flags = {part: _flags(steps.pop(part), names[part]) for part in _FLAGS if part in names}
    never = np.zeros(shape[0], bool)
    ended = flags.get("ended", never)
    terminated = flags.get("terminated", ended & ~flags.get("truncated", never))
    truncated = flags.get("truncated", ended & ~terminated)
    steps = {"next_obs": None, **steps, "terminated": terminated, "truncated": truncated}

    notes = []
    if unused := sorted(set(file) - {*names.values(), TASK}):
        notes.append(f"These arrays are not used: {', '.join(unused)}.")
    if "next_obs" not in names:
        unknown = [name for name in unused if _plain(name) not in _KNOWN]
        misreadings.refuse_unread_next_obs(file, unknown, steps["obs"], terminated | truncated)
    misreadings.refuse_unfilled_rows(steps)
    misreadings.refuse_stored_resets(steps, names.get("next_obs"))
    if len(flags) == 1 and terminated.any():
        (part,) = flags
        misreadings.refuse_time_limits(steps, names[part], part == "terminated", time_limit)
        if part == "ended":
            notes.append(f"{names[part]} shows no time limit, so all are taken as terminations.")
    return Dataset(steps, names, notes)


def _refuse_rows_of_observations(file: Mapping[str, Any]) -> None:
    """RLDS and Dreamer have the same names, but put a step's action and reward in other rows."""
    marks = sorted(name for name in file if _plain(name) in ("isfirst", "islast", "isterminal"))
    if marks and not ("terminals" in file and "timeouts" in file):
        raise ValueError(
            f"It has {', '.join(marks)}, as RLDS and Dreamer do, whose rows are not steps. Of "
            f"each episode, save observation[:-1] as observations, observation[1:] as "
            f"next_observations, is_terminal[1:] as terminals, and (is_last & ~is_terminal)[1:] as "
            f"timeouts. Of actions and rewards, save [:-1] from RLDS, and [1:] from Dreamer."
        )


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
        paths = (path for path, _ in itertools.islice(arrays_in(file, list(file)), 12))
        remedy = f"{LAYOUT} Give them these names, outside any group."
        if missing == ["truncated"]:
            remedy = (
                "Without timeouts or next_observations, a time limit would join two episodes. "
                "Save either; timeouts may be all zeros."
            )
        raise ValueError(
            f"It lacks {', '.join(NAMES[part][0] for part in missing)}. It has "
            f"{', '.join(paths) or 'no arrays of numbers'}. {remedy}"
        )
    return names


def _plain(name: str) -> str:
    """A last underscore stays, since `obs_` is a name for the next `obs`."""
    return re.sub(r"[-_ ](?=.)", "", name.lower())


def _flags(array: FileArray, name: str) -> np.ndarray:
    require_within(array, FLAGS, name)
    return array[:] != 0
