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
from rlbuffers.agents.spectral_norm import SpectralNorm, add_spectral_norm
from rlbuffers.ops import CudnnConv2d

PIXELS = spaces.Box(0, 255, (2, 17, 20), np.uint8)
small = partial(Impala, width=1, pool_size=2, hidden=[8])


def pixels(count=4):
    return torch.randint(256, (count, *PIXELS.shape), dtype=torch.uint8)


def first_norm(module):
    return next(layer for layer in module.modules() if isinstance(layer, SpectralNorm))


def normalized_layer(weight):
    layer = nn.Linear(2, 2)
    layer.weight.data.copy_(torch.tensor(weight))
    add_spectral_norm(layer)
    return layer


@pytest.mark.parametrize("conv", [CudnnConv2d, TorchConv2d])
def test_the_features_are_those_of_the_papers_layers(conv):
    network, obs = small(PIXELS, hidden=[], conv=conv).eval(), pixels()
    layers = [layer for layer in network.modules() if isinstance(layer, conv)]
    assert [isinstance(layer, SpectralNorm) for layer in layers] == [False, *[True] * 4] * 3
    assert [layer.out_channels for layer in layers] == [16] * 5 + [32] * 10
    remaining = iter(layers)

    def convolve(x):
        layer = next(remaining)
        return F.conv2d(x, layer.weight, layer.bias, padding=1)

    x = obs / 255
    for _ in range(3):
        x = F.max_pool2d(convolve(x), 3, 2, 1)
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


def test_resetting_a_normalised_layer_gives_new_weights_of_norm_one():
    encoder = Impala(spaces.Box(0, 255, (1, 48, 48), "uint8"))
    layer = next(each for each in encoder.modules() if hasattr(each, "raw_weight"))
    before = layer.raw_weight.clone()
    layer.reset_parameters()
    assert not torch.equal(layer.raw_weight, before)
    assert torch.linalg.matrix_norm(layer.weight.flatten(1), 2).item() == pytest.approx(1, abs=0.1)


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
    torch.testing.assert_close(layer.weight, torch.tensor([[0, 1], [0.25, 0]]))
    total = layer.weight.sum()
    layer.iterate()  # a second pass may come before the first one's backward pass
    total.backward()
    # The sum is 5 / sigma, and sigma is the entry 4. So that entry gets 1/4 - 5/16.
    torch.testing.assert_close(layer.raw_weight.grad, torch.tensor([[4, -1], [4, 4]]) / 16)


def test_a_target_is_normalised_by_its_own_weights():
    online = normalized_layer([[0.0, 4], [1, 0]])
    target = make_target(online)
    online.raw_weight.data[0, 1] = 12
    polyak_update(target, online, 0.25)
    torch.testing.assert_close(target.weight, torch.tensor([[0, 1], [1 / 6, 0]]))


def test_spectral_norm_stays_in_float32_under_autocast(device):
    plain = first_norm(small(PIXELS)).to(device)
    cast = copy.deepcopy(plain)
    plain.iterate()
    with torch.autocast(device.type, torch.bfloat16):
        cast.iterate()
        weight = cast.weight
    torch.testing.assert_close(weight, plain.weight, rtol=1e-6, atol=0)


@pytest.mark.parametrize(("kind", "passes"), [(BTR, 1), (DQN, 1), (SAC, 2), (TD3, 2)])
def test_only_passes_that_are_learned_from_iterate(kind, passes, monkeypatch):
    is_discrete = kind in (BTR, DQN)
    agent = kind(PIXELS, spaces.Discrete(3) if is_discrete else spaces.Box(-1, 1), network=small)
    iterated = []
    monkeypatch.setattr(SpectralNorm, "iterate", lambda layer: iterated.append(layer))
    with torch.no_grad():
        action, _ = agent.act(pixels(), None, None, explore=True)
    assert iterated == []

    numbers = dict.fromkeys(["reward", "discount", "weight"], torch.ones(4))
    agent.update(Batch(obs=pixels(), next_obs=pixels(), action=action, **numbers))
    # A critic has one pass for its own loss, and one for the actor's.
    online = first_norm(agent.online if is_discrete else agent.critics)
    assert iterated.count(online) == passes
    assert online.raw_weight.grad.any()
    assert all(layer.raw_weight.requires_grad for layer in iterated)


def test_a_pickle_and_a_state_dict_give_the_same_network():
    agent, obs = BTR(PIXELS, spaces.Discrete(3), network=small), pixels()
    torch.save(agent, file := io.BytesIO())
    unpickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    loaded = BTR(PIXELS, spaces.Discrete(3), network=small)
    loaded.load_state_dict(agent.state_dict())
    expected = agent.online.encoder(obs)
    for other in (unpickled, loaded):
        assert torch.equal(other.online.encoder(obs), expected)
    assert first_norm(unpickled).raw_weight in set(unpickled.optimizer.param_groups[0]["params"])
