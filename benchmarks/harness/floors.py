"""What the hardware allows: a batch's bytes moved with no episodes, fields or views."""

from collections.abc import Callable

import torch
import triton.language as tl
from torch import Tensor

from rlbuffers.ops.launch import Launcher, kernel, programs_for, tile_shape


@kernel()
def _gather(
    arena_ptr: tl.tensor,
    out_ptr: tl.tensor,
    picked_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    step: tl.int64,
    rows: tl.int64,
    slots: tl.int64,
    ROW_WORDS: tl.constexpr,
    WORDS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    """out[slot] = WORDS words from a random row. With step 0, `picked` gets the rows."""
    CHUNKS: tl.constexpr = (WORDS + TILE_COLUMNS - 1) // TILE_COLUMNS
    program = tl.program_id(0).to(tl.int64)
    slot = program // CHUNKS * TILE_ROWS + tl.arange(0, TILE_ROWS)
    word = (program % CHUNKS * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS))[None, :]
    mixed = ((tl.load(seed_ptr) + slot) * 0x2545F491) & 0x7FFFFFFF
    row = (((mixed ^ (mixed >> 15)) * 0x2C1B3C6D) & 0x7FFFFFFF).to(tl.int32) % rows.to(tl.int32)
    inside = (slot < slots)[:, None] & (word < WORDS)
    value = tl.load(arena_ptr + row[:, None].to(tl.int64) * ROW_WORDS + word, mask=inside)
    tl.store(out_ptr + slot[:, None] * WORDS + word, value, mask=inside)
    if step == 0:
        tl.store(picked_ptr + slot, row, mask=slot < slots)
    elif program == tl.num_programs(0) - 1:
        tl.store(seed_ptr, (tl.load(seed_ptr) + step) & 0x7FFFFFFF)


def bare_gather(arena: Tensor, slots: int, nbytes: int, device: torch.device) -> Callable[[], None]:
    """One kernel that copies `nbytes` from each of `slots` new random rows of `arena`, into memory
    that is ready for them. `arena` is [rows, bytes]."""
    words, source = -(-nbytes // 8), arena.view(torch.int64)
    rows = len(source) - programs_for(words, source.shape[1])
    out = torch.empty(slots, words, dtype=torch.int64, device=device)
    picked, seed = (torch.ones(n, dtype=torch.int64, device=device) for n in (slots, 1))
    height, width = tile_shape(words, 8)
    shape = {"ROW_WORDS": source.shape[1], "WORDS": words}
    launch = Launcher(_gather, device, **shape, TILE_ROWS=height, TILE_COLUMNS=width)
    programs = programs_for(slots, height) * programs_for(words, width)

    launch(programs, source, out, picked, seed, 0, rows, slots)
    starts = picked.to(source.device)[:, None] * source.shape[1]
    right = source.view(-1)[starts + torch.arange(words, device=source.device)]
    if not torch.equal(out.cpu(), right.cpu()):
        raise AssertionError("The bare gather returned wrong data.")
    return lambda: launch(programs, source, out, picked, seed, slots, rows, slots)


def plain_copy(nbytes: int, device: torch.device) -> Callable[[], Tensor]:
    """One contiguous copy from pinned memory."""
    source = torch.ones(nbytes, dtype=torch.uint8, pin_memory=True)
    target = torch.empty_like(source, device=device)
    return lambda: target.copy_(source, non_blocking=True)
