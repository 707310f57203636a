"""`ReplayBuffer`: the public calls. Each checks its arguments, and hands the work on."""

import copy
import functools
import multiprocessing.context
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Concatenate, Literal, ParamSpec, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from rlbuffers.checks import whole_number
from rlbuffers.files import MemoryFile, replacing
from rlbuffers.memory.graph_safety import held_for_graphs
from rlbuffers.memory.nest import Nest
from rlbuffers.memory.pinning import resolve_device
from rlbuffers.memory.values import as_array
from rlbuffers.ops.debug import checked
from rlbuffers.replay import by_key, hindsight, snapshot
from rlbuffers.replay.batch import Batch
from rlbuffers.replay.hindsight import Hindsight
from rlbuffers.replay.layout.draw import GIVEN, NO_RELABEL, Draw
from rlbuffers.replay.layout.schema import Schema
from rlbuffers.replay.samplers import Prioritized, Sampler, formula_of, watch_beta
from rlbuffers.replay.settings import Settings
from rlbuffers.replay.storage import open_storage

PathLike = str | os.PathLike[str]
P = ParamSpec("P")
R = TypeVar("R")
B = TypeVar("B", bound="ReplayBuffer")


def guarded(method: Callable[Concatenate[B, P], R]) -> Callable[Concatenate[B, P], R]:
    """One thread at a time, in the process that made the buffer, and never traced."""
    inner = checked(f"ReplayBuffer.{method.__name__}")(method)

    @functools.wraps(method)
    def call(self: B, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(call)(self, *args, **kwargs)
        if self._pid != os.getpid():
            raise RuntimeError(
                "This buffer was made in another process, and a fork holds only a stale copy of "
                "it. Use it in the process that adds to it; for a DataLoader, set num_workers=0."
            )
        with self._lock:
            if self._closed:
                raise ValueError("This buffer is closed.")
            if self._storage.pending is not None:
                self._storage.commit()
            return inner(self, *args, **kwargs)

    return call


class ReplayBuffer:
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

    def __init__(
        self,
        capacity: int,
        fields: Mapping[str, Nest],
        *,
        num_envs: int | None = None,
        n_step: int = 1,
        gamma: float = 0.99,
        autoreset: str | None = None,
        sampler: Sampler | None = None,
        relabel: Hindsight | None = None,
        device: Any = None,
        storage: str = "auto",
        seed: int | None = None,
    ) -> None:
        from rlbuffers.replay.adding.writer import Writer  # loads Numba

        self._settings = settings = Settings(
            Schema(fields), capacity, num_envs, n_step, gamma, autoreset, sampler, relabel
        )
        if seed is None:
            seed = int(torch.randint(2**62, (), device="cpu"))
        seed = whole_number(seed, "seed")
        self._spec = settings.spec(resolve_device(device))
        with torch.inference_mode(False):
            self._storage = open_storage(storage, self._spec)
        self._writer = Writer(settings.schema, self._storage, settings.num_envs, autoreset)
        self._full_window_row = -1  # where a sequence without padding was last found
        self._storage_name = self._storage.name
        self._pid, self._lock, self._closed = os.getpid(), threading.RLock(), False

        self._storage.seed(seed)
        self.n_step, self.gamma = settings.n_step, settings.gamma
        if sampler:
            for name, value in formula_of(sampler)._asdict().items():
                self._set(name, value)
            watch_beta(sampler, self._set_beta)
        if relabel:
            self._set("relabel_ratio", relabel.ratio)
        self._storage.wait()

    # Adding

    @guarded
    def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        *,
        info: Any = None,
        env_ids: Any = None,
        **extras: Any,
    ) -> None:
        """Copies in one step of every environment, or of those in `env_ids`.

        A call that raises changes nothing. `info` is read only for same-step autoreset.
        """
        step = (obs, action, reward, next_obs, terminated, truncated, extras)
        self._writer.add(step, info, env_ids)

    @guarded
    def end_episodes(self, env_ids: Any = None) -> None:
        """For a caller that has reset its environments: closes their open episodes as truncated."""
        self._writer.end_episodes(env_ids)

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
        from rlbuffers.replay.adding import bulk  # loads Numba

        data = bulk.by_name(obs, action, reward, next_obs, terminated, truncated, extras)
        self._add_trajectory(bulk.Trajectory(self.fields, data), env)

    # Drawing

    @guarded
    def sample(self, batch_size: int) -> Batch:
        """Draws n-step transitions, with replacement. It never waits for the GPU."""
        batch = self._storage.batch(self._spec.draw, (self._drawable(batch_size),))
        relabel = self._settings.relabel
        return hindsight.relabel(batch, relabel) if relabel else batch

    @guarded
    def sample_sequences(
        self,
        batch_size: int,
        length: int,
        *,
        across_episodes: bool = False,
        full: bool = False,
        final_step: bool = False,
    ) -> Batch:
        """Draws runs of single steps, [B, T, ...], with `mask`, `is_first` and `is_last`.

        A run stops at its episode's end or the newest step, and the rest is zeros.
        across_episodes: runs on past an episode's end.
        full: draws only runs without padding.
        final_step: gives each final observation a slot of its own, with a zero action.
        """
        from rlbuffers.replay.sampling.plan_cpu import find_full_window  # loads Numba

        length = whole_number(length, "length", 1)
        if length > (ring_rows := self._spec.ring_rows):
            raise ValueError(f"length is {length}, but a ring has only {ring_rows} rows.")
        if self.relabel:
            raise ValueError("Hindsight relabels single transitions, so it cannot draw sequences.")
        batch_shape = (self._drawable(batch_size), length)
        options = map(bool, (across_episodes, full, final_step))
        draw = Draw(self._spec.draw.source, NO_RELABEL, True, *options)
        if full:
            index = self._storage.index.words
            self._full_window_row = find_full_window(index, length, draw, self._full_window_row)
        if full and self._full_window_row < 0:
            raise ValueError(
                f"full=True needs a run of {length} steps, and the buffer holds none. Add more, "
                f"shorten the length, or pass across_episodes=True."
            )
        return self._storage.batch(draw, batch_shape)

    @guarded
    def update_priorities(self, keys: Any, errors: Any) -> None:
        """Sets priorities from errors. A key of -1, or of an overwritten row, is ignored."""
        if self._settings.sampler is None:
            raise ValueError("This buffer draws uniformly. Give it sampler=Prioritized() first.")
        self._storage.set_priorities(*by_key.keys_and_errors(keys, errors))

    @guarded
    def keys(self) -> Tensor:
        """The keys of all transitions: ring after ring, each oldest first."""
        return torch.from_numpy(self._storage.index.keys()).to(self.device)

    @guarded
    def get(self, keys: Any) -> Batch:
        """The n-step transitions with these keys, as they were added, each with weight 1."""
        held = by_key.held_keys(self._storage.index, keys)
        return self._storage.batch(Draw(GIVEN), (len(held),), held)

    @guarded
    def update(self, keys: Any, /, **extras: Any) -> None:
        """Rewrites extras. A key of -1, or of an overwritten row, is ignored."""
        keys = by_key.as_keys(keys)
        if values := by_key.new_extras(self._settings.schema, keys, extras):
            self._storage.rewrite(keys.view(-1), values)

    @guarded
    def __len__(self) -> int:
        """The transitions that can be drawn now."""
        return len(self._storage.index)

    @guarded
    def stats(self) -> dict[str, int]:
        """`size`, `added`, `evicted`, `episodes`, `breaks`, and whether every ring is `full`."""
        rings = self._storage.index.rings
        counts = {n: int(rings[n].sum()) for n in ("added", "evicted", "episodes", "breaks")}
        full = bool(rings["head"].min() >= self._spec.ring_rows)
        return {"size": len(self), **counts, "full": full}

    # Other ways to make one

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
        from rlbuffers.replay.adding import bulk  # loads Numba

        data = bulk.by_name(obs, action, reward, next_obs, terminated, truncated, extras or {})
        if "reward" not in (fields or {}) and np.shape(reward)[1:] == (1,):
            data["reward"] = as_array(reward, "reward")[:, 0]  # [B, 1] would broadcast with [B]
        fields = {**bulk.fields_of(data), **(fields or {})}
        trajectory = bulk.Trajectory(fields, data)
        if capacity is None:
            capacity = trajectory.rows * (options.get("num_envs") or 1)
        buffer = cls(capacity, fields, **options)
        buffer._add_trajectory(trajectory, 0)
        return buffer

    # Saving and closing

    @guarded
    def save(self, path: PathLike) -> None:
        """Writes everything to one file, which appears whole or not at all."""
        with replacing(path) as file:
            snapshot.write(file, self._settings, self._storage)

    @classmethod
    def load(
        cls,
        path: PathLike,
        device: Any = None,
        storage: str = "auto",
        *,
        relabel: Hindsight | Literal[False] | None = None,
    ) -> Self:
        """Opens a saved buffer on any device and storage. A damaged file raises `ValueError`.

        No code is run from the file, so a buffer that had a `Hindsight` needs it passed again,
        or `relabel=False` to do without.
        """
        with open(path, "rb") as file:
            return cls._load(file, str(path), device, storage, relabel)

    @guarded
    def restore(self, path: PathLike) -> None:
        """Takes the contents of a saved buffer that is built like this one, in place.

        Captured graphs stay valid. The file is checked whole before anything is changed.
        """
        with open(path, "rb") as file:
            self._restore(file, str(path))

    @guarded
    def state_dict(self) -> dict[str, torch.Tensor]:
        """A copy of everything: the bytes of `save`, as a tensor."""
        file = MemoryFile(np.empty(snapshot.size(self._settings, self._storage), np.uint8))
        snapshot.write(file, self._settings, self._storage)
        return {"snapshot": torch.from_numpy(file.array)}

    @guarded
    def load_state_dict(self, state: Mapping[str, torch.Tensor]) -> None:
        """As `restore`, from a `state_dict`."""
        self._restore(_snapshot_in(state), "The state_dict")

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
        return cls._load(MemoryFile(data), "The pickle", wanted, storage, relabel)

    def close(self) -> None:
        """Gives the memory back once the GPU is done with it. Replay no graph of it afterwards."""
        with self._lock:
            if not self._closed and self._pid == os.getpid():
                self._storage.wait()
                held_for_graphs.discard(self._storage)
                self._closed = True
                del self._storage, self._writer

    # Settings

    @property
    def n_step(self) -> int:
        return self._settings.n_step

    @n_step.setter
    def n_step(self, value: int) -> None:
        self._set("n_step", value := self._settings.checked_n_step(value))
        self._settings.n_step = value

    @property
    def gamma(self) -> float:
        return self._settings.gamma

    @gamma.setter
    def gamma(self, value: float) -> None:
        self._set("gamma", value := self._settings.checked_gamma(value))
        self._settings.gamma = value

    @property
    def nbytes(self) -> int:
        """The size of the arena, the index and the priorities, each counted once."""
        return self._spec.arena_bytes + self._spec.index_bytes + self._spec.tree_bytes

    @property
    def capacity(self) -> int:
        return self._settings.capacity

    @property
    def fields(self) -> dict[str, Nest]:
        return self._settings.schema.fields

    @property
    def num_envs(self) -> int | None:
        return self._settings.num_envs

    @property
    def autoreset(self) -> str | None:
        return self._settings.autoreset

    @property
    def sampler(self) -> Any:
        return self._settings.sampler

    @property
    def relabel(self) -> Hindsight | None:
        return self._settings.relabel

    @property
    def device(self) -> torch.device:
        return self._spec.device

    @property
    def storage(self) -> str:
        """The storage in use: "pinned", "device" or "host"."""
        return self._storage_name

    def __repr__(self) -> str:
        held = "closed" if self._closed else f"{len(self._storage.index):,} transitions"
        return f"ReplayBuffer({held}, {self.capacity:,} rows, {self.storage} -> {self.device})"

    @guarded
    def _set(self, name: str, value: float) -> None:
        self._storage.set(name, value)

    def _set_beta(self, beta: float) -> None:
        if not self._closed:
            self._set("beta", beta)

    def _drawable(self, batch_size: Any) -> int:
        if not self._storage.index.header["transitions"]:
            raise ValueError("The buffer holds no transition yet. Call add() before sampling.")
        return whole_number(batch_size, "batch_size", 1)

    @guarded
    def _add_trajectory(self, trajectory: Any, env: int | None) -> None:
        self._writer.add_trajectory(trajectory, env)

    @classmethod
    def _load(cls, file: Any, source: str, device: Any, storage: str, relabel: Any) -> Self:
        reader = snapshot.Reader(file, source)
        if reader.header.relabel and relabel is None:
            raise ValueError(
                f"{source} was saved with a Hindsight ({reader.header.relabel}), whose functions "
                f"are not stored. Pass it again: load(..., relabel=Hindsight(reward_fn, ...))."
            )
        saved = reader.header.settings
        buffer = cls(
            saved.capacity,
            saved.schema.fields,
            num_envs=saved.num_envs,
            n_step=saved.n_step,
            gamma=saved.gamma,
            autoreset=saved.autoreset,
            sampler=saved.sampler,
            relabel=relabel or None,
            device=device,
            storage=storage,
            seed=0,
        )
        reader.read_into(buffer._storage)
        return buffer

    def _restore(self, file: Any, source: str) -> None:
        reader = snapshot.Reader(file, source)
        reader.verify_for(self._settings)
        saved = reader.header.settings
        self.n_step, self.gamma = saved.n_step, saved.gamma
        if isinstance(saved.sampler, Prioritized):
            self.sampler.beta = saved.sampler.beta
        try:
            reader.read_into(self._storage)
        except BaseException:
            self.close()  # half of two buffers must never be sampled
            raise


def episode_batches(buffer: ReplayBuffer) -> Iterator[Batch]:
    """Each episode as single steps: ring after ring, oldest first. Do not add meanwhile."""
    buffer.stats()  # raises if the buffer is closed, or belongs to another process
    for keys in buffer._storage.index.episode_keys():
        with buffer._lock:  # no other thread may draw while n_step is changed
            n_step, buffer.n_step = buffer.n_step, 1
            try:
                batch = buffer.get(keys)
            finally:
                buffer.n_step = n_step
        yield batch


def saved_settings(state: Mapping[str, Any]) -> Settings:
    """Those of the buffer that gave this `state_dict`."""
    return snapshot.Reader(_snapshot_in(state), "The state_dict").header.settings


def _snapshot_in(state: Mapping[str, Any]) -> MemoryFile:
    data = state.get("snapshot") if isinstance(state, Mapping) else None
    if not isinstance(data, torch.Tensor) or data.dtype != torch.uint8 or data.dim() != 1:
        raise ValueError('This is no state_dict of a buffer: it has no uint8 "snapshot".')
    return MemoryFile(data.contiguous().numpy(force=True))


# Pickles name the class by its public path, which outlasts this module's.
ReplayBuffer.__module__ = "rlbuffers"
