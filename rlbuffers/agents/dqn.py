"""DQN, with the parts of Rainbow as options. n-step returns and priorities are the buffer's."""

from functools import partial
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from rlbuffers.agents.encoder import Encoder, Network
from rlbuffers.agents.layers import QHead, acting, make_noisy
from rlbuffers.agents.losses import (
    atoms_between,
    categorical_loss,
    categorical_target,
    expected_values,
    huber,
)
from rlbuffers.agents.q_learning import QLearner, gather_actions
from rlbuffers.checks import whole_number
from rlbuffers.graphs.branches import run_in_parallel
from rlbuffers.replay.batch import Batch


class DQN(QLearner):
    """Deep Q-learning (Mnih et al. 2015).

    atoms: above 1, learns a distribution of returns over so many values from `v_min` to `v_max`.
    noisy: gives the linear layers learned noise, which explores.
    Other options are those of `QLearner`.
    """

    capturable = True
    steady = True
    support: Tensor

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *,
        network: Network = Encoder,
        dueling: bool = True,
        noisy: bool = False,
        atoms: int = 1,
        v_min: float = -10.0,
        v_max: float = 10.0,
        **options: Any,
    ) -> None:
        super().__init__(action_space, **options)
        self.atoms, self.noisy = whole_number(atoms, "atoms", 1), noisy
        self.register_buffer("support", atoms_between(v_min, v_max, self.atoms), persistent=False)
        encoder = network(observation_space)
        head = QHead(encoder.out_features, self.actions, self.atoms, dueling)
        online = nn.Sequential(encoder, head)
        if noisy:
            make_noisy(online)
        self._set_network(online)

    def act(self, obs: Any, state: Any, is_first: Tensor, explore: bool) -> tuple[Tensor, None]:
        with acting(self.online, explore):
            q = self._q_values(self.online(obs))
        return self._epsilon_greedy(q, explore), None

    def update(self, batch: Batch) -> dict[str, Tensor]:
        next_networks = (self.target, self.online) if self.double_q else (self.target,)
        *next_values, values = run_in_parallel(
            *(partial(_without_grad, network, batch.next_obs) for network in next_networks),
            partial(self.online, batch.obs),
            shared=self.online,
        )
        # The last of those networks selects the next action, and the target network evaluates it.
        next_action = self._q_values(next_values[-1]).argmax(-1)
        next_value = gather_actions(next_values[0], next_action)
        value = self._gather_taken(values, batch.action)
        if self.atoms == 1:
            td_error = batch.reward + batch.discount * next_value[:, 0] - value[:, 0]
            losses = huber(td_error, self.huber_threshold)
        else:
            next_probabilities = next_value.softmax(-1)
            target = categorical_target(
                batch.reward, batch.discount, next_probabilities, self.support
            )
            losses, td_error = categorical_loss(value, target)
        loss = (batch.weight * losses).mean()
        self._optimize(loss)
        q = self._q_values(value.detach()).mean()
        return {"td_loss": loss.detach(), "q_values": q, "td_error": td_error.detach()}

    def _q_values(self, values: Tensor) -> Tensor:
        return expected_values(values, self.support)


@torch.no_grad()
def _without_grad(network: nn.Module, obs: Any) -> Tensor:
    return network(obs)
