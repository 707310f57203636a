"""Adam's fused step, in operators that Inductor can fuse with their neighbours.

torch's kernel gives 65,536 weights to each block of threads, so a small network leaves most of a
GPU idle.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlbuffers.graphs.trace import aten

_IS_DECOUPLED = {aten._fused_adam_: False, aten._fused_adamw_: True}
_RARE_OPTIONS = ("amsgrad", "maximize", "grad_scale", "found_inf")


def unfused_adam(op: Any, args: Any, kwargs: Any) -> Callable[..., None] | None:
    """A function to call in place of `op`, if that is a fused step with the usual options."""
    if op.overloadpacket not in _IS_DECOUPLED:
        return None
    if not all(kwargs.get(name) is None or kwargs[name] is False for name in _RARE_OPTIONS):
        return None
    if args[0][0].itemsize < 4 or not (kwargs["beta1"] and kwargs["beta2"]):
        return None
    return functools.partial(_step, is_decoupled=_IS_DECOUPLED[op.overloadpacket])


def _step(
    weights: list[Tensor],
    grads: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    _largest_squares: list[Tensor],
    counts: list[Tensor],
    *,
    lr: float | Tensor,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    is_decoupled: bool,
    **_rare_options: Any,
) -> None:
    """Each of the `counts` includes this step."""
    # The `_foreach` operators would make fewer kernels, but in torch 2.11 wrong ones on a GPU.
    for weight, grad, mean, square, count in zip(
        weights, grads, means, squares, counts, strict=True
    ):
        if weight_decay and is_decoupled:
            weight.mul_(1 - lr * weight_decay)
        elif weight_decay:
            grad = grad + weight_decay * weight
        mean.lerp_(grad, 1 - beta1)
        square.lerp_(grad * grad, 1 - beta2)
        # 1 - beta ** count, without the cancellation
        first, second = (-torch.expm1(count.to(weight.dtype) * math.log(x)) for x in (beta1, beta2))
        weight.sub_(lr / first * mean / ((square / second).sqrt() + eps))
