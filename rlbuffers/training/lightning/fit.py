"""`train`: builds a run, and has Lightning's `Trainer` fit it."""

import contextlib
import errno
import sys
from pathlib import Path
from typing import Any, NoReturn

import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, Trainer
from omegaconf import DictConfig

from rlbuffers.adapters.lightning import CheckIndices
from rlbuffers.graphs.captured import BrokenPromise
from rlbuffers.ops import check
from rlbuffers.training import ending
from rlbuffers.training.build import apply_process_settings, will_capture
from rlbuffers.training.checkpoints import run_folder
from rlbuffers.training.checkpoints.experiment import Experiment
from rlbuffers.training.config.envs import find_spec
from rlbuffers.training.config.schema import RunConfig, checked_config, resolved
from rlbuffers.training.errors import RunFailed, UsageError, setting_up
from rlbuffers.training.learner import updates_by
from rlbuffers.training.lightning import slurm
from rlbuffers.training.lightning.callbacks import Evaluations, Saving
from rlbuffers.training.lightning.charts import Charts, StepBar
from rlbuffers.training.lightning.loggers import log_config
from rlbuffers.training.lightning.module import OffPolicy, RanksStrategy
from rlbuffers.training.lightning.options import strategy_of, trainer_options
from rlbuffers.training.ranks import Ranks
from rlbuffers.training.run import Run


def train(config: DictConfig, folder: str | Path) -> dict[str, Any]:
    """Trains in `folder`, and returns what `result.json` holds.

    If `config.resume` is set, it continues from the folder's checkpoints. With "auto", it refuses
    other settings of how that run learns.
    """
    with contextlib.ExitStack() as stack:
        with setting_up(MisconfigurationException):
            job = _Job(config, Path(folder).resolve(), stack)
        result = job.fit()
    if result is None:
        raise UsageError("The trainer's limits, such as trainer.max_time, allow no step.")
    if job.run.ranks.rank == 0:
        can_film = find_spec(job.run.config.env.id).entry_point is not None
        ending.after_training(result, Path(folder).resolve(), saved=job.saves, can_film=can_film)
    return result


class _Job:
    """A `Run` in its locked folder, with the `Trainer` that drives it."""

    def __init__(self, given: DictConfig, folder: Path, stack: contextlib.ExitStack) -> None:
        config = checked_config(resolved(given))
        if config.eval.video:
            raise UsageError("eval.video records a saved policy. Use it with evaluate=RUN.")
        if config.eval.record:
            raise UsageError("eval.record saves a policy's episodes. Use it with evaluate=RUN.")
        apply_process_settings(config, stack)
        options = trainer_options(config, folder, stack)
        ranks, device = _placement(config, options)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        self._experiment = None
        if ranks.rank == 0:
            stack.enter_context(run_folder.locked(folder))
            self._experiment = Experiment(config, given, folder)
        self.run = run = Run(config, folder, device, stack, ranks)

        self.saves = saves = options.pop("enable_checkpointing", True)
        self._saving = Saving(run, saves, slurm.requeue_signal(options.get("plugins")))
        self._evaluations = Evaluations(run, self._saving)
        callbacks = [_Start(run, folder, self._experiment), CheckIndices(), Charts(run)]
        callbacks += [self._evaluations, self._saving]
        callbacks += [StepBar(run)] if options.get("enable_progress_bar", True) else []
        callbacks += options.pop("callbacks", [])
        self._trainer = Trainer(**options, strategy=strategy_of(config), callbacks=callbacks)

    def fit(self) -> dict[str, Any] | None:
        """The run loads before Lightning's loggers open their files, so a refusal leaves none."""
        try:
            if isinstance(strategy := self._trainer.strategy, RanksStrategy):
                strategy.on_connected = self._connect_and_load
            else:
                self._load()
            self._trainer.fit(OffPolicy(self.run))
        except BaseException as error:
            with contextlib.suppress(Exception):
                check()  # a fault that is still recorded would be blamed on the next run
            _raise_with_cause(error, self.run)
        return self._evaluations.result

    def _connect_and_load(self) -> None:
        self.run.ranks.connect(self.run.config.rank_timeout)
        self._load()

    def _load(self) -> None:
        stays_ended = self._experiment is not None and self._experiment.stays_ended
        self.run.stays_ended = self.run.ranks.all_gather(stays_ended)[0]
        if model := self.run.load():
            self._saving.callback_states = model.get("callbacks", {})


def _placement(config: RunConfig, options: dict[str, Any]) -> tuple[Ranks, torch.device]:
    """Rank and device decide the seeds and the buffer, so a first, empty trainer finds them."""
    placement = {k: v for k, v in options.items() if k in ("accelerator", "devices", "num_nodes")}
    probe = Trainer(
        **placement, strategy=strategy_of(config), logger=False, enable_checkpointing=False
    )
    return Ranks(probe.global_rank, probe.world_size), probe.strategy.root_device


def _raise_with_cause(error: BaseException, run: Run) -> NoReturn:
    """Failures that a traceback would not explain become a `RunFailed`."""
    step, text = f"At step {run.progress.env_steps:,}", str(error).strip()
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        first_line = text.partition("\n")[0]
        raise RunFailed(f"{step}, memory ran out: {first_line}") from None
    if full := _full_disk(error):
        if isinstance(error, RunFailed):
            raise error from None
        raise RunFailed(f"{step}, a file cannot be written: {full}.") from None
    if isinstance(error, BrokenPromise):
        remedy = "Its replays may have been wrong. Remove steady = True."
        raise RunFailed(f"{step}, {text}\n{remedy}") from None
    if isinstance(error, MisconfigurationException):
        raise RunFailed(f"{step}: {text}") from None
    if (non_finite := run.collector.non_finite) and isinstance(error, RunFailed):
        error.args = (f"{error} {non_finite}",)
    elif non_finite and isinstance(error, Exception):
        error.add_note(non_finite)
    raise error


def _full_disk(error: BaseException | None) -> OSError | None:
    """Finds a full disk among the causes, since Lightning's loggers wrap it in their errors."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return error
    return _full_disk(error.__cause__ or error.__context__) if error else None


class _Start(Callback):
    """Writes and logs the config of a run that has been accepted. Only rank 0 has an experiment."""

    def __init__(self, run: Run, folder: Path, experiment: Experiment | None) -> None:
        self._run = run
        self._folder = folder
        self._experiment = experiment

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        run, folder = self._run, self._folder
        if self._experiment is None:
            return
        self._experiment.record(run.progress.env_steps, will_train=not run.finished)
        for logger in trainer.loggers:
            log_config(logger, resolved(run_folder.read_config(folder)), folder)
        if not run.finished:
            for name in (run_folder.RESULT, run_folder.STOPPED):
                (folder / name).unlink(missing_ok=True)
        device = run.buffer.device
        graphs = device.type == "cuda" and will_capture(run.config, run.agent, device)
        how = f"{run.buffer.storage} storage" + (", CUDA graphs" if graphs else "")
        print(f"Training on {device} ({how}) in {folder}", flush=True)
        _tell_of_no_updates(run)


def _tell_of_no_updates(run: Run) -> None:
    config, ranks = run.config, run.ranks.size
    # The updates for a vector step run during the next, except with actors.
    width = 1 if config.actors.count else config.env.num_envs * ranks
    last = config.total_steps if config.actors.count else (config.total_steps - 1) // width * width
    if config.replay_ratio and not config.offline and not updates_by(config, last, ranks):
        print(
            f"Warning: this run can make no update, so it learns nothing. Updates come with "
            f"environment steps, replay_ratio={config.replay_ratio:g} for each one after "
            f"learning_starts={config.learning_starts:,}, and none is due within "
            f"total_steps={config.total_steps:,}. Raise total_steps.",
            file=sys.stderr,
        )
