"""What the command does before it trains, and what it says when it has."""

import json
import math
import shlex
import subprocess
import sys
from unittest import mock

import pytest
import torch

from rlbuffers import Batch
from rlbuffers.report.cli import main as report
from rlbuffers.training import ending
from rlbuffers.training.cli import main
from tests.training.conftest import ROOT, finish, result_of, start
from tests.training.outside import callback


@pytest.mark.parametrize(
    ("argument", "code", "answer"),
    [
        ("--help", 0, "experiment: "),
        ("agent.lerning_rate=1", 2, "Did you mean agent.learning_rate?"),
        ("experiment=pong", 2, "pong_dqn"),
        ("seed=x", 2, "seed must be a whole number"),
        ("--total-steps=5", 2, "Write total_steps=VALUE in place of --total-steps"),
        ("--experiment", 2, "Write experiment=VALUE"),
        ("total_steps", 2, "Write each setting as key=value"),
    ],
)
def test_help_and_a_mistyped_setting_need_no_torch(argument, code, answer):
    output = finish(start(argument, launcher=("-X", "importtime")), code)
    imported = {line.rpartition("|")[2].strip() for line in output.splitlines()}
    assert answer in output
    assert imported & {"hydra", "torch", "lightning", "numpy"} == {"hydra"}


def test_a_plain_import_still_lets_torch_load_a_batch(tmp_path):
    torch.save(Batch({"reward": torch.ones(2)}), file := tmp_path / "batch.pt")
    program = f"import rlbuffers, torch; torch.load({str(file)!r}); rlbuffers.ops.check()"
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=False).returncode == 0


def summary_in(output):
    lines = output.partition("\nReturn")[2].splitlines()[1:]
    return dict(line.split(None, 1) for line in lines if not line.startswith("{"))


def test_the_commands_that_a_run_ends_with_work(command, tmp_path, monkeypatch, capsys):
    folder = tmp_path / "lr=1, größe"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    code, output = command(f"hydra.run.dir='{folder}'", "+env.kwargs.max_episode_steps=5")
    assert (code, "eval_returns" in output) == (0, False)
    summary = summary_in(output)
    assert summary["Folder"] == folder.name

    for name, function in (("Watch", main), ("Plot", report), ("Resume", main)):
        monkeypatch.setattr(sys, "argv", shlex.split(summary[name]))
        function()
    assert (folder / "clip.gif").exists()
    assert list(tmp_path.rglob("curves.png"))
    assert result_of(folder)["env_steps"] == 400
    assert f"Trained 200 steps\nClip    {folder.name}/clip.gif" in capsys.readouterr().err


@pytest.mark.parametrize("setting", ["batch_size=abc", "env.id=Nowhere-v0"])
def test_a_refused_command_leaves_no_run(setting, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py", setting])
    with pytest.raises(SystemExit, match="2"):
        main()
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


def test_a_run_without_checkpoints_offers_only_its_plot(command):
    _, output = command("trainer.enable_checkpointing=false")
    assert list(summary_in(output)) == ["Time", "Folder", "Plot"]


@pytest.mark.parametrize(
    ("returns", "line"),
    [
        ([1.0, 2.0, 3.0], "2 ± 1 over 3 episodes, from 1 to 3"),
        ([-9000.4, -11000.0], "-10,000 ± 1,414 over 2 episodes, from -11,000 to -9,000"),
        ([0.25], "0.25 in one episode"),
        ([math.inf, 1.0], "inf ± nan over 2 episodes, from 1 to inf"),
    ],
)
def test_the_score_has_its_spread_and_a_pipe_gets_all_returns(capsys, returns, line):
    result = {"env_steps": 5, "eval_return": sum(returns) / len(returns), "eval_returns": returns}
    ending.after_evaluating(result)
    out, err = capsys.readouterr()
    assert f"Return  {line}\n" in err
    assert json.loads(out) == result


def test_other_libraries_log_only_from_warnings_upwards(command):
    _, output = command(callback("Logs"))
    assert ("a warning" in output, "some news" in output) == (True, False)


def test_a_broken_pipe_in_a_run_is_reported(command, monkeypatch):
    monkeypatch.setattr("rlbuffers.training.cli._open_run", mock.Mock(side_effect=BrokenPipeError))
    code, output = command("evaluate=run")
    assert (code, "BrokenPipeError" in output) == (1, True)
