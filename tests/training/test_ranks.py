import socket

import pytest
import torch
from gymnasium.spaces import Box

from rlbuffers.agents import TD3
from rlbuffers.agents.learning import gradient_step
from rlbuffers.training.ranks import average_gradients, broadcast_weights
from tests.training.conftest import charts, checkpoints, finish, result_of, start, steps_of
from tests.training.outside import callback


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def start_nodes(*arguments):
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}
    return [start(*arguments, NODE_RANK=str(node), **meeting) for node in range(2)]


def assert_equal_weights_and_different_buffers(folder):
    first, second = (torch.load(folder / f"kept_{rank}.pt")["weights"] for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    buffers = max((folder / "checkpoints").glob("step_*")).glob("buffer_*")
    assert len({path.read_bytes() for path in buffers}) == 2


def test_two_nodes_learn_cartpole_and_resume(command, tmp_path):
    lengths = ["total_steps=16000", "learning_starts=1000", "log_every=2000", "eval.every=2000"]
    settings = [
        # Few, large updates: an exchange is slow where the ranks share their cores.
        *("batch_size=256", "replay_ratio=0.0625", "agent.target_period=10"),
        *("agent.learning_rate=4e-3", "agent.epsilon_steps=5000", "eval.episodes=10"),
        "buffer.capacity=2e4",
        "eval.final_episodes=20",
        "trainer.num_nodes=2",
    ]
    for node in start_nodes(
        *lengths, *settings, callback("Keep", folder=tmp_path), f"hydra.run.dir={tmp_path}"
    ):
        finish(node)
    assert_equal_weights_and_different_buffers(tmp_path)
    assert max(score for _, score in charts(tmp_path)["eval/return"]) > 100  # at random: 22

    for node in start_nodes(f"resume={tmp_path}", "total_steps=18000"):
        finish(node)
    assert_equal_weights_and_different_buffers(tmp_path)
    assert result_of(tmp_path)["updates"] == 531  # (18,000 - 8 - 1,000) / 2 ranks / 16
    assert steps_of(tmp_path, "charts/SPS") == list(range(2000, 18001, 2000))

    code, output = command(f"resume={tmp_path}", "trainer.num_nodes=1", "total_steps=18004")
    assert (code, "kept 18,000 of 18,000 transitions" in output) == (0, True), output


@pytest.mark.parametrize("how", ["devices", "torchrun"])
def test_other_ways_to_start_ranks(tmp_path, how):
    arguments = [
        "experiment=pendulum_sac",
        callback("Keep", folder=tmp_path),
        f"hydra.run.dir={tmp_path}",
    ]
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
    if how == "devices":
        finish(start(*arguments, "trainer.devices=2", **loopback))
    else:
        launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
        finish(start(*arguments, launcher=[*launcher, f"--master-port={free_port()}"], **loopback))
    assert_equal_weights_and_different_buffers(tmp_path)
    assert result_of(tmp_path)["env_steps"] == 200


@pytest.mark.parametrize(
    ("name", "codes", "saved"),
    [("SIGTERM", (143, 143), [120]), ("SIGKILL", (1, -9), []), ("SIGSTOP", (1, None), [])],
)
def test_what_happens_to_one_rank_ends_both(tmp_path, name, codes, saved):
    options = [callback("Signal", step=80, name=name, folder=tmp_path, rank=1)]
    if name == "SIGSTOP":
        options += ["rank_timeout=8"]  # the others must not run out of it
    if name == "SIGTERM":  # a scheduler signals the environments' processes too
        workers = "{_target_:tests.training.habits.TerminateWorkers,step:80}"
        options = [options[0].replace("[", f"[{workers},"), "env.vectorization=async"]
    nodes = start_nodes("trainer.num_nodes=2", *options, f"hydra.run.dir={tmp_path}")
    try:
        for node, code in zip(nodes, codes, strict=True):
            if code is not None:
                finish(node, code)
    finally:
        nodes[1].kill()
        nodes[1].wait()
    assert checkpoints(tmp_path) == saved


def test_all_ranks_save_when_one_has_no_room(tmp_path):
    arguments = ["trainer.num_nodes=2", callback("NoRoom", step=80), f"hydra.run.dir={tmp_path}"]
    for node in start_nodes(*arguments):
        assert "no room for step 80: Nothing is free. Continue with resume=" in finish(node, 1)
    assert checkpoints(tmp_path) == [120]


def test_a_rank_takes_the_count_of_a_delayed_actor_with_the_weights(monkeypatch):
    space = Box(-1, 1, (1,))
    first, second = TD3(space, space), TD3(space, space)
    first.next_variant()
    sent = iter(first.state_dict().values())
    monkeypatch.setattr(torch.distributed, "broadcast", lambda tensor, _: tensor.copy_(next(sent)))
    broadcast_weights(second)
    assert second.next_variant() == first.next_variant() == {"step_actor": True}


def test_it_is_the_mean_gradient_that_is_clipped(monkeypatch):
    other_rank, exchanged = torch.tensor([-30.0, 8.0]), []

    def all_reduce(flat):
        flat += flat.clone() if exchanged else other_rank
        exchanged.append(True)

    monkeypatch.setattr(torch.distributed, "all_reduce", all_reduce)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    weight = torch.zeros(2, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=1)
    average_gradients([optimizer])
    gradient_step(optimizer, weight @ torch.tensor([36.0, 0.0]), max_grad_norm=1)  # mean: (3, 4)
    torch.testing.assert_close(weight.detach(), torch.tensor([-0.6, -0.8]))


@pytest.mark.gpu
@pytest.mark.parametrize("compiles", [False, True])
def test_nccl_averages_gradients_inside_the_graph(tmp_path, compiles):
    kept = {}
    for strategy in ("ddp", "auto"):
        folder = tmp_path / strategy
        options = [
            f"trainer.strategy={strategy}",
            "trainer.accelerator=cuda",
            f"compile={compiles}",
            f"hydra.run.dir={folder}",
        ]
        loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_DEBUG": "VERSION"}
        output = finish(start(*options, callback("Keep", folder=folder), **loopback))
        assert ("NCCL version" in output) == (strategy == "ddp")
        assert "not compiled" not in output
        assert bool(result_of(folder)["compile_seconds"]) == compiles
        kept[strategy] = torch.load(folder / "kept_0.pt")
    assert kept["ddp"]["captured"]
    weights = (each["weights"] for each in kept.values())
    torch.testing.assert_close(*weights, rtol=0, atol=1e-5 if compiles else 0)
