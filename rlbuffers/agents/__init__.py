"""Networks and algorithms, as plain `nn.Module`s. They know neither Lightning nor Hydra."""

from rlbuffers.agents.agent import Agent
from rlbuffers.agents.btr import BTR
from rlbuffers.agents.dqn import DQN
from rlbuffers.agents.drq import DrQEncoder, DrQV2
from rlbuffers.agents.encoder import Encoder
from rlbuffers.agents.fast_td3 import FastTD3
from rlbuffers.agents.flash_sac import FlashSAC
from rlbuffers.agents.impala import Impala
from rlbuffers.agents.normalization import Normalizer
from rlbuffers.agents.recurrent_dqn import RecurrentDQN
from rlbuffers.agents.reward_scale import RewardScale
from rlbuffers.agents.sac import SAC
from rlbuffers.agents.td3 import TD3

__all__ = [
    "BTR",
    "DQN",
    "SAC",
    "TD3",
    "Agent",
    "DrQEncoder",
    "DrQV2",
    "Encoder",
    "FastTD3",
    "FlashSAC",
    "Impala",
    "Normalizer",
    "RecurrentDQN",
    "RewardScale",
]
