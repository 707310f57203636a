"""Minari datasets, in and out."""

import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rlbuffers.adapters._extras import needs_extra
from rlbuffers.envs.spaces import fields_of, with_options
from rlbuffers.memory.field import Field
from rlbuffers.memory.nest import named_fields
from rlbuffers.ops.torch_internals import pytree
from rlbuffers.replay.buffer import ReplayBuffer
from rlbuffers.replay.episodes import EpisodeData, episodes_of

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
        for step, _ in read_episodes(dataset):
            reward, *_, terminated, truncated = step[2:]
            inner_ends = np.count_nonzero(np.logical_or(terminated, truncated)[:-1])
            if (rows := rows + len(reward) + stack * (1 + int(inner_ends))) <= needed:
                buffer.add_episode(*step, **dict.fromkeys(extras, reward))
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
    episodes = [_episode(*data) for data in episodes_of(buffer)]
    options = {"jpeg_encoding": False, **options}  # Minari's default for images is lossy
    return minari.create_dataset_from_buffers(dataset_id, episodes, **options)


def read_episodes(dataset: Any) -> Iterator[EpisodeData]:
    space, _ = _without_text(dataset.observation_space)
    for episode in dataset.iterate_episodes():
        observations = _parts_in(space, episode.observations)
        obs = pytree.tree_map(lambda leaf: leaf[:-1], observations)
        next_obs = pytree.tree_map(lambda leaf: leaf[1:], observations)
        flags = (episode.terminations, episode.truncations)
        yield (obs, episode.actions, episode.rewards, next_obs, *flags), {}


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


def _episode(step: tuple[Any, ...], extras: dict[str, Any]) -> Any:
    obs, action, reward, next_obs, terminated, truncated = step
    truncated[-1] |= not terminated[-1]
    return EpisodeBuffer(
        observations=pytree.tree_map(lambda a, b: np.concatenate([a, b[-1:]]), obs, next_obs),
        actions=action,
        rewards=extras.pop(_EXACT_REWARD, reward),
        terminations=terminated,
        truncations=truncated,
        infos=extras,
    )
