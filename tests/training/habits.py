"""Environments, agents and schedulers with habits that real ones have."""

import multiprocessing

import gymnasium as gym
import numpy as np
import torch
from lightning.pytorch import Callback

from tests.training.outside import Steps, Zero
from tests.training.simulators import Counting


class Boxed(Steps):
    """Its reward of 2 is an array of shape (1,), or with `parts=2` the vector [2, 2]."""

    def __init__(self, parts=1):
        super().__init__()
        self.parts = parts

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, np.full(self.parts, reward), *rest


class Weighted(gym.RewardWrapper):
    def reward(self, reward):
        return reward @ [1.0, 0.5]


class Contacts(Steps):
    """The entries of its `info` differ in length and in kind, by environment and by step."""

    def reset(self, **options):
        return super().reset(**options)[0], self.info()

    def step(self, action):
        return *super().step(action)[:4], self.info()

    def info(self):
        count = self.np_random.integers(4)
        return {"contacts": np.zeros(count), "hit": [1, None, {"id": 3}, np.nan][count]}


class Lottery(Steps):
    """An episode's return is the number that its reset drew: from NumPy's global generator, or
    with `own`, from the seeded one. With `counts`, it adds the steps that it has ever taken."""

    def __init__(self, own=False, counts=False, length=1):
        super().__init__(length)
        self.own, self.counts = own, counts

    def reset(self, **options):
        start = super().reset(**options)
        self.prize = (self.np_random if self.own else np.random).random()
        return start

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, self.prize + self.counts * self.total, *rest


class Column(Counting):
    """A simulator whose rewards have the shape [N, 1]."""

    def step(self, actions):
        obs, reward, *rest = super().step(actions)
        return obs, reward[:, None], *rest


class OnlyExplores(Zero):
    def act(self, obs, state, is_first, explore):
        if not explore:
            raise NotImplementedError("no greedy action")
        return super().act(obs, state, is_first, explore)


class Restless(Zero):
    """Each `act` counts itself, and draws from torch's generator."""

    def act(self, obs, state, is_first, explore):
        self.calls = getattr(self, "calls", 0) + 1
        return (torch.randint(2, is_first.shape) + self.calls) % 2, state


class TerminateWorkers(Callback):
    """At a step, it sends SIGTERM to the processes of each rank's environments."""

    def __init__(self, step: int):
        self.step = step

    def on_train_batch_start(self, trainer, module, *_):
        if module.progress.env_steps == self.step:
            for worker in multiprocessing.active_children():
                worker.terminate()


for kind in (Boxed, Contacts, Lottery):
    gym.register(f"{kind.__name__}-v2", kind, disable_env_checker=True)
gym.register("Column-v2", vector_entry_point=Column)
gym.register("FetchPushHard-v2", Steps)
