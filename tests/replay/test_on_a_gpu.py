"""One transfer, no races, and CUDA graphs."""

import gc
import shutil
import subprocess
import sys
import weakref
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from rlbuffers import Field, Hindsight, Prioritized, ReplayBuffer
from rlbuffers.memory.pinning import PinningError
from rlbuffers.ops import check
from tests.gpu_tools import capture, keep_busy, profiled, resident_bytes
from tests.replay.conftest import SCALARS, build
from tests.replay.support.helpers import assert_same_batch, play
from tests.replay.support.world import GOALS, LAYOUTS, World

pytestmark = pytest.mark.gpu

BY_KERNEL = ["pinned", "device"]
FRAMES = {"obs": Field((2, 4096), "int32", stack=2), "action": Field((), "int64")}


def add_frames(buffer, steps):
    for t in steps:
        frames = np.arange(t, t + 3, dtype=np.int32)[:, None].repeat(4096, 1)
        buffer.add(frames[:2], t, t, frames[1:], False, False)


@pytest.mark.parametrize(("storage", "copies"), [("pinned", 0), ("device", 0), ("staged", 1)])
@pytest.mark.parametrize("sampler", [None, Prioritized()], ids=["uniform", "prioritized"])
def test_a_sample_is_at_most_one_copy_and_never_waits(storage, copies, sampler):
    buffer = World(storage, LAYOUTS["nested"], 0, ring=30, sampler=sampler).run(20).buffer
    for draw in (lambda: buffer.sample(32), lambda: buffer.sample_sequences(4, 5)):
        draw()
        assert profiled(draw) == (copies, [])
    assert profiled(lambda: buffer.sample(32).obs["pixels"].cpu())[1], "a wait must be seen"


@pytest.mark.parametrize(
    ("storage", "captured"),
    [("staged", False), *((name, captured) for name in BY_KERNEL for captured in (False, True))],
)
@pytest.mark.parametrize("sampler", [None, Prioritized()], ids=["uniform", "prioritized"])
def test_a_writer_that_laps_the_ring_tears_no_queued_sample(storage, captured, sampler):
    buffer = build(storage, 8, FRAMES, sampler=sampler)
    add_frames(buffer, range(6))
    graph, static = capture(lambda: buffer.sample(64)) if captured else (None, None)
    queued, lapped = [], 0
    for newest in range(5, 400, 10):
        keep_busy(10)
        if captured:
            graph.replay()
        batch = static if captured else buffer.sample(64)
        queued.append(
            (newest, [batch[name].clone() for name in ("action", "obs", "next_obs", "reward")])
        )
        sampled = torch.cuda.current_stream().record_event()
        add_frames(buffer, range(newest + 1, newest + 9))
        lapped += not sampled.query()
        add_frames(buffer, range(newest + 9, newest + 11))
    assert lapped > 10, "the writer must have lapped the ring while samples were waiting"
    for newest, (action, obs, next_obs, reward) in queued:
        assert set(action.tolist()) == set(range(newest - 5, newest + 1))
        frames = action[:, None, None] + torch.arange(2, device="cuda")[:, None]
        assert (obs == frames).all() and (next_obs == frames + 1).all() and (reward == action).all()
    buffer.close()


@pytest.mark.parametrize("storage", BY_KERNEL)
def test_replays_draw_what_the_cpu_would_and_see_new_settings(storage):
    gpu, cpu = (World(name, LAYOUTS["stacked"], 1, ring=30).run(10) for name in (storage, "host"))
    graph, batch = capture(lambda: gpu.buffer.sample(48))
    for n_step in (1, 4, 2):
        for world in (gpu, cpu):
            world.run(9).buffer.n_step, world.buffer.gamma = n_step, 1 / (1 + n_step)
        graph.replay()
        assert_same_batch(batch, cpu.buffer.sample(48), rounded=("reward", "discount"))
    with pytest.raises(RuntimeError, match="cannot record"):
        capture(lambda: (gpu.buffer.sample(1), gpu.step()))
    gpu.buffer.close()


@pytest.mark.parametrize("storage", BY_KERNEL)
def test_drawing_and_updating_are_one_graph(storage):
    fields = {**SCALARS, "visits": Field((), "float32")}
    buffer = build(storage, 64, fields, sampler=Prioritized(alpha=1, beta=1, eps=0))
    for t in range(3):
        buffer.add(t, t, [1, 1, 2][t], t + 1, False, False, visits=0)

    def step():
        batch = buffer.sample(256)
        buffer.update_priorities(batch.key, batch.reward)
        buffer.update(batch.key, visits=batch.visits + 1)
        return batch

    graph, batch = capture(step)
    graph.replay()
    buffer.sampler.beta = 2
    graph.replay()
    assert set(zip(batch.action.tolist(), batch.weight.tolist(), strict=True)) == {
        (0, 1),
        (1, 1),
        (2, 0.25),
    }
    state = buffer.state_dict()
    graph.replay()
    drawn = batch.key.clone()
    buffer.load_state_dict(state)
    graph.replay()
    assert torch.equal(batch.key, drawn)
    assert batch.visits.unique().tolist() == [2]
    check()
    buffer.close()


def test_hindsight_and_sequences_can_be_captured():
    relabel = Hindsight(lambda a, d: (a == d).all(-1), lambda a, d: (a == d).all(-1))
    for options, draw in [
        ({"relabel": relabel}, lambda buffer: buffer.sample(32)),
        ({}, lambda buffer: buffer.sample_sequences(8, 3, full=True, across_episodes=True)),
    ]:
        gpu, cpu = (
            World(s, GOALS, 0, ring=30, n_step=1, **options).run(30) for s in ("pinned", "host")
        )
        graph, batch = capture(lambda draw=draw, gpu=gpu: draw(gpu.buffer))
        for _ in range(2):
            graph.replay()
            assert_same_batch(batch, draw(cpu.buffer))
        gpu.buffer.close()


def test_host_storage_cannot_be_captured():
    buffer = build("staged")
    play(buffer, [1])
    with pytest.raises(RuntimeError, match="cannot record"):
        capture(lambda: (torch.ones(1, device="cuda"), buffer.sample(1)))


@pytest.mark.parametrize(
    ("trouble", "cause"),
    [
        (
            mock.patch("rlbuffers.memory.pinning._register", side_effect=PinningError("no pages")),
            "no pages",
        ),
        (
            mock.patch.dict(sys.modules, {"rlbuffers.replay.store.gpu": None}),
            "Triton cannot be imported",
        ),
    ],
    ids=["pinning", "triton"],
)
def test_auto_falls_back_to_host_and_a_named_storage_does_not(trouble, cause):
    build("host")  # what this imports must outlive the patch of sys.modules
    with trouble:
        with pytest.warns(RuntimeWarning, match=cause):
            buffer = ReplayBuffer(8, SCALARS)
        with pytest.raises(RuntimeError, match=cause):
            ReplayBuffer(8, SCALARS, storage="pinned")
    play(buffer, [1])
    assert (buffer.storage, buffer.sample(1).obs.device.type) == ("host", "cuda")


def test_a_captured_buffer_keeps_its_memory_until_it_is_closed():
    buffer = build("pinned")
    play(buffer, [3])
    graph, batch = capture(lambda buffer=buffer: buffer.sample(2))
    storage = weakref.ref(buffer._storage.engine)
    del buffer
    gc.collect()
    graph.replay()
    assert (batch.reward.tolist(), storage() is not None) == ([3, 3], True)

    other = build("pinned")
    play(other, [3])
    capture(lambda: other.sample(2))
    storage = weakref.ref(other._storage.engine)
    other.close()
    assert storage() is None


def test_dropping_200_pinned_buffers_leaves_memory_flat():
    def use_one():
        buffer = build("pinned", 1000, FRAMES)  # 16 MB
        add_frames(buffer, [7])
        keep_busy(1)
        return buffer.sample(4)  # still queued when the buffer goes

    use_one()
    before = resident_bytes()
    assert all(use_one().obs[:, 0].unique().tolist() == [7] for _ in range(200))
    assert resident_bytes() - before < 50e6


def test_rows_past_four_gigabytes():
    size = 1 << 20
    buffer = build("pinned", 4400, {**SCALARS, "obs": Field((size,), "uint8")}, num_envs=44)
    obs = np.random.default_rng(0).integers(256, size=(2, 1, size), dtype=np.uint8)
    buffer.add(obs[0], [0], [0], obs[1], [0], [0], env_ids=[43])
    batch = buffer.sample(2100)  # the block passes 4 GB too
    assert np.array_equal(batch.obs[-1:].cpu(), obs[0])
    assert np.array_equal(batch.next_obs[-1:].cpu(), obs[1])


@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_compute_sanitizer_finds_nothing():
    command = [
        "compute-sanitizer",
        "--error-exitcode=9",
        sys.executable,
        "-m",
        "tests.replay.support.exercise",
    ]
    with mock.patch.dict("os.environ", PYTORCH_NO_CUDA_MEMORY_CACHING="1"):  # exact bounds
        done = subprocess.run(
            command, cwd=Path(__file__).parents[2], capture_output=True, text=True
        )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    assert "every kernel ran" in done.stdout
    assert "ERROR SUMMARY: 0 errors" in done.stdout
