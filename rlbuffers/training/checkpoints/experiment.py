"""A run is one experiment: what a resume may change, and the record of what it has changed."""

import contextlib
import copy
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import DictConfig, OmegaConf, open_dict

from rlbuffers.training.checkpoints import run_folder
from rlbuffers.training.checkpoints.folder import CheckpointFolder, read_model
from rlbuffers.training.checkpoints.state import Progress
from rlbuffers.training.config.roles import Role, as_text, flattened, identity
from rlbuffers.training.config.schema import ROLES, RunConfig, resolved
from rlbuffers.training.errors import UsageError

_MOST_LINES = 6
_ABSENT = "absent"


class Difference(NamedTuple):
    key: str
    was: Any
    now: Any


class Experiment:
    """The config that a command gives, held against that of the run which it continues, if any.

    It refuses what that run cannot take, and writes nothing before `record`.
    """

    def __init__(self, config: RunConfig, given: DictConfig, folder: Path) -> None:
        self._given = given
        self._folder = folder
        self._saved: DictConfig | None = None
        self._differences: list[Difference] = []
        self.stays_ended = False
        if not CheckpointFolder(folder).is_used():
            return
        if config.resume is None:
            raise UsageError(
                f"{folder} already holds a run. Continue it with resume=auto, or choose another "
                f"hydra.run.dir."
            )
        progress = _newest_progress(folder)
        self._saved = _as_trained(run_folder.read_config(folder), progress.env_steps)
        self._differences = differences(self._saved, given)
        self._refuse_what_is_another_experiment(config, progress)
        self.stays_ended = (
            config.resume == "auto"
            and (folder / run_folder.STOPPED).exists()
            and all(each.key != "trainer.callbacks" for each in self._differences)
        )

    def record(self, step: int, will_train: bool) -> None:
        """Writes the config, for a run that goes on from `step`."""
        if self._saved is None:
            run_folder.write_config(self._folder, self._given)
            return
        config = copy.deepcopy(self._given if will_train else self._saved)
        with open_dict(config):
            if will_train:
                config.changes = run_folder.escaped(self._changes(resolved(self._saved), step))
            else:  # nothing else has a part in the result
                periodic = {key: config.eval[key] for key in ("every", "episodes")}
                config.eval = resolved(self._given)["eval"] | periodic
                config.total_steps = min(config.total_steps, max(self._given.total_steps, step))
        run_folder.write_config(self._folder, config)

    def _changes(self, saved: dict[str, Any], step: int) -> list[dict[str, Any]]:
        """Lists all changes. One whose steps were lost, or that took none, counts from here."""
        changes = [change for change in saved.get("changes", []) if change["step"] < step]
        undone = [c for c in saved.get("changes", []) if c["step"] >= step]
        merged: dict[str, dict[str, Any]] = {}
        for change in [*undone, *(each._asdict() for each in self._of(Role.LEARNING))]:
            merged.setdefault(change["key"], {**change, "step": step})["now"] = change["now"]
        real = [c for c in merged.values() if identity(c["was"]) != identity(c["now"])]
        return changes + real if step else []

    def _of(self, role: Role) -> list[Difference]:
        return [each for each in self._differences if ROLES.of(each.key) is role]

    def _refuse_what_is_another_experiment(self, config: RunConfig, progress: Progress) -> None:
        folder, learning = self._folder, self._of(Role.LEARNING)
        if task := self._of(Role.TASK):
            raise UsageError(
                f"A resume cannot change the task of {folder}:\n{_listed(task)}\n"
                f"For a new run from its weights, give all its settings, another folder, and "
                f"init_from={folder}\nTo continue it as it was, give only resume={folder}"
            )
        if learning and config.resume == "auto":
            raise UsageError(
                f"{folder} holds a run that learns in another way:\n{_listed(learning)}\n"
                f"For a new run, choose another hydra.run.dir or hydra.sweep.dir. To continue this "
                f"one, give resume={folder} and what is to change."
            )
        if (start := self._of(Role.START)) and progress.env_steps:
            raise UsageError(
                f"{folder} is at step {progress.env_steps:,}, and this acts only at a run's start:"
                f"\n{_listed(start)}\nFor a new run, choose another folder. To continue this one, "
                f"give only resume={folder}"
            )
        if learning and progress.has_finished(config):
            raise UsageError(
                f"{folder} has ended at step {progress.env_steps:,}, so this change would never "
                f"train:\n{_listed(learning)}\nRaise total_steps or stop_at_return too."
            )


def differences(saved: DictConfig, given: DictConfig) -> list[Difference]:
    """Lists the settings that differ, but none that only follows another by the same reference."""
    before, after = (
        ROLES.absent | {key: each.value for key, each in ROLES.settings(resolved(config)).items()}
        for config in (saved, given)
    )
    written = [dict(flattened(run_folder.as_written(config))) for config in (saved, given)]
    return [
        Difference(key, before.get(key, _ABSENT), after.get(key, _ABSENT))
        for key in before | after
        if _differs(key, before, after) and _differs(key, *written)
    ]


def _as_trained(config: DictConfig, step: int) -> DictConfig:
    """Undoes the changes that no checkpoint has trained with, since their process ended first."""
    changes = resolved(config).get("changes", [])
    with open_dict(config):
        for change in reversed([each for each in changes if each["step"] >= step]):
            config.changes.pop()
            if change["was"] == _ABSENT:
                group, _, name = change["key"].rpartition(".")
                OmegaConf.select(config, group).pop(name, None)
            else:
                was = run_folder.escaped(change["was"])
                OmegaConf.update(config, change["key"], was, merge=False, force_add=True)
    return config


def _differs(key: str, first: dict[str, Any], second: dict[str, Any]) -> bool:
    return (key in first, identity(first.get(key))) != (key in second, identity(second.get(key)))


def _listed(found: list[Difference]) -> str:
    lines = [f"  {key} was {as_text(was)} and is now {as_text(now)}" for key, was, now in found]
    more = [f"  and {len(lines) - _MOST_LINES} more"] if len(lines) > _MOST_LINES else []
    return "\n".join(lines[:_MOST_LINES] + more)


def _newest_progress(folder: Path) -> Progress:
    for checkpoint in CheckpointFolder(folder).newest_first("step"):
        with contextlib.suppress(ValueError):  # restoring tells of the damage
            return Progress(**read_model(checkpoint)["rlbuffers"]["progress"])
    return Progress()
