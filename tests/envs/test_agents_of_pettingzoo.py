"""`for_env` and `add` with PettingZoo's parallel environments."""

import copy

import numpy as np
import pytest
from gymnasium import spaces

from rlbuffers import Field, ReplayBuffer

pettingzoo = pytest.importorskip("pettingzoo")


class Countdown(pettingzoo.ParallelEnv):
    """Each agent terminates after its number of steps, or all are truncated at `limit`."""

    def __init__(self, limit=9, **lives):
        self.metadata, self.render_mode = {}, None
        self.lives, self.limit, self.possible_agents = lives, limit, list(lives)
        self.observation_spaces = {agent: spaces.Box(0, 9, (1,)) for agent in lives}
        self.action_spaces = {agent: spaces.Discrete(3) for agent in lives}

    def observation_space(self, agent):
        return self.observation_spaces[agent]

    def action_space(self, agent):
        return self.action_spaces[agent]

    def reset(self, seed=None, options=None):
        self.agents, self.time = list(self.lives), 0
        return self._to_all(np.zeros(1, np.float32)), self._to_all({})

    def step(self, actions):
        self.time += 1
        obs, rewards = self._to_all(np.full(1, self.time, np.float32)), self._to_all(self.time)
        over = {agent: self.time == self.lives[agent] for agent in self.agents}
        result = obs, rewards, over, self._to_all(self.time == self.limit), self._to_all({})
        self.agents = [a for a in self.agents if not over[a] and self.time < self.limit]
        return result

    def _to_all(self, value):
        return dict.fromkeys(self.agents, value)


def play(env, buffer, seed=0, with_acted=False):
    obs, _ = env.reset(seed=seed)
    steps = []
    while env.agents:
        actions = {agent: env.action_space(agent).sample() for agent in env.agents}
        next_obs, rewards, terminations, truncations, _ = env.step(actions)
        extras = {"acted": dict.fromkeys(actions, True)} if with_acted else {}
        buffer.add(obs, actions, rewards, next_obs, terminations, truncations, **extras)
        steps.append(copy.deepcopy((obs, actions, rewards, next_obs, terminations)))
        obs = next_obs
    return steps


def test_the_test_environment_keeps_to_pettingzoos_interface():
    from pettingzoo.test import parallel_api_test

    env = Countdown(a=1, b=3)
    parallel_api_test(env)
    assert ReplayBuffer.for_env(env, 10).agents == ("a", "b")


@pytest.mark.parametrize("limit", [9, 2])
def test_agents_end_one_by_one(limit):
    env, extras = Countdown(limit, a=1, b=3), {"acted": Field((2,), "bool")}
    buffer = ReplayBuffer.for_env(env, 20, n_step=2, gamma=0.5, extras=extras, device="cpu")
    play(env, buffer, with_acted=True)
    buffer = copy.deepcopy(buffer)
    play(env, buffer, with_acted=True)
    assert (buffer.stats()["episodes"], buffer.stats()["breaks"]) == (2, 0)
    found = buffer.get(buffer.keys()[:2])
    assert found.acted.tolist() == [[True, True], [False, True]]
    assert found.reward.tolist() == [[1, 2], [0, 3.5 if limit == 9 else 2]]
    assert found.discount.tolist() == [[0, 0.25], [0, 0 if limit == 9 else 0.5]]
    assert (found.terminated[1], found.truncated[1]) == (limit == 9, limit == 2)


def test_rock_paper_scissors_is_stored_as_it_was_played():
    from pettingzoo.classic.rps.rps import parallel_env

    env = parallel_env(max_cycles=7)
    buffer = ReplayBuffer.for_env(env, 100, gamma=0.5, device="cpu")
    steps = play(env, buffer) + play(env, buffer, seed=1)
    found = buffer.get(buffer.keys())
    for number, name in enumerate(("obs", "action", "reward", "next_obs")):
        assert found[name].tolist() == [[s[number][a] for a in buffer.agents] for s in steps]
    assert found.truncated.tolist() == ([False] * 6 + [True]) * 2
    assert found.discount.tolist() == [[0.5, 0.5]] * 14


def test_arrays_with_an_axis_for_the_agents_are_taken_too():
    buffer = ReplayBuffer.for_env(Countdown(a=1, b=3), 10, gamma=0.5)
    buffer.add([[0], [0]], [1, 2], [3, 4], [[1], [1]], False, False, discount=[0, 1])
    assert buffer.sample(1).discount.tolist() == [[0, 0.5]]


def test_options_are_for_one_agents_spaces():
    env = Countdown(a=1, b=3, c=2)
    env.observation_spaces = dict.fromkeys("abc", spaces.Box(0, 9, (4, 5)))
    buffer = ReplayBuffer.for_env(env, 10, frame_stack=4, store={"obs": "float16"})
    assert buffer.fields["obs"] == Field((3, 4, 5), "float32", "float16", stack=4, stack_axis=1)


def test_what_cannot_be_stored_is_refused():
    env = Countdown(a=1, b=3)
    buffer, both = ReplayBuffer.for_env(env, 10), {"a": 0, "b": 0}
    obs = {"a": [0], "b": [0]}
    for step, message in [
        ((obs, {"c": 0}, both, obs, both, both), "'c'"),
        (({"a": [0]}, both, both, obs, both, both), "obs lacks the agent 'b'"),
        ((obs, both, {"a": 0}, obs, both, both), "reward lacks the agent 'b'"),
        (({},) * 6, "action is empty"),
        ((obs, both, both, obs, False, both), "terminated must be a dict"),
        ((both, both, both, obs, both, both), r"obs\['a'\] has shape \(\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            buffer.add(*step)
    assert len(buffer) == 0
    buffer.add(obs, both, both, obs, both, both, discount={"a": 0})
    assert buffer.sample(1).discount.tolist() == [[0, pytest.approx(0.99)]]
    with pytest.raises(ValueError, match="agents differ"):
        ReplayBuffer.for_env(Countdown(b=1, a=3), 10).add_from(buffer)
    with pytest.raises(ValueError, match="take turns"):
        ReplayBuffer.for_env(pettingzoo.utils.parallel_to_aec(env), 10)
    env.action_spaces["b"] = spaces.MultiBinary(2)
    with pytest.raises(ValueError, match=r"equal spaces, but action is .* for 'b'"):
        ReplayBuffer.for_env(env, 10)


def add_by_agent(buffer, obs, next_obs, terminated=(), truncated=()):
    """The agents in both observations act. Each reward is 1."""
    flags = ({agent: agent in ended for agent in next_obs} for ended in (terminated, truncated))
    actions = dict.fromkeys(obs.keys() & next_obs.keys(), 0)
    buffer.add(obs, actions, dict.fromkeys(next_obs, 1), next_obs, *flags)


def test_an_agent_that_is_truncated_alone_bootstraps():
    buffer = ReplayBuffer.for_env(Countdown(a=9, b=9), 20, n_step=3, gamma=0.5, device="cpu")
    add_by_agent(buffer, {"a": [0], "b": [0]}, {"a": [1], "b": [1]})
    add_by_agent(buffer, {"a": [1], "b": [1]}, {"a": [2], "b": [2]}, truncated="a")
    add_by_agent(buffer, {"a": [2], "b": [2]}, {"b": [3]})
    found = buffer.get(buffer.keys())
    assert found.reward.tolist() == [[1.5, 1.5], [1, 1], [0, 1]]
    assert found.discount.tolist() == [[0.25, 0.25], [0.5, 0.5], [0, 0.5]]
    assert found.next_obs[0].tolist() == [[2], [2]]


def test_an_agent_that_has_ended_may_be_left_out_of_obs():
    buffer = ReplayBuffer.for_env(Countdown(a=9, b=9), 20, n_step=2, gamma=0.5, device="cpu")
    add_by_agent(buffer, {"a": [0], "b": [0]}, {"a": [1], "b": [1]}, terminated="a")
    add_by_agent(buffer, {"b": [1]}, {"b": [2]})
    assert buffer.get(buffer.keys()).reward.tolist() == [[1, 1.5], [0, 1]]


def test_agents_with_stacked_frames_may_leave_and_join():
    env = Countdown(a=9, b=9)
    env.observation_spaces = dict.fromkeys("ab", spaces.Box(0, 9, (2,)))
    buffer = ReplayBuffer.for_env(env, 20, frame_stack=2, device="cpu")
    add_by_agent(buffer, {"a": [1, 2], "b": [1, 2]}, {"a": [2, 3], "b": [2, 3]}, terminated="a")
    add_by_agent(buffer, {"a": [2, 3], "b": [2, 3]}, {"b": [3, 4]})
    add_by_agent(buffer, {"b": [3, 4]}, {"b": [4, 5]})
    assert buffer.stats()["breaks"] == 0
    add_by_agent(buffer, {"b": [4, 5]}, {"a": [7, 7], "b": [5, 6]})
    next_obs = buffer.get(buffer.keys()).next_obs
    assert next_obs[:, 0].tolist() == [[2, 3], [3, 0], [0, 0], [7, 7]]
    assert next_obs[:, 1].tolist() == [[2, 3], [3, 4], [4, 5], [5, 6]]
