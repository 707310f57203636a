"""Whole runs of `train.py`: their speed against Stable-Baselines3, and what they learn."""

import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import hydra
import numpy as np
from omegaconf import DictConfig
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from benchmarks import sb3_agents
from benchmarks.harness.processes import forbid_fallbacks, isolated
from benchmarks.harness.timing import Figure
from rlbuffers.report.curves import Curve, binned
from rlbuffers.training import train

Stretches = tuple[dict[str, Any], dict[str, list[float]]]  # a run's result, and values by chart

_QUIET = ["trainer.enable_progress_bar=false"]
_NO_EVALUATIONS = ["eval.every=null", "eval.final_episodes=1", "eval.max_episode_steps=100"]

# Each line adds its overrides to those above it.
_ABLATION = {
    "eager, host storage, torch's layers": "buffer.storage=host capture=false overlap=false "
    "overlap_add=false buffer.compress=false network/conv=torch",
    "+ the pinned kernel": "buffer.storage=pinned",
    "+ capture": "capture=true",
    "+ our convolution": "network/conv=cudnn",
    "+ overlap with the environments": "overlap=true",
    "+ compressed frames": "buffer.compress=true",
    "+ add during the emulators' step": "overlap_add=true",
}


def against_sb3(experiment: str, device: str, steps: int, turns: int) -> Iterator[dict[str, Any]]:
    """Steps a second while learning. SB3 gets the better of one thread and all."""
    overrides = [f"experiment={experiment}", f"trainer.accelerator={device}"]
    config = composed(overrides)
    ours, theirs = list[float](), {1: [], os.cpu_count(): []} if device == "cpu" else {1: []}
    for _ in range(turns):
        ours += speeds(overrides, steps)["charts/SPS"]
        for threads, found in theirs.items():
            found += isolated(sb3_agents.steps_per_second, config, threads, 4.0)
    figures = {"SB3": max(map(Figure.of, theirs.values())), "ours": Figure.of(ours)}
    yield {"kind": "training", "name": experiment, "device": device, "figures": figures}


def compiled_against_not(experiment: str, device: str, steps: int) -> Iterator[dict[str, Any]]:
    """Steps a second while learning, and the seconds of compiling at a first and a second start.

    The runs are given `compile=true`, since the default does not compile such short ones.
    """
    overrides = [f"experiment={experiment}", f"trainer.accelerator={device}"]
    found: dict[str, list[float]] = {"true": [], "false": []}
    seconds = []
    with (
        tempfile.TemporaryDirectory() as empty_cache,
        mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=empty_cache),
    ):
        for setting in ("true", "false", "true"):
            result, charts = isolated(_strict_stretches, [*overrides, f"compile={setting}"], steps)
            found[setting] += charts["charts/SPS"]
            if setting == "true":
                seconds.append(result["compile_seconds"])
            speed, compiling = Figure.of(charts["charts/SPS"]), result["compile_seconds"]
            line = f"compile={setting}: {speed} steps a second, {compiling:.1f} s of compiling"
            print(line, flush=True)
    figures = {"not compiled": Figure.of(found["false"]), "compiled": Figure.of(found["true"])}
    about = {"kind": "compile", "name": experiment, "device": device}
    yield about | {"figures": figures, "first start": seconds[0], "second start": seconds[1]}


def ablation() -> Iterator[dict[str, Any]]:
    settings = {"experiment": "pong_dqn"}
    for name, line in _ABLATION.items():
        settings |= dict(override.split("=") for override in line.split())
        steps = 24_000 if settings["capture"] == "true" else 4_000
        charts = speeds([f"{key}={value}" for key, value in settings.items()], steps)
        figures = {tag.split("/")[1]: Figure.of(values) for tag, values in charts.items()}
        yield {"kind": "ablation", "name": name, "figures": figures}


def start_up() -> Iterator[dict[str, Any]]:
    """Seconds from the command until the training clock starts. A first run warms the caches."""
    command = [sys.executable, str(Path(__file__).parents[1] / "train.py"), "experiment=pong_dqn"]
    command += ["total_steps=32", *_QUIET, *_NO_EVALUATIONS]
    times = []
    for _ in range(2):
        with tempfile.TemporaryDirectory() as folder:
            start = time.time()
            subprocess.run([*command, f"hydra.run.dir={folder}"], check=True)
            first = EventAccumulator(folder).Reload().Tensors("charts/SPS")[0]
            times.append(first.wall_time - first.step / first.tensor_proto.float_val[0] - start)
    yield {"kind": "start-up", "name": "pong_dqn", "seconds": times[-1]}


def learning(
    experiment: str,
    seeds: Sequence[int],
    *overrides: str,
    goal: float | None = None,
    seconds: float | None = None,
    name: str | None = None,
) -> Iterator[dict[str, Any]]:
    """`result.json`, and the mean return of the training episodes in each part of the run.

    With a `goal`, also the seconds of training until an evaluation first reached it. Those leave
    out the compiling of the update, and so do the `seconds` after which a run ends.
    """
    progress = f"{{_target_:benchmarks.harness.progress.Progress,seconds:{seconds or 'null'}}}"
    overrides += (f"trainer.callbacks=[{progress}]", "trainer.enable_checkpointing=false")
    for seed in seeds:
        start = time.perf_counter()
        result, charts = isolated(_run, [f"experiment={experiment}", f"seed={seed}", *overrides])
        steps, returns = np.array(charts["charts/episodic_return"]).T
        curve = np.column_stack(binned(Curve(steps, returns), result["env_steps"])).tolist()
        last_quarter = returns[steps > 0.75 * result["env_steps"]].mean()
        extra = {"curve": curve, "last_quarter": last_quarter}
        extra["bytes a step"] = round(charts["buffer/bytes"][-1][1] / charts["buffer/size"][-1][1])
        clock = _training_clock(charts, result["compile_seconds"])
        extra["seconds of training"] = clock[result["env_steps"]]
        extra["other seconds"] = time.perf_counter() - start - extra["seconds of training"]
        if goal is not None:
            times = [clock[step] for step, value in charts["eval/return"] if value >= goal]
            extra["seconds to the goal"] = min(times, default=math.inf)
        extra["evaluations"] = [(step, clock[step], value) for step, value in charts["eval/return"]]
        yield {"kind": "learning", "name": name or experiment, "seed": seed, **result, **extra}


def _training_clock(
    charts: dict[str, list[tuple[int, float]]], compile_seconds: float
) -> dict[int, float]:
    """The seconds at each charted step, without those of evaluations and of compiling.

    An evaluation is booked as `time/other_us` of the stretch that follows it. Compiling comes with
    the first updates.
    """
    evaluated, clock, before = dict(charts["eval/return"]), {0: 0.0}, 0
    for (step, speed), (_, other) in zip(
        charts["charts/SPS"], charts["time/other_us"], strict=True
    ):
        per_step = 1 / speed - (other / 1e6 if before in evaluated else 0)
        clock[step], before = clock[before] + (step - before) * per_step, step
    losses = [points[0][0] for tag, points in charts.items() if tag.startswith("losses/")]
    first_update = min(losses, default=math.inf)
    return {step: t - compile_seconds * (step >= first_update) for step, t in clock.items()}


def speeds(overrides: list[str], steps: int) -> dict[str, list[float]]:
    """The speed and the phases in eight stretches of learning, after those that set it up."""
    return isolated(_stretches, overrides, steps)[1]


def _strict_stretches(overrides: list[str], steps: int) -> Stretches:
    forbid_fallbacks()
    return _stretches(overrides, steps)


def _stretches(overrides: list[str], steps: int) -> Stretches:
    config = composed(overrides)
    stretch = steps // 8 // config.env.num_envs * config.env.num_envs
    first = (config.learning_starts // stretch + 2) * stretch
    length = [f"total_steps={first + 8 * stretch}", f"log_every={stretch}"]
    result, charts = _run([*overrides, *length, *_NO_EVALUATIONS])
    return result, {
        tag: [value for step, value in points if step > first]
        for tag, points in charts.items()
        if tag == "charts/SPS" or tag.startswith("time/")
    }


def _run(overrides: list[str]) -> tuple[dict[str, Any], dict[str, list[tuple[int, float]]]]:
    with tempfile.TemporaryDirectory() as folder:
        result = train(composed(overrides), folder)
        events = EventAccumulator(folder, size_guidance={"tensors": 0}).Reload()
        return result, {
            tag: [(event.step, event.tensor_proto.float_val[0]) for event in events.Tensors(tag)]
            for tag in events.Tags()["tensors"]
            if not tag.startswith("_hparams_")
        }


def composed(overrides: list[str]) -> DictConfig:
    with hydra.initialize_config_module("rlbuffers.configs", version_base="1.3"):
        return hydra.compose("config", [*_QUIET, *overrides])
