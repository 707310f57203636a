"""The tasks of the DeepMind Control Suite, seen as states or through cameras.

A process that renders imports this module, so it must not import torch.
"""

import contextlib
import difflib
import functools
import importlib.util
import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rlbuffers.checks import whole_number
from rlbuffers.envs.rendering import BadSetting, Rendered

NAMESPACE = "dm_control/"
_PUBLISHED_CAMERAS = {"quadruped": 2}  # DrQ-v2 sees the other domains through camera 0
_CLIP_SIZE = (240, 320)
_LARGEST_SHADOW = 8192

Camera = int | str


def make(
    name: str,
    *,
    cameras: Camera | Sequence[Camera] | None = None,
    size: int | Sequence[int] = 84,
    shadow_size: int | None = None,
    state: bool = False,
    action_repeat: int = 1,
    task_kwargs: dict[str, Any] | None = None,
    render_mode: str | None = None,
    renderer: str = "auto",
    cuda_device: int = 0,
) -> gym.Env:
    """Makes a task such as dm_control/cheetah-run-v0. docs/control-suite.md has the options."""
    for package in ("dm_control", "shimmy"):
        if importlib.util.find_spec(package) is None:
            raise ImportError(f"No module named {package!r}")
    view = _listed(cameras), _sides(size), _shadow_side(shadow_size), state
    task = functools.partial(Task, name, *view, action_repeat, task_kwargs, render_mode)
    if cameras is not None or render_mode is not None:
        return Rendered(task, renderer, cuda_device)
    with _without_renderer():
        return task()


class Task(gym.Env):
    """Takes actions between -1 and 1, repeats each, and only then observes."""

    def __init__(
        self,
        name: str,
        cameras: list[Camera],
        size: tuple[int, int],
        shadow_size: int | None,
        state: bool,
        action_repeat: int,
        task_kwargs: dict[str, Any] | None,
        render_mode: str | None,
    ) -> None:
        from dm_control import mujoco

        domain, self._env = _load(name, task_kwargs)
        self.physics = self._env.physics
        self._action_repeat = action_repeat
        self.render_mode = render_mode
        fps = 1 / (self._env.dt * action_repeat)
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": fps}
        if not cameras and render_mode is None:
            _forgo_contexts(self.physics)

        if shadow_size is not None:
            self.physics.model.vis.quality.shadowsize = shadow_size
        published = _PUBLISHED_CAMERAS.get(domain, 0)
        cameras = [published if camera == "auto" else camera for camera in cameras]
        _require_views(self.physics.model, cameras, size)
        # `physics.render` would build a new scene for each frame.
        self._cameras = {f"camera_{c}": mujoco.Camera(self.physics, *size, c) for c in cameras}
        self._clip_camera = cameras[0] if cameras else published
        self._has_state = state or not cameras
        parts: dict[str, gym.Space] = {
            key: spaces.Box(0, 255, (*size, 3), np.uint8) for key in self._cameras
        }
        if self._has_state:
            length = spaces.flatdim(self._env.observation_space)
            parts["state"] = spaces.Box(-np.inf, np.inf, (length,), np.float32)
        self.observation_space = spaces.Dict(parts) if len(parts) > 1 else parts.popitem()[1]

        if not self.physics.model.actuator_ctrllimited.all():
            raise BadSetting("Its actions have no bounds, so they cannot be scaled to -1 and 1.")
        own = self._env.action_space
        self._action_middle = (own.high + own.low) / 2
        self._action_reach = (own.high - own.low) / 2
        self.action_space = spaces.Box(-1, 1, own.shape, np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        return self._observe(self._env.reset(seed=seed)[0]), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        controls = self._action_middle + self._action_reach * action
        total = 0.0
        for _ in range(self._action_repeat):
            readings, reward, terminated, truncated, _ = self._env.step(controls)
            total += float(reward)
            if terminated or truncated:
                break
        return self._observe(readings), total, terminated, truncated, {}

    def render(self) -> Any:
        return self.physics.render(*_CLIP_SIZE, self._clip_camera)

    def driver(self) -> str:
        """Renders a frame, and returns OpenGL's name for the driver that did."""
        from OpenGL import GL

        self.render()
        with self.physics.contexts.gl.make_current() as context:
            return context.call(GL.glGetString, GL.GL_RENDERER).decode()

    def _observe(self, readings: dict[str, np.ndarray]) -> Any:
        parts = {key: camera.render().copy() for key, camera in self._cameras.items()}
        if self._has_state:
            parts["state"] = np.concatenate(list(readings.values()), axis=None, dtype=np.float32)
        return parts if len(parts) > 1 else parts.popitem()[1]


def _listed(cameras: Any) -> list[Camera]:
    if cameras is None:
        return []
    listed = list(cameras) if isinstance(cameras, list | tuple) else [cameras]
    if not listed or any(type(camera) not in (int, str) for camera in listed):
        raise BadSetting(f"cameras must be auto, a number, a name or a list, but is {cameras!r}.")
    return listed


def _sides(size: Any) -> tuple[int, int]:
    try:
        height, width = size if isinstance(size, list | tuple) else (size, size)
        return whole_number(height, "height", 1), whole_number(width, "width", 1)
    except ValueError:
        raise BadSetting(f"size must be in pixels, as 84 or [64,96] is, but is {size!r}.") from None


def _shadow_side(side: Any) -> int | None:
    if side is not None and (type(side) is not int or not 0 <= side <= _LARGEST_SHADOW):
        raise BadSetting(f"shadow_size must be null, or 0 to {_LARGEST_SHADOW}, but is {side!r}.")
    return side


@contextlib.contextmanager
def _without_renderer() -> Iterator[None]:
    """On its first import, dm_control would otherwise open a display, or fail for lack of one."""
    renderer, disabled = os.environ.get("MUJOCO_GL"), logging.root.manager.disable
    os.environ["MUJOCO_GL"] = "off"
    logging.disable(logging.WARNING)  # it logs its choice, and what is deprecated in its models
    try:
        yield
    finally:
        logging.disable(disabled)
        del os.environ["MUJOCO_GL"]
        if renderer is not None:
            os.environ["MUJOCO_GL"] = renderer


def _load(name: str, task_kwargs: dict[str, Any] | None) -> tuple[str, Any]:
    """Returns the task's domain, and the task as Shimmy's environment."""
    from dm_control import suite
    from shimmy.dm_control_compatibility import DmControlCompatibilityV0

    tasks = {f"{NAMESPACE}{domain}-{task}-v0": (domain, task) for domain, task in suite.ALL_TASKS}
    if name not in tasks:
        nearest = ", ".join(difflib.get_close_matches(name, tasks, cutoff=0))
        raise BadSetting(f"The Control Suite has no such task. The nearest ids are {nearest}.")
    domain, task = tasks[name]
    if domain == "quadruped":  # in dm-control 1.0.34 it calls `in1d`, which NumPy 2.4 has dropped
        vars(np).setdefault("in1d", np.isin)
    try:
        return domain, DmControlCompatibilityV0(suite.load(domain, task, task_kwargs))
    except TypeError as error:
        raise BadSetting(f"task_kwargs does not fit the task: {error}") from None


def _forgo_contexts(physics: Any) -> None:
    """A reset of quadruped-escape sends its terrain to `physics.contexts`, which opens OpenGL."""
    physics.__class__ = type(type(physics).__name__, (type(physics),), {"contexts": None})


def _require_views(model: Any, cameras: list[Camera], size: tuple[int, int]) -> None:
    names = [model.id2name(number, "camera") for number in range(model.ncam)]
    for camera in cameras:
        if camera not in (*names, *range(model.ncam)):
            known = ", ".join(f"{number} ({name})" for number, name in enumerate(names))
            raise BadSetting(f"It has no camera {camera!r}. Its cameras are {known}.")
    most = (model.vis.global_.offheight, model.vis.global_.offwidth)
    if size[0] > most[0] or size[1] > most[1]:
        raise BadSetting(f"size is {list(size)}, but the task renders at most {list(most)}.")
