"""Makes deltas, and frames from them. Frames and keyframes are padded to whole tiles."""

from typing import Any

import numpy as np

from rlbuffers.replay.codecs.delta.format import SEGMENT_BYTES, TILE_BYTES, WORD_BYTES
from rlbuffers.replay.jit import (
    address,
    copy_bytes,
    count_bits,
    differing_words,
    inlined,
    lean_kernel,
    lowest_bit,
    pointer_to,
    prefetch,
    zero_bytes,
)

_READ_AHEAD = 512  # bytes


@inlined
def segment_tiles(frame_bytes: int, start: int) -> int:
    """How many tiles the segment has that begins at byte `start`."""
    return (min(frame_bytes - start, SEGMENT_BYTES) + TILE_BYTES - 1) // TILE_BYTES


@inlined
def pack_segment(delta: int, segment: int, keyframe: int, tiles: int) -> tuple[int, int]:
    """Writes a delta. Returns the address of its end, and how many words it has."""
    out, masks_end = pointer_to(delta, np.uint8), (tiles + 7) // 8
    for first in range(0, tiles, 8):
        bits = 0
        for tile in range(first, min(first + 8, tiles)):
            mask = differing_words(segment + tile * TILE_BYTES, keyframe + tile * TILE_BYTES)
            out[masks_end] = mask  # an empty one is overwritten, which is faster than a branch
            masks_end += mask != 0
            bits |= (mask != 0) << (tile - first)
        out[first // 8] = bits
    zero_bytes(delta + masks_end, WORD_BYTES)
    first_word = delta + _whole_words(masks_end)
    end = _move_words(delta, segment, tiles, True)
    return end, (end - first_word) // WORD_BYTES


def decode_frame(frame: int, reference: int, frame_bytes: int, upcoming: int) -> None:
    """The codec's `cpu_decoder`."""
    if upcoming:
        first_delta = pointer_to(upcoming, np.int64)[1]
        for line in range(0, _READ_AHEAD, 64):
            prefetch(first_delta + line)
    addresses = pointer_to(reference, np.int64)
    for number, start in enumerate(range(0, frame_bytes, SEGMENT_BYTES)):
        tiles = segment_tiles(frame_bytes, start)
        copy_bytes(frame + start, addresses[0] + start, tiles * TILE_BYTES)
        _move_words(addresses[1 + number], frame + start, tiles, False)


@lean_kernel
def pack_chain(frames: np.ndarray, deltas: np.ndarray) -> int:
    """Packs `frames[1:]`, each against the one before it. Returns the bytes written."""
    frame_bytes, delta = frames.shape[1], address(deltas)
    for i in range(1, len(frames)):
        for start in range(0, frame_bytes, SEGMENT_BYTES):
            segment = address(frames) + i * frame_bytes + start
            tiles = segment_tiles(frame_bytes, start)
            delta, _ = pack_segment(delta, segment, segment - frame_bytes, tiles)
    return delta - address(deltas)


@lean_kernel
def unpack_chain(deltas: np.ndarray, nbytes: int, frames: np.ndarray) -> bool:
    """The reverse, for deltas from a file. Returns whether they fit `frames` and `nbytes`.

    One delta is read before its length is known, so `deltas` has `LARGEST_DELTA` spare bytes.
    """
    frame_bytes, used = frames.shape[1], 0
    for i in range(1, len(frames)):
        frame = address(frames) + i * frame_bytes
        copy_bytes(frame, frame - frame_bytes, frame_bytes)
        for start in range(0, frame_bytes, SEGMENT_BYTES):
            tiles = segment_tiles(frame_bytes, start)
            if used >= nbytes or np.int64(deltas[used + (tiles - 1) // 8]) >> (tiles - 1) % 8 > 1:
                return False  # there is no delta, or it has a bit for a tile past the end
            end = _move_words(address(deltas) + used, frame + start, tiles, False)
            used = end - address(deltas)
    return used == nbytes


@inlined
def _move_words(delta: int, segment: int, tiles: int, into_delta: bool) -> int:
    """Copies the words that the delta's masks name. Returns the address of its end."""
    masks, groups = pointer_to(delta, np.uint8), (tiles + 7) // 8
    changed_tiles = 0
    for group in range(groups):
        changed_tiles += count_bits(masks[group])
    next_mask, packed = groups, delta + _whole_words(groups + changed_tiles)
    for group in range(groups):
        bits = np.int64(masks[group])
        while bits:
            tile = segment + (8 * group + lowest_bit(bits)) * TILE_BYTES
            mask: Any = np.int64(masks[next_mask])
            bits, next_mask = bits & (bits - 1), next_mask + 1
            if mask == 0xFF:
                _move(packed, tile, TILE_BYTES, into_delta)
                mask, packed = 0, packed + TILE_BYTES
            while mask:
                _move(packed, tile + lowest_bit(mask) * WORD_BYTES, WORD_BYTES, into_delta)
                mask, packed = mask & (mask - 1), packed + WORD_BYTES
    return packed


@inlined
def _move(packed: int, plain: int, nbytes: int, into_delta: bool) -> None:
    copy_bytes(packed if into_delta else plain, plain if into_delta else packed, nbytes)


@inlined
def _whole_words(nbytes: int) -> int:
    return (nbytes + WORD_BYTES - 1) // WORD_BYTES * WORD_BYTES
