"""Debug mode: ops synchronise before and after themselves, so a CUDA error names its cause."""

import functools
import os
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from rlbuffers.ops.torch_internals import has_cuda_context

P = ParamSpec("P")
R = TypeVar("R")

_enabled = os.environ.get("RLBUFFERS_DEBUG") == "1"


def set_debug(enabled: bool) -> None:
    """Turns debug mode on or off. `RLBUFFERS_DEBUG=1` turns it on from the start."""
    global _enabled
    _enabled = bool(enabled)


def debug_enabled() -> bool:
    """Whether the ops of this package synchronise before and after themselves."""
    return _enabled


def checked(name: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Decorates an op. In debug mode, a CUDA error around it is raised with `name`."""

    def decorate(op: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(op)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            if not _enabled or torch.compiler.is_compiling():
                return op(*args, **kwargs)
            _wait(f"A CUDA error was pending before {name} began, so earlier work caused it")
            try:
                result = op(*args, **kwargs)
            except _LocatedError:
                raise
            except RuntimeError:
                # A fault can surface inside the op, at its next launch. It is sticky, so waiting
                # finds it again; any other error goes on as it is.
                _wait(f"{name} caused a CUDA error")
                raise
            _wait(f"{name} caused a CUDA error")
            return result

        return call

    return decorate


class _LocatedError(RuntimeError):
    """A CUDA error that names its op already. Ops further out leave it alone."""


def _wait(blame: str) -> None:
    if not torch.cuda.is_initialized():
        return
    try:
        if torch.cuda.is_current_stream_capturing():
            return
        for index in range(torch.cuda.device_count()):
            # Synchronising a device that the process has not used would open a context on it.
            if has_cuda_context(index):
                torch.cuda.synchronize(index)
    except RuntimeError as error:
        raise _LocatedError(f"{blame}: {error}") from error
