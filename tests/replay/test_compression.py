"""A buffer that compresses gives what a plain one gives, in less memory."""

import copy
import dataclasses
import mmap
import struct

import gymnasium as gym
import numpy as np
import pytest
import torch
import xxhash

from rlbuffers import Arena, Field, Hindsight, Prioritized, ReplayBuffer
from rlbuffers.memory.free import free_host_bytes
from rlbuffers.replay.layout.schema import without
from tests.replay.conftest import GPU, build
from tests.replay.support.helpers import assert_same_batch
from tests.replay.support.world import COMPRESSED, GOALS, Screen, World
from tests.replay.test_samplers import priorities

pytestmark = pytest.mark.filterwarnings("ignore:In .* steps, obs was not")

ACTION = Field((), "int64")
SIZE = 84 * 84


def twins(storage, fields, seed, make_sampler=lambda: None, **options):
    return [
        Screen(storage, each, seed, sampler=make_sampler(), **options)
        for each in (fields, without(fields, "compress"))
    ]


def frame_buffer(capacity, storage="host", size=SIZE, compress=True, **options):
    fields = {"obs": Field((size,), "uint8", compress=compress), "action": ACTION}
    return build(storage, capacity, fields, **options)


def show(buffer, frames):
    for obs, next_obs in zip(frames[:-1], frames[1:], strict=True):  # noqa: RUF007 - an array
        buffer.add(obs, 0, 0, next_obs, False, False)


def noise(count, size=SIZE, seed=0):
    return np.random.default_rng(seed).integers(256, size=(count, size), dtype=np.uint8)


def game(count, scene_steps):
    """A sprite of 40 bytes that moves over a background, which is cut now and then."""
    frames = noise(-(-count // scene_steps)).repeat(scene_steps, 0)[:count]
    for step, frame in enumerate(frames):
        frame[step * 40 % 7000 :][:40] = 255
    return frames


def held_frames(buffer):
    return buffer.get(buffer.keys()).next_obs.cpu().numpy()


@pytest.mark.parametrize("layout", COMPRESSED)
@pytest.mark.parametrize("make_sampler", [lambda: None, Prioritized], ids=["uniform", "priority"])
def test_batches_equal_those_of_a_plain_buffer(storage, layout, make_sampler):
    slow = storage == "interpreted"
    for seed in [1 + (make_sampler is Prioritized)] if slow else range(6):
        # Rings of the least size, and rings that outlast a key frame.
        packed, plain = twins(storage, COMPRESSED[layout], seed, make_sampler, ring=seed % 2 * 70)
        for _ in range(1 if slow else 3):
            worlds = [world.run(12 if slow else 60) for world in (packed, plain)]
            for draw in (
                lambda buffer: buffer.sample(3 if slow else 40),
                lambda buffer: buffer.sample_sequences(1 if slow else 9, 3, final_step=True),
            ):
                assert_same_batch(*(draw(world.buffer) for world in worlds))
        if not slow:
            assert_same_batch(packed.contents(), plain.contents())


@pytest.mark.parametrize("size", [1, 3, 31, 33, 255, 4095, 4096, 4097, 100_800])
def test_frames_of_any_size_come_back(storage, size):
    if storage == "interpreted" and size not in (3, 4097):
        pytest.skip("the interpreter is slow")
    frames, buffer = noise(4, size), frame_buffer(4, storage, size)
    frames[2] = frames[0]
    frames[2, -1] ^= 1  # the last byte alone differs from the key frame
    show(buffer, frames)
    np.testing.assert_array_equal(held_frames(buffer), frames[1:])


@pytest.mark.parametrize(
    ("dtype", "store"),
    [
        ("bool", None),
        ("int64", None),
        ("float64", None),
        ("float32", "bfloat16"),
        ("int32", "int8"),
    ],
)
def test_a_leaf_of_any_type_can_be_compressed(storage, dtype, store):
    fields = {"obs": Field((21,), dtype, store, compress=True), "action": ACTION}
    World(storage, fields, 0, ring=3).run(4).check_contents()


def test_more_compressed_leaves_than_the_gather_compiles_in(storage):
    obs = {f"{i}": Field((i + 1,), "uint8", compress=i < 5) for i in range(7)}
    World(storage, {"obs": obs, "action": ACTION}, 0, ring=3).run(3).check_sample(1)


def test_hindsight_takes_goals_from_a_compressed_leaf(storage):
    obs = {name: dataclasses.replace(f, compress=True) for name, f in GOALS["obs"].items()}
    relabel = Hindsight(lambda achieved, desired: (achieved - desired).sum(-1), ratio=1)
    worlds = twins(storage, {**GOALS, "obs": obs}, 0, ring=12, n_step=1, relabel=relabel)
    assert_same_batch(*(world.run(9).buffer.sample(2) for world in worlds))


def test_extras_beside_compressed_frames_can_be_rewritten(storage):
    world = World(storage, COMPRESSED["mixed"], 0, ring=4).run(3)
    world.buffer.update(world.buffer.keys()[0], state=[7, 8, 9])
    world.reference.live()[0].fields["state"] = np.array([7, 8, 9])
    world.check_contents()


def test_a_key_frame_outlives_the_frames_that_need_it(storage):
    """After the cut, the ring takes a new key while it still holds frames of the old scene."""
    frames, buffer = game(60, scene_steps=30), frame_buffer(20, storage)
    for step in range(59):
        show(buffer, frames[step : step + 2])
        if step == 42 or storage != "interpreted":
            np.testing.assert_array_equal(held_frames(buffer), frames[1 : step + 2][-19:])


@GPU
@pytest.mark.parametrize("storage", ["pinned", "device"])
def test_a_captured_sample_sees_later_pages_and_is_not_overtaken_by_the_writer(storage):
    frames, batches = game(3000, scene_steps=25), {}
    for compress in (True, False):
        buffer = frame_buffer(300, storage, compress=compress)
        show(buffer, frames[:3])
        buffer.sample(64)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            batch = buffer.sample(64)
        for first in range(2, 2600, 400):  # each round laps the ring while its sample is queued
            torch.cuda._sleep(20_000_000)
            graph.replay()
            batches.setdefault(compress, []).append(batch.next_obs.clone())
            show(buffer, frames[first : first + 401])
        buffer.close()
    assert torch.equal(torch.stack(batches[True]), torch.stack(batches[False]))


# Memory


def test_a_game_takes_a_fifteenth_and_stops_growing_once_the_ring_has_turned():
    frames, buffer, sizes = game(4001, scene_steps=500), frame_buffer(4000), []
    for _ in range(4):
        show(buffer, frames)
        sizes.append(buffer.nbytes)
    assert sizes[1] == sizes[3] < 4000 * SIZE / 15


def test_a_slow_ring_does_not_hold_the_pages_of_a_fast_one():
    frames, buffer = noise(2, 512), frame_buffer(1000, size=512, num_envs=2)
    for step in range(3000):
        envs = [0, 1] if step % 6 == 0 else [0]
        obs, zeros = noise(len(envs), 512, step), np.zeros(len(envs))
        buffer.add(frames[envs], zeros, zeros, obs, zeros, zeros, env_ids=envs)
        frames[envs] = obs
    assert buffer.nbytes < 1000 * 512 * 2


@pytest.mark.parametrize("size", [16, 1000, SIZE])
def test_noise_costs_at_most_five_percent_and_32_bytes_a_frame(size):
    rows = 200_000_000 // (size + 200)  # enough to hide the few megabytes that are kept in reserve
    packed, plain = (frame_buffer(rows, size=size, compress=each) for each in (True, False))
    frames = noise(rows // 4, size)
    for _ in range(6):
        packed.add_episode(frames, *np.zeros((2, len(frames) - 1), int), None, False, True)
    assert 0 < packed.nbytes - plain.nbytes < rows * (0.05 * size + 32)


def test_without_memory_add_raises_and_changes_nothing(free_memory):
    frames, buffer = noise(600), frame_buffer(1000)
    show(buffer, frames[:100])
    free_memory(1 << 20)
    with pytest.raises(MemoryError, match=r"more of host memory, but only 1\.0 MB is free"):
        show(buffer, frames[99:])
    held = len(buffer)
    np.testing.assert_array_equal(held_frames(buffer), frames[1 : held + 1])
    saved = buffer.state_dict()
    free_memory(1 << 40)
    buffer.load_state_dict(saved)
    show(buffer, frames[held:])
    np.testing.assert_array_equal(held_frames(buffer), frames[1:])
    assert buffer.stats()["breaks"] == 0


@pytest.mark.parametrize("how", ["add_episode", "add_from"])
def test_without_memory_a_long_episode_keeps_its_start_as_a_truncated_one(how, monkeypatch):
    source, buffer = (frame_buffer(100_000, sampler=Prioritized(1, eps=0)) for _ in range(2))
    episode = (frames := noise(3000), *np.zeros((2, 2999), int), None, True, False)
    source.add_episode(*episode)
    source.update_priorities(source.keys(), np.arange(1.0, 3000))
    free = iter([1 << 40] * 3 + [0])  # the shortage passes, which must not start the call again
    monkeypatch.setattr("rlbuffers.memory.free.free_host_bytes", lambda: next(free, 1 << 40))
    with pytest.raises(MemoryError):
        buffer.add_episode(*episode) if how == "add_episode" else buffer.add_from(source)
    held, count = buffer.get(buffer.keys()), len(buffer)
    assert 0 < count < 2999
    np.testing.assert_array_equal(held.next_obs, frames[1 : count + 1])
    assert held.truncated.nonzero().tolist() == [[count - 1]]
    assert priorities(buffer) == ([1] * count if how == "add_episode" else [*range(1, count + 1)])


def test_a_limit_on_the_address_space_counts_as_a_lack_of_memory(tmp_path):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/statm").write_text("100 50 10")
    for soft, free in (("unlimited", None), (str(150 * mmap.PAGESIZE), 50 * mmap.PAGESIZE)):
        (tmp_path / "proc/self/limits").write_text(f"Limit\nMax address space  {soft}  unlimited")
        assert free_host_bytes(tmp_path) == free


def test_a_triton_that_cannot_launch_is_a_reason_to_fall_back(monkeypatch):
    monkeypatch.setattr("rlbuffers.ops.launch.Launcher.__call__", lambda *_: 1 / 0)
    with pytest.raises(RuntimeError, match="Triton could not run a kernel"):
        frame_buffer(9, "pinned" if torch.cuda.is_available() else "interpreted")


def test_a_buffer_that_noise_would_overfill_says_so_at_the_start(free_memory):
    free_memory(10**9)
    with pytest.warns(RuntimeWarning, match=r"7\.37 GB if its frames did not compress") as caught:
        frame_buffer(1_000_000)
    assert len(caught) == 1


# Arguments


@pytest.mark.parametrize("name", ["action", "reward", "state"])
def test_only_observations_can_be_compressed(name):
    fields = {"obs": ACTION, "action": ACTION, name: Field((64,), "float32", compress=True)}
    with pytest.raises(ValueError, match=f"{name} has compress=True, but only observations"):
        ReplayBuffer(10, fields)


def test_compress_is_a_flag_and_no_option_of_an_arena():
    with pytest.raises(ValueError, match="compress must be True or False, but is 'zstd'"):
        Field((64,), "uint8", compress="zstd")
    with pytest.raises(ValueError, match="compress are for ReplayBuffer"):
        Arena({"image": Field((64,), "uint8", compress=True)})


def test_for_env_compresses_the_bytes_of_an_observation_or_the_parts_that_are_named():
    env, image = gym.make("CartPole-v1"), gym.spaces.Box(0, 255, (8, 8), np.uint8)
    with pytest.raises(ValueError, match=r'has none. .* as in compress={"obs": True}'):
        ReplayBuffer.for_env(env, 10, compress=True)
    assert ReplayBuffer.for_env(env, 10, compress={"obs": True}).fields["obs"].compress
    env.observation_space = gym.spaces.Dict(pixels=image, depth=env.observation_space)
    env.action_space = image

    def compressed(compress):
        fields = ReplayBuffer.for_env(env, 10, compress=compress).fields
        return [name for name, field in fields["obs"].items() if field.compress]

    assert compressed(True) == compressed(np.True_) == ["pixels"]
    assert (compressed({"depth": True, "pixels": False}), compressed(False)) == (["depth"], [])
    with pytest.raises(ValueError, match=r"compress names obs\.pixel, but the fields are"):
        compressed({"pixel": True})


# Snapshots


@pytest.mark.parametrize("saved_packed", [True, False])
@pytest.mark.parametrize("restored_packed", [True, False])
def test_a_snapshot_goes_into_a_buffer_with_or_without_compression(
    storage, saved_packed, restored_packed, monkeypatch
):
    monkeypatch.setattr("rlbuffers.replay.store.codec._FILE_CHUNK_BYTES", 700)
    source = twins(storage, COMPRESSED["mixed"], 1, ring=5)[not saved_packed].run(9)
    target = twins(storage, COMPRESSED["mixed"], 1, ring=5)[not restored_packed].run(2)
    target.buffer.load_state_dict(source.buffer.state_dict())
    source.buffer = target.buffer
    plain = twins("host", COMPRESSED["mixed"], 1, ring=5)[1].run(11)
    assert_same_batch(source.run(2).contents(), plain.contents(), rounded=("reward", "discount"))


def test_restoring_again_and_again_takes_no_more_memory():
    show(buffer := frame_buffer(500), noise(700))
    state, before = buffer.state_dict(), buffer.nbytes
    for _ in range(3):
        buffer.load_state_dict(state)
    assert buffer.nbytes < 1.5 * before


def test_a_snapshot_keeps_the_frames_packed(tmp_path):
    frames, buffer = game(1000, scene_steps=400), frame_buffer(2000)
    show(buffer, frames)
    buffer.save(tmp_path / "saved")
    assert (tmp_path / "saved").stat().st_size < frames.nbytes / 25
    for other in (ReplayBuffer.load(tmp_path / "saved", "cpu"), copy.deepcopy(buffer)):
        assert other.fields["obs"].compress
        np.testing.assert_array_equal(held_frames(other), frames[1:])


def test_episodes_move_between_compressed_and_plain_buffers(storage):
    frames = game(6, scene_steps=3)
    show(source := frame_buffer(9, storage), frames)
    for compress in (False, True):
        (target := frame_buffer(7, storage, compress=compress)).add_from(source)
        source = target
    np.testing.assert_array_equal(held_frames(source), frames[1:])


def test_any_records_under_a_right_checksum_give_an_error_or_a_sound_buffer():
    frames = np.zeros((7, 4200), np.uint8)  # the second segment ends within its tile bits
    frames[:, ::1400], frames[3] = noise(7, 3), 1
    show(buffer := frame_buffer(9, size=4200), frames)
    data = buffer.state_dict()["snapshot"].numpy().tobytes()
    start = next(
        at
        for at in range(len(data))  # the count of the records' bytes; 7 actions and a sum follow
        if struct.unpack_from("<q", data, at)[0] == len(data) - at - 8 - 7 * 8 - 8
    )
    random, outcomes = np.random.default_rng(0), set()
    for _ in range(3000):
        body = bytearray(data[:-8])
        body[start + random.integers(200)] = random.choice([0, 1, 16, 128, 255])
        mutated = body + xxhash.xxh3_64(body).digest()
        try:
            buffer.load_state_dict({"snapshot": torch.frombuffer(mutated, dtype=torch.uint8)})
        except ValueError as error:
            outcomes.add(str(error).split(": ")[-1])
        else:
            outcomes.add(held_frames(buffer).shape)
    assert outcomes == {(6, 4200), "the frames of obs cannot be unpacked.", "it is cut short."}


@pytest.mark.parametrize(
    ("tile_bits", "accepted"), [(0b100, True), (0b1000, False)], ids=["last tile", "past it"]
)
def test_a_record_may_name_no_tile_past_its_frame(tile_bits, accepted):
    from rlbuffers.replay.codecs.delta.deltas_cpu import unpack_chain

    records, frames = np.zeros(5000, np.uint8), np.zeros((3, 96), np.uint8)
    records[:8] = [tile_bits, 0b10, 0, 0, 1, 2, 3, 4]
    assert unpack_chain(records, 8, frames[:2]) == accepted
    assert frames.nonzero()[1].tolist() == ([68, 69, 70, 71] if accepted else [])
