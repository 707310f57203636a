"""An agent's own sequences, extras and write-back, and other samplers, in the trainer."""

import pytest
import torch

from rlbuffers import ReplayBuffer
from tests.training.conftest import charts
from tests.training.outside import STEPS, agent, callback


def saved_buffer(folder, **options):
    path = max(
        (folder / "checkpoints").glob("step_*/*.rlbuffer"), key=lambda p: int(p.parent.name[5:])
    )
    return ReplayBuffer.load(path, "cpu", **options)


@pytest.mark.parametrize("overlap_add", [False, True])
def test_extras_are_stored_and_written_back_by_key(run, tmp_path, device, overlap_add):
    sampler = ["buffer/sampler=prioritized", "buffer.sampler.alpha=1", "buffer.sampler.eps=0"]
    options = [f"trainer.accelerator={device.type}", f"overlap_add={overlap_add}"]
    keep = callback("Keep", folder=tmp_path)
    run(STEPS, *agent("Dreaming"), *sampler, *options, "buffer.n_step=1", keep)
    assert {value for _, value in charts(tmp_path)["losses/wrong"]} == {0}
    buffer = saved_buffer(tmp_path)
    held = buffer.get(buffer.keys())
    assert held.time.tolist() == held.obs[:, 0].tolist()
    assert (held.reward == -7).tolist() == (held.visits > 0).tolist()
    assert held.visits.max() > 1
    priorities = buffer.priorities(held.key).round(decimals=9)  # a GPU's 5 ** 1 is not quite 5
    is_its_own = priorities == held.time + 2
    assert is_its_own.sum() > 50
    # The others have the highest priority of their time, which never falls within a ring.
    rings = torch.arange(4).repeat_interleave(buffer.ring_sizes())
    assert ((10 * rings + priorities)[~is_its_own].diff() >= 0).all()
    assert (priorities.min(), priorities.max()) == (1, 6)
    assert torch.load(tmp_path / "kept_0.pt")["captured"] or device.type == "cpu"


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("option", "Dreaming's sequences cannot be drawn: .*Leave final_step out"),
        ("full", "full sequences of 20, but learning_starts gives"),
        ("sums", "its batch has sums of 5"),
        ("overflow", "refused step 0: time .*1000000"),
        ("name", r"a dict of the extras \['time', 'visits'\]: \['typo'\]"),
        ("shape", r"shape \(4,\) for time, not \(4, 1\)"),
    ],
)
def test_an_agents_mistake_is_named(run, fault, message):
    with pytest.raises(Exception, match=message):
        run(STEPS, *agent("Dreaming"), f"+agent.fault={fault}")


def test_by_episode_is_a_choice_of_the_config(run, tmp_path, device):
    run("buffer/sampler=by_episode", f"trainer.accelerator={device.type}")
    assert repr(saved_buffer(tmp_path).sampler) == "ByEpisode()"


def test_a_users_sampler_comes_from_their_own_yaml_and_its_run_resumes(command, tmp_path):
    (folder := tmp_path / "conf" / "buffer" / "sampler").mkdir(parents=True)
    (folder / "faint.yaml").write_text(
        "_target_: tests.replay.support.samplers.Newest\nweight: 1e-6"
    )
    own, run = [f"--config-dir={tmp_path / 'conf'}", "buffer/sampler=faint"], tmp_path / "run"
    code, output = command(*own, f"hydra.run.dir={run}")
    assert code == 0, output
    assert 0 < max(value for _, value in charts(run)["losses/td_loss"]) < 1e-3
    code, output = command(f"resume={run}", "total_steps=240", "buffer.capacity=500")
    assert code == 0, output
    with pytest.raises(ValueError, match="sampler Newest"):
        saved_buffer(run)
