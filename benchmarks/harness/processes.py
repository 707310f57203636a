"""Each measurement gets a process of its own, so that none inherits another's memory or state."""

import faulthandler
import multiprocessing
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from rlbuffers.replay.draw.cpu.batch import Team


def isolated(function: Callable[..., Any], *arguments: Any) -> Any:
    """What the call returns, or a list of what it yields.

    A fork keeps this process's imports, so this process must never start CUDA or torch's threads.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(_finished, function, *arguments).result()


def forbid_fallbacks() -> None:
    """Makes it an error in this process that a function is not captured, or not compiled."""
    warnings.filterwarnings(
        "error", ".* (not captured|not compiled|SB3's own speed)", RuntimeWarning
    )


def _finished(function: Callable[..., Any], *arguments: Any) -> Any:
    faulthandler.enable(2)  # the pool would report a crash without its place
    Team.forks_are_safe = True
    result = function(*arguments)
    return list(result) if isinstance(result, Iterator) else result
