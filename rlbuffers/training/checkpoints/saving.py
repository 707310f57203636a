"""The callback that writes checkpoints, restores one, and saves when the run is told to stop."""

import dataclasses
import math
import random
import signal
import sys
import threading
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint, Timer

from rlbuffers.replay.resuming import resume
from rlbuffers.replay.samplers import beta_of
from rlbuffers.replay.snapshot import Mismatch
from rlbuffers.training.checkpoints import slurm
from rlbuffers.training.checkpoints.folder import (
    MODEL,
    CheckpointFolder,
    buffer_file,
    load_agent,
    read_model,
)
from rlbuffers.training.checkpoints.run_folder import RESULT, STOPPED
from rlbuffers.training.config.loggers import flush
from rlbuffers.training.errors import RunFailed, UsageError
from rlbuffers.training.loop.collector import Progress
from rlbuffers.training.loop.module import OffPolicy


class Saving(Checkpoint):
    """With `enabled` false it writes nothing, but still restores and heeds signals."""

    def __init__(
        self, run: OffPolicy, folder: Path, enabled: bool, requeue_signal: int | None
    ) -> None:
        self._run, self._enabled, self._requeue_signal = run, enabled, requeue_signal
        self._folder = CheckpointFolder(folder)
        self._saved_step, self._saved_seconds, self._best = 0, 0.0, -math.inf
        self._first_settings = _settings(run)
        self._random_states: list[Any] = []
        self._callback_states: dict[str, Any] = {}
        self._previous_handlers: dict[int, Any] = {}

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        run, ranks = self._run, self._run.ranks
        folder, resuming = ranks.all_gather((self._folder, run.config.resume is not None))[0]
        self._folder = folder
        if ranks.rank == 0:
            folder.clear_leftovers()
        if not (resuming and self._restore()) and run.config.prefill:
            from rlbuffers.training.checkpoints.prefill import prefill  # loads Numba

            prefill(run.buffer, run.config.prefill, ranks, run.spaces, run.config.env)
        self._saved_step, self._saved_seconds = run.progress.env_steps, run.progress.seconds
        best = folder.best() if ranks.rank == 0 else None
        self._best = ranks.all_gather(best[0] if best else -math.inf)[0]

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        # Only now has each callback had its setup, in which a ModelCheckpoint finds its folder.
        # trainer.max_time is what this process may take, so its timer starts afresh.
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if callback.state_key in self._callback_states and not isinstance(callback, Timer):
                callback.load_state_dict(self._callback_states[callback.state_key])

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if threading.current_thread() is threading.main_thread():
            # This replaces Lightning's handlers, whose checkpoints lack the buffer and the counts.
            for number in filter(None, (signal.SIGTERM, signal.SIGINT, self._requeue_signal)):
                self._previous_handlers[number] = signal.signal(number, self._on_signal)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        run, config = self._run, self._run.config.checkpoint
        period = 60 * (config.every_minutes or math.inf)
        overdue = run.update_seconds() // period > self._saved_seconds // period
        news = run.ranks.all_gather((run.stop_signal, overdue, run.stretch.dead_end))
        signals, overdues, dead_ends = zip(*news, strict=True)
        if any(dead_ends):
            self._save_and_fail(trainer, next(filter(None, dead_ends)))
        if max(signals) or overdues[0] or run.crossed(config.every_steps):
            self.save(trainer)
        if max(signals):
            self.exit_for(max(signals))

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict) -> None:
        checkpoint["rlbuffers"] = {
            "progress": dataclasses.asdict(self._run.progress),
            "optimizers": [optimizer.state_dict() for optimizer in self._run.agent.optimizers()],
            "first_settings": self._first_settings,
            "random_states": self._random_states,
        }

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        self.restore_signal_handlers()

    def restore_signal_handlers(self) -> None:
        while self._previous_handlers:
            signal.signal(*self._previous_handlers.popitem())

    def save(self, trainer: Trainer) -> None:
        if self._run.progress.env_steps > self._saved_step:
            self._write(trainer, "step", {})
            self._saved_step = self._run.progress.env_steps
            self._saved_seconds = self._run.update_seconds()

    def note_how_it_ended(self) -> None:
        if self._run.ranks.rank == 0 and self._run.was_stopped_by_callback():
            (self._folder.path.parent / STOPPED).touch()

    def save_if_best(self, trainer: Trainer, eval_return: float) -> None:
        if eval_return > self._best:
            self._write(trainer, "best", {"eval_return": eval_return})
            self._best = eval_return

    def exit_for(self, number: int) -> NoReturn:
        self._run.ranks.leave()
        if self._run.ranks.rank == 0:
            steps, advice = self._run.progress.env_steps, self._how_to_continue()
            print(f"\n{signal.Signals(number).name} at step {steps:,}.{advice}", file=sys.stderr)
            if number == self._requeue_signal:
                slurm.requeue()
        raise SystemExit(128 + number)

    def _save_and_fail(self, trainer: Trainer, cause: str) -> NoReturn:
        try:
            self.save(trainer)
        except Exception as error:  # a lack of room can stop the save too
            raise RunFailed(f"{cause} Saving failed too: {error}") from None
        self._run.ranks.leave()
        raise RunFailed(cause + self._how_to_continue())

    def _how_to_continue(self) -> str:
        return f" Continue with resume={self._folder.path.parent}" if self._enabled else ""

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self._run.stop_signal == number == signal.SIGINT:
            raise SystemExit(128 + number)  # a second Ctrl-C does not wait for the save
        self._run.stop_signal = number

    def _write(self, trainer: Trainer, kind: str, metadata: dict[str, Any]) -> None:
        if not self._enabled:
            return
        run, ranks, folder = self._run, self._run.ranks, self._folder
        steps = run.progress.env_steps
        for name, parameter in run.agent.named_parameters():
            if not parameter.isfinite().all():
                raise RunFailed(f"At step {steps:,}, {name} is not finite, so it was not saved.")
        self._random_states = ranks.all_gather(_random_state(run.buffer.device))
        for logger in trainer.loggers:  # the charts must reach as far as the checkpoint
            if ranks.rank == 0:
                flush(logger)
        try:
            if ranks.rank == 0:
                folder.begin()
            trainer.save_checkpoint(folder.draft / MODEL, weights_only=False)
            ranks.barrier()
            if kind == "step":
                run.buffer.save(buffer_file(folder.draft, ranks.rank))
            ranks.barrier()
            if ranks.rank == 0:
                folder.finish(kind, steps, {"ranks": ranks.size, **metadata})
                folder.prune(run.config.checkpoint.keep)
        except OSError as error:
            folder.clear_leftovers()
            raise RunFailed(
                f"The checkpoint of step {steps:,} cannot be written: {error}. "
                f"Those before it are whole."
            ) from None

    def _restore(self) -> bool:
        """Takes the newest checkpoint that is whole for every rank. False if there is none yet."""
        ranks = self._run.ranks
        candidates = ranks.all_gather(self._folder.newest_first("step"))[0]
        for position, folder in enumerate(candidates):
            try:
                self._load(folder)
                fault = None
            except UsageError:
                raise
            except Mismatch as error:
                raise UsageError(f"The overrides change the buffer. {error}") from None
            except (ValueError, FileNotFoundError) as error:
                fault = str(error)
            faults = [found for found in ranks.all_gather(fault) if found]
            if ranks.rank == 0:
                message = (
                    f"Passing over {folder.name}: {faults[0]}"
                    if faults
                    else f"Resuming from {folder}."
                )
                print(message, file=sys.stderr)
            if not faults:
                for damaged in candidates[:position] if ranks.rank == 0 else []:
                    self._folder.set_aside(damaged)
                return True
        if candidates:
            raise UsageError(
                f"No checkpoint in {self._folder.path} is whole. All were left as they are."
            )
        if (self._folder.path.parent / RESULT).exists():
            raise UsageError("This run has ended and kept no checkpoint, so it cannot be resumed.")
        if ranks.rank == 0:
            print("There is no checkpoint yet, so the run starts at step 0.", file=sys.stderr)
        return False

    def _load(self, folder: Path) -> None:
        run, model = self._run, read_model(folder)
        saved = model["rlbuffers"]
        load_agent(run.agent, model)
        beta = beta_of(run.buffer.sampler)  # the config overrides the snapshot
        rank, random_states = run.ranks.rank, saved["random_states"]
        files = [buffer_file(folder, number) for number in range(len(random_states))]
        if kept := resume(run.buffer, files, rank, run.ranks.size):
            print(kept, file=sys.stderr)
        if beta is not None:
            run.buffer.sampler.beta = beta

        if len(saved["optimizers"]) != len(self._first_settings):
            raise UsageError("The agent now has another number of optimisers than the saved one.")
        for optimizer, state, saved_settings, settings in zip(
            run.agent.optimizers(),
            saved["optimizers"],
            saved["first_settings"],
            self._first_settings,
            strict=True,
        ):
            _load_optimizer(optimizer, state, saved_settings, settings)
        self._callback_states = model.get("callbacks", {})
        run.progress = Progress(**saved["progress"])
        if rank < len(random_states):  # a new rank goes on from its own seed
            _set_random_state(random_states[rank], run.buffer.device)


def _load_optimizer(optimizer: Any, state: Any, saved_settings: Any, settings: Any) -> None:
    """The settings are each group's before any step: in the saved run, and in this one."""
    fresh_groups = [dict(group) for group in optimizer.param_groups]
    optimizer.load_state_dict(state)
    for group, fresh, old, new in zip(
        optimizer.param_groups, fresh_groups, saved_settings, settings, strict=True
    ):
        # A schedule's values come back, but not over a setting that has been overridden since.
        group.update({key: value for key, value in new.items() if value != old.get(key)})
        # The agent may hold a tensor, such as a learning rate, that it changes in place.
        for key, value in fresh.items():
            if torch.is_tensor(value):
                value.copy_(group[key])
                group[key] = value


def _settings(run: OffPolicy) -> list[list[dict[str, Any]]]:
    return [
        [
            {key: value for key, value in group.items() if isinstance(value, int | float | tuple)}
            for group in optimizer.param_groups
        ]
        for optimizer in run.agent.optimizers()
    ]


def _random_state(device: torch.device) -> dict[str, Any]:
    """In types that `torch.load` accepts without running code."""
    algorithm, keys, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (algorithm, np.asarray(keys).tolist(), *rest),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
    }


def _set_random_state(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if device.type == "cuda" and state["cuda"] is not None:
        torch.cuda.set_rng_state(state["cuda"], device)
