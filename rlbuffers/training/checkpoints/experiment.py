"""A run is one experiment: what a resume may change, and the record of what it has changed."""

import contextlib
import copy
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import DictConfig, open_dict

from rlbuffers.training.checkpoints import run_folder
from rlbuffers.training.checkpoints.folder import CheckpointFolder, read_model
from rlbuffers.training.config.roles import Role, as_text, flattened, identity
from rlbuffers.training.config.schema import ROLES, RunConfig, resolved
from rlbuffers.training.errors import UsageError
from rlbuffers.training.loop.collector import Progress

_MOST_LINES = 6


class Difference(NamedTuple):
    key: str
    was: Any
    now: Any


class Experiment:
    """The config that a command gives, held against that of the run which it continues, if any.

    It refuses what that run cannot take, and writes nothing before `record`.
    """

    def __init__(self, config: RunConfig, given: DictConfig, folder: Path) -> None:
        self._given, self._folder = given, folder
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
        self._saved = run_folder.read_config(folder)
        self._differences = differences(self._saved, given)
        self._refuse_what_is_another_experiment(config)
        self.stays_ended = (
            config.resume == "auto"
            and run_folder.read_result(folder).get("stopped_by_callback", False)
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
                config.eval = self._given.eval
        run_folder.write_config(self._folder, config)

    def _changes(self, saved: dict[str, Any], step: int) -> list[dict[str, Any]]:
        """An earlier change whose steps have been lost, or that took none, counts from here."""
        changes = [change for change in saved.get("changes", []) if change["step"] < step]
        undone = [c for c in saved.get("changes", []) if c["step"] >= step]
        merged: dict[str, dict[str, Any]] = {}
        for change in [*undone, *(each._asdict() for each in self._of(Role.LEARNING))]:
            merged.setdefault(change["key"], {**change, "step": step})["now"] = change["now"]
        real = [c for c in merged.values() if identity(c["was"]) != identity(c["now"])]
        return changes + real if step else []

    def _of(self, role: Role) -> list[Difference]:
        return [each for each in self._differences if ROLES.of(each.key) is role]

    def _refuse_what_is_another_experiment(self, config: RunConfig) -> None:
        folder, learning = self._folder, self._of(Role.LEARNING)
        if task := self._of(Role.TASK):
            raise UsageError(
                f"A resume cannot change the task of {folder}:\n{_listed(task)}\n"
                f"To start a new run from its weights, give init_from={folder} in place of resume. "
                f"To continue it as it was, give only resume={folder}"
            )
        if learning and config.resume == "auto":
            raise UsageError(
                f"{folder} holds a run that learns in another way:\n{_listed(learning)}\n"
                f"For a new run, choose another hydra.run.dir or hydra.sweep.dir. To continue this "
                f"one, give resume={folder} and what is to change."
            )
        if learning and (progress := _newest_progress(folder)).has_finished(config):
            raise UsageError(
                f"{folder} has ended at step {progress.env_steps:,}, so this change would never "
                f"train:\n{_listed(learning)}\nRaise total_steps or stop_at_return too."
            )


def differences(saved: DictConfig, given: DictConfig) -> list[Difference]:
    """A setting that only follows another, by the same reference in both, is left out."""
    before, after = (
        ROLES.absent | {key: each.value for key, each in ROLES.settings(resolved(config)).items()}
        for config in (saved, given)
    )
    written = [dict(flattened(run_folder.as_written(config))) for config in (saved, given)]
    return [
        Difference(key, before.get(key, "absent"), after.get(key, "absent"))
        for key in before | after
        if _differs(key, before, after) and _differs(key, *written)
    ]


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
