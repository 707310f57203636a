"""`prefill=`: starts a run's buffer with the episodes of a snapshot or a Minari dataset."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rlbuffers.ops.torch_internals import pytree
from rlbuffers.replay.buffer import ReplayBuffer
from rlbuffers.replay.episodes import EpisodeData, episodes_of
from rlbuffers.training.errors import UsageError
from rlbuffers.training.ranks import Ranks


def prefill(buffer: ReplayBuffer, source: str, ranks: Ranks, clip_rewards: bool) -> None:
    """Ranks take the episodes in turn. A recurrent state that the data lacks is zeros."""
    try:
        for number, ((obs, action, reward, *rest), held) in enumerate(_episodes(source)):
            if number % ranks.size != ranks.rank:
                continue
            extras = {}
            if "state" in buffer.fields:
                extras["state"] = held.get("state", _zeros(buffer.fields["state"], len(reward)))
            reward = np.clip(reward, -1, 1) if clip_rewards else reward
            buffer.add_episode(obs, action, reward, *rest, **extras)
            if buffer.stats()["evicted"]:
                raise ValueError(
                    f"It does not fit in {buffer.capacity:,} rows. Raise the capacity."
                )
    except FileNotFoundError:
        raise UsageError(
            f"prefill={source} is neither a file nor a local Minari dataset."
        ) from None
    except (ValueError, ImportError) as error:
        raise UsageError(f"prefill={source}: {error}") from None


def _episodes(source: str) -> Iterator[EpisodeData]:
    if (path := Path(source).expanduser()).is_file():
        return episodes_of(ReplayBuffer.load(path, "cpu", "host", relabel=False))
    from rlbuffers.adapters.minari import read_episodes

    return read_episodes(source)


def _zeros(fields: Any, steps: int) -> Any:
    return pytree.tree_map(lambda field: np.zeros((steps, *field.shape)), fields)
