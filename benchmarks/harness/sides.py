"""The sides of a race that are slow to prepare. Each has a process, so all prepare at once."""

import argparse
import contextlib
import faulthandler
import multiprocessing
import textwrap
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection, wait
from typing import NamedTuple

import torch

from benchmarks.harness.timing import Figure, steps_per_second
from rlbuffers.replay.draw.cpu.batch import Team

PATIENCE = 300.0  # seconds that a side may take to prepare

Name = tuple[str, str]  # of a race, and of a side in it


class Side(NamedTuple):
    """`run` is asked for some steps. It returns how many it took, once the device has done them."""

    run: Callable[[int], int]
    warm_up_seconds: float  # of its first steps, which trace and compile


class Unavailable(Exception):
    """This machine lacks an optional peer. The message says why, for the report."""


class Races:
    """The sides that are ready, and for the others, the reason why they are left out."""

    def __init__(self) -> None:
        self.sides: dict[Name, Side] = {}
        self.left_out: dict[Name, str] = {}

    def speeds(self, race: str, seconds: float) -> dict[str, Figure]:
        """Steps a second. The sides take turns of so many seconds, while all others are idle."""
        runs = {name: side.run for (of, name), side in self.sides.items() if of == race}
        return steps_per_second(runs, seconds)

    def microseconds(self, race: str, seconds: float) -> dict[str, Figure]:
        """As `speeds`, but the time of a step."""
        return {
            name: Figure(1e6 / rate.median, 1e6 * rate.spread / rate.median**2)
            for name, rate in self.speeds(race, seconds).items()
        }

    def notes(self, race: str) -> dict[str, dict[str, float] | dict[str, str]]:
        """What a race's record has beside its figures."""
        sides = {name: side for (of, name), side in self.sides.items() if of == race}
        return {
            "warm-up": {name: side.warm_up_seconds for name, side in sides.items()},
            "left out": {name: why for (of, name), why in self.left_out.items() if of == race},
        }


class CudaGraph:
    """Captures a function at its first call, after a warm-up on the stream of the capture."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> None:
        if self._graph is None:
            stream = torch.cuda.Stream()
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                for _ in range(5):
                    self._function()
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, stream=stream):
                self._function()
        self._graph.replay()


def warmed_up(run: Callable[[int], int], steps: int) -> Side:
    start = time.perf_counter()
    run(steps)
    return Side(run, time.perf_counter() - start)


@contextlib.contextmanager
def prepared(
    makers: Mapping[Name, Callable[[], Side]], patience: float = PATIENCE
) -> Iterator[Races]:
    """Calls each maker in a fork, as `isolated` does, and waits for all of them.

    A side that fails is left out, so that the others are still timed. `RuntimeError` follows then.
    """
    context, start = multiprocessing.get_context("fork"), time.perf_counter()
    races, failed = Races(), list[Name]()
    with contextlib.ExitStack() as stack:
        connections, processes = {}, {}
        for name, make in makers.items():
            connections[name], theirs = context.Pipe()
            process = context.Process(target=_serve, args=(make, theirs, connections[name]))
            process.start()
            theirs.close()
            stack.callback(process.join)
            processes[name] = process
        for process in processes.values():
            stack.callback(process.kill)

        answers = {}
        for name, answer in _answers(connections, patience):
            answers[name] = answer
            state = "ready" if isinstance(answer, float) else f"left out ({answer})"
            print(f"{time.perf_counter() - start:4.0f} s  {': '.join(name)} is {state}", flush=True)
        for name, connection in connections.items():
            if isinstance(answer := answers[name], float):
                races.sides[name] = Side(_caller(connection), answer)
                continue
            processes[name].kill()
            races.left_out[name] = str(answer)
            if not isinstance(answer, Unavailable):
                failed.append(name)
        yield races
    if failed:
        raise RuntimeError(f"These sides failed: {'; '.join(map(': '.join, failed))}.")


def command_line(description: str | None) -> argparse.Namespace:
    """The options of a module that runs its races alone, without the suite's slow imports."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda", help="%(default)s")
    about = "seconds after which a side that is not ready is left out: %(default)s"
    parser.add_argument("--patience", type=float, default=PATIENCE, help=about)
    return parser.parse_args()


def _answers(
    connections: Mapping[Name, Connection], patience: float
) -> Iterator[tuple[Name, float | Exception]]:
    """Each side's seconds of warming up, or its error, as they come."""
    waiting = {connection: name for name, connection in connections.items()}
    deadline = time.perf_counter() + patience
    while waiting and (ready := wait(waiting, max(deadline - time.perf_counter(), 0))):
        for connection in ready:
            try:
                answer = connection.recv()
            except EOFError:
                answer = RuntimeError("its process died")
            yield waiting.pop(connection), answer
    for name in waiting.values():
        yield name, TimeoutError(f"not ready within {patience:g} s")


def _caller(connection: Connection) -> Callable[[int], int]:
    def run(steps: int) -> int:
        connection.send(steps)
        return connection.recv()

    return run


def _serve(make: Callable[[], Side], connection: Connection, parents_end: Connection) -> None:
    parents_end.close()  # or this process would not notice that its parent has died
    faulthandler.enable(2)
    Team.forks_are_safe = True
    torch.set_num_threads(1)
    try:
        side = make()
    except Unavailable as reason:
        connection.send(reason)
        return
    except Exception as error:
        traceback.print_exc()
        connection.send(RuntimeError(textwrap.shorten(f"{type(error).__name__}: {error}", 120)))
        return
    connection.send(float(side.warm_up_seconds))
    with contextlib.suppress(EOFError):
        while True:
            connection.send(side.run(connection.recv()))
