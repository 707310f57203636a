"""`Graph`: one replay, with all that the function's Python would have done around its operators."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from rlbuffers.graphs.arguments import Inputs
from rlbuffers.graphs.gradients import Gradients
from rlbuffers.graphs.guards.stores import Store, map_tensors
from rlbuffers.memory.containers import leaves_of, refill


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
        self._launch, self._inputs, self.gradients = launch, inputs, gradients
        # Aliases, so that a result which is also the function's state can be seen to be dropped.
        self._result = map_tensors(Tensor.detach, result)
        self._result_leaves = leaves_of(self._result)
        self._stores = stores
        self._stored = [map_tensors(Tensor.detach, store.read()) for store in stores]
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
        return self._own_result()

    def finish(self) -> Any:
        """What follows the operators, which on the CPU have also run in the recorded call."""
        self.gradients.apply()
        for store, value in zip(self._stores, self._stored, strict=False):
            store.write(map_tensors(Tensor.clone, value))
        return self._own_result()

    def _own_result(self) -> Any:
        if self._result is None:
            return None
        copies = [leaf.clone() if type(leaf) is Tensor else leaf for leaf in self._result_leaves]
        return refill(self._result, iter(copies))
