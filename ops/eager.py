"""When an op may hand raw addresses to a kernel, and on which device that kernel starts."""

import contextlib
import functools
import importlib.util
import os
import shutil
import warnings
from contextlib import AbstractContextManager

import torch
from torch import Tensor, nn

from rlbuffers.ops.torch_internals import innermost_dispatch_mode, is_exporting, is_traced

HAS_TRITON = importlib.util.find_spec("triton") is not None

_NO_SWITCH = contextlib.nullcontext()
_PLAIN_TYPES = (Tensor, nn.Parameter)


def is_plain(*tensors: Tensor | None) -> bool:
    """Whether these are ordinary tensors, with no tracer or transform that must see each op."""
    if torch.compiler.is_compiling() or is_traced():
        return False
    for tensor in tensors:  # noqa: SIM110 - a generator takes longer than the checks
        if tensor is not None and type(tensor) not in _PLAIN_TYPES:
            return False
    return True


def is_being_compiled() -> bool:
    """Whether this call is for Inductor: under `torch.compile`, or `capture(compile=True)`."""
    if torch.compiler.is_compiling():
        return True
    return getattr(innermost_dispatch_mode(), "wants_operators", False)


def is_exported(value: object) -> bool:
    """Whether this call is being written into a program that must run without this package."""
    if torch.compiler.is_compiling():
        return is_exporting()
    return torch.jit.is_tracing() or isinstance(value, torch.fx.Proxy)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def on_device(device: torch.device) -> AbstractContextManager[object]:
    """Makes `device` current: Triton and cuDNN launch there, wherever their operands are."""
    if device.type != "cuda" or device.index == torch.cuda.current_device():
        return _NO_SWITCH
    return torch.cuda.device(device)


@functools.cache
def triton_obstacle() -> str | None:
    """Why Triton cannot launch a kernel on a GPU, or None. If it is installed, this warns once."""
    if not HAS_TRITON:
        return "Triton is not installed"
    try:
        _start_triton()
    except Exception as error:  # Triton passes on whatever its compiler or the loader raises
        reason = f"Triton cannot run here ({error})"
        warnings.warn(
            f"{reason}. The layers of rlbuffers use torch's ops instead, which are slower.",
            RuntimeWarning,
            stacklevel=2,
        )
        return reason
    return None


def _start_triton() -> None:
    import triton

    # Triton may find its driver in its cache, and then miss the compiler at some later launch.
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if triton.knobs.build.impl is None and not any(map(shutil.which, compilers)):
        raise RuntimeError("it needs a C compiler: install gcc or clang, or name one in CC")
    triton.runtime.driver.active.get_current_target()
