"""`Program`: takes a recording to its compiled form, in three stages.

1. `compile` cuts the steps into segments, and compiles each. It changes no state.
2. `run_checked` is one real call. The plain steps do its work, and each compiled segment is tried
   beside them.
3. `finish` gives the launch of the compiled form, which on a GPU is one CUDA graph.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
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

_FEWEST_STEPS = 3  # of a segment that is worth compiling


class _Compiled(NamedTuple):
    segment: Segment
    function: Callable[..., Any]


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
        recording = self._recording
        if obstacles := recording.obstacles or _hidden_aliases(recording):
            raise CannotCompile(obstacles[0])
        groups = list(_grouped(recording.final_steps()))
        parts: list[Step | _Compiled] = []
        for place, steps in enumerate(groups):
            if len(steps) < _FEWEST_STEPS:
                parts += steps
                continue
            later = (
                t for group in groups[place + 1 :] for x in group for t in (*x.reads, *x.writes)
            )
            segment = Segment(steps, recording.views, recording.kept | memory_of(later))
            with (
                torch.no_grad(),
                without_autocast(self._device),
                _keeping_random_state(self._device),
            ):
                if segment.written & memory_of(segment.arguments):  # else nothing comes of it
                    parts.append(_Compiled(segment, segment.compile()))
        self._parts = parts
        self.is_compiled = True

    def run_checked(self) -> None:
        self._failure = None
        nodes = (
            part.node if isinstance(part, Step) else functools.partial(self._check, part)
            for part in self._parts
        )
        run_nodes(nodes, self._device)
        self.is_checked = True

    def finish(self) -> Node:
        """Raises `CannotCompile` if the check has failed."""
        if self._failure:
            raise self._failure
        recording = self._recording
        launch = self._on_the_cpu() if self._device.type == "cpu" else self._captured()
        # A graph has bare addresses. And `Gradients` counts who holds the memory that is kept.
        used = memory_of(
            tensor
            for part in self._parts
            for tensor in (
                (*part.reads, *part.writes) if isinstance(part, Step) else part.segment.arguments
            )
        )
        lasting = recording.kept | (used & recording.made)
        held = [alias for alias in recording.aliases if storage_id(alias) in lasting]
        functions = [part.function for part in self._parts if isinstance(part, _Compiled)]
        return _Holding(launch, [held, functions])

    def _check(self, part: _Compiled) -> None:
        self._failure = run_and_compare(*part) or self._failure

    def _on_the_cpu(self) -> Node:
        nodes = [
            part.node if isinstance(part, Step) else part.segment.node_of(part.function)
            for part in self._parts
        ]
        return functools.partial(run_nodes, nodes, self._device)

    def _captured(self) -> Node:
        try:
            scheduler = Scheduler(self._device)
            nodes = [
                functools.partial(
                    scheduler.take_step, part.node, part.reads, part.writes, part.is_barrier
                )
                if isinstance(part, Step)
                else part.segment.node_of(part.function)
                for part in self._parts
            ]
            run = functools.partial(run_nodes, nodes, self._device)
            with on_capture_stream(self._device), kernels_taken_by(scheduler.take_kernel):
                graph, _ = capture_graph(lambda: scheduler.schedule(run), self._generators)
        except Exception as error:
            raise CannotCompile.after(error) from error
        if scheduler.unseen:
            raise CannotCompile("Inductor's code launches a kernel whose memory is not known")
        return graph.replay


class _Holding(functools.partial[Any]):
    """A launch that keeps alive what it uses."""

    def __new__(cls, launch: Node, held: Any) -> "_Holding":
        self = super().__new__(cls, launch)
        vars(self)["held"] = held
        return self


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


def _keeping_random_state(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return torch.random.fork_rng(devices=[device] if device.type == "cuda" else [])
