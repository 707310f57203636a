"""`Outputs`: the values that a replay returns or stores, made anew for each call.

What the call computes is in the graph's memory, which the next replay overwrites, so it is copied.
Tensors share memory just where the plain function's would: with each other, an input or the state.
"""

import weakref
from collections.abc import Callable, Container
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from rlbuffers.graphs.guards.checks import is_constant
from rlbuffers.graphs.guards.stores import tensors_held
from rlbuffers.memory.containers import leaves_of, refill
from rlbuffers.ops.torch_internals import copies_of, is_view, storage_id

# Makes a value from the copies of the graph's tensors, and from the caller's inputs.
Build = Callable[[list[Tensor], list[Tensor]], Any]


class Outputs:
    """`values` are the captured call's, which got `inputs` and found the `older` memory."""

    def __init__(self, values: list[Any], inputs: list[Tensor], older: Container[int]) -> None:
        self._inputs = inputs
        self._older = older
        self._copied: list[Tensor] = []
        self._places: dict[int, int] = {}  # in `_copied`, by the id of the memory
        self._layouts: dict[int, set[Any]] = {}  # in which the outputs view that memory
        for tensor in tensors_held(values):
            self._layouts.setdefault(storage_id(tensor), set()).add(
                (tensor.dtype, *_layout(tensor))
            )
        self._build = self._builder(values)
        self._at_once = len(self._copied) > 1 and all(map(Tensor.is_floating_point, self._copied))

    def hand_out(self, inputs: list[Tensor]) -> list[Any]:
        copied = self._copied
        return self._build(
            copies_of(copied) if self._at_once else list(map(Tensor.clone, copied)), inputs
        )

    def _builder(self, value: Any) -> Build:
        if isinstance(value, Tensor):
            return self._of_tensor(value)
        if value is None or is_constant(value):
            return lambda copies, inputs: value
        kind = type(value)
        if kind is list or kind is tuple:
            parts = list(map(self._builder, value))
            return lambda copies, inputs: kind([build(copies, inputs) for build in parts])
        if isinstance(value, Distribution):
            named = {name: self._builder(part) for name, part in vars(value).items()}

            def distribution(copies: list[Tensor], inputs: list[Tensor]) -> Distribution:
                result = object.__new__(kind)
                vars(result).update({name: build(copies, inputs) for name, build in named.items()})
                return result

            return distribution
        if len(leaves := leaves_of(value)) == 1 and leaves[0] is value:
            return lambda copies, inputs: value
        parts = list(map(self._builder, leaves))
        form = refill(value, (x.detach() if isinstance(x, Tensor) else x for x in leaves))
        return lambda copies, inputs: refill(form, (build(copies, inputs) for build in parts))

    def _of_tensor(self, tensor: Tensor) -> Build:
        # An alias, so that a tensor which is also the function's state can be seen to be dropped.
        memory = storage_id(tensor)
        alias = tensor.detach()
        if memory in self._older:
            itself = (lambda: None) if is_view(tensor) else weakref.ref(tensor)
            return lambda *_: alias.detach() if (found := itself()) is None else found
        for number, given in enumerate(self._inputs):
            if (
                storage_id(given) == memory
                and given.data_ptr() <= alias.data_ptr() < given.data_ptr() + given.nbytes
            ):
                return _of_input(alias, given, number)
        is_shared = len(self._layouts[memory]) > 1
        if (place := self._places.setdefault(memory, len(self._copied))) == len(self._copied):
            whole = alias.new_empty(0, dtype=torch.uint8).set_(alias.untyped_storage())
            self._copied.append(whole if is_shared else alias)
        if not is_shared:
            return lambda copies, inputs: copies[place]
        offset, shape, strides = _layout(alias)
        return lambda copies, inputs: alias.new_empty(0).set_(
            copies[place].untyped_storage(), offset, shape, strides
        )


def _of_input(alias: Tensor, given: Tensor, number: int) -> Build:
    """`alias` views the graph's copy of an input, and the output views the caller's likewise."""
    offset, shape, strides = _layout(alias)
    offset -= given.storage_offset()
    form = alias.device, alias.dtype, given.stride()

    def build(copies: list[Tensor], inputs: list[Tensor]) -> Tensor:
        source = inputs[number]
        if (source.device, source.dtype, source.stride()) != form:
            return alias.clone()
        return source.as_strided(shape, strides, source.storage_offset() + offset)

    return build


def _layout(tensor: Tensor) -> tuple[Any, Any, Any]:
    return tensor.storage_offset(), tensor.shape, tensor.stride()
