"""`eval.record=`: keeps the episodes that a policy plays, in a file that `prefill` takes."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import gymnasium as gym
import numpy as np

from rlbuffers.envs.spaces import autoreset_of
from rlbuffers.envs.vector import ForScoring
from rlbuffers.envs.wrappers import chain_of, is_shaping
from rlbuffers.files import replace
from rlbuffers.replay.buffer import ReplayBuffer, save_with_task
from rlbuffers.replay.recorder import Recorder
from rlbuffers.training.config.envs import opened, tensor_device
from rlbuffers.training.config.roles import identity
from rlbuffers.training.config.schema import RunConfig
from rlbuffers.training.datasets.names import NAMES, TASK
from rlbuffers.training.datasets.pieces import single_steps
from rlbuffers.training.datasets.prefill import HDF5_SUFFIXES, import_h5py
from rlbuffers.training.datasets.provenance import Task
from rlbuffers.training.errors import RunFailed, UsageError

_SNAPSHOT, _NPZ = ".rlbuffer", ".npz"
_PARTS = ("obs", "action", "reward", "next_obs", "terminated", "truncated")


class Recording:
    """Has `count` environments, which `stack` closes, and a `recorder` for their steps.

    They are made as for training. An evaluation's own would give other steps than a run learns
    from, wherever wrappers shape the rewards or `eval.env` changes the task.
    """

    def __init__(
        self, config: RunConfig, task: Task, count: int, stack: contextlib.ExitStack
    ) -> None:
        self._task = identity(task | {"env.clip_rewards": False})  # that is left to its reader
        self._path = _writable(config.eval.record or "")
        envs = stack.enter_context(opened(config.env, count))
        device = tensor_device(config.env, envs)
        self.envs = envs if device is None else ForScoring(envs, device)
        self.is_as_evaluated = _is_as_evaluated(config, envs)

        buffer = config.buffer
        self._options: dict[str, Any] = {
            # The evaluator leaves out the steps that only reset.
            "autoreset": "same_step" if autoreset_of(envs) == "same_step" else None,
            "missing_final": buffer.get("missing_final") or "raise",
            "on_bad_step": buffer.get("on_bad_step") or ("raise" if device is None else "drop"),
        }
        layout = {key: buffer[key] for key in ("frame_stack", "stack_axis") if key in buffer}
        self.recorder = Recorder.for_env(
            envs, finite=True, compress=buffer.get("compress", False), **layout, **self._options
        )
        if self._path.suffix.lower() != _SNAPSHOT:
            list(_named_leaves(self.recorder.fields, "a space"))  # refuses what has no name

    def save(self) -> int:
        """Writes the file, which appears whole or not at all. Returns how many steps it has."""
        with contextlib.closing(self._as_buffer()) as buffer:
            try:
                if self._path.suffix.lower() == _SNAPSHOT:
                    save_with_task(buffer, self._path, self._task)
                else:
                    _save_arrays(buffer, self._path, self._task)
            except OSError as error:
                raise RunFailed(f"eval.record={self._path} cannot be written: {error}") from None
            return len(buffer)

    def _as_buffer(self) -> ReplayBuffer:
        self.recorder.end_episodes()
        chunk, fields, rings = self.recorder.take(), self.recorder.fields, self.envs.num_envs
        rows = len(chunk) * 9 // 8 + 64 * rings
        while True:  # episodes may be short, or shared unevenly among the rings
            buffer = ReplayBuffer(
                rows, fields, num_envs=rings, device="cpu", seed=0, **self._options
            )
            buffer.extend(chunk)
            if not buffer.stats()["evicted"]:
                return buffer
            buffer.close()
            rows *= 2


def _is_as_evaluated(config: RunConfig, envs: gym.vector.VectorEnv) -> bool:
    """Whether an evaluation would surely play the same episodes, for the same rewards."""
    scoring = config.eval.env
    if config.env.wrappers or config.env.life_loss or scoring.kwargs or scoring.wrappers:
        return False
    is_in_sight = isinstance(envs, gym.vector.SyncVectorEnv)
    return is_in_sight and not any(map(is_shaping, chain_of(envs.envs[0])))  # type: ignore[attr-defined]


def _writable(name: str) -> Path:
    path = Path(name).expanduser()
    if path.suffix.lower() in HDF5_SUFFIXES:
        try:
            import_h5py()
        except ImportError as error:
            raise UsageError(f"eval.record={name}: {error}") from None
    elif path.suffix.lower() not in (_SNAPSHOT, _NPZ):
        raise UsageError(f"eval.record must end in {_SNAPSHOT}, {_NPZ} or .hdf5, but is {name}.")
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if path.is_dir() or not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise UsageError(f"eval.record={name} is no place where a file can be written.")
    if path.resolve().exists():  # it may be the only copy of what a run needs in order to resume
        raise UsageError(f"eval.record={name} exists already. Choose another name, or delete it.")
    return path


def _save_arrays(buffer: ReplayBuffer, path: Path, task: str) -> None:
    """The arrays have D4RL's names. They are put together on the disk, a piece at a time."""
    with tempfile.TemporaryDirectory() as folder:
        arrays: dict[str, Any] = {TASK: np.frombuffer(task.encode(), np.uint8)}
        start = 0
        for steps in single_steps(buffer):
            for part in _PARTS:
                for name, leaf in _named_leaves(steps[part], NAMES[part][0]):
                    values = leaf.numpy()
                    if name not in arrays:
                        shape = (len(buffer), *values.shape[1:])
                        file = Path(folder, str(len(arrays)))
                        arrays[name] = np.memmap(file, values.dtype, "w+", shape=shape)
                    arrays[name][start : start + len(values)] = values
            start += len(steps)

        # Both formats seek while they write, which the draft of `replace` does not allow.
        whole = Path(folder, "whole" + path.suffix.lower())
        if whole.suffix == _NPZ:
            np.savez(whole, **arrays)
        else:
            with import_h5py().File(whole, "w") as hdf5:
                hdf5.update(arrays)
        with whole.open("rb") as source:
            replace(path, lambda draft: shutil.copyfileobj(source, draft))


def _named_leaves(nest: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(nest, tuple):
        _refuse_as_arrays("the tuples")
    if isinstance(nest, dict):
        for key, part in nest.items():
            if not isinstance(key, str) or "/" in key:  # it would be read as another key
                _refuse_as_arrays(f"the key {key!r}")
            yield from _named_leaves(part, f"{name}/{key}")
    else:
        yield name, nest


def _refuse_as_arrays(what: str) -> NoReturn:
    raise UsageError(
        f"A file of arrays cannot hold {what} of this environment's spaces. Let eval.record end in "
        f"{_SNAPSHOT}."
    )
