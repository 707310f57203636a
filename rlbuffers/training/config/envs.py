"""Makes the vector environments of a run."""

import contextlib
import functools
import importlib
import math
import signal
import threading
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import torch
from gymnasium.envs import registration
from gymnasium.vector import AutoresetMode, VectorEnv

from rlbuffers.envs import control_suite
from rlbuffers.envs.rendering import BadSetting, CannotRender
from rlbuffers.envs.rollout import is_ale
from rlbuffers.envs.tensor_rollout import device_of
from rlbuffers.envs.vector import AsVectorEnv, ForScoring
from rlbuffers.envs.wrappers import (
    Batchable,
    GiveScore,
    InOwnProcess,
    KeepScore,
    OwnObservations,
    RepeatAction,
    chain_of,
    without_shaping,
)
from rlbuffers.training.config import typed
from rlbuffers.training.config.schema import EnvConfig, EvalEnvConfig
from rlbuffers.training.errors import UsageError

_ROBOTICS = (
    *("FetchReach", "FetchPush", "FetchSlide", "FetchPickAndPlace", "HandReach", "HandManipulate"),
    *("AdroitHand", "PointMaze_", "AntMaze_", "FrankaKitchen-"),
)
# Packages that register environments when they are imported: how their ids look, and our extra.
_PLUGINS = {
    "ale_py": (("ALE/", "NoFrameskip-"), "atari"),
    "minigrid": (("MiniGrid-", "BabyAI-"), "minigrid"),
    "gymnasium_robotics": (_ROBOTICS, "robotics"),
}
# Namespaces of ids, such as Brax/ant: the name of their function in `jax_envs`, and of our extra.
_SIMULATORS = {"Brax": "brax", "Playground": "playground"}
# What ALE's vector environment does to episodes and rewards, the last of them by default.
_ALE_UNSHAPED = {"episodic_life": False, "life_loss_info": False, "reward_clipping": False}
_NORMALIZERS = (gym.wrappers.NormalizeObservation, gym.wrappers.vector.NormalizeObservation)
# What a scheduler is asked to send all of a job's processes, shortly before its time is up.
WARNING_SIGNALS = tuple(
    getattr(signal, name) for name in ("SIGUSR1", "SIGUSR2", "SIGHUP") if hasattr(signal, name)
)


@contextlib.contextmanager
def opened(
    config: EnvConfig, count: int, scoring: EvalEnvConfig | None = None
) -> Iterator[VectorEnv]:
    envs = make_envs(config, count, scoring)
    with contextlib.ExitStack() as stack:
        if config.vectorization == "async":
            stack.enter_context(_outlasting_signals(envs))
        stack.callback(_close, envs)
        yield envs


@contextlib.contextmanager
def _outlasting_signals(envs: Any) -> Iterator[None]:
    """A rank that is told to stop must step as far as the others before all save. So it needs its
    workers, although a scheduler signals them too."""
    try:
        envs.call("outlast", (signal.SIGTERM, *WARNING_SIGNALS))
        yield
    finally:
        for worker in envs.processes:  # Gymnasium would send SIGTERM, and then wait for ever
            worker.kill()


def _close(envs: VectorEnv) -> None:
    with contextlib.suppress(EOFError, OSError):  # a worker may have died
        envs.close()


def make_envs(
    config: EnvConfig, count: int, scoring: EvalEnvConfig | None = None, **more: Any
) -> VectorEnv:
    """With `scoring`, the environments give whole episodes and the task's own rewards."""
    spec, kwargs = find_spec(config.id), dict(config.kwargs)
    on_purpose = scoring is not None and scoring.wrappers is not None
    nodes, path = config.wrappers, "env.wrappers"
    if scoring is not None and scoring.wrappers is not None:
        nodes, path = scoring.wrappers, "eval.env.wrappers"
    wrappers = {
        f"{path}[{i}]": typed.build({**node, "_partial_": True}, f"{path}[{i}]")
        for i, node in enumerate(nodes)
    }
    native = config.vectorization == "native"
    if "render_mode" in more and spec.entry_point is None:
        raise UsageError(f"eval.video cannot film {config.id}, which exists only as a vector.")
    if not native and spec.entry_point is None:
        raise UsageError(f"{config.id} exists only as a vector. Use env.vectorization=native.")
    if native:
        kwargs |= _native_options(config, spec, bool(wrappers), scoring is not None)
    else:
        wrap = functools.partial(_wrapped, config, wrappers, scoring is not None, on_purpose)
        same_step = {"autoreset_mode": AutoresetMode.SAME_STEP}  # no step is spent on a reset
        kwargs |= {"vectorization_mode": config.vectorization, "vector_kwargs": same_step}
        kwargs["wrappers"] = [wrap]
    kwargs |= (scoring.kwargs if scoring else {}) | more
    if _is_control_suite(config.id):
        kwargs |= _control_suite_options(config, kwargs)
    elif config.renderer is not None:
        raise UsageError(
            f"env=dmc and env=dmc_pixels take ids such as dm_control/cheetah-run-v0, but env.id is "
            f"{config.id}. For that one, use env=gymnasium."
        )
    try:
        with _ignoring_stop_signals():
            envs = gym.make_vec(spec, count, **kwargs)
    except (BadSetting, CannotRender) as error:
        raise UsageError(f"{config.id} cannot be made. {error}") from None
    except (ImportError, gym.error.DependencyNotInstalled) as error:
        if spec.namespace in _SIMULATORS:
            raise missing_extra(config.id, _SIMULATORS[spec.namespace], error) from None
        if is_mujoco(config):
            extra = "dmc" if _is_control_suite(config.id) else "mujoco"
            raise missing_extra(config.id, extra, error) from None
        raise UsageError(f"{config.id} needs a package that is missing: {error}") from None
    except (TypeError, gym.error.Error) as error:
        given = "env.kwargs and eval.env.kwargs" if scoring and scoring.kwargs else "env.kwargs"
        raise UsageError(f"{config.id} cannot be made with {given}: {error}") from None
    _refuse_normalizers(envs, config)
    envs = envs if isinstance(envs, VectorEnv) else AsVectorEnv(envs)
    if not native or scoring is None:
        return envs
    device = tensor_device(config, envs := without_shaping(envs))
    return envs if device is None else ForScoring(envs, device)


def tensor_device(config: EnvConfig, envs: VectorEnv) -> torch.device | None:
    """Returns the device of the observations, if they are tensors. It may reset `envs`."""
    may_be = config.vectorization == "native" and not is_ale(envs.unwrapped)
    return device_of(envs.reset(seed=0)[0]) if may_be else None


def _native_options(
    config: EnvConfig, spec: registration.EnvSpec, has_wrappers: bool, scoring: bool
) -> dict[str, Any]:
    if spec.vector_entry_point is None or has_wrappers:
        raise UsageError(
            "env.vectorization=native needs an environment with a vector form of its own, and no "
            "wrappers. For Atari, use an id like ALE/Breakout-v5; else, use env=gymnasium."
        )
    of_ale = "ale_py" in str(spec.vector_entry_point)
    options: dict[str, Any] = {"vectorization_mode": "vector_entry_point"}
    if of_ale and config.action_repeat is not None:
        if config.kwargs.get("frameskip", config.action_repeat) != config.action_repeat:
            raise UsageError("env.action_repeat is ALE's env.kwargs.frameskip. Give one of them.")
        options["frameskip"] = config.action_repeat
    elif spec.namespace in _SIMULATORS and config.action_repeat is not None:
        options["action_repeat"] = config.action_repeat
    elif (config.action_repeat or 1) > 1:
        raise UsageError("env.action_repeat needs env.vectorization=sync or async.")
    return options | _ALE_UNSHAPED if of_ale and scoring else options


def _control_suite_options(config: EnvConfig, kwargs: dict[str, Any]) -> dict[str, Any]:
    """These tasks repeat an action themselves, so that they render only after its last time."""
    repeat = config.action_repeat or 1
    options: dict[str, Any] = {"action_repeat": repeat, "renderer": config.renderer or "auto"}
    for key in options.keys() & kwargs.keys():
        raise UsageError(f"Give env.{key} in place of env.kwargs.{key}.")
    if torch.cuda.is_initialized():
        options["cuda_device"] = torch.cuda.current_device()
    if isinstance(limit := kwargs.get("max_episode_steps"), int) and limit > 0:
        options["max_episode_steps"] = math.ceil(limit / repeat)  # it counts the task's own steps
    return options


def _wrapped(
    config: EnvConfig, wrappers: dict[str, Any], scoring: bool, on_purpose: bool, env: gym.Env
) -> gym.Env:
    env = OwnObservations(without_shaping(env) if scoring else env)
    if wrappers:
        keeper = KeepScore(env) if scoring and not on_purpose else None
        env = keeper or env
        for path, wrapper in wrappers.items():
            try:
                env = wrapper(env)
            except (AssertionError, TypeError, ValueError, ImportError, gym.error.Error) as error:
                cause = str(error) or f"an assertion of {wrapper.func.__name__} failed"
                raise UsageError(f"{path} cannot wrap {config.id}: {cause}") from None
        env = OwnObservations(GiveScore(without_shaping(env), keeper) if keeper else env)
    _refuse_normalizers(env, config)
    env = Batchable(env)
    if (config.action_repeat or 1) > 1 and not _is_control_suite(config.id):
        env = RepeatAction(env, config.action_repeat or 1)
    if config.frame_stack > 1:
        env = gym.wrappers.FrameStackObservation(env, config.frame_stack)
    return InOwnProcess(env) if config.vectorization == "async" else env


def _refuse_normalizers(env: Any, config: EnvConfig) -> None:
    if any(isinstance(part, _NORMALIZERS) for part in chain_of(env)):
        raise UsageError(
            f"{config.id} is wrapped in NormalizeObservation, whose statistics no evaluation or "
            f"resume would get. Normalise in the network instead, with network.normalize=true."
        )


def find_spec(name: str) -> registration.EnvSpec:
    namespace, _, task = name.partition("/")
    if namespace in _SIMULATORS:
        entry_point = f"rlbuffers.envs.jax_envs:{_SIMULATORS[namespace]}"
        return registration.EnvSpec(name, vector_entry_point=entry_point, kwargs={"name": task})
    if _is_control_suite(name):
        return registration.EnvSpec(name, f"{control_suite.__name__}:make", kwargs={"name": name})
    module, _, own_name = name.rpartition(":")
    for package, (markers, extra) in _PLUGINS.items():
        # An id of the user's own may look like a package's, as in my_robots:FetchPushHard-v0.
        is_theirs = not module and own_name not in gym.registry
        if module == package or (is_theirs and any(marker in own_name for marker in markers)):
            try:
                importlib.import_module(package)
            except ImportError as error:
                raise missing_extra(name, extra, error) from None
    try:
        if module:
            importlib.import_module(module)
        space, base_name, version = registration.parse_env_id(own_name)
        if version is None:
            version = registration.find_highest_version(space, base_name)
        return gym.spec(registration.get_env_id(space, base_name, version))
    except (ImportError, gym.error.Error) as error:
        raise UsageError(
            f"env.id={name} is not an environment: {str(error).rstrip(' .')}\n"
            f"Use a Gymnasium id, or module:Id for one that a module registers."
        ) from None


def _is_control_suite(name: str) -> bool:
    return name.startswith(control_suite.NAMESPACE)


def is_mujoco(config: EnvConfig) -> bool:
    return _is_control_suite(config.id) or "mujoco" in str(find_spec(config.id).entry_point)


def has_long_episodes(config: EnvConfig) -> bool:
    spec = find_spec(config.id)
    return is_mujoco(config) or "ale_py" in str(spec.entry_point) or spec.namespace in _SIMULATORS


def missing_extra(name: str, extra: str, error: Exception) -> UsageError:
    return UsageError(
        f'{name} needs the extra "{extra}" ({error.__cause__ or error}). '
        f'Install it in the checkout with: pip install ".[{extra}]"'
    )


@contextlib.contextmanager
def _ignoring_stop_signals() -> Iterator[None]:
    """Worker processes inherit this, so Ctrl-C leaves them running while the trainer saves."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
