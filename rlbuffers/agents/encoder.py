"""The networks that turn any observation into features: a `Trunk`, and `Encoder` with its MLP."""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from rlbuffers.agents.normalization import Standardize
from rlbuffers.checks import whole_number
from rlbuffers.envs.spaces import fields_of, leaves_of_space
from rlbuffers.memory.nest import leaf_values
from rlbuffers.ops import CudnnConv2d, SafeEmbedding
from rlbuffers.ops.shift import has_channels_last

Layer = Callable[..., nn.Module]
_CONTRAST_GAIN = 10

# What an agent takes as its `network`: a space to a module that has `out_features`.
Network = Callable[[spaces.Space], Any]


ImageShape = tuple[int, int, int]  # channels, height, width

# Builds the layers for one image, and returns them with the shape of their output. It is given the
# image's shape, the factor that its values need, and its name for errors. Bytes arrive as bytes.
ImageLayers = Callable[[ImageShape, float, str], tuple[nn.Module, ImageShape]]


class FeaturePart(NamedTuple):
    """Adjacent features that come from one part of the observation."""

    size: int
    is_image: bool


class Trunk(nn.Module):
    """Values of `space`, [B, ...], to float32 features [B, out_features]. Heads may share one.

    Each part of the space is encoded by its kind: ids by embeddings, images by the `image_layers`,
    and the rest flattened. The results are joined. The other options are as for `Encoder`.
    """

    def __init__(
        self,
        space: spaces.Space,
        *,
        image_layers: ImageLayers | None = None,
        embedding_size: int = 32,
        id_grids: bool = False,
        normalize: bool = False,
        precision: Literal["float32", "bfloat16"] = "float32",
        embedding: Layer = SafeEmbedding,
    ) -> None:
        super().__init__()
        if precision not in ("float32", "bfloat16"):
            raise ValueError(f'precision must be "float32" or "bfloat16", but is {precision!r}.')
        self._nest = fields_of(space, "obs")
        self._bfloat16 = precision == "bfloat16"
        width = whole_number(embedding_size, "embedding_size", 1)
        self.parts = nn.ModuleList()
        self.feature_parts: list[FeaturePart] = []
        images = images_in(space) if image_layers else {}
        if image_layers and not images:
            raise ValueError(
                f"This network has convolutions, but {space} has no image. Use an MLP."
            )
        for name, leaf in leaves_of_space(space, "obs"):
            layers: list[nn.Module] = []
            shape = leaf.shape or ()
            is_grid = id_grids and len(shape) == 3 and np.issubdtype(leaf.dtype, np.integer)
            is_ids = is_grid or isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete)
            is_bytes = not is_ids and holds_bytes(leaf)
            if is_ids:
                layers.append(ids := _Ids(leaf, name, width, embedding))
                shape = ids.shape
            elif normalize and isinstance(leaf, spaces.Box) and not is_bytes:
                layers.append(Standardize(leaf))
            scale = 1 / 255 if is_bytes else 1.0
            if image_layers and name in images:
                layers.append(image := _Image(shape, name, image_layers, scale, is_ids))
                shape = image.shape
            else:
                layers.append(_Flat(scale))
            self.parts.append(nn.Sequential(*layers))
            self.feature_parts.append(FeaturePart(math.prod(shape), name in images))
        self.out_features = sum(part.size for part in self.feature_parts)

    def autocast(self, device: torch.device) -> contextlib.AbstractContextManager[Any]:
        """The context that gives this network its `precision`."""
        return _bfloat16() if self._bfloat16 and _has_bfloat16(device) else contextlib.nullcontext()

    def forward(self, value: Any) -> Tensor:
        leaves = leaf_values(self._nest, value, "obs")
        with self.autocast(leaves[0].device):
            return self._features(leaves).float()

    def _features(self, leaves: list[Tensor]) -> Tensor:
        parts = [part(leaf) for part, leaf in zip(self.parts, leaves, strict=True)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


class Encoder(Trunk):
    """A `Trunk` with plain convolutions, and an MLP after it. With no `hidden`, it is the trunk.

    hidden: the widths of the linear layers, each followed by ReLU.
    convolutions: [channels, kernel size, stride] for each layer, each followed by ReLU.
    image_layers: other layers for images, in place of `convolutions`.
    contrast_init: starts each first convolution blind to flat areas, and sensitive to small things.
    embedding_size: the width of a table; its rows come from the space.
    id_grids: reads an integer image [H, W, C] as ids, and embeds each channel.
    normalize: standardises each Box that holds neither bytes nor ids, once a `Normalizer` observes.
    precision: "bfloat16" computes in that type on a GPU that has it. The weights stay float32.
    conv, embedding: the layer classes.
    """

    def __init__(
        self,
        space: spaces.Space,
        *,
        hidden: Sequence[int] = (256, 256),
        convolutions: Sequence[Sequence[int]] = (),
        image_layers: ImageLayers | None = None,
        contrast_init: bool = False,
        embedding_size: int = 32,
        id_grids: bool = False,
        normalize: bool = False,
        precision: Literal["float32", "bfloat16"] = "float32",
        conv: Layer = CudnnConv2d,
        embedding: Layer = SafeEmbedding,
    ) -> None:
        if convolutions:
            if image_layers:
                raise ValueError("Give convolutions or image_layers, but not both.")
            image_layers = Convolutions(convolutions, conv, contrast_init)
        super().__init__(
            space,
            image_layers=image_layers,
            embedding_size=embedding_size,
            id_grids=id_grids,
            normalize=normalize,
            precision=precision,
            embedding=embedding,
        )
        self.hidden = nn.Sequential()
        for size in hidden:
            size = whole_number(size, "each hidden width", 1)
            self.hidden.extend([nn.Linear(self.out_features, size), nn.ReLU(inplace=True)])
            self.out_features = size
            self.feature_parts = [FeaturePart(size, bool(image_layers))]

    def _features(self, leaves: list[Tensor]) -> Tensor:
        return self.hidden(super()._features(leaves))


def with_layer_norm(network: Network, space: spaces.Space) -> Encoder:
    """`network(space)`, with a layer norm between each hidden linear layer and its ReLU."""
    encoder = network(space)
    if not isinstance(encoder, Encoder) or not encoder.hidden:
        raise ValueError(
            f"Layer norm goes into the hidden layers of an Encoder, and this "
            f"{type(encoder).__name__} has no such layers. Give network.hidden a width, or in a "
            f"network of your own, write the norms yourself."
        )
    layers = nn.Sequential()
    for layer in encoder.hidden:
        layers.append(layer)
        if isinstance(layer, nn.Linear):
            layers.append(nn.LayerNorm(layer.out_features))
    encoder.hidden = layers
    return encoder


def images_in(space: spaces.Space) -> dict[str, Any]:
    """The parts of `space` that are images, by name: those with three or four axes. Where there are
    none, a matrix of bytes is a grey image; beside one, it is more likely a table."""
    leaves = dict(leaves_of_space(space, "obs"))
    with_channels = {name: x for name, x in leaves.items() if len(x.shape or ()) in (3, 4)}
    grey = {name: x for name, x in leaves.items() if len(x.shape or ()) == 2 and holds_bytes(x)}
    return with_channels or grey


def holds_bytes(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and space.dtype == np.uint8 and space.high.max() == 255


def parts_of_features(encoder: Any) -> list[FeaturePart]:
    """All that a user's network gives counts as the features of one image."""
    is_ours = isinstance(encoder, Trunk)
    return encoder.feature_parts if is_ours else [FeaturePart(encoder.out_features, True)]


def precision_of(encoder: Any, device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """The encoder's `autocast`, for a head's wide layers. A user's network declares none."""
    return encoder.autocast(device) if isinstance(encoder, Trunk) else contextlib.nullcontext()


@dataclass
class Convolutions:
    """`ImageLayers` that are a stack of convolutions, with the options that `Encoder` describes."""

    sizes: Sequence[Sequence[int]]
    conv: Layer = CudnnConv2d
    contrast_init: bool = False

    def __call__(self, shape: ImageShape, scale: float, name: str) -> tuple[nn.Module, ImageShape]:
        channels, height, width = shape
        layers = []
        for layer in self.sizes:
            if len(layer) != 3:
                raise ValueError(f"A convolution is [channels, kernel size, stride], not {layer}.")
            size, kernel, stride = (whole_number(n, f"each number of {layer}", 1) for n in layer)
            if kernel > min(height, width):
                raise ValueError(
                    f"{name} is too small for the convolutions. Any part with three axes or more "
                    f"counts as an image, so if it is none, flatten it in a wrapper."
                )
            layers.append(
                self.conv(channels, size, kernel, stride, activation="relu", input_scale=scale)
            )
            channels = size
            height, width = ((side - kernel) // stride + 1 for side in (height, width))
            scale = 1.0
        if self.contrast_init:
            _initialize_for_contrast(layers)
        return nn.Sequential(*layers), (channels, height, width)


@torch.no_grad()
def _initialize_for_contrast(convolutions: list[Any]) -> None:
    """With torch's initial weights, a ball of four pixels moves a feature less than the bias and
    the background do, and a network needs thousands of updates to notice it."""
    filters = convolutions[0].weight
    filters.sub_(filters.mean((1, 2, 3), keepdim=True)).mul_(_CONTRAST_GAIN)
    for convolution in convolutions:
        convolution.bias.zero_()


def _has_bfloat16(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        _note_float32(f"sm_{major}{minor}")
    return major >= 8


@functools.cache
def _note_float32(architecture: str) -> None:
    warnings.warn(
        f"This GPU is {architecture}, and bfloat16 needs sm_80 or later, so the network computes "
        "in float32. Set its precision to float32 to hide this note.",
        RuntimeWarning,
        stacklevel=2,
    )


def _bfloat16() -> torch.autocast:
    # A cached cast would outlive an optimiser's step, and cannot be captured.
    return torch.autocast("cuda", torch.bfloat16, cache_enabled=False)


class _Flat(nn.Module):
    def __init__(self, scale: float) -> None:
        super().__init__()
        self.scale = scale

    def forward(self, value: Tensor) -> Tensor:
        flat = value.reshape(len(value), -1).float()
        return flat if self.scale == 1 else flat * self.scale


class _Ids(nn.Module):
    """Ids [B, ..., C] to [B, ..., C * width], with a table for each of the C, so that an id
    outside its own range is caught. A Discrete is [B] to [B, width]."""

    def __init__(self, space: Any, name: str, width: int, embedding: Layer) -> None:
        super().__init__()
        if isinstance(space, spaces.Box):
            low = space.low.astype(np.int64)
            high = space.high.astype(np.int64) + 1
        else:
            low = np.asarray(space.start, np.int64)
            high = low + (space.n if isinstance(space, spaces.Discrete) else space.nvec)
        self._scalar = not space.shape
        channels = (space.shape or (1,))[-1]
        self.starts = low.reshape(-1, channels).min(0).tolist()
        ends = high.reshape(-1, channels).max(0).tolist()
        self.tables = nn.ModuleList(
            embedding(end - start, width, name=name if self._scalar else f"{name}[{i}]")
            for i, (start, end) in enumerate(zip(self.starts, ends, strict=True))
        )
        self.shape = (*space.shape[:-1], channels * width)

    def forward(self, value: Tensor) -> Tensor:
        channels = [value.long()] if self._scalar else value.long().unbind(-1)
        rows = [
            table(ids - start if start else ids)
            for table, ids, start in zip(self.tables, channels, self.starts, strict=True)
        ]
        return rows[0] if len(rows) == 1 else torch.cat(rows, -1)


class _Image(nn.Module):
    """An image [B, C, H, W] or [B, H, W, C], a stack of either, or [B, H, W], to [B, features]."""

    def __init__(
        self,
        shape: tuple[int, ...],
        name: str,
        image_layers: ImageLayers,
        scale: float,
        embedded: bool,
    ) -> None:
        super().__init__()
        self.channels_last = embedded or has_channels_last(shape)
        height, width = shape[-3:-1] if self.channels_last else shape[-2:]
        channels = math.prod(shape) // (height * width)
        name = f"{name}, of shape {shape},"
        self.layers, self.shape = image_layers((channels, height, width), scale, name)

    def forward(self, image: Tensor) -> Tensor:
        image = image[:, None] if image.dim() == 3 else image
        image = (image.movedim(-1, -3) if self.channels_last else image).flatten(1, -3)
        features = self.layers(image if image.dtype == torch.uint8 else image.float())
        return features.movedim(1, -1).flatten(1)  # no copy, for channels-last features
