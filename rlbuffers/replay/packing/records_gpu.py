"""Makes frames from records on the GPU. A program does one segment, with two prefix sums."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlbuffers.ops.launch import Launcher, kernel
from rlbuffers.replay.layout import segments

_TILE_BYTES = tl.constexpr(segments.TILE_BYTES)
_TILE_WORDS = tl.constexpr(segments.TILE_WORDS)
_TILES = tl.constexpr(segments.SEGMENT_TILES)
_WORDS = tl.constexpr(segments.SEGMENT_TILES * segments.TILE_WORDS)


@triton.jit
def unpacked_segment(
    reference_ptr: tl.tensor, segment: tl.tensor, frame_tiles: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    """word[i] = the record's next word where the masks have bit i, else the key's word i.

    The result is a segment of int32 words. It is zeros past the frame's end, unless `wanted`, and
    for a row that was never written.
    """
    key = tl.load(reference_ptr, mask=wanted, other=0)
    record = tl.load(reference_ptr + 1 + segment, mask=wanted, other=0)
    masks_ptr = record.to(tl.pointer_type(tl.uint8))
    tiles = tl.minimum(frame_tiles - segment * _TILES, _TILES).to(tl.int32)
    tile, word, groups = tl.arange(0, _TILES), tl.arange(0, _TILE_WORDS)[None, :], (tiles + 7) // 8
    inside = (tile < tiles) & (key != 0)

    tile_bit = tl.load(masks_ptr + tile // 8, mask=inside, other=0).to(tl.int32) >> (tile % 8) & 1
    mask_ptr = masks_ptr + groups + (tl.cumsum(tile_bit, 0) - tile_bit)
    mask = tl.load(mask_ptr, mask=tile_bit != 0, other=0).to(tl.int32)
    counts = _count_bits(mask)
    first = (groups + tl.sum(tile_bit, 0) + 3) // 4 + (tl.cumsum(counts, 0) - counts)
    place = first[:, None] + _count_bits(mask[:, None] & ((1 << word) - 1))
    differs = (mask[:, None] >> word & 1) != 0
    own = tl.load(record.to(tl.pointer_type(tl.int32)) + place, mask=differs, other=0)

    key_ptr = tl.multiple_of(key.to(tl.pointer_type(tl.int32)), 16) + segment * _WORDS
    usual = tl.load(key_ptr + tile[:, None] * _TILE_WORDS + word, mask=inside[:, None], other=0)
    return tl.reshape(tl.where(differs, own, usual), [_WORDS])


@triton.jit
def _count_bits(byte: tl.tensor) -> tl.tensor:
    pairs = byte - (byte >> 1 & 0x55)
    fours = (pairs & 0x33) + (pairs >> 2 & 0x33)
    return (fours + (fours >> 4)) & 0x0F


@kernel()
def _unpack_frames(references_ptr: tl.tensor, frames_ptr: tl.tensor, tiles: tl.int64) -> None:
    """frames[i] = the frame that references[i] stands for. Each has `tiles` tiles."""
    program, segments = tl.program_id(0).to(tl.int64), (tiles + _TILES - 1) // _TILES
    frame, segment = program // segments, program % segments
    reference_ptr = references_ptr.to(tl.pointer_type(tl.int64)) + frame * (1 + segments)
    words = unpacked_segment(reference_ptr, segment, tiles, frame >= 0)
    word = segment * _WORDS + tl.arange(0, _WORDS)
    out_ptr = frames_ptr.to(tl.pointer_type(tl.int32)) + frame * tiles * _TILE_WORDS + word
    tl.store(out_ptr, words, mask=word < tiles * _TILE_WORDS)


class UnpackFrames:
    def __init__(self, device: torch.device) -> None:
        self._launch = Launcher(_unpack_frames, device)

    def __call__(self, references: Tensor, frames: Tensor) -> None:
        """Both are [n, bytes] uint8."""
        count, frame_bytes = frames.shape
        programs = count * segments.segment_count(frame_bytes)
        self._launch(programs, references, frames, frame_bytes // segments.TILE_BYTES)
