"""`Held`: the transitions of another buffer, as steps that can be added."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlbuffers.memory.nest import filled
from rlbuffers.memory.values import from_stored
from rlbuffers.replay.adding.columns import NO_FINAL
from rlbuffers.replay.layout import index as ix
from rlbuffers.replay.layout.schema import Leaf, Schema


class Held:
    """A `Source` of the episodes in an arena, the one that ended longest ago first."""

    def __init__(self, schema: Schema, index: ix.Index, arena: Tensor) -> None:
        self._schema, self._index, self._arena = schema, index, arena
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
        back = np.arange(schema.stack, -1, -1)
        window = rows[:, None] - back
        window[(rows % index.ring_rows)[:, None] < back] += index.ring_rows
        if self._arena.is_cpu:
            frames = self._arena.numpy().take(window, axis=0)
        else:
            frames = self._arena[torch.from_numpy(window)].numpy(force=True)

        def nest(name: str, end: int) -> Any:
            values = (_values(frames[:, :end], leaf) for leaf in schema.leaves[name])
            return filled(schema.nests[name], values)

        marks = index.marks[rows]
        return {
            **{name: nest(name, schema.stack + 1) for name in ("action", *schema.extras)},
            "obs": nest("obs", schema.stack),
            "next_obs": nest("obs", schema.stack + 1),
            "reward": index.rewards[rows].reshape(len(rows), *schema.reward.shape),
            "terminated": marks & ix.TERMINATED != 0,
            "truncated": marks & ix.TRUNCATED != 0,
            NO_FINAL: marks & ix.STAND_IN != 0,
        }


def _values(rows: np.ndarray, leaf: Leaf) -> np.ndarray:
    """Those of a leaf whose newest frame is in the last of `rows`, [n, some, row_bytes]."""
    field = leaf.field
    frames = rows[:, -field.stack :, leaf.offset : leaf.offset + leaf.frame_bytes]
    values = leaf.typed(frames).reshape(len(rows), *field.shape)
    return from_stored(values, field).float().numpy() if field.store == torch.bfloat16 else values
