"""`offline=true`: a run whose steps are updates on its prefill."""

import numpy as np
import pytest
import torch

from rlbuffers import Batch
from rlbuffers.report.groups import group_runs
from rlbuffers.report.runs import read_run
from rlbuffers.training import load_policy
from rlbuffers.training.errors import UsageError
from rlbuffers.training.ranks import Ranks
from tests.training.conftest import charts, checkpoints, finish, result_of, start, steps_of
from tests.training.outside import callback
from tests.training.recorded import DIAL, SPY, loaded, to_the_end, weights_of, write_steps
from tests.training.test_compiling import SMALL
from tests.training.test_demonstrations import (
    assert_each_update_is_one_launch,
    assert_graphs_learn_as_python_does,
    own_steps_as_data,
)
from tests.training.test_run import files_of

pytestmark = pytest.mark.filterwarnings("error:.*not (compiled|captured)")

TD3_BC = ["experiment=halfcheetah_td3bc", DIAL, "network.hidden=[16]"]


@pytest.fixture
def data(tmp_path):
    return f"prefill={write_steps(tmp_path / 'data.npz')}"


def test_each_step_is_an_update_and_no_environment_is_stepped(tmp_path, data):
    with loaded(tmp_path, DIAL, *SPY, "offline=true", data, "total_steps=50") as run:
        agent = to_the_end(run).agent
        assert (run.progress.updates, len(agent.batches), agent.steps) == (50, 50, [*range(50)])
        assert (len(run.buffer), Batch.cat(agent.batches).obs.min()) == (8, 100)


def test_td3_bc_takes_the_datas_action_and_is_evaluated_charted_and_saved(command, tmp_path):
    seen = np.tile(np.arange(4, dtype="f"), 2)
    file = write_steps(tmp_path / "data.npz", observations=seen, next_observations=seen + 1)
    options = ["agent.learning_rate=3e-3", "agent.bc_weight=10", "checkpoint.every_steps=120"]
    code, output = command(*TD3_BC, f"prefill={file}", *options, "trainer.enable_progress_bar=true")
    result = result_of(tmp_path)
    assert (code, "no update" in output, " updates/s" in output) == (0, False, True)
    assert (result["env_steps"], result["updates"], result["eval_return"]) == (200, 200, 10)
    assert steps_of(tmp_path, "eval/return") == [80, 160, 200]
    assert steps_of(tmp_path, "losses/actor_loss") == [40, 80, 120, 160, 200]
    assert "charts/episodic_return" not in charts(tmp_path)
    assert checkpoints(tmp_path) == [120, 200]

    policy = load_policy(tmp_path)
    assert policy(seen[:, None]) == pytest.approx(0.5, abs=0.1)
    statistics = policy.agent.actor[0].parts[0][0]
    assert (statistics.count, statistics.mean, statistics.var) == (8, 1.5, 1.25)

    code, output = command(f"resume={tmp_path}", "offline=false", "total_steps=240")
    assert (code, "offline was true and is now false" in output) == (2, True)


def test_a_resumed_run_learns_exactly_as_an_unbroken_one_without_its_file(tmp_path, data):
    def weights_after(name, steps):
        options = [data, "buffer/sampler=loss_adjusted", f"total_steps={steps}", "resume=auto"]
        with loaded(tmp_path / name, *TD3_BC, *options, "capture=false") as run:
            to_the_end(run).save()
            return weights_of(run)

    unbroken, halfway = weights_after("unbroken", 30), weights_after("resumed", 15)
    (tmp_path / "data.npz").unlink()
    assert not torch.equal(halfway, unbroken)
    assert torch.equal(weights_after("resumed", 30), unbroken)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("prefill=null", "offline=true has no data to learn from. Give it as prefill"),
        ("demonstrations=other.npz", "learns from prefill alone"),
        ("actors.count=2", "leave actors.count out"),
        ("buffer.capacity=9", "would need 10 of its 9"),
    ],
)
def test_what_cannot_work_is_refused_before_training(command, tmp_path, data, override, message):
    code, output = command(*TD3_BC, data, override, f"hydra.run.dir={tmp_path / 'run'}")
    assert (code, message in output, files_of(tmp_path / "run")) == (2, True, {}), output


def test_an_empty_prefill_is_refused(tmp_path):
    with loaded(tmp_path, DIAL, *SPY) as run:
        run.buffer.save(file := tmp_path / "empty.rlbuffer")
    with pytest.raises(UsageError, match="is empty"), loaded(tmp_path, *TD3_BC, f"prefill={file}"):
        pass


def test_a_resume_that_has_no_room_for_all_the_data_is_refused(tmp_path, data):
    for capacity in (20, 10):  # 10 rows just hold it
        with loaded(tmp_path, *TD3_BC, data, f"buffer.capacity={capacity}", "resume=auto") as run:
            run.progress.env_steps += 1
            run.save()
    with (
        pytest.raises(UsageError, match="would keep only 4 of the 8 steps"),
        loaded(tmp_path, *TD3_BC, data, "buffer.capacity=5", "resume=auto"),
    ):
        pass


def test_a_resume_that_leaves_another_rank_no_episode_is_refused(tmp_path, data, monkeypatch):
    with loaded(tmp_path, *TD3_BC, data) as run:
        run.save()
    # The other rank agrees in all, but the size of its buffer is 0.
    monkeypatch.setattr(Ranks, "all_gather", lambda _, own: [own, 0 if own == 8 else own])
    with (
        pytest.raises(UsageError, match="leaves rank 1 no data"),
        loaded(tmp_path, *TD3_BC, data, "resume=auto"),
    ):
        pass


def test_an_offline_update_is_a_graph_that_learns_as_python_does(request, tmp_path, device):
    file = own_steps_as_data(tmp_path, "experiment=pendulum_td3", device=device)
    options = ["experiment=halfcheetah_td3bc", "env.id=Pendulum-v1", *SMALL, f"prefill={file}"]
    modes = ["compile=false", "compile=true"]
    assert_graphs_learn_as_python_does(request, tmp_path, device, modes, *options)


@pytest.mark.gpu
def test_an_offline_update_is_one_launch(tmp_path, data):
    with loaded(tmp_path, *TD3_BC, data, device=torch.device("cuda")) as run:
        assert_each_update_is_one_launch(to_the_end(run))


@pytest.mark.gpu
@pytest.mark.parametrize(("updates", "compiles"), [(49_999, False), (50_000, True)])
def test_a_long_run_on_a_gpu_compiles(tmp_path, data, compiler, updates, compiles):
    options = [data, f"total_steps={updates}", "replay_ratio=0.1"]
    with loaded(tmp_path, *TD3_BC, *options, device=torch.device("cuda")) as run:
        run.start()
        run.advance()
        assert run.learner.captured
        assert run.learner.compiled == compiles


def test_ranks_share_the_episodes_and_one_normaliser(run, tmp_path, data):
    run(*TD3_BC, data, "total_steps=1")  # its statistics are of 8 steps, with the mean 106.5
    other = write_steps(tmp_path / "other.npz", episodes=3)  # 12 steps, with the mean 111.5
    options = [f"prefill={other}", f"init_from={tmp_path}", "total_steps=20", "trainer.devices=2"]
    options += [callback("Keep", folder=tmp_path), f"hydra.run.dir={tmp_path / 'two'}"]
    finish(start(*TD3_BC, *options, GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1"))
    first, second = (torch.load(tmp_path / f"kept_{rank}.pt")["weights"] for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert [first[f"actor.0.parts.0.0.{name}"] for name in ("count", "mean")] == [20, 109.5]
    assert result_of(tmp_path / "two")["updates"] == 20
    assert charts(tmp_path / "two")["buffer/size"] == [(20, 8)]


@pytest.mark.parametrize("setting", ["prefill", "demonstrations"])
def test_the_report_keeps_different_data_at_one_path_apart(command, tmp_path, setting):
    for seed, episodes in enumerate((2, 2, 3)):
        file, folder = write_steps(tmp_path / "a.npz", episodes), tmp_path / f"run{seed}"
        settings = DIAL, "agent=sac", f"{setting}={file}", f"seed={seed}", "total_steps=8"
        assert command(*settings, f"hydra.run.dir={folder}")[0] == 0
        assert command(f"resume={folder}", "total_steps=16")[0] == 0
    groups, _ = group_runs([read_run(tmp_path / f"run{seed}") for seed in range(3)])
    assert [[run.seed for run in group.runs] for group in groups] == [[0, 1], [2]]
    assert all(group.label.startswith(f"{setting}={file}#") for group in groups)

    first, other = (read_run(tmp_path / f"run{seed}") for seed in (0, 2))
    other.config["batch_size"] += 1  # which must not get the credit for what the data does
    assert all(f"{setting}={file}#" in group.label for group in group_runs([first, other])[0])
