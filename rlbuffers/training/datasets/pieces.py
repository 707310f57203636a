"""Reads all steps of a buffer, a piece at a time."""

import math
from collections.abc import Iterator

from rlbuffers.memory.nest import named_fields
from rlbuffers.replay import drawer
from rlbuffers.replay.batch import Batch
from rlbuffers.replay.buffer import ReplayBuffer

_PIECE_VALUES = 1 << 22  # about how many numbers a piece has


def piece_count(buffer: ReplayBuffer) -> int:
    """Returns in how many pieces `single_steps` reads the buffer by default."""
    values = sum(math.prod(field.shape) for _, field in named_fields(buffer.fields, ""))
    return min(math.ceil(len(buffer) * values / _PIECE_VALUES), len(buffer))


def single_steps(buffer: ReplayBuffer, pieces: int | None = None) -> Iterator[Batch]:
    """Yields all steps in the order of `keys`, without n-step sums and without relabelling."""
    if not len(buffer):
        return
    for keys in buffer.keys().tensor_split(pieces or piece_count(buffer)):
        yield drawer.single_steps(buffer.get(keys, length=1))
