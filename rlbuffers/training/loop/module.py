"""The LightningModule, which drives a `Collector`.

Lightning's loop takes longer than a captured update. So one `training_step` is a stretch of many
vector steps, up to the next chart, evaluation or checkpoint, and callbacks run between stretches.
An epoch ends with each evaluation, since Lightning's callbacks then look at what they monitor.
"""

import itertools
import math
from collections.abc import Iterator
from time import perf_counter
from typing import Any

from gymnasium import Space
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import Timer

from rlbuffers.agents import Agent
from rlbuffers.envs.rollout import seed_for
from rlbuffers.graphs.optimizers import make_plain
from rlbuffers.ops import BadIndexError, check
from rlbuffers.replay.buffer import ReplayBuffer
from rlbuffers.replay.samplers import beta_of
from rlbuffers.training.config.schema import RunConfig
from rlbuffers.training.errors import RunFailed
from rlbuffers.training.loop.collector import Collector, Progress, Stretch
from rlbuffers.training.loop.learner import Learner
from rlbuffers.training.loop.lightning_counts import count_step, set_logged_step
from rlbuffers.training.ranks import Ranks, RanksStrategy, average_gradients, broadcast_weights


class OffPolicy(LightningModule):
    def __init__(
        self,
        config: RunConfig,
        agent: Agent,
        buffer: ReplayBuffer,
        learner: Learner,
        collector: Collector,
        ranks: Ranks,
        spaces: tuple[Space, Space],
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.config, self.agent, self.buffer, self.ranks = config, agent, buffer, ranks
        self.spaces, self.progress = spaces, Progress()
        self.learner, self.collector = learner, collector
        self.stays_ended = False  # a callback has ended it, and it is only started again
        self.stop_signal, self._epoch_is_over = 0, False
        self._initial_beta = beta_of(buffer.sampler)
        self._started = perf_counter()

    @property
    def finished(self) -> bool:
        return self.stays_ended or self.progress.has_finished(self.config)

    def was_stopped_by_callback(self) -> bool:
        """But not by `trainer.max_time`, which limits the process and not the run."""
        timers = [c for c in self.trainer.callbacks if isinstance(c, Timer)]  # type: ignore[attr-defined]
        timed_out = any((timer.time_remaining() or 0) < 0 for timer in timers)
        return self.stays_ended or (self.trainer.should_stop and not timed_out)

    def crossed(self, interval: int | None) -> bool:
        """Whether the latest stretch passed a multiple of `interval` steps."""
        steps = self.progress.env_steps
        return interval is not None and steps // interval > self.stretch.first_step // interval

    def update_seconds(self) -> float:
        """Brings the training time up to date, and returns it."""
        self.progress.seconds = perf_counter() - self._started
        return self.progress.seconds

    def is_last_epoch(self) -> bool:
        """At an epoch's end: whether the run ends too, by its own limits or by Lightning's."""
        trainer = self.trainer
        out_of_steps = 0 <= trainer.max_steps <= trainer.global_step
        return self.finished or trainer.should_stop or out_of_steps or not self._epoch_is_over

    def configure_optimizers(self) -> Any:
        return self.agent.optimizers() or None  # for callbacks to read; the agent steps them itself

    def train_dataloader(self) -> Iterator[int]:
        return itertools.count()

    def setup(self, stage: str) -> None:
        if isinstance(self.trainer.strategy, RanksStrategy):
            broadcast_weights(self.agent)
            average_gradients(self.agent.optimizers())

    def on_train_start(self) -> None:
        for optimizer in self.agent.optimizers():  # a checkpoint of 0.1.0 may say "capturable"
            make_plain(optimizer)
        steps = self.progress.env_steps
        self.collector.start(seed_for(self.config.seed, self.ranks.rank, steps), steps)
        set_logged_step(self.trainer, steps)
        self._started = perf_counter() - self.progress.seconds

    def on_train_epoch_start(self) -> None:
        self._epoch_is_over = False

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> int | None:
        return -1 if self.finished or self._epoch_is_over else None

    def on_train_epoch_end(self) -> None:
        if self.is_last_epoch():
            self.trainer.fit_loop.max_epochs = self.current_epoch + 1

    def training_step(self, batch: Any, batch_idx: int) -> None:
        config, progress = self.config, self.progress
        self.stretch = Stretch(progress.env_steps)
        intervals = (config.log_every, config.eval.every, config.checkpoint.every_steps)
        end = min(config.total_steps, *((progress.env_steps // n + 1) * n for n in intervals if n))
        try:
            while progress.env_steps < end and not self._must_stop_now():
                self._anneal_beta()
                self.collector.step(progress, self.stretch)
        except Exception:
            if not self.stop_signal or self.ranks.size > 1:  # the signal may have ended a worker
                self._check_health()
                raise
        self.collector.flush(self.stretch)
        self._check_health()
        self._epoch_is_over = config.eval.every is None or self.crossed(config.eval.every)
        count_step(self.trainer)
        set_logged_step(self.trainer, progress.env_steps - 1)  # Lightning adds one
        self.update_seconds()

    def _anneal_beta(self) -> None:
        """In steps of a hundredth of the run, since each change is a transfer to the GPU."""
        first, final = self._initial_beta, self.config.final_beta
        if first is not None and final is not None:
            percent = 100 * self.progress.env_steps // self.config.total_steps
            if (beta := first + (final - first) * percent / 100) != self.buffer.sampler.beta:
                self.buffer.sampler.beta = beta

    def _must_stop_now(self) -> bool:
        """Ranks must take equal numbers of steps, so they stop only between stretches."""
        return self.ranks.size == 1 and bool(self.stop_signal or self.stretch.dead_end)

    def _check_health(self) -> None:
        """A bad loss is often the cause of whatever else went wrong, so it is looked for first."""
        start = perf_counter()
        self.stretch.losses = self.learner.mean_losses()
        self.stretch.seconds["wait"] += perf_counter() - start
        losses = self.stretch.losses.items()
        if bad := [f"{name} is {value}" for name, value in losses if not math.isfinite(value)]:
            raise RunFailed(
                f"At step {self.progress.env_steps:,}, {', '.join(bad)}. All was finite at step "
                f"{self.stretch.first_step:,}, and no checkpoint was written since."
            ) from None
        try:
            check()
        except BadIndexError:
            raise
        except ValueError as error:  # of a step or a draw that the GPU has refused
            raise RunFailed(f"By step {self.progress.env_steps:,}: {error}") from None
