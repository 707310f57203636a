"""The layer: its arguments, its checks, and padding other than equal zeros on both sides."""

import math
from collections.abc import Hashable
from typing import Any, Literal, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.cuda import is_current_stream_capturing

from rlbuffers.ops.conv import autograd, choice
from rlbuffers.ops.conv.geometry import Options, Pair, is_channels_last, raw_switches
from rlbuffers.ops.conv.routes import TorchRoute, torch_conv, torch_operands
from rlbuffers.ops.debug import checked, debug_enabled
from rlbuffers.ops.eager import is_being_compiled, is_exported, is_plain
from rlbuffers.ops.torch_internals import any_autocast_enabled, has_saved_tensors_hooks, padding_of

_CUDNN_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class CudnnConv2d(nn.Conv2d):
    """`nn.Conv2d` on tuned cuDNN plans, which computes `activation(conv(input * input_scale))`.

    `activation` is None or "relu". `workspace_limit`, in bytes, rules out plans that need more.
    The input may also be uint8, and the output is then channels-last. `explain()` tells what ran.
    """

    # TorchScript sees no other attribute that a layer has only through its class.
    __constants__ = [*nn.Conv2d.__constants__, "activation", "input_scale"]  # noqa: RUF012

    activation: Literal["relu"] | None = None
    workspace_limit: int | None = None
    input_scale: float = 1.0
    _ran: str = "nothing has run yet"

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Pair,
        stride: int | Pair = 1,
        padding: str | int | Pair = 0,
        dilation: int | Pair = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: Literal["zeros", "reflect", "replicate", "circular"] = "zeros",
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Literal["relu"] | None = None,
        workspace_limit: int | None = None,
        input_scale: float = 1.0,
    ) -> None:
        if activation not in (None, "relu"):
            raise ValueError(f'activation must be None or "relu", not {activation!r}.')
        if workspace_limit is not None and not 0 <= workspace_limit < math.inf:
            raise ValueError(
                f"workspace_limit must be None or a number of bytes, not {workspace_limit!r}."
            )
        if not math.isfinite(input_scale):
            raise ValueError(f"input_scale must be finite, not {input_scale!r}.")
        super().__init__(
            in_channels,
            out_channels,
            kernel_size,
            stride,
            padding,
            dilation,
            groups,
            bias,
            padding_mode,
            device,
            dtype,
        )
        self.activation = activation
        self.workspace_limit = None if workspace_limit is None else int(workspace_limit)
        self.input_scale = float(input_scale)

    def forward(self, input: Tensor) -> Tensor:
        """[B, C, H, W] to [B, out_channels, H', W'], or the same without B."""
        if not torch.jit.is_scripting():
            weight = self.weight
            bias = self.bias
            signature = self._signature(input, weight, bias)
            shortcut = None if signature is None else choice.shortcuts.get(signature)
            if shortcut is not None and not _needs_choice(shortcut):
                return self._repeat(input, weight, bias, shortcut)
            if not is_exported(input):
                return self._check_and_run(input, weight, bias, signature)
            if isinstance(input, torch.fx.Proxy):  # it has no dtype to branch on
                return self._in_torch_ops(input, weight, bias)
        weight = self.weight
        if input.dtype == torch.uint8:
            input = input.to(weight.dtype)
            if input.dim() == 4:
                input = input.contiguous(memory_format=torch.channels_last)
        return self._in_torch_ops(input, weight, self.bias)

    def _in_torch_ops(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The layer for an exported program. With no options, it is `nn.Conv2d.forward`."""
        if self.input_scale != 1:
            input = input * self.input_scale
        output = self._conv_forward(input, weight, bias)
        return output if self.activation is None else output.relu_()

    def _signature(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Hashable | None:
        """All that the checks and the choice of a route depend on, in the form quickest to get.

        Within a training step the CPU's caches are cold, and each further kind of call here costs
        several microseconds, as `device.type` or a named tuple would.
        """
        if torch.compiler.is_compiling() or type(input) is not Tensor:
            return None
        device = weight.device
        dtype = weight.dtype
        return (
            (input.shape, input.stride(), input.dtype, input.device, input.requires_grad),
            (weight.shape, weight.stride(), dtype, device, weight.requires_grad),
            None if bias is None else (bias.shape, bias.dtype, bias.device, bias.requires_grad),
            (tuple(self.stride), tuple(self.padding), self.padding_mode, tuple(self.dilation)),
            (self.groups, self.activation, self.input_scale, self.workspace_limit),
            (torch.is_grad_enabled(), raw_switches(dtype)),
            _autocast_dtype(device) if any_autocast_enabled() else None,
        )

    def _repeat(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, shortcut: choice.Shortcut
    ) -> Tensor:
        self._note(shortcut.description, weight)
        if self.padding_mode != "zeros" or isinstance(self.padding, str):
            input, _ = self._pad(input)
        return torch_conv(*torch_operands(input, weight, shortcut.options), bias, shortcut.options)

    @checked("CudnnConv2d")
    def _check_and_run(
        self, input: Tensor, weight: Tensor, bias: Tensor | None, signature: Hashable | None
    ) -> Tensor:
        dtype = self._check(input, weight, bias)
        unbatched = input.dim() == 3
        input, padding = self._pad(input.unsqueeze(0) if unbatched else input)
        options = Options(
            stride=_pair(self.stride),
            padding=padding,
            dilation=_pair(self.dilation),
            groups=self.groups,
            relu=self.activation == "relu",
            scale=self.input_scale,
            dtype=dtype,
            channels_last=(
                input.dtype == torch.uint8 or is_channels_last(input) or is_channels_last(weight)
            ),
            workspace_limit=self.workspace_limit,
        )
        obstacle = _obstacle(weight.device, dtype)
        if is_being_compiled():
            if obstacle is None:
                output = autograd.compiled_conv(input, weight, bias, options)
            else:
                output = torch_conv(*torch_operands(input, weight, options), bias, options)
            return output.squeeze(0) if unbatched else output
        plain = is_plain(input, weight, bias)
        if obstacle is None and not plain:
            obstacle = "a tracer, a function transform or a tensor subclass needs torch's own ops"
        if obstacle is None:
            output, route = autograd.eager_conv(input, weight, bias, options)
            ran = route.description
            settled = isinstance(route, TorchRoute) and route.settled
        else:
            output = torch_conv(*torch_operands(input, weight, options), bias, options)
            ran = f"torch: {obstacle}"
            settled = True
        self._note(ran, weight)
        if settled and plain and signature is not None and not unbatched:
            choice.add_shortcut(signature, choice.Shortcut(options, ran, obstacle is None))
        return output.squeeze(0) if unbatched else output

    def _note(self, ran: str, weight: Tensor) -> None:
        self.__dict__["_ran"] = ran  # past nn.Module's __setattr__, which is slow
        if autograd.compiled_runs and is_plain(weight):  # others may have no address
            autograd.compiled_runs.pop(weight.data_ptr(), None)

    def explain(self) -> str:
        """Which path and plans the latest call took, and why. It begins "cudnn:" or "torch:"."""
        obstacle = _obstacle(self.weight.device, self.weight.dtype)
        if obstacle is not None:
            return f"torch: {obstacle}"
        return autograd.compiled_runs.get(self.weight.data_ptr(), self._ran)

    def extra_repr(self) -> str:
        text = super().extra_repr()
        for name in ("activation", "workspace_limit", "input_scale"):
            if getattr(self, name) != getattr(CudnnConv2d, name):
                text += f", {name}={getattr(self, name)!r}"
        return text

    def _check(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> torch.dtype:
        """Refuses a call that cannot be right. Returns the dtype of the arithmetic."""
        if not isinstance(input, Tensor):
            raise TypeError(f"CudnnConv2d needs a tensor, not {type(input).__name__}.")
        device = weight.device
        dtype = after_autocast(weight.dtype, device)
        fault = None
        if input.dim() not in (3, 4):
            fault = "It must be [batch, channels, height, width], or that without the batch"
        elif weight.dim() != 4 or weight.shape[0] % self.groups:
            fault = f"The weight must have 4 dimensions, and filters for {self.groups} equal groups"
        elif input.shape[-3] != weight.shape[1] * self.groups:
            fault = f"It has {input.shape[-3]} channels, not {weight.shape[1] * self.groups}"
        elif input.device != device:
            fault = f"It is on {input.device}, but the weight is on {device}"
        elif input.dtype != torch.uint8 and after_autocast(input.dtype, device) != dtype:
            fault = f"It is {input.dtype}, but must be {weight.dtype} like the weight, or uint8"
        elif bias is not None and (
            bias.shape != weight.shape[:1]
            or bias.device != device
            or after_autocast(bias.dtype, device) != dtype
        ):
            fault = (
                f"The bias, {bias.dtype} of shape {tuple(bias.shape)} on {bias.device}, "
                f"does not go with a {weight.dtype} weight on {device}"
            )
        else:
            fault = self._window_fault(input, weight)
        if fault is not None:
            raise ValueError(
                f"CudnnConv2d({self.extra_repr()}), with a weight of shape {tuple(weight.shape)}, "
                f"cannot take an input of shape {tuple(input.shape)}. {fault}."
            )
        return dtype

    def _window_fault(self, input: Tensor, weight: Tensor) -> str | None:
        left, right, top, bottom = padding_of(self)
        dilation = _pair(self.dilation)
        if min(*self.stride, *dilation) < 1 or min(left, top) < 0:
            return "Stride and dilation must be positive, and padding may not be negative"
        height, width = input.shape[-2] + top + bottom, input.shape[-1] + left + right
        tall = dilation[0] * (weight.shape[2] - 1) + 1
        wide = dilation[1] * (weight.shape[3] - 1) + 1
        if tall > height or wide > width:
            return f"The kernel spans {tall}x{wide}, but the padded input is only {height}x{width}"
        return None

    def _pad(self, input: Tensor) -> tuple[Tensor, Pair]:
        """Applies the padding that a convolution cannot, and returns the zeros that it can."""
        left, right, top, bottom = sides = padding_of(self)
        if self.padding_mode != "zeros":
            return F.pad(input, sides, mode=self.padding_mode), (0, 0)
        if not isinstance(self.padding, str):
            return input, _pair(self.padding)
        if left != right or top != bottom:
            input = F.pad(input, (0, right - left, 0, bottom - top))
        return input, (top, left)


def _needs_choice(shortcut: choice.Shortcut) -> bool:
    """Whether this call differs from the shortcut's in a way that its signature does not show."""
    if shortcut.tunable and (is_current_stream_capturing() or has_saved_tensors_hooks()):
        return True
    return debug_enabled()


def _pair(values: tuple[int, ...]) -> Pair:
    return cast("Pair", (values[0], values[-1]))


def _autocast_dtype(device: torch.device) -> torch.dtype | None:
    kind = device.type
    if kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return None


def after_autocast(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    return (_autocast_dtype(device) or dtype) if dtype in _CUDNN_DTYPES else dtype


def _obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cuda":
        return f"the layer is on the {device.type} device"
    if dtype not in _CUDNN_DTYPES:
        return f"plans are only made for float32, float16 and bfloat16, not {dtype}"
    return choice.MISSING
