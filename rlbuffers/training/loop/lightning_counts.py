"""Sets the counters that Lightning keeps for itself. A test notices when either moves."""

from lightning.pytorch import Trainer


def count_step(trainer: Trainer) -> None:
    """Advances `global_step`, which Lightning does only for steps of its own optimiser wrappers."""
    progress = trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
    progress.increment_ready()
    progress.increment_completed()


def set_logged_step(trainer: Trainer, step: int) -> None:
    """The x of what callbacks log. If this name moves, they log against the count of stretches."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = step  # noqa: SLF001
