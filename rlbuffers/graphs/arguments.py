"""The arguments of a captured call, and the tensors that a graph reads them from."""

import inspect
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlbuffers.graphs.guards.checks import is_constant
from rlbuffers.memory.containers import contents, flatten, leaves_of, nodes_of, refill, set_contents
from rlbuffers.memory.transfer import is_plain, packing_of, transfer
from rlbuffers.ops.torch_internals import foreach_copy, version_of

_SCALARS = frozenset({bool, int, float, str, type(None)})
_ARRAYS = (np.ndarray, np.float32, np.float16)  # np.float64 is a Python float too
_NUMBERS = frozenset("?bBhHiIlLqQefdFD")  # NumPy's codes of the types that torch has too


class Arguments:
    """`tensors` are the inputs. Calls with equal `key`s differ only in the inputs' values.

    Other `objects`, such as a config, are in the key by their identity, and get guards.
    """

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._nest = (args, kwargs)
        self._leaves: list[Any] = []
        self.tensors: list[Tensor] = []
        self.objects: list[Any] = []
        self.changed_containers: list[Any] = []
        self.are_plain = True
        self._has_arrays = False
        key: list[Any] = []
        if args or kwargs:
            flatten(self._nest, self._leaves, key)
        for i, leaf in enumerate(self._leaves):
            if type(leaf) in _SCALARS:
                key.append((type(leaf), leaf))
                continue
            if isinstance(leaf, _ARRAYS) and leaf.dtype.char in _NUMBERS:
                leaf = self._leaves[i] = _as_tensor(leaf)
                self._has_arrays = True
            if not isinstance(leaf, Tensor):
                key.append(self._key_of(leaf))
                continue
            self.tensors.append(leaf)
            if is_plain(leaf):
                key.append((leaf.dtype, leaf.shape, leaf.device))
            else:
                self.are_plain = False
        self.key = tuple(key)

    def by_name(self, function: Callable[..., Any]) -> dict[str, Any]:
        """The caller's values, under the names of the function's parameters."""
        args, kwargs = self._nest
        try:
            return inspect.signature(function, follow_wrapped=True).bind(*args, **kwargs).arguments
        except (TypeError, ValueError):
            return {f"number {i}": value for i, value in enumerate(args, 1)} | kwargs

    def name_of(self, part: Any, function: Callable[..., Any]) -> str:
        """The name of the argument that holds `part`, which may be an input that was an array."""
        parts = [part]
        if isinstance(part, Tensor):
            pairs = zip(leaves_of(self._nest), self._leaves, strict=True)
            parts += [given for given, leaf in pairs if leaf is part]
        for name, value in self.by_name(function).items():
            if set(map(id, parts)) & set(map(id, nodes_of(value))):
                return name
        return "an argument"

    def _key_of(self, leaf: Any) -> Any:
        if is_constant(leaf) or type(leaf) in (range, slice):
            return type(leaf), repr(leaf)
        self.objects.append(leaf)
        if isinstance(leaf, types.MethodType):  # each `agent.act` is a new object
            return _Same(leaf.__func__), _Same(leaf.__self__)
        return _Same(leaf)

    def call(self, function: Callable[..., Any], inputs: Sequence[Tensor]) -> Any:
        """The function gets copies of the containers. What it changes in those is
        then changed in the caller's."""
        following = iter(inputs)
        leaves = (next(following) if isinstance(leaf, Tensor) else leaf for leaf in self._leaves)
        args, kwargs = passed = refill(self._nest, leaves)
        pairs = list(zip(nodes_of(passed), nodes_of(self._nest), strict=True))
        before = [contents(copy) for copy, _ in pairs]
        result = function(*args, **kwargs)
        originals = {id(copy): original for copy, original in pairs}
        for (copy, original), old in zip(pairs, before, strict=True):
            if old is not None and _ids(new := contents(copy) or []) != _ids(old):
                self.changed_containers.append(original)
                set_contents(original, [(k, originals.get(id(part), part)) for k, part in new])
        return result

    def call_plainly(self, function: Callable[..., Any], device: torch.device) -> Any:
        """What the function writes to an argument reaches the caller's, wherever that is."""
        if not self._has_arrays and all(tensor.device == device for tensor in self.tensors):
            return function(*self._nest[0], **self._nest[1])
        grad_enabled = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(grad_enabled):  # to have versions
            inputs = transfer(self.tensors, device)
        moved = [pair for pair in zip(self.tensors, inputs, strict=True) if pair[0] is not pair[1]]
        versions = [version_of(copy) for _, copy in moved]
        result = self.call(function, inputs)
        for (original, copy), version in zip(moved, versions, strict=True):
            if version_of(copy) != version:
                original.detach().copy_(copy)
        return result


class _Same:
    """Equal only for one and the same object, whatever that object's own `==` says."""

    def __init__(self, value: Any) -> None:
        self._id = id(value)
        self.get = weakref.ref(value) if type(value).__weakrefoffset__ else lambda: value

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.get() is self.get() is not None


class Inputs:
    """Copies of a call's inputs on `device`, which later calls of the same form can overwrite."""

    def __init__(self, sources: list[Tensor], device: torch.device) -> None:
        self._device = device
        self._sent = [i for i, t in enumerate(sources) if t.is_cpu and device.type == "cuda"]
        self._copied = [i for i in range(len(sources)) if i not in self._sent]
        copies = {i: sources[i].to(device, copy=True) for i in self._copied}
        self._targets = list(copies.values())
        if self._sent:
            sent = [sources[i] for i in self._sent]
            self._packing = packing_of(sent)
            self._block = self._packing.send(sent, device)
            copies.update(zip(self._sent, self._packing.views(self._block), strict=True))
        self.tensors = [copies[i] for i in range(len(sources))]

    def give_way(self, sources: list[Tensor]) -> None:
        """Turns each copy that the function has kept into the caller's tensor, after the call."""
        for i in self._copied:
            if sources[i].device == self._device:
                self.tensors[i].data = sources[i]

    def load(self, sources: list[Tensor]) -> None:
        if self._sent:
            self._packing.send([sources[i] for i in self._sent], self._device, self._block)
        if self._copied:
            foreach_copy(self._targets, [sources[i] for i in self._copied])


def _ids(items: list[tuple[Any, Any]]) -> list[tuple[Any, int]]:
    return [(name, id(part)) for name, part in items]


def _as_tensor(array: np.ndarray | np.floating) -> Tensor:
    if isinstance(array, np.floating):
        return torch.tensor(float(array), dtype=torch.float32, device="cpu")
    usable = array.flags.writeable and array.flags.aligned and array.dtype.isnative
    if not usable or min(array.strides, default=0) < 0:
        array = np.array(array, array.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(array)
