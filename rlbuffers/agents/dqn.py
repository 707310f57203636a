"""DQN, with the parts of Rainbow as options. n-step returns and priorities are the buffer's."""

from functools import partial
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from rlbuffers.agents.encoder import Encoder, Network
from rlbuffers.agents.layers import QHead, acting, make_noisy
from rlbuffers.agents.q_learning import QLearner, gather_best
from rlbuffers.agents.values import head_for_atoms, head_of_old_pickle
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
        self.value_head = head_for_atoms(atoms, v_min, v_max)
        encoder = network(observation_space)
        q_head = QHead(encoder.out_features, self.actions, self.value_head.size, dueling)
        online = nn.Sequential(encoder, q_head)
        if noisy:
            make_noisy(online)
        self._set_network(online)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "value_head"):
            self.value_head = head_of_old_pickle(self)

    def act(self, obs: Any, state: Any, is_first: Tensor, explore: bool) -> tuple[Tensor, None]:
        with acting(self.online, explore):
            q = self.value_head.mean(self.online(obs))
        return self._epsilon_greedy(q, explore), None

    def update(self, batch: Batch) -> dict[str, Tensor]:
        head = self.value_head
        next_networks = (self.target, self.online) if self.double_q else (self.target,)
        *next_outputs, outputs = run_in_parallel(
            *(partial(_without_grad, network, batch.next_obs) for network in next_networks),
            partial(self.online, batch.obs),
            shared=self.online,
        )
        # The last of those networks selects the next action, and the target network evaluates it.
        next_distribution = head.distribution(
            gather_best(next_outputs[0], head.mean(next_outputs[-1]))
        )
        target = head.target(batch.reward, batch.discount, next_distribution)

        taken = self._gather_taken(outputs, batch.action)
        losses, td_error = head.loss(taken, target, self.huber_threshold)
        loss = (batch.weight * losses).mean()
        self._optimize(loss)
        q = head.mean(taken.detach()).mean()
        return {"td_loss": loss.detach(), "q_values": q, "td_error": td_error.detach()}


@torch.no_grad()
def _without_grad(network: nn.Module, obs: Any) -> Tensor:
    return network(obs)
