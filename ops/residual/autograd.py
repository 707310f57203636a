"""The fused layers under autograd. Their arguments and results are [N, C, H, W], as in torch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rlbuffers.ops.eager import is_being_compiled, is_plain
from rlbuffers.ops.residual import operators
from rlbuffers.ops.torch_internals import is_batched_gradient

Grads = tuple[Tensor | None, ...]


def pool_in_torch(input: Tensor) -> Tensor:
    return F.max_pool2d(input, 3, 2, 1)


class Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor) -> Tensor:
        output, winners = operators.max_pool(_last(input))
        ctx.save_for_backward(input, winners)
        return _first(output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        input, winners = ctx.saved_tensors
        if _needs_torch(grad):
            return _in_torch(pool_in_torch, [input], grad)
        return _first(operators.max_unpool(_last(grad), winners, *input.shape[2:]))


class ConvolveAndPool(torch.autograd.Function):
    """Its input has bytes, and so no gradient."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor, scale: float, dtype: torch.dtype
    ) -> Tensor:
        output, winners = operators.convolve_and_pool(
            _last(input), _packed(weight, dtype), bias, scale
        )
        ctx.save_for_backward(input, weight, bias, winners)
        ctx.scale = scale
        return _first(output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        input, weight, bias, winners = ctx.saved_tensors
        if _needs_torch(grad):

            def layer(weight: Tensor, bias: Tensor) -> Tensor:
                return pool_in_torch(_conv(input.to(grad.dtype) * ctx.scale, weight, bias))

            return None, *_in_torch(layer, [weight, bias], grad), None, None
        both = operators.gradients_of_pooled(_last(input), _last(grad), winners)
        of_weight, of_bias = _split(both, weight)
        return None, of_weight * ctx.scale, of_bias, None, None


class Residual(torch.autograd.Function):
    """input + conv(relu(conv(positive))), with the first and the second weight and bias.

    `positive` is relu(input). Its gradient normally reaches `input` within a kernel.
    """

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        positive: Tensor,
        weight: Tensor,
        bias: Tensor,
        weight_2: Tensor,
        bias_2: Tensor,
    ) -> Tensor:
        first, second = _packed(weight, input.dtype), _packed(weight_2, input.dtype)
        hidden = operators.convolve_3x3(_last(positive), first, bias, None, None, True, False)
        output = operators.convolve_3x3(hidden, second, bias_2, None, _last(input), False, False)
        ctx.save_for_backward(positive, weight, bias, weight_2, bias_2, first, second, hidden)
        return _first(output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Grads:
        *inputs, first, second, hidden = ctx.saved_tensors
        if _needs_torch(grad):
            return grad, *_in_torch(_branch_in_torch, inputs, grad)
        needs = ctx.needs_input_grad
        positive, grad = _last(inputs[0]), _last(grad).contiguous()
        of_input, of_first, of_second = None, (None, None), (None, None)
        of_hidden = operators.convolve_3x3(grad, second, None, hidden, None, False, True)
        if needs[0]:
            of_input = _first(
                operators.convolve_3x3(of_hidden, first, None, positive, grad, False, True)
            )
        if needs[2] or needs[3]:
            of_first = _split(operators.gradients_of_3x3(positive, of_hidden), inputs[1])
        if needs[4] or needs[5]:
            of_second = _split(operators.gradients_of_3x3(hidden, grad), inputs[3])
        return of_input, None, *of_first, *of_second


def _branch_in_torch(
    positive: Tensor, weight: Tensor, bias: Tensor, weight_2: Tensor, bias_2: Tensor
) -> Tensor:
    return _conv(_conv(positive, weight, bias).relu(), weight_2, bias_2)


def _conv(input: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.conv2d(input, weight.to(input.dtype), bias.to(input.dtype), padding=1)


def _needs_torch(grad: Tensor) -> bool:
    """Whether the backward pass is to be differentiated, or runs under a function transform."""
    if torch.is_grad_enabled():
        return True
    return not is_being_compiled() and (not is_plain(grad) or is_batched_gradient(grad))


def _in_torch(layer: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor) -> Grads:
    """The gradients of a layer that is run again, on torch's ops."""
    with torch.enable_grad():
        inputs = [each.view_as(each) for each in inputs]  # or a shared one would count twice
        output = layer(*inputs)
    wanted = [each for each in inputs if each.requires_grad]
    found = iter(torch.autograd.grad(output, wanted, grad, create_graph=torch.is_grad_enabled()))
    return tuple(next(found) if each.requires_grad else None for each in inputs)


def _last(tensor: Tensor) -> Tensor:
    return tensor.permute(0, 2, 3, 1)


def _first(tensor: Tensor) -> Tensor:
    # It is detached, since autograd refuses writes to a view that a Function returns.
    return tensor.permute(0, 3, 1, 2).detach()


def _packed(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return _last(weight).to(dtype, memory_format=torch.contiguous_format)


def _split(both: Tensor, weight: Tensor) -> tuple[Any, Any]:
    outs, ins, _, _ = weight.shape
    return both[:-outs].view(outs, 3, 3, ins).permute(0, 3, 1, 2), both[-outs:]
