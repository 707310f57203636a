"""A run is one experiment: what a resume may change, and `init_from`."""

import dataclasses
import json

import pytest
import torch
from omegaconf import OmegaConf

from rlbuffers.report.groups import group_runs
from rlbuffers.report.runs import read_run
from rlbuffers.training import load_policy
from rlbuffers.training.config.roles import Learning, Roles
from tests.training.conftest import checkpoints, result_of
from tests.training.test_resume import buffer_of, model_of

PENDULUM = ["experiment=pendulum_sac", "total_steps=60", "eval.every=null"]
RESCALED = "env.wrappers=[{_target_:gymnasium.wrappers.RescaleAction,min_action:-1,max_action:1}]"
EARLY = (
    "trainer.callbacks=[{_target_:lightning.pytorch.callbacks.EarlyStopping,"
    "monitor:eval/return,mode:max,patience:1,min_delta:1e9}]"
)


def files_of(folder):
    """But for Hydra's own, which it writes before any job."""
    paths = (path for path in folder.rglob("*") if path.is_file() and ".hydra" not in path.parts)
    return {path: path.read_bytes() for path in paths}


def saved(folder):
    return OmegaConf.load(folder / "config.yaml")


@pytest.mark.parametrize("how", ["auto", "RUN"])
def test_a_resume_with_another_task_is_refused(command, tmp_path, how):
    command(*PENDULUM)
    before = files_of(tmp_path)
    resume = [*PENDULUM, "resume=auto"] if how == "auto" else [f"resume={tmp_path}"]
    for override, values in {
        "env.id=MountainCarContinuous-v0": "Pendulum-v1 and is now MountainCarContinuous-v0",
        "env.action_repeat=2": "env.action_repeat was null and is now 2",
        "+env.kwargs.g=1.6": "env.kwargs.g was absent and is now 1.6",
        "env.clip_rewards=true": "false and is now true",
        RESCALED: "env.wrappers was [] and is now",
    }.items():
        code, output = command(*resume, "total_steps=80", override)
        assert (code, values in output, f"init_from={tmp_path}" in output) == (2, True, True), (
            output
        )
    assert files_of(tmp_path) == before


def test_a_finished_run_is_not_credited_to_settings_that_never_trained(command, tmp_path):
    command("resume=auto")
    before = files_of(tmp_path)
    for resume in ("resume=auto", f"resume={tmp_path}"):
        code, output = command(resume, "agent.learning_rate=0")
        assert (code, "agent.learning_rate was 0.001 and is now 0" in output) == (2, True), output
    assert command("resume=auto", "seed=1", "total_steps=400")[0] == 2
    assert files_of(tmp_path) == before

    assert command("resume=auto", "total_steps=100", "capture=false", "eval.epsilon=0.5")[0] == 0
    config = saved(tmp_path)
    assert (config.total_steps, config.capture, config.eval.epsilon) == (200, True, 0.5)


def test_auto_may_change_how_long_and_where_it_runs_and_how_it_is_watched(command, tmp_path):
    command("resume=auto")
    others = ["env.num_envs=2", "buffer.storage=host", "capture=false", "log_every=7", "logger=csv"]
    assert command("resume=auto", "total_steps=240", *others)[0] == 0
    assert (result_of(tmp_path)["env_steps"], saved(tmp_path).changes) == (240, [])


def test_a_change_of_learning_is_kept_with_its_step_and_splits_the_report(command, tmp_path):
    changed, plain = tmp_path / "changed", tmp_path / "plain"
    command(f"hydra.run.dir={changed}")
    assert command(f"resume={changed}", "total_steps=240", "agent.learning_rate=0.01")[0] == 0
    assert command(f"resume={changed}", "total_steps=280", "agent.learning_rate=0")[0] == 0
    assert command(f"resume={changed}", "total_steps=320")[0] == 0
    command(f"hydra.run.dir={plain}", "total_steps=320", "agent.learning_rate=0", "seed=1")
    groups, _ = group_runs([read_run(changed), read_run(plain)])
    assert [group.label for group in groups] == [
        "agent.learning_rate=0.001>0.01@200>0@240",
        "agent.learning_rate=0",
    ]


def test_a_change_whose_steps_were_lost_counts_from_where_the_run_goes_on(command, tmp_path):
    command("checkpoint.every_steps=160")
    command(f"resume={tmp_path}", "total_steps=240", "batch_size=4", "replay_ratio=0.5")
    (tmp_path / "checkpoints/step_000000240/manifest.json").write_text("{")
    assert command(f"resume={tmp_path}", "batch_size=8")[0] == 0
    assert saved(tmp_path).changes == [
        {"key": "replay_ratio", "was": 0.25, "now": 0.5, "step": 200}
    ]


def test_a_change_that_failed_before_any_checkpoint_can_be_taken_back(command, tmp_path):
    command()
    before = saved(tmp_path)
    assert command(f"resume={tmp_path}", "total_steps=400", "agent.learning_rate=1e30")[0] == 1
    assert command(f"resume={tmp_path}", "total_steps=200")[0] == 2
    assert command(f"resume={tmp_path}", "total_steps=200", "agent.learning_rate=0.001")[0] == 0
    assert saved(tmp_path) == {**before, "changes": []}


def test_what_acts_only_at_the_start_cannot_change_later(command, tmp_path):
    command(*PENDULUM)
    for override in ("prefill=demos.npz", "init_from=other", "agent.initial_temperature=0.1"):
        code, output = command(f"resume={tmp_path}", "total_steps=80", override)
        assert (code, "acts only at a run's start" in output) == (2, True), output


def test_a_finished_run_keeps_a_config_that_opens(command, tmp_path):
    command("stop_at_return=1000")
    assert command(f"resume={tmp_path}", "stop_at_return=null", "eval.every=null")[0] == 0
    assert command(f"evaluate={tmp_path}")[0] == 0


def test_a_run_that_a_callback_ended_stays_ended(command, tmp_path):
    same = ["resume=auto", "total_steps=2000", EARLY, "checkpoint.every_steps=80"]
    command(*same)
    first = result_of(tmp_path)
    assert (first["env_steps"], first["stopped_by_callback"]) == (160, True)
    for _ in range(2):
        (tmp_path / "result.json").unlink()  # as after a signal in the final evaluation
        assert command(*same)[0] == 0
        assert result_of(tmp_path)["eval_returns"] == first["eval_returns"]
        assert checkpoints(tmp_path) == [80, 160]
    assert command(f"resume={tmp_path}")[0] == 0
    assert result_of(tmp_path)["env_steps"] > 160


def test_a_run_that_ran_out_of_time_goes_on(command, tmp_path):
    same = ["resume=auto", "total_steps=1e9", "trainer.max_time={seconds:0.3}"]
    command(*same)
    first = result_of(tmp_path)["env_steps"]
    command(*same)
    assert result_of(tmp_path)["env_steps"] > first


def test_init_from_takes_the_weights_and_nothing_else(command, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    command(*PENDULUM, f"hydra.run.dir={first}")
    new = [*PENDULUM, RESCALED, "total_steps=20", "seed=5", "replay_ratio=0"]
    new += [f"hydra.run.dir={second}", f"init_from={first}", "resume=auto"]
    assert command(*new)[0] == 0
    old, own = (dict(load_policy(run).agent.named_parameters()) for run in (first, second))
    torch.testing.assert_close(own, old, rtol=0, atol=0)
    assert [load_policy(run).agent.radius.item() for run in (first, second)] == [2, 1]
    assert model_of(second)["state_dict"]["agent.radius"] == 1
    assert (len(buffer_of(second)), checkpoints(second)) == (20, [20])
    assert not any(each["state"] for each in model_of(second)["rlbuffers"]["optimizers"])

    first.rename(tmp_path / "gone")
    assert command(*new, "total_steps=24")[0] == 0


def test_init_from_says_what_does_not_fit(command, tmp_path):
    command(f"hydra.run.dir={tmp_path / 'first'}")
    code, output = command(f"init_from={tmp_path / 'first'}", "env.id=Acrobot-v1")
    assert (code, "was (128, 4) and is now (128, 6)" in output) == (2, True), output


def test_a_setting_without_a_role_is_refused():
    schema = dataclasses.make_dataclass("Config", [("rate", Learning[float]), ("new", int)])
    with pytest.raises(TypeError, match="new has no role"):
        Roles(schema)


@pytest.mark.parametrize(("steps", "updates"), [(1, 0), (4, 0), (5, 1200)])
def test_a_run_that_can_make_no_update_says_so(command, tmp_path, steps, updates):
    settings = ["env.num_envs=4", "replay_ratio=300", "learning_starts=0", f"total_steps={steps}"]
    _, output = command(*settings)
    assert json.loads((tmp_path / "result.json").read_text())["updates"] == updates
    assert ("can make no update" in output) == (updates == 0)
