"""`Held`: the transitions of another buffer, as steps that can be added."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from rlbuffers.memory.nest import filled
from rlbuffers.memory.values import from_stored
from rlbuffers.replay.adding.columns import NO_FINAL
from rlbuffers.replay.jit import address, copy_bytes, lean_kernel
from rlbuffers.replay.layout import index as ix
from rlbuffers.replay.layout.schema import Leaf, Schema


class Held:
    """A `Source` of the episodes in an arena, the one that ended longest ago first.

    `find_rows` is the storage's. `priorities`, if the steps are to have them, has one for each row.
    """

    def __init__(
        self,
        schema: Schema,
        index: ix.Index,
        find_rows: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]],
        priorities: np.ndarray | None,
    ) -> None:
        self._priorities = priorities
        self._schema, self._index, self._find_rows = schema, index, find_rows
        self._heads = index.rings["head"].copy()
        by_rank = np.concatenate([np.zeros(0, np.int64), *index.live_rows()])
        ring_ends = index.starts["rank"][1:].astype(np.int64)
        is_last = index.marks[by_rank] & ix.ENDED != 0
        is_last[ring_ends[ring_ends > 0] - 1] = True
        ends = np.flatnonzero(is_last) + 1
        lengths = np.diff(ends, prepend=0)
        # Rings are filled side by side, so the steps after an episode say how old it is.
        order = np.argsort(ends - ring_ends[ring_ends.searchsorted(ends)], kind="stable")
        self.episode_ends = lengths[order].cumsum()
        shifts = (ends[order] - self.episode_ends).repeat(lengths[order])
        self.rows = by_rank[shifts + np.arange(len(by_rank))]

    def __len__(self) -> int:
        return len(self.rows)

    def read(self, start: int, stop: int) -> dict[str, Any]:
        schema, index, rows = self._schema, self._index, self.rows[start:stop]
        if not np.array_equal(self._heads, index.rings["head"]):
            raise RuntimeError("The source was added to while its episodes were being taken.")
        # A step's own row, and those with the frames of its obs.
        places = rows % index.ring_rows
        window = np.stack(
            [
                rows - back + index.ring_rows * (places < back)
                for back in range(schema.stack, -1, -1)
            ]
        )
        table, window = self._find_rows(window)

        def nest(name: str, end: int) -> Any:
            values = (_values(table, window[:end], leaf) for leaf in schema.leaves[name])
            return filled(schema.nests[name], values)

        marks, optional = index.marks[rows], {}
        if schema.discount:
            optional["discount"] = index.discounts[rows].reshape(len(rows), *schema.discount.shape)
        if self._priorities is not None:
            optional["priority"] = self._priorities[rows]
        return {
            **optional,
            **{name: nest(name, schema.stack + 1) for name in ("action", *schema.extras)},
            "obs": nest("obs", schema.stack),
            "next_obs": nest("obs", schema.stack + 1),
            "reward": index.rewards[rows].reshape(len(rows), *schema.reward.shape),
            "terminated": marks & ix.TERMINATED != 0,
            "truncated": marks & ix.TRUNCATED != 0,
            NO_FINAL: marks & ix.STAND_IN != 0,
        }


@lean_kernel
def _copy_frames(table: np.ndarray, window: np.ndarray, offset: int, frames: np.ndarray) -> None:
    steps, stack, nbytes = frames.shape
    for step in range(steps):
        for frame in range(stack):
            source = address(table) + window[frame, step] * table.shape[1] + offset
            copy_bytes(address(frames) + (step * stack + frame) * nbytes, source, nbytes)


def _values(table: np.ndarray, window: np.ndarray, leaf: Leaf) -> np.ndarray:
    """Those of a leaf whose newest frames are in the rows `window[-1]` of `table`."""
    field, steps = leaf.field, window.shape[1]
    frames = np.empty((steps, field.stack, leaf.frame_bytes), np.uint8)
    _copy_frames(table, window[-field.stack :], leaf.offset, frames)
    values = leaf.typed(frames).reshape(steps, *field.shape)
    return from_stored(values, field).float().numpy() if field.store == torch.bfloat16 else values
