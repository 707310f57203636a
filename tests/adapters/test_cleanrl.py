import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from ale_py.vector_env import AtariVectorEnv
from gymnasium import spaces

from rlbuffers.adapters.cleanrl import PrioritizedReplayBuffer, ReplayBuffer


def run_script(envs, rb, steps):
    """The calls of a newer script: it restores the final observation on truncation alone."""
    obs, _ = envs.reset(seed=0)
    for _ in range(steps):
        actions = envs.action_space.sample()
        next_obs, rewards, terminations, truncations, infos = envs.step(actions)
        stored = next_obs.copy()
        for i in truncations.nonzero()[0]:
            stored[i] = infos["final_obs"][i]
        rb.add(obs, stored, actions, rewards, terminations, infos)
        obs = next_obs


def test_the_atari_script_gets_a_frame_stack_without_asking(device):
    envs = AtariVectorEnv("breakout", 1, episodic_life=True, autoreset_mode="SameStep")
    rb = ReplayBuffer(
        1000, envs.single_observation_space, envs.single_action_space, device,
        optimize_memory_usage=True, handle_timeout_termination=False,
    )  # fmt: skip
    run_script(envs, rb, 150)
    data = rb.sample(300)
    assert rb.arena.nbytes < 7100 * 1000
    assert (data.actions.shape, data.actions.dtype) == ((300, 1), torch.int64)
    assert (data.dones.shape, data.dones.dtype, data.rewards.shape) == (
        (300, 1),
        torch.float32,
        (300, 1),
    )
    going = data.dones[:, 0] == 0
    assert 0 < going.sum() < 300
    assert torch.equal(data.observations[going, 1:], data.next_observations[going, :-1])


@pytest.mark.parametrize("storage", ["host", "disk"])
def test_both_buffers_can_compress_and_use_a_disk(storage, tmp_path):
    place = {"storage": storage, "directory": tmp_path if storage == "disk" else None, "seed": 0}
    envs, samples = AtariVectorEnv("breakout", 1, autoreset_mode="SameStep"), []
    for compress in (False, True):
        spaces = envs.single_observation_space, envs.single_action_space
        rb = ReplayBuffer(10_000, *spaces, "cpu", compress=compress, **place)
        envs.action_space.seed(0)
        run_script(envs, rb, 100)
        samples.append(rb.sample(50))
    torch.testing.assert_close(*samples, rtol=0, atol=0)
    rainbow = PrioritizedReplayBuffer(10_000, (4, 84, 84), "cpu", 3, 0.9, compress=True, **place)
    for arena in (rb.arena, rainbow.arena):
        assert (arena.storage, arena.nbytes < 7056 * 1000) == (storage, True)


def test_a_time_limit_that_is_never_passed_is_seen_all_the_same():
    envs = gym.make_vec(
        "Pendulum-v1", 2, "sync", {"autoreset_mode": "SameStep"}, max_episode_steps=10
    )
    rb = ReplayBuffer(100, envs.single_observation_space, envs.single_action_space, "cpu", n_envs=2)
    run_script(envs, rb, 25)
    data = rb.sample(500)
    assert (rb.size(), rb.arena.stats()["breaks"], data.dones.sum()) == (25, 4, 0)
    assert (data.next_observations - data.observations)[
        :, :2
    ].abs().max() < 0.41  # 8 rad/s for 0.05 s


def test_four_channels_that_are_no_frames():
    rb = ReplayBuffer(
        10, spaces.Box(0, 255, (4, 2, 2), np.uint8), spaces.Discrete(2), frame_stack=1
    )
    obs = np.arange(32, dtype=np.uint8).reshape(2, 1, 4, 2, 2)
    rb.add(obs[0], obs[1], np.array([1]), np.array([0.0]), np.array([False]), {})
    assert rb.sample(1).next_observations.tolist() == obs[1].tolist()


def test_next_step_autoreset_is_warned_of():
    envs = gym.make_vec("CartPole-v1", 1, "sync")
    rb = ReplayBuffer(500, envs.single_observation_space, envs.single_action_space)
    with pytest.warns(RuntimeWarning, match="SameStep"):
        run_script(envs, rb, 200)


def frames(first):
    """[1, 4, 2, 2]: four frames whose pixels count up from `first`."""
    return np.arange(first, first + 4, dtype=np.uint8).repeat(4).reshape(1, 4, 2, 2)


def rainbow_buffer(device="cpu", gamma=0.5):
    """Three episodes: one terminates, one meets a time limit, and one is open. Actions count up."""
    rb = PrioritizedReplayBuffer(50, (4, 2, 2), device, 3, gamma, 1, 1, 0, seed=0)
    for action, first in enumerate([0, 1, 2, 3, 10, 11, 12, 13, 20]):
        done = np.array([first == 3])
        rb.add(frames(first), np.array([action]), np.array([8.0]), frames(first + 1), done)
    return rb


def by_action(data, column):
    found = dict(zip(data.actions[:, 0].tolist(), column.tolist(), strict=True))
    return [found[action] for action in sorted(found)]


def test_the_rainbow_scripts_target_is_right_at_every_kind_of_end(device):
    rb = rainbow_buffer(device)
    data = rb.sample(300)
    assert (rb.size, rb.arena.fields["obs"].stack) == (9, 4)
    assert {x.shape for x in (data.actions, data.rewards, data.dones, data.weights)} == {(300, 1)}
    assert by_action(data, data.rewards[:, 0]) == [14, 14, 12, 8, 14, 14, 12, 8, 8]
    assert by_action(data, data.next_observations[:, 0, 0, 0]) == [3, 4, 4, 4, 13, 14, 14, 14, 21]
    discount = 0.5**3 * (1 - data.dones.float())
    assert by_action(data, discount[:, 0]) == [1 / 8, 0, 0, 0, 1 / 8, 1 / 8, 1 / 4, 1 / 2, 1 / 2]


def test_a_gamma_of_zero_gives_rainbow_no_nan():
    assert (0.0**3 * (1 - rainbow_buffer(gamma=0).sample(100).dones) == 0).all()


def test_rainbows_weights_follow_its_losses_and_its_beta(device):
    rb = rainbow_buffer(device)
    data = rb.sample(300)
    losses = np.array([0, 1, 2, 4, 4, 4, 4, 4, 4], np.float32)
    rb.update_priorities(data.indices, losses[data.actions[:, 0].cpu()])
    rb.beta = 2
    data = pickle.loads(pickle.dumps(rb)).sample(300)
    assert by_action(data, data.weights[:, 0]) == [1, 1 / 4, *[1 / 16] * 6]
    with pytest.raises(AttributeError, match="alpha"):
        rb.alpha = 0.5


def test_rainbow_refuses_the_step_that_only_resets():
    rb = PrioritizedReplayBuffer(50, (4, 2, 2), "cpu", 3, 0.5)
    rb.add(frames(0), [0], [0.0], frames(1), [True])
    with pytest.raises(ValueError, match="autoreset"):
        rb.add(frames(1), [0], [0.0], frames(10), [False])
