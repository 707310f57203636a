"""Nodes: calls that run a traced operator again, on the very tensors that it had."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from rlbuffers.graphs.trace import aten, tensors_in
from rlbuffers.memory.containers import leaves_of, refill
from rlbuffers.ops.torch_internals import (
    below_autograd,
    cudnn_benchmark,
    cudnn_deterministic,
    cudnn_enabled,
    fp32_precision,
    schema_of,
    storage_id,
    unwrapped,
)

Node = Callable[[], Any]


def aliased(nest: Any) -> Any:
    """Aliases keep their shapes if an operator such as `t_` later changes the originals."""
    return refill(nest, (x.detach() if isinstance(x, Tensor) else x for x in leaves_of(nest)))


def touches_no_values(op: Any) -> bool:
    """Whether the operator only allocates, or changes a view in place."""
    only_allocates = op.name().startswith(("aten::empty", "aten::new_empty"))
    return only_allocates or torch.Tag.inplace_view in op.tags or op is aten.record_stream.default


def fresh_places(inputs: list[Tensor], outputs: list[Tensor]) -> list[int]:
    """The places of the outputs that are no views of an input."""
    shared = set(map(storage_id, inputs))
    return [i for i, tensor in enumerate(outputs) if storage_id(tensor) not in shared]


def node_of(op: Any, args: Any, kwargs: Any, result: Any) -> Node:
    """The node writes the operator's new results into `result`."""
    call = functools.partial(unwrapped(op), *args, **kwargs)
    if op.namespace == "c10d":
        return functools.partial(_waited_for, call)
    outputs = tensors_in(leaves_of(result))
    if not (fresh := fresh_places(tensors_in(leaves_of((args, kwargs))), outputs)):
        return call
    if isinstance(result, Tensor) and (out_variant := _out_variant(op)):
        out_op, out_name = out_variant
        return functools.partial(out_op, *args, **kwargs, **{out_name: result})
    return functools.partial(_copy_results, call, outputs, fresh)


def run_nodes(nodes: Iterable[Node], device: torch.device) -> None:
    # Autocast has chosen the traced types already.
    with torch.no_grad(), below_autograd(), without_autocast(device):
        for node in nodes:
            node()


def backend_flags() -> list[Any]:
    """Nodes run under the flags that hold outside their call, whatever it has set within."""
    kinds = itertools.product(("cuda", "mkldnn"), ("matmul", "conv", "rnn"))
    precisions = list(itertools.starmap(fp32_precision, kinds))
    cudnn = cudnn_enabled(), cudnn_deterministic(), cudnn_benchmark()
    return [*precisions, *cudnn, torch.are_deterministic_algorithms_enabled()]


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    enabled = torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if enabled else contextlib.nullcontext()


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


def _waited_for(collective: Node) -> None:
    """The caller's own `wait()` is no operator, so no trace has it."""
    for part in leaves_of(collective()):
        if isinstance(part, torch.ScriptObject) and (work := torch.distributed.Work.unbox(part)):
            work.wait()


def _copy_results(call: Node, outputs: list[Tensor], fresh: list[int]) -> None:
    result = call()
    results = [result] if isinstance(result, Tensor) else tensors_in(leaves_of(result))
    for i in fresh:
        outputs[i].copy_(results[i])
