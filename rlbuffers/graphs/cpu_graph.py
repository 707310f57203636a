"""`CpuGraph`: what a CUDA graph is to a GPU, for the CPU.

A small network spends most of an update in Python, autograd and the optimiser's bookkeeping. A
`CpuGraph` records the operators beneath all that during one real call, and replays them on the same
tensors. Views then cost nothing, since they exist already.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rlbuffers.ops.torch_internals import (
    TorchDispatchMode,
    below_autograd,
    is_zero_tensor,
    pytree,
    schema_of,
    set_grad_enabled,
    storage_id,
    unwrapped,
)

T = TypeVar("T")

_aten = torch.ops.aten
# These read a tensor without an operator, so a graph would miss whatever came of it.
_RAW_READS = (Tensor.numpy, Tensor.__array__, Tensor.tolist, Tensor.data_ptr, Tensor.__dlpack__)


class CpuGraph(TorchDispatchMode):
    """`usable` is false if the recorded call let a tensor's values reach Python or a shape.

    Not every way to do so can be seen. So a graph is trusted only if it `repeats` an earlier one.
    """

    def __init__(self) -> None:
        super().__init__()
        self.usable = True
        self._nodes: list[Callable[[], Any]] = []
        self._grad_enabled = False
        # Every operator's tensors. None is freed, so a storage's id stands for that storage alone.
        self._keep_alive: list[tuple[Any, Any]] = []
        # The storages that the call allocated, numbered so that two recordings can be compared.
        self._allocations: dict[int, int] = {}
        self._signature: list[Any] = []

    def record(self, function: Callable[[], T]) -> T:
        with _DetectRawReads(self), self:
            return function()

    def repeats(self, earlier: "CpuGraph") -> bool:
        """Whether both ran the same operators, with the same constants, on the same state."""
        return self._signature == earlier._signature  # noqa: SLF001

    def replay(self) -> None:
        with torch.no_grad(), below_autograd():
            for node in self._nodes:
                node()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if self.usable and op.namespace != "profiler":
            self.usable = _can_replay(op, args, kwargs, result)
            if self.usable:
                self._add_node(op, args, kwargs or {}, result)
        return result

    def _add_node(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        # Aliases keep their shapes if an operator such as `t_` later changes the originals.
        args, kwargs, result = pytree.tree_map_only(Tensor, Tensor.detach, (args, kwargs, result))
        self._keep_alive.append(((args, kwargs), result))
        if op is _aten.lift_fresh.default:  # torch.tensor(...), which may be changed in place next
            self._allocations[storage_id(result)] = len(self._allocations)
            self._signature.append(result.tolist())
            self._nodes.append(functools.partial(result.copy_, result.clone()))
            return
        input_storages = {storage_id(tensor) for tensor in _tensors((args, kwargs))}
        outputs = _tensors(result)
        fresh = [i for i, tensor in enumerate(outputs) if storage_id(tensor) not in input_storages]
        self._signature.append((op, pytree.tree_map_only(Tensor, self._describe, (args, kwargs))))
        self._allocations |= {storage_id(outputs[i]): len(self._allocations) + i for i in fresh}
        only_views = outputs and not fresh and not schema_of(op).is_mutable
        only_allocates = op.name().startswith(("aten::empty", "aten::new_empty"))
        if only_views or only_allocates or torch.Tag.inplace_view in op.tags:
            return
        # Grad mode is replayed too, since an LSTM saves more for its backward pass when it is on.
        if self._grad_enabled != torch.is_grad_enabled():
            self._grad_enabled = torch.is_grad_enabled()
            self._nodes.append(functools.partial(set_grad_enabled, self._grad_enabled))
        call = functools.partial(unwrapped(op), *args, **kwargs)
        if not fresh:
            self._nodes.append(call)
        elif isinstance(result, Tensor) and (out_variant := _out_variant(op)):
            out_op, out_name = out_variant
            self._nodes.append(functools.partial(out_op, *args, **kwargs, **{out_name: result}))
        else:
            self._nodes.append(functools.partial(_copy_results, call, outputs, fresh))

    def _describe(self, tensor: Tensor) -> tuple[Any, ...]:
        """What must match between recordings: which memory the tensor views, and how."""
        memory = self._allocations.get(storage_id(tensor), storage_id(tensor))
        return memory, tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


class _DetectRawReads(TorchFunctionMode):
    def __init__(self, graph: CpuGraph) -> None:
        self._graph = graph

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _RAW_READS:
            self._graph.usable = False
        return func(*args, **(kwargs or {}))


def _can_replay(op: Any, args: Any, kwargs: Any, result: Any) -> bool:
    if not all(part is None or isinstance(part, Tensor) for part in pytree.tree_leaves(result)):
        return False  # a number for Python, or the handle of a collective
    if op is _aten.index.Tensor:  # only a mask makes its shape depend on values
        if any(index.dtype in (torch.bool, torch.uint8) for index in _tensors(args[1])):
            return False
    elif torch.Tag.dynamic_output_shape in op.tags:
        return False
    return all(
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.is_cpu
        and tensor.layout == torch.strided
        and not is_zero_tensor(tensor)
        for tensor in _tensors((args, kwargs, result))
    )


@functools.cache
def _out_variant(op: Any) -> tuple[Any, str] | None:
    """The `out=` overload of `op` and the name of that argument, if there is one to use."""
    wanted = [(argument.name, argument.type) for argument in schema_of(op).arguments]
    if any(name == "reduction" for name, _ in wanted):
        return None  # a loss resizes its `out`, to hold the unreduced values
    for name in op.overloadpacket.overloads():
        other = getattr(op.overloadpacket, name)
        arguments = schema_of(other).arguments
        if [(a.name, a.type) for a in arguments[:-1]] == wanted and arguments[-1].is_out:
            return unwrapped(other), arguments[-1].name
    return None


def _copy_results(call: Callable[[], Any], outputs: list[Tensor], fresh: list[int]) -> None:
    result = call()
    results = [result] if isinstance(result, Tensor) else _tensors(result)
    for i in fresh:
        outputs[i].copy_(results[i])


def _tensors(nest: Any) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(nest) if isinstance(leaf, Tensor)]
