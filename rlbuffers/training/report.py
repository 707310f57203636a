"""The callbacks that show how a run is going: its charts and its progress bar."""

from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.compat.proto.event_pb2 import Event, SessionLog

from rlbuffers.replay.samplers import Prioritized
from rlbuffers.training.loop.module import OffPolicy


def log_metrics(trainer: Trainer, values: dict[str, float], env_steps: int) -> None:
    trainer.callback_metrics.update({tag: torch.tensor(value) for tag, value in values.items()})
    for logger in trainer.loggers:
        logger.log_metrics(values, step=env_steps)


class Charts(Callback):
    def __init__(self, run: OffPolicy) -> None:
        self._run = run

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._seconds = self._run.progress.seconds
        for logger in trainer.loggers:
            if isinstance(logger, TensorBoardLogger) and trainer.is_global_zero:
                # TensorBoard drops what a killed run had charted past its last checkpoint.
                step = self._run.progress.env_steps + 1
                restart = Event(session_log=SessionLog(status=SessionLog.START))
                logger.experiment.file_writer.add_event(restart, step)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        run, stretch = self._run, self._run.stretch
        for step, values in stretch.episodes.items():
            log_metrics(trainer, values, step)
        steps = run.progress.env_steps - stretch.first_step
        seconds = run.update_seconds() - self._seconds
        self._seconds += seconds
        if not steps:
            return
        times = {**stretch.seconds, "other": seconds - sum(stretch.seconds.values())}
        values = {"charts/SPS": steps / seconds, **stretch.charts}
        values |= {f"time/{phase}_us": 1e6 * spent / steps for phase, spent in times.items()}
        values |= {f"losses/{name}": value for name, value in stretch.losses.items()}
        values |= {f"buffer/{name}": float(value) for name, value in run.buffer.stats().items()}
        values["buffer/bytes"] = float(run.buffer.nbytes)
        if isinstance(run.buffer.sampler, Prioritized):
            values["buffer/beta"] = run.buffer.sampler.beta
        log_metrics(trainer, values, run.progress.env_steps)
        for logger in trainer.loggers:
            if isinstance(logger, CSVLogger):  # it writes only at steps that divide by 100
                logger.save()


class StepBar(TQDMProgressBar):
    """Counts environment steps, and shows the latest returns."""

    def __init__(self, run: OffPolicy) -> None:
        super().__init__()
        self._run, self._shown = run, dict[str, str]()

    def on_train_start(self, *_: Any) -> None:
        super().on_train_start()
        bar = self.train_progress_bar
        bar.reset(self._run.config.total_steps)
        bar.initial = bar.last_print_n = bar.n = self._run.progress.env_steps
        bar.unit, bar.mininterval = " steps", 0.2
        bar.set_description(self._run.config.env.id.rpartition(":")[2])

    def on_train_epoch_start(self, trainer: Trainer, *_: Any) -> None:
        """One bar, and one clock, serve the whole run."""

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        run, bar = self._run, self.train_progress_bar
        if returns := [each["charts/episodic_return"] for each in run.stretch.episodes.values()]:
            self._shown["return"] = f"{sum(returns) / len(returns):.4g}"
        if run.progress.eval_return is not None:
            self._shown["eval"] = f"{run.progress.eval_return:.4g}"
        bar.set_postfix(self._shown, refresh=False)
        bar.update(min(run.progress.env_steps, run.config.total_steps) - bar.n)

    def get_metrics(self, trainer: Trainer, pl_module: Any) -> dict[str, Any]:
        return dict(self._shown)
