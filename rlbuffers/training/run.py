"""`train`: puts a run together, and hands it to Lightning."""

import contextlib
import difflib
import errno
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import torch
from gymnasium.vector import VectorEnv
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, Trainer
from omegaconf import DictConfig

from rlbuffers.adapters.lightning import CheckIndices
from rlbuffers.envs.rollout import seed_for
from rlbuffers.envs.spaces import autoreset_of
from rlbuffers.envs.vector import AsNumpy
from rlbuffers.graphs.captured import BrokenPromise
from rlbuffers.ops import check, debug_enabled, set_debug
from rlbuffers.training import actors, goals
from rlbuffers.training.checkpoints import run_folder, slurm
from rlbuffers.training.checkpoints.experiment import Experiment
from rlbuffers.training.checkpoints.folder import CheckpointFolder, load_agent, model_of
from rlbuffers.training.checkpoints.savable import require_savable
from rlbuffers.training.checkpoints.saving import Saving
from rlbuffers.training.config.envs import has_long_episodes, opened, tensor_device
from rlbuffers.training.config.loggers import log_config
from rlbuffers.training.config.schema import RunConfig, checked_config, resolved
from rlbuffers.training.config.trainer_options import strategy_of, trainer_options
from rlbuffers.training.errors import RunFailed, UsageError
from rlbuffers.training.evaluations import Evaluations, rehearse
from rlbuffers.training.loop.collector import Collector
from rlbuffers.training.loop.evaluator import Evaluator
from rlbuffers.training.loop.learner import Learner
from rlbuffers.training.loop.lockstep import Lockstep
from rlbuffers.training.loop.module import OffPolicy
from rlbuffers.training.loop.on_device import OnDevice
from rlbuffers.training.loop.paced import updates_by
from rlbuffers.training.parts import (
    build_agent,
    build_buffer,
    check_environments,
    seed_everything,
    will_capture,
)
from rlbuffers.training.ranks import Ranks, RanksStrategy
from rlbuffers.training.report import Charts, StepBar


def train(config: DictConfig, folder: str | Path) -> dict[str, Any]:
    """Trains in `folder`, and returns what `result.json` holds.

    If `config.resume` is set, it continues from the folder's checkpoints. With "auto", it refuses
    other settings of how that run learns.
    """
    folder, result = Path(folder).resolve(), dict[str, Any]()
    with contextlib.ExitStack() as stack:
        with setting_up():
            trainer, run = _assemble(
                checked_config(resolved(config)), config, folder, result, stack
            )
        try:
            trainer.fit(run)
        except BaseException as error:
            with contextlib.suppress(Exception):
                check()  # a fault that is still recorded would be blamed on the next run
            _raise_with_cause(error, run)
    if not result:
        raise UsageError("The trainer's limits, such as trainer.max_time, allow no step.")
    if trainer.is_global_zero:
        print(json.dumps(result))
    return result


def _raise_with_cause(error: BaseException, run: OffPolicy) -> NoReturn:
    """Failures that a traceback would not explain become a `RunFailed`."""
    step, text = f"At step {run.progress.env_steps:,}", str(error).strip()
    if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in text:
        error = RunFailed(f"{step}, memory ran out: {text.splitlines()[0] if text else ''}")
    elif full := _full_disk(error):
        error = (
            error
            if isinstance(error, RunFailed)
            else RunFailed(f"{step}, a file cannot be written: {full}.")
        )
    elif isinstance(error, BrokenPromise):
        error = RunFailed(f"{step}, {text}\nIts replays may have been wrong. Remove steady = True.")
    elif isinstance(error, MisconfigurationException) or text.startswith("Early stopping cond"):
        error = RunFailed(f"{step}: {text}")
    else:
        if (suspicion := run.collector.suspicion) and isinstance(error, RunFailed):
            error.args = (f"{error} {suspicion}",)
        elif suspicion and isinstance(error, Exception):
            error.add_note(suspicion)
        raise error
    raise error from None


def _full_disk(error: BaseException | None) -> OSError | None:
    """Lightning's loggers wrap it in errors of their own."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return error
    return _full_disk(error.__cause__ or error.__context__) if error else None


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


def apply_process_settings(config: RunConfig, stack: contextlib.ExitStack) -> None:
    stack.callback(set_debug, debug_enabled())
    set_debug(debug_enabled() or config.debug.sync)
    stack.callback(torch.set_num_threads, torch.get_num_threads())
    torch.set_num_threads(config.threads or torch.get_num_threads())
    if config.matmul_precision:
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision(config.matmul_precision)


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
    options = trainer_options(config, folder, stack)
    # Rank and device decide the seeds and the buffer, so a first, empty trainer finds them.
    placement = {k: v for k, v in options.items() if k in ("accelerator", "devices", "num_nodes")}
    probe = Trainer(
        **placement, strategy=strategy_of(config), logger=False, enable_checkpointing=False
    )
    ranks, device = Ranks(probe.global_rank, probe.world_size), probe.strategy.root_device
    if device.type == "cuda":
        torch.cuda.set_device(device)
    experiment = None
    if ranks.rank == 0:
        stack.enter_context(run_folder.locked(folder))
        experiment = Experiment(config, given, folder)

    if config.actors.count:
        actors.check_config(config, ranks.size)
    # With actors, the learner needs an environment only for its spaces.
    envs = stack.enter_context(
        opened(config.env, 1 if config.actors.count else config.env.num_envs)
    )
    envs, on_device = _in_steppable_form(config, envs, device)
    seed_everything(seed_for(config.seed, ranks.rank))
    spaces = envs.single_observation_space, envs.single_action_space
    agent, normalizer = build_agent(config, *spaces, device)
    require_savable(agent)
    if config.init_from and ranks.rank == 0 and not CheckpointFolder(folder).newest_first("step"):
        load_agent(agent, model_of(config.init_from))  # the other ranks get rank 0's weights
    buffer_seed = seed_for(config.seed, ranks.rank, 0, 0, 0)
    relabel = goals.relabelling(config, device, stack)
    buffer = build_buffer(config, agent, envs, device, buffer_seed, on_device, relabel)
    stack.callback(buffer.close)
    capture = will_capture(config, agent, device)
    learner = Learner(agent, buffer, config.batch_size, capture, goals.on_host(relabel))
    collector: Collector
    if config.actors.count:
        collector = actors.collector(config, agent, buffer, learner, normalizer, stack)
    else:
        kind = OnDevice if on_device else Lockstep
        collector = kind(config, agent, buffer, envs, learner, ranks.size, capture, normalizer)
    run = OffPolicy(config, agent, buffer, learner, collector, ranks, spaces)
    evaluator = eval_envs = None
    if ranks.rank == 0:
        count = min(config.eval.num_envs, max(config.eval.episodes, final_episodes(config)))
        eval_envs = stack.enter_context(opened(config.env, count, config.eval.env))
        evaluator = Evaluator(agent, eval_envs, device, capture, config.eval)
    check_environments(config, envs, eval_envs)
    if eval_envs is not None:
        rehearse(config, eval_envs, device)
    _check_monitors(config, options.get("callbacks", []))

    def report(values: dict[str, Any]) -> None:
        result.update(values, stopped_by_callback=run.was_stopped_by_callback())
        if ranks.rank == 0:
            run_folder.write_result(folder, result)

    enabled = options.pop("enable_checkpointing", True)
    saving = Saving(run, folder, enabled, slurm.requeue_signal(options.get("plugins")))
    callbacks = [_Start(run, folder, given, experiment), CheckIndices(), Charts(run)]
    callbacks += [Evaluations(run, evaluator, final_episodes(config), saving, report), saving]
    callbacks += [StepBar(run)] if options.get("enable_progress_bar", True) else []
    callbacks += options.pop("callbacks", [])
    return Trainer(**options, strategy=strategy_of(config), callbacks=callbacks), run


def _in_steppable_form(
    config: RunConfig, envs: VectorEnv, device: torch.device
) -> tuple[VectorEnv, bool]:
    """The environments, and whether their tensors can stay on the device."""
    if (theirs := tensor_device(config.env, envs)) is None:
        return envs, False
    if config.actors.count:
        raise UsageError(
            f"{config.env.id} steps on tensors, which needs no actors. Leave them out."
        )
    # Resetting some by hand, and counting lives, both need the host to see each step.
    if theirs == device and autoreset_of(envs) and not config.env.life_loss:
        return envs, True
    return AsNumpy(envs, theirs), False


class _Start(Callback):
    """Connects the ranks. Once a resume has been accepted, it writes and logs the config."""

    def __init__(
        self, run: OffPolicy, folder: Path, given: DictConfig, experiment: Experiment | None
    ) -> None:
        self._run, self._folder, self._given, self._experiment = run, folder, given, experiment

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        if isinstance(trainer.strategy, RanksStrategy):
            self._run.ranks.connect(self._run.config.rank_timeout)
        ended = self._experiment is not None and self._experiment.stays_ended
        self._run.stays_ended = self._run.ranks.all_gather(ended)[0]

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        run = self._run
        if self._experiment is not None:  # on rank 0
            self._experiment.record(run.progress.env_steps, will_train=not run.finished)
            for logger in trainer.loggers:
                log_config(logger, resolved(run_folder.read_config(self._folder)))
            if not run.finished:
                for name in (run_folder.RESULT, run_folder.STOPPED):
                    (self._folder / name).unlink(missing_ok=True)
            device = run.buffer.device
            graphs = device.type == "cuda" and will_capture(run.config, run.agent, device)
            how = f"{run.buffer.storage} storage" + (", CUDA graphs" if graphs else "")
            print(f"Training on {run.buffer.device} ({how}) in {self._folder}", flush=True)
            _tell_of_no_updates(run)


def _tell_of_no_updates(run: OffPolicy) -> None:
    config, ranks = run.config, run.ranks.size
    # The updates for a vector step run during the next, except with actors.
    width = 1 if config.actors.count else config.env.num_envs * ranks
    last = config.total_steps if config.actors.count else (config.total_steps - 1) // width * width
    if config.replay_ratio and not updates_by(config, last, ranks):
        print(
            f"Warning: this run can make no update, so it learns nothing. Updates come with "
            f"environment steps, replay_ratio={config.replay_ratio:g} for each one after "
            f"learning_starts={config.learning_starts:,}, and none is due within "
            f"total_steps={config.total_steps:,}. Raise total_steps.",
            file=sys.stderr,
        )
