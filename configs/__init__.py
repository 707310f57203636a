"""The trainer's Hydra configs. Hydra imports this when it reads them, which adds a resolver."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from omegaconf import OmegaConf


def _run_name(choices: Mapping[str, Any], env_id: str, overrides: Sequence[str]) -> str:
    """The experiment's name, unless the command has chosen another agent or environment."""
    experiment, agent = choices.get("experiment"), choices.get("agent")
    given = {
        key.lstrip("+~"): value for key, _, value in (line.partition("=") for line in overrides)
    }
    replaced = {"agent", "agent._target_", "env.id"} | (
        {"env"} if "experiment" not in given else set()
    )
    if experiment and not replaced & given.keys():
        return experiment
    task = re.sub(r"-v\d+$", "", re.split("[:/]", str(env_id))[-1])
    name = f"{task}_{given.get('agent._target_', agent or 'agent').rpartition('.')[2]}"
    return re.sub(r"\W+", "_", name.lower())


OmegaConf.register_new_resolver("rlbuffers.run_name", _run_name, replace=True)
