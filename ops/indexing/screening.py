"""Finding bad indices, and making them harmless.

Every op rests on one idea: a bad index into a dimension of `size` is replaced by `size` itself.
That names a spare slice past the end, which reads as zero and whose writes are thrown away.
"""

import torch
from torch import Tensor

from rlbuffers.ops import faults
from rlbuffers.ops.eager import is_capturing, is_exported, is_plain, triton_obstacle
from rlbuffers.ops.indexing.errors import Caller, check_policy, site_of


def check_index(caller: Caller, source: Tensor, index: Tensor) -> None:
    """Refuses what no op accepts, and raises a fault that an earlier call has left."""
    check_policy(caller.name, caller.on_bad_index)
    if not isinstance(index, Tensor) or index.dtype not in (torch.int64, torch.int32):
        found = index.dtype if isinstance(index, Tensor) else type(index).__name__
        raise TypeError(f"{caller.name} needs a tensor of int64 or int32 indices, not {found}.")
    device = index.device
    if device != source.device:
        raise ValueError(
            f"{caller.name} got indices on {device} for a tensor on {source.device}. "
            "Move them to the same device."
        )
    if not torch.compiler.is_compiling():
        faults.of_layers.poll(device)


def uses_kernel(index: Tensor) -> bool:
    return index.is_cuda and triton_obstacle() is None


def leaves_to_torch(caller: Caller, index: Tensor, size: int) -> bool:
    """Whether torch's own op is to run on `index` as it is."""
    if is_plain(index):
        return _known_good(index, size)
    # An exported program has nowhere to report to, so a bad index must meet torch's own check.
    return caller.on_bad_index == "raise" and is_exported(index)


def _known_good(index: Tensor, size: int) -> bool:
    """Whether every index is in range. It waits for a GPU only where there is no kernel."""
    if index.is_meta or index.numel() == 0:
        return True
    if uses_kernel(index) or is_capturing(index.device):
        return False
    lowest, highest = torch.aminmax(index)
    return lowest.item() >= 0 and highest.item() < size


def site_for(caller: Caller, index: Tensor) -> faults.Site | None:
    if caller.on_bad_index == "zero":
        return None
    return site_of(caller, index.shape[1:] if index.dim() else None)


def divert(caller: Caller, index: Tensor, size: int) -> Tensor:
    """`index` as int64 with `size` in place of each bad index. Reports the first of those."""
    if is_plain(index):
        return _divert(caller, index, size, defer=False)
    if is_exported(index):
        return index.long().masked_fill((index < 0) | (index >= size), size)
    return _divert_op(index, size, caller.name, caller.on_bad_index, caller.is_table)


def with_spare(source: Tensor, dim: int) -> Tensor:
    """A copy of `source` with a slice of zeros past the end of `dim`."""
    shape = list(source.shape)
    shape[dim] = 1
    return torch.cat([source, source.new_zeros(shape)], dim)


def _divert(caller: Caller, index: Tensor, size: int, *, defer: bool) -> Tensor:
    site = site_for(caller, index)
    index = index.contiguous()
    if uses_kernel(index) and index.numel():
        from rlbuffers.ops.indexing import kernels

        return kernels.screen(index, size, site)
    if is_plain(index) and _known_good(index, size):
        return index.to(torch.int64, copy=True)
    index = index.long()
    bad = (index < 0) | (index >= size)
    if site is not None and index.numel():
        found, position = bad.view(-1).max(0, keepdim=True)  # the first of equal values
        value = index.view(-1).gather(0, position)
        if is_capturing(index.device):
            faults.of_layers.note_if(found, site, position, value, size)
        elif found and defer:
            faults.of_layers.note(site, int(position), int(value), size)
        elif found:
            faults.deliver(site, site.describe(int(position), int(value), size))
    return index.masked_fill(bad, size)


def _divert_later(index: Tensor, size: int, name: str, on_bad_index: str, is_table: bool) -> Tensor:
    # The site is looked up at run time: its number means nothing to a cached compilation.
    return _divert(Caller(name, on_bad_index, is_table), index, size, defer=True)


def _fake(index: Tensor, *_: object) -> Tensor:
    return index.new_empty(index.shape, dtype=torch.int64)


# The wrappers of `torch.library.custom_op` would take as long as the screening itself.
_NAME = "rlbuffers::divert_bad_indices"
_SCHEMA = torch.library.infer_schema(_divert_later, mutates_args=())
torch.library.define(_NAME, _SCHEMA, tags=torch.Tag.pt2_compliant_tag)
torch.library.impl(_NAME, "default", _divert_later)
torch.library.register_fake(_NAME, _fake)
_divert_op = torch.ops.rlbuffers.divert_bad_indices.default
