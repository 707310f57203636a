"""Timing and printing, for all benchmarks."""

import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from rlbuffers.ops.torch_internals import cuda_synchronize


class Figure(NamedTuple):
    """A median, and half the distance between the quartiles."""

    median: float
    spread: float

    @classmethod
    def of(cls, values: Iterable[float]) -> "Figure":
        values = list(values)
        low, median, high = statistics.quantiles(
            values * (1 + (len(values) < 2)), method="inclusive"
        )
        return cls(median, (high - low) / 2)

    def __str__(self) -> str:
        return f"{self.median:,.0f} ±{self.spread:,.0f}"


def race(
    calls: Mapping[Any, Callable[[], Any]], seconds: float = 0.12, rounds: int = 4
) -> dict[Any, Figure]:
    """Microseconds for a single call of each, until the GPU has finished it.

    They take turns, so that a slow spell of the machine falls on all of them.
    """
    wait = cuda_synchronize if torch.cuda.is_initialized() else lambda: None
    times: dict[Any, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            call()
            wait()
            end, count = time.perf_counter() + seconds / rounds, 0
            while count < 2 or time.perf_counter() < end:
                start = time.perf_counter()
                call()
                wait()
                times[name].append(1e6 * (time.perf_counter() - start))
                count += 1
    return {name: Figure.of(values) for name, values in times.items()}


def steps_per_second(
    trainers: Mapping[str, Callable[[int], int]], seconds: float = 0.3, turns: int = 5
) -> dict[str, Figure]:
    """Each is asked for some steps, and returns how many it took. A first turn sizes the others."""
    speeds: dict[str, list[float]] = {name: [] for name in trainers}
    for _ in range(1 + turns):
        for name, train in trainers.items():
            steps = round(speeds[name][-1] * seconds) if speeds[name] else 16
            start = time.perf_counter()
            speeds[name].append(train(max(steps, 4)) / (time.perf_counter() - start))
    return {name: Figure.of(values[1:]) for name, values in speeds.items()}


def captured(call: Callable[[], Any]) -> Callable[[], Any]:
    """`call` as a CUDA graph. Calling the result replays it, and returns its outputs."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = call()

    def replay(_: Any = call) -> Any:  # a graph does not keep its inputs alive, but `call` does
        graph.replay()
        return outputs

    return replay


def table(rows: Sequence[Mapping[str, Any]]) -> str:
    names = list(dict.fromkeys(name for row in rows for name in row))
    lines = [names, *([str(row.get(name, "")) for name in names] for row in rows)]
    head, *body = (f"| {' | '.join(line)} |" for line in lines)
    return "\n".join([head, f"|{'---|' * len(names)}", *body])


def print_table(title: str, rows: Sequence[Mapping[str, Any]]) -> None:
    print(f"\n{title}\n\n{table(rows)}", flush=True)


def machine() -> str:
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    versions = f"Python {platform.python_version()}, torch {torch.__version__}"
    return f"{gpu}, {os.cpu_count()} cores, {versions}"


def memory_bytes(kind: str = "VmRSS") -> int:
    """Resident memory now, or with "VmHWM", at its peak."""
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith(kind))
