"""The command line: `python train.py`, installed as `rlbuffers-train`."""

import json
import os
import re
import sys
import traceback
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
from rlbuffers.training import run_folder, typed
from rlbuffers.training.errors import RunFailed, UsageError
from rlbuffers.training.policy import evaluate
from rlbuffers.training.run import train

_CONFIGS = "rlbuffers.configs"


def main() -> None:
    asked = os.environ.get("HYDRA_FULL_ERROR")
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then leaves errors to us
    try:
        _dispatch(sys.argv[1:])
    except (UsageError, HydraException, OmegaConfBaseException, YAMLError) as error:
        _fail(_explained(error), 2, error if asked == "1" else None)
    except (RunFailed, BadIndexError) as error:
        _fail(str(error), 1, error if asked == "1" else error.__cause__)
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        if asked is None:
            del os.environ["HYDRA_FULL_ERROR"]


def _dispatch(arguments: list[str]) -> None:
    if "" not in sys.path:
        sys.path.append("")  # an installed command finds the user's modules as a script would
    for argument in arguments if not any(a.startswith("-") for a in arguments) else []:
        key, _, value = argument.partition("=")
        if key in ("resume", "evaluate") and value not in ("auto", "null"):
            _open_run(key, value.strip("'\""), arguments)
            return
    is_helper = any(
        os.environ.get(name, "0") != "0" for name in ("RANK", "NODE_RANK", "SLURM_PROCID")
    )
    if is_helper:  # rank 0 tells it the folder
        sys.argv += ["hydra.run.dir=.", "hydra.output_subdir=null"]
    hydra.main(f"pkg://{_CONFIGS}", "config", version_base="1.3")(_job)()


def _job(config: DictConfig) -> float:
    """Returns `eval_return`, for Hydra's sweepers."""
    hydra_config = HydraConfig.get()
    for key in ("evaluate", "resume"):
        if config.get(key) not in (None, "auto"):
            return _open_run(key, str(config[key]), list(hydra_config.overrides.task))
    if config.get("evaluate"):
        raise UsageError("evaluate needs the folder of a run. Only resume can be auto.")
    if hydra_config.mode == RunMode.MULTIRUN and config.trainer.get("devices", 1) != 1:
        raise UsageError("--multirun cannot start several ranks. Run each setting on its own.")
    choices = hydra_config.runtime.choices
    with open_dict(config):
        config.choices = {key: choices[key] for key in choices if not key.startswith("hydra")}
    return _announce(train(config, hydra_config.runtime.output_dir))


def _open_run(verb: str, path: str, overrides: list[str]) -> float:
    """The saved config takes the place of the defaults, and the overrides apply to it."""
    folder = run_folder.run_of(path)
    if verb == "resume" and folder != Path(path).expanduser().resolve():
        raise UsageError(f"resume takes the folder of a run, and finds the checkpoint: {folder}")
    saved: Any = OmegaConf.load(folder / run_folder.CONFIG)
    choices, kept = saved.get("choices", {}), []
    for line in overrides:
        key, _, value = line.lstrip("+").partition("=")
        if key == "debug":
            kept.append(f"++debug.sync={value == 'sync'}")
        elif key in choices and value != choices[key]:
            raise UsageError(f"This run has {key}={choices[key]}, so it cannot take {line}.")
        elif key == "hydra.run.dir" and verb == "resume" and Path(value).resolve() != folder:
            raise UsageError(f"A run resumes in its own folder. To branch off, copy {folder}.")
        elif key in ("resume", "evaluate") and key != verb:
            raise UsageError("Give resume or evaluate, not both.")
        elif key not in (*choices, verb) and not key.startswith("hydra"):
            kept.append(line)
    GlobalHydra.instance().clear()
    with hydra.initialize_config_dir(str(folder), version_base="1.3"):
        config = hydra.compose(run_folder.CONFIG, kept)
    if verb == "evaluate":
        return _announce(evaluate(config, path))
    config.resume = "auto"
    return _announce(train(config, folder))


def _announce(result: dict[str, Any]) -> float:
    if all(os.environ.get(name, "0") == "0" for name in ("RANK", "NODE_RANK", "LOCAL_RANK")):
        print(json.dumps(result))
    return result["eval_return"]


def _explained(error: Exception) -> str:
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
        return [name for k, v in parts for name in (f"{prefix}{k}", *walk(v, f"{prefix}{k}."))]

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
