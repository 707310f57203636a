"""Environments as people write them train, and their evaluations can be trusted."""

import sys

import pytest

from rlbuffers.training import train
from rlbuffers.training.config.envs import find_spec
from rlbuffers.training.config.schema import checked_config, resolved
from rlbuffers.training.errors import UsageError
from tests.training.conftest import charts, compose
from tests.training.outside import STEPS
from tests.training.test_tensors import SMALL, held

WEIGHTED = "env.wrappers=[{_target_:tests.training.habits.Weighted}]"


def env(name):
    return f"env.id=tests.training.habits:{name}-v2"


def agent(name):
    return ["~agent", f"+agent._target_=tests.training.habits.{name}"]


@pytest.mark.parametrize("vectorization", ["sync", "async"])
@pytest.mark.parametrize("name", ["Boxed", "Contacts"])
def test_a_boxed_reward_and_an_uneven_info_train(run, tmp_path, name, vectorization):
    assert run(env(name), f"env.vectorization={vectorization}")["eval_returns"] == [10, 10]
    assert held(tmp_path).reward.tolist() == [2] * 200


@pytest.mark.parametrize("mode", ["SameStep", "Disabled"])  # on the device, and through the host
def test_a_simulators_rewards_may_be_a_column(run, tmp_path, mode):
    options = [f"+env.kwargs.mode={mode}", "buffer.storage=auto"]
    assert run(*SMALL, env("Column"), *options)["eval_returns"] == [6, 6]
    assert held(tmp_path).reward.tolist() == [2] * 200


def test_a_vector_reward_is_scored_as_its_wrapper_weighs_it(run, tmp_path):
    assert run(env("Boxed"), "+env.kwargs.parts=2", WEIGHTED)["eval_returns"] == [15, 15]
    assert charts(tmp_path)["charts/episodic_return"][0][1] == 15


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([env("Boxed"), "+env.kwargs.parts=2", WEIGHTED, "eval.env.wrappers=[]"], "shape (2,)"),
        ([STEPS, "+eval.env.kwargs.crash_at=3"], "the simulator is gone"),
        ([STEPS, *agent("OnlyExplores")], "no greedy action"),
    ],
)
def test_an_evaluation_that_will_fail_does_so_before_training(
    command, tmp_path, overrides, message
):
    code, output = command(*overrides)
    assert (code, message in output, len(output.splitlines())) == (2, True, 1), output
    assert not (tmp_path / "config.yaml").exists()


def test_the_rehearsal_of_an_evaluation_changes_no_result(tmp_path, monkeypatch):
    def outcome(name):
        config = compose(env("Lottery"), "+env.kwargs.counts=true", *agent("Restless"))
        returns, steps = train(config, tmp_path / name)["eval_returns"], held(tmp_path / name)
        return returns, steps.action.tolist(), steps.reward.tolist()

    rehearsed = outcome("with")
    monkeypatch.setattr("rlbuffers.training.run.rehearse", lambda *_: None)
    assert outcome("without") == rehearsed


@pytest.mark.filterwarnings("ignore:An evaluation episode was cut off")
@pytest.mark.parametrize(
    "overrides",
    [
        ["env.vectorization=async"],  # forked workers start with equal global generators
        ["+env.kwargs.own=true", "+env.kwargs.length=0", "eval.max_episode_steps=1"],
    ],
)
def test_twelve_episodes_on_three_environments_differ(run, overrides):
    twelve = ["eval.num_envs=3", "eval.final_episodes=12", "total_steps=4"]
    assert len(set(run(env("Lottery"), *twelve, *overrides)["eval_returns"])) == 12


@pytest.mark.parametrize(
    ("name", "steps"), [("atari", 5_000), ("atari_sticky", 108_000), ("atari_100k", 108_000)]
)
def test_breakout_leaves_the_length_of_a_game_to_a_protocol(name, steps):
    """A step has a frame at least, so the emulator's limit of 108,000 frames comes first."""
    config = checked_config(resolved(compose("experiment=breakout_dqn", f"env={name}")))
    assert config.eval.max_episode_steps == steps


@pytest.mark.parametrize(
    "name", ["FetchReach-v4", "HandReach-v3", "PointMaze_UMaze-v3", "AdroitHandDoor-v1"]
)
def test_an_id_of_gymnasium_robotics_names_its_extra(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnasium_robotics", None)
    monkeypatch.setattr("gymnasium.registry", {})
    with pytest.raises(UsageError, match=r'pip install ".\[robotics\]"'):
        find_spec(name)
    assert find_spec("tests.training.habits:FetchPushHard-v2").name == "FetchPushHard"
