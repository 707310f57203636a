"""The heart of `ReplayBuffer`: its settings, adding to it, and drawing from it."""

import functools
import os
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor

from rlbuffers.checks import real_number, whole_number
from rlbuffers.memory.nest import Nest
from rlbuffers.memory.pinning import held_for_graphs, resolve_device
from rlbuffers.ops.debug import checked
from rlbuffers.replay import by_key, hindsight
from rlbuffers.replay import index as ix
from rlbuffers.replay.batch import Batch
from rlbuffers.replay.draw import GIVEN, NO_RELABEL, PRIORITY, UNIFORM, Draw
from rlbuffers.replay.hindsight import Hindsight
from rlbuffers.replay.samplers import Sampler
from rlbuffers.replay.schema import Schema
from rlbuffers.replay.storage import Spec, open_storage

P = ParamSpec("P")
R = TypeVar("R")
B = TypeVar("B", bound="Core")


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


class Core:
    """See `ReplayBuffer`, which adds the other ways to make one and to save it."""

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
        from rlbuffers.replay.writer import Writer  # loads Numba

        self._schema = schema = Schema(fields)
        self._capacity = whole_number(capacity, "capacity", 1)
        self._num_envs = None if num_envs is None else whole_number(num_envs, "num_envs", 1)
        envs = self._num_envs or 1
        if self._capacity // envs <= schema.stack:
            raise ValueError(
                f"capacity is {capacity}, but one transition takes {schema.stack + 1} rows, so "
                f"{envs} environments need at least {envs * (schema.stack + 1)}."
            )
        if autoreset not in (None, "next_step", "same_step"):
            raise ValueError(f'autoreset must be None, "next_step" or "same_step": {autoreset!r}.')
        if not isinstance(sampler, Sampler | None):
            raise ValueError(f"sampler must be None, Prioritized() or LossAdjusted(): {sampler!r}.")
        if not isinstance(relabel, Hindsight | None):
            raise ValueError(f"relabel must be None or a Hindsight, but is {relabel!r}.")
        self._autoreset, self._sampler, self._relabel = autoreset, sampler, relabel
        n_step, gamma = self._checked_n_step(n_step), real_number(gamma, "gamma", 0, 1)
        if seed is None:
            seed = int(torch.randint(2**62, (), device="cpu"))
        stream = np.random.SeedSequence(whole_number(seed, "seed") % 2**64).generate_state(1, "u8")

        self._draw = Draw(
            PRIORITY if sampler else UNIFORM,
            hindsight.STRATEGIES[relabel.strategy] if relabel else NO_RELABEL,
        )
        goal = hindsight.goal_leaf(schema) if relabel else None
        ring, device = self._capacity // envs, resolve_device(device)
        self._spec = Spec(schema, envs, ring, device, self._draw, sampler is not None, goal)
        with torch.inference_mode(False):
            self._storage = open_storage(storage, self._spec)
        self._writer = Writer(schema, self._storage, self._num_envs, autoreset)
        self._window = 0  # where in the list a full sequence was last found
        self._storage_name = self._storage.name
        self._pid, self._lock, self._closed = os.getpid(), threading.RLock(), False

        state = np.zeros(3, np.int64)
        state[ix.SEED], state.view(np.float64)[ix.HIGHEST] = stream.view(np.int64)[0], 1.0
        self._storage.state.copy_(torch.from_numpy(state))
        self.n_step, self.gamma = n_step, gamma
        if sampler:
            self._set(ix.ALPHA, sampler._alpha)
            self._set(ix.BETA, sampler._beta)
            self._set(ix.EPS, sampler._eps)
            self._set(ix.FLOOR, sampler._floor)
            sampler._watchers.append(weakref.WeakMethod(self._set_beta))
        if relabel:
            self._set(ix.RATIO, relabel.ratio)
        self._storage.wait()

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

    @guarded
    def sample(self, batch_size: int) -> Batch:
        """Draws n-step transitions, with replacement. It never waits for the GPU."""
        batch = self._storage.batch(self._draw, (self._drawable(batch_size),))
        return hindsight.relabel(batch, self._relabel) if self._relabel else batch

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
        from rlbuffers.replay.kernels.plan_cpu import find_full_window

        length = whole_number(length, "length", 1)
        if length > self._spec.ring:
            raise ValueError(f"length is {length}, but a ring has only {self._spec.ring} rows.")
        if self._relabel:
            raise ValueError("Hindsight relabels single transitions, so it cannot draw sequences.")
        lead = (self._drawable(batch_size), length)
        options = map(bool, (across_episodes, full, final_step))
        draw = Draw(self._draw.source, NO_RELABEL, True, *options)
        if full:
            self._window = find_full_window(self._storage.index, length, draw, self._window)
        if full and self._window < 0:
            raise ValueError(
                f"full=True needs a run of {length} steps, and the buffer holds none. Add more, "
                f"shorten the length, or pass across_episodes=True."
            )
        return self._storage.batch(draw, lead)

    @guarded
    def update_priorities(self, keys: Any, errors: Any) -> None:
        """Sets priorities from errors. A key of -1, or of an overwritten row, is ignored."""
        if self._sampler is None:
            raise ValueError("This buffer draws uniformly. Give it sampler=Prioritized() first.")
        self._storage.set_priorities(*by_key.keys_and_errors(keys, errors))

    @guarded
    def keys(self) -> Tensor:
        """The keys of all transitions: ring after ring, each oldest first."""
        return by_key.all_keys(self._storage.index).to(self.device)

    @guarded
    def get(self, keys: Any) -> Batch:
        """The n-step transitions with these keys, as they were added, each with weight 1."""
        held = by_key.held_keys(self._storage.index, keys)
        return self._storage.batch(Draw(GIVEN), (len(held),), held)

    @guarded
    def update(self, keys: Any, /, **extras: Any) -> None:
        """Rewrites extras. A key of -1, or of an overwritten row, is ignored."""
        keys = by_key.as_keys(keys)
        if values := by_key.new_extras(self._schema, keys, extras):
            self._storage.rewrite(keys.view(-1), values)

    @guarded
    def __len__(self) -> int:
        """The transitions that can be drawn now."""
        return int(self._storage.index[ix.COUNT])

    @guarded
    def stats(self) -> dict[str, int]:
        """`size`, `added`, `evicted`, `episodes`, `breaks`, and whether every ring is `full`."""
        rings, size = self._writer.rings, len(self)
        added, episodes, breaks = rings.totals.tolist()
        full = bool(rings.envs[:, ix.HEAD].min() >= self._spec.ring)
        counts = {"size": size, "added": added, "evicted": added - size, "episodes": episodes}
        return counts | {"breaks": breaks, "full": full}

    def close(self) -> None:
        """Gives the memory back once the GPU is done with it. Replay no graph of it afterwards."""
        with self._lock:
            if not self._closed and self._pid == os.getpid():
                self._storage.wait()
                held_for_graphs.discard(self._storage)
                self._closed = True
                del self._storage, self._writer

    @property
    def n_step(self) -> int:
        return self._n_step

    @n_step.setter
    def n_step(self, value: int) -> None:
        self._set(ix.N_STEP, value := self._checked_n_step(value))
        self._n_step = value

    @property
    def gamma(self) -> float:
        return self._gamma

    @gamma.setter
    def gamma(self, value: float) -> None:
        self._set(ix.GAMMA, value := real_number(value, "gamma", 0, 1))
        self._gamma = value

    @property
    def nbytes(self) -> int:
        """The size of the arena, the index and the priorities."""
        return self._spec.arena_bytes + 8 * (self._spec.index_words + self._spec.tree_words)

    @property
    def capacity(self) -> int:
        return self._capacity

    @property
    def fields(self) -> dict[str, Nest]:
        return self._schema.fields

    @property
    def num_envs(self) -> int | None:
        return self._num_envs

    @property
    def autoreset(self) -> str | None:
        return self._autoreset

    @property
    def sampler(self) -> Any:
        return self._sampler

    @property
    def relabel(self) -> Hindsight | None:
        return self._relabel

    @property
    def device(self) -> torch.device:
        return self._spec.device

    @property
    def storage(self) -> str:
        """The storage in use: "pinned", "device" or "host"."""
        return self._storage_name

    def __repr__(self) -> str:
        held = "closed" if self._closed else f"{self._storage.index[ix.COUNT]:,} transitions"
        return f"ReplayBuffer({held}, {self.capacity:,} rows, {self.storage} -> {self.device})"

    @guarded
    def _set(self, word: int, value: float) -> None:
        self._storage.set(word, value)

    def _set_beta(self, beta: float) -> None:
        if not self._closed:
            self._set(ix.BETA, beta)

    def _checked_n_step(self, value: Any) -> int:
        n_step = whole_number(value, "n_step", 1)
        if self._relabel and n_step > 1:
            raise ValueError(f"Hindsight works out one reward, so it needs n_step=1, not {n_step}.")
        return min(n_step, ix.MAX_ROWS)

    def _drawable(self, batch_size: Any) -> int:
        if not self._storage.index[ix.COUNT]:
            raise ValueError("The buffer holds no transition yet. Call add() before sampling.")
        return whole_number(batch_size, "batch_size", 1)
