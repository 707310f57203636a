"""A LightningModule that knows nothing of rlbuffers learns CartPole, and resumes."""

import copy
import tempfile
from typing import Any

import gymnasium as gym
import torch
from lightning.pytorch import LightningModule, Trainer, seed_everything
from torch import Tensor, nn

from rlbuffers import ReplayBuffer
from rlbuffers.adapters.lightning import Collect, ReplayDataModule


class QLearning(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.online = nn.Sequential(nn.Linear(4, 128), nn.ReLU(), nn.Linear(128, 2))
        self.target = copy.deepcopy(self.online).requires_grad_(False)

    def act(self, obs: Tensor) -> Tensor:
        greedy = self.online(obs).argmax(1)
        explore = torch.rand_like(obs[:, 0]) < max(1 - self.global_step / 1000, 0.02)
        return torch.where(explore, torch.randint_like(greedy, 2), greedy)

    def training_step(self, batch: Any) -> Tensor:
        if self.global_step % 200 == 0:
            self.target.load_state_dict(self.online.state_dict())
        goal = batch.reward + batch.discount * self.target(batch.next_obs).amax(1)
        q = self.online(batch.obs).gather(1, batch.action[:, None]).squeeze(1)
        return nn.functional.huber_loss(q, goal)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.online.parameters(), 3e-3)


def fit(folder: str, epochs: int, checkpoint: str | None = None) -> tuple[Trainer, dict[str, int]]:
    envs = gym.make_vec("CartPole-v1", 8)
    buffer = ReplayBuffer.for_env(envs, 50_000, n_step=5)
    trainer = Trainer(
        callbacks=[Collect(envs, buffer)], max_epochs=epochs, devices=1, default_root_dir=folder,
        enable_progress_bar=False,
    )  # fmt: skip
    data = ReplayDataModule(buffer, batch_size=128, steps_per_epoch=1000)
    trainer.fit(QLearning(), datamodule=data, ckpt_path=checkpoint)
    return trainer, buffer.stats()


seed_everything(0)
torch.set_num_threads(1)
with tempfile.TemporaryDirectory() as folder:
    trainer, first = fit(folder, epochs=2)
    _, second = fit(folder, epochs=3, checkpoint=trainer.checkpoint_callback.best_model_path)
steps, episodes = (second[name] - first[name] for name in ("added", "episodes"))
print(f"{first['size']} transitions came back, and {steps} were added")
print(f"mean episode length: {steps / episodes:.0f}")
