"""Microseconds from `sample` until the batch is on the device: python -m benchmarks.sampling

With --prioritized, each call draws by priority from a million rows, and updates the priorities
from errors that are on the device. Every buffer is full, and its batches are checked first.
"""

import argparse
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from benchmarks import peers, workloads
from benchmarks.peers import Mode
from benchmarks.timing import Time, captured, measure, print_machine, print_table, ratio
from benchmarks.workloads import Workload
from rlbuffers import Prioritized

ON_DEVICE = "TorchRL, device"


def ours(
    load: Workload, rows: int, device: torch.device, errors: Tensor | None = None, *, storage: str
) -> dict[str, Mode]:
    sampler = None if errors is None else Prioritized(alpha=0.6, beta=0.4)
    buffer = load.filled(rows, device=device, storage=storage, sampler=sampler)

    def sample(size: int) -> tuple[Tensor, ...]:
        batch = buffer.sample(size)
        if errors is not None:
            buffer.update_priorities(batch.key, errors)
        return batch.obs, batch.action, batch.reward, batch.next_obs

    return {"eager": sample}


def compare(load: Workload, rows: int, device: torch.device, prioritized: bool) -> list[dict]:
    on_gpu = device.type == "cuda"
    makers: dict[str, Callable[..., dict[str, Mode]]] = {
        "cpprb": peers.cpprb,
        "TorchRL": peers.torchrl,
    }
    storages = ["pinned"] if on_gpu else ["host"]
    sizes, extra = load.batches, []
    if prioritized:
        sizes = sizes[:1]
        extra = [torch.rand(sizes[0], device=device) + 0.1]
    else:
        makers["SB3"] = peers.sb3
        storages += ["device", "host"] if on_gpu else []
    host_peers = list(makers)
    if "device" in storages:
        makers[ON_DEVICE] = functools.partial(peers.torchrl, home=device)
    makers |= {name: functools.partial(ours, storage=name) for name in storages}
    with ThreadPoolExecutor(len(makers)) as pool:  # filling is mostly page faults
        filling = {
            name: pool.submit(make, load, rows, device, *extra) for name, make in makers.items()
        }
    contenders = {name: job.result() for name, job in filling.items() if job.result()}

    table = []
    for size in sizes:
        times: dict[str, Time] = {}
        for name, modes in contenders.items():
            calls = [functools.partial(mode, size) for mode in modes.values()]
            times[name] = _fastest(name, calls, load, device)
            if name in ("pinned", "device"):
                times[f"{name}, captured"] = _fastest(name, [captured(calls[0])], load, device)
        row: dict[str, Any] = {"rows": load.name, "batch": size, **times}
        best = min(times[name] for name in host_peers if name in times)
        for storage in storages[:2]:
            peer = times[ON_DEVICE] if storage == "device" else best
            mine = [times[name] for name in (storage, f"{storage}, captured") if name in times]
            row[f"{storage}: gain"] = ", ".join(ratio(peer, time) for time in mine)
        if on_gpu and not prioritized:
            row["plain copy"] = _plain_copy(load.bus_bytes(size), device)
        table.append(row)
    return table


def _fastest(name: str, calls: list[Any], load: Workload, device: torch.device) -> Time:
    for call in calls:
        load.verify(name, device, *call())
    return min(map(measure, calls))


def _plain_copy(nbytes: int, device: torch.device) -> Time:
    source = torch.ones(nbytes, dtype=torch.uint8, pin_memory=True)
    target = torch.empty_like(source, device=device)
    return measure(captured(lambda: target.copy_(source, non_blocking=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of {workloads.NAMES}; by default all")
    parser.add_argument("--prioritized", action="store_true")
    parser.add_argument("--rows", type=int, help="a multiple of 1,000, for a smaller machine")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    print_machine()
    names = arguments.workloads or workloads.NAMES[: 2 if arguments.prioritized else None]
    for load in map(workloads.workload, names):
        rows = arguments.rows or (1_000_000 if arguments.prioritized else load.rows)
        table = compare(load, rows, torch.device(arguments.device), arguments.prioritized)
        print_table(f"{rows:,} rows to {arguments.device}; gains are eager, then captured", table)


if __name__ == "__main__":
    main()
