"""`CpuGraph`: what a CUDA graph is to a GPU, for the CPU.

A small network spends most of an update in Python, autograd and the optimiser's bookkeeping. A
`CpuGraph` traces the operators beneath all that during one real call, and replays them on the same
tensors. Views then cost nothing, since they exist already.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlbuffers.graphs.trace import Signature, Trace, aten, tensors_in
from rlbuffers.memory.containers import leaves_of, refill
from rlbuffers.ops.torch_internals import below_autograd, schema_of, set_grad_enabled, unwrapped


class CpuGraph(Trace):
    def __init__(
        self, device: torch.device, inputs: list[tuple[Tensor, Tensor]], earlier: Signature | None
    ) -> None:
        super().__init__(device, inputs, earlier)
        self._nodes: list[Callable[[], Any]] = []
        self._grad_enabled = False

    def replay(self) -> None:
        self._run(self._nodes)

    def _run(self, nodes: list[Callable[[], Any]]) -> None:
        # Autocast has chosen the traced types already.
        with torch.no_grad(), below_autograd(), _without_autocast():
            for node in nodes:
                node()

    def add_call(self, call: Callable[[], Any]) -> None:
        """Has each replay make this call, in place of operators that were not traced."""
        self._nodes.append(call)

    def _add_operator(self, op: Any, args: Any, kwargs: Any, result: Any, fresh: list[int]) -> None:
        if not all(part is None or isinstance(part, Tensor) for part in leaves_of(result)):
            return self.refuse("calls {}, which only a GPU's graph can hold.", op, only_on_cpu=True)
        # Aliases keep their shapes if an operator such as `t_` later changes the originals.
        nest = (args, kwargs, result)
        aliases = (part.detach() if isinstance(part, Tensor) else part for part in leaves_of(nest))
        args, kwargs, result = refill(nest, aliases)
        if op is aten.lift_fresh.default:  # torch.tensor(...), which may be changed in place next
            return self._nodes.append(functools.partial(result.copy_, result.clone()))
        only_allocates = op.name().startswith(("aten::empty", "aten::new_empty"))
        if only_allocates or torch.Tag.inplace_view in op.tags:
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
            outputs = tensors_in(leaves_of(result))
            self._nodes.append(functools.partial(_copy_results, call, outputs, fresh))


def _without_autocast() -> contextlib.AbstractContextManager[Any]:
    enabled = torch.is_autocast_enabled("cpu")
    return torch.autocast("cpu", enabled=False) if enabled else contextlib.nullcontext()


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
    results = [result] if isinstance(result, Tensor) else tensors_in(leaves_of(result))
    for i in fresh:
        outputs[i].copy_(results[i])
