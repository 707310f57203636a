"""Finds the real cause behind Hydra's errors, and mends the overrides that it cannot parse."""

import argparse
import importlib
import os
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import OmegaConf

from rlbuffers.training.config import typed
from rlbuffers.training.errors import UsageError

CONFIGS = "rlbuffers.configs"
_NAME = r"[\w./-]{1,200}"  # of a group and a file in it
_OPEN_GROUPS = ("trainer.", "env.kwargs.", "eval.env.kwargs.", "buffer.store.")


def parseable(argument: str) -> str:
    """An override whose value is a plain path, such as ~/größe=2, gets the quotes that it needs."""
    key, _, value = argument.partition("=")
    if not value or not re.fullmatch(r"[+~]*[\w.@/]+", key):
        return argument
    if re.match(r"""['"]?~/""", value):
        value = value.replace("~", os.path.expanduser("~"), 1)  # no shell has done so after a key
    try:
        OverridesParser.create().parse_override(f"{key}={value}")
    except HydraException:
        if re.search(r"""['"\\,\[\]{}]""", value):
            raise UsageError(
                f"Hydra cannot read {argument}. Text with unusual characters needs quotes that get "
                f"past the shell, as in \"{key}='~/my=text'\"."
            ) from None
        value = f"'{value}'"
    return f"{key}={value}"


def refuse_flags(arguments: list[str]) -> None:
    """Many trainers take `--seed 3`, so people try it here."""
    flags = [line.partition("=")[0] for line in arguments if re.match("--(?!help$)", line)]
    known = _known_keys() if flags else []
    for flag in flags:
        if (key := flag[2:].replace("-", "_")) in known:
            raise UsageError(f"Write {key}=VALUE in place of {flag}.")


def as_typed(hydra_config: Any) -> list[str]:
    """The command's overrides. A relative reference in one could not be resolved here."""
    overrides: Any = OmegaConf.to_container(hydra_config.overrides.task)
    return overrides


def require_headers(runtime: Any) -> None:
    """Hydra overlooks `# @package` below anything else, and then misplaces the file's keys."""
    folders = [source.path for source in runtime.config_sources if source.schema == "file"]
    _require_headers(folders, runtime.choices)


def _require_headers_on_the_command_line() -> None:
    """Checks the files that the command names, where Hydra has failed before it listed them."""
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--config-dir", "-cd", action="append", default=[])
    options, overrides = parser.parse_known_args(sys.argv[1:])
    pairs = (line.lstrip("+").partition("=") for line in overrides)
    _require_headers(options.config_dir, {k: v for k, _, v in pairs if re.fullmatch(_NAME, k + v)})


def _require_headers(own_folders: Iterable[str], choices: Mapping[str, str]) -> None:
    folders = [*own_folders, *importlib.import_module(CONFIGS).__path__]
    for group, choice in choices.items():
        files = [Path(folder, group.partition("@")[0], f"{choice}.yaml") for folder in folders]
        for file in filter(Path.is_file, files):
            lines = file.read_text(encoding="utf-8", errors="replace").splitlines()
            headers = [i for i, line in enumerate(lines) if re.match(r"\W*#\s*@package\s", line)]
            above = [*lines[: headers[0] + 1]] if headers else []
            if any(line.strip() and not re.match(r"\s*#\s*@", line) for line in above):
                raise UsageError(
                    f"{file}, line {headers[0] + 1}: `# @package _global_` must be the very first "
                    f"thing in the file. Remove the comment, --- or byte-order mark before it."
                )


def blame_experiment(error: typed.UnknownKey, hydra_config: Any) -> UsageError:
    """An experiment's keys were written for its own agent, network and environment."""
    choices, group = hydra_config.runtime.choices, error.key.partition(".")[0]
    if group == "experiment":
        return UsageError(
            f"The file of experiment={choices[group]} must begin with `# @package _global_`."
        )
    overrides = [line for line in as_typed(hydra_config) if not line.startswith("experiment=")]
    try:
        without = hydra.compose("config", [*overrides, f"{group}={choices[group]}", "~experiment"])
    except (HydraException, KeyError):
        return error
    parent, _, name = error.key.rpartition(".")
    if name in (OmegaConf.select(without, parent) or ()):
        return error
    return UsageError(
        f"experiment={choices['experiment']} sets {error.key}, which does not fit "
        f"{group}={choices[group]}. Drop it with '~{error.key}', or leave the experiment out."
    )


def explained(error: Exception) -> str:
    if isinstance(error, UnicodeError):
        return f"A config file is not UTF-8, so save it as that: {error}"
    if isinstance(error, MissingConfigException) and error.options:
        return f"There is no {error.missing_cfg_file}. Choose from: {', '.join(error.options)}."
    if isinstance(error, OverrideParseException) and "=" not in error.override:
        return f"{error.override} has no value. Write each setting as key=value, without spaces."
    try:
        if isinstance(error, HydraException):
            _require_headers_on_the_command_line()
    except UsageError as cause:
        return str(cause)
    match = re.match(r"Could not override '([^']+)'\.\s+To append", str(error))
    if match is None:
        return str(error).split("\nConfig search path")[0].strip()
    if (key := match[1]).startswith(_OPEN_GROUPS):
        return f"{key} is not in the config. If it is spelled right, add it with +{key}=..."
    return str(typed.unknown_key(key, _known_keys()))


def _known_keys() -> list[str]:
    def walk(node: Any, prefix: str) -> list[str]:
        parts = node.items() if isinstance(node, dict) else []
        return [name for k, v in parts for name in walk(v, f"{prefix}{k}.") or [f"{prefix}{k}"]]

    GlobalHydra.instance().clear()
    with hydra.initialize_config_module(CONFIGS, version_base="1.3"):
        groups = hydra.compose("config", return_hydra_config=True).hydra.runtime.choices
        chosen = [line for line in sys.argv[1:] if line.partition("=")[0] in groups]
        try:
            return [*groups, *walk(OmegaConf.to_container(hydra.compose("config", chosen)), "")]
        except HydraException:
            return list(groups)
