"""IMPALA's residual encoder (Espeholt et al. 2018), with the changes of BTR as options."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from gymnasium import spaces
from torch import nn

from rlbuffers.agents.encoder import Encoder, ImageShape, Layer
from rlbuffers.agents.spectral_norm import SpectralNorm
from rlbuffers.checks import whole_number
from rlbuffers.ops import AdaptiveMaxPool, ConvPool, CudnnConv2d, ResidualBlock, SafeEmbedding

_STAGE_CHANNELS = (16, 32, 32)  # at width 1
_BLOCKS_IN_A_STAGE = 2


class Impala(Encoder):
    """An `Encoder` whose images pass three stages of a convolution, a pool and two residual blocks.

    width: multiplies the stages' 16, 32 and 32 channels.
    spectral_norm: normalises the convolutions of the residual blocks.
    pool_size: max-pools the last stage's output to this height and width. None keeps all of it.
    Other options are those of `Encoder`.
    """

    def __init__(
        self,
        space: spaces.Space,
        *,
        width: int = 2,
        spectral_norm: bool = True,
        pool_size: int | None = 6,
        hidden: Sequence[int] = (256,),
        embedding_size: int = 32,
        id_grids: bool = False,
        normalize: bool = False,
        precision: Literal["float32", "bfloat16"] = "float32",
        conv: Layer = CudnnConv2d,
        embedding: Layer = SafeEmbedding,
    ) -> None:
        super().__init__(
            space,
            image_layers=ResidualStages(width, spectral_norm, pool_size, conv),
            hidden=hidden,
            embedding_size=embedding_size,
            id_grids=id_grids,
            normalize=normalize,
            precision=precision,
            embedding=embedding,
        )


@dataclass
class ResidualStages:
    """The `ImageLayers` of `Impala`, with the options that it describes."""

    width: int
    spectral_norm: bool
    pool_size: int | None
    conv: Layer = CudnnConv2d

    def __post_init__(self) -> None:
        self.width = whole_number(self.width, "width", 1)
        if self.pool_size is not None:
            self.pool_size = whole_number(self.pool_size, "pool_size", 1)

    def __call__(self, shape: ImageShape, scale: float, name: str) -> tuple[nn.Module, ImageShape]:
        height, width = self._output_size(shape, name)
        channels = shape[0]
        layers: list[nn.Module] = []
        for stage_channels in _STAGE_CHANNELS:
            out_channels = stage_channels * self.width
            layers.append(ConvPool(channels, out_channels, input_scale=scale, conv=self.conv))
            layers.extend(self._block(out_channels) for _ in range(_BLOCKS_IN_A_STAGE))
            channels = out_channels
            scale = 1.0
        if self.pool_size is not None:
            # A maximum and ReLU commute, and this order leaves ReLU fewer numbers.
            layers.append(AdaptiveMaxPool(self.pool_size))
        return nn.Sequential(*layers, nn.ReLU()), (channels, height, width)

    def _block(self, channels: int) -> nn.Module:
        block = ResidualBlock(channels, conv=self.conv)
        return SpectralNorm(block, "first.weight", "second.weight") if self.spectral_norm else block

    def _output_size(self, shape: ImageShape, name: str) -> tuple[int, int]:
        stride = 2 ** len(_STAGE_CHANNELS)  # each stage halves the sides, and rounds up
        height, width = ((side + stride - 1) // stride for side in shape[1:])
        if self.pool_size is None:
            return height, width
        if min(height, width) < self.pool_size:
            least = (self.pool_size - 1) * stride + 1
            raise ValueError(
                f"{name} is too small for the pools: the stages take {shape[1]}x{shape[2]} to "
                f"{height}x{width}, and pool_size={self.pool_size} needs an image of at least "
                f"{least}x{least}. Lower pool_size to {min(height, width)}, or set it to null."
            )
        return self.pool_size, self.pool_size
