"""`Demonstrations`: a second buffer that never evicts, and has a fixed share of every batch.

That is the symmetric sampling of Ball et al. 2023, "Efficient Online Reinforcement Learning with
Offline Data".
"""

from collections.abc import Mapping
from typing import Any

from gymnasium import Space
from torch import Tensor

from rlbuffers.replay.batch import Batch
from rlbuffers.replay.buffer import ReplayBuffer
from rlbuffers.training.config.schema import RunConfig
from rlbuffers.training.datasets.pieces import checksum_of, single_steps
from rlbuffers.training.datasets.prefill import filled_buffer
from rlbuffers.training.errors import UsageError
from rlbuffers.training.ranks import Ranks


class Demonstrations:
    """The last `count` rows of each batch are drawn from `buffer`, uniformly.

    A checkpoint keeps no copy of the steps: only their checksum, and what an agent has written
    back to them.
    """

    def __init__(self, buffer: ReplayBuffer, count: int) -> None:
        self.buffer = buffer
        self.count = count
        self.checksum = checksum_of(buffer)
        self._rewritten: set[str] = set()  # the names of fields

    def appended_to(self, own: Batch, is_weighted: bool) -> Batch:
        """With `is_weighted`, they take the mean weight of the run's `own` rows, so that their
        share of a weighted loss is their share of the rows."""
        drawn = self.buffer.sample(self.count)
        if is_weighted:
            drawn.weight = drawn.weight * own.weight.mean()
        return Batch.cat([own, drawn])

    def write_back(self, keys: Tensor, values: Mapping[str, Any]) -> None:
        """Takes their rows of `keys` and `values`, which are those of a whole batch."""
        if values:
            self._rewritten.update(values)
            theirs = Batch(values)[-self.count :]
            self.buffer.update(keys[-self.count :], **theirs)

    def state_dict(self) -> dict[str, Any]:
        names = sorted(self._rewritten)
        pieces = [
            Batch({name: steps[name] for name in names}).to("cpu")
            for steps in (single_steps(self.buffer) if names else ())
        ]
        return {"checksum": self.checksum, "rewritten": dict(Batch.cat(pieces)) if names else {}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if values := Batch(state["rewritten"]).to(self.buffer.device):
            self._rewritten.update(values)
            self.buffer.update(self.buffer.keys(), **values)


def load_demonstrations(
    config: RunConfig, like: ReplayBuffer, ranks: Ranks, spaces: tuple[Space, Space]
) -> Demonstrations:
    """Each rank takes all of them, into a buffer that draws as `like` does and is just as large as
    they need."""
    source = config.demonstrations or ""
    buffer = filled_buffer("demonstrations", source, like, ranks, spaces, config.env)
    demonstrations = Demonstrations(buffer, config.demonstrations_in_a_batch)
    if len(set(ranks.all_gather(demonstrations.checksum))) > 1:
        raise UsageError(f"demonstrations={source} differs between the ranks. Copy it again.")
    return demonstrations


def require_unchanged(
    saved: Mapping[str, Any] | None, now: Demonstrations | None, source: str | None
) -> None:
    """`saved` is the state of a checkpoint's demonstrations. Those of `now` are from `source`."""
    if (saved and saved["checksum"]) == (now and now.checksum):
        return
    if saved is None:
        cause, remedy = "This run has had no demonstrations", "Leave them out"
    else:
        cause = f"demonstrations={source or 'null'} is not the data that this run has learned from"
        remedy = "Give the path at which that is now"
    raise UsageError(
        f"{cause}, and a resume cannot change them. {remedy}, or start a new run from this one's "
        f"weights with init_from."
    )
