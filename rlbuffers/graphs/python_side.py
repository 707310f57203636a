"""Sets torch up for a call that is traced or captured."""

import contextlib
import threading
from collections.abc import Iterator

from torch.distributions import Distribution

from rlbuffers.memory.graph_safety import Tracer, this_thread
from rlbuffers.ops.torch_internals import distributions_validate

_lock = threading.Lock()
_tracers: list[Tracer] = []  # of all threads, since the change holds for the whole process
_undo = contextlib.ExitStack()


@contextlib.contextmanager
def as_replayed(tracer: Tracer) -> Iterator[None]:
    """The buffer reports to `tracer`, and distributions do not check their arguments."""
    with _lock:
        if not _tracers:
            _undo.callback(Distribution.set_default_validate_args, distributions_validate())
            Distribution.set_default_validate_args(False)
        _tracers.append(tracer)
    this_thread.tracer = tracer
    try:
        yield
    finally:
        this_thread.tracer = None
        with _lock:
            _tracers.remove(tracer)
            if not _tracers:
                _undo.close()
