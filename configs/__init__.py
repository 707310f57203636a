"""The trainer's Hydra configs. Hydra imports this when it reads them, which adds resolvers."""

import re
from collections.abc import Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf


def _run_name(*, _root_: DictConfig) -> str:
    """The experiment's name, unless the command has chosen another agent or environment."""
    choices: Mapping[str, Any] = _root_.hydra.runtime.choices
    overrides: Any = OmegaConf.to_container(_root_.hydra.overrides.task)  # as typed, unresolved
    experiment, agent = choices.get("experiment"), choices.get("agent")
    given = {
        key.lstrip("+~"): value for key, _, value in (line.partition("=") for line in overrides)
    }
    replaced = {"agent", "agent._target_", "env.id"} | (
        {"env"} if "experiment" not in given else set()
    )
    if any("," in given.get(key, "") for key in ("experiment", *replaced)):
        return "sweep"
    if experiment and not replaced & given.keys():
        return experiment
    task = re.sub(r"-v\d+$", "", re.split("[:/]", str(_root_.env.id))[-1])
    name = f"{task}_{given.get('agent._target_', agent or 'agent').rpartition('.')[2]}"
    return re.sub(r"\W+", "_", name.lower())


OmegaConf.register_new_resolver("rlbuffers.run_name", _run_name, replace=True)
OmegaConf.register_new_resolver("rlbuffers.if", lambda test, a, b: a if test else b, replace=True)
# Hydra hands a sweep's cache on to its jobs, so they all get the sweep's value.
OmegaConf.register_new_resolver("rlbuffers.once", lambda value: value, replace=True, use_cache=True)
