"""The callback that evaluates the agent during a run and at its end."""

import contextlib
import itertools
import platform
import random
from collections.abc import Callable, Iterator
from importlib import metadata
from statistics import fmean
from typing import Any

import numpy as np
import torch
from gymnasium.vector import VectorEnv
from lightning.pytorch import Callback, Trainer

from rlbuffers.envs.rollout import Rollout, seed_for
from rlbuffers.envs.vector import ForScoring
from rlbuffers.ops import BadIndexError, check
from rlbuffers.training.checkpoints.saving import Saving
from rlbuffers.training.config.envs import opened
from rlbuffers.training.config.schema import RunConfig
from rlbuffers.training.errors import RunFailed, UsageError
from rlbuffers.training.loop.evaluator import Evaluator
from rlbuffers.training.loop.module import OffPolicy
from rlbuffers.training.parts import build_agent
from rlbuffers.training.report import log_metrics

# Keeps the seeds of the two kinds of evaluation apart.
_PERIODIC, FINAL = 0, 1
_REHEARSED_STEPS = 16
_PACKAGES = (
    "rlbuffers",
    "torch",
    "numpy",
    "gymnasium",
    "lightning",
    "ale-py",
    "mujoco",
    "minigrid",
    "gymnasium-robotics",
    "brax",
    "jax",
    "mujoco-mjx",
    "playground",
)


class Evaluations(Callback):
    """Evaluates periodically. At the end it saves, evaluates afresh, and reports the result.

    Only rank 0 has an evaluator. The other ranks receive its returns.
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
        self._result: dict[str, Any] | None = None

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        run, config = self._run, self._run.config.eval
        if run.crossed(config.every) and not run.finished:
            returns = self._evaluate(trainer, config.episodes, _PERIODIC)
            run.progress.eval_return = None if returns is None else fmean(returns)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        if self._run.is_last_epoch():  # so that the callbacks that come next can monitor it
            self._conclude(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        if self._result is None:  # a callback has asked for the stop at an epoch's end
            self._conclude(trainer)
        self._run.ranks.leave()

    def _conclude(self, trainer: Trainer) -> None:
        run, progress = self._run, self._run.progress
        has_trained = progress.env_steps > self._first_step
        seconds = run.update_seconds() if has_trained else progress.seconds
        self._saving.save(trainer)
        self._saving.note_how_it_ended()
        returns = self._evaluate(trainer, self._final_episodes, FINAL)
        self._saving.restore_signal_handlers()
        if returns is None:
            self._saving.exit_for(run.ranks.all_gather(run.stop_signal)[0])
        self._result = {
            "env_steps": progress.env_steps,
            "updates": progress.updates,
            "seconds": seconds,
            "steps_per_second": progress.env_steps / seconds if seconds else 0.0,
            "eval_return": fmean(returns),
            "eval_returns": returns,
            **self._success("eval_success"),
            "device": device_name(run.buffer.device),
            "versions": versions(),
        }
        self._report(self._result)

    def _evaluate(self, trainer: Trainer, episodes: int, kind: int) -> list[float] | None:
        """None where a signal cuts it short."""
        run, steps = self._run, self._run.progress.env_steps
        seed = seed_for(run.config.seed, steps, kind, 0)
        returns = run.ranks.all_gather(self._play(episodes, seed))[0]
        if returns is None:
            return None
        mean = fmean(returns)
        if steps > self._charted_step:
            log_metrics(trainer, {"eval/return": mean, **self._success("eval/success")}, steps)
            self._charted_step = steps
        trainer.callback_metrics.setdefault("eval/return", torch.tensor(mean))
        self._saving.save_if_best(trainer, mean)
        return returns

    def _success(self, name: str) -> dict[str, float]:
        rate = self._evaluator.success_rate if self._evaluator else None
        return {} if rate is None else {name: rate}

    def _play(self, episodes: int, seed: int) -> list[float] | None:
        run = self._run
        if self._evaluator is None:
            return None

        def stop_on_signal(_: Any) -> None:
            if run.stop_signal:
                raise InterruptedError

        try:
            return self._evaluator.returns(episodes, seed, stop_on_signal)
        except Exception as error:
            if run.stop_signal:  # the signal may have ended an environment's process
                return None
            if isinstance(error, RunFailed | BadIndexError):
                raise
            steps, name = run.progress.env_steps, run.config.env.id
            raise RunFailed(f"Evaluating on {name} crashed at step {steps:,}: {error!r}") from error


class _Rehearsed(Exception):
    """Ends a rehearsal in the middle of its episode."""


def rehearse(config: RunConfig, eval_envs: VectorEnv, device: torch.device) -> None:
    """Plays the first steps of an evaluation, so that one that cannot work fails before training.

    It has an agent and an environment of its own, and restores the global generators, so the run
    is as it would be without it. Only a simulator, which is slow to make, is the run's own: each
    evaluation resets it with a seed.
    """
    steps = itertools.count()

    def stop_in_time(rollout: Rollout) -> None:
        if not np.isfinite(rollout.returns).all():
            raise ValueError("a reward is not finite")
        if next(steps) == min(_REHEARSED_STEPS, config.eval.max_episode_steps - 1):
            raise _Rehearsed

    with _generators_restored(device), contextlib.ExitStack() as stack:
        envs = eval_envs
        if not isinstance(envs, ForScoring):
            envs = stack.enter_context(opened(config.env, 1, config.eval.env))
        agent, _ = build_agent(
            config, envs.single_observation_space, envs.single_action_space, device
        )
        try:
            with contextlib.suppress(_Rehearsed):
                Evaluator(agent, envs, device, False, config.eval).returns(1, 0, stop_in_time)
            check()
        except (RunFailed, BadIndexError):  # these name their cause already
            raise
        except Exception as error:
            raise UsageError(
                f"A trial evaluation on {config.env.id} failed, so nothing was trained: {error!r}. "
                f"Evaluations use eval.env, and the agent's act with explore=False. "
                f"HYDRA_FULL_ERROR=1 shows the traceback."
            ) from error


@contextlib.contextmanager
def _generators_restored(device: torch.device) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def device_name(device: torch.device) -> str:
    return f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else "cpu"


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found
