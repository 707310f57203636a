"""Thousands of environments on the GPU: `add`, a large draw, and the bytes held."""

import itertools
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.harness.timing import Figure, captured, race
from rlbuffers import Field, ReplayBuffer

OBS, ACTION = 103, 29  # floats, as of a humanoid
_EPISODE, _BATCH, _N_STEP = 100, 32_768, 3
_DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")

Step = tuple[Tensor, ...]  # the six arguments of `add`, and the final observations


class Contender(NamedTuple):
    add: Callable[[int], Any]  # takes the step's number
    sample: Callable[[], tuple[Any, Any]]  # gives obs and action
    wait: Callable[[], Any] = lambda: None  # for work outside torch's streams


def speeds(rows: int | None) -> Iterator[dict[str, Any]]:
    """A time is the mean over a run of calls, until the GPU has carried out the last."""
    for envs in (1024, 4096, 16_384) if rows is None else (rows // 100,):
        steps, ring = _steps(envs), max((rows or 2**21) // envs, 8)
        makers = {"plain tensors": _plain, "TorchRL": _torchrl, "Flashbax": _flashbax}
        makers["ours"] = partial(_ours, storage="device")
        makers["ours, pinned"] = partial(_ours, storage="pinned")
        contenders = {name: make(steps, ring) for name, make in makers.items()}

        def play(add: Callable[[int], Any], wait: Callable[[], Any]) -> None:
            for t in range(_EPISODE):
                add(t)
            wait()

        adds = {name: partial(play, each.add, each.wait) for name, each in contenders.items()}
        for call in list(adds.values()) * (ring // _EPISODE + 1):
            call()
        for name in ("ours", "ours, pinned") if _DEVICE.type == "cuda" else ():
            graphs = [captured(partial(contenders[name].add, t)) for t in range(_EPISODE)]
            adds[f"{name}, captured"] = partial(play, lambda t, g=graphs: g[t](), lambda: None)
        times = race(adds, seconds=0.3, rounds=5)
        figures = {name: Figure(*(x / _EPISODE for x in time)) for name, time in times.items()}
        yield {"kind": "simulator-add", "name": "103 + 29 floats", "envs": envs, "figures": figures}

        for name, each in contenders.items():
            obs, action = (torch.from_dlpack(part) for part in each.sample())
            if len(obs) != _BATCH or not torch.equal(obs[..., :ACTION].tanh(), action):
                raise AssertionError(f"{name} drew actions that do not belong to its obs.")
        times = race({name: each.sample for name, each in contenders.items()})
        about = {"name": "103 + 29 floats", "envs": envs, "batch": _BATCH}
        yield {"kind": "simulator-sample", **about, "figures": times}


def memory() -> Iterator[dict[str, Any]]:
    """FastTD3 keeps obs, next_obs, the action and the reward as float32, and two int64 flags."""
    steps, theirs = _steps(64), 4 * (2 * OBS + ACTION + 1) + 2 * 8
    for store in ("float32", "float16"):
        buffer = _buffer(64, 1024, "device", store)
        for step in itertools.islice(itertools.cycle(steps), 2048):
            buffer.add(*step[:6], final_obs=step[6])
        held = buffer.nbytes / len(buffer)
        about = {"name": store, "bytes a step": round(held), "times less": theirs / held}
        yield {"kind": "simulator-memory", **about, "figures": {}}


def _steps(envs: int) -> list[Step]:
    """One round of episodes, whose ends are spread evenly over time."""
    obs = torch.randn(_EPISODE, envs, OBS, device=_DEVICE)
    phase = torch.arange(envs, device=_DEVICE) % _EPISODE
    return [
        (
            obs[t],
            obs[t, :, :ACTION].tanh(),
            obs[t, :, 0].clone(),
            obs[(t + 1) % _EPISODE],
            phase < 0,
            phase == t,
            -obs[t],
        )
        for t in range(_EPISODE)
    ]


def _buffer(envs: int, ring: int, storage: str, store: str = "float32") -> ReplayBuffer:
    fields = {
        "obs": Field((OBS,), "float32", store=store, finite=True),
        "action": Field((ACTION,), "float32", finite=True),
    }
    options = {"writer": "device", "storage": storage, "on_bad_step": "drop"}
    return ReplayBuffer(envs * ring, fields, num_envs=envs, n_step=_N_STEP, **options)


def _ours(steps: list[Step], ring: int, storage: str) -> Contender:
    buffer = _buffer(len(steps[0][0]), ring, storage)

    def add(t: int) -> None:
        obs, action, reward, next_obs, terminated, truncated, final = steps[t]
        buffer.add(obs, action, reward, next_obs, terminated, truncated, final_obs=final)

    def sample() -> tuple[Tensor, Tensor]:
        batch = buffer.sample(_BATCH)
        return batch.obs, batch.action

    return Contender(add, sample)


def _plain(steps: list[Step], ring: int) -> Contender:
    """Six tensors, and single steps. It is spared choosing the final observations."""
    tables = [part.new_zeros(ring, *part.shape) for part in steps[0][:6]]
    places, rows = itertools.cycle(range(ring)), ring * len(steps[0][0])

    def add(t: int) -> None:
        place = next(places)
        for table, part in zip(tables, steps[t], strict=False):
            table[place] = part

    def sample() -> tuple[Tensor, Tensor]:
        drawn = torch.randint(rows, (_BATCH,), device=_DEVICE)
        obs, action, *_ = [table.flatten(0, 1)[drawn] for table in tables]
        return obs, action

    return Contender(add, sample)


_NAMES = ("obs", "action", "reward", "next_obs", "terminated", "truncated")


def _torchrl(steps: list[Step], ring: int) -> Contender:
    """Single steps, from TensorDicts that were made beforehand."""
    from tensordict import TensorDict
    from torchrl import data

    envs = len(steps[0][0])
    buffer = data.ReplayBuffer(storage=data.LazyTensorStorage(envs * ring, device=_DEVICE))
    given = [TensorDict(dict(zip(_NAMES, step, strict=False)), [envs]) for step in steps]

    def sample() -> tuple[Tensor, Tensor]:
        batch = buffer.sample(_BATCH)
        return batch["obs"], batch["action"]

    return Contender(lambda t: buffer.extend(given[t]), sample)


def _flashbax(steps: list[Step], ring: int) -> Contender:
    """Windows of four steps, compiled, without returns or final observations."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import flashbax
    import jax

    sizes = {"min_length_time_axis": _N_STEP + 1, "max_length_time_axis": ring}
    buffer = flashbax.make_trajectory_buffer(len(steps[0][0]), _BATCH, _N_STEP + 1, 1, **sizes)
    given = [
        {
            name: jax.numpy.from_dlpack(part.clone())[:, None]
            for name, part in zip(_NAMES, step, strict=False)
            if name != "next_obs"
        }
        for step in steps
    ]
    state = buffer.init(jax.tree.map(lambda leaf: leaf[0, 0], given[0]))
    write, key = jax.jit(buffer.add, donate_argnums=0), jax.random.PRNGKey(0)
    draw = jax.jit(lambda state, key: (jax.random.split(key)[0], buffer.sample(state, key)))

    def add(t: int) -> None:
        nonlocal state
        state = write(state, given[t])

    def sample() -> tuple[Any, Any]:
        nonlocal key
        key, batch = jax.block_until_ready(draw(state, key))
        return batch.experience["obs"], batch.experience["action"]

    return Contender(add, sample, lambda: jax.block_until_ready(state))
