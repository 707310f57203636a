"""`transfer`: moves a nest of tensors with one copy."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from rlbuffers.memory.layout import pack
from rlbuffers.memory.pinning import capturing, resolve_device
from rlbuffers.ops import view_bytes
from rlbuffers.ops.debug import checked
from rlbuffers.ops.torch_internals import pytree

T = TypeVar("T")

_ALIGNMENT = 64  # cuDNN and vectorised kernels want at least 16


@checked("transfer")
def transfer(nest: T, device: Any) -> T:
    """`nest` with its tensors on `device`, as views of one block that was moved in one copy.

    Dicts, lists, tuples, dataclasses and pytrees are entered, and other leaves pass through. So
    do tensors that are on `device` already. A tensor that a block cannot stand for (it requires
    grad, or is sparse, quantised or a subclass) is moved by its own `to`. A move from the host to
    a GPU does not wait for the GPU, and the sources may be changed as soon as it returns.
    """
    device = resolve_device(device)
    groups: dict[torch.device, dict[int, Tensor]] = {}

    def note(tensor: Tensor) -> Tensor:
        if tensor.device != device and _is_plain(tensor):
            groups.setdefault(tensor.device, {})[id(tensor)] = tensor
        return tensor

    _map_tensors(note, nest)
    moved: dict[int, Tensor] = {}
    for source, tensors in groups.items():
        moved.update(zip(tensors, _move(list(tensors.values()), source, device), strict=True))
    return _map_tensors(lambda t: moved[id(t)] if id(t) in moved else t.to(device), nest)


def _move(tensors: list[Tensor], source: torch.device, device: torch.device) -> list[Tensor]:
    staged = source.type == "cpu" and device.type == "cuda"
    if staged and capturing():
        raise RuntimeError(
            "transfer packs its tensors on the CPU, which a CUDA graph cannot record. "
            "Keep them in an Arena, and capture its `to`."
        )
    offsets, nbytes = pack((tensor.nbytes, _ALIGNMENT) for tensor in tensors)
    # torch's pinned allocator does not reuse the block until the copy from it has run.
    block = torch.empty(nbytes, dtype=torch.uint8, device=source, pin_memory=staged)
    for tensor, offset in zip(tensors, offsets, strict=True):
        _view_like(block, tensor, offset).copy_(tensor.detach())
    block = block.to(device, non_blocking=staged)
    return [_view_like(block, t, offset) for t, offset in zip(tensors, offsets, strict=True)]


def _view_like(block: Tensor, tensor: Tensor, offset: int) -> Tensor:
    flat = view_bytes(block, tensor.dtype, (tensor.numel(),), offset)
    dense = tensor if tensor.is_contiguous() else torch.empty_like(tensor, device="meta")
    # `.data` gives each view a version counter of its own, so autograd keeps them apart.
    return flat.as_strided(tensor.shape, dense.stride()).data


def _is_plain(tensor: Tensor) -> bool:
    special = tensor.requires_grad or tensor.is_quantized or tensor.is_nested
    return type(tensor) is Tensor and tensor.layout == torch.strided and not special


def _holds_tensor(nest: Any) -> bool:
    found: list[Tensor] = []
    _map_tensors(lambda tensor: found.append(tensor) or tensor, nest)  # type: ignore[func-returns-value]
    return bool(found)


def _map_tensors(function: Callable[[Tensor], Tensor], nest: Any) -> Any:
    def visit(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return function(leaf)
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            result: Any = copy.copy(leaf)
            for field in dataclasses.fields(leaf):
                part = _map_tensors(function, getattr(leaf, field.name))
                object.__setattr__(result, field.name, part)  # frozen ones too
            return result
        # pytree leaves subclasses whole.
        if isinstance(leaf, Mapping) and any(map(_holds_tensor, leaf.values())):
            mapped = {key: _map_tensors(function, part) for key, part in leaf.items()}
            if not isinstance(leaf, dict | UserDict):
                return type(leaf)(mapped)  # type: ignore[call-arg]
            result = copy.copy(leaf)
            result.update(mapped)
            return result
        if isinstance(leaf, list | tuple) and any(map(_holds_tensor, leaf)):
            return type(leaf)(_map_tensors(function, part) for part in leaf)
        return leaf

    return pytree.tree_map(visit, nest)
