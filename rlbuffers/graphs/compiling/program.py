"""`Program`: takes a recording to its compiled form, in three stages.

1. `compile` cuts the steps into segments, and compiles each. It changes no state.
2. `run_checked` is one real call. The plain steps do its work, and each compiled segment is tried
   beside them.
3. `finish` gives the launch of the compiled form, which on a GPU is one CUDA graph.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from rlbuffers.graphs.compiling.agreement import run_and_compare
from rlbuffers.graphs.compiling.recording import CannotCompile, Recording, Step, memory_of
from rlbuffers.graphs.compiling.scheduling import Scheduler
from rlbuffers.graphs.compiling.segment import Segment
from rlbuffers.graphs.cuda_graph import capture_graph, on_capture_stream
from rlbuffers.graphs.nodes import Node, run_nodes, without_autocast
from rlbuffers.ops.inductor import kernels_taken_by
from rlbuffers.ops.torch_internals import storage_id
from rlbuffers.signals import deferred_signals

_FEWEST_STEPS = 3  # of a segment that is worth compiling


class _Compiled(NamedTuple):
    """A segment with its compiled form. Like a `Step`, it has a `node`."""

    segment: Segment
    function: Callable[..., Any]

    @property
    def node(self) -> Node:
        return functools.partial(self.function, *self.segment.arguments)


@dataclass(slots=True)
class _Launch:
    run: Node
    held: list[Any]  # what `run` needs to stay alive

    def __call__(self) -> None:
        self.run()


class Program:
    """`generators` are those that the call draws from, apart from the default one."""

    def __init__(self, recording: Recording, generators: list[torch.Generator]) -> None:
        self._recording = recording
        self._device = recording.device
        self._generators = generators
        self._parts: list[Step | _Compiled] = []
        self._failure: CannotCompile | None = None
        self.is_compiled = self.is_checked = False

    def compile(self) -> None:
        """Raises `CannotCompile`, or readies `run_checked`."""
        recording, device = self._recording, self._device
        if obstacles := recording.obstacles or _hidden_aliases(recording):
            raise CannotCompile(obstacles[0])
        with torch.no_grad(), without_autocast(device):
            self._parts = list(_compiled_parts(recording))
        self.is_compiled = True

    def run_checked(self) -> None:
        nodes = (
            part.node if isinstance(part, Step) else functools.partial(self._check, part)
            for part in self._parts
        )
        with deferred_signals():  # it takes long enough for a Ctrl-C to find it half done
            run_nodes(nodes, self._device)
            self.is_checked = True

    def finish(self) -> Node:
        """Raises `CannotCompile` if the check has failed."""
        if self._failure:
            raise self._failure
        steps = [part for part in self._parts if isinstance(part, Step)]
        compiled = [part for part in self._parts if isinstance(part, _Compiled)]
        used = _touched_by(steps) | memory_of(x for p in compiled for x in p.segment.arguments)
        # A CUDA graph has bare addresses. And `Gradients` has counted who holds the kept memory.
        lasting = self._recording.kept | (used & self._recording.made)
        aliases = [alias for alias in self._recording.aliases if storage_id(alias) in lasting]
        if self._device.type == "cuda":
            return _Launch(self._captured().replay, [aliases, [x.function for x in compiled]])
        nodes = [part.node for part in self._parts]
        return _Launch(functools.partial(run_nodes, nodes, self._device), aliases)

    def _check(self, part: _Compiled) -> None:
        self._failure = run_and_compare(*part) or self._failure

    def _captured(self) -> torch.cuda.CUDAGraph:
        try:
            scheduler = Scheduler(self._device)
            nodes = [
                functools.partial(scheduler.take_step, part)
                if isinstance(part, Step)
                else part.node
                for part in self._parts
            ]
            run = functools.partial(run_nodes, nodes, self._device)
            with on_capture_stream(self._device), kernels_taken_by(scheduler.take_kernel):
                graph, _ = capture_graph(lambda: scheduler.schedule(run), self._generators)
        except Exception as error:
            raise CannotCompile.after(error) from error
        if scheduler.unseen:
            raise CannotCompile("Inductor's code launches a kernel whose memory is not known")
        return graph


def _compiled_parts(recording: Recording) -> Iterator[Step | _Compiled]:
    groups = list(_grouped(recording.final_steps()))
    for place, steps in enumerate(groups):
        if len(steps) < _FEWEST_STEPS:
            yield from steps
            continue
        later = _touched_by(itertools.chain.from_iterable(groups[place + 1 :]))
        segment = Segment(steps, recording.views, needed=recording.kept | later)
        if segment.written & memory_of(segment.arguments):  # else nothing comes of it
            yield _Compiled(segment, segment.compile())


def _touched_by(steps: Iterable[Step]) -> set[int]:
    return memory_of(tensor for step in steps for tensor in (*step.reads, *step.writes))


def _grouped(steps: list[Step]) -> Iterator[list[Step]]:
    """Gathers the steps that can be compiled, and yields each other one alone.

    One that has nothing to do with the steps gathered so far, as a draw of noise, goes before them.
    """
    group: list[Step] = []
    read, written = set[int](), set[int]()
    for step in steps:
        reads, writes = memory_of(step.reads), memory_of(step.writes)
        if step.call:
            group.append(step)
            read |= reads
            written |= writes
            continue
        if step.is_barrier or writes & (read | written) or reads & written:
            yield group
            group, read, written = [], set(), set()
        yield [step]
    yield group


def _hidden_aliases(recording: Recording) -> list[str]:
    """Steps are taken to be independent if their storages differ, which DLPack can make wrong."""
    written = memory_of(tensor for step in recording.steps for tensor in step.writes)
    storages = {storage_id(alias): alias.untyped_storage() for alias in recording.aliases}
    spans = sorted(
        (s.data_ptr(), s.nbytes(), memory) for memory, s in storages.items() if s.nbytes()
    )
    reach, reacher = 0, 0
    for start, size, memory in spans:
        if start < reach and {memory, reacher} & written:
            return ["it writes memory that it also reaches through a tensor of another storage"]
        reach, reacher = max((reach, reacher), (start + size, memory))
    return []
