"""What happens between stretches of training: charts, evaluations and the progress bar."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.loggers import TensorBoardLogger
from tensorboard.compat.proto.event_pb2 import Event, SessionLog

from rlbuffers.adapters._rollout import seed_for
from rlbuffers.ops import BadIndexError
from rlbuffers.training.errors import RunFailed
from rlbuffers.training.evaluation import Evaluator
from rlbuffers.training.module import OffPolicy
from rlbuffers.training.saving import Saving

# Keeps the seeds of the two kinds of evaluation apart.
_ALONG_THE_WAY, FINAL = 0, 1


def chart(trainer: Trainer, values: dict[str, float], env_steps: int) -> None:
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
            chart(trainer, values, step)
        steps, seconds = run.progress.env_steps - stretch.first_step, run.tick() - self._seconds
        self._seconds += seconds
        if not steps:
            return
        times = {**stretch.seconds, "other": seconds - sum(stretch.seconds.values())}
        values = {"charts/SPS": steps / seconds}
        values |= {f"time/{phase}_us": 1e6 * spent / steps for phase, spent in times.items()}
        values |= {f"losses/{name}": value for name, value in stretch.losses.items()}
        values |= {f"buffer/{name}": float(value) for name, value in run.buffer.stats().items()}
        if hasattr(run.buffer.sampler, "beta"):
            values["buffer/beta"] = run.buffer.sampler.beta
        chart(trainer, values, run.progress.env_steps)


class Evaluations(Callback):
    """Evaluates along the way. At the end it saves, evaluates afresh, and makes the `result`.

    Rank 0 plays, and tells the others.
    """

    def __init__(
        self,
        run: OffPolicy,
        evaluator: Evaluator | None,
        final_episodes: int,
        saving: Saving,
        report: Callable[[dict[str, Any]], None],
    ) -> None:
        self._run, self._evaluator, self._final_episodes = run, evaluator, final_episodes
        self._saving, self._report = saving, report

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._first_step = self._charted_step = self._run.progress.env_steps

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        run, config = self._run, self._run.config.eval
        if run.crossed(config.every) and not run.finished:
            run.progress.eval_return = self._evaluate(trainer, config.episodes, _ALONG_THE_WAY)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        run, progress = self._run, self._run.progress
        seconds = run.tick() if progress.env_steps > self._first_step else progress.seconds
        self._saving.save(trainer)
        eval_return = self._evaluate(trainer, self._final_episodes, FINAL)
        self._saving.release_signals()
        if eval_return is None:
            self._saving.exit_for(run.ranks.gather(run.stop_signal)[0])
        result = {
            "env_steps": progress.env_steps,
            "updates": progress.updates,
            "seconds": seconds,
            "steps_per_second": progress.env_steps / seconds if seconds else 0.0,
            "eval_return": eval_return,
        }
        self._report(result)
        run.ranks.leave()

    def _evaluate(self, trainer: Trainer, episodes: int, kind: int) -> float | None:
        """None where a signal cuts it short."""
        run, steps = self._run, self._run.progress.env_steps
        seed = seed_for(run.config.seed, steps, kind, 0)
        mean = run.ranks.gather(self._play(episodes, seed))[0]
        if mean is None:
            return None
        if steps > self._charted_step:
            chart(trainer, {"eval/return": mean}, steps)
            self._charted_step = steps
        self._saving.save_if_best(trainer, mean)
        return mean

    def _play(self, episodes: int, seed: int) -> float | None:
        run = self._run
        if self._evaluator is None:
            return None

        def heed_signals(_: Any) -> None:
            if run.stop_signal:
                raise InterruptedError

        try:
            return self._evaluator.mean_return(episodes, seed, heed_signals)
        except Exception as error:
            if run.stop_signal:  # it may also have ended a worker
                return None
            if isinstance(error, RunFailed | BadIndexError):
                raise
            steps, name = run.progress.env_steps, run.config.env.id
            raise RunFailed(f"Evaluating on {name} crashed at step {steps:,}: {error!r}") from error


class StepBar(TQDMProgressBar):
    """Counts environment steps, and shows the latest returns."""

    def __init__(self, run: OffPolicy) -> None:
        super().__init__()
        self._run, self._shown = run, dict[str, str]()

    def on_train_epoch_start(self, trainer: Trainer, *_: Any) -> None:
        bar = self.train_progress_bar
        bar.reset(self._run.config.total_steps)
        bar.initial = bar.last_print_n = bar.n = self._run.progress.env_steps
        bar.unit, bar.mininterval = " steps", 0.2
        bar.set_description(self._run.config.env.id.rpartition(":")[2])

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
