"""One update of each agent, on numbers worked out on paper.

The networks are single linear layers without a bias, so on one-hot observations they are tables.
Adam's first step moves each weight by the learning rate, against the sign of its gradient.
"""

from functools import partial
from math import atanh, log

import numpy as np
import pytest
import torch
from gymnasium import spaces

from rlbuffers import Batch, capture
from rlbuffers.agents import DQN, SAC, TD3, Encoder, FastTD3, RecurrentDQN

SCALAR, TWO_ACTIONS = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)
TORQUE = spaces.Box(1, 5, (1,))  # the networks see (action - 3) / 2
ONE_HOT = spaces.Box(0, 1, (3,))
A, B, C = torch.eye(3).tolist()
LN2 = log(2)


def identity(space):
    return Encoder(space, hidden=())


def batch_of(**fields):
    return Batch({name: torch.tensor(value) for name, value in fields.items()})


def set_linear(layer, weight):
    layer.weight.data.copy_(torch.as_tensor(weight))
    layer.bias.requires_grad_(False).zero_()


def set_critics(critics, weights):
    """A row for each critic: the weights of the observation, and then that of the action."""
    for critic, weight in zip(critics, weights, strict=True):
        set_linear(critic[1], [weight])


def weights_of(critics):
    return torch.cat([critic[1].weight for critic in critics])


def gradients_of(critics):
    return torch.cat([critic[1].weight.grad for critic in critics])


def assert_close(actual, expected):
    expected = torch.tensor(expected, dtype=torch.float32)
    torch.testing.assert_close(actual.detach(), expected, atol=1e-5, rtol=0)


@pytest.fixture
def fix_noise(monkeypatch):
    """Has every Gaussian draw give these values, one for each row of the batch."""

    def fix(*values):
        monkeypatch.setattr(torch, "randn_like", lambda _: torch.tensor(values)[:, None])

    return fix


# DQN


def tabular_dqn(**options):
    agent = DQN(ONE_HOT, TWO_ACTIONS, network=identity, dueling=False, learning_rate=0.5, **options)
    # A row for each action, and a column for each of A, B and C.
    set_linear(agent.online[1].linear, [[1, 3, 0], [2, 0, 0]])
    set_linear(agent.target[1].linear, [[8, 2, 9], [4, 6, 9]])
    return agent


def dqn_batch():
    return batch_of(
        obs=[A, B, A],
        action=[0, 1, 1],  # their Q-values are 1, 0 and 2
        reward=[0.5, -4, 1.5],
        discount=[0.5, 0.25, 0],
        next_obs=[B, A, C],
        weight=[1, 0.5, 0.4],
    )


def test_dqn_bootstraps_from_the_best_action_of_the_target_network():
    agent = tabular_dqn(double=False)
    outputs = agent.update(dqn_batch())
    # The targets are 0.5 + 0.5 * 6, -4 + 0.25 * 8, and 1.5 alone.
    assert_close(outputs["td_error"], [2.5, -2, -0.5])
    # Huber's loss is |error| - 0.5 beyond 1, and error ** 2 / 2 within.
    assert_close(outputs["td_loss"], (2 + 0.5 * 1.5 + 0.4 * 0.125) / 3)
    assert_close(outputs["q_values"], 1)
    # The gradient is -weight * clamp(error, -1, 1) / 3.
    assert_close(3 * agent.online[1].linear.weight.grad, [[-1, 0, 0], [0.2, 0.5, 0]])


def test_double_dqn_bootstraps_from_the_action_that_the_online_network_picks():
    agent = tabular_dqn(double=True)
    outputs = agent.update(dqn_batch())
    # It picks 0 in B and 1 in A, so the targets are 0.5 + 0.5 * 2, -4 + 0.25 * 4, and 1.5.
    assert_close(outputs["td_error"], [0.5, -3, -0.5])
    assert_close(outputs["td_loss"], (0.125 + 0.5 * 2.5 + 0.4 * 0.125) / 3)
    assert_close(3 * agent.online[1].linear.weight.grad, [[-0.5, 0, 0], [0.2, 0.5, 0]])


@pytest.mark.parametrize(
    ("target_period", "target"),
    [(1, [[1.5, 3, 0], [1.5, -0.5, 0]]), (2, [[8, 2, 9], [4, 6, 9]])],
)
def test_dqn_steps_towards_its_targets_and_then_copies_the_network_if_due(target_period, target):
    agent = tabular_dqn(target_period=target_period)
    agent.update(dqn_batch())
    assert_close(agent.online[1].linear.weight, [[1.5, 3, 0], [1.5, -0.5, 0]])
    assert_close(agent.target[1].linear.weight, target)


def test_dqn_clips_the_gradient_of_this_update_alone():
    agent = tabular_dqn(max_grad_norm=0.54**0.5 / 30)  # a tenth of |(-0.5, 0.2, 0.5)| / 3
    weight = agent.online[1].linear.weight
    weight.grad = torch.ones_like(weight)  # as an earlier update would leave it
    agent.update(dqn_batch())
    assert_close(30 * weight.grad, [[-0.5, 0, 0], [0.2, 0.5, 0]])


def test_a_dueling_head_adds_centred_advantages_to_the_value():
    agent = DQN(SCALAR, TWO_ACTIONS, network=identity, dueling=True)
    set_linear(agent.online[1].linear, [[10], [1], [5]])  # the value, and two advantages
    assert_close(agent.online(torch.ones(1, 1))[0, :, 0], [10 + 1 - 3, 10 + 5 - 3])


# C51, on the returns -1, 0 and 1

LOW, MIDDLE, HIGH = [0.5, 0.25, 0.25], [0.25, 0.5, 0.25], [0.25, 0.25, 0.5]


def set_distributions(network, by_state):
    # Softmax ignores the 1. It is there so that logits cannot pass for log-probabilities.
    set_linear(network[1].linear, torch.tensor(by_state).log().flatten(1).T + 1)


# In the first transition, 0.5 + 0.5 * z takes the atoms to 0, 0.5 and 1, and the mass at 0.5 is
# split between its neighbours. Against MIDDLE, mass at 0 costs ln 2, and mass at 1 costs 2 ln 2.
@pytest.mark.parametrize(
    ("double", "cross_entropy", "probability_minus_target"),
    [
        (True, 1.375 * LN2, [0.25, -0.125, -0.125]),  # LOW becomes [0, 0.625, 0.375]
        (False, 1.625 * LN2, [0.25, 0.125, -0.375]),  # HIGH becomes [0, 0.375, 0.625]
    ],
)
def test_c51_descends_the_cross_entropy_to_the_projected_target(
    double, cross_entropy, probability_minus_target
):
    atoms = {"atoms": 3, "v_min": -1, "v_max": 1}
    agent = DQN(ONE_HOT, TWO_ACTIONS, network=identity, dueling=False, double=double, **atoms)
    # In B, the online network prefers action 0, and the target network action 1.
    set_distributions(agent.online, [[MIDDLE, HIGH], [HIGH, LOW], [MIDDLE, MIDDLE]])
    set_distributions(agent.target, [[MIDDLE, MIDDLE], [LOW, HIGH], [HIGH, HIGH]])
    batch = batch_of(
        obs=[A, B],
        action=[0, 1],
        reward=[0.5, -3],
        discount=[0.5, 0],
        next_obs=[B, C],
        weight=[1, 0.5],
    )
    outputs = agent.update(batch)
    # The second return is clamped to -1, so its target is [1, 0, 0]. Against LOW, that costs ln 2.
    assert_close(outputs["td_loss"], (cross_entropy + 0.5 * LN2) / 2)
    # Priorities are KL divergences: less the targets' entropies, which are 0.661563 and 0.
    assert_close(outputs["td_error"], [cross_entropy - 0.661563, LN2])
    assert_close(outputs["q_values"], (0 - 0.25) / 2)
    # The logits' gradient is weight * (probability - target) / 2.
    gradient = agent.online[1].linear.weight.grad.T.view(3, 2, 3)  # [state, action, atom]
    assert_close(2 * gradient[0], [probability_minus_target, [0, 0, 0]])
    assert_close(4 * gradient[1], [[0, 0, 0], [-0.5, 0.25, 0.25]])


# DRQN


def averaging_drqn(**options):
    """Its GRU averages: h = (h + obs) / 2, for observations of -1, 0 and 1."""
    sizes = {"memory": 1, "burn_in": 1, "unroll": 2}
    agent = RecurrentDQN(SCALAR, TWO_ACTIONS, network=identity, dueling=False, **sizes, **options)
    for network, head in ((agent.online, [[8], [4]]), (agent.target, [[4], [16]])):
        for parameter in network.cell.parameters():
            parameter.data.zero_()  # the update gate is sigmoid(0) = 1 / 2
        network.cell.weight_ih.data[2] = 50  # the candidate state is tanh(50 obs) = obs
        set_linear(network.head.linear, head)
    return agent


def drqn_batch():
    """The first sequence is from the middle of an episode, so its first step is burn-in. The second
    is a whole episode of two steps and then padding, so its stored state is forgotten.

                            first                        second
        h                   0     0.5   -0.25   0.375    0.5   0.25   0.625
        Q of the action           4     -1               2     2
        next Q, double            -4    1.5              1
        next Q, plain             -1    6                4
    """
    return batch_of(
        obs=[[[-1.0], [1], [-1]], [[1], [0], [0]]],
        next_obs=[[[1.0], [-1], [1]], [[0], [1], [0]]],
        state=[[[1.0], [0], [0.5]], [[1], [0.5], [0]]],
        action=[[0, 0, 1], [1, 0, 0]],
        reward=[[9, 3, -1.25], [1, 4, 0]],
        discount=[[0.5, 0.5, 0.5], [0.5, 0, 0]],
        is_first=[[False, False, False], [True, False, False]],
        mask=[[True, True, True], [True, True, False]],
        weight=[1, 0.5],
    )


# A sequence's priority is 0.9 of its largest absolute error and 0.1 of their mean.
@pytest.mark.parametrize(
    ("options", "summed_loss", "priorities"),
    [
        # Targets 1, -0.5 and 1.5, 4. Errors -3, 0.5 and -0.5, 2.
        ({"double": True}, 2.5 + 0.125 + 0.5 * (0.125 + 1.5), [2.875, 1.925]),
        # Targets 2.5, 1.75 and 3, 4. Errors -1.5, 2.75 and 1, 2.
        ({"double": False}, 1 + 2.25 + 0.5 * (0.5 + 1.5), [2.6875, 1.95]),
        # Targets 3 + 0.5 * -0.5, -0.5 and 1 + 0.5 * 4, 4. Errors -1.25, 0.5 and 1, 2.
        ({"double": True, "n_step": 2}, 0.75 + 0.125 + 0.5 * (0.5 + 1.5), [1.2125, 1.95]),
    ],
    ids=["double", "plain", "two_steps"],
)
def test_drqn_bootstraps_each_step_from_the_state_after_it(options, summed_loss, priorities):
    outputs = averaging_drqn(**options).update(drqn_batch())
    assert_close(outputs["td_loss"], summed_loss / 4)
    assert_close(outputs["td_error"], priorities)
    assert_close(outputs["q_values"], (4 - 1 + 2 + 2) / 4)


def test_drqn_backpropagates_through_time_but_not_into_the_burn_in():
    agent = averaging_drqn(double=True)
    agent.update(drqn_batch())
    # 4 * dloss/dQ is -weight * clamp(error, -1, 1): 1, -0.5 and 0.25, -0.5. The head's input is h.
    head = [[1 * 0.5 - 0.5 * 0.25], [-0.5 * -0.25 + 0.25 * 0.5]]
    assert_close(4 * agent.online.head.linear.weight.grad, head)
    # So dloss/dh is 2, -0.5 and 0.25, -1. For the update gate's bias b, dh/db is (previous h - obs)
    # / 4 plus half the previous dh/db, of which the burn-in gives none: -0.25, 0.25 and -0.25, 0.
    assert_close(agent.online.cell.bias_ih.grad[1], 2 * -0.25 - 0.5 * 0.25 + 0.25 * -0.25)


# SAC


@pytest.fixture
def sac(fix_noise):
    """With noise 1, and u = mean + std, the log-probability of the action tanh(u) is
    -1 / 2 - ln(2 pi) / 2 - ln(std) - ln(1 - action ** 2).

        state   std   u       action   log-probability
        A       0.5   ln 2    0.6      -0.279504
        B       1     -ln 2   -0.6     -0.972651
        C       2     0       0        -2.112086
    """
    fix_noise(1.0, 1.0)
    agent = SAC(
        ONE_HOT, TORQUE, network=identity, learning_rate=0.5, tau=0.25, initial_temperature=0.5
    )
    set_linear(agent.actor[1], [[LN2 - 0.5, -LN2 - 1, -2], [-LN2, 0, LN2]])  # means, log stds
    set_critics(agent.critics, [[2, 0, 0, 2], [1, 1, 0, -1]])
    set_critics(agent.target_critics, [[0, 4, 3, 5], [0, 3, 2, 0]])
    return agent


def sac_batch():
    return batch_of(
        obs=[A, B],
        action=[[4.0], [1]],  # 0.5 and -1, so the critics say 3, -2 and 0.5, 2
        reward=[1.0, -1],
        discount=[0.5, 0.25],
        next_obs=[B, C],
        weight=[1, 0.5],
    )


def test_sac_regresses_both_critics_on_the_soft_value_of_the_lower_target_critic(sac):
    outputs = sac.update(sac_batch())
    # The target critics say 1 and 3 in B, and 3 and 2 in C. So the targets are
    #   1 + 0.5 * (1 + 0.5 * 0.972651) = 1.743163 and -1 + 0.25 * (2 + 0.5 * 2.112086) = -0.235989,
    # and Q - target is 1.256837, -1.764011 for one critic and -1.243163, 2.235989 for the other.
    assert_close(outputs["td_error"], [1.256837, 2.235989])
    assert_close(outputs["critic_loss"], (1.579639 + 1.545454 + 0.5 * (3.111735 + 4.999647)) / 4)
    assert_close(outputs["q_values"], (3 - 2 + 0.5 + 2) / 4)
    # The gradient sums weight * (Q - target) * input / 2 over the batch.
    gradients = [[0.628419, -0.441003, 0, 0.755212], [-0.621582, 0.558997, 0, -0.869788]]
    assert_close(gradients_of(sac.critics), gradients)
    assert_close(weights_of(sac.critics), [[1.5, 0.5, 0, 1.5], [1.5, 0.5, 0, -0.5]])


def test_the_actor_of_sac_ascends_the_lower_critic_and_the_entropy(sac):
    outputs = sac.update(sac_batch())
    # After their step, the critics say 2.4 and 1.2 in A, and -0.4 and 0.8 in B.
    assert_close(outputs["actor_loss"], (0.5 * -0.279504 - 1.2 + 0.5 * -0.972651 + 0.4) / 2)
    # 2 * dloss/dmean is 0.5 * 2 action - (1 - action ** 2) * dQ/daction: 0.6 + 0.64 * 0.5 in A,
    # and -0.6 - 0.64 * 1.5 in B. For the log std, it is that times the std, less the temperature.
    assert_close(2 * sac.actor[1].weight.grad, [[0.92, -1.56, 0], [-0.04, -2.06, 0]])
    assert_close(sac.actor[1].weight, [[LN2 - 1, -LN2 - 0.5, -2], [0.5 - LN2, 0.5, LN2]])


def test_the_temperature_of_sac_falls_while_the_entropy_is_above_its_target(sac):
    outputs = sac.update(sac_batch())
    assert_close(outputs["temperature"], 0.5)
    assert_close(outputs["entropy"], (0.279504 + 0.972651) / 2)
    assert_close(sac.log_temperature.grad, 0.626078 + 1)  # the target is -1 for one dimension
    assert_close(sac.log_temperature, -LN2 - 0.5)


def test_the_target_critics_of_sac_move_by_tau(sac):
    sac.update(sac_batch())
    # A quarter of the way to [1.5, 0.5, 0, 1.5] and [1.5, 0.5, 0, -0.5].
    expected = [[0.375, 3.125, 2.25, 4.125], [0.375, 2.375, 1.5, -0.125]]
    assert_close(weights_of(sac.target_critics), expected)


@pytest.mark.parametrize(("explore", "action"), [(True, [0.6, -0.6]), (False, [0, 0.6])])
def test_sac_explores_by_sampling_and_otherwise_takes_the_mean(sac, fix_noise, explore, action):
    fix_noise(1.0, -1.0)
    set_linear(sac.actor[1], [[0, LN2, 0], [log(LN2), log(2 * LN2), 0]])
    chosen, _ = sac.act(torch.tensor([A, B]), None, None, explore)
    assert_close((chosen[:, 0] - 3) / 2, action)


# RLPD


@pytest.fixture
def rlpd(sac, monkeypatch):
    """`sac` with a third critic. Its target takes the two whose random numbers are the highest."""

    def make(numbers=(0.9, 0.1, 0.5), **options):
        monkeypatch.setattr(torch, "rand", lambda *_, **__: torch.tensor(numbers))
        options = {"learning_rate": 0.5, "initial_temperature": 0.5, "min_over": 2} | options
        agent = SAC(ONE_HOT, TORQUE, network=identity, num_critics=3, **options)
        set_linear(agent.actor[1], sac.actor[1].weight.data)
        set_critics(agent.critics, [[2, 0, 0, 2], [1, 1, 0, -1], [0, 0, 0, 4]])
        set_critics(agent.target_critics, [[0, 4, 3, 5], [0, 3, 2, 0], [0, 2, 6, 0]])
        return agent

    return make


# The target critics say 1, 3 and 2 in B, and 3, 2 and 6 in C. So without entropy, the targets are
# 1 + 0.5 * the lowest in B, and -1 + 0.25 * the lowest in C.
@pytest.mark.parametrize(
    ("options", "targets"),
    [
        ({"numbers": (0.9, 0.1, 0.5)}, [1.5, -0.25]),
        ({"numbers": (0.1, 0.9, 0.5)}, [2, -0.5]),
        ({"numbers": (0.1, 0.5, 0.9), "min_over": 1}, [2, 0.5]),
        ({"min_over": None}, [1.5, -0.5]),
        # The entropy adds 0.5 * 0.5 * 0.972651 and 0.25 * 0.5 * 2.112086.
        ({"entropy_in_target": True}, [1.743163, 0.014011]),
    ],
)
def test_rlpd_regresses_all_critics_on_the_lowest_of_a_few(rlpd, options, targets):
    agent = rlpd(**{"entropy_in_target": False} | options)
    outputs = agent.update(sac_batch())
    errors = [[q[0] - targets[0], q[1] - targets[1]] for q in ([3, -2], [0.5, 2], [2, -4])]
    assert_close(outputs["critic_loss"], sum(a * a + 0.5 * b * b for a, b in errors) / 6)
    # The gradient sums weight * (Q - target) * input / 3 over the batch.
    gradients = [[a, 0.5 * b, 0, 0.5 * a - 0.5 * b] for a, b in errors]
    assert_close(3 * gradients_of(agent.critics), gradients)


@pytest.mark.parametrize(
    ("min_over", "values", "slopes"),
    [(2, [2, -2 / 3], [5 / 3, 5 / 3]), (None, [0.4, -2.4], [-1, 4])],
)
def test_the_actor_of_rlpd_ascends_the_mean_of_all_critics(rlpd, min_over, values, slopes):
    agent = rlpd(min_over=min_over, learning_rate=0)
    outputs = agent.update(sac_batch())
    # The critics say 3.2, 0.4 and 2.4 in A, and -1.2, 1.6 and -2.4 in B. Their slopes are 2, -1, 4.
    assert_close(outputs["actor_loss"], (0.5 * (-0.279504 - 0.972651) - sum(values)) / 2)
    means = [0.6 - 0.64 * slopes[0], -0.6 - 0.64 * slopes[1], 0]
    assert_close(2 * agent.actor[1].weight.grad[0], means)


def test_each_replay_of_rlpd_draws_its_own_distinct_critics(device):
    options = {"num_critics": 4, "min_over": 2, "entropy_in_target": False}
    agent = SAC(SCALAR, SCALAR, network=identity, learning_rate=0, tau=0, **options)
    set_critics(agent.critics, torch.zeros(4, 2).tolist())
    set_critics(agent.target_critics, [[1, 0], [2, 0], [3, 0], [4, 0]])
    step = {"obs": [[1.0]], "action": [[0.0]], "next_obs": [[1.0]], "weight": [1.0]}
    batch = batch_of(**step, reward=[0.0], discount=[1.0]).to(device)
    agent.to(device)
    update = capture(lambda: agent.update(batch)["td_error"], device=device)
    lowest = torch.cat([update().clone() for _ in range(400)])
    assert update.captured
    # Of the six pairs, three have critic 1, two more have critic 2, and one is 3 with 4.
    shares = lowest.long().bincount(minlength=5)[1:] / 400
    assert shares.tolist() == pytest.approx([3 / 6, 2 / 6, 1 / 6, 0], abs=0.1)
    assert shares[3] == 0


def test_layer_norm_bounds_the_critics_alone():
    agent = SAC(SCALAR, SCALAR, network=partial(Encoder, hidden=[2]), critic_layer_norm=True)
    critic = agent.critics[0]
    set_linear(critic[0].hidden[0], [[1, 0], [0, 1]])
    set_linear(critic[1], [[3, 5]])
    # Two numbers are normalised to 1 and -1, however large they are, and ReLU keeps the first.
    obs, action = torch.tensor([[900.0], [-900]]), torch.zeros(2, 1)
    assert_close(critic((obs, action)), [[3], [5]])
    norms = {name for name, m in agent.named_modules() if isinstance(m, torch.nn.LayerNorm)}
    assert norms == {f"{t}critics.{i}.0.hidden.1" for t in ("", "target_") for i in range(2)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_over": 3}, "min_over is 3, but num_critics is only 2"),
        ({"min_over": 0}, "min_over"),
        ({"num_critics": 0}, "num_critics"),
        ({"critic_layer_norm": True, "network": identity}, "has no such layers"),
    ],
)
def test_impossible_critics_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        SAC(SCALAR, SCALAR, **options)


# TD3


@pytest.fixture
def td3(fix_noise):
    fix_noise(5.0, 2.0, -1.0)
    agent = TD3(SCALAR, TORQUE, network=identity, learning_rate=0.5, tau=0.25, policy_delay=1)
    set_linear(agent.actor[1], [[atanh(0.5)]])
    set_linear(agent.target_actor[1], [[atanh(0.8)]])
    set_critics(agent.critics, [[1, 2], [3, -1]])
    set_critics(agent.target_critics, [[2, 10], [1, 5]])
    return agent


def td3_batch():
    return batch_of(
        obs=[[1.0], [-1], [1]],
        action=[[4.0], [5], [1]],  # 0.5, 1 and -1, so the critics say 2, 1, -1 and 2.5, -4, 4
        reward=[4, -3.5, 1],
        discount=[0.5, 0.25, 0.5],
        next_obs=[[-1.0], [1], [0]],
        weight=[1, 0.5, 0.25],
    )


def test_td3_regresses_both_critics_on_the_lower_target_critic_at_a_smoothed_action(td3):
    outputs = td3.update(td3_batch())
    # target actor   0.2 * noise     next action     target critics   target   Q - target
    # -0.8           1, cut to 0.5   -0.3            -5, -2.5         1.5      0.5, 1
    # 0.8            0.4             1.2, cut to 1   12, 6            -2       3, -2
    # 0              -0.2            -0.2            -2, -1           0        -1, 4
    assert_close(outputs["td_error"], [1, 3, 4])
    assert_close(outputs["critic_loss"], (0.125 + 0.5 + 0.5 * (2.5 + 1.5) + 0.25 * (0.5 + 3.5)) / 6)
    assert_close(outputs["q_values"], 4.5 / 6)
    # The gradient sums weight * clamp(Q - target, -1, 1) * (obs, action) / 6 over the batch.
    assert_close(6 * gradients_of(td3.critics), [[-0.25, 1], [1.75, -0.25]])
    assert_close(weights_of(td3.critics), [[1.5, 1.5], [2.5, -0.5]])


def test_the_actor_of_td3_ascends_the_first_critic(td3):
    outputs = td3.update(td3_batch())
    # After its step, that critic is 1.5 * (obs + action), and the actor's action is obs / 2.
    assert_close(outputs["actor_loss"], -(2.25 - 2.25 + 2.25) / 3)
    # -dQ/daction * (1 - action ** 2) * the mean observation
    assert_close(td3.actor[1].weight.grad, [[-1.5 * 0.75 / 3]])
    assert_close(td3.actor[1].weight, [[atanh(0.5) + 0.5]])


def test_the_actor_of_td3_bc_also_takes_the_batchs_actions(td3):
    td3.bc_weight = 0.4
    outputs = td3.update(td3_batch())
    # The values are 2.25, -2.25 and 2.25 again, so the paper's lambda is 2.5 / 2.25. The actor's
    # actions 0.5, -0.5 and 0.5 differ from the batch's by 0, -1.5 and 1.5.
    assert_close(outputs["actor_loss"], -2.5 / 2.25 * 0.75 + 4.5 / 3)
    # (2 * difference - lambda * dQ/daction) * (1 - action ** 2) * obs; lambda has no gradient.
    assert_close(td3.actor[1].weight.grad, [[(0 + 3 + 3 - 2.5 / 2.25 * 1.5) * 0.75 / 3]])
    assert_close(td3.actor[1].weight, [[atanh(0.5) - 0.5]])  # plain TD3 moves the other way
    assert_close(weights_of(td3.critics), [[1.5, 1.5], [2.5, -0.5]])  # as in TD3


def test_td3_bc_only_clones_where_all_values_are_zero():
    agent = TD3(SCALAR, TORQUE, network=identity, learning_rate=0, policy_delay=1, bc_weight=0.4)
    set_linear(agent.actor[1], [[atanh(0.5)]])
    set_critics(agent.critics, [[0, 0], [0, 0]])
    assert_close(agent.update(td3_batch())["actor_loss"], 4.5 / 3)


def test_the_targets_of_td3_move_by_tau(td3):
    td3.update(td3_batch())
    # A quarter of the way to [1.5, 1.5] and [2.5, -0.5].
    assert_close(weights_of(td3.target_critics), [[1.875, 7.875], [1.375, 3.625]])
    assert_close(td3.target_actor[1].weight, [[0.75 * atanh(0.8) + 0.25 * (atanh(0.5) + 0.5)]])


def test_td3_moves_only_its_critics_until_the_policy_is_due(td3):
    td3.policy_due.period = 2
    td3.update(td3_batch())
    assert_close(weights_of(td3.critics), [[1.5, 1.5], [2.5, -0.5]])
    assert_close(weights_of(td3.target_critics), [[2, 10], [1, 5]])
    assert_close(td3.actor[1].weight, [[atanh(0.5)]])
    assert_close(td3.target_actor[1].weight, [[atanh(0.8)]])


def test_td3_explores_with_noise_that_stays_in_the_box(td3, fix_noise):
    fix_noise(2.0, -7.0)
    action, _ = td3.act(torch.tensor([[1.0], [-1]]), None, None, explore=True)
    assert_close((action[:, 0] - 3) / 2, [0.5 + 0.1 * 2, -1])  # -0.5 - 0.1 * 7 is cut


@pytest.mark.parametrize(
    ("clipped", "target"), [(True, [0.25, 0.5, 0.25]), (False, [0.15625, 0.5625, 0.28125])]
)
def test_distributional_td3_learns_the_projected_target(clipped, target):
    options = {"atoms": 3, "v_min": 0, "v_max": 2, "clipped_double_q": clipped}
    agent = TD3(SCALAR, TORQUE, network=identity, **options)
    for critic in agent.critics:
        set_linear(critic[1], torch.zeros(3, 2))
    # At the next obs 1, the target critics give (1, 2, 5) / 8 and (1, 0, 1) / 2: means 1.5 and 1.
    for critic, odds in zip(agent.target_critics, [[1, 2, 5], [1, 1e-30, 1]], strict=True):
        set_linear(critic[1], [[log(each), 0] for each in odds])
    # The atoms 0, 1 and 2 move to 0.5, 1 and 1.5.
    step = {"obs": [[1.0]], "action": [[3.0]], "next_obs": [[1.0]], "weight": [1.0]}
    outputs = agent.update(batch_of(**step, reward=[0.5], discount=[0.5]))
    assert_close(outputs["critic_loss"], log(3))
    assert_close(outputs["td_error"], [sum(p * log(3 * p) for p in target)])
    for critic in agent.critics:
        assert_close(critic[1].weight.grad[:, 0], [(1 / 3 - p) / 2 for p in target])


@pytest.mark.parametrize("clipped", [False, True])
def test_fast_td3_follows_its_authors(fix_noise, clipped):
    fix_noise(0.0, 0.0, 0.0)
    options = {"learning_rate": 0, "tau": 0.25, "policy_delay": 2, "clipped_double_q": clipped}
    agent = FastTD3(SCALAR, TORQUE, network=identity, **options)
    set_linear(agent.actor[1], [[atanh(0.5)]])
    set_critics(agent.critics, [[1, 2], [3, -1]])
    set_critics(agent.target_critics, [[2, 10], [1, 5]])
    outputs = agent.update(td3_batch())
    # The actor itself gives -0.5, 0.5 and 0, so the target critics say -7, 7, 0 and -3.5, 3.5, 0.
    # Their own targets are 0.5, -1.75, 1 and 2.25, -2.625, 1; the lower are 0.5, -2.625, 1.
    errors = [[1.5, 3.625, 2], [2, 1.375, 3]] if clipped else [[1.5, 2.75, 2], [0.25, 1.375, 3]]
    assert_close(outputs["td_error"], list(map(max, *errors)))
    losses = [[e - 0.5 if e > 1 else e * e / 2 for e in each] for each in errors]
    assert_close(outputs["critic_loss"], sum(a + b / 2 + c / 4 for a, b, c in losses) / 3)
    # At the actor's actions, the critics say 2, -2, 2 and 2.5, -2.5, 2.5.
    assert_close(outputs["actor_loss"], -(1.5 if clipped else 2.25) / 3)
    # The actor is not due yet, and the targets move all the same.
    assert_close(weights_of(agent.target_critics), [[1.75, 8], [1.5, 3.5]])
    assert not any("target_actor" in name for name in agent.state_dict())


def test_each_critic_of_fast_td3_learns_its_own_distribution():
    options = {"atoms": 3, "v_min": 0, "v_max": 2, "clipped_double_q": False}
    agent = FastTD3(SCALAR, TORQUE, network=identity, **options)
    for critic in agent.critics:
        set_linear(critic[1], torch.zeros(3, 2))
    for critic, odds in zip(agent.target_critics, [[1, 2, 5], [1, 1e-30, 1]], strict=True):
        set_linear(critic[1], [[log(each), 0] for each in odds])
    step = {"obs": [[1.0]], "action": [[3.0]], "next_obs": [[1.0]], "weight": [1.0]}
    agent.update(batch_of(**step, reward=[0.5], discount=[0.5]))
    targets = [[1 / 16, 10 / 16, 5 / 16], [0.25, 0.5, 0.25]]
    for critic, target in zip(agent.critics, targets, strict=True):
        assert_close(critic[1].weight.grad[:, 0], [1 / 3 - p for p in target])


def test_the_huber_loss_turns_linear_at_the_agents_threshold(td3):
    td3.huber_threshold = 0.01
    weighted = (0.5 + 1 - 0.01) + 0.5 * (3 + 2 - 0.01) + 0.25 * (1 + 4 - 0.01)
    assert_close(100 * td3.update(td3_batch())["critic_loss"], weighted / 6)


@pytest.mark.parametrize("kind", [SAC, TD3])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_the_largest_float_is_no_bound(kind, dtype):
    with pytest.raises(ValueError, match=r"needs a bounded Box.*ClipAction") as refusal:
        kind(SCALAR, spaces.Box(0, np.finfo(dtype).max, (1,), dtype))
    assert "DQN" not in str(refusal.value)


def test_td3_spreads_its_noise_over_the_environments(fix_noise):
    fix_noise(1.0, 1.0, -1.0)
    agent = TD3(SCALAR, SCALAR, network=identity, exploration_noise=0.1, exploration_noise_max=0.5)
    set_linear(agent.actor[1], [[0]])
    assert_close(agent.act(torch.ones(3, 1), None, None, True)[0], [[0.1], [0.3], [-0.5]])


def test_td3s_critics_see_more_than_its_actor():
    space = spaces.Dict({"own": SCALAR, "secret": spaces.Box(-1, 1, (4,))})
    agent = TD3(space, SCALAR, actor_keys=["own"], critic_hidden=[7])
    assert agent.act({"own": torch.ones(2, 1)}, None, None, False)[0].shape == (2, 1)
    assert agent.critics[0][0].hidden[0].weight.shape == (7, 6)
