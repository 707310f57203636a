"""Many actors: how fast a buffer takes their chunks, and what they gain on uneven environments."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.envs.classic_control import CartPoleEnv

from benchmarks.harness import workloads
from benchmarks.harness.timing import Figure
from benchmarks.harness.workloads import EPISODE, Workload
from rlbuffers import Recorder, ReplayBuffer

_ENVS = 8  # of one actor


class Uneven(CartPoleEnv):
    """A step waits for 5 ms, and one in twenty for twenty times as long."""

    def step(self, action: Any) -> Any:
        time.sleep(0.1 if self.np_random.random() < 0.05 else 0.005)
        return super().step(action)


gym.register("Uneven-v0", Uneven, max_episode_steps=500)


def extending(rows: int | None) -> Iterator[dict[str, Any]]:
    """Microseconds for one chunk. cpprb takes the same steps in one call, as in its Ape-X."""
    for name, length, sizes in (("halfcheetah", 1_000_000, (8, 32, 128)), ("atari", 50_000, (32,))):
        load = workloads.workload(name)
        for size in sizes:
            about = {"name": load.name, "steps": size * _ENVS}
            yield {"kind": "extend", **about, "figures": _race(load, rows or length, size)}


def _race(load: Workload, rows: int, size: int) -> dict[str, Figure]:
    import cpprb

    def field(values: np.ndarray) -> dict[str, Any]:
        return {"shape": values.shape[1:] or 1, "dtype": values.dtype}

    fields = {"obs": field(load.obs), "next_obs": field(load.obs), "act": field(load.action)}
    theirs = cpprb.MPReplayBuffer(rows, fields | {"rew": {}, "done": {}})
    storages = ["host", "pinned"] if torch.cuda.is_available() else ["host"]
    ours = {s: ReplayBuffer(rows, load.fields, num_envs=_ENVS, storage=s) for s in storages}
    calls = {"cpprb": lambda steps, _: theirs.add(**steps)}
    calls |= {s: lambda _, chunk, buffer=buffer: buffer.extend(chunk) for s, buffer in ours.items()}
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    times: dict[str, list[float]] = {name: [] for name in calls}
    source, turn = _chunks(load, size), max(min(4_000_000 // (size * load.obs[0].nbytes), 50), 4)
    warm_turns = -(-rows // (turn * size * _ENVS))  # until every page has been written
    for _ in range(warm_turns + 9):
        taken = list(itertools.islice(source, turn))
        for name, call in calls.items():
            start = time.perf_counter()
            for steps, chunk in taken:
                call(steps, chunk)
            wait()
            times[name].append(1e6 * (time.perf_counter() - start) / turn)
    for name, buffer in ours.items():
        batch = buffer.sample(256)
        load.verify(name, 256, buffer.device, batch.obs, batch.action, batch.reward, batch.next_obs)
    return {name: Figure.of(values[warm_turns:]) for name, values in times.items()}


def _chunks(load: Workload, size: int) -> Iterator[tuple[dict[str, np.ndarray], Any]]:
    """Each as cpprb's arrays, and as ours."""
    recorder = Recorder(load.fields, num_envs=_ENVS)
    for first in itertools.count(0, size):
        at = (first + np.arange(size)[:, None] + 100 * np.arange(_ENVS)) % EPISODE
        steps = {"obs": load.obs[at], "act": load.action[at], "rew": at.astype(np.float32)}
        steps |= {"next_obs": load.next_obs[at], "done": np.zeros(at.shape, np.float32)}
        for t in range(size):
            recorder.add(*(part[t] for part in steps.values()), load.truncated[at[t]])
        yield {k: v.reshape(-1, *v.shape[2:]) for k, v in steps.items()}, recorder.take()


def uneven() -> Iterator[dict[str, Any]]:
    """Steps a second of `train.py` while learning, with eight such environments."""
    from benchmarks import training

    common = ["env.id=benchmarks.actors:Uneven-v0", "trainer.accelerator=cpu"]
    ways = {
        "lock-step": ["env.num_envs=8", "env.vectorization=async"],
        "actors": ["env.num_envs=1", "actors.count=8"],
    }
    figures = {}
    for name, way in ways.items():
        steps = 24_576 if name == "actors" else 8_192
        figures[name] = Figure.of(training.speeds([*common, *way], steps)["charts/SPS"])
    yield {"kind": "actors", "name": "8 uneven environments", "figures": figures}
