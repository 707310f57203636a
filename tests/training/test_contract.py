"""What the trainer promises to an agent, and asks of it."""

from unittest import mock

import numpy as np
import pytest
import torch
from gymnasium import spaces

from rlbuffers.agents import DQN, SAC, TD3
from rlbuffers.graphs.cache import CacheEntry
from rlbuffers.training import load_policy
from rlbuffers.training.config.schema import checked_config, resolved
from tests.training import outside
from tests.training.conftest import charts, compose
from tests.training.outside import STEPS, agent, env


def test_capture_is_not_inherited_over_an_override(run, tmp_path, device):
    options = ["total_steps=244", "replay_ratio=1", f"trainer.accelerator={device.type}"]
    assert run(*agent("EveryTenth"), *options)["updates"] == 200
    assert load_policy(tmp_path).agent.acted == 20

    class Mixin:
        def act(self): ...

    classes = (DQN, outside.Diverging, outside.EveryTenth, type("Mixed", (Mixin, DQN), {}))
    assert [kind.capturable for kind in classes] == [True, True, False, False]


def test_a_python_number_that_on_step_sets_reaches_the_update(run, tmp_path, device):
    options = ["env.num_envs=10", "replay_ratio=1", f"trainer.accelerator={device.type}"]
    run(*agent("Scheduled"), *options)
    found = charts(tmp_path)
    assert [value for _, value in found["losses/scale"]] == [1, 1, 2.5, 3]
    assert [step for step, _ in found["losses/loss_0"]] == [80, 120, 160]


@pytest.mark.parametrize(("kind", "repeats"), [("Steady", True), ("ThreeOptimizers", False)])
def test_only_an_agent_that_declares_itself_steady_skips_the_guards(run, kind, repeats):
    real = CacheEntry.repeat
    with mock.patch.object(CacheEntry, "repeat", autospec=True, side_effect=real) as repeat:
        run(*agent(kind), "env.num_envs=1", "replay_ratio=1")
    assert (repeat.call_count > 100) if repeats else not repeat.called
    assert (DQN.steady, outside.Diverging.steady) == (True, False)


@pytest.mark.gpu
def test_an_agent_that_is_not_as_steady_as_it_says_ends_the_run(command):
    long = ["total_steps=400", "log_every=400", "eval.every=null", "replay_ratio=1"]
    code, output = command(*agent("Unsteady"), *long, "trainer.accelerator=cuda")
    assert (code, "reads self.scale" in output, "steady" in output) == (1, True, True), output


def test_states_are_paired_by_name(run, tmp_path, device):
    run(STEPS, *agent("Swapping"), f"trainer.accelerator={device.type}")
    found = charts(tmp_path)
    assert {value for _, value in found["losses/wrong"]} == {0}
    assert found["losses/seen"][-1][1] > 0


def test_a_state_of_another_structure_is_named(command):
    code, output = command(STEPS, *agent("Forgetful"))
    assert (code, "act returned state as {'h': [1]}, but initial_state gave" in output) == (1, True)


@pytest.mark.parametrize(
    ("what", "message"),
    [
        ("network", "weights in self.parts.kept[0].weight, which no checkpoint would hold"),
        ("optimizer", "an optimiser in self.parts.kept[0]"),
        ("state", "has _extra_state, which a checkpoint could not load"),
    ],
)
def test_what_cannot_be_saved_is_refused(command, tmp_path, what, message):
    code, output = command(*agent("Hiding"), f"+agent.what={what}")
    assert (code, message in output, (tmp_path / "config.yaml").exists()) == (2, True, False), (
        output
    )


@pytest.mark.parametrize("noisy", [False, True])
def test_batch_norm_acts_in_eval_mode_and_its_statistics_reach_the_target(
    run, tmp_path, device, noisy
):
    network = [
        "~network",
        "+network._target_=tests.training.outside.BatchNormed",
        f"agent.noisy={noisy}",
    ]
    one = ["env.num_envs=1", "agent.target_period=1", f"trainer.accelerator={device.type}"]
    updates = run(*network, *one)["updates"]
    dqn = load_policy(tmp_path).agent
    online, target = dqn.online[0][1], dqn.target[0][1]
    torch.testing.assert_close(online.state_dict(), target.state_dict())
    assert online.num_batches_tracked == 2 * updates  # obs and next_obs; acting adds none


@pytest.mark.parametrize("kind", [SAC, TD3])
@pytest.mark.parametrize(
    "space", [spaces.Box(0.4, 1, (1,)), spaces.Box(0.7, 1.1, (1,), np.float64)]
)
def test_every_action_is_inside_its_box(kind, space):
    learner = kind(spaces.Box(-1, 1, (1,)), space)
    for bias in (-99, 99):
        learner.actor[1].bias.data[0] = bias
        with torch.no_grad():
            action = learner.act(torch.zeros(1, 1), None, None, False)[0][0].numpy()
        assert action.astype(space.dtype) in space
        assert action == pytest.approx(space.low if bias < 0 else space.high)


def test_an_observation_that_is_not_finite_is_named_at_once_and_in_the_failure(command):
    with pytest.warns(RuntimeWarning, match=r"At step 50, environment [01] gave nan in obs\.speed"):
        code, output = command(env("Exploding"), "env.num_envs=2", "batch_size=256")
    assert code == 1
    assert "td_loss is nan" in output
    assert "At step 50, environment" in output.splitlines()[-1]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], (0.997, 5, 0.25)),
        (["agent=sac", "env.id=Pendulum-v1"], (0.99, 1, 1.0)),
        (["experiment=pendulum_td3"], (0.98, 1, 1.0)),
        (["experiment=pong_dqn"], (0.99, 8, 0.125)),
    ],
)
def test_each_agent_brings_its_defaults(overrides, expected):
    config = checked_config(resolved(compose(*overrides)))
    assert (config.buffer["gamma"], config.buffer["n_step"], config.replay_ratio) == expected
