"""How Triton kernels hand over priorities: as the bits of a float64, which order as it does."""

import struct

import triton
import triton.language as tl

from rlbuffers.replay.layout import tree
from rlbuffers.replay.layout.index import word_of
from rlbuffers.replay.layout.index_gpu import setting

TOUCH_WORDS = tl.constexpr(tree.TOUCH.itemsize // 8)
TOUCH_PRIORITY = tl.constexpr(word_of(tree.TOUCH, "priority"))
_MAX_PRIORITY_BITS = tl.constexpr(struct.unpack("q", struct.pack("d", tree.MAX_PRIORITY))[0])


@triton.jit
def limited_bits(index_ptr: tl.tensor, priority: tl.tensor) -> tl.tensor:
    """Those of the nearest priority that the sampler allows."""
    bits = tl.maximum(priority, setting(index_ptr, "min_priority")).to(tl.int64, bitcast=True)
    return tl.minimum(bits, _MAX_PRIORITY_BITS)
