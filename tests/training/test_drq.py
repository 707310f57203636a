"""`agent=drqv2` and its experiments, through the trainer."""

import re

import numpy as np
import pytest

from rlbuffers.envs.rollout import seed_for
from rlbuffers.training import load_policy
from rlbuffers.training.config.envs import opened
from rlbuffers.training.config.schema import checked_config, resolved
from tests.training.conftest import ROOT, compose
from tests.training.outside import env
from tests.training.test_drawing import saved_buffer

pytestmark = pytest.mark.filterwarnings("error:.*not (compiled|captured)")


def test_the_agent_brings_its_network_unless_another_is_chosen():
    assert compose("agent=drqv2").network._target_.endswith("DrQEncoder")
    impala = resolved(compose("experiment=cheetah_drqv2", "network=impala"))["network"]
    assert (impala["_target_"].endswith("Impala"), impala["hidden"]) == (True, [])


def test_the_manuals_overrides_give_the_papers_values_that_the_file_names():
    manual = (ROOT / "docs" / "agents.md").read_text()
    (line,) = re.findall(r"^python train.py (experiment=cheetah_drqv2 total_steps.*)", manual, re.M)
    config = compose(*line.split())
    file = (ROOT / "configs" / "experiment" / "cheetah_drqv2.yaml").read_text()
    papers = dict(re.findall(r"^(\w+): .*# .*the paper: (\S+)$", file, re.M))
    assert float(papers.pop("total_steps").replace(",", "")) == config.total_steps
    assert {key: str(config[key]).lower() for key in papers} == papers
    assert (config.env.num_envs, config.network.precision) == (1, "float32")
    assert config.env.kwargs.shadow_size is None


def test_the_experiments_buffer_holds_what_its_actions_give_when_played_again(run, tmp_path):
    small = ["experiment=cheetah_drqv2", "env.num_envs=2", "env.kwargs.size=24", "agent.hidden=[8]"]
    small += ["+env.kwargs.max_episode_steps=30", "total_steps=80", "eval.every=null"]
    run(*small)
    buffer = saved_buffer(tmp_path)
    buffer.n_step = 1
    steps = buffer.get(buffer.keys().view(2, 40).T.flatten())
    with opened(checked_config(resolved(compose(*small))).env, 2) as envs:
        obs, _ = envs.reset(seed=seed_for(0, 0, 0))
        for step in steps.split(40):
            assert np.array_equal(step.obs, obs)
            obs, reward, *_ = envs.step(step.action.numpy())
            assert step.reward.numpy() == pytest.approx(reward)
    assert len(steps.obs.flatten(1).unique(dim=0)) > 70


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


def test_its_experiments_storage_is_the_gpu_where_there_is_one(run, device, capsys):
    storage = compose("experiment=cheetah_drqv2").buffer.storage
    run(f"buffer.storage={storage}", f"trainer.accelerator={device.type}")
    expected = "device" if device.type == "cuda" else "host"
    assert f"({expected} storage" in "".join(capsys.readouterr())
