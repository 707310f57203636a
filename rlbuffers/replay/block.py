"""The block that a batch is made in: where each column lies, and the views of it.

A slot is one transition, or one step of a sequence. A column holds one field for all slots.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlbuffers.memory.field import Field
from rlbuffers.memory.nest import Nest, filled
from rlbuffers.ops.torch_internals import independent_view
from rlbuffers.replay.batch import Batch
from rlbuffers.replay.schema import Leaf, Schema

ALIGNMENT = 128

# The plan of a slot, as int32 words: the row of the newest frame of obs; the row of the action
# and extras; the row of a hindsight goal; how many frames next_obs is ahead of obs; and whether
# obs is the next_obs of the slot before. A row of -1 stands for zeros.
OBS_ROW, STEP_ROW, GOAL_ROW, AHEAD, JOINED = range(5)
PLAN_WORDS = 5

_FIXED: dict[str, tuple[torch.dtype, tuple[int, ...]]] = {
    "plan": (torch.int32, (PLAN_WORDS,)),
    "key": (torch.int64, ()),
    "steps": (torch.int64, ()),
    "discount": (torch.float32, ()),
    "weight": (torch.float32, ()),
    "terminated": (torch.bool, ()),
    "truncated": (torch.bool, ()),
    "mask": (torch.bool, ()),  # in sequences: not padding; under hindsight: relabelled
    "is_first": (torch.bool, ()),
    "is_last": (torch.bool, ()),
}
# The numbers of the columns that every block begins with.
PLAN, KEY, STEPS, DISCOUNT, WEIGHT, TERMINATED, TRUNCATED, MASK, IS_FIRST, IS_LAST, REWARD = range(
    11
)

_ANY_NEST: Nest = Field((), "bool")
_SHAPES_KEPT = 64

# The number of a dtype in the layout; and the shape, strides and offset, in elements of it.
View = tuple[int, tuple[tuple[int, ...], tuple[int, ...], int]]


class Column(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]  # of one slot
    before: int  # bytes that a slot takes in all earlier columns


class Copy(NamedTuple):
    """One job of the gather: `stack` frames of `leaf`, the newest in the plan's row `source`."""

    leaf: Leaf
    stack: int
    source: int
    column: int
    next_column: int  # -1 for a leaf that is not part of the observation


class Shaped(NamedTuple):
    """A layout worked out for one batch shape."""

    slots: int
    offsets: np.ndarray  # of every column, in bytes, and then the size of the block
    nbytes: int
    shown: list[View]
    widened: list[tuple[View, View]]


def column_offset(slots: int, before: int, number: int) -> int:
    """A closed form, so that a GPU kernel needs no table. Every column starts aligned."""
    return (slots * before // ALIGNMENT + number) * ALIGNMENT


class BlockLayout:
    """The columns of one kind of batch.

    With `widen_later`, the gather writes fields as they are stored, in the first `moved_columns`
    columns, and `widen` fills further columns from the narrow ones among them.
    """

    def __init__(
        self,
        schema: Schema,
        *,
        widen_later: bool,
        sequences: bool = False,
        goal: Leaf | None = None,
    ) -> None:
        self.columns: list[Column] = []
        for dtype, shape in (*_FIXED.values(), (torch.float32, schema.reward.shape)):
            self._add(dtype, shape)
        self.copies: list[Copy] = []
        self._widened: list[tuple[int, int]] = []
        narrow: dict[int, torch.dtype] = {}

        def place(field: Field, shape: tuple[int, ...]) -> int:
            column = self._add(field.store if widen_later else field.dtype, shape)
            if widen_later and field.store != field.dtype:
                narrow[column] = field.dtype
            return column

        shown: dict[str, list[int]] = {"obs": [], "next_obs": []}
        for group, leaves in schema.leaves.items():
            for leaf in leaves:
                field = leaf.field
                shown.setdefault(group, []).append(column := place(field, field.shape))
                if group == "obs":
                    shown["next_obs"].append(later := place(field, field.shape))
                    self.copies.append(Copy(leaf, field.stack, OBS_ROW, column, later))
                else:
                    self.copies.append(Copy(leaf, 1, STEP_ROW, column, -1))
        if goal is not None:
            shown["_goal"] = [place(goal.field, (goal.outer, 1, goal.inner))]
            shown["_relabelled"] = [MASK]
            self.copies.append(Copy(goal, 1, GOAL_ROW, shown["_goal"][0], -1))
        self.copies = [copy for copy in self.copies if copy.leaf.frame_bytes]

        self.moved_columns = len(self.columns)
        wide = {c: self._add(dtype, self.columns[c].shape) for c, dtype in narrow.items()}
        self._widened = list(wide.items())
        names = ["terminated", "truncated", "discount", "steps", "weight", "key"]
        names += ["mask", "is_first", "is_last"] if sequences else []
        shown |= {"reward": [REWARD]} | {name: [list(_FIXED).index(name)] for name in names}
        self._shown = [wide.get(column, column) for group in shown.values() for column in group]
        nests = {**schema.nests, "next_obs": schema.nests["obs"]}
        self._nests = {name: nests.get(name, _ANY_NEST) for name in shown}
        self._flat = all(isinstance(nest, Field) for nest in self._nests.values())
        viewed = (*self._shown, *wide)
        self._dtypes = list(dict.fromkeys(self.columns[column].dtype for column in viewed))
        self._shapes: dict[tuple[int, ...], Shaped] = {}

    def batch(self, block: Tensor, shaped: Shaped) -> Batch:
        """The fields of `block`, after widening what needs it."""
        bases = [block if dtype is torch.uint8 else block.view(dtype) for dtype in self._dtypes]
        for pair in shaped.widened:
            narrow, wide = [independent_view(bases[base], *place) for base, place in pair]
            wide.copy_(narrow)
        tensors = [independent_view(bases[base], *place) for base, place in shaped.shown]
        batch = Batch.__new__(Batch)
        if self._flat:
            batch.__dict__.update(zip(self._nests, tensors, strict=True))
        else:
            batch.__dict__.update(filled(self._nests, iter(tensors)))
        return batch

    def shaped(self, lead: tuple[int, ...]) -> Shaped:
        """`lead` is (samples,) or (samples, length)."""
        if lead not in self._shapes:
            if len(self._shapes) >= _SHAPES_KEPT:
                self._shapes.clear()
            self._shapes[lead] = self._shape(lead)
        return self._shapes[lead]

    def _shape(self, lead: tuple[int, ...]) -> Shaped:
        slots = math.prod(lead)
        befores = [column.before for column in self.columns] + [_end(self.columns[-1])]
        offsets = [column_offset(slots, before, number) for number, before in enumerate(befores)]

        def view(number: int) -> View:
            dtype, shape, _ = self.columns[number]
            shape = (*(lead[:1] if number == WEIGHT else lead), *shape)
            strides = tuple(math.prod(max(n, 1) for n in shape[i + 1 :]) for i in range(len(shape)))
            return self._dtypes.index(dtype), (shape, strides, offsets[number] // dtype.itemsize)

        return Shaped(
            slots,
            np.array(offsets, np.int64),
            offsets[-1],
            [view(number) for number in self._shown],
            [(view(narrow), view(wide)) for narrow, wide in self._widened],
        )

    def _add(self, dtype: torch.dtype, shape: tuple[int, ...]) -> int:
        before = _end(self.columns[-1]) if self.columns else 0
        self.columns.append(Column(dtype, shape, before))
        return len(self.columns) - 1


def _end(column: Column) -> int:
    return column.before + math.prod(column.shape) * column.dtype.itemsize
