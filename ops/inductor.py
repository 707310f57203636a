"""This package's use of torch's Inductor, most of whose names are private.

Inductor takes seconds to import, so only the calls load it.
"""

import contextlib
import functools
import operator
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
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
    options["post_grad_custom_post_pass"] = _as_pass(_keep_old_values)
    with tracing(TracingContext(mode)), warnings.catch_warnings(), _reads_before_writes():
        warnings.filterwarnings("ignore", "TensorFloat32")  # advice, and not about this function
        fakes = [mode.from_tensor(tensor) for tensor in tensors]
        graph = make_fx(function, tracing_mode="fake")(*fakes)
        compiled: Any = compile_fx(graph, fakes, config_patches=options, ignore_shape_env=True)
    return compiled


@contextlib.contextmanager
def _reads_before_writes() -> Iterator[None]:
    """Mends Inductor before torch 2.13, which may overwrite a tensor before its last read.

    When it reshapes a loop for the CPU, it works out the loop's dependencies from the body alone.
    That loses those which only say what must run first.
    """
    from torch._inductor.dependencies import MemoryDep
    from torch._inductor.scheduler import SchedulerNode

    def reshape(node: Any, *arguments: Any, **options: Any) -> None:
        for_order = [read for read in node.read_writes.reads if not isinstance(read, MemoryDep)]
        original(node, *arguments, **options)
        accesses = node.read_writes.rename(node.mutation_renames)
        for read in for_order:
            accesses = accesses.with_read(read)
        node.set_read_writes(accesses)

    with _one_patch_at_a_time:
        original = SchedulerNode.recompute_size_and_body
        if torch.__version__ < "2.13":
            SchedulerNode.recompute_size_and_body = reshape  # type: ignore[method-assign,assignment]
        try:
            yield
        finally:
            SchedulerNode.recompute_size_and_body = original  # type: ignore[method-assign]


def _keep_old_values(graph: torch.fx.Graph) -> None:
    """Mends `old = a.clone(); a.add_(1); b.copy_(old)`, for which Inductor gives `b` the new value.

    A graph ends with copies into its arguments. Inductor drops clones, and then one such copy may
    read an argument that another has overwritten.
    """
    aten: Any = torch.ops.aten
    copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
    overwritten = {copy.args[0] for copy in copies}
    for copy in copies:
        reader, place = copy, 1
        while _is_view(source := reader.args[place]):
            reader, place = source, 0
        if source in overwritten and source.op == "placeholder" and copy.args[1] != copy.args[0]:
            with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
                clone = graph.call_function(aten.clone.default, (source,))
            with source.meta["val"].fake_mode:
                clone.meta["val"] = source.meta["val"].clone()
            reader.update_arg(place, clone)


def _is_view(node: Any) -> bool:
    target = getattr(node, "target", None)
    return target is operator.getitem or getattr(target, "is_view", False)


def _as_pass(change: Callable[[torch.fx.Graph], None]) -> Any:
    from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

    class Pass(CustomGraphPass):
        def __call__(self, graph: torch.fx.Graph) -> None:
            change(graph)

        def uuid(self) -> bytes:  # it is in the key of the cache on disk
            return get_hash_for_files((__file__,))

    return Pass()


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
