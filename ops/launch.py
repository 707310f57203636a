"""Launches a Triton kernel with little work on the host. Importing this module loads Triton.

`Launcher` holds this package's only use of Triton's internals, with a public fallback.
"""

import atexit
import inspect
import shutil
import tempfile
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlbuffers.ops.torch_internals import current_device, current_raw_stream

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

    _direct_launch_works, _has_own_cache = True, False

    def __init__(
        self, kernel: Any, device: torch.device, *, num_warps: int = 4, **constants: Any
    ) -> None:
        self._kernel = kernel
        self._constants = tuple(constants[name] for name in kernel.arg_names if name in constants)
        self._gpu = device.index if device.type == "cuda" else None
        self._num_warps = num_warps
        self._compiled: Any = None

    def __call__(self, programs: int, *arguments: Any) -> None:
        gpu, compiled = self._gpu, self._compiled
        if gpu is not None and gpu != current_device():
            with torch.cuda.device(gpu):
                return self(programs, *arguments)
        if compiled is not None:
            # As Inductor launches: without Triton's search for the stream, and without its hooks.
            # It would ask CUDA about each tensor, which only pinned memory needs.
            addresses = [a.data_ptr() if type(a) is Tensor and a.is_cuda else a for a in arguments]
            try:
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
            except (AttributeError, TypeError) as error:  # raised before anything is queued
                self._compiled = None
                self._launch_publicly(programs, arguments)  # a wrong argument fails here too
                return self._give_up_direct_launches(error)
        compiled = self._launch_publicly(programs, arguments)
        if gpu is not None and self._direct_launch_works:
            self._compiled = compiled

    def _launch_publicly(self, programs: int, arguments: tuple[Any, ...]) -> Any:
        def launch() -> Any:
            run = self._kernel[(programs,)]
            return run(*arguments, *self._constants, num_warps=self._num_warps)

        try:
            return launch()
        except Exception:
            if self._gpu is None or Launcher._has_own_cache:
                raise
        return self._with_an_empty_cache(launch)

    def _with_an_empty_cache(self, launch: Callable[[], Any]) -> Any:
        """Triton's cache may be damaged or full. If a new one helps, the process keeps it."""
        usual, folder = triton.knobs.cache.dir, tempfile.mkdtemp(prefix="rlbuffers-triton-")
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        triton.knobs.cache.dir = folder
        getattr(self._kernel, "device_caches", {}).clear()
        try:
            compiled = launch()
        except Exception:
            triton.knobs.cache.dir = usual
            raise
        Launcher._has_own_cache = True
        warnings.warn(
            f"Triton's cache in {usual} is damaged or cannot be written, so kernels are compiled "
            f"afresh. Delete that folder, or set TRITON_CACHE_DIR.",
            RuntimeWarning,
            stacklevel=1,
        )
        return compiled

    @classmethod
    def _give_up_direct_launches(cls, error: Exception) -> None:
        if cls._direct_launch_works:
            cls._direct_launch_works = False
            warnings.warn(
                f"rlbuffers cannot launch the kernels of Triton {triton.__version__} directly "
                f"({error}), so each launch takes longer. Results are the same.",
                RuntimeWarning,
                stacklevel=3,
            )
