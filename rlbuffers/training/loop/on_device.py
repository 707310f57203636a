"""`OnDevice`: the collector for environments that give tensors. It waits only in `flush`."""

import functools
from typing import Any

import torch
from gymnasium.vector import VectorEnv

from rlbuffers.envs.tensor_rollout import RandomActions, TensorRollout
from rlbuffers.ops.torch_internals import pytree
from rlbuffers.training.loop.collector import Progress, Stretch
from rlbuffers.training.loop.stepper import Stepper


class OnDevice(Stepper):
    _on_device = True
    suspicion = None  # the buffer counts the steps that are not finite

    def _open(self, envs: VectorEnv, capture: bool) -> None:
        buffer, clip = self._buffer, self._config.env.clip_rewards
        self._rollout = TensorRollout(
            envs, buffer, buffer.device, clip_rewards=clip, capture=capture
        )
        self._random_actions = RandomActions(envs.single_action_space, envs.num_envs, buffer.device)

    def start(self, seed: int, env_steps: int) -> None:
        self._rollout.reset(seed)
        self._buffer.end_episodes()

    def step(self, progress: Progress, stretch: Stretch) -> None:
        """The simulator gets its actions before the updates are queued, so that one with a stream
        of its own works beside them."""
        rollout, actor, steps = self._rollout, self._actor, progress.env_steps
        self._request(rollout.obs, rollout.is_first, steps, stretch)
        action = self._random_actions() if steps < self._config.random_steps else actor.wait()
        self._in_envs(stretch, steps, rollout.send, action)
        self._learn(progress, stretch, self._env_steps_per_step)
        result = self._in_envs(stretch, steps, rollout.receive)
        with self._adding(steps, stretch):
            rollout.store(result, **self._actor.extras)
        progress.env_steps += self._env_steps_per_step
        self._last_step = progress.env_steps
        self._lap(stretch, "add")

    def flush(self, stretch: Stretch) -> None:
        if charts := self._rollout.take_charts():
            stretch.episodes[self._last_step] = charts
        self._lap(stretch, "wait")

    def _observe(self, obs: Any) -> None:
        """The finite numbers of a robot that has exploded are no better than its NaNs."""
        leaves = pytree.tree_leaves(obs)
        finite = (leaf.isfinite().reshape(len(leaf), -1).all(1) for leaf in leaves)
        whole = functools.reduce(torch.logical_and, finite)

        def hidden(leaf: torch.Tensor) -> torch.Tensor:
            rows = whole.view(-1, *[1] * (leaf.dim() - 1))
            return leaf.where(rows, torch.nan) if leaf.is_floating_point() else leaf

        super()._observe(pytree.tree_map(hidden, obs))
