"""`Settings`: the checked arguments of a buffer, apart from where it lives and its seed."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch

from rlbuffers.checks import real_number, stacklevel_of_user, whole_number
from rlbuffers.replay.hindsight import STRATEGIES, Hindsight, goal_leaf
from rlbuffers.replay.layout.index import MAX_ROWS
from rlbuffers.replay.layout.schema import Schema
from rlbuffers.replay.layout.spec import (
    BY_EPISODE,
    GIVEN,
    NO_RELABEL,
    PRIORITY,
    UNIFORM,
    Draw,
    Spec,
)
from rlbuffers.replay.samplers import (
    AnySampler,
    ByEpisode,
    Sampler,
    checked_sampler,
    normalizes_batch,
    picks,
)


@dataclass
class Settings:
    """Only `n_step` and `gamma` change once a buffer is built."""

    schema: Schema
    capacity: int
    num_envs: int | None
    n_step: int = 1
    gamma: float = 0.99
    autoreset: str | None = None
    sampler: AnySampler | None = None
    relabel: Hindsight | None = None
    missing_final: str = "raise"
    on_bad_step: str = "raise"
    agents: Any = None  # their names, as a tuple once they are checked
    own_sampler: str | None = None  # the name of its class, which is all that a snapshot keeps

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
        if picks(checked_sampler(sampler)):
            self.own_sampler = type(sampler).__name__
        if self.agents is not None:
            self.agents = self._checked_agents(self.agents)
        if not isinstance(relabel, Hindsight | None):
            raise ValueError(f"relabel must be None or a Hindsight, but is {relabel!r}.")
        self.n_step, self.gamma = self.checked_n_step(self.n_step), self.checked_gamma(self.gamma)

    def _checked_agents(self, agents: Any) -> tuple[str | int, ...]:
        names = tuple(agents) if isinstance(agents, list | tuple | range) else ()
        if not names or not all(isinstance(name, str | int) for name in names):
            raise ValueError(f"agents must be a list of strings or integers, but is {agents!r}.")
        if len(set(names)) < len(names):
            raise ValueError(f"agents must differ, but they are {list(names)}.")
        if self.num_envs is not None or self.autoreset is not None:
            raise ValueError("agents is for one environment, without num_envs or autoreset.")
        if self.schema.discount is None or self.schema.discount.shape != (len(names),):
            raise ValueError(f"agents needs a reward and a discount of shape ({len(names)},).")
        return names

    @property
    def priorities(self) -> Sampler | None:
        """The sampler, if it keeps priorities."""
        return self.sampler if isinstance(self.sampler, Sampler) else None

    @property
    def by_episode(self) -> bool:
        return isinstance(self.sampler, ByEpisode) and not self.own_sampler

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
            stacklevel=stacklevel_of_user(),
        )

    def spec(self, device: torch.device) -> Spec:
        prioritized = self.priorities is not None
        source = BY_EPISODE if self.by_episode else PRIORITY if prioritized else UNIFORM
        source = GIVEN if self.own_sampler else source
        draw = Draw(source, STRATEGIES[self.relabel.strategy] if self.relabel else NO_RELABEL)
        goal = goal_leaf(self.schema) if self.relabel else None
        return Spec(
            self.schema,
            self.envs,
            self.ring_rows,
            device,
            draw,
            goal,
            prioritized=prioritized,
            normalize_batch=normalizes_batch(self.sampler),
        )
