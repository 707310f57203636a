"""Makes records, and frames from them. Frames and keys are padded to whole tiles."""

from typing import Any

import numpy as np

from rlbuffers.replay.jit import (
    address,
    copy_bytes,
    count_bits,
    differing_words,
    inlined,
    lean_kernel,
    lowest_bit,
    pointer_to,
    zero_bytes,
)
from rlbuffers.replay.layout.segments import SEGMENT_BYTES, TILE_BYTES, WORD_BYTES


@inlined
def segment_tiles(frame_bytes: int, start: int) -> int:
    """How many the segment has that begins at byte `start`."""
    return (min(frame_bytes - start, SEGMENT_BYTES) + TILE_BYTES - 1) // TILE_BYTES


@inlined
def pack_segment(record: int, segment: int, key: int, tiles: int) -> tuple[int, int]:
    """Writes a record. Returns the address of its end, and how many words it has."""
    out, masks_end = pointer_to(record, np.uint8), (tiles + 7) // 8
    for first in range(0, tiles, 8):
        bits = 0
        for tile in range(first, min(first + 8, tiles)):
            mask = differing_words(segment + tile * TILE_BYTES, key + tile * TILE_BYTES)
            out[masks_end] = mask  # an empty one is overwritten, which is faster than a branch
            masks_end += mask != 0
            bits |= (mask != 0) << (tile - first)
        out[first // 8] = bits
    zero_bytes(record + masks_end, WORD_BYTES)
    first_word = record + _whole_words(masks_end)
    end = _move_words(record, segment, tiles, True)
    return end, (end - first_word) // WORD_BYTES


@inlined
def unpack_frame(frame: int, reference: int, frame_bytes: int) -> None:
    addresses = pointer_to(reference, np.int64)
    for number, start in enumerate(range(0, frame_bytes, SEGMENT_BYTES)):
        tiles = segment_tiles(frame_bytes, start)
        copy_bytes(frame + start, addresses[0] + start, tiles * TILE_BYTES)
        _move_words(addresses[1 + number], frame + start, tiles, False)


@lean_kernel
def unpack_frames(references: np.ndarray, frames: np.ndarray) -> None:
    """Both are [n, bytes] uint8."""
    for i in range(len(frames)):
        frame, reference = frames.shape[1] * i, references.shape[1] * i
        unpack_frame(address(frames) + frame, address(references) + reference, frames.shape[1])


@lean_kernel
def pack_chain(frames: np.ndarray, records: np.ndarray) -> int:
    """Packs `frames[1:]`, each with the one before it as its key. Returns the bytes written."""
    frame_bytes, record = frames.shape[1], address(records)
    for i in range(1, len(frames)):
        for start in range(0, frame_bytes, SEGMENT_BYTES):
            segment = address(frames) + i * frame_bytes + start
            tiles = segment_tiles(frame_bytes, start)
            record, _ = pack_segment(record, segment, segment - frame_bytes, tiles)
    return record - address(records)


@lean_kernel
def unpack_chain(records: np.ndarray, nbytes: int, frames: np.ndarray) -> bool:
    """The reverse, for records from a file. Returns whether they fit `frames` and `nbytes`.

    One record is read before its length is known, so `records` has `LARGEST_RECORD` spare bytes.
    """
    frame_bytes, used = frames.shape[1], 0
    for i in range(1, len(frames)):
        frame = address(frames) + i * frame_bytes
        copy_bytes(frame, frame - frame_bytes, frame_bytes)
        for start in range(0, frame_bytes, SEGMENT_BYTES):
            tiles = segment_tiles(frame_bytes, start)
            if used >= nbytes or np.int64(records[used + (tiles - 1) // 8]) >> (tiles - 1) % 8 > 1:
                return False  # there is no record, or it has a bit for a tile past the end
            end = _move_words(address(records) + used, frame + start, tiles, False)
            used = end - address(records)
    return used == nbytes


@inlined
def _move_words(record: int, segment: int, tiles: int, into_record: bool) -> int:
    """Copies the words that the record's masks name. Returns the address of its end."""
    masks, groups = pointer_to(record, np.uint8), (tiles + 7) // 8
    changed_tiles = 0
    for group in range(groups):
        changed_tiles += count_bits(masks[group])
    next_mask, packed = groups, record + _whole_words(groups + changed_tiles)
    for group in range(groups):
        bits = np.int64(masks[group])
        while bits:
            tile = segment + (8 * group + lowest_bit(bits)) * TILE_BYTES
            mask: Any = np.int64(masks[next_mask])
            bits, next_mask = bits & (bits - 1), next_mask + 1
            if mask == 0xFF:
                _move(packed, tile, TILE_BYTES, into_record)
                mask, packed = 0, packed + TILE_BYTES
            while mask:
                _move(packed, tile + lowest_bit(mask) * WORD_BYTES, WORD_BYTES, into_record)
                mask, packed = mask & (mask - 1), packed + WORD_BYTES
    return packed


@inlined
def _move(packed: int, plain: int, nbytes: int, into_record: bool) -> None:
    copy_bytes(packed if into_record else plain, plain if into_record else packed, nbytes)


@inlined
def _whole_words(nbytes: int) -> int:
    return (nbytes + WORD_BYTES - 1) // WORD_BYTES * WORD_BYTES
