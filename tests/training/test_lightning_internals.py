"""The plugin reads Lightning's count of batches, which has no public name."""

import importlib

import pytest
import torch

from rlbuffers.adapters import _lightning

pytestmark = pytest.mark.filterwarnings("ignore:.*(LeafSpec|GPU available)")


@pytest.fixture(params=["lightning.pytorch", "pytorch_lightning"])
def fit(request):
    """Trains two epochs of three batches, and calls the given function after each batch."""
    library = importlib.import_module(request.param)

    class Module(library.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch):
            return self.weight * batch

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(after_batch):
        callback = library.callbacks.LambdaCallback(
            on_train_batch_end=lambda trainer, *_: after_batch(trainer)
        )
        trainer = library.Trainer(
            accelerator="cpu",
            max_epochs=2,
            log_every_n_steps=2,
            callbacks=[callback],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(Module(), torch.ones(3))

    return fit


def test_indices_are_checked_at_logged_batches(fit, monkeypatch):
    checks, counts = [], []
    monkeypatch.setattr(_lightning, "check", lambda: checks.append(None))

    def after_batch(trainer):
        _lightning.CheckIndices().on_train_batch_end(trainer)
        counts.append(len(checks))

    fit(after_batch)
    assert counts == [0, 1, 1, 2, 2, 3]
