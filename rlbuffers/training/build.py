"""Builds the parts of a run from its config: the process's settings, the agent and the buffer."""

import contextlib
import copy
import math
import random
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import VectorEnv

from rlbuffers.agents import Agent, Normalizer
from rlbuffers.envs.spaces import autoreset_of, fields_of
from rlbuffers.envs.vector import AsNumpy
from rlbuffers.memory.free import require_free
from rlbuffers.memory.nest import named_fields
from rlbuffers.ops import debug_enabled, set_debug
from rlbuffers.replay.buffer import ReplayBuffer
from rlbuffers.replay.samplers import LossAdjusted
from rlbuffers.training.config import typed
from rlbuffers.training.config.envs import tensor_device
from rlbuffers.training.config.schema import RunConfig
from rlbuffers.training.errors import UsageError
from rlbuffers.training.inference import stored_fields
from rlbuffers.training.learner import check_sequences

_FIXED_COLUMN_BYTES = 50  # keys, flags and the like
_FOR_TENSORS = {"writer": "device", "finite": True, "on_bad_step": "drop", "missing_final": "raise"}


def apply_process_settings(config: RunConfig, stack: contextlib.ExitStack) -> None:
    stack.callback(set_debug, debug_enabled())
    set_debug(debug_enabled() or config.debug.sync)
    stack.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(config.threads or torch.get_num_threads())
    if config.matmul_precision:
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision(config.matmul_precision)


def accelerator_of(config: RunConfig) -> str:
    asked = config.trainer.get("accelerator") or "auto"
    if asked not in ("auto", "cpu", "cuda", "gpu"):
        raise UsageError(f"trainer.accelerator must be auto, cpu or cuda, but is {asked!r}.")
    if asked in ("cuda", "gpu") and not torch.cuda.is_available():
        raise UsageError(
            f"trainer.accelerator={asked} was asked for, but torch {torch.__version__} finds no "
            f"CUDA GPU. Use trainer.accelerator=cpu, or check the driver and the build of torch."
        )
    return "cuda" if asked != "cpu" and torch.cuda.is_available() else "cpu"


def seed_everything(seed: int) -> None:
    # Lightning's own leaves the seed in the environment, from where it would reach all ranks.
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def will_capture(config: RunConfig, agent: Agent, device: torch.device) -> bool:
    possible = agent.capturable and device.type in ("cuda", "cpu")
    return config.capture and possible and not debug_enabled()


def build_agent(
    config: RunConfig, observation_space: gym.Space, action_space: gym.Space, device: torch.device
) -> tuple[Agent, Normalizer | None]:
    observation_space = _with_own_parts(observation_space)
    given = {"observation_space": observation_space, "action_space": action_space}
    agent_class = typed.locate(config.agent.get("_target_"), "agent._target_")
    names, takes_any_keyword = typed.parameters(agent_class)
    if "network" in names or takes_any_keyword:
        given["network"] = typed.build(_network_node(config) | {"_partial_": True}, "network")
    agent = typed.build(config.agent, "agent", **given)
    if not isinstance(agent, Agent):
        raise UsageError(f"{type(agent).__name__} must be a subclass of rlbuffers.agents.Agent.")
    agent.to(device)
    return agent, Normalizer(agent, observation_space) if config.network.get("normalize") else None


def _network_node(config: RunConfig) -> dict[str, Any]:
    """Saved runs have `normalize` and `contrast_init` beside a user's network that lacks them."""
    names, _ = typed.parameters(typed.locate(config.network.get("_target_"), "network._target_"))
    unused = {"contrast_init"} - set(names)
    if config.network.get("normalize") is False:
        unused.add("normalize")
    return {key: value for key, value in config.network.items() if key not in unused}


def _with_own_parts(space: gym.Space) -> gym.Space:
    """Copies each part: a `Normalizer` tells them apart by identity, and a Box may occur twice."""
    own: Any = copy.copy(space)
    if isinstance(space, gym.spaces.Dict):
        own.spaces = {key: _with_own_parts(part) for key, part in space.items()}
    elif isinstance(space, gym.spaces.Tuple):
        own.spaces = tuple(map(_with_own_parts, space))
    return own


def build_buffer(
    config: RunConfig,
    agent: Agent,
    envs: VectorEnv,
    device: torch.device,
    seed: int,
    on_device: bool = False,
    relabel: Any = None,
) -> ReplayBuffer:
    if isinstance(name := config.buffer.get("sampler"), str):
        raise UsageError(f"A sampler is chosen with a slash: buffer/sampler={name}")
    given: dict[str, Any] = {"extras": stored_fields(agent) or None, "device": device, "seed": seed}
    given |= {"relabel": relabel} if relabel else {}
    rings = envs.num_envs
    if config.actors.count:
        given["num_envs"] = rings = config.actors.count * config.env.num_envs
    buffer = typed.build(_buffer_node(config, device, on_device), "buffer", envs, **given)
    if isinstance(buffer.sampler, LossAdjusted):
        agent.huber_threshold = buffer.sampler.min_priority
    if agent.sequence_length and buffer.relabel:
        raise UsageError(f"{type(agent).__name__} learns from sequences: use buffer/relabel=none.")
    if agent.sequence_length and config.demonstrations:
        raise UsageError(
            f"{type(agent).__name__} learns from sequences, and demonstrations are drawn as single "
            f"transitions. Give that data as prefill."
        )
    first_steps = math.ceil(config.learning_starts / rings) + 1
    if (agent.sequence_length or 0) > (rows := buffer.capacity // rings):
        raise UsageError(
            f"buffer.capacity is too small for sequences of {agent.sequence_length}: it leaves "
            f"each of {rings:,} environments a ring of {rows:,} rows."
        )
    check_sequences(agent, buffer, math.inf if config.prefill else first_steps)
    leaves = named_fields({**buffer.fields, "next_obs": buffer.fields["obs"]}, "")
    step_bytes = sum(math.prod(field.shape) * field.dtype.itemsize for _, field in leaves)
    nbytes = config.batch_size * (agent.sequence_length or 1) * (step_bytes + _FIXED_COLUMN_BYTES)
    require_free(nbytes, device, f"batch_size={config.batch_size:,}", "Lower it.")
    return buffer


def _buffer_node(config: RunConfig, device: torch.device, on_device: bool) -> dict[str, Any]:
    """A key of `_FOR_TENSORS` that is null is the buffer's default, or ours for a simulator."""
    node = {k: v for k, v in config.buffer.items() if k not in _FOR_TENSORS or v is not None}
    node.pop("relabel", None)
    if node.get("storage") == "gpu":
        node["storage"] = "device" if device.type == "cuda" else "auto"
    needs_host = node.get("compress") or node.get("storage") in ("host", "disk")
    ours = _FOR_TENSORS | ({"writer": "host"} if needs_host else {})
    return ours | node if on_device else node


def in_steppable_form(
    config: RunConfig, envs: VectorEnv, device: torch.device
) -> tuple[VectorEnv, bool]:
    """Returns the environments, and whether their tensors can stay on the device."""
    if (theirs := tensor_device(config.env, envs)) is None:
        return envs, False
    if config.actors.count:
        raise UsageError(
            f"{config.env.id} steps on tensors, which needs no actors. Leave them out."
        )
    # Resetting some by hand, and counting lives, both need the host to see each step.
    if theirs == device and autoreset_of(envs) and not config.env.life_loss:
        return envs, True
    return AsNumpy(envs, theirs), False


def check_environments(config: RunConfig, envs: VectorEnv, eval_envs: VectorEnv | None) -> None:
    for name in ("single_observation_space", "single_action_space") if eval_envs else ():
        trained, scored = (fields_of(getattr(each, name), name) for each in (envs, eval_envs))
        if trained != scored:
            raise UsageError(f"eval.env gives the {name[7:]} {scored}, but training has {trained}.")
    if eval_envs and envs.single_action_space != eval_envs.single_action_space:
        raise UsageError(
            f"eval.env takes the actions {eval_envs.single_action_space}, but training has "
            f"{envs.single_action_space}. Give both the same wrappers of actions."
        )
    if config.env.life_loss:
        told = (
            "lives" in envs.reset(seed=0)[1] or "lives" in envs.step(envs.action_space.sample())[4]
        )
        if not told:
            raise UsageError(f'env.life_loss needs info["lives"], which {config.env.id} lacks.')
