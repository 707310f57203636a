"""Notices the first observation that is not finite, which a loss would show only much later."""

import warnings
from typing import Any

import numpy as np
from gymnasium import Space

from rlbuffers.envs.spaces import fields_of
from rlbuffers.memory.nest import leaf_values, named_fields


class FiniteCheck:
    def __init__(self, observation_space: Space) -> None:
        self._nest = fields_of(observation_space, "obs")
        leaves = enumerate(named_fields(self._nest, "obs"))
        self._floats = {i: name for i, (name, field) in leaves if field.dtype.is_floating_point}
        self.first_fault: str | None = None

    def check(self, observations: list[tuple[int | None, Any]], env_steps: int) -> None:
        """Each is one environment's, with its number, or a batch of all, with None."""
        if self.first_fault or not self._floats:
            return
        for env, obs in observations:
            values = leaf_values(self._nest, obs, "obs")
            for i, name in self._floats.items():
                if not (finite := np.isfinite(values[i])).all():
                    place = np.unravel_index(finite.argmin(), finite.shape)
                    self.first_fault = (
                        f"At step {env_steps:,}, environment {place[0] if env is None else env} "
                        f"gave {np.asarray(values[i])[place]} in {name}."
                    )
                    return warnings.warn(self.first_fault, RuntimeWarning, stacklevel=1)
