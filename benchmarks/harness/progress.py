"""`Progress`: prints a run's curve as it goes, so that a run which is cut off still tells it."""

import math
from statistics import fmean
from typing import Any

from lightning.pytorch import Callback, Trainer

_SECONDS_BETWEEN_LINES = 10


class Progress(Callback):
    """With `seconds`, it ends the run after so long, not counting the compiling of the update."""

    def __init__(self, seconds: float | None = None) -> None:
        self._limit = math.inf if seconds is None else seconds
        self._printed_at = -math.inf
        self._returns: list[float] = []  # of the training episodes since the last line

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        run = module.run
        seconds = run.update_seconds() - run.learner.compile_seconds
        self._returns += [each["charts/episodic_return"] for each in run.interval.episodes.values()]
        trainer.should_stop |= seconds >= self._limit
        if seconds < self._printed_at + _SECONDS_BETWEEN_LINES:
            return
        parts = [f"{seconds:.0f} s", f"step {run.progress.env_steps:,}"]
        if self._returns:
            parts.append(f"training return {fmean(self._returns):,.1f}")
        if run.progress.eval_return is not None:
            parts.append(f"latest evaluation {run.progress.eval_return:,.1f}")
        print(", ".join(parts), flush=True)
        self._printed_at = seconds
        self._returns.clear()
