"""The layers of residual image encoders, whose convolutions have the work around them fused in."""

from rlbuffers.ops.residual.layers import AdaptiveMaxPool, ConvPool, ResidualBlock

__all__ = ["AdaptiveMaxPool", "ConvPool", "ResidualBlock"]
