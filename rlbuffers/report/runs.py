"""Finds the folders of runs, and reads their configs and results."""

import json
import math
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

_CONFIG, _RESULT = "config.yaml", "result.json"
# A job that fails before it trains leaves only Hydra's folder.
_SIGNS_OF_A_RUN = {_CONFIG, _RESULT, ".hydra"}
# Hydra and W&B keep a config.yaml of their own in a run's folder.
_PARTS_OF_A_RUN = {".hydra", "wandb", "checkpoints"}


class UnusableRun(Exception):
    """Says why a run is left out."""


@dataclass(frozen=True)
class Run:
    folder: Path
    config: dict[str, Any]
    result: dict[str, Any]

    @property
    def seed(self) -> int:
        return int(self.config["seed"])

    @property
    def is_offline(self) -> bool:
        """Its steps are then updates, and only its evaluations have returns."""
        return bool(self.config.get("offline"))


def find_runs(roots: Iterable[Path]) -> list[Path]:
    """Lists each run once, however many roots or links lead to it."""

    def fail(error: OSError) -> None:
        raise error

    found, seen = [], set[Path]()
    for root in roots:
        for name, folders, files in os.walk(root, onerror=fail, followlinks=True):
            folder = Path(name)
            if folder.resolve() in seen:
                folders.clear()
                continue
            seen.add(folder.resolve())
            if _SIGNS_OF_A_RUN.intersection(folders + files):
                found.append(folder)
                folders[:] = set(folders) - _PARTS_OF_A_RUN
            folders.sort()
    # Hydra numbers the jobs of a sweep, and job 10 comes after job 9.
    return sorted(found, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), str(path)))


def read_run(folder: Path) -> Run:
    if not (folder / _RESULT).exists():
        raise UnusableRun(f"unfinished: it has no {_RESULT}")
    return Run(folder, _read_config(folder / _CONFIG), _read_result(folder / _RESULT))


def _read_config(path: Path) -> dict[str, Any]:
    try:
        config: Any = OmegaConf.to_container(OmegaConf.load(path), resolve=True)
    except (OSError, ValueError, yaml.YAMLError, OmegaConfBaseException) as error:
        raise _unreadable(path, error) from error
    _require_numbers(path, config, ["seed", "total_steps", "log_every"])
    # A file that was cut off is often still YAML, and would pass for another experiment.
    for group in ("env", "agent", "buffer", "trainer"):
        if not isinstance(config.get(group), dict):
            raise UnusableRun(f"damaged: {path.name} has no {group} settings")
    changes = config.get("changes", [])
    for change in changes if isinstance(changes, list) else [changes]:
        _require_numbers(path, change, ["step"])
        if not {"key", "was", "now"} <= change.keys():
            raise UnusableRun(f"damaged: one of the changes in {path.name} is cut off")
    return config


def _read_result(path: Path) -> dict[str, Any]:
    try:
        result = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise _unreadable(path, error) from error
    _require_numbers(path, result, ["eval_return", "env_steps"])
    return result


def _require_numbers(path: Path, contents: Any, keys: list[str]) -> None:
    for key in keys:
        if not isinstance(contents, dict) or key not in contents:
            raise UnusableRun(f"damaged: {path.name} has no {key}")
        value = contents[key]
        if type(value) not in (int, float) or not math.isfinite(value):
            raise UnusableRun(f"damaged: {key} in {path.name} is {value!r}, not a finite number")


def _unreadable(path: Path, error: Exception) -> UnusableRun:
    cause = getattr(error, "strerror", None) or str(error).partition("\n")[0]
    return UnusableRun(f"damaged: {path.name} cannot be read ({cause})")
