"""Priorities, sequences, keys and hindsight, with values worked out on paper."""

import contextlib
import math
import pickle

import numpy as np
import pytest
import torch

from rlbuffers import Field, Hindsight, LossAdjusted, Prioritized
from rlbuffers.ops import check
from rlbuffers.replay.layout import tree
from tests.gpu_tools import capture
from tests.replay.conftest import SCALARS, build
from tests.replay.support.helpers import as_lists, chi_square_p, play, transitions


def assert_shares(values, shares):
    """Chi-square. The seeds are fixed, so this either holds or does not."""
    found, counts = values.cpu().unique(return_counts=True)
    assert found.tolist() == list(shares)
    expected = np.array(list(shares.values()), float)
    assert chi_square_p(counts, expected) > 0.001


def set_errors(buffer, errors, keys=None):
    keys = buffer.keys() if keys is None else keys
    buffer.update_priorities(keys, torch.tensor(errors, dtype=torch.float32, device=buffer.device))


def priorities(buffer):
    rows = buffer._spec.rows
    return (
        buffer._storage.engine.tree[tree.leaves_of(rows)].cpu()[buffer.keys().cpu() % rows].tolist()
    )


def weights(batch):
    return dict(sorted(zip(batch.action.tolist(), batch.weight.tolist(), strict=True)))


def test_priorities_set_the_shares_and_the_weights(make_buffer):
    buffer = make_buffer(sampler=Prioritized(alpha=1, beta=1, eps=0))
    play(buffer, [0, 0, 0])
    set_errors(buffer, [1, -1, 2])
    batch = buffer.sample(2000)
    assert_shares(batch.action, {0: 25, 1: 25, 2: 50})
    assert weights(batch) == {0: 1, 1: 1, 2: 0.5}
    buffer.sampler.beta = 2
    assert weights(buffer.sample(64))[2] == 0.25


@pytest.mark.parametrize(("normalize", "largest"), [("buffer", 1e-6**0.6), ("batch", 1)])
def test_one_zero_error_among_a_thousand(make_buffer, normalize, largest):
    buffer = make_buffer(capacity=1001, sampler=Prioritized(beta=1, normalize=normalize))
    steps = np.arange(1000)
    buffer.add_episode(steps, steps, steps, steps + 1, False, True)
    set_errors(buffer, [0] + [1] * 999)
    assert buffer.sample(32).weight.max().item() == pytest.approx(largest, rel=1e-5)


def test_batch_weights_are_exact_where_those_of_the_buffer_underflow(make_buffer):
    buffer = make_buffer(sampler=Prioritized(alpha=1, beta=1, eps=0, normalize="batch"))
    play(buffer, [0, 0, 0, 0])
    set_errors(buffer, [0, 2.0**120, 2.0**121, 2.0**122])  # 1e-12 / 2 ** 120 is 0 in float32
    assert weights(buffer.sample(100)) == {1: 1, 2: 0.5, 3: 0.25}
    buffer.sampler.beta = 2
    steps = buffer.sample_sequences(100, 3)
    steps.action = steps.action[:, 0]
    assert weights(steps) == {1: 1, 2: 0.25, 3: 0.0625}
    assert [buffer.sample(1).weight.item() for _ in range(4)] == [1] * 4
    assert transitions(buffer).weight == [1] * 4


def test_the_lowest_priority_is_found_anywhere_in_a_large_batch(make_buffer):
    buffer = make_buffer(capacity=601, sampler=Prioritized(1, 1, 0, normalize="batch"))
    steps = np.arange(600)
    buffer.add_episode(steps, steps, steps, steps + 1, False, True)
    set_errors(buffer, steps + 1000)
    for _ in range(4):
        batch = buffer.sample(700)
        torch.testing.assert_close(batch.weight, (batch.obs.min() + 1000) / (batch.obs + 1000))


@pytest.mark.gpu
@pytest.mark.parametrize("storage", ["pinned", "device"])
def test_batch_weights_follow_priorities_and_beta_in_a_graph(storage):
    buffer = build(storage, sampler=Prioritized(alpha=1, beta=1, eps=0, normalize="batch"))
    play(buffer, [0, 0, 0])
    graph, batch = capture(lambda: buffer.sample(200))
    set_errors(buffer, [0, 2, 4])
    buffer.sampler.beta = 2
    graph.replay()
    assert weights(batch) == {1: 1, 2: 0.25}


def test_normalize_is_checked_fixed_and_pickled():
    with pytest.raises(ValueError, match='normalize must be "buffer" or "batch", but is True'):
        Prioritized(normalize=True)
    sampler = Prioritized(normalize="batch")
    with pytest.raises(AttributeError):
        sampler.normalize = "buffer"
    assert repr(pickle.loads(pickle.dumps(sampler))).endswith("normalize='batch')")
    del sampler._normalize  # as in a pickle of the first release
    assert pickle.loads(pickle.dumps(sampler)).normalize == "buffer"


@pytest.mark.parametrize(
    ("sampler", "formula"),
    [
        (Prioritized(0.6, eps=0.1), lambda error: (error + 0.1) ** 0.6),
        (LossAdjusted(0.9), lambda error: max(error**0.9, 1)),
    ],
    ids=["prioritized", "loss_adjusted"],
)
def test_frequencies_follow_the_formula_across_a_deep_tree(make_buffer, storage, sampler, formula):
    buffer = make_buffer(capacity=6000, num_envs=10, sampler=sampler)
    for t in range(3):
        buffer.add([t] * 10, np.arange(10) * 3 + t, [0] * 10, [t + 1] * 10, [0] * 10, [0] * 10)
    errors = np.random.default_rng(0).uniform(0, 8, 30).tolist()
    set_errors(buffer, errors)
    size = 2000 if storage == "interpreted" else 200_000
    assert_shares(buffer.sample(size).action, dict(enumerate(map(formula, errors))))


def test_the_larger_error_counts_and_new_transitions_get_the_highest(make_buffer):
    buffer = make_buffer(sampler=Prioritized(alpha=1, eps=0))
    play(buffer, [0, 0])
    assert priorities(buffer) == [1, 1]
    first, second = buffer.keys().tolist()
    set_errors(buffer, [2, -8, 4, 0, 99], [first, first, first, second, -1])
    assert priorities(buffer) == pytest.approx([8, 1e-12], rel=1e-12, abs=0)
    set_errors(buffer, [2], [first])
    play(buffer, [0], start=2)
    assert priorities(buffer) == pytest.approx([2, 1e-12, 8], rel=1e-12, abs=0)


def test_the_key_of_a_reused_row_names_nothing(make_buffer):
    fields = {**SCALARS, "note": Field((), "int64")}
    buffer = make_buffer(capacity=3, fields=fields, sampler=Prioritized(alpha=1))
    buffer.add(0, 0, 0, 1, False, False, note=0)
    old = buffer.keys()
    for t in range(1, 4):
        buffer.add(t, t, 0, t + 1, False, False, note=t)
    set_errors(buffer, [50], old)
    buffer.update(old, note=[50])
    assert (priorities(buffer), transitions(buffer).note) == ([1, 1], [2, 3])
    for keys in (old, [-1]):
        with pytest.raises(ValueError, match="names no transition"):
            buffer.get(keys)


@pytest.mark.parametrize("error", [math.nan, math.inf])
def test_an_error_that_is_not_finite(make_buffer, storage, error):
    buffer = make_buffer(sampler=Prioritized(alpha=1, eps=0))
    play(buffer, [0, 0, 0])
    with pytest.raises(ValueError, match=f"error {error} at position 1"):
        set_errors(buffer, [3, error, 5])
        check()
    on_the_host = storage in ("host", "staged")
    assert priorities(buffer) == pytest.approx([1, 1, 1] if on_the_host else [3, 1, 5])
    check()


def test_sums_do_not_drift(make_buffer, storage):
    buffer = make_buffer(capacity=700, sampler=Prioritized(alpha=1, eps=0))
    steps = np.arange(600)
    buffer.add_episode(steps, steps, steps, steps + 1, False, True)
    random = np.random.default_rng(0)
    for size in [600, 50] * (1 if storage == "interpreted" else 500):
        keys = buffer.keys()[random.integers(600, size=size)]
        set_errors(buffer, (10.0 ** random.uniform(-30, 30, size)).tolist(), keys)
    set_errors(buffer, [0] * 599 + [1e-6])
    nodes = buffer._storage.engine.tree.cpu()
    fresh = nodes.clone()
    fresh[: tree.leaves_of(700).start] = 0
    tree.rebuild(fresh, 700)
    np.testing.assert_allclose(nodes, fresh, rtol=1e-14)
    top = buffer._storage.index.header["first_leaf"]
    assert nodes[top : top + 16].sum().item() == pytest.approx(599e-12 + 1e-6, rel=1e-6, abs=0)


def test_bad_arguments_change_no_priority(make_buffer):
    buffer = make_buffer(sampler=Prioritized())
    play(buffer, [0, 0])
    with pytest.raises(ValueError, match=r"keys has shape \(2,\) and errors \(3,\)"):
        set_errors(buffer, [1, 2, 3])
    with pytest.raises(ValueError, match="int64 keys"):
        buffer.update_priorities(buffer.keys().float(), [2, 2])
    with pytest.raises(ValueError, match="beta must be"):
        buffer.sampler.beta = -1
    with pytest.raises(ValueError, match="alpha must be a number of 0 or more"):
        Prioritized(alpha=-0.1)
    with pytest.raises(ValueError, match="draws uniformly"):
        make_buffer().update_priorities([], [])
    assert (priorities(buffer), buffer.sampler.beta) == ([1, 1], 0.4)


def sequence_from_zero(buffer, length, **options):
    batch = buffer.sample_sequences(40, length, **options)
    return as_lists(batch[int((batch.obs[:, 0] == 0).nonzero()[0])])


def test_what_a_sequence_holds(make_buffer):
    buffer = make_buffer(n_step=3)
    play(buffer, [1, 2], "terminated")
    play(buffer, [4], start=10)
    alone = sequence_from_zero(buffer, 4)
    assert (alone.reward, alone.next_obs) == ([1, 2, 0, 0], [1, 2, 0, 0])
    assert (alone.mask, alone.key[2:], alone.weight) == ([1, 1, 0, 0], [-1, -1], 1)
    assert (alone.is_first, alone.is_last) == ([1, 0, 0, 0], [0, 1, 0, 0])
    assert alone.discount == [0.5, 0, 0, 0]

    across = sequence_from_zero(buffer, 4, across_episodes=True)
    assert (across.obs, across.is_first, across.is_last) == (
        [0, 1, 10, 0],
        [1, 0, 1, 0],
        [0, 1, 0, 0],
    )

    world = sequence_from_zero(buffer, 4, across_episodes=True, final_step=True)
    assert (world.obs, world.action, world.mask) == ([0, 1, 2, 10], [0, 1, 0, 10], [1] * 4)
    assert (world.is_last, world.key[2]) == ([0, 0, 1, 0], -1)


@pytest.mark.parametrize(
    "sampler", [None, Prioritized(alpha=1, eps=0)], ids=["uniform", "prioritized"]
)
@pytest.mark.parametrize("short_episodes", [2, 900], ids=["common", "rare"])
def test_full_windows_keep_their_shares_however_rare(make_buffer, storage, sampler, short_episodes):
    buffer = make_buffer(capacity=2000, sampler=sampler)
    play(buffer, [0] * 5, "truncated")
    nines = np.full(short_episodes, 9)
    buffer.add_episode(nines, nines, nines, nines, nines > 0, nines < 0)
    if sampler:
        set_errors(buffer, [1, 2, 3], buffer.keys()[:3])
    batch = buffer.sample_sequences(20 if storage == "interpreted" else 3000, 3, full=True)
    assert batch.mask.all()
    assert_shares(batch.action[:, 0], {0: 1, 1: 2, 2: 3} if sampler else {0: 1, 1: 1, 2: 1})


def test_sequences_that_cannot_be_are_refused(make_buffer):
    buffer = make_buffer(capacity=8)
    play(buffer, [0, 0])
    with pytest.raises(ValueError, match="length is 9, but a ring has only 8 rows"):
        buffer.sample_sequences(1, 9)
    with pytest.raises(ValueError, match="needs a run of 3 steps"):
        buffer.sample_sequences(1, 3, full=True)


def test_latents_can_be_written_back_through_a_sequence(make_buffer):
    buffer = make_buffer(fields={**SCALARS, "state": Field((2,), "float32", store="float16")})
    for t in range(3):
        buffer.add(t, t, 0, t + 1, False, False, state=[0, 0])
    steps = buffer.sample_sequences(20, 4)
    buffer.update(steps.key, state=torch.stack([steps.obs + 1, -steps.obs], -1))
    with pytest.raises(ValueError, match="state holds 70000"):
        buffer.update(buffer.keys(), state=torch.tensor([[5, 5], [5, 5], [5, 70000.0]]))
    with pytest.raises(ValueError, match="rewrites extras"):
        buffer.update(buffer.keys(), action=[0, 0, 0])
    assert transitions(buffer).state == [[1, 0], [2, -1], [3, -2]]
    assert len(buffer.get([])) == 0


def goal_buffer(make_buffer, stack=1, **options):
    goal = Field((stack,), "float32", stack=stack)
    fields = {**SCALARS, "obs": {"achieved_goal": goal, "desired_goal": goal}}
    relabel = Hindsight(lambda achieved, desired: achieved[:, -1] == desired[:, -1], **options)
    buffer = make_buffer(fields=fields, relabel=relabel)

    def obs(t):
        return {"achieved_goal": np.arange(t + 1 - stack, t + 1), "desired_goal": [99] * stack}

    for t in range(4):
        buffer.add(obs(t), t, -1, obs(t + 1), False, False)
    return buffer


@pytest.mark.parametrize(
    ("strategy", "shares"),
    [
        ("future", {2: 80 / 3, 3: 80 / 3, 4: 80 / 3, 99: 20}),
        ("final", {4: 80, 99: 20}),
        ("episode", {1: 20, 2: 20, 3: 20, 4: 20, 99: 20}),
    ],
)
def test_the_goals_of_the_second_step_of_four(make_buffer, strategy, shares):
    batch = goal_buffer(make_buffer, strategy=strategy).sample(1200)
    batch = batch[batch.action == 1]
    goals = batch.obs["desired_goal"][:, 0]
    assert_shares(goals, shares)
    assert torch.equal(batch.reward, torch.where(goals == 99, -1.0, (goals == 2).float()))
    assert (batch.discount == 0.5).all()


@pytest.mark.parametrize("terminated_fn", [None, torch.eq])
def test_a_crash_terminates_under_any_goal_and_a_success_only_under_its_own(
    make_buffer, terminated_fn
):
    goal = Field((), "float32")
    relabel = Hindsight(torch.eq, terminated_fn, strategy="episode", ratio=1)
    fields = {**SCALARS, "obs": {"achieved_goal": goal, "desired_goal": goal}}
    buffer = make_buffer(fields=fields, relabel=relabel)
    for episode, desired in enumerate([99, 2]):  # both end at 2
        for t in range(2):
            obs, next_obs = ({"achieved_goal": at, "desired_goal": desired} for at in (t, t + 1))
            buffer.add(obs, 2 * episode + t, t + 1 == desired, next_obs, t == 1, False)
    batch = buffer.sample(200)
    reached = batch.next_obs["achieved_goal"] == batch.next_obs["desired_goal"]
    expected = (batch.action == 1) | (reached & (terminated_fn is not None))
    assert torch.equal(batch.terminated, expected)
    assert torch.equal(batch.discount, ~expected * 0.5)


def test_loss_adjusted_tells_errors_apart_down_to_its_min_priority(make_buffer):
    buffer = make_buffer(sampler=LossAdjusted(alpha=0.5, min_priority=0.01))
    for t in range(3):
        buffer.add(t, t, 0, t + 1, False, False)
    buffer.update_priorities(buffer.keys(), [0, 0.04, 0.49])
    batch = buffer.sample(3000)
    assert_shares(batch.action, {0: 10, 1: 20, 2: 70})


def test_a_stacked_goal_repeats_one_frame(make_buffer):
    batch = goal_buffer(make_buffer, stack=2, strategy="final", ratio=1).sample(3)
    assert (
        batch.obs["desired_goal"].tolist()
        == batch.next_obs["desired_goal"].tolist()
        == [[4, 4]] * 3
    )


def test_hindsight_says_what_it_needs(make_buffer):
    with pytest.raises(ValueError, match='"achieved_goal" and "desired_goal"'):
        make_buffer(relabel=Hindsight(torch.eq))
    with pytest.raises(ValueError, match="strategy must be"):
        Hindsight(torch.eq, strategy="random")
    with pytest.raises(ValueError, match="needs n_step=1"):
        goal_buffer(make_buffer).n_step = 3
    with pytest.raises(ValueError, match=r"terminated_fn must return a tensor of shape \(2,\)"):
        goal_buffer(make_buffer, terminated_fn=torch.eq).sample(2)


def test_a_recorded_fault_does_not_cost_the_next_update(make_buffer):
    buffer = make_buffer(sampler=Prioritized(alpha=1, eps=0))
    play(buffer, [0, 0])
    for errors in ([1, math.nan], [5, 6]):
        with contextlib.suppress(ValueError):
            set_errors(buffer, errors)
    with contextlib.suppress(ValueError):
        check()
    assert priorities(buffer) == pytest.approx([5, 6])


def test_a_sampler_has_only_its_own_settings():
    with pytest.raises(AttributeError, match="LossAdjusted has no setting 'beta'"):
        LossAdjusted().beta = 0.7
