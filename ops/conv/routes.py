"""The two ways to run a call: torch's ops, or cuDNN plans with fused kernels around them.

Both have `forward`, which also returns what it wants kept, and `backward`, which takes that back.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from rlbuffers.ops.conv.geometry import (
    Call,
    Fold,
    Operand,
    Options,
    Pass,
    allocate,
    lower,
    memory_format,
    without_benchmark,
)

if TYPE_CHECKING:
    from rlbuffers.ops.conv.plans import AnyPlan

Kept = tuple[Tensor, Tensor, Tensor | None]  # input and weight as convolved; a ReLU's output
Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]


def scales(input_dtype: torch.dtype, options: Options) -> tuple[float, float]:
    """The factors for the input and for the weight. One is `input_scale`, and the other 1.

    Bytes are converted anyway, so scaling them is free. float16 lacks the range for small weights
    and for the gradient against an unscaled input.
    """
    if input_dtype == torch.uint8 or options.dtype == torch.float16:
        return options.scale, 1.0
    return 1.0, options.scale


def torch_operands(input: Tensor, weight: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    input_scale, weight_scale = scales(input.dtype, options)
    if input.dtype == torch.uint8:
        input = input.to(options.dtype, memory_format=torch.channels_last)
    if input_scale != 1:
        input = input * input_scale
    if weight_scale != 1:
        weight = weight * weight_scale
    return input, weight


def torch_conv(input: Tensor, weight: Tensor, bias: Tensor | None, options: Options) -> Tensor:
    """The layer in torch's ops, for operands from `torch_operands`. Autocast does any casting."""
    window = (options.stride, options.padding, options.dilation, options.groups)
    output = torch.conv2d(input, weight, bias, *window)
    return output.relu_() if options.relu else output


class TorchRoute:
    """torch's convolution. Its `backward` can be differentiated again.

    It is `settled` if every later eager call like this one takes it too.
    """

    def __init__(self, call: Call, reason: str, *, settled: bool = False) -> None:
        self.call = call
        self.settled = settled
        self.description = f"torch: {reason}"

    def pack(self, input: Tensor, weight: Tensor, output: Tensor | None) -> Kept:
        options = self.call.options
        input, weight = torch_operands(input, weight, options)
        return input.to(options.dtype), weight.to(options.dtype), output

    def forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Kept]:
        options = self.call.options
        input, weight, _ = self.pack(input, weight, None)
        output = torch_conv(
            input, weight, None if bias is None else bias.to(options.dtype), options
        )
        return output, (input, weight, output if options.relu else None)

    def backward(self, grad: Tensor, kept: Kept) -> Gradients:
        call = self.call
        options = self.call.options
        input, weight, output = kept
        if output is not None:
            grad = torch.ops.aten.threshold_backward(grad, output, 0)
        raw = torch.ops.aten.convolution_backward(
            grad,
            input,
            weight,
            bias_sizes=None if call.bias is None else [weight.shape[0]],
            stride=options.stride,
            padding=options.padding,
            dilation=options.dilation,
            transposed=False,
            output_padding=(0, 0),
            groups=options.groups,
            output_mask=call.needs,
        )
        input_scale, weight_scale = scales(call.input.dtype, options)

        def restore(which: int, dtype: torch.dtype | None, scale: float) -> Tensor | None:
            if not call.needs[which]:
                return None
            return raw[which].to(dtype) if scale == 1 else raw[which].to(dtype) * scale

        return (
            restore(0, call.input.dtype, input_scale),
            restore(1, call.weight.dtype, weight_scale),
            restore(2, call.bias, 1),
        )


class UntimedTorchRoute(TorchRoute):
    """torch's convolution where it may be new to a capture, in which `cudnn.benchmark` fails."""

    def forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Kept]:
        with without_benchmark():
            return super().forward(input, weight, bias)

    def backward(self, grad: Tensor, kept: Kept) -> Gradients:
        with without_benchmark():
            return super().backward(grad, kept)


class CudnnRoute:
    """cuDNN plans on channels-last operands. The call's device must be current."""

    def __init__(self, call: Call, chosen: Mapping[Pass, "AnyPlan"], reason: str) -> None:
        from rlbuffers.ops.conv import kernels

        self.call = call
        self.plans = chosen
        self._kernels = kernels
        problem, self._input_fold, self._weight_fold = lower(call)
        self._output_shape = problem.output
        self._input_scale, self._weight_scale = scales(call.input.dtype, call.options)
        lines = [f"cudnn: {reason}"]
        if self._input_fold.block != (1, 1):
            lines.append(
                f"space-to-depth: input {call.input.shape} to {problem.input}, "
                f"weight {call.weight.shape} to {problem.weight}, stride {problem.stride}"
            )
        for which, plan in chosen.items():
            lines.append(f"{which}: plan {plan.name}, workspace {plan.workspace:,} bytes")
        self.description = "\n  ".join(lines)

    def pack(self, input: Tensor, weight: Tensor, output: Tensor | None) -> Kept:
        if output is not None:
            output = self._fold(output, Fold(self._output_shape, self._output_shape), 1.0)
        input = self._fold(input, self._input_fold, self._input_scale)
        return input, self._fold(weight, self._weight_fold, self._weight_scale), output

    def forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Kept]:
        options = self.call.options
        device = self.call.device
        input = self._fold(input, self._input_fold, self._input_scale)
        if bias is None and options.relu:
            bias = input.new_zeros(self._output_shape[1])
        loose_bias = None
        biases = []
        if bias is not None:
            shape = (1, self._output_shape[1], 1, 1)
            biases = [bias.view(shape)]
            if not self._kernels.is_packed(biases[0], options.dtype):
                loose_bias = bias.contiguous()
                biases = [allocate(shape, options.dtype, device)]
        weight = self._fold(weight, self._weight_fold, self._weight_scale, loose_bias, *biases)
        output = allocate(self._output_shape, options.dtype, device)
        self.plans["forward pass"].run([input, weight, *biases, output])
        kept = (input, weight, output if options.relu else None)
        return output.contiguous(memory_format=memory_format(options.channels_last)), kept

    def backward(self, grad: Tensor, kept: Kept) -> Gradients:
        call = self.call
        dtype = self.call.options.dtype
        input, weight, output = kept
        grad, parts = self._kernels.gate(grad, output, sums=call.needs[2])
        input_grad = weight_grad = bias_grad = None
        if call.needs[0]:
            folded = allocate(self._input_fold.folded, dtype, call.device)
            self.plans["input gradient"].run([grad, weight, folded])
            input_grad = self._unfold(folded, self._input_fold, self._input_scale, call.input)
        if call.needs[1]:
            folded = allocate(self._weight_fold.folded, dtype, call.device)
            self.plans["weight gradient"].run([grad, input, folded])
            if parts is not None:
                bias_grad = parts.new_empty(parts.shape[1], dtype=call.bias)
            weight_grad = self._unfold(
                folded, self._weight_fold, self._weight_scale, call.weight, parts, bias_grad
            )
        elif parts is not None:
            bias_grad = parts.sum(0).to(call.bias)
        return input_grad, weight_grad, bias_grad

    def _fold(
        self,
        plain: Tensor,
        fold: Fold,
        scale: float,
        parts: Tensor | None = None,
        total: Tensor | None = None,
    ) -> Tensor:
        dtype = self.call.options.dtype
        only_layout = fold.block == (1, 1) and scale == 1 and parts is None
        if only_layout and self._kernels.is_packed(plain, dtype):
            return plain
        folded = allocate(fold.folded, dtype, self.call.device)
        total = None if parts is None else total
        self._kernels.move(plain, folded, fold, scale, parts=parts, total=total)
        return folded

    def _unfold(
        self,
        folded: Tensor,
        fold: Fold,
        scale: float,
        like: Operand,
        parts: Tensor | None = None,
        total: Tensor | None = None,
    ) -> Tensor:
        only_layout = fold.block == (1, 1) and scale == 1 and parts is None
        if only_layout and like.channels_last and like.dtype == folded.dtype:
            return folded
        plain = allocate(like.shape, like.dtype, folded.device, channels_last=like.channels_last)
        if not fold.is_onto:
            plain.zero_()
        self._kernels.move(plain, folded, fold, scale, unfold=True, parts=parts, total=total)
        return plain


Route = TorchRoute | CudnnRoute
