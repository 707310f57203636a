"""`Record`: takes the calls under one set of guards from traces to replays, and audits those."""

import contextlib
import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor

from rlbuffers.graphs.arguments import Arguments, Inputs
from rlbuffers.graphs.calls import Callee
from rlbuffers.graphs.causes import CannotRecord, Cause
from rlbuffers.graphs.cpu_graph import CpuGraph
from rlbuffers.graphs.gradients import Gradients, Leaf
from rlbuffers.graphs.graph import Graph
from rlbuffers.graphs.guards.checks import Guards, Label
from rlbuffers.graphs.observation import Observation, observe
from rlbuffers.graphs.outputs import Outputs
from rlbuffers.graphs.trace import Trace
from rlbuffers.ops.torch_internals import storage_id

_MOST_TRACES = 3  # the first may also show what is done only once
_EARLY_AUDITS = (10, 100, 1000)  # after so many replays
_AUDIT_EVERY = 20_000
_CAPTURE_FAILED = "waits for the GPU, or does something else on which its capture failed: {}"


class AuditFailed(Exception):
    def __init__(self, cause: Cause) -> None:
        super().__init__(cause)
        self.cause = cause


class Record:
    """Calls are observed until two agree. On the CPU, the later trace is the graph. On a GPU, one
    more call is eager, and the next is captured. Every call takes effect exactly once.

    `causes` are those of the latest two calls, and `is_refused` says that they are final.
    """

    _latest: Observation

    def __init__(self, callee: Callee, copies_grads: bool = False) -> None:
        self.callee, self._copies_grads = callee, copies_grads
        self.guards = Guards()
        self.graph: Graph | None = None
        self.causes: list[Cause] = []
        self.is_refused = self.is_idle = self.is_verified = False
        self.replays = 0
        self._next_audit = _EARLY_AUDITS[0]
        self._is_warm = False
        self._traces = 0
        self._latest_causes: list[Cause] = []
        self._changed: list[Label] = []  # between the last two traces

    def __call__(self, arguments: Arguments) -> Any:
        if self.graph is None:
            if not self.is_verified:
                result = self._observe(arguments)
                return result if self.graph is None else self.graph.finish(arguments.tensors)
            if not self._is_warm:  # a trace runs no compiled code, and a capture does
                self._is_warm = True
                return self.callee.warm_up(arguments)
            self.graph = self._capture(arguments)
        if self.is_due_for_audit:
            return self._audit(arguments)
        self.replays += 1
        self.callee.optimizers.read_rates()
        return self.graph.replay(arguments.tensors)

    def writes_to(self, tensors: list[Tensor]) -> bool:
        """Whether one of these inputs is also state that the function writes. A graph reads its
        inputs from copies, which would miss the write."""
        return self.is_verified and not self._latest.trace.written_memory.isdisjoint(
            map(storage_id, tensors)
        )

    @property
    def repeats(self) -> bool:
        """Whether `repeat` may stand for the next replay."""
        return self.graph is not None and self.graph.repeats

    @property
    def is_due_for_audit(self) -> bool:
        return self.replays == self._next_audit

    def repeat(self) -> Any:
        assert self.graph is not None
        self.replays += 1
        self.callee.optimizers.read_rates()
        return self.graph.repeat()

    def _observe(self, arguments: Arguments) -> Any:
        earlier = self._latest if self._traces else None
        changed = [label for label in self.guards.failed() if not label.is_mode]
        inputs = Inputs(arguments.tensors, self.callee.device)
        self._latest, result, before = observe(self.callee, arguments, inputs.tensors, earlier)
        self.guards, self.is_idle = self._latest.guards, not self._latest.trace.worked
        self._judge(earlier, changed)
        if self.is_verified and isinstance(trace := self._latest.trace, CpuGraph):
            self.graph = self._graph_of(trace.replay, inputs, result, before)
        else:
            inputs.give_way(arguments.tensors)
        return result

    def _judge(self, earlier: Observation | None, changed: list[Label]) -> None:
        """`changed` are the guards of the earlier call that the latest found changed."""
        causes = list(self._latest.causes)
        differences = self._latest.differences(earlier, self.callee.start) if earlier else []
        self.is_verified = earlier is not None and not causes and not differences
        unsettled = [label.unsettled() for label in changed if label in self._changed]
        is_explained = bool(differences and changed and not causes and not unsettled)
        if not self.is_verified:
            causes += unsettled or ([] if causes or is_explained else differences)
        self.causes = [*self._latest_causes, *causes] if causes else []
        self._latest_causes, self._changed = causes, changed
        self._traces += not is_explained
        self.is_refused = bool(causes) and self._traces >= _MOST_TRACES

    def _capture(self, arguments: Arguments) -> Graph:
        inputs = Inputs(arguments.tensors, self.callee.device)
        before = list(map(Leaf.of, self._leaves()))
        stored = [(store, store.read()) for store in self._latest.stores]
        try:
            graph, result = self.callee.capture(arguments, inputs.tensors, self._latest.trace)
            return self._graph_of(graph.replay, inputs, result, before)
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            cause = Cause(self.callee.start, _CAPTURE_FAILED, reason)
            raise CannotRecord(cause, for_good=True) from error
        finally:  # nothing has run yet, so the call has left only memory that is not written
            for leaf in before:
                leaf.restore()
            for store, value in stored:
                store.put(value)

    def _leaves(self) -> list[Tensor]:
        return [t for t in map(operator.call, self._latest.leaves) if t is not None]

    def _graph_of(
        self, launch: Callable[[], None], inputs: Inputs, result: Any, before: list[Leaf]
    ) -> Graph:
        gradients = Gradients(before, self._latest.grads_read, self._copies_grads)
        stores, older = self._latest.stores, self._latest.trace.older_memory
        values = [result, *(store.read() for store in stores)]
        return Graph(launch, inputs, Outputs(values, inputs.tensors, older), gradients, stores)

    def _audit(self, arguments: Arguments) -> Any:
        """A real call in place of a replay. It must run the operators that were recorded."""
        assert self.graph is not None
        later = [count for count in _EARLY_AUDITS if count > self.replays]
        self._next_audit = later[0] if later else self.replays + _AUDIT_EVERY
        self.graph.repeats = False
        inputs = Inputs(arguments.tensors, self.callee.device)
        pairs = list(zip(arguments.tensors, inputs.tensors, strict=True))
        trace = Trace(self.callee.device, pairs, self._latest.trace.signature)
        for tensor in self._leaves():
            trace.note_tensor(tensor)
        result = self.callee.trace(arguments, inputs.tensors, trace, contextlib.nullcontext())
        inputs.give_way(arguments.tensors)
        if cause := trace.difference or next(iter(trace.causes.values()), None):
            raise AuditFailed(cause)
        return result
