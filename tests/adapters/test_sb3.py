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


def test_compression_and_a_disk_change_no_sample_and_outlast_a_reset(tmp_path):
    samples = []
    for options in ({}, {"compress": True, "storage": "disk", "directory": tmp_path}):
        envs = VecFrameStack(noise_envs(IMAGE, spaces.Discrete(3)), 4)
        IMAGE.seed(0)
        model = DQN(
            "MlpPolicy", envs, buffer_size=600, seed=0, learning_starts=999, device="cpu",
            replay_buffer_class=ArenaReplayBuffer,
            replay_buffer_kwargs={"frame_stack": 4, "seed": 0, **options},
        )  # fmt: skip
        samples.append(model.learn(48).replay_buffer.sample(40)[:5])
    torch.testing.assert_close(*samples, rtol=0, atol=0)
    model.replay_buffer.reset()
    arena = model.replay_buffer.arena
    assert (arena.fields["obs"].compress, arena.directory) == (True, str(tmp_path))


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


@pytest.mark.parametrize("space", ["vector", "dict"])
@pytest.mark.parametrize("steps", [30, 150])
def test_sb3s_attributes_are_read_only_copies(space, steps):
    model = DQN(
        "MultiInputPolicy" if space == "dict" else "MlpPolicy",
        noise_envs(SPACES[space], spaces.Discrete(3)),
        buffer_size=90,
        learning_starts=999,
        device="cpu",
        replay_buffer_class=ArenaReplayBuffer,
        replay_buffer_kwargs={"n_steps": 2, "gamma": 0.5},
    )
    kind = buffers.DictReplayBuffer if space == "dict" else buffers.ReplayBuffer
    ours, theirs = model.replay_buffer, kind(90, SPACES[space], model.action_space, "cpu", 3)
    add = ours.add
    ours.add = lambda *step: (add(*step), theirs.add(*step))
    model.learn(steps)

    held = ours.rewards != 0  # a full buffer holds fewer transitions than SB3's
    assert (held.sum(), held[ours.pos - 1].all(), ours.n_steps) == (len(ours.arena), True, 2)
    for name in ("observations", "next_observations", "actions", "rewards", "dones", "timeouts"):
        pair = [
            pytree.tree_map(lambda a: a[held].tolist(), getattr(b, name)) for b in (ours, theirs)
        ]
        assert pair[0] == pair[1], name
        with pytest.raises(ValueError, match="read-only"):
            pytree.tree_leaves(getattr(ours, name))[0][0] = 1

    ours.arena.n_step, samples = 1, []
    for buffer in (ours, theirs):
        np.random.seed(0)
        samples.append(buffer._get_samples(np.full(9, ours.pos - 2))._asdict())
    torch.testing.assert_close(*samples)
    with pytest.raises(ValueError, match="holds no transition"):
        ours._get_samples(np.array([ours.pos]))


@pytest.mark.parametrize("frame", [(7, 7, 3), (8, 8, 17), (3, 12, 12)])
def test_the_axis_of_a_frame_stack_is_found(frame):
    envs = VecFrameStack(noise_envs(spaces.Box(0, 255, frame, np.uint8), spaces.Discrete(3)), 4)
    buffer = {"replay_buffer_class": ArenaReplayBuffer, "replay_buffer_kwargs": {"frame_stack": 4}}
    model = DQN("MlpPolicy", envs, buffer_size=300, learning_starts=99, **buffer).learn(36)
    assert len(model.replay_buffer.arena) == 36


def test_one_environment_may_leave_out_its_axis():
    buffer = ArenaReplayBuffer(9, VECTOR, spaces.Box(-9, 9, (2, 2)), "cpu")
    buffer.add(np.ones(3), np.ones(3), np.array([[1, 2], [3, 4]]), 1, False, [{}])
    assert buffer.actions[0].tolist() == [[1, 2, 3, 4]]
