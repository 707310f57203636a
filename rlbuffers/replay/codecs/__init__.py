"""The codecs, and which one a buffer's fields ask for."""

from rlbuffers.replay.codecs.delta.codec import Delta
from rlbuffers.replay.codecs.delta.format import compressed_leaves
from rlbuffers.replay.codecs.plain import Plain
from rlbuffers.replay.layout.schema import Schema


def codec_for(schema: Schema) -> type[Plain | Delta]:
    return Delta if compressed_leaves(schema) else Plain
