"""`Observation`: what one real call showed, with its operators traced and its Python watched."""

import operator
import weakref
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from rlbuffers.graphs.arguments import Arguments
from rlbuffers.graphs.calls import Callee
from rlbuffers.graphs.causes import Cause
from rlbuffers.graphs.compiling.recording import Recording
from rlbuffers.graphs.cpu_graph import CpuGraph
from rlbuffers.graphs.gradients import Leaf
from rlbuffers.graphs.guards.checks import Guards, Label
from rlbuffers.graphs.guards.outcome import Outcome, outcome_of
from rlbuffers.graphs.guards.stores import Store, form_of
from rlbuffers.graphs.guards.tensors import guards_of_tensors
from rlbuffers.graphs.guards.watch import UNWATCHABLE, Watch
from rlbuffers.graphs.trace import Trace
from rlbuffers.ops.torch_internals import is_view

_STORES_OTHERS = "stores something else in {} at each call. Return it instead."


@dataclass
class Observation:
    trace: Trace
    guards: Guards
    stores: list[Store]
    stored: list[tuple[str, Any]]  # each store's variable, and the form of its value
    leaves: list[weakref.ref[Tensor]]
    grads_read: set[int]  # the ids of the leaves whose gradients the call found and used
    survivors: list[weakref.ref[Any]]  # the next call counts them as lasting, if they are alive
    causes: list[Cause]

    def differences(self, earlier: "Observation", start: str) -> list[Cause]:
        if self.trace.difference:
            return [self.trace.difference]
        both = self.stored + earlier.stored
        return [Cause(start, _STORES_OTHERS, each[0]) for each in both if both.count(each) % 2]


def observe(
    callee: Callee, arguments: Arguments, inputs: list[Tensor], earlier: Observation | None
) -> tuple[Observation, Any, list[Leaf]]:
    """Makes the call. It also returns the result, and the leaves as the call found them."""
    kind = CpuGraph if earlier and callee.device.type == "cpu" else Trace
    pairs = list(zip(arguments.tensors, inputs, strict=True))
    trace = kind(callee.device, pairs, earlier.trace.signature if earlier else None)
    if callee.compiles and isinstance(trace, CpuGraph):
        trace.recording = Recording(callee.device)

    def meet(value: Tensor | Optimizer) -> None:
        if isinstance(value, Tensor):
            return trace.note_tensor(value)
        for group in vars(value).get("param_groups", ()):
            callee.optimizers.meet(value)
            for parameter in group["params"]:
                trace.note_tensor(parameter)

    roots = [(getattr(callee.function, "__self__", None), "self"), (callee.function, "")]
    roots += [(each, arguments.name_of(each, callee.function)) for each in arguments.objects]
    roots += [(survivor(), "") for survivor in (earlier.survivors if earlier else ())]
    trace.watch = watch = Watch(roots, meet)
    try:
        result = callee.trace(arguments, inputs, trace, watch.watching())
    finally:
        trace.watch = None
    try:
        outcome = outcome_of(watch, trace, callee.start)
    except Exception as error:  # a stored container of another library's has failed to open
        outcome = Outcome([], [], [], [Cause(callee.start, UNWATCHABLE, repr(error))], set())

    apart = outcome.replaced | callee.optimizers.state_ids()
    tensors = [tensor for tensor in _lasting_tensors(trace, earlier) if id(tensor) not in apart]
    leaves = [trace.leaves[id(tensor)] for tensor in tensors if id(tensor) in trace.leaves]
    guards = [*outcome.guards, *guards_of_tensors(tensors, leaves, callee.start)]
    guards += callee.optimizers.guards(callee.start)
    dropped = Label("a tensor or a buffer that is then dropped", callee.start)
    owners = [
        *outcome.owners,
        *((owner, dropped) for owner in (*tensors, *trace.owners, *callee.optimizers.found())),
    ]
    trace.let_go()
    observation = Observation(
        trace=trace,
        guards=Guards(guards, owners, holding=[outcome.stores]),
        stores=outcome.stores,
        stored=[(store.variable, form_of(store.read())) for store in outcome.stores],
        leaves=[leaf.tensor for leaf in leaves],
        grads_read={id(x.tensor()) for x in leaves if x.grad is not None and trace.used(x.grad)},
        survivors=list(watch.reads.others.values()),
        causes=[*outcome.causes, *trace.causes.values()],
    )
    return observation, result, leaves


def _lasting_tensors(trace: Trace, earlier: Observation | None) -> list[Tensor]:
    """Such as parameters. A view that only one of the calls has met was a passing one."""
    tensors = [t for t in map(operator.call, trace.older_tensors.values()) if t is not None]
    if earlier is None:
        return tensors
    seen = set(map(id, map(operator.call, earlier.trace.older_tensors.values())))
    return [tensor for tensor in tensors if id(tensor) in seen or not is_view(tensor)]
