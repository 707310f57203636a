"""`Chunk`: steps as one string of bytes.

HEAD        which recorder made it, its number, and the sizes
signature   the fields as JSON, padded to 8 bytes
entries     for each step in time order: an ENTRY, its rewards and discounts, and padding
rows        plain rows: for each step that is kept, any opening stack and then its own
checksum    the 64-bit XXH3 of all that
"""

import json
import struct
from typing import Any

import numpy as np
import xxhash

from rlbuffers.memory.layout import round_up
from rlbuffers.memory.nest import named_fields
from rlbuffers.replay.layout.index import FLAG_BITS
from rlbuffers.replay.layout.schema import Schema, without
from rlbuffers.replay.settings import Settings

_MAGIC, _VERSION = b"RLBCHUNK", 1
_HEAD = struct.Struct("<8s8q")  # the magic, the version, and then the sizes in `Chunk.__init__`
_DIGEST_BYTES = 8
MOST_NUMBERS = 1 << 62  # of recorders, and of a recorder's chunks

# `priority` is negative where none was given.
ENTRY = np.dtype([("ring", np.int32), ("flags", np.int32), ("priority", np.float64)])
ENTRY_BYTES = ENTRY.itemsize

# An entry has the flags of its mark, where LIVE says that the step is kept. Then these:
CONTINUES = 1 << FLAG_BITS  # its obs is the ring's latest next_obs
OPENS = 2 << FLAG_BITS  # the rows of that obs come first
BAD = 4 << FLAG_BITS  # it was dropped for a bad value
ALL_FLAGS = 2 * BAD - 1


class Chunk:
    """What `Recorder.take` gives, and `ReplayBuffer.extend` takes. `len` is its number of steps."""

    def __init__(self, data: bytes | bytearray | memoryview) -> None:
        """Reads what `to_bytes` gave. Damaged bytes raise `ValueError`."""
        if not isinstance(data, bytes | bytearray | memoryview):
            raise ValueError(f"A chunk is a Chunk or its bytes, not a {type(data).__name__}.")
        self._data = data = bytes(data)
        if not data.startswith(_MAGIC) or len(data) < _HEAD.size + _DIGEST_BYTES:
            raise ValueError("These bytes are no chunk, or it is cut short.")
        _, version, *sizes = _HEAD.unpack_from(data)
        if version != _VERSION:
            raise ValueError(
                f"The chunk has version {version}, and this release reads {_VERSION}. Either it is "
                f"damaged, or the actors run another release."
            )
        if xxhash.xxh3_64_digest(memoryview(data)[:-_DIGEST_BYTES]) != data[-_DIGEST_BYTES:]:
            raise ValueError("The chunk is damaged or cut short: its checksum does not match.")
        if not 0 <= min(sizes) <= max(sizes) < MOST_NUMBERS:
            raise ValueError("The chunk is damaged: its sizes are impossible.")
        self.recorder, self.number, self.rings, self._steps, entries, rows, signature_bytes = sizes
        first = _HEAD.size + signature_bytes
        address = np.frombuffer(data, np.uint8).ctypes.data + min(first, len(data))
        body_bytes = len(data) - _DIGEST_BYTES - first
        self._body = data[_HEAD.size : first], address, body_bytes, entries, rows

    def to_bytes(self) -> bytes:
        return self._data

    def __len__(self) -> int:
        return self._steps

    def __reduce__(self) -> tuple[Any, ...]:
        return Chunk, (self._data,)

    def __repr__(self) -> str:
        return f"Chunk({self.number}: {len(self):,} steps of {self.rings:,} environments)"


Chunk.__module__ = "rlbuffers"  # for pickles


def body_of(chunk: Chunk) -> tuple[bytes, int, int, int, int]:
    """Its signature; the address and bytes of what follows; and its counts of entries and rows."""
    return chunk._body  # noqa: SLF001


def assembled(
    name: tuple[int, int, int], steps: int, fields: bytes, entries: np.ndarray, rows: np.ndarray
) -> Chunk:
    """`name` is the recorder's id, the chunk's number, and the number of rings."""
    head = _HEAD.pack(_MAGIC, _VERSION, *name, steps, len(entries), len(rows), len(fields))
    parts: list[Any] = [head, fields, entries.reshape(-1).data, rows.reshape(-1).data]
    digest = xxhash.xxh3_64()
    for part in parts:
        digest.update(part)
    return Chunk(b"".join([*parts, digest.digest()]))


def entry_bytes(schema: Schema) -> int:
    return ENTRY_BYTES + round_up(4 * schema.record_floats, 8)


def signature(settings: Settings) -> bytes:
    """All that a recorder and a buffer must agree on. Frames are compressed only in the buffer."""
    fields = without(settings.schema.fields, "compress")
    described = {n: repr(f) for name, nest in fields.items() for n, f in named_fields(nest, name)}
    described |= {"agents": repr(settings.agents)} if settings.agents else {}
    data = json.dumps(described).encode()
    return data.ljust(round_up(len(data), 8))


def difference(theirs: bytes, ours: bytes) -> str:
    """Between two signatures, in words."""
    try:
        there, here = (dict(json.loads(each)) for each in (theirs, ours))
    except (ValueError, TypeError, RecursionError):
        return "their description is damaged"
    found = [
        f"{name} is {there.get(name, 'missing')} there and {here.get(name, 'missing')} here"
        for name in here | there
        if there.get(name) != here.get(name)
    ]
    return "; ".join(found[:3]) or "they are in another order"
