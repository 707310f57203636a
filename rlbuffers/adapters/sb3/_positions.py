"""A buffer's contents as SB3 keeps them: arrays of [positions, environments, ...]."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from rlbuffers.memory.free import require_free
from rlbuffers.ops.torch_internals import pytree
from rlbuffers.replay.batch import Batch
from rlbuffers.replay.buffer import ReplayBuffer

_CHUNK_BYTES = 64 << 20
_THE_WAY = "Read what you need with replay_buffer.arena.get(keys), from arena.keys()."


def keys_by_position(arena: ReplayBuffer, following: int) -> np.ndarray:
    """Each ring's newest transition is at the position before `following`. -1 is none."""
    keys, rings = arena.keys().numpy(force=True), arena.num_envs or 1
    positions = arena.capacity // rings
    ring = keys % arena.capacity // positions
    later = np.searchsorted(ring, ring, side="right") - np.arange(len(keys))
    table = np.full((positions, rings), -1)
    table[(following - later) % positions, ring] = keys
    return table


def array_of(arena: ReplayBuffer, following: int, read: Callable[[Batch], Any]) -> Any:
    """What `read` takes from single steps, read-only. Positions without a transition are zeros."""
    table = keys_by_position(arena, following)
    places = np.nonzero(table.reshape(-1) >= 0)[0]
    n_step, arena.n_step = arena.n_step, 1
    try:
        parts, nest = pytree.tree_flatten(read(arena.get(table.flat[places[:0]])))
        nbytes = len(places) * sum(part.shape[1:].numel() * part.itemsize for part in parts)
        require_free(nbytes, torch.device("cpu"), "A copy of this attribute", _THE_WAY)
        arrays = [np.zeros((table.size, *p.shape[1:]), p.numpy(force=True).dtype) for p in parts]
        chunk = max(_CHUNK_BYTES * arena.capacity // arena.nbytes, 1)
        for some in np.split(places, range(chunk, len(places), chunk)):
            values = pytree.tree_leaves(read(arena.get(table.flat[some])))
            for array, value in zip(arrays, values, strict=True):
                array[some] = value.numpy(force=True)
    finally:
        arena.n_step = n_step
    for array in arrays:
        array.flags.writeable = False
    return pytree.tree_unflatten([a.reshape(*table.shape, *a.shape[1:]) for a in arrays], nest)
