"""Steps from environments that reset otherwise than the buffer was told, for every writer."""

import copy
import math
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch

from rlbuffers import Field, Recorder, ReplayBuffer
from rlbuffers.ops import check
from tests.replay.conftest import GPU, SCALARS, build
from tests.replay.support.helpers import play, transitions

DEVICE = pytest.param("device", marks=GPU) if torch.cuda.is_available() else "interpreted"


class Sink:
    """A buffer behind one of the three ways to add to it."""

    def __init__(self, way, fields=SCALARS, **options):
        on_device = way not in ("host", "recorder")
        storage, writer = (way, "device") if on_device else ("host", "host")
        self.buffer = build(storage, 1024, fields, writer=writer, **options)
        self.recorder = Recorder(fields, **options) if way == "recorder" else None
        self.add = self.recorder.add if way == "recorder" else self.buffer.add

    def held(self):
        if self.recorder is not None:
            self.buffer.extend(self.recorder.take())
        check()
        self.buffer.stats()  # where the device writer warns
        return transitions(self.buffer)


@pytest.fixture(params=["host", "recorder", DEVICE])
def way(request):
    return request.param


@pytest.mark.parametrize(
    "info",
    [
        {"final_obs": np.array([1, None]), "_final_obs": np.array([True, False])},
        [{"terminal_observation": 1}, {}],
    ],
    ids=["gymnasium", "sb3"],
)
def test_a_final_observation_in_info_is_the_next_obs_by_default(way, info):
    sink = Sink(way, num_envs=2)
    sink.add([0, 5], [0, 0], [0, 0], [9, 6], [0, 0], [1, 0], info=info)
    assert sink.held().next_obs == [1, 6]


def test_steps_that_only_reset_are_warned_of_once(way):
    sink, zeros = Sink(way, num_envs=16), np.zeros(16)
    with pytest.warns(RuntimeWarning, match='autoreset="next_step"') as caught:
        for obs in (0, 1, 0, 1):
            sink.add(zeros + obs, zeros, zeros, zeros + 1 - obs, zeros + 1 - obs, zeros)
        sink.held()
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("obs", "reward", "next_obs"),
    [(0, 0, 2), (1, 0, 1), (1, 3, 2)],
    ids=["a reset", "a constant observation", "a reward"],
)
def test_true_first_steps_are_not_warned_of(way, obs, reward, next_obs):
    sink, zeros = Sink(way, num_envs=16), np.zeros(16)
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        sink.add(zeros, zeros, zeros, zeros + 1, zeros + 1, zeros)
        sink.add(zeros + obs, zeros, zeros + reward, zeros + next_obs, zeros, zeros)
        sink.held()


def collect(buffer, envs, steps, reset_by_hand):
    obs, _ = envs.reset(seed=0)
    envs.action_space.seed(0)
    for _ in range(steps):
        action = envs.action_space.sample()
        next_obs, reward, terminated, truncated, info = envs.step(action)
        buffer.add(obs, action, reward, next_obs, terminated, truncated, info=info)
        obs = envs.reset()[0] if reset_by_hand and (terminated | truncated).any() else next_obs


def test_cartpoles_that_reset_in_the_next_step_are_found_out():
    envs = gym.make_vec("CartPole-v1", 4)
    buffer = ReplayBuffer.for_env(envs, 2000, autoreset=None, device="cpu")
    with pytest.warns(RuntimeWarning, match="autoreset") as caught:
        collect(buffer, envs, 200, reset_by_hand=False)
    assert len(caught) == 1


def test_cartpoles_that_are_reset_by_hand_lose_no_step():
    envs = gym.make_vec("CartPole-v1", 1, "sync")
    buffer = ReplayBuffer.for_env(envs, 2000, device="cpu")
    collect(buffer, envs, 367, reset_by_hand=True)
    assert (buffer.autoreset, len(buffer)) == ("next_step", 367)


def test_a_step_that_does_not_start_at_the_final_observation_is_real(way):
    sink, no = Sink(way, num_envs=2, autoreset="next_step"), [0, 0]
    sink.add([0, 0], no, no, [1, 1], [1, 1], no)
    sink.add([1, 10], no, no, [20, 11], no, no)
    sink.add([20, 11], no, no, [21, 12], no, no)
    assert sink.held().obs == [0, 20, 0, 10, 11]


@pytest.mark.parametrize(
    ("reward", "final", "firsts"), [(math.nan, [2, 3], [5]), (0, [8, 9], [1, 5])]
)
def test_the_filler_is_left_out_where_the_final_observation_was_not_kept(
    way, reward, final, firsts
):
    fields = SCALARS | {"obs": Field((2,), "float32", stack=2)}
    sink = Sink(way, fields, autoreset="next_step", on_bad_step="drop")
    sink.add([1, 2], 0, reward, final, True, False)
    sink.add(final, 0, 0, [5, 5], False, False)
    sink.add([5, 5], 0, 0, [5, 6], False, False)
    assert [obs[0] for obs in sink.held().obs] == firsts
    assert sink.buffer.stats()["added"] == len(firsts)


@pytest.mark.parametrize("between", ["nothing", "clear", "add_episode"])
def test_a_copy_still_knows_the_filler(between):
    buffer = build("host", autoreset="next_step")
    play(buffer, [0, 0], "terminated")
    if between == "clear":
        buffer.clear()
    elif between == "add_episode":
        buffer.add_episode([7, 8], [0], [0], None, True, False)
    for each in (copy.deepcopy(buffer), buffer):
        before = len(each)
        each.add(2, 0, 0, 10, False, False)
        assert len(each) == before


@pytest.mark.parametrize(
    "mask", [[1, 1, 0, 0], torch.tensor([1.0, 1, 0, 0])], ids=["list", "floats"]
)
def test_a_mask_is_taken_as_flags_are(way, mask):
    sink, no = Sink(way, num_envs=4), [0] * 4
    sink.add([1, 2, 3, 4], no, no, no, no, no, mask=mask)
    assert sink.held().obs == [1, 2]


def test_a_mask_of_other_numbers_is_refused(way):
    sink, no = Sink(way, num_envs=4), [0] * 4
    with pytest.raises(ValueError, match=r"mask \(environment 1\) holds 2.*must be 0 or 1"):
        sink.add(no, no, no, no, no, no, mask=[0, 2, 0, 0])
        sink.held()
