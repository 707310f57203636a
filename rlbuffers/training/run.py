"""`Run`: the state of one training run, which can advance, save and load. It needs no Lightning."""

import contextlib
import dataclasses
import math
import sys
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any

import torch
from gymnasium.vector import VectorEnv

from rlbuffers.envs.collector import Collector, Interval
from rlbuffers.envs.rollout import is_ale, seed_for
from rlbuffers.graphs.captured import should_compile
from rlbuffers.graphs.optimizers import make_plain
from rlbuffers.ops import BadIndexError, check
from rlbuffers.replay.buffer import reseed
from rlbuffers.replay.resuming import resume
from rlbuffers.replay.samplers import beta_of
from rlbuffers.replay.snapshot import Mismatch
from rlbuffers.training import actors, goals
from rlbuffers.training.build import (
    build_agent,
    build_buffer,
    check_environments,
    in_steppable_form,
    seed_everything,
    will_capture,
)
from rlbuffers.training.checkpoints import state
from rlbuffers.training.checkpoints.folder import (
    MODEL,
    CheckpointFolder,
    buffer_file,
    model_of,
    read_model,
)
from rlbuffers.training.checkpoints.run_folder import RESULT
from rlbuffers.training.collect import local_collector
from rlbuffers.training.config.envs import opened
from rlbuffers.training.config.schema import RunConfig
from rlbuffers.training.demonstrations import load_demonstrations, require_unchanged
from rlbuffers.training.errors import RunFailed, UsageError
from rlbuffers.training.evaluation import Evaluator, evaluation_seed, final_episodes, rehearse
from rlbuffers.training.given_data import GivenData
from rlbuffers.training.learner import Learner, updates_by
from rlbuffers.training.offline import OfflineLoop
from rlbuffers.training.ranks import Ranks
from rlbuffers.training.returns import ReturnFeed

if TYPE_CHECKING:
    from rlbuffers.training.actors.pool import ActorPool


class Run:
    """Builds the parts of one rank's run, which `stack` closes. Only `save` writes to `folder`.

    Call `load` and `start`, and then `advance` until it has `finished`. With several ranks, all
    make the same calls.
    """

    collector: "Collector | ActorPool | OfflineLoop"

    def __init__(
        self,
        config: RunConfig,
        folder: Path,
        device: torch.device,
        stack: contextlib.ExitStack,
        ranks: Ranks | None = None,
    ) -> None:
        self.config = config
        self.ranks = ranks = ranks or Ranks(0, 1)
        self._stack = stack
        self.checkpoints = CheckpointFolder(folder)
        self.progress = state.Progress()
        self.stays_ended = False  # a callback has ended the run, and it is only started again
        self.stop_signal = 0  # set by a signal's handler, to cut short `advance` and `evaluate`

        if config.actors.count:
            actors.check_config(config, ranks.size)
        # With actors or offline, the learner needs an environment only for its spaces.
        count = 1 if config.actors.count or config.offline else config.env.num_envs
        envs = stack.enter_context(opened(config.env, count))
        envs, on_device = in_steppable_form(config, envs, device)
        on_device = on_device and not config.offline
        self._spaces = envs.single_observation_space, envs.single_action_space

        seed_everything(seed_for(config.seed, ranks.rank))
        self.agent, normalizer = build_agent(config, *self._spaces, device)
        state.require_savable(self.agent)
        if config.init_from and ranks.rank == 0 and not self.checkpoints.newest_first("step"):
            state.start_from(self.agent, model_of(config.init_from))  # the other ranks get these

        seed = seed_for(config.seed, ranks.rank, 0, 0, 0)
        relabel = goals.relabelling(config, device, stack)
        self.buffer = build_buffer(config, self.agent, envs, device, seed, on_device, relabel)
        stack.callback(self.buffer.close)
        capture = will_capture(config, self.agent, device)
        if config.compile is True and not self.agent.capturable:
            raise UsageError(f"compile=true needs {type(self.agent).__name__}.capturable = True.")
        updates = updates_by(config, config.total_steps, ranks.size)
        setting = device.type == "cuda" if config.compile == "gpu" else config.compile
        compile = should_compile(setting, device, updates)
        self.learner = Learner(
            self.agent, self.buffer, config.batch_size, capture, goals.on_host(relabel), compile
        )

        self._return_feed = ReturnFeed.of(
            self.agent, self.buffer, capture=capture, over_ranks=ranks.size > 1, robust=on_device
        )
        self.data = GivenData(config, ranks, self.buffer, self.agent, normalizer, self._return_feed)
        parts = config, self.agent, self.buffer, self.learner, normalizer, self._return_feed
        if config.offline:
            self.collector = OfflineLoop(self.agent, self.learner)
        elif config.actors.count:
            self.collector = actors.open_pool(*parts, stack)
        else:
            self.collector = local_collector(*parts, envs, ranks=ranks.size, on_device=on_device)
        self._capture = capture
        self.evaluator: Evaluator | None = None  # only rank 0 evaluates
        if ranks.rank == 0:
            self._prepare_evaluations(envs)
        else:
            check_environments(config, envs, None)

        self._initial_beta = beta_of(self.buffer.sampler)
        self._first_settings = state.optimizer_settings(self.agent)
        self._random_states: list[Any] = []  # of all ranks, as of the latest `save`
        self._demonstration_states: list[Any] = []  # likewise
        self._started = perf_counter()

    @property
    def finished(self) -> bool:
        return self.stays_ended or self.progress.has_finished(self.config)

    def start(self) -> None:
        """Begins new episodes, and starts the clock."""
        for optimizer in self.agent.optimizers():  # a checkpoint of 0.1.0 may say "capturable"
            make_plain(optimizer)
        steps = self.progress.env_steps
        if demonstrations := self.learner.demonstrations:
            reseed(demonstrations.buffer, seed_for(self.config.seed, self.ranks.rank, steps, 0, 1))
        self.collector.start(seed_for(self.config.seed, self.ranks.rank, steps), steps)
        self._started = perf_counter() - self.progress.seconds

    def advance(self) -> None:
        """Collects and learns until a chart, an evaluation or a checkpoint is due.

        `interval` then has what there is to chart.
        """
        config, progress = self.config, self.progress
        interval = self.interval = Interval(progress.env_steps)
        periods = (config.log_every, config.eval.every, config.checkpoint.every_steps)
        end = min(config.total_steps, *((progress.env_steps // n + 1) * n for n in periods if n))
        self.learner.guards.clear()  # the caller may have changed anything
        try:
            while interval.env_steps < end and not self._must_stop_now():
                self._anneal_beta()
                self.collector.step(interval)
            goes_on = interval.env_steps < config.total_steps and not self._must_stop_now()
            if config.overlap_add and goes_on:
                self._anneal_beta()
                self.collector.work_ahead(interval)
        except Exception:
            if not self.stop_signal or self.ranks.size > 1:  # the signal may have ended a worker
                self._check_health()
                raise
        finally:
            progress.env_steps = interval.env_steps
            progress.updates += interval.updates
        self.collector.flush(interval)
        self._check_health()
        self.update_seconds()

    def crossed(self, period: int | None) -> bool:
        """Says whether the latest interval passed a multiple of `period` steps."""
        steps = self.progress.env_steps
        return period is not None and steps // period > self.interval.first_step // period

    def update_seconds(self) -> float:
        """Brings the training time up to date, and returns it."""
        self.progress.seconds = perf_counter() - self._started
        return self.progress.seconds

    def evaluate(self, final: bool) -> list[float] | None:
        """Returns the returns of rank 0's episodes, or None if a signal cuts them short."""
        return self.ranks.all_gather(self._play(final))[0]

    def state_dict(self) -> dict[str, Any]:
        """Returns what a checkpoint's model file holds, under the keys of a LightningModule's."""
        return {
            "state_dict": self.agent.state_dict(prefix="agent."),
            "rlbuffers": {
                "progress": dataclasses.asdict(self.progress),
                "optimizers": [optimizer.state_dict() for optimizer in self.agent.optimizers()],
                "first_settings": self._first_settings,
                "random_states": self._random_states,
                "demonstrations": self._demonstration_states,
                "data": self.data.state_dict(),
            },
        }

    def save(
        self, best: float | None = None, write_model: Callable[[Path], None] | None = None
    ) -> None:
        """Writes a checkpoint to resume from, or one without buffers for a `best` return.

        `write_model` is called on every rank, to write a file with `state_dict` and more.
        """
        ranks, folder, steps = self.ranks, self.checkpoints, self.progress.env_steps
        for name, parameter in self.agent.named_parameters():
            if not parameter.isfinite().all():
                raise RunFailed(f"At step {steps:,}, {name} is not finite, so it was not saved.")
        self._random_states = ranks.all_gather(state.random_state(self.buffer.device))
        if demonstrations := self.learner.demonstrations:
            self._demonstration_states = ranks.all_gather(demonstrations.state_dict())
        try:
            if ranks.rank == 0:
                folder.begin()
            if write_model:
                write_model(folder.draft / MODEL)
            elif ranks.rank == 0:
                torch.save(self.state_dict(), folder.draft / MODEL)
            ranks.barrier()
            if best is None:
                self.buffer.save(buffer_file(folder.draft, ranks.rank))
            ranks.barrier()
            if ranks.rank == 0:
                if best is None:
                    folder.finish("step", steps, {"ranks": ranks.size})
                else:
                    folder.finish("best", steps, {"ranks": ranks.size, "eval_return": best})
                folder.prune(self.config.checkpoint.keep)
        except OSError as error:
            folder.clear_leftovers()
            raise RunFailed(
                f"The checkpoint of step {steps:,} cannot be written: {error}. "
                f"Those before it are whole."
            ) from None

    def load(self) -> dict[str, Any] | None:
        """Resumes, if the config asks for that, and returns the model file that it resumed from.

        A run that starts at step 0 takes its `prefill` instead. A refusal changes no file.
        """
        config, ranks = self.config, self.ranks
        # Ranks that were started separately may each have been given another folder.
        own = self.checkpoints, config.resume is not None
        self.checkpoints, resuming = ranks.all_gather(own)[0]
        if config.demonstrations:
            demonstrations = load_demonstrations(config, self.buffer, ranks, self._spaces)
            self._stack.callback(demonstrations.buffer.close)
            self.learner.demonstrations = demonstrations
        model = self._restore_newest() if resuming else None
        if model is None:
            self.data.start(self._spaces, self.learner.demonstrations)
        elif saved := model["rlbuffers"].get("data"):  # a checkpoint of 0.1.0 has none
            self.data.resume(saved)
        if self._return_feed:
            self._return_feed.add_reached_goal()
        if ranks.rank == 0:
            self.checkpoints.clear_leftovers()
        ranks.barrier()
        return model

    def _prepare_evaluations(self, envs: VectorEnv) -> None:
        """Refuses evaluations that would fail. ALE builds its emulators slowly and in turn, so
        a spare one is tried, and the others wait for the first evaluation."""
        config = self.config
        with contextlib.ExitStack() as spare:
            if is_ale(envs.unwrapped):
                eval_envs = spare.enter_context(opened(config.env, 1, config.eval.env))
            else:
                self.evaluator = self._open_evaluator()
                eval_envs = self.evaluator.envs
            check_environments(config, envs, eval_envs)
            rehearse(config, eval_envs, self.buffer.device)

    def _open_evaluator(self) -> Evaluator:
        config = self.config
        count = min(config.eval.num_envs, max(config.eval.episodes, final_episodes(config)))
        envs = self._stack.enter_context(opened(config.env, count, config.eval.env))
        return Evaluator(self.agent, envs, self.buffer.device, self._capture, config.eval)

    def _anneal_beta(self) -> None:
        """Moves beta in hundredths of the run, since each change is a transfer to the GPU."""
        first, final = self._initial_beta, self.config.final_beta
        if first is not None and final is not None:
            percent = 100 * self.interval.env_steps // self.config.total_steps
            if (beta := first + (final - first) * percent / 100) != self.buffer.sampler.beta:
                self.buffer.sampler.beta = beta

    def _must_stop_now(self) -> bool:
        """Ranks must take equal numbers of steps, so they stop only between intervals."""
        return self.ranks.size == 1 and bool(self.stop_signal or self.interval.failure)

    def _check_health(self) -> None:
        """A bad loss is often the cause of whatever else went wrong, so it is looked for first."""
        interval = self.interval
        interval.start_lap()
        losses = self.learner.mean_losses()
        interval.lap("wait")
        interval.charts |= {f"losses/{name}": value for name, value in losses.items()}
        bad = [f"{name} is {value}" for name, value in losses.items() if not math.isfinite(value)]
        if bad:
            raise RunFailed(
                f"At step {interval.env_steps:,}, {', '.join(bad)}. All was finite at step "
                f"{interval.first_step:,}, and no checkpoint was written since."
            ) from None
        try:
            check()
        except BadIndexError:
            raise
        except ValueError as error:  # of a step or a draw that the GPU has refused
            raise RunFailed(f"By step {interval.env_steps:,}: {error}") from None

    def _play(self, final: bool) -> list[float] | None:
        config, steps = self.config, self.progress.env_steps
        if self.ranks.rank != 0:
            return None

        def stop_on_signal(_: Any) -> None:
            if self.stop_signal:
                raise InterruptedError

        episodes = final_episodes(config) if final else config.eval.episodes
        seed = evaluation_seed(config, steps, final)
        try:
            self.evaluator = self.evaluator or self._open_evaluator()
            return self.evaluator.returns(episodes, seed, stop_on_signal)
        except Exception as error:
            if self.stop_signal:  # the signal may have ended an environment's process
                return None
            if isinstance(error, RunFailed | BadIndexError):
                raise
            raise RunFailed(
                f"Evaluating on {config.env.id} crashed at step {steps:,}: {error!r}"
            ) from error

    def _restore_newest(self) -> dict[str, Any] | None:
        """Takes the newest checkpoint that is whole for every rank, if there is any yet."""
        ranks, folder = self.ranks, self.checkpoints
        candidates = ranks.all_gather(folder.newest_first("step"))[0]
        for position, checkpoint in enumerate(candidates):
            fault = None
            try:
                model = self._restore(checkpoint)
            except UsageError:
                raise
            except Mismatch as error:
                raise UsageError(f"The overrides change the buffer. {error}") from None
            except (ValueError, FileNotFoundError) as error:
                fault = str(error)
            if fault := next(filter(None, ranks.all_gather(fault)), None):
                self._tell(f"Passing over {checkpoint.name}: {fault}")
                continue
            self._tell(f"Resuming from {checkpoint}.")
            for damaged in candidates[:position] if ranks.rank == 0 else []:
                folder.set_aside(damaged)
            return model
        if candidates:
            raise UsageError(f"No checkpoint in {folder.path} is whole. All were left as they are.")
        if (folder.path.parent / RESULT).exists():
            raise UsageError("This run has ended and kept no checkpoint, so it cannot be resumed.")
        self._tell("There is no checkpoint yet, so the run starts at step 0.")
        return None

    def _restore(self, checkpoint: Path) -> dict[str, Any]:
        model = read_model(checkpoint)
        saved, rank = model["rlbuffers"], self.ranks.rank
        demonstrations, states = self.learner.demonstrations, saved.get("demonstrations")
        require_unchanged(states[0] if states else None, demonstrations, self.config.demonstrations)
        state.load_agent(self.agent, model)
        beta = beta_of(self.buffer.sampler)  # the config overrides the snapshot
        random_states = saved["random_states"]
        files = [buffer_file(checkpoint, number) for number in range(len(random_states))]
        if kept := resume(self.buffer, files, rank, self.ranks.size):
            print(kept, file=sys.stderr)
        if beta is not None:
            self.buffer.sampler.beta = beta
        state.load_optimizers(self.agent, saved, self._first_settings)
        if demonstrations:
            demonstrations.load_state_dict(states[rank % len(states)])
        self.progress = state.Progress(**saved["progress"])
        if rank < len(random_states):  # a new rank goes on from its own seed
            state.set_random_state(random_states[rank], self.buffer.device)
        return model

    def _tell(self, message: str) -> None:
        if self.ranks.rank == 0:
            print(message, file=sys.stderr)
