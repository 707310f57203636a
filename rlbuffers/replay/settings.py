"""`Settings`: the checked arguments of a buffer, apart from where it lives and its seed."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch

from rlbuffers.checks import real_number, whole_number
from rlbuffers.replay.hindsight import STRATEGIES, Hindsight, goal_leaf
from rlbuffers.replay.layout.draw import NO_RELABEL, PRIORITY, UNIFORM, Draw
from rlbuffers.replay.layout.index import MAX_ROWS
from rlbuffers.replay.layout.schema import Schema
from rlbuffers.replay.layout.spec import Spec
from rlbuffers.replay.samplers import Sampler, normalizes_batch


@dataclass
class Settings:
    """Only `n_step` and `gamma` change once a buffer is built."""

    schema: Schema
    capacity: int
    num_envs: int | None
    n_step: int
    gamma: float
    autoreset: str | None
    sampler: Sampler | None
    relabel: Hindsight | None
    missing_final: str = "raise"
    on_bad_step: str = "raise"

    def __post_init__(self) -> None:
        self.capacity = whole_number(self.capacity, "capacity", 1)
        if self.num_envs is not None:
            self.num_envs = whole_number(self.num_envs, "num_envs", 1)
        if self.ring_rows < (least := self.schema.stack + 1):
            raise ValueError(
                f"capacity is {self.capacity}, but one transition takes {least} rows, so "
                f"{self.envs} environments need at least {self.envs * least}. Each has a ring "
                f"of {self.ring_rows} rows now."
            )
        autoreset, sampler, relabel = self.autoreset, self.sampler, self.relabel
        if autoreset not in (None, "next_step", "same_step"):
            raise ValueError(f'autoreset must be None, "next_step" or "same_step": {autoreset!r}.')
        for name in ("missing_final", "on_bad_step"):
            if getattr(self, name) not in ("raise", "drop"):
                raise ValueError(f'{name} must be "raise" or "drop": {getattr(self, name)!r}.')
        if self.missing_final == "drop" and autoreset != "same_step":
            raise ValueError(
                f'missing_final="drop" is for autoreset="same_step". With {autoreset!r}, next_obs '
                f"is the final observation."
            )
        if not isinstance(sampler, Sampler | None):
            raise ValueError(f"sampler must be None, Prioritized() or LossAdjusted(): {sampler!r}.")
        if not isinstance(relabel, Hindsight | None):
            raise ValueError(f"relabel must be None or a Hindsight, but is {relabel!r}.")
        self.n_step, self.gamma = self.checked_n_step(self.n_step), self.checked_gamma(self.gamma)

    @property
    def envs(self) -> int:
        return self.num_envs or 1

    @property
    def ring_rows(self) -> int:
        return self.capacity // self.envs

    def checked_n_step(self, value: Any) -> int:
        n_step = whole_number(value, "n_step", 1)
        if self.relabel and n_step > 1:
            raise ValueError(f"Hindsight works out one reward, so it needs n_step=1, not {n_step}.")
        return min(n_step, MAX_ROWS)

    def checked_gamma(self, value: Any) -> float:
        return real_number(value, "gamma", 0, 1)

    def warn_of_short_rings(self) -> None:
        """Thousands of environments can leave each only a few rows of a large capacity."""
        if self.envs > 1 and self.n_step + self.schema.stack > self.ring_rows:
            self._warn_of_short_rings(f"returns of n_step={self.n_step}", self.n_step)

    def warn_of_long_episodes(self, steps: int | None) -> None:
        if self.relabel and steps and steps + self.schema.stack > self.ring_rows:
            self._warn_of_short_rings(f"Hindsight to see an episode of {steps:,} steps", steps)

    def _warn_of_short_rings(self, purpose: str, steps: int) -> None:
        warnings.warn(
            f"A capacity of {self.capacity:,} leaves each of {self.envs:,} environments a ring of "
            f"{self.ring_rows:,} rows, which is too short for {purpose}. That takes a capacity of "
            f"{self.envs * (steps + self.schema.stack):,}.",
            RuntimeWarning,
            stacklevel=4,
        )

    def spec(self, device: torch.device, writer: str = "host") -> Spec:
        if writer not in ("host", "device"):
            raise ValueError(f'writer must be "host" or "device", not {writer!r}.')
        if writer == "device" and (packed := self.schema.packed):
            raise ValueError(
                f"{packed[0].name} has compress=True, and frames are packed on the host. Use "
                f'writer="host", or leave compress out.'
            )
        source = PRIORITY if self.sampler else UNIFORM
        draw = Draw(source, STRATEGIES[self.relabel.strategy] if self.relabel else NO_RELABEL)
        goal = goal_leaf(self.schema) if self.relabel else None
        by_batch = normalizes_batch(self.sampler)
        return Spec(self.schema, self.envs, self.ring_rows, device, draw, goal, by_batch, writer)
