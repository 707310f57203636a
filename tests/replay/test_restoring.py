"""What `restore` refuses, and what it does to keys and to the chunks that a buffer has had."""

import copy

import numpy as np
import pytest

from rlbuffers import ByEpisode, Field, Prioritized, Recorder, ReplayBuffer
from rlbuffers.replay.layout import index as ix
from tests.replay.conftest import SCALARS, build
from tests.replay.support.helpers import assert_same_batch, play, transitions


def two_episodes(**options):
    """Rows 1 to 3 are an episode that has ended, and rows 5 and 6 an open one."""
    buffer = build("host", 8, **options)
    play(buffer, [1, 2, 3], "terminated")
    play(buffer, [4, 5], start=10)
    return buffer


@pytest.mark.parametrize(
    ("table", "place", "value", "what"),
    [
        ("marks", 1, 10**9, "keys"),
        ("marks", 1, 16 * 9 + ix.LIVE, "keys"),  # later than the next step's
        ("marks", 0, ix.LIVE, "live rows"),
        ("added", 0, 4, "counts of transitions"),
        ("marks", 2, 16 * 2 + ix.LIVE + ix.TERMINATED, "episodes"),  # the next row goes on
        ("marks", 3, 16 * 3 + ix.LIVE, "episodes"),  # the next row does not
        ("marks", 6, 16 * 6 + ix.LIVE + ix.TRUNCATED, "open episodes"),
        ("ages", 2, 7, "episodes"),
        ("rewards", 2, np.inf, "rewards"),
        ("open_steps", 0, 1, "open episodes"),
        ("breaks", 0, -1, "counts"),
        ("priorities", 2, 0, "priorities"),
    ],
)
def test_an_inconsistent_index_is_refused_and_nothing_changes(tmp_path, table, place, value, what):
    source, buffer = two_episodes(sampler=Prioritized()), build("host", 8, sampler=Prioritized())
    storage, index = source._storage, source._storage.index
    tables = {name: index.rings[name] for name in ix.RING.names} | vars(index)
    tables["priorities"] = storage.engine.tree[ix.tree.leaves_of(8)]
    tables[table][place] = value
    source.save(tmp_path / "saved")
    play(buffer, [7, 8])
    buffer.gamma = 0.25
    before = buffer.state_dict()["snapshot"]
    with pytest.raises(ValueError, match=f"saved cannot be loaded: its {what} are inconsistent"):
        buffer.restore(tmp_path / "saved")
    assert buffer.state_dict()["snapshot"].equal(before)


def test_an_index_is_checked_across_chunks_and_the_ends_of_rings(monkeypatch):
    monkeypatch.setattr("rlbuffers.replay.snapshot.check._CHUNK", 3)
    buffer = build("host", 16, num_envs=2, sampler=ByEpisode())
    for t in range(11):
        buffer.add([t, t], [0, 0], [0, 0], [t + 1, t + 1], [False] * 2, [False] * 2)
    assert len(copy.deepcopy(buffer)) == 14
    buffer._storage.index.ages[8:12] += 1  # so only the ring's last row and its first disagree
    buffer._storage.index.rings["open_steps"][1] += 1
    with pytest.raises(ValueError, match="its episodes are inconsistent"):
        copy.deepcopy(buffer)


@pytest.mark.parametrize("writer", ["host", "device"])
def test_a_key_from_after_the_snapshot_names_nothing_once_it_is_restored(
    make_buffer, storage, writer
):
    if (storage, writer) == ("staged", "device"):
        pytest.skip("the GPU writes no host storage")
    buffer = make_buffer(16, sampler=Prioritized(), writer=writer)
    play(buffer, [1])
    state, saved_keys = buffer.state_dict(), buffer.keys()
    play(buffer, [2], start=1)
    stale = buffer.keys()[1:]
    buffer.load_state_dict(state)
    play(buffer, [20], start=1)
    with pytest.raises(ValueError, match="names no transition"):
        buffer.get(stale)
    buffer.update(stale, reward=[-1.0])
    assert buffer.priorities(stale).tolist() == [0]
    assert buffer.get(saved_keys, length=2).reward.tolist() == [[1, 20]]


def test_no_key_ever_names_two_transitions_whichever_states_are_restored():
    fields = {**SCALARS, "obs": Field((3,), "float32", stack=3)}
    buffer, random = build("host", 20, fields, num_envs=2), np.random.default_rng(0)
    states, named, obs = [(buffer.state_dict(), [])], {}, np.zeros((2, 3))
    for t in range(300):
        buffer.add(obs, [t, t], [0, 0], obs, random.random(2) < 0.1, [False] * 2)
        found = transitions(buffer)
        for key, action in zip(found.key, found.action, strict=True):
            assert named.setdefault(key, action) == action
        if random.random() < 0.2:
            states.append((buffer.state_dict(), found.key))
            assert_same_batch(copy.deepcopy(buffer).get(found.key), buffer.get(found.key))
        elif random.random() < 0.2:
            state, keys = states[random.integers(len(states))]
            buffer.load_state_dict(state)
            assert buffer.keys().tolist() == keys


def test_a_buffer_is_no_fuller_and_no_larger_for_having_been_restored():
    buffer = build("host", 1000)
    play(buffer, [1])
    state = buffer.state_dict()
    play(buffer, [2], start=1)
    later = buffer.state_dict()
    buffer.load_state_dict(state)
    play(buffer, [2], start=1)
    assert not buffer.stats()["full"]
    assert len(buffer.state_dict()["snapshot"]) == len(later["snapshot"])


def test_a_snapshot_knows_which_chunks_it_holds(tmp_path):
    buffer, recorder, chunks = build("host"), Recorder(SCALARS), []
    for t in range(4):
        play(recorder, [1], start=t)
        chunks.append(recorder.take())
    assert [buffer.extend(chunks[n]) for n in (0, 2)] == [1, 1]
    buffer.save(tmp_path / "saved")
    buffer.extend(chunks[3])
    buffer.restore(tmp_path / "saved")
    for each in (buffer, ReplayBuffer.load(tmp_path / "saved", "cpu")):
        assert [each.extend(chunk) for chunk in chunks] == [0, 1, 0, 1]
        assert transitions(each).obs == [0, 2, 1, 3]
