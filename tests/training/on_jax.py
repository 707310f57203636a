"""Checks `JaxEnvs` on a toy task, and then runs a script: python -m tests.training.on_jax SCRIPT

Both share one process, since JAX is slow to start, and its threads make later forks unsafe.
"""

import runpy
import sys
from typing import Any, NamedTuple
from unittest import mock

import jax
import torch

from rlbuffers.envs import jax_envs
from rlbuffers.training.evaluation import Evaluator


class State(NamedTuple):
    obs: Any
    reward: Any
    done: Any
    info: dict


class Climb:
    """The observation starts below 1, and rises by 1 at each step."""

    action_size = 1

    def __init__(self):
        self.precisions = set()

    def reset(self, key):
        self.precisions.add(jax.config.jax_default_matmul_precision)
        return State(jax.random.uniform(key, (1,)), *jax.numpy.zeros(2), {})

    def step(self, state, action):
        self.precisions.add(jax.config.jax_default_matmul_precision)
        return state._replace(obs=state.obs + 1)


def check_that_the_caller_owns_each_observation():
    envs = jax_envs.JaxEnvs(Climb(), 2, episode_length=3)
    obs, _ = envs.reset(seed=0)
    first = obs.clone()
    for height in (1, 2, 0, 1, 2, 0):
        next_obs = envs.step(torch.zeros_like(obs))[0]
        torch.testing.assert_close(next_obs, first + height)
        obs.copy_(next_obs)
        next_obs.fill_(9)


def check_that_playground_alone_multiplies_in_full_precision():
    task, package = Climb(), mock.Mock()
    package.registry.load.return_value = task
    package.registry.get_default_config.return_value = mock.Mock(episode_length=3, action_repeat=1)
    with mock.patch.dict(sys.modules, mujoco_playground=package):
        jax_envs.playground("Climb", 2)
    assert task.precisions == {"highest"}
    assert jax.config.jax_default_matmul_precision is None


def counting_starts(returns):
    """Wraps `Evaluator.returns`. It prints how many first observations there were."""

    def counted(self, episodes, seed, on_step=None):
        starts = set()

        def note(rollout):
            on_step(rollout)
            starts.update(map(bytes, rollout.obs[rollout.is_first]))

        found = returns(self, episodes, seed, note)
        print(f"The last evaluation had {len(starts)} different starts.")
        return found

    return counted


if __name__ == "__main__":
    check_that_the_caller_owns_each_observation()
    check_that_playground_alone_multiplies_in_full_precision()
    Evaluator.returns = counting_starts(Evaluator.returns)
    sys.argv = sys.argv[1:]
    runpy.run_path(sys.argv[0], run_name="__main__")
