"""Agents, environments and callbacks such as a user would write, outside the package."""

import os
import signal
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from lightning.pytorch import Callback

from rlbuffers.agents import DQN, Agent


class ThreeOptimizers(Agent):
    capturable = True

    def __init__(self, observation_space, action_space, rate: float = 0.01):
        super().__init__()
        size = observation_space.shape[0]
        self.nets = torch.nn.ModuleList(torch.nn.Linear(size, action_space.n) for _ in range(3))
        self.all = [torch.optim.Adam(net.parameters(), rate) for net in self.nets]

    def act(self, obs, state, is_first, explore):
        return self.nets[0](obs).argmax(1), None

    def update(self, batch):
        losses = {}
        for i, (net, optimizer) in enumerate(zip(self.nets, self.all, strict=True)):
            optimizer.zero_grad()
            loss = (net(batch.obs)[:, 0] - batch.reward).square().mean()
            loss.backward()
            optimizer.step()
            losses[f"loss_{i}"] = loss.detach()
        return losses


class Counting(ThreeOptimizers):
    """Its state counts the episode's steps, as the observation of `Steps-v0` does."""

    sequence_length = 3

    def initial_state(self, num_envs):
        return {"count": torch.zeros(num_envs)}

    def act(self, obs, state, is_first, explore):
        return obs[:, 0].long() * 0, {"count": state["count"] * ~is_first + 1}

    def update(self, batch):
        wrong = (batch.state["count"] != batch.obs[..., 0]) & batch.mask & ~batch.is_first
        return {"wrong": wrong.sum(), "highest": batch.state["count"].max()}


class Waiting(ThreeOptimizers):
    def update(self, batch):
        return {name: loss * loss.item() for name, loss in super().update(batch).items()}


class Diverging(DQN):
    def on_step(self, env_steps):
        if env_steps >= 130:
            next(self.online.parameters()).data.fill_(torch.nan)


class Steps(gym.Env):
    """The observation counts the episode's steps. Each gives the reward 2."""

    action_space = spaces.Discrete(2)

    def __init__(self, length=5, crash_at=None, discrete=False, stray_at=None, stop_at=None):
        self.stop_at = stop_at
        self.observation_space = spaces.Discrete(6) if discrete else spaces.Box(0, 1e9, (1,))
        self.length, self.crash_at, self.stray_at, self.total = length, crash_at, stray_at, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.obs(), {}

    def step(self, action):
        self.t, self.total = self.t + 1, self.total + 1
        if self.total == self.stop_at:
            os.kill(os.getpid(), signal.SIGTERM)
        if self.total == self.crash_at:
            raise OSError("the simulator is gone")
        return self.obs(), 2.0, self.t == self.length, False, {}

    def obs(self):
        value = 77 if self.total == self.stray_at else self.t
        return np.array([value], np.float32) if self.observation_space.shape else value


gym.register("Steps-v0", Steps)
STEPS = "env.id=tests.training.outside:Steps-v0"


class Signal(Callback):
    """Sends its own process a signal, once, at a step."""

    def __init__(self, step: int, name: str, folder: str, rank: int = 0):
        self.step, self.number, self.rank = step, getattr(signal, name), rank
        self.mark = Path(folder) / "signalled"

    def on_train_batch_start(self, trainer, module, *_):
        due = module.progress.env_steps == self.step and trainer.global_rank == self.rank
        if due and not self.mark.exists():
            self.mark.touch()
            os.kill(os.getpid(), self.number)


class Keep(Callback):
    """Writes each rank's final weights, and what it had captured, to a folder."""

    def __init__(self, folder: str):
        self.folder = Path(folder)

    def on_train_end(self, trainer, module):
        kept = {"weights": module.agent.state_dict(), "captured": module.learner.captured}
        torch.save(kept, self.folder / f"kept_{trainer.global_rank}.pt")


def callback(kind, **arguments):
    keys = "".join(f",{key}:{value}" for key, value in arguments.items())
    return f"trainer.callbacks=[{{_target_:tests.training.outside.{kind}{keys}}}]"


def agent(kind):
    return ["~agent", f"+agent._target_=tests.training.outside.{kind}"]
