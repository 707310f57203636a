"""A replay buffer for PyTorch: one pinned byte arena, one transfer, typed views."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rlbuffers.graphs.captured import capture
    from rlbuffers.memory.arena import Arena
    from rlbuffers.memory.field import Field
    from rlbuffers.memory.transfer import transfer
    from rlbuffers.replay.batch import Batch
    from rlbuffers.replay.buffer import ReplayBuffer
    from rlbuffers.replay.hindsight import Hindsight
    from rlbuffers.replay.layout.chunk import Chunk
    from rlbuffers.replay.recorder import Recorder
    from rlbuffers.replay.samplers import ByEpisode, LossAdjusted, Prioritized

# Each is imported when it is first asked for. The buffer and the recorder load Numba.
_MODULES = {
    "Arena": "memory.arena",
    "Batch": "replay.batch",
    "ByEpisode": "replay.samplers",
    "Chunk": "replay.layout.chunk",
    "Field": "memory.field",
    "Hindsight": "replay.hindsight",
    "LossAdjusted": "replay.samplers",
    "Prioritized": "replay.samplers",
    "Recorder": "replay.recorder",
    "ReplayBuffer": "replay.buffer",
    "capture": "graphs.captured",
    "transfer": "memory.transfer",
}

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
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if "rlbuffers_train" not in sys.modules:
    __getattr__("Batch")  # it registers itself, so that torch.load takes saved batches
