"""`Packer`: owns the pages of a buffer's compressed frames, and turns plain rows into `Copies`.

Each ring fills a page of its own with records. Its rows are overwritten in order, so its pages come
free in order, however unevenly the rings turn. A key frame is a page of a second pool. A row keeps
its pages until it is overwritten, whether it is live or not, so no reference ever dangles.
"""

import numpy as np
from torch import Tensor

from rlbuffers.memory.layout import pack
from rlbuffers.memory.pinning import host_bytes
from rlbuffers.replay.layout import segments
from rlbuffers.replay.layout.spec import Spec
from rlbuffers.replay.packing.copies import Copies, entries_for
from rlbuffers.replay.packing.pack_cpu import LEAF, LEAST_KEY_AGE, RING, USES, WORK, pack_rows
from rlbuffers.replay.packing.pages import Memory, Pool

# A page holds this many rows of noise at most. A ring leaves about one page unused, so a short
# ring gets smaller ones.
_MOST_PAGE_ROWS = 16
_LEAST_RING_PAGES = 64


class PackedSizes:
    """In bytes, where the name does not say otherwise."""

    def __init__(self, spec: Spec) -> None:
        frames = [leaf.frame_bytes for leaf in spec.schema.packed]
        self.key_offsets, self.key = pack((segments.padded_bytes(n), 1) for n in frames)
        self.records = sum(map(segments.most_record_bytes, frames))  # of a row, at most
        self.page_rows = min(max(spec.ring_rows // _LEAST_RING_PAGES, 1), _MOST_PAGE_ROWS)
        self.page = self.page_rows * self.records
        votes = self.key // segments.WORD_BYTES
        self.tables = spec.rows * USES.itemsize + spec.envs * (2 * self.key + votes)


class Packer:
    """`rows` takes the plain rows of one journal. `pages` holds records and `keys` key frames."""

    def __init__(
        self, spec: Spec, journal_steps: int, arena: Tensor, pages: Memory, keys: Memory
    ) -> None:
        schema, self._envs, self._step_rows = spec.schema, spec.envs, spec.schema.stack + 1
        self._journal_steps, self._ring_rows = journal_steps, spec.ring_rows
        self.sizes = sizes = PackedSizes(spec)
        self._pages = Pool(sizes.page, spec.rows // sizes.page_rows, pages)
        self._keys = Pool(sizes.key, spec.rows // LEAST_KEY_AGE, keys)
        # What the `Copies` of one journal can take.
        journal_rows, row = journal_steps * self._step_rows, schema.arena_row_bytes
        new_keys = self._most_pages(journal_steps, LEAST_KEY_AGE)
        self.payload_bytes = journal_rows * (sizes.records + row) + new_keys * sizes.key
        self.most_copies = journal_rows * sum(map(entries_for, (sizes.key, sizes.records, row)))

        key_offsets = iter(sizes.key_offsets)
        self._leaves = np.zeros(len(schema.all_leaves), LEAF)
        for entry, leaf in zip(self._leaves, schema.all_leaves, strict=True):
            entry["nbytes"], entry["offset"] = leaf.frame_bytes, leaf.offset
            entry["arena_offset"] = leaf.arena_offset
            entry["key_offset"] = next(key_offsets) if leaf.packed else -1

        self.rows = np.zeros((journal_rows, schema.row_bytes), np.uint8)
        self._arrays = {
            "rows": self.rows,
            "rings": np.zeros(spec.envs, RING),
            "uses": host_bytes(spec.rows * USES.itemsize).numpy(),
            "frames": np.zeros(sizes.key, np.uint8),
            "records": np.zeros(sizes.records + segments.WORD_BYTES, np.uint8),
            "arena_row": np.zeros(schema.arena_row_bytes, np.uint8),
            "current_keys": np.zeros((spec.envs, sizes.key), np.uint8),
            "backgrounds": np.zeros((spec.envs, sizes.key), np.uint8),
            "votes": np.zeros((spec.envs, sizes.key // segments.WORD_BYTES), np.int8),
        }
        self._works = np.zeros(1, WORK)
        self._work, self._address = self._works[0], self._works.ctypes.data
        for name, array in self._arrays.items():
            self._work[name] = array.ctypes.data
        self._work["arena"], self._work["ring_rows"] = pages.address_of(arena), spec.ring_rows
        self._work["row_bytes"] = schema.row_bytes
        self._work["arena_row_bytes"] = schema.arena_row_bytes
        self._work["key_bytes"], self._work["page_bytes"] = sizes.key, sizes.page

    @property
    def nbytes(self) -> int:
        return self._pages.nbytes + self._keys.nbytes + self.sizes.tables

    def begin(self, steps: int) -> None:
        """Starts a journal, with room for that many steps of noise.

        If there is none it raises, before the caller has changed anything.
        """
        self._pages.reserve(self._most_pages(steps, self.sizes.page_rows))
        self._keys.reserve(self._most_pages(steps, LEAST_KEY_AGE))
        self._work["rows_done"] = self._work["payload_used"] = self._work["copies"] = 0

    def reserve(self, rings: int, rows: int) -> None:
        """Makes room for `rows` of noise in that many rings, so that `begin` then takes none."""
        rows = min(rows, rings * self._ring_rows)  # any more free as much as they take
        for pool, least_rows in ((self._pages, self.sizes.page_rows), (self._keys, LEAST_KEY_AGE)):
            last_journal = self._most_pages(self._journal_steps, least_rows)
            pool.reserve(2 * rings + rows // least_rows + last_journal)

    def pack(self, targets: np.ndarray, count: int, out: Copies) -> int:
        """Packs the first `count` of `rows`, each only once. Returns how many copies they take."""
        pools = (self._pages.pages, self._keys.pages)
        return pack_rows(self._address, self._leaves, *pools, targets, count, *out)

    def _most_pages(self, steps: int, least_rows: int) -> int:
        """Each ring may take one at once, and another after every `least_rows` rows."""
        return min(steps, self._envs) + steps * self._step_rows // least_rows
