"""Simulators on tensors, with the habits and the faults of real ones."""

import gymnasium as gym
import torch

from examples.torch_simulator import Pendulums


class Exploding(Pendulums):
    """Every ten steps, the first robot shows huge numbers, and then a NaN with a NaN reward."""

    def __init__(self, *args, jackpot=None, **kwargs):
        super().__init__(*args, **kwargs)
        self.jackpot = jackpot  # a reward that comes with the huge numbers

    def step(self, actions):
        assert actions.isfinite().all()
        obs, reward, *rest = super().step(actions)
        if self.steps[0] % 10 == 4:
            obs[0] = 1e18
            reward[0] = self.jackpot or reward[0]
        if self.steps[0] % 10 == 5:
            obs[0], reward[0] = torch.tensor([torch.nan, 1e30, 1e30]), torch.nan
        return obs, reward, *rest


class Switches(Exploding):
    """It has two actions, and flags on the host."""

    def step(self, actions):
        obs, reward, terminated, *rest = super().step(actions[:, None] * 4.0 - 2)
        return obs, reward, terminated.numpy(force=True), *rest


class Batched(gym.Env):
    def __init__(self, num_envs):
        inner = Switches(num_envs, "cpu")
        self.reset, self.step, self.num_envs = inner.reset, inner.step, num_envs
        self.single_observation_space = inner.single_observation_space
        self.single_action_space, self.metadata = gym.spaces.Discrete(2), inner.metadata


class Counting(gym.vector.VectorEnv):
    """Counts to 3, at a reward of 2 a step. It rewrites the tensors that it has returned."""

    single_observation_space = gym.spaces.Dict(
        {"count": gym.spaces.Box(0, 3, (1,)), "secret": gym.spaces.Box(0, 30, (1,))}
    )
    single_action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, num_envs, mode="SameStep", final="final_observation"):
        self.num_envs, self.final, self.metadata = num_envs, final, {"autoreset_mode": mode}
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, num_envs)
        self.obs = {key: torch.zeros(num_envs, 1) for key in ("count", "secret")}
        self.reward, self.ended = torch.zeros(num_envs), torch.zeros(num_envs, dtype=torch.bool)

    def reset(self, *, seed=None, options=None):
        self.ended.zero_()
        return self.show(0), {}

    def show(self, count):
        self.count = count
        self.obs["count"].fill_(count), self.obs["secret"].fill_(10 * count)
        return self.obs

    def step(self, actions):
        assert isinstance(actions, torch.Tensor)
        actions.fill_(9)
        self.show((self.count + 1) % 4)
        self.reward.fill_(2 if self.count else 0), self.ended.fill_(self.count == 3)
        info = {}
        if self.count == 3 and self.metadata["autoreset_mode"] == "SameStep":
            if self.final:
                info = {self.final: {key: part.clone() for key, part in self.obs.items()}}
            self.show(0)
        return self.obs, self.reward, torch.zeros_like(self.ended), self.ended, info


gym.register("Exploding-v1", vector_entry_point=Exploding)
gym.register("Batched-v1", vector_entry_point=Batched)
gym.register("Counting-v1", vector_entry_point=Counting)
