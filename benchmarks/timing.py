"""Timing and printing, for all benchmarks."""

import os
import platform
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch


class Time(NamedTuple):
    """Microseconds: the median, and the distance between the quartiles."""

    median: float
    spread: float

    def __str__(self) -> str:
        return f"{self.median:,.0f} ±{self.spread / 2:,.0f}"


def measure(call: Callable[[], Any], seconds: float = 0.2) -> Time:
    """Times single calls, each until the GPU has finished it."""
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    for _ in range(3):
        call()
    wait()
    times: list[float] = []
    while len(times) < 7 or sum(times) < seconds * 1e6:
        start = time.perf_counter()
        call()
        wait()
        times.append(1e6 * (time.perf_counter() - start))
    low, median, high = statistics.quantiles(times)
    return Time(median, high - low)


def captured(call: Callable[[], Any]) -> Callable[[], Any]:
    """`call` as a CUDA graph. Calling the result replays it, and returns its outputs."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = call()

    def replay() -> Any:
        graph.replay()
        return outputs

    return replay


def ratio(slow: Time, fast: Time) -> str:
    return f"{slow.median / fast.median:.1f}×"  # noqa: RUF001


def print_table(title: str, rows: Sequence[dict[str, Any]]) -> None:
    names = list(dict.fromkeys(name for row in rows for name in row))
    print(f"\n{title}\n\n| {' | '.join(names)} |\n|{'---|' * len(names)}")
    for row in rows:
        print(f"| {' | '.join(str(row.get(name, '')) for name in names)} |", flush=True)


def print_machine() -> None:
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    print(gpu, f"{os.cpu_count()} cores", platform.python_version(), torch.__version__, sep=", ")


def memory_bytes(kind: str = "VmRSS") -> int:
    """Resident memory now, or with "VmHWM", at its peak."""
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith(kind))
