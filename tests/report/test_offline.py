"""Runs that learn from data, in the report."""

from rlbuffers.report.atari_protocol import training_flaws
from rlbuffers.report.figure import curves_figure
from rlbuffers.report.groups import group_runs
from rlbuffers.report.runs import read_run
from rlbuffers.report.summary import summarize
from tests.report.conftest import RETURN, SPEED, write_events, write_run

SPEEDS = [(SPEED, 40, 20), (SPEED, 80, 10)]
EVALUATIONS = [("eval/return", 30, 5), ("eval/return", 80, 7)]


def test_an_offline_run_has_its_evaluations_by_updates_in_a_row_of_its_own(tmp_path):
    offline = write_run(tmp_path / "offline", settings={"offline": True})
    write_events(offline, SPEEDS + EVALUATIONS)
    write_events(online := write_run(tmp_path / "online"), [*SPEEDS, *EVALUATIONS, (RETURN, 80, 1)])
    groups, _ = group_runs([read_run(offline), read_run(online)])
    assert [group.label for group in groups] == ["offline=true", "offline=false"]
    first, _, second, _ = axes = curves_figure([summarize(group) for group in groups]).axes
    assert (first.get_xlabel(), first.get_ylabel()) == ("updates, offline", "evaluation return")
    assert (second.get_xlabel(), second.get_ylabel()) == ("environment steps", "training return")
    points = [each.lines[0].get_xydata().tolist() for each in axes[:3]]
    assert points == [[[30, 5], [80, 7]], [[1.5, 5], [6, 7]], [[80, 1]]]
    assert training_flaws(groups[0].runs[0].config)  # so it is in no curve over Atari's games


def test_a_short_label_names_offline_before_other_settings(tmp_path, report):
    others = {"total_steps": 7, "batch_size": 7, "replay_ratio": 7, "demonstrations": None}
    write_run(tmp_path / "a", settings=others | {"offline": True})
    write_run(tmp_path / "b", settings={key: 3 for key in others} | {"demonstrations": "a.npz"})
    assert [row["group"] for row in report()[0]] == ["offline=true", "offline=false"]


def test_demonstrations_split_groups_and_new_settings_at_their_defaults_do_not(tmp_path, report):
    defaults = {"demonstrations": None, "demonstration_ratio": 0.5, "offline": False}
    defaults |= {"agent.bc_weight": 0.0, "agent.num_critics": 2, "agent.min_over": None}
    defaults |= {"agent.critic_layer_norm": False, "agent.entropy_in_target": True}
    write_run(tmp_path / "a")
    write_run(tmp_path / "b", seed=1, settings=defaults)
    write_run(tmp_path / "c", settings={"demonstrations": "shown.npz"})
    rows, _ = report()
    assert [(row["group"], row["runs"]) for row in rows] == [
        ("demonstrations=null", "2"),
        ("demonstrations=shown.npz", "1"),
    ]
