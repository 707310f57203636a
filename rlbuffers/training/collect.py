"""Puts together the `Collector` that steps a run's environments with its agent."""

import functools
from typing import Any, NoReturn

import torch
from gymnasium.vector import VectorEnv

from rlbuffers.agents import Agent, Normalizer
from rlbuffers.envs.collector import Collector
from rlbuffers.envs.rollout import ArrayRollout, Rollout
from rlbuffers.envs.tensor_rollout import TensorRollout
from rlbuffers.ops.torch_internals import pytree
from rlbuffers.replay.buffer import ReplayBuffer
from rlbuffers.training.build import will_capture
from rlbuffers.training.config.schema import RunConfig
from rlbuffers.training.errors import RunFailed
from rlbuffers.training.inference import Inference
from rlbuffers.training.learner import Learner, UpdatePacer
from rlbuffers.training.returns import ReturnFeed


def local_collector(
    config: RunConfig,
    agent: Agent,
    buffer: ReplayBuffer,
    learner: Learner,
    normalizer: Normalizer | None,
    return_feed: ReturnFeed | None,
    envs: VectorEnv,
    *,
    ranks: int,
    on_device: bool,
) -> Collector:
    """Steps `envs` in the learner's process. With `on_device`, their tensors stay on the device."""
    env, device = config.env, buffer.device
    capture = will_capture(config, agent, device)

    def observe(obs: Any) -> None:
        assert normalizer is not None
        # A simulation that diverges passes through huge numbers before it reaches NaN.
        obs = _without_exploded(obs) if on_device else obs
        normalizer.observe(obs, over_ranks=ranks > 1, robust=on_device)

    def on_env_error(error: Exception, env_steps: int) -> NoReturn:
        raise RunFailed(f"{env.id} crashed at step {env_steps:,}: {error!r}") from error

    inference = Inference(
        agent,
        (envs.single_observation_space, envs.single_action_space),
        envs.num_envs,
        device,
        explore=True,
        capture=capture,
        report_extras=True,
        observe=None if normalizer is None else observe,
        on_device=on_device,
        guards=learner.guards if agent.steady else None,
    )
    rollout: Rollout
    if on_device:
        rollout = TensorRollout(
            envs, buffer, device, clip_rewards=env.clip_rewards, capture=capture
        )
    else:
        rollout = ArrayRollout(envs, buffer, clip_rewards=env.clip_rewards, life_loss=env.life_loss)
    wait = device.type == "cuda" and not config.overlap and not on_device
    return Collector(
        rollout,
        inference,
        pacer=UpdatePacer(config, learner, ranks, wait),
        on_step=agent.on_step,
        on_rewards=None if return_feed is None else return_feed.add_step,
        ranks=ranks,
        random_steps=config.random_steps,
        overlap_add=config.overlap_add,
        check_finite=True,
        on_env_error=on_env_error,
        on_add_error=explain_add_error,
    )


def explain_add_error(error: Exception, env_steps: int) -> str:
    """Returns the cause if the buffer only lacks room, so that the run can save. Else it raises."""
    if isinstance(error, ValueError):
        raise RunFailed(f"The buffer refused step {env_steps:,}: {error}") from None
    if isinstance(error, MemoryError | OSError):
        return f"The buffer had no room for step {env_steps:,}: {error}"
    raise error


def _without_exploded(obs: Any) -> Any:
    """Makes NaN of all that an exploded robot sees, whose finite numbers are no better."""
    leaves = pytree.tree_leaves(obs)
    finite = (leaf.isfinite().reshape(len(leaf), -1).all(1) for leaf in leaves)
    whole = functools.reduce(torch.logical_and, finite)

    def hidden(leaf: torch.Tensor) -> torch.Tensor:
        rows = whole.view(-1, *[1] * (leaf.dim() - 1))
        return leaf.where(rows, torch.nan) if leaf.is_floating_point() else leaf

    return pytree.tree_map(hidden, obs)
