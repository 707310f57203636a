"""The interquartile mean (IQM) over runs, with a bootstrap interval (Agarwal et al. 2021)."""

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
    # Sorted, so that the interval does not depend on the order in which the runs were found.
    scores = np.sort(np.asarray(scores, float), axis=0)
    if len(scores) == 1:
        return Estimate(scores[0], None, None)
    # SciPy's default method, BCa, gives NaN where all runs score the same.
    interval = stats.bootstrap(
        (scores,),
        _iqm,
        vectorized=True,
        confidence_level=0.95,
        method="percentile",
        n_resamples=10_000,
        batch=1_000,
        rng=0,
    ).confidence_interval
    return Estimate(_iqm(scores), interval.low, interval.high)
