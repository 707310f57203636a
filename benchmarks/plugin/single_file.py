"""SAC as people write it in one file: with SB3's buffer, and with ours and two `@capture` lines."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3.common import buffers
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.harness.timing import steps_per_second
from rlbuffers import capture
from rlbuffers.adapters.sb3 import ArenaReplayBuffer

GAMMA, TAU, BATCH_SIZE, LEARNING_STARTS = 0.99, 0.005, 256, 100


def _mlp(inputs: int, outputs: int) -> nn.Module:
    layers = nn.Linear(inputs, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()
    return nn.Sequential(*layers, nn.Linear(256, outputs)).cuda()


def sac(buffer_class: type, capture: Callable[[Any], Any]) -> Callable[[int], int]:
    """A function that trains for so many more steps."""
    env = gym.make("HalfCheetah-v5")
    observations, actions = env.observation_space.shape[0], env.action_space.shape[0]
    buffer = buffer_class(1_000_000, env.observation_space, env.action_space, "cuda")
    actor = _mlp(observations, 2 * actions)
    critics = nn.ModuleList([_mlp(observations + actions, 1) for _ in range(2)])
    targets = copy.deepcopy(critics).requires_grad_(False)
    log_alpha = torch.zeros((), device="cuda", requires_grad=True)
    actor_optimizer = torch.optim.Adam(actor.parameters(), 3e-4)
    critic_optimizer = torch.optim.Adam(critics.parameters(), 3e-4)
    alpha_optimizer = torch.optim.Adam([log_alpha], 3e-4)

    def policy(obs: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = actor(obs).chunk(2, -1)
        normal = torch.distributions.Normal(mean, log_std.clamp(-5, 2).exp())
        sample = normal.rsample()
        action = sample.tanh()
        log_prob = normal.log_prob(sample) - (1 - action**2 + 1e-6).log()
        return action, log_prob.sum(-1, keepdim=True)

    def q_values(networks: nn.ModuleList, obs: Tensor, action: Tensor) -> list[Tensor]:
        return [network(torch.cat([obs, action], -1)) for network in networks]

    def step(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    @capture
    def act(obs: np.ndarray) -> Tensor:
        with torch.no_grad():
            return policy(torch.as_tensor(obs, device="cuda").float())[0]

    @capture
    def update() -> None:
        data, alpha = buffer.sample(BATCH_SIZE), log_alpha.detach().exp()
        obs, next_obs = data.observations.float(), data.next_observations.float()
        with torch.no_grad():
            next_action, next_log_prob = policy(next_obs)
            next_value = (
                torch.min(*q_values(targets, next_obs, next_action)) - alpha * next_log_prob
            )
            q_target = data.rewards + GAMMA * (1 - data.dones) * next_value
        q1, q2 = q_values(critics, obs, data.actions)
        step(critic_optimizer, F.mse_loss(q1, q_target) + F.mse_loss(q2, q_target))
        action, log_prob = policy(obs)
        step(
            actor_optimizer, (alpha * log_prob - torch.min(*q_values(critics, obs, action))).mean()
        )
        step(alpha_optimizer, -(log_alpha * (log_prob.detach() - actions)).mean())
        for target, weight in zip(targets.parameters(), critics.parameters(), strict=True):
            target.data.copy_(TAU * weight.data + (1 - TAU) * target.data)

    obs, taken = env.reset(seed=0)[0], 0

    def train(steps: int) -> int:
        nonlocal obs, taken
        for _ in range(steps):
            action = act(obs).cpu().numpy()
            next_obs, reward, terminated, truncated, _ = env.step(action)
            buffer.add(obs, next_obs, action, reward, terminated, [{}])
            obs = env.reset()[0] if terminated or truncated else next_obs
            if (taken := taken + 1) > LEARNING_STARTS:
                update()
        return steps

    return train


def speeds() -> Iterator[dict[str, Any]]:
    torch.set_num_threads(1)
    sides = {
        "plain": sac(buffers.ReplayBuffer, lambda function: function),
        "ours": sac(ArenaReplayBuffer, capture(strict=True)),
    }
    for train in sides.values():
        train(LEARNING_STARTS + 10)
    figures = steps_per_second(sides)
    yield {"kind": "plugin", "name": "SAC in one file", "device": "cuda", "figures": figures}
