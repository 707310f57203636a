"""Runs the benchmark suite, and writes its tables and charts: python -m benchmarks [PART ...]

By default it runs every part that the machine can. A part takes less than 8 minutes, and brings its
own peers. The report covers all parts that have run into the same folder.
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

from benchmarks import actors, adding, drawing, encoders, sampling, simulators, training
from benchmarks.frames import compression, disk
from benchmarks.harness import charts, report, workloads
from benchmarks.harness.processes import isolated
from benchmarks.harness.timing import machine
from benchmarks.plugin import against_sbx, layers, moving, sb3, single_file
from rlbuffers.files import replace

_BTR_STEPS = ("total_steps=3e6", "eval.every=320_000", "stop_at_return=400")
# For each experiment: its seeds, the steps between its evaluations, and the return to reach.
_CONTROL = {
    "humanoid_flashsac": (3, 20_000, 9000),
    "halfcheetah_flashsac": (3, 10_000, 9500),
    "cheetah_flashsac": (1, 512_000, 800),
    "cheetah_drqv2": (2, 24_000, 570),
    "cartpole_drqv2": (1, 12_000, 800),
}


def parts(rows: int | None) -> tuple[dict[str, Any], dict[str, Any]]:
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
        "actors": actors.uneven,
        "packed-memory": partial(compression.memory, rows),
        "packed-speed": partial(compression.speed, rows),
        "disk": partial(isolated, disk.against_torchrl, rows),
        "disk-large": partial(isolated, disk.beyond_memory),
        "simulator-memory": partial(isolated, simulators.memory),
        "train-cpu": partial(training.against_sb3, "cartpole_dqn", "cpu", 8_000, 2),
        "compile-cpu": partial(training.compiled_against_not, "pendulum_sac", "cpu", 4_000),
        "sb3-cpu": partial(isolated, sb3.speeds, "cpu"),
    }
    return anywhere, {
        "sb3": partial(isolated, sb3.speeds, "cuda"),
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
        "learn-ant": partial(training.learning, "ant_fasttd3", range(3), goal=3500),
        "learn-cheetah": partial(training.learning, "cheetah_fasttd3", range(3), goal=800),
        "ablation": training.ablation,
        "start-up": training.start_up,
        "learn-pong": partial(
            training.learning, "pong_dqn", range(5), "eval.every=72_000", goal=19
        ),
        "learn-halfcheetah": partial(training.learning, "halfcheetah_sac", range(3)),
        "learn-btr": partial(training.learning, "atari_btr", range(3), *_BTR_STEPS, goal=400),
        **{
            f"learn-{name.replace('_', '-')}": partial(
                training.learning, name, range(seeds), f"eval.every={every}", goal=goal
            )
            for name, (seeds, every, goal) in _CONTROL.items()
        },
        "learn-breakout": partial(training.learning, "breakout_dqn", range(1)),
    }


def main() -> None:
    anywhere, with_gpu = parts(None)
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join([*anywhere, *with_gpu, "or report"]))
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"), help="%(default)s")
    parser.add_argument("--rows", type=int, help="of the buffers, for a machine with less memory")
    arguments = parser.parse_args()
    if arguments.rows is not None and (arguments.rows < 2000 or arguments.rows % workloads.EPISODE):
        parser.error("--rows must be a multiple of 1,000, and at least 2,000.")
    possible = parts(arguments.rows)[0] | (with_gpu if torch.cuda.is_available() else {})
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
