"""`ReplayBuffer`."""

import copy
import multiprocessing.context
import os
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch

from rlbuffers.files import MemoryFile, replacing
from rlbuffers.memory.nest import Nest
from rlbuffers.memory.values import as_array
from rlbuffers.replay import snapshot
from rlbuffers.replay.core import Core, guarded
from rlbuffers.replay.hindsight import Hindsight

PathLike = str | os.PathLike[str]


class ReplayBuffer(Core):
    """Transitions in one byte arena, each frame stored once, drawn as views of one block.

    capacity: rows, over all environments. An episode of T steps takes T + stack rows.
    fields: "obs", "action", optionally "reward", and any extras; each a `Field` or a nest of them.
    num_envs: None for one environment, whose `add` takes no leading axis.
    n_step, gamma: returns are worked out at sample time, so both can be set later.
    autoreset: None if `add` gets true transitions, else Gymnasium's "next_step" or "same_step".
    sampler: None for uniform draws with replacement, `Prioritized` or `LossAdjusted`.
    relabel: a `Hindsight`.
    device: where batches arrive; by default CUDA where there is one.
    storage: "pinned", "device" or "host"; "auto" is pinned for CUDA, else host.
    seed: by default drawn from torch's generator.
    """

    @classmethod
    def for_env(
        cls,
        env: Any,
        capacity: int,
        *,
        store: Mapping[str, Any] | None = None,
        frame_stack: int | Mapping[Any, Any] = 1,
        stack_axis: int | Mapping[Any, Any] = 0,
        extras: Mapping[str, Nest] | None = None,
        overflow: str = "raise",
        **options: Any,
    ) -> Self:
        """A buffer with the spaces, `num_envs` and `autoreset` of a Gymnasium Env or VectorEnv.

        float64 spaces become float32. `store` maps "obs", "action" or a part of them to a narrower
        type. `frame_stack` says how many frames the environment's observations already hold: a
        number for every leaf, or a mapping for some. Other options go to the constructor.
        """
        from rlbuffers.envs.spaces import read_env  # loads Gymnasium

        read = read_env(env, extras, store, frame_stack, stack_axis, overflow)
        return cls(capacity, **read | options)

    @classmethod
    def from_transitions(
        cls,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        extras: Mapping[str, Any] | None = None,
        fields: Mapping[str, Nest] | None = None,
        capacity: int | None = None,
        **options: Any,
    ) -> Self:
        """A buffer of one environment that holds these transitions, each argument [N, ...].

        They are in time order: a transition continues an episode where its obs is the next_obs
        before it. `fields` replaces any of those read from the arrays, in which float64 becomes
        float32. The capacity is by default just enough. Other options go to the constructor.
        """
        from rlbuffers.replay import bulk  # loads Numba

        data = bulk.named(obs, action, reward, next_obs, terminated, truncated, extras or {})
        if "reward" not in (fields or {}) and np.shape(reward)[1:] == (1,):
            data["reward"] = as_array(reward, "reward")[:, 0]  # [B, 1] would broadcast with [B]
        fields = {**bulk.fields_of(data), **(fields or {})}
        steps = bulk.Steps(fields, data)
        if capacity is None:
            capacity = steps.rows * (options.get("num_envs") or 1)
        buffer = cls(capacity, fields, **options)
        buffer._add_steps(steps, 0)
        return buffer

    def add_episode(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        env: int | None = None,
        **extras: Any,
    ) -> None:
        """Adds one whole episode: the arguments of `add`, each [T, ...], as true transitions.

        `terminated` and `truncated` may also be single flags, for the last step. An episode that
        has not ended is closed as truncated, and so is the ring's open one. It goes to the ring of
        `env`, by default the one with the most room. A refused call changes nothing.
        """
        from rlbuffers.replay import bulk  # loads Numba

        data = bulk.named(obs, action, reward, next_obs, terminated, truncated, extras)
        self._add_steps(bulk.Steps(self.fields, data), env)

    @guarded
    def save(self, path: PathLike) -> None:
        """Writes everything to one file, which appears whole or not at all."""
        with replacing(path) as file:
            snapshot.write(self, file)

    @classmethod
    def load(
        cls,
        path: PathLike,
        device: Any = None,
        storage: str = "auto",
        *,
        relabel: Hindsight | None = None,
    ) -> Self:
        """Opens a saved buffer on any device and storage. A damaged file raises `ValueError`.

        No code is run from the file, so a buffer that had a `Hindsight` needs it passed again.
        """
        with open(path, "rb") as file:
            return snapshot.load(cls, file, str(path), device, storage, relabel)

    @guarded
    def restore(self, path: PathLike) -> None:
        """Takes the contents of a saved buffer that is built like this one, in place.

        Captured graphs stay valid. The file is checked whole before anything is changed.
        """
        with open(path, "rb") as file:
            snapshot.restore(self, file, str(path))

    @guarded
    def state_dict(self) -> dict[str, torch.Tensor]:
        """A copy of everything: the bytes of `save`, as a tensor."""
        file = MemoryFile(np.empty(snapshot.size(self), np.uint8))
        snapshot.write(self, file)
        return {"snapshot": torch.from_numpy(file.array)}

    @guarded
    def load_state_dict(self, state: Mapping[str, torch.Tensor]) -> None:
        """As `restore`, from a `state_dict`."""
        data = state.get("snapshot") if isinstance(state, Mapping) else None
        if not isinstance(data, torch.Tensor) or data.dtype != torch.uint8 or data.dim() != 1:
            raise ValueError('This is no state_dict of a buffer: it has no uint8 "snapshot".')
        snapshot.restore(self, MemoryFile(data.contiguous().numpy(force=True)), "The state_dict")

    def __reduce__(self) -> tuple[Any, ...]:
        if multiprocessing.context.get_spawning_popen() is not None:
            raise RuntimeError(
                "A process that is being started would get only a stale copy of this buffer. Use "
                "it in the process that adds to it; for a DataLoader, set num_workers=0."
            )
        data = self.state_dict()["snapshot"].numpy()
        return type(self)._unpickle, (data, str(self.device), self.storage, self.relabel)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        unpickle, (data, *rest) = self.__reduce__()
        return unpickle(data, *copy.deepcopy(rest, memo))

    @classmethod
    def _unpickle(cls, data: np.ndarray, device: str, storage: str, relabel: Any) -> Self:
        # Pickles name this method and these arguments, so both must stay.
        wanted: torch.device | None = torch.device(device)
        if wanted and wanted.type == "cuda" and wanted.index >= torch.cuda.device_count():
            wanted, storage = None, "auto"
        return snapshot.load(cls, MemoryFile(data), "The pickle", wanted, storage, relabel)

    @guarded
    def _add_steps(self, steps: Any, env: int | None) -> None:
        self._writer.add_steps(steps, env)


# Pickles name the class by its public path, which outlasts this module's.
ReplayBuffer.__module__ = "rlbuffers"
