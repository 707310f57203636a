"""The user's side of the stored files. Pickles name this module, so its path and names stay.

The files of earlier releases were written with these definitions: add to them, but change none.
"""

import runpy
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from lightning.pytorch import LightningModule, Trainer
from torch import nn

from rlbuffers import Prioritized, ReplayBuffer
from rlbuffers.adapters.lightning import CheckIndices, Collect, ReplayDataModule
from rlbuffers.agents import DQN, SAC, TD3, Encoder, RecurrentDQN
from rlbuffers.ops import CudnnConv2d, SafeEmbedding

ROOT = Path(__file__).parents[2]

# After these steps, the first environment is inside an episode, and the second has just ended one.
STEPS = 20
EPISODE_LENGTHS = np.array([7, 5, 6])


def train_py(*arguments):
    """Runs `python train.py` in this process. A failure raises `SystemExit`."""
    with mock.patch.object(sys, "argv", ["train.py", *arguments]):
        runpy.run_path(str(ROOT / "train.py"), run_name="__main__")


def scripted_step(t, num_envs, observation):
    """The arguments of `add` for step `t`. No two steps have the same reward.

    `observation` maps a clock [num_envs] to observations. The clock jumps at each reset.
    """
    env, length = np.arange(num_envs), EPISODE_LENGTHS[:num_envs]
    episode, step = np.divmod(t, length)
    clock, ended = t + 3 * episode + 60 * env, step == length - 1
    return {
        "obs": observation(clock),
        "action": (t + env) % 2,
        "reward": t + env / 4,
        "next_obs": observation(clock + 1),
        "terminated": ended & (episode % 2 == 0),
        "truncated": ended & (episode % 2 == 1),
    }


def vector(clock):
    return (clock[:, None] / 7 + np.arange(2)).astype(np.float32)


def frames(clock, stack=3):
    """[N, stack, 2, 2], which slide by one frame with each tick."""
    ticks = clock[:, None] + np.arange(stack)
    return (ticks[:, :, None, None] + 20 * np.arange(4).reshape(2, 2)).astype(np.uint8)


def nested(clock):
    return {"pixels": frames(clock), "pair": (vector(clock), clock % 2 == 0)}


def goals(clock):
    achieved = clock[:, None].astype(np.float32)
    return {"achieved_goal": achieved, "desired_goal": np.full_like(achieved, -1)}


def goal_reward(achieved, desired):
    return -(achieved - desired).abs().sum(1)


def goal_reached(achieved, desired):
    return (achieved == desired).all(1)


def pixels_and_vector(clock):
    return {"pixels": frames(clock), "vector": vector(clock)}


class Still(gym.Env):
    """Gives Stable-Baselines3 the spaces of a scripted observation, and steps that go nowhere."""

    def __init__(self, observation):
        self.action_space = spaces.Discrete(2)
        self.observation_space = spaces.Box(0, 50, (2,))
        self.obs = np.zeros(2, np.float32)
        if observation is pixels_and_vector:
            pixels = spaces.Box(0, 254, (3, 2, 2), np.uint8)  # with 255, SB3 expects a large image
            self.observation_space = spaces.Dict(pixels=pixels, vector=self.observation_space)
            self.obs = {"pixels": np.zeros((3, 2, 2), np.uint8), "vector": self.obs}

    def reset(self, *, seed=None, options=None):
        return self.obs, {}

    def step(self, action):
        return self.obs, -1.0, False, False, {}


def sb3_model(observation, buffer_options):
    from stable_baselines3 import DQN
    from stable_baselines3.common.vec_env import DummyVecEnv

    from rlbuffers.adapters.sb3 import ArenaReplayBuffer

    return DQN(
        "MultiInputPolicy" if observation is pixels_and_vector else "MlpPolicy",
        DummyVecEnv([partial(Still, observation)] * 2),
        buffer_size=24,
        learning_starts=0,
        train_freq=1,
        replay_buffer_class=ArenaReplayBuffer,
        replay_buffer_kwargs=buffer_options,
        policy_kwargs={"net_arch": [4]},
        device="cpu",
    )


# For each of our classes for Stable-Baselines3: the environment and the options.
SB3_MODELS = {
    "DQN": ("CartPole-v1", {"replay_buffer_kwargs": {"sampler": Prioritized(0.7)}}),
    "SAC": ("Pendulum-v1", {"n_steps": 3, "gamma": 0.5}),
    "TD3": ("Pendulum-v1", {"replay_buffer_kwargs": {"store": {"action": "float16"}}}),
    "DDPG": ("Pendulum-v1", {}),
}


class Model(nn.Module):
    """Our layers with all their own options, and two of torch's for `replace_layers`."""

    def __init__(self):
        super().__init__()
        self.fused = CudnnConv2d(
            4, 3, 2, stride=2, activation="relu", input_scale=1 / 255, workspace_limit=4096
        )
        self.padded = CudnnConv2d(3, 3, 3, padding=1, groups=3, bias=False, padding_mode="reflect")
        self.replaced_conv = nn.Conv2d(3, 2, 1)
        self.strict = SafeEmbedding(5, 2, padding_idx=0, name="state")
        self.lenient = SafeEmbedding(3, 2, on_bad_index="zero")
        self.replaced_table = nn.Embedding(5, 2)

    def forward(self, image, ids):
        features = self.replaced_conv(self.padded(self.fused(image))).flatten(1)
        return torch.cat(
            [features, self.strict(ids), self.lenient(ids), self.replaced_table(ids)], 1
        )


_VECTOR = spaces.Box(-1, 1, (3,))
_TORQUES = spaces.Box(np.float32([-2, 0]), np.float32([2, 5]))
_MIXED = spaces.Dict(
    image=spaces.Box(0, 255, (2, 4, 4), np.uint8), id=spaces.Discrete(4, start=1), vector=_VECTOR
)
_MLP = partial(Encoder, hidden=[8])
_CNN = partial(Encoder, hidden=[8], convolutions=[[2, 2, 2]], embedding_size=2)
_Q_OPTIONS = {
    "learning_rate": 0.01,
    "decay_steps": 1000,
    "max_grad_norm": 0.5,
    "target_period": 4,
    "epsilon_start": 0.9,
    "epsilon_end": 0.2,
    "epsilon_steps": 500,
}
_ATOMS = {"atoms": 5, "v_min": -2.0, "v_max": 3.0}

# The class, the spaces and the options. These differ from the defaults, so that a lost one shows.
AGENTS = {
    "dqn": partial(
        DQN, _MIXED, spaces.Discrete(3, start=2), network=_CNN, double=False, dueling=False,
        **_Q_OPTIONS,
    ),
    "dqn_distributional": partial(
        DQN, _VECTOR, spaces.Discrete(3), network=_MLP, **_ATOMS, **_Q_OPTIONS
    ),
    "dqn_rainbow": partial(
        DQN, _VECTOR, spaces.Discrete(3), network=_MLP, noisy=True, **_ATOMS, **_Q_OPTIONS
    ),
    "drqn": partial(
        RecurrentDQN, _VECTOR, spaces.Discrete(3), network=_MLP, memory=4, burn_in=1, unroll=3,
        n_step=2, **_Q_OPTIONS,
    ),
    "sac": partial(
        SAC, _VECTOR, _TORQUES, network=_MLP, learning_rate=0.01, tau=0.1, initial_temperature=0.5,
        target_entropy=-1.5,
    ),
    "td3": partial(
        TD3, _VECTOR, _TORQUES, network=_MLP, learning_rate=0.01, tau=0.1, policy_delay=4,
        exploration_noise=0.3, target_noise=0.4, target_noise_limit=0.25,
    ),
    "td3_fast": partial(
        TD3, _MIXED, _TORQUES, network=_CNN, **_ATOMS, clipped_double_q=False, critic_hidden=[4],
        exploration_noise_max=0.5, actor_keys=["image"], weight_decay=0.2,
    ),
}  # fmt: skip


class QLearning(LightningModule):
    def __init__(self):
        super().__init__()
        self.q = nn.Linear(4, 2)

    def act(self, obs):
        return self.q(obs).argmax(1)

    def training_step(self, batch):
        target = batch.reward + batch.discount * self.q(batch.next_obs).amax(1).detach()
        q = self.q(batch.obs).gather(1, batch.action[:, None])[:, 0]
        return (batch.weight * (q - target).square()).mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def fit(epochs, checkpoint=None, logger=False):
    """Epochs of 12 batches. Returns the trainer and the buffer."""
    envs = gym.make_vec("CartPole-v1", 2, max_episode_steps=8)
    buffer = ReplayBuffer.for_env(envs, 30, n_step=2, sampler=Prioritized(), device="cpu")
    trainer = Trainer(
        callbacks=[Collect(envs, buffer, warmup_steps=10, seed=0), CheckIndices()],
        max_epochs=epochs,
        accelerator="cpu",
        logger=logger,
        enable_checkpointing=False,  # ModelCheckpoint would store its folder's absolute path
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    data = ReplayDataModule(buffer, batch_size=8, steps_per_epoch=12)
    trainer.fit(QLearning(), datamodule=data, ckpt_path=checkpoint)
    return trainer, buffer
