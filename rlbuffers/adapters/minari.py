"""Minari datasets, in and out."""

import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rlbuffers.adapters._extras import needs_extra
from rlbuffers.envs.spaces import fields_of, with_options
from rlbuffers.memory.field import Field
from rlbuffers.memory.nest import named_fields
from rlbuffers.ops.torch_internals import pytree
from rlbuffers.replay.buffer import ReplayBuffer
from rlbuffers.replay.write.step import TRANSITION, Step, step_of

with needs_extra("minari"):
    import minari
    from gymnasium import spaces as gym_spaces
    from minari.data_collector import EpisodeBuffer

__all__ = ["from_minari", "to_minari"]

_EXACT_REWARD = "exact_reward"


def from_minari(
    dataset: Any,
    *,
    capacity: int | None = None,
    exact: bool = True,
    store: Any = None,
    frame_stack: Any = 1,
    stack_axis: Any = 0,
    compress: Any = False,
    **options: Any,
) -> ReplayBuffer:
    """A buffer of one environment with every episode of a dataset, which may be an id or a folder.

    With `exact`, nothing is rounded: float64 stays, and the extra `exact_reward` has the rewards
    as float64. Without, float64 becomes float32. Infos and text are not kept. The capacity is by
    default just enough, and other options are those of `ReplayBuffer.for_env`.
    """
    dataset = open_dataset(dataset)
    spaces = {"obs": _without_text(dataset.observation_space)[0], "action": dataset.action_space}
    fields = {name: fields_of(space, name, keep_float64=exact) for name, space in spaces.items()}
    fields = with_options(fields, store, frame_stack, stack_axis, compress=compress)
    stack = max(field.stack for _, field in named_fields(fields["obs"], "obs"))
    extras = {_EXACT_REWARD: Field((), "float64")} if exact else {}

    def filled(needed: int) -> ReplayBuffer:
        if capacity is not None and capacity < needed:
            raise ValueError(
                f"The dataset takes {needed:,} rows, but the capacity is {capacity:,}."
            )
        buffer, rows = ReplayBuffer(capacity or needed, fields | extras, **options), 0
        for step in read_episodes(dataset):
            inner_ends = np.count_nonzero(np.logical_or(step.terminated, step.truncated)[:-1])
            if (rows := rows + len(step.reward) + stack * (1 + int(inner_ends))) <= needed:
                arrays = {name: getattr(step, name) for name in TRANSITION}
                buffer.add_episode(**arrays, **dict.fromkeys(extras, step.reward))
        if rows > needed:  # the dataset's totals do not count an end inside an episode
            buffer.close()
            return filled(rows)
        return buffer

    buffer = filled(int(dataset.total_steps) + stack * int(dataset.total_episodes))
    if buffer.stats()["evicted"]:
        raise ValueError("The episodes do not fit. With several environments, give a capacity.")
    return buffer


def to_minari(buffer: ReplayBuffer, dataset_id: str, **options: Any) -> Any:
    """Writes the buffer's episodes as a new local dataset, and returns it.

    The options go to `minari.create_dataset_from_buffers`, which needs `env`, or both spaces.
    An open episode is written as truncated. Extras become infos.
    """
    if "discount" in buffer.fields:
        raise ValueError("This buffer has the environment's discounts, which Minari cannot hold.")
    episodes = [_episode(step) for step in _episodes_of(buffer)]
    options = {"jpeg_encoding": False, **options}  # Minari's default for images is lossy
    return minari.create_dataset_from_buffers(dataset_id, episodes, **options)


def read_episodes(dataset: Any) -> Iterator[Step]:
    space, _ = _without_text(dataset.observation_space)
    for episode in dataset.iterate_episodes():
        observations = _parts_in(space, episode.observations)
        obs = pytree.tree_map(lambda leaf: leaf[:-1], observations)
        next_obs = pytree.tree_map(lambda leaf: leaf[1:], observations)
        flags = (episode.terminations, episode.truncations)
        yield Step(obs, episode.actions, episode.rewards, next_obs, *flags)


def _episodes_of(buffer: ReplayBuffer) -> Iterator[Step]:
    """Each episode as arrays on the host: ring after ring, oldest first."""
    names = {*TRANSITION, *buffer.fields}
    for batch in buffer.episodes():
        data = pytree.tree_map(_as_numpy, dict(batch.to("cpu")))
        yield step_of({name: data[name] for name in names})


def _as_numpy(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def open_dataset(dataset: Any) -> Any:
    if isinstance(dataset, str | os.PathLike):
        folder = Path(dataset).expanduser()
        data = [part for part in (folder / "data", folder) if (part / "metadata.json").is_file()]
        dataset = minari.MinariDataset(data[0]) if data else minari.load_dataset(os.fspath(dataset))
    if texts := _without_text(dataset.observation_space)[1]:
        warnings.warn(f"A buffer holds numbers, so this text is left out: {texts}.", stacklevel=3)
    return dataset


def _without_text(space: Any, name: str = "obs") -> tuple[Any, list[str]]:
    """The space without the text in its dicts, and the names of what was taken out."""
    if not isinstance(space, gym_spaces.Dict):
        return space, []
    kept, texts = [], []
    for key, part in space.items():
        if isinstance(part, gym_spaces.Text):
            texts.append(f"{name}.{key}")
        else:
            inner, inner_texts = _without_text(part, f"{name}.{key}")
            kept.append((key, inner))
            texts += inner_texts
    return gym_spaces.Dict(kept), texts


def _parts_in(space: Any, value: Any) -> Any:
    if not isinstance(space, gym_spaces.Dict):
        return value
    return {key: _parts_in(part, value[key]) for key, part in space.items()}


def _episode(steps: Step) -> Any:
    steps.truncated[-1] |= not steps.terminated[-1]
    infos = dict(steps.extras)
    return EpisodeBuffer(
        observations=pytree.tree_map(
            lambda obs, next_obs: np.concatenate([obs, next_obs[-1:]]), steps.obs, steps.next_obs
        ),
        actions=steps.action,
        rewards=infos.pop(_EXACT_REWARD, steps.reward),
        terminations=steps.terminated,
        truncations=steps.truncated,
        infos=infos,
    )
