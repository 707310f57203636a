"""Makes frames from deltas on the GPU. A program does one segment, with two prefix sums."""

import triton
import triton.language as tl

from rlbuffers.replay.codecs.delta import format

_TILE_BYTES = tl.constexpr(format.TILE_BYTES)
_TILE_WORDS = tl.constexpr(format.TILE_WORDS)
_TILES = tl.constexpr(format.SEGMENT_TILES)
_WORDS = tl.constexpr(format.SEGMENT_TILES * format.TILE_WORDS)


@triton.jit
def decode_segment(
    stored_ptr: tl.tensor, segment: tl.tensor, frame_bytes: tl.tensor, wanted: tl.tensor
) -> tl.tensor:
    """word[i] = the delta's next word where the masks have bit i, else the keyframe's word i.

    The result is a segment of int32 words. It is zeros past the frame's end, unless `wanted`, and
    for a row that was never written.
    """
    reference_ptr = stored_ptr.to(tl.pointer_type(tl.int64))
    frame_tiles = (frame_bytes + _TILE_BYTES - 1) // _TILE_BYTES
    keyframe = tl.load(reference_ptr, mask=wanted, other=0)
    delta = tl.load(reference_ptr + 1 + segment, mask=wanted, other=0)
    masks_ptr = delta.to(tl.pointer_type(tl.uint8))
    tiles = tl.minimum(frame_tiles - segment * _TILES, _TILES).to(tl.int32)
    tile, word, groups = tl.arange(0, _TILES), tl.arange(0, _TILE_WORDS)[None, :], (tiles + 7) // 8
    inside = (tile < tiles) & (keyframe != 0)

    tile_bit = tl.load(masks_ptr + tile // 8, mask=inside, other=0).to(tl.int32) >> (tile % 8) & 1
    mask_ptr = masks_ptr + groups + (tl.cumsum(tile_bit, 0) - tile_bit)
    mask = tl.load(mask_ptr, mask=tile_bit != 0, other=0).to(tl.int32)
    counts = _count_bits(mask)
    first = (groups + tl.sum(tile_bit, 0) + 3) // 4 + (tl.cumsum(counts, 0) - counts)
    place = first[:, None] + _count_bits(mask[:, None] & ((1 << word) - 1))
    differs = (mask[:, None] >> word & 1) != 0
    own = tl.load(delta.to(tl.pointer_type(tl.int32)) + place, mask=differs, other=0)

    keyframe_ptr = tl.multiple_of(keyframe.to(tl.pointer_type(tl.int32)), 16) + segment * _WORDS
    usual = tl.load(
        keyframe_ptr + tile[:, None] * _TILE_WORDS + word, mask=inside[:, None], other=0
    )
    return tl.reshape(tl.where(differs, own, usual), [_WORDS])


@triton.jit
def _count_bits(byte: tl.tensor) -> tl.tensor:
    pairs = byte - (byte >> 1 & 0x55)
    fours = (pairs & 0x33) + (pairs >> 2 & 0x33)
    return (fours + (fours >> 4)) & 0x0F
