"""`Pool`: pages of one size, in slabs of memory that never move and are never given back.

A page counts its users, and is free again when it has none.
"""

import numpy as np
from torch import Tensor

from rlbuffers.replay.jit import inlined
from rlbuffers.replay.store.rows import Rows

PAGE = np.dtype([("address", np.int64), ("users", np.int32), ("next_free", np.int32)])

# The first entry of a pool's table is no page. It heads the free ones, and its users count them.
NO_PAGE = 0

_USUAL_SLAB = 2 << 20


class Pool:
    """`noise_pages` is about how many a buffer full of noise would use."""

    def __init__(self, page_bytes: int, noise_pages: int, memory: Rows) -> None:
        self.page_bytes, self._memory = page_bytes, memory
        self.pages = np.zeros(1, PAGE)
        self._slabs: list[Tensor] = []
        # Each slab costs a call to the system, so one has 2 MB unless that is much for the pool.
        self._least_growth = min(_USUAL_SLAB // page_bytes, noise_pages // 64)

    @property
    def nbytes(self) -> int:
        return sum(slab.nbytes for slab in self._slabs) + self.pages.nbytes

    def reserve(self, count: int) -> None:
        """Grows until `count` pages are free."""
        old = self.pages
        if (missing := count - old.item(NO_PAGE)[1]) <= 0:
            return
        count = max(missing, self._least_growth, int(len(old) * self._memory.growth))
        slab = self._memory.grow(count * self.page_bytes)
        new = np.zeros(count, PAGE)
        new["address"] = self._memory.address_of(slab) + self.page_bytes * np.arange(count)
        new["next_free"] = [*range(len(old) + 1, len(old) + count), old["next_free"][NO_PAGE]]
        pages = np.concatenate([old, new])
        pages[NO_PAGE] = (0, old["users"][NO_PAGE] + count, len(old))
        self._slabs.append(slab)
        self.pages = pages


@inlined
def take(pages: np.ndarray) -> int:
    """A free page, with one user. It must have been reserved."""
    page = pages[NO_PAGE].next_free
    pages[NO_PAGE].next_free = pages[page].next_free
    pages[NO_PAGE].users -= 1
    pages[page].users = 1
    return page


@inlined
def release(pages: np.ndarray, page: int) -> None:
    if page != NO_PAGE:
        pages[page].users -= 1
        if pages[page].users == 0:
            pages[page].next_free = pages[NO_PAGE].next_free
            pages[NO_PAGE].next_free = page
            pages[NO_PAGE].users += 1
