"""Agents, environments and callbacks such as a user would write, outside the package."""

import logging
import os
import signal
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar
from unittest import mock

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from lightning.pytorch import Callback

from rlbuffers import Field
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

    capturable, sequence_length = True, 3

    def initial_state(self, num_envs):
        return {"count": torch.zeros(num_envs)}

    def act(self, obs, state, is_first, explore):
        return obs[:, 0].long() * 0, {"count": state["count"] * ~is_first + 1}

    def update(self, batch):
        wrong = (batch.state["count"] != batch.obs[..., 0]) & batch.mask & ~batch.is_first
        return {"wrong": wrong.sum(), "highest": batch.state["count"].max()}


class Waiting(ThreeOptimizers):
    capturable = True

    def update(self, batch):
        return {name: loss * loss.item() for name, loss in super().update(batch).items()}


class Scheduled(ThreeOptimizers):
    """`on_step` sets a Python number that `update` reads, and only some updates have a loss."""

    capturable, scale = True, 1.0

    def on_step(self, env_steps):
        self.scale = 1.0 if env_steps < 130 else 3.0

    def update(self, batch):
        losses = super().update(batch) if self.scale < 2 else {}
        return losses | {"scale": batch.reward.new_full((), self.scale)}


class Steady(ThreeOptimizers):
    capturable = steady = True


class Unsteady(Scheduled):
    steady = True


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


class NoRoom(Callback):
    """From `step` on, the buffer of rank 1 has no memory left."""

    def __init__(self, step: int):
        self.step = step

    def on_train_batch_start(self, trainer, module, *_):
        if trainer.global_rank == 1 and module.progress.env_steps >= self.step:
            module.buffer.add = mock.Mock(side_effect=MemoryError("Nothing is free."))


class Keep(Callback):
    """Writes each rank's final weights, and what it had captured, to a folder."""

    def __init__(self, folder: str):
        self.folder = Path(folder)

    def on_train_end(self, trainer, module):
        kept = {"weights": module.agent.state_dict(), "captured": module.learner.captured}
        torch.save(kept, self.folder / f"kept_{trainer.global_rank}.pt")


class Logs(Callback):
    def on_train_start(self, *_):
        logging.getLogger("a_library").info("some news")
        logging.getLogger("a_library").warning("a warning")


def callback(kind, **arguments):
    keys = "".join(f",{key}:{value}" for key, value in arguments.items())
    return f"trainer.callbacks=[{{_target_:tests.training.outside.{kind}{keys}}}]"


def agent(kind):
    return ["~agent", f"+agent._target_=tests.training.outside.{kind}"]


class Lives(Steps):
    """Loses a life at steps 2 and 4 of its 5, and writes each observation over the last."""

    def reset(self, *, seed=None, options=None):
        self.array = getattr(self, "array", np.zeros(1, np.float32))
        return super().reset(seed=seed)[0], {"lives": 3}

    def step(self, action):
        return *super().step(action)[:4], {"lives": 3 - self.t // 2}

    def obs(self):
        self.array[0] = self.t
        return self.array


class Uneven(Steps):
    """With an even seed it ends every 9 steps, and with an odd one never."""

    def reset(self, *, seed=None, options=None):
        self.length = self.length if seed is None else 0 if seed % 2 else 9
        return super().reset(seed=seed)


class Choices(Steps):
    """The reward is the action."""

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, float(action), *rest


class Exploding(Steps):
    def __init__(self):
        super().__init__()
        self.observation_space = spaces.Dict(speed=spaces.Box(-np.inf, np.inf, (1,)))
        self.explodes = False

    def reset(self, *, seed=None, options=None):
        self.explodes |= seed is not None and seed % 2 == 1
        return super().reset(seed=seed)

    def obs(self):
        return {"speed": np.array([np.nan if self.explodes and self.total == 25 else 0], "f")}


class Robot(gym.Env):
    """Two cameras and a state. The reward is for repeating the front camera's brightness."""

    camera = spaces.Box(0, 255, (16, 16, 3), np.uint8)
    observation_space = spaces.Dict(front=camera, joints=spaces.Box(-1, 1, (2,)), wrist=camera)
    action_space = spaces.Box(0, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.brightness, other, *joints = self.np_random.random(4, np.float32)
        front, wrist = (np.full((16, 16, 3), 255 * x, np.uint8) for x in (self.brightness, other))
        return {"front": front, "joints": np.array(joints), "wrist": wrist}, {}

    def step(self, action):
        reward = -abs(action[0] - self.brightness)
        return self.reset()[0], float(reward), True, False, {}


class Bonus(gym.Wrapper):
    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        return obs, reward + 100, *rest


class EndEarly(gym.Wrapper):
    def step(self, action):
        obs, reward, _, *rest = self.env.step(action)
        return obs, reward, self.unwrapped.t == 2, *rest


class Padded(gym.ObservationWrapper):
    def __init__(self, env, shape: tuple[int, ...]):
        assert isinstance(shape, tuple)
        assert shape != (0,)
        super().__init__(env)
        self.observation_space = spaces.Box(-9, 9, shape)

    def observation(self, obs):
        return np.resize(obs, self.observation_space.shape)


for kind in (Lives, Uneven, Choices, Exploding, Robot):
    gym.register(f"{kind.__name__}-v0", kind)
gym.register("Cut-v0", Lives, max_episode_steps=3)
gym.register("Normalized-v0", lambda: gym.wrappers.NormalizeObservation(Steps()))
gym.register("Clipped-v0", lambda: gym.wrappers.ClipReward(Steps(), max_reward=1))


def env(name):
    return f"env.id=tests.training.outside:{name}-v0"


class Zero(Counting):
    """Always takes action 0."""

    sequence_length = None

    def update(self, batch):
        return {}


class Swapping(Counting):
    """Returns its state in another order, and moves `h` to `c` at each step."""

    capturable = True

    def initial_state(self, num_envs):
        return {"h": torch.zeros(num_envs), "c": torch.zeros(num_envs)}

    def act(self, obs, state, is_first, explore):
        return obs[:, 0].long() * 0, {"c": state["h"], "h": obs[:, 0] + 10}

    def update(self, batch):
        later = batch.mask & (batch.obs[..., 0] >= 2)
        h, c = (batch.state[name] - batch.obs[..., 0] for name in "hc")
        return {"wrong": (((h != 9) | (c != 8)) & later).sum(), "seen": later.sum()}


class Forgetful(Swapping):
    def act(self, obs, state, is_first, explore):
        return obs[:, 0].long() * 0, {"h": state["h"]}


class EveryTenth(DQN):
    def __init__(self, observation_space, action_space):
        super().__init__(observation_space, action_space)
        self.calls = 0
        self.register_buffer("acted", torch.zeros(()))

    def update(self, batch):
        self.calls += 1
        if self.calls % 10 == 0:
            self.acted += 1
        return super().update(batch)


class Hiding(Zero):
    def __init__(self, observation_space, action_space, what: str):
        super().__init__(observation_space, action_space)
        net = torch.nn.Linear(1, 1)
        hidden = net if what == "network" else torch.optim.SGD(self.parameters())
        self.parts, self.what = SimpleNamespace(kept=[hidden] * (what != "state")), what

    def get_extra_state(self):
        return self.parts if self.what == "state" else 0


class BatchNormed(torch.nn.Sequential):
    out_features = 8

    def __init__(self, space):
        super().__init__(torch.nn.Linear(space.shape[0], 8), torch.nn.BatchNorm1d(8))


class Dreaming(Agent):
    """Its extra `time` is what it saw. Each update counts a visit, and rewrites the reward."""

    capturable, sequence_length = True, 3
    sequence_options: ClassVar = {"layout": "arrival", "across_episodes": True}
    extra_fields: ClassVar = {"time": Field((), "float32"), "visits": Field((), "int64")}

    def __init__(self, observation_space, action_space, fault: str = ""):
        super().__init__()
        self.fault = fault
        if fault == "option":
            self.sequence_options = {"layout": "arrival", "final_step": True}
        elif fault == "full":
            self.sequence_length, self.sequence_options = 20, {"full": True}
        elif fault == "sums":
            self.sequence_length, self.sequence_options = None, {}
        elif fault == "overflow":
            self.extra_fields = self.extra_fields | {"time": Field((), "float16")}

    def act(self, obs, state, is_first, explore):
        extras = {"time": obs if self.fault == "shape" else obs[:, 0]}
        extras["time"] = extras["time"] + 1e6 * (self.fault == "overflow")
        return obs[:, 0].long() * 0, None, {"typo": obs} if self.fault == "name" else extras

    def update(self, batch):
        if self.fault == "sums":
            return {"write_back": {"reward": batch.reward}}
        wrong = (batch.time + 1 != batch.obs[..., 0]) & (batch.key >= 0)
        values = {"visits": batch.visits + 1, "reward": torch.full_like(batch.reward, -7)}
        return {"wrong": wrong.sum(), "td_error": batch.time[:, 1] + 2, "write_back": values}
