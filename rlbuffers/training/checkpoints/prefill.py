"""`prefill=`: starts a run's buffer with a snapshot, a file of arrays, or a Minari dataset."""

import contextlib
import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rlbuffers.replay.adding.columns import by_name
from rlbuffers.replay.buffer import ReplayBuffer, add_steps, beside
from rlbuffers.replay.merging import Adaptation
from rlbuffers.training.errors import UsageError
from rlbuffers.training.ranks import Ranks

_D4RL_NAMES = {
    "obs": "observations",
    "action": "actions",
    "reward": "rewards",
    "next_obs": "next_observations",
    "terminated": "terminals",
    "truncated": "timeouts",
}


def prefill(buffer: ReplayBuffer, source: str, ranks: Ranks, clip_rewards: bool) -> None:
    """Ranks take the episodes in turn. A recurrent state that the data lacks is zeros."""
    clipped = (lambda reward: np.clip(reward, -1, 1)) if clip_rewards else None
    share = slice(ranks.rank, None, ranks.size)
    adaptation = Adaptation(priorities=False, rewards=clipped, any_extras=True, must_fit=True)
    try:
        if (path := Path(source).expanduser()).is_file():
            with _opened(path, buffer) as steps:
                add_steps(buffer, steps, adaptation._replace(share=share))
            return
        from rlbuffers.adapters.minari import read_episodes

        for number, (step, extras) in enumerate(read_episodes(source)):
            if number % ranks.size == ranks.rank:
                add_steps(buffer, by_name(*step, extras), adaptation)
    except FileNotFoundError:
        raise UsageError(
            f"prefill={source} is neither a file nor a local Minari dataset."
        ) from None
    except (ValueError, ImportError, OSError, zipfile.BadZipFile) as error:
        raise UsageError(f"prefill={source}: {error}") from None


@contextlib.contextmanager
def _opened(path: Path, buffer: ReplayBuffer) -> Iterator[Any]:
    """Arrays stay on the disk, to be read a piece at a time."""
    suffix = path.suffix.lower()
    if suffix in (".h5", ".hdf5", ".hdf"):
        try:
            import h5py
        except ImportError:
            raise ImportError("HDF5 needs h5py. Install it with: pip install h5py") from None
        with h5py.File(path, "r") as file:
            yield {ours: theirs and file[theirs] for ours, theirs in _names_in(file).items()}
    elif suffix == ".npz":
        with zipfile.ZipFile(path) as archive, tempfile.TemporaryDirectory() as folder:
            members = {member.removesuffix(".npy"): member for member in archive.namelist()}

            def mapped(name: str) -> np.ndarray:
                try:
                    unpacked = archive.extract(members[name], folder)
                    return np.load(unpacked, mmap_mode="r", allow_pickle=False)
                except ValueError as error:
                    raise ValueError(f"{name} must be a plain array of numbers: {error}") from None

            yield {ours: theirs and mapped(theirs) for ours, theirs in _names_in(members).items()}
    else:
        yield ReplayBuffer.load(path, **beside(buffer), relabel=False, sampler=False)


def _names_in(file: Mapping[str, Any]) -> dict[str, str | None]:
    names = {ours: theirs if theirs in file else None for ours, theirs in _D4RL_NAMES.items()}
    if missing := [_D4RL_NAMES[name] for name in names if not names[name] and name != "next_obs"]:
        raise ValueError(f"It lacks {', '.join(missing)}. It has {', '.join(list(file)[:12])}.")
    return names
