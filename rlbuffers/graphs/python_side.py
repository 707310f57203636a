"""What torch does in Python alone, where no trace would see it and no replay would repeat it."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

from torch.distributions import Distribution
from torch.optim.lr_scheduler import LRScheduler

from rlbuffers.memory.graph_safety import Recorder, this_thread
from rlbuffers.ops.torch_internals import distributions_validate

_lock = threading.Lock()
_recorders: list[Recorder] = []  # of all threads, since both changes hold for the whole process
_undo = contextlib.ExitStack()


@contextlib.contextmanager
def as_replayed(recorder: Recorder) -> Iterator[None]:
    """Distributions do not check their arguments on the host, and schedulers report their steps."""
    with _lock:
        if not _recorders:
            _change_torch()
        _recorders.append(recorder)
    this_thread.recorder = recorder
    try:
        yield
    finally:
        this_thread.recorder = None
        with _lock:
            _recorders.remove(recorder)
            if not _recorders:
                _undo.close()


def _change_torch() -> None:
    _undo.callback(Distribution.set_default_validate_args, distributions_validate())
    Distribution.set_default_validate_args(False)

    # Schedulers have no hook, and most change no rate in the two calls that are traced.
    @functools.wraps(step := LRScheduler.step)
    def reported(*args: Any, **kwargs: Any) -> None:
        if this_thread.recorder:
            this_thread.recorder.refuse("it steps a learning rate's scheduler. Do that outside")
        step(*args, **kwargs)

    _undo.callback(setattr, LRScheduler, "step", step)
    LRScheduler.step = reported  # type: ignore[method-assign]
