"""Independent parts of an update, as parallel branches of a CUDA graph."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rlbuffers.memory.graph_safety import capturing
from rlbuffers.ops.torch_internals import pytree


def run_in_parallel(*calls: partial[Any], shared: nn.Module | None = None) -> list[Any]:
    """Runs independent calls, and returns their results. No call may write what another reads.

    A small network fills little of a GPU, so under capture each call gets a stream, which its
    backward pass then uses too. Eagerly, switching streams would cost more than it gains.
    `shared` is a module that several calls use. If it has buffers, a call may write them, as batch
    norm and spectral norm do, so the calls run in turn.
    """
    if not capturing() or (shared is not None and list(shared.buffers())):
        return [call() for call in calls]
    main = torch.cuda.current_stream()
    results = []
    streams = [torch.cuda.Stream() for _ in calls[:-1]]
    for call, stream in zip(calls, streams, strict=False):
        stream.wait_stream(main)
        with torch.cuda.stream(stream):
            results.append(call())
        _record_stream(call.args, stream)
        _record_stream(results[-1], main)
    results.append(calls[-1]())
    for stream in streams:
        main.wait_stream(stream)
    return results


def _record_stream(nest: Any, stream: torch.cuda.Stream) -> None:
    """Keeps the allocator from handing out memory that another stream may still read."""
    pytree.tree_map_only(Tensor, lambda tensor: tensor.record_stream(stream), nest)
