"""Hooks, custom policies, loading and seeding mean for our classes what they mean in SB3."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.torch_layers import FlattenExtractor

from rlbuffers import Prioritized, ReplayBuffer
from rlbuffers.adapters import sb3 as ours
from rlbuffers.adapters.sb3 import ArenaReplayBuffer
from tests.adapters.test_sb3 import VECTOR, Noise
from tests.adapters.test_sb3_algorithms import NAMES, is_captured, make

pytestmark = pytest.mark.filterwarnings("ignore:.*is not captured")

SAME_BATCHES = {"replay_buffer_class": ArenaReplayBuffer, "replay_buffer_kwargs": {"seed": 0}}


def pair(name, device, **options):
    """Ours and SB3's, one after the other, since they share the global generators."""
    for library in (ours, sb3):
        yield make(library, name, device=device, **SAME_BATCHES, **options)


def test_a_hook_on_dqn_sees_each_prediction(device):
    model, calls = make(ours, "DQN", device=device), []
    [model.predict(np.ones(3), deterministic=True) for _ in range(10)]
    model.q_net.register_forward_hook(lambda *_: calls.append(None))
    [model.predict(np.ones(3), deterministic=True) for _ in range(50)]
    assert len(calls) == 50


@pytest.mark.parametrize(("name", "count"), [("SAC", 80), ("TD3", 40)])
def test_hooks_on_the_critic_are_called_as_in_sb3(device, name, count):
    found = []
    for model in pair(name, device):
        forward, backward = [], []
        model.learn(45)
        model.critic.register_forward_hook(lambda *_, seen=forward: seen.append(None))
        next(model.critic.parameters()).register_hook(backward.append)
        model.train(40, 8)
        found.append((len(forward), torch.stack(backward)))
    assert found[0][0] == count
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)


class Scaled(FlattenExtractor):
    scale = 1.0

    def forward(self, obs):
        return super().forward(obs) * self.scale


class Rescale(BaseCallback):
    def _on_step(self):
        for module in self.model.policy.modules():
            if isinstance(module, Scaled) and self.n_calls == 20:
                module.scale = -2.0
        return True


@pytest.mark.parametrize("name", ["DQN", "SAC", "TD3"])
def test_an_extractors_attribute_may_change_during_training(device, name):
    found = []
    for model in pair(name, device, policy_kwargs={"features_extractor_class": Scaled}):
        found.append(model.learn(120, Rescale()).policy.state_dict())
        assert isinstance(model, getattr(ours, name)) == (len(found) == 1 and is_captured(model))
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", ["SAC", "TD3"])
def test_the_critics_train_under_a_frozen_actor(device, name):
    found = []
    for model in pair(name, device):
        model.actor.requires_grad_(False)
        found.append(model.learn(60).policy.state_dict())
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("with_buffer", [False, True])
@pytest.mark.parametrize(
    ("changes", "largest"),
    [
        ({}, 1.75),
        ({"gamma": 0.9}, 2.71),
        ({"n_steps": 1}, 1),
        ({"custom_objects": {"n_steps": 5}}, 1.9375),
    ],
)
def test_returns_follow_the_settings_given_to_load(tmp_path, changes, largest, with_buffer):
    env = gym.make("CartPole-v1")
    saved = ours.DQN("MlpPolicy", env, n_steps=3, gamma=0.5, buffer_size=99, device="cpu").learn(40)
    saved.save(tmp_path / "model")
    saved.save_replay_buffer(tmp_path / "buffer")
    model = ours.DQN.load(tmp_path / "model", env, "cpu", **changes)
    model.load_replay_buffer(tmp_path / "buffer") if with_buffer else model.learn(40)
    assert model.replay_buffer.sample(500).rewards.max() == pytest.approx(largest)


@pytest.mark.parametrize("with_buffer", [False, True])
@pytest.mark.parametrize("library", [ours, sb3])
def test_a_seed_after_loading_decides_the_weights(tmp_path, library, with_buffer):
    options = {"buffer_size": 99, "learning_starts": 9, "replay_buffer_class": ArenaReplayBuffer}
    saved = library.DQN("MlpPolicy", "CartPole-v1", device="cpu", **options).learn(40)
    saved.save(tmp_path / "model")
    saved.save_replay_buffer(tmp_path / "buffer")

    def weights(seed):
        model = library.DQN.load(tmp_path / "model", gym.make("CartPole-v1"), "cpu")
        if with_buffer:
            model.load_replay_buffer(tmp_path / "buffer")
        model.set_random_seed(seed)
        return torch.cat([p.flatten() for p in model.learn(40).q_net.parameters()])

    assert [torch.equal(weights(7), weights(seed)) for seed in (7, 8)] == [True, False]


def test_a_new_seed_gives_other_batches_and_keeps_the_priorities():
    model = make(ours, "DQN", replay_buffer_kwargs={"sampler": Prioritized(1, eps=0)}).learn(9)
    arena, drawn = model.replay_buffer.arena, []
    arena.update_priorities(arena.keys()[:1], [5.0])
    for seed in (7, 8, 7):
        model.set_random_seed(seed)
        drawn.append(arena.sample(20).key.tolist())
    assert drawn[0] == drawn[2] != drawn[1]
    model.learning_starts = 99
    model.learn(3, reset_num_timesteps=False)
    assert arena.priorities(arena.key_at(0, 0)) == 5


def test_a_time_limit_may_be_an_array_of_one_element():
    buffer = ArenaReplayBuffer(30, VECTOR, spaces.Discrete(2), "cpu", 3)
    infos = [{"TimeLimit.truncated": np.array([True])}, {"TimeLimit.truncated": np.array([0])}, {}]
    buffer.add(np.zeros((3, 3)), np.ones((3, 3)), np.zeros(3, int), np.ones(3), [1, 1, 0], infos)
    held = buffer.arena.get(buffer.arena.keys())
    assert (held.truncated.tolist(), held.terminated.tolist()) == ([1, 0, 0], [0, 1, 0])


class Taken(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.actions = []

    def step(self, action):
        self.actions.append(action)
        return super().step(action)


@pytest.mark.parametrize("library", [ours, sb3])
@pytest.mark.parametrize("bounds", [(-2, 2), (np.float32([0, -1]), np.float32([5, 1]))])
def test_the_arena_has_the_environments_actions_and_sb3_gets_scaled_ones(library, bounds):
    env = Taken(Noise(VECTOR, spaces.Box(*bounds, (2,))))
    options = {"buffer_size": 99, "replay_buffer_class": ArenaReplayBuffer, "device": "cpu"}
    model = library.TD3("MlpPolicy", env, policy_kwargs={"net_arch": [4]}, **options).learn(30)
    taken, buffer = np.stack(env.actions), pickle.loads(pickle.dumps(model.replay_buffer))
    own = ReplayBuffer.for_env(env, 99, device="cpu")
    own.add_from(buffer.arena)
    np.testing.assert_allclose(own.get(own.keys()).action, taken, atol=1e-6)

    buffer.reset()
    buffer.arena.add_from(own)
    buffer.pos, scaled = 30, model.policy.scale_action(taken)
    np.testing.assert_allclose(buffer.actions[:30, 0], scaled, atol=1e-6)
    drawn = buffer.sample(2000).actions.unique(dim=0)
    np.testing.assert_allclose(drawn, np.unique(scaled, axis=0), atol=1e-6)


def test_with_a_buffer_on_disk_the_update_is_captured(device, tmp_path):
    on_disk = {"storage": "disk", "directory": tmp_path}
    model = make(ours, "SAC", device=device, replay_buffer_kwargs=on_disk).learn(60)
    assert model._captured_graphs.learn.captured


@pytest.mark.parametrize("name", NAMES[1:])
def test_a_box_of_integers_is_refused_at_once(name):
    with pytest.raises(ValueError, match=f"{name} gives continuous actions.*int64"):
        getattr(ours, name)("MlpPolicy", Noise(VECTOR, spaces.Box(0, 9, (2,), np.int64)))
