"""Tasks, data and agents for the tests of demonstrations, offline runs and records."""

import contextlib
from typing import ClassVar

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from rlbuffers import Field
from rlbuffers.agents import Agent
from rlbuffers.memory.pinning import resolve_device
from rlbuffers.training.config.schema import checked_config, resolved
from rlbuffers.training.run import Run
from tests.training.conftest import compose

CPU = torch.device("cpu")


class Dial(gym.Env):
    """The observation counts the episode's 5 steps, and each step gives the reward 2."""

    observation_space, action_space = spaces.Box(0, 1e9, (1,)), spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(1, "f"), {}

    def step(self, action):
        self.t += 1
        return np.full(1, self.t, "f"), 2.0, self.t == 5, False, {}


gym.register("Dial-v0", f"{__name__}:Dial")
DIAL = "env.id=tests.training.recorded:Dial-v0"


def write_steps(path, episodes=2, **changes):
    """Episodes of 4 steps that `Dial` never gives: from 100 to 104, from 110 to 114, and so on.

    Their rewards are 1, 2, 4 and 8. The even ones terminate, and the odd ones are truncated.
    """
    episode, step = np.divmod(np.arange(4 * episodes), 4)
    obs = (100 + 10 * episode + step).astype("f")[:, None]
    arrays = {"observations": obs, "next_observations": obs + 1, "actions": obs * 0 + 0.5}
    arrays |= {"rewards": 2.0**step, "terminals": (step == 3) & (episode % 2 == 0)}
    arrays |= {"timeouts": (step == 3) & (episode % 2 == 1)}
    np.savez(path, **arrays | changes)
    return path


class Spy(Agent):
    """Keeps its batches, and the steps that it is told of. An observation is its own error."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        self.batches, self.steps, self.action = [], [], torch.tensor(action_space.sample()) * 0

    def on_step(self, env_steps):
        self.steps.append(env_steps)

    def act(self, obs, state, is_first, explore):
        return self.action.expand(len(is_first), *self.action.shape), None

    def update(self, batch):
        self.batches.append(batch[torch.arange(len(batch))])
        return {"td_error": batch.obs[:, 0]} if torch.is_tensor(batch.obs) else {}


class Visitor(Agent):
    """Counts in each step the updates that have drawn it, and rewrites its reward."""

    capturable = True
    extra_fields: ClassVar = {"visits": Field((), "int64")}

    def __init__(self, observation_space, action_space):
        super().__init__()

    def act(self, obs, state, is_first, explore):
        return obs * 0, None

    def update(self, batch):
        return {"write_back": {"visits": batch.visits + 1, "reward": -batch.obs[:, 0]}}


SPY, VISITOR = (["~agent", f"+agent._target_={__name__}.{kind}"] for kind in ("Spy", "Visitor"))


@contextlib.contextmanager
def loaded(folder, *overrides, device=CPU):
    with contextlib.ExitStack() as stack:
        config = checked_config(resolved(compose(*overrides)))
        run = Run(config, folder, resolve_device(device), stack)
        run.load()
        yield run


def to_the_end(run):
    run.start()
    while not run.finished:
        run.advance()
    return run


def held(buffer):
    return buffer.get(buffer.keys())


def weights_of(run):
    return torch.cat([weight.detach().flatten() for weight in run.agent.parameters()])
