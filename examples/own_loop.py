"""The buffer in a training loop of your own: DQN on CartPole."""

import copy

import gymnasium as gym
import torch
from torch import nn

from rlbuffers import ReplayBuffer, capture

torch.manual_seed(0)
torch.set_num_threads(1)
envs = gym.make_vec("CartPole-v1", 8)
buffer = ReplayBuffer.for_env(envs, 50_000, n_step=5)
online = nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 2)).to(buffer.device)
target, optimizer = copy.deepcopy(online), torch.optim.Adam(online.parameters(), 3e-3)


@capture
def act(obs: torch.Tensor) -> torch.Tensor:  # it is given an array, which arrives on the device
    return online(obs).argmax(1)


@capture
def update() -> None:  # on a GPU, the draw and the whole step become one CUDA graph
    batch = buffer.sample(128)
    goal = batch.reward + batch.discount * target(batch.next_obs).amax(1).detach()
    q = online(batch.obs).gather(1, batch.action[:, None]).squeeze(1)
    optimizer.zero_grad()
    nn.functional.huber_loss(q, goal).backward()
    optimizer.step()


obs, _ = envs.reset(seed=0)
envs.action_space.seed(0)
for step in range(4000):
    greedy = act(obs).cpu().numpy()
    action = envs.action_space.sample() if torch.rand(()) > step / 1500 else greedy
    next_obs, reward, terminated, truncated, info = envs.step(action)
    buffer.add(obs, action, reward, next_obs, terminated, truncated, info=info)
    obs = next_obs
    update()
    if step % 50 == 0:
        target.load_state_dict(online.state_dict())

stats = buffer.stats()
print(f"mean episode length: {stats['added'] / stats['episodes']:.0f}")
