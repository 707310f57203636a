"""`transfer`: moves a nest of tensors with one copy."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from rlbuffers.memory.containers import flatten, refill
from rlbuffers.memory.graph_safety import works_on_host
from rlbuffers.memory.layout import Place, pack, round_up, views_at
from rlbuffers.memory.pinning import INLINE_BYTES, resolve_device
from rlbuffers.ops.debug import checked
from rlbuffers.ops.torch_internals import foreach_copy

T = TypeVar("T")
Form = tuple[torch.dtype, tuple[int, ...], Any]  # the shape, and strides or True for contiguous

_ALIGNMENT = 64  # cuDNN and vectorised kernels want at least 16
_DIRECT_BYTES = 1 << 19  # a pinned tensor of this size crosses the bus sooner than it is staged
_CPU = torch.device("cpu")


@checked("transfer")
def transfer(nest: T, device: Any) -> T:
    """`nest` with its tensors on `device`, as views of one block that was moved in one copy.

    Dicts, lists, tuples, dataclasses and pytrees are entered, and other leaves pass through. So
    do tensors that are on `device` already. A tensor that a block cannot stand for (it requires
    grad, or is sparse, quantised or a subclass) is moved by its own `to`. A move from the host to
    a GPU does not wait for the GPU's queued work, and the sources may be changed as soon as it
    returns. A large pinned tensor is not staged, but has a copy of its own into the block.
    """
    device = resolve_device(device)
    leaves: list[Any] = []
    flatten(nest, leaves, [])
    groups: defaultdict[torch.device, dict[int, Tensor]] = defaultdict(dict)
    moved: dict[int, Tensor] = {}
    for leaf in leaves:
        if is_plain(leaf):
            groups[_CPU if leaf.is_cpu else leaf.device][id(leaf)] = leaf
        elif isinstance(leaf, Tensor):
            moved[id(leaf)] = leaf.to(device)
    groups.pop(device, None)
    for group in groups.values():
        tensors = list(group.values())
        packing = packing_of(tensors)
        moved.update(zip(group, packing.views(packing.send(tensors, device)), strict=True))
    return refill(nest, map(moved.get, map(id, leaves), leaves))


def is_plain(leaf: Any) -> bool:
    """Whether it is a tensor that a view of a block can stand for."""
    return (
        type(leaf) is Tensor
        and leaf.layout is torch.strided
        and not (leaf.requires_grad or leaf.is_quantized or leaf.is_nested)
    )


class Packing:
    """Where tensors of given forms lie in one block. Each keeps the order of its strides."""

    def __init__(self, forms: tuple[Form, ...]) -> None:
        dense = [
            torch.empty(shape, dtype=dtype, device="meta")
            if strides is True
            else torch.empty_like(torch.empty_strided(shape, strides, dtype=dtype, device="meta"))
            for dtype, shape, strides in forms
        ]
        offsets, end = pack((tensor.nbytes, _ALIGNMENT) for tensor in dense)
        self._nbytes = round_up(max(end, 1), _ALIGNMENT)
        self._places = [
            Place(t.dtype, tuple(t.shape), t.stride(), offset // t.itemsize)
            for t, offset in zip(dense, offsets, strict=True)
        ]
        self._free_stagings: list[tuple[Tensor, list[Tensor]]] = []  # each with its views

    def views(self, block: Tensor) -> list[Tensor]:
        return views_at(self._places, {torch.uint8: block})

    def send(self, tensors: Sequence[Tensor], device: torch.device, out: Any = None) -> Tensor:
        """A block on `device`, or `out`, that holds the tensors. They must share a device."""
        if not (tensors[0].is_cpu and device.type == "cuda"):
            block = self._empty(tensors[0].device)
            foreach_copy(self.views(block), tensors)
            return block.to(device) if out is None else out.copy_(block)
        works_on_host("transfer", "Keep the tensors in an Arena, and capture its `to`.")
        if self._nbytes > INLINE_BYTES:
            return self._send_large(tensors, device, out)
        try:
            staging = self._free_stagings.pop()
        except IndexError:
            with torch.inference_mode(False):
                block = self._empty(_CPU)
                staging = block, self.views(block)
        block, views = staging
        foreach_copy(views, tensors)
        out = block.to(device, None, True) if out is None else out.copy_(block, True)
        self._free_stagings.append(staging)
        return out

    def _send_large(self, tensors: Sequence[Tensor], device: torch.device, out: Any) -> Tensor:
        direct = [t.nbytes >= _DIRECT_BYTES and t.is_pinned() for t in tensors]
        if not any(direct):
            # torch's pinned allocator does not reuse a block until the copy from it has run.
            block = self._empty(_CPU, pin_memory=True)
            foreach_copy(self.views(block), tensors)
            return block.to(device, None, True) if out is None else out.copy_(block, True)
        # The caller may change its tensors next, so these copies must be waited for. On a stream
        # of their own, that is no wait for the GPU's queued work.
        stream = _copy_stream(device)
        with torch.cuda.stream(stream):
            block = self._empty(device)
            for view, tensor, pinned in zip(self.views(block), tensors, direct, strict=True):
                view.copy_(tensor if pinned else _staged(tensor), non_blocking=True)
        stream.synchronize()
        block.record_stream(torch.cuda.current_stream(device))
        return block if out is None else out.copy_(block)

    def _empty(self, device: torch.device, pin_memory: bool = False) -> Tensor:
        return torch.empty(self._nbytes, dtype=torch.uint8, device=device, pin_memory=pin_memory)


def packing_of(tensors: Sequence[Tensor]) -> Packing:
    return _packing(tuple([(t.dtype, t.shape, t.is_contiguous() or t.stride()) for t in tensors]))


_packing = functools.lru_cache(64)(Packing)


def _staged(tensor: Tensor) -> Tensor:
    if tensor.nbytes <= INLINE_BYTES:
        return tensor
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor)


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    # torch deals out 32 streams of each priority in turn, and few programs use this priority.
    return torch.cuda.Stream(device, priority=-2)
