"""This package's use of torch's Inductor, most of whose names are private.

Inductor takes seconds to import, so only the calls load it.
"""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from rlbuffers.ops.torch_internals import current_device, current_raw_stream

_OPTIONS: dict[str, Any] = {
    # No timing may choose a kernel, or two runs with one seed could round differently.
    "deterministic": True,
    "triton.autotune_pointwise": False,
    "loop_ordering_after_fusion": False,  # it fails on large graphs in torch 2.11
}
_OPTIONS_ON_A_GPU: dict[str, Any] = {
    # Kernels that share no memory can run side by side.
    "allow_buffer_reuse": False,
    "inplace_buffers": False,
    "cpp_wrapper": False,
    "triton.cudagraphs": False,
}
_one_patch_at_a_time = threading.Lock()


def compile_operators(function: Callable[..., Any], tensors: list[Tensor]) -> Callable[..., Any]:
    """Compiles a function of torch's operators, for tensors laid out like these.

    The code is cached on disk.
    """
    from torch._guards import TracingContext, tracing
    from torch._inductor.compile_fx import compile_fx
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    mode = FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)  # the caches need a ShapeEnv
    options = _OPTIONS | (_OPTIONS_ON_A_GPU if tensors[0].is_cuda else {})
    with tracing(TracingContext(mode)), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "TensorFloat32")  # advice, and not about this function
        fakes = [mode.from_tensor(tensor) for tensor in tensors]
        graph = make_fx(function, tracing_mode="fake")(*fakes)
        compiled: Any = compile_fx(graph, fakes, config_patches=options, ignore_shape_env=True)
    return compiled


@contextlib.contextmanager
def kernels_taken_by(take: Callable[[Any, list[Tensor], list[Tensor]], None]) -> Iterator[None]:
    """In this thread, compiled code calls `take(launch, reads, writes)` for each Triton kernel.

    `launch` starts the kernel on the stream that is then current.
    """
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    thread = threading.current_thread()

    def launch(kernel: Any, *arguments: Any, **options: Any) -> None:
        original(kernel, *arguments, **options | {"stream": current_raw_stream(current_device())})

    def run(kernel: Any, *arguments: Any, **options: Any) -> Any:
        if threading.current_thread() is not thread:
            return original(kernel, *arguments, **options)
        mutated = kernel.mutated_arg_names
        reads, writes = list[Tensor](), list[Tensor]()
        for name, argument in zip(kernel.triton_meta["signature"], arguments, strict=False):
            if isinstance(argument, Tensor):
                is_input = name.startswith("in_ptr") and name not in mutated
                (reads if is_input else writes).append(argument)
        return take(functools.partial(launch, kernel, *arguments, **options), reads, writes)

    with _one_patch_at_a_time:
        original = CachingAutotuner.run
        CachingAutotuner.run = run  # type: ignore[method-assign,assignment]
        try:
            yield
        finally:
            CachingAutotuner.run = original  # type: ignore[method-assign]
