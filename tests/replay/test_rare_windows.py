"""`full=True` where so few starts fit that the draw must look for them."""

import itertools

import numpy as np
import pytest
import torch

from rlbuffers import ByEpisode, Prioritized, ReplayBuffer, ops
from rlbuffers.replay.layout.spec import UNIFORM, Draw
from tests.replay.conftest import build, storage_options
from tests.replay.support.helpers import chi_square_p

OPTIONS = [
    {"across_episodes": across, **slots}
    for across in (False, True)
    for slots in ({}, {"final_step": True}, {"layout": "arrival"})
]


def test_a_million_rows_give_whole_episodes_of_a_thousand_steps(storage):
    episodes = 40 if storage == "interpreted" else 1000
    steps = np.arange(1000 * episodes)
    data = (steps, steps, steps % 7, steps + 1, False, steps % 1000 == 999)
    with storage_options(storage) as placed:
        buffer = ReplayBuffer.from_transitions(*data, **placed, seed=0)
    batch = buffer.sample_sequences(2 if storage == "interpreted" else 16, 1000, full=True)
    first = batch.action[:, :1].cpu()
    assert batch.mask.all() and (first % 1000 == 0).all() and len(first.unique()) > 1
    assert batch.action.cpu().equal(first + torch.arange(1000))


def uneven(storage, sampler, seed):
    """Three rings that have wrapped, with episodes of many lengths; and a copy on the host."""
    buffer, random = build(storage, 90, num_envs=3, sampler=sampler), np.random.default_rng(seed)
    source = build("host", 90, num_envs=3, sampler=sampler)
    for t in range(45):
        obs, ends = np.full(3, t), random.random(3) < 0.15
        source.add(obs, obs, obs, obs + 1, ends, [False] * 3, mask=random.random(3) < [1, 0.9, 0.3])
    buffer.load_state_dict(source.state_dict())
    return buffer, source


def full_starts(buffer, length, options):
    keys = buffer.keys()
    return keys[buffer.get(keys, length=length, **options).mask.all(1)]


def leave_the_tries_no_chance(buffer, starts):
    """Gives the starts the priorities 1, 2, 3, ... and every other step a far higher one."""
    buffer.update_priorities(buffer.keys(), torch.full([len(buffer)], 1e12))
    buffer.update_priorities(starts, torch.arange(1.0, len(starts) + 1))


@pytest.mark.parametrize("options", OPTIONS)
def test_every_full_window_is_found_as_often_as_its_priority_says(options):
    for seed, length in itertools.product(range(3), (2, 3, 6, 11, 22)):
        buffer, _ = uneven("host", Prioritized(alpha=1, eps=0), seed)
        if not len(starts := full_starts(buffer, length, options)):
            with pytest.raises(ValueError, match="holds none"):
                buffer.sample_sequences(1, length, full=True, **options)
            continue
        leave_the_tries_no_chance(buffer, starts)
        keys = buffer.sample_sequences(600, length, full=True, **options).key
        counts = (keys[:, int("layout" in options), None] == starts).sum(0)
        assert counts.sum() == 600
        assert len(starts) == 1 or chi_square_p(counts, np.arange(1, len(starts) + 1)) > 1e-5


@pytest.mark.parametrize("options", OPTIONS[::4])
def test_every_storage_finds_the_same_windows_by_priority(storage, options):
    batches = []
    for buffer in (pair := uneven(storage, Prioritized(alpha=1, eps=0), 0)):
        leave_the_tries_no_chance(buffer, full_starts(pair[1], 4, options))
        batches.append(buffer.sample_sequences(2, 4, full=True, **options))
    assert batches[0].key.tolist() == batches[1].key.tolist()


@pytest.mark.parametrize("sampler", [None, ByEpisode()])
def test_rare_windows_are_equally_likely_on_every_storage(storage, sampler):
    ends = np.ones(6000, bool)
    ends[[1000, 1001, 1002, 4003, 4004, 4005]] = False  # two episodes of four steps
    steps = np.arange(len(ends))
    starts = []
    for where, count in ((storage, 2), ("host", 2000)):
        with storage_options(where) as placed:
            buffer = ReplayBuffer.from_transitions(
                steps, steps, steps, steps + 1, ends, False, **placed, sampler=sampler, seed=0
            )
        starts.append(buffer.sample_sequences(count, 3, full=True).action[:, 0].cpu())
    assert starts[0].equal(starts[1][:2])
    found, counts = starts[1].unique(return_counts=True)
    assert found.tolist() == [1000, 1001, 4003, 4004]
    assert chi_square_p(counts, [1] * 4) > 1e-4


def test_a_replay_that_finds_no_full_window_is_reported(make_buffer):
    buffer = make_buffer()
    if not buffer.capturable:
        pytest.skip("it cannot be captured")
    buffer.add(0, 0, 0, 1, True, False)
    draw = Draw(UNIFORM, sequences=True, full=True)
    assert not buffer._storage.engine.batch(
        draw, (1, 2)
    ).mask.any()  # as a replay, past the host's check
    with pytest.raises(ValueError, match="no run of its length"):
        ops.check()
