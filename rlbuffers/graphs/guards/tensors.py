"""Guards for the tensors that a graph reads: where their memory is, their hooks and gradients."""

import itertools
import operator
import weakref
from typing import Any

from torch import Tensor, nn

from rlbuffers.graphs.gradients import Leaf
from rlbuffers.graphs.guards.checks import Guard, Label
from rlbuffers.ops.torch_internals import hooks_of_tensor


def guards_of_tensors(tensors: list[Tensor], leaves: list[Leaf], where: str) -> list[Guard]:
    """`leaves` are as the call found them. One pass over each list is quicker than many guards."""
    references: list[Any] = list(map(weakref.ref, tensors))
    resizable: list[Any] = [weakref.ref(t) for t in tensors if not isinstance(t, nn.Parameter)]
    of_leaves: list[Any] = [leaf.tensor for leaf in leaves]
    learned: list[Any] = [
        reference
        for reference, leaf in zip(of_leaves, leaves, strict=True)
        if leaf.requires_grad or reference().requires_grad
    ]

    def memory() -> tuple[list[Any], list[Any]]:
        shapes = [tensor.shape for tensor in map(operator.call, resizable)]
        return list(map(Tensor.data_ptr, map(operator.call, references))), shapes

    def hooks() -> list[Any]:
        found = list(map(hooks_of_tensor, map(operator.call, learned)))
        if found.count((None, None)) == len(found):
            return []
        pairs = enumerate(itertools.chain.from_iterable(found))
        return [(place, *each.values()) for place, each in pairs if each]

    def modes() -> list[int]:
        return [t.requires_grad + 2 * (t.grad is None) for t in map(operator.call, of_leaves)]

    before = [leaf.requires_grad + 2 * (leaf.grad is None) for leaf in leaves]
    return [
        Guard.of(memory, Label("a tensor's .data", where)),
        Guard.of(hooks, Label("a parameter's hooks", where)),
        Guard(modes, before, True, Label("which tensors have gradients", where, is_mode=True)),
    ]
