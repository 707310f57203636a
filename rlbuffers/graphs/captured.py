"""Records a function, as a CUDA graph or a `CpuGraph`, and replays it."""

import gc
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

import torch
from torch.optim import Optimizer

from rlbuffers.graphs.cpu_graph import CpuGraph
from rlbuffers.ops.torch_internals import CAN_RECORD_OPERATORS

T = TypeVar("T")

_EAGER_CALLS = 3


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
        self._unconfirmed: CpuGraph | None = None  # until the next call records the same

    @property
    def captured(self) -> bool:
        return self._graph is not None

    def __call__(self) -> T:
        if not self._enabled:
            return self._function()
        if self._calls < _EAGER_CALLS:
            self._calls += 1
            return self._function() if self._stream is None else self._on_own_stream(self._stream)
        if self._graph is None:
            if self._stream is None:
                return self._run_and_record_on_cpu()
            self._graph = self._record(self._stream)
        self._graph.replay()
        return self._result

    def _run_and_record_on_cpu(self) -> T:
        graph = CpuGraph()
        self._result: T = graph.record(self._function)
        earlier, self._unconfirmed = self._unconfirmed, None
        if not graph.usable or (earlier is not None and not graph.repeats(earlier)):
            self._enabled = False
        elif earlier is None:
            self._unconfirmed = graph
        else:
            self._graph = graph
        return self._result

    def _on_own_stream(self, stream: torch.cuda.Stream) -> T:
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            result = self._function()
        torch.cuda.current_stream().wait_stream(stream)
        return result

    def _record(self, stream: torch.cuda.Stream) -> torch.cuda.CUDAGraph:
        graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        current = torch.cuda.current_stream()
        gc.disable()  # freeing another graph now would spoil this one
        try:
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                self._result = self._function()
        except RuntimeError as error:
            torch.cuda.set_stream(current)
            raise self._failure from error
        finally:
            if collecting:
                gc.enable()
        return graph


def make_capturable(optimizers: Iterable[Optimizer], capturable: bool) -> None:
    """Has torch's optimisers count their steps where the run needs them: on the GPU for a graph."""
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
