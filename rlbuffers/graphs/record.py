"""`Record`: takes calls of one kind from eager, through two traces, to replays."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlbuffers.graphs.arguments import Arguments, Inputs
from rlbuffers.graphs.cpu_graph import CpuGraph
from rlbuffers.graphs.cuda_graph import capture_graph, on_capture_stream
from rlbuffers.graphs.python_side import as_replayed
from rlbuffers.graphs.surroundings import Effects, Reading, Surroundings, grads_read, restore
from rlbuffers.graphs.trace import Trace, tensors_in
from rlbuffers.memory.containers import leaves_of, refill
from rlbuffers.ops.torch_internals import dynamo_is_loaded

_CONSTANTS = (type(None), bool, int, float, complex, str, bytes, np.generic, torch.dtype)


class CannotRecord(Exception):
    """Raised before a call has had any effect on a tensor."""


class Record:
    """Its first call is eager, and loads whatever is loaded lazily. The next two are traced.

    On the CPU, the second trace is the graph. On a GPU, the call after it is captured. Every call
    takes effect exactly once.
    """

    def __init__(
        self, function: Callable[..., Any], device: torch.device, surroundings: Surroundings
    ) -> None:
        self._function, self._device, self._surroundings = function, device, surroundings
        self.obstacle: str | None = None
        self.replays = 0
        self.outdated = False  # its mode leaves out surroundings that it has since found
        self._warm = False
        self._trace: Trace | None = None
        self._verified = False
        self._graph: torch.cuda.CUDAGraph | CpuGraph | None = None

    def discover(self, arguments: Arguments) -> Any:
        """The very first call, which finds the modules and optimisers."""
        with self._prepared(None), self._surroundings.discovering(), _uncompiled():
            result = arguments.call_plainly(self._function, self._device)
        self._surroundings.settle()
        return result

    def __call__(self, arguments: Arguments, now: Reading) -> Any:
        if self._graph is None:
            if self.obstacle:
                raise CannotRecord(self.obstacle)
            if not self._warm:
                return self._warm_up(arguments)
            if not self._verified:
                return self._run_traced(arguments, now)
            self._graph = self._capture(arguments, now)
        self._inputs.load(arguments.tensors)
        self._surroundings.optimizers.read_rates()
        self._effects.prepare(now)
        self._graph.replay()
        self._effects.apply(now)
        self.replays += 1
        return self._own_result()

    @property
    def repeats_as_it_is(self) -> bool:
        """Whether a second replay finds everything where the first has left it."""
        return self._effects.settles and not self._inputs.tensors

    def repeat(self) -> Any:
        assert self._graph is not None
        self._surroundings.optimizers.read_rates()
        self._graph.replay()
        self.replays += 1
        return None if self._result is None else self._own_result()

    def _warm_up(self, arguments: Arguments) -> Any:
        with self._prepared(None):
            result = arguments.call_plainly(self._function, self._device)
        self._warm, self.outdated = True, self._surroundings.settle()
        return result

    def _run_traced(self, arguments: Arguments, before: Reading) -> Any:
        surroundings, on_cpu = self._surroundings, self._device.type == "cpu"
        inputs, rates = (
            Inputs(arguments.tensors, self._device),
            surroundings.optimizers.float_rates(),
        )
        grads = [grad for grad in before.grads if grad is not None and not grad.is_sparse]
        trace = (CpuGraph if on_cpu else Trace)(self._device, [*inputs.tensors, *grads])
        with (
            self._prepared(trace),
            surroundings.discovering(),
            _uncompiled(),
            as_replayed(trace),
            trace.watching(),
        ):
            result = arguments.call(self._function, inputs.tensors)
        for source, copy in zip(arguments.tensors, inputs.tensors, strict=True):
            if trace.wrote(copy):
                source.copy_(copy)
                trace.refuse("it writes to an argument in place")
        if arguments.changed_a_container:
            trace.refuse("it changes a dict, list or other container among its arguments")
        self._check_result(result, trace)
        if surroundings.optimizers.float_rates()[: len(rates)] != rates:
            trace.refuse("it changes a learning rate. Step the scheduler outside")
        if (after := surroundings.read()) is None:
            trace.refuse("it replaces a module, a tensor, or an optimiser's state or settings")
        earlier, self._trace = self._trace, trace
        lasting = trace.lasting_tensors(earlier) if earlier else []
        self.outdated = surroundings.settle(t for t in lasting if t.requires_grad and t.is_leaf)
        if earlier:
            trace.compare(earlier)
        if trace.obstacle:
            self.obstacle, self._trace = trace.obstacle, None
        elif earlier and after and not self.outdated:
            surroundings.watch([*lasting, *trace.owners])
            surroundings.settle()
            trace.owners.clear()
            self._verified, self._grads_read = True, grads_read(before, trace)
            if isinstance(trace, CpuGraph):
                self._graph = trace
                self._keep(inputs, result, before, after)
                return self._own_result()
        return result

    def _capture(self, arguments: Arguments, before: Reading) -> torch.cuda.CUDAGraph:
        assert self._trace is not None
        inputs = Inputs(arguments.tensors, self._device)
        self._surroundings.optimizers.read_rates()
        try:
            with self._prepared(None), as_replayed(self._trace):
                graph, result = capture_graph(
                    lambda: arguments.call(self._function, inputs.tensors), self._trace.generators
                )
            if (after := self._surroundings.read()) is None:
                raise RuntimeError("it replaces a parameter, or an optimiser's state")
        except BaseException as error:
            restore(before)
            if not isinstance(error, Exception):
                raise
            self.obstacle = f"its capture failed ({str(error).strip().partition(chr(10))[0]})"
            self._trace = None
            raise CannotRecord(self.obstacle) from error
        self._surroundings.watch(self._trace.owners)
        self._trace.owners.clear()
        self._keep(inputs, result, before, after)
        return graph

    def _keep(self, inputs: Inputs, result: Any, before: Reading, after: Reading) -> None:
        self._inputs, self._effects = inputs, Effects(before, after, self._grads_read)
        # Aliases, so that a result which is also the function's state can be seen to be dropped.
        self._result_leaves = [
            leaf.detach() if isinstance(leaf, Tensor) else leaf for leaf in leaves_of(result)
        ]
        self._result = refill(result, iter(self._result_leaves))

    def _own_result(self) -> Any:
        copies = [leaf.clone() if type(leaf) is Tensor else leaf for leaf in self._result_leaves]
        return refill(self._result, iter(copies))

    def _check_result(self, result: Any, trace: Trace) -> None:
        leaves = leaves_of(result)
        for leaf in leaves:
            if not isinstance(leaf, (Tensor, *_CONSTANTS)):
                trace.refuse(f"it returns a {type(leaf).__name__}, which a replay cannot make")
        for tensor in tensors_in(leaves):
            if tensor.requires_grad:
                trace.refuse("it returns a tensor that requires grad. Detach it")
            if tensor.device != self._device:
                trace.refuse(f"it returns a tensor on {tensor.device}, not on {self._device}")

    @contextlib.contextmanager
    def _prepared(self, trace: Trace | None) -> Iterator[None]:
        # Cached casts of weights would be read by every replay, long after they were made.
        cached = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            with on_capture_stream(self._device), self._surroundings.optimizers.recordable(trace):
                yield
        finally:
            torch.set_autocast_cache_enabled(cached)


def _uncompiled() -> contextlib.AbstractContextManager[Any]:
    """Compiled code would hide its operators and modules."""
    loaded = dynamo_is_loaded()
    return torch.compiler.set_stance("force_eager") if loaded else contextlib.nullcontext()
