"""`Callee`: makes the calls of a function that run its Python: eager, traced and captured ones."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from rlbuffers.graphs.arguments import Arguments
from rlbuffers.graphs.causes import Cause, at
from rlbuffers.graphs.compiling.recording import Recording
from rlbuffers.graphs.compiling.watching import Recorder
from rlbuffers.graphs.cuda_graph import capture_graph, on_capture_stream
from rlbuffers.graphs.guards.checks import is_constant
from rlbuffers.graphs.optimizers import Optimizers
from rlbuffers.graphs.python_side import as_replayed
from rlbuffers.graphs.trace import Trace, tensors_in
from rlbuffers.memory.containers import flatten
from rlbuffers.ops.torch_internals import dynamo_is_loaded

_WRITES_INPUT = "writes to its argument {} in place. Return the new value."
_CHANGES_CONTAINER = "changes a dict, list or the like in its argument {}. Return the new value."


def start_of(function: Callable[..., Any]) -> str:
    """The function's own file and line."""
    plain = inspect.unwrap(getattr(function, "func", function))
    code = getattr(plain, "__code__", None) or getattr(type(plain).__call__, "__code__", None)
    return at(code) if code else "It"


class Callee:
    """All its calls run on the stream of the capture, with optimisers that a graph can replay."""

    def __init__(
        self, function: Callable[..., Any], device: torch.device, fuse: bool, compiles: bool
    ) -> None:
        self.function = function
        self.device = device
        self.compiles = compiles
        self.start = start_of(function)
        self.optimizers = Optimizers(device, fuse)

    def warm_up(self, arguments: Arguments) -> Any:
        """An eager call, which loads, tunes and compiles whatever is left for the first use."""
        with self._prepared(None), _uncompiled(self.compiles):
            return arguments.call_plainly(self.function, self.device)

    def trace(
        self,
        arguments: Arguments,
        inputs: list[Tensor],
        trace: Trace,
        watching: contextlib.AbstractContextManager[None],
    ) -> Any:
        """A real call on copies of the inputs. What it does wrong is among the trace's causes."""

        causes: list[Cause] = []

        def watched(*args: Any, **kwargs: Any) -> Any:
            grad_enabled = torch.is_grad_enabled()
            with watching:
                result = self.function(*args, **kwargs)
            if torch.is_grad_enabled() != grad_enabled:
                causes.append(
                    Cause(self.start, "leaves grad mode changed. Set it in a with block.")
                )
            return result

        with self._prepared(trace), _uncompiled(), as_replayed(trace), trace.watching():
            result = arguments.call(watched, inputs)
        causes += self._of_result(result) + self.optimizers.changed_settings()
        for source, copy in zip(arguments.tensors, inputs, strict=True):
            if where := trace.where_written(copy):
                causes.append(Cause(where, _WRITES_INPUT, arguments.name_of(source, self.function)))
        for container in arguments.changed_containers:
            name = arguments.name_of(container, self.function)
            causes.append(Cause(self.start, _CHANGES_CONTAINER, name))
        trace.causes.update({cause: cause for cause in causes})
        if not trace.causes:
            leaves: list[Any] = []
            form: list[Any] = []
            flatten(result, leaves, form)
            trace.note_call("the result", tensors_in(leaves))
            trace.sign("the result", [form, *(x for x in leaves if not isinstance(x, Tensor))])
        return result

    def capture(
        self, arguments: Arguments, inputs: list[Tensor], trace: Trace, recording: Recording | None
    ) -> tuple[torch.cuda.CUDAGraph, Any]:
        """Captures a CUDA graph: the function's Python runs, and none of its kernels does."""

        def call() -> Any:
            with Recorder(recording).watching() if recording else contextlib.nullcontext():
                return arguments.call(self.function, inputs)

        self.optimizers.read_rates()
        try:
            with self._prepared(None), _uncompiled(self.compiles), as_replayed(trace):
                return capture_graph(call, trace.generators)
        finally:
            trace.owners.clear()

    def _of_result(self, result: Any) -> list[Cause]:
        leaves: list[Any] = []
        flatten(result, leaves, [])
        texts = []
        for leaf in leaves:
            if not isinstance(leaf, Tensor):
                if leaf is not None and not is_constant(leaf):
                    texts.append(f"returns a {type(leaf).__name__}. Make it outside, from tensors.")
            elif leaf.requires_grad:
                texts.append("returns a tensor that requires grad. Detach it.")
            elif leaf.device != self.device:
                texts.append(f"returns a tensor on {leaf.device}. Move it there outside.")
        return [Cause(self.start, text) for text in texts]

    @contextlib.contextmanager
    def _prepared(self, trace: Trace | None) -> Iterator[None]:
        # Cached casts of weights would be read by every replay, long after they were made.
        cached = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            with on_capture_stream(self.device), self.optimizers.capturable(trace):
                yield
        finally:
            torch.set_autocast_cache_enabled(cached)


def _uncompiled(is_wanted: bool = True) -> contextlib.AbstractContextManager[Any]:
    """Compiled code would hide its operators and its frames."""
    is_needed = is_wanted and dynamo_is_loaded()
    return torch.compiler.set_stance("force_eager") if is_needed else contextlib.nullcontext()
