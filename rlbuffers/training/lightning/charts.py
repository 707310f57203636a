"""The callbacks that show how a run is going: its charts and its progress bar."""

from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from tensorboard.compat.proto.event_pb2 import Event, SessionLog

from rlbuffers.replay.samplers import Prioritized
from rlbuffers.training.lightning.loggers import log_metrics
from rlbuffers.training.run import Run


class Charts(Callback):
    def __init__(self, run: Run) -> None:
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
        run, interval = self._run, self._run.interval
        for step, values in interval.episodes.items():
            log_metrics(trainer, values, step)
        steps = run.progress.env_steps - interval.first_step
        seconds = run.update_seconds() - self._seconds
        self._seconds += seconds
        if not steps:
            return
        times = {**interval.seconds, "other": seconds - sum(interval.seconds.values())}
        values = {"charts/SPS": steps / seconds, **interval.charts}
        values |= {f"time/{phase}_us": 1e6 * spent / steps for phase, spent in times.items()}
        values |= {f"buffer/{name}": float(value) for name, value in run.buffer.stats().items()}
        values["buffer/bytes"] = float(run.buffer.nbytes)
        if isinstance(run.buffer.sampler, Prioritized):
            values["buffer/beta"] = run.buffer.sampler.beta
        log_metrics(trainer, values, run.progress.env_steps)
        for logger in trainer.loggers:
            if isinstance(logger, CSVLogger):  # it writes only at steps that divide by 100
                logger.save()


class StepBar(TQDMProgressBar):
    """Counts the run's steps, and shows the latest returns."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self._run = run
        self._shown: dict[str, str] = {}

    def on_train_start(self, *_: Any) -> None:
        super().on_train_start()
        bar = self.train_progress_bar
        bar.reset(self._run.config.total_steps)
        bar.initial = bar.last_print_n = bar.n = self._run.progress.env_steps
        bar.unit = " updates" if self._run.config.offline else " steps"
        bar.mininterval = 0.2
        self._describe(is_compiling=False)
        self._run.learner.on_compiling = self._describe

    def _describe(self, is_compiling: bool) -> None:
        task = self._run.config.env.id.rpartition(":")[2]
        self.train_progress_bar.set_description(f"{task}, compiling" if is_compiling else task)

    def on_train_epoch_start(self, trainer: Trainer, *_: Any) -> None:
        """One bar, and one clock, serve the whole run."""

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        run, bar = self._run, self.train_progress_bar
        if returns := [each["charts/episodic_return"] for each in run.interval.episodes.values()]:
            self._shown["return"] = f"{sum(returns) / len(returns):.4g}"
        if run.progress.eval_return is not None:
            self._shown["eval"] = f"{run.progress.eval_return:.4g}"
        bar.set_postfix(self._shown, refresh=False)
        bar.update(min(run.progress.env_steps, run.config.total_steps) - bar.n)

    def get_metrics(self, trainer: Trainer, pl_module: Any) -> dict[str, Any]:
        return dict(self._shown)
