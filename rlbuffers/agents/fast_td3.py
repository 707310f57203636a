"""FastTD3 (Seo et al. 2025): TD3 for thousands of environments."""

from typing import Any

from gymnasium import spaces
from torch import Tensor, nn

from rlbuffers.agents.actor_critic import critic_outputs
from rlbuffers.agents.learning import polyak_update
from rlbuffers.agents.td3 import TD3


class FastTD3(TD3):
    """Takes the options of `TD3`; `agent=fasttd3` has values for them. Its update differs:

    The actor itself picks the next action, and the target critics move at every update. With
    `clipped_double_q`, the actor climbs the lower critic. Without it, each critic learns from its
    own target.
    """

    capturable = True
    steady = True

    def __init__(
        self, observation_space: spaces.Space, action_space: spaces.Space, **options: Any
    ) -> None:
        super().__init__(observation_space, action_space, **options)
        del self.target_actor

    def _next_actor(self) -> nn.Module:
        return self.actor

    def _unclipped(self, of_each_critic: Tensor) -> Tensor:
        return of_each_critic

    def _critic_loss(self, losses: Tensor) -> Tensor:
        return losses.mean(1).sum()

    def _values_for_actor(self, obs: Any, action: Tensor) -> Tensor:
        values = self.value_head.mean(critic_outputs(self.critics, obs, action))
        return values.amin(0) if self.clipped_double_q else values

    def _move_targets(self, actor_stepped: bool) -> None:
        polyak_update(self.target_critics, self.critics, self.tau)
