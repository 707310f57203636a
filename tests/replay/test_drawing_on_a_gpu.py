"""The other ways to draw, in CUDA graphs and without waiting."""

import pytest
import torch

import rlbuffers
from rlbuffers import ByEpisode, Prioritized
from rlbuffers.ops import check
from tests.gpu_tools import capture, profiled
from tests.replay.conftest import build
from tests.replay.support.helpers import play, transitions
from tests.replay.support.samplers import Newest, Recent
from tests.replay.support.world import DISCOUNTED, World, assert_matches, on_host, row

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("place", ["pinned", "device"])]


@pytest.mark.parametrize("writer", ["host", "device"])
@pytest.mark.parametrize("sampler", [Recent(), ByEpisode()], ids=["own", "by_episode"])
def test_replays_follow_adds_and_clear_and_nothing_waits(place, writer, sampler):
    world = World(place, DISCOUNTED["one for each"], 1, 20, sampler=sampler, writer=writer).run(9)

    def draw():
        return world.buffer.sample(32), world.buffer.sample_sequences(8, 4, layout="arrival")

    draw()
    assert profiled(draw) == (0, [])
    graph, (batch, sequences) = capture(draw)
    for turn in range(6):
        (world.clear() if turn == 3 else world).run(8)
        graph.replay()
        world.check_windows(sequences, 4, layout="arrival")
        live, found = world.live_by_id(), on_host(batch)
        for i, number in enumerate(found["id"]):
            assert_matches(row(found, i), world.reference.transition(live[number]))
    check()
    world.clear()
    graph.replay()
    with pytest.raises(ValueError, match="no transition"):
        check()
    assert not batch.weight.any() and not sequences.mask.any()
    world.buffer.close()


def test_get_and_a_new_reward_are_captured_and_report_what_they_skip(place):
    buffer = build(place, sampler=Prioritized())
    play(buffer, [1, 2, 3])
    keys, factor = buffer.keys()[:2].clone(), torch.full((2,), 2.0, device="cuda")

    @rlbuffers.capture
    def double():
        buffer.update(keys, reward=buffer.get(keys).reward * factor)
        return buffer.get(keys, length=2).reward, buffer.priorities(keys)

    for _ in range(6):
        rewards, priorities = double()
    assert double.captured
    assert (rewards.tolist(), priorities.tolist()) == ([[64, 128], [128, 3]], [1, 1])
    factor[1] = torch.nan
    double()
    with pytest.raises(ValueError, match="reward at position 1 is not finite"):
        check()
    keys[1] = 99
    double()
    with pytest.raises(ValueError, match="key 99 at position 1"):
        check()
    loaded = build("host", sampler=Prioritized())
    loaded.load_state_dict(buffer.state_dict())
    assert transitions(loaded).reward == [256, 128, 3]


def test_capture_records_a_users_sampler(place):
    buffer = build(place, sampler=Newest(0.5))
    draw = rlbuffers.capture(lambda: buffer.sample(2))
    for t in range(6):
        buffer.add(t, t, t, t + 1, False, False)
        assert draw().reward.tolist() == [t, t]
    assert draw.captured
