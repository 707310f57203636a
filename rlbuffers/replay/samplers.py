"""The samplers. The prioritised ones are one formula: max((|error| + eps) ** alpha, floor)."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

from torch import Tensor

from rlbuffers.checks import real_number
from rlbuffers.signals import deferred_signals


class OwnSampler(Protocol):
    def pick(self, buffer: Any, count: int) -> tuple[Tensor, Tensor | None]:
        """`count` keys, and their weights or None, on `buffer.device`."""


@dataclass(frozen=True)
class ByEpisode:
    """Draws an episode uniformly, and then one of its steps, or of its full windows.

    Open and partly evicted episodes count too.
    """


class Sampler:
    """Keeps a priority for each transition, and draws in proportion to it.

    A subclass that defines `pick` draws in its own way, and can read the priorities.
    """

    def __init__(self, alpha: float, beta: float, eps: float, floor: float) -> None:
        # Pickles hold these names, so they must stay.
        self._alpha = real_number(alpha, "alpha", 0)
        self._beta = real_number(beta, "beta", 0)
        self._eps = real_number(eps, "eps", 0)
        self._floor = floor
        self._watchers: list[weakref.WeakMethod[Callable[[float], None]]] = []

    @property
    def alpha(self) -> float:
        """Fixed, since the stored priorities were worked out with it."""
        return self._alpha

    def _arguments(self) -> dict[str, Any]:
        return {"alpha": self._alpha}

    def __setattr__(self, name: str, value: Any) -> None:
        if not (name.startswith("_") or hasattr(type(self), name) or picks(self)):
            raise AttributeError(f"{type(self).__name__} has no setting {name!r}.")
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_watchers": []}

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self._arguments().items())
        return f"{type(self).__name__}({arguments})"


class Prioritized(Sampler):
    """Prioritised experience replay (Schaul et al. 2016).

    The priority is `(|error| + eps) ** alpha`, at least 1e-12. A batch's `weight` is
    `(lowest priority / this priority) ** beta`. `normalize` says whether that is the lowest in
    the "buffer", or in the "batch", whose largest weight is then 1.
    """

    _normalize = "buffer"  # for pickles from before this setting

    def __init__(
        self,
        alpha: float = 0.6,
        beta: float = 0.4,
        eps: float = 1e-6,
        *,
        normalize: Literal["buffer", "batch"] = "buffer",
    ) -> None:
        super().__init__(alpha, beta, eps, floor=1e-12)
        if normalize not in ("buffer", "batch"):
            raise ValueError(f'normalize must be "buffer" or "batch", but is {normalize!r}.')
        self._normalize = normalize

    @property
    def normalize(self) -> str:
        """Fixed, since a captured graph could not follow a change."""
        return self._normalize

    @property
    def eps(self) -> float:
        return self._eps

    @property
    def beta(self) -> float:
        """Can be set at any time, and reaches captured graphs."""
        return self._beta

    @beta.setter
    def beta(self, value: float) -> None:
        beta = real_number(value, "beta", 0)
        with deferred_signals():
            for watcher in self._watchers:
                if tell := watcher():
                    tell(beta)
            self._beta = beta

    def _arguments(self) -> dict[str, Any]:
        arguments = {"alpha": self._alpha, "beta": self._beta, "eps": self._eps}
        # The default is left out, since a snapshot of format 1 has no place for it.
        return arguments | ({"normalize": self._normalize} if normalizes_batch(self) else {})


class LossAdjusted(Sampler):
    """Loss-adjusted prioritised replay, LAP (Fujimoto et al. 2020), meant for a Huber loss.

    The priority is `max(|error|, min_priority) ** alpha`, and every weight is 1. The loss must turn
    linear at `min_priority`. The authors use 1 for control, and 0.01 for Atari's clipped rewards.
    """

    _min_priority = 1.0  # for pickles from before this setting

    def __init__(self, alpha: float = 0.4, *, min_priority: float = 1.0) -> None:
        self._min_priority = real_number(min_priority, "min_priority", 1e-12, 1)
        floor = max(self._min_priority ** real_number(alpha, "alpha", 0), 1e-12)
        super().__init__(alpha, beta=0.0, eps=0.0, floor=floor)

    @property
    def min_priority(self) -> float:
        return self._min_priority

    def _arguments(self) -> dict[str, Any]:
        # The default is left out, since a snapshot of format 1 has no place for it.
        own = {"min_priority": self._min_priority} if has_min_priority(self) else {}
        return {"alpha": self._alpha, **own}


AnySampler: TypeAlias = Sampler | ByEpisode | OwnSampler


def picks(sampler: Any) -> bool:
    return hasattr(sampler, "pick")


def keeps_priorities(sampler: Any) -> bool:
    return isinstance(sampler, Sampler)


def checked_sampler(sampler: Any) -> Any:
    is_ours = isinstance(sampler, Sampler | ByEpisode | None) and not picks(sampler)
    if is_ours or (callable(getattr(sampler, "pick", None)) and not isinstance(sampler, type)):
        return sampler
    raise ValueError(
        f"sampler must be None, Prioritized() or LossAdjusted(), ByEpisode(), or an object with a "
        f"method pick(buffer, count): {sampler!r}."
    )


class Formula(NamedTuple):
    """A sampler's numbers, under their names in the index's header."""

    alpha: float
    beta: float
    eps: float
    min_priority: float


def formula_of(sampler: Sampler) -> Formula:
    return Formula(sampler._alpha, sampler._beta, sampler._eps, sampler._floor)


def same_priorities(first: Sampler | None, second: Sampler | None) -> bool:
    if first is None or second is None:
        return False
    return formula_of(first)._replace(beta=0) == formula_of(second)._replace(beta=0)


def beta_of(sampler: Any) -> float | None:
    return sampler.beta if isinstance(sampler, Prioritized) else None


def normalizes_batch(sampler: Any) -> bool:
    return isinstance(sampler, Prioritized) and sampler.normalize == "batch"


def has_min_priority(sampler: Any) -> bool:
    return isinstance(sampler, LossAdjusted) and sampler.min_priority != 1


def arguments_of(sampler: Sampler | ByEpisode) -> dict[str, Any]:
    """The arguments of the sampler's constructor."""
    return sampler._arguments() if isinstance(sampler, Sampler) else {}


def watch_beta(sampler: Sampler, method: Callable[[float], None]) -> None:
    """Has `method` called with each new beta, for as long as its object lives."""
    sampler._watchers.append(weakref.WeakMethod(method))


def not_finite(position: int, error: float, skipped: bool) -> ValueError:
    outcome = (
        "That entry of this or an earlier call was skipped"
        if skipped
        else "No priority was changed"
    )
    return ValueError(
        f"update_priorities got the error {error} at position {position}, but errors must be "
        f"finite. {outcome}."
    )
