"""The LightningModule and the strategy that drive a `Run`.

Lightning's loop takes longer than a captured update. So one `training_step` advances the run by an
interval of many vector steps, and callbacks run between intervals. An epoch ends with each
evaluation, since Lightning's callbacks then look at what they monitor.
"""

import itertools
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import Timer
from lightning.pytorch.strategies import DDPStrategy

from rlbuffers.training.checkpoints.state import Progress
from rlbuffers.training.ranks import average_gradients, broadcast_weights
from rlbuffers.training.run import Run


class RanksStrategy(DDPStrategy):
    """Lightning's launcher and process group, without the DDP wrapper.

    An agent calls `backward` itself, and then DDP reduces nothing. `average_gradients` does.
    `on_connected` is called once the ranks have met, and before any logger has opened a file.
    """

    def __init__(self, timeout: timedelta) -> None:
        super().__init__(timeout=timeout)
        self.on_connected: Callable[[], None] = lambda: None

    def setup_environment(self) -> None:
        super().setup_environment()
        self.on_connected()

    def configure_ddp(self) -> None:
        pass


class OffPolicy(LightningModule):
    """Shows the parts of its `run` to callbacks, under the same names."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.run = run
        self.config = run.config
        self.agent = run.agent
        self.buffer = run.buffer
        self.learner = run.learner
        self._epoch_is_over = False

    @property
    def progress(self) -> Progress:
        return self.run.progress

    def was_stopped_by_callback(self) -> bool:
        """`trainer.max_time` does not count, since it limits the process and not the run."""
        timers = [c for c in self.trainer.callbacks if isinstance(c, Timer)]  # type: ignore[attr-defined]
        timed_out = any((timer.time_remaining() or 0) < 0 for timer in timers)
        return self.run.stays_ended or (self.trainer.should_stop and not timed_out)

    def is_last_epoch(self) -> bool:
        """Says at an epoch's end whether the run ends too, by its own limits or by Lightning's."""
        trainer = self.trainer
        out_of_steps = 0 <= trainer.max_steps <= trainer.global_step
        return self.run.finished or trainer.should_stop or out_of_steps or not self._epoch_is_over

    def configure_optimizers(self) -> Any:
        return self.agent.optimizers() or None  # for callbacks to read; the agent steps them itself

    def train_dataloader(self) -> Iterator[int]:
        return itertools.count()

    def setup(self, stage: str) -> None:
        if isinstance(self.trainer.strategy, RanksStrategy):
            broadcast_weights(self.agent)
            average_gradients(self.agent.optimizers())

    def on_train_start(self) -> None:
        self.run.start()
        self._set_logged_step(self.progress.env_steps)

    def on_train_epoch_start(self) -> None:
        self._epoch_is_over = False

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> int | None:
        return -1 if self.run.finished or self._epoch_is_over else None

    def training_step(self, batch: Any, batch_idx: int) -> None:
        self.run.advance()
        every = self.config.eval.every
        self._epoch_is_over = every is None or self.run.crossed(every)
        self._count_step()
        self._set_logged_step(self.progress.env_steps - 1)  # Lightning adds one

    def on_train_epoch_end(self) -> None:
        if self.is_last_epoch():
            self.trainer.fit_loop.max_epochs = self.current_epoch + 1

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["rlbuffers"] = self.run.state_dict()["rlbuffers"]

    # Lightning has no public names for the two counts below.

    def _count_step(self) -> None:
        """Advances `global_step`, which Lightning does only for its own optimiser wrappers."""
        count = self.trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
        count.increment_ready()
        count.increment_completed()

    def _set_logged_step(self, step: int) -> None:
        """Sets the x of what callbacks log."""
        self.trainer.fit_loop.epoch_loop._batches_that_stepped = step  # noqa: SLF001
