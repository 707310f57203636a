"""`Sums`: adds up a graph's losses on the device, so that a replay has nothing to hand out."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

Names = tuple[str, ...]


class Sums:
    """A NaN or an infinity stays in its sum until that is read."""

    def __init__(self, device: torch.device) -> None:
        # For each set of scalars that comes together: their sums, and last their count.
        self._sums: dict[Names, Tensor] = {}
        with torch.inference_mode(False):
            self._one = torch.ones((), device=device)

    @torch.no_grad()
    def add(self, scalars: Mapping[str, Tensor]) -> Names:
        """It never waits, and can be captured. It returns the names."""
        if not (names := tuple(scalars)):
            return names
        if names not in self._sums:
            self._sums[names] = self._one.new_zeros(len(names) + 1)
        self._sums[names].add_(torch.stack([*(x.reshape(()) for x in scalars.values()), self._one]))
        return names

    def take_means(self, added: Iterable[Names] | None = None) -> dict[str, float]:
        """Each scalar's mean since the last call. It waits for the GPU.

        It is quicker if it is told what `add` has returned since.
        """
        totals: dict[str, float] = defaultdict(float)
        counts: dict[str, float] = defaultdict(float)
        for names in self._sums if added is None else added:
            *values, count = self._sums[names].tolist()
            self._sums[names].zero_()
            for name, value in zip(names, values, strict=True):
                totals[name] += value
                counts[name] += count
        return {name: total / counts[name] for name, total in totals.items() if counts[name]}
