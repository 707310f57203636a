"""`Recorder`, its chunks and `extend`: the transitions that `add` leaves, and no false one."""

import copy
import multiprocessing
import pickle
import struct
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import xxhash

from rlbuffers import ByEpisode, Chunk, Field, Prioritized, Recorder, ReplayBuffer
from tests.replay.conftest import SCALARS, build
from tests.replay.support.helpers import assert_same_batch, play, transitions
from tests.replay.support.world import (
    COMPRESSED,
    DISCOUNTED,
    LAYOUTS,
    World,
    assert_matches,
    on_host,
    row,
)

pytestmark = pytest.mark.filterwarnings("ignore:In .* steps, obs was not", "ignore:A capacity of")

FIELDS = LAYOUTS | DISCOUNTED | {"compressed": COMPRESSED["mixed"]}


def recorded(world, chunks):
    """Runs the world's steps through a recorder, and returns that many chunks of any length."""
    if not hasattr(world, "recorder"):
        world.recorder = Recorder(world.fields, num_envs=world.num_envs, autoreset=world.autoreset)
    buffer, world.buffer = world.buffer, world.recorder
    taken = [
        world.run(int(world.random.choice([0, 1, 2, 5, 30]))).buffer.take() for _ in range(chunks)
    ]
    world.buffer = buffer
    return taken


@pytest.mark.parametrize("layout", ["vector", "nested", "one for each", "compressed"])
def test_chunks_of_any_length_leave_what_add_leaves(storage, layout):
    for seed in range(1 if storage == "interpreted" else 18):
        sampler = [None, Prioritized(), ByEpisode()][seed // 3 % 3]
        ring = 40 if storage == "interpreted" else None
        world = World(storage, FIELDS[layout], seed, ring, sampler=sampler)
        world.gives_priorities = isinstance(sampler, Prioritized)
        for number in range(5):
            (chunk,) = recorded(world, 1)
            sent = [chunk, chunk.to_bytes(), pickle.loads(pickle.dumps(chunk))][number % 3]
            assert world.buffer.extend(sent) == len(chunk)
            world.check_contents()
        assert world.buffer.stats()["episodes"] == world.reference.episodes
        if world.gives_priorities:
            found = world.buffer.priorities(world.buffer.keys()).tolist()
            assert found == [step.priority for step in world.reference.live()]
        if len(world.buffer):
            world.check_sample(20)


def test_a_chunk_goes_to_a_disk_and_past_one_journal(tmp_path):
    world = World("disk", LAYOUTS["wide"], 0, ring=300, directory=tmp_path)
    recorded(world, 0)
    buffer, world.buffer = world.buffer, world.recorder
    buffer.extend(world.run(200).recorder.take())
    world.buffer = buffer
    world.check_contents()


def test_no_transition_is_false_when_chunks_are_lost_doubled_or_reordered(storage):
    for seed in range(1 if storage == "interpreted" else 30):
        world = World(storage, LAYOUTS["stacked"], seed, ring=2000, n_step=3)
        chunks, random = recorded(world, 5 if storage == "interpreted" else 12), world.random
        order = [n for n in range(len(chunks)) for _ in range(random.choice([0, 1, 1, 1, 2]))]
        order.sort(key=lambda n: n + random.normal() * 0.6)
        assert sum(world.buffer.extend(chunks[n]) for n in order) == len(world.buffer)
        assert len(world.buffer) == sum(len(chunks[n]) for n in set(order))
        held, true = on_host(world.contents()), world.live_by_id()
        assert len(set(held["id"])) == len(world.buffer)
        for i, number in enumerate(held["id"]):
            got = row(held, i)
            world.reference.n_step = int(got["steps"])
            expected = world.reference.transition(true[number])
            assert got["truncated"] >= expected.pop("truncated")
            assert_matches(got, expected)


def steps(recorder, start, count):
    play(recorder, [1] * count, start=start)
    return recorder.take()


@pytest.mark.filterwarnings("ignore:.* chunks did not follow")
def test_chunks_that_arrive_in_reverse_are_each_stored_once():
    buffer, recorder = build("host", 1000), Recorder(SCALARS)
    chunks = [steps(recorder, 10 * n, 10) for n in range(50)]
    assert [buffer.extend(chunk) for chunk in chunks[::-1] + chunks] == [10] * 50 + [0] * 50
    found = transitions(buffer)
    assert sorted(found.obs) == list(range(500))
    assert found.next_obs == [obs + 1 for obs in found.obs]


def test_only_so_many_gaps_and_recorders_are_kept_in_mind(monkeypatch):
    monkeypatch.setattr("rlbuffers.replay.layout.chunk._MOST_GAPS", 2)
    monkeypatch.setattr("rlbuffers.replay.layout.chunk._MOST_RECORDERS", 2)
    buffer, recorder = build("host"), Recorder(SCALARS)
    chunks = [steps(recorder, n, 1) for n in range(8)]
    assert [buffer.extend(chunk) for chunk in chunks[::2]] == [1] * 4
    with pytest.raises(ValueError, match="Chunk 2 comes too late"):
        buffer.extend(chunks[1])
    assert [buffer.extend(chunk) for chunk in chunks[2:]] == [0, 1] * 3
    for _ in range(5):
        buffer.extend(Recorder(SCALARS).take())
    assert len(buffer._storage.received.as_lists()) == 2


@pytest.mark.parametrize("writer", ["host", "device"])
@pytest.mark.parametrize("between", ["nothing", "a gap", "a recorder", "add", "end", "a restore"])
def test_only_the_next_chunk_of_the_same_recorder_continues_an_episode(
    make_buffer, storage, writer, between
):
    if (storage, writer) == ("staged", "device"):
        pytest.skip("the GPU writes no host storage")
    buffer, recorder = make_buffer(writer=writer), Recorder(SCALARS)
    buffer.extend(steps(recorder, 0, 2))
    still = (2, 2, 0, 2, False, False)  # its observations fit both sides
    {
        "nothing": lambda: buffer.extend(recorder.take()),
        "a gap": recorder.take,
        "a recorder": lambda: buffer.extend(Recorder(SCALARS).take()),
        "add": lambda: buffer.add(*still),
        "end": buffer.end_episodes,
        "a restore": lambda: buffer.load_state_dict(buffer.state_dict()),
    }[between]()
    buffer.extend(steps(recorder, 2, 2))
    found, closed = transitions(buffer), between != "nothing"
    assert found.obs == [0, 1, *[2] * (between == "add"), 2, 3]
    assert found.truncated == [False, closed, *[True] * (between == "add"), False, False]


def test_each_actor_has_its_own_rings():
    buffer = build("host", 60, num_envs=3, n_step=9)
    pair, single = Recorder(SCALARS, num_envs=2), Recorder(SCALARS)
    for t, rings in enumerate([[2, 0], [2, 0], [0, 2]]):
        pair.add([t, 10 + t], [0, 0], [1, 1], [t + 1, 11 + t], [False] * 2, [False] * 2)
        buffer.extend(pair.take(), env_ids=rings)
        buffer.extend(steps(single, 20 + t, 1), env_ids=range(1, 2))
    found = transitions(buffer)
    assert found.obs == [10, 11, 2, 20, 21, 22, 0, 1, 12]
    assert found.next_obs == [12, 12, 3, 23, 23, 23, 2, 2, 13]


@pytest.mark.parametrize(("alone", "counts"), [(1, "16 of 17"), (20, "21 of 41")])
def test_recorders_that_share_rings_are_warned_of_once(alone, counts):
    buffer, recorders = build("host", 400), [Recorder(SCALARS), Recorder(SCALARS)]
    with pytest.warns(RuntimeWarning, match=f"{counts} chunks did not follow") as warned:
        for t, who in enumerate([0] * alone + [1, 0] * 15):
            buffer.extend(steps(recorders[who], t * 5, 5))
    assert (len(warned), buffer.stats()["breaks"]) == (1, 30)


def test_a_recorder_refuses_and_drops_as_a_buffer_does():
    strict, lenient = (Recorder(SCALARS, on_bad_step=way) for way in ("raise", "drop"))
    play(lenient, [1, np.nan, 3])
    play(strict, [1])
    with pytest.raises(ValueError, match="reward is nan"):
        strict.add(1, 0, np.nan, 2, False, False)
    with pytest.raises(ValueError, match="obs has shape"):
        strict.add([1], 0, 0, 2, False, False)
    assert (len(strict), len(lenient)) == (1, 2)
    buffer = build("host", on_bad_step="drop")
    assert buffer.extend(lenient.take()) == 2
    assert (transitions(buffer).truncated, buffer.stats()["dropped"]) == ([True, False], 1)
    with pytest.raises(TypeError, match="in the actor's process"):
        copy.deepcopy(strict)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_recorder_reads_an_environment_and_sends_each_frame_once(mode):
    stack = [lambda env: gym.wrappers.FrameStackObservation(env, 4)]
    envs = gym.make_vec("CartPole-v1", 3, "sync", {"autoreset_mode": mode}, stack)
    direct, fed = (ReplayBuffer.for_env(envs, 999, frame_stack=4, n_step=3) for _ in range(2))
    recorder, (obs, _), nbytes = Recorder.for_env(envs, frame_stack=4), envs.reset(seed=0), 0
    for t in range(200):
        next_obs, *outcome, info = envs.step(action := envs.action_space.sample())
        for each in (direct, recorder):
            each.add(obs, action, outcome[0], next_obs, *outcome[1:], info=info)
        obs = next_obs
        if t % 50 == 49:
            fed.extend(data := recorder.take().to_bytes())
            nbytes += len(data)
    assert_same_batch(*(each.get(each.keys()) for each in (direct, fed)))
    assert direct.stats() == fed.stats()
    assert nbytes < 600 * (obs[0].nbytes + 20)


def test_a_recorder_that_was_made_before_a_fork_is_another_one_there():
    recorder, context = Recorder(SCALARS), multiprocessing.get_context("fork")
    buffer, queue = build("host", num_envs=2), context.SimpleQueue()
    steps(recorder, 0, 1)
    (child := context.Process(target=lambda: queue.put(steps(recorder, 1, 2)))).start()
    assert buffer.extend(queue.get(), [0]) == buffer.extend(steps(recorder, 1, 2), [1]) == 2
    child.join()


@pytest.fixture
def fed():
    fields = {**SCALARS, "obs": Field((2,), "float32", stack=2), "discount": Field((), "float32")}
    buffer = build("host", 40, fields, num_envs=2, sampler=ByEpisode())
    recorder, chunks = Recorder(fields, num_envs=2), []
    for t in range(8):
        obs, ends = np.tile([t, t + 1], (2, 1)), [t == 5, False]
        recorder.add(obs, [t, t], [1, 1], obs + 1, ends, [False] * 2)
        chunks += [recorder.take()] if t % 4 == 3 else []
    buffer.extend(chunks[0])
    state = buffer.state_dict()

    def refused(chunk, message="chunk", env_ids=None):
        with pytest.raises(ValueError, match=message):
            buffer.extend(chunk, env_ids)
        assert buffer.state_dict()["snapshot"].equal(state["snapshot"])

    return SimpleNamespace(buffer=buffer, data=chunks[1].to_bytes(), refused=refused, state=state)


def test_a_chunk_that_does_not_fit_changes_nothing(fed):
    fields = fed.buffer.fields
    other = Recorder(fields | {"action": Field((), "int8")}, num_envs=2).take()
    fed.refused(other, r"action is Field\(\(\), 'int8'\) there and Field\(\(\), 'int64'\) here")
    fed.refused(fed.data, "has 2 environments, so env_ids must name as many rings, not 1", [0])
    fed.refused(fed.data, "environments are 0 to 1", range(1, 3))
    fed.refused(fed.data, "only once", [1, 1])
    fed.refused("chunk.bin", "not a str")
    fed.refused(pickle.dumps(Chunk(fed.data)), "no chunk")
    ranked = Recorder(fields, num_envs=2)
    ranked.add(
        *np.zeros((1, 2, 2)), [0, 0], [0, 0], np.zeros((2, 2)), [0, 0], [0, 0], priority=[1, 2]
    )
    fed.refused(ranked.take(), "has priorities")
    assert fed.buffer.extend(bytearray(fed.data)) == 8
    assert fed.buffer.stats()["episodes"] == 3


def test_every_cut_and_every_changed_byte_is_refused(fed):
    for place in range(len(fed.data)):
        fed.refused(fed.data[:place])
        fed.refused(
            fed.data[:place] + bytes([fed.data[place] ^ 1 << place % 8]) + fed.data[place + 1 :]
        )
    fed.refused(fed.data + b"\0")


@pytest.mark.filterwarnings("ignore:.* chunks did not follow")
def test_damage_behind_a_good_checksum_is_refused_or_leaves_a_sound_buffer(fed):
    random, outcomes = np.random.default_rng(0), set()
    words = [0, 1, -1, 2, 3, 16, 17, 33, 49, 2**31 - 1, -(2**31), 0x7F800000, 0x7FF00000]
    for _ in range(3000):
        data = bytearray(fed.data[:-8])
        for place in 4 * random.integers(2, len(data) // 4, random.integers(1, 4)):
            struct.pack_into("<i", data, place, random.choice(words))
        fed.buffer.load_state_dict(fed.state)
        try:
            fed.buffer.extend(bytes(data) + xxhash.xxh3_64_digest(data))
        except ValueError as error:
            outcomes.add(str(error)[:30])
            assert fed.buffer.state_dict()["snapshot"].equal(fed.state["snapshot"])
        else:  # loading checks the index against itself
            outcomes.add(len(copy.deepcopy(fed.buffer).sample(9)))
    assert len(outcomes) > 5 and 9 in outcomes
