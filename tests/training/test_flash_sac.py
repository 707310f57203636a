"""`agent=flashsac` through the trainer, which feeds its reward scale from every source of steps."""

import inspect

import numpy as np
import pytest
import torch

from rlbuffers import Field, ReplayBuffer
from rlbuffers.agents import DrQV2, FlashSAC, RewardScale
from rlbuffers.training import load_policy
from rlbuffers.training.config.schema import resolved
from rlbuffers.training.returns import ReturnFeed, decayed_sums
from tests.training.conftest import compose, finish, result_of, start
from tests.training.outside import callback
from tests.training.test_actors import actors  # noqa: F401
from tests.training.test_compiling import opened
from tests.training.test_drawing import saved_buffer

pytestmark = pytest.mark.filterwarnings("error:.*not (compiled|captured)")

SMALL = ["agent=flashsac", "agent.actor_width=32", "agent.critic_width=32", "agent.blocks=1"]
PENDULUM = [*SMALL, "env.id=Pendulum-v1", "+env.kwargs.max_episode_steps=7"]


def statistics_in(folder):
    scale = load_policy(folder).agent.reward_scale
    return [*scale.sums.tolist(), scale.largest.item()]


def statistics_of(rings, gamma=0.99):
    """Each ring is a list of (reward, ended)."""
    returns = []
    for ring in rings:
        latest = 0
        for reward, ended in ring:
            latest = reward + gamma * latest * (not ended)
            returns.append(latest)
    sums = [len(returns), sum(returns), np.square(returns).sum(), np.abs(returns).max()]
    return pytest.approx(sums, rel=1e-6)


def rings_in(folder):
    """The steps of a run's buffer. Its checkpoint has ended the episodes that were open."""
    buffer = saved_buffer(folder)
    steps = buffer.get(buffer.keys(), length=1)
    rings = steps.reward[:, 0].split(buffer.ring_sizes().tolist())
    return [[(r, i % 7 == 6) for i, r in enumerate(ring.tolist())] for ring in rings]


@pytest.mark.parametrize(("name", "agent"), [("flashsac", FlashSAC), ("drqv2", DrQV2)])
def test_the_agents_file_has_the_defaults_of_the_class(name, agent):
    settings = resolved(compose(f"agent={name}"))["agent"]
    parameters = inspect.signature(agent).parameters
    del settings["_target_"]
    np.testing.assert_equal(settings, {key: parameters[key].default for key in settings})


def test_it_learns_pendulum(run):
    recipe = ["env.id=Pendulum-v1", "env.num_envs=1", "batch_size=128", "agent.learning_rate=1e-3"]
    length = ["total_steps=7000", "learning_starts=1000", "log_every=1000", "buffer.capacity=1e4"]
    result = run(*SMALL, *recipe, *length, "eval.every=null", "eval.final_episodes=10")
    assert result["eval_return"] > -500  # at random, -1200


@pytest.mark.parametrize("length", [1, 2, 7, 64])
def test_decayed_sums_are_those_of_a_loop(length):
    terms, decay = torch.rand(2, length, 3).double()
    expected = [torch.ones(3).double()]
    for term, factor in zip(terms, decay, strict=True):
        expected.append(term + factor * expected[-1])
    torch.testing.assert_close(decayed_sums(terms, decay, expected[0]), torch.stack(expected[1:]))


def test_the_scale_has_each_environments_returns_and_survives_a_resume(run, tmp_path, device):
    options = [*PENDULUM, "buffer.n_step=3", f"trainer.accelerator={device.type}"]
    run(*options, "buffer/sampler=prioritized")
    before = statistics_in(tmp_path)
    assert before == statistics_of(rings_in(tmp_path))
    assert len(saved_buffer(tmp_path).priorities(saved_buffer(tmp_path).keys()).unique()) > 10
    run(*options, "buffer/sampler=prioritized", "resume=auto", "total_steps=240")
    assert statistics_in(tmp_path)[0] == 240


@pytest.mark.parametrize(("mode", "steps"), [("SameStep", 50), ("NextStep", 38)])
@pytest.mark.parametrize("as_arrays", [False, True])
def test_a_simulators_clipped_rewards_count_and_its_resets_do_not(
    run, tmp_path, monkeypatch, mode, steps, as_arrays
):
    if as_arrays:  # as when the simulator is on another device than the learner
        monkeypatch.setattr("rlbuffers.training.build.autoreset_of", lambda _: None)
    env = ["env=tensors", "env.id=tests.training.simulators:Counting-v1", "env.num_envs=4"]
    options = [f"+env.kwargs.mode={mode}", "env.clip_rewards=true", "buffer.gamma=0.5"]
    run(*SMALL, *env, *options, "agent.actor_keys=[count]", "replay_ratio=0.25")
    ring = [(1, step % 3 == 2) for step in range(steps)]
    assert statistics_in(tmp_path) == statistics_of([ring] * 4, gamma=0.5)


def test_an_exploding_robot_stays_out_of_batch_norm_by_default(run, tmp_path):
    env = ["env=tensors", "env.id=tests.training.simulators:Exploding-v1", "env.num_envs=4"]
    run(*SMALL, *env, "replay_ratio=0.25", "eval.every=null")
    assert max(value.abs().max() for value in load_policy(tmp_path).agent.actor.buffers()) < 1000


def test_a_lone_huge_reward_of_a_simulator_counts_as_twice_the_crowds_return(device):
    fields = {"obs": Field((1,), "float32"), "action": Field((1,), "float32")}
    buffer = ReplayBuffer(4000, fields, num_envs=300, gamma=0.5, device=device)
    feed = ReturnFeed(scale := RewardScale(5).to(device), buffer, capture=True, robust=True)
    for step in range(30):
        reward = torch.full((300,), 5.0, device=device)
        reward[2 * step : 2 * step + 2] = 1e12 * (step > 24)  # a crowd is three robots
        feed.add_step(reward, torch.zeros(300, dtype=torch.bool, device=device))
    assert feed.add_step.captured
    assert scale.largest.item() == pytest.approx(20)


def test_a_run_on_a_simulator_keeps_its_scale_through_explosions(run, tmp_path):
    env = ["env=tensors", "env.id=tests.training.simulators:Exploding-v1", "env.num_envs=4"]
    run(*SMALL, *env, "+env.kwargs.jackpot=1e12", "replay_ratio=0.25", "eval.every=null")
    assert 10 < statistics_in(tmp_path)[-1] < 2 * 50 * 17  # a step costs at most 17


def test_the_reward_of_a_relabelled_goal_fits_before_any_is_reached(run, tmp_path):
    task = ["env.id=PointMaze_Large-v3", "env.num_envs=1", "eval.max_episode_steps=5"]
    hindsight = ["buffer/relabel=hindsight", "buffer.relabel.terminated_fn=null"]
    with pytest.warns(match="cut off"):
        run(*SMALL, *task, *hindsight, "total_steps=60")
    assert statistics_in(tmp_path) == [60, 0, 0, 1]


def test_init_from_takes_the_weights_but_starts_the_rates_and_the_scale_afresh(run, tmp_path):
    run(*PENDULUM, "agent.decay_updates=100")
    with opened(tmp_path / "new", torch.device("cpu"), *PENDULUM, f"init_from={tmp_path}") as new:
        agent, saved = new.agent, load_policy(tmp_path).agent
        assert torch.equal(agent.critics.network.bias, saved.critics.network.bias)
        assert (agent.policy_due.count, agent.reward_scale.divisor()) == (0, 1)


def test_the_plain_layers_of_another_agents_experiment_are_refused(command):
    code, output = command("experiment=halfcheetah_sac", "agent=flashsac")
    assert (code, "network.hidden=[]" in output) == (2, True)


def test_a_prefill_counts_as_played(run, tmp_path):
    rewards, ended = np.arange(3000.0), np.arange(3000) % 10 == 9
    obs = np.zeros((3000, 3), np.float32)
    arrays = {"observations": obs, "next_observations": obs, "actions": obs[:, :1]}
    arrays |= {"rewards": rewards, "terminals": np.zeros_like(ended), "timeouts": ended}
    np.savez(file := tmp_path / "data.npz", **arrays)
    one_step = ["total_steps=1", "env.num_envs=1", "buffer.capacity=4000"]
    run(*PENDULUM, f"prefill={file}", *one_step)
    own_reward = rings_in(tmp_path)[0][-1][0]
    expected = statistics_of([zip(rewards, ended, strict=True), [(own_reward, False)]])
    assert statistics_in(tmp_path) == expected


def test_ranks_keep_equal_weights_and_one_scale(tmp_path):
    options = ["trainer.devices=2", callback("Keep", folder=tmp_path)]
    output = finish(start(*PENDULUM, *options, f"hydra.run.dir={tmp_path}"))
    first, second = (torch.load(tmp_path / f"kept_{rank}.pt")["weights"] for rank in range(2))
    shared = [name for name in first if "running_" not in name]
    assert all(torch.equal(first[name], second[name]) for name in shared)
    assert (statistics_in(tmp_path)[0], "not captured" in output) == (200, False)


def test_the_steps_of_actors_count_once_and_in_order(actors, tmp_path):  # noqa: F811
    chunks = ["actors.chunk_steps=5", "env.num_envs=2", "~env.kwargs.folder"]
    finish(actors(*PENDULUM, *chunks))
    assert result_of(tmp_path / "run")["updates"] > 100
    assert statistics_in(tmp_path / "run") == statistics_of(rings_in(tmp_path / "run"))
