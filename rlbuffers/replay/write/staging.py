"""`Staging`: checks the arguments of one `add`, and lays them out for the write kernel."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from rlbuffers.memory.field import NUMPY_TYPES, Field
from rlbuffers.memory.nest import leaf_values
from rlbuffers.memory.values import as_array, checked_array, from_stored, narrowed, where
from rlbuffers.replay.layout.interleave import separator
from rlbuffers.replay.write.judge_cpu import OBS_LEAF, SCALARS, StagedSteps
from rlbuffers.replay.write.outcome import BAD_VALUE
from rlbuffers.replay.write.step import FLAG, NUMBER, Argument, Arguments, Finals, Step, finals_in

_WORTH_BORROWING = 1 << 15  # bytes; copying less is quicker than asking for an address


class _Target(NamedTuple):
    """Where one argument goes."""

    argument: Argument
    field: Field
    view: np.ndarray  # [n, *shape], or [n, outer, stack, inner] for a stack
    stored_dtype: np.dtype | None  # the type of values that need no conversion and no check
    address: np.ndarray | None  # [1]: the kernel's address for it, if the caller's can be used
    separate: Callable[[np.ndarray], None] | None = None  # fills `view` faster, from bytes


class Staging:
    """Room for `size` steps. Unless `batched`, arguments have no leading axis."""

    def __init__(self, arguments: Arguments, size: int, batched: bool) -> None:
        self._arguments = arguments
        self._batched = batched
        self._size = size
        schema = arguments.schema
        leaves = schema.leaves["obs"]
        self.steps = steps = StagedSteps(
            leaves=np.zeros(len(leaves), OBS_LEAF),
            rest=np.zeros((size, schema.row_bytes), np.uint8),
            floats=np.zeros((size, schema.record_floats), np.float32),
            scalars=np.zeros(size, SCALARS),
            rewards=schema.rewards,
        )
        steps.leaves["offset"] = [leaf.offset for leaf in leaves]
        steps.leaves["frame_bytes"] = [leaf.frame_bytes for leaf in leaves]
        steps.leaves["stack"] = [leaf.field.stack for leaf in leaves]
        self._terminated = steps.scalars["terminated"]
        self._truncated = steps.scalars["truncated"]
        self._use_final_obs = steps.scalars["use_final_obs"]
        self._no_final = steps.scalars["no_final"]
        rewards, self._discounts = np.hsplit(steps.floats, [schema.rewards])

        views = {
            NUMBER.terminated: self._terminated,
            NUMBER.truncated: self._truncated,
            NUMBER.priority: steps.scalars["priority"],
            NUMBER.reward: rewards.reshape(size, *schema.reward.shape),
        }
        if schema.discount:
            views[NUMBER.discount] = self._discounts.reshape(size, *schema.discount.shape)
        for argument, leaf in zip(arguments.rest, schema.all_leaves[len(leaves) :], strict=True):
            views[argument.number] = leaf.typed(leaf.in_row(steps.rest)[:, None])
        targets = [_target(arguments.all[number], view) for number, view in views.items()]
        targets += self._observations(arguments.obs, "obs")
        targets += self._observations(arguments.next_obs, "next_obs")
        self._final_obs = self._observations(arguments.final_obs, "final_obs")
        self._targets = {target.argument.number: target for target in targets}
        self._required = [self._targets[argument.number] for argument in arguments.required]

        self._scalar_bytes = steps.scalars.view(np.uint8)
        self._errors: dict[tuple[int, int], ValueError] = {}  # by position and fault
        self._leaf_words = steps.leaves.view(np.int64)  # quicker to copy than a struct
        self._own_leaf_words = self._leaf_words.copy()
        self._borrowed: list[np.ndarray] = []

    def _observations(self, arguments: list[Argument], member: str) -> list[_Target]:
        targets = []
        for argument, leaf in zip(arguments, self._arguments.schema.leaves["obs"], strict=True):
            frames = np.zeros((self._size, leaf.field.stack, leaf.frame_bytes), np.uint8)
            address = self.steps.leaves[member][leaf.number : leaf.number + 1]
            address[0] = frames.ctypes.data
            in_order = leaf.outer == 1 or leaf.field.stack == 1
            can_borrow = in_order and frames.nbytes >= _WORTH_BORROWING
            target = _target(argument, leaf.typed(frames), address if can_borrow else None)
            separate = separator(leaf)
            targets.append(target._replace(separate=separate and partial(separate, frames)))
        return targets

    def fill(self, envs: np.ndarray | range, step: Step) -> None:
        """Takes a step for each of `envs`. A wrong shape raises, and a bad value marks its step.

        Large observations are not copied, but borrowed until `release` or the next `fill`.
        """
        values, targets = self._arguments.required_values(step), self._required
        self.release()
        self._scalar_bytes.fill(0)
        self._errors.clear()
        if NUMBER.discount in self._targets:
            self._discounts.fill(1)
        if step.discount is not None or step.priority is not None:
            optional = self._arguments.optional_values(step)
            values += [value for _, value in optional]
            targets = targets + [self._targets[argument.number] for argument, _ in optional]
            self.steps.scalars["has_priority"] = step.priority is not None
        count = len(envs)
        batch_shape, named_envs = ((count,), envs) if self._batched else ((), None)
        used = ... if count == self._size else slice(count)
        for value, target in zip(values, targets, strict=True):
            argument, field, view, dtype, address, separate = target
            shape = batch_shape + field.shape
            if type(value) is not np.ndarray or value.dtype is not dtype or value.shape != shape:
                value = checked_array(value, field, argument.name, shape, named_envs)
                value = self._narrowed(value, argument, named_envs)
                if argument.number == NUMBER.reward and field.store == torch.bfloat16:
                    value = from_stored(value, field).float().numpy()  # it is kept as float32
            if address is not None and value.flags.c_contiguous:
                self._borrowed.append(value)
                address[0] = value.ctypes.data
            elif separate and count:
                separate(np.ascontiguousarray(value).reshape(count, -1).view(np.uint8))
            else:
                view[used] = value if field.stack == 1 else value.reshape(count, *view.shape[1:])
        if step.mask is not None:
            self._take_mask(step.mask, count, batch_shape, named_envs)

    def release(self) -> None:
        if self._borrowed:
            self._leaf_words[...] = self._own_leaf_words
            self._borrowed.clear()

    def error(self, position: int, envs: np.ndarray | range, autoreset: str | None) -> ValueError:
        """Describes the fault that `judge_cpu.check` has found in the step at `position`."""
        fault = int(self.steps.scalars["fault"][position])
        if error := self._errors.get((position, fault)):
            return error
        value: Any = 0.0
        if (number := fault - BAD_VALUE) in self._targets:  # the reward, discount or priority
            values = np.ravel(self._targets[number].view[position])
            is_fine = np.isfinite(values)
            if number != NUMBER.reward:
                is_fine &= (values >= 0) & ((values <= 1) | (number == NUMBER.priority))
            value = values[is_fine.argmin()]
        at = where(envs if self._batched else None, position)
        return self._arguments.error(fault, envs[position], at, value, autoreset)

    def take_final_observations(self, envs: np.ndarray, step: Step) -> list[int]:
        """Same-step autoreset: where an episode ended, `next_obs` already belongs to the next.

        Returns the positions of the steps whose final observation is missing.
        """
        self._use_final_obs[:] = self._no_final[:] = self._terminated | self._truncated
        ended = self._use_final_obs.nonzero()[0].tolist()
        if not ended and step.final_obs is None:
            return []
        nest, count = self._arguments.schema.nests["obs"], len(envs) if self._batched else None
        finals = finals_in(step, nest, count)
        for i, values in zip(ended, self._entries(finals, ended, envs), strict=True):
            if finals is None or values is None:
                continue
            self._no_final[i] = False
            at = where(envs if self._batched else None, i)
            for value, (argument, field, view, *_) in zip(values, self._final_obs, strict=True):
                named = argument._replace(name=_name_in(finals, argument) + at)
                array = checked_array(value, field, named.name, field.shape)
                view[i] = self._narrowed(array, named, None, i).reshape(view.shape[1:])
        return [i for i in ended if self._no_final[i]]

    def leave_out(self, missing: list[int]) -> None:
        """These steps lack their final observation, and not even a terminated one is kept."""
        self._terminated[missing] = False
        self._truncated[missing] = True

    def _take_mask(self, mask: Any, count: int, shape: tuple[int, ...], envs: Any) -> None:
        """An entry that is neither 0 nor 1 makes its step a bad one."""
        stepped = checked_array(mask, FLAG, "mask", shape, envs)
        if stepped.dtype != bool:
            self._narrowed(stepped, self._arguments.all[NUMBER.mask], envs)
            stepped = np.asarray(stepped != 0, bool)
        self.steps.scalars["is_masked"][:count] = ~stepped
        for flag in (self._terminated, self._truncated):
            flag[:count] &= stepped

    def _entries(
        self, finals: Finals | None, ended: list[int], envs: np.ndarray
    ) -> list[list[Any] | None]:
        """The leaves of the final observation of each of `ended`, where it is given."""
        if finals is None:
            return [None] * len(ended)
        given = np.ones(len(envs), bool) if finals.given is None else as_array(finals.given, "info")
        if (listed := finals.listed) is not None:
            nests = (listed[i] if given[i] else None for i in ended)
            nest = self._arguments.schema.nests["obs"]
            return [None if n is None else leaf_values(nest, n, finals.name) for n in nests]
        arrays = [
            checked_array(value, a.field, _name_in(finals, a), (len(envs), *a.field.shape), envs)
            for value, a in zip(finals.dense or [], self._arguments.final_obs, strict=True)
        ]
        return [[array[i] for array in arrays] if given[i] else None for i in ended]

    def _narrowed(
        self, array: np.ndarray, argument: Argument, envs: Any, first: int = 0
    ) -> np.ndarray:
        """The array in the stored type. A step with a bad value is found by bisection, and zeroed.

        `envs` is None if the array is one step's. `first` is the position of its first step.
        """
        try:
            return narrowed(array, argument.field, argument.name, envs)
        except ValueError as error:
            if envs is None or len(envs) == 1:
                is_next_obs = argument in self._arguments.next_obs
                faults = self.steps.scalars["next_obs_fault" if is_next_obs else "fault"]
                faults[first] = faults[first] or BAD_VALUE + argument.number
                self._errors[first, BAD_VALUE + argument.number] = ValueError(*error.args)
                return np.zeros(array.shape, NUMPY_TYPES[argument.field.store])
        half = len(envs) // 2
        front = self._narrowed(array[:half], argument, envs[:half], first)
        back = self._narrowed(array[half:], argument, envs[half:], first + half)
        return np.concatenate([front, back])


def _target(argument: Argument, view: np.ndarray, address: np.ndarray | None = None) -> _Target:
    field = argument.field
    needs_work = field.store == torch.bfloat16 or field.finite
    dtype = None if needs_work else np.dtype(NUMPY_TYPES[field.store])
    return _Target(argument, field, view, dtype, address)


def _name_in(finals: Finals, argument: Argument) -> str:
    """The name of a final observation's leaf, by where the caller has put it."""
    return finals.name + argument.name.removeprefix("final_obs")
