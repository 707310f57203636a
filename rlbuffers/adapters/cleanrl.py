"""The buffer of CleanRL's DQN, SAC and TD3 scripts. Only the import changes."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from torch import Tensor

from rlbuffers.adapters._classic import Classic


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
        storage: str = "auto",
        seed: int | None = None,
    ) -> None:
        if frame_stack is None:
            shape = observation_space.shape or ()
            is_atari = observation_space.dtype == np.uint8 and len(shape) == 3 and shape[0] == 4
            frame_stack = 4 if is_atari else 1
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
            storage=storage,
            seed=seed,
        )

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        finals = ("final_obs", "final_observation", "final_info")
        if isinstance(infos, Mapping) and np.any(done) and not any(key in infos for key in finals):
            warnings.warn(
                "An episode ended, but infos has no final observation. Under Gymnasium's next-step "
                "autoreset, the script goes on to store a step from it to a first observation. "
                'Give the vector environment autoreset_mode="SameStep".',
                RuntimeWarning,
                stacklevel=2,
            )
        super().add(obs, next_obs, action, reward, done, infos)

    def sample(self, batch_size: int) -> ReplayBufferSamples:
        return ReplayBufferSamples(*self._columns(self.arena.sample(batch_size)))
