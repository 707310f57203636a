"""The conventions of simulators, with both writers.

Each environment counts 0, 1, 2, 3, is cut off there, and is back at 0 within the same step.
"""

import math
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch

from rlbuffers import Field, Hindsight, ReplayBuffer
from rlbuffers.ops import check
from tests.replay.conftest import SCALARS, STORAGES, build, storage_options
from tests.replay.support.helpers import transitions

WRITERS = [
    pytest.param((getattr(each, "values", [each])[0], writer), marks=getattr(each, "marks", ()))
    for each in STORAGES
    for writer in ("host", "device")
    if "staged" not in str(each) and (each, writer) != ("interpreted", "host")
]
FINITE = {**SCALARS, "obs": Field((), "float32", finite=True)}


@pytest.fixture(params=WRITERS, ids=lambda pair: "-".join(pair))
def place(request):
    return request.param


@pytest.fixture
def make(place):
    storage, writer = place
    return lambda fields=SCALARS, **options: build(
        storage, 400, fields, num_envs=2, writer=writer, **options
    )


class Counters:
    """It returns the same tensors at every step, and overwrites them."""

    single_observation_space = gym.spaces.Box(0, 3, ())
    single_action_space = gym.spaces.Discrete(2)
    num_envs = 2

    def play(self, buffer, steps, finals):
        obs, following, final, reward = torch.zeros(4, 2, device=buffer.device)
        never, cut_off = torch.zeros(2, 2, dtype=torch.bool, device=buffer.device)
        for _ in range(steps):
            final.copy_(obs + 1), reward.copy_(final), cut_off.copy_(final == 3)
            following.copy_(final % 3)
            buffer.add(obs, never, reward, following, never, cut_off, **finals(final, cut_off))
            obs.copy_(following)
            for tensor in (following, final, reward):
                tensor.fill_(-7)
        check()
        return transitions(buffer)


class Batched(Counters, gym.Env):
    pass


class Undeclared(Counters, gym.vector.VectorEnv):
    pass


def in_info(final, ended):
    return {"info": {"final_observation": final, "_final_observation": ended}}


@pytest.mark.parametrize(
    "finals",
    [in_info, lambda final, _: {"final_obs": final}, lambda f, _: {"info": {"final_obs": f}}],
    ids=["final_observation", "argument", "final_obs"],
)
def test_a_final_observation_is_used(place, finals):
    with storage_options(place[0]) as placed:
        buffer = ReplayBuffer.for_env(Batched(), 400, writer=place[1], **placed)
    steps = 60 if finals is in_info else 6
    held = Batched().play(buffer, steps, finals)
    assert held.next_obs == held.reward == [1, 2, 3] * (2 * steps // 3)


def test_an_environment_that_declares_no_mode_is_found_out(place):
    with storage_options(place[0]) as placed:
        buffer = ReplayBuffer.for_env(Undeclared(), 400, writer=place[1], **placed)
    with pytest.raises(ValueError, match='Make it with autoreset="same_step"'):
        Undeclared().play(buffer, 60, in_info)
    assert len(buffer) == 0


def test_without_a_final_observation_the_step_before_is_truncated(make):
    buffer = make(autoreset="same_step", missing_final="drop", on_bad_step="drop")
    held = Counters().play(buffer, 60, lambda *_: {})
    assert (held.next_obs, held.truncated) == ([1, 2] * 40, [False, True] * 40)
    assert buffer.stats()["dropped"] == 0


def test_final_obs_means_a_reset_within_the_step_for_that_call(make):
    buffer, ends = make(), [True, False]
    buffer.add([0, 0], [0, 0], [0, 0], [9, 1], ends, ends, final_obs=np.array([1, math.nan]))
    buffer.add([9, 1], [0, 0], [0, 0], [10, 2], ends, ends)
    assert transitions(buffer).next_obs == [1, 10, 1, 2]
    with pytest.raises(ValueError, match='autoreset="next_step"'):
        make(autoreset="next_step").add(
            [0, 0], [0, 0], [0, 0], [1, 1], ends, ends, final_obs=[1, 1]
        )


def test_the_filler_after_a_dropped_end_is_still_left_out(make):
    buffer = make(FINITE, autoreset="next_step", on_bad_step="drop")
    for obs, after in [(0, 1), (1, 2), (2, math.nan), (math.nan, 0), (0, 1)]:
        healthy = 3 if math.isnan(obs) else obs, 3 if math.isnan(after) else after
        ends = [obs == 2] * 2
        buffer.add([obs, healthy[0]], [0, 0], [0, 0], [after, healthy[1]], [False] * 2, ends)
    held = transitions(buffer)
    assert held.next_obs == [1, 2, 1, 1, 2, 3, 1]
    assert held.truncated == [False, True, False, False, False, True, False]
    assert (buffer.stats()["dropped"], buffer.stats()["breaks"]) == (1, 0)


def test_masked_entries_are_not_looked_at(make):
    buffer, no, nan = make(FINITE, autoreset="same_step"), [False] * 2, math.nan
    buffer.add([0, 0], [0, 0], [0, 0], [1, 1], no, no)
    buffer.add([nan, 1], [0.5, 0], [nan, 0], [nan, 2], [1, 0], [7, 0], mask=[False, True])
    buffer.add([1, 2], [0, 0], [0, 0], [2, 3], no, no)
    check()
    held = transitions(buffer)
    assert (held.next_obs, any(held.truncated)) == ([1, 2, 1, 2, 3], False)


def test_dropping_most_steps_is_warned_of(make):
    buffer = make(on_bad_step="drop")
    with pytest.warns(RuntimeWarning, match="18 steps were dropped for bad values, and 0 kept"):
        for _ in range(9):
            buffer.add([0, 0], [0, 0], [math.nan] * 2, [1, 1], [0, 0], [0, 0])
        buffer.stats()


def test_listed_final_observations_may_differ_in_type(make):
    buffer, ends = make(), [True, True]
    buffer.add([0, 0], [0, 0], [0, 0], [9, 9], ends, ends, final_obs=[70_000, np.float16(0.5)])
    assert transitions(buffer).next_obs == [70_000, 0.5]


def test_dropping_never_hides_a_wrong_shape(make):
    with pytest.raises(ValueError, match=r"obs has shape \(2, 1\)"):
        make(on_bad_step="drop").add([[0], [0]], [0, 0], [0, 0], [1, 1], [0, 0], [0, 0])


class OnlyDLPack:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


def test_any_array_that_speaks_dlpack_is_taken(make):
    buffer = make(autoreset="same_step")
    obs, after, final, ends = (
        OnlyDLPack(torch.tensor(values, device=buffer.device))
        for values in ([1.0, 2.0], [3.0, 0.0], [0.0, 4.0], [False, True])
    )
    buffer.add(obs, ends, obs, after, ends, ends, info={"final_obs": final, "_final_obs": ends})
    assert transitions(buffer).next_obs == [3, 4]


def test_finite_is_for_the_floats_of_obs_and_action(tmp_path):
    env = gym.make("Pendulum-v1")
    buffer = ReplayBuffer.for_env(env, 9, finite=True, store={"obs": "bfloat16"}, device="cpu")
    with pytest.raises(ValueError, match="action holds inf, but the field has finite=True"):
        buffer.add([0, 0, 0], [math.inf], 0, [0, 0, 0], False, False)
    with pytest.raises(ValueError, match=r"next_obs \(step 1\) holds nan"):
        obs = np.array([[0, 0, 0], [0, 0, 0], [0, math.nan, 0]])
        buffer.add_episode(obs, np.zeros((2, 1)), [0, 0], None, True, False)
    plain = ReplayBuffer.for_env(env, 9, store={"obs": "bfloat16"}, device="cpu")
    plain.add([1, 2, 3], [0], 0, [4, 5, 6], False, False)
    buffer.load_state_dict(plain.state_dict())
    assert transitions(buffer).obs == [[1, 2, 3]]


def test_the_count_of_dropped_steps_is_saved(tmp_path):
    buffer = build("host", on_bad_step="drop")
    buffer.add(0, 0, math.nan, 1, False, False)
    buffer.save(tmp_path / "b")
    loaded = ReplayBuffer.load(tmp_path / "b", "cpu")
    assert (loaded.on_bad_step, loaded.stats()["dropped"]) == ("drop", 1)


def test_a_capacity_that_leaves_short_rings_says_so():
    with pytest.warns(RuntimeWarning, match="each of 4,096 environments a ring of 2 rows.*16,384"):
        build("host", 10_000, num_envs=4096, n_step=3)
    env = gym.make_vec("rlbuffers.training.tasks:BitFlip-v0", 2, max_episode_steps=15)
    relabel = Hindsight(lambda achieved, desired: achieved[:, 0])
    with pytest.warns(RuntimeWarning, match="a ring of 4 rows, which is too short for Hindsight"):
        ReplayBuffer.for_env(env, 8, relabel=relabel, device="cpu")


def test_a_buffer_raises_only_its_own_faults_and_names_itself(place):
    def make():
        with storage_options(place[0]) as placed:
            return ReplayBuffer(64, FINITE, writer="device", **placed), sys._getframe().f_lineno

    (first, line), (second, _) = make(), make()
    first.add(0, 0, 0, math.nan, False, False)
    if first.device.type == "cuda":
        torch.cuda.synchronize()
    second.add(0, 0, 1, 1, False, False)
    assert second.sample(1).reward.tolist() == [1]
    with pytest.raises(ValueError, match=rf"next_obs.* made at .*test_simulators.py:{line}\.$"):
        first.add(0, 0, 0, 1, False, False)

    second.add(1, 0, math.inf, 2, False, False)
    second.close()
    with pytest.raises(ValueError, match="reward"):
        check()
