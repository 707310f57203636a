"""Hindsight in the trainer: the task's own functions, or others that real steps bear out."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from rlbuffers.training import run as run_module
from rlbuffers.training.errors import UsageError

HERE = __name__
HINDSIGHT = ["buffer/relabel=hindsight", "buffer.n_step=1", "eval.every=null"]


class Line(gym.Env):
    """Rewards of -1 and 0, as Gymnasium-Robotics has. It ends at the goal."""

    observation_space = spaces.Dict(
        dict.fromkeys(["achieved_goal", "desired_goal"], spaces.Box(-99, 99, (1,)))
    )
    action_space = spaces.Discrete(2)

    def __init__(self, cost=1):
        self.cost = cost

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal = np.zeros(1, "f"), np.array([self.np_random.choice([-3, 3])], "f")
        return self.obs(), {}

    def step(self, action):
        self.place = self.place + np.float32(2 * action - 1)
        reached = bool(self.place == self.goal)
        return self.obs(), 0 if reached else -self.cost, reached, False, {"is_success": reached}

    def obs(self):
        return {"achieved_goal": self.place, "desired_goal": self.goal}


class GoalLine(Line):
    def compute_reward(self, achieved, desired, info):
        return -self.cost * (achieved != desired).any(-1)

    def compute_terminated(self, achieved, desired, info):
        return bool(np.linalg.norm(achieved - desired) == 0)  # one answer, whatever it is given


gym.register("Line-v0", Line, max_episode_steps=10)
gym.register("GoalLine-v0", GoalLine, max_episode_steps=10)


def minus_one_if_missed(achieved, desired):
    return -(achieved != desired).any(1).float()


@pytest.fixture
def drawn(run, monkeypatch, device):
    """Trains, and draws from the run's own buffer. Also says which draws reach their goal."""

    def draw(*overrides):
        batches, build = [], run_module.build_buffer

        def building(*arguments):
            buffer = build(*arguments)
            close = buffer.close
            monkeypatch.setattr(
                type(buffer), "close", lambda _: (batches.append(buffer.sample(1000)), close())
            )
            return buffer

        monkeypatch.setattr(run_module, "build_buffer", building)
        run(*HINDSIGHT, f"trainer.accelerator={device.type}", *overrides)
        obs = batches[0].next_obs
        return batches[0], (obs["achieved_goal"] - obs["desired_goal"]).norm(dim=1)

    return draw


@pytest.mark.filterwarnings("error:.*eager")
@pytest.mark.parametrize("more", ["env.vectorization=async", "env.clip_rewards=true"])
def test_the_task_gives_rewards_and_ends(drawn, more):
    batch, distance = drawn(f"env.id={HERE}:GoalLine-v0", "+env.kwargs.cost=2", more)
    assert 100 < (distance == 0).sum() < 900
    assert torch.equal(batch.reward, (distance > 0) * (-1.0 if "clip" in more else -2.0))
    assert torch.equal(batch.terminated, distance == 0)


def test_a_reward_function_alone_ends_reached_goals_and_no_missed_one(drawn):
    path = f"buffer.relabel.reward_fn.path={HERE}.minus_one_if_missed"
    batch, distance = drawn(f"env.id={HERE}:Line-v0", path)
    assert torch.equal(batch.reward, -(distance > 0).float())
    assert torch.equal(batch.terminated, distance == 0)  # as the real steps do


def test_a_task_that_does_not_show_whether_goals_end_it_must_be_told_of(run, drawn):
    far = [f"env.id={HERE}:Line-v0", "+env.kwargs.max_episode_steps=2"]
    far += [f"buffer.relabel.reward_fn.path={HERE}.minus_one_if_missed"]
    with pytest.raises(UsageError, match="random steps reached no goal"):
        run(*HINDSIGHT, *far)
    batch, distance = drawn(*far, "buffer.relabel.terminated_fn=reached")
    assert batch.terminated.any()
    assert torch.equal(batch.terminated, distance == 0)


def test_the_result_has_the_rate_of_success(run):
    result = run(
        *HINDSIGHT, f"env.id={HERE}:GoalLine-v0", "eval.final_episodes=40", "eval.epsilon=1"
    )
    assert 0 < result["eval_success"] < 1
    assert result["eval_success"] == np.mean(np.array(result["eval_returns"]) > -10)


@pytest.mark.filterwarnings("ignore:An evaluation episode was cut off")
def test_an_episode_that_is_cut_off_tells_its_success(run):
    result = run(*HINDSIGHT, f"env.id={HERE}:GoalLine-v0", "eval.max_episode_steps=1")
    assert result["eval_success"] == np.mean(np.array(result["eval_returns"]) == 0)


def test_fetch_gets_its_own_rewards(drawn):
    pytest.importorskip("gymnasium_robotics")
    batch, distance = drawn("agent=sac", "env.id=FetchReach-v4")
    assert torch.equal(batch.reward, -(distance > 0.05).float())
    assert not batch.terminated.any()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([f"env.id={HERE}:Line-v0"], "has no compute_reward"),
        (["env.id=CartPole-v1"], "needs obs to be a dict"),
        (
            ["buffer.relabel.reward_fn.path=rlbuffers.training.tasks.goal_reached"],
            r"goal_reached contradicts \d+ of 500 real steps .* gives 0.0 where the step had -1.0",
        ),
        ([f"buffer.relabel.terminated_fn={HERE}.minus_one_if_missed"], "True where the step had F"),
        (["env.action_repeat=2"], "path=env contradicts"),
        (["buffer.relabel.reward_fn.path=torch.add"], "must return a tensor of shape"),
    ],
)
def test_a_function_that_real_steps_contradict_is_refused(run, overrides, message):
    with pytest.raises(UsageError, match=message):
        run(*HINDSIGHT, f"env.id={HERE}:GoalLine-v0", *overrides)
