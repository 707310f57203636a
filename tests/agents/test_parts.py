"""The parts that agents are built from, in agents that the package does not have."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

from rlbuffers import Batch
from rlbuffers.agents import DQN, Agent, Encoder
from rlbuffers.agents.actor_critic import ActionScale, critic_outputs, twin_critics, with_outputs
from rlbuffers.agents.encoder import Convolutions, Trunk
from rlbuffers.agents.learning import adam, gradient_step
from rlbuffers.agents.values import QuantileHead, ScalarHead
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

PIXELS = spaces.Box(0, 255, (3, 9, 9), np.uint8)


class SharedTrunk(Agent):
    """An actor and two critics on one stack of convolutions, which only the critics train."""

    def __init__(self, observation_space, action_space):
        super().__init__()
        self.trunk = Trunk(observation_space, image_layers=Convolutions([[4, 3, 2]]))
        self.action_scale = ActionScale(action_space)
        self.value_head = ScalarHead()
        mlp = partial(Encoder, hidden=[8])
        features = spaces.Box(-np.inf, np.inf, (self.trunk.out_features,))
        self.actor = with_outputs(mlp(features), self.action_scale.size)
        self.critics = twin_critics(mlp, features, self.action_scale.size)
        self.actor_optimizer = adam(self.actor.parameters(), 0.1)
        self.critic_optimizer = adam([*self.trunk.parameters(), *self.critics.parameters()], 0.1)

    def step_critics(self, batch):
        action = self.action_scale.scale(batch.action)
        outputs = critic_outputs(self.critics, self.trunk(batch.obs), action)
        losses, _ = self.value_head.loss(outputs, batch.reward[:, None], self.huber_threshold)
        gradient_step(self.critic_optimizer, losses.mean())

    def step_actor(self, batch):
        features = self.trunk(batch.obs)
        outputs = critic_outputs(self.critics, features, self.actor(features).tanh())
        gradient_step(self.actor_optimizer, -self.value_head.lower(outputs).mean())


def test_an_actor_and_critics_share_one_trunk_that_only_the_critics_train():
    torch.manual_seed(0)
    agent = SharedTrunk(PIXELS, spaces.Box(1, 5, (2,)))
    obs = torch.randint(256, (16, *PIXELS.shape), dtype=torch.uint8)
    batch = Batch(obs=obs, action=torch.full((16, 2), 4.0), reward=torch.ones(16))

    def moved_by(step):
        before = {name: weight.clone() for name, weight in agent.named_parameters()}
        step(batch)
        after = agent.named_parameters()
        return {name.split(".")[0] for name, weight in after if not weight.equal(before[name])}

    assert sum(isinstance(module, nn.Conv2d) for module in agent.modules()) == 1
    assert moved_by(agent.step_actor) == {"actor"}
    assert all(weight.grad is None for weight in agent.trunk.parameters())
    assert moved_by(agent.step_critics) == {"trunk", "critics"}


def test_a_trunk_takes_any_layers_for_its_images():
    class Brightest(nn.Module):
        def __init__(self, scale):
            super().__init__()
            self.scale = scale

        def forward(self, image):
            return image.amax((2, 3), keepdim=True) * self.scale

    def layers(shape, scale, name):
        return Brightest(scale), (shape[0], 1, 1)

    trunk = Trunk(spaces.Box(0, 255, (9, 9, 3), np.uint8), image_layers=layers)
    image = torch.zeros(1, 9, 9, 3, dtype=torch.uint8)
    image[0, 4, 5] = torch.tensor([255, 51, 0])
    assert trunk.out_features == 3
    assert_close(trunk(image), [[1, 0.2, 0]])


def test_an_action_scale_flattens_and_restores_the_shape():
    scale = ActionScale(spaces.Box(np.float32([[0], [2]]), np.float32([[4], [3]])))
    assert scale.scale(torch.tensor([[[1.0], [3]]])).tolist() == [[-0.5, 1]]
    assert scale.unscale(torch.tensor([[-0.5, 7]])).tolist() == [[[1], [3]]]
    assert not scale.state_dict()


@pytest.mark.parametrize(
    ("threshold", "loss", "gradient"),
    [
        # Huber gives 0.125 and 2.5 for the first quantile, and 1 and 0.5 for the second.
        (1, (0.25 * 2.625 + 0.25 * 1 + 0.75 * 0.5) / 2, [-0.375, 0.25 - 0.75]),
        # It gives 0.125, 4, 1.125 and 0.5, which are divided by the threshold.
        (2, (0.25 * 4.125 + 0.25 * 1.125 + 0.75 * 0.5) / 4, [-0.3125, 0.1875 - 0.375]),
    ],
)
def test_dqn_learns_quantiles_through_the_same_update(threshold, loss, gradient):
    agent = DQN(ONE_HOT, TWO_ACTIONS, network=identity, dueling=False, double=False, atoms=2)
    agent.value_head = QuantileHead(2)  # at the fractions 0.25 and 0.75
    agent.huber_threshold = threshold
    # Two rows for each action. In B, the first action has the higher mean, and the second the
    # highest quantile.
    set_linear(agent.online[1].linear, [[1, 0, 0], [3, 0, 0], [0, 0, 0], [0, 0, 0]])
    set_linear(agent.target[1].linear, [[0, 1, 0], [0, 6, 0], [0, -9, 0], [0, 9, 0]])
    batch = batch_of(obs=[A], action=[0], reward=[1.0], discount=[0.5], next_obs=[B], weight=[1.0])
    outputs = agent.update(batch)
    # The targets are 1.5 and 4. So the quantile 1 errs by 0.5 and 3, and 3 by -1.5 and 1.
    assert_close(outputs["td_loss"], loss)
    assert_close(outputs["td_error"], [1.5])
    assert_close(outputs["q_values"], 2)
    assert_close(2 * agent.online[1].linear.weight.grad[:2, 0], gradient)
