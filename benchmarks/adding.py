"""Microseconds for one `add`, and for a bulk load: python -m benchmarks.adding

The time of an `add` is the mean over a long run of calls, until the GPU has carried out the last.
"""

import argparse
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from benchmarks import peers, workloads
from benchmarks.timing import Time, measure, print_machine, print_table, ratio
from benchmarks.workloads import Workload
from rlbuffers import ReplayBuffer

CALLS = 50


def compare(load: Workload, envs: int, rows: int) -> dict[str, Any]:
    on_gpu = torch.cuda.is_available()
    at = [np.arange(t, t + envs) % workloads.EPISODE for t in range(CALLS if envs < 100 else 4)]
    flags = [np.full(envs, t == len(at) - 1) for t in range(len(at))]
    never, reward = np.zeros(envs, bool), np.ones(envs, np.float32)
    steps = [
        (load.obs[t], load.action[t], reward, load.next_obs[t], never, last)
        for t, last in zip(at, flags, strict=True)
    ]

    def timed(add: Callable[..., Any], steps: list[Any] = steps) -> Time:
        def run() -> None:
            for step in steps:
                add(*step)

        for _ in itertools.repeat(None, rows // (envs * len(steps)) + 1):
            run()  # one lap, so that no page is touched for the first time
        median, spread = measure(run)
        return Time(median / len(steps), spread / len(steps))

    theirs = peers.empty_cpprb(load, rows)
    sb3, infos = peers.empty_sb3(load, rows, torch.device("cpu"), envs), [{}] * envs
    times = {
        "cpprb": timed(
            lambda o, a, r, n, d, _: theirs.add(obs=o, act=a, rew=r, next_obs=n, done=d)
        ),
        "SB3": timed(lambda o, a, r, n, d, _: sb3.add(o, n, a, r, d, infos)),
    }
    storages = ["pinned", "device", "host"] if on_gpu else ["host"]
    for storage in storages:
        times[storage] = timed(ReplayBuffer(rows, load.fields, num_envs=envs, storage=storage).add)
    if on_gpu and envs > 100:
        tensors = [[torch.from_numpy(part).cuda() for part in step] for step in steps]
        times["pinned, from CUDA"] = timed(
            ReplayBuffer(rows, load.fields, num_envs=envs).add, tensors
        )
    gain = ratio(times["cpprb"], times[storages[0]])
    return {"rows": load.name, "environments": envs, **times, f"{storages[0]} against cpprb": gain}


def bulk(load: Workload, steps: int) -> dict[str, Any]:
    """`from_transitions`, against copying its arguments into new memory."""
    at = np.arange(steps) % workloads.EPISODE
    flags = np.zeros(steps, bool), load.truncated[at]
    data = (load.obs[at], load.action[at], np.ones(steps, np.float32), load.next_obs[at], *flags)
    ours = measure(lambda: ReplayBuffer.from_transitions(*data, fields=load.fields))
    plain = measure(lambda: [array.copy() for array in data])
    times = {"from_transitions": ours, "plain copy": plain, "ratio": ratio(ours, plain)}
    return {"rows": load.name, "steps": f"{steps:,}", **times}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print_machine()
    loads = [(workloads.workload("halfcheetah"), 20_000), (workloads.workload("atari"), 10_240)]
    print_table(
        "add", [compare(load, envs, rows) for load, rows in loads for envs in (1, 32, 1024)]
    )
    print_table("bulk", [bulk(loads[0][0], 1_000_000), bulk(loads[1][0], 20_000)])


if __name__ == "__main__":
    main()
