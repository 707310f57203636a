"""`Staging`: checks the arguments of one `add`, and lays them out for the write kernel."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from rlbuffers.memory.field import NUMPY_TYPES, Field
from rlbuffers.memory.nest import leaf_values
from rlbuffers.memory.values import as_array, checked_array, from_stored, narrowed, where
from rlbuffers.replay.adding import step as arguments
from rlbuffers.replay.adding.step import FLAG, PRIORITY, Finals
from rlbuffers.replay.adding.steps_cpu import (
    BAD_DISCOUNT,
    BAD_PRIORITY,
    BAD_REWARD,
    BAD_VALUE,
    OBS_LEAF,
    STEP_FLAGS,
    Steps,
)
from rlbuffers.replay.layout.schema import Schema

_WORTH_BORROWING = 1 << 15  # bytes; copying less is quicker than asking for an address


class _Target(NamedTuple):
    """Where one leaf of the arguments goes."""

    name: str
    field: Field
    view: np.ndarray  # [n, *shape], or [n, outer, stack, inner] for a stack
    stored_dtype: np.dtype | None  # the type of values that need no conversion and no check
    address: np.ndarray | None  # [1]: the kernel's address for it, if the caller's can be used


class Staging:
    """Room for `size` steps. Unless `batched`, arguments have no leading axis."""

    def __init__(self, schema: Schema, size: int, batched: bool) -> None:
        self._schema, self._batched = schema, batched
        leaves = schema.leaves["obs"]
        self.steps = steps = Steps(
            leaves=np.zeros(len(leaves), OBS_LEAF),
            rest=np.zeros((size, schema.row_bytes), np.uint8),
            floats=np.zeros((size, schema.record_floats), np.float32),
            flags=np.zeros(size, STEP_FLAGS),
        )
        steps.leaves["offset"] = [leaf.offset for leaf in leaves]
        steps.leaves["frame_bytes"] = [leaf.frame_bytes for leaf in leaves]
        steps.leaves["stack"] = [leaf.field.stack for leaf in leaves]

        def observations(member: str, name: str) -> Iterator[_Target]:
            for number, leaf in enumerate(leaves):
                frames = np.zeros((size, leaf.field.stack, leaf.frame_bytes), np.uint8)
                address = steps.leaves[member][number : number + 1]
                address[0] = frames.ctypes.data
                in_order = leaf.outer == 1 or leaf.field.stack == 1
                can_borrow = in_order and frames.nbytes >= _WORTH_BORROWING
                label = name + leaf.name.removeprefix("obs")
                yield _target(
                    label, leaf.field, leaf.typed(frames), address if can_borrow else None
                )

        self._final_obs = list(observations("final_obs", ""))
        self._targets = [*observations("obs", "obs"), *observations("next_obs", "next_obs")]
        for leaf in (leaf for name in ("action", *schema.extras) for leaf in schema.leaves[name]):
            part = steps.rest[:, None, leaf.offset : leaf.offset + leaf.frame_bytes]
            self._targets.append(_target(leaf.name, leaf.field, leaf.typed(part)))
        self._terminated, self._truncated = steps.flags["terminated"], steps.flags["truncated"]
        self._use_final_obs, self._no_final = steps.flags["use_final_obs"], steps.flags["no_final"]
        rewards, self._discounts = np.hsplit(steps.floats, [schema.rewards])
        self._targets += [
            _target("terminated", FLAG, self._terminated),
            _target("truncated", FLAG, self._truncated),
            _target("reward", schema.reward, rewards.reshape(size, *schema.reward.shape)),
        ]
        self._optional = {"priority": _target("priority", PRIORITY, steps.flags["priority"])}
        if schema.discount:
            discounts = self._discounts.reshape(size, *schema.discount.shape)
            self._optional["discount"] = _target("discount", schema.discount, discounts)
        self._flag_bytes = steps.flags.view(np.uint8)
        self._errors: dict[tuple[int, str], ValueError] = {}  # by position and flag
        self._leaf_words = steps.leaves.view(np.int64)  # quicker to copy than a struct
        self._own_leaf_words = self._leaf_words.copy()
        self._borrowed: list[np.ndarray] = []

    def fill(self, envs: np.ndarray | range, step: tuple[Any, ...]) -> None:
        """Takes a step for each of `envs`. A wrong shape raises, and a bad value marks its step.

        Large observations are not copied, but borrowed until `release` or the next `fill`.
        """
        values, count = arguments.flat_values(self._schema, step), len(envs)
        self.release()
        self._flag_bytes.fill(0)
        self._errors.clear()
        batch_shape, named_envs = ((count,), envs) if self._batched else ((), None)
        whole, targets = count == len(self._terminated), self._targets
        if self._schema.discount:
            self._discounts.fill(1)
        if (extras := step[-1]) and (given := [name for name in self._optional if name in extras]):
            values += [extras[name] for name in given]
            targets = targets + [self._optional[name] for name in given]
            self.steps.flags["has_priority"] = "priority" in given
        for value, (name, field, view, dtype, address) in zip(values, targets, strict=True):
            shape = batch_shape + field.shape
            if type(value) is not np.ndarray or value.dtype is not dtype or value.shape != shape:
                value = checked_array(value, field, name, shape, named_envs)
                value = self._narrowed(value, field, name, named_envs)
                if name == "reward" and field.store == torch.bfloat16:  # it is kept as float32
                    value = from_stored(value, field).float().numpy()
            if address is not None and value.flags.c_contiguous:
                self._borrowed.append(value)
                address[0] = value.ctypes.data
            else:
                frames = value if field.stack == 1 else value.reshape(count, *view.shape[1:])
                view[... if whole else slice(count)] = frames

    def release(self) -> None:
        if self._borrowed:
            self._leaf_words[...] = self._own_leaf_words
            self._borrowed.clear()

    def error(
        self, fault: int, step: int, part: int, envs: np.ndarray | range, autoreset: str | None
    ) -> ValueError:
        """For what `steps_cpu.check` found."""
        at = where(envs if self._batched else None, step)
        if fault == BAD_VALUE:
            return self._errors.get((step, "is_bad")) or self._errors[step, "bad_next_obs"]
        if fault in (BAD_REWARD, BAD_DISCOUNT):
            name = "reward" if fault == BAD_REWARD else "discount"
            return arguments.bad_number(name, at, self.steps.floats[step, part])
        if fault == BAD_PRIORITY:
            return arguments.bad_number("priority", at, self.steps.flags["priority"][step])
        return arguments.not_sliding(self._schema.leaves["obs"][part], at, autoreset)

    def take_mask(self, mask: Any, envs: np.ndarray) -> None:
        """An entry that is neither 0 nor 1 makes its step a bad one."""
        count = len(envs)
        shape, named_envs = ((count,), envs) if self._batched else ((), None)
        stepped = checked_array(mask, FLAG, "mask", shape, named_envs)
        if stepped.dtype != bool:
            self._narrowed(stepped, FLAG, "mask", named_envs)
            stepped = np.asarray(stepped != 0, bool)
        self.steps.flags["is_masked"][:count] = ~stepped
        for flag in (self._terminated, self._truncated):
            flag[:count] &= stepped

    def take_final_observations(self, envs: np.ndarray, final_obs: Any, info: Any) -> list[int]:
        """Same-step autoreset: where an episode ended, `next_obs` already belongs to the next.

        Returns the positions of the steps whose final observation is missing.
        """
        self._use_final_obs[:] = self._no_final[:] = self._terminated | self._truncated
        ended = self._use_final_obs.nonzero()[0].tolist()
        if not ended and final_obs is None:
            return []
        nest, count = self._schema.nests["obs"], len(envs) if self._batched else None
        finals = arguments.finals_in(final_obs, info, nest, count)
        for i, values in zip(ended, self._entries(finals, ended, envs), strict=True):
            if finals is None or values is None:
                continue
            self._no_final[i] = False
            at = where(envs if self._batched else None, i)
            for value, (part, field, view, *_) in zip(values, self._final_obs, strict=True):
                name = finals.name + part + at
                array = checked_array(value, field, name, field.shape)
                view[i] = self._narrowed(array, field, name, None, i).reshape(view.shape[1:])
        return [i for i in ended if self._no_final[i]]

    def leave_out(self, missing: list[int]) -> None:
        """These steps lack their final observation, and not even a terminated one is kept."""
        self._terminated[missing], self._truncated[missing] = False, True

    def _entries(
        self, finals: Finals | None, ended: list[int], envs: np.ndarray
    ) -> list[list[Any] | None]:
        """The leaves of the final observation of each of `ended`, where it is given."""
        if finals is None:
            return [None] * len(ended)
        given = np.ones(len(envs), bool) if finals.given is None else as_array(finals.given, "info")
        if (listed := finals.listed) is not None:
            nests = (listed[i] if given[i] else None for i in ended)
            nest = self._schema.nests["obs"]
            return [None if n is None else leaf_values(nest, n, finals.name) for n in nests]
        arrays = [
            checked_array(value, field, finals.name + part, (len(envs), *field.shape), envs)
            for value, (part, field, *_) in zip(finals.dense or [], self._final_obs, strict=True)
        ]
        return [[array[i] for array in arrays] if given[i] else None for i in ended]

    def _narrowed(
        self, array: np.ndarray, field: Field, name: str, envs: Any, first: int = 0
    ) -> np.ndarray:
        """In the stored type. A step with a bad value is found by bisection, and gets zeros.

        `envs` is None if the array is one step's. `first` is the position of its first step.
        """
        try:
            return narrowed(array, field, name, envs)
        except ValueError as error:
            if envs is None or len(envs) == 1:
                flag = "bad_next_obs" if name.startswith("next_obs") else "is_bad"
                self.steps.flags[flag][first] = True
                self._errors.setdefault((first, flag), ValueError(*error.args))
                return np.zeros(array.shape, NUMPY_TYPES[field.store])
        half = len(envs) // 2
        front = self._narrowed(array[:half], field, name, envs[:half], first)
        back = self._narrowed(array[half:], field, name, envs[half:], first + half)
        return np.concatenate([front, back])


def _target(
    name: str, field: Field, view: np.ndarray, address: np.ndarray | None = None
) -> _Target:
    needs_work = field.store == torch.bfloat16 or field.finite
    dtype = None if needs_work else np.dtype(NUMPY_TYPES[field.store])
    return _Target(name, field, view, dtype, address)
