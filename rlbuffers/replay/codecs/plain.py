"""`Plain`: the codec that keeps rows as they are."""

import numpy as np
from torch import Tensor

from rlbuffers.replay.layout.spec import Spec
from rlbuffers.replay.store.codec import Codec
from rlbuffers.replay.store.journal import Copies, Journal
from rlbuffers.replay.store.rows import Rows


class Plain(Codec):
    stores_plain_rows = True

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec, encoded={})

    def attach(self, rows: Rows, arena: Tensor) -> None:
        pass

    def plain_rows(self, payload: np.ndarray) -> np.ndarray:
        return payload.reshape(-1, self.format.row_bytes)

    def encode(self, journal: Journal, count: int, out: Copies) -> tuple[int, int]:
        return count, 0
