"""Reads all steps of a buffer, a piece at a time."""

import math
from collections.abc import Iterator
from typing import Any

import torch
import xxhash

from rlbuffers.memory.nest import named_fields
from rlbuffers.ops.torch_internals import pytree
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


def checksum_of(buffer: ReplayBuffer) -> str:
    """Of the steps themselves, so neither their file's form nor the storage makes a difference."""
    names = sorted({*buffer.fields, "reward", "next_obs", "terminated", "truncated"})
    digests: dict[int, Any] = {}  # one for each leaf, so that the pieces' size makes none either
    for steps in single_steps(buffer):
        for number, leaf in enumerate(pytree.tree_leaves([steps[name] for name in names])):
            as_bytes = leaf.flatten().cpu().view(torch.uint8).numpy()
            digests.setdefault(number, xxhash.xxh3_64()).update(as_bytes)
    return xxhash.xxh3_64_hexdigest(b"".join(digest.digest() for digest in digests.values()))
