"""Captures a CUDA graph, and leaves CUDA usable if that fails."""

import contextlib
import gc
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from rlbuffers.memory.pinning import release_dropped
from rlbuffers.ops.torch_internals import end_allocating_to_pool, release_pool

_one_capture_at_a_time = threading.Lock()
_streams = threading.local()
# torch's pinned allocator keeps a bare pointer to a graph whose capture has failed.
_failed: list[torch.cuda.CUDAGraph] = []


@contextlib.contextmanager
def on_capture_stream(device: torch.device) -> Iterator[None]:
    """The eager calls run there too. Autograd ties a parameter to the stream that first used it,
    for as long as any result of that use lives, and a capture may not touch the default stream."""
    if device.type != "cuda":
        yield
        return
    if (stream := vars(_streams).get(str(device))) is None:
        stream = vars(_streams)[str(device)] = torch.cuda.Stream(device)
    current = torch.cuda.current_stream(device)
    stream.wait_stream(current)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        current.wait_stream(stream)


def capture_graph(
    function: Callable[[], Any], generators: Iterable[torch.Generator]
) -> tuple[torch.cuda.CUDAGraph, Any]:
    """The graph of `function` on the current stream, and its result. Nothing has run yet."""
    with _one_capture_at_a_time:
        torch.cuda.current_stream().synchronize()
        torch.cuda.empty_cache()  # a graph's memory is a pool of its own
        # In torch 2.13, dropping a graph frees its stream's cuBLAS workspace, which other graphs
        # may use. Dropping one now has the next take a workspace from its own pool.
        _capture_nothing(())
        try:
            return _capture(function, generators)
        except BaseException:
            _capture_nothing(generators)  # only a capture that ends tells the generators so
            raise
        finally:
            release_dropped()


def _capture_nothing(generators: Iterable[torch.Generator]) -> None:
    _capture(lambda: torch.zeros(1, device="cuda"), generators)  # an empty graph would warn


def _capture(
    function: Callable[[], Any], generators: Iterable[torch.Generator]
) -> tuple[torch.cuda.CUDAGraph, Any]:
    graph = torch.cuda.CUDAGraph()
    pool = torch.cuda.graph_pool_handle()
    with _without_collections():
        with torch.inference_mode(False):  # the generators get tensors that all graphs share
            for generator in generators:
                graph.register_generator_state(generator)
            graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            result = function()
        except BaseException:
            with contextlib.suppress(RuntimeError):  # the first error is the cause
                _end(graph, pool)
            raise
        _end(graph, pool)
    return graph, result


def _end(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        _failed.append(graph)
        with contextlib.suppress(RuntimeError):  # torch may have done so
            end_allocating_to_pool(torch.cuda.current_device(), pool)
            release_pool(torch.cuda.current_device(), pool)
        raise


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Collecting an old CUDA graph would spoil this capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
