"""The command among Lightning's callbacks and loggers, Hydra's sweeps, and SLURM."""

import csv
import json
import resource
import signal
import sys

import pytest
import torch
import yaml
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

from rlbuffers.training import load_policy
from rlbuffers.training.cli import main
from tests.training.conftest import SHORT, charts, checkpoints, finish, result_of, start, steps_of
from tests.training.outside import STEPS, callback


def lightning(name, **arguments):
    keys = "".join(f",{key}:{value}" for key, value in arguments.items())
    return f"trainer.callbacks=[{{_target_:lightning.pytorch.callbacks.{name}{keys}}}]"


@pytest.fixture
def command_in(tmp_path, monkeypatch):
    """The command with its default folders, under `tmp_path`."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        flags = [a for a in arguments if a.startswith("-")]
        overrides = [a for a in arguments if a not in flags]
        monkeypatch.setattr(sys, "argv", ["train.py", *flags, *SHORT, *overrides])
        main()

    return call


def test_early_stopping_counts_evaluations_and_ends_with_a_checkpoint_and_a_result(run, tmp_path):
    stopping = lightning("EarlyStopping", monitor="eval/return", mode="max", patience=2)
    assert run(STEPS, stopping, "total_steps=800")["env_steps"] == 240
    assert (checkpoints(tmp_path), result_of(tmp_path)["eval_return"]) == ([240], 10)


def test_a_run_that_ends_before_an_evaluation_monitors_its_final_one(run):
    stopping = lightning("EarlyStopping", monitor="eval/return", mode="max")
    assert run(stopping, "total_steps=40")["env_steps"] == 40


@pytest.mark.parametrize(
    ("tag", "message"), [("eval/return", "Give it mode:max"), ("eval/retrun", "is no chart")]
)
def test_a_monitor_that_cannot_be_meant_is_refused_before_training(command, tag, message):
    code, output = command(lightning("EarlyStopping", monitor=tag))
    assert (code, message in output) == (2, True), output


def test_model_checkpoint_remembers_its_best_over_a_resume(command, tmp_path):
    command(STEPS, lightning("ModelCheckpoint", monitor="eval/return", mode="max"))
    (best,) = tmp_path.glob("checkpoints/*.ckpt")
    assert command(f"resume={tmp_path}", "total_steps=400")[0] == 0
    assert list(tmp_path.glob("checkpoints/*.ckpt")) == [best]  # every evaluation scores the same


def test_model_checkpoint_keeps_the_best_evaluation(run, tmp_path):
    folder = tmp_path / "theirs"
    run(
        lightning("ModelCheckpoint", monitor="eval/return", mode="max", dirpath=folder),
        "total_steps=400",
    )
    (saved,) = (torch.load(path) for path in folder.iterdir())
    step, _ = max(charts(tmp_path)["eval/return"], key=lambda point: point[1])
    assert saved["rlbuffers"]["progress"]["env_steps"] == step


def test_the_learning_rate_monitor_charts_the_agents_rates_by_environment_step(run, tmp_path):
    run(lightning("LearningRateMonitor", logging_interval="step"), "agent.decay_steps=400")
    (rates,) = (dict(points) for tag, points in charts(tmp_path).items() if tag.startswith("lr-"))
    assert [rates[0], rates[120]] == pytest.approx([1e-3, 1e-3 * (1 - 116 / 400)])


def test_every_logger_gets_the_charts_and_the_config(command, tmp_path, monkeypatch):
    pytest.importorskip("wandb")
    for name, value in {
        "MODE": "offline",
        "ERROR_REPORTING": "false",
        "CACHE_DIR": tmp_path,
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    assert command("logger=[tensorboard,csv,wandb]", "agent.learning_rate=0.0125")[0] == 0
    assert command(f"resume={tmp_path}", "total_steps=280", "logger=csv")[0] == 0

    content = EventAccumulator(str(tmp_path)).Reload().PluginTagToContent("hparams")
    (settings,) = map(metadata.parse_session_start_info_plugin_data, content.values())
    assert settings.hparams["agent.learning_rate"].number_value == 0.0125
    assert steps_of(tmp_path, "eval/return") == [80, 160, 200]

    steps = []
    for version in sorted(tmp_path.glob("csv/version_*")):
        assert (
            yaml.safe_load((version / "hparams.yaml").read_text())["agent"]["learning_rate"]
            == 0.0125
        )
        rows = csv.DictReader((version / "metrics.csv").read_text().splitlines())
        steps += [int(row["step"]) for row in rows if row["eval/return"]]
    assert steps == [80, 160, 200, 240, 280]

    (log,) = (path.read_bytes() for path in tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert (b"eval/return" in log, b"0.0125" in log) == (True, True)


def test_a_failed_job_does_not_end_a_sweep(command, tmp_path):
    sweep = ["agent.learning_rate=1e30,1e-3", f"hydra.sweep.dir={tmp_path}"]
    code, output = command("--multirun", *sweep)
    assert (code, "1 of the sweep's jobs failed" in output) == (1, True)
    assert [path.parent.name for path in tmp_path.glob("*/result.json")] == ["1"]


def test_optuna_maximises_the_return_and_outlives_a_failed_trial(command, tmp_path):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    sweeper = ["hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "hydra.sweeper.n_jobs=1"]
    sweep = ["--multirun", *sweeper, STEPS, "env.action_repeat=choice(0,1)", "total_steps=8"]
    sweep += ["+env.kwargs.length=choice(3,2)", f"hydra.sweep.dir={tmp_path}"]
    code, output = command(*sweep)
    assert (code, "hydra.sweeper.direction=maximize" in output) == (2, True)
    assert command(*sweep, "hydra.sweeper.direction=maximize")[0] == 1
    best = yaml.safe_load((tmp_path / "optimization_results.yaml").read_text())
    assert (best["best_value"], best["best_params"]) == (
        6,
        {"env.action_repeat": 1, "+env.kwargs.length": 3},
    )


def test_under_slurm_a_warned_job_saves_requeues_and_goes_on(command_in, tmp_path, monkeypatch):
    (tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" > {tmp_path}/asked')
    (tmp_path / "scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    for name, value in {"NTASKS": "1", "JOB_ID": "77", "JOB_NAME": "mine"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    warned = callback("Signal", step=80, name="SIGUSR1", folder=tmp_path)
    with pytest.raises(SystemExit, match=str(128 + signal.SIGUSR1)):
        command_in(warned)
    (folder,) = tmp_path.glob("runs/*/*")
    assert (checkpoints(folder), (tmp_path / "asked").read_text()) == ([80], "requeue 77\n")

    stale = (folder / "checkpoints/step_000000080/agent.ckpt").read_bytes()
    (folder / "hpc_ckpt_1.ckpt").write_bytes(stale)  # as Lightning's own handler leaves one
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    command_in(warned)
    assert (checkpoints(folder), result_of(folder)["updates"]) == ([80, 200], 39)

    newest = load_policy(folder).agent.state_dict()
    monkeypatch.setattr(
        sys, "argv", ["train.py", f"resume={folder}", "total_steps=204", "replay_ratio=0"]
    )
    main()
    resumed = load_policy(folder).agent.state_dict()
    torch.testing.assert_close(resumed["online.1.linear.weight"], newest["online.1.linear.weight"])


@pytest.mark.parametrize(
    ("overrides", "name"),
    [
        ([], "cartpole_dqn"),
        (["agent=sac", "env.id=Pendulum-v1"], "pendulum_sac"),
        (["agent.epsilon_steps=${.target_period}"], "cartpole_dqn"),
        (["agent=sac,td3", "env.id=Pendulum-v1", "--multirun"], "sweep"),
        (["experiment=blind_cartpole_drqn"], "blind_cartpole_drqn"),
        (["experiment=blind_cartpole_drqn", "agent=dqn"], "blindcartpole_dqn"),
    ],
)
def test_a_folder_is_named_for_what_it_runs(command_in, tmp_path, overrides, name):
    command_in("total_steps=4", "eval.final_episodes=1", *overrides)
    assert [path.name for path in (tmp_path / "runs").iterdir()] == [name]


def test_a_path_needs_no_quotes(command_in, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    command_in("hydra.run.dir=~/größe=2", "total_steps=4")
    monkeypatch.setattr(sys, "argv", ["train.py", "resume=~/größe=2", "total_steps=8"])
    main()
    assert result_of(tmp_path / "größe=2")["env_steps"] == 8


def write(folder, name, text):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(text, encoding="utf-8")
    return f"--config-dir={folder}"


def test_an_experiment_without_its_header_is_told_so(command, tmp_path):
    code, output = command(
        write(tmp_path / "conf", "experiment/mine.yaml", "seed: 3"), "experiment=mine"
    )
    assert (code, "must begin with `# @package _global_`" in output) == (2, True), output


@pytest.mark.parametrize("body", ["seed: 3", "defaults: [override /agent: sac]"])
@pytest.mark.parametrize(("before", "line"), [("# mine\n", 2), ("---\n", 2), ("\ufeff", 1)])
def test_a_header_that_hydra_would_overlook_is_named(command, tmp_path, before, line, body):
    folder = write(
        tmp_path / "conf", "experiment/mine.yaml", f"{before}# @package _global_\n{body}"
    )
    code, output = command(folder, "experiment=mine")
    assert (code, f"mine.yaml, line {line}: `# @package _global_` must be" in output) == (2, True)


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ("", "experiment=pendulum_sac sets agent.learning_rate, which does not fit agent=mine"),
        ("raet: 1", "agent.raet is not a setting. Did you mean agent.rate"),
    ],
)
def test_a_key_that_does_not_fit_is_blamed_on_whoever_set_it(command, tmp_path, own, message):
    text = f"_target_: tests.training.outside.ThreeOptimizers\n{own}"
    folder = write(tmp_path / "conf", "agent/mine.yaml", text)
    code, output = command(folder, "experiment=pendulum_sac", "agent=mine")
    assert (code, message in output) == (2, True), output


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("trainer.logger=csv", "write logger=csv"),
        ("logger=[csv,tensorbored]", "logger[1] must be one of"),
        ("batch_size=1e12", "batch_size=1,000,000,000,000 needs"),
        ("prefill=ö,'", "needs quotes"),
        (lightning("EarlyStopping", monitor="eval_return"), "Use eval/return"),
    ],
)
def test_a_mistake_gets_one_line(command, argument, message):
    code, output = command(argument)
    assert (code, message in output, len(output.splitlines())) == (2, True, 1), output


def test_a_config_that_is_cut_off_anywhere_gets_one_line(command, tmp_path):
    command("total_steps=4")
    text = (tmp_path / "config.yaml").read_text()
    for end in range(0, text.index("\ntrainer:"), 97):
        (tmp_path / "config.yaml").write_text(text[:end])
        code, output = command(f"resume={tmp_path}")
        assert (code, "is damaged or cut off" in output, len(output.splitlines())) == (2, True, 1)


def test_a_full_disk_under_the_charts_gets_a_short_message(tmp_path):
    limit = f"import resource; resource.setrlimit({resource.RLIMIT_FSIZE}, (20_000, 20_000))"
    program = f"from rlbuffers.training.cli import main; {limit}; main()"
    steps = ["total_steps=4000", "eval.every=null", f"hydra.run.dir={tmp_path}"]
    launcher = ("-c", f"import sys; del sys.argv[1]; {program}")
    output = finish(start(*steps, launcher=launcher), 1)
    assert "a file cannot be written" in output
    ours = [line for line in output.splitlines() if "[HYDRA]" not in line]  # others' log records
    assert len(ours) == 2, output


def test_a_checkpoint_of_a_later_format_is_never_pruned(command, tmp_path):
    command(STEPS)
    (best,) = tmp_path.glob("checkpoints/best_*")
    (best / "manifest.json").write_text(json.dumps({"format": 99}))
    assert command(f"resume={tmp_path}", "total_steps=280")[0] == 0
    assert checkpoints(tmp_path, "best") == [80, 240]
