"""Makes the loggers of a run, and gives them the run's config and its charts."""

import contextlib
import importlib.util
import os
import secrets
import threading
import time
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger, WandbLogger
from torch.utils.tensorboard.summary import hparams

from rlbuffers.training.config.roles import flattened
from rlbuffers.training.errors import UsageError

_WANDB_ID = "wandb_id"  # the file by which a resume continues the same run there


def make_loggers(names: list[str], folder: Path, stack: contextlib.ExitStack) -> list[Logger]:
    makers = {"tensorboard": _tensorboard, "csv": _csv, "wandb": _wandb}
    return [makers[name](folder, stack) for name in dict.fromkeys(names)]


def log_config(logger: Logger, config: dict[str, Any], folder: Path) -> None:
    logger.log_hyperparams(config)
    if isinstance(logger, WandbLogger):
        (folder / _WANDB_ID).write_text(str(logger.version))
    if isinstance(logger, TensorBoardLogger):
        # Lightning fills the HParams page only along with made-up values of the metrics. Without
        # a list of columns, TensorBoard takes those of all runs.
        flat = {k: v if isinstance(v, int | float) else str(v) for k, v in flattened(config)}
        _, settings, _ = hparams(flat, {})
        logger.experiment.file_writer.add_summary(settings)


def log_metrics(trainer: Trainer, values: dict[str, float], env_steps: int) -> None:
    trainer.callback_metrics.update({tag: torch.tensor(value) for tag, value in values.items()})
    for logger in trainer.loggers:
        logger.log_metrics(values, step=env_steps)


def flush(logger: Logger) -> None:
    if isinstance(logger, TensorBoardLogger):
        logger.experiment.flush()
    else:
        logger.save()


def _tensorboard(folder: Path, stack: contextlib.ExitStack) -> Logger:
    if any(folder.glob(f"events.out.tfevents.{int(time.time())}.*")):
        time.sleep(1)  # TensorBoard reads files by name, so a resume's needs a later second

    def quiet(failure: Any) -> None:
        # Its writer raises a full disk again at the next write, where it is reported.
        if type(failure.thread).__module__.partition(".")[0] != "tensorboard":
            earlier(failure)

    earlier, threading.excepthook = threading.excepthook, quiet
    stack.callback(setattr, threading, "excepthook", earlier)
    return TensorBoardLogger(folder, name="", version="", default_hp_metric=False)


def _csv(folder: Path, stack: contextlib.ExitStack) -> Logger:
    return CSVLogger(folder, name="csv")  # a resume gets a new version; an old one would be wiped


def _wandb(folder: Path, stack: contextlib.ExitStack) -> Logger:
    if importlib.util.find_spec("wandb") is None:
        raise UsageError(
            'logger=wandb needs the extra "wandb". Install it in the checkout with: '
            'pip install ".[wandb]"'
        )
    import wandb

    saved = folder / _WANDB_ID
    run_id = saved.read_text() if saved.exists() else ""
    stack.callback(wandb.finish)  # or the next job of a sweep would log into this one
    return WandbLogger(
        name=f"{folder.parent.name}/{folder.name}",
        save_dir=folder,
        id=run_id or secrets.token_hex(8),
        project=os.environ.get("WANDB_PROJECT", "rlbuffers"),
    )
