"""Sees all the work that a CUDA capture takes in, and tells if there was any that it could not."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from rlbuffers.graphs.compiling.recording import Recording
from rlbuffers.graphs.nodes import Node
from rlbuffers.ops.torch_internals import TorchDispatchMode, without_dispatch_modes


def driver_call(name: str, *arguments: Any) -> list[Any]:
    """Calls CUDA's driver, through the bindings that torch's CUDA builds come with."""
    from cuda.bindings import driver

    error, *results = getattr(driver, name)(*arguments)
    if error != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{name} gave {error!r}")
    return results


class Watcher(TorchDispatchMode, ABC):
    """It gets each operator, and each kernel of this package's. `unseen` counts the other nodes of
    the graph, such as a user's own kernels."""

    def __init__(self) -> None:
        super().__init__()
        self.unseen = self._nodes = 0

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """To be entered during a capture."""
        stream = torch.cuda.current_stream().cuda_stream
        self._graph = driver_call("cuStreamGetCaptureInfo", stream)[2]
        self._new_nodes()
        with self:
            yield
        self.unseen += self._new_nodes()

    def take_kernel(self, launch: Node, reads: Sequence[Tensor], writes: Sequence[Tensor]) -> None:
        with self._as_one_launch():
            self._kernel(launch, reads, writes)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "profiler":
            return op(*args, **(kwargs or {}))
        self.unseen += self._new_nodes()
        result, is_taken = self._operator(op, args, kwargs or {})
        self.unseen += self._new_nodes() * (not is_taken)
        return result

    @abstractmethod
    def _kernel(self, launch: Node, reads: Sequence[Tensor], writes: Sequence[Tensor]) -> None: ...

    @abstractmethod
    def _operator(self, op: Any, args: Any, kwargs: Any) -> tuple[Any, bool]:
        """Calls it. Returns the result, and False if it is taken to launch nothing."""

    @contextlib.contextmanager
    def _as_one_launch(self) -> Iterator[None]:
        """Hides the operators within."""
        self.unseen += self._new_nodes()
        with without_dispatch_modes():
            yield
        self._new_nodes()

    def _new_nodes(self) -> int:
        """How many the graph has gained since the last call."""
        before, self._nodes = self._nodes, driver_call("cuGraphGetNodes", self._graph)[1]
        return self._nodes - before


class Recorder(Watcher):
    """Fills a `Recording` while a function's plain graph is captured."""

    # Our layers then run as under `torch.compile`, with operators that need not end a segment.
    wants_operators = True

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with super().watching():
            yield
        if self.unseen:
            self._recording.obstacles.append(
                "it launches a kernel without an operator. Wrap that in torch.library.custom_op"
            )

    def _kernel(self, launch: Node, reads: Sequence[Tensor], writes: Sequence[Tensor]) -> None:
        launch()
        self._recording.add_kernel(launch, reads, writes)

    def _operator(self, op: Any, args: Any, kwargs: Any) -> tuple[Any, bool]:
        result, steps = op(*args, **kwargs), len(self._recording.steps)
        self._recording.add_operator(op, args, kwargs, result)
        return result, len(self._recording.steps) > steps
