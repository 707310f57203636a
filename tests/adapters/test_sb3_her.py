"""`HerReplayBuffer` in our classes, beside SB3's own."""

import copy

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from stable_baselines3.her import GoalSelectionStrategy

from rlbuffers import Prioritized
from rlbuffers.adapters import sb3 as ours
from rlbuffers.adapters.sb3 import ArenaHerReplayBuffer
from tests.adapters.test_sb3_algorithms import is_captured, make

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

GOAL = spaces.Box(-99, 99, (2,), np.float64)
SPACE = spaces.Dict(observation=GOAL, achieved_goal=GOAL, desired_goal=GOAL)


class Walk(gym.Env):
    """Three steps to an episode. Every other one terminates, and the rest run out of time."""

    observation_space = SPACE

    def __init__(self, action_space, number):
        self.action_space, self.episode = action_space, 20 * number

    def reset(self, *, seed=None, options=None):
        self.episode, self.time = self.episode + 1, 0
        return self.obs(), {}

    def obs(self):
        place = np.array([self.episode, self.time], float)
        return {"observation": place / 9, "achieved_goal": place, "desired_goal": -np.ones(2)}

    def step(self, action):
        self.time += 1
        ends, odd = self.time == 3, self.episode % 2 == 1
        return self.obs(), -7.0, ends and odd, ends and not odd, {"bonus": self.time / 8}

    def compute_reward(self, achieved, desired, infos):
        bonus = np.array([info.get("bonus", 0) for info in infos])
        return bonus - np.abs(achieved - 2 * desired).sum(-1) / 50


def her(library, name="SAC", outer=lambda envs: envs, kind=Walk, buffer=(), **options):
    def wrap(envs):
        return outer(DummyVecEnv([lambda i=i: kind(envs.action_space, i) for i in range(3)]))

    options = {"replay_buffer_class": HerReplayBuffer} | options
    return make(library, name, SPACE, wrap, replay_buffer_kwargs=dict(buffer), **options)


def shares(model):
    """Each distinct transition of a large batch, in order, and its share of the batch."""
    drawn = model.replay_buffer.sample(30_000, model.get_vec_normalize_env())
    nests = drawn.observations, drawn.next_observations
    columns = [nest[key] for nest in nests for key in SPACE]
    columns += [drawn.actions, drawn.dones, drawn.rewards]
    assert {column.device.type for column in columns} == {model.device.type}
    rows, counts = torch.cat(columns, 1).float().cpu().unique(dim=0, return_counts=True)
    return rows, counts / 30_000, [column.dtype for column in columns]


@pytest.mark.parametrize(
    ("strategy", "outer", "more"),
    [
        ("future", VecNormalize, {"copy_info_dict": True}),
        ("Final", lambda envs: VecFrameStack(envs, 2), {"n_sampled_goal": 1}),
        (GoalSelectionStrategy.EPISODE, VecNormalize, {"handle_timeout_termination": False}),
        ("future", lambda envs: envs, {"n_sampled_goal": 0}),
    ],
)
def test_it_draws_the_transitions_of_sb3s_buffer_as_often(device, strategy, outer, more):
    options = {"buffer": more | {"goal_selection_strategy": strategy}, "learning_starts": 99}
    mine, theirs = (
        shares(her(library, outer=outer, device=device, **options).learn(18))
        for library in (ours, sb3)
    )
    torch.testing.assert_close(mine[0], theirs[0])
    torch.testing.assert_close(mine[1], theirs[1], rtol=0, atol=0.008)
    assert mine[2] == theirs[2]


@pytest.mark.parametrize("name", ["SAC", "TD3", "DQN", "TQC", "QRDQN"])
def test_the_update_is_captured_and_gives_the_originals_weights(device, name):
    options = {"outer": VecNormalize, "buffer": {"seed": 0}, "device": device}
    mine = her(ours, name, **options).learn(90)
    theirs = her(sb3, name, replay_buffer_class=ArenaHerReplayBuffer, **options).learn(90)
    assert is_captured(mine)
    weights = mine.policy.state_dict(), theirs.policy.state_dict()
    torch.testing.assert_close(*weights, rtol=1e-3, atol=1e-4)


def test_a_fixed_number_get_new_goals_and_priorities_do_not_decide_which(device):
    model = her(ours, buffer={"sampler": Prioritized()}, device=device).learn(45)
    buffer, arena = model.replay_buffer, model.replay_buffer.arena
    assert len(arena.priorities(arena.keys()).unique()) > 10
    for ratio, count in ((buffer.her_ratio, 8), (0.35, 3)):
        buffer.her_ratio = ratio
        relabelled = torch.stack([arena.sample(10).reward != -7 for _ in range(60)])
        assert relabelled.sum(1).unique().tolist() == [count]
        assert relabelled.any(0).all() and not relabelled.all(0).any()


def test_the_buffers_seed_decides_which_steps_get_new_goals():
    models = [her(ours, buffer={"seed": 1}, learning_starts=99).learn(18) for _ in range(2)]
    assert torch.equal(*(model.replay_buffer.sample(64).rewards for model in models))


def test_infos_stay_with_their_steps_when_the_rings_wrap():
    options = {"buffer": {"copy_info_dict": True}, "buffer_size": 33, "learning_starts": 999}
    buffer = her(ours, **options).learn(150).replay_buffer
    buffer.her_ratio = 1
    batch = buffer.arena.sample(200)
    achieved, desired = batch.next_obs["achieved_goal"], batch.next_obs["desired_goal"]
    expected = achieved[:, 1] / 8 - (achieved - 2 * desired).abs().sum(1) / 50
    torch.testing.assert_close(batch.reward, expected.float())


def test_no_step_gets_anothers_info_once_copying_is_switched_off():
    options = {"buffer": {"copy_info_dict": True}, "buffer_size": 33, "learning_starts": 999}
    model = her(ours, **options).learn(30)
    model.replay_buffer.copy_info_dict, model.replay_buffer.her_ratio = False, 1
    batch = model.learn(30).replay_buffer.arena.sample(50)
    achieved, desired = batch.next_obs["achieved_goal"], batch.next_obs["desired_goal"]
    torch.testing.assert_close(batch.reward, -(achieved - 2 * desired).abs().sum(1).float() / 50)


def test_a_reset_between_trainings_ends_the_episodes():
    model = her(ours, learning_starts=999).learn(15).learn(18)
    model.replay_buffer.her_ratio = 1
    obs = model.replay_buffer.sample(500).observations
    assert torch.equal(obs["desired_goal"][:, 0], obs["achieved_goal"][:, 0])  # the episode


class Shifting(VecNormalize):
    def normalize_reward(self, reward):
        return reward + 5

    def _normalize_obs(self, obs, running):
        return obs + 0.25

    def _unnormalize_obs(self, obs, running):
        return obs - 0.25


def patched(envs):
    envs = VecNormalize(envs)
    envs.normalize_reward = lambda reward: reward + 5
    return envs


@pytest.mark.parametrize(
    ("rule", "options"),
    [(Shifting, {}), (patched, {}), (Shifting, {"replay_buffer_class": None})],
)
def test_a_normalisation_with_its_own_rule_that_comes_later_is_applied(device, rule, options):
    found = []
    for library in (ours, sb3):
        model = her(library, learning_starts=99, device=device, **options)
        model.set_env(rule(model.env))
        found.append(shares(model.learn(18))[::2])
    torch.testing.assert_close(found[0][0], found[1][0])
    assert found[0][1] == found[1][1]


def test_such_a_rule_gives_no_reward_for_steps_beyond_an_episode():
    model = her(ours, replay_buffer_class=None, n_steps=3, gamma=0.5, learning_starts=99).learn(18)
    rewards = model.replay_buffer.sample(200, Shifting(model.env)).rewards
    assert rewards.unique().tolist() == [-3.5, -3, -2]


def test_a_model_and_its_buffer_are_saved_and_go_on(tmp_path, device):
    options = {"n_sampled_goal": 1, "goal_selection_strategy": "final", "copy_info_dict": True}
    saved = her(ours, buffer=options | {"seed": 3}, device=device).learn(21)
    saved.save(tmp_path / "model")
    saved.save_replay_buffer(tmp_path / "buffer")
    plain = sb3.SAC.load(tmp_path / "model", saved.env)
    assert (type(plain.replay_buffer), plain.replay_buffer_kwargs) == (HerReplayBuffer, options)

    model = ours.SAC.load(tmp_path / "model", device=device)
    model.set_env(saved.env)
    assert (model.replay_buffer.env, model.replay_buffer.seed) == (saved.env, 3)
    with pytest.warns(UserWarning, match="last trajectory in the replay buffer will be truncated"):
        model.load_replay_buffer(tmp_path / "buffer")
    buffer = model.replay_buffer
    assert buffer.timeouts[6].all() and not saved.replay_buffer.timeouts[6].any()
    assert (buffer.her_ratio, buffer.goal_selection_strategy.name) == (0.5, "FINAL")
    assert is_captured(model.learn(45)) and len(buffer.arena) == 66
    with pytest.raises(RuntimeError, match="needs an environment"):
        copy.deepcopy(buffer).sample(8)
    buffer.reset()
    assert (model.learn(9).replay_buffer.sample(8).rewards != -7).sum() == 4


@pytest.mark.gpu
def test_a_model_from_the_cpu_goes_on_without_waiting_for_the_gpu(tmp_path):
    saved = her(ours, outer=VecNormalize, use_sde=True).learn(18)
    saved.save(tmp_path / "model")
    saved.save_replay_buffer(tmp_path / "buffer")
    model = ours.SAC.load(tmp_path / "model", saved.env, "cuda")
    model.load_replay_buffer(tmp_path / "buffer")
    before = model.learn(90).actor.log_std.detach().clone()
    model._captured_graphs.acts_next = True  # as within `learn`, which reads the losses later
    torch.cuda.set_sync_debug_mode("error")
    try:
        model.train(3, 8)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert is_captured(model) and model.replay_buffer.arena.device.type == "cpu"
    assert model.actor.log_std.is_cuda and not torch.equal(model.actor.log_std, before)


class OneReward(Walk):
    def compute_reward(self, achieved, desired, infos):
        return -np.linalg.norm(achieved - desired)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": OneReward}, r"for 6 goals it gave the shape \(\)"),
        ({"buffer": {"goal_selection_strategy": "next"}}, "strategy must be one of"),
        ({"buffer": {"n_sampled_goal": -1}}, "n_sampled_goal must be a number of 0 or more"),
        ({"buffer": {"n_sampled_goal": "4"}}, "n_sampled_goal must be a number"),
        ({"buffer": {"online_sampling": True}}, "cannot honour online_sampling"),
        ({"buffer": {"storage": "device"}}, 'cannot honour storage="device"'),
        ({"buffer": {"frame_stack": 2}}, "frame_stack cannot be honoured for the goals"),
        ({"buffer": {"n_steps": 2}}, "needs n_step=1"),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        her(ours, **options).learn(15)


class NarrowGoal(Walk):
    observation_space = spaces.Dict({**SPACE, "desired_goal": spaces.Box(-99, 99, (2,))})


class OwnHer(HerReplayBuffer):
    pass


@pytest.mark.filterwarnings("ignore:.*is ignored because")
@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"kind": NarrowGoal}, "of one shape and type"),
        ({"n_steps": 2}, "both n_steps and a HerReplayBuffer"),
        ({"replay_buffer_class": OwnHer}, "its buffer is a OwnHer"),
    ],
)
def test_what_cannot_be_sped_up_gives_sb3s_result_after_a_warning(options, reason):
    with pytest.warns(RuntimeWarning, match=reason):
        mine = her(ours, **options).learn(24).policy.state_dict()
    torch.testing.assert_close(mine, her(sb3, **options).learn(24).policy.state_dict())
