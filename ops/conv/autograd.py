"""Runs a route under autograd: as a Function when eager, and as two custom ops when compiled."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from rlbuffers.ops.conv.choice import route_for
from rlbuffers.ops.conv.geometry import (
    Call,
    Operand,
    Options,
    Pair,
    Shape,
    Switches,
    allocate,
    is_channels_last,
    memory_format,
    output_shape,
)
from rlbuffers.ops.conv.routes import (
    Gradients,
    Route,
    TorchRoute,
    UntimedTorchRoute,
    torch_conv,
    torch_operands,
)
from rlbuffers.ops.debug import checked
from rlbuffers.ops.eager import is_plain, on_device
from rlbuffers.ops.torch_internals import has_saved_tensors_hooks, is_batched_gradient

# Compiled code cannot reach its layer, so what ran is kept by the weight's address.
compiled_runs: dict[int, str] = {}
_MOST_COMPILED_RUNS = 4096


def eager_conv(
    input: Tensor, weight: Tensor, bias: Tensor | None, options: Options
) -> tuple[Tensor, Route]:
    """The output, and the route that it took."""
    call = _describe(input, weight, bias, options, _needs(input, weight, bias))
    with on_device(call.device):
        route = route_for(call, compiled=False)
        # Activation checkpointing runs a call twice, and both runs must save the same tensors,
        # even if the shape was tuned in between.
        hooked = has_saved_tensors_hooks()
        if type(route) is TorchRoute and not hooked:
            output = torch_conv(*torch_operands(input, weight, options), bias, options)
        elif any(call.needs):
            output = _Conv.apply(input, weight, bias, route, hooked)
        else:
            output, _ = route.forward(input, weight, bias)
    return output, route


def compiled_conv(input: Tensor, weight: Tensor, bias: Tensor | None, options: Options) -> Tensor:
    return _conv_op(input, weight, bias, list(_needs(input, weight, bias)), *options)


def _needs(input: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[bool, bool, bool]:
    if not torch.is_grad_enabled():
        return False, False, False
    return input.requires_grad, weight.requires_grad, bias is not None and bias.requires_grad


def _describe(
    input: Tensor, weight: Tensor, bias: Tensor | None, options: Options, needs: Sequence[bool]
) -> Call:
    return Call(
        input.device,
        Operand(cast("Shape", tuple(input.shape)), input.dtype, is_channels_last(input)),
        Operand(cast("Shape", tuple(weight.shape)), weight.dtype, is_channels_last(weight)),
        None if bias is None else bias.dtype,
        options,
        Switches.read(options.dtype),
        (needs[0], needs[1], needs[2]),
    )


class _Conv(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, route: Route, repack: bool
    ) -> Tensor:
        output, kept = route.forward(input, weight, bias)
        ctx.route = route
        if repack:
            relu_output = output if route.call.options.relu else None
            ctx.save_for_backward(input, weight, None, None, relu_output)
        else:
            ctx.save_for_backward(input, weight, *kept)
        return output

    @staticmethod
    @checked("CudnnConv2d's backward pass")
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, *kept = ctx.saved_tensors
        route = ctx.route
        call = ctx.route.call
        if (
            torch.is_grad_enabled()
            or not is_plain(grad)
            or is_batched_gradient(grad)
            or Switches.read(call.options.dtype) != call.switches
        ):
            route = UntimedTorchRoute(call, "a second derivative, or settings that have changed")
        with on_device(call.device):
            if route is not ctx.route or kept[0] is None:
                kept = route.pack(input, weight, kept[2])
            return *route.backward(grad, kept), None, None


def _options(
    stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int], *rest: Any
) -> Options:
    pairs: list[Pair] = [(pair[0], pair[1]) for pair in (stride, padding, dilation)]
    return Options._make([*pairs, *rest])


_OPTIONS_SCHEMA = (
    "bool[] needs, int[] stride, int[] padding, int[] dilation, int groups, bool relu, "
    "float scale, ScalarType dtype, bool channels_last, int? workspace_limit"
)


@torch.library.custom_op(
    "rlbuffers::conv2d",
    mutates_args=(),
    schema=f"(Tensor input, Tensor weight, Tensor? bias, {_OPTIONS_SCHEMA}) -> Tensor",
)
@checked("CudnnConv2d")
def _conv_op(
    input: Tensor, weight: Tensor, bias: Tensor | None, needs: list[bool], *rest: Any
) -> Tensor:
    call = _describe(input, weight, bias, _options(*rest), needs)
    with on_device(call.device):
        route = route_for(call, compiled=True)
        output, _ = route.forward(input, weight, bias)
    if len(compiled_runs) >= _MOST_COMPILED_RUNS:
        compiled_runs.clear()
    compiled_runs[weight.data_ptr()] = route.description
    return output.contiguous(memory_format=memory_format(call.options.channels_last))


@_conv_op.register_fake
def _(input: Tensor, weight: Tensor, bias: Tensor | None, needs: list[bool], *rest: Any) -> Tensor:
    options = _options(*rest)
    shapes = cast("tuple[Shape, Shape]", (input.shape, weight.shape))
    shape = output_shape(*shapes, options.stride, options.padding, options.dilation)
    return allocate(shape, options.dtype, input.device, channels_last=options.channels_last)


@torch.library.custom_op(
    "rlbuffers::conv2d_backward",
    mutates_args=(),
    schema=(
        "(Tensor grad, Tensor? output, Tensor input, Tensor weight, Tensor? bias, "
        f"{_OPTIONS_SCHEMA}) -> Tensor[]"
    ),
)
@checked("CudnnConv2d's backward pass")
def _backward_op(
    grad: Tensor,
    output: Tensor | None,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    needs: list[bool],
    *rest: Any,
) -> list[Tensor]:
    # The route is not known when tracing, so neither is what it would keep: it packs again.
    call = _describe(input, weight, bias, _options(*rest), needs)
    with on_device(call.device):
        route = route_for(call, compiled=True)
        grads: Gradients = route.backward(grad, route.pack(input, weight, output))
    layouts = (call.input.channels_last, call.weight.channels_last, False)
    return [
        found.contiguous(memory_format=memory_format(layout))
        for found, layout in zip(grads, layouts, strict=True)
        if found is not None
    ]


@_backward_op.register_fake
def _(
    grad: Tensor,
    output: Tensor | None,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    needs: list[bool],
    *rest: Any,
) -> list[Tensor]:
    return [
        torch.empty_like(
            like, memory_format=memory_format(like.dim() > 1 and is_channels_last(like))
        )
        for like, needed in zip((input, weight, bias), needs, strict=True)
        if needed and like is not None
    ]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    input, weight, bias, ctx.needs, *ctx.rest = inputs
    ctx.save_for_backward(output if _options(*ctx.rest).relu else None, input, weight, bias)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    found = iter(_backward_op(grad, *ctx.saved_tensors, ctx.needs, *ctx.rest))
    grads = [next(found) if needed else None for needed in ctx.needs]
    return *grads, None, *(None for _ in ctx.rest)


_conv_op.register_autograd(_differentiate, setup_context=_keep)
