"""`Chunk`: steps as one string of bytes. `Received` has the chunks that a buffer has had.

HEAD        which recorder made it, its number, and the sizes
signature   the fields as JSON, padded to 8 bytes
entries     for each step in time order: an ENTRY, its rewards and discounts, and padding
rows        plain rows: for each step that is kept, any opening stack and then its own
checksum    the 64-bit XXH3 of all that
"""

import bisect
import collections
import json
import struct
from typing import Any, NamedTuple

import numpy as np
import xxhash

from rlbuffers.memory.layout import round_up
from rlbuffers.memory.nest import named_fields
from rlbuffers.replay.layout.schema import Schema, without

_MAGIC, _VERSION = b"RLBCHUNK", 1
_HEAD = struct.Struct("<8s8q")  # the magic, the version, and then the sizes in `Chunk.__init__`
_DIGEST_BYTES = 8
MOST_NUMBERS = 1 << 62  # of recorders, and of a recorder's chunks

# `priority` is negative where none was given. `write.outcome` explains the outcome.
ENTRY = np.dtype([("ring", np.int32), ("outcome", np.int32), ("priority", np.float64)])
ENTRY_BYTES = ENTRY.itemsize


class Body(NamedTuple):
    """Where the entries of a chunk are, which its rows follow."""

    signature: bytes
    address: int
    nbytes: int
    entries: int
    rows: int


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
        self._body = Body(data[_HEAD.size : first], address, body_bytes, entries, rows)

    def to_bytes(self) -> bytes:
        return self._data

    def __len__(self) -> int:
        return self._steps

    def __reduce__(self) -> tuple[Any, ...]:
        return Chunk, (self._data,)

    def __repr__(self) -> str:
        return f"Chunk({self.number}: {len(self):,} steps of {self.rings:,} environments)"


Chunk.__module__ = "rlbuffers"  # for pickles


def body_of(chunk: Chunk) -> Body:
    return chunk._body  # noqa: SLF001


def assembled(
    *,
    recorder: int,
    number: int,
    rings: int,
    steps: int,
    fields: bytes,
    entries: np.ndarray,
    rows: np.ndarray,
) -> Chunk:
    """`fields` is their `signature`."""
    sizes = (steps, len(entries), len(rows), len(fields))
    head = _HEAD.pack(_MAGIC, _VERSION, recorder, number, rings, *sizes)
    parts: list[Any] = [head, fields, entries.reshape(-1).data, rows.reshape(-1).data]
    digest = xxhash.xxh3_64()
    for part in parts:
        digest.update(part)
    return Chunk(b"".join([*parts, digest.digest()]))


def entry_bytes(schema: Schema) -> int:
    return ENTRY_BYTES + round_up(4 * schema.record_floats, 8)


def signature(schema: Schema, agents: tuple[Any, ...] | None) -> bytes:
    """All that a recorder and a buffer must agree on. The codec is the buffer's own affair."""
    fields = without(schema.fields, "compress")
    described = {n: repr(f) for name, nest in fields.items() for n, f in named_fields(nest, name)}
    described |= {"agents": repr(agents)} if agents else {}
    data = json.dumps(described).encode()
    return data.ljust(round_up(len(data), 8))


def difference(theirs: bytes, ours: bytes) -> str:
    """The difference between two signatures, in words."""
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


_MOST_GAPS = 1024  # in one recorder's numbers; beyond them, the oldest is given up
_MOST_RECORDERS = 16_384  # beyond them, the one that has been silent for longest is forgotten
_MOST_SAVED_NUMBERS = 20_000  # so that they fit in a snapshot's header

# Of one recorder's chunks: the lowest number of which it is still known whether it has come; and
# the first and the end of each run of numbers that have come, ascending.
_Numbers = tuple[int, tuple[int, ...]]
_NONE: _Numbers = (0, ())


class Received:
    """Remembers the numbers of the chunks that have come, in bounded memory."""

    def __init__(self) -> None:
        self._recorders: collections.OrderedDict[int, _Numbers] = collections.OrderedDict()

    def has(self, recorder: int, number: int) -> bool:
        known_from, edges = self._recorders.get(recorder, _NONE)
        if number < known_from:
            raise ValueError(
                f"Chunk {number:,} comes too late to tell whether the buffer has had it: there "
                f"have been over {_MOST_GAPS:,} gaps in its recorder's chunks since. Send them "
                f"more nearly in order."
            )
        return bisect.bisect_right(edges, number) % 2 == 1

    def note(self, recorder: int, number: int) -> None:
        """Noting a chunk twice is the same as once."""
        known_from, edges = self._recorders.get(recorder, _NONE)
        if edges and edges[-1] == number:  # the usual case: it is the next in order
            self._recorders[recorder] = (known_from, (*edges[:-1], number + 1))
        elif (place := bisect.bisect_right(edges, number)) % 2 == 0 and number >= known_from:
            before, after = edges[:place], edges[place:]
            before = before[:-1] if before and before[-1] == number else (*before, number)
            after = after[1:] if after and after[0] == number + 1 else (number + 1, *after)
            edges = before + after
            if len(edges) > 2 * (_MOST_GAPS + 1):
                edges = edges[2:]
                known_from = edges[0]
            self._recorders[recorder] = (known_from, edges)
        self._recorders.move_to_end(recorder)
        if len(self._recorders) > _MOST_RECORDERS:
            self._recorders.popitem(last=False)

    def as_lists(self) -> list[list[int]]:
        """[recorder, known_from, *edges] for as many of the latest recorders as a header holds."""
        lists, room = [], _MOST_SAVED_NUMBERS
        for recorder, (known_from, edges) in reversed(self._recorders.items()):
            room -= 2 + len(edges)
            if room < 0:
                break
            lists.append([recorder, known_from, *edges])
        return lists[::-1]

    @classmethod
    def from_lists(cls, lists: Any) -> "Received":
        """Raises `ValueError` or `TypeError` on what `as_lists` could not have given."""
        received = cls()
        for numbers in lists:
            is_whole = all(type(number) is int and 0 <= number < 2**63 for number in numbers)
            edges = numbers[2:]
            if not (is_whole and edges and len(edges) % 2 == 0 and edges == sorted(set(edges))):
                raise ValueError("its list of chunks is inconsistent")
            received._recorders[numbers[0]] = (numbers[1], tuple(edges))
        return received
