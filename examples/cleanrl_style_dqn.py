"""A single-file DQN that calls its buffer as CleanRL's scripts do. Only the import is ours."""

import copy

import gymnasium as gym
import torch
from torch import nn

from rlbuffers.adapters.cleanrl import ReplayBuffer

torch.manual_seed(0)
torch.set_num_threads(1)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
envs = gym.vector.SyncVectorEnv([lambda: gym.make("CartPole-v1")], autoreset_mode="SameStep")
spaces = (envs.single_observation_space, envs.single_action_space)
rb = ReplayBuffer(20_000, *spaces, device, handle_timeout_termination=False)
online = nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 2)).to(device)
target, optimizer = copy.deepcopy(online), torch.optim.Adam(online.parameters(), 3e-3)

obs, _ = envs.reset(seed=0)
envs.action_space.seed(0)
ends = []
for step in range(12_000):
    actions = envs.action_space.sample()
    if torch.rand(()) < min(step / 4000, 0.95):
        actions = online(torch.as_tensor(obs, device=device)).argmax(1).cpu().numpy()
    next_obs, rewards, terminations, truncations, infos = envs.step(actions)
    stored = infos["final_obs"][0][None] if truncations[0] else next_obs
    rb.add(obs, stored, actions, rewards, terminations, infos)
    obs = next_obs
    ends += [step] if terminations[0] or truncations[0] else []

    if step % 2 == 0:
        data = rb.sample(128)
        later = target(data.next_observations).amax(1, keepdim=True).detach()
        goal = data.rewards + 0.99 * later * (1 - data.dones)
        optimizer.zero_grad()
        nn.functional.mse_loss(online(data.observations).gather(1, data.actions), goal).backward()
        optimizer.step()
    if step % 100 == 0:
        target.load_state_dict(online.state_dict())

print(f"mean episode length: {(ends[-1] - ends[-21]) / 20:.0f}")
