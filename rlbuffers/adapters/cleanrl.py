"""The buffers of CleanRL's off-policy scripts. docs/adapters.md has the lines that change."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rlbuffers.adapters._classic import Classic
from rlbuffers.memory.field import Field
from rlbuffers.replay import buffer
from rlbuffers.replay.samplers import AnySampler, Prioritized, keeps_priorities


class ReplayBufferSamples(NamedTuple):
    observations: Tensor
    actions: Tensor
    next_observations: Tensor
    dones: Tensor
    rewards: Tensor


class ReplayBuffer(Classic):
    """A uint8 space of shape (4, H, W) is taken as four frames, unless `frame_stack` is given.

    The scripts never pass truncation. It is seen where `obs` is not the last `next_obs`.
    `optimize_memory_usage` asks for each observation to be stored once, which it always is.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: Any = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        frame_stack: int | Mapping[str, int] | None = None,
        stack_axis: int | Mapping[str, int] = 0,
        store: Mapping[str, Any] | None = None,
        compress: bool | Mapping[str, bool] = False,
        storage: str = "auto",
        directory: buffer.PathLike | None = None,
        sampler: AnySampler | None = None,
        seed: int | None = None,
    ) -> None:
        if keeps_priorities(sampler):
            raise ValueError("This interface sets no priorities. Use PrioritizedReplayBuffer.")
        if frame_stack is None:
            is_bytes = observation_space.dtype == np.uint8
            frame_stack = _frames_in(observation_space.shape or ()) if is_bytes else 1
        super().__init__(
            buffer_size,
            observation_space,
            action_space,
            device,
            n_envs,
            handle_timeout_termination,
            frame_stack=frame_stack,
            stack_axis=stack_axis,
            store=store,
            compress=compress,
            storage=storage,
            directory=directory,
            sampler=sampler,
            seed=seed,
        )
        len(self.arena)  # takes the memory now, so that a lack of it shows at once

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        finals = ("final_obs", "final_observation", "final_info")
        if isinstance(infos, Mapping) and np.any(done) and not any(key in infos for key in finals):
            warnings.warn(
                "An episode ended, but infos has no final observation. Under Gymnasium's next-step "
                "autoreset, the script goes on to store a step from it to a first observation. "
                'Give the vector environment autoreset_mode="SameStep", and read "final_obs" '
                'for "final_observation".',
                RuntimeWarning,
                stacklevel=2,
            )
        super().add(obs, next_obs, action, reward, done, infos)

    def sample(self, batch_size: int) -> ReplayBufferSamples:
        self._warn_of_weights((batch := self.arena.sample(batch_size)).weight)
        return ReplayBufferSamples(*self._columns(self._delivered(batch)))


class PrioritizedBatch(NamedTuple):
    """`indices` is [B]. Actions, rewards, dones and weights are [B, 1]."""

    observations: Tensor
    actions: Tensor
    rewards: Tensor
    next_observations: Tensor
    dones: Tensor
    indices: Tensor
    weights: Tensor


class PrioritizedReplayBuffer:
    """The buffer of the Rainbow script: one environment, uint8 observations, discrete actions.

    The shape (4, H, W) is taken as four frames, unless `frame_stack` is given. `arena` is the
    `ReplayBuffer` inside.
    """

    __slots__ = ("arena",)  # so that assigning to `alpha`, say, raises and is not ignored

    def __init__(
        self,
        capacity: int,
        obs_shape: Sequence[int],
        device: Any,
        n_step: int,
        gamma: float,
        alpha: float = 0.6,
        beta: float = 0.4,
        eps: float = 1e-6,
        *,
        frame_stack: int | None = None,
        compress: bool = False,
        storage: str = "auto",
        directory: buffer.PathLike | None = None,
        seed: int | None = None,
    ) -> None:
        stack = _frames_in(obs_shape) if frame_stack is None else frame_stack
        obs = Field(obs_shape, "uint8", stack=stack, compress=compress)
        self.arena = buffer.ReplayBuffer(
            capacity,
            {"obs": obs, "action": Field((), "int64")},
            num_envs=1,
            n_step=n_step,
            gamma=gamma,
            sampler=Prioritized(alpha, beta, eps, normalize="batch"),
            device=device,
            storage=storage,
            directory=directory,
            seed=seed,
        )

    @property
    def beta(self) -> float:
        return self.arena.sampler.beta

    @beta.setter
    def beta(self, value: float) -> None:
        self.arena.sampler.beta = value

    @property
    def size(self) -> int:
        return len(self.arena)

    def add(self, obs: Any, action: Any, reward: Any, next_obs: Any, done: Any) -> None:
        """Each has a leading axis of 1. Truncation is seen where `obs` is not the last next_obs."""
        self.arena.add(obs, action, reward, next_obs, done, [False])

    def sample(self, batch_size: int) -> PrioritizedBatch:
        """`gamma ** n_step * (1 - dones)` is each return's true discount.

        The script uses that product for all returns, but one that meets a time limit or the newest
        step is shorter. So `dones` is a float, and slightly negative for those.
        """
        batch = self.arena.sample(batch_size)
        missing_steps = (self.arena.n_step - batch.steps).float()
        # With gamma=0 this would be infinite, and the script's product NaN.
        correction = (self.arena.gamma**-missing_steps).clamp(max=torch.finfo(torch.float32).max)
        return PrioritizedBatch(
            observations=batch.obs,
            actions=batch.action.unsqueeze(1),
            rewards=batch.reward.unsqueeze(1),
            next_observations=batch.next_obs,
            dones=torch.where(batch.terminated, 1.0, 1 - correction).unsqueeze(1),
            indices=batch.key,
            weights=batch.weight.unsqueeze(1),
        )

    def update_priorities(self, indices: Any, priorities: Any) -> None:
        """`priorities` are errors, as an array or a tensor."""
        self.arena.update_priorities(indices, priorities)


def _frames_in(shape: Sequence[int]) -> int:
    """The Atari scripts stack four frames along the first axis."""
    return 4 if len(shape) == 3 and shape[0] == 4 else 1
