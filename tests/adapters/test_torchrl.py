import re
from pathlib import Path

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl import modules, objectives
from torchrl.collectors import Collector
from torchrl.data import Bounded, MultiStep, OneHot
from torchrl.envs import CatFrames, GymEnv, SerialEnv, TransformedEnv
from torchrl.objectives import deprecated
from torchrl.objectives.value import TD0Estimator
from torchrl.trainers import ReplayBufferTrainer, Trainer

from rlbuffers import Prioritized
from rlbuffers.adapters.torchrl import ArenaReplayBuffer


def collected(**options):
    envs = SerialEnv(2, lambda: GymEnv("Pendulum-v1", max_episode_steps=7))
    envs = TransformedEnv(envs, CatFrames(2, dim=-1, in_keys=["observation"]))
    collector = Collector(envs, None, frames_per_batch=20, total_frames=40, **options)
    return [steps.clone() for steps in collector]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("flatten", [False, True])
def test_samples_are_the_collectors_steps_as_views_of_one_block(device, flatten):
    rounds, buffer = collected(), ArenaReplayBuffer(200, frame_stack=2, device=device)
    for steps in rounds:
        buffer.extend(steps.reshape(-1) if flatten else steps)
    everything, sample = torch.cat(rounds, 1).reshape(-1), buffer.sample(200)
    views = [sample["observation"], sample["next", "observation"], sample["next", "reward"]]
    assert len({view.untyped_storage().data_ptr() for view in views}) == 1
    assert len(buffer) == 40

    sample = sample.cpu()
    right = everything[(sample["action"] == everything["action"].T).int().argmax(1)]
    keys = ["observation", ("collector", "traj_ids")]
    keys += [("next", name) for name in ("observation", "reward", "terminated")]
    for key in keys if flatten else [*keys, ("next", "done"), ("next", "truncated")]:
        torch.testing.assert_close(sample[key], right[key], rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore")
def test_a_state_goes_into_a_buffer_that_compresses_on_a_disk(tmp_path):
    plain = ArenaReplayBuffer(200, frame_stack=2, device="cpu")
    plain.extend(collected()[0])
    options = {"compress": {"observation": True}, "storage": "disk", "directory": tmp_path}
    packed = ArenaReplayBuffer(200, frame_stack=2, device="cpu", **options)
    packed.load_state_dict(plain.state_dict())
    assert (packed.arena.fields["obs"]["observation"].compress, packed.arena.storage) == (
        True,
        "disk",
    )
    assert (packed.sample(50) == plain.sample(50)).all()


@pytest.mark.filterwarnings("ignore")
def test_torchrl_discounts_n_step_returns_as_we_do():
    buffer = ArenaReplayBuffer(200, n_step=3, gamma=0.5, device="cpu")
    buffer.extend(collected()[0])
    sample = buffer.sample(50)
    value = TensorDictModule(lambda obs: obs[..., :1] * 0 + 1, ["observation"], ["state_value"])
    target = TD0Estimator(gamma=0.5, value_network=value).value_estimate(sample.clone())
    batch = buffer.arena.get(sample["index"])
    assert batch.steps.unique().tolist() == [1, 2, 3]
    torch.testing.assert_close(target, batch.reward + batch.discount[:, None])


@pytest.mark.filterwarnings("ignore")
def test_what_cannot_be_honoured_is_named():
    with pytest.raises(ValueError, match="cannot honour prefetch"):
        ArenaReplayBuffer(10, prefetch=2)
    buffer, (first, second) = ArenaReplayBuffer(200), collected()
    buffer.extend(first)
    with pytest.raises(ValueError, match="surprise"):
        buffer.extend(second.set("surprise", second["action"]))
    with pytest.raises(ValueError, match="MultiStep cannot be honoured"):
        buffer.extend(collected(postproc=MultiStep(0.9, 3))[0])
    assert len(buffer) == 20


@pytest.mark.filterwarnings("ignore")
def test_split_trajectories_go_in_without_their_padding():
    buffer = ArenaReplayBuffer(200, frame_stack=2)
    for steps in collected(split_trajs=True):
        buffer.extend(steps)
    assert len(buffer) == 40


# What each off-policy loss is built from.
LOSSES = {
    "DQNLoss": "q_actor",
    "DistributionalDQNLoss": "c51_actor",
    "DiscreteCQLLoss": "q_actor",
    "DiscreteSACLoss": "discrete_actor action_values",
    "DiscreteIQLLoss": "discrete_actor state_action_values value",
    "DDPGLoss": "deterministic_actor critic",
    "TD3Loss": "deterministic_actor critic",
    "TD3BCLoss": "deterministic_actor critic",
    "SACLoss": "actor critic",
    "TQCLoss": "actor quantile_critic",
    "CQLLoss": "actor critic",
    "CrossQLoss": "actor critic",
    "IQLLoss": "actor critic value",
    "REDQLoss": "actor critic",
    "REDQLoss_deprecated": "actor critic",
    "DoubleREDQLoss_deprecated": "actor critic",
}
BOUNDED, ONE_HOT, OBS = Bounded(-1, 1, (2,)), OneHot(2), ["observation"]


def networks():
    def linear(outputs, key):
        return TensorDictModule(nn.Linear(3, outputs), OBS, [key])

    def critic(outputs):
        return modules.ValueOperator(modules.MLP(5, outputs, num_cells=[]), [*OBS, "action"])

    normal = nn.Sequential(nn.Linear(3, 4), NormalParamExtractor())
    atoms = modules.MLP(3, (5, 2), num_cells=[])
    return {
        "q_actor": modules.QValueActor(nn.Linear(3, 2), spec=ONE_HOT),
        "c51_actor": modules.DistributionalQValueActor(atoms, torch.arange(5.0), spec=ONE_HOT),
        "deterministic_actor": modules.Actor(nn.Linear(3, 2), spec=BOUNDED),
        "actor": modules.ProbabilisticActor(
            TensorDictModule(normal, OBS, ["loc", "scale"]),
            ["loc", "scale"],
            spec=BOUNDED,
            distribution_class=modules.TanhNormal,
            return_log_prob=True,
        ),
        "discrete_actor": modules.ProbabilisticActor(
            linear(2, "logits"),
            ["logits"],
            spec=ONE_HOT,
            distribution_class=modules.OneHotCategorical,
        ),
        "critic": critic(1),
        "quantile_critic": critic(5),
        "action_values": linear(2, "action_value"),
        "state_action_values": linear(2, "state_action_value"),
        "value": linear(1, "state_value"),
    }


def total_loss(name, sample, gamma, next_key=False):
    """With the same weights and noise at each call."""
    torch.manual_seed(0)
    options = {"action_spec": BOUNDED} if name.startswith("TD3") else {}
    options |= {"action_space": "one-hot"} if name.startswith("Discrete") else {}
    options |= {"num_actions": 2} if name == "DiscreteSACLoss" else {}
    options |= {"gamma": gamma} if name == "DistributionalDQNLoss" else {}
    kind = getattr(deprecated if name.endswith("deprecated") else objectives, name)
    loss = kind(*map(networks().get, LOSSES[name].split()), **options)
    if "gamma" not in options:
        loss.make_value_estimator(gamma=gamma)
    if next_key:
        loss.value_estimator.set_keys(steps_to_next_obs=("next", "steps_to_next_obs"))
    return sum(v.sum().item() for k, v in loss(sample.clone()).items() if k.startswith("loss"))


def three_step_returns(discrete):
    torch.manual_seed(0)
    obs, done = torch.randn(21, 3), torch.zeros(20, 1, dtype=torch.bool)
    action = torch.eye(2)[torch.arange(20) % 2].long() if discrete else torch.rand(20, 2)
    following = {"observation": obs[1:], "reward": torch.rand(20, 1), "done": done}
    buffer = ArenaReplayBuffer(50, n_step=3, gamma=0.5, device="cpu")
    buffer.extend(TensorDict({"observation": obs[:-1], "action": action, "next": following}, [20]))
    sample = buffer.sample(16)
    return sample[sample["steps_to_next_obs"][:, 0] == 3]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", LOSSES)
def test_each_loss_discounts_n_steps_as_it_is_or_as_the_manual_says(name):
    if name == "TQCLoss" and not hasattr(objectives, name):
        pytest.skip("this TorchRL has no TQC")
    manual = (Path(__file__).parents[2] / "docs/adapters.md").read_text()
    named = re.findall(r"`(\w+)`", re.search(r"(?s)\*\*With `n_step`(.*?)\*\*", manual)[1])
    sample = three_step_returns(discrete="DQN" in name or "Discrete" in name)
    one_step = sample.exclude("steps_to_next_obs", ("next", "steps_to_next_obs"))
    right = pytest.approx(total_loss(name, one_step, 0.5**3))
    assert total_loss(name, one_step, 0.5) != right
    assert total_loss(name, sample, 0.5, next_key=name in named) == right


def make_trainer(buffer, frames, **options):
    env = GymEnv("CartPole-v1")
    actor = modules.QValueActor(nn.Linear(4, 2), spec=env.action_spec)
    loss = objectives.DQNLoss(actor, action_space=env.action_spec, delay_value=False)
    loss.make_value_estimator(gamma=0.99)
    trainer = Trainer(
        collector=Collector(env, actor, frames_per_batch=10, total_frames=frames),
        total_frames=frames,
        frame_skip=1,
        optim_steps_per_batch=1,
        loss_module=loss,
        optimizer=torch.optim.SGD(loss.parameters(), 0.01),
        progress_bar=False,
        **options,
    )
    ReplayBufferTrainer(buffer, batch_size=8).register(trainer)
    return trainer


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("sampler", [lambda: None, Prioritized], ids=["uniform", "prioritized"])
@pytest.mark.parametrize("backend", ["torch", "memmap", "Checkpoint"])
def test_a_trainers_checkpoint_brings_the_buffer_back(sampler, backend, tmp_path, monkeypatch):
    options = {}
    if backend == "Checkpoint":
        options["checkpoint"] = pytest.importorskip("torchrl.checkpoint").Checkpoint()
    else:
        monkeypatch.setenv("CKPT_BACKEND", backend)
    first, second = (ArenaReplayBuffer(99, n_step=2, sampler=sampler(), device="cpu") for _ in "12")
    trainer = make_trainer(first, 20, save_trainer_file=tmp_path / "saved", **options)
    trainer.train()  # it saves at the end
    resumed = make_trainer(second, 30).load_from_file(tmp_path / "saved")
    assert (second.sample(50) == first.sample(50)).all()
    resumed.train()
    assert (len(second), second.write_count) == (30, 30)


@pytest.mark.filterwarnings("ignore")
def test_a_state_keeps_the_programs_settings_or_is_refused_whole():
    saved, steps = ArenaReplayBuffer(200, frame_stack=2), collected()[0]
    empty = saved.state_dict()
    saved.extend(steps)
    buffer = ArenaReplayBuffer(200, frame_stack=2, n_step=3, gamma=0.5)
    for _ in range(2):  # into a new arena, and then in place
        buffer.load_state_dict(saved.state_dict())
        assert (len(buffer), buffer.arena.n_step, buffer.arena.gamma) == (20, 3, 0.5)
    with pytest.raises(ValueError, match="no state_dict of an ArenaReplayBuffer"):
        buffer.load_state_dict(saved.arena.state_dict())
    buffer.load_state_dict(empty)
    assert len(buffer) == 0

    smaller = ArenaReplayBuffer(100)
    with pytest.raises(ValueError, match=r"stack=2.* there .* capacity is 200 there and 100 here"):
        smaller.load_state_dict(saved.state_dict())
    assert smaller.arena is None
