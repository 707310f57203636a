"""The rows that benchmarks store. A step's reward is its number, so a sample can be checked."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlbuffers import Field, ReplayBuffer

EPISODE = 1000


class Workload:
    """Episodes of 1,000 steps that end by a time limit, and all show the same frames.

    Those are random, unless 1,000 `frames` are given.
    """

    def __init__(
        self,
        name: str,
        obs: Field,
        action: Field,
        rows: int,
        batches: list[int],
        frames: np.ndarray | None = None,
    ) -> None:
        self.name, self.rows, self.batches = name, rows, batches
        self.fields = {"obs": obs, "action": action}
        random = np.random.default_rng(0)

        def values(field: Field, shape: tuple[int, ...]) -> np.ndarray:
            dtype = str(field.store).removeprefix("torch.")
            return random.integers(256, size=(EPISODE, *shape), dtype=np.uint8).astype(dtype)

        frame_shape = list(obs.shape)
        frame_shape[obs.stack_axis] //= obs.stack
        if frames is None:
            frames = values(obs, tuple(frame_shape))
        frames = frames.reshape(EPISODE, *frame_shape)
        axis = 1 + obs.stack_axis % len(obs.shape)
        self.obs = np.concatenate([np.roll(frames, -age, 0) for age in range(obs.stack)], axis)
        self.next_obs, self.action = np.roll(self.obs, -1, 0), values(action, action.shape)
        self.truncated = np.arange(EPISODE) == EPISODE - 1

    def rewards(self, rows: int) -> Iterator[np.ndarray]:
        """Those of each episode in turn."""
        for start in range(0, rows, EPISODE):
            yield np.arange(start, start + EPISODE, dtype=np.float32)

    def filled(self, rows: int, **options: Any) -> ReplayBuffer:
        buffer = ReplayBuffer(rows, self.fields, seed=0, **options)
        for reward in self.rewards(rows):
            buffer.add_episode(self.obs, self.action, reward, self.next_obs, False, True)
        return buffer

    def verify(self, who: str, size: int, device: torch.device, *batch: Tensor) -> None:
        """`batch` is obs, action, reward and next_obs, of `size` random steps."""
        obs, action, reward, next_obs = batch
        if any(tensor.device.type != device.type for tensor in batch):
            raise AssertionError(f"{who} did not deliver to {device}.")
        number = reward.flatten().cpu().numpy()
        step = number.astype(np.int64) % EPISODE
        if len(step) != size or (number % 1).any() or len(set(step)) < min(size, EPISODE) / 4:
            raise AssertionError(f"{who} did not return {size} random steps of {self.name}.")
        for got, right in ((obs, self.obs), (action, self.action), (next_obs, self.next_obs)):
            if not np.array_equal(got.cpu().numpy().reshape(right[step].shape), right[step]):
                raise AssertionError(f"{who} returned wrong data for {self.name}.")

    def bus_bytes(self, batch: int) -> int:
        """The least that has to cross: each frame once, and the action."""
        frames = self.fields["obs"].stack
        return batch * (self.obs[0].nbytes // frames * (frames + 1) + self.action[0].nbytes)


def _colour(name: str, shape: tuple[int, ...], stack_axis: int) -> tuple[Any, ...]:
    fields = Field(shape, "uint8", stack=3, stack_axis=stack_axis), Field((6,), "float32")
    return name, *fields, 40_000, [32, 256]


def _vectors(name: str, obs: int, action: int, dtype: str = "float32") -> tuple[Any, ...]:
    fields = Field((obs,), dtype), Field((action,), "float32")
    return name, *fields, 1_000_000, [256, 4096, 32768]


ATARI_FIELDS = Field((4, 84, 84), "uint8", stack=4), Field((), "int64")
_SPECS = {
    "atari": ("Atari", *ATARI_FIELDS, 200_000, [32, 256, 1024]),
    "colour": _colour("colour frames", (9, 84, 84), 0),
    "colour-last": _colour("colour frames, channels last", (84, 84, 9), -1),
    "halfcheetah": _vectors("HalfCheetah", 17, 6),
    "humanoid": _vectors("Humanoid", 348, 17),
    "humanoid16": _vectors("Humanoid, float16", 348, 17, "float16"),
}
NAMES = list(_SPECS)


def workload(name: str) -> Workload:
    return Workload(*_SPECS[name])
