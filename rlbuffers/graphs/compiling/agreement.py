"""Checks that a segment's compiled form gives the results of its plain steps, within rounding.

It compares what each form changes in a tensor, since a step of an optimiser is tiny beside the
weights. No one tolerance would do: the gradient of a bias before a batch norm is nothing but
rounding, and Adam makes whole steps of it. So a difference beyond the usual is held against what
slightly other inputs would cause.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rlbuffers.graphs.compiling.recording import CannotCompile
from rlbuffers.graphs.compiling.segment import Segment, like
from rlbuffers.ops.torch_internals import fp32_precision, storage_id

_DISAGREES = "the compiled form gives other results than the trace"
_USUAL = 1e-3  # of the change, in norm
_LEAST_NUDGE = 1e-5
_NUDGES = 3
_MARGIN = 4  # over what a nudge causes


def run_and_compare(segment: Segment, compiled: Callable[..., Any]) -> CannotCompile | None:
    """Does the segment's work with its plain steps. `compiled` gets copies of the state, and the
    result says why it may not be used."""
    try:
        before = _copies(segment, segment.arguments)
    except torch.OutOfMemoryError as error:
        before = []
        failure = CannotCompile.after(error)
    for step in segment.steps:
        step.node()
    if not before:
        return failure
    try:
        return None if _agrees(segment, compiled, before) else CannotCompile(_DISAGREES)
    except Exception as error:
        return CannotCompile.after(error)


def _agrees(segment: Segment, compiled: Callable[..., Any], before: list[Tensor]) -> bool:
    """The segment's `arguments` have the plain results, and were as `before`."""
    for result in before[len(before) - len(segment.results) :]:
        result.zero_()  # or the last call's values would hide that nothing is written
    found = _after(compiled, segment, before)
    places = [i for i, t in enumerate(segment.arguments) if storage_id(t) in segment.written]
    excess = {i: _excess(segment.arguments[i], found[i], before[i]) for i in places}
    if not (doubtful := [i for i in places if excess[i] > 0]):
        return True
    unnudged = _after(segment.run, segment, before)
    generator = torch.Generator(before[0].device).manual_seed(0)
    for _ in range(_NUDGES):
        start = _nudged(segment, before, generator)
        end = _after(segment.run, segment, start)
        for i in list(doubtful):
            caused = _norm(_minus(end[i], start[i]) - _minus(unnudged[i], before[i]))
            if excess[i] <= _MARGIN * caused:
                doubtful.remove(i)
    return not doubtful


def _excess(expected: Tensor, found: Tensor, before: Tensor) -> float:
    """By how much the two differ more than is usual."""
    if not expected.is_floating_point():
        return _norm(_minus(found, expected))
    if not torch.equal(found.isfinite(), expected.isfinite()):
        return torch.inf
    usual = _USUAL * _norm(_minus(expected, before))
    usual += torch.finfo(expected.dtype).eps * _norm(expected.double())
    return _norm(_minus(found, expected)) - usual


def _after(function: Callable[..., Any], segment: Segment, start: list[Tensor]) -> list[Tensor]:
    arguments = _copies(segment, start)
    function(*arguments)
    return arguments


def _copies(segment: Segment, tensors: list[Tensor]) -> list[Tensor]:
    """Stand-ins for the arguments, with the values of `tensors` in written memory of their own."""
    memories = list(map(storage_id, segment.arguments))
    copies = {
        memory: tensor.untyped_storage().clone()
        for memory, tensor in dict(zip(memories, tensors, strict=True)).items()
        if memory in segment.written
    }
    return [
        like(tensor, copies[memory]) if memory in copies else tensor
        for memory, tensor in zip(memories, tensors, strict=True)
    ]


def _nudged(segment: Segment, tensors: list[Tensor], generator: torch.Generator) -> list[Tensor]:
    """Shrinks each number by about the coarsest rounding in the segment. Whole numbers stay, since
    they may be flags, counts or indices."""
    size = _coarsest_rounding(segment)
    nudged = _copies(segment, tensors)
    for i, tensor in enumerate(nudged):
        if not tensor.is_floating_point() or 0 in tensor.stride():
            continue
        shares = torch.rand(tensor.shape, generator=generator, device=tensor.device)
        values = tensor.where(tensor == tensor.round(), tensor * (1 - size * shares))
        if tensor is tensors[i]:
            nudged[i] = tensor = tensor.new_empty_strided(tensor.shape, tensor.stride())
        tensor.copy_(values)
    return nudged


def _coarsest_rounding(segment: Segment) -> float:
    written = [tensor for step in segment.steps for tensor in step.writes]
    dtypes = {tensor.dtype for tensor in written if tensor.is_floating_point()}
    has_convolution = any("conv" in str(step.call.op) for step in segment.steps if step.call)
    if written[0].is_cuda and (has_convolution or fp32_precision("cuda", "matmul") == "tf32"):
        dtypes.add(torch.float16)  # TF32 has as many digits
    return max([_LEAST_NUDGE, *(torch.finfo(each).eps for each in dtypes)])


def _minus(first: Tensor, second: Tensor) -> Tensor:
    wide = torch.float64 if first.is_floating_point() else torch.int64
    return (first.to(wide) - second.to(wide)).double()


def _norm(tensor: Tensor) -> float:
    return torch.linalg.vector_norm(tensor.nan_to_num(0, 0, 0)).item()
