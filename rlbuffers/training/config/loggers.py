"""Makes the loggers of a run, and gives each the run's config."""

import contextlib
import importlib.util
import os
import secrets
import threading
import time
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger, WandbLogger
from tensorboard.util.tensor_util import make_tensor_proto
from torch.utils.tensorboard.summary import hparams

from rlbuffers.training.errors import UsageError


def make_loggers(names: list[str], folder: Path, stack: contextlib.ExitStack) -> list[Logger]:
    makers = {"tensorboard": _tensorboard, "csv": _csv, "wandb": _wandb}
    return [makers[name](folder, stack) for name in dict.fromkeys(names)]


def log_config(logger: Logger, config: dict[str, Any]) -> None:
    logger.log_hyperparams(config)
    if isinstance(logger, TensorBoardLogger):
        # Lightning fills the HParams page only along with made-up values of the metrics. Without
        # a list of columns, TensorBoard takes those of all runs.
        _, settings, _ = hparams(_flat(config), {})
        # Scripts that read each tag of a run as a number then go on working.
        settings.value[0].tensor.CopyFrom(make_tensor_proto(0.0, "float32"))
        logger.experiment.file_writer.add_summary(settings)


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

    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError), open(folder / "wandb_id", "x") as file:
        file.write(secrets.token_hex(8))  # by which a resume continues the same run there
    stack.callback(wandb.finish)  # or the next job of a sweep would log into this one
    return WandbLogger(
        name=f"{folder.parent.name}/{folder.name}",
        save_dir=folder,
        id=(folder / "wandb_id").read_text() or None,
        project=os.environ.get("WANDB_PROJECT", "rlbuffers"),
    )


def _flat(node: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in node.items():
        if isinstance(value, dict):
            flat |= _flat(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value if isinstance(value, int | float) else str(value)
    return flat
