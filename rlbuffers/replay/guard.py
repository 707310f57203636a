"""`guarded`: a call of a buffer happens whole or not at all, whatever interrupts it.

Python runs a signal handler between any two lines. The handler may raise, as Ctrl-C does, or call
the buffer. So a change is made in one of two ways:

- a short one by one kernel, which no handler interrupts. What is left to do after it is the
  engine's `pending` work, which the guard completes after an exception;
- a long one under `deferred_signals`.

So a handler always finds a whole buffer. Its call is refused only where it would disturb the call
under way.
"""

import contextlib
import functools
import inspect
import os
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch

from rlbuffers.ops.debug import checked
from rlbuffers.replay.store.engine import Engine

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


class CallGuard:
    def __init__(self, engine: Engine) -> None:
        self.pid = os.getpid()
        self.lock = threading.RLock()
        self.engine: Engine | None = engine  # None once the buffer is closed
        # The outermost call's frame and name, and the kinds of all calls within it.
        self.under_way: tuple[FrameType | None, str, int] | None = None

    def is_reentered(self, frame: FrameType | None) -> bool:
        """Whether `frame` was called from the call under way.

        The stack tells, since an exception can also skip the line that clears `under_way`.
        """
        while frame is not None and self.under_way is not None:
            if (frame := frame.f_back) is self.under_way[0]:
                return True
        return False

    def reenter(self, name: str, kind: int, call: Callable[[], R]) -> R:
        assert self.engine is not None and self.under_way is not None
        frame, outer, kinds = before = self.under_way
        if kinds & ~_MAY_INTERRUPT[kind]:
            raise RuntimeError(
                f"{name}() was called in the middle of this buffer's {outer}(), where it cannot "
                f"run. Nothing was changed. In a signal handler, set a flag, and call the buffer "
                f"from the loop."
            )
        try:
            self.under_way = (frame, outer, kinds | kind)
            # The work stays pending, since the interrupted kernel may be yet to run.
            if kind != LOOKS and self.engine.pending is not None:
                self.engine.pending()
            return call()
        finally:
            self.under_way = before

    def close(self, release: Callable[[], None]) -> None:
        """Calls `release` once no other thread is in a call."""
        if self.pid == os.getpid():  # in a fork, the lock may belong to a thread that is gone
            with self.lock:
                if self.engine is not None and self.is_reentered(inspect.currentframe()):
                    self.reenter("close", CHANGES, release)
                elif self.engine is not None:
                    release()


def guarded(
    kind: int, name: str | None = None
) -> Callable[[Callable[Concatenate[Owner, P], R]], Callable[Concatenate[Owner, P], R]]:
    """Decorates a method of whatever has a `_guard`. `name` is what the user called.

    It runs one thread at a time, in the process that made the buffer, and is never traced.
    """

    def decorate(method: Callable[Concatenate[Owner, P], R]) -> Callable[Concatenate[Owner, P], R]:
        called = name or method.__name__
        inner = checked(f"ReplayBuffer.{called}")(method)

        @functools.wraps(method)
        def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> R:
            if torch.compiler.is_compiling():
                return torch.compiler.disable(call)(self, *args, **kwargs)
            guard: CallGuard = self._guard
            if guard.pid != os.getpid():
                raise RuntimeError(
                    "This buffer was made in another process, and a fork holds only a stale copy "
                    "of it. Use it in the process that adds to it; for a DataLoader, set "
                    "num_workers=0."
                )
            with guard.lock:
                if (engine := guard.engine) is None:
                    raise ValueError("This buffer is closed.")
                if guard.under_way is not None and guard.is_reentered(inspect.currentframe()):
                    nested = functools.partial(inner, self, *args, **kwargs)
                    return guard.reenter(called, kind, nested)
                try:
                    guard.under_way = (inspect.currentframe(), called, kind)
                    if engine.pending is not None:
                        engine.commit()
                    return inner(self, *args, **kwargs)
                except BaseException:
                    with contextlib.suppress(Exception):  # the first error names the cause
                        engine.commit()
                    raise
                finally:
                    guard.under_way = None

        return call

    return decorate
