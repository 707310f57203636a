"""The interquartile mean (IQM) over runs, with a bootstrap interval (Agarwal et al. 2021)."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

_iqm = partial(stats.trim_mean, proportiontocut=0.25)


class Estimate(NamedTuple):
    iqm: np.ndarray
    low: np.ndarray | None
    high: np.ndarray | None


def estimate(scores: ArrayLike) -> Estimate:
    """Over the first axis, which has an entry for each run. One run gives no interval."""
    return Estimate(*stratified([scores], _iqm))


def estimate_over_tasks(tasks: Sequence[ArrayLike]) -> Estimate:
    """Over the runs of all tasks together. Each task weighs the same, however many runs it has."""
    return Estimate(*stratified(tasks, _pooled_iqm))


def stratified(
    tasks: Sequence[ArrayLike], statistic: Callable[..., np.ndarray]
) -> tuple[np.ndarray, np.ndarray | None, np.ndarray | None]:
    """Returns `statistic(*tasks, axis=0)` and its interval, from resamples within each task.

    If a task has one run, there is no interval: it would take that run's score for certain.
    """
    # Sorted, so that the interval does not depend on the order in which the runs were found.
    samples = [np.sort(np.asarray(scores, float), axis=0) for scores in tasks]
    value = statistic(*samples, axis=0)
    if min(map(len, samples)) == 1:
        return value, None, None
    # SciPy's default method, BCa, gives NaN where all runs score the same.
    interval = stats.bootstrap(
        samples,
        statistic,
        vectorized=True,
        confidence_level=0.95,
        method="percentile",
        n_resamples=10_000,
        batch=1_000,
        rng=0,
    ).confidence_interval
    return value, interval.low, interval.high


def _pooled_iqm(*tasks: np.ndarray, axis: int) -> np.ndarray:
    counts = np.array([task.shape[axis] for task in tasks])
    scores = np.moveaxis(np.concatenate(tasks, axis), axis, -1)
    if counts.min() == counts.max():
        return _iqm(scores, axis=-1)
    # SciPy's trimmed mean takes no weights. This cuts the same share as it does, but by weight.
    cut = (counts.sum() // 4) / counts.sum()
    order = scores.argsort()
    weights = np.repeat(1 / (counts * len(tasks)), counts)[order]
    kept = np.diff(weights.cumsum(-1).clip(cut, 1 - cut), prepend=cut)
    return np.average(np.take_along_axis(scores, order, -1), axis=-1, weights=kept)
