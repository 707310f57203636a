import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DDPG, DQN, SAC, TD3
from stable_baselines3.common import buffers
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from torch.utils import _pytree as pytree

from rlbuffers.adapters.sb3 import ArenaReplayBuffer

IMAGE = spaces.Box(0, 255, (36, 36, 1), np.uint8)
VECTOR = spaces.Box(-5, 5, (3,), np.float64)
SPACES = {
    "vector": VECTOR,
    "discrete": spaces.Discrete(1000),
    "image": IMAGE,
    "dict": spaces.Dict(vector=VECTOR, cell=spaces.Discrete(9), bits=spaces.MultiBinary(4)),
}


class Noise(gym.Env):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        reward, end = self.np_random.normal(size=2)
        return self.observation_space.sample(), reward, end > 1, False, {}


def noise_envs(obs, action):
    return DummyVecEnv([lambda: gym.wrappers.TimeLimit(Noise(obs, action), 5)] * 3)


def distinct(samples):
    """Each transition once, in the order of their rewards, which all differ."""
    key = samples.rewards[:, 0].cpu().numpy() + 1e-3 * samples.actions[:, 0].cpu().numpy()
    first = np.unique(key, return_index=True)[1]
    return pytree.tree_map_only(torch.Tensor, lambda column: column[first].cpu(), samples._asdict())


@pytest.mark.parametrize(
    ("space", "stack", "normalize", "n_steps"),
    [
        *((space, 1, False, 1) for space in SPACES),
        ("image", 4, False, 3),
        ("vector", 1, False, 3),
        ("dict", 1, True, 1),
        ("vector", 1, True, 3),
        ("vector", 2, True, 1),
    ],
)
def test_it_holds_what_sb3s_own_buffer_holds(device, space, stack, normalize, n_steps):
    continuous = normalize or space == "vector"
    envs = noise_envs(SPACES[space], spaces.Box(-2, 2, (2,)) if continuous else spaces.Discrete(3))
    envs = VecFrameStack(envs, stack) if stack > 1 else envs
    if normalize:
        keys = ["vector"] if space == "dict" else None
        envs = VecNormalize(envs, clip_reward=0.7, norm_obs_keys=keys)
    returns = {"n_steps": n_steps, "gamma": 0.9} if n_steps > 1 else {}
    model = (SAC if continuous else DQN)(
        "MultiInputPolicy" if space == "dict" else "MlpPolicy", envs, buffer_size=600, seed=0,
        learning_starts=999, device=device, replay_buffer_class=ArenaReplayBuffer,
        replay_buffer_kwargs={"frame_stack": stack, **returns},
    )  # fmt: skip
    kind = (
        buffers.DictReplayBuffer
        if space == "dict"
        else buffers.NStepReplayBuffer
        if returns
        else buffers.ReplayBuffer
    )
    ours, theirs = (
        model.replay_buffer,
        kind(600, model.observation_space, model.action_space, device, 3, **returns),
    )
    add = ours.add
    ours.add = lambda *step: (add(*step), theirs.add(*step))
    model.learn(96)

    env = model.get_vec_normalize_env()
    mine, right = (distinct(buffer.sample(4000, env=env)) for buffer in (ours, theirs))
    assert (len(right["rewards"]), ours.size(), ours.pos) == (96, theirs.size(), theirs.pos)
    assert 0 < right["dones"].sum() < 96
    assert ours.arena.stats()["breaks"] == 0
    exact = {} if normalize or returns else {"rtol": 0, "atol": 0}
    torch.testing.assert_close(mine, right, **exact)


@pytest.mark.filterwarnings("ignore:The last trajectory in the replay buffer will be truncated")
@pytest.mark.parametrize("kind", [DQN, SAC, TD3, DDPG])
def test_every_algorithm_trains_saves_and_loads(kind, tmp_path):
    def make():
        envs = noise_envs(VECTOR, spaces.Discrete(3) if kind is DQN else spaces.Box(-2, 2, (2,)))
        options = {
            "buffer_size": 300,
            "learning_starts": 9,
            "batch_size": 8,
            "optimize_memory_usage": True,
        }
        return kind("MlpPolicy", envs, replay_buffer_class=ArenaReplayBuffer, **options)

    first, second = make().learn(36), make()
    first.save_replay_buffer(tmp_path / "buffer")
    second.load_replay_buffer(tmp_path / "buffer")
    torch.testing.assert_close(
        *(model.replay_buffer.sample(16)._asdict() for model in (first, second))
    )
    second.learn(36)
    assert (second._n_updates > 0, second.replay_buffer.size()) == (True, 24)
    assert second.replay_buffer.arena.stats()["breaks"] == 0
    second.replay_buffer.reset()
    assert second.replay_buffer.size() == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_sampled_goal": 4}, "cannot honour n_sampled_goal"),
        ({"n_steps": 3}, "needs the model's gamma"),
    ],
)
def test_an_option_is_never_ignored(options, message):
    with pytest.raises(ValueError, match=message):
        ArenaReplayBuffer(10, VECTOR, VECTOR, **options)
