"""Transitions worked out on paper. `gamma` is 0.5."""

import math
from unittest import mock

import numpy as np
import pytest
import torch

from rlbuffers import Field, Prioritized, ReplayBuffer
from tests.replay.conftest import SCALARS, storage_options
from tests.replay.support.helpers import (
    as_lists,
    assert_same_batch,
    chi_square_p,
    play,
    transitions,
)

FRAMES = {**SCALARS, "obs": Field((3,), "uint8", stack=3)}


def test_a_time_limit_keeps_the_bootstrap(make_buffer):
    buffer = make_buffer(n_step=3)
    play(buffer, [1, 2, 4, 8], "truncated")
    held = transitions(buffer)
    assert (held.reward, held.next_obs) == ([3, 6, 8, 8], [3, 4, 4, 4])
    assert (held.discount, held.steps) == ([0.125, 0.125, 0.25, 0.5], [3, 3, 2, 1])
    assert (held.truncated, held.terminated) == ([False, True, True, True], [False] * 4)


def test_termination_ends_the_bootstrap_and_the_next_episode_stays_apart(make_buffer):
    buffer = make_buffer(n_step=3)
    play(buffer, [1, 2, 4, 8], "terminated")
    play(buffer, [1], start=100)
    held = transitions(buffer)
    assert (held.reward, held.next_obs) == ([3, 6, 8, 8, 1], [3, 4, 4, 4, 101])
    assert held.discount == [0.125, 0, 0, 0, 0.5]


def test_one_transition_can_be_drawn_at_once(make_buffer):
    buffer = make_buffer(n_step=3)
    with pytest.raises(ValueError, match="holds no transition"):
        buffer.sample(1)
    buffer.add(7, 1, 2.0, 8, False, False)
    batch = as_lists(buffer.sample(64))
    assert (batch.obs, batch.next_obs, batch.weight) == ([7] * 64, [8] * 64, [1] * 64)


def test_terminated_wins_and_flags_may_be_numbers(make_buffer):
    buffer = make_buffer()
    buffer.add(0, 0, 1, 1, np.float32(1), torch.tensor(1))
    held = transitions(buffer)
    assert (held.terminated, held.truncated, held.discount) == ([True], [False], [0])


def test_returns_can_be_changed_afterwards(make_buffer):
    buffer = make_buffer()
    play(buffer, [1, 2, 4])
    buffer.n_step, buffer.gamma = 2, 0.25
    assert transitions(buffer).reward == [1.5, 3, 4]


def test_a_vector_reward_is_summed_by_component(make_buffer):
    buffer = make_buffer(fields={**SCALARS, "reward": Field((2,), "float32")}, n_step=2)
    play(buffer, [[1, 10], [2, 20]])
    assert transitions(buffer).reward == [[2, 20], [2, 20]]


def test_add_copies_what_it_is_given(make_buffer):
    fields = {**SCALARS, "obs": {"a": Field((2,), "float32"), "b": Field((), "int64")}}
    buffer = make_buffer(fields=fields)
    obs = {"a": np.array([1, 2], np.float32), "b": torch.tensor(3, device=buffer.device)}
    buffer.add(obs, torch.tensor(1.0, requires_grad=True), 0, obs, False, False)
    obs["a"][:] = 0
    obs["b"].zero_()
    assert transitions(buffer).next_obs == {"a": [[1, 2]], "b": [3]}


def test_narrow_storage_arrives_in_the_fields_type(make_buffer):
    fields = {
        "obs": Field((), "float32", store="float16", overflow="clamp"),
        "action": Field((), "int64"),
    }
    buffer = make_buffer(fields=fields)
    buffer.add(0.1, 2**53 + 1, 0, 70000, False, False)
    batch = buffer.sample(1)
    assert batch.obs.dtype == torch.float32
    assert (batch.obs.item(), batch.next_obs.item()) == (0.0999755859375, 65504)
    assert batch.action.item() == 2**53 + 1


def test_each_frame_is_stored_once_and_any_padding_comes_back(make_buffer):
    buffer = make_buffer(capacity=10, fields=FRAMES)
    stacks = [[0, 0, 5], [0, 5, 6], [5, 6, 7]], [[9, 9, 9], [9, 9, 1], [9, 1, 2]]
    for episode in stacks:
        buffer.add(episode[0], 0, 0, episode[1], False, False)
        buffer.add(episode[1], 0, 0, episode[2], False, True)
    assert transitions(buffer).obs == stacks[0][:2] + stacks[1][:2]
    counts = {"size": 4, "added": 4, "evicted": 0, "episodes": 2, "breaks": 0}
    assert buffer.stats() == {**counts, "full": True}  # two episodes of 2 + 3 rows


def test_an_atari_row_is_7_kilobytes():
    fields = {**SCALARS, "obs": Field((4, 84, 84), "uint8", stack=4)}
    assert 7056 < ReplayBuffer(1000, fields, device="cpu").nbytes / 1000 < 7100


def test_a_break_closes_the_episode_and_most_breaks_warn_once(make_buffer):
    buffer = make_buffer(n_step=3)
    play(buffer, [1, 2])
    play(buffer, [4], start=50)
    held = transitions(buffer)
    assert (held.next_obs, held.truncated) == ([2, 2, 51], [True, True, False])
    assert buffer.stats()["breaks"] == 1
    with pytest.warns(RuntimeWarning, match="obs was not the previous next_obs") as warned:
        for _ in range(25):
            play(buffer, [0])
    assert len(warned) == 1


def test_observations_are_compared_as_stored(make_buffer):
    buffer = make_buffer(fields={**SCALARS, "obs": Field((), "float32", store="float16")})
    for obs, next_obs in [(0, 1.0), (1.0001, math.nan), (math.nan, 3)]:
        buffer.add(obs, 0, 0, next_obs, False, False)
    assert buffer.stats()["breaks"] == 0


def test_obs_stands_in_where_a_terminated_step_does_not_slide(make_buffer):
    buffer = make_buffer(fields=FRAMES, n_step=2)
    buffer.add([1, 2, 3], 0, 0, [2, 3, 4], False, False)
    buffer.add([2, 3, 4], 0, 0, [9, 9, 9], True, False)
    assert transitions(buffer).next_obs == [[2, 3, 4], [2, 3, 4]]


def test_end_episodes_cancels_the_filler(make_buffer):
    buffer = make_buffer(autoreset="next_step")
    play(buffer, [1], "terminated")
    buffer.end_episodes()
    play(buffer, [2], start=10)
    assert transitions(buffer).obs == [0, 10]


def test_draws_are_uniform_however_uneven_the_rings(make_buffer):
    buffer = make_buffer(capacity=60, num_envs=3)
    for env, steps in [(0, 45), (1, 2)]:
        for t in range(steps):
            buffer.add([t], [100 * env + t], [0], [t + 1], [t % 7 == 6], [False], env_ids=[env])
    actions, counts = buffer.sample(4000).action.unique(return_counts=True)
    assert actions.tolist() == transitions(buffer).action
    assert chi_square_p(counts.cpu(), [1] * len(counts)) > 0.001


def test_the_seed_decides_the_batches(make_buffer):
    def draws(seed):
        buffer = make_buffer(seed=seed)
        play(buffer, range(20))
        return [buffer.sample(16).key.tolist() for _ in range(2)]

    assert draws(0) == draws(0) != draws(1)
    assert draws(0)[0] != draws(0)[1]
    torch.manual_seed(5)
    first, second = draws(None), draws(None)
    torch.manual_seed(5)
    assert draws(None) == first != second


GOOD = {
    "obs": [[1, 2, 3], [1, 2, 3]],
    "action": [0, 0],
    "reward": [0, 0],
    "next_obs": [[2, 3, 4], [2, 3, 4]],
    "terminated": [0, 0],
    "truncated": [0, 0],
    "note": {"a": [0, 0]},
}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"obs": [1, 2, 3]}, r"obs has shape \(3,\), but \(2, 3\) was expected"),
        ({"next_obs": [[2, 3, 4], [2, 3, 300]]}, r"next_obs \(environment 1\) holds 300"),
        ({"next_obs": [[2, 3, 4], [7, 7, 7]]}, r"obs \(environment 1\) do not slide"),
        ({"action": [0, 1.5]}, r"action \(environment 1\) holds 1.5"),
        ({"reward": [0, math.nan]}, r"reward \(environment 1\) is nan"),
        ({"reward": [-math.inf, 0]}, r"reward \(environment 0\) is -inf"),
        ({"reward": [[0], [0]]}, r"reward has shape \(2, 1\)"),
        ({"truncated": [0, 2]}, "holds 2, but it must be 0 or 1"),
        ({"note": {"a": [0, 70000]}}, r"note.a \(environment 1\) holds 70000"),
        ({"note": {}}, "note lacks the field 'a'"),
        ({"note": [0, 0]}, "note must be a dict"),
        ({"other": [0, 0]}, "unknown field 'other'"),
        ({"env_ids": [0, 2]}, "the environments are 0 to 1"),
        ({"env_ids": [-1, 0]}, "the environments are 0 to 1"),
        ({"env_ids": [1, 1]}, "only once"),
        ({"env_ids": [True, True]}, "For a mask"),
        ({"terminated": [0, 1]}, r"environment 1 ended, but info\[\"final_obs\"\]"),
    ],
)
def test_a_refused_add_changes_nothing(make_buffer, change, message):
    fields = {**FRAMES, "note": {"a": Field((), "float16")}}
    buffer = make_buffer(fields=fields, num_envs=2, autoreset="same_step")
    buffer.add(**GOOD)
    before = buffer.state_dict()["snapshot"]
    with pytest.raises(ValueError, match=message):
        buffer.add(**GOOD | change)
    assert torch.equal(buffer.state_dict()["snapshot"], before)


def test_a_missing_extra_is_named():
    buffer = ReplayBuffer(8, {**SCALARS, "note": Field((), "bool")}, device="cpu")
    with pytest.raises(ValueError, match="lacks the field 'note'"):
        play(buffer, [1])


def test_fields_may_be_empty(make_buffer):
    buffer = make_buffer(fields={"obs": Field((), "int8"), "action": Field((0,), "float32")})
    buffer.add(1, [], 0, 2, False, False)
    batch = buffer.sample(3)
    assert (batch.action.shape, batch.next_obs.tolist()) == ((3, 0), [2, 2, 2])


def test_bulk_loads_hold_what_adds_would(make_buffer, storage):
    count = 40 if storage == "interpreted" else 5000
    random = np.random.default_rng(0)
    frames = random.integers(256, size=count + 3)
    stacks = np.lib.stride_tricks.sliding_window_view(frames, 3).astype(np.uint8)
    kept = np.flatnonzero(random.random(count) < 0.95)  # the gaps are breaks
    flags = random.random((2, len(kept))) < 0.05
    data = (stacks[kept], kept, random.normal(size=len(kept)), stacks[kept + 1], *flags)
    with storage_options(storage) as placed:
        loaded = ReplayBuffer.from_transitions(
            *data, fields={"obs": FRAMES["obs"]}, n_step=3, gamma=0.5, **placed
        )
    added = make_buffer(loaded.capacity, FRAMES, n_step=3)
    for step in zip(*data, strict=True):
        added.add(*step)
    added.end_episodes()
    assert loaded.stats() == added.stats()
    assert (len(loaded), loaded.stats()["full"]) == (len(kept), True)
    assert_same_batch(loaded.get(loaded.keys()), added.get(added.keys()))


def test_an_episode_goes_in_whole_or_not_at_all(make_buffer):
    buffer = make_buffer(capacity=12, num_envs=2, autoreset="next_step")
    obs = np.arange(7)
    buffer.add_episode(obs[:3], obs[:3], [1, 2, 3], obs[1:4], True, False)
    buffer.add_episode(obs[:2], obs[:2], [4, 5], obs[1:3], [0, 0], [0, 0])
    with pytest.raises(ValueError, match="take 7 rows, and a ring has 6"):
        buffer.add_episode(obs[:6], obs[:6], obs[:6], obs[1:], True, False)
    with pytest.raises(ValueError, match=r"reward \(step 1\) is nan"):
        buffer.add_episode(obs[:2], obs[:2], [0, math.nan], obs[1:3], True, False)
    with pytest.raises(ValueError, match="one entry for each step"):
        buffer.add_episode(obs[:2], obs[:3], [0, 0], obs[1:3], True, False)
    held = transitions(buffer)
    assert (held.reward, held.discount) == ([1, 2, 3, 4, 5], [0.5, 0.5, 0, 0.5, 0.5])
    assert held.truncated == [False] * 4 + [True]


def test_an_add_that_ctrl_c_cuts_short_is_finished_by_the_next_call(make_buffer):
    buffer = make_buffer(capacity=4, sampler=Prioritized())
    play(buffer, [0] * 6)
    interrupt = mock.patch.object(buffer._storage.engine, "commit", side_effect=KeyboardInterrupt)
    with interrupt, pytest.raises(KeyboardInterrupt):
        play(buffer, [0], start=6)
    batch = buffer.sample(64)
    assert (batch.action.unique().tolist(), batch.obs.tolist()) == (
        [4, 5, 6],
        batch.action.tolist(),
    )
    buffer.load_state_dict(buffer.state_dict())  # this refuses priorities that do not agree


def test_a_column_of_rewards_is_not_taken_for_a_vector():
    column = np.zeros((3, 1))
    buffer = ReplayBuffer.from_transitions(column, column, column, column, True, False)
    assert buffer.sample(2).reward.shape == (2,)
