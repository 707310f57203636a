"""Turns `trainer.*` into the arguments of Lightning's `Trainer`, or says why it cannot."""

import contextlib
import difflib
import logging
import os
import warnings
from datetime import timedelta
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, Trainer

from rlbuffers.training.build import accelerator_of
from rlbuffers.training.config import typed
from rlbuffers.training.config.schema import RunConfig
from rlbuffers.training.errors import UsageError
from rlbuffers.training.lightning.loggers import make_loggers
from rlbuffers.training.lightning.module import RanksStrategy

# Settings of Lightning's that would silently do nothing here, and what does their job.
_UNSUPPORTED = {
    "max_epochs": "total_steps",
    "min_epochs": "total_steps",
    "gradient_clip_val": "agent.max_grad_norm",
    "accumulate_grad_batches": "batch_size",
    "log_every_n_steps": "log_every",
    "val_check_interval": "eval.every",
    "gradient_clip_algorithm": "agent.max_grad_norm",
    "check_val_every_n_epoch": "eval.every",
    "limit_val_batches": "eval.episodes",
    "sync_batchnorm": "another kind of normalisation",
    "default_root_dir": "hydra.run.dir",
}
_NOT_OF_THIS_TRAINER = (
    "GPU available but not used",
    ".*LeafSpec",
    r"Found \d+ module.* in eval mode",
    ".*configure_optimizers` returned `None`",
    "Checkpoint directory .* exists and is not empty",
)


def trainer_options(config: RunConfig, folder: Path, stack: contextlib.ExitStack) -> dict[str, Any]:
    given = {key: value for key, value in config.trainer.items() if value is not None}
    known = typed.parameters(Trainer)[0]
    for key in given:
        if key not in known:
            raise typed.unknown_key(f"trainer.{key}", (f"trainer.{name}" for name in known))
        if key in _UNSUPPORTED:
            raise UsageError(
                f"trainer.{key} has no meaning in this trainer. Use {_UNSUPPORTED[key]}."
            )
    if str(given.get("precision", 32)) not in ("32", "32-true", "bf16", "bf16-mixed"):
        raise UsageError(
            f"trainer.precision={given['precision']} cannot be honoured, since agents step their "
            f"own optimisers. Use bf16-mixed, or network.precision=bfloat16."
        )
    if not isinstance(given.get("max_time", ""), str | dict):
        raise UsageError(f"trainer.max_time must be DD:HH:MM:SS, but is {given['max_time']}.")
    if isinstance(devices := given.get("devices"), str) and devices != "auto":
        raise UsageError(f"trainer.devices must be a number, a list or auto, not {devices!r}.")
    for key in ("logger", "callbacks", "plugins"):
        items = given[key] if isinstance(given.get(key), list) else [given.get(key, True)]
        if wrong := [item for item in items if not isinstance(item, dict | bool)]:
            short = f" For one of ours, write logger={wrong[0]}." if key == "logger" else ""
            raise UsageError(f"trainer.{key} takes `_target_` nodes, not {wrong[0]!r}.{short}")
    given.pop("strategy", None)
    for key in ("callbacks", "logger", "plugins", "profiler"):
        if key in given:
            hint = list[Any] if isinstance(given[key], list) else Any
            given[key] = typed.convert(given[key], hint, f"trainer.{key}")
    if isinstance(given.get("callbacks"), Callback):
        given["callbacks"] = [given["callbacks"]]
    _check_monitors(config, given.get("callbacks") or [])
    if given.get("logger", True) is True:
        names = [config.logger] if isinstance(config.logger, str) else config.logger or []
        given["logger"] = make_loggers(list(names), folder, stack) or False
    if isinstance(intervals := given.get("limit_train_batches"), int):  # of the run, not an epoch
        given["max_steps"] = min(intervals, given.get("max_steps", intervals))
    if "LOCAL_WORLD_SIZE" in os.environ and "TORCHELASTIC_RUN_ID" in os.environ:
        # torchrun has started the processes already, so its counts override the config's.
        devices = int(os.environ["LOCAL_WORLD_SIZE"])
        given |= {"devices": devices, "num_nodes": int(os.environ["WORLD_SIZE"]) // devices}

    # Lightning's messages go to the logger of whichever of its two copies was imported last.
    for logger in map(logging.getLogger, ("lightning.pytorch", "pytorch_lightning")):
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.WARNING)
    stack.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("ignore", "|".join(_NOT_OF_THIS_TRAINER))
    # Under SLURM, Lightning loads any checkpoint of its own from here, over the one that we load.
    root = folder / "lightning" if any(folder.glob("hpc_ckpt_*")) else folder
    fixed = {"max_epochs": -1, "log_every_n_steps": 1, "default_root_dir": root}
    return {"enable_model_summary": False, **given, **fixed, "accelerator": accelerator_of(config)}


def strategy_of(config: RunConfig) -> Any:
    asked, devices = config.trainer.get("strategy") or "auto", config.trainer.get("devices") or 1
    if asked not in ("auto", "ddp"):
        raise UsageError(f"trainer.strategy must be auto or ddp, but is {asked!r}.")
    one = devices == 1 or (isinstance(devices, list) and len(devices) == 1)
    alone = one and (config.trainer.get("num_nodes") or 1) == 1
    launched = "TORCHELASTIC_RUN_ID" in os.environ
    timeout = timedelta(seconds=max(config.rank_timeout, 60))  # for ranks that never arrive
    return "auto" if alone and asked == "auto" and not launched else RanksStrategy(timeout=timeout)


def _check_monitors(config: RunConfig, callbacks: list[Any]) -> None:
    for callback in callbacks:
        tag, name = getattr(callback, "monitor", None), type(callback).__name__
        if tag == "eval/return" and config.eval.every is None:
            raise UsageError(f"{name} on {tag} needs evaluations along the way. Set eval.every.")
        if tag == "eval/return" and getattr(callback, "mode", None) == "min":
            raise UsageError(f"{name} would take the lowest {tag} for the best. Give it mode:max.")
        if tag == "val_loss" or difflib.get_close_matches(
            str(tag), {"eval/return"} - {tag}, 1, 0.8
        ):
            raise UsageError(
                f"{name} monitors {tag}, which is no chart. Use eval/return, mode=max."
            )
