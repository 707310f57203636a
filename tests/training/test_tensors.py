"""The trainer with environments that give tensors."""

import math
from unittest import mock

import pytest
import torch

from rlbuffers import ReplayBuffer
from rlbuffers.envs.collector import Collector
from rlbuffers.training import load_policy
from tests.training.conftest import charts, finish, result_of, start

SMALL = [
    *("experiment=ant_fasttd3", "env=tensors", "env.num_envs=4", "replay_ratio=0.25"),
    *("network.hidden=[16]", "agent.critic_hidden=[24]", "agent.atoms=11", "eval.num_envs=2"),
]
PENDULUMS = "env.id=examples.torch_simulator:Pendulums-v0"
COUNTING = "env.id=tests.training.simulators:Counting-v1"


def on(device):
    return [f"trainer.accelerator={device.type}", f"+env.kwargs.device={device.type}"]


def held(folder):
    path = sorted(folder.glob("checkpoints/step_*/buffer_0.*"))[-1]
    buffer = ReplayBuffer.load(path, "cpu")
    buffer.n_step = 1
    return buffer.get(buffer.keys())


def test_the_example_simulator_is_learned(run, device):
    recipe = ["env.num_envs=8", "total_steps=24000", "replay_ratio=0.125", "batch_size=128"]
    recipe += ["network.hidden=[64,64]", "agent.critic_hidden=[64,64]", "agent.atoms=51"]
    recipe += ["agent.v_min=-800", "agent.v_max=0", "agent.learning_rate=2e-3", "log_every=8000"]
    recipe += ["buffer.capacity=40000", "eval.every=null", "eval.final_episodes=10"]
    assert run(*SMALL, PENDULUMS, *recipe, *on(device))["eval_return"] > -600  # at random, -1200


@pytest.mark.parametrize(
    ("mode", "steps"), [("SameStep", 200), ("NextStep", 152), ("Disabled", 200)]
)
def test_steps_and_episodes_are_right_in_every_mode(run, tmp_path, mode, steps):
    options = [f"+env.kwargs.mode={mode}", "env.clip_rewards=true", "agent.actor_keys=[count]"]
    options += ["buffer.storage=auto"]
    assert run(*SMALL, COUNTING, *options)["eval_return"] == 6
    found, batch = charts(tmp_path), held(tmp_path)
    assert {value for _, value in found["charts/episodic_return"]} == {6}
    assert {value for _, value in found["charts/episodic_length"]} == {3}
    assert len(batch.key) == steps
    assert torch.equal(batch.next_obs["count"], batch.obs["count"] + 1)
    assert torch.equal(batch.truncated, batch.next_obs["secret"][:, 0] == 30)
    assert (batch.reward.unique().tolist(), batch.action.abs().max() <= 1) == ([1], True)


def test_a_simulator_without_final_observations_is_told_the_remedy(command, tmp_path):
    arguments = [*SMALL, COUNTING, "+env.kwargs.final=null"]
    code, output = command(*arguments)
    assert (code, 'set missing_final="drop"' in output) == (1, True)
    assert command(*arguments, "buffer.missing_final=drop")[0] == 0
    assert held(tmp_path).next_obs["count"].max() == 2


def test_an_exploding_robot_costs_only_the_steps_that_hold_it(run, tmp_path):
    assert run(*SMALL, "env.id=tests.training.simulators:Exploding-v1")["eval_return"] < 0
    found, agent = charts(tmp_path), load_policy(tmp_path).agent
    assert found["buffer/dropped"][-1] == (200, 10)  # five NaNs, each in two steps
    assert found["buffer/size"][-1] == (200, 190)
    assert all(math.isfinite(value) for _, value in found["losses/critic_loss"])
    assert max(value.abs().max() for value in agent.state_dict().values()) < 1000


def test_a_nan_does_not_stay_in_a_recurrent_state(run, tmp_path):
    batched = ["env=tensors", "env.id=tests.training.simulators:Batched-v1", "env.num_envs=4"]
    run(*batched, "agent=drqn", "network.normalize=true", "eval.every=null")
    assert charts(tmp_path)["buffer/dropped"][-1] == (200, 10)
    assert held(tmp_path).state.isfinite().all()


def test_a_run_resumes(run, tmp_path, device):
    run(*SMALL, PENDULUMS, *on(device))
    before = held(tmp_path)
    assert run(*SMALL, PENDULUMS, *on(device), "resume=auto", "total_steps=280")["updates"] == 59
    after = held(tmp_path)
    assert torch.equal(after.obs.view(4, 70, 3)[:, :50], before.obs.view(4, 50, 3))
    assert after.truncated.view(4, 70)[:, 49].all()


def test_two_ranks_train(tmp_path):
    finish(start(*SMALL, PENDULUMS, "trainer.devices=2", f"hydra.run.dir={tmp_path}"))
    assert result_of(tmp_path)["env_steps"] == 200
    assert len(list(tmp_path.glob("checkpoints/step_*200/buffer_*"))) == 2


@pytest.mark.gpu
def test_the_host_neither_waits_nor_reads_within_an_interval(run):
    step, profiled = Collector.step, []

    def watched(self, interval):
        if interval.env_steps != 176:  # after the first audit of each variant
            return step(self, interval)
        with torch.profiler.profile() as profile:
            for _ in range(5):
                with torch.profiler.record_function("step"):
                    step(self, interval)
        assert self._pacer._learner.captured and self.rollout._store.captured
        events = profile.events()
        end = max(e.time_range.end for e in events if e.name == "step" and e.device_type.value == 0)
        profiled.extend(e.name for e in events if "Memcpy" in e.name or e.time_range.start < end)

    with mock.patch.object(Collector, "step", watched):
        run(*SMALL, PENDULUMS, *on(torch.device("cuda")))
    assert profiled.count("cudaGraphLaunch") == 15  # acting, an update and adding
    assert not [name for name in profiled if "Synchronize" in name or "DtoH" in name]


def test_brax_has_true_final_observations_and_evaluation_episodes_that_differ(tmp_path):
    """In a process of its own, since JAX's threads would make later forks unsafe."""
    pytest.importorskip("jaxlib")
    task = ["env=brax", "env.id=Brax/inverted_pendulum", "+env.kwargs.episode_length=18"]
    task += ["random_steps=200", f"hydra.run.dir={tmp_path}"]
    # A pole's return is a whole number. So its episodes are told apart by where they start.
    task += ["eval.every=null", "eval.num_envs=3", "eval.final_episodes=12"]
    small = [each for each in SMALL if each != "env=tensors"]
    output = finish(start(*small, *task, launcher=["-m", "tests.training.on_jax"]))
    assert "The last evaluation had 12 different starts." in output
    assert {"brax", "jax"} <= result_of(tmp_path)["versions"].keys()
    batch = held(tmp_path)
    assert batch.terminated.any() and batch.truncated.any()
    # An episode is terminated by a pole that leans more than 0.2, and starts within 0.01.
    assert torch.equal(batch.next_obs[:, 1].abs() > 0.2, batch.terminated)
    assert batch.next_obs[batch.truncated].abs().amax(1).min() > 0.011


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([COUNTING, "agent.actor_keys=[speed]"], "actor_keys is ['speed']"),
        ([PENDULUMS, "env.vectorization=sync"], "exists only as a vector"),
    ],
)
def test_bad_input_gets_a_short_message(command, arguments, message):
    code, output = command(*SMALL, *arguments)
    assert (code, message in output) == (2, True)
