"""Changes a GPU engine's tables on the stream, so between the samples before and after."""

import torch
import triton.language as tl
from torch import Tensor

from rlbuffers.ops.launch import Launcher, kernel, programs_for, tile_shape
from rlbuffers.replay.layout import index as ix
from rlbuffers.replay.layout.gpu import holds, word_of
from rlbuffers.replay.store.journal import COPY, LARGEST_COPY, PATCH

_PATCH_TILE = 256
_PATCH_WORDS = tl.constexpr(PATCH.itemsize // 8)
_PATCH_WORD = tl.constexpr(ix.word_of(PATCH, "word"))
_PATCH_VALUE = tl.constexpr(ix.word_of(PATCH, "value"))


@kernel()
def _write_journal(
    arena_ptr: tl.tensor,
    index_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    patches_ptr: tl.tensor,
    row_count: tl.int64,
    patch_count: tl.int64,
    WORDS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    PATCH_TILE: tl.constexpr,
) -> None:
    """arena[targets[i]] = rows[i], and index[patch.word] = patch.value.

    The first programs copy rows, and the others apply patches.
    """
    CHUNKS: tl.constexpr = (WORDS + TILE_COLUMNS - 1) // TILE_COLUMNS
    program = tl.program_id(0).to(tl.int64)
    row_programs = (row_count + TILE_ROWS - 1) // TILE_ROWS * CHUNKS
    if program < row_programs:
        entry = program // CHUNKS * TILE_ROWS + tl.arange(0, TILE_ROWS)
        word = (program % CHUNKS * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS))[None, :]
        inside = (entry < row_count)[:, None] & (word < WORDS)
        target = tl.load(targets_ptr + entry, mask=entry < row_count, other=0)
        value = tl.load(
            rows_ptr.to(tl.pointer_type(tl.int64)) + entry[:, None] * WORDS + word, mask=inside
        )
        out_ptr = arena_ptr.to(tl.pointer_type(tl.int64)) + target[:, None] * WORDS + word
        tl.store(out_ptr, value, mask=inside)
    else:
        patch = (program - row_programs) * PATCH_TILE + tl.arange(0, PATCH_TILE)
        used = patch < patch_count
        patch_ptr = patches_ptr + _PATCH_WORDS * patch
        patched_word = tl.load(patch_ptr + _PATCH_WORD, mask=used, other=0)
        patched_value = tl.load(patch_ptr + _PATCH_VALUE, mask=used)
        tl.store(index_ptr + patched_word, patched_value, mask=used)


@kernel(unaligned=("keys_ptr", "values_ptr"))
def _rewrite(
    arena_ptr: tl.tensor,
    index_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    values_ptr: tl.tensor,
    count: tl.int64,
    row_bytes: tl.int64,
    offset: tl.int64,
    BYTES: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    """arena[row of keys[i], offset : offset + BYTES] = values[i], where the key is still held."""
    CHUNKS: tl.constexpr = (BYTES + TILE_COLUMNS - 1) // TILE_COLUMNS
    program = tl.program_id(0).to(tl.int64)
    entry = program // CHUNKS * TILE_ROWS + tl.arange(0, TILE_ROWS)
    byte = (program % CHUNKS * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS))[None, :]
    key = tl.load(keys_ptr + entry, mask=entry < count, other=-1)
    inside = holds(index_ptr, key, entry < count)[:, None] & (byte < BYTES)
    value = tl.load(values_ptr + entry[:, None] * BYTES + byte, mask=inside)
    row = key % tl.load(index_ptr + word_of("header", "rows"))
    tl.store(arena_ptr + row[:, None] * row_bytes + offset + byte, value, mask=inside)


class WriteJournal:
    def __init__(self, row_bytes: int, device: torch.device) -> None:
        words = row_bytes // 8
        self._rows, columns = tile_shape(words, 8)
        self._chunks = programs_for(words, columns)
        self._launch = Launcher(
            _write_journal,
            device,
            WORDS=words,
            TILE_ROWS=self._rows,
            TILE_COLUMNS=columns,
            PATCH_TILE=_PATCH_TILE,
        )

    def __call__(
        self, arena: Tensor, index: Tensor, journal: tuple[Tensor, ...], rows: int, patches: int
    ) -> None:
        """`journal` is its rows, targets and patches, of which `rows` and `patches` are used."""
        programs = programs_for(rows, self._rows) * self._chunks
        programs += programs_for(patches, _PATCH_TILE)
        self._launch(programs, arena, index, *journal, rows, patches)


class RewriteLeaf:
    """Writes one leaf of the transitions that are still there. No key may come twice."""

    def __init__(self, nbytes: int, device: torch.device) -> None:
        self._rows, columns = tile_shape(nbytes, 1)
        self._chunks = programs_for(nbytes, columns)
        self._launch = Launcher(
            _rewrite, device, BYTES=nbytes, TILE_ROWS=self._rows, TILE_COLUMNS=columns
        )

    def __call__(
        self, arena: Tensor, index: Tensor, keys: Tensor, values: Tensor, offset: int
    ) -> None:
        programs = programs_for(len(keys), self._rows) * self._chunks
        self._launch(programs, arena, index, keys, values, len(keys), arena.shape[1], offset)


_ENTRY_WORDS = tl.constexpr(COPY.itemsize // 8)
_TARGET = tl.constexpr(ix.word_of(COPY, "target"))
_SOURCE = tl.constexpr(ix.word_of(COPY, "source"))
_NBYTES = tl.constexpr(ix.word_of(COPY, "nbytes"))
_WORDS = tl.constexpr(LARGEST_COPY // 4)


@kernel()
def make_copies(payload_ptr: tl.tensor, table_ptr: tl.tensor) -> None:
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


def address_on(device: torch.device, memory: Tensor) -> int:
    """Where the device's kernels see the memory. For pinned memory, asking waits for the GPU."""
    if memory.is_cuda:
        return memory.data_ptr()
    out = torch.zeros(1, dtype=torch.int64, device=device)
    Launcher(_address_of, device)(1, memory, out)
    return int(out)
