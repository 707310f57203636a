"""Walks over the transitions that a buffer holds now, which skip those evicted on the way."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from rlbuffers.memory.graph_safety import works_on_host
from rlbuffers.replay.storage.base import Storage


class Walk(ABC):
    @abstractmethod
    def next_keys(self) -> Tensor | None:
        """Those of the next batch, all still held; None at the end."""


class Epoch(Walk):
    def __init__(self, storage: Storage, batch_size: int) -> None:
        works_on_host("epoch()", "Pass its batches to the captured function.")
        storage.fetch_index()
        self._storage, self._size, self._done = storage, batch_size, 0
        self._keys, self._losses = storage.index.keys(), storage.losses()
        storage.advance_stream().shuffle(self._keys)
        self._moved = torch.from_numpy(self._keys).to(storage.words.device)

    def next_keys(self) -> Tensor | None:
        if self._done < len(self._keys) and self._storage.losses() == self._losses:
            self._done += self._size
            return self._moved[self._done - self._size : self._done]
        parts, wanted = [], self._size
        while wanted and self._done < len(self._keys):
            part = slice(self._done, self._done + self._size)
            keys, held = self._moved[part], self._storage.holds(self._keys[part])
            places = np.flatnonzero(held)[:wanted]
            wanted -= len(places)
            self._done = part.stop if wanted else part.start + int(places[-1]) + 1
            parts.append(keys[torch.from_numpy(places)])
        return torch.cat(parts) if wanted < self._size else None


class Episodes(Walk):
    def __init__(self, storage: Storage) -> None:
        storage.fetch_index()
        self._storage, self._left = storage, iter(storage.index.episode_keys())

    def next_keys(self) -> Tensor | None:
        for keys in self._left:
            if len(held := keys[self._storage.holds(keys)]):
                return torch.from_numpy(held)
        return None
