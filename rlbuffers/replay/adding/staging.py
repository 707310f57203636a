"""`Staging`: checks the arguments of one `add`, and lays them out for the write kernel."""

from collections.abc import Iterator, Mapping, Sized
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from rlbuffers.memory.field import NUMPY_TYPES, Field
from rlbuffers.memory.nest import leaf_values, require_keys
from rlbuffers.memory.values import from_stored, to_stored, where
from rlbuffers.replay.adding.steps_cpu import BAD_REWARD, OBS_LEAF, STEP_FLAGS, Steps
from rlbuffers.replay.layout.schema import Schema

_FLAG = Field((), "bool")
_WORTH_BORROWING = 1 << 15  # bytes; copying less is quicker than asking for an address


class _Target(NamedTuple):
    """Where one leaf of the arguments goes."""

    name: str
    field: Field
    view: np.ndarray  # [n, *shape], or [n, outer, stack, inner] for a stack
    stored_dtype: np.dtype | None  # the type of values that need no conversion
    address: np.ndarray | None  # [1]: the kernel's address for it, if the caller's can be used


class Staging:
    """Room for `size` steps. Unless `batched`, arguments have no leading axis."""

    def __init__(self, schema: Schema, size: int, batched: bool) -> None:
        self._schema, self._batched = schema, batched
        leaves = schema.leaves["obs"]
        self.steps = steps = Steps(
            leaves=np.zeros(len(leaves), OBS_LEAF),
            rest=np.zeros((size, schema.row_bytes), np.uint8),
            reward=np.zeros((size, schema.rewards), np.float32),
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

        self._final_obs = list(observations("final_obs", 'info["final_obs"]'))
        self._targets = [*observations("obs", "obs"), *observations("next_obs", "next_obs")]
        for leaf in (leaf for name in ("action", *schema.extras) for leaf in schema.leaves[name]):
            part = steps.rest[:, None, leaf.offset : leaf.offset + leaf.frame_bytes]
            self._targets.append(_target(leaf.name, leaf.field, leaf.typed(part)))
        self._terminated, self._truncated = steps.flags["terminated"], steps.flags["truncated"]
        self._use_final_obs, self._no_final = steps.flags["use_final_obs"], steps.flags["no_final"]
        self._targets += [
            _target("terminated", _FLAG, self._terminated),
            _target("truncated", _FLAG, self._truncated),
            _target("reward", schema.reward, steps.reward.reshape(size, *schema.reward.shape)),
        ]
        self._extras = dict.fromkeys(schema.extras)
        self._flat = all(isinstance(nest, Field) for nest in schema.nests.values())
        self._leaf_words = steps.leaves.view(np.int64)  # quicker to copy than a struct
        self._own_leaf_words = self._leaf_words.copy()
        self._borrowed: list[np.ndarray] = []

    def fill(
        self,
        envs: np.ndarray | range,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        extras: Mapping[str, Any],
    ) -> None:
        """Takes a step for each of `envs`, or raises `ValueError`.

        Large observations are not copied, but borrowed until `release` or the next `fill`.
        """
        nests, count = self._schema.nests, len(envs)
        if self._flat:
            values = [obs, next_obs, action]
        else:
            values = leaf_values(nests["obs"], obs, "obs")
            values += leaf_values(nests["obs"], next_obs, "next_obs")
            values += leaf_values(nests["action"], action, "action")
        if extras or self._extras:
            require_keys(extras, self._extras, "add()")
            for name in self._extras:
                values += leaf_values(nests[name], extras[name], name)
        values += (terminated, truncated, reward)

        self.release()
        batch_shape, named_envs = ((count,), envs) if self._batched else ((), None)
        whole = count == len(self._terminated)
        for value, (name, field, view, dtype, address) in zip(values, self._targets, strict=True):
            shape = batch_shape + field.shape
            if type(value) is not np.ndarray or value.dtype is not dtype or value.shape != shape:
                value = to_stored(value, field, name, shape, named_envs)
                if dtype is None and name == "reward":  # rounded to bfloat16, and kept as float32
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

    def refuse(
        self, fault: int, step: int, part: int, envs: np.ndarray | range, autoreset: str | None
    ) -> NoReturn:
        """Raises what `steps_cpu.check` found: a reward, or frames that do not slide."""
        at = where(envs if self._batched else None, step)
        if fault == BAD_REWARD:
            reward = self.steps.reward[step, part]
            raise ValueError(f"reward{at} is {reward}, but it must be finite.")
        leaf = self._schema.leaves["obs"][part]
        raise ValueError(
            f"The frames of {leaf.name}{at} do not slide: with stack={leaf.field.stack} on axis "
            f"{leaf.field.stack_axis}, next_obs must be obs without its oldest frame, and one new "
            f"frame. Check stack and stack_axis. If the environment has just been reset, next_obs "
            f"must be the final observation: set autoreset (now {autoreset!r}) to its mode."
        )

    def take_final_observations(self, envs: np.ndarray, info: Any, required: bool) -> None:
        """Same-step autoreset: where an episode ended, `next_obs` already belongs to the next."""
        self._use_final_obs[:] = self._no_final[:] = self._terminated | self._truncated
        for i in self._use_final_obs[: len(envs)].nonzero()[0].tolist():
            if (values := self._final_values(info, i, envs)) is None:
                if not required:
                    continue
                raise ValueError(
                    f'The episode of environment {envs[i]} ended, but info["final_obs"] does not '
                    f'have its final observation. With autoreset="same_step", pass the step\'s '
                    f'info to add(). If the environment gives none, set missing_final="drop".'
                )
            self._no_final[i] = False
            for value, (name, field, view, *_) in zip(values, self._final_obs, strict=True):
                label = name + where(envs if self._batched else None, i)
                view[i] = to_stored(value, field, label, field.shape).reshape(view.shape[1:])

    def _final_values(self, info: Any, i: int, envs: np.ndarray) -> list[Any] | None:
        nest, name = self._schema.nests["obs"], 'info["final_obs"]'

        def entry(each: Any, name: str) -> Any:
            size = (
                len(each)
                if isinstance(each, Sized) and getattr(each, "shape", None) != ()
                else None
            )
            if size != len(envs):
                raise ValueError(f"{name} must have an entry for each of {len(envs)} environments.")
            return each[i]

        batched = self._batched
        if isinstance(info, list | tuple) and batched:  # a dict for each environment
            info, batched = entry(info, "info"), False
        final = info.get("final_obs") if isinstance(info, Mapping) else None
        if final is not None and batched:
            if "_final_obs" in info and not entry(info["_final_obs"], 'info["_final_obs"]'):
                final = None
            elif isinstance(final, list) or getattr(final, "dtype", None) == np.dtype(object):
                final = entry(final, name)
            else:
                return [entry(part, name) for part in leaf_values(nest, final, name)]
        return None if final is None else leaf_values(nest, final, name)


def _target(
    name: str, field: Field, view: np.ndarray, address: np.ndarray | None = None
) -> _Target:
    dtype = None if field.store == torch.bfloat16 else np.dtype(NUMPY_TYPES[field.store])
    return _Target(name, field, view, dtype, address)
