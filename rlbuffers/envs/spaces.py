"""Reads a buffer's fields and autoreset mode from an environment."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from rlbuffers.memory.field import Field, as_dtype, holds_exactly, kept_as
from rlbuffers.memory.nest import Nest, filled, named_fields

_MODES = {"NextStep": "next_step", "SameStep": "same_step", "Disabled": None}
FIELD_OPTIONS = ("extras", "store", "frame_stack", "stack_axis", "overflow", "compress", "finite")


def read_env(
    env: Any,
    extras: Mapping[str, Any] | None = None,
    store: Any = None,
    frame_stack: Any = 1,
    stack_axis: Any = 0,
    overflow: str = "raise",
    compress: Any = False,
    finite: bool = False,
) -> dict[str, Any]:
    """The `fields`, `num_envs` and `autoreset` for `env`, or its `agents`."""
    options = (store, frame_stack, stack_axis, overflow, compress, finite)
    if _has_agents(env):
        return _read_agents(env, extras, *options)
    if is_batched(env):
        obs, action, num_envs = batched_parts(env)
    elif isinstance(env, gym.Env):
        obs, action, num_envs = env.observation_space, env.action_space, None
    else:
        raise ValueError(
            f"for_env needs a Gymnasium Env or VectorEnv, or a PettingZoo ParallelEnv, but got "
            f"{env!r}."
        )
    fields = {"obs": fields_of(obs, "obs"), "action": fields_of(action, "action")}
    fields = _with_extras(with_options(fields, *options), extras)
    return {"fields": fields, "num_envs": num_envs, "autoreset": autoreset_of(env)}


def _with_extras(fields: dict[str, Any], extras: Mapping[str, Any] | None) -> dict[str, Any]:
    if taken := sorted(fields.keys() & (extras or {}).keys()):
        raise ValueError(f"extras may not have {taken}, which the environment's spaces give.")
    return fields | dict(extras or {})


def _has_agents(env: Any) -> bool:
    """Says whether `env` is PettingZoo's."""
    return not isinstance(env, gym.Env | gym.vector.VectorEnv) and hasattr(env, "possible_agents")


def _read_agents(env: Any, extras: Mapping[str, Any] | None, *options: Any) -> dict[str, Any]:
    """The options are for one agent's spaces."""
    if hasattr(type(env), "agent_iter"):
        raise ValueError("These agents take turns. Pass PettingZoo's parallel_env() instead.")
    agents, own = list(env.possible_agents), {}
    for name, space_of in (("obs", env.observation_space), ("action", env.action_space)):
        own[name] = fields_of(space_of(agents[0]), name)
        for agent in agents:
            if (other := fields_of(space_of(agent), name)) != own[name]:
                raise ValueError(
                    f"The agents need equal spaces, but {name} is {own[name]} for {agents[0]!r} "
                    f"and {other} for {agent!r}. Pad them, as SuperSuit's wrappers do."
                )
    own = with_options(own, *options) | dict.fromkeys(("reward", "discount"), Field((), "float32"))
    stacked = (
        dataclasses.replace(one, shape=(len(agents), *one.shape), stack_axis=one.stack_axis + 1)
        for _, one in named_fields(own, "")
    )
    return {"fields": _with_extras(filled(own, stacked), extras), "agents": agents}


def is_batched(env: Any) -> bool:
    """A VectorEnv, or an Env that steps many at once, as Isaac Lab's and ManiSkill's do."""
    if isinstance(env, gym.Env) and not isinstance(env, gym.vector.VectorEnv):
        return all(map(env.has_wrapper_attr, ("num_envs", "single_observation_space")))
    return isinstance(env, gym.vector.VectorEnv)


def batched_parts(env: Any) -> tuple[gym.Space, gym.Space, int]:
    """One environment's observation and action spaces, and the number of environments."""
    names = ("single_observation_space", "single_action_space", "num_envs")
    is_vector = isinstance(env, gym.vector.VectorEnv)
    obs, action, count = (getattr(env, n) if is_vector else env.get_wrapper_attr(n) for n in names)
    return obs, action, count


def longest_episode(env: Any) -> int | None:
    first = env.unwrapped.envs[0] if isinstance(env.unwrapped, gym.vector.SyncVectorEnv) else env
    return getattr(getattr(first, "spec", None), "max_episode_steps", None)


def with_options(
    fields: Mapping[str, Nest],
    store: Any,
    frame_stack: Any,
    stack_axis: Any,
    overflow: str = "raise",
    compress: Any = False,
    finite: bool = False,
) -> dict[str, Any]:
    """The fields with the options of `for_env` applied to the leaves that they name."""
    if store is not None and not isinstance(store, Mapping):
        raise ValueError(f'store must be a mapping such as {{"obs": "float16"}}, not {store!r}.')
    leaves = dict(leaf for name, nest in fields.items() for leaf in named_fields(nest, name))
    stacks = _by_leaf({"obs": 1 if frame_stack is None else frame_stack}, leaves, "frame_stack")
    axes = _by_leaf({"obs": stack_axis}, leaves, "stack_axis")
    stores = _stored_dtypes(store or {}, leaves)
    compressed = _compressed(compress, leaves)
    changed = []
    for name, field in leaves.items():
        layout = (stacks.get(name, 1), axes.get(name, 0), compressed.get(name, False))
        try:
            types = (field.dtype, stores.get(name))
            is_finite = finite if field.dtype.is_floating_point else False
            changed.append(Field(field.shape, *types, overflow, *layout, finite=is_finite))
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    return filled(fields, iter(changed))


def fields_of(space: gym.Space, name: str, keep_float64: bool = False) -> Nest:
    if isinstance(space, spaces.Dict):
        return {key: fields_of(part, f"{name}.{key}", keep_float64) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(fields_of(part, f"{name}.{i}", keep_float64) for i, part in enumerate(space))
    if isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        kept = keep_float64 and space.dtype == "float64"
        return Field(space.shape or (), space.dtype if kept else kept_as(space.dtype))
    raise ValueError(
        f"{name} is a {type(space).__name__} space, which has no fixed layout in bytes. Drop or "
        f"encode it with a wrapper, such as gymnasium.wrappers.FilterObservation."
    )


def leaves_of_space(space: spaces.Space, name: str) -> list[tuple[str, Any]]:
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return [(name, space)]
    parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
    return [leaf for key, part in parts for leaf in leaves_of_space(part, f"{name}.{key}")]


def autoreset_of(env: Any) -> str | None:
    if not is_batched(env):
        while isinstance(env, gym.Wrapper):
            if isinstance(env, gym.wrappers.Autoreset):
                return "next_step"
            env = env.env
        return None
    return _MODES[autoreset_mode_of(env).value]


def autoreset_mode_of(envs: Any) -> gym.vector.AutoresetMode:
    usual = "NextStep" if isinstance(envs, gym.vector.VectorEnv) else "SameStep"
    return gym.vector.AutoresetMode(_declared_mode(envs) or usual)


def guesses_autoreset(env: Any) -> bool:
    """Whether `autoreset_of` says "next_step" only because that is Gymnasium's default."""
    return isinstance(env, gym.vector.VectorEnv) and _declared_mode(env) is None


def _declared_mode(env: Any) -> Any:
    # `metadata` is the last resort: instances can share that dict, and overwrite each other's mode.
    mode = getattr(env, "autoreset_mode", None) or getattr(env.unwrapped, "autoreset_mode", None)
    # What ALE writes into its `metadata` lands in the base class's, which other classes inherit.
    is_inherited = any(env.metadata is base.metadata for base in (gym.vector.VectorEnv, gym.Env))
    if mode or (is_inherited and not _sets_its_mode(type(env.unwrapped))):
        return mode
    return env.metadata.get("autoreset_mode")


def _sets_its_mode(kind: type) -> bool:
    """Whether a method of the class has the key, as in `self.metadata["autoreset_mode"] = mode`."""
    own = (base for base in kind.__mro__ if base not in (gym.vector.VectorEnv, gym.Env))
    methods = (each for base in own for each in vars(base).values() if inspect.isfunction(each))
    return any("autoreset_mode" in inspect.unwrap(each).__code__.co_consts for each in methods)


def _stored_dtypes(store: Mapping[str, Any], leaves: Mapping[str, Field]) -> dict[str, Any]:
    """The stored dtype of each leaf that `store` applies to.

    `{"obs": "float16"}` applies to the float32 parts of `obs`, and not to its integer parts. If the
    dtype narrows no part of its own kind, it applies to every part.
    """
    stores = {}
    for path, dtype in _flatten_paths(store):
        named = _leaves_under(path, leaves, "store")
        narrow = as_dtype(dtype)
        fitting = [
            name
            for name in named
            if holds_exactly(leaves[name].dtype, narrow)
            and leaves[name].dtype.is_floating_point == narrow.is_floating_point
        ]
        stores.update(dict.fromkeys(fitting or named, dtype))
    return stores


def _compressed(compress: Any, leaves: Mapping[str, Field]) -> dict[str, Any]:
    """True is for the uint8 parts of `obs`. A mapping names parts of any type.

    An observation that has no parts is named "obs".
    """
    by_field = isinstance(compress, Mapping) and "obs" in leaves
    named = _by_leaf(compress if by_field else {"obs": compress or False}, leaves, "compress")
    if compress is not True and compress is not np.True_:
        return named
    if not (images := [name for name in named if leaves[name].dtype == torch.uint8]):
        first = next(iter(named), "obs").removeprefix("obs.")
        raise ValueError(
            f"compress=True is for uint8 frames, and the observation has none. Leave it out, or "
            f'name what to compress, as in compress={{"{first}": True}}.'
        )
    return dict.fromkeys(images, True)


def _by_leaf(
    option: Mapping[str, Any], leaves: Mapping[str, Field], option_name: str
) -> dict[str, Any]:
    return {
        name: value
        for path, value in _flatten_paths(option)
        for name in _leaves_under(path, leaves, option_name)
    }


def _flatten_paths(option: Mapping[Any, Any], prefix: str = "") -> list[tuple[str, Any]]:
    paths = []
    for key, value in option.items():
        nested = isinstance(value, Mapping)
        paths += _flatten_paths(value, f"{prefix}{key}.") if nested else [(f"{prefix}{key}", value)]
    return paths


def _leaves_under(path: str, leaves: Mapping[str, Field], option_name: str) -> list[str]:
    names = [name for name in leaves if name == path or name.startswith(f"{path}.")]
    if not names:
        raise ValueError(f"{option_name} names {path}, but the fields are {list(leaves)}.")
    return names
