"""`overlap_add`: a step is stored while the environments take the next."""

import pytest
import torch
from ale_py.vector_env import AtariVectorEnv

from rlbuffers import ReplayBuffer
from rlbuffers.training import load_policy, train
from tests.training.conftest import charts, compose

ATARI = (
    "experiment=pong_dqn env.id=ALE/Breakout-v5 env.num_envs=2 network.hidden=[] "
    "network.convolutions=[[1,8,8]] eval.max_episode_steps=5 eval.every=null "
    "eval.final_episodes=1"
)


@pytest.mark.filterwarnings("ignore:An evaluation episode was cut")
@pytest.mark.parametrize(
    "overrides",
    [
        "env.vectorization=sync learning_starts=0",
        "env.vectorization=async eval.num_envs=1",
        "experiment=blind_cartpole_drqn replay_ratio=0",  # the recurrent state is stored too
        f"{ATARI} env.life_loss=true",
    ],
)
def test_the_buffer_gets_the_same_steps(tmp_path, overrides):
    held = []
    for late in ("true", "false"):
        folder = tmp_path / late
        train(compose(*overrides.split(), "random_steps=200", f"overlap_add={late}"), folder)
        assert all(step == added for step, added in charts(folder)["buffer/added"])
        buffer = ReplayBuffer.load(next(folder.glob("checkpoints/step_*200/buffer_0.*")), "cpu")
        assert buffer.stats()["episodes"] > 0
        held.append(dict(buffer.get(buffer.keys())))
    torch.testing.assert_close(*held, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:An evaluation episode was cut")
def test_the_emulators_run_during_add(run, monkeypatch):
    calls = []

    def note(owner, name):
        plain = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: (calls.append(name), plain(*a, **k))[1])

    note(AtariVectorEnv, "send"), note(AtariVectorEnv, "recv"), note(ReplayBuffer, "add")
    run(*ATARI.split(), "total_steps=8")
    assert "send recv add send recv send add recv send add recv add" in " ".join(calls)


@pytest.mark.parametrize("sampler", ["uniform", "prioritized"])
def test_how_a_run_is_watched_does_not_change_the_weights(tmp_path, device, sampler):
    common = ["overlap_add=true", f"buffer/sampler={sampler}", f"trainer.accelerator={device.type}"]
    others = ["seed=0", "log_every=12", "eval.every=28", "checkpoint.every_steps=52"]
    weights = []
    for i, other in enumerate(others):
        train(compose(*common, other), tmp_path / str(i))
        weights.append(load_policy(tmp_path / str(i)).agent.state_dict())
    torch.testing.assert_close(weights[1:], weights[:1] * 3, rtol=0, atol=0)
