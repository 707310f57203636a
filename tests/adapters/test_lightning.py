import importlib
from types import SimpleNamespace
from unittest import mock

import gymnasium as gym
import pytest
import torch

from examples.torch_simulator import Pendulums
from rlbuffers import ReplayBuffer
from rlbuffers.ops import BadIndexError, SafeEmbedding
from tests.replay.conftest import SCALARS
from tests.training.outside import Steps

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(LeafSpec|is not empty|GPU available|smaller than the logging)"
)


@pytest.fixture(params=["lightning", "pytorch_lightning"])
def host(request, tmp_path):
    library = importlib.import_module(
        request.param.replace("lightning", "lightning.pytorch")
        if request.param == "lightning"
        else request.param
    )
    plugin = importlib.import_module(f"rlbuffers.adapters.{request.param}")

    class Module(library.LightningModule):
        def __init__(self, on_step=lambda module, batch: None):
            super().__init__()
            self.weight, self.on_step = torch.nn.Parameter(torch.ones(())), on_step

        def act(self, obs):
            return obs[:, 0].long() * 0

        def training_step(self, batch):
            self.on_step(self, batch)
            self.log("reward", batch.reward.mean(), on_epoch=True)
            return self.weight * batch.reward.mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def trainer(**options):
        quiet = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
        return library.Trainer(**quiet | {"max_epochs": 1, "default_root_dir": tmp_path} | options)

    return SimpleNamespace(library=library, plugin=plugin, Module=Module, trainer=trainer)


def test_a_batch_sees_the_previous_steps_add_and_is_not_copied(host, device):
    buffer, newest = ReplayBuffer(2, SCALARS, device=device), []
    buffer.add(0, 0, 0, 1, False, False)

    def on_step(module, batch):
        assert batch.obs.untyped_storage().data_ptr() == batch.key.untyped_storage().data_ptr()
        assert batch.obs.data_ptr() == drawn[-1].obs.data_ptr()
        newest.append(step := int(batch.obs[0]))
        buffer.add(step + 1, 0, 0, step + 2, False, False)

    drawn, sample = [], buffer.sample
    buffer.sample = lambda size: drawn.append(sample(size)) or drawn[-1]
    data = host.plugin.ReplayDataModule(buffer, batch_size=4, steps_per_epoch=3)
    host.trainer(max_epochs=2, accelerator=device.type).fit(host.Module(on_step), datamodule=data)
    assert newest == [0, 1, 2, 3, 4, 5]


@pytest.mark.filterwarnings("ignore:.*steps were dropped")
def test_collect_gives_up_a_warm_up_whose_steps_are_all_dropped(host):
    env = gym.wrappers.TransformReward(Steps(), lambda _: torch.nan)
    buffer = ReplayBuffer.for_env(env, 99, on_bad_step="drop", device="cpu")
    trainer = host.trainer(callbacks=[host.plugin.Collect(env, buffer, warmup_steps=5)])
    with pytest.raises(ValueError, match="Most steps are dropped"):
        trainer.fit(host.Module(), datamodule=host.plugin.ReplayDataModule(buffer))


@pytest.mark.parametrize("writer", ["host", "device"])
def test_collect_takes_a_batched_env_on_tensors(host, writer, device):
    class Batched(gym.Env):
        def __init__(self):
            inner = Pendulums(3, device.type, episode_steps=4)
            self.reset, self.step, self.num_envs = inner.reset, inner.step, 3
            self.single_observation_space = inner.single_observation_space
            self.single_action_space = inner.single_action_space

    env, module = gym.Wrapper(Batched()), host.Module()
    module.act = lambda obs: torch.full_like(obs[:, :1], 1.5)
    buffer = ReplayBuffer.for_env(env, 99, writer=writer, device=device)
    collect = host.plugin.Collect(env, buffer, warmup_steps=6)
    trainer = host.trainer(callbacks=[collect], log_every_n_steps=3, accelerator=device.type)
    trainer.fit(module, datamodule=host.plugin.ReplayDataModule(buffer, 4, steps_per_epoch=6))
    held = buffer.get(buffer.keys())
    assert (held.action.view(3, 8) == 1.5).tolist() == [[False] * 2 + [True] * 6] * 3
    assert held.truncated.tolist() == [False, False, False, True] * 6
    assert trainer.callback_metrics["charts/episodic_length"] == 4


@pytest.mark.parametrize("mode", [None, "NextStep", "SameStep", "Disabled"])
def test_collect_warms_up_steps_and_logs(host, mode):
    envs = Steps() if mode is None else gym.vector.SyncVectorEnv([Steps], autoreset_mode=mode)
    buffer, sizes = ReplayBuffer.for_env(envs, 100, device="cpu"), []
    trainer = host.trainer(
        callbacks=[host.plugin.Collect(envs, buffer, warmup_steps=7, steps_per_batch=2)]
    )
    module = host.Module(lambda module, batch: sizes.append(len(buffer)))
    trainer.fit(module, datamodule=host.plugin.ReplayDataModule(buffer, 4, 4))
    held = buffer.get(buffer.keys())
    assert sizes == ([7, 9, 10, 12] if mode == "NextStep" else [7, 9, 11, 13])
    assert (held.next_obs == held.obs + 1).all()
    assert trainer.callback_metrics["charts/episodic_return"] == 10


def test_a_checkpoint_brings_its_own_buffer_back(host, tmp_path):
    def fit(epochs, path=None):
        buffer = ReplayBuffer.for_env(env := Steps(), 100, device="cpu")
        keep = host.library.callbacks.ModelCheckpoint(
            tmp_path / "kept", monitor="step", mode="max", save_top_k=2
        )
        trainer = host.trainer(
            max_epochs=epochs, callbacks=[host.plugin.Collect(env, buffer, warmup_steps=4), keep]
        )
        trainer.fit(
            host.Module(), datamodule=host.plugin.ReplayDataModule(buffer, 4, 3), ckpt_path=path
        )
        return buffer

    fit(3)
    older, newer = sorted((tmp_path / "kept").glob("*.ckpt"))
    assert len(list((tmp_path / "kept").glob("*.rlbuffer"))) == 2  # the first epoch's went with it
    assert (len(fit(2, older)), len(fit(3, newer))) == (4 + 6, 4 + 9)
    resumed = fit(4, newer)
    assert (len(resumed), resumed.stats()["breaks"]) == (4 + 12, 0)
    next((tmp_path / "kept").glob(f"{newer.name}.*")).unlink()
    with pytest.raises(FileNotFoundError, match="Copy it along with the checkpoint"):
        fit(5, newer)


def test_check_indices_raises_what_was_only_recorded(host, tmp_path):
    buffer = ReplayBuffer(4, SCALARS, device="cpu")
    buffer.add(0, 9, 0, 1, False, False)
    table = torch.compile(SafeEmbedding(3, 2, name="actions"), backend="aot_eager", fullgraph=True)
    trainer = host.trainer(callbacks=[host.plugin.CheckIndices()])
    module = host.Module(lambda module, batch: table(batch.action))
    with pytest.raises(BadIndexError, match="actions got index 9"):
        trainer.fit(module, datamodule=host.plugin.ReplayDataModule(buffer, 4, 3))
    assert (trainer.global_step, list(tmp_path.rglob("*.ckpt"))) == (3, [])


def test_collect_refuses_a_buffer_for_other_environments(host):
    with pytest.raises(ValueError, match=r"Make it with ReplayBuffer\.for_env"):
        host.plugin.Collect(gym.make_vec("CartPole-v1", 2), ReplayBuffer(8, SCALARS))


class Pool(gym.vector.SyncVectorEnv, gym.Env):
    """As EnvPool's: both kinds of environment, with the action space of a single one."""

    def __init__(self):
        super().__init__([Steps, Steps])
        self._batched, self.action_space = self.action_space, self.single_action_space

    def step(self, actions):
        with mock.patch.object(self, "action_space", self._batched):
            return super().step(actions)


def test_collect_takes_an_environment_that_is_both_single_and_vector(host):
    buffer = ReplayBuffer.for_env(envs := Pool(), 100, device="cpu")
    trainer = host.trainer(callbacks=[host.plugin.Collect(envs, buffer, warmup_steps=10)])
    trainer.fit(host.Module(), datamodule=host.plugin.ReplayDataModule(buffer, 4, 3))
    assert buffer.get(buffer.keys()).obs[:, 0].tolist() == [0, 1, 2, 3, 4, 0, 1] * 2


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [("bf16-true", torch.bfloat16), ("64-true", torch.float64), ("bf16-mixed", torch.float32)],
)
def test_collect_acts_in_the_trainers_precision(host, device, precision, dtype):
    acted = []

    class Actor(host.Module):
        def __init__(self):
            super().__init__(lambda module, batch: module.layer(batch.obs))
            self.layer = torch.nn.Linear(3, 1)

        def act(self, obs):
            acted.append(self.layer(obs + torch.randn(3, device=obs.device)).tanh())
            return acted[-1]

    buffer = ReplayBuffer.for_env(env := gym.make("Pendulum-v1"), 100, device=device)
    collect = host.plugin.Collect(env, buffer, warmup_steps=4)
    trainer = host.trainer(callbacks=[collect], precision=precision, accelerator=device.type)
    trainer.fit(Actor(), datamodule=host.plugin.ReplayDataModule(buffer, 4, 3))
    assert [action.dtype for action in acted] == [dtype] * 3
    assert torch.equal(buffer.get(buffer.keys()).action[4:], torch.cat(acted).float())


@pytest.mark.parametrize("search", ["lr_find", "scale_batch_size"])
def test_a_tuner_gets_a_warm_buffer_and_training_follows(host, search):
    buffer, sizes = ReplayBuffer.for_env(env := Steps(), 100, device="cpu"), []
    trainer = host.trainer(callbacks=[host.plugin.Collect(env, buffer, warmup_steps=7)])
    module = host.Module(lambda module, batch: sizes.append(len(buffer)))
    data = host.plugin.ReplayDataModule(buffer, 4, 3)
    tuner = importlib.import_module(f"{host.library.__name__}.tuner").Tuner(trainer)
    if search == "lr_find":
        tuner.lr_find(module, datamodule=data, num_training=3, update_attr=False)
    else:
        tuner.scale_batch_size(module, datamodule=data, max_trials=2)
    assert set(sizes) == {7}
    sizes.clear()
    trainer.fit(module, datamodule=data)
    assert (sizes, buffer.stats()["breaks"]) == ([7, 8, 9], 0)
