"""The only module that talks to cuDNN: it lists, builds and runs the plans of one pass."""

import functools
import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from rlbuffers.ops.conv.direct import DirectPlan
from rlbuffers.ops.conv.geometry import Pass, Problem, Shape, without_benchmark
from rlbuffers.ops.torch_internals import current_raw_stream

# A handle may serve one thread at a time. One for each thread would have to be created by the
# autograd thread, possibly in the middle of a capture.
_lock = threading.Lock()
# A CUDA graph may hold kernels that belong to a plan, so such a plan is never freed.
_captured: set["Plan"] = set()
_this_thread = threading.local()


class NoPlanError(Exception):
    """cuDNN has nothing usable for a pass. The message says why."""


@functools.cache
def frontend() -> Any:
    import cudnn

    return cudnn


@functools.cache
def _handle(device: torch.device) -> int:
    return frontend().create_handle()


def prepare_for_capture(device: torch.device) -> None:
    """Creates the handle. Plans can be built during a capture, but that cannot."""
    with _lock:
        _handle(device)


def _stream(device: torch.device) -> tuple[int, bool]:
    """The current stream, and whether it is being captured."""
    return current_raw_stream(device.index), torch.cuda.is_current_stream_capturing()


def _warm_up_torch(device: torch.device) -> None:
    """Does for torch's convolution what a warm-up with `nn.Conv2d` would have done.

    A shape that is first met in a capture runs there, and torch cannot create its handle then.
    """
    warm = vars(_this_thread).setdefault("devices", set())
    if device not in warm:
        one = torch.ones(1, 1, 1, 1, dtype=torch.float32, device=device)
        with without_benchmark():
            torch.conv2d(one, one)
        warm.add(device)


def _refusals() -> tuple[type[Exception], ...]:
    return frontend().cudnnGraphNotSupportedError, RuntimeError, ValueError


class Plan:
    """One way to run one pass. The problem's device must be current."""

    def __init__(self, graph: Any, index: int, problem: Problem, which: Pass) -> None:
        self.name: str = graph.get_plan_name_at_index(index)
        self.workspace: int = graph.get_workspace_size_plan_at_index(index)
        self._graph = graph
        self._index = index
        self._device = problem.device
        self._dtype = problem.dtype
        self._shapes = problem.shapes(which)

    def run(self, tensors: Sequence[Tensor]) -> None:
        """Launches on the current stream. `tensors` are those of `Problem.shapes`."""
        addresses = {}
        for uid, (tensor, shape) in enumerate(zip(tensors, self._shapes, strict=True), 1):
            addresses[uid] = tensor.data_ptr()
            # cuDNN takes bare addresses, and would read or write whatever lies there.
            if (
                tensor.shape != shape
                or tensor.dtype != self._dtype
                or tensor.device != self._device
                or not tensor.is_contiguous(memory_format=torch.channels_last)
                or addresses[uid] % 16
            ):
                raise RuntimeError(
                    f"cuDNN plan {self.name} needs a dense channels-last {self._dtype} tensor of "
                    f"shape {shape} on {self._device}, aligned to 16 bytes. It got {tensor.dtype} "
                    f"of shape {tuple(tensor.shape)} and strides {tensor.stride()} on "
                    f"{tensor.device}, at {addresses[uid]:#x}."
                )
        scratch = None
        if self.workspace:
            scratch = torch.empty(self.workspace, dtype=torch.uint8, device=self._device)
        stream, capturing = _stream(self._device)
        if capturing:
            _captured.add(self)
        else:
            _warm_up_torch(self._device)
        with _lock:
            handle = _handle(self._device)
            frontend().set_stream(handle, stream)
            self._graph.execute_plan_at_index(
                addresses, 0 if scratch is None else scratch.data_ptr(), self._index, handle=handle
            )


AnyPlan = Plan | DirectPlan


def candidates(problem: Problem, which: Pass, *, named: str | None = None) -> Iterator[AnyPlan]:
    """The plans that build and obey the problem's switches and limit, cuDNN's favourite first.

    Our own kernels come before those, but only for a race: they are not faster on every GPU.
    """
    limit = math.inf if problem.workspace_limit is None else problem.workspace_limit
    is_wanted = named in (None, DirectPlan.name) and not problem.switches.deterministic
    if is_wanted and DirectPlan.takes(problem) and DirectPlan(problem, which).workspace <= limit:
        yield DirectPlan(problem, which)
    try:
        with _lock:
            graph = _graph(problem, which)
    except _refusals() as refusal:
        reason = str(refusal).strip().partition("\n")[0]
        raise NoPlanError(f"cuDNN does not support the {which} ({reason})") from refusal
    seen = set()
    for index in range(graph.get_execution_plan_count()):
        name = graph.get_plan_name_at_index(index)
        if name in seen or named not in (None, name):
            continue
        seen.add(name)
        try:
            with _lock:
                graph.build_plan_at_index(index)
        except _refusals():
            continue  # it is filtered out, or was listed on a guess
        plan = Plan(graph, index, problem, which)
        if plan.workspace <= limit:
            yield plan


def _graph(problem: Problem, which: Pass) -> Any:
    cudnn = frontend()
    types = cudnn.data_type
    notes = cudnn.numerical_note
    dtype = {torch.float32: types.FLOAT, torch.float16: types.HALF, torch.bfloat16: types.BFLOAT16}[
        problem.dtype
    ]
    graph = cudnn.pygraph(
        io_data_type=dtype,
        intermediate_data_type=types.FLOAT,
        compute_data_type=types.FLOAT,
        handle=_handle(problem.device),
    )
    *read, written = problem.shapes(which)
    first, second, *bias = (
        graph.tensor(dim=list(shape), stride=_strides(shape), data_type=dtype, uid=uid)
        for uid, shape in enumerate(read, 1)
    )
    window = {
        "padding": list(problem.padding),
        "stride": list(problem.stride),
        "dilation": list(problem.dilation),
    }
    if which == "input gradient":
        result = graph.conv_dgrad(loss=first, filter=second, **window)
    elif which == "weight gradient":
        result = graph.conv_wgrad(loss=first, image=second, **window)
    else:
        result = graph.conv_fprop(image=first, weight=second, **window)
        if bias:
            result = graph.bias(input=result, bias=bias[0])
        if problem.relu:
            result = graph.relu(input=result)
    result.set_output(True)
    result.set_data_type(dtype)
    result.set_dim(list(written))
    result.set_stride(_strides(written))
    result.set_uid(len(read) + 1)
    graph.validate()
    graph.build_operation_graph()
    graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])

    barred = [notes.DOWN_CONVERT_INPUTS, notes.REDUCED_PRECISION_REDUCTION]
    if problem.switches.deterministic:
        barred.append(notes.NONDETERMINISTIC)
    if problem.dtype == torch.float32 and not problem.switches.tf32:
        barred.append(notes.TENSOR_CORE)
    graph.deselect_numeric_notes(barred)
    # Compiling one plan at run time takes longer than trying all the others.
    graph.deselect_behavior_notes([cudnn.behavior_note.RUNTIME_COMPILATION])
    return graph


def _strides(shape: Shape) -> list[int]:
    _, channels, height, width = shape
    return [height * width * channels, 1, width * channels, channels]
