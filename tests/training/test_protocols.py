"""What training does to episodes and rewards, and what an evaluation scores."""

import numpy as np
import pytest
import torch

from rlbuffers import ReplayBuffer
from rlbuffers.envs.rollout import ArrayRollout
from rlbuffers.training import load_policy, train
from rlbuffers.training.config.envs import opened
from rlbuffers.training.config.schema import checked_config, resolved
from rlbuffers.training.errors import UsageError
from tests.training.conftest import charts, compose, finish, result_of, start
from tests.training.outside import STEPS, agent, callback, env
from tests.training.recorded import loaded

BONUS = "{_target_:tests.training.outside.Bonus}"


def transitions(folder):
    path = sorted(folder.glob("checkpoints/step_*/buffer_0.*"))[-1]
    buffer = ReplayBuffer.load(path, device="cpu")
    buffer.n_step = 1
    batch = buffer.get(buffer.keys())
    columns = (batch.obs.flatten(1), batch.next_obs.flatten(1), batch.reward, batch.terminated)
    return set(map(tuple, torch.column_stack(columns).tolist())), buffer.stats()


@pytest.mark.parametrize("shaping", ["+env.kwargs.episodic_life", "env.kwargs.reward_clipping"])
def test_an_atari_evaluation_scores_whole_unclipped_games(shaping, tmp_path):
    def returns(name, *overrides):
        game = ["experiment=pong_dqn", "env.id=ALE/SpaceInvaders-v5", "env.num_envs=1"]
        random = ["eval.epsilon=1", "total_steps=1", "network.convolutions=[[1,8,8]]"]
        return train(compose(*game, *random, *overrides), tmp_path / name)["eval_returns"]

    plain = returns("plain")
    assert returns("shaped", f"{shaping}=true") == plain
    on_purpose = f"+eval.env.kwargs.{shaping.rpartition('.')[2]}=true"
    assert sum(returns("on purpose", on_purpose)) < 0.7 * sum(plain)


@pytest.mark.parametrize(
    ("overrides", "charted", "scored"),
    [
        ([STEPS, f"env.wrappers=[{BONUS}]"], 510, 10),
        ([STEPS, f"eval.env.wrappers=[{BONUS}]"], 10, 510),
        ([STEPS, "+eval.env.kwargs.length=7"], 10, 14),
        ([env("Clipped")], 5, 10),
    ],
)
def test_an_evaluation_differs_from_the_task_only_on_purpose(
    run, tmp_path, overrides, charted, scored
):
    result = run(*overrides)
    assert (result["eval_returns"], result["eval_return"]) == ([scored] * 2, scored)
    assert charts(tmp_path)["charts/episodic_return"][0][1] == charted
    assert (result["device"], result["versions"]["torch"][:4]) == ("cpu", torch.__version__[:4])
    assert result_of(tmp_path) == result


def test_a_wrapper_that_ends_evaluation_episodes_early_is_warned_of(run):
    with pytest.warns(RuntimeWarning, match="Set eval.env.wrappers"):
        run(STEPS, "env.wrappers=[{_target_:tests.training.outside.EndEarly}]")


@pytest.mark.filterwarnings("ignore:An evaluation episode was cut off")
def test_each_evaluation_episode_has_its_own_limit(run):
    limits = ["eval.max_episode_steps=10", "eval.num_envs=2", "eval.final_episodes=10"]
    returns = run(env("Uneven"), *limits)["eval_returns"]
    assert (len(returns), set(returns)) == (10, {18, 20})


@pytest.mark.parametrize("epsilon", [0, 0.4])
def test_epsilon_is_the_share_of_random_actions(run, epsilon):
    result = run(
        env("Choices"), *agent("Zero"), f"eval.epsilon={epsilon}", "eval.final_episodes=200"
    )
    assert result["eval_return"] == pytest.approx(5 * epsilon / 2, rel=0.2)


@pytest.mark.parametrize("vectorization", ["sync", "async"])
def test_a_lost_life_ends_the_bootstrap_but_not_the_game(run, tmp_path, vectorization):
    options = ["env.life_loss=true", f"env.vectorization={vectorization}", "env.num_envs=2"]
    assert run(env("Lives"), *options)["eval_return"] == 10
    held, stats = transitions(tmp_path)
    assert held == {(t, t + 1, 2, t + 1 in (2, 4, 5)) for t in range(5)}
    assert (stats["size"], stats["breaks"]) == (200, 0)
    assert {value for _, value in charts(tmp_path)["charts/episodic_return"]} == {10}


@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
def test_every_lost_life_of_a_real_game_is_an_end(mode):
    overrides = ["env=atari_100k", "env.id=ALE/Breakout-v5", f"env.kwargs.autoreset_mode={mode}"]
    with opened(checked_config(resolved(compose(*overrides))).env, 2) as envs:
        buffer = ReplayBuffer.for_env(envs, 4000, frame_stack=4, device="cpu")
        rollout = ArrayRollout(envs, buffer, life_loss=True)
        rollout.reset(0)
        games = []
        while len(games) < 2:
            games += rollout.step(np.array([1, 1]))
            rollout.store()
    assert {game.env for game in games} == {0, 1}
    assert buffer.stats()["breaks"] == 0
    assert 10 <= buffer.get(buffer.keys()).terminated.sum() <= 12
    assert len(buffer) >= sum(game.length for game in games)


def test_the_atari_protocols_reach_the_emulator():
    sticky, short = (
        checked_config(
            resolved(
                compose(
                    "experiment=pong_dqn",
                    f"env={name}",
                    "total_steps=${oc.select:env.total_steps,7}",
                )
            )
        )
        for name in ("atari_sticky", "atari_100k")
    )
    assert (short.total_steps, short.env.life_loss, sticky.env.life_loss) == (100_000, True, False)
    frames = []
    for config in (
        sticky,
        short,
        checked_config(resolved(compose("env=atari_sticky", "env.action_repeat=2"))),
    ):
        with opened(config.env, 2) as envs:
            first = envs.reset(seed=0)[1]["episode_frame_number"]
            frames.append(
                (
                    first.max() > 1,
                    (envs.step(np.zeros(2, int))[4]["episode_frame_number"] - first)[0],
                )
            )
    assert frames == [(False, 4), (True, 4), (False, 2)]


def test_an_action_is_repeated_until_the_episode_ends(run, tmp_path):
    assert run(STEPS, "env.action_repeat=2")["eval_return"] == 10
    assert transitions(tmp_path)[0] == {(0, 2, 4, 0), (2, 4, 4, 0), (4, 5, 2, 1)}


def test_an_environment_may_write_each_observation_over_the_last(run, tmp_path):
    run(env("Cut"), "env.frame_stack=2")
    assert transitions(tmp_path)[0] == {(0, 0, 0, 1, 2, 0), (0, 1, 1, 2, 2, 0), (1, 2, 2, 3, 2, 0)}


def test_observations_are_normalised_by_statistics_that_evaluations_leave_alone(
    run, tmp_path, device
):
    run(STEPS, "network.normalize=true", f"trainer.accelerator={device.type}")
    policy = load_policy(tmp_path)
    policy([1000.0])
    online, target = (
        network[0].parts[0][0] for network in (policy.agent.online, policy.agent.target)
    )
    assert online is target
    assert [online.count.item(), online.mean.item(), online.var.item()] == pytest.approx(
        [200, 2, 2]
    )
    assert online(torch.tensor([[4.0], [1e6]]))[:, 0].tolist() == pytest.approx([2**0.5, 10])


def test_ranks_share_their_statistics_and_a_critics_action_has_none(tmp_path):
    overrides = ["experiment=pendulum_sac", "network.normalize=true", "trainer.devices=2"]
    finish(start(*overrides, callback("Keep", folder=tmp_path), f"hydra.run.dir={tmp_path}"))
    first, second = (torch.load(tmp_path / f"kept_{rank}.pt")["weights"] for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert [count.tolist() for name, count in first.items() if name.endswith("count")] == [
        [200] * 3
    ] * 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (env("Normalized"), "network.normalize=true"),
        ("env.life_loss=true", 'needs info["lives"]'),
        ("env.action_repeat=2 env.vectorization=native", "needs env.vectorization=sync"),
        ("experiment=taxi_dqn network.normalize=true", "a Box in that space"),
        ("eval.epsilon=2", "eval.epsilon must be a number from 0 to 1"),
        (f"{STEPS} +eval.env.kwargs.discrete=true", "eval.env gives the observation_space"),
        (
            "experiment=pendulum_sac eval.env.wrappers=[] env.wrappers="
            "[{_target_:gymnasium.wrappers.RescaleAction,min_action:-1,max_action:1}]",
            "eval.env takes the actions Box(-2.0, 2.0",
        ),
        ("experiment=pendulum_sac +eval.env.kwargs.g=nan", "a reward is not finite"),
        (
            "env.wrappers=[{_target_:tests.training.outside.Padded,shape:[0]}]",
            "env.wrappers[0] cannot",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused(command, arguments, message):
    code, output = command(*arguments.split())
    assert (code, message in output, len(output.splitlines())) == (2, True, 1), output


def test_a_wrapper_gets_the_tuple_that_it_asks_for(run, tmp_path):
    run(STEPS, "env.wrappers=[{_target_:tests.training.outside.Padded,shape:[2]}]")
    assert (0, 0, 1, 1, 2, 0) in transitions(tmp_path)[0]


def test_the_emulators_of_evaluations_wait_for_the_first_one(tmp_path):
    game = ["experiment=pong_dqn", "env.num_envs=2", "network.convolutions=[[1,8,8]]"]
    scoring = ["eval.num_envs=3", "eval.final_episodes=3", "eval.max_episode_steps=2"]
    with loaded(tmp_path / "lazy", *game, *scoring) as run:
        assert run.evaluator is None
        with pytest.warns(RuntimeWarning, match="cut off"):
            assert run.evaluate(final=True) == [0, 0, 0]
        assert run.evaluator.envs.num_envs == 3
    with pytest.raises(UsageError, match="gives the observation_space"):
        train(compose(*game, "+eval.env.kwargs.img_width=42"), tmp_path / "refused")
