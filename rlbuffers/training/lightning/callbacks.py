"""The callbacks that save a run, stop it on a signal, and evaluate it."""

import contextlib
import functools
import math
import platform
import signal
import sys
import threading
from importlib import metadata
from statistics import fmean
from types import FrameType
from typing import Any, NoReturn

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, Timer

from rlbuffers.training.checkpoints import run_folder
from rlbuffers.training.errors import RunFailed
from rlbuffers.training.lightning import loggers, slurm
from rlbuffers.training.run import Run

_PACKAGES = (
    *("rlbuffers", "torch", "numpy", "gymnasium", "lightning", "ale-py", "mujoco", "minigrid"),
    *("dm-control", "shimmy"),
    *("gymnasium-robotics", "brax", "jax", "mujoco-mjx", "playground"),
)


class Saving(Checkpoint):
    """Saves when that is due, and when the run is told to stop.

    With `enabled` false it writes nothing, but still heeds signals.
    """

    def __init__(self, run: Run, enabled: bool, requeue_signal: int | None) -> None:
        self.callback_states: dict[str, Any] = {}  # from the checkpoint that the run resumed from
        self._run = run
        self._enabled = enabled
        self._requeue_signal = requeue_signal
        self._previous_handlers: dict[int, Any] = {}

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        run = self._run
        self._saved_step = run.progress.env_steps
        self._saved_seconds = run.progress.seconds
        best = run.checkpoints.best() if run.ranks.rank == 0 else None
        self._best = run.ranks.all_gather(best[0] if best else -math.inf)[0]

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        # Only now has each callback had its setup, in which a ModelCheckpoint finds its folder.
        # trainer.max_time is what this process may take, so its timer starts afresh.
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if callback.state_key in self.callback_states and not isinstance(callback, Timer):
                callback.load_state_dict(self.callback_states[callback.state_key])

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if threading.current_thread() is threading.main_thread():
            # This replaces Lightning's handlers, whose checkpoints lack the buffer and the counts.
            for number in filter(None, (signal.SIGTERM, signal.SIGINT, self._requeue_signal)):
                self._previous_handlers[number] = signal.signal(number, self._on_signal)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        run, config = self._run, self._run.config.checkpoint
        period = 60 * (config.every_minutes or math.inf)
        overdue = run.update_seconds() // period > self._saved_seconds // period
        news = run.ranks.all_gather((run.stop_signal, overdue, run.interval.failure))
        signals, overdues, failures = zip(*news, strict=True)
        if any(failures):
            self._save_and_fail(trainer, next(filter(None, failures)))
        if max(signals) or overdues[0] or run.crossed(config.every_steps):
            self.save(trainer)
        if max(signals):
            self.exit_for(max(signals))

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        self.restore_signal_handlers()

    def restore_signal_handlers(self) -> None:
        while self._previous_handlers:
            signal.signal(*self._previous_handlers.popitem())

    def save(self, trainer: Trainer) -> None:
        if self._run.progress.env_steps > self._saved_step:
            self._write(trainer)
            self._saved_step = self._run.progress.env_steps
            self._saved_seconds = self._run.update_seconds()

    def save_if_best(self, trainer: Trainer, eval_return: float) -> None:
        if eval_return > self._best:
            self._write(trainer, best=eval_return)
            self._best = eval_return

    def exit_for(self, number: int) -> NoReturn:
        self._run.ranks.leave()
        if self._run.ranks.rank == 0:
            steps, advice = self._run.progress.env_steps, self._how_to_continue()
            print(f"\n{signal.Signals(number).name} at step {steps:,}.{advice}", file=sys.stderr)
            if number == self._requeue_signal:
                slurm.requeue()
        raise SystemExit(128 + number)

    def _write(self, trainer: Trainer, best: float | None = None) -> None:
        if not self._enabled:
            return
        for logger in trainer.loggers if trainer.is_global_zero else []:
            loggers.flush(logger)  # the charts must reach as far as the checkpoint
        self._run.save(best, functools.partial(trainer.save_checkpoint, weights_only=False))

    def _save_and_fail(self, trainer: Trainer, cause: str) -> NoReturn:
        try:
            self.save(trainer)
        except Exception as error:  # a lack of room can stop the save too
            raise RunFailed(f"{cause} Saving failed too: {error}") from None
        self._run.ranks.leave()
        raise RunFailed(cause + self._how_to_continue())

    def _how_to_continue(self) -> str:
        return f" Continue with resume={self._run.checkpoints.path.parent}" if self._enabled else ""

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self._run.stop_signal == number == signal.SIGINT:
            raise SystemExit(128 + number)  # a second Ctrl-C does not wait for the save
        self._run.stop_signal = number


class Evaluations(Callback):
    """Evaluates periodically. At the end it saves, evaluates afresh, and writes the `result`."""

    def __init__(self, run: Run, saving: Saving) -> None:
        self.result: dict[str, Any] | None = None
        self._run = run
        self._saving = saving

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._first_step = self._charted_step = self._run.progress.env_steps

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        run = self._run
        if run.crossed(run.config.eval.every) and not run.finished:
            returns = self._evaluate(trainer, final=False)
            run.progress.eval_return = None if returns is None else fmean(returns)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        if pl_module.is_last_epoch():  # so that the callbacks that come next can monitor it
            self._conclude(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        if self.result is None:  # a callback has asked for the stop at an epoch's end
            self._conclude(trainer, pl_module)
        self._run.ranks.leave()

    def _conclude(self, trainer: Trainer, module: Any) -> None:
        run, progress = self._run, self._run.progress
        folder = run.checkpoints.path.parent
        has_trained = progress.env_steps > self._first_step
        seconds = run.update_seconds() if has_trained else progress.seconds
        self._saving.save(trainer)
        if run.ranks.rank == 0 and module.was_stopped_by_callback():
            (folder / run_folder.STOPPED).touch()
        returns = self._evaluate(trainer, final=True)
        self._saving.restore_signal_handlers()
        if returns is None:
            self._saving.exit_for(run.ranks.all_gather(run.stop_signal)[0])
        self.result = {
            "env_steps": progress.env_steps,
            "updates": progress.updates,
            "seconds": seconds,
            "compile_seconds": run.learner.compile_seconds,
            "steps_per_second": progress.env_steps / seconds if seconds else 0.0,
            "eval_return": fmean(returns),
            "eval_returns": returns,
            **self._success("eval_success"),
            **({"data_checksums": run.data.checksums} if run.data.checksums else {}),
            "device": _device_name(run.buffer.device),
            "versions": _versions(),
            "stopped_by_callback": module.was_stopped_by_callback(),
        }
        if run.ranks.rank == 0:
            run_folder.write_result(folder, self.result)

    def _evaluate(self, trainer: Trainer, final: bool) -> list[float] | None:
        """Returns None if a signal cuts the evaluation short."""
        if (returns := self._run.evaluate(final)) is None:
            return None
        mean, steps = fmean(returns), self._run.progress.env_steps
        if steps > self._charted_step:
            charts = {"eval/return": mean, **self._success("eval/success")}
            loggers.log_metrics(trainer, charts, steps)
            self._charted_step = steps
        trainer.callback_metrics.setdefault("eval/return", torch.tensor(mean))
        self._saving.save_if_best(trainer, mean)
        return returns

    def _success(self, name: str) -> dict[str, float]:
        rate = self._run.evaluator.success_rate if self._run.evaluator else None
        return {} if rate is None else {name: rate}


def _device_name(device: torch.device) -> str:
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "cpu"


def _versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found
