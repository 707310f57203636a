"""`prefill=` and `demonstrations=`: fills a buffer from a snapshot, a file of arrays, or Minari."""

import contextlib
import dataclasses
import lzma
import math
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import Space

from rlbuffers.replay import snapshot
from rlbuffers.replay.buffer import ReplayBuffer, add_steps, rows_for, scratch_options
from rlbuffers.replay.write.datasets.columns import by_name
from rlbuffers.replay.write.datasets.merge import Adaptation
from rlbuffers.training.config.schema import EnvConfig
from rlbuffers.training.datasets import provenance
from rlbuffers.training.datasets.limits import require_fit
from rlbuffers.training.datasets.names import NAMES, TASK, read_steps
from rlbuffers.training.datasets.pieces import single_steps
from rlbuffers.training.errors import UsageError
from rlbuffers.training.ranks import Ranks

# Takes checked steps for `add_steps`: all of a source, or with its number, one episode of it.
_Taker = Callable[[Any, int | None], object]

HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf")
_MINARI_NAMES = {part: names[0] for part, names in NAMES.items()}
# Beside OSError, what zipfile and h5py raise for damaged bytes.
_ZIP_DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError)
_HDF5_DAMAGE = (KeyError, RuntimeError)


def prefill(
    buffer: ReplayBuffer, source: str, ranks: Ranks, spaces: tuple[Space, Space], env: EnvConfig
) -> None:
    """Adds `source` to the buffer. Ranks take its episodes in turn, and a missing state is zeros.

    `spaces` are one environment's, of observations and of actions. Every rank holds all of the
    data against them, so that all go on or none does. Data that names another task is refused.
    """
    whole = _adaptation(env)
    own_share = whole._replace(share=slice(ranks.rank, None, ranks.size))

    def add(steps: Any, episode: int | None) -> None:
        if episode is None:
            add_steps(buffer, steps, own_share)
        elif episode % ranks.size == ranks.rank:
            add_steps(buffer, steps, whole)

    _Reader("prefill", source, buffer, spaces, env).read(add, warn=ranks.rank == 0)


def filled_buffer(
    setting: str,
    source: str,
    like: ReplayBuffer,
    ranks: Ranks,
    spaces: tuple[Space, Space],
    env: EnvConfig,
) -> ReplayBuffer:
    """Returns a buffer that is just large enough for all of `source`, checked as a prefill is.

    It has the fields, returns, relabelling and storage of `like`, but draws uniformly.
    """
    reader, whole = _Reader(setting, source, like, spaces, env), _adaptation(env)
    rows: list[int] = []
    reader.read(lambda steps, _: rows.append(rows_for(like, steps, whole)), warn=ranks.rank == 0)
    if not sum(rows):
        raise UsageError(f"{setting}={source} holds no step.")
    names = ("n_step", "gamma", "relabel", "device", "storage", "directory")
    options = {name: getattr(like, name) for name in names}
    try:
        buffer = ReplayBuffer(sum(rows), like.fields, seed=0, **options)
    except MemoryError as error:
        raise UsageError(f"{setting}={source} needs {sum(rows):,} rows. {error}") from None
    reader.read(lambda steps, _: add_steps(buffer, steps, whole), warn=False)
    return buffer


def _adaptation(env: EnvConfig) -> Adaptation:
    clipped = (lambda reward: np.clip(reward, -1, 1)) if env.clip_rewards else None
    return Adaptation(priorities=False, rewards=clipped, any_extras=True, must_fit=True)


@dataclasses.dataclass
class _Reader:
    """Opens and checks the `source` that `setting` names, for a buffer such as `like`."""

    setting: str
    source: str
    like: ReplayBuffer
    spaces: tuple[Space, Space]
    env: EnvConfig

    def read(self, take: _Taker, warn: bool) -> None:
        path, subject = Path(self.source).expanduser(), f"{self.setting}={self.source}"
        try:
            if not path.is_file():
                self._read_minari(take)
            elif opened := _OPENERS.get(path.suffix.lower()):
                with opened(path) as file:
                    if TASK in file:
                        task = provenance.task_in(np.asarray(file[TASK]).tobytes())
                        provenance.require_same_task(task, self.env, f"save it without {TASK}")
                    dataset = read_steps(file, self.like.fields, _time_limit(self.env))
                    require_fit(dataset.steps, self.spaces, dataset.names)
                    take(dataset.steps, None)
                if dataset.notes and warn:
                    warnings.warn(f"{subject}: {' '.join(dataset.notes)}", stacklevel=3)
            else:
                self._read_snapshot(path, take)
        except FileNotFoundError:
            raise UsageError(f"{subject} is neither a file nor a local Minari dataset.") from None
        except (ValueError, ImportError, OSError) as error:
            raise UsageError(f"{subject}: {error}") from None

    def _read_minari(self, take: _Taker) -> None:
        from rlbuffers.adapters.minari import open_dataset, read_episodes

        dataset = open_dataset(self.source)
        if dataset.env_spec:
            provenance.require_same_id(dataset.env_spec.id, self.env)
        for number, step in enumerate(read_episodes(dataset)):
            steps = by_name(step)
            try:
                require_fit(steps, self.spaces, _MINARI_NAMES)
                take(steps, number)
            except ValueError as error:
                raise ValueError(f"episode {number}: {error}") from None

    def _read_snapshot(self, path: Path, take: _Taker) -> None:
        """In a refusal, rows count the saved buffer's transitions in the order of `keys`."""
        if text := snapshot.Reader.open(path).header.task:
            way_around = "load it with ReplayBuffer.load, and save that"
            provenance.require_same_task(provenance.task_in(text), self.env, way_around)
        elif task := provenance.task_of_checkpoint(path):
            provenance.require_same_task(task, self.env, "copy the file out of its run's folder")
        saved = ReplayBuffer.load(path, **scratch_options(self.like), relabel=False, sampler=False)
        with contextlib.closing(saved):
            start = 0
            for steps in single_steps(saved):
                require_fit(dict(steps), self.spaces, {}, start)
                start += len(steps)
            take(saved, None)


def _time_limit(env: EnvConfig) -> int | None:
    """Returns Gymnasium's limit on an episode's steps. A task may have one of its own."""
    spec = gym.registry.get(env.id.rpartition(":")[2])
    limit = env.kwargs.get("max_episode_steps") or (spec and spec.max_episode_steps)
    return math.ceil(limit / (env.action_repeat or 1)) if limit and limit > 0 else None


def import_h5py() -> Any:
    try:
        import h5py
    except ImportError:
        raise ImportError("HDF5 needs h5py. Install it with: pip install h5py") from None
    return h5py


@contextlib.contextmanager
def _opened_hdf5(path: Path) -> Iterator[Mapping[str, Any]]:
    with _as_damage(_HDF5_DAMAGE), import_h5py().File(path, "r") as file:
        yield file


@contextlib.contextmanager
def _opened_npz(path: Path) -> Iterator[Mapping[str, Any]]:
    with (
        _as_damage(_ZIP_DAMAGE),
        zipfile.ZipFile(path) as archive,
        tempfile.TemporaryDirectory() as folder,
    ):
        yield _Unpacked(archive, folder)


_OPENERS = {".npz": _opened_npz, **dict.fromkeys(HDF5_SUFFIXES, _opened_hdf5)}


@contextlib.contextmanager
def _as_damage(errors: tuple[type[Exception], ...]) -> Iterator[None]:
    try:
        yield
    except errors as error:
        raise ValueError(f"It is damaged ({error}). Copy or write it again.") from None


class _Unpacked(Mapping[str, Any]):
    """The arrays of an `.npz`. Each stays on the disk, to be read a piece at a time.

    As in HDF5, `observations/key` is the array `key` of the group `observations`.
    """

    def __init__(self, archive: zipfile.ZipFile, folder: str, group: str = "") -> None:
        self._archive = archive
        self._folder = folder
        self._group = group
        self._members = {
            member.removeprefix(group).removesuffix(".npy"): member
            for member in archive.namelist()
            if member.startswith(group) and not member.endswith("/")
        }
        self._names = dict.fromkeys(path.partition("/")[0] for path in self._members)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> Any:
        if name in self._names and name not in self._members:
            return _Unpacked(self._archive, self._folder, f"{self._group}{name}/")
        unpacked = self._archive.extract(self._members[name], self._folder)
        try:
            return np.load(unpacked, mmap_mode="r", allow_pickle=False)
        except ValueError as error:
            path = self._group + name
            raise ValueError(f"{path} must be a plain array of numbers: {error}") from None

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
