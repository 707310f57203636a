"""Uses what a run has learned: `load_policy`, and `evaluate=`."""

import contextlib
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from gymnasium import Space
from gymnasium.vector import VectorEnv
from omegaconf import DictConfig

from rlbuffers.agents import Agent
from rlbuffers.envs.rollout import seed_for
from rlbuffers.envs.spaces import fields_of
from rlbuffers.memory.nest import filled, leaf_values, named_fields
from rlbuffers.memory.pinning import resolve_device
from rlbuffers.memory.values import as_array, to_stored
from rlbuffers.ops import check
from rlbuffers.ops.torch_internals import pytree
from rlbuffers.training.checkpoints import run_folder
from rlbuffers.training.checkpoints.folder import load_agent, model_of
from rlbuffers.training.config.envs import opened
from rlbuffers.training.config.schema import RunConfig, checked_config, resolved
from rlbuffers.training.config.trainer_options import accelerator_of
from rlbuffers.training.evaluations import FINAL
from rlbuffers.training.loop.actor import Actor
from rlbuffers.training.loop.evaluator import Evaluator
from rlbuffers.training.parts import build_agent, will_capture
from rlbuffers.training.run import (
    apply_process_settings,
    final_episodes,
    setting_up,
)
from rlbuffers.training.video import Camera


class Policy:
    """A function from one observation, or a batch of them, to NumPy actions. It does not explore.

    A recurrent policy remembers between calls. Call `reset`, or pass `is_first`, at episode starts.
    """

    def __init__(self, agent: Agent, spaces: tuple[Space, Space], device: torch.device) -> None:
        self.agent, self._spaces, self._device = agent.eval(), spaces, device
        self._nest = fields_of(spaces[0], "obs")
        self._actor: Actor | None = None
        self._count = 0

    def reset(self) -> None:
        self._count = 0

    def __call__(self, obs: Any, is_first: Any = False) -> Any:
        fields, values = named_fields(self._nest, "obs"), leaf_values(self._nest, obs, "obs")
        shape = as_array(values[0], "obs").shape
        batch_shape = shape[:1] if len(shape) > len(fields[0][1].shape) else ()
        pairs = zip(fields, values, strict=True)
        arrays = [to_stored(value, f, name, batch_shape + f.shape) for (name, f), value in pairs]
        count = batch_shape[0] if batch_shape else 1
        if self._actor is None or count != self._count:
            options: Any = {"explore": False, "capture": False}
            self._actor = Actor(self.agent, self._spaces, count, self._device, **options)
            self._count, is_first = count, True
        self._actor.request(filled(self._nest, iter(arrays)), np.asarray(is_first, bool))
        action = self._actor.wait()
        check()
        return action if batch_shape else pytree.tree_map(lambda part: part[0], action)


def load_policy(run: str | Path, *, device: Any = "cpu") -> Policy:
    """The policy of a run's newest checkpoint, or of the checkpoint folder given.

    This imports the code that the run's config names, so load only runs that you trust.
    """
    saved = run_folder.read_config(run_folder.run_of(run))
    config, device = checked_config(resolved(saved)), resolve_device(device)
    with opened(config.env, 1) as envs, torch.random.fork_rng(devices=[]):
        agent, _ = _saved_agent(config, run, envs, device)
        return Policy(agent, (envs.single_observation_space, envs.single_action_space), device)


def evaluate(given: DictConfig, run: str | Path) -> dict[str, Any]:
    """Plays the saved policy. It writes nothing but the clip, so the run may still be going."""
    with contextlib.ExitStack() as stack:
        with setting_up():
            config = checked_config(resolved(given))
            apply_process_settings(config, stack)
            device, episodes = resolve_device(accelerator_of(config)), final_episodes(config)
            camera = Camera(config) if config.eval.video else None
            count = min(config.eval.num_envs, episodes)
            envs = stack.enter_context(opened(config.env, count, config.eval.env))
            agent, steps = _saved_agent(config, run, envs, device)
        seed = seed_for(config.seed, steps, FINAL, 0)
        capture = will_capture(config, agent, device)
        returns = Evaluator(agent, envs, device, capture, config.eval).returns(episodes, seed)
        if camera:
            with contextlib.closing(camera):
                Evaluator(agent, camera.envs, device, False, config.eval).returns(1, seed, camera)
    return {
        "env_steps": steps,
        "episodes": episodes,
        "eval_return": fmean(returns),
        "eval_returns": returns,
    }


def _saved_agent(
    config: RunConfig, path: str | Path, envs: VectorEnv, device: torch.device
) -> tuple[Agent, int]:
    model = model_of(path)
    agent, _ = build_agent(config, envs.single_observation_space, envs.single_action_space, device)
    load_agent(agent, model)
    return agent, model["rlbuffers"]["progress"]["env_steps"]
