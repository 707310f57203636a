"""`random_shift`: the augmentation of DrQ (Kostrikov et al. 2020)."""

import torch
from torch import Tensor

_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their bytes


def random_shift(images: Tensor, pad: int, *, channels_last: bool | None = None) -> Tensor:
    """Moves each image by up to `pad` pixels along each axis, and repeats its edge into the gap.

    `images` are [B, ..., H, W], or with `channels_last` [B, ..., H, W, C], of any dtype. All that
    lies between B and H, such as a stack of frames, moves together. `channels_last` may be left
    out if H and W are both at least four times the channels.
    """
    if not isinstance(images, Tensor):
        raise TypeError(f"images must be a tensor, not a {type(images).__name__}.")
    if isinstance(pad, bool) or not isinstance(pad, int) or pad < 0:
        raise ValueError(f"pad must be a whole number of pixels, 0 or more, not {pad!r}.")
    if channels_last is None:
        channels_last = _plainly_channels_last(images.shape)
    if images.dim() < 3 + channels_last:
        form = "[B, ..., H, W, C]" if channels_last else "[B, ..., H, W]"
        raise ValueError(f"images must be {form}, but have the shape {tuple(images.shape)}.")
    if images.dtype in _UNSIGNED or (images.is_floating_point() and images.itemsize == 1):
        bits = images.view(_SIGNED[images.itemsize])  # torch gathers none of those types
        return random_shift(bits, pad, channels_last=channels_last).view(images.dtype)
    is_channels_last_in_memory = images.dim() == 4 and images.stride(1) == 1 < images.shape[1]
    if is_channels_last_in_memory and not channels_last:  # the result keeps that format
        return _shifted(images.movedim(1, -1), pad, height_axis=1).movedim(-1, 1)
    return _shifted(images, pad, height_axis=images.dim() - 2 - channels_last)


def _shifted(images: Tensor, pad: int, height_axis: int) -> Tensor:
    """One gather, which reads and writes each number once."""
    height, width = images.shape[height_axis : height_axis + 2]
    down, right = torch.randint(-pad, pad + 1, (2, len(images), 1), device=images.device)
    rows = (torch.arange(height, device=images.device) + down).clamp(0, height - 1)
    columns = (torch.arange(width, device=images.device) + right).clamp(0, width - 1)
    sources = (width * rows[:, :, None] + columns[:, None]).flatten(1)
    pixels = images.flatten(height_axis, height_axis + 1)
    shape = [1] * pixels.dim()
    shape[0], shape[height_axis] = sources.shape
    return pixels.gather(height_axis, sources.view(shape).expand_as(pixels)).view(images.shape)


def _plainly_channels_last(shape: tuple[int, ...]) -> bool:
    if len(shape) < 4:
        return False
    channels_last = has_channels_last(shape)
    channels, *sides = shape[:-4:-1] if channels_last else shape[-3:]
    if 4 * channels > min(sides):
        raise ValueError(
            f"Images of shape {tuple(shape)} may be [B, ..., C, H, W] or [B, ..., H, W, C]. "
            f"Pass channels_last=False for the first, or True for the second."
        )
    return channels_last


def has_channels_last(shape: tuple[int, ...]) -> bool:
    """Of the two ends of one image's last three axes, the shorter holds the channels."""
    return len(shape) > 2 and shape[-1] < shape[-3]
