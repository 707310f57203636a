"""`Recording`: the work of one call, as steps that say which memory they read and write."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlbuffers.graphs.compiling.adam import unfused_adam
from rlbuffers.graphs.nodes import (
    Node,
    aliased,
    backend_flags,
    fresh_places,
    node_of,
    touches_no_values,
)
from rlbuffers.graphs.trace import aten, tensors_in, written_by
from rlbuffers.memory.containers import leaves_of, refill
from rlbuffers.ops.torch_internals import (
    schema_of,
    set_grad_enabled,
    storage_id,
)

# Others' schemas may hide a write, as those of torch's collectives do.
_KNOWN_NAMESPACES = ("aten", "rlbuffers")
# Inductor cannot take an optimiser's fused step. The others write what they do not declare.
_OPAQUE = ("_fused_ada", "_fused_sgd", "_thnn_", "rnn", "norm_gather_stats", "norm_update_stats")
# What fills new memory in place needs neither a second kernel, nor the tensor that gave the shape.
_IN_PLACE = {
    aten.randn: aten.normal_.default,
    aten.randn_like: aten.normal_.default,
    aten.rand: aten.uniform_.default,
    aten.rand_like: aten.uniform_.default,
}


class CannotCompile(Exception):
    """Its message is the cause."""

    @classmethod
    def after(cls, error: Exception) -> "CannotCompile":
        first_line = str(error).strip().partition("\n")[0]
        return cls(f"{type(error).__name__}: {first_line}")


class Call(NamedTuple):
    """An operator as it was called. Its tensors are aliases, with the shapes that they had then."""

    op: Any
    args: Any
    kwargs: Any
    result: Any

    @property
    def inputs(self) -> list[Tensor]:
        return tensors_in(leaves_of((self.args, self.kwargs)))

    @property
    def outputs(self) -> list[Tensor]:
        return tensors_in(leaves_of(self.result))


class Step(NamedTuple):
    """`node` does the work plainly. Only a step with a `call` can be compiled.

    A barrier may also touch other memory than its `reads` and `writes`, so no step may pass it.
    """

    node: Node
    reads: Sequence[Tensor]
    writes: Sequence[Tensor]  # and may read
    call: Call | None = None
    is_barrier: bool = False


def key_of(tensor: Tensor) -> tuple[Any, ...]:
    """Is equal for tensors that view the same memory in the same way."""
    return storage_id(tensor), tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


def memory_of(tensors: Iterable[Tensor]) -> set[int]:
    return set(map(storage_id, tensors))


class Recording:
    """It holds every tensor of the call, so no memory is used twice.

    Views are no steps. `views` has the call that first made each, by its key. `obstacles` say why
    the steps cannot stand for the call.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.steps: list[Step] = []
        self.views: dict[Any, Call] = {}
        self.kept: set[int] = set()  # the memory that is read after the call
        self.made: set[int] = set()  # the memory that the call has allocated
        self.aliases: list[Tensor] = []
        self.obstacles: list[str] = []
        self._flags = backend_flags()
        self._bases: dict[Any, Tensor] = {}  # by key, the tensors that are not among the views

    def keep(self, tensors: Iterable[Tensor]) -> None:
        self.kept |= memory_of(tensors)

    def add_call(self, node: Node, reads: list[Tensor]) -> None:
        """Adds Python that reads these tensors of the call's, and any that were there before."""
        self.steps.append(Step(node, self._aliased(reads), (), is_barrier=True))

    def add_kernel(self, launch: Node, reads: Sequence[Tensor], writes: Sequence[Tensor]) -> None:
        """Adds a kernel that is launched without an operator."""
        self.aliases += [*reads, *writes]  # `launch` holds these
        self.steps.append(Step(launch, *self._aliased((reads, writes))))

    def add_operator(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        args, kwargs, result = self._aliased((args, kwargs, result))
        call = Call(op, args, kwargs, result)
        inputs = call.inputs
        if op.namespace == "aten" and all(t.device != self.device for t in inputs + call.outputs):
            return  # a constant that the call works out on the host
        if backend_flags() != self._flags:
            self.obstacles.append("it changes a flag of torch.backends, such as that for TF32")
        fresh = [call.outputs[i] for i in fresh_places(inputs, call.outputs)]
        self.made |= memory_of(fresh)
        self._add_bases(inputs + fresh)
        if op is aten.lift_fresh.default:  # torch.tensor(...), which may be changed in place next
            self._add_step(aten.clone.default, (result.clone(),), {}, result)
        elif op.overloadpacket in _IN_PLACE:
            generator = {"generator": kwargs.get("generator")}
            self._add_step(_IN_PLACE[op.overloadpacket], (result,), generator, result)
        elif op.namespace == "aten" and not fresh and not schema_of(op).is_mutable and call.outputs:
            self._add_view(call)
        elif not touches_no_values(op):
            self._add_step(op, args, kwargs, result)

    def final_steps(self) -> list[Step]:
        """Inductor can follow a write into memory only if operators have made all its views. If
        other tensors overlap, as a flat buffer and its parts do, the writes stay plain."""
        spans = sorted((storage_id(base), *_span(base)) for base in self._bases.values())
        tangled = {
            memory
            for (memory, _, end), (other, start, _) in itertools.pairwise(spans)
            if other == memory and start < end
        }
        return [x._replace(call=None) if tangled & memory_of(x.writes) else x for x in self.steps]

    def _add_bases(self, tensors: list[Tensor]) -> None:
        self._bases.update({key: t for t in tensors if (key := key_of(t)) not in self.views})

    def _aliased(self, nest: Any) -> Any:
        nest = aliased(nest)
        self.aliases += tensors_in(leaves_of(nest))
        return nest

    def _add_view(self, call: Call) -> None:
        if call.op is aten.as_strided.default:  # compiled code does not know the storage's start
            return self._add_bases(call.outputs)
        for key in map(key_of, call.outputs):
            if key not in self._bases:
                self.views.setdefault(key, call)

    def _add_step(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        if self.device.type == "cuda":
            nest = (args, kwargs)
            args, kwargs = refill(nest, map(_as_it_is_now, leaves_of(nest)))
        call = Call(op, args, kwargs, result)
        self.obstacles += _obstacles_in(call)
        node = node_of(op, args, kwargs, result)
        if torch.is_grad_enabled() and "rnn" in op.name():  # it then fills its workspace
            node = functools.partial(_with_grad_enabled, node)

        is_random = torch.Tag.nondeterministic_seeded in op.tags  # Inductor may reorder those
        is_opaque = op.namespace not in _KNOWN_NAMESPACES or any(x in op.name() for x in _OPAQUE)
        compilable: Call | None = call
        if is_opaque:
            step = unfused_adam(op, args, kwargs)
            compilable = call._replace(op=step) if step else None
        only_checks = not call.outputs and not schema_of(op).is_mutable  # it would be dropped
        if is_random or only_checks or not all(map(self._is_plain, call.inputs + call.outputs)):
            compilable = None
        is_barrier = is_opaque and not compilable
        writes = call.inputs if is_barrier else writes_of(op, args, kwargs)
        self.steps.append(Step(node, call.inputs, writes + call.outputs, compilable, is_barrier))

    def _is_plain(self, tensor: Tensor) -> bool:
        return tensor.device == self.device and not tensor.is_complex() and not tensor.is_neg()


def writes_of(op: Any, args: Any, kwargs: Any) -> list[Tensor]:
    """The arguments that a known operator writes. Batch norm does not declare its statistics."""
    statistics = args[3:5] if op.name().endswith(("batch_norm", "instance_norm")) else ()
    return written_by(op, args, kwargs) + tensors_in(statistics)


def _span(tensor: Tensor) -> tuple[int, int]:
    """Where its bytes begin and end in its storage."""
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    first = int(tensor.storage_offset())
    return first * tensor.itemsize, (first + reach + 1) * tensor.itemsize


def _obstacles_in(call: Call) -> list[str]:
    op = call.op
    names = (argument.name for argument in schema_of(op).arguments)
    named = dict(zip(names, call.args, strict=False)) | call.kwargs
    if "attention" in op.name() and named.get("dropout_p"):
        return [f"{op} has dropout, whose state is of use only within one graph"]
    if op.namespace == "_c10d_functional":
        return [f"{op} gives its result before it has been computed"]
    return []


def _as_it_is_now(part: Any) -> Any:
    """A GPU's operator reads a tensor on the host at once, unless that is pinned."""
    is_read_at_once = isinstance(part, Tensor) and part.is_cpu and not part.is_pinned()
    return part.clone() if is_read_at_once else part


def _with_grad_enabled(node: Node) -> None:
    set_grad_enabled(True)
    node()
    set_grad_enabled(False)
