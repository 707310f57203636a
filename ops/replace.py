"""Giving an existing model the layers of this package."""

from typing import TypeVar

from torch import nn

from rlbuffers.ops.conv import CudnnConv2d
from rlbuffers.ops.indexing import SafeEmbedding

M = TypeVar("M", bound=nn.Module)


def replace_layers(model: M) -> M:
    """Turns each `nn.Conv2d` into a `CudnnConv2d` and each `nn.Embedding` into a `SafeEmbedding`.

    It works in place, and returns `model`. The modules stay the same objects, so parameters,
    optimisers, ties and hooks all survive. Subclasses are left alone, since they may compute
    something else. A table is named by its path in the model, unless it has a name already.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"replace_layers needs an nn.Module, not {type(model).__name__}.")
    swaps: list[tuple[str, nn.Module, type[nn.Module]]] = []
    for path, module in model.named_modules():
        if type(module) is nn.Conv2d:
            swaps.append((path, module, CudnnConv2d))
            for option in ("activation", "workspace_limit", "input_scale"):
                if hasattr(module, option):
                    raise ValueError(
                        f"The convolution {path!r} has an attribute {option!r} of its own, "
                        "which CudnnConv2d would take for its option. Rename it."
                    )
        elif type(module) is nn.Embedding:
            swaps.append((path, module, SafeEmbedding))
    for path, module, replacement in swaps:
        named = isinstance(getattr(module, "name", None), str)
        module.__class__ = replacement  # the class holds the defaults of the added options
        if isinstance(module, SafeEmbedding) and path and not named:
            module.name = path
    return model
