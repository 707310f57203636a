"""What this package tells whoever is recording a graph: the work that a replay would miss, and the
memory that it would read."""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch

# torch's own graphs hold bare addresses, and nothing tells us when one is dropped. So whatever
# was used under such a capture stays here until its owner is closed.
held_for_graphs: set[Any] = set()


class Tracer(Protocol):
    def refuse_host_work(self, reason: str) -> None: ...

    def note_count(self, owner: Any, what: str, read: Callable[[], Any]) -> None: ...

    def depend_on(self, owner: Any) -> None: ...


class _ThisThread(threading.local):
    tracer: Tracer | None = None  # while `capture` watches or records a call


this_thread = _ThisThread()


def capturing() -> bool:
    """Whether the current stream is recording a CUDA graph. Never starts CUDA."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def is_recorded() -> bool:
    """Whether this call is being captured, or watched by `capture` beforehand."""
    return this_thread.tracer is not None or capturing()


def works_on_host(what: str, remedy: str) -> None:
    """To be called before work that no graph can replay. It raises during a CUDA capture."""
    if capturing():
        raise RuntimeError(f"{what} works on the host, which a CUDA graph cannot record. {remedy}")
    if this_thread.tracer is not None:
        this_thread.tracer.refuse_host_work(f"{what} works on the host. {remedy}")


def reads_count_of(owner: Any, what: str, count: Callable[[Any], Any]) -> None:
    """To be called where Python gets `count(owner)`, which changes by itself. `what` names it."""
    if this_thread.tracer is not None:
        this_thread.tracer.note_count(owner, what, functools.partial(count, weakref.proxy(owner)))


def reads_memory_of(owner: Any) -> None:
    """To be called by work that a graph can replay only while `owner` lives."""
    if this_thread.tracer is not None:
        this_thread.tracer.depend_on(owner)
    elif capturing():
        held_for_graphs.add(owner)
