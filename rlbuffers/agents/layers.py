"""Small layers that the networks are built from."""

import contextlib
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlbuffers.ops.torch_internals import conv2d_forward


class TorchConv2d(nn.Conv2d):
    """torch's own convolution, with the arguments that the networks give `CudnnConv2d`."""

    def __init__(
        self, *args: Any, activation: str | None = None, input_scale: float = 1.0, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.activation = activation
        self.input_scale = input_scale

    def forward(self, input: Tensor) -> Tensor:
        if input.is_cuda:
            input = input.contiguous(memory_format=torch.channels_last)
        weight = self.weight if self.input_scale == 1 else self.weight * self.input_scale
        if input.dtype == torch.uint8:
            device_type = input.device.type
            autocast = torch.is_autocast_enabled(device_type)
            input = input.to(torch.get_autocast_dtype(device_type) if autocast else weight.dtype)
        output = conv2d_forward(self, input, weight, self.bias)
        return output.relu_() if self.activation == "relu" else output


class TorchEmbedding(nn.Embedding):
    """torch's own embedding, with the arguments that the networks give `SafeEmbedding`."""

    def __init__(self, num_embeddings: int, embedding_dim: int, *, name: str) -> None:
        super().__init__(num_embeddings, embedding_dim)


class NoisyLinear(nn.Module):
    """A linear layer with learned, factorised Gaussian noise (Fortunato et al. 2018).

    The output is mean(input) + spread(input * eps_in) * eps_out, where `mean` holds the paper's mu
    and `spread` its sigma. Each row of the input gets noise of its own. In eval mode there is none.
    """

    def __init__(self, mean: nn.Linear, scale: float = 0.5) -> None:
        super().__init__()
        self.mean = mean
        self.spread = nn.Linear(mean.in_features, mean.out_features)
        for parameter in self.spread.parameters():
            nn.init.constant_(parameter, scale / math.sqrt(mean.in_features))

    def forward(self, input: Tensor) -> Tensor:
        output = self.mean(input)
        if not self.training:
            return output
        eps_in, eps_out = self._noise(output, input.shape[:-1])
        return torch.addcmul(output, self.spread(input * eps_in), eps_out)

    def draw(self) -> Callable[[Tensor], Tensor]:
        """The layer with one sample of noise for all rows and calls. A call is then one product."""
        if not self.training:
            return self.mean
        eps_in, eps_out = self._noise(self.mean.weight, ())
        weight = torch.addcmul(self.mean.weight, self.spread.weight, eps_out.outer(eps_in))
        bias = torch.addcmul(self.mean.bias, self.spread.bias, eps_out)
        return partial(F.linear, weight=weight, bias=bias)

    def _noise(self, like: Tensor, rows: tuple[int, ...]) -> tuple[Tensor, ...]:
        """eps_in and eps_out for so many rows, with the type and device of `like`."""
        sizes = [self.mean.in_features, self.mean.out_features]
        noise = like.new_empty(*rows, sum(sizes)).normal_()
        noise = noise.abs().sqrt_().copysign_(noise)  # sign(x) * sqrt(|x|)
        return noise.split(sizes, -1)


@contextlib.contextmanager
def in_modes(modes: dict[nn.Module, bool]) -> Iterator[None]:
    """Sets the `training` flag of each of these modules for a while."""
    changed = [module for module, training in modes.items() if module.training != training]
    for module in changed:
        module.training = modes[module]
    try:
        yield
    finally:
        for module in changed:
            module.training = not modes[module]


def acting(network: nn.Module, explore: bool) -> contextlib.AbstractContextManager[None]:
    """Eval mode, but for the noise that explores."""
    return in_modes({m: explore and isinstance(m, NoisyLinear) for m in network.modules()})


def running_norms(model: nn.Module) -> list[nn.Module]:
    """Batch norm and its like, which in training mode take their statistics from the input."""
    return [m for m in model.modules() if getattr(m, "track_running_stats", False)]


def make_noisy(module: nn.Module) -> None:
    """Replaces every linear layer within `module`."""
    for name, child in module.named_children():
        if isinstance(child, nn.Linear):
            setattr(module, name, NoisyLinear(child))
        else:
            make_noisy(child)


class QHead(nn.Module):
    """Features [..., F] to values [..., actions, atoms]."""

    def __init__(self, features: int, actions: int, atoms: int, dueling: bool) -> None:
        super().__init__()
        self.atoms = atoms
        self.dueling = dueling
        self.linear = nn.Linear(features, (actions + dueling) * atoms)

    def forward(self, features: Tensor) -> Tensor:
        output = self.linear(features).float().unflatten(-1, (-1, self.atoms))
        if not self.dueling:
            return output
        return dueling_values(*output.split([1, output.shape[-2] - 1], -2))


def dueling_values(value: Tensor, advantage: Tensor) -> Tensor:
    """Joins a state's value [..., 1, atoms] and its actions' advantages [..., actions, atoms]."""
    return advantage + (value - advantage.mean(-2, keepdim=True))
