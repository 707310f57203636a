"""Reads a buffer back as episodes."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from rlbuffers.ops.torch_internals import pytree
from rlbuffers.replay.buffer import ReplayBuffer

# The arguments of `add_episode`: the six of a step, and the extras.
EpisodeData = tuple[tuple[Any, ...], dict[str, Any]]

_STEP = ("obs", "action", "reward", "next_obs", "terminated", "truncated")


def episodes_of(buffer: ReplayBuffer) -> Iterator[EpisodeData]:
    """Ring after ring, oldest first, as single steps on the host."""
    extras = buffer.fields.keys() - set(_STEP)
    for batch in buffer.episodes():
        data = pytree.tree_map(_as_numpy, dict(batch.to("cpu")))
        yield tuple(data[name] for name in _STEP), {name: data[name] for name in extras}


def _as_numpy(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()
