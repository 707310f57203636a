"""`Spec`: the sizes of everything that a storage holds."""

from typing import NamedTuple

import torch

from rlbuffers.replay.layout import index, tree
from rlbuffers.replay.layout.draw import BY_EPISODE, Draw
from rlbuffers.replay.layout.schema import Leaf, Schema


class Spec(NamedTuple):
    schema: Schema
    envs: int
    ring_rows: int
    device: torch.device
    draw: Draw  # that of `sample`
    goal: Leaf | None  # the leaf that hindsight takes its goals from
    prioritized: bool = False  # it keeps priorities, whether or not `draw` goes by them
    normalize_batch: bool = False  # weights are relative to the lowest priority in their batch
    writer: str = "host"

    @property
    def queues(self) -> int:
        """How many the index has for each ring."""
        return 2 if self.draw.source == BY_EPISODE else 1

    @property
    def rows(self) -> int:
        return self.envs * self.ring_rows

    @property
    def arena_bytes(self) -> int:
        return self.rows * self.schema.arena_row_bytes

    @property
    def index_bytes(self) -> int:
        floats = self.schema.record_floats
        return 8 * index.index_words(self.envs, self.ring_rows, floats, self.queues)

    @property
    def tree_bytes(self) -> int:
        return 8 * (tree.tree_words(self.rows) if self.prioritized else 2)
