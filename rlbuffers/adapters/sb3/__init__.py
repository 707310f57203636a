"""For Stable-Baselines3: its off-policy algorithms made fast, and a buffer for its own."""

from rlbuffers.adapters._extras import needs_extra

with needs_extra("sb3"):
    from rlbuffers.adapters.sb3._algorithms import DDPG, DQN, SAC, TD3
    from rlbuffers.adapters.sb3._buffer import ArenaReplayBuffer
    from rlbuffers.adapters.sb3._her import ArenaHerReplayBuffer

__all__ = ["DDPG", "DQN", "SAC", "TD3", "ArenaHerReplayBuffer", "ArenaReplayBuffer"]

for _public in (DDPG, DQN, SAC, TD3, ArenaHerReplayBuffer, ArenaReplayBuffer):
    _public.__module__ = __name__  # pickles name a class by its module
