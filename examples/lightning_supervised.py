"""A supervised model gets one transfer a batch, the safe layers and index checks, a line each."""

from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from rlbuffers import transfer
from rlbuffers.adapters.lightning import CheckIndices
from rlbuffers.ops import BadIndexError, replace_layers


class Parity(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.table = nn.Embedding(100, 2)

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        return transfer(batch, device)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return nn.functional.cross_entropy(self.table(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 0.1)


ids = torch.arange(101)  # one more than the table has rows
trainer = Trainer(
    callbacks=[CheckIndices()], max_epochs=1, devices=1, logger=False, enable_checkpointing=False
)
try:
    trainer.fit(replace_layers(Parity()), DataLoader(TensorDataset(ids, ids % 2), batch_size=20))
except BadIndexError as error:
    print(f"\ncaught: {error}")
