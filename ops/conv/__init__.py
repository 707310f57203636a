"""A 2-D convolution on cuDNN's graph API.

`layer` checks a call and describes it (`geometry`). `choice` picks one of the `routes` for it:
torch's, or cuDNN `plans` between two `kernels` that lay out their operands. `tuning` finds the
plans, `store` remembers them on disk, and `autograd` ties a route to torch.
"""

from rlbuffers.ops.conv.layer import CudnnConv2d

__all__ = ["CudnnConv2d"]
