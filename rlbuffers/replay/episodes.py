"""Reads a buffer back as episodes."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from rlbuffers.ops.torch_internals import pytree
from rlbuffers.replay import index as ix
from rlbuffers.replay.buffer import ReplayBuffer

# The arguments of `add_episode`: the six of a step, and the extras.
EpisodeData = tuple[tuple[Any, ...], dict[str, Any]]

_STEP = ("obs", "action", "reward", "next_obs", "terminated", "truncated")


def episodes_of(buffer: ReplayBuffer) -> Iterator[EpisodeData]:
    """Ring after ring, oldest first, as single steps on the host. Do not add meanwhile."""
    keys, index = buffer.keys().cpu(), buffer._storage.index
    rows = keys.numpy() % index[ix.ROWS]
    ended = ix.records(index)[rows, 0] & ix.ENDED != 0
    last = ended[:-1] | (np.diff(rows // index[ix.RING]) != 0)
    bounds = [0, *(np.flatnonzero(last) + 1).tolist(), len(keys)] if len(keys) else []
    extras = buffer.fields.keys() - set(_STEP)
    for start, end in itertools.pairwise(bounds):
        with buffer._lock:
            n_step, buffer.n_step = buffer.n_step, 1
            try:
                batch = buffer.get(keys[start:end])
            finally:
                buffer.n_step = n_step
        data = pytree.tree_map(_as_numpy, dict(batch.to("cpu")))
        yield tuple(data[name] for name in _STEP), {name: data[name] for name in extras}


def _as_numpy(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
