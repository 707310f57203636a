"""FlashSAC: one update on numbers worked out on paper, its networks, and its noise."""

from math import atanh, log, pi, sqrt

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from rlbuffers import Batch
from rlbuffers.agents import FlashSAC, RewardScale
from rlbuffers.agents.flash_sac import HeldNoise
from rlbuffers.agents.unit_network import UnitBatchNorm, UnitLinear, UnitNetwork, UnitRMSNorm
from tests.agents.test_updates import SCALAR, TORQUE, assert_close, batch_of

SMALL = {"actor_width": 4, "critic_width": 4, "blocks": 1, "atoms": 3}
LN3 = log(3)


class Affine(nn.Module):
    """Stands in for a `UnitNetwork`, and keeps what it was called with."""

    def __init__(self, weight, bias):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(weight, dtype=torch.float32))
        self.bias = nn.Parameter(torch.tensor(bias, dtype=torch.float32))
        self.calls = []

    def forward(self, input, batch_statistics, rows):
        self.calls.append((input.detach(), batch_statistics))
        return input[rows] @ self.weight + self.bias[:, None]

    def project(self):
        self.calls.append("projected")


def random_batch(count=8):
    obs, next_obs, action = torch.randn(3, count, 1)
    numbers = {name: torch.rand(count) for name in ("reward", "discount", "weight")}
    return Batch(obs=obs, next_obs=next_obs, action=action, **numbers)


def test_an_update_of_the_actor_and_then_of_the_critics(monkeypatch):
    agent = FlashSAC(SCALAR, TORQUE, **SMALL, v_max=1, tau=0.25, initial_temperature=0.1)
    # The policy has the mean 0 and, since tanh maps to -10 + 6 * (1 + 2/3), the log std 0.
    actor = agent.actor.network = Affine([[[0, 0]]], [[0, atanh(2 / 3)]])
    # The atoms are -1, 0 and 1. Rows of the weights are for the observation and for the action.
    # At the action 0, the first critic gives each atom 1/3, and the second 1/5, 1/5 and 3/5.
    zeros = [[0, 0, 0], [0, 0, 0]]
    critics = Affine([[[0, 0, 0], [0, 0, 3]], zeros], [[0, 0, 0], [0, 0, LN3]])
    # At the observation 1, the second target has the lower mean: it gives 3/5, 1/5 and 1/5.
    target = Affine([zeros, [[2 * LN3, 0, 0], [0, 0, 0]]], [[0, 0, 0], [-LN3, 0, 0]])
    agent.critics.network, agent.target_critics.network = critics, target
    agent.actor_optimizer = torch.optim.SGD([*actor.parameters(), agent.log_temperature], 0)
    agent.critic_optimizer = torch.optim.SGD(critics.parameters(), 0)
    agent.reward_scale.observe(torch.tensor([4.0, 4]).double(), torch.tensor([True, True]))
    monkeypatch.setattr(torch, "randn_like", torch.zeros_like)

    outputs = agent.update(
        batch_of(
            obs=[[0.0], [0.5]],
            action=[[3.0], [3.0]],
            reward=[1.0, -8.0],
            discount=[0.5, 0],
            next_obs=[[1.0], [-1.0]],
            weight=[1, 0.5],
        ),
        step_actor=True,
    )

    # The action is 0, so the entropy is that of a unit Gaussian's peak. The lower critic says 0.
    entropy = log(2 * pi) / 2
    assert_close(outputs["entropy"], entropy)
    assert_close(outputs["actor_loss"], -0.1 * entropy)
    # That critic's mean has the slope 3 * 1/3 * (1 - 0) in the action. The slope of the log std in
    # its output is 6 * (1 - 4/9), and the loss falls by the temperature with it.
    assert_close(actor.bias.grad, [[-1, -0.1 * 10 / 3]])
    assert_close(agent.log_temperature.grad, 0.1 * (entropy - log(2 * pi * np.e * 0.15**2) / 2))

    # Rewards are divided by 4. The first target's atoms move to r - 1/2, r and r + 1/2.
    r = 1 / 4 + 0.5 * 0.1 * entropy
    low, high = 3 / 5 * (1 / 2 - r), r / 5 + (r + 1 / 2) / 5
    first = [low, 1 - low - high, high]
    second = [1, 0, 0]  # -2 is clipped to the lowest atom
    cross_entropies = [[LN3, LN3], [log(5) - high * LN3, log(5)]]
    assert_close(outputs["critic_loss"], np.mean(np.multiply(cross_entropies, [1, 0.5])))
    predicted = np.array([[1 / 3] * 3, [0.2, 0.2, 0.6]])
    assert_close(critics.bias.grad, ((predicted - first) + 0.5 * (predicted - second)) / 4)
    own_entropy = -sum(p * log(p) for p in first)
    assert_close(outputs["td_error"], [cross_entropies[1][0] - own_entropy, log(5)])
    assert_close(outputs["q_values"], 4 * (0 + 0.4) / 2)
    assert_close(target.bias, [[0, 0, 0], [-0.75 * LN3, 0, 0.25 * LN3]])

    # Batch norm sees both observations together wherever it uses the batch's statistics.
    def calls(network):
        return [c if c == "projected" else (c[0][:, 0].tolist(), c[1]) for c in network.calls]

    joint = ([0, 0.5, 1, -1], True)
    assert calls(actor) == [joint, "projected", ([1, -1], False)]
    assert calls(critics) == [([0, 0.5], False), joint, "projected"]
    assert calls(target) == [joint]


def plain_member(network, member):
    """One member of a `UnitNetwork` as a function of torch's own layers."""

    def plain(layer):
        if isinstance(layer, UnitLinear):
            made = nn.Linear(*layer.weight.shape[:0:-1], bias=False)
            made.weight.data = layer.weight[member].detach()
            return made
        made = nn.BatchNorm1d(len(layer.weight) // 2, momentum=0.01)
        own = {name: value.view(2, -1)[member] for name, value in layer.state_dict().items()}
        made.load_state_dict(own, strict=False)
        return made

    start = nn.Sequential(plain(network.input_norm), plain(network.embedding))
    blocks = nn.ModuleList()
    for block in network.blocks:
        wide = plain(block.widen), plain(block.wide_norm), nn.ReLU()
        blocks.append(
            nn.Sequential(*wide, plain(block.narrow), plain(block.narrow_norm), nn.ReLU())
        )
    end = nn.Sequential(nn.RMSNorm(6, eps=1e-6), plain(network.output))
    end[0].weight.data = network.output_norm.weight[member, 0].detach()

    def forward(values, training):
        values = start.train(training)(values)
        for block in blocks.train(training):
            values = values + block(values)
        return end(values) + network.bias[member]

    return forward


def test_batched_networks_give_what_torchs_layers_give_one_by_one():
    torch.manual_seed(0)
    network = UnitNetwork(2, 3, 6, 2, 5)
    for parameter in network.parameters():
        parameter.data.add_(torch.randn_like(parameter), alpha=0.3)
    members = [plain_member(network, member) for member in range(2)]
    for training in (True, True, False):
        input = 3 * torch.randn(10, 3) + 5
        expected = torch.stack([member(input, training)[4:] for member in members])
        torch.testing.assert_close(network(input, training, slice(4, None)), expected)


@torch.no_grad()
def test_the_projection_gives_each_member_its_lengths():
    linear, norm, rms = UnitLinear(2, 2, 1), UnitBatchNorm(2, 2), UnitRMSNorm(2, 2)
    linear.weight.copy_(torch.tensor([[[3, 4]], [[0, -2]]]))
    norm.weight.copy_(torch.tensor([1, 1, 4, 0]))
    norm.bias.copy_(torch.tensor([1, -1, 0, 4]))
    rms.weight.copy_(torch.tensor([[[5, 5]], [[0, 3]]]))
    for layer in (linear, norm, rms):
        layer.project()
    assert_close(linear.weight, [[[0.6, 0.8]], [[0, -1]]])
    assert_close(norm.weight, [sqrt(0.5), sqrt(0.5), 1, 0])
    assert_close(norm.bias, [sqrt(0.5), -sqrt(0.5), 0, 1])
    assert_close(rms.weight, [[[1, 1]], [[0, sqrt(2)]]])


def test_weights_have_unit_length_from_the_start_and_after_updates():
    agent = FlashSAC(SCALAR, TORQUE, **SMALL, learning_rate=0.1)
    for _ in range(2):
        for network in (agent.actor.network, agent.critics.network):
            lengths = network.blocks[0].widen.weight.norm(dim=-1)
            torch.testing.assert_close(lengths, torch.ones_like(lengths))
        agent.update(random_batch())


def test_the_actor_learns_first_and_each_rate_follows_its_own_steps_across_a_resume():
    def make():
        return FlashSAC(SCALAR, TORQUE, **SMALL, learning_rate=8e-3, decay_updates=3)

    agent, found = make(), []
    for _ in range(5):
        agent.update(random_batch(), **(variant := agent.next_variant()))
        rates = [1e3 * each.param_groups[0]["lr"] for each in agent.optimizers()]
        found.append([variant["step_actor"], *rates])
        agent, state = make(), agent.state_dict()
        agent.load_state_dict(state)
    expected = [[1, 8, 8], [0, 7, 8], [1, 5, 7], [0, 4, 7], [1, 4, 5]]
    np.testing.assert_allclose(found, expected)


@pytest.mark.parametrize(
    ("returns", "divisor"),
    [([], 1), ([1, 7], 3), ([-20, -22], 22 / 5), ([0, 0], 1e-4)],
    ids=["none", "deviation", "largest", "zeros"],
)
def test_rewards_are_divided_by_the_deviation_or_a_fifth_of_the_largest_return(returns, divisor):
    scale = RewardScale(5)
    for value in returns:
        scale.observe(torch.tensor([value, 1e9]).double(), torch.tensor([True, False]))
    assert scale.divisor().item() == pytest.approx(divisor)


def test_noise_is_held_for_k_steps_with_odds_of_one_over_k_squared():
    torch.manual_seed(0)
    held = HeldNoise(1, 3)
    state, draws = held.initial_state(20_000), []
    for _ in range(5):
        state = held(state)
        draws.append(state["noise"][:, 0])
    lengths = (torch.stack(draws) == draws[0]).sum(0)
    shares = lengths.bincount(minlength=5) / len(lengths)
    assert shares.tolist() == pytest.approx([0, 36 / 49, 9 / 49, 4 / 49, 0], abs=0.01)
    assert draws[-1].std().item() == pytest.approx(1, abs=0.02)


@torch.no_grad()
def test_acting_adds_the_held_noise_only_to_explore():
    agent = FlashSAC(SCALAR, TORQUE, **SMALL)
    agent.actor.network = Affine([[[atanh(0.5), 0]]], [[0, atanh(2 / 3)]])
    state = {"noise": torch.tensor([[-atanh(0.5)]]), "steps_left": torch.tensor([[2.0]])}
    assert_close(agent.act(torch.ones(1, 1), state, None, explore=False)[0], [[4]])
    action, state = agent.act(torch.ones(1, 1), state, None, explore=True)
    assert_close(action, [[3]])
    assert state["steps_left"].item() == 1


def test_the_actor_sees_its_keys_of_a_dict_and_the_critics_see_all():
    space = spaces.Dict({"speed": SCALAR, "secret": spaces.Discrete(3)})
    agent, batch = FlashSAC(space, TORQUE, **SMALL, actor_keys=["speed"]), random_batch()
    for name in ("obs", "next_obs"):
        batch[name] = {"speed": batch[name], "secret": torch.randint(3, (8,))}
    agent.update(batch)
    assert (agent.actor.trunk.out_features, agent.critics.trunk.out_features) == (1, 33)
    assert all(weight.grad.any() for weight in agent.critics.trunk.parameters())


@pytest.mark.parametrize(
    ("observations", "actions", "other"),
    [
        (spaces.Box(0, 255, (3, 8, 8), np.uint8), TORQUE, "agent=drqv2"),
        (SCALAR, spaces.Discrete(2), "agent=dqn"),
    ],
)
def test_spaces_that_it_cannot_use_name_another_agent(observations, actions, other):
    with pytest.raises(ValueError, match=other):
        FlashSAC(observations, actions)
