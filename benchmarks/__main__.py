"""Runs the benchmark suite, and writes its tables and charts: python -m benchmarks [PART ...]

By default it runs every part that the machine can. A part brings its own peers, and takes less than
8 minutes, or so long for each seed if it learns. The report covers all parts that have run into the
same folder.
"""

import argparse
import json
import os
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # asking for a GPU then leaves a fork usable

import torch

from benchmarks import (
    actors,
    adding,
    drawing,
    encoders,
    recorded_data,
    sampling,
    simulators,
    training,
)
from benchmarks.frames import compression, disk
from benchmarks.harness import charts, report, workloads
from benchmarks.harness.processes import isolated
from benchmarks.harness.timing import machine
from benchmarks.plugin import against_sbx, layers, moving, sb3, single_file, torchrl_adapter, zoo
from rlbuffers.files import replace
from rlbuffers.report.atari_scores import ATARI_5_WEIGHTS

# Each experiment whose learning is measured, with its overrides, seeds and goal.
# `{stop}` ends a run at the goal.
_LEARNING = {
    "learn-ant": ("ant_fasttd3", 3, 3500),
    "learn-cheetah": ("cheetah_fasttd3", 3, 800),
    "learn-pong": ("pong_dqn eval.every=72_000", 5, 19),
    "learn-halfcheetah": ("halfcheetah_sac", 3, None),
    "learn-breakout": ("breakout_dqn", 1, None),
    "learn-btr": ("atari_btr eval.every=320_000 {stop}", 3, 400),
    "learn-humanoid-flashsac": ("humanoid_flashsac eval.every=20_000 {stop}", 3, 9000),
    "learn-halfcheetah-flashsac": ("halfcheetah_flashsac eval.every=10_000 {stop}", 3, 9500),
    "learn-cheetah-flashsac": ("cheetah_flashsac eval.every=512_000 {stop}", 1, 800),
    "learn-cheetah-drqv2": ("cheetah_drqv2 eval.every=24_000 {stop}", 2, 570),
    "learn-cartpole-drqv2": ("cartpole_drqv2 eval.every=12_000 {stop}", 1, 800),
}


def parts(
    rows: int | None, seeds: list[int] | None = None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those for any machine, and those that need a GPU. Each yields records when it is called."""
    anywhere = {name: partial(isolated, sampling.uniform, name, rows) for name in workloads.NAMES}
    anywhere |= {
        "scale": partial(isolated, sampling.scale, rows),
        "priorities": partial(isolated, sampling.prioritized, rows),
        "samplers": partial(isolated, drawing.samplers, rows),
        "epochs": partial(isolated, drawing.epochs, rows),
        "sequences": partial(isolated, drawing.sequences, rows),
        "add": partial(isolated, adding.adding, rows),
        "extend": partial(isolated, actors.extending, rows),
        "torchrl": partial(isolated, torchrl_adapter.extending, rows),
        "actors": actors.uneven,
        "packed-memory": partial(compression.memory, rows),
        "packed-speed": partial(compression.speed, rows),
        "disk": partial(isolated, disk.against_torchrl, rows),
        "disk-large": partial(isolated, disk.beyond_memory),
        "simulator-memory": partial(isolated, simulators.memory),
        "train-cpu": partial(training.against_sb3, "cartpole_dqn", "cpu", 8_000, 2),
        "compile-cpu": partial(training.compiled_against_not, "pendulum_sac", "cpu", 4_000),
        "start-up": training.start_up,
        "sb3-cpu": partial(isolated, sb3.speeds, "cpu"),
        "sb3-zoo-cpu": partial(zoo.speeds, "cpu"),
        "learn-offline": partial(recorded_data.offline, seeds or range(3)),
        "learn-demonstrations": partial(recorded_data.demonstrations, seeds or range(3)),
    }
    return anywhere, {
        "priorities-device": partial(isolated, sampling.prioritized_on_the_gpu, rows),
        "sb3": partial(isolated, sb3.speeds, "cuda"),
        "sb3-zoo": partial(zoo.speeds, "cuda"),
        "learn-sb3": partial(isolated, sb3.sac_learning),
        "single-file": partial(single_file.speeds, "cuda"),
        "sbx": partial(against_sbx.speeds, "cuda"),
        "moving": partial(isolated, moving.moving),
        "eager-layers": partial(isolated, layers.eager_layers),
        "encoders": encoders.encoders,
        "btr-update": partial(encoders.updates, "atari_btr"),
        "drq-update": partial(encoders.updates, "cheetah_drqv2"),
        "train-pong": partial(training.against_sb3, "pong_dqn", "cuda", 32_000, 1),
        "train-sac": partial(training.against_sb3, "halfcheetah_sac", "cuda", 8_000, 1),
        "compile-sac": partial(training.compiled_against_not, "halfcheetah_sac", "cuda", 8_000),
        "compile-flashsac": partial(
            training.compiled_against_not, "humanoid_flashsac", "cuda", 8_000
        ),
        "simulator-speed": partial(isolated, simulators.speeds, rows),
        "ablation": training.ablation,
        **learning_parts(seeds),
    }


def learning_parts(seeds: list[int] | None) -> dict[str, Any]:
    found = {}
    for part, (line, count, goal) in _LEARNING.items():
        experiment, *overrides = line.format(stop=f"stop_at_return={goal}").split()
        chosen = seeds or range(count)
        found[part] = partial(training.learning, experiment, chosen, *overrides, goal=goal)
    for game in ATARI_5_WEIGHTS:
        endless = ("atari_btr", seeds or [0], f"env.id=ALE/{game}-v5", "total_steps=1e9")
        found[f"learn-{game.lower()}"] = partial(
            training.learning, *endless, seconds=300, name=game
        )
    return found


def main() -> None:
    anywhere, with_gpu = parts(None)
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join([*anywhere, *with_gpu, "or report"]))
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"), help="%(default)s")
    parser.add_argument("--rows", type=int, help="of the buffers, for a machine with less memory")
    parser.add_argument("--seed", type=int, action="append", help="in place of a learn part's own")
    arguments = parser.parse_args()
    if arguments.rows is not None and (arguments.rows < 2000 or arguments.rows % workloads.EPISODE):
        parser.error("--rows must be a multiple of 1,000, and at least 2,000.")
    anywhere, with_gpu = parts(arguments.rows, arguments.seed)
    possible = anywhere | (with_gpu if torch.cuda.is_available() else {})
    names = [name for name in arguments.parts or possible if name != "report"]
    for name in names:
        if name not in possible:
            why = "needs a CUDA GPU" if name in with_gpu else "is no part. See --help"
            parser.error(f"{name} {why}.")

    try:
        arguments.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--out must be a folder: {error}")
    where, left_out = isolated(machine), []
    for name in names:
        start = time.perf_counter()
        print(f"Running {name}", flush=True)
        try:
            _save(possible[name](), where, arguments.out / f"{name}.json")
        except MemoryError as error:
            left_out.append(f"Left out: {error}")
            continue
        print(f"{name} took {time.perf_counter() - start:.0f} s", flush=True)

    files = [arguments.out / f"{name}.json" for name in (*anywhere, *with_gpu)]
    records = [r for file in files if file.exists() for r in report.read(file)]
    if not records:
        parser.error(" ".join([f"No part has run into {arguments.out} yet.", *left_out]))
    (arguments.out / "report.md").write_text(text := report.markdown(records), encoding="utf-8")
    charts.draw(records, arguments.out)
    print(f"\n{text}\nThis report and its charts are in {arguments.out}.")
    if left_out:
        raise SystemExit("\n".join(left_out))


def _save(records: Iterable[dict[str, Any]], where: str, path: Path) -> None:
    """As they come, so that an interrupted part keeps the seeds that it has finished."""
    done = []
    for record in records:
        done.append(record | {"machine": where})
        replace(path, lambda file: file.write(json.dumps(done).encode()))


if __name__ == "__main__":
    main()
