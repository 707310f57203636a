"""Records a function, as a CUDA graph or a `CpuGraph`, and replays it."""

import gc
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

import torch
from torch.optim import Optimizer

from rlbuffers.graphs.cpu_graph import CpuGraph
from rlbuffers.ops.torch_internals import CAN_RECORD_OPERATORS

T = TypeVar("T")

_WARMUP_CALLS = 3


class Captured(Generic[T]):
    """Calls `function`, which takes no arguments; if `enabled`, by replaying a graph of it.

    The first calls run eagerly, to set up handles, plans and optimiser states. Every call takes
    effect exactly once, so weights and random states go as without capture. A replay returns the
    same tensors each time, with new contents.

    On the CPU, a function that cannot be recorded stays eager. On a GPU, `failure` is raised.
    """

    def __init__(
        self, function: Callable[[], T], device: torch.device, enabled: bool, failure: Exception
    ) -> None:
        on_gpu = device.type == "cuda"
        self._function, self._failure = function, failure
        self._enabled = enabled and (on_gpu or CAN_RECORD_OPERATORS)
        self._stream = torch.cuda.Stream() if enabled and on_gpu else None
        self._calls = 0
        self._graph: torch.cuda.CUDAGraph | CpuGraph | None = None
        self._first_recording: CpuGraph | None = None  # kept to compare with the second

    @property
    def captured(self) -> bool:
        return self._graph is not None

    def __call__(self) -> T:
        if not self._enabled:
            return self._function()
        if self._calls < _WARMUP_CALLS:
            self._calls += 1
            return self._function() if self._stream is None else self._warm_up(self._stream)
        if self._graph is None:
            if self._stream is None:
                return self._run_and_record_on_cpu()
            self._graph = self._capture(self._stream)
        self._graph.replay()
        return self._result

    def _run_and_record_on_cpu(self) -> T:
        graph = CpuGraph()
        self._result: T = graph.record(self._function)
        earlier, self._first_recording = self._first_recording, None
        if not graph.usable or (earlier is not None and not graph.repeats(earlier)):
            self._enabled = False
        elif earlier is None:
            self._first_recording = graph
        else:
            self._graph = graph
        return self._result

    def _warm_up(self, stream: torch.cuda.Stream) -> T:
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            result = self._function()
        torch.cuda.current_stream().wait_stream(stream)
        return result

    def _capture(self, stream: torch.cuda.Stream) -> torch.cuda.CUDAGraph:
        graph, gc_was_enabled = torch.cuda.CUDAGraph(), gc.isenabled()
        current = torch.cuda.current_stream()
        gc.disable()  # collecting an old CUDA graph would invalidate this capture
        try:
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                self._result = self._function()
        except RuntimeError as error:
            torch.cuda.set_stream(current)
            raise self._failure from error
        finally:
            if gc_was_enabled:
                gc.enable()
        return graph


def make_capturable(optimizers: Iterable[Optimizer], capturable: bool) -> None:
    """Sets each optimiser's `capturable`, and moves its step counts to where torch then wants them.

    A checkpoint brings back the setting of the run that wrote it, which may not be this run's.
    """
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            if "capturable" not in group:
                continue
            group["capturable"] = capturable
            for parameter in group["params"]:
                state = optimizer.state.get(parameter, {})
                if "step" in state:
                    on_device = capturable or group.get("fused")
                    state["step"] = state["step"].to(parameter.device if on_device else "cpu")
