"""`add_rollout`, which the TorchRL adapter uses, against an `add` for each time."""

import numpy as np
import pytest
import torch

from rlbuffers import Field, Prioritized
from rlbuffers.replay.buffer import add_rollout
from rlbuffers.replay.write import kernels_cpu

pytestmark = pytest.mark.filterwarnings("ignore:.*(ring|obs was not)")


@pytest.fixture(autouse=True)
def no_journal_has_a_row_twice(monkeypatch):
    """A GPU would write the two in any order."""
    write_steps = kernels_cpu.write_steps

    def checked(index, rings, newest_rows, journal, *rest):
        written = write_steps(index, rings, newest_rows, journal, *rest)
        targets = [] if journal.in_place else journal.targets[: journal.used["targets"][0]]
        assert len(set(targets)) == len(targets)
        return written

    monkeypatch.setattr(kernels_cpu, "write_steps", checked)


def fields(compress=False):
    obs = {"frames": Field((2, 64), "uint8", stack=2, compress=compress), "x": Field((), "float32")}
    return {"obs": obs, "action": Field((), "int64", store="int8"), "note": Field((2,), "float32")}


def rollout(random, envs, length):
    """It has terminations, truncations and breaks."""
    frames = random.integers(3, size=(envs, length + 2, 64), dtype=np.uint8)
    stacks = np.stack([frames[:, :-1], frames[:, 1:]], 2)
    x = random.random((envs, length + 1), np.float32)
    terminated, truncated, breaks = random.random((3, envs, length)) < 0.1
    return {
        "obs": {"frames": stacks[:, :-1], "x": x[:, :-1] + breaks},
        "action": random.integers(100, size=(envs, length)),
        "reward": random.random((envs, length), np.float32),
        "next_obs": {"frames": stacks[:, 1:], "x": x[:, 1:]},
        "terminated": terminated,
        "truncated": truncated,
        "note": random.random((envs, length, 2), np.float32),
    }


def add_whole(buffer, steps):
    *transitions, note = steps.values()
    add_rollout(buffer, *transitions, note=note)


def add_in_turn(buffer, steps):
    for time in range(steps["reward"].shape[1]):
        buffer.add(**torch.utils._pytree.tree_map(lambda a, time=time: a[:, time], steps))


def assert_same(ours, theirs):
    assert ours.stats() == theirs.stats()
    keys = theirs.keys()
    assert torch.equal(ours.keys(), keys)
    assert torch.equal(ours.priorities(keys), theirs.priorities(keys))
    for draw in (lambda buffer: buffer.get(keys), lambda buffer: buffer.sample(16)):
        torch.testing.assert_close(dict(draw(ours)), dict(draw(theirs)), rtol=0, atol=0)


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize(("envs", "rows"), [(1, 40), (3, 30)])
def test_a_rollout_is_its_steps_in_turn_also_when_it_laps_a_ring(make_buffer, envs, rows, compress):
    options = {"num_envs": envs, "n_step": 3, "seed": 0}
    pair = [
        make_buffer(envs * rows, fields(compress), sampler=Prioritized(), **options) for _ in "ab"
    ]
    random = np.random.default_rng(envs)
    for length in (1, 9, 50):
        steps = rollout(random, envs, length)
        add_whole(pair[0], steps)
        add_in_turn(pair[1], steps)
        assert_same(*pair)


@pytest.mark.parametrize(("name", "value"), [("reward", np.nan), ("action", 1000)])
def test_a_bad_step_is_named_and_the_times_before_it_stay(make_buffer, name, value):
    pair = [make_buffer(300, fields(), num_envs=3, sampler=Prioritized(), seed=0) for _ in "ab"]
    steps = rollout(np.random.default_rng(0), 3, 12)
    steps[name][1, 5] = value
    for add, buffer in zip((add_whole, add_in_turn), pair, strict=True):
        with pytest.raises(ValueError, match=rf"{name} \(environment 1\)"):
            add(buffer, steps)
    assert len(pair[0]) == 3 * 5
    assert_same(*pair)
