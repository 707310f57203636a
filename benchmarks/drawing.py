"""The other ways to draw, at a million rows: samplers, epochs, and a world model's sequences."""

import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.harness import peers, workloads
from benchmarks.harness.timing import Figure, captured, race
from benchmarks.harness.workloads import EPISODE, Workload
from benchmarks.sampling import Ours
from rlbuffers import ByEpisode, Field, ReplayBuffer
from rlbuffers.memory.free import require_free

_DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
_STORAGES = ("pinned", "device") if _DEVICE.type == "cuda" else ("host",)
_BATCH, _SEQUENCES, _LENGTH = 256, 16, 64


class Recent:
    """The sampler of the manual."""

    def pick(self, buffer: ReplayBuffer, count: int) -> tuple[Tensor, None]:
        sizes = buffer.ring_sizes()
        env = torch.multinomial(sizes + 1e-9, count, replacement=True)
        age = (torch.rand(count, device=buffer.device) ** 2 * sizes[env]).long()
        return buffer.key_at(env, age), None


class RecentOfAnyRing:
    """The same where the rings are filled alike, without `multinomial`."""

    def pick(self, buffer: ReplayBuffer, count: int) -> tuple[Tensor, None]:
        sizes = buffer.ring_sizes()
        env = torch.randint(len(sizes), (count,), device=buffer.device)
        age = (torch.rand(count, device=buffer.device) ** 2 * sizes[env]).long()
        return buffer.key_at(env, age), None


def samplers(rows: int | None) -> Iterator[dict[str, Any]]:
    """Each beside the uniform draw from the same steps, in episodes of 1,000 and of 4."""
    load, rows = workloads.workload("halfcheetah"), rows or 1_000_000
    for storage, episode in itertools.product(_STORAGES, (EPISODE, 4)):
        kinds = {"uniform": None, "ByEpisode": ByEpisode()}
        if episode == EPISODE:
            kinds |= {"own": Recent(), "own, without multinomial": RecentOfAnyRing()}
        calls = {}
        for name, sampler in kinds.items():
            buffer = _in_episodes(load, rows, episode, sampler=sampler, storage=storage)
            calls[name] = partial(Ours(buffer, None), _BATCH, _DEVICE)
            if storage != "host":
                calls[f"{name}, captured"] = captured(calls[name])
        for name, call in calls.items():
            load.verify(name, _BATCH, _DEVICE, *call())
        about = {"name": f"episodes of {episode:,}", "storage": storage, "batch": _BATCH}
        yield {"kind": "samplers", **about, "figures": race(calls, seconds=0.2)}


def _in_episodes(load: Workload, rows: int, episode: int, **options: Any) -> ReplayBuffer:
    number = np.arange(rows * episode // (episode + 1))
    obs, action, next_obs = (x[number % EPISODE] for x in (load.obs, load.action, load.next_obs))
    ends = (number < 0, number % episode == episode - 1)
    return ReplayBuffer.from_transitions(obs, action, number, next_obs, *ends, **options)


def epochs(rows: int | None) -> Iterator[dict[str, Any]]:
    """A whole pass, shuffling included, for each of its batches."""
    from torchrl import data

    load, rows = workloads.workload("halfcheetah"), rows or 1_000_000
    for storage in _STORAGES:
        home = "cuda" if storage == "device" else "cpu"
        theirs = data.ReplayBuffer(
            storage=data.TensorStorage(peers.torchrl_rows(load, rows, home), device=home),
            sampler=data.SamplerWithoutReplacement(),
            batch_size=_BATCH,
        )
        passes = {
            "TorchRL": partial(map, lambda batch: batch.to(_DEVICE), theirs),
            "ours": partial(load.filled(rows + rows // EPISODE, storage=storage).epoch, _BATCH),
        }
        times: dict[str, list[float]] = {name: [] for name in passes}
        for name in [*passes] * 3:  # the first turn compiles
            times[name].append(_time_of_a_batch(name, passes[name]))
        figures = {name: Figure.of(values[1:]) for name, values in times.items()}
        about = {"name": load.name, "storage": storage, "batch": _BATCH}
        yield {"kind": "epoch", **about, "figures": figures}


def _time_of_a_batch(name: str, begin: Callable[[], Any]) -> float:
    start = time.perf_counter()
    rewards = [batch["reward"].clone() for batch in begin()]
    numbers = torch.cat(rewards).cpu()
    seconds = time.perf_counter() - start
    if not (numbers.sort().values.diff() == 1).all():
        raise AssertionError(f"{name} did not give each step once.")
    return 1e6 * seconds / len(rewards)


def sequences(rows: int | None) -> Iterator[dict[str, Any]]:
    """Whole windows of colour frames, from host memory. Both keep and move each frame once."""
    from torchrl import data

    fields, rows = (Field((64, 64, 3), "uint8"), Field((6,), "float32")), rows or 1_000_000
    load = Workload("64x64x3 frames", *fields, rows, [_SEQUENCES])
    require_free(2 * rows * load.obs[0].nbytes, torch.device("cpu"), "This part", "Try --rows.")
    ours = load.filled(rows, sampler=ByEpisode())
    sampler = data.SliceSampler(
        slice_len=_LENGTH, end_key="done", truncated_key=None, cache_values=True
    )
    stored = data.TensorStorage(peers.torchrl_rows(load, rows, "cpu").exclude("next_obs"))
    theirs = data.ReplayBuffer(storage=stored, sampler=sampler, batch_size=_SEQUENCES * _LENGTH)

    def our_windows() -> tuple[Tensor, Tensor]:
        batch = ours.sample_sequences(_SEQUENCES, _LENGTH, layout="arrival", full=True)
        return batch.obs, batch.reward

    def their_windows(move: Callable[..., Any]) -> tuple[Tensor, Tensor]:
        batch = move(theirs.sample(), _DEVICE).view(_SEQUENCES, _LENGTH)
        return batch["obs"], batch["reward"]

    calls = {("ours", ""): our_windows}
    if ours.storage == "pinned":
        calls["ours, captured", ""] = captured(our_windows)
    for how, move in peers.torchrl_moves("cpu").items():
        calls["TorchRL", how] = partial(their_windows, move)
    for (name, _), call in calls.items():
        obs, number = (part.cpu().numpy()[:, 1:] for part in call())
        frames = load.obs if name == "TorchRL" else load.next_obs
        if (np.diff(number) != 1).any() or (obs != frames[number.astype(int) % EPISODE]).any():
            raise AssertionError(f"{name} returned wrong sequences.")
    times = race(calls, seconds=0.4)
    figures = {name: min(t for key, t in times.items() if key[0] == name) for name, _ in times}
    yield {"kind": "sequences", "name": load.name, "storage": ours.storage, "figures": figures}
