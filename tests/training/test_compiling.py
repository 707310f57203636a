"""The trainer's `compile`: each agent learns what it does eagerly, and a run says what it cost."""

import contextlib
import os
import signal

import pytest
import torch

from rlbuffers.training.config.schema import checked_config, resolved
from rlbuffers.training.run import Run
from tests.training.conftest import checkpoints, compose, finish, result_of
from tests.training.outside import callback, env

pytestmark = pytest.mark.filterwarnings("error:.*not (compiled|captured)")

SMALL = ["network.hidden=[32,32]", "batch_size=32", "matmul_precision=highest"]
AGENTS = {
    "dqn": ["buffer/sampler=prioritized", "agent.target_period=4"],
    "distributional dqn": ["agent.atoms=11", "agent.noisy=true"],
    "drqn": ["experiment=blind_cartpole_drqn"],
    "btr": ["agent=btr", "agent.stream_width=16", "agent.cosines=8", "agent.target_period=4"],
    "sac": ["experiment=pendulum_sac"],
    "td3": ["experiment=pendulum_td3"],
    "fasttd3": ["agent=fasttd3", "env.id=Pendulum-v1", "agent.critic_hidden=[32]"],
    "flashsac": [
        "agent=flashsac",
        "env.id=Pendulum-v1",
        "agent.critic_width=16",
        "agent.blocks=1",
        "network.hidden=[]",
    ],
    "drqv2": [
        "agent=drqv2",
        env("Robot"),
        "agent.hidden=[32]",
        "network.precision=float32",
        "network.hidden=[]",
    ],
}


@contextlib.contextmanager
def opened(folder, device, *overrides):
    with contextlib.ExitStack() as stack:
        yield Run(checked_config(resolved(compose(*overrides))), folder, device, stack)


def weights_of(run):
    return torch.cat([weight.detach().flatten() for weight in run.agent.parameters()])


@pytest.mark.parametrize("agent", AGENTS)
def test_ten_compiled_updates_give_the_eager_weights(tmp_path, device, agent, without_tf32):
    changes = []
    for mode in ("capture=false", "compile=true"):
        with opened(tmp_path, device, *SMALL, *AGENTS[agent], "learning_starts=200", mode) as run:
            run.start()
            while not run.finished:
                run.advance()
            before, compiled_updates = weights_of(run), 0
            for _ in range(26):
                run.learner.update()
                compiled_updates += run.learner.compiled
            changes.append(weights_of(run) - before)
    assert compiled_updates >= 10
    assert (changes[1] - changes[0]).norm() < 0.01 * changes[0].norm()


@pytest.mark.parametrize(("updates", "on_a_gpu"), [(49_999, False), (50_000, True)])
def test_by_default_only_a_long_run_on_a_gpu_compiles(
    tmp_path, device, compiler, updates, on_a_gpu
):
    with opened(tmp_path, device, f"total_steps={40 + updates}", "replay_ratio=1") as run:
        run.start()
        run.advance()
        run.advance()
        assert run.learner.captured
        assert run.learner.compiled == (on_a_gpu and device.type == "cuda")


@pytest.mark.parametrize("capture", [True, False])
def test_compile_gpu_compiles_a_short_run_but_only_where_a_gpu_captures(
    tmp_path, device, compiler, capture
):
    with opened(tmp_path, device, "compile=gpu", f"capture={capture}", "replay_ratio=1") as run:
        run.start()
        run.advance()
        run.advance()
        assert run.learner.compiled == (capture and device.type == "cuda")


def test_the_bar_and_the_result_tell_of_compiling(command, tmp_path, compiler):
    code, output = command("compile=true", "trainer.enable_progress_bar=true")
    result = result_of(tmp_path)
    assert (code, "CartPole-v1, compiling" in output) == (0, True)
    assert "compiling" not in output.rpartition("CartPole-v1")[2].partition("\n")[0]
    assert 0 < result["compile_seconds"] < result["seconds"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_compiling_saves_the_run(command, tmp_path, compiler, number):
    def signalled(function, tensors):
        compiler.compile = lambda function, tensors: function
        os.kill(os.getpid(), number)
        return function

    compiler.compile = signalled
    assert command("compile=true")[0] == 128 + number
    (step,) = checkpoints(tmp_path)
    assert 40 < step < 80
    assert command(f"resume={tmp_path}")[0] == 0
    result = result_of(tmp_path)
    assert (result["updates"], result["compile_seconds"] > 0) == (39, True)


def test_two_ranks_compile_and_keep_equal_weights(tmp_path):
    from tests.training.test_ranks import start_nodes

    options = ["trainer.num_nodes=2", "compile=true", callback("Keep", folder=tmp_path)]
    outputs = [finish(node) for node in start_nodes(*options, f"hydra.run.dir={tmp_path}")]
    assert not any("not compiled" in output or "not captured" in output for output in outputs)
    assert result_of(tmp_path)["compile_seconds"] > 0
    weights = (torch.load(tmp_path / f"kept_{rank}.pt")["weights"] for rank in range(2))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_compiling_without_capture_is_refused(command):
    code, output = command("compile=true", "capture=false")
    assert (code, "needs capture=true" in output) == (2, True)
