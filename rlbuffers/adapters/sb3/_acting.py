"""`Acting`: a policy's `_predict` from arrays to an array, as one graph with its copies."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rlbuffers.graphs.captured import MAX_GRAPHS
from rlbuffers.memory.pinning import pinned_bytes

_MOST_BYTES = 16 << 20


class _Trip:
    """The host's memory for one kind of call. A Box's observation has the key None."""

    def __init__(self, parts: dict[Any, np.ndarray], device: torch.device) -> None:
        examples = {
            key: torch.from_numpy(np.empty_like(part, part.dtype.newbyteorder("=")))
            for key, part in parts.items()
        }
        self.obs = {key: _on_host(example, device) for key, example in examples.items()}
        self.arrays = [tensor.numpy() for tensor in self.obs.values()]
        self.actions: Tensor | None = None


class Acting:
    """`model` is a weak proxy. `wrap` makes the captured form of a function."""

    def __init__(self, model: Any, device: torch.device, wrap: Callable[[Any], Any]) -> None:
        self._model = model
        self._device = device
        self._lock = threading.RLock()
        self._trips: dict[Any, _Trip] = {}  # by the kind of call
        self._recent: deque[Any] = deque(maxlen=MAX_GRAPHS)  # other kinds
        self.run = wrap(self._run)

    def __call__(self, obs: Any, deterministic: bool, meanwhile: Callable[[], None]) -> Any:
        """The actions, or None where the plain policy is to serve."""
        parts = obs if isinstance(obs, dict) else {None: obs}
        kind = tuple([(key, part.shape, part.dtype) for key, part in parts.items()])
        with self._lock:
            if (trip := self._trips.get(kind)) is None:
                if not self._is_worth_a_graph(kind, parts):
                    return None
                trip = self._trips[kind] = _Trip(parts, self._device)
            for array, part in zip(trip.arrays, parts.values(), strict=True):
                array[...] = part
            self.run(trip, deterministic)
            meanwhile()
            if self._device.type == "cuda":
                torch.cuda.current_stream(self._device).synchronize()
            assert trip.actions is not None
            return trip.actions.numpy().copy()

    def _is_worth_a_graph(self, kind: Any, parts: dict[Any, np.ndarray]) -> bool:
        """A graph keeps its memory, so a batch that is large or comes only once gets none."""
        has_come_before = kind in self._recent
        self._recent.append(kind)
        has_room = 2 * len(self._trips) < MAX_GRAPHS  # each may explore or not
        return has_come_before and has_room and sum(x.nbytes for x in parts.values()) < _MOST_BYTES

    @torch.no_grad()
    def _run(self, trip: _Trip, deterministic: bool) -> None:
        def batch(key: Any, space: spaces.Space) -> Tensor:
            moved = trip.obs[key].to(self._device, non_blocking=True)
            return moved.reshape(-1, *space.shape or ())

        policy, space = self._model.policy, self._model.observation_space
        policy.set_training_mode(False)
        if isinstance(space, spaces.Dict):
            obs: Any = {key: batch(key, space[key]) for key in trip.obs}
        else:
            obs = batch(None, space)
        actions = policy._predict(obs, deterministic=deterministic)  # noqa: SLF001
        kept = trip.actions
        if kept is None or (kept.shape, kept.dtype) != (actions.shape, actions.dtype):
            kept = trip.actions = _on_host(actions, self._device)
        kept.copy_(actions, non_blocking=True)


def _on_host(like: Tensor, device: torch.device) -> Tensor:
    """A tensor that `device` can copy to and from, with its axes in the order of `like`'s."""
    with torch.inference_mode(False):
        plain = torch.empty_like(like, device="cpu")
        if device.type != "cuda" or not plain.numel():
            return plain
        pinned = pinned_bytes(plain.nbytes, device).view(plain.dtype)
        return pinned.as_strided(plain.shape, plain.stride())
