"""Microseconds for one `add`, and for a bulk load.

The time of an `add` is the mean over a run of calls, until the GPU has carried out the last.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks.harness import peers, workloads
from benchmarks.harness.timing import Figure, race
from benchmarks.harness.workloads import EPISODE, Workload
from rlbuffers import ReplayBuffer


def adding(rows: int | None) -> Iterator[dict[str, Any]]:
    for name, length, steps in (("halfcheetah", 20_000, 1_000_000), ("atari", 10_240, 20_000)):
        load = workloads.workload(name)
        for envs in (1, 32, 1024):
            capacity = max(rows or length, 10 * envs)
            about = {"name": load.name, "envs": envs, "capacity": capacity}
            yield {"kind": "add", **about, "figures": _add(load, envs, capacity)}
        steps = rows or steps
        yield {"kind": "bulk", "name": load.name, "steps": steps, "figures": _bulk(load, steps)}


def _add(load: Workload, envs: int, rows: int) -> dict[str, Figure]:
    at = [np.arange(t, t + envs) % EPISODE for t in range(50 if envs < 100 else 4)]
    flags = [np.full(envs, t == len(at) - 1) for t in range(len(at))]
    never = np.zeros(envs, bool)
    steps = [
        (load.obs[t], load.action[t], t.astype(np.float32), load.next_obs[t], never, last)
        for t, last in zip(at, flags, strict=True)
    ]

    def play(add: Callable[..., Any], steps: list[Any] = steps) -> None:
        for step in steps:
            add(*step)

    theirs, sb3, infos = (
        peers.empty_cpprb(load, rows),
        peers.empty_sb3(load, rows, envs),
        [{}] * envs,
    )
    calls = {
        "SB3": partial(play, lambda o, a, r, n, d, _: sb3.add(o, n, a, r, d, infos)),
        "cpprb": partial(
            play, lambda o, a, r, n, d, _: theirs.add(obs=o, act=a, rew=r, next_obs=n, done=d)
        ),
    }
    make = partial(ReplayBuffer, rows, load.fields, num_envs=envs)
    storages = ["host", "pinned", "device"] if torch.cuda.is_available() else ["host"]
    ours = {storage: make(storage=storage) for storage in storages}
    calls |= {storage: partial(play, buffer.add) for storage, buffer in ours.items()}
    if torch.cuda.is_available() and envs > 100:
        tensors = [[torch.from_numpy(part).cuda() for part in step] for step in steps]
        buffer = ours["pinned, from CUDA tensors"] = make(storage="pinned")
        calls["pinned, from CUDA tensors"] = partial(play, buffer.add, tensors)
    for call in calls.values():
        for _ in range(rows // (envs * len(steps)) + 1):
            call()  # one lap, so that no page is touched for the first time
    times = race(calls, seconds=0.3, rounds=10 if envs < 100 else 3)

    cpu, drawn = torch.device("cpu"), theirs.sample(64)
    load.verify(
        "cpprb", 64, cpu, *(torch.from_numpy(drawn[n]) for n in ("obs", "act", "rew", "next_obs"))
    )
    drawn = sb3.sample(64)
    load.verify(
        "SB3", 64, cpu, drawn.observations, drawn.actions, drawn.rewards, drawn.next_observations
    )
    for name, buffer in ours.items():
        drawn = buffer.sample(64)
        load.verify(name, 64, buffer.device, drawn.obs, drawn.action, drawn.reward, drawn.next_obs)
    return {name: Figure(*(x / len(steps) for x in time)) for name, time in times.items()}


def _bulk(load: Workload, steps: int) -> dict[str, Figure]:
    """`from_transitions` on the CPU, against copying its arguments into new memory."""
    at = np.arange(steps) % EPISODE
    flags = np.zeros(steps, bool), load.truncated[at]
    data = (load.obs[at], load.action[at], at.astype(np.float32), load.next_obs[at], *flags)
    ours = partial(ReplayBuffer.from_transitions, *data, fields=load.fields, device="cpu")
    drawn = ours().sample(64)
    batch = (drawn.obs, drawn.action, drawn.reward, drawn.next_obs)
    load.verify("from_transitions", 64, torch.device("cpu"), *batch)
    calls = {"from_transitions": ours, "plain copy": lambda: [array.copy() for array in data]}
    return race(calls, rounds=2)
