"""Writes this release's set of stored files: `python -m tests.released.write [NAME]`.

Run it once, on the commit that is released. Beside each file `NAME.*`, `NAME.json` has what the
object held and did in this process. A set is never written again. It is named after the version,
unless two releases share one.
"""

import base64
import contextlib
import json
import pickle
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch.utils import _pytree as pytree

from rlbuffers import Arena, ByEpisode, Field, Hindsight, LossAdjusted, Prioritized, ReplayBuffer
from rlbuffers.adapters import cleanrl, sb3, torchrl
from rlbuffers.ops import replace_layers
from rlbuffers.training import load_policy
from tests.released import interface, observe, user_code
from tests.released.user_code import ROOT, STEPS

SHORT_RUN = (
    "total_steps=80 learning_starts=24 log_every=40 batch_size=8 replay_ratio=0.5 env.num_envs=2 "
    "buffer.capacity=48 network.hidden=[8] agent.learning_rate=0.003 eval.every=40 eval.episodes=1 "
    "eval.final_episodes=1 eval.max_episode_steps=20 trainer.accelerator=cpu "
    "trainer.enable_progress_bar=false"
)
# Between them, these configs name every class, function and task that a group of ours can name.
RUNS = {
    "dqn": "buffer/sampler=prioritized agent.atoms=5 agent.noisy=true buffer.store={obs:float16}",
    "dqn_hindsight": "experiment=bitflip_dqn env.kwargs.bits=4",
    "dqn_torch_layers": (
        "experiment=minigrid_dqn network/conv=torch network/embedding=torch network.hidden=[] "
        "network.convolutions=[[2,3,2]] network.embedding_size=1 buffer.capacity=16"
    ),
    "drqn": "experiment=blind_cartpole_drqn seed=2 agent.memory=4 agent.burn_in=1 agent.unroll=3",
    "sac": "experiment=pendulum_sac",
    "sac_normalized": "experiment=pendulum_sac network.normalize=true buffer/sampler=by_episode",
    "td3": "experiment=pendulum_td3",
    "td3_fast": "agent=fasttd3 env.id=Pendulum-v1 agent.atoms=5 agent.critic_hidden=[8]",
}
ACTOR_RUNS = {"dqn": "actors.count=2 actors.chunk_steps=4 network.normalize=true"}


def write_json(path, values):
    """One name on each line."""
    lines = (f"{json.dumps(k)}: {json.dumps(v, separators=(',', ':'))}" for k, v in values.items())
    Path(path).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def expect(path, found):
    write_json(Path(path).with_suffix(".json"), observe.as_json(found))


def dump(value, path):
    Path(path).write_bytes(pickle.dumps(value))


def set_priorities(buffer):
    """The highest priority so far is one that no transition has any more."""
    keys = observe.sorted_batch(buffer).key
    buffer.update_priorities(keys[:1], torch.tensor([20.0]))
    buffer.update_priorities(keys, torch.arange(len(keys)) * 7 % 11 + 0.25)


def write_buffers():
    action, goal = Field((), "int64"), Field((1,), "float32")
    vector = {"obs": Field((2,), "float32"), "action": action}
    pair = (Field((2,), "float32", store="float16", overflow="clamp"), Field((), "bool"))
    nested = {
        "obs": {"pixels": Field((3, 2, 2), "uint8", stack=3), "pair": pair},
        "action": Field((), "int64", store="uint8"),
        "log_prob": Field((), "float32"),
    }
    goals = {"obs": {"achieved_goal": goal, "desired_goal": goal}, "action": action}
    options = {"device": "cpu", "gamma": 0.9}
    relabel = Hindsight(user_code.goal_reward, user_code.goal_reached, "episode", 0.6)
    buffers = {
        "uniform": ReplayBuffer(42, nested, num_envs=3, n_step=3, **options),
        "prioritized": ReplayBuffer(
            24, vector, num_envs=2, n_step=2, autoreset="next_step",
            sampler=Prioritized(0.7, 0.3, 0.01), **options,
        ),
        "loss_adjusted": ReplayBuffer(14, vector, sampler=LossAdjusted(0.6), **options),
        "hindsight": ReplayBuffer(24, goals, num_envs=2, relabel=relabel, **options),
    }  # fmt: skip
    buffers["prioritized"].sampler.beta = 0.5
    for name, buffer in buffers.items():
        for t in range(STEPS):
            observe.add_to_buffer(buffer, t)
        if buffer.sampler:
            set_priorities(buffer)
        assert buffer.stats()["full"] and buffer.stats()["evicted"]
        dump(buffer, f"buffers/{name}.pkl")
        buffer.save(f"buffers/{name}.rlbuffer")
        torch.save(buffer.state_dict(), f"buffers/{name}.pt")
        expect(f"buffers/{name}", observe.replay_buffer(buffer))

    settings = {"fields": nested, "samplers": (Prioritized(0.7, 0.3, 0.01), LossAdjusted(0.6))}
    dump(settings := settings | {"relabel": relabel}, "objects/settings.pkl")
    expect("objects/settings", settings)
    samplers = {"by_episode": ByEpisode(), "by_batch": Prioritized(1, 1, 0, normalize="batch")}
    dump(samplers, "objects/samplers.pkl")
    expect("objects/samplers", observe.samplers(samplers))
    torch.save(batch := buffers["uniform"].sample(4), "objects/batch.pt")
    expect("objects/batch", batch)


def write_adapters():
    def fill(adapter, name):
        for t in range(STEPS):
            observe.add_to_classic(adapter, name, t)

    for name, options in [
        ("sb3_box", {"n_steps": 3, "gamma": 0.9}),
        ("sb3_dict", {"frame_stack": {"pixels": 3}, "stack_axis": 0}),
    ]:
        model = user_code.sb3_model(observe.CLASSIC_OBSERVATIONS[name], options)
        fill(model.replay_buffer, name)
        model.save_replay_buffer(f"adapters/{name}.pkl")
        expect(f"adapters/{name}", observe.classic_adapter(model.replay_buffer, name))

    images = spaces.Box(0, 255, (4, 2, 2), np.uint8)
    adapter = cleanrl.ReplayBuffer(28, images, spaces.Discrete(2), "cpu", n_envs=2)
    fill(adapter, "cleanrl")
    dump(adapter, "adapters/cleanrl.pkl")
    expect("adapters/cleanrl", observe.classic_adapter(adapter, "cleanrl"))

    adapter = torchrl.ArenaReplayBuffer(
        20, batch_size=6, n_step=2, sampler=Prioritized(), priority_key="error", device="cpu"
    )
    for t in range(STEPS):
        observe.add_to_torchrl(adapter, t)
    set_priorities(adapter.arena)
    dump(adapter, "adapters/torchrl.pkl")
    expect("adapters/torchrl", observe.torchrl_adapter(adapter))


def write_sb3_models():
    for name, (env, options) in user_code.SB3_MODELS.items():
        small = {"buffer_size": 40, "learning_starts": 10, "batch_size": 8, "train_freq": 1}
        model = getattr(sb3, name)(
            "MlpPolicy", env, policy_kwargs={"net_arch": [4]}, device="cpu", **small, **options
        )
        model.learn(30).save(path := Path(f"sb3/{name}.zip"))
        model.save_replay_buffer(path.with_suffix(".pkl"))
        expect(path, observe.sb3_model(model))


def write_arena():
    nest = {"flag": Field((), "bool"), "pair": (Field((3,), "int16"), Field((), "bfloat16"))}
    fields = {"a": Field((3,), "float16"), "b": Field((2,), "float64"), "nest": nest}
    arena = Arena(fields, pin=False)
    arena["a"], arena["b"] = [1, 2.5, -3], [0.1, 1e100]
    arena["nest"] = {"flag": True, "pair": ([-300, 0, 300], 1.5)}
    dump(arena, "objects/arena.pkl")
    expect("objects/arena", observe.arena(arena))


def write_model():
    model = replace_layers(user_code.Model())
    observe.model(model)  # a layer that has run may hold more than a new one
    model.zero_grad()
    torch.save(model, "objects/model.pt")
    expect("objects/model", observe.model(model))


def batch_for(agent, observation_space, action_space):
    env = gym.Env()
    env.observation_space, env.action_space = observation_space, action_space
    observation_space.seed(0), action_space.seed(0)
    extras = {"state": Field((4,), "float32")} if agent.sequence_length else {}
    buffer = ReplayBuffer.for_env(env, 100, extras=extras, device="cpu")
    obs = observation_space.sample()
    for t in range(40):
        next_obs, state = observation_space.sample(), {name: torch.randn(4) for name in extras}
        buffer.add(obs, action_space.sample(), t % 3 - 1, next_obs, t % 8 == 7, False, **state)
        obs = next_obs
    length = agent.sequence_length
    return buffer.sample_sequences(16, length) if length else buffer.sample(16)


def write_agents():
    for name, build in user_code.AGENTS.items():
        agent = build()
        batch = batch_for(agent, *build.args)
        for update in range(6):  # between two copies of a target network
            agent.on_step(10 * update)
            agent.update(batch)
        torch.save({"agent": agent, "batch": batch}, f"agents/{name}.pt")
        expect(f"agents/{name}", observe.agent(agent, batch, name))


def write_lightning():
    trainer, buffer = user_code.fit(epochs=1)
    set_priorities(buffer)
    trainer.save_checkpoint("lightning/last.ckpt", weights_only=False)
    expect("lightning/last", observe.lightning(trainer, buffer))


def varied_observations(run):
    """Observations for the run's policy, among them all the actions that it was seen to take."""
    random = np.random.default_rng(0)

    def draw(leaf):
        shape = (2000, *leaf.shape[1:])
        if leaf.is_floating_point():
            return (random.normal(size=shape) * random.choice([1, 10], shape)).round(2)
        return random.integers(int(leaf.max()) + 1, size=shape)

    obs = pytree.tree_map(draw, observe.newest_buffer(run).sample(100).obs)
    actions = load_policy(run)(obs).reshape(2000, -1)
    kinds = np.unique(actions, axis=0, return_index=True)[1]
    assert len(kinds) > 1, f"The policy of {run} is constant, so a test could not tell it."
    chosen = np.r_[kinds[:: 1 + len(kinds) // 8], np.arange(8)]
    return pytree.tree_map(lambda leaf: leaf[chosen].tolist(), obs)


def write_runs(folder, runs):
    for name, overrides in runs.items():
        run = Path(folder, name)
        arguments = [*SHORT_RUN.split(), *overrides.split(), f"hydra.run.dir={run}"]
        subprocess.run([sys.executable, ROOT / "train.py", *arguments], check=True)
        # These name the machine and its folders. Nothing reads them on a resume.
        shutil.rmtree(run / ".hydra")
        for events in run.glob("events.out.*"):
            events.unlink()
        obs = varied_observations(run)
        found = observe.as_json(observe.run_folder(run, obs))
        write_json(run.with_suffix(".json"), {"obs": obs, "found": found})


def write_interface():
    Path("names.txt").write_text("\n".join(interface.documented_names()) + "\n")
    default = interface.setting_keys()
    settings = {"": sorted(default)}
    for file in sorted((ROOT / "configs").glob("*/**/*.yaml")):
        if file.parent.name == "agent_defaults":  # an agent brings these, and no command does
            continue
        choice = f"{file.parent.relative_to(ROOT / 'configs')}={file.stem}"
        settings[choice] = sorted(interface.setting_keys(choice) - default)
    write_json("settings.json", settings)


def refuse_traces_of_this_machine():
    traces = [str(ROOT), sys.prefix, str(Path.home()) + "/", tempfile.gettempdir() + "/"]
    host = socket.gethostname()
    traces += [host] if len(host) > 5 else []  # a shorter name turns up in any weights by chance
    for file in filter(Path.is_file, Path().rglob("*")):
        data = file.read_bytes()
        # SB3 keeps pickles in base64, where a function would have the path of its source.
        for pickled in re.findall(rb'":serialized:": "(.*?)"', data):
            data += base64.b64decode(pickled)
        found = [trace for trace in traces if trace.encode() in data]
        assert not found, f"{file} holds {found}."


def main():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    release = Path(__file__).parent / (sys.argv[1] if sys.argv[1:] else version)
    if release.exists():
        sys.exit(f"{release.name} has its files, and they are never written again.")
    torch.manual_seed(0)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as draft, contextlib.chdir(draft):
        for folder in ("buffers", "objects", "adapters", "agents", "lightning", "sb3"):
            Path(folder).mkdir()
        write_buffers()
        write_adapters()
        write_sb3_models()
        write_arena()
        write_model()
        write_agents()
        write_lightning()
        write_interface()
        write_runs("run_folders", RUNS)
        write_runs("actor_runs", ACTOR_RUNS)
        refuse_traces_of_this_machine()
        shutil.copytree(draft, release)
    release.chmod(0o755)  # it took the private mode of the temporary folder


if __name__ == "__main__":
    main()
