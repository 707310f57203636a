"""The fused kernels as functions of images [N, H, W, C], which are operators where that is needed.

`torch.compile` and `capture` must see an operator. An eager call goes around the dispatcher, which
would take longer than the kernel's launch.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from rlbuffers.ops.conv import direct
from rlbuffers.ops.debug import checked
from rlbuffers.ops.torch_internals import innermost_dispatch_mode

P = ParamSpec("P")
R = TypeVar("R")

_POOL_TILE = 1024
_STRIP_PIXELS = 64
_PROGRAMS_OF_STRIPS = 528


def _operator(function: Callable[P, R]) -> Callable[P, R]:
    """The function also gives the operator's shapes, so it launches nothing on fake tensors."""
    name = getattr(function, "__name__", "")
    run = checked(f"The fused {name}")(function)
    operator = torch.library.custom_op(f"rlbuffers::{name}", run, mutates_args=())
    operator.register_fake(function)

    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_compiling() or innermost_dispatch_mode() is not None:
            return operator(*args, **kwargs)
        return run(*args, **kwargs)

    return call


def _is_real(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and not tensor.is_meta


def _dense(tensor: Any) -> Any:
    """The kernels read 16 bytes at a time."""
    if tensor is None or (tensor.is_contiguous() and tensor.data_ptr() % 16 == 0):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


@_operator
def convolve_3x3(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gate: Tensor | None,
    residual: Tensor | None,
    relu: bool,
    transposed: bool,
) -> Tensor:
    """As in `direct_kernels`, with a padding of 1."""
    output = input.new_empty((*input.shape[:3], weight.shape[3 if transposed else 0]))
    if _is_real(output):
        tensors: Any = map(_dense, (input, weight, bias, gate, residual))
        direct.convolve_into(output, *tensors, relu=relu, transposed=transposed)  # type: ignore[misc]
    return output


@_operator
def gradients_of_3x3(input: Tensor, grad: Tensor) -> Tensor:
    if _is_real(grad):
        return direct.parameter_gradients(_dense(input), _dense(grad))
    return grad.new_empty((9 * input.shape[3] + 1) * grad.shape[3], dtype=torch.float32)


@_operator
def max_pool(input: Tensor) -> tuple[Tensor, Tensor]:
    """The maxima, and their winners."""
    images, height, width, channels = input.shape
    output, winners = _pooled(input, channels, input.dtype)
    if _is_real(output):
        sizes = {"HEIGHT": height, "WIDTH": width, "CHANNELS": channels, "TILE": _POOL_TILE}
        programs = math.ceil(output.numel() / _POOL_TILE)
        direct.launch(_kernels().pool, programs, _dense(input), output, winners, images, **sizes)
    return output, winners


@_operator
def max_unpool(grad: Tensor, winners: Tensor, height: int, width: int) -> Tensor:
    images, _, _, channels = grad.shape
    output = grad.new_empty((images, height, width, channels))
    if _is_real(output):
        sizes = {"HEIGHT": height, "WIDTH": width, "CHANNELS": channels, "TILE": _POOL_TILE}
        arguments = (_dense(grad), _dense(winners), output, images)
        direct.launch(_kernels().unpool, math.ceil(grad.numel() / _POOL_TILE), *arguments, **sizes)
    return output


@_operator
def convolve_and_pool(
    input: Tensor, weight: Tensor, bias: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """`input` has bytes, with any strides. The result is as of `max_pool`."""
    output, winners = _pooled(input, len(weight), weight.dtype)
    if _is_real(output):
        programs, rows, sizes = _strips(input, output)
        arguments = (input, _dense(weight), _dense(bias), output, winners, len(input), rows)
        direct.launch(_kernels().convolve_and_pool, programs, *arguments, **sizes, SCALE=scale)
    return output, winners


@_operator
def gradients_of_pooled(input: Tensor, grad: Tensor, winners: Tensor) -> Tensor:
    """For `convolve_and_pool` with a scale of 1. The result is as of `gradients_of_3x3`."""
    size = (9 * input.shape[3] + 1) * grad.shape[3]
    if not _is_real(grad):
        return grad.new_empty(size, dtype=torch.float32)
    programs, rows, sizes = _strips(input, grad)
    parts = grad.new_empty((3 * programs, size), dtype=torch.float32)
    arguments = (input, _dense(grad), _dense(winners), parts, len(input), rows)
    direct.launch(_kernels().gradients_of_pooled, programs, *arguments, **sizes)
    return parts.sum(0)


def _pooled(input: Tensor, channels: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    images, height, width, _ = input.shape
    shape = (images, (height + 1) // 2, (width + 1) // 2, channels)
    return input.new_empty(shape, dtype=dtype), input.new_empty(shape, dtype=torch.uint8)


def _strips(input: Tensor, pooled: Tensor) -> tuple[int, int, dict[str, Any]]:
    """How many programs there are, how many rows each takes, and the kernels' constants."""
    images, out_height, out_width, outs = pooled.shape
    _, height, width, ins = input.shape
    tiles = math.ceil(images * out_width / _STRIP_PIXELS)
    rows = max(math.ceil(out_height / max(_PROGRAMS_OF_STRIPS // tiles, 1)), 2)
    sizes = {"STRIDES": input.stride(), "HEIGHT": height, "WIDTH": width, "IN": ins, "OUT": outs}
    sizes |= {"DEPTH": 1 << (15 * ins).bit_length(), "PIXELS": _STRIP_PIXELS}
    return tiles * math.ceil(out_height / rows), rows, sizes


@functools.cache
def _kernels() -> Any:
    from rlbuffers.ops.residual import kernels  # loads Triton

    return kernels
