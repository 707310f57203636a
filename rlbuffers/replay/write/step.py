"""`Step`: the arguments of one `add`; and `Arguments`, the table by which all writers read them."""

import operator
from collections.abc import Callable, Mapping, Sequence, Sized
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import torch

from rlbuffers.memory.field import Field
from rlbuffers.memory.nest import Nest, leaf_values, require_keys
from rlbuffers.memory.values import as_array, is_foreign, narrowed
from rlbuffers.replay.layout.schema import Leaf, Schema
from rlbuffers.replay.write.outcome import BAD_VALUE, NO_FINAL, NOT_SLIDING

FLAG = Field((), "bool")
PRIORITY = Field((), "float64")
# Gymnasium's since and before 1.0, and Stable-Baselines3's.
FINAL_NAMES = ("final_obs", "final_observation", "terminal_observation")


class Step(NamedTuple):
    """One step of some environments, as the caller gave it. `ReplayBuffer.add` explains each."""

    obs: Any
    action: Any
    reward: Any
    next_obs: Any
    terminated: Any
    truncated: Any
    extras: Mapping[str, Any] = MappingProxyType({})
    discount: Any = None
    priority: Any = None
    info: Any = None
    env_ids: Any = None
    final_obs: Any = None
    mask: Any = None


TRANSITION = Step._fields[:6]  # the arguments that every step has


def map_arrays(function: Callable[[Any], Any], nest: Any) -> Any:
    """A `tree_map` for a step's values. torch's would take longer than writing them."""
    if isinstance(nest, dict):
        return {key: map_arrays(function, part) for key, part in nest.items()}
    if isinstance(nest, tuple):
        return tuple(map_arrays(function, part) for part in nest)
    return None if nest is None else function(nest)


def rows_of(nest: Any, rows: Any) -> Any:
    return map_arrays(operator.itemgetter(rows), nest)


def step_of(data: Mapping[str, Any]) -> Step:
    """Makes a step from its values by name, among which are the extras."""
    own = {name: data[name] for name in (*TRANSITION, "discount", "priority") if name in data}
    return Step(**own, extras={name: value for name, value in data.items() if name not in own})


class Numbers(NamedTuple):
    """The numbers of the arguments that are one array whatever the fields. The leaves' follow."""

    positions: int  # for each ring, where its step is in the arguments, or -1
    has_final: int  # for each step, whether its final observation is given
    mask: int
    priority: int
    discount: int
    reward: int
    truncated: int
    terminated: int


NUMBER = Numbers._make(range(len(Numbers._fields)))


class Argument(NamedTuple):
    """One array of a step."""

    number: int
    name: str
    field: Field


class Arguments:
    """All the arrays that a step can have. `all` has them by number."""

    def __init__(self, schema: Schema) -> None:
        self.schema = schema
        fields = {
            "positions": Field((), "int64"),
            "priority": PRIORITY,
            "discount": schema.discount or Field((), "float32"),
            "reward": schema.reward,
        }
        self.all = [
            Argument(n, name, fields.get(name, FLAG)) for n, name in enumerate(NUMBER._fields)
        ]
        obs = schema.leaves["obs"]
        self.obs = self._add_leaves(obs, "obs")
        self.next_obs = self._add_leaves(obs, "next_obs")
        self.rest = self._add_leaves(schema.all_leaves[len(obs) :], "")  # the action and extras
        self.final_obs = self._add_leaves(obs, "final_obs")
        flags_and_reward = (NUMBER.terminated, NUMBER.truncated, NUMBER.reward)
        self.required = [
            *self.obs,
            *self.next_obs,
            *self.rest,
            *(self.all[number] for number in flags_and_reward),
        ]

    def required_values(self, step: Step) -> list[Any]:
        """The step's value for each of `required`."""
        schema, nests = self.schema, self.schema.nests
        if schema.is_flat:
            values = [step.obs, step.next_obs, step.action]
        else:
            values = leaf_values(nests["obs"], step.obs, "obs")
            values += leaf_values(nests["obs"], step.next_obs, "next_obs")
            values += leaf_values(nests["action"], step.action, "action")
        if step.extras or schema.extras:
            require_keys(step.extras, dict.fromkeys(schema.extras), "add()")
            for name in schema.extras:
                values += leaf_values(nests[name], step.extras[name], name)
        values += (step.terminated, step.truncated, step.reward)
        return values

    def optional_values(self, step: Step) -> list[tuple[Argument, Any]]:
        """The step's discount and priority, as far as it has them."""
        if step.discount is not None and self.schema.discount is None:
            raise no_discount_field()
        pairs = ((NUMBER.discount, step.discount), (NUMBER.priority, step.priority))
        return [(self.all[number], value) for number, value in pairs if value is not None]

    def error(
        self, fault: int, env: int, at: str, value: float, autoreset: str | None
    ) -> ValueError:
        """Describes a kernel's fault. `at` says where the step is, and `value` is the bad one."""
        if fault == NO_FINAL:
            return no_final(env)
        if fault >= NOT_SLIDING:
            return _not_sliding(self.schema.leaves["obs"][fault - NOT_SLIDING], at, autoreset)
        _, name, field = self.all[fault - BAD_VALUE]
        try:  # this has the words for each kind of value that cannot be stored
            narrowed(np.array(value), field, name + at)
        except ValueError as error:
            return error
        rule = {"discount": "from 0 to 1", "priority": "finite and not negative"}.get(
            name, "finite"
        )
        return ValueError(f"{name}{at} is {value}, but it must be {rule}.")

    def _add_leaves(self, leaves: list[Leaf], name: str) -> list[Argument]:
        """`name`, if it is given, takes the place of "obs" in those of the leaves."""
        first = len(self.all)
        for leaf in leaves:
            label = name + leaf.name.removeprefix("obs") if name else leaf.name
            self.all.append(Argument(len(self.all), label, leaf.field))
        return self.all[first:]


class Finals(NamedTuple):
    """The final observations of a call. Either `dense` or `listed` is set."""

    name: str
    dense: list[Any] | None = None  # [N, ...] for each leaf
    listed: Sequence[Any] | None = None  # a nest, or None, for each environment
    given: Any = None  # [N] bool, if only some entries count


def resets_within(step: Step, autoreset: str | None) -> bool:
    """Whether the `next_obs` of a step that ends its episode already belongs to the next one."""
    if autoreset == "same_step" or step.final_obs is not None:
        return True
    return autoreset is None and step.info is not None and _has_finals(step.info)


def finals_in(step: Step, nest: Nest, count: int | None) -> Finals | None:
    """`count` is None for a buffer of one environment, whose arguments have no leading axis."""
    final_obs, info = step.final_obs, step.info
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


def _has_finals(info: Any) -> bool:
    """Whether `info`, a dict or a list with one for each environment, has a final observation."""
    if type(info) is not dict and isinstance(info, list | tuple):
        return any(map(final_name, info))
    return final_name(info) is not None


def refuse_finals(step: Step, is_a_guess: bool) -> None:
    """Refuses final observations under next-step autoreset; if that is a guess, in `info` too."""
    if step.final_obs is not None:
        raise _resets_within_a_step("final_obs")
    if is_a_guess and _has_finals(step.info):
        raise _resets_within_a_step(f'info["{final_name(step.info) or FINAL_NAMES[0]}"]')


def _resets_within_a_step(name: str) -> ValueError:
    """Under next-step autoreset, no step has a final observation apart from its next_obs."""
    return ValueError(
        f"{name} shows that the environments reset within a step, but this buffer has "
        f'autoreset="next_step". Make it with autoreset="same_step".'
    )


def env_numbers(env_ids: Any, count: int) -> np.ndarray:
    """The numbers in `env_ids`, checked, as int64."""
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


def no_discount_field() -> ValueError:
    return ValueError(
        'A discount was given, but this buffer has no field for it. Add "discount": '
        'Field((), "float32") to its fields, or to the extras of for_env.'
    )


def _not_sliding(leaf: Leaf, at: str, autoreset: str | None) -> ValueError:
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
