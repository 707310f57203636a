"""Spectral norm (Miyato et al. 2018): a layer's weight, divided by its largest singular value.

torch's own form cannot be pickled, and iterates whenever the weight is read in training mode, as
it is in a target network.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_FIRST_ITERATIONS = 15


class SpectralNorm(nn.Module):
    """Calls `module` with the named weights normalised. Its own parameters stay the raw ones.

    Each call that is learned from takes one step of the power iteration. Acting and a target
    network take none.
    """

    def __init__(self, module: nn.Module, *names: str) -> None:
        super().__init__()
        self.module = module
        self.names = names
        self.vectors = nn.ModuleList(SingularVectors(module.get_parameter(name)) for name in names)

    def forward(self, input: Tensor) -> Tensor:
        weights = {
            name: vectors(self.module.get_parameter(name))
            for name, vectors in zip(self.names, self.vectors, strict=True)
        }
        return torch.func.functional_call(self.module, weights, input, tie_weights=False)


class SingularVectors(nn.Module):
    """Estimates u and v, the first singular vectors of a weight as a matrix W. A call divides W by
    sigma = u^T W v, which so follows optimiser steps and Polyak averages."""

    v: Tensor
    uv: Tensor  # the outer product, flat, which makes sigma one dot product

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.register_buffer("v", weight.new_empty(weight[0].numel()).normal_())
        self.register_buffer("uv", weight.new_empty(weight.numel()))
        for _ in range(_FIRST_ITERATIONS):
            self.iterate(weight)

    def forward(self, weight: Tensor) -> Tensor:
        is_learned = torch.is_grad_enabled() and weight.requires_grad
        if is_learned and self.training:
            self.iterate(weight)
        # The backward pass needs these values, and another iteration may come before it.
        return weight / weight.flatten().dot(self.uv.clone() if is_learned else self.uv)

    @torch.no_grad()
    def iterate(self, weight: Tensor) -> None:
        """Takes one step of the power iteration, in the weight's own precision."""
        matrix = weight.flatten(1)
        with torch.autocast(matrix.device.type, enabled=False):
            u = F.normalize(matrix.mv(self.v), dim=0)
            v = F.normalize(matrix.T.mv(u), dim=0)
        self.v.copy_(v)
        self.uv.copy_(u.outer(v).flatten())
