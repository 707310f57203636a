"""`CpuGraph`: what a CUDA graph is to a GPU, for the CPU.

A small network spends most of an update in Python, autograd and the optimiser's bookkeeping. A
`CpuGraph` traces the operators beneath all that during one real call, and replays them on the same
tensors. Views then cost nothing, since they exist already.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from rlbuffers.graphs.compiling.recording import Recording
from rlbuffers.graphs.nodes import (
    Node,
    aliased,
    backend_flags,
    node_of,
    run_nodes,
    touches_no_values,
)
from rlbuffers.graphs.trace import Signature, Trace, aten
from rlbuffers.memory.containers import leaves_of
from rlbuffers.ops.torch_internals import set_grad_enabled

# Backward passes call these often. Their usual nodes would allocate, fill and then copy.
_FILLS = {aten.new_zeros.default: 0, aten.zeros_like.default: 0, aten.ones_like.default: 1}


class CpuGraph(Trace):
    """It also hands all that it sees to `recording`, if one is set."""

    def __init__(
        self, device: torch.device, inputs: list[tuple[Tensor, Tensor]], earlier: Signature | None
    ) -> None:
        super().__init__(device, inputs, earlier)
        self.recording: Recording | None = None
        self._nodes: list[Node] = []
        self._grad_enabled = False
        self._flags = backend_flags()

    def replay(self) -> None:
        run_nodes(self._nodes, self.device)

    def add_call(self, call: Node, reads: list[Tensor]) -> None:
        """Has each replay make this call, in place of operators that were not traced."""
        self._nodes.append(call)
        if self.recording is not None:
            self.recording.add_call(call, reads)

    def _add_view(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        if self.recording is not None:
            self.recording.add_operator(op, args, kwargs, result)

    def _add_operator(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        if backend_flags() != self._flags:
            return self.refuse(
                "changes a flag of torch.backends. Set it outside.", only_on_cpu=True
            )
        gives_tensors = all(part is None or isinstance(part, Tensor) for part in leaves_of(result))
        if not gives_tensors and op.namespace != "c10d":
            return self.refuse("calls {}, which only a GPU's graph can hold.", op, only_on_cpu=True)
        if self.recording is not None:
            self.recording.add_operator(op, args, kwargs, result)
        args, kwargs, result = aliased((args, kwargs, result))
        if op is aten.lift_fresh.default:  # torch.tensor(...), which may be changed in place next
            return self._nodes.append(functools.partial(result.copy_, result.clone()))
        if op in _FILLS and result.layout == torch.strided:
            return self._nodes.append(functools.partial(result.fill_, _FILLS[op]))
        if touches_no_values(op):
            return
        # Grad mode is replayed too, since an LSTM saves more for its backward pass when it is on.
        if self._grad_enabled != torch.is_grad_enabled():
            self._grad_enabled = torch.is_grad_enabled()
            self._nodes.append(functools.partial(set_grad_enabled, self._grad_enabled))
        self._nodes.append(node_of(op, args, kwargs, result))
