"""Builds an agent and a buffer from a run's config."""

import gymnasium as gym
import torch
from gymnasium.vector import VectorEnv

from rlbuffers.agents import Agent
from rlbuffers.replay.buffer import ReplayBuffer
from rlbuffers.training.config import typed
from rlbuffers.training.config.schema import RunConfig
from rlbuffers.training.errors import UsageError
from rlbuffers.training.loop.actor import state_fields


def build_agent(
    config: RunConfig, observation_space: gym.Space, action_space: gym.Space, device: torch.device
) -> Agent:
    given = {"observation_space": observation_space, "action_space": action_space}
    agent_class = typed.locate(config.agent.get("_target_"), "agent._target_")
    names, takes_any_keyword = typed.parameters(agent_class)
    if "network" in names or takes_any_keyword:
        given["network"] = typed.build({**config.network, "_partial_": True}, "network")
    agent = typed.build(config.agent, "agent", **given)
    if not isinstance(agent, Agent):
        raise UsageError(f"{type(agent).__name__} must be a subclass of rlbuffers.agents.Agent.")
    return agent.to(device)


def build_buffer(
    config: RunConfig, agent: Agent, envs: VectorEnv, device: torch.device, seed: int
) -> ReplayBuffer:
    for group in ("sampler", "relabel"):
        if isinstance(name := config.buffer.get(group), str):
            raise UsageError(f"A {group} is chosen with a slash: buffer/{group}={name}")
    state = state_fields(agent) if agent.sequence_length else None
    extras = None if state is None else {"state": state}
    buffer = typed.build(config.buffer, "buffer", envs, extras=extras, device=device, seed=seed)
    if agent.sequence_length and buffer.relabel:
        raise UsageError(f"{type(agent).__name__} learns from sequences: use buffer/relabel=none.")
    if (agent.sequence_length or 0) > buffer.capacity // envs.num_envs:
        raise UsageError(f"buffer.capacity is too small for sequences of {agent.sequence_length}.")
    return buffer
