"""This checkout against an earlier release: python -m benchmarks.against_release RELEASE

RELEASE is a git revision, or a folder that holds its source. Each side runs in a process of its
own, with one thread. They take many short turns on one core, and a ratio is the median over
neighbouring turns, since a machine's speed drifts. The command fails if a call is slower by more
than both 10% and 3 µs.
"""

import argparse
import itertools
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

# Nothing above imports rlbuffers, since each worker must find its own copy.

ROOT = Path(__file__).parents[1]
ROUNDS = 100
ROUND_SECONDS = 0.003


class Case(NamedTuple):
    name: str
    obs_shape: tuple[int, ...]
    stack: int
    rings: int
    rows: int
    batches: tuple[int, ...]


CASES = [
    Case("HalfCheetah", (17,), stack=1, rings=1, rows=1_000_000, batches=(256, 32768)),
    Case("HalfCheetah", (17,), stack=1, rings=4096, rows=1_000_000, batches=(256, 32768)),
    Case("Atari", (4, 84, 84), stack=4, rings=32, rows=50_000, batches=(32, 256)),
]

_calls: dict[str, Callable[[], Any]] = {}  # of this worker


def _use_source(folder: Path) -> None:
    torch.set_num_threads(1)
    sys.path.insert(0, str(folder))
    import rlbuffers

    if Path(rlbuffers.__file__).resolve().parents[1] != folder.resolve():
        raise RuntimeError(f"{folder} does not hold the source of rlbuffers.")


def _filled(case: Case, storage: str, prioritized: bool) -> tuple[Any, tuple[Any, ...]]:
    """A buffer whose rings have all wrapped, after episodes of many lengths; and one more step."""
    from rlbuffers import Field, Prioritized, ReplayBuffer

    dtype = "uint8" if case.stack > 1 else "float32"
    buffer = ReplayBuffer(
        case.rows,
        {"obs": Field(case.obs_shape, dtype, stack=case.stack), "action": Field((6,), "float32")},
        num_envs=case.rings,
        n_step=3,
        sampler=Prioritized() if prioritized else None,
        device="cpu" if storage == "host" else "cuda",
        storage=storage,
        seed=0,
    )

    def steps(count: int) -> tuple[Any, ...]:
        obs, flags = np.ones((count, *case.obs_shape), dtype), np.zeros(count, bool)
        action, reward = np.ones((count, 6), np.float32), np.ones(count, np.float32)
        return obs, action, reward, obs, flags, flags

    random, ring_rows = np.random.default_rng(0), case.rows // case.rings
    longest = steps(min(1000, ring_rows - case.stack))
    for env in range(case.rings):
        written = 0
        while written <= ring_rows:
            length = int(random.integers(len(longest[0]) // 4, len(longest[0])))
            buffer.add_episode(*(part[:length] for part in longest), env=env)
            written += length + case.stack
    return buffer, steps(case.rings)


def _captured(call: Callable[[], Any]) -> Callable[[], None]:
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


def _prepare(case: Case, storage: str) -> list[str]:
    """Makes this worker's calls, and returns their names."""
    _calls.clear()
    uniform, step = _filled(case, storage, prioritized=False)
    prioritized, _ = _filled(case, storage, prioritized=True)
    errors = torch.rand(case.batches[0], device=prioritized.device)

    def draw_and_update() -> None:
        prioritized.update_priorities(prioritized.sample(len(errors)).key, errors)

    draws = {f"sample({size})": lambda size=size: uniform.sample(size) for size in case.batches}
    draws[f"priorities, batch {len(errors)}"] = draw_and_update
    _calls.update(draws)
    if storage != "host":
        _calls.update({f"{name}, captured": _captured(call) for name, call in draws.items()})
    _calls["add"] = lambda: uniform.add(*step)
    _calls["add, prioritized"] = lambda: prioritized.add(*step)
    for call in _calls.values():
        call()
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    return list(_calls)


def _time(name: str) -> float:
    """The median microseconds of a call, until the GPU has finished it."""
    on_gpu = torch.cuda.is_initialized()
    wait = torch.cuda.current_stream().synchronize if on_gpu else lambda: None
    call, times, end = _calls[name], [], time.perf_counter() + ROUND_SECONDS
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        wait()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times)


def compare(release: Path, storages: list[str]) -> Iterator[dict[str, str]]:
    spawn = multiprocessing.get_context("spawn")
    for storage in storages:
        with (
            ProcessPoolExecutor(1, spawn, _use_source, (release,)) as before,
            ProcessPoolExecutor(1, spawn, _use_source, (ROOT,)) as now,
        ):
            for case in CASES:
                prepared = [side.submit(_prepare, case, storage) for side in (before, now)]
                names, _ = (future.result() for future in prepared)
                for name in names:
                    times: dict[Any, list[float]] = {before: [], now: []}
                    for _, side in itertools.product(range(ROUNDS), times):
                        times[side].append(side.submit(_time, name).result())
                    old = statistics.median(times[before])
                    new = old * statistics.median(np.divide(times[now], times[before]))
                    yield {
                        "storage": storage,
                        "rows": f"{case.name}, {case.rings:,} ring{'s' * (case.rings > 1)}",
                        "call": name,
                        "release, µs": f"{old:,.1f}",
                        "now, µs": f"{new:,.1f}",
                        "ratio": f"{new / old:.2f}",
                        "verdict": "slower" if new > max(1.1 * old, old + 3) else "holds",
                    }


def main() -> None:
    from benchmarks.harness.timing import machine, print_table

    possible = ["host", *(["pinned", "device"] if torch.cuda.is_available() else [])]
    parser = argparse.ArgumentParser("python -m benchmarks.against_release", description=__doc__)
    parser.add_argument("release", help="a git revision, or a folder")
    parser.add_argument("--storage", nargs="+", choices=possible, default=possible)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        release = Path(arguments.release).resolve()
        if not (release / "rlbuffers").is_dir():
            archive = subprocess.run(
                ["git", "archive", arguments.release], cwd=ROOT, capture_output=True
            )
            if archive.returncode:
                parser.error(f"{arguments.release} is neither a git revision nor a source folder.")
            subprocess.run(["tar", "-x", "-C", scratch], input=archive.stdout, check=True)
            release = Path(scratch)
        rows = list(compare(release, arguments.storage))
    print_table(machine(), rows)
    sys.exit(any(row["verdict"] != "holds" for row in rows))


if __name__ == "__main__":
    main()
