"""Frames that are stacked along an inner axis, at sizes that the CPU's vector shuffles take."""

import numpy as np
import pytest

from rlbuffers import Field, ReplayBuffer


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize(
    ("frame", "dtype", "stack", "axis"),
    [
        ((9, 7, 3), "uint8", 3, -1),
        ((8, 4, 1), "uint8", 4, -1),
        ((37, 1, 2), "float32", 5, 1),
        ((5, 1, 8200), "uint8", 2, 1),  # its runs are too long for a shuffle
        ((1, 8200), "uint8", 2, 0),
    ],
)
def test_every_stack_comes_back_as_it_was_added(frame, dtype, stack, axis, compress):
    frames = np.random.default_rng(0).integers(256, size=(50, *frame)).astype(dtype)
    stacks = np.stack([np.concatenate(frames[t : t + stack], axis) for t in range(41)])
    obs = Field(stacks.shape[1:], dtype, stack=stack, stack_axis=axis, compress=compress)
    buffer = ReplayBuffer(27, {"obs": obs, "action": Field((), "int64")}, device="cpu")
    for t in range(40):  # the ring wraps within some stacks
        buffer.add(stacks[t], t, 0, stacks[t + 1], False, False)

    for buffer.n_step in (1, 2, 7):
        batch = buffer.get(buffer.keys())
        assert np.array_equal(batch.obs, stacks[batch.action])
        assert np.array_equal(batch.next_obs, stacks[batch.action + batch.steps])
    steps = buffer.get(buffer.keys(), length=3)
    assert np.array_equal(steps.obs[steps.mask], stacks[steps.action[steps.mask]])
    assert np.array_equal(steps.next_obs[steps.mask], stacks[steps.action[steps.mask] + 1])
    assert not steps.mask.all() and not steps.obs[~steps.mask].any()


@pytest.mark.parametrize("given", ["uint8", "int64", "strided", "read-only"])
def test_some_environments_add_their_stacks_in_any_form(given):
    frames = np.random.default_rng(0).integers(256, size=(2, 9, 7, 12)).astype("uint8")
    obs = Field((9, 7, 9), "uint8", stack=3, stack_axis=-1)
    buffer = ReplayBuffer(99, {"obs": obs, "action": Field((), "int64")}, num_envs=3, device="cpu")
    stacks = frames[..., :9], frames[..., 3:]
    if given != "strided":
        stacks = [stack.astype("int64" if given == "int64" else "uint8") for stack in stacks]
    for stack in stacks:
        stack.flags.writeable = given != "read-only"
    zeros = np.zeros(2, int)
    buffer.add(stacks[0], zeros, zeros, stacks[1], zeros, zeros, env_ids=[0, 2])
    buffer.add(stacks[0][:0], [], [], stacks[1][:0], [], [], env_ids=[])
    batch = buffer.get(buffer.keys())
    assert np.array_equal(batch.obs, stacks[0]) and np.array_equal(batch.next_obs, stacks[1])
