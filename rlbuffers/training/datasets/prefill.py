"""`prefill=`: starts a run's buffer with a snapshot, a file of arrays, or a Minari dataset."""

import contextlib
import dataclasses
import lzma
import math
import re
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import Space

from rlbuffers.memory.nest import named_fields
from rlbuffers.replay.buffer import ReplayBuffer, add_steps, scratch_options
from rlbuffers.replay.write.datasets.columns import by_name
from rlbuffers.replay.write.datasets.merge import Adaptation
from rlbuffers.training.checkpoints import run_folder
from rlbuffers.training.config.roles import Role, as_text, flattened, identity
from rlbuffers.training.config.schema import ROLES, EnvConfig, checked_config, resolved
from rlbuffers.training.datasets.limits import PIECE_BYTES, require_fit
from rlbuffers.training.datasets.names import NAMES, read_steps
from rlbuffers.training.errors import UsageError
from rlbuffers.training.ranks import Ranks

_MINARI_NAMES = {part: names[0] for part, names in NAMES.items()}
_HARMLESS = ("env.kwargs.max_episode_steps", "env.kwargs.render_mode")  # they change no step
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
    clipped = (lambda reward: np.clip(reward, -1, 1)) if env.clip_rewards else None
    adaptation = Adaptation(priorities=False, rewards=clipped, any_extras=True, must_fit=True)
    own_share = adaptation._replace(share=slice(ranks.rank, None, ranks.size))
    path = Path(source).expanduser()
    try:
        if not path.is_file():
            _add_minari(buffer, source, ranks, spaces, env, adaptation)
        elif opened := _OPENERS.get(path.suffix.lower()):
            with opened(path) as file:
                dataset = read_steps(file, buffer.fields, _time_limit(env))
                require_fit(dataset.steps, spaces, dataset.names)
                add_steps(buffer, dataset.steps, own_share)
            if dataset.notes and ranks.rank == 0:
                warnings.warn(f"prefill={source}: {' '.join(dataset.notes)}", stacklevel=2)
        else:
            _require_same_task(path, env)
            _add_snapshot(buffer, path, spaces, own_share)
    except FileNotFoundError:
        raise UsageError(
            f"prefill={source} is neither a file nor a local Minari dataset."
        ) from None
    except (ValueError, ImportError, OSError) as error:
        raise UsageError(f"prefill={source}: {error}") from None


def _add_minari(
    buffer: ReplayBuffer,
    name: str,
    ranks: Ranks,
    spaces: tuple[Space, Space],
    env: EnvConfig,
    how: Adaptation,
) -> None:
    from rlbuffers.adapters.minari import open_dataset, read_episodes

    dataset = open_dataset(name)
    if dataset.env_spec:
        _require_same_id(dataset.env_spec.id, env)
    for number, step in enumerate(read_episodes(dataset)):
        steps = by_name(step)
        try:
            require_fit(steps, spaces, _MINARI_NAMES)
            if number % ranks.size == ranks.rank:
                add_steps(buffer, steps, how)
        except ValueError as error:
            raise ValueError(f"episode {number}: {error}") from None


def _add_snapshot(
    buffer: ReplayBuffer, path: Path, spaces: tuple[Space, Space], how: Adaptation
) -> None:
    """Adds a saved buffer. In a refusal, rows count its transitions in the order of `keys`."""
    saved = ReplayBuffer.load(path, **scratch_options(buffer), relabel=False, sampler=False)
    with contextlib.closing(saved):
        saved.n_step = 1
        step_size = sum(math.prod(field.shape) for _, field in named_fields(saved.fields, ""))
        keys, rows = saved.keys(), max(PIECE_BYTES // (4 * step_size), 1)
        for start in range(0, len(keys), rows):
            require_fit(dict(saved.get(keys[start : start + rows])), spaces, {}, start)
        add_steps(buffer, saved, how)


def _require_same_id(dataset_id: str, env: EnvConfig) -> None:
    if _unversioned(dataset_id) != _unversioned(env.id):
        raise ValueError(
            f"It is from another task: env.id is {dataset_id} there, and {env.id} here. Set "
            f"env.id, or to use it anyway, prefill from a file that from_minari(...).save() wrote."
        )


def _require_same_task(snapshot: Path, env: EnvConfig) -> None:
    """Only a snapshot that lies in a run's checkpoint has a known task."""
    checkpoints = snapshot.resolve().parent.parent
    if checkpoints.name != "checkpoints" or not (checkpoints.parent / run_folder.CONFIG).is_file():
        return
    saved = run_folder.read_config(checkpoints.parent)
    theirs = checked_config(resolved(saved)).env
    there, here = _task(theirs), _task(env)
    written = flattened(run_folder.as_written(saved))
    ignored = {key for key, value in written if value == "${env.num_envs}"}  # Atari's num_threads
    ignored.update(_HARMLESS)
    if _unversioned(theirs.id) == _unversioned(env.id):
        ignored.add("env.id")
    if env.clip_rewards:  # the prefill then clips them
        ignored.add("env.clip_rewards")
    found = [
        f"{key} is {as_text(was)} there, and {as_text(now)} here"
        for key in there | here
        if key not in ignored
        and identity(was := there.get(key, "absent")) != identity(now := here.get(key, "absent"))
    ]
    if found:
        raise ValueError(
            f"It is from another task: {'; '.join(found[:3])}. Give this run the same settings, "
            f"or to use it anyway, copy the file out of its run's folder."
        )


def _time_limit(env: EnvConfig) -> int | None:
    """Returns Gymnasium's limit on an episode's steps. A task may have one of its own."""
    spec = gym.registry.get(env.id.rpartition(":")[2])
    limit = env.kwargs.get("max_episode_steps") or (spec and spec.max_episode_steps)
    return math.ceil(limit / (env.action_repeat or 1)) if limit and limit > 0 else None


def _task(env: EnvConfig) -> dict[str, Any]:
    settings = ROLES.settings({"env": dataclasses.asdict(env)})
    values = ROLES.absent | {key: setting.value for key, setting in settings.items()}
    return {key: value for key, value in values.items() if ROLES.of(key) is Role.TASK}


def _unversioned(env_id: str) -> str:
    return re.sub(r"^.*:|-v\d+$", "", env_id)


@contextlib.contextmanager
def _opened_hdf5(path: Path) -> Iterator[Mapping[str, Any]]:
    try:
        import h5py
    except ImportError:
        raise ImportError("HDF5 needs h5py. Install it with: pip install h5py") from None
    with _as_damage(_HDF5_DAMAGE), h5py.File(path, "r") as file:
        yield file


@contextlib.contextmanager
def _opened_npz(path: Path) -> Iterator[Mapping[str, Any]]:
    with (
        _as_damage(_ZIP_DAMAGE),
        zipfile.ZipFile(path) as archive,
        tempfile.TemporaryDirectory() as folder,
    ):
        yield _Unpacked(archive, folder)


_OPENERS = {".npz": _opened_npz, **dict.fromkeys((".h5", ".hdf5", ".hdf"), _opened_hdf5)}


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
