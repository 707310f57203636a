"""Which task some data is from, and the refusal of data from another."""

import contextlib
import dataclasses
import json
import re
from pathlib import Path
from typing import Any

from omegaconf import DictConfig

from rlbuffers.training.checkpoints import run_folder
from rlbuffers.training.config.roles import Role, as_text, flattened, identity
from rlbuffers.training.config.schema import ROLES, EnvConfig, checked_config, resolved
from rlbuffers.training.datasets.names import TASK

Task = dict[str, Any]  # the settings that decide what a step is, by their keys

# These change no step, and nor does a value that follows the number of environments.
_HARMLESS = ("env.kwargs.max_episode_steps", "env.kwargs.render_mode", "env.kwargs.num_threads")
_PER_ENV = "${env.num_envs}"
_REPEAT = "env.action_repeat"
_ALE_FRAME_SKIP = 4


def task_of(config: DictConfig) -> Task:
    task = _task(checked_config(resolved(config)).env)
    written = flattened(run_folder.as_written(config))
    return task | {key: value for key, value in written if key in task and value == _PER_ENV}


def task_of_checkpoint(snapshot: Path) -> Task | None:
    """The task of the run in whose checkpoint this file lies, if it does."""
    checkpoints = snapshot.resolve().parent.parent
    if checkpoints.name != "checkpoints" or not (checkpoints.parent / run_folder.CONFIG).is_file():
        return None
    return task_of(run_folder.read_config(checkpoints.parent))


def task_in(text: str | bytes) -> Task:
    """Reads the JSON that a record holds."""
    with contextlib.suppress(ValueError):
        if isinstance(task := json.loads(text), dict) and isinstance(task.get("env.id"), str):
            return task
    raise ValueError(
        f"Its {TASK}, which names the task and holds no steps, is damaged. When you cut or join "
        f"records, copy that of one whole, or leave it out."
    )


def require_same_id(dataset_id: str, env: EnvConfig) -> None:
    if _unversioned(dataset_id) != _unversioned(env.id):
        raise ValueError(
            f"It is from another task: env.id is {dataset_id} there, and {env.id} here. Set "
            f"env.id, or to use it anyway, give a file that from_minari(...).save() wrote."
        )


def require_same_task(there: Task, env: EnvConfig, way_around: str) -> None:
    there, here = _task_among(there), _task(env)
    ignored = {*_HARMLESS, *(key for key, value in there.items() if value == _PER_ENV)}
    if _unversioned(there["env.id"]) == _unversioned(env.id):
        ignored.add("env.id")
    if env.clip_rewards:  # the prefill then clips them
        ignored.add("env.clip_rewards")
    if {there.get(_REPEAT), env.action_repeat} == {None, _own_action_repeat(env)}:
        ignored.add(_REPEAT)
    found = [
        f"{key} is {as_text(was)} there, and {as_text(now)} here"
        for key in there | here
        if key not in ignored
        and identity(was := there.get(key, "absent")) != identity(now := here.get(key, "absent"))
    ]
    if found:
        raise ValueError(
            f"It is from another task: {'; '.join(found[:3])}. Give this run the same settings, "
            f"or to use it anyway, {way_around}."
        )


def _own_action_repeat(env: EnvConfig) -> int | None:
    """What `action_repeat=null` stands for, where that is known."""
    if env.vectorization != "native":
        return 1
    return env.kwargs.get("frameskip", _ALE_FRAME_SKIP) if env.id.startswith("ALE/") else None


def _task(env: EnvConfig) -> Task:
    settings = ROLES.settings({"env": dataclasses.asdict(env)})
    return _task_among({key: setting.value for key, setting in settings.items()})


def _task_among(given: dict[str, Any]) -> Task:
    """A setting that is newer than the data has the value that stands for its absence."""
    values = ROLES.absent | given
    return {k: v for k, v in values.items() if k.startswith("env.") and ROLES.of(k) is Role.TASK}


def _unversioned(env_id: str) -> str:
    return re.sub(r"^.*:|-v\d+$", "", env_id)
