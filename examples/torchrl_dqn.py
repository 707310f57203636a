"""A TorchRL collector fills the arena, and a TorchRL loss learns from it, with priorities."""

import torch
from tensordict.nn import TensorDictSequential
from torch import nn
from torchrl.collectors import Collector
from torchrl.envs import GymEnv, StepCounter, TransformedEnv
from torchrl.modules import EGreedyModule, QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate

from rlbuffers import Prioritized
from rlbuffers.adapters.torchrl import ArenaReplayBuffer

torch.manual_seed(0)
torch.set_num_threads(1)
env = TransformedEnv(GymEnv("CartPole-v1"), StepCounter())
env.set_seed(0)
network = nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 2))
actor = QValueActor(network, spec=env.action_spec)
explore = EGreedyModule(env.action_spec, eps_end=0.05, annealing_num_steps=2000)
collector = Collector(
    env, TensorDictSequential(actor, explore), frames_per_batch=100, total_frames=5000
)

sampler = Prioritized(normalize="batch")
buffer = ArenaReplayBuffer(20_000, batch_size=128, n_step=5, sampler=sampler, device="cpu")
loss = DQNLoss(actor, action_space=env.action_spec, loss_function="smooth_l1")
loss.make_value_estimator(gamma=0.99)
updater, optimizer = SoftUpdate(loss, tau=0.05), torch.optim.Adam(loss.parameters(), 3e-3)

lengths = []
for steps in collector:
    buffer.extend(steps)
    explore.step(steps.numel())
    lengths += steps["next", "step_count"][steps["next", "done"]].tolist()
    for _ in range(25):
        batch = buffer.sample()
        optimizer.zero_grad()
        loss(batch)["loss"].backward()
        optimizer.step()
        updater.step()
        buffer.update_tensordict_priority(batch)
collector.shutdown()

print(f"mean episode length: {sum(lengths[-10:]) / 10:.0f}")
