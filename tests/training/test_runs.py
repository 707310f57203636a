import json
import multiprocessing
import os

import pytest
import torch

from rlbuffers import ReplayBuffer
from rlbuffers.agents import losses
from rlbuffers.training import train
from tests.training.conftest import ROOT, charts, compose, finish, result_of, start, steps_of
from tests.training.outside import STEPS, agent, callback

EXPERIMENTS = sorted(path.stem for path in (ROOT / "configs/experiment").glob("*.yaml"))
ON_SIMULATORS = ("ant_fasttd3", "cheetah_fasttd3", "cheetah_flashsac")
OFFLINE = ("halfcheetah_td3bc",)


def weights_after(folder, *overrides):
    train(compose(callback("Keep", folder=folder), *overrides), folder)
    return torch.load(folder / "kept_0.pt")


def test_the_default_command_learns_cartpole_and_charts_it(tmp_path):
    lengths = ["total_steps=12000", "learning_starts=1000", "log_every=1000", "eval.every=4000"]
    settings = ["batch_size=64", "buffer.capacity=2e4", "eval.final_episodes=20"]
    output = finish(
        start(*lengths, *settings, "trainer.enable_progress_bar=true", f"hydra.run.dir={tmp_path}")
    )
    result = result_of(tmp_path)
    assert json.loads(output.splitlines()[-1]) == result
    assert (result["env_steps"], result["updates"]) == (12000, 2749)
    assert result["steps_per_second"] == pytest.approx(12000 / result["seconds"])
    assert result["eval_return"] > 100  # a random policy gets 22
    assert " 0/12000" not in output[output.index("eval=") :]  # no evaluation restarts the bar
    assert "12000/12000" in output
    tags = {"charts/episodic_return", "charts/episodic_length", "charts/SPS", "losses/td_loss"}
    assert tags | {"buffer/size", "time/env_us", "time/learn_us"} <= charts(tmp_path).keys()
    assert steps_of(tmp_path, "eval/return") == [4000, 8000, 12000]


@pytest.mark.filterwarnings("ignore:An evaluation episode was cut off")
@pytest.mark.parametrize("experiment", [e for e in EXPERIMENTS if e not in ON_SIMULATORS + OFFLINE])
def test_every_experiment_trains(run, tmp_path, experiment, device):
    small = ["env.num_envs=2", "eval.max_episode_steps=20", "total_steps=80", "replay_ratio=0.25"]
    result = run(f"experiment={experiment}", *small, f"trainer.accelerator={device.type}")
    assert (result["env_steps"], result["updates"]) == (80, 9)
    assert any(tag.startswith("losses/") for tag in charts(tmp_path))


@pytest.mark.parametrize("sampler", ["prioritized", "loss_adjusted"])
@pytest.mark.parametrize(
    "experiment", ["cartpole_dqn", "pendulum_sac", "pendulum_td3", "blind_cartpole_drqn"]
)
def test_every_agent_sets_priorities(run, tmp_path, experiment, sampler):
    run(f"experiment={experiment}", f"buffer/sampler={sampler}", "total_steps=120")
    buffer = ReplayBuffer.load(next(tmp_path.glob("checkpoints/step_*/buffer_0.*")), device="cpu")
    assert len(buffer._storage.engine.tree[-1008:].unique()) > 3
    if sampler == "prioritized":
        assert [beta for _, beta in charts(tmp_path)["buffer/beta"]] == pytest.approx(
            [0.6, 0.8, 1],
            abs=0.03,  # as of an interval's last step
        )


def test_three_optimisers_count_environment_steps(run, tmp_path, device):
    result = run(
        *agent("ThreeOptimizers"),
        "total_steps=1e3",
        "log_every=250",
        "eval.every=null",
        f"trainer.accelerator={device.type}",
    )
    assert result["env_steps"] == 1000
    assert steps_of(tmp_path, "losses/loss_2") == [252, 500, 752, 1000]


def test_the_seed_decides_the_run_and_zero_is_one(tmp_path):
    first, again, other = (
        weights_after(tmp_path / name, f"seed={name[0]}")["weights"] for name in ("0a", "0b", "1")
    )
    torch.testing.assert_close(first, again, rtol=0, atol=0)
    assert not torch.equal(first["online.1.linear.bias"], other["online.1.linear.bias"])


def test_a_recurrent_state_is_carried_reset_and_stored(run, tmp_path, device):
    run(STEPS, *agent("Counting"), f"trainer.accelerator={device.type}")
    found = charts(tmp_path)
    assert {value for _, value in found["losses/wrong"]} == {0}
    assert found["losses/highest"][-1][1] >= 4


@pytest.mark.parametrize(
    ("clipping", "charted"),
    [
        ("env.clip_rewards=true", 10),
        ("env.wrappers=[{_target_:gymnasium.wrappers.ClipReward,max_reward:1}]", 5),
    ],
)
def test_rewards_are_clipped_for_learning_alone(run, tmp_path, clipping, charted):
    assert run(STEPS, clipping, "buffer.n_step=1")["eval_return"] == 10
    assert charts(tmp_path)["charts/episodic_return"][0][1] == charted
    buffer = ReplayBuffer.load(next(tmp_path.glob("checkpoints/step_*/buffer_0.*")), device="cpu")
    assert buffer.sample(50).reward.unique().tolist() == [1]


@pytest.mark.parametrize("vectorization", ["native", "async"])
def test_episodes_are_counted_in_every_mode(run, tmp_path, vectorization, monkeypatch):
    spawn = multiprocessing.get_context("spawn")  # the other tests fork, which pickles nothing
    monkeypatch.setattr(multiprocessing, "get_context", lambda method=None: spawn)
    run(f"env.vectorization={vectorization}", "total_steps=400", "eval.num_envs=2")
    found = charts(tmp_path)
    assert found["charts/episodic_return"] == found["charts/episodic_length"]  # in CartPole
    assert {value for _, value in found["buffer/breaks"]} == {0}


def test_a_good_evaluation_stops_the_run_and_the_final_one_is_fresh(run, tmp_path):
    result = run("stop_at_return=5", "eval.episodes=20", "eval.final_episodes=20")
    [(step, stopping_return)] = charts(tmp_path)["eval/return"]
    assert result["env_steps"] == step == 80
    assert result["eval_return"] != pytest.approx(stopping_return, abs=1e-4)


def test_an_endless_evaluation_is_cut_off(run):
    with pytest.warns(RuntimeWarning, match="cut off after 30 steps"):
        assert run(STEPS, "+env.kwargs.length=0", "eval.max_episode_steps=30")["eval_return"] == 60


def test_lightnings_own_limits_and_precision_apply(run):
    assert run("trainer.max_steps=3", "trainer.precision=bf16-mixed")["env_steps"] == 120


def test_torchs_layers_are_the_same_network(tmp_path):
    grid = ["experiment=minigrid_dqn", "total_steps=60", "eval.final_episodes=1"]
    ours = weights_after(tmp_path / "ours", *grid)["weights"]
    theirs = weights_after(
        tmp_path / "theirs", *grid, "network/conv=torch", "network/embedding=torch"
    )
    torch.testing.assert_close(ours, theirs["weights"], rtol=0, atol=1e-4)


def test_multirun_gives_each_job_a_folder(command, tmp_path):
    assert (
        command("--multirun", "seed=0,1", "total_steps=40,80", f"hydra.sweep.dir={tmp_path}")[0]
        == 0
    )
    assert [result_of(tmp_path / str(job))["env_steps"] for job in range(4)] == [40, 40, 80, 80]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("buffer.nstep=3", "buffer.nstep is not a setting. Did you mean buffer.n_step"),
        ("+agent.learning_rat=1", "Did you mean agent.learning_rate"),
        ("+trainer.max_stepz=1", "Did you mean trainer.max_steps"),
        ("experiment=pong", "There is no experiment/pong. Choose from: ant_fasttd3"),
        ("env.id=CartPol-v1", "Did you mean: `CartPole`"),
        ("env.id=nowhere:Thing-v0", "No module named 'nowhere'"),
        ("+env.kwargs.mass=1", "unexpected keyword argument 'mass'"),
        ("env.id=Pendulum-v1", "DQN needs a Discrete action space"),
        ("agent=sac", "SAC needs a bounded Box"),
        ("network=nature_cnn", "has no image"),
        ("buffer/relabel=hindsight buffer.n_step=1", "achieved_goal"),
        ("total_steps=1.5", "total_steps must be a whole number"),
        ("batch_size=0", "batch_size must be at least 1"),
        ("agent.dueling=maybe", "agent.dueling must be true or false"),
        ("network.precision=fp8", "network.precision must be one of"),
        ("buffer.capacity=1e12", "GB of host memory, but"),
        ("buffer.storage=pinned", "makes batches on a CUDA GPU"),
        ("trainer.precision=16-mixed", "cannot be honoured"),
        ("+trainer.gradient_clip_val=1", "Use agent.max_grad_norm"),
        ("agent._target_=my.Agent", "cannot be imported"),
        ("prefill=/no/such/file", "prefill=/no/such/file"),
        ("buffer.sampler=prioritized", "buffer/sampler=prioritized"),
        ("+buffer.seed=3", "buffer.seed is the trainer's to set"),
        ("eval.video=clip.gif", "with evaluate=RUN"),
        ("trainer.max_time=60", "must be DD:HH:MM:SS"),
        ("env.wrappers=[{_target_:gymnasium.wrappers.NormalizeObservation}]", "in the network"),
        ("resume=/no/such/run", "is not the folder of a run"),
    ],
)
def test_bad_input_gets_a_short_message(command, tmp_path, arguments, message):
    code, output = command(*arguments.split())
    assert (code, message in output, len(output.splitlines()) <= 2) == (2, True, True), output
    assert not (tmp_path / "config.yaml").exists()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_cuda_where_there_is_none(command):
    code, output = command("trainer.accelerator=cuda")
    assert (code, "finds no CUDA GPU. Use trainer.accelerator=cpu" in output) == (2, True)


@pytest.mark.parametrize(
    ("experiment", "package", "extra"),
    [("pong_dqn", "ale_py", "atari"), ("halfcheetah_sac", "mujoco", "mujoco")],
)
def test_a_missing_extra_is_named(tmp_path, experiment, package, extra):
    (tmp_path / f"{package}.py").write_text(
        f"raise ModuleNotFoundError('No module named {package}')"
    )
    path = f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}"
    output = finish(
        start(f"experiment={experiment}", f"hydra.run.dir={tmp_path}", PYTHONPATH=path), 2
    )
    assert f'pip install ".[{extra}]"' in output
    assert "Traceback" not in output


@pytest.mark.filterwarnings("ignore:.*not within the observation space")
@pytest.mark.parametrize("debug", [[], ["debug=sync"]])
def test_an_id_outside_the_space_stops_the_run_with_the_layers_name(command, device, debug):
    stray = ["+env.kwargs.discrete=true", "+env.kwargs.stray_at=31"]
    code, output = command(STEPS, *stray, *debug, f"trainer.accelerator={device.type}")
    assert (code, "obs got index 77" in output) == (1, True), output
    assert torch.ones(2, device=device).sum() == 2


@pytest.mark.parametrize(
    "overrides",
    [
        "buffer.storage=pinned",
        "buffer.storage=host buffer/sampler=prioritized",
        "buffer.storage=device agent.atoms=11 agent.noisy=true buffer/sampler=prioritized",
        "experiment=pendulum_sac",
        "experiment=pendulum_td3",
        "experiment=blind_cartpole_drqn",
        "experiment=bitflip_dqn",
        # Our convolution may take another kernel eagerly than in a graph, which rounds otherwise.
        "experiment=minigrid_dqn network/conv=torch",
    ],
)
def test_capture_changes_nothing_that_is_learned(tmp_path, overrides, device):
    common = [*overrides.split(), f"trainer.accelerator={device.type}"]
    common += ["buffer.storage=host"] if device.type == "cpu" else []
    captured, eager = (
        weights_after(tmp_path / c, f"capture={c}", *common) for c in ("true", "false")
    )
    assert (captured["captured"], eager["captured"]) == (True, False)
    torch.testing.assert_close(captured["weights"], eager["weights"], rtol=0, atol=1e-6)


def test_an_agent_that_cannot_be_captured_is_told_so(run, device):
    with pytest.warns(RuntimeWarning, match=r"Waiting.update is not .*\n  outside.py:\d+ reads a"):
        run(*agent("Waiting"), f"trainer.accelerator={device.type}")


@pytest.mark.parametrize(("env", "compress"), [("atari", True), ("gymnasium", False)])
def test_the_atari_experiments_compress_only_atari_frames(env, compress):
    assert compose("experiment=pong_dqn", f"env={env}").buffer.compress is compress


@pytest.mark.parametrize(("clipped", "least"), [("true", 0.01), ("false", 1)])
def test_loss_adjusted_and_the_huber_loss_share_a_threshold(run, monkeypatch, clipped, least):
    seen = set()

    def huber(error, threshold):
        seen.add(threshold)
        return losses.huber(error, threshold)

    monkeypatch.setattr("rlbuffers.agents.values.huber", huber)
    run("buffer/sampler=loss_adjusted", f"env.clip_rewards={clipped}", "capture=false")
    assert seen == {least}


def test_an_update_may_be_recorded_between_two_actions(run):
    """Its first calls give the parameters gradients, which a guard of `act` reads."""
    settings = [
        "experiment=pendulum_sac",
        "env.num_envs=4",
        "learning_starts=20",
        "eval.every=null",
    ]
    assert run(*settings, "total_steps=400", "log_every=400")["updates"] == 376
