"""Seeded property tests of episodes, users' samplers, discounts, arrivals and `clear`."""

import copy
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_leaves

from rlbuffers import ByEpisode, Hindsight, Prioritized
from tests.replay.conftest import storage_options
from tests.replay.support.helpers import assert_same_batch, chi_square_p
from tests.replay.support.samplers import Recent
from tests.replay.support.world import (
    COMPRESSED,
    DISCOUNTED,
    GOALS,
    LAYOUTS,
    Screen,
    World,
    assert_matches,
    on_host,
    row,
    stacked,
)

pytestmark = pytest.mark.filterwarnings("ignore:In .* steps, obs was not", "ignore:A capacity of")

WINDOWS = [
    {},
    {"across_episodes": True},
    {"final_step": True},
    {"final_step": True, "across_episodes": True},
    {"layout": "arrival"},
    {"layout": "arrival", "across_episodes": True},
]


@pytest.fixture(params=["host", "device"])
def writer(request, storage):
    if (request.param, storage) == ("device", "staged"):
        pytest.skip("the GPU writes no host storage")
    return request.param


def seeds(storage, many=12):
    return range(1 if storage == "interpreted" else many if storage == "host" else many // 3)


def copied(world, storage):
    with storage_options(storage):
        return copy.deepcopy(world.buffer)


def assert_frequencies(ids, shares):
    counts = Counter(ids)
    assert counts.keys() <= shares.keys()
    found = [counts[i] for i in shares]
    assert len(shares) == 1 or chi_square_p(found, list(shares.values())) > 1e-4


def shares_by_episode(reference, length=1, **options):
    episodes = [
        [step for step in steps if len(reference.window(step, length, **options)) == length]
        for steps in reference.held_episodes()
    ]
    return {int(step.fields["id"]): 1 / len(steps) for steps in episodes for step in steps}


@pytest.mark.parametrize("layout", DISCOUNTED)
def test_discounts_scale_the_later_rewards(storage, writer, layout):
    for seed in seeds(storage):
        world = World(storage, DISCOUNTED[layout], seed, ring=15, n_step=3, writer=writer).run(20)
        world.check_contents()
        world.check_sample(9)
        world.check_windows(world.buffer.sample_sequences(4, 5), 5)
        world.buffer = copied(world, storage)
        world.run(3).check_contents()


@pytest.mark.parametrize("layout", ["vector", "nested", "one for each"])
@pytest.mark.parametrize("across", [False, True])
def test_an_arrival_has_the_step_that_led_to_it(storage, layout, across):
    options = {"layout": "arrival", "across_episodes": across}
    for seed in seeds(storage):
        world = World(storage, (LAYOUTS | DISCOUNTED)[layout], seed + across, ring=17).run(40)
        keys, length = world.buffer.keys(), int(world.random.integers(2, 9))
        every = world.buffer.get(keys, length=length, **options)
        assert torch.equal(every.key[:, 1], keys)
        world.check_windows(every, length, **options)
        world.check_windows(world.buffer.sample_sequences(5, 4, **options), 4, **options)
        full = world.buffer.sample_sequences(2, 2, full=True, **options)
        assert full.mask.all()
        world.check_windows(full, 2, **options)


@pytest.mark.parametrize("layout", COMPRESSED)
def test_arrivals_of_compressed_frames_and_from_a_disk_are_the_same(storage, layout, tmp_path):
    def arrivals(name, **options):
        buffer = Screen(name, COMPRESSED[layout], 2, ring=14, **options).run(25).buffer
        return buffer.get(buffer.keys()[-5:], length=4, layout="arrival", across_episodes=True)

    buffer = Screen("host", COMPRESSED[layout], 2, ring=14).run(25).buffer
    shifted = buffer.get(buffer.keys()[-5:], length=4, final_step=True, across_episodes=True)
    expected = arrivals("disk", directory=tmp_path)
    for got, same in zip(tree_leaves(expected.obs), tree_leaves(shifted.obs), strict=True):
        assert torch.equal(got[shifted.mask], same[shifted.mask])
    assert_same_batch(arrivals(storage), expected)


@pytest.mark.parametrize("options", WINDOWS[:4], ids=str)
def test_get_gives_the_sequences_that_start_at_its_keys(storage, options):
    world = World(storage, LAYOUTS["stacked"], 3, ring=13).run(30)
    drawn = world.buffer.get(world.buffer.keys(), length=5, **options)
    assert world.check_windows(drawn, 5, **options) == world.reference.live()


def test_episodes_are_equally_likely_while_they_come_and_go(storage, writer):
    size = 400 if storage == "interpreted" else 4000
    for seed in seeds(storage, 24):
        ring = 9 if storage == "interpreted" else None
        world = World(storage, LAYOUTS["stacked"], seed, ring, sampler=ByEpisode(), writer=writer)
        for turn in range(4):
            world.run(int(world.random.integers(3, 20)))
            if turn == 1:
                world.buffer = copied(world, storage)
            if turn == 2:
                world.clear().run(5)
            if world.reference.live():
                world.check_sample(5)
                drawn = world.buffer.sample(size)
                assert_frequencies(drawn.id.tolist(), shares_by_episode(world.reference))


@pytest.mark.parametrize("options", WINDOWS, ids=str)
def test_episodes_with_a_full_window_are_equally_likely(storage, options):
    size, slot = 3 if storage == "interpreted" else 3000, int("layout" in options)
    for seed in seeds(storage, 9):
        world = World(storage, LAYOUTS["vector"], seed, ring=24, sampler=ByEpisode()).run(50)
        if shares := shares_by_episode(world.reference, 4, **options):
            drawn = world.buffer.sample_sequences(size, 4, full=True, **options)
            assert drawn.mask.all()
            world.check_windows(drawn[:3], 4, **options)
            if storage != "interpreted":
                assert_frequencies(drawn.id[:, slot].tolist(), shares)


def test_draws_by_episode_are_those_of_the_cpu(storage):
    worlds = [
        World(name, LAYOUTS["vector"], 4, 20, sampler=ByEpisode()) for name in (storage, "host")
    ]
    assert_same_batch(*(w.run(45).buffer.sample(70) for w in worlds), rounded=("reward",))
    for options in WINDOWS:
        assert_same_batch(*(w.buffer.sample_sequences(3, 3, full=True, **options) for w in worlds))


def test_keys_are_found_by_ring_and_age(storage, writer):
    for seed in seeds(storage):
        world = World(storage, LAYOUTS["stacked"], seed, writer=writer).run(25)
        buffer, live = world.buffer, world.reference.live()
        rings = [[s for s in live if s.env == env][::-1] for env in range(world.num_envs)]
        assert buffer.ring_sizes().tolist() == list(map(len, rings))
        envs, ages = torch.arange(-1, 5), torch.arange(-2, 30)
        keys = buffer.key_at(envs[:, None], ages)
        expected = {(e, a): s.fields["id"] for e, r in enumerate(rings) for a, s in enumerate(r)}
        places = [(env - 1, age - 2) for env, age in (keys != -1).nonzero().tolist()]
        assert dict(zip(places, buffer.get(keys[keys != -1]).id.tolist(), strict=True)) == expected


def test_a_users_sampler_gets_the_frequencies_that_it_asks_for(storage, writer):
    torch.manual_seed(0)
    world = World(storage, LAYOUTS["vector"], 1, 12, sampler=Recent(), writer=writer).run(30)
    world.check_sample(20)
    world.check_windows(world.buffer.sample_sequences(5, 4), 4)
    shares = {}
    for env in range(world.num_envs):
        ring = [step for step in world.reference.live() if step.env == env][::-1]
        steps = np.diff(np.sqrt(np.arange(len(ring) + 1) / len(ring))) * len(ring)
        shares |= {int(s.fields["id"]): share for s, share in zip(ring, steps, strict=True)}
    assert_frequencies(world.buffer.sample(1500).id.tolist(), shares)


def test_an_epoch_and_the_episodes_have_every_transition_once(storage, writer):
    for seed in seeds(storage):
        world = World(storage, LAYOUTS["nested"], seed, ring=11, writer=writer).run(25)
        live, ids = world.live_by_id(), []
        for batch in map(on_host, world.buffer.epoch(4)):
            for i, number in enumerate(batch["id"]):
                assert_matches(row(batch, i), world.reference.transition(live[number]))
                ids.append(number)
        assert sorted(ids) == sorted(live)
        episodes = zip(world.buffer.episodes(), world.reference.held_episodes(), strict=True)
        for batch, steps in episodes:
            expected = stacked([world.reference.window(step, 1)[0] for step in steps])
            assert_matches(on_host(batch) | {"mask": expected["mask"]}, expected)


def test_an_epoch_leaves_out_what_is_evicted_before_its_turn(storage, writer):
    for seed in seeds(storage):
        world = World(storage, LAYOUTS["vector"], seed, ring=20, writer=writer).run(40)
        at_first, seen, sizes = world.live_by_id(), [], []
        for batch in world.buffer.epoch(3):
            live = world.live_by_id()
            for i, number in enumerate(batch.id.tolist()):
                assert_matches(row(on_host(batch), i), world.reference.transition(live[number]))
            seen, sizes = seen + batch.id.tolist(), [*sizes, len(batch)]
            world.run(2)
        assert len(set(seen)) == len(seen)
        assert at_first.keys() & world.live_by_id().keys() <= set(seen) <= at_first.keys()
        assert set(sizes[:-1]) <= {3}


def test_given_priorities_are_kept_and_clear_forgets_all(storage, writer):
    for seed in seeds(storage):
        sampler = Prioritized(beta=1)
        world = World(storage, LAYOUTS["stacked"], seed, sampler=sampler, writer=writer)
        for turn in range(5):
            world.gives_priorities = turn % 2 == 0
            if turn == 3:
                old = world.buffer.keys()
                world.clear().check_contents()
                assert not world.buffer.priorities(old).any()
            world.run(6).check_contents()
            expected = [step.priority for step in world.reference.live()]
            assert world.buffer.priorities(world.buffer.keys()).tolist() == expected
            if expected:
                batch, steps = world.check_sample(8)
                weights = [min(expected) / step.priority for step in steps]
                np.testing.assert_allclose(batch.weight.cpu(), weights, rtol=1e-5)


def test_after_clear_no_draw_or_goal_reaches_an_earlier_step(storage, writer):
    relabel = Hindsight(lambda achieved, desired: achieved[:, 0], strategy="episode", ratio=1)
    for seed in seeds(storage):
        world = World(storage, GOALS, seed, ring=30, n_step=1, relabel=relabel, writer=writer)
        world.end_rate = 0.02
        world.run(12).clear().run(4).check_contents()
        live, options = world.reference.live(), {"layout": "arrival"}
        world.check_windows(
            world.buffer.get(world.buffer.keys(), length=3, **options), 3, **options
        )
        allowed = {tuple(step.next_obs["achieved_goal"]) for step in live}
        for batch in (world.buffer.sample(40), *world.buffer.epoch(40)):
            relabelled = [not world.live_by_id()[i].stand_in for i in batch.id.tolist()]
            assert set(map(tuple, batch.obs["desired_goal"][relabelled].tolist())) <= allowed
        world.buffer = copied(world, storage)
        for _ in range(0 if storage == "interpreted" else 45):
            world.run(1).check_contents()


def test_rewritten_rewards_reach_returns_snapshots_and_other_buffers(storage, writer):
    for seed in seeds(storage, 6):
        world = World(storage, DISCOUNTED["one for all"], seed, 12, n_step=3, writer=writer).run(15)
        batch, steps = world.check_sample(10)
        world.run(3)
        rewards = world.random.integers(50, size=(10, 3)).astype(np.float32)
        world.buffer.update(batch.key, reward=torch.from_numpy(rewards).to(batch.key.device))
        for step, reward in zip(steps, rewards, strict=True):
            step.reward = reward
        world.run(2).check_contents()
        other = World("host", DISCOUNTED["one for all"], seed, ring=99, n_step=3).buffer
        other.add_from(world.buffer)
        merged, live = on_host(other.get(other.keys())), world.live_by_id()
        for i, number in enumerate(merged["id"]):
            expected = world.reference.transition(live[number])
            assert_matches(row(merged, i), {n: expected[n] for n in ("reward", "discount")})
        world.buffer = copied(world, storage)
        world.check_contents()
