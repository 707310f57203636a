import errno
import shutil
import signal
import time
from unittest import mock

import gymnasium as gym
import h5py
import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks.kill_and_resume import kill_and_resume
from rlbuffers import ReplayBuffer
from rlbuffers.training import load_policy
from tests.training.conftest import charts, checkpoints, finish, result_of, start, steps_of
from tests.training.outside import STEPS, callback

pytestmark = pytest.mark.filterwarnings("ignore:.*not within the observation space")


def newest(folder):
    return max((folder / "checkpoints").glob("step_*"))


def model_of(folder):
    return torch.load(newest(folder) / "agent.ckpt")


def buffer_of(folder):
    return ReplayBuffer.load(newest(folder) / "buffer_0.rlbuffer", device="cpu")


def contents(folder):
    return {
        path: path.read_bytes() for path in (folder / "checkpoints").rglob("*") if path.is_file()
    }


def test_a_resumed_run_learns_exactly_what_an_unbroken_one_does(command, tmp_path, device):
    """This environment's episodes end at the checkpoint, so even its restart changes nothing."""
    common = [STEPS, "buffer/sampler=prioritized", "final_beta=null", "agent.decay_steps=300"]
    common += ["agent.target_period=7", f"trainer.accelerator={device.type}"]
    whole, parts = tmp_path / "whole", tmp_path / "parts"
    assert command(*common, "total_steps=280", f"hydra.run.dir={whole}")[0] == 0
    assert command(*common, "total_steps=120", f"hydra.run.dir={parts}")[0] == 0
    assert command(f"resume={parts}", "total_steps=280")[0] == 0
    for name in ("state_dict", "optimizers"):
        first, second = (
            model_of(f)["rlbuffers"].get(name) or model_of(f)[name] for f in (whole, parts)
        )
        states = [
            [o["state"] for o in each] if name == "optimizers" else each for each in (first, second)
        ]
        torch.testing.assert_close(*states, rtol=0, atol=0)
    assert (newest(whole) / "buffer_0.rlbuffer").read_bytes() == (
        newest(parts) / "buffer_0.rlbuffer"
    ).read_bytes()
    assert result_of(whole)["updates"] == result_of(parts)["updates"]


@pytest.mark.parametrize(
    ("name", "code", "saved"),
    [("SIGTERM", 143, [100, 120]), ("SIGINT", 130, [100, 120]), ("SIGKILL", -9, [100])],
)
def test_a_stopped_run_goes_on_with_the_same_charts_and_schedule(
    command, tmp_path, name, code, saved
):
    stop = callback("Signal", step=120, name=name, folder=tmp_path)
    settings = [STEPS, "+env.kwargs.length=7", "checkpoint.every_steps=100", "checkpoint.keep=9"]
    finish(start(*settings, stop, "total_steps=320", f"hydra.run.dir={tmp_path}"), code)
    assert checkpoints(tmp_path) == saved
    assert command(f"resume={tmp_path}")[0] == 0
    assert checkpoints(tmp_path) == [*saved, 200, 300, 320]
    assert steps_of(tmp_path, "eval/return") == [80, 160, 240, 320]
    assert steps_of(tmp_path, "charts/SPS") == [40, 80, 100, 120, 160, 200, 240, 280, 300, 320]

    buffer = buffer_of(tmp_path)
    buffer.n_step = 1
    held = buffer.get(buffer.keys())
    assert (len(held), held.truncated.sum(), buffer.stats()["breaks"]) == (320, 4, 0)
    assert (held.next_obs == held.obs + 1).all()


def test_a_run_with_no_whole_checkpoint_is_left_alone(command, tmp_path):
    command("checkpoint.every_steps=80")
    for step in (160, 200):
        shutil.rmtree(tmp_path / f"checkpoints/step_{step:09d}")
    code, output = command(f"resume={tmp_path}")
    assert (code, "No checkpoint" in output) == (2, True)  # the third newest has no buffer


def test_only_the_newest_two_hold_a_buffer_and_the_best_is_kept(run, tmp_path):
    run("checkpoint.every_steps=40", "eval.every=40")
    assert checkpoints(tmp_path) == [120, 160, 200]
    with_buffers = sorted(path.parent.name[-3:] for path in tmp_path.glob("checkpoints/*/buffer_*"))
    assert with_buffers == ["160", "200"]
    best_step = max(charts(tmp_path)["eval/return"], key=lambda point: point[1])[0]
    assert checkpoints(tmp_path, "best") == [best_step]


def test_checkpoints_can_come_by_the_minute(run, tmp_path):
    run("checkpoint.every_minutes=1e-5")
    assert checkpoints(tmp_path) == [120, 160, 200]


@pytest.mark.parametrize("part", ["agent.ckpt", "buffer_0.rlbuffer", "manifest.json"])
def test_a_damaged_checkpoint_is_passed_over_and_the_charts_are_not_doubled(
    command, tmp_path, part
):
    command("checkpoint.every_steps=120")
    path = newest(tmp_path) / part
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    code, output = command(f"resume={tmp_path}")
    assert code == 0
    assert "Passing over step_000000200" in output
    assert "step_000000120." in output
    assert steps_of(tmp_path, "charts/SPS") == [40, 80, 120, 160, 200]
    assert (tmp_path / "checkpoints/damaged_step_000000200" / part).read_bytes() == data


def test_auto_starts_and_then_continues_but_a_plain_start_overwrites_nothing(command, tmp_path):
    assert command("resume=auto")[0] == 0
    code, output = command("total_steps=240")
    assert (code, "already holds a run" in output) == (2, True)
    assert command("resume=auto", "total_steps=240")[0] == 0
    first = result_of(tmp_path)
    assert command("resume=auto", "total_steps=240")[0] == 0
    assert (checkpoints(tmp_path), result_of(tmp_path)["eval_return"]) == (
        [200, 240],
        first["eval_return"],
    )
    assert steps_of(tmp_path, "eval/return") == [80, 160, 200, 240]


def test_overrides_apply_to_the_saved_config(command, tmp_path):
    command("experiment=pendulum_sac", "total_steps=60")
    again = [
        "experiment=pendulum_sac",
        "total_steps=80",
        "agent.tau=0.1",
        "agent.learning_rate=0.5",
    ]
    assert command(f"resume={tmp_path}", *again, "buffer.n_step=2")[0] == 0
    assert model_of(tmp_path)["rlbuffers"]["optimizers"][0]["param_groups"][0]["lr"] == 0.5
    assert buffer_of(tmp_path).n_step == 2


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("network.hidden=[64,128]", "online.0.hidden.0.weight was (128, 4) and is now (64, 4)"),
        ("+buffer.store.obs=float16", "The overrides change the buffer"),
        ("agent=sac", "This run has agent=dqn"),
        ("totl_steps=5", "Did you mean total_steps"),
    ],
)
def test_a_resume_that_changes_shapes_says_which_and_loses_nothing(
    command, tmp_path, override, message
):
    command()
    before = contents(tmp_path), (tmp_path / "config.yaml").read_text()
    code, output = command(f"resume={tmp_path}", override, "total_steps=240")
    assert (code, message in output) == (2, True), output
    assert (contents(tmp_path), (tmp_path / "config.yaml").read_text()) == before


def test_two_processes_cannot_write_one_run(command, tmp_path):
    other = start("total_steps=1e9", f"hydra.run.dir={tmp_path}")
    while other.poll() is None and not checkpoints(tmp_path, "best"):
        time.sleep(0.1)
    code, output = command("resume=auto")
    other.send_signal(signal.SIGTERM)
    finish(other, 143)
    assert (code, "Another process is writing the run" in output) == (2, True)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["agent._target_=tests.training.outside.Diverging"], "At step 160, td_loss is nan"),
        (
            ["agent._target_=tests.training.outside.Diverging", "buffer/sampler=prioritized"],
            "td_loss is nan",
        ),
        (
            [STEPS, "+env.kwargs.crash_at=36"],
            "crashed at step 140: OSError('the simulator is gone')",
        ),
    ],
)
def test_a_failure_names_its_cause_and_replaces_no_checkpoint(
    command, tmp_path, device, overrides, message
):
    code, output = command(
        *overrides,
        "checkpoint.every_steps=40",
        "checkpoint.keep=1",
        f"trainer.accelerator={device.type}",
    )
    assert (code, message in output) == (1, True), output
    assert checkpoints(tmp_path) == [120]
    assert all(tensor.isfinite().all() for tensor in model_of(tmp_path)["state_dict"].values())


def test_a_full_disk_leaves_the_last_checkpoint_whole(command, tmp_path):
    command("eval.every=null")
    before = contents(tmp_path)
    full = OSError(errno.ENOSPC, "No space left on device")
    with mock.patch("rlbuffers.replay.snapshot.write", side_effect=full):
        code, output = command(f"resume={tmp_path}", "total_steps=240")
    assert (code, "No space left on device" in output) == (1, True)
    assert contents(tmp_path) == before


def test_a_buffer_without_room_ends_the_run_after_a_save(command, tmp_path, monkeypatch):
    free = iter([10**10] * 5)  # enough to be made, and to grow a little
    options = ["buffer.compress={obs:true}", "buffer.capacity=20000", "total_steps=20000"]
    with monkeypatch.context() as patch:
        patch.setattr("rlbuffers.replay.store.rows.free_bytes", lambda _: next(free, 0))
        code, output = command(*options, "learning_starts=20000", "eval.every=null")
    (step,) = checkpoints(tmp_path)
    assert (code, f"no room for step {step - 4:,}: The buffer's compressed" in output) == (1, True)
    held = charts(tmp_path)["buffer/bytes"]
    assert held[0][1] < held[-1][1]

    on_disk = ["buffer.storage=disk", f"buffer.directory={tmp_path / 'scratch'}"]
    assert command(f"resume={tmp_path}", f"total_steps={step + 40}", *on_disk)[0] == 0
    added = dict(charts(tmp_path)["buffer/added"])
    assert 0 < added[step + 40] - added[step] <= 40


def test_killed_at_random_moments_it_always_resumes(tmp_path):
    assert kill_and_resume(tmp_path, kills=5, seed=0)["resumed"] == 5


def test_evaluate_and_load_policy_need_no_buffer(command, tmp_path, monkeypatch):
    command("total_steps=400", "eval.final_episodes=5")
    (newest(tmp_path) / "buffer_0.rlbuffer").unlink()
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    code, output = command(f"evaluate={tmp_path}")
    assert code == 0
    assert f'"eval_return": {result_of(tmp_path)["eval_return"]}' in output
    assert command(f"evaluate={tmp_path}/checkpoints/best")[0] == 0

    policy = load_policy(tmp_path)
    obs = np.random.default_rng(0).normal(size=(50, 4)) * 10
    expected = policy.agent.online(torch.tensor(obs).float())[..., 0].argmax(1).tolist()
    assert policy(obs).tolist() == [policy(one) for one in obs] == expected
    assert gym.spaces.Discrete(2).contains(policy(obs[0]))
    with pytest.raises(ValueError, match=r"obs has shape \(3,\)"):
        policy([0, 0, 0])


def test_evaluate_records_a_clip(command, tmp_path, monkeypatch):
    pytest.importorskip("pygame")
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    command()
    assert command(f"evaluate={tmp_path}", f"eval.video={tmp_path}/clip.gif")[0] == 0
    with Image.open(tmp_path / "clip.gif") as clip:
        assert (clip.size, clip.n_frames > 4) == ((600, 400), True)


@pytest.mark.parametrize(
    ("override", "kept"),
    [("buffer.capacity=2000", 200), ("env.num_envs=3", 200), ("buffer.capacity=48", 40)],
)
def test_a_resume_with_another_buffer_goes_on_with_its_transitions(
    command, tmp_path, override, kept
):
    command(STEPS)
    code, output = command(f"resume={tmp_path}", override, "total_steps=260")
    assert (code, f"kept {kept} of 200 transitions" in output) == (0, True), output
    buffer = buffer_of(tmp_path)
    buffer.n_step = 1
    batch = buffer.get(buffer.keys())
    assert buffer.stats()["added"] == result_of(tmp_path)["env_steps"] == 260
    assert torch.equal(batch.next_obs, batch.obs + 1)


def write_arrays(path, **changes):
    """Two episodes: 100 to 103, which terminates, and 110 to 112, which is cut off."""
    arrays = {
        "observations": np.array([[100], [101], [102], [110], [111], [112]], np.float64),
        "actions": np.ones((6, 1), np.int64),
        "rewards": np.full(6, 5.0),
        "terminals": np.array([0, 0, 1, 0, 0, 0], np.float32),
        "timeouts": np.array([0, 0, 0, 0, 0, 1], bool),
    } | changes
    arrays = {name: array for name, array in arrays.items() if array is not None}
    if path.suffix == ".npz":
        np.savez_compressed(path, **arrays)
    else:
        with h5py.File(path, "w") as file:
            file.update(arrays)
    return f"prefill={path}"


@pytest.mark.parametrize("name", ["d.npz", "d.hdf5"])
@pytest.mark.parametrize("has_next", [False, True])
def test_a_file_with_d4rls_names_prefills_a_run(command, tmp_path, name, has_next):
    following = np.array([[101], [102], [103], [111], [112], [113]]) if has_next else None
    prefill = write_arrays(tmp_path / name, next_observations=following)
    assert command(STEPS, prefill, "total_steps=4", "buffer.n_step=1")[0] == 0
    batch = (buffer := buffer_of(tmp_path)).get(buffer.keys())
    pairs = torch.cat([batch.obs, batch.next_obs], 1)[batch.reward == 5].tolist()
    ends = [[102, 103], [112, 113]] if has_next else [[102, 102]]
    assert sorted(pairs) == sorted([[100, 101], [101, 102], [110, 111], [111, 112], *ends])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"timeouts": None}, "It lacks timeouts"),
        ({"actions": np.ones(5)}, "actions has shape (5,), but (6,) was expected"),
        (
            {"observations": np.ones((6, 2))},
            "observations has shape (6, 2), but (6, 1) was expected",
        ),
        ({"rewards": np.array([print] * 6)}, "rewards must be a plain array of numbers"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_by_name(command, tmp_path, changes, message):
    code, output = command(STEPS, write_arrays(tmp_path / "d.npz", **changes))
    assert (code, message in output) == (2, True), output


def test_a_snapshot_prefills_a_run(command, tmp_path):
    command(STEPS, f"hydra.run.dir={tmp_path}/first")
    snapshot = newest(tmp_path / "first") / "buffer_0.rlbuffer"
    assert command(STEPS, f"prefill={snapshot}", "env.num_envs=2", "total_steps=40")[0] == 0
    assert (len(buffer_of(tmp_path)), buffer_of(tmp_path).stats()["episodes"]) == (240, 48)
    code, output = command(
        STEPS, f"prefill={snapshot}", "buffer.capacity=100", f"hydra.run.dir={tmp_path}/small"
    )
    assert (code, "does not fit in 100 rows" in output) == (2, True)


@pytest.mark.parametrize(("every", "saved"), [(80, 80), ("null", 200)], ids=["along", "final"])
def test_a_signal_does_not_wait_for_an_evaluation(command, tmp_path, every, saved):
    endless = ["+env.kwargs.length=0", "+env.kwargs.stop_at=60", "eval.max_episode_steps=1e9"]
    assert command(STEPS, *endless, "eval.num_envs=1", f"eval.every={every}")[0] == 143
    assert checkpoints(tmp_path) == [saved]


def test_auto_needs_a_folder_that_stays(command, tmp_path):
    code, output = command("resume=auto", f"hydra.run.dir={tmp_path}/${{now:%H%M%S}}")
    assert (code, "needs the same folder each time" in output) == (2, True)


def test_settings_that_refer_to_others_follow_them_on_a_resume(command, tmp_path):
    def rate():
        return float(model_of(tmp_path)["rlbuffers"]["optimizers"][0]["param_groups"][0]["lr"])

    command()
    command(f"resume={tmp_path}", "total_steps=2000", "trainer.max_steps=1")
    assert rate() == pytest.approx(1e-3 * (1 - 236 / 2000))
    command(f"resume={tmp_path}", "agent.decay_steps=null")
    assert rate() == 1e-3


def test_a_run_that_kept_nothing_is_not_started_over(command, tmp_path):
    command("trainer.enable_checkpointing=false")
    code, output = command(f"resume={tmp_path}")
    assert (code, "kept no checkpoint" in output, result_of(tmp_path)["env_steps"]) == (
        2,
        True,
        200,
    )


def test_a_prefill_is_clipped_like_the_run_and_needs_no_state(command, tmp_path):
    command(STEPS, f"hydra.run.dir={tmp_path}/first")
    prefill = f"prefill={newest(tmp_path / 'first')}/buffer_0.rlbuffer"
    assert command(STEPS, prefill, "agent=drqn", "env.clip_rewards=true", "buffer.n_step=1")[0] == 0
    assert buffer_of(tmp_path).sample(200).reward.unique().tolist() == [1]
