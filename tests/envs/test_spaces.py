import itertools

import gymnasium as gym
import numpy as np
import pytest
from ale_py.vector_env import AtariVectorEnv
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from rlbuffers import Field, ReplayBuffer
from tests.replay.conftest import storage_options
from tests.replay.support.helpers import transitions
from tests.replay.support.reference import same
from tests.replay.support.world import on_host, row


class Counting(gym.Env):
    """Observations are 100 * episode + step."""

    observation_space = spaces.Dict(count=spaces.Box(0, 1e4, (1,), np.float64))
    action_space = spaces.Discrete(2)

    def __init__(self, length):
        self.length, self.episode = length, -1

    def reset(self, seed=None, options=None):
        self.episode, self.t = self.episode + 1, 0
        return {"count": np.array([100.0 * self.episode])}, {}

    def step(self, action):
        self.t += 1
        return (
            {"count": np.array([100.0 * self.episode + self.t])},
            1,
            self.t == self.length,
            False,
            {},
        )


def collect(envs, buffer, steps):
    obs, _ = envs.reset(seed=0)
    envs.action_space.seed(0)
    for _ in range(steps):
        action = envs.action_space.sample()
        next_obs, reward, terminated, truncated, info = envs.step(action)
        buffer.add(obs, action, reward, next_obs, terminated, truncated, info=info)
        yield obs, action, next_obs, info
        obs = next_obs


@pytest.mark.parametrize(("mode", "count"), [("NextStep", 9), ("SameStep", 12)])
def test_no_transition_leads_from_a_final_observation_to_a_first(storage, mode, count):
    envs = SyncVectorEnv([lambda: Counting(2), lambda: Counting(3)], autoreset_mode=mode)
    with storage_options(storage) as placed:
        buffer = ReplayBuffer.for_env(envs, 100, **placed)
    list(collect(envs, buffer, 6))
    held = transitions(buffer)
    assert len(buffer) == count
    assert (np.array(held.next_obs["count"]) - held.obs["count"] == 1).all()


def test_the_mode_is_read_from_the_instance():
    first = AtariVectorEnv("pong", 1, autoreset_mode=AutoresetMode.SAME_STEP)
    second = AtariVectorEnv("pong", 1)  # this overwrites the metadata that both share
    wrapped = gym.vector.VectorWrapper(first)
    single = gym.make("CartPole-v1")
    envs = (wrapped, second, single, gym.wrappers.Autoreset(single))
    modes = [ReplayBuffer.for_env(env, 10, device="cpu").autoreset for env in envs]
    assert modes == ["same_step", "next_step", None, "next_step"]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_atari_frames_come_back_exactly(mode):
    envs = AtariVectorEnv("pong", 2, max_num_frames_per_episode=120, autoreset_mode=mode)
    buffer = ReplayBuffer.for_env(envs, 400, frame_stack=4, device="cpu")
    seen = set()
    for obs, _, next_obs, info in collect(envs, buffer, 80):
        for i, later in itertools.product(range(2), [next_obs, info.get("final_obs", next_obs)]):
            seen.add(obs[i].tobytes() + later[i].tobytes())
    batch = buffer.get(buffer.keys())
    assert batch.truncated.sum() >= 4
    assert buffer.stats()["breaks"] == 0
    for obs, next_obs in zip(batch.obs.numpy(), batch.next_obs.numpy(), strict=True):
        assert obs.tobytes() + next_obs.tobytes() in seen
        assert (obs[1:] == next_obs[:-1]).all()


class EverySpace(gym.Env):
    observation_space = spaces.Dict(
        box=spaces.Box(-1, 1, (2, 2), np.float64),
        depth=spaces.Box(0, 60000, (2,), np.uint16),
        pair=spaces.Tuple([spaces.Discrete(5, start=-2), spaces.MultiBinary((2, 2))]),
    )
    action_space = spaces.MultiDiscrete([3, 4])

    def reset(self, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, False, False, {}


def test_every_kind_of_space():
    env = EverySpace()
    buffer = ReplayBuffer.for_env(env, 10, extras={"note": Field((), "bool")}, device="cpu")
    obs, action = env.reset()[0], env.action_space.sample()
    buffer.add(obs, action, 0, obs, False, False, note=True)
    got = row(on_host(buffer.sample(1)), 0)
    assert same(got["obs"], {**obs, "box": obs["box"].astype(np.float32)})
    assert same(got["action"], action)


def test_options_reach_the_leaves_that_they_name():
    options = {"store": {"obs": "float16", "action": "uint8"}, "frame_stack": {"box": 2}}
    fields = ReplayBuffer.for_env(EverySpace(), 10, stack_axis=-1, device="cpu", **options).fields
    assert fields["obs"]["box"] == Field((2, 2), "float32", store="float16", stack=2, stack_axis=1)
    assert fields["obs"]["depth"] == Field((2,), "int32")
    assert fields["action"] == Field((2,), "int64", store="uint8")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"store": {"observation": "float16"}}, "store names observation"),
        ({"frame_stack": {"pixels": 4}}, "frame_stack names obs.pixels"),
        ({"frame_stack": 4}, "obs.box: axis 0 of shape .* is not 4 equal frames"),
        ({"extras": {"obs": Field((), "bool")}}, "extras may not have"),
    ],
)
def test_options_that_fit_nothing_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        ReplayBuffer.for_env(EverySpace(), 10, device="cpu", **options)


def test_text_has_no_layout():
    env = EverySpace()
    env.observation_space = spaces.Dict(mission=spaces.Text(9))
    with pytest.raises(ValueError, match=r"obs\.mission is a Text space"):
        ReplayBuffer.for_env(env, 10)


class Undeclared(gym.vector.VectorEnv):
    single_observation_space = single_action_space = spaces.Discrete(2)
    num_envs = 2


class DeclaredInPlace(Undeclared):
    def __init__(self):
        self.metadata["autoreset_mode"] = AutoresetMode.DISABLED


def test_the_mode_of_one_environment_does_not_pass_for_anothers(monkeypatch):
    monkeypatch.setattr(gym.vector.VectorEnv, "metadata", {})
    AtariVectorEnv("pong", 1, autoreset_mode=AutoresetMode.SAME_STEP)
    for envs in (Undeclared(), gym.vector.VectorWrapper(Undeclared())):
        assert ReplayBuffer.for_env(envs, 10, device="cpu").autoreset == "next_step"
    assert ReplayBuffer.for_env(DeclaredInPlace(), 10, device="cpu").autoreset is None
