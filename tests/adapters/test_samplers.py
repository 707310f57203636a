"""A sampler that keeps no priorities, in each adapter."""

import gymnasium as gym
import numpy as np
import pytest
import torch

from rlbuffers import ByEpisode, Prioritized, ReplayBuffer
from rlbuffers.adapters import cleanrl
from rlbuffers.adapters.lightning import ReplayDataModule
from tests.replay.support.samplers import Newest

SPACES = gym.spaces.Box(0, 9, (1,)), gym.spaces.Discrete(2)


def classic(library, sampler):
    sb3 = library == "sb3" and pytest.importorskip("rlbuffers.adapters.sb3")
    buffer = (sb3.ArenaReplayBuffer if sb3 else cleanrl.ReplayBuffer)(20, *SPACES, sampler=sampler)
    for t in range(5):
        buffer.add([t], [t + 1], [0], [t], [False], [{}])
    return buffer


@pytest.mark.parametrize("library", ["sb3", "cleanrl"])
def test_an_interface_without_weights_follows_pick_and_says_what_it_drops(library):
    assert classic(library, Newest()).sample(9).rewards.tolist() == [[4]] * 9
    with pytest.warns(RuntimeWarning, match="Newest.pick gives weights"):
        classic(library, Newest(0.5)).sample(9)
    with pytest.raises(ValueError, match=r"(?i)priorit"):
        classic(library, Prioritized())


def test_our_algorithms_for_sb3_weigh_their_loss(device):
    sb3 = pytest.importorskip("rlbuffers.adapters.sb3")

    def loss(sampler):
        options = {"replay_buffer_kwargs": {"sampler": sampler}, "seed": 0, "device": device}
        model = sb3.DQN("MlpPolicy", "CartPole-v1", learning_rate=0, **options).learn(140)
        model.train(1, 8)
        return model.logger.name_to_value["train/loss"]

    assert loss(Newest(0.25)) == pytest.approx(loss(Newest()) / 4) != loss(ByEpisode()) / 4


def test_torchrl_gets_the_picks_and_their_weights():
    adapter = pytest.importorskip("rlbuffers.adapters.torchrl")
    from tensordict import TensorDict

    time = torch.arange(5.0)[:, None]
    after = {"observation": time + 1, "reward": time, "done": time < 0}
    buffer = adapter.ArenaReplayBuffer(20, sampler=Newest(0.5))
    buffer.extend(TensorDict({"observation": time, "action": time, "next": after}, [5]))
    batch = buffer.sample(3)
    assert batch["action"].tolist() == [[4]] * 3
    assert batch["priority_weight"].tolist() == [0.5] * 3
    buffer.update_tensordict_priority(batch)


def test_the_data_module_draws_arrivals_from_the_picks():
    steps = np.arange(5)
    buffer = ReplayBuffer.from_transitions(
        steps, steps, steps, None, False, False, sampler=Newest()
    )
    data = ReplayDataModule(buffer, 2, 1, length=2, layout="arrival")
    assert [batch.obs.tolist() for batch in data.train_dataloader()] == [[[3, 4]] * 2]
