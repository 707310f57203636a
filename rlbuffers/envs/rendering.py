"""Runs an environment that renders with MuJoCo in a new interpreter, and finds it a renderer.

OpenGL stays out of the trainer's process and its forks. A display that was opened before a fork is
of no use after it, dm_control settles on a renderer when it is imported, and importing Triton after
Mesa, which has another LLVM, is a segmentation fault.
"""

import contextlib
import functools
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym

_RENDERERS = ("egl", "osmesa", "glfw")  # in the order in which "auto" tries them
_TRIAL_SECONDS = 120
_SOFTWARE = ("llvmpipe", "softpipe")  # the names that Mesa's drivers for the CPU give themselves
# There is a process for each environment, so pools of threads would only compete for the cores.
_THREADS = {"LP_NUM_THREADS": "0", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
# An empty module stands for the package, whose `__init__` would import torch.
_PROGRAM = """
import sys, types
sys.path[:] = sys.argv[2:]
sys.modules["rlbuffers"] = package = types.ModuleType("rlbuffers")
package.__path__ = [sys.argv[1]]
from rlbuffers.envs.rendering import serve
serve()
"""


class BadSetting(Exception):
    """The environment cannot be made as it was asked for, whatever the renderer."""


class CannotRender(Exception):
    """No renderer that may be used works on this machine."""


class Renderer(NamedTuple):
    name: str  # a value of MUJOCO_GL
    gpu: int | None = None  # a value of MUJOCO_EGL_DEVICE_ID


class _Description(NamedTuple):
    observation_space: gym.Space
    action_space: gym.Space
    metadata: dict[str, Any]
    render_mode: str | None
    in_software: bool


class Rendered(gym.Env):
    """Stands for the environment that `make` returns, which lives in a process of its own.

    `make` must be picklable, and its environment must have a method `driver`, which renders once
    and returns OpenGL's name for the driver. `cuda_device` is the GPU to prefer.
    """

    def __init__(
        self, make: Callable[[], gym.Env], renderer: str = "auto", cuda_device: int = 0
    ) -> None:
        recipe = pickle.dumps(make)
        chosen, description = _first_working(recipe, candidates(renderer, cuda_device))
        self.observation_space = description.observation_space
        self.action_space = description.action_space
        self.metadata = dict(description.metadata)
        self.render_mode = description.render_mode
        self._process = _Process(recipe, chosen)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)  # wrappers may draw from `np_random`
        return self._process.call("reset", seed=seed, options=options)

    def step(self, action: Any) -> Any:
        return self._process.call("step", action=action)

    def render(self) -> Any:
        return self._process.call("render")

    def close(self) -> None:
        self._process.close()


def candidates(setting: str, cuda_device: int) -> tuple[Renderer, ...]:
    """Lists what to try, the best first. Only "auto" leaves the choice to MUJOCO_GL."""
    named = os.environ.get("MUJOCO_GL", "").strip().lower() if setting == "auto" else setting
    renderers = [Renderer(name) for name in ([named] if named else _RENDERERS)]
    # EGL counts all of a machine's GPUs, and CUDA only those that are visible.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[cuda_device:]
    gpu = int(visible[0]) if visible and visible[0].strip().isdecimal() else cuda_device
    if gpu and renderers[0].name == "egl" and "MUJOCO_EGL_DEVICE_ID" not in os.environ:
        renderers.insert(0, Renderer("egl", gpu))
    return tuple(renderers)


@functools.cache
def _first_working(recipe: bytes, renderers: tuple[Renderer, ...]) -> tuple[Renderer, _Description]:
    """The cache gives all environments one renderer, also those in workers that fork later."""
    faults = {}
    for renderer in renderers:
        try:
            description = _try(recipe, renderer)
        except RuntimeError as error:
            faults[renderer.name] = f"  {renderer.name}: {error}"
            continue
        if description.in_software and renderer.gpu is not None:
            continue  # EGL lists the CPU after the GPUs
        if description.in_software and renderers[0].name == "egl" and _has_nvidia_gpu():
            warnings.warn(
                "EGL cannot use this machine's GPU, so frames are rendered on the CPU, which is "
                "much slower. Install libegl1 and the graphics libraries of NVIDIA's driver, or "
                "accept it with env.renderer=osmesa.",
                RuntimeWarning,
                stacklevel=1,
            )
        return renderer, description
    lines = "\n".join(faults.values())
    raise CannotRender(
        f"No renderer that was tried works on this machine:\n{lines}\n"
        f"Set env.renderer to egl (a GPU; Debian's package libegl1), osmesa (the CPU; libosmesa6) "
        f"or glfw (a screen). env.renderer=auto tries each, unless MUJOCO_GL names one."
    )


def _try(recipe: bytes, renderer: Renderer) -> _Description:
    with contextlib.closing(_Process(recipe, renderer)) as process:
        timer = threading.Timer(_TRIAL_SECONDS, process.give_up)
        timer.start()
        try:
            return process.call("describe")
        finally:
            timer.cancel()
            timer.join()


def _has_nvidia_gpu() -> bool:
    return Path("/dev/nvidiactl").exists()


class _Process:
    """An interpreter that runs `serve`. It starts up while the caller goes on."""

    def __init__(self, recipe: bytes, renderer: Renderer) -> None:
        variables = _THREADS | os.environ | {"MUJOCO_GL": renderer.name}
        variables["DISABLE_RENDER_THREAD_OFFLOADING"] = "1"
        variables.pop("PYOPENGL_PLATFORM", None)  # dm_control sets it to suit MUJOCO_GL
        if renderer.gpu is not None:
            variables["MUJOCO_EGL_DEVICE_ID"] = str(renderer.gpu)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._popen: Any = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, str(Path(__file__).parents[1]), *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=variables,
        )
        self._has_timed_out = False
        self._send(recipe)

    def call(self, method: str, **arguments: Any) -> Any:
        self._send(pickle.dumps((method, arguments)))
        try:
            answer = pickle.load(self._popen.stdout)
        except (EOFError, pickle.UnpicklingError):
            raise RuntimeError(self._cause_of_death()) from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def give_up(self) -> None:
        self._has_timed_out = True
        self._popen.kill()

    def close(self) -> None:
        self._popen.kill()  # it holds nothing that needs saving
        self._popen.wait()
        for file in (self._popen.stdin, self._popen.stdout, self._log):
            with contextlib.suppress(BrokenPipeError):
                file.close()

    def _send(self, message: bytes) -> None:
        with contextlib.suppress(BrokenPipeError):  # reading the answer then finds the cause
            self._popen.stdin.write(message)
            self._popen.stdin.flush()

    def _cause_of_death(self) -> str:
        if self._has_timed_out:
            return f"The rendering process gave no frame within {_TRIAL_SECONDS} seconds."
        code = self._popen.wait()
        how = signal.strsignal(-code) if code < 0 else f"exit code {code}"
        self._log.seek(0)
        last_words = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        return f"The rendering process ended ({how}). {last_words}".strip()


def serve() -> None:
    """Makes the environment, and answers calls until one fails or the caller has ended."""
    # A job that is told to stop steps on until it has saved, and a scheduler signals all of it.
    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGHUP"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    calls, answers = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what the libraries print goes to the log, and not among the answers
    try:
        env = pickle.load(calls)()
        while True:
            method, arguments = pickle.load(calls)
            answer = _describe(env) if method == "describe" else getattr(env, method)(**arguments)
            answers.write(pickle.dumps(answer))
            answers.flush()
    except Exception as error:
        # To unpickle one of dm_control's exceptions, the caller would have to import it.
        plain = RuntimeError(f"{type(error).__name__}: {error}")
        answers.write(pickle.dumps(error if isinstance(error, BadSetting) else plain))
        answers.flush()
    finally:
        os._exit(0)  # there is nothing to save, and dm_control's clean-up at exit can fail


def _describe(env: Any) -> _Description:
    in_software = env.driver().startswith(_SOFTWARE)
    return _Description(
        env.observation_space, env.action_space, env.metadata, env.render_mode, in_software
    )
