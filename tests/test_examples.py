"""Runs every example as a user would. A random policy lasts 22 steps in CartPole."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.training.conftest import SHORT, result_of
from tests.training.test_ranks import free_port

ROOT = Path(__file__).parents[1]
OUTSIDE = ROOT / "examples/outside_project"


def run(*command, cwd=ROOT, **environment):
    path = {"PYTHONPATH": f"{ROOT}{os.pathsep}{os.environ.get('PYTHONPATH', '')}"}
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | path | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def example(name):
    return run(sys.executable, f"examples/{name}.py")


def figure(output, label):
    return float(re.search(rf"{label}: (\S+)", output)[1])


@pytest.mark.parametrize("name", ["own_loop", "cleanrl_style_dqn", "torchrl_dqn"])
def test_it_learns_cartpole(name):
    assert figure(example(name), "mean episode length") > 60


def test_workers_episodes_run_on_across_their_chunks():
    assert 20 < figure(example("many_workers"), "mean episode length") < 25


def test_a_lightning_module_learns_and_resumes():
    output = example("lightning_dqn")
    back, added = map(int, re.search(r"(\d+) transitions came back, and (\d+)", output).groups())
    assert back > 15_000
    assert 7500 < added <= 8000
    assert figure(output, "mean episode length") > 100


def test_a_lightning_module_learns_with_captured_methods():
    output = example("lightning_capture")
    assert "captured: True" in output
    assert figure(output, "mean episode length") > 60


def test_a_supervised_model_is_told_of_its_bad_id():
    assert "caught: table got index 100" in example("lightning_supervised")


def test_sb3_learns_cartpole_and_pendulum():
    output = example("sb3_dqn_and_sac")
    assert figure(output, "CartPole return") > 100
    assert figure(output, "Pendulum return") > -400  # a random policy gets -1,200


def test_offline_data():
    assert "1000 transitions in 5 episodes came back" in example("offline_data")


def test_two_nodes(tmp_path):
    settings = {"PYTHON": sys.executable, "MASTER_PORT": free_port()}
    run("examples/two_nodes.sh", *SHORT, f"hydra.run.dir={tmp_path}", **settings)
    assert result_of(tmp_path)["env_steps"] == 200
    assert len(list(tmp_path.glob("checkpoints/step_*/buffer_*"))) == 2


def test_another_project_composes_our_groups():
    overrides = ["buffer/sampler=prioritized", "buffer.capacity=1e4", "network.hidden=[32]"]
    output = run(sys.executable, "app.py", *overrides, cwd=OUTSIDE)
    assert "10000 rows, Prioritized(alpha=0.6, beta=0.4, eps=1e-06), 32 features" in output


def test_another_project_brings_its_agent_and_environment(tmp_path):
    overrides = ["env=corridor", "agent=tabular", "total_steps=4000", f"hydra.run.dir={tmp_path}"]
    output = run(sys.executable, ROOT / "train.py", "--config-dir", "conf", *overrides, cwd=OUTSIDE)
    assert json.loads(output.splitlines()[-1])["eval_return"] == 1
