"""A single-file DQN that calls its environments and its buffer as CleanRL's dqn.py does.

It includes the changes for Gymnasium 1.x that docs/adapters.md lists.
"""

import copy

import gymnasium as gym
import torch
from torch import nn

from rlbuffers.adapters.cleanrl import ReplayBuffer


def make_env() -> gym.Env:
    return gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1"))


torch.manual_seed(0)
torch.set_num_threads(1)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
envs = gym.vector.SyncVectorEnv([make_env], autoreset_mode="SameStep")
rb = ReplayBuffer(
    20_000,
    envs.single_observation_space,
    envs.single_action_space,
    device,
    handle_timeout_termination=False,
)
q_network = nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 2)).to(device)
target_network = copy.deepcopy(q_network)
optimizer = torch.optim.Adam(q_network.parameters(), 3e-3)

obs, _ = envs.reset(seed=0)
envs.action_space.seed(0)
lengths = []
for step in range(12_000):
    actions = envs.action_space.sample()
    if torch.rand(()) < min(step / 4000, 0.95):
        actions = q_network(torch.as_tensor(obs, device=device)).argmax(1).cpu().numpy()
    next_obs, rewards, terminations, truncations, infos = envs.step(actions)
    if episode := infos.get("final_info", {}).get("episode"):
        lengths += episode["l"][episode["_l"]].tolist()

    real_next_obs = next_obs.copy()
    for idx, ended in enumerate(terminations | truncations):
        if ended:
            real_next_obs[idx] = infos["final_obs"][idx]
    rb.add(obs, real_next_obs, actions, rewards, terminations, infos)
    obs = next_obs

    if step % 2 == 0:
        data = rb.sample(128)
        with torch.no_grad():
            next_q = target_network(data.next_observations).amax(1, keepdim=True)
            td_target = data.rewards + 0.99 * next_q * (1 - data.dones)
        q = q_network(data.observations).gather(1, data.actions)
        optimizer.zero_grad()
        nn.functional.mse_loss(q, td_target).backward()
        optimizer.step()
    if step % 100 == 0:
        target_network.load_state_dict(q_network.state_dict())

print(f"mean episode length: {sum(lengths[-20:]) / 20:.0f}")
