"""FlashSAC's network: residual blocks with batch norm, whose weights are kept at a fixed length.

Several networks of one shape run as one, in batched products. Values are [members, features, B]:
with the rows last, batch norm sums over adjacent numbers, and no layer needs a transposed copy.
"""

import math

import torch
from torch import Tensor, nn

_EXPANSION = 4
_MOMENTUM = 0.01
_LENGTH_EPS = 1e-8


class UnitNetwork(nn.Module):
    """`members` networks that read the same input. Call `project` after each optimiser step."""

    def __init__(self, members: int, inputs: int, width: int, blocks: int, outputs: int) -> None:
        super().__init__()
        self.members = members
        self.input_norm = UnitBatchNorm(members, inputs)
        self.embedding = UnitLinear(members, inputs, width)
        self.blocks = nn.ModuleList(UnitBlock(members, width) for _ in range(blocks))
        self.output_norm = UnitRMSNorm(members, width)
        self.output = UnitLinear(members, width, outputs)
        self.bias = nn.Parameter(torch.zeros(members, 1, outputs))
        self.project()

    def forward(self, input: Tensor, batch_statistics: bool, rows: slice = slice(None)) -> Tensor:
        """Input [B, inputs] to the float32 outputs of some `rows`, [members, rows, outputs].

        With `batch_statistics`, batch norm is in training mode, and all B rows count for it.
        """
        values = input.T.expand(self.members, -1, -1)
        values = self.embedding(self.input_norm(values, batch_statistics))
        for block in self.blocks:
            values = block(values, batch_statistics)
        features = self.output_norm(values[..., rows].mT)
        return torch.baddbmm(self.bias, features, self.output.weight.mT).float()

    @torch.no_grad()
    def project(self) -> None:
        for layer in self.modules():
            if isinstance(layer, UnitLinear | UnitBatchNorm | UnitRMSNorm):
                layer.project()

    def drop_running_statistics(self) -> None:
        """For a network that always uses the batch's, such as a target."""
        for layer in self.modules():
            if isinstance(layer, UnitBatchNorm):
                layer.running_mean = layer.running_var = None


class UnitBlock(nn.Module):
    def __init__(self, members: int, width: int) -> None:
        super().__init__()
        self.widen = UnitLinear(members, width, _EXPANSION * width)
        self.wide_norm = UnitBatchNorm(members, _EXPANSION * width)
        self.narrow = UnitLinear(members, _EXPANSION * width, width)
        self.narrow_norm = UnitBatchNorm(members, width)

    def forward(self, values: Tensor, batch_statistics: bool) -> Tensor:
        wide = self.wide_norm(self.widen(values), batch_statistics).relu()
        return values + self.narrow_norm(self.narrow(wide), batch_statistics).relu()


class UnitLinear(nn.Module):
    """A linear layer without bias, in which the weights of each output have length 1."""

    def __init__(self, members: int, inputs: int, outputs: int) -> None:
        super().__init__()
        matrices = [nn.init.orthogonal_(torch.empty(outputs, inputs)) for _ in range(members)]
        self.weight = nn.Parameter(torch.stack(matrices))

    def forward(self, values: Tensor) -> Tensor:
        return torch.bmm(self.weight, values)

    def project(self) -> None:
        self.weight.div_(self.weight.norm(dim=-1, keepdim=True).clamp(min=_LENGTH_EPS))


class UnitBatchNorm(nn.Module):
    """Batch norm whose scale and bias together have length sqrt(features)."""

    running_mean: Tensor | None
    running_var: Tensor | None

    def __init__(self, members: int, features: int) -> None:
        super().__init__()
        self.members = members
        self.weight = nn.Parameter(torch.ones(members * features))
        self.bias = nn.Parameter(torch.zeros(members * features))
        self.register_buffer("running_mean", torch.zeros(members * features))
        self.register_buffer("running_var", torch.ones(members * features))

    def forward(self, values: Tensor, batch_statistics: bool) -> Tensor:
        channels = values.reshape(1, -1, values.shape[-1]).contiguous()
        running = self.running_mean, self.running_var
        # F.batch_norm would pick cuDNN's operator on a GPU, and this one on the CPU.
        normed, _, _ = torch.native_batch_norm(
            channels, self.weight, self.bias, *running, batch_statistics, _MOMENTUM, 1e-5
        )
        return normed.view(values.shape)

    def project(self) -> None:
        _give_unit_mean_square(self.weight.view(self.members, -1), self.bias.view(self.members, -1))


class UnitRMSNorm(nn.Module):
    """RMS norm of values [members, B, features], whose scale has length sqrt(features)."""

    def __init__(self, members: int, features: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(members, 1, features))

    def forward(self, values: Tensor) -> Tensor:
        return values * (values.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * self.weight

    def project(self) -> None:
        _give_unit_mean_square(self.weight)


def _give_unit_mean_square(*vectors: Tensor) -> None:
    """Scales vectors of n numbers, along the last axis, to a joint length of sqrt(n)."""
    length = torch.cat(vectors, -1).norm(dim=-1, keepdim=True).clamp(min=_LENGTH_EPS)
    factor = math.sqrt(vectors[0].shape[-1]) / length
    for vector in vectors:
        vector.mul_(factor)
