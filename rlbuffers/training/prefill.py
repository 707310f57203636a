"""`prefill=`: starts a run's buffer with the episodes of a snapshot or a Minari dataset."""

from pathlib import Path

from rlbuffers.adapters._episodes import episodes_of
from rlbuffers.replay.buffer import ReplayBuffer
from rlbuffers.training.errors import UsageError
from rlbuffers.training.ranks import Ranks


def prefill(buffer: ReplayBuffer, source: str, ranks: Ranks) -> None:
    """Ranks take the episodes in turn. It raises where they do not all fit."""
    try:
        if (path := Path(source).expanduser()).is_file():
            episodes = episodes_of(ReplayBuffer.load(path, device="cpu"))
        else:
            from rlbuffers.adapters.minari import read_episodes

            episodes = read_episodes(source)
        extras = buffer.fields.keys() - {"obs", "action", "reward"}
        for number, (step, held) in enumerate(episodes):
            if number % ranks.size == ranks.rank:
                buffer.add_episode(*step, **{name: held[name] for name in extras & held.keys()})
                if buffer.stats()["evicted"]:
                    raise ValueError(
                        f"it does not fit in {buffer.capacity:,} rows. Raise buffer.capacity."
                    )
    except (ValueError, ImportError, FileNotFoundError) as error:
        raise UsageError(
            f"prefill={source} is neither a snapshot nor a dataset that can be used: {error}"
        ) from None
