"""What a buffer asks of its storage: a `Spec` of what it holds, and a `Draw` for each batch."""

from typing import NamedTuple

import torch

from rlbuffers.replay.layout import index, tree
from rlbuffers.replay.layout.schema import Leaf, Schema

# Where the first transition of each sample comes from.
UNIFORM, PRIORITY, GIVEN, BY_EPISODE = range(4)

# Which goal hindsight gives a transition.
NO_RELABEL, FUTURE, FINAL, EPISODE = range(4)

# A draw of full windows tries this many starts, and then finds all full windows. Either way each
# is as likely as it should be.
TRIES = 256

# They are found by stretches of ranks, none longer than the steps in a full window, nor than this.
# So a window that starts in a stretch has the stretch's last step, and lies in that step's episode
# or, across episodes, in its ring. The starts that fit are the first ones of that part.
LONGEST_STRETCH = 1024

# What a draw on a GPU can report, as the detail of a fault.
NOTHING_TO_DRAW, BAD_KEY = range(2)


class Draw(NamedTuple):
    source: int
    relabel: int = NO_RELABEL
    sequences: bool = False
    across_episodes: bool = False
    full: bool = False
    final_step: bool = False  # final observations have slots of their own
    arrival: bool = False  # so has the newest one, and a slot has the step that led to its obs

    @property
    def random_numbers(self) -> int:
        """How many random numbers one sample has to itself."""
        if self.full:
            return TRIES + 1
        if self.relabel:
            return 3  # the transition, whether to relabel it, and its goal
        return int(self.source != GIVEN)

    @property
    def drawn_slot(self) -> int:
        """The slot of a sequence that has the key of the drawn transition."""
        return int(self.arrival)


class Spec(NamedTuple):
    schema: Schema
    envs: int
    ring_rows: int
    device: torch.device
    draw: Draw  # the one that `sample` makes
    goal: Leaf | None  # the leaf that hindsight takes its goals from
    prioritized: bool = False  # it keeps priorities, whether or not `draw` goes by them
    normalize_batch: bool = False  # weights are relative to the lowest priority in their batch

    @property
    def queues(self) -> int:
        """How many queues the index has for each ring."""
        return 2 if self.draw.source == BY_EPISODE else 1

    @property
    def rows(self) -> int:
        return self.envs * self.ring_rows

    @property
    def index_bytes(self) -> int:
        floats = self.schema.record_floats
        return 8 * index.index_words(self.envs, self.ring_rows, floats, self.queues)

    @property
    def tree_bytes(self) -> int:
        return 8 * (tree.tree_words(self.rows) if self.prioritized else 2)
