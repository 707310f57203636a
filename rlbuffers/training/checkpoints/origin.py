"""Holds the task that a dataset came from against the task of the run that it is to fill."""

import dataclasses
import math
import re
from pathlib import Path
from typing import Any

import gymnasium as gym

from rlbuffers.training.checkpoints import run_folder
from rlbuffers.training.config.roles import Role, as_text, flattened, identity
from rlbuffers.training.config.schema import ROLES, EnvConfig, checked_config, resolved

_HARMLESS = ("env.kwargs.max_episode_steps", "env.kwargs.render_mode")  # they change no step


def require_same_id(dataset_id: str, env: EnvConfig) -> None:
    if _unversioned(dataset_id) != _unversioned(env.id):
        raise ValueError(
            f"It is from another task: env.id is {dataset_id} there, and {env.id} here. Set "
            f"env.id, or to use it anyway, prefill from a file that from_minari(...).save() wrote."
        )


def require_same_task(snapshot: Path, env: EnvConfig) -> None:
    """Only a snapshot that lies in a run's checkpoint has a known task."""
    checkpoints = snapshot.resolve().parent.parent
    if checkpoints.name != "checkpoints" or not (checkpoints.parent / run_folder.CONFIG).is_file():
        return
    saved = run_folder.read_config(checkpoints.parent)
    theirs = checked_config(resolved(saved)).env
    there, here = _task(theirs), _task(env)
    written = flattened(run_folder.as_written(saved))
    ignored = {key for key, value in written if value == "${env.num_envs}"}  # Atari's num_threads
    ignored.update(_HARMLESS)
    if _unversioned(theirs.id) == _unversioned(env.id):
        ignored.add("env.id")
    if env.clip_rewards:  # the prefill then clips them
        ignored.add("env.clip_rewards")
    found = [
        f"{key} is {as_text(was)} there, and {as_text(now)} here"
        for key in there | here
        if key not in ignored
        and identity(was := there.get(key, "absent")) != identity(now := here.get(key, "absent"))
    ]
    if found:
        raise ValueError(
            f"It is from another task: {'; '.join(found[:3])}. Give this run the same settings, "
            f"or to use it anyway, copy the file out of its run's folder."
        )


def time_limit(env: EnvConfig) -> int | None:
    """The steps after which Gymnasium cuts an episode off. A task may have a limit of its own."""
    spec = gym.registry.get(env.id.rpartition(":")[2])
    limit = env.kwargs.get("max_episode_steps") or (spec and spec.max_episode_steps)
    return math.ceil(limit / (env.action_repeat or 1)) if limit and limit > 0 else None


def _task(env: EnvConfig) -> dict[str, Any]:
    settings = ROLES.settings({"env": dataclasses.asdict(env)})
    values = ROLES.absent | {key: setting.value for key, setting in settings.items()}
    return {key: value for key, value in values.items() if ROLES.of(key) is Role.TASK}


def _unversioned(env_id: str) -> str:
    return re.sub(r"^.*:|-v\d+$", "", env_id)
