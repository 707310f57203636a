"""`Codec`: how a storage keeps plain rows in its arena. `replay.codecs` has the implementations."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlbuffers.replay.layout.schema import Leaf, RowFormat, Schema
from rlbuffers.replay.layout.spec import Spec
from rlbuffers.replay.store.journal import Copies, Journal, journal_sizes
from rlbuffers.replay.store.rows import Rows

Fill = Callable[[np.ndarray], None]  # reads the next bytes of a file into a contiguous array

_FILE_CHUNK_BYTES = 1 << 20  # of plain rows; the snapshot format fixes this


def file_chunk_rows(schema: Schema) -> int:
    return max(1, _FILE_CHUNK_BYTES // schema.row_bytes)


class Codec(ABC):
    """Writers make plain rows. `encode` turns them into the arena's, and gathers call a decoder.

    `encoded` has the leaves that need the decoder, with the bytes that stand for a frame in the
    arena. The constructor only works out sizes; `attach` takes the memory.
    """

    stores_plain_rows = False  # so that they can be written to the arena directly
    table_bytes = 0  # of host memory, which `attach` takes
    most_copies = 0  # that `encode` lists for one journal

    def __init__(self, spec: Spec, encoded: Mapping[Leaf, int]) -> None:
        self.spec = spec
        self.format = RowFormat(spec.schema.all_leaves, encoded)
        self.payload_bytes = journal_sizes(spec).targets * self.format.row_bytes

    def attach(self, rows: Rows, arena: Tensor) -> None:
        self._plain = np.zeros((journal_sizes(self.spec).targets, self.spec.schema.row_bytes), "u1")

    def plain_rows(self, payload: np.ndarray) -> np.ndarray:
        """Where a writer is to put the rows of the journal that has this payload."""
        return self._plain

    @abstractmethod
    def encode(self, journal: Journal, count: int, out: Copies) -> tuple[int, int]:
        """Encodes the journal's first `count` rows. A second call must not change the result.

        Returns two counts. The first is of the arena rows with which the payload begins, and which
        go to the journal's targets. The second is of the copies that it has listed in the table.
        """

    def cpu_decoder(self) -> int:
        """The address of a `jit.decoder`: decode(frame, stored, frame_bytes, upcoming).

        It writes to `frame` what the bytes at `stored` stand for. `upcoming`, unless it is 0, will
        soon be `stored`. All three are addresses.
        """
        return 0

    def gpu_decoder(self) -> Any:
        """A Triton function decode(stored_ptr, segment, frame_bytes, wanted).

        It returns that segment of the frame, as 1,024 int32 words; zeros unless `wanted`.
        """
        return None

    # A codec that keeps data beside the arena also has these.

    @property
    def nbytes(self) -> int:
        """What the codec holds beside the arena."""
        return 0

    def warn_of_room(self, what: str, nbytes: int, place: torch.device) -> None:  # noqa: B027
        """Is told that the buffer, which `what` describes, takes `nbytes` of that memory."""

    def begin(self, steps: int) -> None:  # noqa: B027
        """Starts a journal of that many steps. Without room for them, it raises."""

    def reserve(self, rings: int, rows: int) -> None:  # noqa: B027
        """Makes room for `rows` more in that many rings, so that `begin` then cannot fail."""

    def referred_to(self, stored: np.ndarray) -> Iterator[tuple[np.ndarray, int]]:
        """The addresses that decoding these arena rows will read, with the bytes at each."""
        return iter(())

    # The rows of a snapshot. These come and go as plain ones, `file_chunk_rows` at a time.

    @staticmethod
    def least_file_bytes(schema: Schema, rows: int) -> int:
        return rows * schema.row_bytes

    @staticmethod
    def to_file(schema: Schema, chunks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        return iter(chunks)

    @staticmethod
    def from_file(schema: Schema, count: int, fill: Fill) -> Iterator[np.ndarray]:
        for first in range(0, count, size := file_chunk_rows(schema)):
            fill(rows := np.empty((min(size, count - first), schema.row_bytes), np.uint8))
            yield rows
