"""Learning curves: one run's from its episodes, and a group's from its runs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rlbuffers.report.estimates import Estimate, estimate_over_tasks

_BINS = 20


class Curve(NamedTuple):
    x: np.ndarray  # ascending
    y: np.ndarray

    def at(self, x: np.ndarray) -> np.ndarray:
        return np.interp(x, self.x, self.y)


class Band(NamedTuple):
    x: np.ndarray
    y: Estimate


def binned(returns: Curve, env_steps: int) -> Curve:
    """The mean return in each twentieth of a run in which episodes ended, at that part's end."""
    edges = np.linspace(0, env_steps, _BINS + 1)
    bins = np.searchsorted(edges, returns.x)
    filled = np.unique(bins)
    return Curve(edges[filled], np.array([returns.y[bins == i].mean() for i in filled]))


def aggregate(*tasks: Sequence[Curve]) -> Band | None:
    """Only where every run has a curve; None if there is no such place.

    Each argument has the curves of one task's runs.
    Further on, the runs that are left would be a biased sample, such as those that learn slowest.
    """
    curves = [curve for task in tasks for curve in task]
    start, shortest = max(curve.x[0] for curve in curves), min(curves, key=lambda c: c.x[-1])
    if start > shortest.x[-1]:
        return None
    x = np.append(start, shortest.x[shortest.x > start])
    return Band(x, estimate_over_tasks([[curve.at(x) for curve in task] for task in tasks]))
