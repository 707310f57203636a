"""Launches a Triton kernel with little work on the host. Importing this module loads Triton.

`Launcher` holds this package's only use of Triton's internals.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlbuffers.ops.torch_internals import (
    current_device,
    current_raw_stream,
    innermost_dispatch_mode,
)

_TILE_BYTES = 4096


def kernel(unaligned: Sequence[str] = ()) -> Callable[[Callable[..., None]], Any]:
    """`triton.jit` for a kernel that a `Launcher` runs.

    One compiled form must serve every call. So scalars are annotated `tl.int64` and their values
    are not compiled in. Pointers must be 16-byte aligned, apart from those named in `unaligned`.
    """

    def decorate(function: Callable[..., None]) -> Any:
        parameters = inspect.signature(function).parameters
        if unknown := set(unaligned) - parameters.keys():
            raise ValueError(f"{function.__name__} has no parameter {sorted(unknown)}.")
        return triton.jit(
            do_not_specialize=[name for name, p in parameters.items() if p.annotation is tl.int64],
            do_not_specialize_on_alignment=list(unaligned),
        )(function)

    return decorate


@triton.constexpr_function
def nth(items: tuple[Any, ...], number: int) -> Any:
    """An item as a constant. Triton 3.6 cannot pass on what indexing within a kernel gives."""
    return items[number]


def tile_shape(words: int, word_bytes: int) -> tuple[int, int]:
    """The rows and columns that one program copies, of rows that are `words` words wide."""
    tile = min(_TILE_BYTES // word_bytes, 1024)
    columns = min(1 << (words - 1).bit_length(), tile)
    return min(tile // columns, 256), columns


def programs_for(count: int, tile: int) -> int:
    return -(-count // tile)


class Launcher:
    """A kernel with its constants, which come last in its signature.

    Triton inspects every argument at every launch to find the compiled form, and that costs more
    than the launch. So only the first launch goes that way. Later ones go directly to the form
    that it found, and each tensor must keep its dtype from call to call.
    """

    def __init__(
        self, kernel: Any, device: torch.device, *, num_warps: int = 4, **constants: Any
    ) -> None:
        self._kernel = kernel
        self._constants = tuple(constants[name] for name in kernel.arg_names if name in constants)
        self._gpu = device.index if device.type == "cuda" else None
        self._num_warps = num_warps
        self._compiled: Any = None

    def __call__(self, programs: int, *arguments: Any, reads: Iterable[Tensor] = ()) -> None:
        """`reads` are the tensors that the kernel is given as bare addresses."""
        if (mode := innermost_dispatch_mode()) and hasattr(mode, "take_kernel"):
            launch = functools.partial(self, programs, *arguments)
            tensors = [each for each in arguments if isinstance(each, Tensor)]
            return mode.take_kernel(launch, list(reads), tensors)
        gpu = self._gpu
        if gpu is not None and gpu != current_device():
            with torch.cuda.device(gpu):
                return self(programs, *arguments)
        compiled = self._compiled
        if compiled is None:
            first_launch = self._kernel[(programs,)]
            compiled = first_launch(*arguments, *self._constants, num_warps=self._num_warps)
            if gpu is not None:
                self._compiled = compiled
            return None
        # As Inductor launches: without Triton's search for the stream, and without its hooks.
        # It would ask CUDA about each tensor, which only pinned memory needs.
        addresses = [a.data_ptr() if type(a) is Tensor and a.is_cuda else a for a in arguments]
        return compiled.run(
            programs,
            1,
            1,
            current_raw_stream(gpu),
            compiled.function,
            compiled.packed_metadata,
            None,  # the launch's metadata
            None,  # the hook before it
            None,  # the hook after it
            *addresses,
            *self._constants,
        )
