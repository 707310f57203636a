"""Has torch's Inductor fuse a trace's operators.

A trace is cut into segments, wherever it has something that Inductor cannot take, such as an
optimiser's step. A segment becomes a function of the memory that it finds, and writes whatever is
needed later to where the trace had it. So compiled segments and plain operators can take turns.
"""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlbuffers.graphs.cpu_graph import CpuGraph
from rlbuffers.graphs.trace import Signature, aten, tensors_in
from rlbuffers.memory.containers import leaves_of, refill
from rlbuffers.ops.torch_internals import compile_operators, set_grad_enabled, storage_id

Node = Callable[[], Any]

_FEWEST_OPERATORS = 3  # of a segment that is worth a call of compiled code
# An optimiser's fused step is one kernel already. An RNN's keeps a workspace for its backward pass.
_LEFT_PLAIN = ("_fused_", "rnn", "lstm")
# How far a result may be off, as a share of its tensor's largest value.
_TOLERANCES = {torch.float64: 1e-7, torch.float32: 1e-3, torch.complex64: 1e-3}
_TOLERANCE_OF_HALVES = 5e-2
# A result counts as at least this share of its segment's largest. A sum that cancels, as the
# gradient of a bias before a batch norm does, is nothing but rounding.
_FLOOR = 1e-3


class CannotCompile(Exception):
    """Its message is the cause."""


class Operator(NamedTuple):
    """One entry of a trace. Its tensors are aliases, which keep the shapes that they had then."""

    op: Any  # None for a call whose operators are unknown, or for a mere use of `args`
    args: Any
    kwargs: Any
    outputs: list[Tensor]
    nodes: list[Node]  # replay it plainly; a view has none

    @property
    def inputs(self) -> list[Tensor]:
        return tensors_in(leaves_of((self.args, self.kwargs)))

    @property
    def can_be_compiled(self) -> bool:
        if self.op is None or self.op.namespace != "aten":
            return False
        if torch.Tag.nondeterministic_seeded in self.op.tags:  # Inductor may change their order
            return False
        return not any(word in self.op.name() for word in _LEFT_PLAIN)


class CompilableGraph(CpuGraph):
    """Replays as a `CpuGraph` does, until `compile` has succeeded."""

    def __init__(
        self, device: torch.device, inputs: list[tuple[Tensor, Tensor]], earlier: Signature | None
    ) -> None:
        super().__init__(device, inputs, earlier)
        self._operators: list[Operator] = []

    def compile(self) -> None:
        """Raises `CannotCompile`, or changes the replay. The state stays as it is."""
        groups = itertools.groupby(self._operators, lambda each: each.can_be_compiled)
        parts = [(can_be_compiled, list(group)) for can_be_compiled, group in groups]
        nodes: list[Node] = []
        for place, (can_be_compiled, operators) in enumerate(parts):
            plain = [node for operator in operators for node in operator.nodes]
            if not can_be_compiled or sum(bool(x.nodes) for x in operators) < _FEWEST_OPERATORS:
                nodes += plain
                continue
            later = (operator for _, group in parts[place + 1 :] for operator in group)
            segment = _Segment(operators, {storage_id(t) for each in later for t in each.inputs})
            compiled = segment.compiled()
            self._require_agreement(segment, plain, compiled)
            nodes.append(compiled)
        self._nodes = nodes
        self._operators = []

    def keep(self, tensors: Iterable[Tensor]) -> None:
        """Notes that these tensors are read after the operators so far."""
        self._operators.append(Operator(None, [t.detach() for t in tensors], {}, [], []))

    def note_call(self, name: str, inputs: list[Tensor]) -> None:
        super().note_call(name, inputs)
        self.keep(inputs)

    def add_call(self, call: Callable[[], Any]) -> None:
        super().add_call(call)
        self._operators.append(Operator(None, (), {}, [], [call]))

    def _add_view(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        self._note(op, args, kwargs, result, [])

    def _add_operator(self, op: Any, args: Any, kwargs: Any, result: Any, fresh: list[int]) -> None:
        first = len(self._nodes)
        super()._add_operator(op, args, kwargs, result, fresh)
        nodes: list[Node] = [
            functools.partial(set_grad_enabled, torch.is_grad_enabled()),
            *self._nodes[first:],
        ]
        if op is aten.lift_fresh.default:  # torch.tensor(...), which may be changed in place next
            self._note(aten.clone.default, (result.clone(),), {}, result, nodes)
        elif len(self._nodes) > first:  # else it only allocates, or changes a view in place
            self._note(op, args, kwargs, result, nodes)

    def _note(self, op: Any, args: Any, kwargs: Any, result: Any, nodes: list[Node]) -> None:
        nest = (args, kwargs, result)
        aliases = (part.detach() if isinstance(part, Tensor) else part for part in leaves_of(nest))
        args, kwargs, result = refill(nest, aliases)
        self._operators.append(Operator(op, args, kwargs, tensors_in(leaves_of(result)), nodes))

    def _require_agreement(self, segment: "_Segment", plain: list[Node], compiled: Node) -> None:
        """Runs both forms from the same state and random numbers, and puts the state back."""
        tensors = segment.arguments  # all, since batch norm does not declare what it writes
        memories = list({storage_id(t): t.untyped_storage() for t in tensors}.values())
        before = [memory.clone() for memory in memories]

        def results_of(nodes: list[Node]) -> list[Tensor]:
            try:
                with torch.random.fork_rng(devices=[]):
                    self._run(nodes)
                    return [torch.get_rng_state(), *(tensor.clone() for tensor in tensors)]
            finally:
                for memory, saved in zip(memories, before, strict=True):
                    memory.copy_(saved)

        expected, found = results_of(plain), results_of([compiled])
        made = expected[len(expected) - len(segment.needed) :]
        floor = _FLOOR * max(map(_largest, made), default=0.0)
        if not all(_agree(*pair, floor) for pair in zip(expected, found, strict=True)):
            raise CannotCompile("the compiled form gives other results than the trace")


class _Segment:
    """Operators that follow each other. `needed` has the ids of the memory that is read later."""

    def __init__(self, operators: list[Operator], needed: set[int]) -> None:
        self._operators = operators
        self._found: dict[Any, Tensor] = {}  # the tensors that were there before, by `_key`
        self._made: dict[int, Tensor] = {}  # by the id of its memory, the first tensor in it
        known: set[Any] = set()
        for operator in operators:
            for tensor in operator.inputs:
                if _key(tensor) not in known and storage_id(tensor) not in self._made:
                    self._found[_key(tensor)] = tensor
            shared = set(map(storage_id, operator.inputs))
            for tensor in operator.outputs:
                if storage_id(tensor) not in shared:
                    self._made.setdefault(storage_id(tensor), tensor)
            known.update(map(_key, operator.inputs + operator.outputs))
        self.needed = [tensor for memory, tensor in self._made.items() if memory in needed]
        self.arguments = [*self._found.values(), *self.needed]

    def compiled(self) -> Node:
        try:
            return functools.partial(compile_operators(self._run, self.arguments), *self.arguments)
        except Exception as error:
            reason = " ".join(str(error).strip().splitlines()[:1])
            raise CannotCompile(f"{type(error).__name__}: {reason}") from error

    def _run(self, *arguments: Tensor) -> tuple[()]:
        """Calls the operators on stand-ins for `arguments`."""
        values = dict(zip(self._found, arguments, strict=False))

        def value_of(part: Any) -> Any:
            if not isinstance(part, Tensor):
                return part
            if (key := _key(part)) not in values:  # a view that no operator has made, as by t_()
                whole = values[_key(self._made[storage_id(part)])]
                values[key] = whole.as_strided(part.shape, part.stride(), part.storage_offset())
            return values[key]

        for operator in self._operators:
            nest = (operator.args, operator.kwargs)
            args, kwargs = refill(nest, map(value_of, leaves_of(nest)))
            outputs = tensors_in(leaves_of(operator.op(*args, **kwargs)))
            for traced, output in zip(operator.outputs, outputs, strict=True):
                values.setdefault(_key(traced), output)
        for traced, target in zip(self.needed, arguments[len(self._found) :], strict=True):
            target.copy_(values[_key(traced)])
        return ()


def _key(tensor: Tensor) -> tuple[Any, ...]:
    """Is equal for tensors that view the same memory in the same way."""
    layout = (tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset())
    return storage_id(tensor), *layout, tensor.is_conj(), tensor.is_neg()


def _largest(tensor: Tensor) -> float:
    is_measured = tensor.is_floating_point() and tensor.numel()
    return tensor.abs().nan_to_num(0, 0).max().item() if is_measured else 0.0


def _agree(expected: Tensor, found: Tensor, floor: float) -> bool:
    if not (expected.is_floating_point() or expected.is_complex()):
        return torch.equal(expected, found)
    share = _TOLERANCES.get(expected.dtype, _TOLERANCE_OF_HALVES)
    allowed = share * max(_largest(expected.abs()), floor)
    return torch.allclose(found, expected, rtol=0, atol=allowed, equal_nan=True)
