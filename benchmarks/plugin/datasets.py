"""What loading a dataset and `add_from` cost: python -m benchmarks.plugin.datasets

Steps have HalfCheetah's shapes. Loading an HDF5 file is set against h5py reading its arrays whole,
and `add_from` against a copy of as many bytes as the buffer has, both into new memory.
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from benchmarks.harness.timing import machine, print_table
from benchmarks.memory import cost
from rlbuffers import ReplayBuffer

_NAMES = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")


def write(path: Path, steps: int, episode: int) -> None:
    random = np.random.default_rng(0)
    obs = random.standard_normal((steps + 1, 17), np.float32)
    action, reward = random.random((steps, 6), np.float32), random.random(steps, np.float32)
    timeouts = np.arange(steps) % episode == episode - 1
    arrays = (obs[:-1], action, reward, obs[1:], np.zeros(steps, bool), timeouts)
    with h5py.File(path, "w") as file:
        file.update(zip(_NAMES, arrays, strict=True))


def compared(
    name: str, ours: Callable[[], Any], plain: Callable[[], Any], held: int, repeats: int
) -> dict[str, str]:
    ours()
    runs = [(cost(ours), cost(plain)) for _ in range(repeats)]
    seconds, floor = (statistics.median(run[side][0] for run in runs) for side in (0, 1))
    return {
        "": name,
        "seconds": f"{seconds:.3f}",
        "plain": f"{floor:.3f}",
        "ratio": f"{seconds / floor:.1f}",
        "MB beyond the buffer": f"{(max(run[0][1] for run in runs) - held) / 1e6:.0f}",
    }


def measure(path: Path, episode: int, repeats: int) -> list[dict[str, str]]:
    with h5py.File(path) as file:
        columns: list[Any] = [file[name] for name in _NAMES]

        def load() -> ReplayBuffer:
            return ReplayBuffer.from_transitions(*columns, device="cpu")

        def move() -> ReplayBuffer:
            target = ReplayBuffer(source.capacity + 8000, source.fields, num_envs=8, device="cpu")
            if target.add_from(source) != len(columns[0]):
                raise RuntimeError("add_from lost transitions.")
            return target

        source = load()
        as_many = np.ones(held := source.nbytes, np.uint8)
        return [
            compared(f"HDF5, {episode}", load, lambda: [c[:] for c in columns], held, repeats),
            compared(f"add_from, {episode}", move, as_many.copy, held, repeats),
        ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=5)
    arguments, rows = parser.parse_args(), []
    print(machine())
    for episode in (1000, 10):
        with tempfile.TemporaryDirectory() as folder:
            write(path := Path(folder, "steps.hdf5"), arguments.steps, episode)
            rows += measure(path, episode, arguments.repeats)
    print_table("Datasets, by the steps of an episode", rows)


if __name__ == "__main__":
    main()
