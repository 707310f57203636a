"""Running statistics of the observations, which all of an agent's encoders share."""

from typing import Any

import torch
import torch.distributed as dist
from gymnasium import spaces
from torch import Tensor, nn

from rlbuffers.envs.spaces import fields_of, leaves_of_space
from rlbuffers.memory.nest import leaf_values

_EPS = 1e-8
_CLIP = 10.0


class Standardize(nn.Module):
    """(x - mean) / std, clipped to ±10. It is the identity until it has observed something.

    The statistics are float64, since float32 stops counting at 17 million.
    """

    count: Tensor
    mean: Tensor
    var: Tensor

    def __init__(self, space: spaces.Box) -> None:
        super().__init__()
        self.space_id = id(space)  # by which copies, such as a target network's, are found
        self.register_buffer("count", torch.zeros(space.shape, dtype=torch.float64))
        self.register_buffer("mean", torch.zeros_like(self.count))
        self.register_buffer("var", torch.ones_like(self.count))

    def forward(self, value: Tensor) -> Tensor:
        return ((value - self.mean) * (self.var + _EPS).rsqrt()).clamp(-_CLIP, _CLIP).float()

    @torch.no_grad()
    def observe(self, values: Tensor, over_ranks: bool, robust: bool = False) -> None:
        """Merges [N, ...] into the statistics (Chan et al. 1979). It skips what is not finite.

        If `robust`, a value counts as at most 10 deviations from the mean, or 10 if that is more.
        """
        offsets = values - self.mean
        finite = offsets.isfinite()
        offsets = offsets.where(finite, 0)
        if robust:
            limit = (_CLIP * self.var.sqrt().clamp(min=1)).where(self.count > 0, torch.inf)
            offsets = offsets.clamp(-limit, limit)
        sums = torch.stack([finite.to(offsets.dtype), offsets, offsets.square()]).sum(1)
        if over_ranks:
            dist.all_reduce(sums)
        count = self.count + sums[0]
        shift = sums[1] / count.clamp(min=1)
        var = (self.var * self.count + sums[2]) / count.clamp(min=1) - shift.square()
        # One observation has no spread, and dividing by none would clip every other.
        self.var.copy_(var.clamp(min=0).where(count > 1, self.var))
        self.mean += shift
        self.count.copy_(count)


class Normalizer:
    """Ties the statistics of all encoders in `model` that were made with `normalize=True`.

    Call `observe` with each vector step's observations. Other inputs of an encoder, such as a
    critic's action, are left as they are.
    """

    def __init__(self, model: nn.Module, observation_space: spaces.Space) -> None:
        self._nest = fields_of(observation_space, "obs")
        leaves = [leaf for _, leaf in leaves_of_space(observation_space, "obs")]
        if len(set(map(id, leaves))) < len(leaves):
            raise ValueError("Each part of the observation space must be an object of its own.")
        shared: dict[int, Standardize] = {}
        for parent in list(model.modules()):
            for name, child in list(parent.named_children()):
                if isinstance(child, Standardize):
                    if any(child.space_id == id(leaf) for leaf in leaves):
                        setattr(parent, name, shared.setdefault(child.space_id, child))
                    else:
                        setattr(parent, name, nn.Identity())
        self._layers = {i: shared[id(leaf)] for i, leaf in enumerate(leaves) if id(leaf) in shared}
        if not self._layers:
            raise ValueError(
                f"normalize=true needs a network that is made for the observation space, and a Box "
                f"in that space which is no image of bytes. The space is {observation_space}."
            )

    def observe(self, obs: Any, over_ranks: bool = False, robust: bool = False) -> None:
        values = leaf_values(self._nest, obs, "obs")
        for i, layer in self._layers.items():
            layer.observe(values[i], over_ranks, robust)
