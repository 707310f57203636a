"""When an op may hand raw addresses to a kernel, and on which device that kernel starts."""

import contextlib
import importlib.util
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from rlbuffers.ops.torch_internals import is_traced

HAS_TRITON = importlib.util.find_spec("triton") is not None

_NO_SWITCH = contextlib.nullcontext()


def is_plain(*tensors: Tensor | None) -> bool:
    """Whether these are ordinary tensors, with no tracer or transform that must see each op."""
    if torch.compiler.is_compiling() or is_traced():
        return False
    return all(tensor is None or type(tensor) in (Tensor, nn.Parameter) for tensor in tensors)


def on_device(device: torch.device) -> AbstractContextManager[object]:
    """Makes `device` current: Triton and cuDNN launch there, wherever their operands are."""
    if device.type != "cuda" or device.index == torch.cuda.current_device():
        return _NO_SWITCH
    return torch.cuda.device(device)
