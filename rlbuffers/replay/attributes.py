"""`Attributes`: what can be read of a `ReplayBuffer`, even of a closed one, and never set."""

from typing import Any

import torch

from rlbuffers.memory.nest import Nest
from rlbuffers.replay.guard import Guard
from rlbuffers.replay.hindsight import Hindsight
from rlbuffers.replay.layout.spec import Spec
from rlbuffers.replay.settings import Settings


class Attributes:
    _settings: Settings
    _spec: Spec
    _guard: Guard
    _storage_name: str
    _directory: str | None

    @property
    def nbytes(self) -> int:
        """The size of the arena, the index, the priorities and the pages of compressed frames."""
        spec, storage = self._spec, self._guard.storage
        pages = storage.packer.nbytes if storage and storage.packer else 0
        return spec.arena_bytes + spec.index_bytes + spec.tree_bytes + pages

    @property
    def capacity(self) -> int:
        return self._settings.capacity

    @property
    def fields(self) -> dict[str, Nest]:
        return self._settings.schema.fields

    @property
    def num_envs(self) -> int | None:
        return self._settings.num_envs

    @property
    def agents(self) -> tuple[str | int, ...] | None:
        """Their order along the first axis of each field."""
        return self._settings.agents

    @property
    def autoreset(self) -> str | None:
        return self._settings.autoreset

    @property
    def missing_final(self) -> str:
        return self._settings.missing_final

    @property
    def on_bad_step(self) -> str:
        return self._settings.on_bad_step

    @property
    def writer(self) -> str:
        return self._spec.writer

    @property
    def sampler(self) -> Any:
        return self._settings.sampler

    @property
    def relabel(self) -> Hindsight | None:
        return self._settings.relabel

    @property
    def device(self) -> torch.device:
        return self._spec.device

    @property
    def storage(self) -> str:
        """The storage in use: "pinned", "device", "host" or "disk"."""
        return self._storage_name

    @property
    def capturable(self) -> bool:
        """Whether a graph can hold its draws. If not, draw outside and pass the batch."""
        return self._storage_name in ("pinned", "device")

    @property
    def directory(self) -> str | None:
        return self._directory

    def __repr__(self) -> str:
        storage = self._guard.storage
        held = f"{storage.size():,} transitions" if storage else "closed"
        return f"ReplayBuffer({held}, {self.capacity:,} rows, {self.storage} -> {self.device})"
