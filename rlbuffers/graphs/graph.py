"""`Graph`: one replay, with all that the function's Python would have done around its operators."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from rlbuffers.graphs.arguments import Inputs
from rlbuffers.graphs.gradients import Gradients
from rlbuffers.graphs.guards.stores import Store
from rlbuffers.graphs.outputs import Outputs


class Graph:
    """`launch` runs the captured call's operators again. Its `outputs` are the result, and then
    the value of each store.

    `repeats` says that the latest replay has left everything as the next one needs it.
    """

    def __init__(
        self,
        launch: Callable[[], None],
        inputs: Inputs,
        outputs: Outputs,
        gradients: Gradients,
        stores: list[Store],
    ) -> None:
        self.launch = launch
        self._inputs = inputs
        self._outputs = outputs
        self.gradients = gradients
        self._stores = stores
        self._settles = gradients.settles and not stores and not inputs.tensors
        self.repeats = False

    def replay(self, tensors: list[Tensor]) -> Any:
        self._inputs.load(tensors)
        were_in_place = self.gradients.prepare()
        self.launch()
        self.repeats = self._settles and were_in_place
        return self.finish(tensors)

    def repeat(self) -> Any:
        self.launch()
        return self._outputs.hand_out([])[0]

    def finish(self, tensors: list[Tensor]) -> Any:
        """What follows the operators, which on the CPU have also run in the captured call."""
        self.gradients.apply()
        result, *stored = self._outputs.hand_out(tensors)
        for store, value in zip(self._stores, stored, strict=False):
            store.write(value)
        return result
