"""Checks the arguments of one `add`, and lays them out as rows for the writer."""

from collections.abc import Mapping, Sized
from typing import Any, NamedTuple

import numpy as np
import torch

from rlbuffers.memory.field import NUMPY_TYPES, Field
from rlbuffers.memory.nest import leaf_values, require_keys
from rlbuffers.memory.values import from_stored, to_stored, where
from rlbuffers.replay.kernels import write_cpu
from rlbuffers.replay.schema import Leaf, Schema

_FLAG = Field((), "bool")


class Steps(NamedTuple):
    """One step of each environment. The last row of `next_obs` has the action and extras too."""

    obs: np.ndarray  # [n, stack, row_bytes] uint8
    next_obs: np.ndarray  # the same
    reward: np.ndarray  # [n, rewards] float32
    terminated: np.ndarray  # [n] bool
    truncated: np.ndarray  # [n] bool
    filler: np.ndarray  # [n] bool: the step after an end, under next-step autoreset
    stand_in: np.ndarray  # [n] bool: found by `check`


class _Target(NamedTuple):
    name: str
    field: Field
    view: np.ndarray  # [n, *shape], or [n, outer, stack, inner] for a stack


class Inbox:
    """Room for `size` steps. With `single`, arguments have no leading axis."""

    def __init__(self, schema: Schema, size: int, single: bool) -> None:
        self._schema, self._single = schema, single
        obs, next_obs = np.zeros((2, size, schema.stack, schema.row_bytes), np.uint8)
        terminated, truncated, filler, stand_in = np.zeros((4, size), np.bool_)
        reward = np.zeros((size, schema.rewards), np.float32)
        self.steps = Steps(obs, next_obs, reward, terminated, truncated, filler, stand_in)
        self.frames = np.array(
            [(leaf.offset, leaf.frame_bytes, leaf.field.stack) for leaf in schema.leaves["obs"]],
            np.int64,
        )

        def targets(rows: np.ndarray, group: str, name: str) -> list[_Target]:
            return [
                _Target(name + leaf.name.removeprefix(group), leaf.field, leaf_view(rows, leaf))
                for leaf in schema.leaves[group]
            ]

        self._final = targets(next_obs, "obs", 'info["final_obs"]')
        self._targets = [*targets(obs, "obs", "obs"), *targets(next_obs, "obs", "next_obs")]
        for group in ("action", *schema.extras):
            self._targets += targets(next_obs, group, group)
        self._targets += [
            _Target("terminated", _FLAG, terminated),
            _Target("truncated", _FLAG, truncated),
        ]
        self._reward = reward.reshape(size, *schema.reward.shape)
        self._extras = dict.fromkeys(schema.extras)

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
        """Copies in a step for each of `envs`, or raises `ValueError`."""
        nests, count = self._schema.nests, len(envs)
        values = leaf_values(nests["obs"], obs, "obs")
        values += leaf_values(nests["obs"], next_obs, "next_obs")
        values += leaf_values(nests["action"], action, "action")
        if extras or self._extras:
            require_keys(extras, self._extras, "add()")
            for name in self._extras:
                values += leaf_values(nests[name], extras[name], name)
        values += (terminated, truncated)

        lead, named = ((), None) if self._single else ((count,), envs)
        for value, (name, field, view) in zip(values, self._targets, strict=True):
            stored = to_stored(value, field, name, lead + field.shape, named)
            view[:count] = stored if field.stack == 1 else stored.reshape(count, *view.shape[1:])
        field = self._schema.reward
        stored = to_stored(reward, field, "reward", lead + field.shape, named)
        if field.store == torch.bfloat16:
            stored = from_stored(stored, field).float().numpy()
        self._reward[:count] = stored

    def check(self, envs: np.ndarray | range, autoreset: str | None) -> None:
        """Raises `ValueError` on a reward that is not finite, or on frames that do not slide."""
        outcome, i, which = write_cpu.check_steps(self.steps, len(envs), self.frames)
        if outcome == write_cpu.FINE:
            return
        at = where(None if self._single else envs, i)
        if outcome == write_cpu.BAD_REWARD:
            raise ValueError(f"reward{at} is {self.steps.reward[i, which]}, but it must be finite.")
        leaf = self._schema.leaves["obs"][which]
        raise ValueError(
            f"The frames of {leaf.name}{at} do not slide: with stack={leaf.field.stack} on axis "
            f"{leaf.field.stack_axis}, next_obs must be obs without its oldest frame, and one new "
            f"frame. Check stack and stack_axis. If the environment has just been reset, next_obs "
            f"must be the final observation: set autoreset (now {autoreset!r}) to its mode."
        )

    def take_final_observations(self, envs: np.ndarray, info: Any) -> None:
        """Same-step autoreset: where an episode ended, `next_obs` already belongs to the next."""
        ended = self.steps.terminated | self.steps.truncated
        for i in ended[: len(envs)].nonzero()[0]:
            values = self._final_values(info, int(i), envs)
            for value, (name, field, view) in zip(values, self._final, strict=True):
                label = name + where(None if self._single else envs, i)
                view[i] = to_stored(value, field, label, field.shape).reshape(view.shape[1:])

    def _final_values(self, info: Any, i: int, envs: np.ndarray) -> list[Any]:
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

        whole = self._single
        if isinstance(info, list | tuple) and not whole:  # a dict for each environment
            info, whole = entry(info, "info"), True
        final = info.get("final_obs") if isinstance(info, Mapping) else None
        if final is not None and not whole:
            if "_final_obs" in info and not entry(info["_final_obs"], 'info["_final_obs"]'):
                final = None
            elif isinstance(final, list) or getattr(final, "dtype", None) == np.dtype(object):
                final = entry(final, name)
            else:
                return [entry(part, name) for part in leaf_values(nest, final, name)]
        if final is None:
            raise ValueError(
                f"The episode of environment {envs[i]} ended, but {name} does not have its final "
                f'observation. With autoreset="same_step", pass the step\'s info to add().'
            )
        return leaf_values(nest, final, name)


def leaf_view(rows: np.ndarray, leaf: Leaf) -> np.ndarray:
    """The leaf in `rows`, [n, stack, row_bytes]. A shorter stack lies in the newest rows."""
    field = leaf.field
    frames = rows[:, rows.shape[1] - field.stack :, leaf.offset : leaf.offset + leaf.frame_bytes]
    typed = frames.view(NUMPY_TYPES[field.store])
    if field.stack == 1:
        return typed[:, 0].reshape(len(rows), *field.shape)
    return typed.reshape(len(rows), field.stack, leaf.outer, leaf.inner).swapaxes(1, 2)
