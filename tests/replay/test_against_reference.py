"""Seeded property tests: the real buffer against the reference, on every storage."""

import itertools

import numpy as np
import pytest
import torch

from rlbuffers import Field, Hindsight, LossAdjusted, Prioritized
from tests.replay.conftest import build
from tests.replay.support.helpers import assert_same_batch
from tests.replay.support.reference import same
from tests.replay.support.world import GOALS, LAYOUTS, World, assert_matches, on_host, row, stacked

pytestmark = pytest.mark.filterwarnings("ignore:In .* steps, obs was not")


def seeds(storage, many=24):
    """The interpreter is a thousand times slower than a kernel. Three cover the autoreset modes."""
    return range(3 if storage == "interpreted" else many)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_transition_is_what_was_added(storage, layout):
    for seed in seeds(storage)[: 1 if (storage, layout) == ("interpreted", "wide") else None]:
        world = World(storage, LAYOUTS[layout], seed)
        for _ in range(3):
            world.run(int(world.random.integers(1, 25))).check_contents()
            world.check_sample(int(world.random.integers(1, 12 if layout == "wide" else 70)))
            world.buffer.n_step = world.reference.n_step = int(world.random.integers(1, 7))
            world.buffer.gamma = world.reference.gamma = float(world.random.random())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_observations_that_are_read_in_place_are_stored_alike(layout, monkeypatch):
    monkeypatch.setattr("rlbuffers.replay.write.staging._WORTH_BORROWING", 0)
    for seed in range(12):
        World("host", LAYOUTS[layout], seed).run(40).check_contents()


@pytest.mark.parametrize("sampler", [lambda: None, Prioritized], ids=["uniform", "prioritized"])
def test_threads_make_the_batch_that_one_makes(sampler, monkeypatch):
    def batches():
        buffer = World("host", LAYOUTS["nested"], 4, ring=20, sampler=sampler()).run(30).buffer
        drawn = buffer.sample(5003)
        return drawn, buffer.get(drawn.key), buffer.sample_sequences(401, 7), buffer.sample(9)

    monkeypatch.setattr("rlbuffers.replay.draw.cpu.batch._LEAST_WORK", 1 << 40)
    alone = batches()
    monkeypatch.setattr("rlbuffers.replay.draw.cpu.batch._LEAST_WORK", 1)
    monkeypatch.setattr("rlbuffers.replay.draw.cpu.batch._STALL", 1e9)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 5)
    for one, many in zip(alone, batches(), strict=True):
        assert_same_batch(one, many)


@pytest.mark.parametrize("layout", ["vector", "nested"])
def test_uniform_draws_are_those_of_the_cpu(storage, layout):
    ours, cpu = (World(name, LAYOUTS[layout], 4, ring=20) for name in (storage, "host"))
    for size in (1, 33, 7):
        batches = [world.run(12).buffer.sample(size) for world in (ours, cpu)]
        assert_same_batch(*batches, rounded=("reward", "discount"))
        for full in (False, True):
            options = {"full": full, "across_episodes": True}
            assert_same_batch(*(w.buffer.sample_sequences(2, 3, **options) for w in (ours, cpu)))


@pytest.mark.parametrize("layout", ["transition", "arrival"])
def test_long_sequences_are_those_of_the_cpu(storage, layout):
    """A GPU plans a run of steps in parts. These runs need several, and pass the ring's end."""

    def drawn(name):
        buffer, first = build(name, 300), 0
        for steps in (170, 3, 160, 19, 1, 60):
            obs = np.arange(first, first := first + steps + 1)
            buffer.add_episode(obs, obs[1:], obs[1:], None, steps == 19, steps != 19)
        for full, across in itertools.product([False, True], repeat=2):
            options = {"full": full, "across_episodes": across, "layout": layout}
            yield buffer.sample_sequences(*((2, 140) if full else (5, 21)), **options)

    for ours, cpu in zip(drawn(storage), drawn("host"), strict=True):
        assert_same_batch(ours, cpu)


@pytest.mark.parametrize("layout", ["stacked", "nested"])
@pytest.mark.parametrize(("across", "final_step"), list(itertools.product([False, True], repeat=2)))
def test_sequences_are_consecutive_steps_of_one_environment(storage, layout, across, final_step):
    for seed in seeds(storage, 12)[: 1 if storage == "interpreted" else None]:
        world = World(storage, LAYOUTS[layout], seed + across + 2 * final_step, ring=19).run(45)
        live, options = world.live_by_id(), {"across_episodes": across, "final_step": final_step}
        for full, length in ((False, 7), (True, int(world.random.integers(1, 8)))):
            windows = {i: world.reference.sequence(s, length, **options) for i, s in live.items()}
            if full and all(len(window) < length for window in windows.values()):
                with pytest.raises(ValueError, match="holds none"):
                    world.buffer.sample_sequences(1, length, full=True, **options)
                continue
            size = 3 if full and storage == "interpreted" else 12
            drawn = world.buffer.sample_sequences(size, length, full=full, **options)
            assert drawn.weight.tolist() == [1] * size
            world.check_windows(drawn, length, **options)
            assert drawn.mask.all() or not full


@pytest.mark.parametrize(
    ("make_sampler", "formula", "beta"),
    [
        (lambda: Prioritized(0.7, 0.6, 0.01), lambda error: (error + 0.01) ** 0.7, 0.6),
        (lambda: LossAdjusted(0.4), lambda error: max(error**0.4, 1), 0),
    ],
    ids=["prioritized", "loss_adjusted"],
)
def test_priorities_follow_their_transitions(storage, make_sampler, formula, beta):
    for seed in seeds(storage, 12)[: 2 if storage == "interpreted" else None]:
        world = World(storage, LAYOUTS["stacked"], seed, sampler=make_sampler())
        for _ in range(4):
            batch, steps = world.run(5).check_sample(20)
            lowest = min(step.priority for step in world.reference.live())
            expected = [(lowest / step.priority) ** beta for step in steps]
            np.testing.assert_allclose(batch.weight.cpu(), expected, rtol=1e-5)

            world.run(2)  # some of the keys go stale
            errors = world.random.normal(size=20) * 10.0 ** world.random.integers(-3, 4, 20)
            world.buffer.update_priorities(batch.key, torch.tensor(errors, device=batch.key.device))
            world.reference.update_priorities(steps, errors, formula)
            tree = world.buffer._storage.engine.tree.cpu()
            top = int(world.buffer._storage.index.header["first_leaf"])
            total = sum(step.priority for step in world.reference.live())
            assert tree[top : top + 16].sum() == pytest.approx(total, rel=1e-12)


@pytest.mark.parametrize("strategy", ["future", "final", "episode"])
@pytest.mark.parametrize("sampler", [None, Prioritized()], ids=["uniform", "prioritized"])
def test_hindsight_goals_come_from_the_same_episode(storage, strategy, sampler):
    def reward_fn(achieved, desired):
        return -(achieved - desired).abs().sum(-1)

    relabel = Hindsight(reward_fn, lambda a, d: (a == d).all(-1), strategy, ratio=0.7)
    changed = 0
    for seed in seeds(storage, 12)[: 1 if storage == "interpreted" else None]:
        world = World(storage, GOALS, seed, ring=17, n_step=1, relabel=relabel, sampler=sampler)
        world.run(40).check_contents()
        batch, live = on_host(world.buffer.sample(60)), world.live_by_id()
        for i in range(60):
            got = row(batch, i)
            step = live[int(got["id"])]
            expected, goal = world.reference.transition(step), got["obs"]["desired_goal"]
            if not same(goal, step.obs["desired_goal"]):
                changed += 1
                allowed = world.reference.goals(step, strategy)
                assert any(same(goal, other.next_obs["achieved_goal"]) for other in allowed)
                distance = np.abs(step.next_obs["achieved_goal"] - goal).sum()
                expected |= {n: {**expected[n], "desired_goal": goal} for n in ("obs", "next_obs")}
                missed = not same(step.next_obs["achieved_goal"], step.next_obs["desired_goal"])
                ends = distance == 0 or (expected["terminated"] and missed)
                expected |= {"reward": -distance, "terminated": ends}
                expected["discount"] = 0.75 * (not ends)
                expected["truncated"] = expected["truncated"] and not ends
            assert_matches(got, expected)
    assert changed > 20


def test_updates_reach_only_transitions_that_are_still_there(storage):
    for seed in seeds(storage, 6):
        world = World(storage, LAYOUTS["nested"], seed, ring=12).run(15)
        batch, steps = world.check_sample(16)
        world.run(4)
        states = [world.fresh("state") for _ in steps]
        world.buffer.update(batch.key, state=stacked(states))
        for step, state in zip(steps, states, strict=True):
            step.fields["state"] = state
        world.check_contents()


@pytest.mark.parametrize("layout", ["vector", "stacked", "nested"])
def test_one_launch_and_two_make_the_same_batches(storage, layout, monkeypatch):
    if storage in ("host", "staged"):
        pytest.skip("only kernels on a GPU are launched")

    def batches(most_programs):
        monkeypatch.setattr("rlbuffers.replay.store.gpu.ONE_LAUNCH_PROGRAMS", most_programs)
        buffer = World(storage, LAYOUTS[layout], 4, ring=20, sampler=Prioritized()).run(9).buffer
        return [buffer.sample(size) for size in (33, 2)]

    for one, two in zip(batches(1 << 20), batches(0), strict=True):
        assert_same_batch(one, two)


def test_many_leaves_of_every_kind_are_what_was_added(storage):
    kinds = [("float32", None), ("float32", "float16"), ("uint8", None), ("int64", None)]
    count = 5 if storage == "interpreted" else 40
    obs = {f"{i}": Field((2 * i + 1,), *kinds[i % 4]) for i in range(count)}
    obs |= {f"wide {i}": Field((2, 33 + 2 * i), "int16", stack=2) for i in range(5)}
    world = World(storage, {"obs": obs, "action": Field((), "int64")}, 0, ring=20).run(9)
    for size in (3,) if storage == "interpreted" else (3, 700):
        world.check_sample(size)
