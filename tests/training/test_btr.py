"""`agent=btr`, `network=impala` and `experiment=atari_btr`, through the trainer."""

import inspect
import re

import numpy as np
import pytest
import torch

from rlbuffers.agents import BTR
from rlbuffers.graphs.compiling import scheduling
from rlbuffers.graphs.compiling.scheduling import Lanes
from rlbuffers.training import load_policy
from rlbuffers.training.config.schema import resolved
from tests.training.conftest import ROOT, compose, result_of
from tests.training.test_compiling import opened, weights_of

pytestmark = pytest.mark.filterwarnings("error:.*not (compiled|captured)")

TINY_ATARI = [
    *("experiment=atari_btr", "env.num_envs=2", "network.width=1", "network.pool_size=2"),
    *("+env.kwargs.img_height=24", "+env.kwargs.img_width=24", "batch_size=4"),
    *("total_steps=80", "replay_ratio=0.25", "eval.every=null", "eval.max_episode_steps=10"),
]


def test_the_agents_file_has_the_defaults_of_the_class():
    settings = resolved(compose("agent=btr"))["agent"]
    parameters = inspect.signature(BTR).parameters
    del settings["_target_"]
    assert settings == {name: parameters[name].default for name in settings}


def test_the_agent_brings_priorities_unless_another_sampler_is_chosen():
    config = resolved(compose("agent=btr"))
    sampler = config["buffer"]["sampler"]
    assert (sampler["alpha"], sampler["beta"], config["final_beta"]) == (0.2, 0, None)
    uniform = compose("experiment=atari_btr", "buffer/sampler=uniform")
    assert uniform.buffer.sampler == compose().buffer.sampler


def test_the_manuals_overrides_give_the_papers_settings():
    manual = (ROOT / "docs" / "agents.md").read_text()
    (line,) = re.findall(r"^python train.py (experiment=atari_btr total_steps.*)", manual, re.M)
    config, paper = resolved(compose(*line.split())), resolved(compose("agent=btr"))
    assert config["agent"] == paper["agent"]
    assert config["buffer"]["sampler"] == paper["buffer"]["sampler"]
    assert (config["batch_size"], config["replay_ratio"]) == (256, 1 / 64)
    assert config["buffer"]["n_step"] == 3


@pytest.mark.filterwarnings("ignore:.*max_episode_steps")
def test_atari_btr_trains_resumes_and_plays(command, tmp_path):
    assert command(*TINY_ATARI, "agent.stream_width=16")[0] == 0
    assert command(f"resume={tmp_path}", "total_steps=100")[0] == 0
    assert result_of(tmp_path)["updates"] == 14
    assert load_policy(tmp_path)(np.zeros((4, 24, 24), np.uint8)) in range(4)


@pytest.mark.parametrize(
    "agent",
    [["agent.stream_width=16"], ["agent=drqn", "~agent.epsilon_decay", "~agent.noise_scale"]],
    ids=["btr", "drqn"],
)
def test_captured_updates_through_spectral_norm_give_the_eager_weights(
    tmp_path, device, agent, without_tf32
):
    changes = []
    for capture in (False, True):
        options = [f"capture={capture}", "compile=false", "network.precision=float32"]
        with opened(tmp_path, device, *TINY_ATARI, *agent, *options) as run:
            before = weights_of(run)
            run.start()
            while not run.finished:
                run.advance()
            assert run.learner.captured == capture
            changes.append(weights_of(run) - before)
    assert torch.dist(*changes) < 0.02 * changes[0].norm()


@pytest.mark.gpu
def test_the_full_update_is_the_same_on_eight_streams_as_on_one(tmp_path, monkeypatch):
    """It also copies to the target, which the one call that checks compiled code may not do."""
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    full = ["experiment=atari_btr", "env.num_envs=8", "batch_size=256", "agent.target_period=20"]
    weights = []
    for lanes in (8, 1):
        monkeypatch.setattr(scheduling, "Lanes", lambda _, count=lanes: Lanes(count))
        with opened(tmp_path, torch.device("cuda", 0), *full, "learning_starts=200") as run:
            run.start()
            while not run.finished:
                run.advance()
            for _ in range(1000):
                run.learner.update()
            assert run.learner.compiled
            networks = (run.agent.target.state_dict(), run.agent.online.state_dict())
            torch.testing.assert_close(*networks, rtol=0, atol=1e-7)
            weights.append(weights_of(run))
    assert torch.equal(*weights)


@pytest.mark.gpu
def test_the_full_update_has_the_eager_gradients_when_compiled(tmp_path):
    """With a rate of 0, both forms keep the same weights, and so draw the same batches."""
    full = ["experiment=atari_btr", "env.num_envs=8", "batch_size=256", "learning_starts=200"]
    gradients = []
    for mode in ("capture=false", "compile=true"):
        still = ["agent.learning_rate=0", "buffer/sampler=uniform"]
        with opened(tmp_path, torch.device("cuda", 0), *full, *still, mode) as run:
            run.start()
            while not run.finished:
                run.advance()
            for seed in range(15):
                torch.manual_seed(seed)
                run.learner.update()
            assert run.learner.compiled == (mode == "compile=true")
            gradients.append({k: v.grad.clone() for k, v in run.agent.online.named_parameters()})
    for name, eager in gradients[0].items():
        assert torch.dist(gradients[1][name], eager) < 0.15 * eager.norm(), name


def test_a_pool_larger_than_the_features_ends_the_command(command):
    code, output = command(*TINY_ATARI, "network.pool_size=6")
    assert (code, "24x24 to 3x3" in output) == (2, True)
