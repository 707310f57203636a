"""Spectral norm (Miyato et al. 2018): a layer's weight, divided by its largest singular value.

torch's own form cannot be pickled, and iterates whenever the weight is read in training mode, as
it is in a target network. Here a read changes nothing, and the layer's owner calls `iterate`.
"""

import functools
import types
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_FIRST_ITERATIONS = 15


class SpectralNorm(nn.Module):
    """A layer whose `weight` is `raw_weight / sigma`. `add_spectral_norm` makes one.

    With the raw weight as a matrix W, and estimates u and v of its first singular vectors, sigma
    is u^T W v. It is computed at each read, so it follows optimiser steps and Polyak averages.
    A write to `weight` is lost. Initialise `raw_weight`, and then call `estimate_afresh`.
    """

    raw_weight: nn.Parameter
    v: Tensor
    uv: Tensor  # the outer product, flat, which makes sigma one dot product

    @property
    def weight(self) -> Tensor:
        # The backward pass needs these values, and another iteration may come before it.
        uv = self.uv.clone() if self.is_learning() else self.uv
        return self.raw_weight / self.raw_weight.flatten().dot(uv)

    def is_learning(self) -> bool:
        """False without gradients, as in acting, and in a target network."""
        return torch.is_grad_enabled() and self.raw_weight.requires_grad

    @torch.no_grad()
    def iterate(self) -> None:
        """Takes one step of the power iteration, in the weight's own precision."""
        matrix = self.raw_weight.flatten(1)
        with torch.autocast(matrix.device.type, enabled=False):
            u = F.normalize(matrix.mv(self.v), dim=0)
            v = F.normalize(matrix.T.mv(u), dim=0)
        self.v.copy_(v)
        self.uv.copy_(u.outer(v).flatten())

    def estimate_afresh(self) -> None:
        self.v.normal_()
        for _ in range(_FIRST_ITERATIONS):
            self.iterate()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        _, layer_class = type(self).__bases__
        # It has no more than the layer's own method reads.
        plain = types.SimpleNamespace(weight=self.raw_weight, bias=self.bias)
        layer_class.reset_parameters(plain)  # type: ignore[attr-defined]
        self.estimate_afresh()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A pickle cannot name a class that is made at run time, so it names the layer's own."""
        _, layer_class = type(self).__bases__
        return _empty_layer, (layer_class,), self.__getstate__()


def add_spectral_norm(layer: Any) -> None:
    """Makes `layer` a `SpectralNorm` in place. It stays an instance of its own class too."""
    weight = layer.weight
    del layer.weight
    layer.__class__ = _normalized_class(layer.__class__)
    layer.raw_weight = weight
    layer.register_buffer("v", weight.new_empty(weight[0].numel()))
    layer.register_buffer("uv", weight.new_empty(weight.numel()))
    layer.estimate_afresh()


@functools.cache
def _normalized_class(layer_class: type) -> type:
    return type(f"SpectralNorm{layer_class.__name__}", (SpectralNorm, layer_class), {})


def _empty_layer(layer_class: type) -> Any:
    return object.__new__(_normalized_class(layer_class))
