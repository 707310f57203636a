"""`Scheduler`: captures kernels on several streams, so that each waits only for those it needs.

A small network's kernel fills little of a GPU. Its twin's, its target's and the gradients of its
weights can run beside it.
"""

import functools
import threading
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from rlbuffers.graphs.compiling.recording import Step, writes_of
from rlbuffers.graphs.compiling.watching import Watcher, driver_call
from rlbuffers.graphs.nodes import Node, touches_no_values
from rlbuffers.graphs.trace import tensors_in
from rlbuffers.memory.containers import leaves_of

_STREAMS = 8
_NON_BLOCKING = 1  # CU_STREAM_NON_BLOCKING
_this_thread = threading.local()


class Lanes:
    """Gives each of a row of tasks a lane. A lane runs its tasks in order.

    Tasks are numbered as they come. A set of them is an integer, with one bit for each.
    """

    def __init__(self, count: int) -> None:
        self._last = [-1] * count  # the latest task of each lane
        self._before: list[int] = []  # for each task, the set of itself and all that it follows
        self._writer: dict[Hashable, int] = {}
        self._readers: dict[Hashable, list[int]] = defaultdict(list)  # since that write
        self._barrier: list[int] = []

    def add(
        self, reads: Iterable[Hashable], writes: Iterable[Hashable], is_barrier: bool = False
    ) -> tuple[int, list[int]]:
        """The task's lane, and the tasks of other lanes that it must wait for."""
        task = len(self._before)
        reads, writes = set(reads), set(writes)
        needs = {self._writer[each] for each in reads | writes if each in self._writer}
        needs.update(reader for each in writes for reader in self._readers[each])
        needs.update((last for last in self._last if last >= 0) if is_barrier else self._barrier)
        needed = functools.reduce(int.__or__, (self._before[each] for each in needs), 0)

        # A lane that has only what this task needs holds nothing up. Else the one used longest ago.
        free = [last for last in self._last if last >= 0 and needed >> last & 1]
        lane = self._last.index(max(free) if free else min(self._last))
        before = self._before[self._last[lane]] if self._last[lane] >= 0 else 0
        waits = []
        for each in sorted(needs, reverse=True):
            if not before >> each & 1:
                waits.append(each)
                before |= self._before[each]

        self._before.append(before | 1 << task)
        self._last[lane] = task
        if is_barrier:
            self._barrier = [task]
        for memory in reads:
            self._readers[memory].append(task)
        self.also_writes(writes)
        return lane, waits

    def also_writes(self, writes: Iterable[Hashable]) -> None:
        """Notes more that the latest task writes, which none before it has touched."""
        for each in writes:
            self._writer[each] = len(self._before) - 1
            self._readers[each] = []


class Scheduler(Watcher):
    """The allocator hands freed memory to later work of the same stream. So all tensors are held,
    and the capture's own stream, on which compiled code allocates, runs nothing."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._streams = _streams_of_this_thread(device)
        self._lanes = Lanes(len(self._streams))
        self._events: list[torch.cuda.Event] = []  # the end of each task
        self._held: list[Tensor] = []

    def schedule(self, run: Node) -> None:
        """To be called during a capture. `run` is then called, and its work is spread out."""
        main = torch.cuda.current_stream()
        for stream in self._streams:
            stream.wait_stream(main)
        try:
            with self.watching():
                run()
        finally:
            for stream in self._streams:
                main.wait_stream(stream)

    def take_step(self, step: Step) -> None:
        with self._as_one_launch():
            self._queue(step.node, step.reads, step.writes, step.is_barrier)

    def _kernel(self, launch: Node, reads: Sequence[Tensor], writes: Sequence[Tensor]) -> None:
        self._queue(launch, reads, writes)

    def _operator(self, op: Any, args: Any, kwargs: Any) -> tuple[Any, bool]:
        call = functools.partial(op, *args, **kwargs)
        if op.is_view or touches_no_values(op):
            return call(), False
        inputs = tensors_in(leaves_of((args, kwargs)))
        result = self._queue(call, inputs, writes_of(op, args, kwargs))
        self._held += (outputs := tensors_in(leaves_of(result)))
        self._lanes.also_writes(_addresses(outputs) - _addresses(inputs))
        return result, True

    def _queue(
        self,
        call: Node,
        reads: Sequence[Tensor],
        writes: Sequence[Tensor],
        is_barrier: bool = False,
    ) -> Any:
        self._held += [*reads, *writes]
        lane, waits = self._lanes.add(_addresses(reads), _addresses(writes), is_barrier)
        stream = self._streams[lane]
        for task in waits:
            stream.wait_event(self._events[task])
        with torch.cuda.stream(stream):
            result = call()
        self._events.append(stream.record_event())
        return result


def _addresses(tensors: Iterable[Tensor]) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors if tensor.numel()}


def _streams_of_this_thread(device: torch.device) -> list[torch.cuda.Stream]:
    """torch hands out a few streams in turn, so one of its own may be in another's use."""
    if (streams := vars(_this_thread).get(str(device))) is None:
        with torch.cuda.device(device):
            handles = [driver_call("cuStreamCreate", _NON_BLOCKING)[0] for _ in range(_STREAMS)]
        streams = [torch.cuda.ExternalStream(int(handle), device) for handle in handles]
        vars(_this_thread)[str(device)] = streams
    return streams
