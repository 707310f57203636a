"""The command line: `python train.py`, installed as `rlbuffers-train`.

torch and Lightning take seconds to import, so they wait until the settings have been read.
"""

import argparse
import contextlib
import functools
import gc
import math
import os
import shutil
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, open_dict
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from rlbuffers import training
from rlbuffers.training import ending
from rlbuffers.training.config import mistakes, typed
from rlbuffers.training.config.schema import checked_config, resolved
from rlbuffers.training.errors import RunFailed, UsageError, setting_up

_USAGE_ERRORS = (UsageError, HydraException, OmegaConfBaseException, YAMLError, UnicodeError)


def main() -> None:
    asked = os.environ.get("HYDRA_FULL_ERROR")
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then leaves errors to us
    if "" not in sys.path:
        sys.path.append("")  # an installed command finds the user's modules as a script would
    given = sys.argv
    process = os.getpid()
    failures: list[int] = []

    def job(config: DictConfig) -> float:
        """Returns `eval_return`, for Hydra's sweepers. A job that fails gives them the worst."""
        hydra_config = HydraConfig.get()
        sweeping = hydra_config.mode == RunMode.MULTIRUN
        if sweeping and "minimize" in str(hydra_config.sweeper.get("direction")):
            remedy = "Add hydra.sweeper.direction=maximize."
            sys.exit(_report(UsageError(f"The sweeper would minimise the return. {remedy}"), False))
        try:
            return _job(config)
        except Exception as error:
            if os.getpid() != process:  # the launcher that started this process reports it
                raise
            failures.append(_report(error, asked == "1"))
            if not sweeping:
                _remove_unused_folder(hydra_config)
                sys.exit(failures[0])
            return -math.inf

    try:
        sys.argv = [given[0], *map(mistakes.parseable, given[1:])]
        arguments = sys.argv[1:]
        mistakes.refuse_flags(arguments)
        for argument in [] if any(a.startswith("-") for a in arguments) else arguments:
            key, _, value = argument.partition("=")
            if key in ("resume", "evaluate") and value not in ("auto", "null"):
                _open_run(key, value.strip("'\""), arguments)
                return
        # Python 3.14 checks that each help is text, and one of Hydra's is not.
        with (
            mock.patch.object(argparse.ArgumentParser, "_check_help", create=True),
            contextlib.suppress(*([BrokenPipeError] if "--help" in arguments else [])),  # | head
        ):
            hydra.main(f"pkg://{mistakes.CONFIGS}", "config", version_base="1.3")(job)()
    except Exception as error:
        sys.exit(_report(error, asked == "1"))
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        sys.argv = given
        if asked is None:
            del os.environ["HYDRA_FULL_ERROR"]
    if failures:
        print(f"Error: {len(failures)} of the sweep's jobs failed.", file=sys.stderr)
        sys.exit(1)


def _job(config: DictConfig) -> float:
    hydra_config = HydraConfig.get()
    overrides = mistakes.as_typed(hydra_config)
    mistakes.require_headers(hydra_config.runtime)
    for key in ("evaluate", "resume"):
        if config.get(key) not in (None, "auto"):
            return _open_run(key, str(config[key]), overrides)
    if config.get("evaluate"):
        raise UsageError("evaluate needs the folder of a run. Only resume can be auto.")
    sweeping = hydra_config.mode == RunMode.MULTIRUN
    if sweeping and config.trainer.get("devices", 1) != 1:
        raise UsageError("--multirun cannot start several ranks. Run each setting on its own.")
    place = "sweep" if sweeping else "run"
    if config.get("resume") and "${now" in str(getattr(hydra_config, place)):
        raise UsageError(f"resume=auto needs the same folder each time. Set hydra.{place}.dir.")
    choices = hydra_config.runtime.choices
    with open_dict(config):
        config.choices = {k: choices[k] for k in choices if not k.startswith(("hydra", "agent_d"))}
    try:
        with setting_up():
            checked_config(resolved(config))
        return _start_run(config, Path(hydra_config.runtime.output_dir), overrides)
    except typed.UnknownKey as error:
        raise mistakes.blame_experiment(error, hydra_config) from None


def _remove_unused_folder(hydra_config: Any) -> None:
    """Hydra has made a folder for the command. Reports would take it for an unfinished run."""
    folder = Path(hydra_config.runtime.output_dir)
    is_own = "%f}" in str(hydra_config.run)  # named by the microsecond, as it is by default
    if is_own and {path.name for path in folder.glob("*")} in ({".hydra"}, {".hydra", ".lock"}):
        shutil.rmtree(folder)


def _start_run(config: DictConfig, folder: Path, overrides: list[str]) -> float:
    train = _load_trainer()
    from rlbuffers.training.lightning import slurm

    if earlier := slurm.earlier_run(folder, overrides):
        folder, config.resume = earlier, "auto"
    slurm.mark(folder, overrides)
    return train(config, folder)["eval_return"]


@functools.cache
def _load_trainer() -> Callable[[DictConfig, Path], dict[str, Any]]:
    train = training.train
    gc.freeze()  # the imported objects live until exit, and a full scan of them takes a second
    return train


def _open_run(mode: str, path: str, overrides: list[str]) -> float:
    """The saved config takes the place of the defaults, and the overrides apply to it."""
    from rlbuffers.training.checkpoints import run_folder

    folder = run_folder.run_of(path)
    if mode == "resume" and folder != Path(path).expanduser().resolve():
        raise UsageError(f"resume takes the folder of a run, and finds the checkpoint: {folder}")
    saved = run_folder.read_config(folder)
    choices = saved.get("choices", {})
    kept = ["trainer.accelerator=auto"] if mode == "evaluate" else []
    for line in overrides:
        key, _, value = line.lstrip("+").partition("=")
        if key == "debug":
            kept.append(f"++debug.sync={value == 'sync'}")
        elif key in choices and value != choices[key]:
            raise UsageError(
                f"This run has {key}={choices[key]}, so it cannot take {line}. For a new run "
                f"from its weights, give all its settings and init_from={folder}"
            )
        elif (
            key == "hydra.run.dir"
            and mode == "resume"
            and Path(value.strip("'\"")).resolve() != folder
        ):
            raise UsageError(f"A run resumes in its own folder. To branch off, copy {folder}.")
        elif key in ("resume", "evaluate") and key != mode:
            raise UsageError("Give resume or evaluate, not both.")
        elif key not in (*choices, mode) and not key.startswith("hydra"):
            # The run may be older than the key. One that is no setting is refused further on.
            kept.append(line if line.startswith(("+", "~")) else f"++{line}")
    GlobalHydra.instance().clear()
    with hydra.initialize_config_dir(str(folder), version_base="1.3"):
        config = hydra.compose(run_folder.CONFIG, kept)
    if mode == "evaluate":
        from rlbuffers.training.policy import evaluate

        result = evaluate(config, path)
        ending.after_evaluating(result, config.eval.get("video"))
        return result["eval_return"]
    config.resume = "."  # not "auto", which may not change how the run learns
    return _load_trainer()(config, folder)["eval_return"]


def _report(error: Exception, full_traceback: bool) -> int:
    """Prints the error, and returns the exit code for it."""
    is_usage = isinstance(error, _USAGE_ERRORS)
    is_known = not is_usage and _is_known_failure(error)
    if full_traceback or not (is_usage or is_known):
        traceback.print_exception(error)
    elif is_known and error.__cause__:
        traceback.print_exception(error.__cause__)
    print(f"Error: {mistakes.explained(error) if is_usage else error}", file=sys.stderr)
    return 2 if is_usage else 1


def _is_known_failure(error: Exception) -> bool:
    from rlbuffers.ops import BadIndexError

    return isinstance(error, RunFailed | BadIndexError)
