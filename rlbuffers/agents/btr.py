"""Beyond The Rainbow (Clark et al. 2025): implicit quantiles, Munchausen targets and noisy dueling
streams. n-step returns and priorities are the buffer's, and the residual encoder is `Impala`."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from gymnasium import spaces
from torch import Tensor, nn

from rlbuffers.agents.encoder import Network, precision_of
from rlbuffers.agents.impala import Impala
from rlbuffers.agents.layers import NoisyLinear, acting, dueling_values
from rlbuffers.agents.losses import quantile_loss, scaled_log_policy, soft_quantiles
from rlbuffers.agents.q_learning import QLearner
from rlbuffers.agents.values import QuantileHead
from rlbuffers.checks import real_number, whole_number
from rlbuffers.graphs.branches import run_in_parallel
from rlbuffers.replay.batch import Batch

_PAPERS_NETWORK = partial(Impala, hidden=())


class BTR(QLearner):
    """The defaults are the paper's.

    fractions: how many quantiles of the return each pass draws.
    cosines: how many cosines embed a fraction.
    stream_width: the hidden width of the value stream, and of the advantage stream.
    noise_scale: the streams' first noise, which is sigma_0 in Fortunato et al. 2018.
    temperature: of the softmax policy that the targets assume.
    munchausen_scale, munchausen_clip: the reward gains scale * max(temperature * log pi, clip).
    Other options are those of `QLearner`.
    """

    capturable = True
    steady = True

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *,
        network: Network = _PAPERS_NETWORK,
        fractions: int = 8,
        cosines: int = 64,
        stream_width: int = 512,
        noise_scale: float = 0.5,
        temperature: float = 0.03,
        munchausen_scale: float = 0.9,
        munchausen_clip: float = -1.0,
        learning_rate: float = 1e-4,
        decay_steps: int | None = None,
        adam_eps: float = 0.005 / 256,
        max_grad_norm: float | None = 10.0,
        target_period: int = 500,
        epsilon_start: float = 1.0,
        epsilon_end: float = 0.01,
        epsilon_steps: int = 2_000_000,
        epsilon_decay: Literal["linear", "exponential"] = "exponential",
        epsilon_until: int | None = 25_000_000,
    ) -> None:
        super().__init__(
            action_space,
            double=False,
            learning_rate=learning_rate,
            decay_steps=decay_steps,
            adam_eps=adam_eps,
            max_grad_norm=max_grad_norm,
            target_period=target_period,
            epsilon_start=epsilon_start,
            epsilon_end=epsilon_end,
            epsilon_steps=epsilon_steps,
            epsilon_decay=epsilon_decay,
            epsilon_until=epsilon_until,
        )
        self.value_head = QuantileHead(whole_number(fractions, "fractions", 1))
        self.temperature = real_number(temperature, "temperature", 1e-30)
        self.munchausen_scale = real_number(munchausen_scale, "munchausen_scale", 0, 1)
        self.munchausen_clip = real_number(munchausen_clip, "munchausen_clip", -math.inf, 0)
        cosines = whole_number(cosines, "cosines", 1)
        stream_width = whole_number(stream_width, "stream_width", 1)
        noise_scale = real_number(noise_scale, "noise_scale", 0)
        encoder = network(observation_space)
        online = QuantileNetwork(encoder, self.actions, cosines, stream_width, noise_scale)
        self._set_network(online)

    def act(self, obs: Any, state: Any, is_first: Tensor, explore: bool) -> tuple[Tensor, None]:
        """Without `explore`, the fractions are evenly spaced, so that nothing is random."""
        network: Any = self.online
        with acting(network, explore):
            features = network.encoder(obs)
            fractions = self._draw_fractions(features) if explore else self.value_head.fractions
            # The value stream adds the same to every action, so it cannot change the choice.
            (advantages,) = network.run_streams(features, fractions, [network.advantage.draw()])
        return self._epsilon_greedy(self.value_head.mean(advantages), explore), None

    def update(self, batch: Batch) -> dict[str, Tensor]:
        next_quantiles, (quantiles, fractions, bonus) = run_in_parallel(
            partial(self._next_quantiles, batch), partial(self._online_pass, batch)
        )
        target = self.value_head.target(batch.reward + bonus, batch.discount, next_quantiles)
        losses, td_error = quantile_loss(quantiles, target, fractions, self.huber_threshold)
        loss = (batch.weight * losses).mean()
        self._optimize(loss)
        return {
            "td_loss": loss.detach(),
            "q_values": quantiles.detach().mean(),
            "td_error": td_error,
        }

    @torch.no_grad()
    def _next_quantiles(self, batch: Batch) -> Tensor:
        """The target network's quantiles of the next state's soft value, [B, N]."""
        network: Any = self.target
        features = network.encoder(batch.next_obs)
        quantiles = network(features, self._draw_fractions(features), network.draw_streams())
        return soft_quantiles(quantiles, self.temperature)

    def _online_pass(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """The taken action's quantiles and their fractions, [B, N], and the Munchausen term [B]."""
        network: Any = self.online
        features = network.encoder(batch.obs)
        streams = network.draw_streams()
        fractions = self._draw_fractions(features)
        quantiles = self._gather_taken(network(features, fractions, streams), batch.action)
        with torch.no_grad():
            # The policy has the same features and noise, but fractions of its own, lest the target
            # depend on those that are learned. A softmax is blind to the value stream.
            policy_fractions = self._draw_fractions(features)
            (advantages,) = network.run_streams(features, policy_fractions, [streams.advantage])
            log_policy = scaled_log_policy(self.value_head.mean(advantages), self.temperature)
            taken = self._gather_taken(log_policy[..., None], batch.action).squeeze(-1)
            bonus = self.munchausen_scale * taken.clamp(min=self.munchausen_clip)
        return quantiles, fractions, bonus

    def _draw_fractions(self, features: Tensor) -> Tensor:
        return torch.rand(len(features), self.value_head.size, device=features.device)


class DrawnStream(NamedTuple):
    """The two layers of a `NoisyStream`, each with one sample of its noise."""

    hidden: Callable[[Tensor], Tensor]
    output: Callable[[Tensor], Tensor]


class DrawnStreams(NamedTuple):
    value: DrawnStream
    advantage: DrawnStream


class NoisyStream(nn.Module):
    """One side of a dueling head: two noisy layers, which have a ReLU between them."""

    def __init__(self, features: int, width: int, outputs: int, noise_scale: float) -> None:
        super().__init__()
        self.hidden = NoisyLinear(nn.Linear(features, width), noise_scale)
        self.output = NoisyLinear(nn.Linear(width, outputs), noise_scale)

    def draw(self) -> DrawnStream:
        return DrawnStream(self.hidden.draw(), self.output.draw())


class QuantileNetwork(nn.Module):
    """An encoder, and an implicit quantile head on its features (Dabney et al. 2018).

    The caller runs the encoder and draws the noise, so that several passes can share them.
    """

    frequencies: Tensor

    def __init__(
        self, encoder: Any, actions: int, cosines: int, stream_width: int, noise_scale: float
    ) -> None:
        super().__init__()
        self.encoder = encoder
        self.register_buffer("frequencies", math.pi * torch.arange(cosines), persistent=False)
        self.embedding = nn.Linear(cosines, encoder.out_features)
        self.value = NoisyStream(encoder.out_features, stream_width, 1, noise_scale)
        self.advantage = NoisyStream(encoder.out_features, stream_width, actions, noise_scale)

    def draw_streams(self) -> DrawnStreams:
        return DrawnStreams(self.value.draw(), self.advantage.draw())

    def forward(self, features: Tensor, fractions: Tensor, streams: DrawnStreams) -> Tensor:
        """Features [B, F] to the return's quantiles [B, actions, N] at the fractions [B, N]."""
        return dueling_values(*self.run_streams(features, fractions, list(streams)))

    def run_streams(
        self, features: Tensor, fractions: Tensor, streams: list[DrawnStream]
    ) -> list[Tensor]:
        """Each stream's outputs, [B, outputs, N].

        The last layers stay in float32: bfloat16 would round a value by more than the temperature.
        """
        cosines = (fractions[..., None] * self.frequencies).cos()
        with precision_of(self.encoder, features.device):
            embedded = self.embedding(cosines).relu()
            rows = features.to(embedded.dtype)[:, None] * embedded
            hidden = [stream.hidden(rows).relu() for stream in streams]
        with torch.autocast(features.device.type, enabled=False):
            return [stream.output(h.float()).mT for stream, h in zip(streams, hidden, strict=True)]
