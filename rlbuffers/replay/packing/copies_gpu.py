"""Makes `Copies` on the stream, so that a page is used again only after the samples before."""

import torch
import triton.language as tl
from torch import Tensor

from rlbuffers.ops.launch import Launcher, kernel
from rlbuffers.replay.layout.index import word_of
from rlbuffers.replay.packing.copies import COPY, LARGEST_COPY

_ENTRY_WORDS = tl.constexpr(COPY.itemsize // 8)
_TARGET = tl.constexpr(word_of(COPY, "target"))
_SOURCE = tl.constexpr(word_of(COPY, "source"))
_NBYTES = tl.constexpr(word_of(COPY, "nbytes"))
_WORDS = tl.constexpr(LARGEST_COPY // 4)


@kernel()
def _make_copies(payload_ptr: tl.tensor, table_ptr: tl.tensor) -> None:
    """Program i copies `nbytes` from payload + `source` to `target`, all of them from table[i]."""
    entry_ptr = table_ptr + tl.program_id(0).to(tl.int64) * _ENTRY_WORDS
    word = tl.arange(0, _WORDS)
    inside = 4 * word < tl.load(entry_ptr + _NBYTES)
    source_ptr = (payload_ptr + tl.load(entry_ptr + _SOURCE)).to(tl.pointer_type(tl.int32))
    target_ptr = tl.load(entry_ptr + _TARGET).to(tl.pointer_type(tl.int32))
    tl.store(target_ptr + word, tl.load(source_ptr + word, mask=inside), mask=inside)


@kernel()
def _address_of(memory_ptr: tl.tensor, out_ptr: tl.tensor) -> None:
    tl.store(out_ptr, memory_ptr.to(tl.int64))


class MakeCopies:
    def __init__(self, device: torch.device) -> None:
        self._launch = Launcher(_make_copies, device)

    def __call__(self, payload: Tensor, table: Tensor, count: int) -> None:
        self._launch(count, payload, table)


def address_on(device: torch.device, memory: Tensor) -> int:
    """For pinned memory, that need not be the host's address. Asking waits for the GPU."""
    if memory.is_cuda:
        return memory.data_ptr()
    out = torch.zeros(1, dtype=torch.int64, device=device)
    Launcher(_address_of, device)(1, memory, out)
    return int(out)
