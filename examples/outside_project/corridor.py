"""An environment and an agent of your own. In this folder, train them with:

rlbuffers-train --config-dir conf env=corridor agent=tabular total_steps=4000
"""

from typing import Any

import gymnasium as gym
import torch
from gymnasium.spaces import Discrete
from torch import Tensor

from rlbuffers import Batch
from rlbuffers.agents import Agent


class Corridor(gym.Env):
    """Walk left or right. The far end gives a reward of 1."""

    observation_space, action_space = Discrete(6), Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        self.place = 0
        return self.place, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        self.place = max(self.place + (1 if action else -1), 0)
        return self.place, float(self.place == 5), self.place == 5, False, {}


gym.register("Corridor-v0", Corridor, max_episode_steps=30)


class Tabular(Agent):
    capturable = True

    def __init__(self, observation_space: Discrete, action_space: Discrete, rate: float) -> None:
        super().__init__()
        self.q = torch.nn.Parameter(torch.zeros(observation_space.n, action_space.n))
        self.optimizer = torch.optim.Adam([self.q], rate)

    def act(self, obs: Tensor, state: None, is_first: Tensor, explore: bool) -> tuple[Tensor, None]:
        q = self.q[obs]
        return (q + torch.randn_like(q) if explore else q).argmax(1), None

    def update(self, batch: Batch) -> dict[str, Tensor]:
        goal = batch.reward + batch.discount * self.q.detach()[batch.next_obs].amax(1)
        error = goal - self.q[batch.obs, batch.action]
        loss = (batch.weight * error.square()).mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return {"loss": loss.detach(), "td_error": error.detach()}
