"""The graphs of a function. A `Cache` is for one kind of arguments, and has a `CacheEntry` for each
set of guards, which takes its calls from traces to replays and audits those."""

import contextlib
import operator
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import Tensor

from rlbuffers.graphs.arguments import Arguments, Inputs
from rlbuffers.graphs.calls import Callee
from rlbuffers.graphs.causes import CannotCapture, Cause
from rlbuffers.graphs.compiling.program import Program
from rlbuffers.graphs.compiling.recording import CannotCompile, Recording
from rlbuffers.graphs.cpu_graph import CpuGraph
from rlbuffers.graphs.gradients import Gradients, Leaf
from rlbuffers.graphs.graph import Graph
from rlbuffers.graphs.guards.checks import Guards, Label
from rlbuffers.graphs.guards.stores import tensors_held
from rlbuffers.graphs.observation import Observation, observe
from rlbuffers.graphs.outputs import Outputs
from rlbuffers.graphs.trace import Trace
from rlbuffers.ops.torch_internals import storage_id

_MOST_TRACES = 3  # the first may also show what is done only once
_EARLY_AUDITS = (10, 100, 1000)  # after so many replays
_AUDIT_EVERY = 20_000
_CAPTURE_FAILED = "waits for the GPU, or does something else on which its capture failed: {}"

# A miss is a call that finds a changed value. Replays pay for misses, and so many may be unpaid.
_MOST_MISSES = 16
_REPLAYS_FOR_A_MISS = 25
_MOST_STALE = 2  # entries whose values have changed, and may come back
_FIRST_REST = 200  # calls
_LONGEST_REST = 20_000


class AuditFailed(Exception):
    def __init__(self, cause: Cause) -> None:
        super().__init__(cause)
        self.cause = cause


class CacheEntry:
    """Calls are observed until two agree. On the CPU, the later trace is the graph. On a GPU, one
    more call is eager, and the next is captured. Every call takes effect exactly once.

    `causes` are those of the latest two calls, and `is_refused` says that they are final.
    """

    _latest: Observation

    def __init__(self, callee: Callee, copies_grads: bool = False) -> None:
        self.callee = callee
        self._copies_grads = copies_grads
        self.guards = Guards()
        self.graph: Graph | None = None
        self.causes: list[Cause] = []
        self.is_refused = self.is_idle = self.is_verified = False
        self.is_compiled = False
        self.program: Program | None = None  # while the graph is on its way to a compiled form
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

    def advance_program(self) -> None:
        """Takes the program to its next stage, or raises `CannotCompile`. It changes no state."""
        assert self.graph is not None and self.program is not None
        if not self.program.is_compiled:
            self.program.compile()
            self.graph.launch = self.program.run_checked
        elif self.program.is_checked:
            self.graph.launch = self.program.finish()
            self.program = None
            self.is_compiled = True

    def writes_to(self, tensors: list[Tensor]) -> bool:
        """Whether one of these inputs is also state that the function writes. A graph reads its
        inputs from copies, which would miss the write."""
        return self.is_verified and not self._latest.trace.written_memory.isdisjoint(
            map(storage_id, tensors)
        )

    @property
    def repeats(self) -> bool:
        """Whether `repeat` may stand for the next replay."""
        return self.graph is not None and self.graph.repeats and self.program is None

    @property
    def is_due_for_audit(self) -> bool:
        return self.replays == self._next_audit

    def repeat(self, follows_itself: bool) -> Any:
        """After another graph of the function, the leaves hold that one's gradients."""
        assert self.graph is not None
        self.replays += 1
        self.callee.optimizers.read_rates()
        return self.graph.repeat() if follows_itself else self.graph.replay([])

    def _observe(self, arguments: Arguments) -> Any:
        earlier = self._latest if self._traces else None
        changed = [label for label in self.guards.failed() if not label.is_mode]
        inputs = Inputs(arguments.tensors, self.callee.device)
        self._latest, result, before = observe(self.callee, arguments, inputs.tensors, earlier)
        self.guards = self._latest.guards
        self.is_idle = not self._latest.trace.worked
        self._verify(earlier, changed)
        if self.is_verified and isinstance(trace := self._latest.trace, CpuGraph):
            self.graph = self._graph_of(trace.replay, inputs, result, before, trace.recording)
            trace.recording = None
        else:
            inputs.give_way(arguments.tensors)
        return result

    def _verify(self, earlier: Observation | None, changed: list[Label]) -> None:
        """`changed` are the guards of the earlier call that the latest found changed."""
        causes = list(self._latest.causes)
        differences = self._latest.differences(earlier, self.callee.start) if earlier else []
        self.is_verified = earlier is not None and not causes and not differences
        unsettled = [label.unsettled() for label in changed if label in self._changed]
        is_explained = bool(differences and changed and not causes and not unsettled)
        if not self.is_verified:
            causes += unsettled or ([] if causes or is_explained else differences)
        self.causes = [*self._latest_causes, *causes] if causes else []
        self._latest_causes = causes
        self._changed = changed
        self._traces += not is_explained
        self.is_refused = bool(causes) and self._traces >= _MOST_TRACES

    def _capture(self, arguments: Arguments) -> Graph:
        inputs = Inputs(arguments.tensors, self.callee.device)
        before = list(map(Leaf.of, self._leaves()))
        stored = [(store, store.read()) for store in self._latest.stores]
        recording = Recording(self.callee.device) if self.callee.compiles else None
        try:
            trace = self._latest.trace
            graph, result = self.callee.capture(arguments, inputs.tensors, trace, recording)
            return self._graph_of(graph.replay, inputs, result, before, recording)
        except Exception as error:
            if recording:
                raise CannotCompile.after(error) from error
            reason = str(error).strip().partition("\n")[0]
            cause = Cause(self.callee.start, _CAPTURE_FAILED, reason)
            raise CannotCapture(cause, for_good=True) from error
        finally:  # nothing has run yet, so the call has left only memory that is not written
            for leaf in before:
                leaf.restore()
            for store, value in stored:
                store.put(value)

    def _leaves(self) -> list[Tensor]:
        return [t for t in map(operator.call, self._latest.leaves) if t is not None]

    def _graph_of(
        self,
        launch: Callable[[], None],
        inputs: Inputs,
        result: Any,
        before: list[Leaf],
        recording: Recording | None,
    ) -> Graph:
        gradients = Gradients(before, self._latest.grads_read, self._copies_grads)
        stores = self._latest.stores
        older = self._latest.trace.older_memory
        values = [result, *(store.read() for store in stores)]
        if recording:
            recording.keep(tensors_held(values))
            recording.keep(leaf.grad for leaf in self._leaves() if leaf.grad is not None)
            self.program = Program(recording, self._latest.trace.generators)
        return Graph(launch, inputs, Outputs(values, inputs.tensors, older), gradients, stores)

    def _audit(self, arguments: Arguments) -> Any:
        """A real call in place of a replay. It must run the operators that were captured."""
        assert self.graph is not None
        later = [count for count in _EARLY_AUDITS if count > self.replays]
        self._next_audit = later[0] if later else self.replays + _AUDIT_EVERY
        self.graph.repeats = False
        self.graph.gradients.put_back()
        inputs = Inputs(arguments.tensors, self.callee.device)
        pairs = list(zip(arguments.tensors, inputs.tensors, strict=True))
        trace = Trace(self.callee.device, pairs, self._latest.trace.signature)
        for tensor in self._leaves():
            trace.note_tensor(tensor)
        result = self.callee.trace(arguments, inputs.tensors, trace, contextlib.nullcontext())
        trace.let_go()  # or whoever still holds it would seem to hold the graph's gradients
        inputs.give_way(arguments.tensors)
        if cause := trace.difference or next(iter(trace.causes.values()), None):
            raise AuditFailed(cause)
        return result


class Cache:
    """A call that fits no entry is eager, and the next such call starts an entry.

    After a refusal, or a call without tensor work, such calls `rest`: they stay eager for a while,
    and are then watched again.
    """

    def __init__(self) -> None:
        self.entries: list[CacheEntry] = []
        self.refusal: CannotCapture | None = None
        self.is_warm = False
        self.copies_grads = False
        self._lost_compilations = 0  # to guards that changed
        self._rest = self._idle_calls = 0
        self._next_rest = _FIRST_REST
        self._misses = 0.0
        self._changes: Counter[Label] = Counter()

    def find(self) -> CacheEntry | None:
        for place, entry in enumerate(self.entries):
            # One that has shown causes takes any call, since its function changes what it reads.
            if entry.causes or entry.guards.hold():
                if entry.graph is None:
                    return entry
                if entry.graph.gradients.are_held():
                    self.copies_grads = True
                    del self.entries[place]
                    return None
                if place:
                    self.entries.insert(0, self.entries.pop(place))
                self._misses = max(self._misses - 1 / _REPLAYS_FOR_A_MISS, 0)
                return entry
        return None

    def rests(self) -> bool:
        if self._rest > 0:
            self._rest -= 1
            return True
        if self.refusal and not self.refusal.for_good:
            self.refusal = None
        return self.refusal is not None

    def note_miss(self, other_causes: list[Cause]) -> None:
        """Drops what is out of date, and refuses if the guards never settle."""
        failures = [
            [label for label in entry.guards.failed() if not label.is_mode]
            for entry in self.entries
        ]
        if failures and all(failures):
            self._misses += 1
            is_first_miss = not self.is_warm  # that call warms up, and the next misses again
            if is_first_miss and self.entries[0].graph and self.entries[0].callee.compiles:
                self._lost_compilations += 1
            self._changes.update(set(sorted(failures, key=len)[0]))
        stale = [entry for entry, failed in zip(self.entries, failures, strict=True) if failed]
        stale.sort(key=lambda entry: bool(entry.guards.dead))
        for place, entry in enumerate(stale):
            if place >= _MOST_STALE or (entry.guards.dead and place):
                self.entries.remove(entry)
        if self._misses > _MOST_MISSES:
            often = max(self._changes.values()) / 4
            causes = [label.unsettled() for label, n in self._changes.items() if n >= often]
            self.entries = [entry for entry in self.entries if entry not in stale]
            self._misses = _MOST_MISSES / 2
            self._changes = Counter()
            self.refuse(CannotCapture(*causes, *other_causes))

    @property
    def is_worth_compiling(self) -> bool:
        """One change of a guard may be the only one. After a second, more are likely."""
        return self._lost_compilations < 2

    def drop_to_compile(self, replays: int) -> None:
        """Once an entry without compiled code has lasted so long, its successor gets some."""
        if lasting := [x for x in self.entries if x.replays >= replays and not x.callee.compiles]:
            self.entries = [entry for entry in self.entries if entry not in lasting]
            self._lost_compilations = 1

    def add(self, entry: CacheEntry) -> None:
        self.entries.insert(0, entry)
        self.is_warm = False

    def review(self, entry: CacheEntry) -> None:
        """Keeps, drops or refuses an entry, after a call that it has watched."""
        if entry.is_idle:
            self.entries.remove(entry)
            self._rest = min(self._idle_calls // 4, _FIRST_REST)
            self._idle_calls += self._rest + 2
            self._misses = 0
        elif entry.is_refused:
            self.entries.remove(entry)
            self.refuse(CannotCapture(*entry.causes))
        elif entry.causes:
            self.entries.sort(key=lambda each: each is entry)

    def refuse(self, refusal: CannotCapture) -> None:
        self.refusal = refusal
        self._rest = self._next_rest
        self._next_rest = min(2 * self._next_rest, _LONGEST_REST)
