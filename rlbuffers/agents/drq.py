"""DrQ-v2 (Yarats et al. 2022): a deterministic actor and twin critics on shifted images, which
share one encoder. n-step returns are the buffer's."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import torch
from gymnasium import spaces
from torch import Tensor, nn

from rlbuffers.agents.actor_critic import ActionScale
from rlbuffers.agents.agent import Agent
from rlbuffers.agents.encoder import (
    Convolutions,
    Encoder,
    FeaturePart,
    ImageShape,
    Layer,
    Network,
    images_in,
    parts_of_features,
    precision_of,
)
from rlbuffers.agents.layers import acting
from rlbuffers.agents.learning import adam, gradient_step, make_target, polyak_update
from rlbuffers.checks import real_number, whole_number
from rlbuffers.envs.spaces import fields_of, leaves_of_space
from rlbuffers.graphs.branches import run_in_parallel
from rlbuffers.memory.nest import filled, leaf_values, named_fields
from rlbuffers.ops import CudnnConv2d, SafeEmbedding, random_shift
from rlbuffers.ops.shift import has_channels_last
from rlbuffers.replay.batch import Batch

_CONVOLUTIONS = ((32, 3, 2), (32, 3, 1), (32, 3, 1), (32, 3, 1))
_SMALLEST_IMAGE = 15  # the side that those reduce to one pixel
_ACTION_LIMIT = 1 - 1e-6


class DrQEncoder(Encoder):
    """The paper's convolutions for each image: they start orthogonal, and read bytes as -0.5 to
    0.5. The options are those of `Encoder`."""

    def __init__(
        self,
        space: spaces.Space,
        *,
        convolutions: Sequence[Sequence[int]] = _CONVOLUTIONS,
        hidden: Sequence[int] = (),
        embedding_size: int = 32,
        normalize: bool = False,
        precision: Literal["float32", "bfloat16"] = "float32",
        conv: Layer = CudnnConv2d,
        embedding: Layer = SafeEmbedding,
    ) -> None:
        if not convolutions:
            raise ValueError("convolutions must have at least one layer.")
        super().__init__(
            space,
            image_layers=partial(_image_layers, Convolutions(convolutions, conv)),
            hidden=hidden,
            embedding_size=embedding_size,
            normalize=normalize,
            precision=precision,
            embedding=embedding,
        )


class DrQV2(Agent):
    """The defaults are the paper's. Noises are deviations, on actions that run from -1 to 1.

    projection_size: how many numbers the actor, and the critics, make of each image's features.
        Other parts of the observation, such as a robot's state, stand beside those.
    hidden: the widths of the actor's layers after that, and of each critic's.
    shift: how many pixels an image moves at most in an update. Each camera moves by itself.
    noise_start, noise_end, noise_steps: the noise falls linearly over so many environment steps.
    noise_limit: where an update clips the noise.
    """

    capturable = True
    steady = True

    noise: Tensor

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        *,
        network: Network = DrQEncoder,
        projection_size: int = 50,
        hidden: Sequence[int] = (1024, 1024),
        learning_rate: float = 1e-4,
        tau: float = 0.01,
        shift: int = 4,
        noise_start: float = 1.0,
        noise_end: float = 0.1,
        noise_steps: int = 500_000,
        noise_limit: float = 0.3,
    ) -> None:
        super().__init__()
        self.action_scale = ActionScale(action_space, type(self).__name__)
        self.augment = ShiftImages(observation_space, whole_number(shift, "shift", 0))
        self.tau = real_number(tau, "tau", 0, 1)
        self.noise_start = real_number(noise_start, "noise_start", 0)
        self.noise_end = real_number(noise_end, "noise_end", 0)
        self.noise_steps = whole_number(noise_steps, "noise_steps", 1)
        self.noise_limit = real_number(noise_limit, "noise_limit", 0)
        self.register_buffer("noise", torch.tensor(self.noise_start))

        self.encoder = network(observation_space)
        parts, action_size = parts_of_features(self.encoder), self.action_scale.size
        projection_size = whole_number(projection_size, "projection_size", 1)
        hidden = [whole_number(width, "each hidden width", 1) for width in hidden]
        self.actor = Actor(Projection(parts, projection_size), hidden, action_size)
        self.critics = Critics(Projection(parts, projection_size), hidden, action_size)
        self.target_critics = make_target(self.critics)
        # The critics alone train the encoder.
        critic_weights = [*self.encoder.parameters(), *self.critics.parameters()]
        self.critic_optimizer = adam(critic_weights, learning_rate)
        self.actor_optimizer = adam(self.actor.parameters(), learning_rate)

    def on_step(self, env_steps: int) -> None:
        progress = min(env_steps / self.noise_steps, 1)
        self.noise.fill_(self.noise_start + progress * (self.noise_end - self.noise_start))

    def act(self, obs: Any, state: Any, is_first: Tensor, explore: bool) -> tuple[Tensor, None]:
        with acting(self.encoder, explore):
            action = self._policy(self.encoder(obs))
        if explore:
            action = self._with_noise(action, limit=torch.inf)
        return self.action_scale.unscale(action), None

    def update(self, batch: Batch) -> dict[str, Tensor]:
        obs, next_obs = self.augment(batch.obs), self.augment(batch.next_obs)
        q_target, features = run_in_parallel(
            partial(self._q_target, next_obs, batch.reward, batch.discount),
            partial(self.encoder, obs),
            shared=self.encoder,
        )
        q = self._q_values(self.critics, features, self.action_scale.scale(batch.action))
        td_error = q - q_target
        critic_loss = (batch.weight * td_error.square()).mean(1).sum()
        gradient_step(self.critic_optimizer, critic_loss)

        features = features.detach()
        action = self._with_noise(self._policy(features), self.noise_limit)
        actor_loss = -self._q_values(self.critics, features, action).amin(0).mean()
        gradient_step(self.actor_optimizer, actor_loss)
        polyak_update(self.target_critics, self.critics, self.tau)
        return {
            "critic_loss": critic_loss.detach(),
            "actor_loss": actor_loss.detach(),
            "q_values": q.detach().mean(),
            "td_error": td_error.detach().abs().amax(0),
        }

    @torch.no_grad()
    def _q_target(self, next_obs: Any, reward: Tensor, discount: Tensor) -> Tensor:
        features = self.encoder(next_obs)
        action = self._with_noise(self._policy(features), self.noise_limit)
        next_q = self._q_values(self.target_critics, features, action).amin(0)
        return torch.addcmul(reward, discount, next_q)

    def _with_noise(self, action: Tensor, limit: float) -> Tensor:
        """The sum is clipped to the range of actions, but its gradient is not."""
        noisy = action + (self.noise * torch.randn_like(action)).clamp(-limit, limit)
        return noisy + (noisy.clamp(-_ACTION_LIMIT, _ACTION_LIMIT) - noisy).detach()

    def _policy(self, features: Tensor) -> Tensor:
        return self.actor.mlp(self._projected(self.actor, features)).float().tanh()

    def _q_values(self, critics: "Critics", features: Tensor, action: Tensor) -> Tensor:
        """Q(features, action) by each critic, [2, B]."""
        input = torch.cat([self._projected(critics, features), action], 1)
        values = run_in_parallel(*(partial(mlp, input) for mlp in critics.mlps))
        return torch.stack(values).float().squeeze(2)

    def _projected(self, head: "Actor | Critics", features: Tensor) -> Tensor:
        """Only this wide product has the encoder's precision: bfloat16 would round a value of 100
        by more than most rewards."""
        with precision_of(self.encoder, features.device):
            return head.projection(features).float()


class ShiftImages:
    """Applies `random_shift` to each image of an observation."""

    def __init__(self, space: spaces.Space, pad: int) -> None:
        images = images_in(space)
        for name, leaf in leaves_of_space(space, "obs"):
            shape = leaf.shape or ()
            if name not in images and len(shape) == 2 and min(shape) >= _SMALLEST_IMAGE:
                raise ValueError(
                    f"{name}, of shape {shape}, may be a camera or a table. In a wrapper, give a "
                    f"camera an axis of channels, as in {(*shape, 1)}, or flatten a table."
                )
        if not images:
            raise ValueError(
                f"DrQV2 learns from images, but the observation space {space} has none. For "
                f"states, use FlashSAC (agent=flashsac)."
            )
        self._nest = fields_of(space, "obs")
        self._shifts = [
            partial(random_shift, pad=pad, channels_last=has_channels_last(field.shape))
            if name in images
            else None
            for name, field in named_fields(self._nest, "obs")
        ]

    def __call__(self, obs: Any) -> Any:
        leaves = zip(leaf_values(self._nest, obs, "obs"), self._shifts, strict=True)
        return filled(self._nest, (shift(leaf) if shift else leaf for leaf, shift in leaves))


class Projection(nn.Module):
    """Reduces each image's features to `size` numbers from -1 to 1, and passes on all others."""

    def __init__(self, parts: list[FeaturePart], size: int) -> None:
        super().__init__()
        self.sizes = [part.size for part in parts]
        self.out_features = sum(size if part.is_image else part.size for part in parts)
        self.parts = nn.ModuleList(
            nn.Sequential(_linear(part.size, size, Narrowing), nn.LayerNorm(size), nn.Tanh())
            if part.is_image
            else nn.Identity()
            for part in parts
        )

    def forward(self, features: Tensor) -> Tensor:
        if len(self.parts) == 1:
            return self.parts[0](features)
        pairs = zip(self.parts, features.split(self.sizes, 1), strict=True)
        return torch.cat([layers(part) for layers, part in pairs], 1)


class Narrowing(nn.Linear):
    """A linear layer from very many inputs to a few outputs.

    It computes the transposed product, whose rows are as long as the batch. Rows of 50 numbers are
    not aligned, which leaves cuBLAS only its slowest kernels.
    """

    def forward(self, input: Tensor) -> Tensor:
        return torch.addmm(self.bias[:, None], self.weight, input.T).T


class Actor(nn.Module):
    def __init__(self, projection: Projection, hidden: Sequence[int], action_size: int) -> None:
        super().__init__()
        self.projection = projection
        self.mlp = _mlp(projection.out_features, hidden, action_size)


class Critics(nn.Module):
    def __init__(self, projection: Projection, hidden: Sequence[int], action_size: int) -> None:
        super().__init__()
        self.projection = projection
        inputs = projection.out_features + action_size
        self.mlps = nn.ModuleList(_mlp(inputs, hidden, 1) for _ in range(2))


class Centred(nn.Module):
    """Runs an unpadded convolution as if 0.5 had been subtracted from its scaled input.

    That goes into the bias, so that the convolution can still read the bytes themselves.
    """

    def __init__(self, conv: Any) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, input: Tensor) -> Tensor:
        bias = self.conv.bias - 0.5 * self.conv.weight.sum((1, 2, 3))
        return torch.func.functional_call(self.conv, {"bias": bias}, input, tie_weights=False)


def _image_layers(
    convolutions: Convolutions, shape: ImageShape, scale: float, name: str
) -> tuple[nn.Module, ImageShape]:
    layers: Any
    layers, out_shape = convolutions(shape, scale, name)
    for layer in layers:
        _start_orthogonal(layer, nn.init.calculate_gain("relu"))
    if scale != 1:  # the image is of bytes
        layers[0] = Centred(layers[0])
    return layers, out_shape


def _mlp(inputs: int, hidden: Sequence[int], outputs: int) -> nn.Sequential:
    layers = nn.Sequential()
    for width in hidden:
        layers.extend([_linear(inputs, width), nn.ReLU(inplace=True)])
        inputs = width
    return layers.append(_linear(inputs, outputs))


def _linear(inputs: int, outputs: int, kind: type[nn.Linear] = nn.Linear) -> nn.Linear:
    return _start_orthogonal(kind(inputs, outputs), 1)


def _start_orthogonal(layer: Any, gain: float) -> Any:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer
