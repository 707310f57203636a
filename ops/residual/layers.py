"""The layers, and when each takes its kernels."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from rlbuffers.ops.conv import CudnnConv2d


class ConvPool(nn.Module):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        input_scale: float = 1.0,
        conv: Callable[..., Any] = CudnnConv2d,
    ) -> None:
        super().__init__()
        self.conv = conv(in_channels, out_channels, 3, padding=1, input_scale=input_scale)

    def forward(self, input: Tensor) -> Tensor:
        return F.max_pool2d(self.conv(input), 3, 2, 1)


class ResidualBlock(nn.Module):
    def __init__(self, channels: int, *, conv: Callable[..., Any] = CudnnConv2d) -> None:
        super().__init__()
        self.first = conv(channels, channels, 3, padding=1, activation="relu")
        self.second = conv(channels, channels, 3, padding=1)

    def forward(self, input: Tensor) -> Tensor:
        return input + self.second(self.first(input.relu()))


class AdaptiveMaxPool(nn.AdaptiveMaxPool2d):
    pass
