"""Makes the vector environments of a run."""

import contextlib
import functools
import importlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
from gymnasium.envs import registration
from gymnasium.vector import AutoresetMode, VectorEnv

from rlbuffers.training.config import typed
from rlbuffers.training.config.schema import EnvConfig
from rlbuffers.training.errors import UsageError

# Packages that register environments when they are imported: how their ids look, and our extra.
_PLUGINS = {
    "ale_py": (("ALE/", "NoFrameskip-"), "atari"),
    "minigrid": (("MiniGrid-", "BabyAI-"), "minigrid"),
}


@contextlib.contextmanager
def opened(config: EnvConfig, count: int, **options: Any) -> Iterator[VectorEnv]:
    envs = make_envs(config, count, **options)
    try:
        yield envs
    finally:
        with contextlib.suppress(EOFError, OSError):  # a signal may have ended the workers
            envs.close()


def make_envs(config: EnvConfig, count: int, *, training: bool = False, **more: Any) -> VectorEnv:
    """Only environments for `training` get the wrappers that change rewards."""
    spec = find_spec(config.id)
    wrappers = [
        typed.build({**node, "_partial_": True}, f"env.wrappers[{i}]")
        for i, node in enumerate(config.wrappers)
    ]
    if any(_is_kind(wrapper, gym.wrappers.NormalizeObservation) for wrapper in wrappers):
        raise UsageError(
            "NormalizeObservation keeps statistics of its own in each environment, so evaluations "
            "and resumed runs would see other observations. Normalise in the network instead."
        )
    if not training:
        reward_wrappers = (gym.RewardWrapper, gym.wrappers.NormalizeReward)
        wrappers = [wrapper for wrapper in wrappers if not _is_kind(wrapper, reward_wrappers)]
    options: dict[str, Any] = {"vectorization_mode": "vector_entry_point"}
    if config.vectorization != "native":
        if config.frame_stack > 1:
            stack = gym.wrappers.FrameStackObservation
            wrappers.append(functools.partial(stack, stack_size=config.frame_stack))
        same_step = {"autoreset_mode": AutoresetMode.SAME_STEP}  # no step is spent on a reset
        options = {"vectorization_mode": config.vectorization, "vector_kwargs": same_step}
    elif spec.vector_entry_point is None or wrappers:
        raise UsageError(
            "env.vectorization=native needs an environment with a vector form of its own, and no "
            "wrappers. For Atari, use an id like ALE/Breakout-v5; else, use env=gymnasium."
        )
    try:
        with _ignoring_stop_signals():
            return gym.make_vec(spec, count, wrappers=wrappers, **options, **config.kwargs, **more)
    except (ImportError, gym.error.DependencyNotInstalled) as error:
        if is_mujoco(config):
            raise _missing_extra(config.id, "mujoco", error) from None
        raise UsageError(f"{config.id} needs a package that is missing: {error}") from None
    except (TypeError, gym.error.Error) as error:
        raise UsageError(f"{config.id} cannot be made with env.kwargs: {error}") from None


def find_spec(name: str) -> registration.EnvSpec:
    module, _, own_name = name.rpartition(":")
    for package, (markers, extra) in _PLUGINS.items():
        if module == package or any(marker in own_name for marker in markers):
            try:
                importlib.import_module(package)
            except ImportError as error:
                raise _missing_extra(name, extra, error) from None
    try:
        if module:
            importlib.import_module(module)
        namespace, base_name, version = registration.parse_env_id(own_name)
        if version is None:
            version = registration.find_highest_version(namespace, base_name)
        return gym.spec(registration.get_env_id(namespace, base_name, version))
    except (ImportError, gym.error.Error) as error:
        raise UsageError(
            f"env.id={name} is not an environment: {str(error).rstrip(' .')}\n"
            f"Use a Gymnasium id, or module:Id for one that a module registers."
        ) from None


def is_mujoco(config: EnvConfig) -> bool:
    return "mujoco" in str(find_spec(config.id).entry_point)


def has_long_episodes(config: EnvConfig) -> bool:
    return is_mujoco(config) or "ale_py" in str(find_spec(config.id).entry_point)


def _is_kind(wrapper: functools.partial[Any], kinds: Any) -> bool:
    return isinstance(wrapper.func, type) and issubclass(wrapper.func, kinds)


def _missing_extra(name: str, extra: str, error: Exception) -> UsageError:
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
