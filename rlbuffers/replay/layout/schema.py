"""What a buffer's fields are, and where each lies in a row.

A row holds one step's action and extras, and the newest frame of the observation that the step led
to. So the `obs` of the transition in row q is the frames of rows q - stack to q - 1, and its
`next_obs` is those of rows q - stack + 1 to q. An episode begins with `stack` rows of frames alone.

That is a plain row, as writers make it and snapshots describe it. A codec may keep it in the arena
in another `RowFormat`.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from rlbuffers.memory.field import NUMPY_TYPES, Field
from rlbuffers.memory.layout import pack, round_up
from rlbuffers.memory.nest import Nest, checked_nest, filled, named_fields
from rlbuffers.replay.batch import Batch

_NO_EXTRAS = ("obs", "action", "reward", "discount")
_RESERVED = {
    *("self", "terminated", "truncated", "info", "env_ids", "final_obs", "env", "priority"),
    *("steps", "weight", "key", "mask", "is_first", "is_last"),
    *dir(Batch),
}


class Leaf(NamedTuple):
    """One field of a nest. A frame of it is `outer` runs of `inner` elements, at `offset`.

    In a batch, the runs of the stack's frames alternate; `outer` is 1 for a stack on axis 0.
    """

    name: str
    field: Field
    outer: int
    inner: int
    number: int = 0  # its place in `all_leaves`
    offset: int = 0

    @property
    def frame_bytes(self) -> int:
        return self.outer * self.inner * self.field.store.itemsize

    def in_row(self, rows: np.ndarray) -> np.ndarray:
        """The leaf's columns of plain rows."""
        return rows[:, self.offset : self.offset + self.frame_bytes]

    def typed(self, frames: np.ndarray) -> np.ndarray:
        """`frames`, [n, stack, bytes] uint8, with their elements in the order of the values."""
        field, typed = self.field, frames.view(NUMPY_TYPES[self.field.store])
        if field.stack == 1:
            return typed[:, 0].reshape(len(frames), *field.shape)
        return typed.reshape(len(frames), field.stack, self.outer, self.inner).swapaxes(1, 2)


class RowFormat:
    """Where each leaf lies in a row of the arena.

    `encoded` has the leaves that are not stored as they are, with the bytes that stand for a frame.
    """

    def __init__(self, leaves: list[Leaf], encoded: Mapping[Leaf, int]) -> None:
        self.encoded = encoded
        self._sizes = [encoded.get(leaf, leaf.frame_bytes) for leaf in leaves]
        self._offsets, self.row_bytes = _laid_out(self._sizes)

    def offset(self, leaf: Leaf) -> int:
        return self._offsets[leaf.number]

    def columns(self, leaf: Leaf, rows: np.ndarray) -> np.ndarray:
        """The leaf's part of rows of the arena."""
        return rows[:, self.offset(leaf) : self.offset(leaf) + self._sizes[leaf.number]]


class Schema:
    """The checked `fields` of a buffer. Reward and discount are in the index, not in the row."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        if not isinstance(fields, Mapping) or not {"obs", "action"} <= fields.keys():
            given = list(fields) if isinstance(fields, Mapping) else fields
            raise ValueError(f'fields must be a dict with "obs" and "action", but is {given!r}.')
        self.reward = _checked_reward(fields.get("reward", Field((), "float32")))
        self.discount = None
        if "discount" in fields:
            self.discount = _checked_discount(fields["discount"], self.reward)
        extras = [_checked_extra(name) for name in fields if name not in _NO_EXTRAS]
        self.nests: dict[str, Nest] = {
            name: checked_nest(fields[name], name) for name in ("obs", "action", *extras)
        }
        self.extras = tuple(extras)
        self.is_flat = all(isinstance(nest, Field) for nest in self.nests.values())

        flat = [
            (group, _leaf(name, field, group))
            for group, nest in self.nests.items()
            for name, field in named_fields(nest, group)
        ]
        offsets, self.row_bytes = _laid_out([leaf.frame_bytes for _, leaf in flat])
        self.leaves: dict[str, list[Leaf]] = {group: [] for group in self.nests}
        for number, (group, leaf) in enumerate(flat):
            self.leaves[group].append(leaf._replace(number=number, offset=offsets[number]))
        self.all_leaves = [leaf for group in self.leaves.values() for leaf in group]
        self.stack = max(leaf.field.stack for leaf in self.leaves["obs"])
        self.rewards = math.prod(self.reward.shape)
        self.discounts = math.prod(self.discount.shape) if self.discount else 0
        self.record_floats = self.rewards + self.discounts
        # The least that a step takes in a batch: its values and its key.
        self.step_bytes = 8 + sum(leaf.frame_bytes * leaf.field.stack for _, leaf in flat)

    @property
    def fields(self) -> dict[str, Nest]:
        nests = {name: checked_nest(nest, name) for name, nest in self.nests.items()}
        discount = {"discount": self.discount} if self.discount else {}
        return {**nests, "reward": self.reward, **discount}


def without(fields: Mapping[str, Nest], *switches: str) -> dict[str, Nest]:
    """The fields with these switches off, so that they can be compared apart from those."""
    off: dict[str, Any] = dict.fromkeys(switches, False)
    leaves = (field for name, nest in fields.items() for _, field in named_fields(nest, name))
    return filled(fields, (dataclasses.replace(field, **off) for field in leaves))


def _leaf(name: str, field: Field, group: str) -> Leaf:
    if field.stack > 1 and group != "obs":
        raise ValueError(f"{name} has stack={field.stack}, but only observations can be stacked.")
    if field.compress and group != "obs":
        raise ValueError(f"{name} has compress=True, but only observations can be compressed.")
    outer = math.prod(field.shape[: field.stack_axis])
    inner = math.prod(field.shape[field.stack_axis :]) // field.stack
    return Leaf(name, field, outer, inner)


def _laid_out(sizes: list[int]) -> tuple[list[int], int]:
    """The offsets of parts of these sizes in a row, and its size."""
    # The widest alignment first leaves no gaps, and lets the GPU move 16 bytes at a time.
    alignments = [math.gcd(size, 16) for size in sizes]
    order = sorted(range(len(sizes)), key=lambda i: -alignments[i])
    offsets, end = pack((sizes[i], alignments[i]) for i in order)
    offset_of = dict(zip(order, offsets, strict=True))
    return [offset_of[i] for i in range(len(sizes))], round_up(max(end, 1), max(8, *alignments))


def _checked_reward(reward: Any) -> Field:
    if not isinstance(reward, Field) or reward.stack > 1 or 0 in reward.shape:
        raise ValueError(f"reward must be one Field, not nested, stacked or empty: {reward!r}.")
    if reward.compress:
        raise ValueError("reward has compress=True, but only observations can be compressed.")
    if reward.dtype != torch.float32:
        raise ValueError(
            f'reward is {reward}, but a batch has float32 rewards. Give it the dtype "float32"; '
            f"add() takes rewards of any type."
        )
    return reward


def _checked_discount(discount: Any, reward: Field) -> Field:
    plain = [Field(shape, "float32") for shape in ((), reward.shape)]
    if not isinstance(discount, Field) or dataclasses.replace(discount, finite=False) not in plain:
        raise ValueError(
            f"discount is the environment's own factor, so it must be "
            f"{' or '.join(dict.fromkeys(map(repr, plain)))}, but is {discount!r}."
        )
    return discount


def _checked_extra(name: Any) -> str:
    if not isinstance(name, str) or not name.isidentifier():
        raise ValueError(f"An extra is a keyword of add(), so {name!r} cannot be its name.")
    if name.startswith("next_"):
        raise ValueError(
            f"An extra may not be named {name!r}. What the next step needs, such as an action "
            f"mask, belongs in obs: make obs a dict, and it arrives in next_obs too."
        )
    if name.startswith("_") or name in _RESERVED:
        raise ValueError(
            f"An extra may not be named {name!r}: names that begin with an underscore, the "
            f"arguments of add() and the members of a batch are taken. Choose another."
        )
    return name
