"""Actors on a real Ray, which stays on loopback.

On a busy machine an actor may pause for any time, so nothing here may depend on a process's speed.
"""

import ipaddress
import itertools
import multiprocessing
import os
import re
import signal
import socket
import subprocess
import sys
import time
import uuid
from contextlib import suppress

import psutil
import pytest
import torch
from gymnasium.envs.classic_control import CartPoleEnv

from rlbuffers import ReplayBuffer
from rlbuffers.training import load_policy
from rlbuffers.training.build import build_agent
from rlbuffers.training.config.schema import checked_config, resolved
from tests.training.conftest import (
    ROOT,
    charts,
    checkpoints,
    compose,
    finish,
    result_of,
    start,
    steps_of,
)
from tests.training.test_drawing import saved_buffer

pool = pytest.importorskip("rlbuffers.training.actors.pool")
worker = pytest.importorskip("rlbuffers.training.actors.worker")

ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}


@pytest.fixture
def actors(tmp_path):
    """Starts runs with two actors. Afterwards, none of their processes may be left."""
    tag = uuid.uuid4().hex

    def processes():
        found = psutil.process_iter(["environ", "status", "cmdline", "net_connections", "nice"])
        return [
            p
            for p in found
            if (p.info["environ"] or {}).get("RUN_TAG") == tag and p.info["status"] != "zombie"
        ]

    def begin(*overrides, environment=(), **kwargs):
        env = [f"+env.kwargs.{k}={v}" for k, v in {"folder": tmp_path, **kwargs}.items()]
        env += ["env.id=tests.training.remote:Fragile-v0", "actors.count=2"]
        own = [*env, f"hydra.run.dir={tmp_path / 'run'}"] if "resume=" not in overrides[0] else []
        return start(*own, *overrides, RUN_TAG=tag, SPT_NOENV="1", **dict(environment))

    begin.processes = processes
    yield begin
    _, left = psutil.wait_procs(processes(), timeout=20)
    assert [p.info["cmdline"] for p in left] == []


def wait_for(condition, process):
    deadline = time.monotonic() + 400
    while not condition():
        if time.monotonic() > deadline:
            process.kill()
        assert process.poll() is None, process.communicate(timeout=60)[0]
        time.sleep(0.2)


def assert_only_true_transitions(buffer):
    """Each step follows from its obs by CartPole's physics, and an episode's steps join up."""
    physics = CartPoleEnv()
    for episode in buffer.episodes():
        assert torch.equal(episode.obs[1:], episode.next_obs[:-1])
        assert episode.obs[0].abs().max() <= 0.05 or not episode.is_first[0]
        physics.reset()
        outcomes = []
        for obs, action in zip(episode.obs.tolist(), episode.action.tolist(), strict=True):
            physics.state = obs
            outcomes.append(physics.step(action)[0].tolist())
        torch.testing.assert_close(torch.tensor(outcomes), episode.next_obs, atol=1e-4, rtol=0)


def test_two_actors_learn_cartpole_though_one_is_killed(actors, tmp_path):
    long = ["total_steps=60_000", "learning_starts=1000", "batch_size=64", "log_every=1000"]
    long += ["buffer.capacity=100_000", "eval.every=5000", "eval.episodes=5", "stop_at_return=150"]
    run, process = tmp_path / "run", actors(*long, at=333, harm="kill")
    wait_for(lambda: any(tmp_path.glob("node-*")), process)
    sockets = [c for p in actors.processes() for c in p.info["net_connections"] or ()]
    hosts = {ipaddress.ip_address(end.ip) for c in sockets for end in (c.laddr, c.raddr) if end}
    assert hosts and all((getattr(host, "ipv4_mapped", None) or host).is_loopback for host in hosts)
    assert not any("dashboard.py" in str(p.info["cmdline"]) for p in actors.processes())
    assert {p.info["nice"] for p in actors.processes()} - {None} == {psutil.Process().nice()}

    assert "and starts afresh: its process died" in finish(process)
    result, found, buffer = result_of(run), charts(run), saved_buffer(run)
    assert found["eval/return"][-1][1] >= 150
    assert result["updates"] == (result["env_steps"] - 1000) // 4
    assert found["actors/failures"][-1][1] == 1
    assert (len(buffer), buffer.stats()["breaks"]) == (result["env_steps"], 0)
    assert_only_true_transitions(buffer)


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        ("raise", ", 3 times in a row: OSError('the robot is gone')"),
        ("reward", "reward (environment 0) is nan, but it must be finite"),
    ],
)
def test_an_actor_that_cannot_go_on_ends_the_run_with_a_checkpoint(actors, tmp_path, harm, cause):
    process = actors("total_steps=1e6", at=70, harm=harm)
    output = finish(process, 1)
    assert f"{cause}. Continue with" in output
    assert ("starts afresh" in output) == (harm == "raise")
    assert len(saved_buffer(tmp_path / "run")) == checkpoints(tmp_path / "run")[-1] >= 128


def signal_children(process, number):
    for each in psutil.Process(process.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            each.send_signal(number)


def slurm_recipe(folder):
    """The manual's batch script under a stand-in for SLURM: the variables that its `python` gets,
    and the signal that it asks for. SLURM signals only the steps that `srun` has started."""
    (script,) = re.findall(r"```sh\n(#!.*?)```", (ROOT / "docs/many-machines.md").read_text(), re.S)
    programs = {
        "srun": 'SLURM_NTASKS=1 SLURM_JOB_ID=77 SLURM_JOB_NAME=mine exec "$@"',
        "python": "env | grep ^SLURM_",
        "scontrol": f'echo "$@" > {folder}/asked',
    }
    for name, text in programs.items():
        (folder / name).write_text(f"#!/bin/sh\n{text}")
        (folder / name).chmod(0o755)
    path = {"PATH": f"{folder}:{os.environ['PATH']}"}
    lines = subprocess.check_output(["bash", "-c", script], env=path, text=True).split()
    (folder / "python").unlink()
    name = re.search(r"#SBATCH --signal=(\w+)@", script)[1]
    return path | dict(line.split("=") for line in lines), signal.Signals[f"SIG{name}"]


@pytest.mark.parametrize("whom", ["the learner", "all processes"])
def test_a_signal_saves_and_the_run_resumes_with_other_actors(actors, tmp_path, whom):
    slow = ["total_steps=1e6", "replay_ratio=0.01", "network.normalize=true", "eval.every=null"]
    job, number = slurm_recipe(tmp_path) if whom == "all processes" else ({}, signal.SIGTERM)
    process = actors(*slow, "buffer.capacity=100_000", environment=job, sleep=0.002)
    run = tmp_path / "run"
    wait_for(lambda: run.exists() and len(charts(run).get("actors/alive", ())) > 3, process)
    if whom == "all processes":  # as a scheduler does, and at worst the learner is the last
        signal_children(process, number)
        points = len(charts(run)["actors/alive"])
        wait_for(lambda: len(charts(run)["actors/alive"]) > points + 8, process)
        assert charts(run)["actors/failures"][-1][1] == 0
        signal_children(process, signal.SIGTERM)
        wait_for(lambda: charts(run)["actors/failures"][-1][1] > 0, process)
    process.send_signal(number)
    assert f"{number.name} at step" in finish(process, 128 + number)
    assert not job or (tmp_path / "asked").read_text() == "requeue 77\n"
    (steps,), found = checkpoints(run), charts(run)
    for tag in ("actors/learner_waiting", "actors/waiting"):
        assert all(0 <= share <= 1 for _, share in found[tag])
    counts = [v for k, v in load_policy(run).agent.state_dict().items() if k.endswith(".count")]
    assert counts and all((count == steps).all() for count in counts)
    if whom == "the learner":
        (tmp_path / "steps").unlink()
        more = ["actors.count=1", "replay_ratio=1"]
        finish(actors(f"resume={run}", f"total_steps={steps + 600}", *more))
        assert result_of(run)["env_steps"] == steps + 640 == len(saved_buffer(run))
        assert_only_true_transitions(saved_buffer(run))
        ahead = 2 * 32 * 4  # steps, and as many updates
        assert 640 <= len((tmp_path / "steps").read_text()) <= 640 + ahead
        lags = [lag for step, lag in charts(run)["actors/policy_lag"] if step > steps]
        assert lags == [0, ahead / 2, ahead, ahead, ahead]


def test_environments_are_closed_in_the_middle_of_a_slow_chunk(actors, tmp_path):
    one_chunk = ["actors.count=1", "env.num_envs=1", "total_steps=32"]
    assert "has not closed" not in finish(actors(*one_chunk, at=33, harm="slow"))
    assert len(list(tmp_path.glob("closed-*"))) == 1
    assert len((tmp_path / "steps").read_text()) < 64


def test_the_normalizer_sees_each_step_once_though_rings_get_unequal_numbers(actors, tmp_path):
    skipping = ["env.id=CartPole-v1", "~env.kwargs.folder", "env.vectorization=native"]
    short = ["actors.count=1", "actors.chunk_steps=1", "total_steps=600", "network.normalize=true"]
    finish(actors(*skipping, *short))
    obs = torch.cat([episode.obs for episode in saved_buffer(tmp_path / "run").episodes()]).double()
    state = load_policy(tmp_path / "run").agent.state_dict()
    found = {k.rpartition(".")[2]: v for k, v in state.items()}
    assert found["count"].tolist() == [len(obs)] * 4 and len(obs) < 600
    torch.testing.assert_close(found["mean"], obs.mean(0))


def test_an_actor_reports_how_long_it_worked_and_waited(monkeypatch):
    config, env = checked_config(resolved(compose("actors.count=1"))), CartPoleEnv()
    agent, _ = build_agent(config, env.observation_space, env.action_space, torch.device("cpu"))
    clock = itertools.accumulate([100, 0, 3, 7, 2])  # begun, built, done, asked again, done
    monkeypatch.setattr(worker, "perf_counter", lambda: next(clock))
    monkeypatch.setattr(worker.ray, "get", lambda state: state)
    monkeypatch.setattr(worker, "_is_cancelled", lambda: False)
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # this process is no actor's
    actor = worker.Worker(config, 0, {"fields": ReplayBuffer.for_env(env, 100).fields})
    made = [actor.collect(worker.Weights(0, agent.state_dict()), 0) for _ in range(2)]
    actor.close()
    assert [(each.seconds, each.waited) for each in made] == [(3, 0), (2, 7)]


def test_an_actor_whose_environment_hangs_ends_its_process(monkeypatch, tmp_path, capfd):
    """Ray then restarts it, as it does the one that is killed above."""
    hangs = ["env.id=tests.training.remote:Fragile-v0", f"+env.kwargs.folder={tmp_path}"]
    hangs += ["+env.kwargs.harm=hang", "actors.count=1", "actors.timeout=1", "capture=false"]
    config, env = checked_config(resolved(compose(*hangs))), CartPoleEnv()
    agent, _ = build_agent(config, env.observation_space, env.action_space, torch.device("cpu"))
    options = {"fields": ReplayBuffer.for_env(env, 100).fields}
    monkeypatch.setattr(worker.ray, "get", lambda state: state)
    monkeypatch.setattr(worker, "_is_cancelled", lambda: False)

    def collect():
        worker.Worker(config, 0, options).collect(worker.Weights(0, agent.state_dict()), 0)

    process = multiprocessing.get_context("fork").Process(target=collect)
    process.start()
    process.join(20)
    process.kill()
    assert (process.exitcode, "Timeout (0:00:01" in capfd.readouterr().err) == (1, True)


def test_the_charts_give_each_sides_share_of_waiting():
    found = pool.pace_charts([(10, 3, 0), (20, 1, 12)], {"wait": 1, "add": 2, "learn": 7})
    assert found == {"actors/policy_lag": 15, "actors/waiting": 0.75, "actors/learner_waiting": 0.1}


def test_sigterm_while_ray_starts_leaves_no_process(actors):
    process = actors("total_steps=1e6")
    wait_for(lambda: len(actors.processes()) > 1, process)
    process.terminate()
    finish(process, 128 + signal.SIGTERM)


def test_a_cluster_of_two_nodes_holds_two_actors_and_not_three(actors, tmp_path):
    command, pipes = [sys.executable, "-m", "tests.training.remote"], [subprocess.PIPE] * 2
    with subprocess.Popen(command, cwd=ROOT, stdin=pipes[0], stdout=pipes[1], text=True) as cluster:
        address = "actors." + next(line for line in cluster.stdout if "address=" in line).strip()
        run, slow = tmp_path / "run", ["replay_ratio=0.01", "buffer.capacity=100_000"]
        finish(actors(address, *slow, environment=ON_LOOPBACK, sleep=0.01, nodes=2))
        assert len(list(tmp_path.glob("node-*"))) == 2
        too_many = ["actors.count=3", "actors.timeout=30", "total_steps=1e6"]
        output = finish(actors(f"resume={run}", *too_many, environment=ON_LOOPBACK), 1)
        assert "need a CPU each, and the cluster has 2. Continue with" in output
        assert checkpoints(run)[-1] == steps_of(run, "actors/alive")[-1] == len(saved_buffer(run))
        assert cluster.poll() is None
        cluster.stdin.close()
    assert_only_true_transitions(saved_buffer(run))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("trainer.devices=2", "Actors feed one learner"),
        ("env.vectorization=async", "a process already"),
        ("buffer.writer=device", "arrive on the host"),
        ("actors.address=ray://127.0.0.1:1", "must be HOST:PORT"),
        ("actors.chunk_steps=0", "actors.chunk_steps"),
    ],
)
def test_what_actors_cannot_do_is_refused_before_training(command, tmp_path, override, message):
    code, output = command("actors.count=2", override)
    assert (code, message in output, (tmp_path / "config.yaml").exists()) == (2, True, False), (
        output
    )


def test_an_address_where_nothing_listens_is_refused_at_once(command):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        address = f"actors.address=127.0.0.1:{ours.getsockname()[1]}"
        assert "There is no Ray cluster" in command("actors.count=2", address)[1]
        assert "Set actors.count too" in command(address)[1]
