import csv
import json

import gymnasium as gym
import hydra
import numpy as np
import pytest
from omegaconf import OmegaConf
from PIL import Image

from rlbuffers.report.atari_figure import atari_figure
from rlbuffers.report.atari_games import REFERENCES, game_of_rom, parse_id
from rlbuffers.report.atari_methods import find_methods
from rlbuffers.report.atari_scores import compare
from rlbuffers.report.cli import main
from rlbuffers.report.estimates import estimate_over_tasks
from rlbuffers.report.runs import Run, read_run
from rlbuffers.report.summary import summarize
from tests.report.conftest import RETURN, SPEED, write_events, write_run

FIVE = ["BattleZone", "DoubleDunk", "NameThisGame", "Phoenix", "Qbert"]
# Random play scores 0 on both. A human scores 29.6 on Freeway, and 860.5 on Enduro.
PERCENT = {"Freeway": 0.296, "Enduro": 8.605}
SB3 = "stable_baselines3.common.atari_wrappers"
PREPROCESSING = {"_target_": "gymnasium.wrappers.AtariPreprocessing"}


@pytest.fixture
def play(tmp_path):
    """Writes a run for each score, with seeds from 0."""

    def write(env_id, scores, settings=None):
        env_id = f"ALE/{env_id}-v5" if env_id in REFERENCES else env_id
        settings = {"env.id": env_id, "eval.max_episode_steps": 108_000, **(settings or {})}
        first = len(list(tmp_path.glob("run*")))
        return [
            write_run(tmp_path / f"run{first + seed}", seed, score, settings)
            for seed, score in enumerate(scores)
        ]

    return write


@pytest.fixture
def atari(tmp_path, capsys):
    """Runs the command, and returns the rows of `atari.csv` and what was printed."""

    def run():
        main([str(tmp_path), "--out", str(tmp_path / "out"), "--atari"])
        return rows_of(tmp_path / "out" / "atari.csv"), " ".join(capsys.readouterr().out.split())

    return run


def rows_of(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def numbers(row, *keys):
    return pytest.approx([float(row[key]) for key in keys])


def percent(game, *values):
    return [PERCENT[game] * value for value in values]


def methods_of(folders):
    return find_methods([read_run(folder) for folder in folders])


def test_a_sweep_over_games_and_seeds_is_one_method_in_every_output(tmp_path, play, atari):
    play("Freeway", percent("Freeway", 0, 20))
    play("Enduro", percent("Enduro", 100, 400))
    (row,), printed = atari()
    # The middle two of four are Freeway's better draw and Enduro's worse. Both are at their
    # lowest, 0 and 100, in 3 of 16 resamples, and at their highest, 20 and 400, in as many.
    assert numbers(row, "games", "runs", "iqm", "low", "high") == [2, 4, 60, 50, 210]
    assert (row["atari5"], row["flaws"]) == ("", "")
    assert json.loads(row["seeds"]) == {"Enduro": [0, 1], "Freeway": [0, 1]}
    assert "all runs 2 2 0.25 60.0 50.0 210.0 - - -" in printed
    assert "Enduro 2 250.0 100.0 400.0 Freeway 2 10.0 0.0 20.0" in printed
    enduro, _ = rows_of(tmp_path / "out" / "atari_games.csv")
    assert numbers(enduro, "iqm", "low", "high", "human") == [250, 100, 400, 860.5]
    assert all("dqn_zoo" in text for text in (printed, row["reference"], enduro["reference"]))
    Image.open(tmp_path / "out" / "atari.png").verify()


@pytest.mark.parametrize(
    ("scores", "published"),
    [([22_207, -23.6, 11_647, 17_475, 908], 52), ([41_513, -21.0, 18_941, 31_085, 6_563], 103)],
)
def test_atari_5_is_as_published_for_btr_and_one_seed_has_no_interval(
    play, atari, scores, published
):
    for game, score in zip(FIVE, scores, strict=True):
        play(game, [score])
    play("Breakout", [281])
    (row,), printed = atari()
    assert round(float(row["atari5"])) == published
    assert [row[key] for key in ("low", "high", "atari5_low", "atari5_high")] == [""] * 4
    assert "has one seed of each game, so its IQM over games has no interval" in printed


def test_atari_5_takes_the_mean_of_a_games_seeds(play):
    # Battle Zone is at 0, 0, 0 and 396%, for a mean of 99%. The others are random, and add nothing.
    folders = play("BattleZone", [2360] * 3 + [2360 + 3.96 * 34_827.5])
    for game in FIVE[1:]:
        folders += play(game, [REFERENCES[game].random] * 2)
    (comparison,) = compare(methods_of(folders)[0], {})
    # 5.1% of the resamples draw the best seed three times or more, and 0.4% four times.
    expected = [100**0.382 - 1, 0, 298**0.382 - 1]
    assert list(comparison.scores[0].atari_5) == pytest.approx(expected)


def test_games_are_not_resampled():
    assert estimate_over_tasks([[0, 0], [10, 10], [20, 20], [90, 90]]) == (15, 15, 15)


def test_a_game_with_more_seeds_weighs_no_more():
    # The middle half by weight is a quarter of 0 and a quarter of 100. By count, it is all 0.
    assert estimate_over_tasks([[0] * 6, [100] * 2]) == pytest.approx((50, 50, 50))
    # Of 0, 10 and 40, a sixth each, it keeps 0, 1/12 and 1/6; and 1/4 of the 70.
    assert estimate_over_tasks([[40, 0, 10], [70]]).iqm == pytest.approx(
        (10 / 12 + 40 / 6 + 17.5) * 2
    )
    curves = [np.tile([0, 2], (6, 1)), np.tile([100, 4], (2, 1))]
    assert np.array(estimate_over_tasks(curves)) == pytest.approx(np.tile([50, 3], (3, 1)))


def test_methods_with_different_games_are_also_compared_on_those_they_share(play, atari):
    play("Freeway", percent("Freeway", 10, 30), {"batch_size": 1})
    play("Enduro", percent("Enduro", 200), {"batch_size": 1})
    play("Freeway", percent("Freeway", 40, 60), {"batch_size": 2})
    rows, printed = atari()
    assert [row["method"] for row in rows] == ["batch_size=1", "batch_size=2"] * 2
    assert [float(row["iqm"]) for row in rows] == pytest.approx([110, 50, 20, 50])
    assert [bool(row["low"]) for row in rows] == [False, True, True, True]
    assert rows[2]["over"] == "the games that all methods have"
    for note in (
        "different games, so their IQMs do not compare",
        "batch_size=2 lacks Enduro.",
        "batch_size=1 has 1 to 2 seeds a game",
        "batch_size=1 has one seed of Enduro",
        "different numbers of seeds",
    ):
        assert note in printed


def test_methods_without_a_shared_game_or_protocol_say_so(play, atari):
    play("Phoenix", [0])
    play("Pong", [0], {"eval.max_episode_steps": 5000})
    rows, printed = atari()
    assert [row["frames"] for row in rows] == ["108000", "20000"]
    assert "cut off at 20,000 frames (eval.max_episode_steps)" in rows[1]["flaws"]
    for note in (
        "None is in all.",
        "eval.max_episode_steps=5000 * 1 1",
        "* the scores of eval.max_episode_steps=5000 do not compare with published ones",
        "evaluated under different rules",
        "no Atari-5 score, which also needs BattleZone, DoubleDunk, NameThisGame, Qbert.",
    ):
        assert note in printed


def test_other_runs_are_named_and_left_out_of_the_atari_scores_only(tmp_path, play, atari):
    play("Pong", [14.6])
    causes = {
        play("CartPole-v1", [1])[0]: "as CartPole-v1 is not an id of an Atari game",
        play("my_games:Pong-v0", [1])[0]: "as my_games:Pong-v0 is not an id of an Atari game",
        play("ALE/Tetris-v5", [1])[0]: "as Tetris has no reference scores",
        play("ale_py:ALE/Pong", [1])[0]: "not independent",
        play("Pong", [1], {"eval.env.kwargs.game": "boxing"})[0]: "as it was trained on Pong",
    }
    (row,), printed = atari()
    assert numbers(row, "runs", "iqm") == [1, 100]
    for folder, cause in causes.items():
        assert f"Left out of the Atari scores: {folder}, {cause}" in printed
    assert len(rows_of(tmp_path / "out" / "summary.csv")) == 6


def test_without_an_atari_run_the_command_fails(play, atari, capsys):
    play("CartPole-v1", [1])
    with pytest.raises(SystemExit, match="2"):
        atari()
    assert "--atari needs a run on one of the 57 games" in capsys.readouterr().err


def test_ids_are_read_as_ale_registers_them():
    pytest.importorskip("ale_py")
    games = set()
    for spec in gym.registry.values():
        if "ale_py" not in str(spec.entry_point):
            assert parse_id(spec.id) is None
            continue
        kwargs = json.loads(json.dumps(spec.kwargs))
        game = game_of_rom(kwargs.pop("game"))
        assert parse_id(f"ale_py:{spec.id}") == (game, kwargs)
        if parse_id(spec.id) and game in REFERENCES:
            games.add(game)
    assert len(games) == len(REFERENCES) == 57


def test_ids_share_a_method_if_they_make_the_same_emulator(play):
    as_v4 = {"frameskip": 1, "repeat_action_probability": 0}
    folders = play("PongNoFrameskip-v4", [0]) + play("Surround", [0], {"env.kwargs": as_v4})
    folders += play("Boxing", [0]) + play("Pong", [0], {"env.kwargs.game": "up_n_down"})
    methods, _ = methods_of(folders)
    assert {method.label: list(method.games) for method in methods} == {
        "env.kwargs.repeat_action_probability=0 env.kwargs.frameskip=1": ["Pong", "Surround"],
        "env.kwargs.repeat_action_probability=0.25 env.kwargs.frameskip=4": ["Boxing", "UpNDown"],
    }


@pytest.mark.parametrize(
    ("overrides", "sticky", "flaw"),
    [
        ("", 0, None),
        ("env=atari_sticky", 0.25, None),
        ("env=atari_100k +env.kwargs.episodic_life=true env.kwargs.reward_clipping=true", 0, None),
        ("+eval.env.kwargs.repeat_action_probability=0.5", 0.5, None),
        ("+eval.env.kwargs.episodic_life=true", 0, "a lost life ends an episode"),
        ("+eval.env.kwargs.reward_clipping=true", 0, "rewards are clipped"),
        ("eval.max_episode_steps=26999", 0, "cut off at 107,996 frames"),
        ("env.action_repeat=2", 0, "cut off at 60,000 frames"),
        ("+env.kwargs.max_num_frames_per_episode=18000", 0, "cut off at 18,000 frames (ALE's"),
        ("+env.kwargs.max_num_frames_per_episode=400000", 0, "cut off at 120,000 frames"),
    ],
)
def test_the_protocol_is_read_from_the_shipped_configs(tmp_path, overrides, sticky, flaw):
    with hydra.initialize_config_module("rlbuffers.configs", version_base="1.3"):
        config = hydra.compose("config", ["experiment=atari_dqn", *overrides.split()])
    (method,), _ = find_methods([Run(tmp_path, OmegaConf.to_container(config, resolve=True), {})])
    assert method.protocol.sticky == sticky
    assert [flaw in each for each in method.protocol.flaws] == ([True] if flaw else [])


@pytest.mark.parametrize(
    ("settings", "flaws"),
    [
        ({}, ["cut off at 27,000 frames"]),
        ({"env.action_repeat": 4}, []),
        ({"env.wrappers": [PREPROCESSING | {"terminal_on_life_loss": True}]}, []),
        ({"eval.env.wrappers": [PREPROCESSING | {"terminal_on_life_loss": True}]}, ["life"]),
        ({"eval.env.wrappers": [{"_target_": f"{SB3}.AtariWrapper"}]}, ["life", "clipped"]),
        ({"eval.env.wrappers": [PREPROCESSING, {"_target_": f"{SB3}.ClipRewardEnv"}]}, ["clipped"]),
        (
            {"env.wrappers": [PREPROCESSING, {"_target_": "a.TimeLimit", "max_episode_steps": 50}]},
            ["cut off at 200 frames (the wrapper TimeLimit)"],
        ),
        ({"env.wrappers": [PREPROCESSING], "env.kwargs.difficulty": 1}, ["difficulty=1"]),
    ],
)
def test_the_protocol_is_read_from_wrappers(play, settings, flaws):
    folders = play("PongNoFrameskip-v4", [0], {"eval.max_episode_steps": 27_000} | settings)
    (method,), _ = methods_of(folders)
    for expected, flaw in zip(flaws, method.protocol.flaws, strict=True):
        assert expected in flaw


def charted(play, settings):
    folders = play("Freeway", [0], settings) + play("Enduro", percent("Enduro", 80), settings)
    returns = [percent("Freeway", 10, 50), percent("Enduro", 30, 150)]
    for folder, (early, late) in zip(folders, returns, strict=True):
        points = [(RETURN, 40, early), (SPEED, 40, 10), (RETURN, 80, late), (SPEED, 80, 10)]
        write_events(folder, points)
    (method,), _ = methods_of(folders)
    return compare([method], summarize(method.group).run_curves)


def test_the_figure_has_the_final_score_and_normalised_curves(play):
    iqm, _, by_steps, by_seconds, by_game = atari_figure(charted(play, {})).axes
    assert iqm.lines[0].get_xdata() == pytest.approx([40])
    assert by_steps.lines[0].get_xydata() == pytest.approx(np.array([[40, 20], [80, 100]]))
    assert by_seconds.lines[0].get_xdata() == pytest.approx([4, 8])
    assert by_game.lines[0].get_xdata() == pytest.approx([80])


def test_clipped_training_returns_make_no_normalised_curve(play):
    # ALE's vector environment clips unless it is told not to.
    ((_, (score,)),) = charted(play, {"env.vectorization": "native"})
    assert score.by_steps is None
    assert score.no_curve == "in training, rewards are clipped (env.kwargs.reward_clipping)"
