"""What the DQN agents share: discrete actions, epsilon-greedy exploration and a target network."""

import math
from typing import Literal

import torch
from gymnasium import spaces
from torch import Tensor, nn

from rlbuffers.agents.agent import Agent
from rlbuffers.agents.learning import Every, adam, gradient_step, make_target, polyak_update
from rlbuffers.checks import real_number, whole_number
from rlbuffers.ops import safe_gather

_MIN_LR_FRACTION = 0.02


class QLearner(Agent):
    """Epsilon falls linearly from `epsilon_start` to `epsilon_end` over `epsilon_steps`
    environment steps. With `decay_steps`, so does the learning rate, to a fiftieth. The target
    network is copied every `target_period` updates.

    epsilon_decay: with "exponential", what is left of the fall shrinks by e every `epsilon_steps`.
    epsilon_until: the step from which epsilon is 0, for an agent that also explores by noise.
    """

    # The defaults for pickles that lack them.
    epsilon_decay = "linear"
    epsilon_until: int | None = None

    epsilon: Tensor
    # The decayed learning rate. In an optimiser's saved state, a tensor marks a rate as ours to
    # undo, where a float may be that of a user's scheduler.
    rate: Tensor

    def __init__(
        self,
        action_space: spaces.Space,
        *,
        double: bool = True,
        learning_rate: float = 3e-4,
        decay_steps: int | None = None,
        adam_eps: float = 1e-8,
        max_grad_norm: float | None = None,
        target_period: int = 500,
        epsilon_start: float = 1.0,
        epsilon_end: float = 0.01,
        epsilon_steps: int = 100_000,
        epsilon_decay: Literal["linear", "exponential"] = "linear",
        epsilon_until: int | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(action_space, spaces.Discrete):
            raise ValueError(
                f"{type(self).__name__} needs a Discrete action space, but this one is "
                f"{action_space}. For a Box, use agent=sac, or from pixels agent=drqv2."
            )
        self.actions = int(action_space.n)
        self.first_action = int(action_space.start)
        self.double_q = double
        self._adam_eps = real_number(adam_eps, "adam_eps", 0)
        self.learning_rate = real_number(learning_rate, "learning_rate", 0)
        self.decay_steps = decay_steps and whole_number(decay_steps, "decay_steps", 1)
        self.register_buffer("rate", torch.tensor(self.learning_rate), persistent=False)
        self.max_grad_norm = real_number(max_grad_norm or 0, "max_grad_norm", 0) or None
        self.target_due = Every(whole_number(target_period, "target_period", 1))
        self.epsilon_start = real_number(epsilon_start, "epsilon_start", 0, 1)
        self.epsilon_end = real_number(epsilon_end, "epsilon_end", 0, 1)
        self.epsilon_steps = whole_number(epsilon_steps, "epsilon_steps", 0)
        if epsilon_decay not in ("linear", "exponential"):
            raise ValueError(
                f'epsilon_decay must be "linear" or "exponential", but is {epsilon_decay!r}.'
            )
        self.epsilon_decay = epsilon_decay
        if epsilon_until is not None:
            self.epsilon_until = whole_number(epsilon_until, "epsilon_until", 0)
        self.register_buffer("epsilon", torch.tensor(self.epsilon_start))

    def on_step(self, env_steps: int) -> None:
        self.epsilon.fill_(self._epsilon_at(env_steps))
        group = self.optimizer.param_groups[0]
        if self.decay_steps:
            fraction = max(1 - env_steps / self.decay_steps, _MIN_LR_FRACTION)
            self.rate.fill_(self.learning_rate * fraction)
            group["lr"] = self.rate
        elif isinstance(group["lr"], Tensor):  # resumed from a run that had a decay
            group["lr"] = self.learning_rate

    def _epsilon_at(self, env_steps: int) -> float:
        if self.epsilon_until is not None and env_steps >= self.epsilon_until:
            return 0.0
        elapsed = env_steps / self.epsilon_steps if self.epsilon_steps else math.inf
        progress = min(elapsed, 1) if self.epsilon_decay == "linear" else 1 - math.exp(-elapsed)
        return self.epsilon_start + progress * (self.epsilon_end - self.epsilon_start)

    def _set_network(self, online: nn.Module) -> None:
        self.online = online
        self.target = make_target(online)
        self.optimizer = adam(online.parameters(), self.learning_rate, self._adam_eps)

    def _epsilon_greedy(self, q: Tensor, explore: bool) -> Tensor:
        """Actions [N] for the values [N, actions]."""
        action = q.argmax(-1)
        if explore:
            is_random = torch.rand_like(q[:, 0]) < self.epsilon
            action = torch.where(is_random, torch.randint_like(action, self.actions), action)
        return action + self.first_action if self.first_action else action

    def _gather_taken(self, values: Tensor, action: Tensor) -> Tensor:
        """The entries of `values`, [..., actions, atoms], for the environment's actions."""
        index = action.long()
        index = index - self.first_action if self.first_action else index
        return safe_gather(values, -2, _for_atoms(index, values), name="action").squeeze(-2)

    def _optimize(self, loss: Tensor) -> None:
        gradient_step(self.optimizer, loss, self.max_grad_norm)
        polyak_update(self.target, self.online, tau=self.target_due())


def gather_best(values: Tensor, q: Tensor) -> Tensor:
    """The entries [..., atoms] of `values` [..., actions, atoms] at the highest `q` [..., actions].

    Such an index is always in range, so it needs no check.
    """
    return values.gather(-2, _for_atoms(q.argmax(-1), values)).squeeze(-2)


def _for_atoms(index: Tensor, values: Tensor) -> Tensor:
    return index[..., None, None].expand(*index.shape, 1, values.shape[-1])
