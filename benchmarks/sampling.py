"""Microseconds from `sample` until the batch is on its device. Every batch is checked first."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness import peers, workloads
from benchmarks.harness.peers import Mode
from benchmarks.harness.timing import Figure, captured, race
from benchmarks.harness.workloads import Workload
from rlbuffers import Prioritized, ReplayBuffer
from rlbuffers.memory.free import require_free

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
_CAPTURABLE = ("pinned", "device")


class Ours:
    """A mode of our buffer. With `errors`, it draws by priority and then updates the priorities."""

    def __init__(self, buffer: ReplayBuffer, errors: Tensor | None) -> None:
        self.buffer, self._errors = buffer, errors

    def __call__(self, size: int, device: torch.device) -> tuple[Tensor, ...]:
        batch = self.buffer.sample(size)
        if self._errors is not None:
            self.buffer.update_priorities(batch.key, self._errors)
        return batch.obs, batch.action, batch.reward, batch.next_obs


def uniform(name: str, rows: int | None) -> Iterator[dict[str, Any]]:
    load = workloads.workload(name)
    rows = rows or load.rows
    # The peers hold five observations a row between them, and our storages a frame each.
    copies = 5 + (3 if torch.cuda.is_available() else 1) / load.fields["obs"].stack
    needed = int(rows * copies * load.obs[0].nbytes)
    require_free(needed, CPU, f"The part {name}", "Give it fewer rows, with --rows.")
    makers = {"SB3": peers.sb3, "cpprb": peers.cpprb, "TorchRL": peers.torchrl}
    on_host = list(makers)
    makers["ours"] = partial(_ours, device=CPU)
    races = [("cpu", CPU, [*on_host, "ours"])]
    if torch.cuda.is_available():
        makers["TorchRL on the GPU"] = partial(peers.torchrl, home="cuda")
        makers |= {s: partial(_ours, device=GPU, storage=s) for s in (*_CAPTURABLE, "host")}
        races += [("pinned", GPU, [*on_host, "pinned", "host"])]
        races += [("device", GPU, ["TorchRL on the GPU", "device"])]
    full = _filled(makers, load, rows)
    for kind, device, names in races:
        for size in load.batches:
            floors = _floors(load, full[kind]["eager"].buffer, size) if device == GPU else {}
            times = race_modes(load, {name: full[name] for name in names}, size, device, floors)
            yield _record(kind, load, rows, size, times) | {"bytes": load.bus_bytes(size)}


def scale(rows: int | None) -> Iterator[dict[str, Any]]:
    """The same draws from a buffer and from one that is ten times as large."""
    load = workloads.workload("halfcheetah")
    rows = rows or load.rows
    places = [("host", CPU)] + [(s, GPU) for s in _CAPTURABLE if torch.cuda.is_available()]
    makers = {
        (storage, length): partial(_ours, rows=length, device=device, storage=storage)
        for storage, device in places
        for length in (rows, 10 * rows)
    }
    full = _filled(makers, load)
    for storage, device in places:
        pair = {"small": full[storage, rows], "large": full[storage, 10 * rows]}
        for size in load.batches:
            times = race_modes(load, pair, size, device)
            yield _record("scale", load, rows, size, times) | {"storage": storage}


def prioritized(rows: int | None) -> Iterator[dict[str, Any]]:
    """A draw by priority, and an update from errors that are on the device."""
    device = GPU if torch.cuda.is_available() else CPU
    makers = {"cpprb": peers.cpprb, "TorchRL": peers.torchrl, "ours": partial(_ours, device=device)}
    return _by_priority(makers, rows, device)


def prioritized_on_the_gpu(rows: int | None) -> Iterator[dict[str, Any]]:
    """The same with rows and trees in the GPU's memory. TorchRL needs its build for CUDA."""
    makers = {"TorchRL on the GPU": partial(peers.torchrl, home="cuda")}
    makers["ours"] = partial(_ours, device=GPU, storage="device")
    return (record | {"storage": "device"} for record in _by_priority(makers, rows, GPU))


def _by_priority(
    makers: dict[str, Any], rows: int | None, device: torch.device
) -> Iterator[dict[str, Any]]:
    for load in map(workloads.workload, ("atari", "halfcheetah")):
        size, length = load.batches[0], rows or load.rows
        full = _filled(makers, load, length, torch.rand(size, device=device) + 0.1)
        yield _record("priorities", load, length, size, race_modes(load, full, size, device))
        del full


def _ours(
    load: Workload, rows: int, errors: Tensor | None = None, **options: Any
) -> dict[str, Mode]:
    sampler = None if errors is None else Prioritized(alpha=0.6, beta=0.4)
    return {"eager": Ours(load.filled(rows, sampler=sampler, **options), errors)}


def _filled(makers: dict[Any, Any], *arguments: Any) -> dict[Any, dict[str, Any]]:
    with ThreadPoolExecutor(len(makers)) as pool:  # filling is mostly page faults
        jobs = {name: pool.submit(make, *arguments) for name, make in makers.items()}
    return {name: job.result() for name, job in jobs.items()}


def _floors(load: Workload, buffer: ReplayBuffer, size: int) -> dict[str, Callable[[], Any]]:
    from benchmarks.harness.floors import bare_gather, plain_copy  # loads Triton

    arena = buffer._storage.engine.arena  # noqa: SLF001 - the floor must read the very same memory
    gather = bare_gather(arena, size, load.bus_bytes(1), GPU)
    calls = {"bare gather": gather, "bare gather, captured": captured(gather)}
    if buffer.storage == "pinned":
        calls["copy"] = captured(plain_copy(load.bus_bytes(size), GPU))
    return calls


def race_modes(
    load: Workload,
    contenders: dict[str, dict[str, Mode]],
    size: int,
    device: torch.device,
    floors: dict[str, Callable[[], Any]] | None = None,
) -> dict[str, Figure]:
    """The time of each contender's fastest mode."""
    calls = {}
    for name, modes in contenders.items():
        for how, mode in list(modes.items())[: 1 if device == CPU else None]:
            calls[name, how] = partial(mode, size, device)
            if isinstance(mode, Ours) and mode.buffer.storage in _CAPTURABLE:
                calls[f"{name}, captured", how] = captured(calls[name, how])
    for (name, how), call in calls.items():
        load.verify(f"{name} ({how})", size, device, *call())
    times = race(calls | {(name, ""): call for name, call in (floors or {}).items()})
    return {name: min(t for key, t in times.items() if key[0] == name) for name, _ in times}


def _record(
    kind: str, load: Workload, rows: int, size: int, times: dict[str, Figure]
) -> dict[str, Any]:
    return {"kind": kind, "name": load.name, "rows": rows, "batch": size, "figures": times}
