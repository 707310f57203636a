"""Finds transitions by their ring and age, as `Index.key_at` does."""

import torch
import triton.language as tl
from torch import Tensor

from rlbuffers.ops.launch import Launcher, kernel, programs_for
from rlbuffers.replay.layout.index_gpu import (
    FLAG_BITS,
    TRANSITIONS,
    entry_of,
    header_word,
    queue_of,
    rank_of,
    record,
)

_TILE = 128


@kernel(unaligned=("envs_ptr", "ages_ptr", "keys_ptr"))
def _key_at(
    index_ptr: tl.tensor,
    envs_ptr: tl.tensor,
    ages_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    count: tl.int64,
    TILE: tl.constexpr,
) -> None:
    i = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    env = tl.load(envs_ptr + i, mask=i < count, other=-1)
    age = tl.load(ages_ptr + i, mask=i < count, other=-1)
    exists = (env >= 0) & (env < tl.load(index_ptr + header_word("envs")))
    queue, ring = queue_of(index_ptr, TRANSITIONS), tl.where(exists, env, 0)
    size = rank_of(queue, ring + 1) - rank_of(queue, ring)
    exists &= (age >= 0) & (age < size)
    row = entry_of(queue, ring, tl.where(exists, size - 1 - age, 0))
    key = tl.load(record(index_ptr, row)) >> FLAG_BITS
    tl.store(keys_ptr + i, tl.where(exists, key, -1), mask=i < count)


class KeyAt:
    def __init__(self, index: Tensor) -> None:
        self._index, self._launch = index, Launcher(_key_at, index.device, TILE=_TILE)

    def __call__(self, env: Tensor, age: Tensor) -> Tensor:
        """Both are contiguous int64, of one shape."""
        keys = torch.empty_like(env)
        if count := keys.numel():
            self._launch(programs_for(count, _TILE), self._index, env, age, keys, count)
        return keys
