"""The buffer interface that Stable-Baselines3 defined, and CleanRL's scripts use too."""

import functools
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rlbuffers.checks import whole_number
from rlbuffers.envs.spaces import fields_of, with_options
from rlbuffers.memory.field import Field
from rlbuffers.memory.nest import filled, leaf_values, named_fields
from rlbuffers.memory.pinning import resolve_device
from rlbuffers.memory.transfer import transfer
from rlbuffers.memory.values import as_array
from rlbuffers.replay.batch import Batch
from rlbuffers.replay.buffer import ReplayBuffer
from rlbuffers.replay.layout.schema import Schema
from rlbuffers.replay.samplers import picks
from rlbuffers.replay.settings import Settings
from rlbuffers.replay.store import check_storage


class Classic:
    """`arena` is the `ReplayBuffer` inside. `buffer_size` counts its rows, for each environment."""

    _has_seen_weights = False

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: Any,
        n_envs: int,
        handle_timeout_termination: bool,
        *,
        frame_stack: Any,
        stack_axis: Any,
        store: Mapping[str, Any] | None,
        compress: Any,
        **options: Any,
    ) -> None:
        self.n_envs = whole_number(n_envs, "n_envs", 1)
        self.device = resolve_device(None if device == "auto" else device)
        self.handle_timeout_termination = handle_timeout_termination
        action = fields_of(action_space, "action")
        if not isinstance(action, Field):
            raise ValueError(f"This interface has flat actions, so it cannot take {action_space}.")
        fields = {
            "obs": _obs_fields(observation_space, "obs"),
            "action": Field((int(np.prod(action.shape)),), action.dtype),
        }
        self._fields = with_options(fields, store, frame_stack, stack_axis, compress=compress)
        stack = max(field.stack for _, field in named_fields(self._fields["obs"], "obs"))
        self.buffer_size = max(whole_number(buffer_size, "buffer_size", 1) // n_envs, stack + 1)
        self._options: dict[str, Any] = {"n_step": 1, "gamma": 0.99, "sampler": None}
        self._check_options(**options)
        self.pos, self.full = 0, False

    @functools.cached_property
    def arena(self) -> ReplayBuffer:
        capacity, envs = self.buffer_size * self.n_envs, self.n_envs
        options = dict(self._options)
        if options["seed"] is None:  # these libraries' own buffers draw from NumPy's generator
            options["seed"] = int(np.random.randint(2**62))
        device = self._arena_device
        return ReplayBuffer(capacity, self._fields, num_envs=envs, device=device, **options)

    @property
    def _arena_device(self) -> torch.device:
        return self.device

    @property
    def is_open(self) -> bool:
        """Whether `arena` has been made."""
        return "arena" in vars(self)

    def _check_options(self, **options: Any) -> None:
        """Keeps options for `arena`. Wrong ones raise now, and not at its first use."""
        self._options = given = self._options | options
        rest = {name: given[name] for name in ("n_step", "gamma", "sampler")}
        rest["relabel"] = given.get("relabel")
        capacity = self.buffer_size * self.n_envs
        Settings(Schema(self._fields), capacity, self.n_envs, autoreset=None, **rest)
        check_storage(given["storage"], self._arena_device, given.get("directory"))

    def size(self) -> int:
        """The transitions that can be drawn, for each environment."""
        return len(self.arena) // self.n_envs if self.is_open else 0

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: Any) -> None:
        done = self._per_env(done, "done", ())
        terminated, truncated = done, np.zeros(self.n_envs, bool)
        if self.handle_timeout_termination and np.count_nonzero(done):
            truncated = np.logical_and(done, self._timeouts(infos))
            terminated = done * ~truncated
        obs, next_obs = self._observation(obs, "obs"), self._observation(next_obs, "next_obs")
        action = self._per_env(action, "action", self._fields["action"].shape)
        reward = self._per_env(reward, "reward", ())
        self._add(obs, action, reward, next_obs, terminated, truncated)
        self.pos = (self.pos + 1) % self.buffer_size
        self.full = self.full or self.pos == 0

    def _warn_of_weights(self, weights: Tensor) -> None:
        """This interface has no place for them. Looking waits for the GPU, so it is done once."""
        if not self._has_seen_weights and picks(sampler := self.arena.sampler):
            self._has_seen_weights = True
            if (weights != 1).any():
                message = f"{type(sampler).__name__}.pick gives weights, but sample() drops them."
                warnings.warn(message, RuntimeWarning, stacklevel=3)

    def _columns(self, batch: Batch) -> tuple[Any, Tensor, Any, Tensor, Tensor]:
        """Observations, actions, next observations, dones and rewards. The last two are [B, 1]."""
        dones = batch.terminated.float().unsqueeze(1)
        return batch.obs, batch.action, batch.next_obs, dones, batch.reward.unsqueeze(1)

    def _delivered(self, nest: Any) -> Any:
        """The arena may have another device, as one that was loaded for another does."""
        return nest if self.arena.device == self.device else transfer(nest, self.device)

    def _add(self, obs: Any, action: Any, reward: Any, next_obs: Any, *flags: Any) -> None:
        self.arena.add(obs, action, reward, next_obs, *flags)

    def _timeouts(self, infos: Any) -> np.ndarray:
        """A flag may also be an array of one element."""
        if isinstance(infos, Mapping):
            return np.ravel(infos.get("TimeLimit.truncated", False))
        return np.array([bool(info.get("TimeLimit.truncated", False)) for info in infos or [{}]])

    def _observation(self, obs: Any, name: str) -> Any:
        if type(nest := self._fields["obs"]) is Field:
            return self._per_env(obs, name, nest.shape)
        pairs = zip(named_fields(nest, name), leaf_values(nest, obs, name), strict=True)
        return filled(nest, (self._per_env(value, n, field.shape) for (n, field), value in pairs))

    def _per_env(self, value: Any, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """These libraries add and drop axes of size 1 freely. `add` refuses other shapes."""
        array = value if type(value) is np.ndarray else as_array(value, name)
        wanted = (self.n_envs, *shape)
        if array.shape == wanted:
            return array
        alike = [n for n in array.shape if n != 1] == [n for n in wanted if n != 1]
        flat = name == "action" and array.size == np.prod(wanted) and self.n_envs in (1, len(array))
        return array.reshape(wanted) if alike or flat else array


def _obs_fields(space: spaces.Space, name: str) -> Any:
    """As these libraries keep them: float64 stays, and a Discrete has the shape (1,)."""
    if isinstance(space, spaces.Dict):
        return {key: _obs_fields(part, f"{name}.{key}") for key, part in space.items()}
    field = fields_of(space, name, keep_float64=True)
    if not isinstance(field, Field):
        raise ValueError(f"This interface has no tuples, so it cannot take {space}. Use a Dict.")
    return Field((1,) if isinstance(space, spaces.Discrete) else field.shape, field.dtype)
