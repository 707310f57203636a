"""BTR: one update on numbers worked out on paper, its noise, and its exploration."""

from math import exp, log

import pytest
import torch
from gymnasium import spaces
from torch import nn

from rlbuffers.agents import BTR, Encoder
from rlbuffers.agents.layers import NoisyLinear
from tests.agents.test_updates import (
    ONE_HOT,
    TWO_ACTIONS,
    A,
    B,
    assert_close,
    batch_of,
    identity,
    set_linear,
)

LN3 = log(3)


def tabular_btr(actions=TWO_ACTIONS, **options):
    """Without noise, the quantile at the fraction f is a table's entry times 1 + cos(pi f).

    That factor is 2, 1 and 0 at the fractions 0, 1/2 and 1.
    """
    sizes = {"fractions": 2, "cosines": 2, "stream_width": 3}
    agent = BTR(ONE_HOT, actions, network=identity, **sizes, **options)
    # A column for each of A, B and C. The advantages have a row for each action.
    tables = {
        agent.online: ([[1, 2, 0]], [[LN3 / 4, 1, 0], [-LN3 / 4, -1, 0]]),
        agent.target: ([[9, 4, 0]], [[0, 5 - LN3 / 6, 0], [0, 5 + LN3 / 6, 0]]),
    }
    for network, (value, advantage) in tables.items():
        set_linear(network.embedding, torch.ones(3, 2))
        for stream, table in ((network.value, value), (network.advantage, advantage)):
            set_linear(stream.hidden.mean, torch.eye(3))
            set_linear(stream.output.mean, table)
            for layer in (stream.hidden, stream.output):
                set_linear(layer.spread, torch.zeros_like(layer.spread.weight))
    return agent


def test_btr_learns_quantiles_towards_the_munchausen_target(monkeypatch):
    agent = tabular_btr(temperature=0.5, munchausen_scale=0.5, max_grad_norm=None)
    # The fractions of the target network, of the learned quantiles, and of the policy.
    draws = iter([[0, 0.5], [0.5, 0], [0.5, 0.5]])
    monkeypatch.setattr(torch, "rand", lambda *_, device: torch.tensor([next(draws)] * 2))
    # The online policy is softmax(Q / 0.5). In A, that is 3/4 and 1/4, so action 1 gains
    # 0.5 * 0.5 * log(1/4). In B, 0.5 * log pi is below -2 and is clipped, so it gains 0.5 * -1.
    bonus = [-log(4) / 4, -0.5]
    # The target network's mean factor is 1.5, so its Q-values in B are 6 -+ ln(3) / 4, and its
    # policy is 1/4 and 3/4. The soft quantiles are factor * (4 + ln(3) / 12) + 0.5 * entropy.
    soft = 4 + LN3 / 12
    entropy = log(4) - 0.75 * LN3
    high, low = (1 + bonus[0] + 0.5 * (factor * soft + 0.5 * entropy) for factor in (2, 1))
    # The second transition ends its episode, so both its targets are 2 - 0.5.
    outputs = agent.update(
        batch_of(
            obs=[A, B],
            action=[1, 1],
            reward=[1.0, 2.0],
            discount=[0.5, 0],
            next_obs=[B, A],
            weight=[1, 0.5],
        )
    )

    # The first row's quantiles are q and 2 q, and all its four errors are above 1.
    q = 1 - LN3 / 4
    mean_target = (high + low) / 2
    # The second row's are 1 and 2, so its errors are 0.5 and -0.5.
    assert_close(outputs["td_error"], [mean_target - 1.5 * q, 0.5])
    assert_close(outputs["q_values"], (1.5 * q + 1.5) / 2)
    # A positive error counts by the fraction, and a negative one by 1 - the fraction.
    first = 0.5 * (mean_target - q - 0.5)
    second = 0.5 * 0.125 + 1 * 0.125
    assert_close(outputs["td_loss"], (first + 0.5 * second) / 2)
    # The gradient of a value is the sum of -weight * count * clamp(error) * factor / 2.
    in_a, in_b = -0.5 / 2, -0.5 * (0.5 * 0.5 * 1 + 1 * -0.5 * 2) / 2
    assert_close(agent.online.value.output.mean.weight.grad, [[in_a, in_b, 0]])
    # The mean advantage is subtracted, and none of the gradient passes through the policy.
    halves = [[-in_a / 2, -in_b / 2, 0], [in_a / 2, in_b / 2, 0]]
    assert_close(agent.online.advantage.output.mean.weight.grad, halves)


def test_an_update_draws_each_layers_noise_once(monkeypatch):
    agent = BTR(ONE_HOT, TWO_ACTIONS, network=identity)
    drawn, draw = [], NoisyLinear.draw
    monkeypatch.setattr(NoisyLinear, "draw", lambda layer: drawn.append(layer) or draw(layer))
    agent.update(
        batch_of(obs=[A], action=[0], reward=[1.0], discount=[0.5], next_obs=[B], weight=[1.0])
    )
    assert len(drawn) == len(set(drawn)) == 8


def test_each_layers_first_noise_is_the_scale_over_the_root_of_its_inputs():
    agent = BTR(ONE_HOT, TWO_ACTIONS, network=identity, stream_width=16, noise_scale=0.2)
    for stream in (agent.online.value, agent.target.advantage):
        assert stream.hidden.spread.weight.unique().item() == pytest.approx(0.2 / 3**0.5)
        assert stream.output.spread.weight.unique().item() == pytest.approx(0.05)


def test_a_drawn_layer_gives_every_row_the_noise_that_one_row_would_get():
    layer, row = NoisyLinear(nn.Linear(5, 3)), torch.randn(1, 5)
    torch.manual_seed(0)
    expected = layer(row)
    torch.manual_seed(0)
    torch.testing.assert_close(layer.draw()(row.expand(4, 5)), expected.expand(4, 3))
    assert not torch.allclose(expected, layer.mean(row))
    assert torch.equal(layer.eval().draw()(row), layer.mean(row))


def test_noise_explores_and_an_evaluation_draws_nothing():
    torch.manual_seed(0)
    agent = tabular_btr(spaces.Discrete(2, start=5), epsilon_start=0)
    agent.online.advantage.output.spread.bias.fill_(100)
    obs = torch.tensor([A])
    state = torch.get_rng_state()
    assert agent.act(obs, None, None, explore=False)[0].tolist() == [5]
    assert torch.equal(torch.get_rng_state(), state)
    assert {agent.act(obs, None, None, explore=True)[0].item() for _ in range(30)} == {5, 6}


@pytest.mark.parametrize(
    ("step", "epsilon"), [(0, 1), (4_000_000, 0.01 + 0.99 * exp(-2)), (25_000_000, 0)]
)
def test_epsilon_falls_exponentially_and_then_stops(step, epsilon):
    agent = tabular_btr()
    agent.on_step(step)
    assert agent.epsilon.item() == pytest.approx(epsilon)


def test_only_the_wide_layers_take_the_networks_precision(monkeypatch):
    agent = BTR(ONE_HOT, TWO_ACTIONS, network=Encoder)
    monkeypatch.setattr(Encoder, "autocast", lambda *_: torch.autocast("cpu", torch.bfloat16))
    types = []
    for layer in (agent.online.advantage.hidden, agent.online.advantage.output):
        layer.mean.register_forward_hook(lambda _, __, output: types.append(output.dtype))
    agent.act(torch.tensor([A]), None, None, explore=False)
    assert types == [torch.bfloat16, torch.float32]


def test_continuous_actions_are_refused():
    with pytest.raises(ValueError, match=r"BTR needs a Discrete .* Box\(-1.0, 1.0, \(3,\)"):
        BTR(ONE_HOT, spaces.Box(-1, 1, (3,)))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("fractions", 0),
        ("cosines", 1.5),
        ("stream_width", 0),
        ("noise_scale", -1),
        ("temperature", 0),
        ("munchausen_scale", 2),
        ("munchausen_clip", 1),
        ("epsilon_decay", "cosine"),
        ("epsilon_until", -1),
    ],
)
def test_a_bad_option_is_refused_by_name(name, value):
    with pytest.raises(ValueError, match=name):
        BTR(ONE_HOT, TWO_ACTIONS, network=identity, **{name: value})
