"""`ArenaReplayBuffer`, for the DQN, SAC, TD3 and DDPG of Stable-Baselines3."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from rlbuffers.adapters._classic import Classic
from rlbuffers.adapters._extras import needs_extra
from rlbuffers.memory.field import Field
from rlbuffers.ops.torch_internals import pytree
from rlbuffers.replay.batch import Batch
from rlbuffers.replay.buffer import ReplayBuffer

with needs_extra("sb3"):
    from stable_baselines3.common import buffers
    from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape
    from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
    from stable_baselines3.common.vec_env import VecNormalize


class ArenaReplayBuffer(Classic, buffers.ReplayBuffer):
    """Pass it as `replay_buffer_class`, and the keyword-only options as `replay_buffer_kwargs`.

    frame_stack: how many frames an observation holds; a mapping for some keys of a Dict.
    stack_axis: by default where `VecFrameStack` puts them: an image's channels, else the last.
    n_steps, gamma: SB3 does not pass its own to a custom buffer, so give both here.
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
        frame_stack: int | Mapping[str, int] = 1,
        stack_axis: int | Mapping[str, int] | None = None,
        n_steps: int = 1,
        gamma: float | None = None,
        store: Mapping[str, Any] | None = None,
        storage: str = "auto",
        seed: int | None = None,
        **unknown: Any,
    ) -> None:
        if unknown:
            raise ValueError(f"ArenaReplayBuffer cannot honour {', '.join(unknown)}.")
        if n_steps != 1 and gamma is None:
            raise ValueError("n_steps needs the model's gamma in replay_buffer_kwargs too.")
        options = {
            "frame_stack": frame_stack,
            "stack_axis": _stack_axis(observation_space) if stack_axis is None else stack_axis,
            "n_step": n_steps,
            "gamma": 1.0 if gamma is None else gamma,
        }
        super().__init__(
            buffer_size,
            observation_space,
            action_space,
            device,
            n_envs,
            handle_timeout_termination,
            store=store,
            storage=storage,
            seed=seed,
            **options,
        )
        self.observation_space, self.action_space = observation_space, action_space
        self.obs_shape: Any = get_obs_shape(observation_space)
        self.action_dim = get_action_dim(action_space)
        self.optimize_memory_usage, self._seed = optimize_memory_usage, seed

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        arena = self.arena
        if env is None or not env.norm_reward:
            batch = arena.sample(batch_size)
        elif arena.n_step == 1:
            batch = arena.sample(batch_size)
            batch.reward = _scaled(batch.reward, env)
        else:  # each reward is clipped before they are summed
            batch = _returns(arena.sample_sequences(batch_size, arena.n_step), arena.gamma, env)
        if env is not None and env.norm_obs:
            batch.obs, batch.next_obs = (
                _normalized(batch.obs, env),
                _normalized(batch.next_obs, env),
            )
        # SB3 applies `dones` itself, and its own gamma where there are no discounts.
        discounts = (
            None if arena.n_step == 1 else (arena.gamma**batch.steps).to(self.device)[:, None]
        )
        is_dict = isinstance(self.observation_space, spaces.Dict)
        kind = DictReplayBufferSamples if is_dict else ReplayBufferSamples
        return kind(*self._columns(batch), discounts)

    def reset(self) -> None:
        old = self.arena
        options: dict[str, Any] = {"n_step": old.n_step, "gamma": old.gamma, "seed": self._seed}
        options |= {"num_envs": self.n_envs, "device": old.device, "storage": old.storage}
        old.close()
        self.arena = ReplayBuffer(old.capacity, self._fields, **options)
        self.pos, self.full = 0, False

    @property
    def dones(self) -> Any:  # type: ignore[override]
        """With `optimize_memory_usage`, SB3 writes here to end the episodes before it resets."""
        return _Ender(self.arena)

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> Any:
        raise NotImplementedError("_get_samples takes positions. Use arena.get(arena.keys()).")

    def _final_observation(self, obs: Any, next_obs: Any, ended: np.ndarray) -> Any:
        """Under `VecNormalize`, SB3 normalises a final observation and then undoes that, with
        rounding and clipping. Its older frames are known exactly from `obs`."""

        def restored(field: Field, old: np.ndarray, new: np.ndarray) -> np.ndarray:
            if field.stack == 1 or not field.dtype.is_floating_point or old.shape != new.shape:
                return new
            new = new.copy()
            before, after = (np.moveaxis(stack, field.stack_axis + 1, 1) for stack in (old, new))
            frame = before.shape[1] // field.stack
            after[ended, :-frame] = before[ended, frame:]
            return new

        return pytree.tree_map(restored, self._fields["obs"], obs, next_obs)


class _Ender:
    def __init__(self, arena: ReplayBuffer) -> None:
        self._arena = arena

    def __setitem__(self, position: int, done: bool) -> None:
        self._arena.end_episodes()


def _stack_axis(space: spaces.Space) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _stack_axis(part) for key, part in space.items()}
    shape = space.shape or ()
    return 0 if space.dtype == np.uint8 and len(shape) >= 3 and shape[0] <= shape[-1] else -1


def _scaled(reward: Tensor, env: VecNormalize) -> Tensor:
    spread = float(np.sqrt(env.ret_rms.var + env.epsilon))
    return (reward / spread).clamp(-env.clip_reward, env.clip_reward)


def _normalized(obs: Any, env: VecNormalize) -> Any:
    def leaf(value: Tensor, moments: Any) -> Tensor:
        stacked = np.stack([moments.mean, np.sqrt(moments.var + env.epsilon)])
        mean, spread = torch.from_numpy(stacked).to(value.device, non_blocking=True)
        return ((value - mean) / spread).clamp(-env.clip_obs, env.clip_obs).float()

    if not isinstance(env.obs_rms, dict):
        return leaf(obs, env.obs_rms)
    return obs | {key: leaf(obs[key], moments) for key, moments in env.obs_rms.items()}


def _returns(sequences: Batch, gamma: float, env: VecNormalize) -> Batch:
    """The n-step transitions that the sequences make up."""
    steps = sequences.mask.sum(1)
    rows, last = torch.arange(len(steps), device=steps.device), steps - 1
    discounts = gamma ** torch.arange(sequences.mask.shape[1], device=steps.device)
    return Batch(
        obs=pytree.tree_map(lambda leaf: leaf[:, 0].contiguous(), sequences.obs),
        action=sequences.action[:, 0].contiguous(),
        next_obs=pytree.tree_map(lambda leaf: leaf[rows, last], sequences.next_obs),
        terminated=sequences.terminated[rows, last],
        reward=(_scaled(sequences.reward, env) * discounts).sum(1),
        steps=steps,
    )
