"""gSDE's noise, drawn in place. SB3 makes new tensors at each draw, which no graph can follow."""

from types import SimpleNamespace
from typing import Any

import torch
from stable_baselines3.common.distributions import StateDependentNoiseDistribution
from torch import Tensor
from torch.distributions import Normal

from rlbuffers.adapters.sb3._stand_ins import StandIn


class InPlaceNoise(StateDependentNoiseDistribution, StandIn):
    """It draws SB3's numbers, and gives SB3's gradients."""

    _log_std: Tensor
    # `exploration_mat` and `exploration_matrices`, by whether they are for one environment
    _memory: dict[bool, tuple[Tensor, Tensor]]

    def choose_memory(self, log_std: Tensor, batch_size: int) -> None:
        """After this, a draw with the same arguments changes nothing but the tensors' values."""
        shape = (batch_size, self.latent_sde_dim or 0, self.action_dim)
        pair = self._memory.get(batch_size == 1)
        form = pair and (pair[1].shape, pair[1].device, pair[1].dtype)
        if pair is None or form != (shape, log_std.device, log_std.dtype):
            with torch.inference_mode(False):
                pair = log_std.new_zeros(shape[1:]), log_std.new_zeros(shape)
            self._memory[batch_size == 1] = pair
        self._log_std = log_std
        self.exploration_mat, self.exploration_matrices = pair

    def sample_weights(self, log_std: Tensor, batch_size: int = 1) -> None:
        self.choose_memory(log_std, batch_size)
        std = self.get_std(log_std.detach())
        self.exploration_mat.normal_().mul_(std)
        self.exploration_matrices.normal_().mul_(std)

    @property
    def weights_dist(self) -> Normal:  # type: ignore[override]
        std = self.get_std(self._log_std)
        return Normal(torch.zeros_like(std), std)

    def get_std(self, log_std: Tensor) -> Tensor:
        if self.full_std:
            return super().get_std(log_std)
        # SB3 would widen it with a tensor from the host.
        full: Any = SimpleNamespace(full_std=True, use_expln=self.use_expln, epsilon=self.epsilon)
        return StateDependentNoiseDistribution.get_std(full, log_std).repeat(1, self.action_dim)

    def get_noise(self, latent_sde: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return super().get_noise(latent_sde)
        # The weights are std * unit noise, without a gradient. A factor of 1 gives it back to them.
        std = self.get_std(self._log_std)
        one = std / std.detach()
        latent = latent_sde if self.learn_features else latent_sde.detach()
        if len(latent) == 1 or len(latent) != len(self.exploration_matrices):
            return latent @ (self.exploration_mat.clone() * one)
        return (latent[:, None] @ (self.exploration_matrices.clone() * one))[:, 0]


def draw_noise_in_place(actor: Any) -> InPlaceNoise | None:
    """Converts an actor's gSDE, and keeps its present noise. One of a user's own class stays."""
    noise = actor.action_dist
    if type(noise) is StateDependentNoiseDistribution:
        drawn = noise.exploration_mat, noise.exploration_matrices
        vars(noise).pop("weights_dist", None)
        noise.__class__ = InPlaceNoise
        assert isinstance(noise, InPlaceNoise)
        vars(noise)["_memory"] = {}
        noise.choose_memory(actor.log_std, len(drawn[1]))
        noise.exploration_mat.copy_(drawn[0].detach())
        noise.exploration_matrices.copy_(drawn[1].detach())
    return noise if isinstance(noise, InPlaceNoise) else None
