"""How a compressed frame is divided, and what stands for it in the arena.

A frame is cut into segments of 4,096 bytes, a segment into tiles of 32, and a tile into 8 words.
Each segment has a record of the words in which it differs from a key frame:

    tile bits    a bit for each tile, set if it has such a word; padded to a byte
    word masks   a byte for each of those tiles, with a bit for each of its words
    padding      to a multiple of 4 bytes
    words        those that differ, in order

Bits count from the lowest. In the arena, a row has a reference in the place of the frame: the
address of the key frame, and then that of each record. Snapshot files hold records too, so another
kind of record needs another name there.
"""

from rlbuffers.memory.layout import round_up

WORD_BYTES = 4
TILE_WORDS = 8
SEGMENT_TILES = 128
TILE_BYTES = TILE_WORDS * WORD_BYTES
SEGMENT_BYTES = SEGMENT_TILES * TILE_BYTES
LARGEST_RECORD = SEGMENT_TILES // 8 + SEGMENT_TILES + SEGMENT_BYTES


def padded_bytes(frame_bytes: int) -> int:
    """Of a frame that zeros fill up to whole tiles. Key frames have this size."""
    return round_up(frame_bytes, TILE_BYTES)


def segment_count(frame_bytes: int) -> int:
    return -(-frame_bytes // SEGMENT_BYTES)


def reference_bytes(frame_bytes: int) -> int:
    return 8 * (1 + segment_count(frame_bytes))


def most_record_bytes(frame_bytes: int) -> int:
    """What the records of a frame take if all its words differ, as those of noise do."""
    whole, rest = divmod(frame_bytes, SEGMENT_BYTES)
    tiles = -(-rest // TILE_BYTES)
    masks = round_up(-(-tiles // 8) + tiles, WORD_BYTES)
    return whole * LARGEST_RECORD + masks + round_up(rest, WORD_BYTES)
