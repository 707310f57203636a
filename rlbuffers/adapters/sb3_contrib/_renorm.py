"""CrossQ's batch renormalisation. The original asks the GPU whether its warm-up is over."""

import torch
from sb3_contrib.common import torch_layers
from torch import Tensor, nn

from rlbuffers.adapters.sb3._stand_ins import StandIn


class BatchRenorm1d(torch_layers.BatchRenorm1d, StandIn):
    """y = (x - mean + d * sqrt(var) / r) / sqrt(var / r**2 + eps), with the batch's mean and var.

    r and d lead to the running statistics (Ioffe 2017). During the warm-up, they are 1 and 0.
    """

    ra_mean: Tensor
    ra_var: Tensor
    steps: Tensor

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        mean = x.mean(0)
        centred = x - mean
        var = (centred * centred).sum(0) / (len(x) - 1)
        with torch.no_grad():
            warming_up = self.steps <= self.warmup_steps
            running_std = (self.ra_var + self.eps).sqrt()
            r = ((var + self.eps).sqrt() / running_std).clamp(1 / self.rmax, self.rmax)
            r = r.masked_fill(warming_up, 1)
            d = ((mean - self.ra_mean) / running_std).clamp(-self.dmax, self.dmax)
            d_over_r, r_squared = (d / r).masked_fill(warming_up, 0), r * r
            self.ra_mean.lerp_(mean, self.momentum)
            self.ra_var.lerp_(var, self.momentum)
            self.steps.add_(1)
        # At a variance of 0, the root's gradient is infinite, and d = 0 would make a NaN of it.
        shift = d_over_r * var.masked_fill(warming_up, 1).sqrt()
        gain = (var / r_squared + self.eps).rsqrt()
        if not self.affine:
            return (centred + shift) * gain
        gain = gain * self.scale
        return torch.addcmul(torch.addcmul(self.bias, shift, gain), centred, gain)


def renormalize_without_waiting(policy: nn.Module) -> None:
    """Converts the policy's layers. Those of a user's own class stay."""
    for module in policy.modules():
        if type(module) is torch_layers.BatchRenorm1d:
            module.__class__ = BatchRenorm1d
