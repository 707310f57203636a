"""`agent=drqv2` and its experiments, through the trainer."""

import re

import numpy as np
import pytest

from rlbuffers.training import load_policy
from rlbuffers.training.config.schema import resolved
from tests.training.conftest import ROOT, compose
from tests.training.outside import env

pytestmark = pytest.mark.filterwarnings("error:.*not (compiled|captured)")


def test_the_agent_brings_its_network_unless_another_is_chosen():
    assert compose("agent=drqv2").network._target_.endswith("DrQEncoder")
    impala = resolved(compose("experiment=cheetah_drqv2", "network=impala"))["network"]
    assert (impala["_target_"].endswith("Impala"), impala["hidden"]) == (True, [])


def test_the_manuals_overrides_leave_nothing_that_departs_from_the_paper():
    manual = (ROOT / "docs" / "agents.md").read_text()
    (line,) = re.findall(r"^python train.py (experiment=cheetah_drqv2 total_steps.*)", manual, re.M)
    config = compose(*line.split())
    found = config.env.num_envs, config.overlap_add, config.matmul_precision
    assert (*found, config.network.precision) == (1, False, "highest", "float32")


def test_a_robot_with_two_cameras_learns_from_the_right_one(run, tmp_path, device):
    agent = ["agent=drqv2", "agent.hidden=[64]", "agent.learning_rate=1e-3", "batch_size=32"]
    noise = ["agent.noise_start=0.5", "agent.noise_steps=1000", "buffer/sampler=prioritized"]
    length = ["total_steps=1200", "learning_starts=100", "log_every=400", "eval.every=null"]
    where = [f"trainer.accelerator={device.type}", "eval.final_episodes=50"]
    result = run(env("Robot"), *agent, *noise, *length, *where, "env.frame_stack=2")
    assert result["eval_return"] > -0.1  # without the camera, at best -0.25
    dark, bright = (np.full((2, 16, 16, 3), value, np.uint8) for value in (50, 200))
    action = load_policy(tmp_path)({"front": bright, "joints": np.zeros((2, 2)), "wrist": dark})
    assert action == pytest.approx(200 / 255, abs=0.15)
