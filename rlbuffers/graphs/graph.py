"""`Graph`: one replay, with all that the function's Python would have done around its operators."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.distributions import Distribution

from rlbuffers.graphs.arguments import Inputs
from rlbuffers.graphs.gradients import Gradients
from rlbuffers.graphs.guards.checks import is_constant
from rlbuffers.graphs.guards.stores import Store
from rlbuffers.memory.containers import leaves_of, refill
from rlbuffers.ops.torch_internals import copies_of

Build = Callable[[Iterator[Tensor]], Any]


class Graph:
    """Made just after the recorded call. `launch` runs that call's operators again.

    Results and stored tensors are handed out as copies, since the next replay writes the same
    memory. `repeats` says that the latest replay has left everything as the next one needs it.
    """

    def __init__(
        self,
        launch: Callable[[], None],
        inputs: Inputs,
        result: Any,
        gradients: Gradients,
        stores: list[Store],
    ) -> None:
        self._launch, self._inputs, self.gradients, self._stores = launch, inputs, gradients, stores
        self._outputs: list[Tensor] = []
        self._build = _builder([result, *(store.read() for store in stores)], self._outputs)
        types = {tensor.dtype for tensor in self._outputs}
        self._copies_at_once = len(self._outputs) > 1 and all(t.is_floating_point for t in types)
        self._settles = gradients.settles and not stores and not inputs.tensors
        self.repeats = False

    def replay(self, tensors: list[Tensor]) -> Any:
        self._inputs.load(tensors)
        self.gradients.prepare()
        self._launch()
        self.repeats = self._settles
        return self.finish()

    def repeat(self) -> Any:
        self._launch()
        return self._copied()[0]

    def finish(self) -> Any:
        """What follows the operators, which on the CPU have also run in the recorded call."""
        self.gradients.apply()
        result, *stored = self._copied()
        for store, value in zip(self._stores, stored, strict=False):
            store.write(value)
        return result

    def _copied(self) -> list[Any]:
        copies = (
            copies_of(self._outputs) if self._copies_at_once else map(Tensor.clone, self._outputs)
        )
        return self._build(iter(copies))


def _builder(value: Any, tensors: list[Tensor]) -> Build:
    """A function that makes a value like this one from new tensors. Its own are added to `tensors`,
    as aliases, so that one which is also the function's state can be seen to be dropped."""
    if isinstance(value, Tensor):
        tensors.append(value.detach())
        return next
    if value is None or is_constant(value):
        return lambda copies: value
    kind = type(value)
    if kind is list or kind is tuple:
        parts = [_builder(part, tensors) for part in value]
        return lambda copies: kind([build(copies) for build in parts])
    if isinstance(value, Distribution):
        named = {name: _builder(part, tensors) for name, part in vars(value).items()}

        def distribution(copies: Iterator[Tensor]) -> Distribution:
            result = object.__new__(kind)
            vars(result).update({name: build(copies) for name, build in named.items()})
            return result

        return distribution
    if len(leaves := leaves_of(value)) == 1 and leaves[0] is value:
        return lambda copies: value
    parts, form = [_builder(leaf, tensors) for leaf in leaves], refill(value, map(_alias, leaves))
    return lambda copies: refill(form, (build(copies) for build in parts))


def _alias(leaf: Any) -> Any:
    return leaf.detach() if isinstance(leaf, Tensor) else leaf
