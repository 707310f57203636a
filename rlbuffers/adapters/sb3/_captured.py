"""`CapturedAlgorithm`: what the algorithms share. It replays the update and the policy."""

import warnings
from abc import abstractmethod
from collections import OrderedDict, defaultdict
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from torch import Tensor
from torch.optim import Optimizer

from rlbuffers.adapters.sb3._buffer import ArenaReplayBuffer, Weighted
from rlbuffers.adapters.sb3._normalization import Normalization, is_standard
from rlbuffers.adapters.sb3._setup import OwnsBuffer
from rlbuffers.graphs.captured import Captured
from rlbuffers.memory.pinning import resolve_device

Losses = tuple[tuple[str, ...], Tensor]  # the names to log, and their values

_DICTS = (dict, OrderedDict)


class _Graphs:
    def __init__(self, learn: Any, draw_and_learn: Any, act: Any, device: torch.device) -> None:
        self.learn, self.draw_and_learn, self.act = learn, draw_and_learn, act
        self.device = device
        self.unlogged: list[Losses] = []
        self.has_waited = True  # for the GPU, since the latest update
        self.warned = False


class CapturedAlgorithm(OwnsBuffer):
    # The attributes that `_update` reads. A callback may change one, and that records anew.
    _hyperparameters: tuple[str, ...]

    @abstractmethod
    def _optimizers(self) -> list[Optimizer]: ...

    @abstractmethod
    def _variant(self, gradient_step: int) -> bool:
        """What `_update` does only in some steps is done in this one."""

    @abstractmethod
    def _update(
        self, samples: Any, weights: Tensor | None, variant: bool
    ) -> tuple[dict[str, Tensor], Tensor]:
        """One gradient step. It returns what SB3 logs, and with weights, the TD errors."""

    def _setup_model(self) -> None:
        super()._setup_model()
        device, name = resolve_device(self.device), type(self).__name__

        def captured(function: Any, part: str) -> Any:
            return (
                function
                if self.use_sde
                else Captured(function, device, name=f"{name}.{part}", fuse=True)
            )

        self._graphs = _Graphs(
            captured(self._learn, "train"),
            captured(self._draw_and_learn, "train"),
            captured(self._act, "predict"),
            device,
        )

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_graphs"]

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        graphs, buffer = self._graphs, self.replay_buffer
        if not _samples_as_ours(buffer) or not is_standard(self._vec_normalize_env):
            self._warn(self._why_not_replaced() or f"its buffer is a {type(buffer).__name__}")
            return super().train(gradient_steps, batch_size)
        if self.use_sde:
            self._warn("use_sde replaces the policy's noise at every step")
        assert isinstance(buffer, ArenaReplayBuffer)
        self._log_losses()
        self._update_learning_rate(self._optimizers())
        arena, env = buffer.arena, self._vec_normalize_env
        normalization = None if env is None else Normalization.of(env)
        settings = [getattr(self, name) for name in self._hyperparameters]
        for gradient_step in range(gradient_steps):
            self._n_updates += 1
            variant = self._variant(gradient_step)
            if arena.storage != "host" and arena.device == graphs.device:
                source = (id(arena), arena.n_step, arena.gamma)
                losses = graphs.draw_and_learn(
                    batch_size, normalization, variant, *settings, *source
                )
            else:
                drawn, keys = buffer.draw(batch_size, normalization)
                losses, errors = graphs.learn(drawn, variant, *settings)
                if errors is not None:
                    arena.update_priorities(keys, errors)
            # The copy is queued behind the update, and so has run once an action has arrived.
            graphs.unlogged.append((losses[0], losses[1].to("cpu", non_blocking=True)))
        graphs.has_waited = False
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        if self.num_timesteps >= self._total_timesteps:  # no further step will log them
            self._log_losses()

    def _draw_and_learn(
        self, batch_size: int, normalization: Normalization | None, variant: bool, *baked_in: Any
    ) -> Losses:
        buffer = self.replay_buffer
        assert isinstance(buffer, ArenaReplayBuffer)
        drawn, keys = buffer.draw(batch_size, normalization)
        losses, errors = self._learn(drawn, variant)
        if errors is not None:
            buffer.arena.update_priorities(keys, errors)
        return losses

    def _learn(self, drawn: Weighted, variant: bool, *baked_in: Any) -> tuple[Losses, Any]:
        # Switching modes takes longer than a replay. So it is done in here, and undone again.
        self.policy.set_training_mode(True)
        logged, errors = self._update(drawn.samples, drawn.weights, variant)
        self.policy.set_training_mode(False)
        values = torch.stack([value.detach().reshape(()) for value in logged.values()])
        return (tuple(logged), values), errors

    def _sample_action(self, *args: Any, **kwargs: Any) -> tuple[np.ndarray, np.ndarray]:
        actions = super()._sample_action(*args, **kwargs)
        self._log_losses()
        return actions

    def _log_losses(self) -> None:
        if not (unlogged := self._graphs.unlogged):
            return
        if not self._graphs.has_waited and self._graphs.device.type == "cuda":
            torch.cuda.current_stream(self._graphs.device).synchronize()
        columns = defaultdict(list)
        for names, values in unlogged:
            for name, value in zip(names, values.tolist(), strict=True):
                columns[name].append(value)
        unlogged.clear()
        for name, column in columns.items():
            self.logger.record(f"train/{name}", np.float64(sum(column) / len(column)))

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, Any]:
        policy, space = self.policy, self.action_space
        batched = _is_batched(observation, self.observation_space)
        if batched is None or not _predicts_as_sb3(policy):
            return policy.predict(observation, state, episode_start, deterministic)
        if policy.training:
            policy.set_training_mode(False)
        actions = self._graphs.act(observation, deterministic).cpu().numpy()
        self._graphs.has_waited = True
        actions = actions.reshape(-1, *space.shape or ())
        if isinstance(space, spaces.Box):
            if np.isnan(actions).any():  # a replay does not check a distribution's arguments
                return policy.predict(observation, state, episode_start, deterministic)
            squashed = policy.squash_output
            actions = (
                policy.unscale_action(actions) if squashed else actions.clip(space.low, space.high)
            )
        return actions if batched else actions.squeeze(0), state

    @torch.no_grad()
    def _act(self, obs: Any, deterministic: bool) -> Tensor:
        def batch(value: Any, space: spaces.Space) -> Tensor:
            return torch.as_tensor(value, device=self.device).reshape(-1, *space.shape or ())

        self.policy.set_training_mode(False)
        if isinstance(space := self.observation_space, spaces.Dict):
            obs = {key: batch(value, space[key]) for key, value in obs.items()}
        else:
            obs = batch(obs, space)
        return self.policy._predict(obs, deterministic=deterministic)  # noqa: SLF001

    def _warn(self, reason: str) -> None:
        if not self._graphs.warned:
            self._graphs.warned = True
            message = f"This {type(self).__name__} trains at about SB3's own speed: {reason}."
            warnings.warn(message, RuntimeWarning, stacklevel=3)


def _samples_as_ours(buffer: Any) -> bool:
    return getattr(buffer.sample, "__func__", None) is ArenaReplayBuffer.sample


def _predicts_as_sb3(policy: BasePolicy) -> bool:
    return (
        getattr(policy.predict, "__func__", None) is BasePolicy.predict
        and getattr(policy.obs_to_tensor, "__func__", None) is BasePolicy.obs_to_tensor
    )


def _is_batched(observation: Any, space: spaces.Space) -> bool | None:
    """None unless it is arrays of just the space's shape. SB3 converts or refuses the rest."""
    if isinstance(space, spaces.Dict):
        if type(observation) not in _DICTS or observation.keys() != space.spaces.keys():
            return None
        answers = {_is_batched(part, space[key]) for key, part in observation.items()}
        return answers.pop() if len(answers) == 1 else None
    if type(observation) is not np.ndarray:
        return None
    if observation.shape == space.shape:
        return False
    return True if observation.shape[1:] == space.shape else None
