"""`RewardScale`: sizes rewards by the discounted returns that have been seen."""

import math

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

_EPS = 1e-8


class RewardScale(nn.Module):
    """Rewards over the `divisor` give returns within ±`limit`, with a deviation of at most 1.

    The trainer finds this module in an agent, and has it `observe` the return of every step.
    Until then, the divisor is 1.
    """

    sums: Tensor  # of 1, of the returns and of their squares
    largest: Tensor

    def __init__(self, limit: float) -> None:
        super().__init__()
        self.limit = limit
        self.register_buffer("sums", torch.zeros(3, dtype=torch.float64))
        self.register_buffer("largest", torch.zeros((), dtype=torch.float64))

    def divisor(self) -> Tensor:
        count, total, squares = self.sums
        variance = (squares / count - (total / count).square()).clamp(min=0)
        divisor = torch.maximum((variance + _EPS).sqrt(), self.largest / self.limit)
        return divisor.where(count > 0, 1).float()

    def make_room_for(self, size: float) -> None:
        """Keeps a return of this size within the limit, although no step may have had one."""
        if math.isfinite(size):
            self.largest.clamp_(min=size)

    def observe(self, returns: Tensor, counted: Tensor, over_ranks: bool = False) -> None:
        """Takes in the `returns` at which `counted` is true."""
        returns = returns.where(counted, 0).flatten()
        sums = torch.stack([counted.flatten(), returns, returns.square()]).sum(1)
        largest = torch.linalg.vector_norm(returns, torch.inf)
        if over_ranks:
            dist.all_reduce(sums)
            dist.all_reduce(largest, dist.ReduceOp.MAX)
        self.sums += sums
        self.largest.clamp_(min=largest)

    def observe_array(self, returns: np.ndarray) -> None:
        """Takes in returns from the host. The sums travel as kernels' arguments, without a copy."""
        sums = len(returns), returns.sum(), returns @ returns
        for total, part in zip(self.sums.unbind(), sums, strict=True):
            total.add_(float(part))
        self.make_room_for(float(np.abs(returns).max(initial=0)))
