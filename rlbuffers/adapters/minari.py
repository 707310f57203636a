"""Minari datasets, in and out."""

from collections.abc import Iterator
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
    **options: Any,
) -> ReplayBuffer:
    """A buffer of one environment with every episode of a dataset, or of the local one of this id.

    With `exact`, nothing is rounded: float64 stays, and the extra `exact_reward` has the rewards
    as float64. Without, float64 becomes float32. Infos are not kept. The capacity is by default
    just enough, and other options are those of `ReplayBuffer.for_env`.
    """
    dataset = _opened(dataset)
    spaces = {"obs": dataset.observation_space, "action": dataset.action_space}
    fields = {name: fields_of(space, name, keep_float64=exact) for name, space in spaces.items()}
    fields = with_options(fields, store, frame_stack, stack_axis)
    stack = max(field.stack for _, field in named_fields(fields["obs"], "obs"))
    needed = int(dataset.total_steps) + stack * int(dataset.total_episodes)
    if capacity is not None and capacity < needed:
        raise ValueError(f"The dataset takes {needed:,} rows, but the capacity is {capacity:,}.")
    extras = {_EXACT_REWARD: Field((), "float64")} if exact else {}
    buffer = ReplayBuffer(capacity or needed, fields | extras, **options)
    for step, _ in read_episodes(dataset):
        buffer.add_episode(*step, **dict.fromkeys(extras, step[2]))
    if buffer.stats()["evicted"]:
        raise ValueError("The episodes do not fit. With several environments, give a capacity.")
    return buffer


def to_minari(buffer: ReplayBuffer, dataset_id: str, **options: Any) -> Any:
    """Writes the buffer's episodes as a new local dataset, and returns it.

    The options go to `minari.create_dataset_from_buffers`, which needs `env`, or both spaces.
    An open episode is written as truncated. Extras become infos.
    """
    episodes = [_episode(*data) for data in episodes_of(buffer)]
    options = {"jpeg_encoding": False, **options}  # Minari's default for images is lossy
    return minari.create_dataset_from_buffers(dataset_id, episodes, **options)


def read_episodes(dataset: Any) -> Iterator[EpisodeData]:
    for episode in _opened(dataset).iterate_episodes():
        obs = pytree.tree_map(lambda leaf: leaf[:-1], episode.observations)
        next_obs = pytree.tree_map(lambda leaf: leaf[1:], episode.observations)
        flags = (episode.terminations, episode.truncations)
        yield (obs, episode.actions, episode.rewards, next_obs, *flags), {}


def _opened(dataset: Any) -> Any:
    return minari.load_dataset(dataset) if isinstance(dataset, str) else dataset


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
