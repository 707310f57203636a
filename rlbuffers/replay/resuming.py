"""Gives a buffer the contents that a run saved, whatever its capacity, rings and ranks were."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from rlbuffers.replay import snapshot
from rlbuffers.replay.buffer import ReplayBuffer, add_steps, scratch_options, settings_of
from rlbuffers.replay.settings import Settings
from rlbuffers.replay.write.datasets.merge import Adaptation


def resume(buffer: ReplayBuffer, files: Sequence[Path], rank: int, ranks: int) -> str | None:
    """`files` has one for each rank that saved. The buffer keeps its `n_step` and `gamma`.

    If it is built as before, it is restored exactly. Else it takes the episodes, and the result
    is a sentence about what it kept. A file that is damaged or differs otherwise changes nothing.
    """
    here, same_ranks = settings_of(buffer), len(files) == ranks
    if same_ranks and _sizes(snapshot.Reader.open(files[rank]).header.settings) == _sizes(here):
        n_step, gamma = buffer.n_step, buffer.gamma
        buffer.restore(files[rank])
        buffer.n_step, buffer.gamma = n_step, gamma
        return None

    for file in files:  # those of other ranks too, so that all go on or none does
        reader = snapshot.Reader.open(file)
        capacity, num_envs = _sizes(reader.header.settings)
        reader.verify_for(dataclasses.replace(here, capacity=capacity, num_envs=num_envs))
    if len(buffer):
        _empty(buffer)
    # Each saved rank gets an equal part of the room, or the last would evict all the others.
    part = Adaptation(slice(rank, None, ranks), newest_rows=here.capacity / len(files))
    saved = 0
    for file in [files[rank]] if same_ranks else files:
        source = ReplayBuffer.load(file, **scratch_options(buffer), relabel=False, sampler=False)
        add_steps(buffer, source, Adaptation() if same_ranks else part)
        saved += len(source)
        source.close()
    whose = f"The buffer of rank {rank}" if ranks > 1 else "The buffer"
    before = "" if same_ranks else f" on each of {len(files)} ranks"
    return (
        f"{whose} kept {len(buffer):,} of {saved:,} transitions. They were in {capacity:,} rows "
        f"for {num_envs or 1} environments{before}, and it has {here.capacity:,} for {here.envs}."
    )


def _sizes(settings: Settings) -> tuple[int, int | None]:
    return settings.capacity, settings.num_envs


def _empty(buffer: ReplayBuffer) -> None:
    names = ("num_envs", "n_step", "gamma", "autoreset", "agents", "sampler")
    options = {name: getattr(buffer, name) for name in names}
    blank = ReplayBuffer(buffer.capacity, buffer.fields, **scratch_options(buffer), **options)
    buffer.load_state_dict(blank.state_dict())
    blank.close()
