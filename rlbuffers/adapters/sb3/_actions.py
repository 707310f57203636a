"""`ActionScale`: SB3 learns from actions between -1 and 1, and the arena has the environment's."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rlbuffers.replay.buffer import ReplayBuffer, rewrite

_KEYS_AT_ONCE = 1024


class ActionScale:
    """The environment's action is `centre + radius * scaled`. Both are flat."""

    def __init__(self, space: spaces.Space) -> None:
        self._space, self._on_devices = space, dict[torch.device, tuple[Tensor, Tensor]]()
        self._scales = isinstance(space, spaces.Box) and space.dtype.kind == "f"
        if isinstance(space, spaces.Box) and self._scales:
            self._scales = space.is_bounded() and bool(
                ((space.low != -1) | (space.high != 1)).any()
            )
        if isinstance(space, spaces.Box) and self._scales:
            low, high = space.low.ravel() / 2, space.high.ravel() / 2
            self._centre, self._radius = high + low, np.where(high > low, high - low, 1)

    def __reduce__(self) -> tuple[Any, ...]:
        return ActionScale, (self._space,)  # without the tensors, whose device may be missing

    def unscaled(self, action: np.ndarray) -> np.ndarray:
        if not self._scales or action.shape[1:] != self._centre.shape:  # `add` names a wrong shape
            return action
        return self._centre + self._radius * action

    def scaled(self, action: Tensor) -> Tensor:
        if not self._scales:
            return action
        if (both := self._on_devices.get(action.device)) is None:
            centre, radius = (torch.tensor(x).to(action) for x in (self._centre, self._radius))
            both = self._on_devices[action.device] = centre, radius
        return (action - both[0]) / both[1]

    def unscale_stored(self, arena: ReplayBuffer) -> None:
        """Rewrites the scaled actions in an arena as the environment's."""
        for keys in arena.keys().split(_KEYS_AT_ONCE) if self._scales else ():
            actions = self.unscaled(arena.get(keys).action.numpy(force=True))
            rewrite(arena, keys, {"action": actions})
