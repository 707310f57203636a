"""The block that a batch is made in: where each column lies, and the views of it.

A slot is one transition, or one step of a sequence. A column holds one field for all slots.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlbuffers.memory.field import Field
from rlbuffers.memory.layout import Place, views_at
from rlbuffers.memory.nest import Nest, filled
from rlbuffers.replay.batch import Batch
from rlbuffers.replay.layout.index import word_of
from rlbuffers.replay.layout.schema import Leaf
from rlbuffers.replay.layout.spec import Draw, Spec

ALIGNMENT = 128

# What the gather needs to know of a slot. A row of -1 stands for zeros.
PLAN = np.dtype(
    [
        ("obs_row", np.int32),  # has the newest frame of obs
        ("step_row", np.int32),  # has the action and extras
        ("goal_row", np.int32),  # has the goal that hindsight chose
        ("ahead", np.int32),  # how many frames next_obs is ahead of obs
        ("joined", np.int32),  # 1 if obs is the next_obs of the slot before
    ]
)
PLAN_WORDS = PLAN.itemsize // 4


class FixedColumns(NamedTuple):
    """One value for each of the columns that every block begins with, in their order."""

    plan: Any
    key: Any
    steps: Any
    weight: Any
    terminated: Any
    truncated: Any
    mask: Any  # in sequences: not padding; under hindsight: relabelled
    is_first: Any
    is_last: Any
    reward: Any
    discount: Any


COLUMN = FixedColumns._make(range(len(FixedColumns._fields)))  # their numbers

_ANY_NEST: Nest = Field((), "bool")
_SHAPES_KEPT = 64


class Column(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]  # of one slot
    before: int  # bytes that a slot takes in all earlier columns

    @property
    def end(self) -> int:
        return self.before + math.prod(self.shape) * self.dtype.itemsize


class LeafCopy(NamedTuple):
    """One job of the gather: `stack` frames of `leaf`, into a column."""

    leaf: Leaf
    stack: int
    row_word: int  # the word of the plan that has the row of the newest frame
    column: int
    next_column: int  # that of next_obs; -1 where the leaf has none


class SizedLayout(NamedTuple):
    """A layout worked out for one batch shape."""

    slots: int
    offsets: np.ndarray  # of every column, in bytes, and then the size of the block
    nbytes: int
    fields: list[Place]  # the leaves of the batch
    widened: list[tuple[Place, Place]]  # each narrow column, with the wide one that it fills


def fixed_columns(
    reward_shape: tuple[int, ...] = (), discount_shape: tuple[int, ...] = ()
) -> dict[str, Column]:
    flag = (torch.bool, ())
    types = FixedColumns(
        plan=(torch.int32, (PLAN_WORDS,)),
        key=(torch.int64, ()),
        steps=(torch.int64, ()),
        weight=(torch.float32, ()),
        terminated=flag,
        truncated=flag,
        mask=flag,
        is_first=flag,
        is_last=flag,
        reward=(torch.float32, reward_shape),
        discount=(torch.float32, discount_shape),
    )
    columns, before = {}, 0
    for name, (dtype, shape) in types._asdict().items():
        columns[name] = Column(dtype, shape, before)
        before = columns[name].end
    return columns


def column_offset(slots: int, before: int, number: int) -> int:
    """A closed form, so that a GPU kernel needs no table. Every column starts aligned."""
    return (slots * before // ALIGNMENT + number) * ALIGNMENT


class BlockLayout:
    """The columns of one kind of batch.

    With `widen_later`, the gather writes fields as they are stored, in the first `moved_columns`
    columns. `batch` then fills further columns from the narrow ones among them.
    """

    def __init__(self, spec: Spec, draw: Draw, *, widen_later: bool) -> None:
        schema, goal = spec.schema, spec.goal if draw.relabel else None
        discount_shape = schema.discount.shape if schema.discount else ()
        self.columns = list(fixed_columns(schema.reward.shape, discount_shape).values())
        self.copies: list[LeafCopy] = []
        narrow: dict[int, torch.dtype] = {}

        def place(field: Field, shape: tuple[int, ...]) -> int:
            column = self._add(field.store if widen_later else field.dtype, shape)
            if widen_later and field.store != field.dtype:
                narrow[column] = field.dtype
            return column

        obs_row, step_row = word_of(PLAN, "obs_row"), word_of(PLAN, "step_row")
        columns_of: dict[str, list[int]] = {"obs": []}
        for group, leaves in schema.leaves.items():
            for leaf in leaves:
                field = leaf.field
                columns_of.setdefault(group, []).append(column := place(field, field.shape))
                next_column = -1
                if group == "obs" and not draw.arrival:
                    next_column = place(field, field.shape)
                    columns_of.setdefault("next_obs", []).append(next_column)
                row_word = obs_row if group == "obs" else step_row
                self.copies.append(LeafCopy(leaf, field.stack, row_word, column, next_column))
        if goal is not None:
            column = place(goal.field, (goal.outer, 1, goal.inner))
            columns_of |= {"_goal": [column], "_relabelled": [COLUMN.mask]}
            self.copies.append(LeafCopy(goal, 1, word_of(PLAN, "goal_row"), column, -1))
        self.copies = [copy for copy in self.copies if copy.leaf.frame_bytes]

        self.moved_columns = len(self.columns)
        wide = {c: self._add(dtype, self.columns[c].shape) for c, dtype in narrow.items()}
        self._widened = list(wide.items())
        names = ["reward", "terminated", "truncated", "discount", "steps", "weight", "key"]
        names += ["mask", "is_first", "is_last"] if draw.sequences else []
        columns_of |= {name: [getattr(COLUMN, name)] for name in names}
        self._field_columns = [wide.get(c, c) for group in columns_of.values() for c in group]
        nests = {**schema.nests, "next_obs": schema.nests["obs"]}
        self._nests = {name: nests.get(name, _ANY_NEST) for name in columns_of}
        self._flat = all(isinstance(nest, Field) for nest in self._nests.values())
        self._sized: dict[tuple[int, ...], SizedLayout] = {}

    def batch(self, block: Tensor, sized: SizedLayout) -> Batch:
        """The fields of `block`, after widening what needs it."""
        typed = {torch.uint8: block}
        for pair in sized.widened:
            narrow, wide = views_at(pair, typed)
            wide.copy_(narrow)
        tensors = views_at(sized.fields, typed)
        batch = Batch.__new__(Batch)
        if self._flat:
            batch.__dict__.update(zip(self._nests, tensors, strict=True))
        else:
            batch.__dict__.update(filled(self._nests, iter(tensors)))
        return batch

    def sized(self, batch_shape: tuple[int, ...]) -> SizedLayout:
        """`batch_shape` is (samples,) or (samples, length)."""
        if batch_shape not in self._sized:
            if len(self._sized) >= _SHAPES_KEPT:
                self._sized.clear()
            self._sized[batch_shape] = self._size(batch_shape)
        return self._sized[batch_shape]

    def _size(self, batch_shape: tuple[int, ...]) -> SizedLayout:
        slots = math.prod(batch_shape)
        befores = [column.before for column in self.columns] + [self.columns[-1].end]
        offsets = [column_offset(slots, before, number) for number, before in enumerate(befores)]

        def view(number: int) -> Place:
            dtype, shape, _ = self.columns[number]
            one_per_sample = number == COLUMN.weight
            shape = (*(batch_shape[:1] if one_per_sample else batch_shape), *shape)
            return Place.contiguous(dtype, shape, offsets[number])

        return SizedLayout(
            slots,
            np.array(offsets, np.int64),
            offsets[-1],
            [view(number) for number in self._field_columns],
            [(view(narrow), view(wide)) for narrow, wide in self._widened],
        )

    def _add(self, dtype: torch.dtype, shape: tuple[int, ...]) -> int:
        self.columns.append(Column(dtype, shape, self.columns[-1].end))
        return len(self.columns) - 1
