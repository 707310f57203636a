"""Stable-Baselines3 with one import changed: DQN on CartPole, and SAC on Pendulum."""

import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from rlbuffers.adapters.sb3 import DQN, SAC  # in place of: from stable_baselines3 import DQN, SAC

torch.set_num_threads(1)
shared = {"learning_rate": 2e-3, "seed": 0}

dqn = DQN(
    "MlpPolicy", make_vec_env("CartPole-v1", 4), n_steps=5, batch_size=128, train_freq=1,
    target_update_interval=200, exploration_fraction=0.4, **shared,
)  # fmt: skip
print(f"CartPole return: {evaluate_policy(dqn.learn(16_000), dqn.get_env())[0]:.0f}")

sac = SAC(
    "MlpPolicy", "Pendulum-v1", batch_size=128, gamma=0.98, tau=0.02,
    policy_kwargs={"net_arch": [64, 64]}, **shared,
)  # fmt: skip
print(f"Pendulum return: {evaluate_policy(sac.learn(4500), sac.get_env())[0]:.0f}")
