"""What compression saves and costs, beside our raw frames and beside other libraries."""

import dataclasses
import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks.frames import games
from benchmarks.harness import peers
from benchmarks.harness.processes import isolated
from benchmarks.harness.timing import Figure, memory_bytes, race
from benchmarks.harness.workloads import ATARI_FIELDS, Workload
from benchmarks.sampling import CPU, GPU, Ours, race_modes
from rlbuffers import ReplayBuffer

_ROWS = 500_000
_LAPS = 3  # one fills the rings, and two overwrite them
_ADDS = 50


def memory(rows: int | None) -> Iterator[dict[str, Any]]:
    for game in games.GAMES:
        yield isolated(_resident, game, rows or _ROWS)


def speed(rows: int | None) -> Iterator[dict[str, Any]]:
    for game in games.GAMES[:3]:
        yield from isolated(_speeds, game, rows or _ROWS)


def _fields(compress: bool) -> dict[str, Any]:
    obs, action = ATARI_FIELDS
    return {"obs": dataclasses.replace(obs, compress=compress), "action": action}


def _held_bytes() -> int:
    return memory_bytes() + (torch.cuda.memory_reserved() if torch.cuda.is_initialized() else 0)


def _resident(game: str, rows: int) -> dict[str, Any]:
    """By how much the process grows, on the host and on the GPU, for each step that is held."""
    frames = games.recorded(game, 2500, emulators=4)
    make = partial(ReplayBuffer, fields=_fields(True), num_envs=games.ENVS)
    warm = make(1000)  # loads the compilers and CUDA, which any size would need
    warm.add(*next(games.played(frames)))
    warm.sample(8)
    before, buffer = _held_bytes(), make(rows)
    for step in itertools.islice(games.played(frames), _LAPS * rows // games.ENVS):
        buffer.add(*step)
    held = (_held_bytes() - before) / len(buffer)
    newest = buffer.get(buffer.keys()[-1:]).next_obs[0]
    if not np.array_equal(newest.cpu().numpy(), step[3][-1]):
        raise AssertionError(f"The frames of {game} did not come back.")
    about = {"name": game, "storage": buffer.storage, "capacity": rows}
    return {"kind": "packed-memory", **about, "figures": {}, "bytes a step": round(held)}


def _speeds(game: str, rows: int) -> Iterator[dict[str, Any]]:
    """The peers store five to eight frames a step, so they get fewer rows, which can only help."""
    load, peer_rows = games.workload(game, rows), max(rows // 25_000, 1) * 1000
    makers = {"SB3": peers.sb3, "cpprb": peers.cpprb, "TorchRL": peers.torchrl}
    makers |= {"cpprb, stack_compress": peers.cpprb_stacked, "TorchRL, zlib": peers.torchrl_zlib}
    others, sizes = {}, {}
    for name, make in makers.items():
        make(load, 1000)  # imports the library
        before = memory_bytes()
        others[name] = make(load, peer_rows)
        sizes[name] = Figure((memory_bytes() - before) / peer_rows, 0)
    yield {"kind": "peer-memory", "name": game, "figures": dict(list(sizes.items())[3:])}

    for device, storage in [(CPU, "host")] + [(GPU, "pinned")] * torch.cuda.is_available():
        about = {"name": game, "storage": storage, "capacity": rows}
        ours = {
            name: {"eager": Ours(_filled(load, name == "packed", device, storage), None)}
            for name in ("raw", "packed")
        }
        times = race_modes(load, others | ours, 256, device)
        yield {"kind": "packed-sample", **about, "batch": 256, "figures": times}
        del ours
        times = _adds(load, device, storage)
        yield {"kind": "packed-add", "name": game, "storage": storage, "figures": times}


def _filled(load: Workload, compress: bool, device: torch.device, storage: str) -> ReplayBuffer:
    load.fields = _fields(compress)
    return load.filled(load.rows, device=device, storage=storage)


def _adds(load: Workload, device: torch.device, storage: str) -> dict[str, Figure]:
    """Microseconds for a call, over a run of calls until the GPU has carried out the last."""
    steps = list(itertools.islice(games.played(load.obs[:, 0]), _ADDS))
    options = {"num_envs": games.ENVS, "device": device, "storage": storage}

    def play(buffer: ReplayBuffer) -> None:
        for step in steps:
            buffer.add(*step)

    buffers = {
        n: ReplayBuffer(20_000, _fields(n == "packed"), **options) for n in ("raw", "packed")
    }
    for buffer in list(buffers.values()) * 30:  # laps the rings, so that no page is new
        play(buffer)
    times = race({name: partial(play, buffer) for name, buffer in buffers.items()}, 0.5, 10)
    return {name: Figure(*(x / _ADDS for x in time)) for name, time in times.items()}
