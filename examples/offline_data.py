"""Flat arrays into a buffer, out to a Minari dataset, and back."""

import os
import tempfile

import gymnasium as gym
import numpy as np

from rlbuffers import ReplayBuffer
from rlbuffers.adapters.minari import from_minari, to_minari

env = gym.make("Pendulum-v1")
obs, _ = env.reset(seed=0)
steps = []
for _ in range(1000):
    action = env.action_space.sample()
    next_obs, reward, terminated, truncated, _ = env.step(action)
    steps.append((obs, action, reward, next_obs, terminated, truncated))
    obs = env.reset()[0] if terminated or truncated else next_obs

buffer = ReplayBuffer.from_transitions(*map(np.array, zip(*steps, strict=True)))
with tempfile.TemporaryDirectory() as folder:
    os.environ["MINARI_DATASETS_PATH"] = folder
    to_minari(buffer, "pendulum/random-v0", env="Pendulum-v1")
    again = from_minari("pendulum/random-v0", n_step=3)
print(f"{len(again)} transitions in {again.stats()['episodes']} episodes came back")
