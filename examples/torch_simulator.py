"""A simulator in torch: thousands of pendulums in a few tensors, behind Gymnasium's interface.

python train.py experiment=pendulum_td3 env=tensors env.id=examples.torch_simulator:Pendulums-v0
"""

import math
from typing import Any

import gymnasium as gym
import torch
from gymnasium.vector.utils import batch_space
from torch import Tensor


class Pendulums(gym.vector.VectorEnv):
    """Swing a pendulum up, and hold it there. Nothing in `step` waits for the GPU."""

    def __init__(self, num_envs: int, device: str | None = None, episode_steps: int = 200) -> None:
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
        self.num_envs, self.episode_steps = num_envs, episode_steps
        self.device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        self.single_observation_space = gym.spaces.Box(-8, 8, (3,))
        self.single_action_space = gym.spaces.Box(-2, 2, (1,))
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.generator = torch.Generator(self.device)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Tensor, dict]:
        if seed is not None:
            self.generator.manual_seed(seed)
        self.angle, self.speed = self.starts()
        self.steps = torch.zeros(self.num_envs, dtype=torch.int64, device=self.device)
        return self.observe(), {}

    def step(self, actions: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, dict]:
        torque = actions[:, 0].clamp(-2, 2)
        from_top = (self.angle + math.pi) % math.tau - math.pi
        reward = -(from_top**2 + 0.1 * self.speed**2 + 0.001 * torque**2)
        self.speed = (self.speed + 0.05 * (15 * self.angle.sin() + 3 * torque)).clamp(-8, 8)
        self.angle = self.angle + 0.05 * self.speed
        self.steps = self.steps + 1
        truncated, final_obs = self.steps >= self.episode_steps, self.observe()

        # All get a new start, and those that have ended take it. Asking which they are would wait.
        angle, speed = self.starts()
        self.angle, self.speed = (
            angle.where(truncated, self.angle),
            speed.where(truncated, self.speed),
        )
        self.steps = self.steps.masked_fill(truncated, 0)
        terminated = torch.zeros_like(truncated)
        return self.observe(), reward, terminated, truncated, {"final_obs": final_obs}

    def starts(self) -> tuple[Tensor, Tensor]:
        noise = torch.rand(2, self.num_envs, device=self.device, generator=self.generator) * 2 - 1
        return noise[0] * math.pi, noise[1]

    def observe(self) -> Tensor:
        return torch.stack([self.angle.cos(), self.angle.sin(), self.speed], 1)


gym.register("Pendulums-v0", vector_entry_point=Pendulums)
