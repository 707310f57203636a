"""Descriptions of a convolution: as the user calls it, and as cuDNN is given it."""

import contextlib
import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch

from rlbuffers.ops import torch_internals

Pair = tuple[int, int]
Shape = tuple[int, int, int, int]
Pass = Literal["forward pass", "input gradient", "weight gradient"]

# Tensor cores read channels in runs of 8. With fewer than two runs, most of each tile is empty.
_CHANNEL_RUN = 8
_THIN = 16


class Options(NamedTuple):
    """What a layer does, apart from the shapes of its operands. `padding` is zeros, both sides."""

    stride: Pair
    padding: Pair
    dilation: Pair
    groups: int
    relu: bool
    scale: float
    dtype: torch.dtype  # of the arithmetic and the output
    channels_last: bool  # of the output
    workspace_limit: int | None


class Switches(NamedTuple):
    """The global settings of torch that bear on a convolution."""

    enabled: bool
    deterministic: bool
    tf32: bool

    @staticmethod
    def read(dtype: torch.dtype) -> "Switches":
        return Switches(*raw_switches(dtype))


def raw_switches(dtype: torch.dtype) -> tuple[bool, bool, bool]:
    return (
        torch_internals.cudnn_enabled(),
        torch_internals.cudnn_deterministic() or torch.are_deterministic_algorithms_enabled(),
        dtype == torch.float32 and torch_internals.fp32_precision("cuda", "conv") == "tf32",
    )


@contextlib.contextmanager
def without_benchmark() -> Iterator[None]:
    """Keeps torch from timing its own plans, which is slow and cannot be captured."""
    if not torch_internals.cudnn_benchmark():
        yield
        return
    torch_internals.set_cudnn_benchmark(False)
    try:
        yield
    finally:
        torch_internals.set_cudnn_benchmark(True)


class Operand(NamedTuple):
    shape: Shape
    dtype: torch.dtype
    channels_last: bool


class Call(NamedTuple):
    """Everything that decides how a call runs."""

    device: torch.device
    input: Operand
    weight: Operand
    bias: torch.dtype | None
    options: Options
    switches: Switches
    needs: tuple[bool, bool, bool]  # gradients of the input, the weight and the bias


class Problem(NamedTuple):
    """A convolution of dense channels-last tensors of one dtype."""

    device: torch.device
    input: Shape
    weight: Shape
    stride: Pair
    padding: Pair
    dilation: Pair
    groups: int
    bias: bool
    relu: bool
    dtype: torch.dtype
    switches: Switches
    workspace_limit: int | None

    @property
    def output(self) -> Shape:
        return output_shape(self.input, self.weight, self.stride, self.padding, self.dilation)

    def shapes(self, which: Pass) -> list[Shape]:
        """The shapes that a pass reads, and last the one that it writes."""
        if which == "input gradient":
            return [self.output, self.weight, self.input]
        if which == "weight gradient":
            return [self.output, self.input, self.weight]
        bias = [(1, self.weight[0], 1, 1)] if self.bias else []
        return [self.input, self.weight, *bias, self.output]


class Fold(NamedTuple):
    """Space-to-depth: each `block` of pixels of `plain` becomes one pixel of `folded`.

    folded[n, (c * block[0] + a) * block[1] + b, i, j]
        = plain[n, c, i * block[0] + a - shift[0], j * block[1] + b - shift[1]], or 0 outside it.

    With a block of one pixel, only the layout and the dtype change.
    """

    plain: Shape
    folded: Shape
    block: Pair = (1, 1)
    shift: Pair = (0, 0)

    @property
    def is_onto(self) -> bool:
        """Whether every plain pixel has a place. A stride can leave the last ones unread."""
        return all(
            self.folded[2 + axis] * self.block[axis] - self.shift[axis] >= self.plain[2 + axis]
            for axis in (0, 1)
        )


def output_shape(input: Shape, weight: Shape, stride: Pair, padding: Pair, dilation: Pair) -> Shape:
    height, width = (
        (input[2 + axis] + 2 * padding[axis] - dilation[axis] * (weight[2 + axis] - 1) - 1)
        // stride[axis]
        + 1
        for axis in (0, 1)
    )
    return input[0], weight[0], height, width


def lower(call: Call) -> tuple[Problem, Fold, Fold]:
    """The problem for cuDNN, and the folds that take the input and the weight to it.

    Where kernel and stride share a factor, windows begin and end on blocks of that size. Folding
    both operands by it leaves the same products in each sum, over more channels and fewer taps.
    A kernel over bytes is filled up with zeros to a multiple of its stride. Floats could be NaN,
    which those zeros would carry into windows that do not hold it.
    """
    options = call.options
    input = call.input.shape
    weight = call.weight.shape
    stride = options.stride
    padding = options.padding
    tall, wide = (
        step if call.input.dtype == torch.uint8 and size > step else math.gcd(size, step)
        for size, step in zip(weight[2:], stride, strict=True)
    )
    block = (tall, wide)
    input_fold = Fold(input, input)
    weight_fold = Fold(weight, weight)
    if block != (1, 1) and input[1] < _THIN and options.groups == 1 and options.dilation == (1, 1):
        output = output_shape(input, weight, stride, padding, (1, 1))
        depth = math.ceil(input[1] * tall * wide / _CHANNEL_RUN) * _CHANNEL_RUN
        taps = (math.ceil(weight[2] / tall), math.ceil(weight[3] / wide))
        stride = (stride[0] // tall, stride[1] // wide)
        height, width = ((output[2 + axis] - 1) * stride[axis] + taps[axis] for axis in (0, 1))
        input_fold = Fold(input, (input[0], depth, height, width), block, padding)
        weight_fold = Fold(weight, (weight[0], depth, *taps), block)
        padding = (0, 0)
    problem = Problem(
        device=call.device,
        input=input_fold.folded,
        weight=weight_fold.folded,
        stride=stride,
        padding=padding,
        dilation=options.dilation,
        groups=options.groups,
        bias=call.bias is not None or options.relu,  # cuDNN fuses a ReLU only behind a bias
        relu=options.relu,
        dtype=options.dtype,
        switches=call.switches,
        workspace_limit=options.workspace_limit,
    )
    return problem, input_fold, weight_fold


def is_channels_last(tensor: torch.Tensor) -> bool:
    """Whether channels vary fastest, also in a slice or where some dimensions have size 1."""
    _, channel, row, column = tensor.stride()
    return 0 < channel < row and channel <= column


def memory_format(channels_last: bool) -> torch.memory_format:
    return torch.channels_last if channels_last else torch.contiguous_format


def allocate(
    shape: Shape, dtype: torch.dtype, device: torch.device, *, channels_last: bool = True
) -> torch.Tensor:
    return torch.empty(
        shape, dtype=dtype, device=device, memory_format=memory_format(channels_last)
    )
