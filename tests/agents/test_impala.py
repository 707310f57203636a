"""The residual encoder, and its spectral norm."""

import copy
import io
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import nn

from rlbuffers import Batch
from rlbuffers.agents import BTR, DQN, SAC, TD3, Impala
from rlbuffers.agents.layers import TorchConv2d
from rlbuffers.agents.learning import make_target, polyak_update
from rlbuffers.agents.spectral_norm import SingularVectors, SpectralNorm
from rlbuffers.ops import CudnnConv2d

PIXELS = spaces.Box(0, 255, (2, 17, 20), np.uint8)
small = partial(Impala, width=1, pool_size=2, hidden=[8])


def pixels(count=4):
    return torch.randint(256, (count, *PIXELS.shape), dtype=torch.uint8)


def first_norm(module):
    return next(layer for layer in module.modules() if isinstance(layer, SpectralNorm))


def normalized_layer(weight):
    layer = nn.Linear(2, 2, bias=False)
    layer.weight.data.copy_(torch.tensor(weight))
    return SpectralNorm(layer, "weight")


def weight_in_use(layer):
    return layer(torch.eye(2)).T


@pytest.mark.parametrize("conv", [CudnnConv2d, TorchConv2d])
def test_the_features_are_those_of_the_papers_layers(conv):
    network, obs = small(PIXELS, hidden=[], conv=conv).eval(), pixels()
    layers = [layer for layer in network.modules() if isinstance(layer, conv)]
    vectors = (each for each in network.modules() if isinstance(each, SingularVectors))
    assert [layer.out_channels for layer in layers] == [16] * 5 + [32] * 10
    remaining = iter(layers)

    def convolve(x, is_normalized=True):
        layer = next(remaining)
        weight = next(vectors)(layer.weight) if is_normalized else layer.weight
        return F.conv2d(x, weight, layer.bias, padding=1)

    x = obs / 255
    for _ in range(3):
        x = F.max_pool2d(convolve(x, is_normalized=False), 3, 2, 1)
        for _ in range(2):
            x = x + convolve(convolve(x.relu()).relu())
    expected = F.adaptive_max_pool2d(x.relu(), 2).movedim(1, -1).flatten(1)
    torch.testing.assert_close(network(obs), expected)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((3, 17, 25), np.uint8), ((17, 25, 3), np.float64), ((2, 17, 25, 3), np.uint8)],
)
@pytest.mark.parametrize(("pool_size", "cells"), [(3, 3 * 3), (None, 3 * 4)])
def test_it_takes_any_image_beside_other_observations(shape, dtype, pool_size, cells):
    space = spaces.Dict(image=spaces.Box(0, 255, shape, dtype), speed=spaces.Box(-1, 1, (5,)))
    network = Impala(space, width=3, pool_size=pool_size, spectral_norm=False, hidden=[])
    obs = {key: torch.tensor(value)[None] for key, value in space.sample().items()}
    assert network(obs).shape == (1, network.out_features) == (1, 96 * cells + 5)
    assert not any(isinstance(layer, SpectralNorm) for layer in network.modules())


def test_a_grey_image_without_a_channel_axis_is_one_channel():
    grey, plain = (Impala(spaces.Box(0, 255, shape, "uint8")) for shape in ((48, 50), (1, 48, 50)))
    grey.load_state_dict(plain.state_dict())
    image = torch.randint(256, (2, 48, 50), dtype=torch.uint8)
    assert torch.equal(grey(image), plain(image[:, None]))


def test_a_write_to_a_normalised_layers_weight_takes_effect():
    layer = normalized_layer([[0.0, 4], [1, 0]])
    nn.init.constant_(layer.module.weight, 3.0)
    torch.testing.assert_close(weight_in_use(layer), torch.full((2, 2), 0.5))


def test_an_image_too_small_for_the_pools_is_refused_with_the_sizes():
    Impala(spaces.Box(0, 255, (1, 41, 84), np.uint8))
    with pytest.raises(ValueError, match=r"\(1, 40, 84\).* 40x84 to 5x11.* at least 41x41"):
        Impala(spaces.Box(0, 255, (1, 40, 84), np.uint8))


@pytest.mark.parametrize("name", ["width", "pool_size"])
def test_a_size_of_zero_is_refused_by_name(name):
    with pytest.raises(ValueError, match=name):
        small(PIXELS, **{name: 0})


def test_spectral_norm_divides_by_the_largest_singular_value_which_has_a_gradient_too():
    layer = normalized_layer([[0.0, 4], [1, 0]])
    total = weight_in_use(layer).sum()
    torch.testing.assert_close(weight_in_use(layer), torch.tensor([[0, 1], [0.25, 0]]))
    weight_in_use(layer)  # a second pass may come before the first one's backward pass
    total.backward()
    # The sum is 5 / sigma, and sigma is the entry 4. So that entry gets 1/4 - 5/16.
    torch.testing.assert_close(layer.module.weight.grad, torch.tensor([[4, -1], [4, 4]]) / 16)


def test_a_target_is_normalised_by_its_own_weights():
    online = normalized_layer([[0.0, 4], [1, 0]])
    target = make_target(online)
    online.module.weight.data[0, 1] = 12
    polyak_update(target, online, 0.25)
    torch.testing.assert_close(weight_in_use(target), torch.tensor([[0, 1], [1 / 6, 0]]))


def test_spectral_norm_stays_in_float32_under_autocast(device):
    weight = torch.randn(8, 8, 3, 3, device=device, requires_grad=True)
    cast = copy.deepcopy(plain := SingularVectors(weight))
    with torch.autocast(device.type, torch.bfloat16):
        found = cast(weight)
    torch.testing.assert_close(found, plain(weight), rtol=1e-6, atol=0)


@pytest.mark.parametrize(("kind", "passes"), [(BTR, 1), (DQN, 1), (SAC, 2), (TD3, 2)])
def test_only_passes_that_are_learned_from_iterate(kind, passes, monkeypatch):
    is_discrete = kind in (BTR, DQN)
    agent = kind(PIXELS, spaces.Discrete(3) if is_discrete else spaces.Box(-1, 1), network=small)
    iterated = []
    monkeypatch.setattr(SingularVectors, "iterate", lambda _, weight: iterated.append(weight))
    with torch.no_grad():
        action, _ = agent.act(pixels(), None, None, explore=True)
    assert iterated == []

    numbers = dict.fromkeys(["reward", "discount", "weight"], torch.ones(4))
    agent.update(Batch(obs=pixels(), next_obs=pixels(), action=action, **numbers))
    # A critic has one pass for its own loss, and one for the actor's.
    online = first_norm(agent.online if is_discrete else agent.critics).module.first.weight
    assert sum(weight is online for weight in iterated) == passes
    assert online.grad.any()
    assert all(weight.requires_grad for weight in iterated)


def test_a_pickle_and_a_state_dict_give_the_same_network():
    agent, obs = BTR(PIXELS, spaces.Discrete(3), network=small), pixels()
    torch.save(agent, file := io.BytesIO())
    unpickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    loaded = BTR(PIXELS, spaces.Discrete(3), network=small)
    loaded.load_state_dict(agent.state_dict())
    expected = agent.online.encoder(obs)
    for other in (unpickled, loaded):
        assert torch.equal(other.online.encoder(obs), expected)
    weight = first_norm(unpickled).module.first.weight
    assert weight in set(unpickled.optimizer.param_groups[0]["params"])
