"""`GivenData`: a run's `prefill` and `demonstrations`, from its start through its resumes."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import xxhash
from gymnasium import Space

from rlbuffers.agents import Agent, Normalizer
from rlbuffers.replay.buffer import ReplayBuffer
from rlbuffers.training.config.schema import RunConfig
from rlbuffers.training.datasets.pieces import checksum_of, piece_count, single_steps
from rlbuffers.training.datasets.prefill import prefill
from rlbuffers.training.demonstrations import Demonstrations
from rlbuffers.training.errors import UsageError
from rlbuffers.training.ranks import Ranks, broadcast_weights
from rlbuffers.training.returns import ReturnFeed


@dataclasses.dataclass
class GivenData:
    """With several ranks, all make the same calls."""

    config: RunConfig
    ranks: Ranks
    buffer: ReplayBuffer
    agent: Agent
    normalizer: Normalizer | None
    return_feed: ReturnFeed | None
    checksums: dict[str, str] = dataclasses.field(default_factory=dict)  # by setting
    prefilled_steps: int = 0  # over all ranks

    def start(self, spaces: tuple[Space, Space], demonstrations: Demonstrations | None) -> None:
        """Takes the prefill, and shows the agent's statistics the data that it will learn from."""
        config, ranks = self.config, self.ranks
        if config.prefill:
            prefill(self.buffer, config.prefill, ranks, spaces, config.env)
            self.prefilled_steps = sum(ranks.all_gather(len(self.buffer)))
            shares = ranks.all_gather(checksum_of(self.buffer))
            self.checksums["prefill"] = xxhash.xxh3_64_hexdigest("".join(shares).encode())
            if config.offline:
                self._require_all_steps()
                self._normalize_by(self.buffer, is_a_share=ranks.size > 1)
            if self.return_feed:
                self.return_feed.add_all_stored()
        if demonstrations:
            self.checksums["demonstrations"] = demonstrations.checksum
            self._normalize_by(demonstrations.buffer, is_a_share=False)
            if feed := ReturnFeed.of(self.agent, demonstrations.buffer):
                feed.add_all_stored()

    def state_dict(self) -> dict[str, Any]:
        return {"checksums": self.checksums, "prefilled_steps": self.prefilled_steps}

    def resume(self, state: Mapping[str, Any]) -> None:
        """The buffer has been restored, perhaps with another capacity or other ranks."""
        self.checksums, self.prefilled_steps = state["checksums"], state["prefilled_steps"]
        if self.config.offline:
            self._require_all_steps()

    def _require_all_steps(self) -> None:
        sizes, source = self.ranks.all_gather(len(self.buffer)), self.config.prefill
        if sum(sizes) < self.prefilled_steps:
            raise UsageError(
                f"This resume would keep only {sum(sizes):,} of the {self.prefilled_steps:,} steps "
                f"that the run learns from offline. Raise buffer.capacity, which is that of each "
                f"rank."
            )
        if not any(sizes):
            raise UsageError(f"offline=true has no data to learn from: prefill={source} is empty.")
        if not all(sizes):
            raise UsageError(
                f"offline=true leaves rank {sizes.index(0)} no data to learn from: "
                f"prefill={source} has fewer episodes than there are ranks. Use fewer."
            )

    def _normalize_by(self, data: ReplayBuffer, is_a_share: bool) -> None:
        """With `is_a_share`, each rank has other data. All then observe in as many pieces."""
        if self.normalizer is None:
            return
        pieces = None
        if is_a_share:
            broadcast_weights(self.agent)  # only rank 0 has the statistics of `init_from`
            counts, sizes = zip(*self.ranks.all_gather((piece_count(data), len(data))), strict=True)
            pieces = min(max(counts), min(sizes))
        for steps in single_steps(data, pieces):
            self.normalizer.observe(steps.obs, over_ranks=is_a_share)
