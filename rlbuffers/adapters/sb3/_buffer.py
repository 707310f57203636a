"""`ArenaReplayBuffer`, for the off-policy algorithms of Stable-Baselines3."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize
from torch import Tensor

from rlbuffers.adapters._classic import Classic
from rlbuffers.adapters.sb3 import _positions, _stacks
from rlbuffers.adapters.sb3._actions import ActionScale
from rlbuffers.adapters.sb3._normalization import (
    AnyNormalization,
    Normalization,
    normalization_of,
    with_normalized_obs,
)
from rlbuffers.ops.torch_internals import pytree
from rlbuffers.replay.batch import Batch
from rlbuffers.replay.buffer import PathLike, ReplayBuffer, reseed
from rlbuffers.replay.samplers import AnySampler, keeps_priorities


class Weighted(NamedTuple):
    """SB3's samples. `weights` is [B, 1], or None for uniform draws."""

    samples: Any
    weights: Tensor | None


def _copied(read: Callable[[Batch], Any]) -> Any:
    def array(self: "ArenaReplayBuffer") -> Any:
        return _positions.array_of(self.arena, self.pos, read)

    return property(array, doc="As in SB3, but a read-only copy.")


class ArenaReplayBuffer(Classic, buffers.ReplayBuffer):
    """Pass it as `replay_buffer_class`, and the keyword-only options as `replay_buffer_kwargs`.

    frame_stack: how many frames an observation holds; a mapping for some keys of a Dict.
    stack_axis: by default the one along which the frames of the first step slide.
    n_steps, gamma: SB3 does not pass its own to a custom buffer, so give both here.
    `optimize_memory_usage` asks for each observation to be stored once, which it always is.
    `add` and `sample` have SB3's scaled actions, and `arena` has the environment's.
    The memory is taken at the first use, so a model that is loaded only to predict needs none.
    """

    _finds_axis = False
    _drops_unslid_steps = False
    _drops_in_a_row = 0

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
        compress: bool | Mapping[str, bool] = False,
        storage: str = "auto",
        directory: PathLike | None = None,
        sampler: AnySampler | None = None,
        seed: int | None = None,
        **unknown: Any,
    ) -> None:
        if keeps_priorities(sampler):
            unknown["sampler"] = sampler
        if unknown:
            advice = " For priorities, import the algorithm from rlbuffers.adapters.sb3 too."
            names = ", ".join(unknown)
            raise ValueError(
                f"ArenaReplayBuffer cannot honour {names}.{advice if 'sampler' in unknown else ''}"
            )
        if n_steps != 1 and gamma is None:
            raise ValueError("n_steps needs the model's gamma in replay_buffer_kwargs too.")
        self._finds_axis = stack_axis is None
        if stack_axis is None:
            stack_axis = _stacks.likely_axis(observation_space, frame_stack)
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
            n_step=n_steps,
            gamma=1.0 if gamma is None else gamma,
        )
        self.observation_space, self.action_space = observation_space, action_space
        self.obs_shape: Any = get_obs_shape(observation_space)
        self.action_dim = get_action_dim(action_space)
        self.optimize_memory_usage = optimize_memory_usage
        self._action_scale = ActionScale(action_space)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_options" not in state:  # its arena was made at once
            names = ("n_step", "gamma", "sampler", "storage")
            self._options = {name: getattr(self.arena, name) for name in names} | {"seed": None}
        if "_action_scale" not in state:  # before release 0.2.0, the arena had SB3's scaled actions
            self._action_scale = ActionScale(self.action_space)
            if self.is_open:
                self._action_scale.unscale_stored(self.arena)

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        if keeps_priorities(self.arena.sampler):
            warnings.warn(
                "This buffer draws by priority, but sample() gives no weights and sets no "
                "priorities. Only the train() of rlbuffers.adapters.sb3's algorithms does.",
                RuntimeWarning,
                stacklevel=2,
            )
        normalization = normalization_of(env).to(self.arena.device)
        (samples, weights), _ = self.draw(batch_size, normalization)
        if weights is not None:
            self._warn_of_weights(weights)
        return self._delivered(with_normalized_obs(samples, normalization))

    def reset(self) -> None:
        if self.is_open:
            old = self.arena
            options: dict[str, Any] = {"n_step": old.n_step, "gamma": old.gamma, "seed": self.seed}
            options |= {"device": old.device, "storage": old.storage, "sampler": old.sampler}
            options |= {"directory": old.directory, "relabel": old.relabel}
            old.close()
            self.arena = ReplayBuffer(old.capacity, self._fields, num_envs=self.n_envs, **options)
        self.pos, self.full = 0, False

    # What code for SB3's own buffers reads

    observations = _copied(lambda batch: batch.obs)
    next_observations = _copied(lambda batch: batch.next_obs)
    rewards = _copied(lambda batch: batch.reward)
    timeouts = _copied(lambda batch: batch.truncated.float())
    _dones = _copied(lambda batch: (batch.terminated | batch.truncated).float())

    @property
    def actions(self) -> Any:  # type: ignore[override]
        scaled = self._action_scale.scaled
        return _positions.array_of(self.arena, self.pos, lambda batch: scaled(batch.action))

    @property
    def dones(self) -> Any:  # type: ignore[override]
        dones = self._dones.view(_Dones)
        dones.newest, dones.end_episodes = (
            (self.pos - 1) % self.buffer_size,
            self.arena.end_episodes,
        )
        return dones

    @property
    def n_steps(self) -> int:
        return self.arena.n_step if self.is_open else self._options["n_step"]

    @property
    def gamma(self) -> float:
        return self.arena.gamma if self.is_open else self._options["gamma"]

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> Any:
        normalization = normalization_of(env).to(self.arena.device)
        if self.n_steps > 1 and normalization.changes_rewards:
            raise NotImplementedError("For n-step returns under VecNormalize, use sample().")
        envs = np.random.randint(self.n_envs, size=len(batch_inds))
        keys = _positions.keys_by_position(self.arena, self.pos)[batch_inds, envs]
        if (keys < 0).any():
            raise ValueError(
                f"Position {np.asarray(batch_inds)[keys.argmin()]} holds no transition. Those that "
                f"are held are arena.get(arena.keys())."
            )
        batch = self.arena.get(keys)
        batch.reward = normalization.reward(batch.reward)
        return self._delivered(with_normalized_obs(self._samples(batch), normalization))

    # For the algorithms of this package

    def configure(self, sampler: AnySampler | None, drops_unslid_steps: bool) -> None:
        """Is called before the arena's first use."""
        self._check_options(sampler=sampler)
        self._drops_unslid_steps = drops_unslid_steps

    @property
    def seed(self) -> int | None:
        return self._options["seed"]

    def reseed(self, seed: int | None) -> None:
        self._options["seed"] = seed
        if self.is_open and seed is not None:
            reseed(self.arena, seed)

    def set_returns(self, n_steps: int | None = None, gamma: float | None = None) -> None:
        n_steps, gamma = n_steps or self.n_steps, self.gamma if gamma is None else gamma
        self._check_options(n_step=n_steps, gamma=gamma)
        if self.is_open:
            self.arena.n_step, self.arena.gamma = n_steps, gamma

    def draw(
        self, batch_size: int, normalization: AnyNormalization | None
    ) -> tuple[Weighted, Tensor]:
        """Draws a batch as SB3 has it, on the arena's device, and returns its keys too.

        Only its rewards are normalised. The observations can wait for the update's graph.
        """
        arena = self.arena
        normalization = (normalization or Normalization()).to(arena.device)
        if arena.n_step == 1 or not normalization.changes_rewards:
            batch = arena.sample(batch_size)
            batch.reward = normalization.reward(batch.reward)
        else:  # each reward is clipped before they are summed
            sequences = arena.sample_sequences(batch_size, arena.n_step)
            batch = _returns(sequences, arena.gamma, normalization)
        weights = None if arena.sampler is None else batch.weight[:, None]
        return Weighted(self._samples(batch), weights), batch.key

    def update_priorities(self, keys: Tensor, errors: Tensor | None) -> None:
        if errors is not None and keeps_priorities(self.arena.sampler):
            self.arena.update_priorities(keys, errors)

    def _samples(self, batch: Batch) -> Any:
        batch.action = self._action_scale.scaled(batch.action)
        # SB3 applies `dones` itself, and its own gamma where there are no discounts.
        discounts = None if self.n_steps == 1 else (self.gamma**batch.steps)[:, None]
        is_dict = isinstance(self.observation_space, spaces.Dict)
        kind = DictReplayBufferSamples if is_dict else ReplayBufferSamples
        return kind(*self._columns(batch), discounts)

    def _add(self, obs: Any, action: Any, reward: Any, next_obs: Any, *flags: Any) -> None:
        fields, ended = self._fields["obs"], np.logical_or(*flags)
        if self._finds_axis and not self.is_open:
            fields = pytree.tree_map(_stacks.with_sliding_axis, fields, obs, next_obs)
            self._fields = {**self._fields, "obs": fields}
        if np.count_nonzero(ended):
            exact = partial(_stacks.with_exact_frames, ended=ended)
            next_obs = pytree.tree_map(exact, fields, obs, next_obs)
        step = (obs, self._action_scale.unscaled(action), reward, next_obs, *flags)
        try:
            self.arena.add(*step)
            self._drops_in_a_row = 0
        except ValueError:
            slid = pytree.tree_leaves(pytree.tree_map(_stacks.slides, fields, obs, next_obs))
            (true,) = np.logical_and.reduce(slid).nonzero()
            self._drops_in_a_row += 1
            # A disturbance spoils one step. If the next ones fail too, the stack is wrong.
            if not self._drops_unslid_steps or len(true) == self.n_envs or self._drops_in_a_row > 3:
                raise
            if len(true):
                self.arena.add(*pytree.tree_map(lambda leaf: leaf[true], step), env_ids=true)
            warnings.warn(
                "A step was left out of the buffer, since its frames do not follow the last "
                "observation. Was the training environment reset or stepped from outside, as by "
                "an evaluation?",
                RuntimeWarning,
                stacklevel=2,
            )


class _Dones(np.ndarray):
    """With `optimize_memory_usage`, SB3 sets the newest position's, to end the episodes."""

    newest = -1
    end_episodes: Callable[[], None]

    def __setitem__(self, position: Any, done: Any) -> None:
        if isinstance(position, int) and position == self.newest >= 0 and done is True:
            return self.end_episodes()
        super().__setitem__(position, done)  # it is read-only, and says so


def _returns(sequences: Batch, gamma: float, normalization: AnyNormalization) -> Batch:
    """The n-step transitions that the sequences make up."""
    steps = sequences.mask.sum(1)
    rows, last = torch.arange(len(steps), device=steps.device), steps - 1
    discounts = gamma ** torch.arange(sequences.mask.shape[1], device=steps.device)
    rewards = normalization.reward(sequences.reward).where(sequences.mask, 0)
    return Batch(
        obs=pytree.tree_map(lambda leaf: leaf[:, 0].contiguous(), sequences.obs),
        action=sequences.action[:, 0].contiguous(),
        next_obs=pytree.tree_map(lambda leaf: leaf[rows, last], sequences.next_obs),
        terminated=sequences.terminated[rows, last],
        reward=(rewards * discounts).sum(1),
        steps=steps,
        weight=sequences.weight,
        key=sequences.key[:, 0].contiguous(),
    )
