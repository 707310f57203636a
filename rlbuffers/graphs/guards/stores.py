"""The assignments that a replay repeats: a module's `training`, and the call's own tensors.

Those may be in a nest, or in a distribution, as Stable-Baselines3's policies keep them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributions import Distribution

from rlbuffers.graphs.guards.checks import is_constant
from rlbuffers.graphs.guards.slots import MISSING, Slot
from rlbuffers.memory.containers import flatten, leaves_of, nodes_of

_HOLD_TENSORS = (Tensor, Distribution)


class Store(NamedTuple):
    variable: str
    read: Callable[[], Any]
    write: Callable[[Any], None]

    @classmethod
    def of(cls, slot: Slot) -> "Store":
        assert slot.write is not None
        return cls(slot.variable, slot.safe_read, slot.write)

    def put(self, value: Any) -> None:
        """Puts back what `read` gave. A slot that was empty keeps the new value."""
        if value is not MISSING:
            self.write(value)


def nodes_in(value: Any) -> list[Any]:
    """The value and its parts, but for other objects than tensors, nests and distributions."""
    nodes = []
    for node in nodes_of(value):
        if isinstance(node, Distribution):
            nodes += [node, *nodes_in(vars(node))]
        elif isinstance(node, Tensor) or [id(leaf) for leaf in leaves_of(node)] != [id(node)]:
            nodes.append(node)
    return nodes


def tensors_held(value: Any) -> list[Tensor]:
    return [node for node in nodes_in(value) if isinstance(node, Tensor)]


def form_of(value: Any) -> list[Any]:
    """Equal for two values that differ only within their tensors and distributions."""
    if isinstance(value, _HOLD_TENSORS):
        return [type(value)]
    leaves: list[Any] = []
    form: list[Any] = []
    flatten(value, leaves, form)
    for leaf in leaves:
        if isinstance(leaf, _HOLD_TENSORS):
            form.append(type(leaf))
        else:
            form.append(repr(leaf) if is_constant(leaf) else id(leaf))
    return form
