"""How a compressed frame is divided, and what stands for it in the arena.

A frame is cut into segments of 4,096 bytes, a segment into tiles of 32, and a tile into 8 words.
Each segment has a delta of the words in which it differs from a keyframe:

    tile bits    a bit for each tile, set if it has such a word; padded to a byte
    word masks   a byte for each of those tiles, with a bit for each of its words
    padding      to a multiple of 4 bytes
    words        those that differ, in order

Bits count from the lowest. In the arena, a row has a reference in the place of the frame: the
address of the keyframe, and then that of each delta. Snapshot files hold deltas too, so another
kind of delta needs another name there.
"""

from rlbuffers.memory.layout import round_up
from rlbuffers.replay.layout.schema import Leaf, Schema

WORD_BYTES = 4
TILE_WORDS = 8
SEGMENT_TILES = 128
TILE_BYTES = TILE_WORDS * WORD_BYTES
SEGMENT_BYTES = SEGMENT_TILES * TILE_BYTES
LARGEST_DELTA = SEGMENT_TILES // 8 + SEGMENT_TILES + SEGMENT_BYTES


def compressed_leaves(schema: Schema) -> list[Leaf]:
    return [leaf for leaf in schema.all_leaves if leaf.field.compress and leaf.frame_bytes]


def padded_bytes(frame_bytes: int) -> int:
    """The size of a frame that zeros fill up to whole tiles, as a keyframe is."""
    return round_up(frame_bytes, TILE_BYTES)


def segment_count(frame_bytes: int) -> int:
    return -(-frame_bytes // SEGMENT_BYTES)


def reference_bytes(frame_bytes: int) -> int:
    return 8 * (1 + segment_count(frame_bytes))


def most_delta_bytes(frame_bytes: int) -> int:
    """What the deltas of a frame take if all its words differ, as those of noise do."""
    whole, rest = divmod(frame_bytes, SEGMENT_BYTES)
    tiles = -(-rest // TILE_BYTES)
    masks = round_up(-(-tiles // 8) + tiles, WORD_BYTES)
    return whole * LARGEST_DELTA + masks + round_up(rest, WORD_BYTES)
