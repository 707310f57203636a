"""`writer="device"` against the reference, and against the host's writer."""

import copy
import math

import numpy as np
import pytest
import torch

from rlbuffers import Field, Prioritized, ReplayBuffer, capture
from rlbuffers.ops import check
from tests.replay.conftest import SCALARS, STORAGES, build
from tests.replay.support.helpers import transitions
from tests.replay.support.simulator import TYPED, Simulator
from tests.replay.support.world import LAYOUTS, World

pytestmark = pytest.mark.filterwarnings("ignore:In .* steps, obs was not")

KERNELS = [each for each in STORAGES if each != "host" and "staged" not in str(each)]
on_kernels = pytest.mark.parametrize("storage", KERNELS)
everywhere = pytest.mark.parametrize("storage", ["host", *KERNELS])


def assert_same_contents(first, second):
    assert first.stats() == second.stats()
    held = [dict(buffer.get(buffer.keys())) for buffer in (first, second)]
    torch.testing.assert_close(*held, rtol=0, atol=0, equal_nan=True, check_device=False)


def add(buffer, obs, reward=(0.0, 0.0), ended=(False, False), **options):
    """A step of two environments, from `obs` to `obs` + 1."""
    obs, reward, ended = (torch.tensor(x, device=buffer.device) for x in (obs, reward, ended))
    buffer.add(obs, torch.zeros_like(ended), reward, obs + 1, ended, ended & ~ended, **options)


@on_kernels
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_transition_is_what_was_added(storage, layout):
    first = list(LAYOUTS).index(layout)  # so that the interpreter meets each autoreset mode
    for seed in range(first, first + (1 if storage == "interpreted" else 3)):
        world = World(storage, LAYOUTS[layout], seed, writer="device")
        for _ in range(2):
            world.run(6 if storage == "interpreted" else 30).check_contents()
            world.check_sample(5)


@on_kernels
@pytest.mark.parametrize("layout", TYPED)
@pytest.mark.parametrize("autoreset", [None, "next_step", "same_step"])
def test_both_writers_hold_the_same_and_draw_the_same(storage, layout, autoreset):
    seeds, envs, steps = (2, 19, 6) if storage == "interpreted" else (6, 2100, 25)
    for seed in range(seeds):
        ours, host = (
            Simulator(name, TYPED[layout], seed, writer, autoreset, envs).run(steps).buffer
            for name, writer in ((storage, "device"), ("host", "host"))
        )
        ours.n_step = host.n_step = 2
        drawn = [dict(buffer.sample(40)) for buffer in (ours, host)]
        torch.testing.assert_close(*drawn, equal_nan=True, check_device=False)
        assert host.stats()["dropped"] > 0 < host.stats()["evicted"]
        assert_same_contents(ours, host)
        if layout == "robot":  # which holds no NaN, whose bits may differ
            assert torch.equal(ours.state_dict()["snapshot"], host.state_dict()["snapshot"])


@on_kernels
def test_new_steps_get_the_highest_priority_and_evicted_ones_none(storage):
    buffers = []
    for name, writer in ((storage, "device"), ("host", "host")):
        options = {"ring": 5, "sampler": Prioritized(alpha=1, eps=0)}
        simulator = Simulator(name, TYPED["robot"], 0, writer, "same_step", **options)
        for error in (2.0, 4.0):
            keys = simulator.run(4).buffer.keys()[::2]
            simulator.buffer.update_priorities(keys, torch.full(keys.shape, error))
        buffers.append(simulator.run(2).buffer)
    drawn = [dict(buffer.sample(60)) for buffer in buffers]
    torch.testing.assert_close(*drawn, check_device=False)
    assert len(drawn[0]["weight"].unique()) > 1


@pytest.mark.gpu
@pytest.mark.parametrize("storage", ["pinned", "device"])
@pytest.mark.parametrize("layout", TYPED)
def test_a_captured_add_writes_what_an_eager_one_does(storage, layout):
    ours, host = (
        Simulator(name, TYPED[layout], 0, writer, "same_step", 300, sampler=Prioritized())
        for name, writer in ((storage, "device"), ("host", "host"))
    )
    ours.add = capture(ours.buffer.add, strict=True)
    for _ in range(3):  # the host reads the index between replays
        assert_same_contents(ours.run(15).buffer, host.run(15).buffer)
    assert ours.add.captured


@pytest.mark.gpu
@pytest.mark.parametrize("storage", ["pinned", "device"])
def test_adding_and_drawing_never_wait(storage):
    buffer = build(storage, num_envs=2, writer="device", sampler=Prioritized())
    obs, flag = torch.zeros(2, device="cuda"), torch.zeros(2, dtype=torch.bool, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(3):
            buffer.add(obs, flag, obs, obs, flag, flag, final_obs=obs, mask=~flag)
            batch = buffer.sample(4)
            buffer.update_priorities(batch.key, batch.reward)
            buffer.sample_sequences(2, 1, full=True)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(buffer) == 6


@on_kernels
def test_the_host_and_the_gpu_take_turns_at_writing(storage, tmp_path):
    buffers = []
    for name, writer in ((storage, "device"), ("host", "host")):
        simulator = Simulator(name, TYPED["robot"], 1, writer, "next_step", ring=9)
        buffer = simulator.run(4).buffer
        buffer.save(tmp_path / name)
        simulator.run(2).buffer.restore(tmp_path / name)
        simulator.run(2).buffer.end_episodes([0, 3])
        buffer.add_episode(np.ones((3, 7)), np.ones((2, 2)), [1, 2], None, True, False)
        simulator.run(2).buffer.add_from(tmp_path / name)
        target = ReplayBuffer(99, buffer.fields, device="cpu")
        assert target.add_from(simulator.run(2).buffer) == len(buffer)
        buffers.append(buffer)
    assert_same_contents(*buffers)


@everywhere
@pytest.mark.parametrize(
    ("field", "obs", "reward", "message"),
    [
        ({"store": "float16"}, 7e4, 0.0, r"obs \(environment 1\) holds 7000\d.0, but float16 ends"),
        ({"finite": True}, math.nan, 0.0, r"obs \(environment 1\) holds nan, but the field has"),
        (
            {"store": "uint8"},
            0.5,
            0.0,
            r"obs \(environment 1\) holds [01].5, but uint8 holds",
        ),
        ({}, 1.0, -math.inf, r"reward \(environment 1\) is -inf, but it must be finite"),
    ],
)
def test_a_bad_value_costs_one_step_and_raises_later(storage, field, obs, reward, message):
    fields = {**SCALARS, "obs": Field((), "float32", **field)}
    buffer = build(storage, 64, fields, num_envs=2, writer="device")
    add(buffer, [0.0, 0.0])
    add(buffer, [1.0, obs], reward=[0.0, reward])
    with pytest.raises(ValueError, match=f"An earlier add.*{message}"):
        check()
    held = transitions(buffer)
    assert (held.obs, held.truncated) == ([0, 1, 0], [False, False, True])


@everywhere
def test_a_later_add_raises_the_error_and_keeps_its_own_step(storage):
    buffer = build(storage, num_envs=2, writer="device")
    add(buffer, [0.0, 0.0], reward=[math.nan, 0.0])
    assert len(buffer) == 1  # which waits
    with pytest.raises(ValueError, match=r"reward \(environment 0\) is nan"):
        add(buffer, [1.0, 1.0])
    assert len(buffer) == 3
    check()


@everywhere
def test_frames_that_jump_and_a_missing_final_observation_are_reported(storage):
    fields = {**SCALARS, "obs": Field((2,), "float32", stack=2)}
    buffer = build(storage, 64, fields, num_envs=2, writer="device", autoreset="same_step")
    add(buffer, [[0.0, 1.0], [0.0, 5.0]])
    with pytest.raises(ValueError, match=r"frames of obs \(environment 1\) do not slide"):
        check()
    add(buffer, [[1.0, 2.0], [0.0, 1.0]], ended=[True, False])
    with pytest.raises(ValueError, match="episode of environment 0 ended"):
        check()
    assert transitions(buffer).obs == [[0, 1], [0, 1]]


@everywhere
def test_a_wrong_shape_or_type_raises_at_the_call(storage):
    buffer = build(storage, num_envs=2, writer="device")
    for options, message in [
        ({"reward": [0.0] * 3}, r"reward has shape \(3,\), but \(2,\) was expected"),
        ({"reward": [1j, 0j]}, "reward must hold real numbers"),
        ({"final_obs": torch.zeros(2, 1)}, r"final_obs has shape \(2, 1\)"),
        ({"mask": torch.ones(3)}, r"mask has shape \(3,\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            add(buffer, [0.0, 0.0], **options)
    assert buffer.stats()["added"] == 0


@on_kernels
def test_a_tensor_on_another_device_raises_at_the_call(storage):
    buffer = build(storage, num_envs=2, writer="device")
    with pytest.raises(ValueError, match="final_obs is on meta, but the buffer on"):
        add(buffer, [0.0, 0.0], final_obs=torch.zeros(2, device="meta"))


@everywhere
@pytest.mark.parametrize("sampler", [None, Prioritized()])
def test_a_draw_with_nothing_to_draw_gives_zeros_and_an_error(storage, sampler):
    buffer = build(storage, num_envs=2, writer="device", sampler=copy.copy(sampler))

    def assert_empty(batch):
        with pytest.raises(ValueError, match="An earlier draw found no transition"):
            check()
        assert (batch.key == -1).all()
        assert not any(value.any() for name, value in batch.items() if name != "key")

    assert_empty(buffer.sample(3))
    assert_empty(buffer.sample_sequences(2, 2))
    add(buffer, [5.0, 5.0])
    assert_empty(buffer.sample_sequences(1, 2, full=True))
    assert buffer.sample(2).obs.tolist() == [5, 5]
    check()


@on_kernels
@pytest.mark.parametrize("overflow", ["raise", "clamp"])
@pytest.mark.parametrize("given", [torch.float64, torch.float16, torch.int64])
def test_values_are_narrowed_as_on_the_host(storage, given, overflow):
    floats = [0, -0.0, 1, -1, 0.5, 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11 + 2**-40, 127, 128, -129]
    floats += [255, 256, 65504, 65519, 65520, 2**31, -(2**31), 2**63, -(2**63), 3.39e38, 3.4e38]
    floats += [1e39, -1e300, 1e-46, math.inf, -math.inf, math.nan]
    whole = [int(x) for x in floats if abs(x) < 2**63] + [2**63 - 1]
    values = torch.tensor(floats if given.is_floating_point else whole, dtype=given)
    flags, zeros = torch.ones(len(values), dtype=torch.bool), torch.zeros(len(values))
    for store in ("bool", "uint8", "int8", "int32", "int64", "float16", "bfloat16", "float32"):
        fields = {**SCALARS, "action": Field((), store, overflow=overflow)}
        options = {"num_envs": len(values), "on_bad_step": "drop"}
        ours = build(storage, 2 * len(values), fields, writer="device", **options)
        host = build("host", 2 * len(values), fields, **options)
        for buffer in (ours, host):
            buffer.add(zeros, values, zeros, zeros, flags, flags)
        assert_same_contents(ours, host)


@on_kernels
def test_views_and_large_frames_are_read_as_they_are(storage):
    fields = {"obs": Field((2, 4100), "uint8", stack=2), "action": Field((3,), "float32")}
    buffer = build(storage, 16, fields, num_envs=2, writer="device")
    bytes_ = torch.randint(256, (2 * 3 * 4100 + 1,), dtype=torch.uint8, device=buffer.device)
    action = torch.rand(3, 2, device=buffer.device).T
    ended = torch.ones((), dtype=torch.bool, device=buffer.device).expand(2)
    frames = bytes_[1:].view(2, 3, 4100)
    odd = torch.empty_like(bytes_)[1 : 1 + 4 * 4100].view(2, 2, 4100).copy_(frames[:, 1:])
    for next_obs in (frames[:, 1:], odd):
        buffer.add(frames[:, :2], action, action[:, 0], next_obs, ~ended, ended)
    batch = buffer.get(buffer.keys())
    expected = {"obs": frames[:, :2], "next_obs": odd, "action": action, "reward": action[:, 0]}
    for name, value in expected.items():
        assert torch.equal(batch[name], value.repeat_interleave(2, 0))


def test_without_a_gpu_the_same_program_runs_on_the_host(tmp_path):
    buffer = ReplayBuffer(8, SCALARS, num_envs=2, writer="device", storage="device", device="cpu")
    add(buffer, [0.0, 5.0])
    buffer.save(tmp_path / "b")
    assert (buffer.storage, copy.deepcopy(buffer).writer) == ("host", "device")
    assert ReplayBuffer.load(tmp_path / "b", "cpu").writer == "host"
    loaded = ReplayBuffer.load(tmp_path / "b", "cpu", writer="device")
    assert (loaded.writer, transitions(loaded).obs) == ("device", [0, 5])


def test_what_it_cannot_do_is_refused():
    with pytest.raises(ValueError, match='writer must be "host" or "device"'):
        ReplayBuffer(8, SCALARS, writer="gpu")
    with pytest.raises(ValueError, match="obs has compress=True"):
        ReplayBuffer(8, {**SCALARS, "obs": Field((64,), "uint8", compress=True)}, writer="device")
