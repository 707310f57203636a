"""Sets torch up for a call that is traced or captured."""

import contextlib
import threading
from collections.abc import Iterator

from torch.distributions import Distribution

from rlbuffers.memory.graph_safety import Recorder, this_thread
from rlbuffers.ops.torch_internals import distributions_validate

_lock = threading.Lock()
_recorders: list[Recorder] = []  # of all threads, since the change holds for the whole process
_undo = contextlib.ExitStack()


@contextlib.contextmanager
def as_replayed(recorder: Recorder) -> Iterator[None]:
    """The buffer reports to `recorder`, and distributions do not check their arguments."""
    with _lock:
        if not _recorders:
            _undo.callback(Distribution.set_default_validate_args, distributions_validate())
            Distribution.set_default_validate_args(False)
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
