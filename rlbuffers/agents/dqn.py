"""DQN, with the parts of Rainbow as options. n-step returns and priorities are the buffer's."""

from functools import partial
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from rlbuffers.agents.encoder import Encoder, Network
from rlbuffers.agents.layers import QHead, make_noisy
from rlbuffers.agents.losses import categorical_target, huber
from rlbuffers.agents.q_learning import QLearner, pick
from rlbuffers.checks import whole_number
from rlbuffers.graphs.branches import side_by_side
from rlbuffers.replay.batch import Batch


class DQN(QLearner):
    """Deep Q-learning (Mnih et al. 2015).

    atoms: above 1, learns a distribution of returns over so many values from `v_min` to `v_max`.
    noisy: gives the linear layers learned noise, which explores.
    Other options are those of `QLearner`.
    """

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
        if not v_min < v_max:
            raise ValueError(f"v_min must be below v_max, but they are {v_min} and {v_max}.")
        self.register_buffer("support", torch.linspace(v_min, v_max, self.atoms), persistent=False)
        encoder = network(observation_space)
        head = QHead(encoder.out_features, self.actions, self.atoms, dueling)
        online = nn.Sequential(encoder, head)
        if noisy:
            make_noisy(online)
        self._adopt(online)

    def act(self, obs: Any, state: Any, is_first: Tensor, explore: bool) -> tuple[Tensor, None]:
        if self.noisy:
            self.online.train(explore)
        q = self._expected(self.online(obs))
        if self.noisy:
            self.online.train(self.training)
        return self._choose(q, explore), None

    def update(self, batch: Batch) -> dict[str, Tensor]:
        raters = (self.target, self.online) if self.double_q else (self.target,)
        *rated, values = side_by_side(
            *(partial(_without_grad, rater, batch.next_obs) for rater in raters),
            partial(self.online, batch.obs),
            shared=self.online,
        )
        following = pick(rated[0], self._expected(rated[-1]).argmax(-1))
        taken = self._taken(values, batch.action)
        if self.atoms == 1:
            error = batch.reward + batch.discount * following[:, 0] - taken[:, 0]
            losses = huber(error)
        else:
            target = categorical_target(
                batch.reward, batch.discount, following.softmax(-1), self.support
            )
            losses = -(target * taken.log_softmax(-1)).sum(-1)
            error = losses.detach() + torch.xlogy(target, target).sum(-1)  # the KL divergence
        loss = (batch.weight * losses).mean()
        self._learn(loss)
        q = self._expected(taken.detach()).mean()
        return {"td_loss": loss.detach(), "q_values": q, "td_error": error.detach()}

    def _expected(self, values: Tensor) -> Tensor:
        """[..., atoms] to Q-values [...]."""
        return values[..., 0] if self.atoms == 1 else (values.softmax(-1) * self.support).sum(-1)


@torch.no_grad()
def _without_grad(network: nn.Module, obs: Any) -> Tensor:
    return network(obs)
