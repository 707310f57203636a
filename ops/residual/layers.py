"""The layers, and when each takes its kernels. Otherwise it calls its parts in turn."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlbuffers.ops.conv import CudnnConv2d, direct
from rlbuffers.ops.conv.layer import after_autocast
from rlbuffers.ops.eager import is_being_compiled, is_exported, is_plain, triton_obstacle
from rlbuffers.ops.residual import autograd
from rlbuffers.ops.residual.autograd import pool_in_torch
from rlbuffers.ops.torch_internals import GLOBAL_MODULE_HOOKS, constant_in_compiled_code, has_hooks

Conv = Callable[..., Any]

_MOST_BYTE_CHANNELS = 8
_MOST_IMAGES = 1 << 20  # the gradients' partial sums have offsets of 32 bits too


class ConvPool(nn.Module):
    """A 3x3 convolution, and then a 3x3 max-pool of stride 2. Both have a padding of 1.

    `conv` is the convolution's class, which takes `input_scale` as `CudnnConv2d` does.
    The input may also be uint8.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        input_scale: float = 1.0,
        conv: Conv = CudnnConv2d,
    ) -> None:
        super().__init__()
        self.conv = conv(in_channels, out_channels, 3, padding=1, input_scale=input_scale)

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting() and isinstance(self.conv, CudnnConv2d):
            conv = self.conv
            dtype = _dtype_if_fusable(conv, input, activation=None)
            has_few_bytes = input.dtype == torch.uint8 and conv.in_channels <= _MOST_BYTE_CHANNELS
            usual = _parameters_if_usual(conv, dtype) if dtype and has_few_bytes else []
            if usual:
                return autograd.ConvolveAndPool.apply(input, *usual, conv.input_scale, dtype)
            output = conv(input)
            return autograd.Pool.apply(output) if _can_pool(output) else pool_in_torch(output)
        return pool_in_torch(self.conv(input))


class ResidualBlock(nn.Module):
    """input + second(relu(first(relu(input)))), with two 3x3 convolutions.

    `conv` is their class, which takes `activation` as `CudnnConv2d` does.
    """

    def __init__(self, channels: int, *, conv: Conv = CudnnConv2d) -> None:
        super().__init__()
        self.first = conv(channels, channels, 3, padding=1, activation="relu")
        self.second = conv(channels, channels, 3, padding=1)

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting() and self._is_fusable(input):
            first = _parameters_if_usual(self.first, input.dtype)
            second = _parameters_if_usual(self.second, input.dtype)
            if first and second:
                # A kernel whose operand went through a ReLU first would lose more than this takes.
                return autograd.Residual.apply(input, input.relu(), *first, *second)
        return input + self.second(self.first(input.relu()))

    @torch.jit.unused
    def _is_fusable(self, input: Tensor) -> bool:
        first, second = self.first, self.second
        dtype = _dtype_if_fusable(first, input, "relu")
        return (
            dtype is not None
            and input.dtype == dtype == _dtype_if_fusable(second, input, None)
            and first.in_channels == first.out_channels == second.out_channels
            and first.input_scale == second.input_scale == 1
        )


class AdaptiveMaxPool(nn.Module):
    """`nn.AdaptiveMaxPool2d`. From 2n - 1 pixels to n, its windows are those of `ConvPool`."""

    def __init__(self, output_size: int | tuple[int, int]) -> None:
        super().__init__()
        self.output_size = (
            (output_size, output_size) if isinstance(output_size, int) else tuple(output_size)
        )

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting() and self._is_fusable(input):
            return autograd.Pool.apply(input)
        return F.adaptive_max_pool2d(input, self.output_size)

    @torch.jit.unused
    def _is_fusable(self, input: Tensor) -> bool:
        fitting = [side and 2 * side - 1 for side in self.output_size]
        return _can_pool(input) and fitting == list(input.shape[2:])


def _can_pool(input: Tensor) -> bool:
    return (
        _suits_kernels(input)
        and input.dtype in (*direct.HALVES, torch.float32)
        and input.is_contiguous(memory_format=torch.channels_last)
    )


def _dtype_if_fusable(conv: Any, input: Tensor, activation: str | None) -> torch.dtype | None:
    """The type of the convolution's arithmetic, if the kernels can stand for its call."""
    if not isinstance(conv, CudnnConv2d) or type(conv).forward is not CudnnConv2d.forward:
        return None
    if not _suits_kernels(input) or (bias := conv.bias) is None or bias.device != input.device:
        return None
    window = (conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups)
    is_usual = (
        window == ((3, 3), (1, 1), (1, 1), (1, 1), 1)
        and (conv.padding_mode, conv.activation) == ("zeros", activation)
        and conv.in_channels == input.shape[1]
        and conv.out_channels in direct.CHANNELS
        and input.numel() // conv.in_channels * conv.out_channels <= direct.MOST_ELEMENTS
        and len(input) <= _MOST_IMAGES
        and not (has_hooks(conv) or any(GLOBAL_MODULE_HOOKS))
    )
    # The weight is left alone here, since each read of it may run a parametrisation.
    dtype = after_autocast(bias.dtype, input.device)
    return dtype if is_usual and dtype in direct.HALVES else None


def _parameters_if_usual(conv: Any, dtype: torch.dtype) -> list[Tensor]:
    """The weight and the bias, unless one has been replaced by what the kernels cannot read."""
    weight, bias = conv.weight, conv.bias
    is_usual = (
        weight.shape == (conv.out_channels, conv.in_channels, 3, 3)
        and bias.shape == weight.shape[:1]
        and weight.device == bias.device
        and after_autocast(weight.dtype, weight.device) == dtype
        and _is_readable(weight)
        and _is_readable(bias)
    )
    return [weight, bias] if is_usual else []


def _suits_kernels(input: Tensor) -> bool:
    if not isinstance(input, Tensor) or is_exported(input) or input.dim() != 4:
        return False
    reach = sum(size * stride for size, stride in zip(input.shape, input.stride(), strict=True))
    is_in_range = 0 < input.numel() <= direct.MOST_ELEMENTS and reach < 2**31
    return is_in_range and _is_readable(input) and _has_kernels(input.device)


def _is_readable(tensor: Tensor) -> bool:
    return is_being_compiled() or (is_plain(tensor) and not tensor.is_neg())


@constant_in_compiled_code
def _has_kernels(device: torch.device) -> bool:
    return device.type == "cuda" and direct.has_tensor_cores(device) and triton_obstacle() is None
