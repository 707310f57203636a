import hydra
import pytest
from omegaconf import OmegaConf

from rlbuffers.report.groups import group_runs
from rlbuffers.report.runs import Run, read_run
from tests.report.conftest import RELEASED, write_run


def groups_of(folder, *settings):
    runs = [write_run(folder / str(i), i, settings=own) for i, own in enumerate(settings)]
    return group_runs(list(map(read_run, runs)))[0]


def labels(folder, *settings):
    return [group.label for group in groups_of(folder, *settings)]


@pytest.mark.parametrize(
    "settings",
    [
        {"logger": {"csv": {"name": "csv"}}, "trainer.enable_progress_bar": True},
        {"checkpoint.keep": 1, "log_every": 7, "eval.every": 3},
        {"total_steps": 8e1, "choices.experiment": "renamed"},
        {"eval.epsilon": 0.0, "env.action_repeat": None, "eval.env": {"kwargs": {}}},
    ],
)
def test_what_cannot_change_the_learning_splits_no_group(tmp_path, settings):
    assert labels(tmp_path, {}, settings) == ["all runs"]


def test_the_defaults_of_settings_added_since_the_first_release_split_no_group():
    with hydra.initialize_config_module("rlbuffers.configs", version_base="1.3"):
        composed = hydra.compose("config", ["experiment=pendulum_td3"])
    old = read_run(RELEASED / "td3")
    today = OmegaConf.merge(OmegaConf.to_container(composed), old.config, {"seed": 1})
    new = Run(old.folder, OmegaConf.to_container(today, resolve=True), old.result)
    assert [group.settings for group in group_runs([old, new])[0]] == [{}]


def test_an_old_run_is_labelled_with_the_value_that_it_behaved_as(tmp_path):
    found = labels(tmp_path, {}, {"eval.epsilon": 0.05})
    assert found == ["eval.epsilon=0", "eval.epsilon=0.05"]


def test_periodic_evaluations_split_a_group_where_they_can_end_a_run(tmp_path):
    settings = [{"stop_at_return": 9, "eval.every": every} for every in (10, 20)]
    assert labels(tmp_path, *settings) == ["eval.every=10", "eval.every=20"]


def test_references_are_compared_by_their_values(tmp_path):
    same = [{"learning_starts": 5, "random_steps": steps} for steps in ("${learning_starts}", 5)]
    assert labels(tmp_path, *same) == ["all runs"]


def test_an_absent_setting_is_not_a_null_one(tmp_path):
    assert labels(tmp_path, {}, {"env.kwargs.g": None}) == ["~env.kwargs.g", "env.kwargs.g=null"]


def test_many_differences_are_labelled_by_the_choice_that_brought_them(tmp_path):
    sac = {"choices.agent": "sac", "agent": {"_target_": "SAC", "tau": 0.1}}
    groups = groups_of(
        tmp_path, {"batch_size": 8}, sac | {"batch_size": 8}, sac | {"batch_size": 4}
    )
    assert [group.label for group in groups] == [
        "agent=dqn batch_size=8",
        "agent=sac batch_size=8",
        "agent=sac batch_size=4",
    ]
    assert [group.settings["agent.tau"] for group in groups] == [None, 0.1, 0.1]
    assert not groups[0].is_label_complete
