"""`Watchdog`: ends the process of an actor that hangs. Ray then starts it again."""

import faulthandler
import math
from time import monotonic
from typing import Any

_SLACK = 0.25  # seconds between two windings, each of which starts a thread
_STDERR = 2


class Watchdog:
    """Within its `with` block, the process exits if `feed` is not called for `timeout` seconds.

    It first prints where each thread is. The timer is faulthandler's, which needs no GIL, and so
    also ends a simulator that hangs in native code.
    """

    def __init__(self, timeout: float) -> None:
        self._timeout, self._wound_at = timeout, -math.inf

    def __enter__(self) -> None:
        self.feed()

    def __exit__(self, *_: Any) -> None:
        faulthandler.cancel_dump_traceback_later()
        self._wound_at = -math.inf

    def feed(self) -> None:
        if (now := monotonic()) > self._wound_at + _SLACK:
            self._wound_at = now
            seconds = min(self._timeout + _SLACK, 1e9)  # the timer takes no more
            faulthandler.dump_traceback_later(seconds, file=_STDERR, exit=True)
