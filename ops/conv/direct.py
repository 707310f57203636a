"""Launches our own kernels for a 3x3 convolution of few channels. Images are dense [N, H, W, C]."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rlbuffers.ops.conv.geometry import Pass, Problem

HALVES = (torch.float16, torch.bfloat16)
CHANNELS = (16, 32, 64)
MOST_ELEMENTS = 2**30  # offsets have 32 bits, and a last tile reaches past the end

_NARROW = 32  # channels; the sums and weights of wider layers do not fit a program by row
_FEWEST_BAND_ROWS = 7  # a band reads two rows more than it writes
_PROGRAMS_BY_ROW = 400  # about as many as a large GPU runs at once
_PROGRAMS_OF_GRADIENTS = 264


def convolve_into(
    output: Tensor,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    gate: Tensor | None = None,
    residual: Tensor | None = None,
    relu: bool = False,
    transposed: bool = False,
) -> None:
    """The formula is in `direct_kernels`. The shapes give the padding."""
    from rlbuffers.ops.conv import direct_kernels as kernels

    images, out_height, out_width, channels = output.shape
    constants = _sizes(input, output) | {"TRANSPOSED": transposed, "RELU": relu}
    arguments = (input, weight, bias, gate, residual, output, images)
    tiles = math.ceil(images * out_width / 64)
    rows = math.ceil(out_height / max(_PROGRAMS_BY_ROW // tiles, 1))
    if max(channels, input.shape[3]) <= _NARROW and rows >= _FEWEST_BAND_ROWS:
        programs = tiles * math.ceil(out_height / rows)
        launch(kernels.convolve_by_row, programs, *arguments, rows, **constants, PIXELS=64)
    else:
        programs = math.ceil(images * out_height * out_width / 128)
        launch(kernels.convolve_by_tap, programs, *arguments, **constants, PIXELS=128)


def parameter_gradients(input: Tensor, grad: Tensor) -> Tensor:
    """The gradients of the weight, [OUT, 3, 3, IN], and of the bias: flat, joined, float32."""
    from rlbuffers.ops.conv import direct_kernels as kernels

    images, height, _, ins = input.shape
    outs = grad.shape[3]
    tap_rows, programs_a_part = (4, 1) if outs <= _NARROW and ins <= _NARROW else (1, 3)
    tiles = math.ceil(images * height * grad.shape[2] / 64)
    share = max(math.ceil(tiles * programs_a_part / _PROGRAMS_OF_GRADIENTS), 8)
    parts = grad.new_empty((math.ceil(tiles / share), (9 * ins + 1) * outs), dtype=torch.float32)
    constants = _sizes(input, grad) | {"TAP_ROWS": tap_rows, "PIXELS": 64}
    arguments = (input, grad, parts, images, 64 * share)
    launch(kernels.parameter_gradients, len(parts) * programs_a_part, *arguments, **constants)
    return parts.sum(0)


def _sizes(input: Tensor, output: Tensor) -> dict[str, Any]:
    _, height, width, channels = input.shape
    padding = (output.shape[1] - height) // 2 + 1
    return {
        "HEIGHT": height,
        "WIDTH": width,
        "IN": channels,
        "OUT": output.shape[3],
        "PAD": padding,
    }


def launch(kernel: Any, programs: int, *arguments: Any, **constants: Any) -> None:
    """Each set of constants and of the arguments' types has a `Launcher` of its own."""
    types = tuple([getattr(each, "dtype", each is None) for each in arguments])
    _launcher(kernel, arguments[0].device, types, *constants.items())(programs, *arguments)


@functools.lru_cache(maxsize=1024)
def _launcher(kernel: Any, device: torch.device, types: Any, *constants: Any) -> Any:
    from rlbuffers.ops.launch import Launcher

    return Launcher(kernel, device, **dict(constants))


@functools.cache
def has_tensor_cores(device: torch.device) -> bool:
    """Whether the GPU multiplies both types of 16 bits in Triton."""
    return not torch.version.hip and torch.cuda.get_device_capability(device)[0] >= 8


class DirectPlan:
    """These kernels as one more plan of a pass, which must win its race with cuDNN's."""

    name = "direct"

    def __init__(self, problem: Problem, which: Pass) -> None:
        filters, channels, _, _ = problem.weight
        part_bytes = 4 * (9 * channels + 1) * filters
        self.workspace = (_PROGRAMS_OF_GRADIENTS + 1) * part_bytes * (which == "weight gradient")
        self._relu = problem.relu
        self._which = which

    @staticmethod
    def takes(problem: Problem) -> bool:
        filters, channels, *window = problem.weight
        return (
            problem.dtype in HALVES
            and (window, problem.stride, problem.dilation, problem.groups)
            == ([3, 3], (1, 1), (1, 1), 1)
            and problem.padding in ((0, 0), (1, 1))
            and filters in CHANNELS
            and channels in CHANNELS
            and max(math.prod(problem.input), math.prod(problem.output)) <= MOST_ELEMENTS
            and problem.device.type == "cuda"
            and has_tensor_cores(problem.device)
        )

    def run(self, tensors: Sequence[Tensor]) -> None:
        """`tensors` are those of `Problem.shapes`, dense and channels-last."""
        from triton.errors import TritonError

        try:
            self._run(tensors)
        except TritonError as error:  # as for too little shared memory; other plans may serve
            raise RuntimeError(f"The direct plan cannot run: {error}") from error

    def _run(self, tensors: Sequence[Tensor]) -> None:
        first, second, *bias, output = (tensor.permute(0, 2, 3, 1) for tensor in tensors)
        if self._which == "weight gradient":
            output.copy_(parameter_gradients(second, first)[: output.numel()].view(output.shape))
        elif self._which == "input gradient":
            convolve_into(output, first, second, transposed=True)
        else:
            convolve_into(output, first, second, bias[0] if bias else None, relu=self._relu)
