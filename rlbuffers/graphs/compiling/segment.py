"""`Segment`: steps that follow each other, as one function that Inductor can compile.

It is a function of the tensors that it finds. Whatever it makes and is needed later, it writes to
where the recorded call had it. So compiled segments and plain steps can take turns.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlbuffers.graphs.compiling.recording import Call, CannotCompile, Step, key_of, memory_of
from rlbuffers.graphs.nodes import fresh_places
from rlbuffers.memory.containers import leaves_of, refill
from rlbuffers.ops.inductor import compile_operators
from rlbuffers.ops.torch_internals import foreach_copy, storage_id


class Segment:
    """`arguments` are the tensors that it finds, and then its `results`. It writes the memory in
    `written`. `needed` has the memory that is read after it, and `views` are the recording's."""

    def __init__(self, steps: list[Step], views: dict[Any, Call], needed: set[int]) -> None:
        self.steps = steps
        self._calls = [step.call for step in steps if step.call]
        self._views = views
        self._made: dict[int, Tensor] = {}  # by the id of its memory, the first tensor in it
        for call in self._calls:
            for place in fresh_places(call.inputs, call.outputs):
                self._made.setdefault(storage_id(call.outputs[place]), call.outputs[place])
        self.written = memory_of(tensor for step in steps for tensor in step.writes)
        self._found: dict[Any, Tensor] = {}  # by key
        for call in self._calls:
            for tensor in call.inputs:
                self._find(tensor)
        self.results = [tensor for memory, tensor in self._made.items() if memory in needed]
        self.arguments = [*self._found.values(), *self.results]

    def compile(self) -> Callable[..., Any]:
        """The compiled form of `run`."""
        # torch would merge arguments that share a storage, as a batch's fields do. A slice of a
        # storage is another object for the same bytes.
        examples = [like(tensor, tensor.untyped_storage()[:]) for tensor in self.arguments]
        try:
            return compile_operators(self.run, examples)
        except Exception as error:
            raise CannotCompile.after(error) from error

    def run(self, *arguments: Tensor) -> tuple[()]:
        """Calls the operators on stand-ins for `arguments`."""
        values = dict(zip(self._found, arguments, strict=False))
        for call in self._calls:
            self._call(call, values)
        if self.results:
            results = [values[key_of(result)] for result in self.results]
            foreach_copy(arguments[len(self._found) :], results)
        return ()

    def _find(self, tensor: Tensor) -> None:
        """A view of what is only read can be an argument. Others must follow their bases."""
        if (memory := storage_id(tensor)) in self._made:
            return
        if memory in self.written and (view := self._views.get(key_of(tensor))):
            for base in view.inputs:
                self._find(base)
        else:
            self._found.setdefault(key_of(tensor), tensor)

    def _call(self, call: Call, values: dict[Any, Tensor]) -> None:
        nest = (call.args, call.kwargs)
        args, kwargs = refill(nest, (self._value_of(part, values) for part in leaves_of(nest)))
        outputs = leaves_of(call.op(*args, **kwargs))
        for recorded, output in zip(leaves_of(call.result), outputs, strict=True):
            # While it is traced, a backward operator may also give gradients that were None.
            if not isinstance(recorded, Tensor) or (key := key_of(recorded)) in values:
                continue
            if self._made.get(key[0]) is recorded and output.stride() != recorded.stride():
                output = output.new_empty_strided(output.shape, recorded.stride()).copy_(output)
            values[key] = output

    def _value_of(self, part: Any, values: dict[Any, Tensor]) -> Any:
        if not isinstance(part, Tensor):
            return part
        if (key := key_of(part)) in values:
            return values[key]
        self._call(self._views[key], values)
        return values[key]


def like(tensor: Tensor, storage: torch.UntypedStorage) -> Tensor:
    """A tensor that views `storage` as `tensor` views its own."""
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
