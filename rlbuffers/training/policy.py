"""Uses what a run has learned: `load_policy`, and `evaluate=` with its clip and its record."""

import contextlib
import os
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest import mock

import numpy as np
import torch
from gymnasium import Space
from gymnasium.vector import VectorEnv
from omegaconf import DictConfig
from PIL import Image

from rlbuffers.agents import Agent
from rlbuffers.envs.rollout import ArrayRollout
from rlbuffers.envs.spaces import fields_of
from rlbuffers.memory.nest import filled, leaf_values, named_fields
from rlbuffers.memory.pinning import resolve_device
from rlbuffers.memory.values import as_array, to_stored
from rlbuffers.ops import check
from rlbuffers.ops.torch_internals import pytree
from rlbuffers.training.build import (
    accelerator_of,
    apply_process_settings,
    build_agent,
    will_capture,
)
from rlbuffers.training.checkpoints import run_folder
from rlbuffers.training.checkpoints.folder import model_of
from rlbuffers.training.checkpoints.state import load_agent
from rlbuffers.training.config.envs import make_envs, opened
from rlbuffers.training.config.schema import RunConfig, checked_config, resolved
from rlbuffers.training.datasets.provenance import task_of
from rlbuffers.training.datasets.recording import Recording
from rlbuffers.training.errors import RunFailed, UsageError, setting_up
from rlbuffers.training.evaluation import Evaluator, evaluation_seed, final_episodes, recording_seed
from rlbuffers.training.inference import Inference

_MAX_FRAMES = 2000  # of a clip


class Policy:
    """A function from one observation, or a batch of them, to NumPy actions. It does not explore.

    A recurrent policy remembers between calls. Call `reset`, or pass `is_first`, at episode starts.
    """

    def __init__(self, agent: Agent, spaces: tuple[Space, Space], device: torch.device) -> None:
        self.agent = agent.eval()
        self._spaces = spaces
        self._device = device
        self._nest = fields_of(spaces[0], "obs")
        self._inference: Inference | None = None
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
        if self._inference is None or count != self._count:
            self._inference = Inference(
                self.agent, self._spaces, count, self._device, explore=False, capture=False
            )
            self._count = count
            is_first = True
        self._inference.request(filled(self._nest, iter(arrays)), np.asarray(is_first, bool))
        action = self._inference.wait()
        check()
        return action if batch_shape else pytree.tree_map(lambda part: part[0], action)


def load_policy(run: str | Path, *, device: Any = "cpu") -> Policy:
    """Returns the policy of a run's newest checkpoint, or of the checkpoint folder given.

    This imports the code that the run's config names, so load only runs that you trust.
    """
    saved = run_folder.read_config(run_folder.run_of(run))
    config = checked_config(resolved(saved))
    device = resolve_device(device)
    with opened(config.env, 1) as envs, torch.random.fork_rng(devices=[]):
        agent, _ = _saved_agent(config, run, envs, device)
        return Policy(agent, (envs.single_observation_space, envs.single_action_space), device)


def evaluate(given: DictConfig, run: str | Path) -> dict[str, Any]:
    """Plays the saved policy. It writes only a clip or a record, so the run may still be going."""
    with contextlib.ExitStack() as stack:
        with setting_up():
            config = checked_config(resolved(given))
            apply_process_settings(config, stack)
            device = resolve_device(accelerator_of(config))
            episodes = final_episodes(config)
            camera = Camera(config) if config.eval.video else None
            count = min(config.eval.num_envs, episodes)
            recording = None
            if config.eval.record:
                recording = Recording(config, task_of(given), count, stack)
            if recording and recording.is_as_evaluated:
                envs = recording.envs
            else:
                envs = stack.enter_context(opened(config.env, count, config.eval.env))
            agent, steps = _saved_agent(config, run, envs, device)
        if recording:
            seed = recording_seed(config, steps)
        else:
            seed = evaluation_seed(config, steps, final=True)
        capture = will_capture(config, agent, device)
        recorded = _record(recording, agent, device, config, seed) if recording else {}
        if recording and recording.is_as_evaluated:
            returns = recorded["recorded_returns"]
        else:
            returns = Evaluator(agent, envs, device, capture, config.eval).returns(episodes, seed)
        if camera:
            with contextlib.closing(camera):
                Evaluator(agent, camera.envs, device, False, config.eval).returns(1, seed, camera)
    return {
        "env_steps": steps,
        "episodes": episodes,
        "eval_return": fmean(returns),
        "eval_returns": returns,
        **recorded,
    }


def _record(
    recording: Recording, agent: Agent, device: torch.device, config: RunConfig, seed: int
) -> dict[str, Any]:
    evaluator = Evaluator(
        agent,
        recording.envs,
        device,
        will_capture(config, agent, device),
        config.eval,
        recorder=recording.recorder,
        life_loss=config.env.life_loss,
    )
    try:
        returns = evaluator.returns(final_episodes(config), seed)
    except ValueError as error:
        raise RunFailed(
            f"Nothing was saved to eval.record, since a step failed: {error}"
        ) from error
    return {"recorded_steps": recording.save(), "recorded_returns": returns}


def _saved_agent(
    config: RunConfig, path: str | Path, envs: VectorEnv, device: torch.device
) -> tuple[Agent, int]:
    model = model_of(path)
    agent, _ = build_agent(config, envs.single_observation_space, envs.single_action_space, device)
    load_agent(agent, model)
    return agent, model["rlbuffers"]["progress"]["env_steps"]


class Camera:
    """Has one environment, and takes a frame of it at each call. `close` writes the file."""

    def __init__(self, config: RunConfig) -> None:
        self._path = Path(config.eval.video or "").expanduser()
        if self._path.suffix not in (".gif", ".webp"):
            raise UsageError(f"eval.video must end in .gif or .webp, but is {self._path}.")
        # ALE's vector form cannot render, so there the clip shows what the agent sees.
        self._renders = "ALE/" not in config.env.id or config.env.vectorization != "native"
        options: dict[str, Any] = {"render_mode": "rgb_array"} if self._renders else {}
        self.envs = make_envs(config.env, 1, config.eval.env, **options)
        self._frames: list[Image.Image] = []
        if self._renders:
            try:
                # pygame would look for a screen and for speakers, and print what it misses.
                with mock.patch.dict(os.environ, SDL_VIDEODRIVER="dummy", SDL_AUDIODRIVER="dummy"):
                    self.envs.reset(seed=0)
                    self.envs.render()
            except Exception as error:
                raise UsageError(
                    f'{config.env.id} cannot render ({error}). Install the extra "video": '
                    f'pip install ".[video]". For MuJoCo without a screen, set MUJOCO_GL=egl.'
                ) from None

    def __call__(self, rollout: ArrayRollout) -> None:
        if len(self._frames) < _MAX_FRAMES:
            frame: Any = self.envs.render() if self._renders else rollout.obs[:, -1]
            self._frames.append(Image.fromarray(np.array(frame[0])))

    def close(self) -> None:
        fps = self.envs.metadata.get("render_fps") or 15
        self.envs.close()
        if self._frames:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            first, *rest = self._frames
            first.save(self._path, save_all=True, append_images=rest, duration=1000 / fps, loop=0)
