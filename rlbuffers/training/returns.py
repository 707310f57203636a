"""`ReturnFeed`: shows an agent's `RewardScale` the discounted return of each step of a run."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlbuffers.agents.reward_scale import RewardScale
from rlbuffers.graphs.captured import Captured
from rlbuffers.replay.buffer import ReplayBuffer

_PIECE = 1024  # steps to read at once, each of which comes with its observations
_CROWD = 0.01  # the share of a simulator's robots that is taken never to explode at once
_MARGIN = 2  # by which a robot's return may exceed that of the crowd


class ReturnFeed:
    """Steps come from the run's own environments, from actors, or from a `prefill`.

    With `over_ranks`, all ranks must make the same calls. `robust` is for the tensors of
    simulators, in which a robot may explode with huge rewards: a return then counts as at most
    twice the largest that a crowd of robots has had at once, or as 2 if that is more.
    """

    def __init__(
        self,
        scale: RewardScale,
        buffer: ReplayBuffer,
        *,
        capture: bool = False,
        over_ranks: bool = False,
        robust: bool = False,
    ) -> None:
        self._scale = scale
        self._buffer = buffer
        self._gamma = buffer.gamma
        self._over_ranks = over_ranks
        # The latest return in each ring. A resume begins new episodes, so these are not saved.
        self._latest = torch.zeros(buffer.num_envs or 1, dtype=torch.float64, device=buffer.device)
        self._crowds_return = self._latest.new_ones(()) if robust else None
        self._latest_on_host = np.zeros(len(self._latest))
        self.add_step: Callable[[Any, Any], None] = self._add_step
        if not robust and not over_ranks:
            self.add_step = self._add_step_on_host
        elif capture:
            self.add_step = Captured(self._add_step, buffer.device, name="Scaling rewards")

    @classmethod
    def of(cls, agent: nn.Module, buffer: ReplayBuffer, **options: bool) -> "ReturnFeed | None":
        """The feed for an agent that has a `RewardScale`."""
        scale = next((m for m in agent.modules() if isinstance(m, RewardScale)), None)
        return None if scale is None else cls(scale, buffer, **options)

    def add_stored(self, keys: Tensor, rings: range) -> None:
        """Adds the steps `keys` [T, rings] of the buffer, oldest first. A key of -1 is no step."""
        latest = self._latest[rings.start : rings.stop]
        self._observe(*self._returns(*self._read(keys), latest), latest)

    def add_all_stored(self) -> None:
        """Adds all that the buffer holds, as if one environment had played it."""
        keys = nn.functional.pad(self._buffer.keys(), (1, 0), value=-1)  # a rank may have none
        latest = self._latest.new_zeros(1)
        self._observe(*self._returns(*self._read(keys[:, None]), latest), latest)

    def add_reached_goal(self) -> None:
        """With hindsight, batches have the reward of a reached goal before any step has had it."""
        if hindsight := self._buffer.relabel:
            fields: Any = self._buffer.fields
            field = fields["obs"]["achieved_goal"]
            goal = self._latest.new_zeros(1, *field.shape, dtype=field.dtype)
            self._scale.make_room_for(float(hindsight.reward_fn(goal, goal).abs().max()))

    def _add_step_on_host(self, reward: np.ndarray, ended: np.ndarray) -> None:
        """`_add_step` for arrays, where its graph would hold up both the host and the GPU."""
        is_step, latest = np.isfinite(reward), self._latest_on_host
        latest[ended] = 0
        latest[is_step] = returns = reward[is_step] + self._gamma * latest[is_step]
        self._scale.observe_array(returns)

    def _add_step(self, reward: Any, ended: Any) -> None:
        """Adds one vector step: arrays or tensors [rings]."""
        device = self._latest.device
        reward, ended = (torch.as_tensor(part, device=device)[None] for part in (reward, ended))
        returns, is_step = self._returns(reward, ended, self._latest)
        if self._crowds_return is None:
            return self._observe(returns, is_step, self._latest)
        sizes = returns[0].abs()
        crowd = min(max(2, math.ceil(_CROWD * len(sizes))), len(sizes))
        self._crowds_return.clamp_(min=sizes.topk(crowd).values[-1])
        limit = _MARGIN * self._crowds_return
        self._observe(returns.clamp(-limit, limit), is_step, self._latest)
        self._latest.masked_fill_(sizes > limit, 0)  # or several explosions would make a crowd

    def _returns(self, reward: Tensor, ended: Tensor, latest: Tensor) -> tuple[Tensor, Tensor]:
        """The returns, and which are of steps, all [T, N]. A reward that is not finite is none."""
        is_step = reward.isfinite()
        # As in Gymnasium's NormalizeReward, the sum starts anew at an episode's last step.
        decay = latest.new_full((), self._gamma).where(is_step, 1).masked_fill(ended, 0)
        return decayed_sums(reward.double().where(is_step, 0), decay, latest), is_step

    def _observe(self, returns: Tensor, is_step: Tensor, latest: Tensor) -> None:
        latest.copy_(returns[-1])
        self._scale.observe(returns, is_step, self._over_ranks)

    def _read(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        """The single rewards of these steps, and whether each ended an episode."""
        keys = keys.to(self._latest.device)
        reward = torch.full(keys.shape, torch.nan, device=keys.device)
        ended = torch.zeros_like(keys, dtype=torch.bool)
        for places in (keys >= 0).nonzero().split(_PIECE):
            if len(places):
                where = places.unbind(1)
                steps = self._buffer.get(keys[where], length=1)
                reward[where] = steps.reward.flatten().float()
                ended[where] = (steps.terminated | steps.truncated).flatten()
        return reward, ended


def decayed_sums(terms: Tensor, decay: Tensor, before: Tensor) -> Tensor:
    """sums[t] = terms[t] + decay[t] * sums[t - 1] along the first axis, where `before` is the sum
    before the first. Each pass doubles the span of steps that is summed."""
    span = 1
    while span < len(terms):
        terms = torch.cat([terms[:span], terms[span:] + decay[span:] * terms[:-span]])
        decay = torch.cat([decay[:span], decay[span:] * decay[:-span]])
        span *= 2
    return torch.addcmul(terms, decay, before)
