"""Joins a Ray cluster, or starts a Ray of our own. Every private name of Ray's is here."""

import contextlib
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

import psutil
import ray

from rlbuffers.training.config.envs import WARNING_SIGNALS
from rlbuffers.training.config.schema import ActorsConfig
from rlbuffers.training.errors import UsageError

_NICENESS = "RAY_worker_niceness"


@contextlib.contextmanager
def on_loopback() -> Iterator[None]:
    """A Ray that is started meanwhile listens on loopback, and asks nothing of other machines.

    Ray swaps "127.0.0.1" for the machine's own address, unless clusters are turned off as they are
    on macOS. And with neither dashboard nor usage reports, it still starts the server for those
    reports, which asks three clouds' metadata services where it is. If a release has moved either
    name, this raises, and nothing is started.
    """
    variables = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with (
        mock.patch.dict(os.environ, variables),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        yield


@contextlib.contextmanager
def connected(config: ActorsConfig) -> Iterator[None]:
    """A program that has connected to Ray itself keeps that connection."""
    if ray.is_initialized():
        yield
        return
    with contextlib.ExitStack() as stack:
        options: dict[str, Any] = {"address": config.address, "logging_level": logging.WARNING}
        if config.address is None:
            stack.enter_context(on_loopback())
            # Ray would lower the actors' priority, and any busy program would then stall the run.
            stack.enter_context(mock.patch.dict(os.environ, {_NICENESS: os.getenv(_NICENESS, "0")}))
            options |= {"address": "local", "include_dashboard": False, "num_cpus": config.count}
            options |= {"num_gpus": 0, "resources": {"TPU": 0}}  # or it would ask about them
        else:
            _require_listener(config.address)
        with _stop_signals_held(stack):
            others = set(psutil.Process().children())
            try:
                ray.init(**options)
            except OSError as error:
                advice = " Set RAY_TMPDIR to a shorter path." * ("AF_UNIX" in str(error))
                raise UsageError(f"Ray cannot be used: {error}{advice}") from None
            finally:
                stack.callback(_shut_down, set(psutil.Process().children()) - others)
        yield


@contextlib.contextmanager
def _stop_signals_held(stack: contextlib.ExitStack) -> Iterator[None]:
    """A Ray that is half started cannot be shut down. Afterwards, either signal unwinds `stack`.

    Processes that start meanwhile keep SIGTERM and the warning signals blocked. A scheduler signals
    all of a job's processes, and a Ray that stopped then could take the learner with it before that
    has saved.
    """
    is_main, held = threading.current_thread() is threading.main_thread(), list[int]()
    numbers = (signal.SIGTERM, signal.SIGINT) if is_main else ()
    for number in numbers:
        stack.callback(signal.signal, number, signal.signal(number, lambda n, _: held.append(n)))
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, *WARNING_SIGNALS})
    try:
        with mock.patch("ray._private.utils.set_sigterm_handler"):
            yield
    finally:
        for number in numbers:  # first, since Ray has put in a native handler that aborts
            signal.signal(number, lambda n, _: sys.exit(128 + n))
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if held:
        sys.exit(128 + held[0])


def _shut_down(started: set[psutil.Process]) -> None:
    """Deaf to SIGTERM, the processes that Ray `started` are killed, and leave their children."""
    children = []
    for process in started:
        with contextlib.suppress(psutil.NoSuchProcess):
            children += process.children(recursive=True)
    try:
        ray.shutdown()
    finally:
        for process in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def _require_listener(address: str) -> None:
    """Ray would go on trying for minutes."""
    if address == "auto":
        return
    try:
        parts = urlsplit(f"//{address}")
        if "/" in address or parts.port is None:
            raise ValueError("it must be HOST:PORT, or auto")
        socket.create_connection((parts.hostname, parts.port), timeout=10).close()
    except (OSError, ValueError) as error:
        raise UsageError(f"There is no Ray cluster at actors.address={address}: {error}") from None
