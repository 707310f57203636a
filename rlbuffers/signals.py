"""Holds back Python's signal handlers during a change of many steps."""

import _signal  # type: ignore[import-not-found]  # `signal` makes an enum of each result: 10 times as slow
import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

_SIGNALS = sorted(_signal.valid_signals())
_sigaction = ctypes.CDLL(None).sigaction
_Action = ctypes.c_char * 256  # room for any system's `struct sigaction`


@contextlib.contextmanager
def deferred_signals() -> Iterator[None]:
    """The handlers of the signals that come within the block, such as Ctrl-C, run at its end.

    Handlers run only in the main thread, so in another there is nothing to do.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handlers: dict[int, Callable[..., Any]] = {
        number: handler for number in _SIGNALS if callable(handler := _signal.getsignal(number))
    }
    arrived: dict[int, FrameType | None] = {}
    is_deferring = False
    # Setting a Python handler also replaces one in C, such as faulthandler's, so those are kept.
    actions = {number: _Action() for number in handlers}
    for number, action in actions.items():
        _sigaction(number, None, action)

    def receive(number: int, frame: FrameType | None) -> None:
        if is_deferring:
            arrived[number] = frame
        else:  # a handler that raised has kept this function from being taken out again
            handlers[number](number, frame)

    try:
        for number in handlers:
            _signal.signal(number, receive)
        is_deferring = True
        yield
    finally:
        try:
            for number, handler in handlers.items():
                _signal.signal(number, handler)
                _sigaction(number, actions[number], None)
        finally:
            is_deferring = False
            if arrived:
                with contextlib.ExitStack() as stack:  # each runs, even if another raises
                    for number, frame in reversed(arrived.items()):
                        stack.callback(handlers[number], number, frame)
