"""The arguments of one `add`, and how both writers read them."""

from collections.abc import Mapping, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np
import torch

from rlbuffers.memory.field import Field
from rlbuffers.memory.nest import Nest, leaf_values, require_keys
from rlbuffers.memory.values import as_array, is_foreign
from rlbuffers.replay.layout.schema import Leaf, Schema

FLAG = Field((), "bool")
PRIORITY = Field((), "float64")
OPTIONAL = ("discount", "priority")  # they travel with a step's extras
# Gymnasium's since and before 1.0, and Stable-Baselines3's.
FINAL_NAMES = ("final_obs", "final_observation", "terminal_observation")


class Finals(NamedTuple):
    """The final observations of a call. Either `dense` or `listed` is set."""

    name: str
    dense: list[Any] | None = None  # [N, ...] for each leaf
    listed: Sequence[Any] | None = None  # a nest, or None, for each environment
    given: Any = None  # [N] bool, if only some entries count


def flat_values(schema: Schema, step: tuple[Any, ...]) -> list[Any]:
    """The leaves of obs, next_obs, the action and the extras; then both flags and the reward.

    `step` is the six positional arguments of `add`, and a dict of its extras.
    """
    obs, action, reward, next_obs, terminated, truncated, extras = step
    nests = schema.nests
    if schema.is_flat:
        values = [obs, next_obs, action]
    else:
        values = leaf_values(nests["obs"], obs, "obs")
        values += leaf_values(nests["obs"], next_obs, "next_obs")
        values += leaf_values(nests["action"], action, "action")
    if extras or schema.extras:
        if "discount" in extras and schema.discount is None:
            raise no_discount_field()
        required = [name for name in extras if name not in OPTIONAL]
        require_keys(dict.fromkeys(required), dict.fromkeys(schema.extras), "add()")
        for name in schema.extras:
            values += leaf_values(nests[name], extras[name], name)
    values += (terminated, truncated, reward)
    return values


def finals_in(final_obs: Any, info: Any, nest: Nest, count: int | None) -> Finals | None:
    """`count` is None for a buffer of one environment, whose arguments have no leading axis."""
    name, given = "final_obs", None
    if final_obs is None and isinstance(info, list | tuple) and count is not None:
        _require_entries(info, "info", count)  # a dict for each environment
        listed = [each[key] if (key := final_name(each)) else None for each in info]
        return Finals('info["final_obs"]', listed=listed)
    if final_obs is None:
        if (key := final_name(info)) is None:
            return None
        final_obs, given, name = info[key], info.get(f"_{key}"), f'info["{key}"]'
        given = torch.from_dlpack(given) if is_foreign(given) else given
        if given is not None and count is not None:
            _require_entries(given, f'info["_{key}"]', count)
    if count is None:
        return Finals(name, listed=[final_obs])
    if isinstance(final_obs, list) or (type(final_obs) is np.ndarray and final_obs.dtype == object):
        _require_entries(final_obs, name, count)
        return Finals(name, listed=list(final_obs), given=given)
    return Finals(name, dense=leaf_values(nest, final_obs, name), given=given)


def final_name(info: Any) -> str | None:
    if type(info) is dict or isinstance(info, Mapping):  # the first test is much the quicker
        for name in FINAL_NAMES:
            if name in info and info[name] is not None:
                return name
    return None


def has_finals(info: Any) -> bool:
    """Whether `info`, a dict or a list with one for each environment, has a final observation."""
    if info is None:
        return False
    if type(info) is not dict and isinstance(info, list | tuple):
        return any(map(final_name, info))
    return final_name(info) is not None


def refuse_finals(final_obs: Any, info: Any, is_a_guess: bool) -> None:
    """For a buffer under next-step autoreset. If that mode was not declared, `info` counts too."""
    if final_obs is not None:
        raise _resets_within_a_step("final_obs")
    if is_a_guess and has_finals(info):
        raise _resets_within_a_step(f'info["{final_name(info) or FINAL_NAMES[0]}"]')


def optional(discount: Any, priority: Any) -> dict[str, Any]:
    """Those that are given, to go with a step's extras."""
    pairs = zip(OPTIONAL, (discount, priority), strict=True)
    return {name: value for name, value in pairs if value is not None}


def _resets_within_a_step(name: str) -> ValueError:
    """Under next-step autoreset, no step has a final observation apart from its next_obs."""
    return ValueError(
        f"{name} shows that the environments reset within a step, but this buffer has "
        f'autoreset="next_step". Make it with autoreset="same_step".'
    )


def env_numbers(env_ids: Any, count: int) -> np.ndarray:
    """Checked, as int64."""
    ids = as_array(list(env_ids) if isinstance(env_ids, range) else env_ids, "env_ids")
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise ValueError(
            f"env_ids must be a list of environment numbers, but is {env_ids!r}. "
            f"For a mask, pass np.flatnonzero(mask), or give add() all entries and mask=."
        )
    numbers = ids.tolist()
    if numbers and not 0 <= min(numbers) <= max(numbers) < count:
        raise ValueError(f"env_ids is {numbers}, but the environments are 0 to {count - 1}.")
    if len(set(numbers)) < len(numbers):
        raise ValueError(f"env_ids is {numbers}, but an environment can step only once a call.")
    return ids.astype(np.int64)


def bad_number(name: str, at: str, value: float) -> ValueError:
    """For a reward, a discount or a priority."""
    rule = {"discount": "from 0 to 1", "priority": "finite and not negative"}.get(name, "finite")
    return ValueError(f"{name}{at} is {value}, but it must be {rule}.")


def no_discount_field() -> ValueError:
    return ValueError(
        'A discount was given, but this buffer has no field for it. Add "discount": '
        'Field((), "float32") to its fields, or to the extras of for_env.'
    )


def not_sliding(leaf: Leaf, at: str, autoreset: str | None) -> ValueError:
    return ValueError(
        f"The frames of {leaf.name}{at} do not slide: with stack={leaf.field.stack} on axis "
        f"{leaf.field.stack_axis}, next_obs must be obs without its oldest frame, and one new "
        f"frame. Check stack and stack_axis. If the environment has just been reset, next_obs "
        f"must be the final observation: set autoreset (now {autoreset!r}) to its mode."
    )


def no_final(env: int) -> ValueError:
    return ValueError(
        f'The episode of environment {env} ended, but info["final_obs"] does not have its final '
        f'observation. With autoreset="same_step", pass the step\'s info, or final_obs=, to add(). '
        f'If the environment gives none, set missing_final="drop".'
    )


def dropped(error: ValueError) -> ValueError:
    """The error as the device writer raises it, after the call."""
    return ValueError(f"An earlier add() left out one environment's step. {error}")


def _require_entries(values: Any, name: str, count: int) -> None:
    is_sized = isinstance(values, Sized) and getattr(values, "shape", None) != ()
    if not is_sized or len(values) != count:
        raise ValueError(f"{name} must have an entry for each of {count} environments.")
