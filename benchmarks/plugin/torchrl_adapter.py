"""Microseconds for `extend` of the TorchRL adapter, against TorchRL's own buffer, on the CPU."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from benchmarks.harness import workloads
from benchmarks.harness.timing import Figure, race
from benchmarks.harness.workloads import EPISODE, Workload


def extending(rows: int | None) -> Iterator[dict[str, Any]]:
    for name, length, sizes in (
        ("halfcheetah", 100_000, ((64, 1), (1, 1000), (16, 200), (1024, 8))),
        ("atari", 20_000, ((1, 200), (32, 8))),
    ):
        load = workloads.workload(name)
        for envs, steps in sizes:
            figures = _race(load, max(rows or length, 2 * envs * steps), envs, steps)
            about = {"name": load.name, "envs": envs, "steps": steps}
            yield {"kind": "torchrl", **about, "figures": figures}


def _race(load: Workload, rows: int, envs: int, steps: int) -> dict[str, Figure]:
    from tensordict import TensorDict
    from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

    from rlbuffers.adapters.torchrl import ArenaReplayBuffer

    at = (steps * np.arange(envs)[:, None] + np.arange(steps)) % EPISODE
    done = (load.truncated[at] | (np.arange(steps) == steps - 1))[..., None]
    after = {"observation": load.next_obs[at], "reward": at[..., None].astype(np.float32)}
    after |= {"done": done, "terminated": np.zeros_like(done)}
    source: Any = {"observation": load.obs[at], "action": load.action[at], "next": after}
    rollout = TensorDict(source, [envs, steps])

    stack: Any = load.fields["obs"]
    ours = ArenaReplayBuffer(rows, frame_stack=stack.stack, device="cpu")
    theirs = TensorDictReplayBuffer(storage=LazyTensorStorage(rows))
    calls = {
        "TorchRL": lambda: theirs.extend(rollout.reshape(-1)),
        "ours": lambda: ours.extend(rollout),
    }
    for call in calls.values():
        for _ in range(min(rows // (envs * steps) + 1, 1000)):
            call()  # so that few pages are touched for the first time
    figures = race(calls, seconds=0.3)
    for name, buffer in (("TorchRL", theirs), ("ours", ours)):
        drawn = buffer.sample(64)
        keys = "observation", "action", ("next", "reward"), ("next", "observation")
        load.verify(name, 64, torch.device("cpu"), *(drawn[key] for key in keys))
    return figures
