"""A replay buffer for PyTorch: one pinned byte arena, one transfer, typed views."""

from rlbuffers.graphs.captured import capture
from rlbuffers.memory.arena import Arena
from rlbuffers.memory.field import Field
from rlbuffers.memory.transfer import transfer
from rlbuffers.replay.batch import Batch
from rlbuffers.replay.buffer import ReplayBuffer
from rlbuffers.replay.hindsight import Hindsight
from rlbuffers.replay.samplers import ByEpisode, LossAdjusted, Prioritized

__all__ = [
    "Arena",
    "Batch",
    "ByEpisode",
    "Field",
    "Hindsight",
    "LossAdjusted",
    "Prioritized",
    "ReplayBuffer",
    "capture",
    "transfer",
]
