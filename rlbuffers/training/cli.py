"""The command line: `python train.py`, installed as `rlbuffers-train`."""

import contextlib
import gc
import json
import os
import re
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from rlbuffers.ops import BadIndexError
from rlbuffers.training.checkpoints import run_folder
from rlbuffers.training.config import typed
from rlbuffers.training.errors import RunFailed, UsageError
from rlbuffers.training.policy import evaluate
from rlbuffers.training.run import train

_CONFIGS = "rlbuffers.configs"

# The imported objects live until exit, and scanning them takes a second at each full collection.
gc.freeze()


def main() -> None:
    asked = os.environ.get("HYDRA_FULL_ERROR")
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then leaves errors to us
    if "" not in sys.path:
        sys.path.append("")  # an installed command finds the user's modules as a script would

    def job(config: DictConfig) -> float:
        with _reporting(asked == "1"):
            return _job(config)

    try:
        with _reporting(asked == "1"):
            arguments = sys.argv[1:]
            for argument in [] if any(a.startswith("-") for a in arguments) else arguments:
                key, _, value = argument.partition("=")
                if key in ("resume", "evaluate") and value not in ("auto", "null"):
                    _open_run(key, value.strip("'\""), arguments)
                    return
            hydra.main(f"pkg://{_CONFIGS}", "config", version_base="1.3")(job)()
    finally:
        if asked is None:
            del os.environ["HYDRA_FULL_ERROR"]


@contextlib.contextmanager
def _reporting(full_traceback: bool) -> Iterator[None]:
    try:
        yield
    except (UsageError, HydraException, OmegaConfBaseException, YAMLError, UnicodeError) as error:
        _fail(_explained(error), 2, error if full_traceback else None)
    except (RunFailed, BadIndexError) as error:
        _fail(str(error), 1, error if full_traceback else error.__cause__)
    except KeyboardInterrupt:
        sys.exit(130)


def _job(config: DictConfig) -> float:
    """Returns `eval_return`, for Hydra's sweepers."""
    hydra_config = HydraConfig.get()
    for key in ("evaluate", "resume"):
        if config.get(key) not in (None, "auto"):
            return _open_run(key, str(config[key]), list(hydra_config.overrides.task))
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
        config.choices = {key: choices[key] for key in choices if not key.startswith("hydra")}
    return train(config, hydra_config.runtime.output_dir)["eval_return"]


def _open_run(mode: str, path: str, overrides: list[str]) -> float:
    """The saved config takes the place of the defaults, and the overrides apply to it."""
    folder = run_folder.run_of(path)
    if mode == "resume" and folder != Path(path).expanduser().resolve():
        raise UsageError(f"resume takes the folder of a run, and finds the checkpoint: {folder}")
    saved: Any = OmegaConf.load(folder / run_folder.CONFIG)
    choices = saved.get("choices", {})
    kept = ["trainer.accelerator=auto"] if mode == "evaluate" else []
    for line in overrides:
        key, _, value = line.lstrip("+").partition("=")
        if key == "debug":
            kept.append(f"++debug.sync={value == 'sync'}")
        elif key == "eval.episodes" and mode == "evaluate":
            kept.append(f"eval.final_episodes={value}")
        elif key in choices and value != choices[key]:
            raise UsageError(f"This run has {key}={choices[key]}, so it cannot take {line}.")
        elif key == "hydra.run.dir" and mode == "resume" and Path(value).resolve() != folder:
            raise UsageError(f"A run resumes in its own folder. To branch off, copy {folder}.")
        elif key in ("resume", "evaluate") and key != mode:
            raise UsageError("Give resume or evaluate, not both.")
        elif key not in (*choices, mode) and not key.startswith("hydra"):
            kept.append(line)
    GlobalHydra.instance().clear()
    with hydra.initialize_config_dir(str(folder), version_base="1.3"):
        config = hydra.compose(run_folder.CONFIG, kept)
    if mode == "evaluate":
        print(json.dumps(result := evaluate(config, path)))
        return result["eval_return"]
    config.resume = "auto"
    return train(config, folder)["eval_return"]


def _explained(error: Exception) -> str:
    if isinstance(error, UnicodeError):
        return f"A config file is not UTF-8, so save it as that: {error}"
    if isinstance(error, MissingConfigException) and error.options:
        return f"There is no {error.missing_cfg_file}. Choose from: {', '.join(error.options)}."
    match = re.match(r"Could not override '([^']+)'\.\s+To append", str(error))
    if match is None:
        return str(error).split("\nConfig search path")[0].strip()
    key = match[1]
    if key.startswith(("trainer.", "env.kwargs.", "buffer.store.")):
        return f"{key} is not in the config. If it is spelled right, add it with +{key}=..."
    return str(typed.unknown_key(key, _known_keys()))


def _known_keys() -> list[str]:
    def walk(node: Any, prefix: str) -> list[str]:
        parts = node.items() if isinstance(node, dict) else []
        return [name for k, v in parts for name in walk(v, f"{prefix}{k}.") or [f"{prefix}{k}"]]

    GlobalHydra.instance().clear()
    with hydra.initialize_config_module(_CONFIGS, version_base="1.3"):
        groups = hydra.compose("config", return_hydra_config=True).hydra.runtime.choices
        chosen = [line for line in sys.argv[1:] if line.partition("=")[0] in groups]
        try:
            return [*groups, *walk(OmegaConf.to_container(hydra.compose("config", chosen)), "")]
        except HydraException:
            return list(groups)


def _fail(message: str, code: int, cause: BaseException | None) -> None:
    if cause is not None:
        traceback.print_exception(cause)
    print(f"Error: {message}", file=sys.stderr)
    sys.exit(code)
