"""Users' samplers, episodes, epochs, discounts, arrivals and `clear`: cases and bad input."""

import copy
import pickle
from collections import Counter

import numpy as np
import pytest
import torch

from rlbuffers import ByEpisode, Field, Hindsight, LossAdjusted, Prioritized, ReplayBuffer
from rlbuffers.ops import check
from tests.replay.conftest import SCALARS, build
from tests.replay.support.helpers import as_lists, chi_square_p, play, transitions
from tests.replay.support.samplers import Fixed, Newest, Recent
from tests.replay.support.world import GOALS, World

DISCOUNT = SCALARS | {"discount": Field((), "float32")}


class Greedy(Prioritized):
    def __init__(self, keys=3):
        super().__init__(alpha=1, eps=0)
        self.keys = keys

    def pick(self, buffer, count):
        keys = buffer.key_at(0, torch.arange(self.keys))
        return keys[buffer.priorities(keys).argmax()].expand(count), None


def episode(steps, start=0):
    obs = start + np.arange(steps + 1)
    return obs, obs[:-1], np.ones(steps), None, False, True


def test_a_short_and_a_long_episode_get_half_of_the_draws_each(make_buffer):
    buffer = make_buffer(600, sampler=ByEpisode())
    buffer.add_episode(*episode(10))
    buffer.add_episode(*episode(500, start=100))
    short = int((buffer.sample(1000).obs < 100).sum())
    assert chi_square_p([short, 1000 - short], [1, 1]) > 1e-3


def test_the_few_episodes_with_a_full_window_are_found_and_equally_likely(make_buffer, storage):
    steps = np.arange(3012)
    ends = (steps < 3000) | (steps == 3002)  # then episodes of 3 and of 9 steps
    source = ReplayBuffer.from_transitions(steps, steps, steps, steps + 1, steps < 0, ends)
    buffer = make_buffer(7000, sampler=ByEpisode())
    buffer.add_from(source)
    size = 3 if storage == "interpreted" else 2000
    counts = Counter(buffer.sample_sequences(size, 3, full=True).obs[:, 0].tolist())
    starts = [3000, *range(3003, 3010)]
    assert counts.keys() <= set(starts)
    assert size == 3 or chi_square_p([counts[start] for start in starts], [7] + [1] * 7) > 1e-3


@pytest.mark.parametrize("how", ["add", "add_episode", "from_transitions"])
def test_a_return_takes_the_discounts_before_each_reward(make_buffer, how):
    buffer, discounts = make_buffer(64, DISCOUNT, n_step=3), [1, 0.5, 1]
    data = ([0, 1, 2], [0, 0, 0], [1, 2, 4], [1, 2, 3], False, False)
    if how == "add":
        for t, own in enumerate(discounts):
            buffer.add(t, 0, 2**t, t + 1, False, False, discount=own)
    elif how == "add_episode":
        buffer.add_episode(*data, discount=discounts)
    else:
        buffer.add_from(ReplayBuffer.from_transitions(*data, discount=discounts))
    found = transitions(buffer)
    assert (found.reward, found.discount) == ([2.5, 3, 4], [0.0625, 0.125, 0.5])


@pytest.mark.parametrize("writer", ["host", "device"])
def test_the_discount_is_one_by_default_and_is_never_dropped(make_buffer, storage, writer):
    if (storage, writer) == ("staged", "device"):
        pytest.skip("the GPU writes no host storage")
    buffer, plain = make_buffer(64, DISCOUNT, writer=writer), make_buffer()
    buffer.add(0, 0, 1, 1, False, False, discount=0.5)
    buffer.add(1, 0, 1, 2, False, False)
    play(plain, [1], start=5)
    buffer.add_from(plain)
    assert transitions(buffer).discount == [0.25, 0.5, 0.5]
    with pytest.raises(ValueError, match=r"discount has shape \(\) there, and is missing here"):
        plain.add_from(buffer)
    with pytest.raises(ValueError, match="no field for it"):
        plain.add(0, 0, 1, 1, False, False, discount=1)
    with pytest.raises(ValueError, match="no field for it"):
        plain.add_episode(*episode(1), discount=[1])


@pytest.mark.parametrize("writer", ["host", "device"])
@pytest.mark.parametrize(
    ("name", "value", "rule"),
    [
        *(("discount", value, "from 0 to 1") for value in (1.5, -0.25, np.nan)),
        *(("priority", value, "finite and not negative") for value in (-1.0, np.inf)),
    ],
)
def test_a_bad_discount_or_priority_is_refused_like_a_bad_reward(
    make_buffer, storage, writer, name, value, rule
):
    if (storage, writer) == ("staged", "device"):
        pytest.skip("the GPU writes no host storage")
    options = {"num_envs": 2, "sampler": Prioritized(), "writer": writer}
    step, given = (*np.zeros((4, 2)), [False] * 2, [False] * 2), {name: np.array([1, value])}
    buffer = make_buffer(64, DISCOUNT, **options)
    with pytest.raises(ValueError, match=rf"{name} \(environment 1\) is {value}, but .* {rule}"):
        buffer.add(*step, **given)
        check()
    assert len(buffer) == (writer == "device")
    with pytest.raises(ValueError, match=rule):
        buffer.add_episode(*episode(2), **given)
    dropping = make_buffer(64, DISCOUNT, on_bad_step="drop", **options)
    dropping.add(*step, **given)
    assert (len(dropping), dropping.stats()["dropped"]) == (1, 1)


@pytest.mark.parametrize(
    "field", [Field((2,), "float32"), Field((), "float64"), Field((), "float32", "float16"), {}]
)
def test_a_discount_field_is_a_float32_scalar_or_like_the_reward(field):
    with pytest.raises(ValueError, match=r"must be Field\(\(\), 'float32'\) or Field\(\(3,\)"):
        build("host", 8, SCALARS | {"reward": Field((3,), "float32"), "discount": field})


def test_an_episode_of_two_steps_arrives_in_three_slots(make_buffer):
    buffer = make_buffer()
    buffer.add_episode([0, 1, 2], [7, 8], [1, 2], None, True, False)
    found = as_lists(buffer.get(buffer.keys()[:1], length=4, layout="arrival")[0])
    assert (found.obs, found.action, found.reward) == ([0, 1, 2, 0], [0, 7, 8, 0], [0, 1, 2, 0])
    assert found.terminated == found.is_last == [False, False, True, False]
    assert (found.is_first, found.mask) == ([True, False, False, False], [True] * 3 + [False])
    assert found.key == [-1, *buffer.keys().tolist(), -1]
    assert not hasattr(found, "next_obs")


def test_the_second_key_of_an_arrival_has_its_priority(make_buffer):
    buffer = make_buffer(sampler=Prioritized(alpha=1, beta=1, eps=0, normalize="batch"))
    buffer.add_episode(*episode(3), priority=[1, 2, 4])
    batch = buffer.sample_sequences(64, 2, layout="arrival")
    assert batch.weight.tolist() == pytest.approx((1 / buffer.priorities(batch.key[:, 1])).tolist())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"length": 1, "layout": "arrival"}, "length cannot be 1"),
        ({"length": 2, "layout": "arrival", "final_step": True}, "Leave final_step out"),
        ({"length": 2, "layout": "dreamer"}, 'must be "transition" or "arrival"'),
    ],
)
def test_sequences_that_cannot_be_drawn_are_refused(options, message):
    buffer = build("host", sampler=Recent())
    play(buffer, [1, 2])
    with pytest.raises(ValueError, match=message):
        buffer.sample_sequences(1, **options)
    with pytest.raises(ValueError, match=message):
        buffer.get(buffer.keys(), **options)
    with pytest.raises(ValueError, match="so does the sampler's pick"):
        buffer.sample_sequences(1, 2, full=True)
    with pytest.raises(ValueError, match="need a length"):
        buffer.get(buffer.keys(), layout="arrival")


def test_an_epoch_of_a_thousand_has_sixteen_batches_and_each_key_once(make_buffer):
    buffer = make_buffer(1001)
    buffer.add_episode(*episode(1000))
    keys = [batch.key.tolist() for batch in buffer.epoch(64)]
    assert list(map(len, keys)) == [64] * 15 + [40]
    assert sorted(key for batch in keys for key in batch) == buffer.keys().tolist()


def test_epochs_are_in_random_order_which_the_seed_decides():
    buffer = build("host")
    assert list(buffer.epoch(2)) == list(buffer.episodes()) == []
    play(buffer, [1, 2, 3])
    twin = copy.deepcopy(buffer)
    orders = [tuple(next(buffer.epoch(3)).key.tolist()) for _ in range(600)]
    assert [tuple(next(twin.epoch(3)).key.tolist()) for _ in range(9)] == orders[:9]
    assert len(counts := Counter(orders)) == 6
    assert chi_square_p(list(counts.values()), [1] * 6) > 1e-3
    with pytest.raises(ValueError, match="batch_size"):
        buffer.epoch(0)


def test_a_walk_ends_once_the_buffer_is_cleared(make_buffer):
    buffer = make_buffer()
    for start in (0, 10):
        buffer.add_episode(*episode(4, start))
    epoch, episodes = buffer.epoch(2), buffer.episodes()
    assert (len(next(epoch)), len(next(episodes))) == (2, 4)
    buffer.clear()
    buffer.add_episode(*episode(4))
    assert list(epoch) == list(episodes) == []


def test_an_epoch_sees_a_restore(make_buffer):
    buffer = make_buffer()
    play(buffer, [1, 2])
    earlier = buffer.state_dict()
    play(buffer, [3, 4], start=2)
    epoch = buffer.epoch(9)
    buffer.load_state_dict(earlier)
    assert sorted(next(epoch).reward.tolist()) == [1, 2]


def test_clear_keeps_the_open_episode_and_gives_every_ring_its_room_back(make_buffer):
    buffer = make_buffer(20, num_envs=2)
    for t in range(35):
        buffer.add([t], [0], [1], [t + 1], [False], [False], env_ids=[0])
    buffer.add_episode(*episode(9), env=1)
    old = buffer.keys()
    assert buffer.stats()["full"]
    buffer.clear()
    assert buffer.stats() | {"added": 0} == {
        "size": 0, "added": 0, "evicted": 44, "episodes": 2, "breaks": 0, "full": False
    }  # fmt: skip
    with pytest.raises(ValueError, match="holds no transition"):
        buffer.sample(1)
    buffer.add([35], [0], [1], [36], [False], [False], env_ids=[0])
    with pytest.raises(ValueError, match="names no transition"):
        buffer.get(old[:1])
    assert (transitions(buffer).obs, buffer.stats()["episodes"]) == ([35], 2)
    loaded = make_buffer(20, num_envs=2)
    loaded.load_state_dict(buffer.state_dict())
    for each in (buffer, loaded):
        each.add_episode(*episode(7))
        each.add_episode(*episode(7))
        assert each.ring_sizes().tolist() == [8, 7]


def test_given_priorities_are_no_errors_and_keep_to_the_samplers_floor(make_buffer):
    buffer = make_buffer(sampler=LossAdjusted())
    for t, priority in enumerate([0, 9.5, None]):
        buffer.add(t, 0, 0, t + 1, False, False, priority=priority)
    keys = torch.stack([buffer.keys(), buffer.keys() + 64])
    assert buffer.priorities(keys).tolist() == [[1, 9.5, 9.5], [0, 0, 0]]
    assert buffer.priorities([-1]).tolist() == [0]


@pytest.mark.parametrize("sampler", [None, ByEpisode(), Recent()])
def test_priorities_need_a_sampler_that_keeps_them(sampler):
    buffer = build("host", sampler=sampler)
    for call in (
        lambda: buffer.priorities([0]),
        lambda: buffer.update_priorities([0], [1.0]),
        lambda: buffer.add(0, 0, 0, 1, False, False, priority=1),
        lambda: buffer.add_episode(*episode(1), priority=[1]),
    ):
        with pytest.raises(ValueError, match=r"sampler=Prioritized\(\)"):
            call()
    assert len(buffer) == 0


def test_a_reward_that_is_not_finite_is_never_written(make_buffer):
    buffer = make_buffer()
    play(buffer, [1, 2, 3])
    keys = buffer.keys()
    with pytest.raises(ValueError, match=r"position 1 is not finite. update.. changed nothing"):
        buffer.update(keys, reward=[7, np.nan, 9])
    buffer.update(keys.masked_fill(keys == keys[1], -1), reward=[7, np.nan, 9])
    assert transitions(buffer).reward == [7, 2, 9]


def test_a_samplers_weights_reach_transitions_and_sequences(make_buffer):
    buffer = make_buffer(sampler=Newest(weight=0.25))
    with pytest.raises(ValueError, match="holds no transition"):
        buffer.sample(2)
    play(buffer, [1, 2, 3])
    for batch in (buffer.sample(2), buffer.sample_sequences(2, 1)):
        assert (batch.reward.flatten().tolist(), batch.weight.tolist()) == ([3, 3], [0.25, 0.25])


def test_hindsight_relabels_what_a_sampler_picks(storage):
    relabel = Hindsight(lambda achieved, desired: achieved[:, 0], strategy="episode", ratio=0.5)
    world = World(storage, GOALS, 0, ring=30, n_step=1, relabel=relabel, sampler=Newest())
    world.end_rate = 0
    first, second = (world.run(9).buffer.sample(50), world.buffer.sample(50))
    assert len(first.key.unique()) == 1 < len(first.obs["desired_goal"].unique(dim=0))
    assert not torch.equal(first.obs["desired_goal"], second.obs["desired_goal"])


def test_a_goal_that_terminates_ends_all_discounts_of_its_own_step():
    pair = Field((2,), "float32")
    obs = dict.fromkeys(("achieved_goal", "desired_goal"), Field((), "float32"))
    relabel = Hindsight(lambda a, d: a[:, None].expand(-1, 2), torch.eq, "final", ratio=1)
    buffer = build(
        "host", 9, SCALARS | {"obs": obs, "reward": pair, "discount": pair}, relabel=relabel
    )
    buffer.add_episode(
        dict.fromkeys(obs, np.arange(3)), [0, 1], np.zeros((2, 2)), None, False, True
    )
    batch = next(buffer.epoch(2))
    assert batch.discount[batch.action.argsort()].tolist() == [[0.5, 0.5], [0, 0]]


def test_a_picked_key_that_names_nothing_raises(make_buffer, storage):
    buffer = make_buffer(sampler=Fixed())
    play(buffer, [1, 2])
    for wrong in (-1, 0, 65, -(2**63)):
        buffer.sampler.result = (torch.tensor([1, wrong], device=buffer.device), None)
        for draw in (buffer.sample, lambda size: buffer.sample_sequences(size, 2)):
            with pytest.raises(ValueError, match=f"key {wrong} at position 1 names no .*pick"):
                batch = draw(2)
                assert storage not in ("host", "staged")
                assert batch.weight.tolist() == [1, 0] and not batch.reward[1].any()
                check()


KEYS = torch.ones(4, dtype=torch.int64)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ((KEYS,), r"must return \(keys, weights\)"),
        ((KEYS[:3], None), r"int64 tensor of shape \(4,\) on cpu, but .* int64 of shape \(3,\)"),
        ((KEYS.float(), None), "but returned float32 of"),
        ((KEYS.numpy(), None), "but returned a value of type ndarray"),
        ((KEYS.to("meta"), None), "on cpu, but returned .* on meta"),
        ((KEYS, torch.full((4,), torch.nan)), "negative or not finite"),
        ((KEYS, KEYS), "weights as None or a float tensor"),
        ((KEYS, torch.ones(4, 1)), r"weights .* shape \(4, 1\)"),
    ],
)
def test_a_wrong_pick_is_told_what_was_expected(result, message):
    buffer = build("host", sampler=Fixed(*result))
    play(buffer, [1])
    with pytest.raises(ValueError, match=f"Fixed.pick.*{message}"):
        buffer.sample(4)


@pytest.mark.parametrize("sampler", [Recent, ByEpisode, "recent", lambda buffer, count: None])
def test_what_is_no_sampler_is_refused(sampler):
    with pytest.raises(ValueError, match="an object with a method pick"):
        build("host", sampler=sampler)


def test_key_at_takes_whole_numbers_that_broadcast(make_buffer):
    buffer = make_buffer()
    play(buffer, [1, 2])
    assert buffer.key_at(0, 0).tolist() == buffer.keys()[-1]
    assert buffer.key_at([0], range(3)).tolist() == [*buffer.keys().flip(0).tolist(), -1]
    assert buffer.key_at(0, []).tolist() == []
    with pytest.raises(ValueError, match="age must hold whole numbers"):
        buffer.key_at(0, torch.tensor([0.5]))
    with pytest.raises(ValueError, match="must broadcast"):
        buffer.key_at([0, 0], [0, 1, 2])


def test_a_subclass_of_prioritized_picks_and_keeps_its_priorities(make_buffer):
    buffer = make_buffer(sampler=Greedy())
    play(buffer, [1, 2, 3])
    buffer.update_priorities(buffer.keys(), [1.0, 1.5, 1.0])
    assert buffer.sample(20).reward.tolist() == [2] * 20


@pytest.mark.parametrize("sampler", [Newest(0.5), Greedy()], ids=["plain", "prioritized"])
def test_a_users_sampler_is_passed_again_at_load(tmp_path, sampler):
    buffer, path = build("host", sampler=sampler), tmp_path / "saved"
    play(buffer, [1, 2, 3])
    sampler.beta = 0.9
    buffer.save(path)
    sampler.beta = 0.1
    with pytest.raises(ValueError, match=f"sampler={type(sampler).__name__}"):
        ReplayBuffer.load(path)
    with pytest.raises(ValueError, match="add_from"):
        ReplayBuffer.load(path, sampler=LossAdjusted())
    for same in (ReplayBuffer.load(path, sampler=sampler), pickle.loads(pickle.dumps(buffer))):
        assert same.sample(9).reward.tolist() == [3] * 9
    assert sampler.beta == (0.9 if isinstance(sampler, Greedy) else 0.1)
    assert len(ReplayBuffer.load(path, sampler=False).sample(99).key.unique()) == 3
    assert build("host").add_from(path) == 3
    buffer.restore(path)
    assert buffer.sampler is sampler


def test_a_uniform_buffers_file_opens_by_episode(tmp_path):
    buffer = build("host", 600)
    buffer.add_episode(*episode(1))
    buffer.add_episode(*episode(500, start=100))
    buffer.save(tmp_path / "saved")
    loaded = ReplayBuffer.load(tmp_path / "saved", sampler=ByEpisode())
    assert 400 < (loaded.sample(1000).obs == 0).sum() < 600
    assert loaded.nbytes - buffer.nbytes == 4 * 600 + 16
