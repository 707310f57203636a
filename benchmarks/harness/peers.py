"""Other libraries' buffers, filled with a workload.

Each gives its modes by name. A mode takes a batch size and a device, and returns obs, action,
reward and next_obs there, having moved the flags too. A benchmark reports the fastest mode.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from benchmarks.harness.workloads import EPISODE, Workload

Mode = Callable[[int, torch.device], tuple[Tensor, ...]]


def empty_sb3(load: Workload, rows: int, envs: int = 1) -> Any:
    from stable_baselines3.common.buffers import ReplayBuffer

    obs = spaces.Box(0, 255, load.obs.shape[1:], load.obs.dtype.type)
    action = (
        spaces.Box(0, 255, load.action.shape[1:]) if load.action.ndim > 1 else spaces.Discrete(256)
    )
    return ReplayBuffer(rows, obs, action, "cpu", envs)


def sb3(load: Workload, rows: int) -> dict[str, Mode]:
    buffer = empty_sb3(load, rows)
    for reward in load.rewards(rows):
        at = slice(int(reward[0]), int(reward[0]) + EPISODE)
        buffer.observations[at, 0], buffer.next_observations[at, 0] = load.obs, load.next_obs
        buffer.actions[at, 0], buffer.rewards[at, 0] = load.action.reshape(EPISODE, -1), reward
        buffer.dones[at, 0] = buffer.timeouts[at, 0] = load.truncated
    buffer.full = True

    def sample(size: int, device: torch.device) -> tuple[Tensor, ...]:
        buffer.device = device
        batch = buffer.sample(size)
        return batch.observations, batch.actions, batch.rewards, batch.next_observations

    return {"default": sample}


def empty_cpprb(load: Workload, rows: int, prioritized: bool = False, once: bool = False) -> Any:
    """With `once`, it stores next_obs as the following obs, which halves its memory."""
    import cpprb

    def field(values: np.ndarray) -> dict[str, Any]:
        return {"shape": values.shape[1:] or 1, "dtype": values.dtype}

    fields = {"obs": field(load.obs), "act": field(load.action), "rew": {}, "done": {}}
    fields |= {} if once else {"next_obs": field(load.obs)}
    kind = cpprb.PrioritizedReplayBuffer if prioritized else cpprb.ReplayBuffer
    return kind(rows, fields, next_of="obs" if once else None)


def cpprb(load: Workload, rows: int, errors: Tensor | None = None) -> dict[str, Mode]:
    """With `errors`, a mode draws by priority and then updates the priorities from them."""
    buffer = empty_cpprb(load, rows, errors is not None, once=rows * load.obs[0].nbytes > 2e10)
    for reward in load.rewards(rows):
        buffer.add(
            obs=load.obs, act=load.action, rew=reward, next_obs=load.next_obs, done=0 * reward
        )

    def sample(size: int, device: torch.device) -> tuple[Tensor, ...]:
        batch = buffer.sample(size)
        rows = batch.pop("indexes", None)
        moved = {name: torch.from_numpy(array).to(device) for name, array in batch.items()}
        if errors is not None:
            buffer.update_priorities(rows, errors.cpu().numpy())
        return moved["obs"], moved["act"], moved["rew"], moved["next_obs"]

    return {"default": sample}


def torchrl_rows(load: Workload, rows: int, home: str) -> Any:
    """A TensorDict of them."""
    from tensordict import TensorDict

    def repeated(values: np.ndarray) -> Tensor:
        episode = torch.from_numpy(values).to(home)
        return episode.repeat(rows // EPISODE + 1, *[1] * (episode.dim() - 1))

    obs = repeated(load.obs)  # shared with next_obs, so that a million Atari rows fit
    fields = {
        "obs": obs[:rows],
        "next_obs": obs[1 : rows + 1],
        "action": repeated(load.action)[:rows],
        "reward": torch.arange(rows, dtype=torch.float32, device=home),
        "done": repeated(load.truncated)[:rows],
    }
    return TensorDict(fields, [rows])


def torchrl_moves(home: str) -> dict[str, Callable[..., Any]]:
    """The ways to bring a TensorDict to a device."""
    moves = {"plain": lambda batch, to: batch.to(to)}
    if home == "cpu" and torch.cuda.is_available():
        moves |= {
            "pinned": lambda batch, to: batch.pin_memory().to(to, non_blocking=True),
            "one block": lambda batch, to: batch.consolidate(pin_memory=True).to(to),
        }
    return moves


def torchrl(
    load: Workload,
    rows: int,
    errors: Tensor | None = None,
    home: str = "cpu",
) -> dict[str, Mode]:
    from torchrl import data

    stored = torchrl_rows(load, rows, home)
    place = stored["obs"].device  # with its index, or the sampler takes it for another device
    storage = data.TensorStorage(stored, device=place)
    options = {}
    if errors is not None:
        where = {} if home == "cpu" else {"device": place}  # it takes a device from 0.13 on
        try:
            options["sampler"] = data.PrioritizedSampler(rows, alpha=0.6, beta=0.4, **where)
        except (RuntimeError, TypeError):
            print(f"TorchRL is left out: it has no priority trees for this torch on {home}.")
            return {}
    buffer = data.ReplayBuffer(storage=storage, **options)
    if errors is not None:
        buffer.update_priority(torch.arange(rows, device=home), torch.ones(rows, device=home))

    def sample(size: int, device: torch.device, move: Callable[..., Any]) -> tuple[Tensor, ...]:
        batch, info = buffer.sample(size, return_info=True)
        if errors is not None:
            batch["weight"] = info["priority_weight"]
        if device.type != home:
            batch = move(batch, device)
        if errors is not None:
            buffer.update_priority(info["index"], errors.to(home))
        return batch["obs"], batch["action"], batch["reward"], batch["next_obs"]

    return {
        name: functools.partial(sample, move=move) for name, move in torchrl_moves(home).items()
    }


def cpprb_stacked(load: Workload, rows: int) -> dict[str, Mode]:
    """It stores each frame once, and needs the stack on the last axis."""
    import cpprb

    obs, next_obs = (np.moveaxis(stacks, 1, -1) for stacks in (load.obs, load.next_obs))
    fields = {"obs": {"shape": obs.shape[1:], "dtype": obs.dtype}, "rew": {}, "done": {}}
    fields["act"] = {"dtype": load.action.dtype}
    buffer = cpprb.ReplayBuffer(rows, fields, next_of="obs", stack_compress="obs")
    for reward in load.rewards(rows):
        buffer.add(obs=obs, act=load.action, rew=reward, next_obs=next_obs, done=0 * reward)
        buffer.on_episode_end()

    def sample(size: int, device: torch.device) -> tuple[Tensor, ...]:
        batch = {name: torch.from_numpy(v).to(device) for name, v in buffer.sample(size).items()}
        obs, next_obs = (batch[name].movedim(-1, 1) for name in ("obs", "next_obs"))
        return obs, batch["act"], batch["rew"], next_obs

    return {"default": sample}


def torchrl_zlib(load: Workload, rows: int) -> dict[str, Mode]:
    """Its compressed storage, with the default codec. From Python 3.14 on, that is zstd."""
    from torchrl import data

    return {"default": _torchrl_with(data.CompressedListStorage(rows), load, rows)}


def torchrl_memmap(load: Workload, rows: int, folder: str) -> Mode:
    from torchrl import data

    return _torchrl_with(data.LazyMemmapStorage(rows, scratch_dir=folder), load, rows)


def _torchrl_with(storage: Any, load: Workload, rows: int) -> Mode:
    from tensordict import TensorDict
    from torchrl import data

    buffer = data.ReplayBuffer(storage=storage)
    for reward in load.rewards(rows):
        fields = {"obs": load.obs, "action": load.action, "reward": reward}
        fields |= {"next_obs": load.next_obs, "done": load.truncated}
        buffer.extend(TensorDict(fields, [EPISODE]))

    def sample(size: int, device: torch.device) -> tuple[Tensor, ...]:
        batch = buffer.sample(size).to(device)
        return batch["obs"], batch["action"], batch["reward"], batch["next_obs"]

    return sample
