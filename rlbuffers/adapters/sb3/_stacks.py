"""Finds the frame stack of an observation: from SB3's wrappers, or from its shape and values."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common import vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.preprocessing import is_image_space

from rlbuffers.memory.field import Field

# Frames slide after these as they did before. Any other wrapper may do anything.
_VEC_KEEPS_FRAMES = (
    vec_env.VecCheckNan,
    vec_env.VecMonitor,
    vec_env.VecNormalize,
    vec_env.VecVideoRecorder,
)
_KEEPS_FRAMES = (Monitor, gym.wrappers.TimeLimit, gym.wrappers.RecordEpisodeStatistics)


def stack_of(env: Any) -> dict[str, Any]:
    """The `frame_stack` and `stack_axis` of a VecEnv, where its wrappers show them."""
    transposed: set[str | None] = set()
    while type(env) in (*_VEC_KEEPS_FRAMES, vec_env.VecTransposeImage):
        if isinstance(env, vec_env.VecTransposeImage) and not env.skip:
            transposed = {k for k, s in _parts(env.observation_space).items() if is_image_space(s)}
        env = env.venv
    if type(env) is vec_env.VecFrameStack:
        stack = env.stacked_obs
        stacks = getattr(stack, "sub_stacked_observations", {None: stack})
        frames, axes = stack.n_stack, {key: part.repeat_axis for key, part in stacks.items()}
    elif type(env) is vec_env.DummyVecEnv and (frames := _gymnasium_stack(env.envs)):
        axes = {None: 0}
    else:
        return {}
    axes = {key: (axis + 1) % 3 if key in transposed else axis for key, axis in axes.items()}
    return {"frame_stack": frames, "stack_axis": axes.get(None, axes)}


def likely_axis(space: spaces.Space, frames: Any) -> Any:
    """Where `VecFrameStack` most likely put the frames: an image's channels, else the last axis."""
    if isinstance(space, spaces.Dict):
        return {
            key: likely_axis(part, frames.get(key, 1) if isinstance(frames, Mapping) else frames)
            for key, part in space.items()
        }
    shape = space.shape or (1,)
    first = space.dtype == np.uint8 and len(shape) >= 3 and shape[0] <= shape[-1]
    axes = (0 if first else -1, *range(len(shape)))
    count = frames if isinstance(frames, int) and frames > 0 else 1
    return next((axis for axis in axes if shape[axis] % count == 0), axes[0])


def with_sliding_axis(field: Field, obs: np.ndarray, next_obs: np.ndarray) -> Field:
    """The field, or the same with its stack on another axis, if frames slide only there."""
    for axis in (field.stack_axis, *range(len(field.shape))) if field.stack > 1 else ():
        if field.shape[axis] % field.stack == 0:
            moved = dataclasses.replace(field, stack_axis=axis)
            if slides(moved, obs, next_obs).any():
                return moved
    return field


def slides(field: Field, obs: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
    """For each environment: whether `next_obs` is `obs` without its oldest frame, and one more."""
    if field.stack == 1 or not obs.shape == next_obs.shape == (len(obs), *field.shape):
        return np.ones(len(obs), bool)  # a wrong shape is for `add` to refuse
    old, new, frame = *_frames_first(field, obs, next_obs), _frame(field)
    return (old[:, frame:] == new[:, :-frame]).reshape(len(obs), -1).all(1)


def with_exact_frames(field: Field, obs: np.ndarray, next_obs: np.ndarray, ended: Any) -> Any:
    """Under `VecNormalize`, SB3 normalises a final observation and then undoes that, with rounding
    and clipping. Its older frames are known exactly from `obs`."""
    if field.stack == 1 or obs.shape != next_obs.shape:
        return next_obs
    next_obs = next_obs.copy()
    old, new, frame = *_frames_first(field, obs, next_obs), _frame(field)
    new[ended, :-frame] = old[ended, frame:]
    return next_obs


def _frames_first(field: Field, obs: np.ndarray, next_obs: np.ndarray) -> tuple[Any, Any]:
    axis = field.stack_axis + 1
    return np.moveaxis(obs, axis, 1), np.moveaxis(next_obs, axis, 1)


def _frame(field: Field) -> int:
    return field.shape[field.stack_axis] // field.stack


def _parts(space: spaces.Space) -> dict[Any, spaces.Space]:
    return dict(space.spaces) if isinstance(space, spaces.Dict) else {None: space}


def _gymnasium_stack(envs: list[Any]) -> int:
    sizes = set()
    for env in envs:
        while type(env) in _KEEPS_FRAMES:
            env = env.env
        stacked = type(env) is gym.wrappers.FrameStackObservation
        sizes.add(
            env.stack_size if stacked and isinstance(env.observation_space, spaces.Box) else 0
        )
    return sizes.pop() if len(sizes) == 1 else 0
