"""DQN in a LightningModule with manual optimisation, whose passes and policy are captured."""

import copy
from typing import Any

import gymnasium as gym
import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from torch import Tensor, nn

from rlbuffers import ReplayBuffer, capture
from rlbuffers.adapters.lightning import Collect, ReplayDataModule


class QLearning(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.online = nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 2))
        self.target = copy.deepcopy(self.online).requires_grad_(False)
        self.register_buffer("epsilon", torch.tensor(1.0))  # it changes at every step

    @capture
    def act(self, obs: Tensor) -> Tensor:
        greedy = self.online(obs).argmax(1)
        explore = torch.rand_like(obs[:, 0]) < self.epsilon
        return torch.where(explore, torch.randint_like(greedy, 2), greedy)

    @capture
    def gradients(self, batch: Any) -> Tensor:
        goal = batch.reward + batch.discount * self.target(batch.next_obs).amax(1)
        q = self.online(batch.obs).gather(1, batch.action[:, None]).squeeze(1)
        loss = nn.functional.huber_loss(q, goal)
        self.zero_grad()
        self.manual_backward(loss)
        return loss.detach()

    def training_step(self, batch: Any) -> None:
        # Lightning counts steps and logs in Python, so those calls stay outside the graphs.
        self.log("loss", self.gradients(batch))
        self.optimizers().step()
        self.epsilon.fill_(max(1 - self.global_step / 1000, 0.02))
        if self.global_step % 200 == 0:
            self.target.load_state_dict(self.online.state_dict())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.online.parameters(), 3e-3, fused=True)


seed_everything(0)
torch.set_num_threads(1)
envs = gym.make_vec("CartPole-v1", 8)
buffer, module = ReplayBuffer.for_env(envs, 50_000, n_step=5), QLearning()
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
trainer = Trainer(callbacks=[Collect(envs, buffer)], max_steps=3000, devices=1, **quiet)
trainer.fit(module, datamodule=ReplayDataModule(buffer, batch_size=128, steps_per_epoch=1000))

stats = buffer.stats()
print(f"captured: {module.act.captured and module.gradients.captured}")
print(f"mean episode length: {stats['added'] / stats['episodes']:.0f}")
