"""Two small tasks that only the right way to replay can solve. Importing this registers them."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from torch import Tensor

from rlbuffers.checks import whole_number


def blind_cartpole(**options: Any) -> gym.Env:
    """CartPole with the cart's position and the pole's angle, but neither velocity.

    Each is divided by the value at which the episode ends.
    """
    from gymnasium.envs.classic_control import CartPoleEnv

    env = CartPoleEnv(**options)
    limits = np.array([env.x_threshold, env.theta_threshold_radians], np.float32)
    return gym.wrappers.TransformObservation(
        env, lambda obs: obs[::2] / limits, spaces.Box(-2, 2, (2,))
    )


class BitFlip(gym.Env):
    """Flip one bit a step, to match a goal within `bits` steps (Andrychowicz et al. 2017).

    The reward is 1 on success, so the mean return is the rate of success.
    """

    def __init__(self, bits: int = 15) -> None:
        self.bits = whole_number(bits, "bits", 1)
        goal = spaces.MultiBinary(self.bits)
        self.observation_space = spaces.Dict(achieved_goal=goal, desired_goal=goal)
        self.action_space = spaces.Discrete(self.bits)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        while True:
            self.state, self.goal = self.np_random.integers(2, size=(2, self.bits), dtype=np.int8)
            if (self.state != self.goal).any():
                self.steps = 0
                return self._obs(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.state[action] ^= 1
        self.steps += 1
        success = bool((self.state == self.goal).all())
        return self._obs(), float(success), success, self.steps >= self.bits, {}

    def compute_reward(self, achieved: np.ndarray, desired: np.ndarray, info: Any) -> np.ndarray:
        return (achieved == desired).all(-1)

    compute_terminated = compute_reward

    def _obs(self) -> dict[str, np.ndarray]:
        return {"achieved_goal": self.state.copy(), "desired_goal": self.goal.copy()}


def goal_reached(achieved: Tensor, desired: Tensor) -> Tensor:
    """Both the reward and the termination of `BitFlip`, on tensors. Saved runs name it."""
    return (achieved == desired).flatten(1).all(1)


gym.register("BlindCartPole-v0", f"{__name__}:blind_cartpole", max_episode_steps=500)
gym.register("BitFlip-v0", f"{__name__}:BitFlip")
