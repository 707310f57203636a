"""Data from elsewhere: arrays in the forms that people have, and other buffers."""

import copy
import itertools
import warnings

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils import _pytree as pytree

from rlbuffers import Field, Hindsight, LossAdjusted, Prioritized, ReplayBuffer
from rlbuffers.replay.resuming import resume
from tests.replay.conftest import SCALARS, build, storage_options
from tests.replay.support.helpers import assert_same_batch, play, transitions
from tests.replay.support.world import LAYOUTS, World, stacked

pytestmark = pytest.mark.filterwarnings("ignore:In .* steps, obs was not")


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr("rlbuffers.replay.write.datasets.trajectory.bulk_steps", lambda schema: 3)
    monkeypatch.setattr("rlbuffers.replay.write.datasets.trajectory._STAGINGS_IN_A_READ", 2)


def expect(world, buffer):
    """Lets `world` check another buffer, against a reference that starts empty."""
    stack, returns = world.reference.stack, (buffer.n_step, buffer.gamma)
    world.reference = type(world.reference)(buffer.capacity, buffer.num_envs or 1, stack, *returns)
    world.buffer = buffer
    return world.reference


def test_without_next_obs_no_transition_crosses_an_end(storage):
    obs, rows = np.array([0.0, 1, 2, 10, 11, 12]), np.arange(6)
    with storage_options(storage) as placed:
        buffer = ReplayBuffer.from_transitions(
            obs, rows, rows, None, rows == 2, rows == 5, **placed
        )
    held = transitions(buffer)
    assert (held.obs, held.next_obs) == ([0, 1, 2, 10, 11], [1, 2, 2, 11, 12])
    assert (held.terminated, held.truncated) == ([0, 0, 1, 0, 0], [0, 0, 0, 0, 1])
    assert (held.action, buffer.capacity) == ([0, 1, 2, 3, 4], 7)


@pytest.mark.parametrize("layout", ["vector", "stacked", "nested"])
def test_data_without_next_obs_is_what_the_reference_holds(storage, layout, small_chunks):
    for seed in range(1 if storage == "interpreted" else 10):
        world, rows = World("host", LAYOUTS[layout], seed), []
        names = [name for name in world.fields if name != "obs"]
        for _ in range(12 if storage == "interpreted" else 40):
            goes_on = rows and not (rows[-1]["terminated"] or rows[-1]["truncated"])
            ends = zip(("terminated", "truncated"), world.random.random(2) < 0.15, strict=True)
            obs = world.slid(rows[-1]["obs"]) if goes_on else world.fresh("obs")
            rows.append({"obs": obs, **{name: world.fresh(name) for name in names}, **dict(ends)})
        data = stacked(rows)
        extras = {name: data.pop(name) for name in names if name not in ("action", "reward")}
        with storage_options(storage) as placed:
            options = {"extras": extras, "fields": world.fields, "n_step": 3, **placed}
            buffer = ReplayBuffer.from_transitions(**data, next_obs=None, **options)
        reference = expect(world, buffer)
        for step, following in itertools.zip_longest(rows, rows[1:]):
            fields = {name: step[name] for name in names if name != "reward"}
            start = (0, step["obs"], fields, step["reward"])
            if step["terminated"]:
                reference.add(*start, None, True, False, stand_in=True)
            elif step["truncated"] or following is None:
                reference.end_episode(0)
            else:
                reference.add(*start, following["obs"], False, False)
        world.check_contents()


def test_an_episode_may_bring_its_final_observation_in_obs(make_buffer):
    buffer = make_buffer()
    buffer.add_episode([0, 1, 2, 3], [0, 0, 0], [1, 1, 1], None, True, False)
    held = transitions(buffer)
    assert (held.obs, held.next_obs, held.terminated) == ([0, 1, 2], [1, 2, 3], [0, 0, 1])
    with pytest.raises(ValueError, match=r"obs has shape \(3,\).*one for the final observation"):
        buffer.add_episode([0, 1, 2], [0, 0, 0], [1, 1, 1], None, True, False)


def test_a_missing_final_observation_costs_only_a_truncated_step(make_buffer, tmp_path):
    buffer = make_buffer(200, num_envs=2, autoreset="same_step", missing_final="drop")
    for t in range(6):
        ends = t % 3 == 2
        info = {"final_obs": [None, 3.0]} if t == 5 else {}
        following = [(t + 1) % 3] * 2
        buffer.add([t % 3] * 2, [t, t], [1, 1], following, [ends, False], [False, ends], info=info)
    held = transitions(buffer)
    assert held.next_obs == [1, 2, 2, 1, 2, 2, 1, 2, 1, 2, 3]
    assert held.terminated == [0, 0, 1, 0, 0, 1] + [0] * 5
    assert held.truncated == [0] * 6 + [0, 1] + [0, 0, 1]
    buffer.save(tmp_path / "b")
    assert ReplayBuffer.load(tmp_path / "b").missing_final == "drop"
    with pytest.raises(ValueError, match='is for autoreset="same_step"'):
        make_buffer(missing_final="drop")


STEPS = [(np.full(3, t, "f4"), t, t / 2, np.full(3, t + 1, "f4"), t == 2, False) for t in range(3)]
PLAIN = [np.array(column) for column in zip(*STEPS, strict=True)]


def as_frames():
    obs, action, reward, next_obs, *flags = PLAIN
    frames = [pd.DataFrame(part, index=[9, 8, 7]) for part in (obs, next_obs)]
    return frames[0], pd.Series(action), pd.Series(reward), frames[1], *map(pd.Series, flags)


@pytest.mark.parametrize(
    "form",
    [
        lambda: zip(*STEPS, strict=True),  # as many steps as an observation has numbers
        lambda: (*PLAIN[:2], PLAIN[2][:, None], PLAIN[3], PLAIN[4][:, None], PLAIN[5][:, None]),
        lambda: (column for _, column in pd.DataFrame(STEPS).items()),
        lambda: map(torch.from_numpy, PLAIN),
        as_frames,
    ],
    ids=["zip", "columns of one", "cells with arrays", "tensors", "frames"],
)
def test_every_form_gives_what_plain_arrays_give(form):
    buffers = [ReplayBuffer.from_transitions(*data, device="cpu") for data in (form(), PLAIN)]
    assert_same_batch(*(buffer.get(buffer.keys()) for buffer in buffers))


def test_observations_may_be_dicts_tuples_or_mixed_frames():
    def first_obs(obs):
        buffer = ReplayBuffer.from_transitions(obs, (0, 0), (1, 1), None, (0, 1), (0, 0))
        return pytree.tree_map(lambda leaf: leaf[0].tolist(), buffer.get(buffer.keys()).obs)

    assert first_obs([{"a": t, "b": [t, 0.5]} for t in (1, 2)]) == {"a": 1, "b": [1, 0.5]}
    assert first_obs([(np.full(2, t), t) for t in (1, 2)]) == ([1, 1], 1)
    assert first_obs([(np.ones(1), np.array([2**40 + 1]))] * 2) == ([1], [2**40 + 1])
    assert first_obs(pd.DataFrame({"x": [0.5, 1.5], "on": [True, False]})) == [0.5, 1]
    with pytest.raises(ValueError, match=r"obs\[1\] lacks the field 'b'"):
        first_obs([{"a": 1, "b": 2}, {"a": 1}])
    with pytest.raises(ValueError, match=r"^obs must hold real numbers"):
        first_obs(pd.DataFrame({"x": [0.5, 1.5], "name": ["a", "b"]}))


def test_tuples_of_fields_are_never_taken_for_steps():
    def held(nest, steps, obs, reward=list):
        buffer = build("host", fields=SCALARS | {"obs": nest})
        buffer.add_episode(obs, [0] * steps, reward([0] * steps), None, True, False)
        return transitions(buffer).obs

    pair, lstm = (SCALARS["obs"],) * 2, ((SCALARS["obs"],) * 2,) * 2
    assert held(lstm, 1, (([1, 0], [2, 0]), ([3, 0], [4, 0]))) == (([1], [2]), ([3], [4]))
    assert held(pair, 1, ((0, 1), (10, 11))) == ([0], [10])
    assert held(pair, 2, ((0, 10), (1, 11), (2, 12)), tuple) == ([0, 1], [10, 11])
    with pytest.raises(ValueError, match="could be its steps or its parts"):
        held(pair, 1, [(0, 10), (1, 11)])
    x, z = np.arange(3), np.zeros(3)
    buffer = ReplayBuffer.from_transitions((x, -x), z, z, [x + 1, -x - 1], z, z)
    assert transitions(buffer).next_obs == ([1, 2, 3], [-1, -2, -3])


def test_a_resume_on_fewer_ranks_keeps_the_newest_of_each(tmp_path):
    for rank in range(2):
        saved = build("host", 12)
        for episode in range(4):
            play(saved, [0, 0], "terminated", 100 * rank + 10 * episode)
        saved.save(tmp_path / str(rank))
    play(buffer := build("host", 12), [7])
    assert "kept 8 of 16" in resume(buffer, [tmp_path / "0", tmp_path / "1"], 0, 1)
    assert transitions(buffer).obs == [20, 21, 30, 31, 120, 121, 130, 131]


def test_a_file_is_read_in_pieces(tmp_path, small_chunks, monkeypatch):
    t, read, longest = np.arange(50), h5py.Dataset.__getitem__, []
    with h5py.File(tmp_path / "d.h5", "w") as file:
        file["obs/x"] = file["action"] = t
        spy = lambda *arguments: longest.append(len(part := read(*arguments))) or part  # noqa: E731
        monkeypatch.setattr(h5py.Dataset, "__getitem__", spy)
        buffer = ReplayBuffer.from_transitions(file["obs"], file["action"], t, None, False, False)
    assert transitions(buffer).next_obs == {"x": list(range(1, 50))}
    assert max(longest) == 7


@pytest.mark.parametrize(("n_step", "count"), [(3, 1), (1, 0)])
def test_shuffled_transitions_are_warned_of_once_where_it_matters(n_step, count):
    obs = np.random.default_rng(0).permutation(1000)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ReplayBuffer.from_transitions(obs, obs, obs, obs + 1, False, False, n_step=n_step)
    assert ["shuffled" in str(warning.message) for warning in caught] == [True] * count


@pytest.mark.parametrize("layout", ["vector", "stacked", "nested"])
def test_add_from_is_adding_each_episode_to_the_ring_with_most_room(storage, layout, small_chunks):
    for seed in range(1 if storage == "interpreted" else 12):
        source = World(storage if seed % 2 else "host", LAYOUTS[layout], seed, ring=25).run(30)
        world = World(storage, LAYOUTS[layout], seed + 100).run(seed % 5)
        reference, episodes = world.reference, []
        for _, steps in itertools.groupby(source.reference.live(), lambda step: step.episode):
            steps = list(steps)
            newer = len(source.reference.steps[steps[0].env]) - steps[-1].position
            episodes.append((-newer, steps[0].env, steps))
        before = {id(step) for steps in reference.steps for step in steps}
        for *_, steps in sorted(episodes, key=lambda entry: entry[:2]):
            longest = reference.ring - reference.stack
            for piece in (steps[at : at + longest] for at in range(0, len(steps), longest)):
                reference.end_episode(env := int(np.argmin(reference.rows)))
                for s in piece:
                    ends = (s.terminated, s.truncated, s.stand_in)
                    reference.add(env, s.obs, s.fields, s.reward, s.next_obs, *ends)
                reference.end_episode(env)
        held = world.buffer.add_from(source.buffer)
        assert held == sum(id(step) not in before for step in reference.live())
        world.check_contents()
        source.check_contents()
        world.run(2).check_contents()


@pytest.mark.parametrize(
    ("sampler", "weights"),
    [(Prioritized(1, 1, 0), [1, 2 / 3, 1 / 2, 2 / 5]), (Prioritized(0.5, 1, 0), [1] * 4)],
    ids=["equal", "other"],
)
def test_priorities_carry_over_between_equal_samplers(make_buffer, tmp_path, sampler, weights):
    source = build("host", sampler=Prioritized(1, 0.3, 0))
    for start in (0, 2, 4):
        play(source, [0, 0], "terminated", start)
    source.update_priorities(source.keys(), [9.0, 7.0, 2.0, 3.0, 4.0, 5.0])
    source.save(tmp_path / "source")
    buffer = make_buffer(6, num_envs=2, sampler=copy.copy(sampler))
    assert buffer.add_from(tmp_path / "source") == 4
    batch = buffer.sample(100)
    found = dict(zip(batch.obs.tolist(), batch.weight.tolist(), strict=True))
    assert [found[obs] for obs in (2, 3, 4, 5)] == pytest.approx(weights)
    buffer.load_state_dict(buffer.state_dict())  # this checks them against their maximum


def test_add_from_converts_values_or_changes_nothing():
    source = build("host", sampler=LossAdjusted())
    play(source, [1, 2], "truncated")
    narrow = build("host", fields=SCALARS | {"obs": Field((), "float32", store="float16")})
    assert (narrow.add_from(source), narrow.add_from(build("host"))) == (2, 0)
    play(source, [1], start=100_000)
    wide = build("host", fields=SCALARS | {"obs": Field((2,), "float32"), "x": SCALARS["obs"]})
    for other, message in [
        (source, "float16 ends at 65504"),
        (wide, r"obs has shape \(2,\) there, and has shape \(\) here; x .* is missing here"),
        (narrow, "cannot add from itself"),
        ([source], "takes a ReplayBuffer or a path"),
    ]:
        with pytest.raises(ValueError, match=message):
            narrow.add_from(other)
    assert transitions(narrow).next_obs == [1, 2]


def test_hindsight_takes_no_goal_from_a_stand_in_and_never_sets_both_flags(storage):
    t = np.arange(5.0)
    relabel = Hindsight(lambda a, d: (a == d).float(), lambda a, d: a == d, "final", ratio=1)
    obs = {"achieved_goal": t, "desired_goal": t * 0 - 1}
    with storage_options(storage) as placed:
        buffer = ReplayBuffer.from_transitions(
            obs, t, t, None, t == 2, False, relabel=relabel, **placed
        )
    batch = buffer.sample(40)
    columns = (batch.action, batch.obs["desired_goal"], batch.terminated, batch.truncated)
    found = set(map(tuple, torch.stack(columns, 1).tolist()))
    assert found == {(0, 2, 0, 0), (1, 2, 1, 0), (2, -1, 1, 0), (3, 4, 1, 0)}


@pytest.mark.parametrize(
    "names", [["v", "x"], ["next_v", "next_x"], ["V", "X"], ["Next_V", "next_X"]]
)
def test_the_columns_of_frames_are_matched_by_name(names):
    obs = pd.DataFrame({"x": [0, 1], "v": [10, 11]})
    following = pd.DataFrame([[11, 1], [12, 2]], columns=names)
    rows = [row for _, row in following.iterrows()]
    for next_obs in (following, rows):
        buffer = ReplayBuffer.from_transitions(obs, [0, 0], [0, 0], next_obs, 0, 0, device="cpu")
        assert transitions(buffer).next_obs == [[1, 11], [2, 12]]


def test_frames_that_cannot_be_matched_are_refused():
    obs = pd.DataFrame({"x": [0, 1], "v": [10, 11]})
    with pytest.raises(ValueError, match=r"next_obs has the columns \['v', 'y'\].*\['x', 'v'\]"):
        ReplayBuffer.from_transitions(obs, [0, 0], [0, 0], obs.set_axis(["v", "y"], axis=1), 0, 0)
    with pytest.raises(ValueError, match="reward has the rows of obs in another order"):
        ReplayBuffer.from_transitions(obs, [0, 0], obs["x"][::-1], obs, 0, 0)
