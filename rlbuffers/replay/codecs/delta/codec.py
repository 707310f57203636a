"""`Delta`: owns the pages of a buffer's compressed frames, and turns plain rows into `Copies`.

Each ring fills a page of its own with deltas. Its rows are overwritten in order, so its pages come
free in order, however unevenly the rings turn. A keyframe is a page of a second pool. A row keeps
its pages until it is overwritten, whether it is live or not, so no reference ever dangles.
"""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlbuffers.checks import stacklevel_of_user
from rlbuffers.memory.free import free_bytes, readable
from rlbuffers.memory.layout import pack
from rlbuffers.memory.pinning import host_bytes
from rlbuffers.replay import jit
from rlbuffers.replay.codecs.delta import file, format
from rlbuffers.replay.codecs.delta.deltas_cpu import decode_frame
from rlbuffers.replay.codecs.delta.encode_cpu import (
    LEAF,
    LEAST_KEYFRAME_AGE,
    RING_STATE,
    USES,
    WORK,
    encode_rows,
)
from rlbuffers.replay.codecs.delta.pages import Pool
from rlbuffers.replay.layout.spec import Spec
from rlbuffers.replay.store.codec import Codec
from rlbuffers.replay.store.journal import (
    Copies,
    Journal,
    entries_for,
    journal_sizes,
    journal_steps,
)
from rlbuffers.replay.store.rows import Rows

# A page holds this many rows of noise at most. A ring leaves about one page unused, so a short
# ring gets smaller ones.
_MOST_PAGE_ROWS = 16
_LEAST_RING_PAGES = 64


class Delta(Codec):
    least_file_bytes = staticmethod(file.least_bytes)
    to_file = staticmethod(file.to_file)
    from_file = staticmethod(file.from_file)

    def __init__(self, spec: Spec) -> None:
        leaves = format.compressed_leaves(spec.schema)
        super().__init__(spec, {leaf: format.reference_bytes(leaf.frame_bytes) for leaf in leaves})
        # One keyframe has all the compressed leaves.
        offsets, keyframe_bytes = pack((format.padded_bytes(f.frame_bytes), 1) for f in leaves)
        self._keyframe_offsets = dict(zip(leaves, offsets, strict=True))
        self._keyframe_bytes = keyframe_bytes
        self._noise_bytes = sum(format.most_delta_bytes(leaf.frame_bytes) for leaf in leaves)
        self._page_rows = min(max(spec.ring_rows // _LEAST_RING_PAGES, 1), _MOST_PAGE_ROWS)
        self._step_rows = spec.schema.stack + 1
        self._envs = spec.envs

        ring_bytes = 2 * keyframe_bytes + keyframe_bytes // format.WORD_BYTES
        self.table_bytes = spec.rows * USES.itemsize + spec.envs * ring_bytes
        rows, row_bytes = journal_sizes(spec).targets, self.format.row_bytes
        keyframes = self._most_pages(journal_steps(spec), LEAST_KEYFRAME_AGE)
        self.payload_bytes = rows * (self._noise_bytes + row_bytes) + keyframes * keyframe_bytes
        parts = (keyframe_bytes, self._noise_bytes, row_bytes)
        self.most_copies = rows * sum(map(entries_for, parts))

    def attach(self, rows: Rows, arena: Tensor) -> None:
        """Keyframes stay near the kernels, so that only deltas cross a bus or come from a disk."""
        super().attach(rows, arena)
        spec, keyframe_bytes = self.spec, self._keyframe_bytes
        page_bytes = self._page_rows * self._noise_bytes
        self._pages = Pool(page_bytes, spec.rows // self._page_rows, rows)
        self._keyframes = Pool(keyframe_bytes, spec.rows // LEAST_KEYFRAME_AGE, rows.nearest())
        self._leaves = np.zeros(len(spec.schema.all_leaves), LEAF)
        for entry, leaf in zip(self._leaves, spec.schema.all_leaves, strict=True):
            entry["nbytes"] = leaf.frame_bytes
            entry["offset"] = leaf.offset
            entry["arena_offset"] = self.format.offset(leaf)
            entry["keyframe_offset"] = self._keyframe_offsets.get(leaf, -1)

        self._arrays = {
            "rows": self._plain,
            "rings": np.zeros(spec.envs, RING_STATE),
            "uses": host_bytes(spec.rows * USES.itemsize).numpy(),
            "frames": np.zeros(keyframe_bytes, np.uint8),
            "deltas": np.zeros(self._noise_bytes + format.WORD_BYTES, np.uint8),
            "arena_row": np.zeros(self.format.row_bytes, np.uint8),
            "current_keyframes": np.zeros((spec.envs, keyframe_bytes), np.uint8),
            "backgrounds": np.zeros((spec.envs, keyframe_bytes), np.uint8),
            "votes": np.zeros((spec.envs, keyframe_bytes // format.WORD_BYTES), np.int8),
        }
        self._works = np.zeros(1, WORK)
        self._address = self._works.ctypes.data
        self._work = work = self._works[0]
        for name, array in self._arrays.items():
            work[name] = array.ctypes.data
        work["arena"] = rows.address_of(arena)
        work["ring_rows"] = spec.ring_rows
        work["row_bytes"] = spec.schema.row_bytes
        work["arena_row_bytes"] = self.format.row_bytes
        work["keyframe_bytes"] = keyframe_bytes
        work["page_bytes"] = page_bytes

    def encode(self, journal: Journal, count: int, out: Copies) -> tuple[int, int]:
        pools = (self._pages.pages, self._keyframes.pages)
        return 0, encode_rows(self._address, self._leaves, *pools, journal.targets, count, *out)

    def cpu_decoder(self) -> int:
        return jit.decoder(decode_frame).address

    def gpu_decoder(self) -> Any:
        from rlbuffers.replay.codecs.delta.deltas_gpu import decode_segment  # loads Triton

        return decode_segment

    @property
    def nbytes(self) -> int:
        return self._pages.nbytes + self._keyframes.nbytes + self.table_bytes

    def warn_of_room(self, what: str, nbytes: int, place: torch.device) -> None:
        most = nbytes + self.spec.rows * self._noise_bytes
        if (free := free_bytes(place)) is not None and most > free:
            warnings.warn(
                f"{what} would take {readable(most)} if its frames did not compress, and "
                f"{readable(free)} is free. Frames of games usually take a tenth. If memory runs "
                f"out, add() raises MemoryError.",
                RuntimeWarning,
                stacklevel=stacklevel_of_user(),
            )

    def begin(self, steps: int) -> None:
        self._pages.reserve(self._most_pages(steps, self._page_rows))
        self._keyframes.reserve(self._most_pages(steps, LEAST_KEYFRAME_AGE))
        self._work["rows_done"] = self._work["payload_used"] = self._work["copies"] = 0

    def reserve(self, rings: int, rows: int) -> None:
        rows = min(rows, rings * self.spec.ring_rows)  # any more free as much as they take
        pools = ((self._pages, self._page_rows), (self._keyframes, LEAST_KEYFRAME_AGE))
        for pool, least_rows in pools:
            last_journal = self._most_pages(journal_steps(self.spec), least_rows)
            pool.reserve(2 * rings + rows // least_rows + last_journal)

    def referred_to(self, stored: np.ndarray) -> Iterator[tuple[np.ndarray, int]]:
        for leaf in self.format.encoded:
            references = self.format.columns(leaf, stored).view(np.int64)
            yield references[:, 1:].reshape(-1), format.LARGEST_DELTA

    def _most_pages(self, steps: int, least_rows: int) -> int:
        """Each ring may take one at once, and another after every `least_rows` rows."""
        return min(steps, self._envs) + steps * self._step_rows // least_rows
