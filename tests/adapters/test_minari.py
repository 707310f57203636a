import importlib
import sys
from pathlib import Path
from unittest import mock

import gymnasium as gym
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

from rlbuffers import ReplayBuffer
from rlbuffers.adapters.minari import from_minari, to_minari
from rlbuffers.training import train
from tests.replay.support.reference import same
from tests.replay.support.world import stacked
from tests.training.conftest import compose

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def dataset(name, observation_space, action_space):
    episodes = [
        EpisodeBuffer(
            observations=stacked([observation_space.sample() for _ in range(length + 1)]),
            actions=stacked([action_space.sample() for _ in range(length)]),
            rewards=np.random.default_rng(length).normal(size=length),
            terminations=np.arange(length) == (length - 1 if length % 2 else -1),
            truncations=np.arange(length) == (-1 if length % 2 else length - 1),
        )
        for length in (1, 4, 7)
    ]
    options = {"observation_space": observation_space, "action_space": action_space}
    return minari.create_dataset_from_buffers(
        name, episodes, jpeg_encoding=False, **options
    ), options


def test_a_dataset_comes_back_equal_from_a_round_trip():
    obs = spaces.Dict(
        image=spaces.Box(0, 255, (32, 32, 3), np.uint8),
        pair=spaces.Tuple([spaces.Box(-1, 1, (2,), np.float64), spaces.Discrete(5)]),
    )
    original, options = dataset("test/mixed-v0", obs, spaces.Box(-1, 1, (2,)))
    buffer = from_minari("test/mixed-v0", n_step=3)
    assert (len(buffer), buffer.capacity) == (12, 15)
    copy = to_minari(buffer, "test/copy-v0", **options)
    assert buffer.n_step == 3
    for first, second in zip(original.iterate_episodes(), copy.iterate_episodes(), strict=True):
        for name in ("observations", "actions", "rewards", "terminations", "truncations"):
            assert same(getattr(first, name), getattr(second, name)), name
    with pytest.raises(ValueError, match="takes 15 rows, but the capacity is 14"):
        from_minari(original, capacity=14)


def test_a_dataset_with_text_loads_without_it_also_from_its_folder():
    obs = spaces.Dict(mission=spaces.Text(5), place=spaces.Discrete(5))
    episode = EpisodeBuffer(
        observations={"mission": ["go"] * 5, "place": np.arange(5)},
        actions=np.zeros(4, int),
        rewards=np.ones(4),
        terminations=np.array([False, True, False, True]),  # one end is inside the episode
        truncations=np.zeros(4, bool),
    )
    options = {"observation_space": obs, "action_space": spaces.Discrete(2)}
    made = minari.create_dataset_from_buffers("test/text-v0", [episode], **options)
    for given in ("test/text-v0", Path("test/text-v0"), made.storage.data_path.parent):
        with pytest.warns(UserWarning, match="left out: .*obs.mission"):
            buffer = from_minari(given)
        batch = buffer.get(buffer.keys())
        assert {name: part.tolist() for name, part in batch.obs.items()} == {"place": [0, 1, 2, 3]}
        assert batch.terminated.tolist() == [False, True, False, True]


def test_a_dataset_prefills_a_run(tmp_path):
    env = gym.make("CartPole-v1")
    dataset("test/cartpole-v0", env.observation_space, env.action_space)
    train(compose("prefill=test/cartpole-v0", "total_steps=40"), tmp_path)
    assert len(ReplayBuffer.load(next(tmp_path.glob("checkpoints/step_*/buffer_0.*")))) == 52


@pytest.mark.parametrize(
    ("extra", "library"),
    [("minari", "minari"), ("sb3", "stable_baselines3.common"), ("torchrl", "tensordict")],
)
def test_a_missing_library_names_its_extra(extra, library):
    with mock.patch.dict(sys.modules, {library: None}):
        for name in [
            name for name in sys.modules if name.startswith(f"rlbuffers.adapters.{extra}")
        ]:
            del sys.modules[name]
        with pytest.raises(ImportError, match=rf'pip install "\.\[{extra}\]"'):
            importlib.import_module(f"rlbuffers.adapters.{extra}")
