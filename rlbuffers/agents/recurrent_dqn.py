"""A recurrent DQN that learns from sequences, with stored states and burn-in, as in R2D2."""

from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from rlbuffers.agents.encoder import Encoder, Network
from rlbuffers.agents.layers import QHead, acting
from rlbuffers.agents.losses import huber, sequence_priority, sequence_targets
from rlbuffers.agents.q_learning import QLearner, gather_best
from rlbuffers.checks import whole_number
from rlbuffers.ops.torch_internals import pytree
from rlbuffers.replay.batch import Batch


class RecurrentDQN(QLearner):
    """The encoder, a GRU of width `memory`, and a Q head (Kapturowski et al. 2019).

    A sequence starts from the state that was stored when it was played. Its first `burn_in` steps
    only bring that state up to date with the weights, and the next `unroll` are learned from. A
    sequence that starts an episode has an exact state, so it is learned from at once.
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
        memory: int = 64,
        burn_in: int = 4,
        unroll: int = 8,
        n_step: int = 1,
        **options: Any,
    ) -> None:
        super().__init__(action_space, **options)
        self.memory = whole_number(memory, "memory", 1)
        self.n_step = whole_number(n_step, "n_step", 1)
        self.burn_in = whole_number(burn_in, "burn_in", 0)
        self.sequence_length = self.burn_in + whole_number(unroll, "unroll", 1)
        encoder = network(observation_space)
        self._set_network(_Recurrent(encoder, self.memory, self.actions, dueling))

    def initial_state(self, num_envs: int) -> Tensor:
        return self.epsilon.new_zeros(num_envs, self.memory)

    def act(
        self, obs: Any, state: Tensor, is_first: Tensor, explore: bool
    ) -> tuple[Tensor, Tensor]:
        sequence = pytree.tree_map(lambda leaf: leaf[:, None], obs)
        with acting(self.online, explore):
            values, state = self.online(sequence, state * ~is_first[:, None])
        return self._epsilon_greedy(values[:, 0, :, 0], explore), state

    def update(self, batch: Batch) -> dict[str, Tensor]:
        # T + 1 observations: the first, and then what each step led to.
        obs = pytree.tree_map(lambda a, b: torch.cat([a[:, :1], b], 1), batch.obs, batch.next_obs)
        starts_episode = batch.is_first[:, :1]
        state = batch.state[:, 0] * ~starts_episode
        values, _ = self.online(obs, state, self.burn_in, starts_episode)
        with torch.no_grad():
            next_values = self.target(obs, state)[0][:, 1:]
            selecting_values = values[:, 1:] if self.double_q else next_values
            next_q = gather_best(next_values, selecting_values[..., 0])[..., 0]
            target = sequence_targets(batch.reward, batch.discount, next_q, batch.mask, self.n_step)
        # Padding holds the action 0, which a Discrete with another start may not have.
        action = batch.action.masked_fill(~batch.mask, self.first_action)
        q = self._gather_taken(values[:, :-1], action)[..., 0]
        after_burn_in = torch.arange(q.shape[1], device=q.device) >= self.burn_in
        loss_mask = batch.mask & (after_burn_in | starts_episode)
        td_error = (target - q) * loss_mask
        num_steps = loss_mask.sum(1).clamp(min=1)
        losses = huber(td_error, self.huber_threshold)
        loss = (batch.weight[:, None] * losses).sum() / num_steps.sum()
        self._optimize(loss)
        return {
            "td_loss": loss.detach(),
            "q_values": (q.detach() * loss_mask).sum() / num_steps.sum(),
            "td_error": sequence_priority(td_error.detach(), num_steps),
        }


class _Recurrent(nn.Module):
    def __init__(self, encoder: Any, memory: int, actions: int, dueling: bool) -> None:
        super().__init__()
        self.encoder = encoder
        self.cell = nn.GRUCell(encoder.out_features, memory)
        self.head = QHead(memory, actions, 1, dueling)

    def forward(
        self, obs: Any, state: Tensor, burn_in: int = 0, starts_episode: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Observations [B, T, ...] to values [B, T, actions, 1], and the state after them.

        No gradient flows back into the first `burn_in` steps, except in the sequences where
        `starts_episode` [B, 1] is true.
        """
        features = self.encoder(pytree.tree_map(lambda leaf: leaf.flatten(0, 1), obs))
        states = []
        for t, step in enumerate(features.unflatten(0, (len(state), -1)).unbind(1)):
            if t == burn_in and starts_episode is not None:
                state = torch.where(starts_episode, state, state.detach())
            state = self.cell(step, state).float()
            states.append(state)
        return self.head(torch.stack(states, 1)), state
