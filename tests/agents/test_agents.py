import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.distributions import Normal, TanhTransform, TransformedDistribution

from rlbuffers import Batch
from rlbuffers.agents import DQN, SAC, TD3, Encoder, RecurrentDQN
from rlbuffers.agents.layers import NoisyLinear
from rlbuffers.agents.losses import categorical_target, sequence_targets
from rlbuffers.ops import BadIndexError

VECTOR, TORQUE = spaces.Box(-1, 1, (1,)), spaces.Box(1, 5, (2,))
t = torch.tensor


def bare(space):
    return Encoder(space, hidden=())


def set_values(network, values):
    """Makes a plain Q network say `values`, whatever it sees."""
    network[1].linear.weight.data.zero_()
    network[1].linear.bias.data.copy_(t(values))


def transitions(action, weight=1.0):
    count = len(action)
    fields = {"reward": 1.0, "discount": 0.5, "weight": weight}
    numbers = {name: torch.full((count,), value) for name, value in fields.items()}
    return Batch(obs=torch.ones(count, 1), next_obs=torch.ones(count, 1), action=action, **numbers)


@pytest.mark.parametrize(("double", "error"), [(True, 1 + 0.5 * 4 - 1), (False, 1 + 0.5 * 10 - 1)])
def test_the_online_network_selects_and_the_target_evaluates(double, error):
    agent = DQN(VECTOR, spaces.Discrete(2, start=5), network=bare, dueling=False, double=double)
    set_values(agent.online, [1.0, 2.0])
    set_values(agent.target, [10.0, 4.0])
    assert agent.act(torch.ones(1, 1), None, t([True]), explore=False)[0].tolist() == [6]
    outputs = agent.update(transitions(t([5]), weight=0.5))
    assert (outputs["td_error"].tolist(), outputs["td_loss"].item()) == (
        [error],
        0.5 * (error - 0.5),
    )


def test_the_target_is_copied_every_period():
    agent = DQN(VECTOR, spaces.Discrete(2), network=bare, target_period=3)
    copied = []
    for _ in range(6):
        agent.update(transitions(t([0])))
        copied.append(torch.equal(agent.online[1].linear.bias, agent.target[1].linear.bias))
    assert copied == [False, False, True] * 2


def test_epsilon_and_the_learning_rate_fall():
    agent = DQN(
        VECTOR,
        spaces.Discrete(4),
        epsilon_end=0.2,
        epsilon_steps=100,
        learning_rate=0.1,
        decay_steps=200,
    )
    agent.on_step(50)
    assert agent.optimizer.param_groups[0]["lr"].item() == pytest.approx(0.075)
    torch.manual_seed(0)
    greedy, explored = (
        agent.act(torch.ones(4000, 1), None, None, explore)[0] for explore in (False, True)
    )
    assert (explored != greedy).float().mean() == pytest.approx(0.6 * 3 / 4, abs=0.03)


def test_a_distribution_is_shifted_shrunk_and_clamped():
    probabilities = t([[0.5, 0.0, 0.5]] * 3)
    target = categorical_target(
        t([0.25, 0.0, 5.0]), t([0.5, 0.0, 1.0]), probabilities, t([-1.0, 0, 1])
    )
    assert target.tolist() == [[0.125, 0.5, 0.375], [0, 1, 0], [0, 0, 1]]


def test_targets_along_a_sequence_stop_with_it():
    reward, value = t([[1.0, 2, 4, 0]]), t([[10.0, 20, 40, 99]])
    target = sequence_targets(reward, t([[0.5, 0.5, 0.5, 0]]), value, t([[True] * 3 + [False]]), 2)
    assert target.tolist() == [[1 + 1 + 5, 2 + 2 + 10, 4 + 20, 0]]


def test_noise_explores_only_in_training():
    torch.manual_seed(0)
    layer, ones = NoisyLinear(torch.nn.Linear(4, 1)), torch.ones(20_000, 4)
    # Each of the 4 weights has the variance (0.25 * 2 / pi ** 0.5 / 2 ** 0.5) ** 2.
    variance = 0.25**2 * (4 * 2 / np.pi + (2 / np.pi) ** 0.5)
    assert layer(ones).var().item() == pytest.approx(variance, rel=0.05)
    assert torch.equal(layer.eval()(ones), layer.mean(ones))


def test_the_density_of_sac_is_that_of_a_squashed_gaussian():
    torch.manual_seed(0)
    agent, obs = SAC(VECTOR, TORQUE), torch.randn(100, 1)
    action, log_prob = agent._sample(obs)
    mean, log_std = agent._gaussian(obs)
    squashed = TransformedDistribution(Normal(mean, log_std.exp()), TanhTransform())
    torch.testing.assert_close(log_prob, squashed.log_prob(action).sum(1), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("target_entropy", "rises"), [(5.0, True), (-5.0, False)])
def test_the_temperature_moves_the_entropy_towards_its_target(target_entropy, rises):
    agent = SAC(VECTOR, TORQUE, target_entropy=target_entropy)
    agent.update(transitions(torch.full((16, 2), 3.0)))
    assert (agent.log_temperature.item() > 0) == rises


@pytest.mark.parametrize("kind", [SAC, TD3])
def test_actions_span_the_box(kind):
    agent = kind(VECTOR, TORQUE, network=bare)
    agent.actor[1].weight.data.zero_()
    agent.actor[1].bias.data[:2] = t([50.0, -50.0])
    assert agent.act(torch.ones(1, 1), None, None, explore=False)[0].tolist() == [[5, 1]]


def test_td3_moves_its_actor_at_every_second_update(device):
    agent, moved = TD3(VECTOR, TORQUE, network=bare).to(device), []
    for _ in range(4):
        before = [net[1].bias.clone() for net in (agent.actor, agent.target_actor)]
        agent.update(transitions(torch.full((4, 2), 3.0)).to(device))
        after = [net[1].bias for net in (agent.actor, agent.target_actor)]
        moved.append([not torch.equal(*pair) for pair in zip(before, after, strict=True)])
    assert moved == [[False, False], [True, True]] * 2
    assert agent.actor_optimizer.state[agent.actor[1].bias]["step"] == 2


@pytest.mark.parametrize(
    ("starts_episode", "reached"), [(False, [False, False, True, True]), (True, [True] * 4)]
)
def test_no_gradient_reaches_the_burn_in(starts_episode, reached):
    agent = RecurrentDQN(VECTOR, spaces.Discrete(2), network=bare, burn_in=2, unroll=2)
    obs = torch.ones(1, 4, 1, requires_grad=True)
    values, _ = agent.online(obs, agent.initial_state(1), 2, t([[starts_episode]]))
    values[:, 2:].sum().backward()
    assert (obs.grad[0, :, 0] != 0).tolist() == reached


def test_a_recurrent_agent_forgets_at_an_episodes_start():
    agent = RecurrentDQN(VECTOR, spaces.Discrete(2), network=bare)
    old = torch.stack([torch.zeros(64), torch.ones(64), torch.ones(64)])
    _, state = agent.act(torch.ones(3, 1), old, t([False, True, False]), explore=False)
    assert (torch.allclose(state[0], state[1]), torch.allclose(state[0], state[2])) == (True, False)


def test_tables_take_their_sizes_from_the_space():
    space = spaces.Dict(
        cell=spaces.Discrete(3, start=-1), pair=spaces.MultiDiscrete([2, 9]), speed=VECTOR
    )
    encoder = Encoder(space, hidden=(), embedding_size=4)
    obs = {"cell": t([-1]), "pair": t([[1, 8]]), "speed": t([[0.5]])}
    assert encoder(obs).shape == (1, encoder.out_features) == (1, 13)
    with pytest.raises(BadIndexError, match=r"obs\.pair\[0\] got index 2"):
        encoder({**obs, "pair": t([[2, 0]])})


def test_an_image_may_have_its_channels_first_or_last():
    image = torch.randint(256, (2, 3, 9, 9), dtype=torch.uint8)
    first, last = (
        Encoder(spaces.Box(0, 255, s, np.uint8), hidden=(), convolutions=[[4, 3, 2]])
        for s in ((3, 9, 9), (9, 9, 3))
    )
    last.load_state_dict(first.state_dict())
    conv = first.parts[0][0].layers[0]
    expected = torch.conv2d(image / 255, conv.weight, conv.bias, 2).relu().movedim(1, -1).flatten(1)
    torch.testing.assert_close(first(image), expected)
    torch.testing.assert_close(last(image.movedim(1, -1)), expected)


def test_with_contrast_init_a_ball_shows_and_a_flat_background_does_not():
    space = spaces.Box(0, 255, (4, 16, 16), np.uint8)
    encoder = Encoder(space, hidden=(), convolutions=[[8, 8, 4], [8, 2, 1]], contrast_init=True)
    frames = torch.full((2, *space.shape), 87, dtype=torch.uint8)
    frames[1, :, 7:9, 7:9] = 200
    flat, ball = encoder(frames).amax(1)
    assert flat < 1e-5
    assert ball > 0.05
