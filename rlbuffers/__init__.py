"""A replay buffer for PyTorch: one pinned byte arena, one transfer, typed views."""

import importlib
from typing import TYPE_CHECKING, Any

from rlbuffers.graphs.captured import capture
from rlbuffers.memory.arena import Arena
from rlbuffers.memory.field import Field
from rlbuffers.memory.transfer import transfer
from rlbuffers.replay.batch import Batch
from rlbuffers.replay.hindsight import Hindsight
from rlbuffers.replay.layout.chunk import Chunk
from rlbuffers.replay.samplers import ByEpisode, LossAdjusted, Prioritized

if TYPE_CHECKING:
    from rlbuffers.replay.buffer import ReplayBuffer
    from rlbuffers.replay.recorder import Recorder

# These load Numba, so they are imported when they are first asked for.
_LAZY = {"ReplayBuffer": "rlbuffers.replay.buffer", "Recorder": "rlbuffers.replay.recorder"}

__all__ = [
    "Arena",
    "Batch",
    "ByEpisode",
    "Chunk",
    "Field",
    "Hindsight",
    "LossAdjusted",
    "Prioritized",
    "Recorder",
    "ReplayBuffer",
    "capture",
    "transfer",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(_LAZY[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
