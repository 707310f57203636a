"""`train`: puts a run together, and hands it to Lightning."""

import contextlib
import json
import logging
import os
import random
import warnings
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from omegaconf import DictConfig

from rlbuffers.adapters._rollout import seed_for
from rlbuffers.adapters.lightning import CheckIndices
from rlbuffers.agents import Agent
from rlbuffers.ops import check, debug_enabled, set_debug
from rlbuffers.training import run_folder, typed
from rlbuffers.training.callbacks import Charts, Evaluations, StepBar
from rlbuffers.training.checkpoints import CheckpointFolder
from rlbuffers.training.config import RunConfig, checked_config, resolved
from rlbuffers.training.envs import has_long_episodes, opened
from rlbuffers.training.errors import UsageError
from rlbuffers.training.evaluation import Evaluator
from rlbuffers.training.module import OffPolicy
from rlbuffers.training.parts import build_agent, build_buffer
from rlbuffers.training.ranks import Ranks, RanksStrategy
from rlbuffers.training.saving import Saving

# Settings of Lightning's that would silently do nothing here, and what does their job.
_NOT_OURS = {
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


def train(config: DictConfig, folder: str | Path) -> dict[str, Any]:
    """Trains in `folder`, and returns what `result.json` holds.

    If `config.resume` is set, it continues from the folder's checkpoints.
    """
    folder, result = Path(folder).resolve(), dict[str, Any]()
    with contextlib.ExitStack() as stack:
        with setting_up():
            trainer, run = _assemble(
                checked_config(resolved(config)), config, folder, result, stack
            )
        try:
            trainer.fit(run)
        except BaseException:
            with contextlib.suppress(Exception):
                check()  # a fault that is still recorded would be blamed on the next run
            raise
    if not result:
        raise UsageError("The trainer's limits, such as trainer.max_time, allow no step.")
    if trainer.is_global_zero:
        print(json.dumps(result))
    return result


@contextlib.contextmanager
def setting_up() -> Iterator[None]:
    """Before training, these errors mean that the config asks for something that cannot be."""
    try:
        yield
    except UsageError:
        raise
    except (ValueError, MemoryError, OSError, MisconfigurationException) as error:
        raise UsageError(str(error)) from error


def final_episodes(config: RunConfig) -> int:
    return config.eval.final_episodes or (10 if has_long_episodes(config.env) else 100)


def will_capture(config: RunConfig, agent: Agent, device: torch.device) -> bool:
    return config.capture and agent.capturable and device.type == "cuda" and not debug_enabled()


def apply_process_settings(config: RunConfig, stack: contextlib.ExitStack) -> None:
    stack.callback(set_debug, debug_enabled())
    set_debug(debug_enabled() or config.debug.sync)
    stack.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(config.threads or torch.get_num_threads())


def accelerator_of(config: RunConfig) -> str:
    asked = config.trainer.get("accelerator") or "auto"
    if asked not in ("auto", "cpu", "cuda", "gpu"):
        raise UsageError(f"trainer.accelerator must be auto, cpu or cuda, but is {asked!r}.")
    if asked in ("cuda", "gpu") and not torch.cuda.is_available():
        raise UsageError(
            f"trainer.accelerator={asked} was asked for, but torch {torch.__version__} finds no "
            f"CUDA GPU. Use trainer.accelerator=cpu, or check the driver and the build of torch."
        )
    return "cuda" if asked != "cpu" and torch.cuda.is_available() else "cpu"


def _assemble(
    config: RunConfig,
    given: DictConfig,
    folder: Path,
    result: dict[str, Any],
    stack: contextlib.ExitStack,
) -> tuple[Trainer, OffPolicy]:
    if config.eval.video:
        raise UsageError("eval.video records a saved policy. Use it with evaluate=RUN.")
    apply_process_settings(config, stack)
    options = _trainer_options(config, folder, stack)
    # Rank and device decide the seeds and the buffer, so a first, empty trainer finds them.
    placement = {k: v for k, v in options.items() if k in ("accelerator", "devices", "num_nodes")}
    probe = Trainer(
        **placement, strategy=_strategy(config), logger=False, enable_checkpointing=False
    )
    ranks, device = Ranks(probe.global_rank, probe.world_size), probe.strategy.root_device
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if ranks.rank == 0:
        stack.enter_context(run_folder.locked(folder))
        if config.resume is None and CheckpointFolder(folder).is_used():
            raise UsageError(
                f"{folder} already holds a run. Continue it with resume=auto, or choose another "
                f"hydra.run.dir."
            )

    envs = stack.enter_context(opened(config.env, config.env.num_envs, training=True))
    _seed_everything(seed_for(config.seed, ranks.rank))
    agent = build_agent(config, envs.single_observation_space, envs.single_action_space, device)
    buffer = build_buffer(config, agent, envs, device, seed_for(config.seed, ranks.rank, 0, 0, 0))
    stack.callback(buffer.close)
    capture = will_capture(config, agent, device)
    run = OffPolicy(config, agent, buffer, envs, ranks, capture)
    evaluator = None
    if ranks.rank == 0:
        count = min(config.eval.num_envs, max(config.eval.episodes, final_episodes(config)))
        others = stack.enter_context(opened(config.env, count))
        evaluator = Evaluator(agent, others, device, capture, config.eval.max_episode_steps)

    def report(values: dict[str, Any]) -> None:
        result.update(values)
        if ranks.rank == 0:
            run_folder.write_result(folder, values)

    saving = Saving(run, folder, enabled=options.pop("enable_checkpointing", True))
    callbacks = [_Start(run, folder, given), CheckIndices(), Charts(run)]
    callbacks += [Evaluations(run, evaluator, final_episodes(config), saving, report), saving]
    callbacks += [StepBar(run)] if options.get("enable_progress_bar", True) else []
    callbacks += options.pop("callbacks", [])
    return Trainer(**options, strategy=_strategy(config), callbacks=callbacks), run


def _trainer_options(
    config: RunConfig, folder: Path, stack: contextlib.ExitStack
) -> dict[str, Any]:
    given = {key: value for key, value in config.trainer.items() if value is not None}
    known = typed.parameters(Trainer)[0]
    for key in given:
        if key not in known:
            raise typed.unknown_key(f"trainer.{key}", (f"trainer.{name}" for name in known))
        if key in _NOT_OURS:
            raise UsageError(f"trainer.{key} has no meaning in this trainer. Use {_NOT_OURS[key]}.")
    if str(given.get("precision", 32)) not in ("32", "32-true", "bf16", "bf16-mixed"):
        raise UsageError(
            f"trainer.precision={given['precision']} cannot be honoured, since agents step their "
            f"own optimisers. Use bf16-mixed, or network.precision=bfloat16."
        )
    if not isinstance(given.get("max_time", ""), str | dict):
        raise UsageError(f"trainer.max_time must be DD:HH:MM:SS, but is {given['max_time']}.")
    if isinstance(devices := given.get("devices"), str) and devices != "auto":
        raise UsageError(f"trainer.devices must be a number, a list or auto, not {devices!r}.")
    given.pop("strategy", None)
    for key in ("callbacks", "logger", "plugins", "profiler"):
        if key in given:
            hint = list[Any] if isinstance(given[key], list) else Any
            given[key] = typed.convert(given[key], hint, f"trainer.{key}")
    if isinstance(given.get("callbacks"), Callback):
        given["callbacks"] = [given["callbacks"]]
    if given.get("logger", True) is True:
        given["logger"] = TensorBoardLogger(folder, name="", version="", default_hp_metric=False)
    if "LOCAL_WORLD_SIZE" in os.environ and "TORCHELASTIC_RUN_ID" in os.environ:  # torchrun knows
        devices = int(os.environ["LOCAL_WORLD_SIZE"])
        given |= {"devices": devices, "num_nodes": int(os.environ["WORLD_SIZE"]) // devices}

    notes = logging.getLogger("lightning.pytorch")
    stack.callback(notes.setLevel, notes.level)
    notes.setLevel(logging.WARNING)
    stack.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("ignore", "GPU available but not used|.*LeafSpec")
    fixed = {"max_epochs": 1, "log_every_n_steps": 1, "default_root_dir": folder}
    return {"enable_model_summary": False, **given, **fixed, "accelerator": accelerator_of(config)}


def _strategy(config: RunConfig) -> Any:
    asked, devices = config.trainer.get("strategy") or "auto", config.trainer.get("devices") or 1
    if asked not in ("auto", "ddp"):
        raise UsageError(f"trainer.strategy must be auto or ddp, but is {asked!r}.")
    one = devices == 1 or (isinstance(devices, list) and len(devices) == 1)
    alone = one and (config.trainer.get("num_nodes") or 1) == 1
    launched = "TORCHELASTIC_RUN_ID" in os.environ
    patience = timedelta(seconds=max(config.rank_timeout, 60))  # for ranks that never arrive
    return "auto" if alone and asked == "auto" and not launched else RanksStrategy(timeout=patience)


def _seed_everything(seed: int) -> None:
    # Lightning's own leaves the seed in the environment, from where it would reach all ranks.
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


class _Start(Callback):
    """Connects the ranks. Once a resume has been accepted, it writes the config."""

    def __init__(self, run: OffPolicy, folder: Path, given: DictConfig) -> None:
        self._run, self._folder, self._given = run, folder, given

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        if isinstance(trainer.strategy, RanksStrategy):
            self._run.ranks.connect(self._run.config.rank_timeout)

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        run = self._run
        if trainer.is_global_zero:
            run_folder.write_config(self._folder, self._given)
            if not run.finished:
                (self._folder / run_folder.RESULT).unlink(missing_ok=True)
            how = f"{run.buffer.storage} storage" + (", CUDA graphs" if run.capture else "")
            print(f"Training on {run.buffer.device} ({how}) in {self._folder}", flush=True)
