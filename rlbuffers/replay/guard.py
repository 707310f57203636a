"""`guarded`: a call of a buffer happens whole or not at all, whatever interrupts it.

Python runs a signal handler between any two lines. The handler may raise, as Ctrl-C does, or call
the buffer. So a change is made in one of two ways:

- by one kernel, which no handler interrupts. Its journal is `pending` until it has been applied;
- as a `Change`, which is announced before it begins, and can be made again from its start.

After an exception the guard finishes both. A call from a handler goes ahead where it sees a whole
buffer and disturbs nothing, and is refused otherwise.
"""

import contextlib
import functools
import inspect
import os
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import torch

from rlbuffers.memory.graph_safety import held_for_graphs
from rlbuffers.ops.debug import checked
from rlbuffers.replay.storage.base import Storage

P = ParamSpec("P")
R = TypeVar("R")
Owner = TypeVar("Owner")

# The kinds of call, as bits, and the kinds in the middle of which each may run.
LOOKS, DRAWS, SAVES, CHANGES = 1, 2, 4, 8
_MAY_INTERRUPT = {
    LOOKS: LOOKS | DRAWS | SAVES | CHANGES,
    DRAWS: LOOKS | CHANGES,
    SAVES: LOOKS | DRAWS | CHANGES,
    CHANGES: 0,
}


class Change(NamedTuple):
    """One of several steps, whose arguments have been checked."""

    make: Callable[[], object]  # making it again, after all or part of it, is the same as once
    whole_meanwhile: bool = False  # between its steps, a reader sees the buffer before or after
    replaces_all: bool = False  # from a source of its own, so it can be finished at any time
    writes_steps: bool = False  # on the host, into the rings
    outlasts_a_full_disk: bool = False  # it owns its data, so a later call can finish it


class Guard:
    def __init__(self, storage: Storage) -> None:
        self.pid, self.lock = os.getpid(), threading.RLock()
        self.storage: Storage | None = storage  # None once closed
        self.unfinished: Change | None = None
        # The outermost call's frame and name, and the kinds of all calls within it.
        self.under_way: tuple[FrameType | None, str, int] | None = None

    def carry_out(self, change: Change) -> None:
        self.unfinished, storage = change, self.storage
        assert storage is not None
        if change.writes_steps:
            storage.lend_index()
        try:
            change.make()
        except Exception:  # what it has written stays
            storage.return_index()
            raise
        storage.return_index()
        self.unfinished = None

    def finish(self) -> None:
        """Completes what an exception cut short.

        Another Ctrl-C leaves the rest to the next call, unless the caller's data is still needed.
        """
        while self.storage and (self.storage.pending is not None or self.unfinished is not None):
            change = self.unfinished
            try:
                self.storage.commit()
                if change is not None:
                    self.carry_out(change)
            except Exception:
                if change is not None and change.replaces_all:
                    self._release()  # half of two buffers must never be sampled
                awaits_room = self.storage is not None and self.storage.pending is not None
                if not (awaits_room and change is not None and change.outlasts_a_full_disk):
                    self.unfinished = None
                raise
            except BaseException:
                if change is None or change.replaces_all:
                    raise

    def is_reentered(self, frame: FrameType | None) -> bool:
        """Whether `frame` was called from the call under way.

        The stack tells, since an exception can also skip the line that clears `under_way`.
        """
        while frame is not None and self.under_way is not None:
            if (frame := frame.f_back) is self.under_way[0]:
                return True
        return False

    def reenter(self, name: str, kind: int, call: Callable[[], R]) -> R:
        assert self.storage is not None and self.under_way is not None
        frame, outer, kinds = before = self.under_way
        half_changed = self.unfinished is not None and not self.unfinished.whole_meanwhile
        if half_changed or kinds & ~_MAY_INTERRUPT[kind]:
            raise RuntimeError(
                f"{name}() was called in the middle of this buffer's {outer}(), where it cannot "
                f"run. Nothing was changed. In a signal handler, set a flag, and call the buffer "
                f"from the loop."
            )
        try:
            self.under_way = (frame, outer, kinds | kind)
            if kind != LOOKS:  # those read an index that a pending journal leaves as it is
                self.storage.catch_up()
            return call()
        finally:
            self.under_way = before

    def close(self) -> None:
        if self.pid == os.getpid():  # in a fork, the lock may belong to a thread that is gone
            with self.lock:
                if self.storage is not None and self.is_reentered(inspect.currentframe()):
                    self.reenter("close", CHANGES, self._release)
                self._release()

    def _release(self) -> None:
        if (storage := self.storage) is not None:
            storage.wait()
            self.storage = self.unfinished = self.under_way = None
            held_for_graphs.discard(storage)


def guarded(
    kind: int, name: str | None = None
) -> Callable[[Callable[Concatenate[Owner, P], R]], Callable[Concatenate[Owner, P], R]]:
    """For the methods of whatever has a `_guard`. `name` is what the user called.

    They run one thread at a time, in the process that made the buffer, and are never traced.
    """

    def decorate(method: Callable[Concatenate[Owner, P], R]) -> Callable[Concatenate[Owner, P], R]:
        called = name or method.__name__
        inner = checked(f"ReplayBuffer.{called}")(method)

        @functools.wraps(method)
        def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> R:
            if torch.compiler.is_compiling():
                return torch.compiler.disable(call)(self, *args, **kwargs)
            guard: Guard = self._guard
            if guard.pid != os.getpid():
                raise RuntimeError(
                    "This buffer was made in another process, and a fork holds only a stale copy "
                    "of it. Use it in the process that adds to it; for a DataLoader, set "
                    "num_workers=0."
                )
            with guard.lock:
                if guard.storage is None:
                    raise ValueError("This buffer is closed.")
                if guard.under_way is not None and guard.is_reentered(inspect.currentframe()):
                    nested = functools.partial(inner, self, *args, **kwargs)
                    return guard.reenter(called, kind, nested)
                try:
                    guard.under_way = (inspect.currentframe(), called, kind)
                    if guard.storage.pending is not None or guard.unfinished is not None:
                        guard.finish()
                    return inner(self, *args, **kwargs)
                except BaseException:
                    with contextlib.suppress(Exception):  # the first one names the cause
                        guard.finish()
                    raise
                finally:
                    guard.under_way = None

        return call

    return decorate
