"""`demonstrations=`: a second buffer with a fixed share of every batch."""

import inspect
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch

from rlbuffers import Batch, ReplayBuffer
from rlbuffers.agents.normalization import Standardize
from rlbuffers.training.errors import UsageError
from tests.training.conftest import charts, finish, result_of, start
from tests.training.outside import callback, env
from tests.training.recorded import (
    DIAL,
    SPY,
    VISITOR,
    held,
    loaded,
    to_the_end,
    weights_of,
    write_steps,
)
from tests.training.test_compiling import AGENTS, SMALL
from tests.training.test_goals import HINDSIGHT
from tests.training.test_run import files_of

pytestmark = pytest.mark.filterwarnings("error:.*not (compiled|captured)")

RLPD = ["agent.num_critics=4", "agent.min_over=2", "agent.critic_layer_norm=true"]


@pytest.fixture
def shown(tmp_path):
    return f"demonstrations={write_steps(tmp_path / 'shown.npz')}"


def batches_of(run):
    """All of the `Spy`'s batches, [updates, B, ...]."""
    count = len(run.agent.batches)
    return Batch.cat(run.agent.batches)[torch.arange(8 * count).view(count, 8)]


@pytest.mark.parametrize(("ratio", "count"), [(0.5, 4), (0.3, 2), (0.9, 7)])
def test_they_end_every_batch_and_are_never_evicted(tmp_path, shown, ratio, count):
    options = [f"demonstration_ratio={ratio}", "buffer.capacity=48", "buffer.n_step=1"]
    with loaded(tmp_path, DIAL, *SPY, shown, *options) as run:
        obs = batches_of(to_the_end(run)).obs[..., 0]
        assert run.buffer.stats()["evicted"] > 100
        assert run.learner.demonstrations.buffer.capacity == 10  # 8 steps and 2 first observations
    assert obs[:, :-count].unique().tolist() == [0, 1, 2, 3, 4]
    assert obs[10:, -count:].unique().tolist() == [100, 101, 102, 103, 110, 111, 112, 113]


def test_their_returns_have_the_runs_n_step_gamma_and_clipping(tmp_path):
    file = write_steps(tmp_path / "shown.npz", rewards=np.tile([0.25, 0.5, 4, -8], 2))
    options = ["buffer.n_step=2", "buffer.gamma=0.5", "env.clip_rewards=true"]
    with loaded(tmp_path, DIAL, *SPY, f"demonstrations={file}", *options) as run:
        drawn = batches_of(to_the_end(run))[:, 4:]
    columns = (drawn.obs, drawn.reward, drawn.next_obs, drawn.discount)
    assert torch.stack([each.flatten() for each in columns], 1).unique(dim=0).tolist() == [
        *([100, 0.5, 102, 0.25], [101, 1, 103, 0.25], [102, 0.5, 104, 0], [103, -1, 104, 0]),
        *([110, 0.5, 112, 0.25], [111, 1, 113, 0.25], [112, 0.5, 114, 0.25], [113, -1, 114, 0.5]),
    ]


def test_priorities_are_of_the_runs_own_steps_and_the_loss_keeps_the_ratio(tmp_path, shown):
    sampler = ["buffer/sampler=prioritized", "buffer.sampler.alpha=1", "buffer.sampler.eps=1"]
    with loaded(tmp_path, DIAL, *SPY, shown, *sampler, "buffer.n_step=1") as run:
        weight = batches_of(to_the_end(run)).weight
        own = held(run.buffer)
        priorities = run.buffer.priorities(own.key)
    assert priorities.max() == 5  # the error of a demonstration is at least 100
    assert (priorities == own.obs[:, 0] + 1).sum() > 50
    assert weight.min() < 0.5
    torch.testing.assert_close(weight[:, 4:], weight[:, :4].mean(1, keepdim=True).expand(-1, 4))


def test_each_buffer_gets_its_own_write_backs_and_a_resume_keeps_them(tmp_path, shown):
    options = [DIAL, *VISITOR, shown, "buffer.n_step=1", "demonstration_ratio=0.125"]
    with loaded(tmp_path, *options) as run:
        to_the_end(run).save()
        own, theirs = held(run.buffer), held(run.learner.demonstrations.buffer)
    assert theirs.visits.sum() == run.progress.updates == 39  # each has one demonstration
    assert theirs.reward.tolist() == [-100, -101, -102, -103, -110, -111, -112, -113]
    assert own.visits.sum() > 100
    assert own.reward.tolist() == (-own.obs[:, 0]).where(own.visits > 0, 2).tolist()
    for _ in range(2):  # the second checkpoint is of a process that wrote nothing back
        with loaded(tmp_path, *options, "resume=auto") as run:
            torch.testing.assert_close(held(run.learner.demonstrations.buffer), theirs)
            run.save()


def test_hindsight_relabels_them_too(tmp_path):
    place = np.array([[10], [11], [12]], "f")
    arrays = {"actions": np.ones(3, int), "rewards": -np.ones(3), "terminals": np.zeros(3)}
    for name, achieved in (("observations", place), ("next_observations", place + 1)):
        arrays |= {f"{name}/achieved_goal": achieved, f"{name}/desired_goal": place * 0 + 50}
    np.savez(file := tmp_path / "shown.npz", **arrays)
    options = ["env.id=tests.training.test_goals:GoalLine-v0", *HINDSIGHT, f"demonstrations={file}"]
    with loaded(tmp_path, *options, *SPY) as run:
        drawn = Batch.cat([batch[4:] for batch in to_the_end(run).agent.batches])
    achieved, desired = (drawn.next_obs[key][:, 0] for key in ("achieved_goal", "desired_goal"))
    assert desired.unique().tolist() == [11, 12, 13, 50]
    assert (drawn.reward == 0).tolist() == (achieved == desired).tolist()
    assert drawn.terminated.tolist() == (achieved == desired).tolist()


def test_the_normaliser_and_the_reward_scale_see_them_once(tmp_path, shown):
    options = [DIAL, "agent=flashsac", "agent.critic_width=8", "network.normalize=true", shown]
    for resume in ("null", "auto"):
        with loaded(tmp_path, *options, "buffer.gamma=0.5", f"resume={resume}") as run:
            layer = next(m for m in run.agent.modules() if isinstance(m, Standardize))
            assert (layer.count, layer.mean, layer.var) == (8, 106.5, 26.25)
            # The returns of an episode are 1, 2.5, 5.25, and 8 at its end, where the sum restarts.
            assert run.agent.reward_scale.sums[0] == 8
            assert run.agent.reward_scale.largest == 8
            run.save()


def test_a_resume_reads_them_again_from_anywhere_and_in_any_form(command, tmp_path, shown):
    folder = tmp_path / "run"
    assert command(DIAL, "agent=td3", shown, f"hydra.run.dir={folder}")[0] == 0
    assert len(list(folder.glob("checkpoints/step_*/*"))) == 3  # model, manifest and one buffer
    with np.load(tmp_path / "shown.npz") as file:
        names = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
        ReplayBuffer.from_transitions(*map(file.get, names)).save(moved := tmp_path / "moved")
    (tmp_path / "shown.npz").unlink()
    code, output = command(f"resume={folder}", "total_steps=240")
    assert (code, "shown.npz is neither a file" in output) == (2, True)
    changes = ["total_steps=240", "demonstration_ratio=0.25", "buffer.n_step=2"]
    assert command(f"resume={folder}", f"demonstrations={moved}", *changes)[0] == 0
    assert result_of(folder)["updates"] == 196


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ({}, {"rewards": np.array([1, 2, 4, 8, 1, 2, 4, 8.5])}, "not the data that this run has"),
        ({}, {"terminals": np.zeros(8)}, "not the data that this run has"),
        ({}, {"episodes": 3}, "not the data that this run has"),
        ({}, None, "demonstrations=null is not the data"),
        (None, {}, "has had no demonstrations"),
    ],
)
def test_a_resume_with_other_demonstrations_is_refused(tmp_path, before, after, message):
    def options(changes):
        file = "null" if changes is None else write_steps(tmp_path / "shown.npz", **changes)
        return tmp_path / "run", DIAL, *SPY, f"demonstrations={file}", "resume=auto"

    with loaded(*options(before)) as run:
        run.save()
    files = files_of(tmp_path / "run")
    with pytest.raises(UsageError, match=message), loaded(*options(after)):
        pass
    assert files_of(tmp_path / "run") == files


def test_their_draws_follow_the_seed_and_do_not_repeat_after_a_resume(tmp_path, shown):
    def draws(folder, *overrides):
        with loaded(tmp_path / folder, DIAL, *SPY, shown, *overrides) as run:
            to_the_end(run).save()
            return batches_of(run).obs[:10, 4:].tolist()

    first = draws("a")
    assert first == draws("b") != draws("c", "seed=1")
    assert first != draws("a", "resume=auto", "total_steps=400")


@pytest.mark.parametrize(
    ("overrides", "changes", "message"),
    [
        (["demonstration_ratio=0.05"], {}, "=0.05 leaves no demonstration in a batch of 8"),
        (["demonstration_ratio=0.95"], {}, "leaves no step of the run's own in a batch of 8"),
        (["demonstration_ratio=1.5"], {}, "demonstration_ratio"),
        (["agent=drqn", "env.id=CartPole-v1"], {}, "learns from sequences, and demonstrations"),
        ([], {"actions": np.full(8, 3.0)}, "shown.npz: actions holds 3.0 in row 0"),
        ([], {"rewards": np.full(8, np.nan)}, "shown.npz: rewards holds nan in row 0"),
        (["env.id=Pendulum-v1"], {}, "shown.npz: observations has shape (8, 1), but (8, 3)"),
    ],
)
def test_what_cannot_work_is_refused_before_training(
    command, tmp_path, overrides, changes, message
):
    file = write_steps(tmp_path / "shown.npz", **changes)
    options = [DIAL, "agent=td3", f"demonstrations={file}", f"hydra.run.dir={tmp_path / 'run'}"]
    code, output = command(*options, *overrides)
    assert (code, message in output, files_of(tmp_path / "run")) == (2, True, {}), output


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_episode_of_a_minari_dataset_is_kept(tmp_path, monkeypatch):
    to_minari = pytest.importorskip("rlbuffers.adapters.minari").to_minari
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    file = write_steps(tmp_path / "shown.npz", episodes=3)
    with loaded(tmp_path, DIAL, *SPY, f"demonstrations={file}") as run:
        checksum = run.learner.demonstrations.checksum
        to_minari(run.learner.demonstrations.buffer, "test/dial-v0", env=gym.make("Dial-v0"))
    with loaded(tmp_path, DIAL, *SPY, "demonstrations=test/dial-v0") as run:
        shown = run.learner.demonstrations
        assert (len(shown.buffer), shown.buffer.capacity, shown.checksum) == (12, 15, checksum)


def test_an_empty_snapshot_is_refused(tmp_path):
    with loaded(tmp_path, DIAL, *SPY) as run:
        run.buffer.save(file := tmp_path / "empty.rlbuffer")
    with (
        pytest.raises(UsageError, match="holds no step"),
        loaded(tmp_path, DIAL, *SPY, f"demonstrations={file}"),
    ):
        pass


def own_steps_as_data(folder, *overrides, device):
    """A snapshot of 200 random steps of the task."""
    with loaded(folder, *overrides, "learning_starts=200", "capture=false", device=device) as run:
        to_the_end(run).buffer.save(file := folder / "steps.rlbuffer")
    return file


def changes_by_updates(folder, device, mode, *overrides):
    """What 26 updates do to the weights. With a graph, it must hold the draws where it can."""
    with loaded(folder, *overrides, mode, device=device) as run:
        if not run.config.offline:
            to_the_end(run)
        before, compiled = weights_of(run), 0
        for _ in range(26):
            run.learner.update()
            compiled += run.learner.compiled
        assert run.learner.captured == (mode != "capture=false")
        assert compiled >= 10 or mode != "compile=true"
        if mixed := run.learner.demonstrations:
            assert mixed.buffer.capturable == run.buffer.capturable
        assert run.buffer.capturable or device.type == "cpu"
        return weights_of(run) - before


def assert_graphs_learn_as_python_does(request, folder, device, modes, *overrides):
    request.getfixturevalue("without_tf32")
    if device.type == "cpu":
        request.getfixturevalue("compiler")  # Inductor takes a quarter of a minute for each
    eager = changes_by_updates(folder, device, "capture=false", *overrides)
    for mode in modes:
        difference = changes_by_updates(folder, device, mode, *overrides) - eager
        assert difference.norm() < 0.01 * eager.norm(), mode


MIXED = {name: line for name, line in AGENTS.items() if name != "drqn"} | {
    "rlpd": ["experiment=pendulum_sac", *RLPD, "network.normalize=true", "buffer.n_step=3"],
    "hindsight": [
        *("experiment=bitflip_dqn", "env.kwargs.bits=4", "env.num_envs=4"),
        "buffer.relabel.reward_fn.path=rlbuffers.training.tasks.goal_reached",
        "buffer.relabel.terminated_fn=rlbuffers.training.tasks.goal_reached",
    ],
    "stacks": [env("Robot"), "agent=sac", "env.frame_stack=2", "buffer.compress=true"],
}


@pytest.mark.parametrize("agent", MIXED)
def test_a_mixed_update_is_one_graph_that_learns_as_python_does(request, tmp_path, device, agent):
    options = [*SMALL, *MIXED[agent]]
    file = own_steps_as_data(tmp_path, *options, device=device)
    options += [f"demonstrations={file}", "demonstration_ratio=0.35", "learning_starts=200"]
    modes = ["compile=false", "compile=true"] if agent in ("dqn", "rlpd") else ["compile=false"]
    assert_graphs_learn_as_python_does(request, tmp_path, device, modes, *options, "seed=1")


def assert_each_update_is_one_launch(run):
    """No draw is made from Python, so the graph holds them all, and the host does not wait."""
    for _ in range(26):
        run.learner.update()
    called = set()  # Python 3.12's cProfile leaves some of them out
    sys.setprofile(lambda frame, *_: called.add(frame.f_code))
    try:
        for _ in range(6):
            run.learner.update()
    finally:
        sys.setprofile(None)
    assert type(run.learner).update.__code__ in called
    assert inspect.unwrap(ReplayBuffer.sample).__code__ not in called

    with torch.profiler.profile() as profile, torch.profiler.record_function("updates"):
        for _ in range(6):
            run.learner.update()
    events = [event for event in profile.events() if event.device_type.name == "CPU"]
    end = next(event.time_range.end for event in events if event.name == "updates")
    names = [event.name for event in events if event.time_range.start < end]
    assert names.count("cudaGraphLaunch") == 6
    assert not [name for name in names if "Synchronize" in name]


@pytest.mark.gpu
@pytest.mark.parametrize("storage", ["device", "pinned"])
@pytest.mark.parametrize("agent", ["dqn", "td3", "rlpd"])
def test_both_draws_and_the_update_are_one_launch(tmp_path, agent, storage):
    options, cuda = [*SMALL, *MIXED[agent], f"buffer.storage={storage}"], torch.device("cuda")
    file = own_steps_as_data(tmp_path, *options, device=cuda)
    with loaded(tmp_path, *options, f"demonstrations={file}", device=cuda) as run:
        assert_each_update_is_one_launch(to_the_end(run))


def test_a_graph_writes_back_to_both_buffers(tmp_path, shown, device):
    options = [DIAL, *VISITOR, shown]
    options += ["buffer.n_step=1", "demonstration_ratio=0.4", "total_steps=80", "log_every=80"]
    visits = []
    for capture in (False, True):
        with loaded(tmp_path, *options, f"capture={capture}", device=device) as run:
            to_the_end(run)
            buffers = run.buffer, run.learner.demonstrations.buffer
            assert run.learner.captured == capture
            visits.append([held(buffer).visits.tolist() for buffer in buffers])
    assert visits[0] == visits[1]
    assert all(sum(each) > 20 for each in visits[1])


def test_a_simulator_on_tensors_takes_them(tmp_path, device):
    from tests.training.test_tensors import PENDULUMS, on
    from tests.training.test_tensors import SMALL as ON_TENSORS

    options = [*ON_TENSORS, PENDULUMS, *on(device)]
    file = own_steps_as_data(tmp_path, *options, device=device)
    with loaded(tmp_path, *options, f"demonstrations={file}", device=device) as run:
        assert to_the_end(run).learner.captured
        assert (run.buffer.writer, len(run.learner.demonstrations.buffer)) == ("device", 200)


def test_each_rank_has_all_of_them(tmp_path):
    shown = f"demonstrations={write_steps(tmp_path / 'shown.npz', episodes=1)}"
    options = [DIAL, "agent=sac", *RLPD, "network.normalize=true", "total_steps=80", shown]
    options += ["trainer.devices=2", callback("Keep", folder=tmp_path), f"hydra.run.dir={tmp_path}"]
    finish(start(*options, GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1"))
    first, second = (torch.load(tmp_path / f"kept_{rank}.pt")["weights"] for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert first["actor.0.parts.0.0.count"] == 80 + 4
    assert charts(tmp_path)["losses/critic_loss"]
