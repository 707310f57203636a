"""A replay buffer for PyTorch: one pinned byte arena, one transfer, typed views."""

from rlbuffers.graphs.captured import capture
from rlbuffers.memory.arena import Arena
from rlbuffers.memory.field import Field
from rlbuffers.memory.transfer import transfer
from rlbuffers.replay.batch import Batch
from rlbuffers.replay.buffer import ReplayBuffer
from rlbuffers.replay.chunks.format import Chunk
from rlbuffers.replay.hindsight import Hindsight
from rlbuffers.replay.recorder import Recorder
from rlbuffers.replay.samplers import ByEpisode, LossAdjusted, Prioritized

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
