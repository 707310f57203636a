"""DrQ-v2: one update on numbers worked out on paper, its encoder, and its cameras."""

from functools import partial
from math import atanh

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import nn

from rlbuffers import Batch
from rlbuffers.agents import DrQEncoder, DrQV2, Impala
from rlbuffers.agents.layers import TorchConv2d
from rlbuffers.ops import CudnnConv2d
from tests.agents.test_updates import SCALAR, TORQUE, assert_close, batch_of, set_linear

CAMERA = spaces.Box(0, 255, (2, 16, 16, 3), np.uint8)
ROBOT = spaces.Dict({"front": CAMERA, "joints": spaces.Box(-9, 9, (4,)), "wrist": CAMERA})


class Gain(nn.Module):
    """An encoder that doubles an image's one pixel."""

    out_features = 1

    def __init__(self, space):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(2.0))

    def forward(self, image):
        return self.gain * image.flatten(1)


def one_pixel_agent(**options):
    agent = DrQV2(
        spaces.Box(-9, 9, (1, 1, 1)), TORQUE, network=Gain, projection_size=1, hidden=(), **options
    )
    for head in (agent.actor, agent.critics, agent.target_critics):
        head.projection = nn.Identity()
    set_linear(agent.actor.mlp[0], [[atanh(0.8) / 2]])  # the action is 0.8 at the pixel 1
    return agent


def test_an_update_of_the_critics_with_the_encoder_and_then_of_the_actor(monkeypatch):
    agent = one_pixel_agent(learning_rate=0.5, tau=0.25, noise_steps=90)
    agent.on_step(50)  # the noise is 0.5
    # The weights of the feature, and of the action.
    weights = {agent.critics: [[1, 2], [2, 1]], agent.target_critics: [[1, 1], [3, -1]]}
    for critics, rows in weights.items():
        for mlp, row in zip(critics.mlps, rows, strict=True):
            set_linear(mlp[0], [row])
    monkeypatch.setattr(torch, "randn_like", lambda _: torch.tensor([[2.0], [-0.2]]))
    outputs = agent.update(
        batch_of(
            obs=[[[[1.0]]], [[[0.0]]]],
            action=[[3.0], [5.0]],
            reward=[1.0, 4.0],
            discount=[0.5, 0.5],
            next_obs=[[[[1.0]]], [[[0.0]]]],
            weight=[1, 0.5],
        )
    )
    # The noises are clipped to 0.3 and -0.1, so the next actions are 1 and -0.1. The lower target
    # critic says 3 and -0.1, which gives the targets 2.5 and 3.95. The critics say 2, 2 and 4, 1.
    errors = np.array([[-0.5, -1.95], [1.5, -2.95]])
    assert_close(outputs["critic_loss"], (errors**2 * [1, 0.5]).sum() / 2)
    assert_close(outputs["td_error"], [1.5, 2.95])
    # The encoder has a gradient from the first row alone, and none from its next observation.
    assert_close(agent.encoder.gain.grad, -0.5 * 1 + 1.5 * 2)
    assert_close(agent.encoder.gain, 1.5)
    stepped = torch.cat([mlp[0].weight for mlp in agent.critics.mlps])
    assert_close(stepped, [[1.5, 2.5], [1.5, 1.5]])
    # The actor has the old features and the new critics, of which the lower says 4.5 and -0.25.
    assert_close(outputs["actor_loss"], -(4.5 - 0.25) / 2)
    # Its first action is clipped at 1, yet passes on the slope 1.5 to tanh, and to the feature 2.
    assert_close(agent.actor.mlp[0].weight.grad, [[-1.5 * (1 - 0.8**2) * 2 / 2]])
    followed = torch.cat([mlp[0].weight for mlp in agent.target_critics.mlps])
    assert_close(followed, [[1.125, 1.375], [2.625, -0.375]])


@torch.no_grad()
def test_exploration_has_the_falling_noise_unclipped(monkeypatch):
    agent = one_pixel_agent(noise_steps=90)
    monkeypatch.setattr(torch, "randn_like", lambda like: -torch.ones_like(like))
    act = partial(agent.act, torch.ones(1, 1, 1, 1), None, None)
    for steps, scaled in ((0, -0.2), (50, 0.3), (500, 0.7)):
        agent.on_step(steps)
        assert_close(act(explore=True)[0], [[3 + 2 * scaled]])
    assert_close(act(explore=False)[0], [[4.6]])


@pytest.mark.parametrize("conv", [CudnnConv2d, TorchConv2d])
def test_the_encoder_reads_bytes_as_centred_values(device, conv, without_tf32):
    torch.manual_seed(0)
    encoder = DrQEncoder(CAMERA, conv=conv).to(device)
    frames = torch.randint(256, (3, *CAMERA.shape), dtype=torch.uint8, device=device)
    weights = list(encoder.parameters())
    expected = frames.movedim(-1, 2).flatten(1, 2) / 255 - 0.5
    for weight, bias, stride in zip(weights[::2], weights[1::2], (2, 1, 1, 1), strict=True):
        rows = weight.detach().flatten(1)
        torch.testing.assert_close(rows @ rows.T, 2 * torch.eye(32, device=device))
        expected = F.conv2d(expected, weight, bias, stride).relu()
    found, expected = encoder(frames), expected.flatten(1)
    torch.testing.assert_close(found, expected)
    gradients = (torch.autograd.grad(each.square().sum(), weights) for each in (found, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def robot_observations():
    frame = torch.randint(256, (1, 1, 16, 16, 3), dtype=torch.uint8).expand(8, 2, -1, -1, -1)
    return {"front": frame, "joints": torch.randn(8, 4), "wrist": frame}


def test_each_camera_moves_by_itself_with_all_its_frames_and_the_state_stays():
    torch.manual_seed(0)
    obs = robot_observations()
    shifted = DrQV2(ROBOT, TORQUE, hidden=[8]).augment(obs)
    assert shifted["joints"] is obs["joints"]
    assert torch.equal(shifted["front"][:, 0], shifted["front"][:, 1])
    assert len({tuple(each.flatten().tolist()) for each in (obs["front"], *shifted.values())}) == 4


def test_an_update_shifts_the_observations_and_the_next_ones_apart():
    agent, obs, seen = DrQV2(CAMERA, TORQUE, hidden=[8]), robot_observations()["front"], []
    agent.encoder.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    numbers = {name: torch.ones(8) for name in ("reward", "discount", "weight")}
    agent.update(Batch(obs=obs, next_obs=obs, action=torch.ones(8, 1), **numbers))
    assert len({tuple(each.flatten().tolist()) for each in (obs, *seen)}) == 3


def test_each_camera_has_a_projection_and_the_state_stands_beside_them():
    agent, obs = DrQV2(ROBOT, TORQUE, projection_size=5, hidden=[8]), robot_observations()
    projected = agent.critics.projection(agent.encoder(obs))
    assert projected.shape == (8, 14)
    assert torch.equal(projected[:, 5:9], obs["joints"])


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_a_depth_camera_without_channels_is_not_taken_for_a_state(dtype):
    space = spaces.Dict({"colour": CAMERA, "depth": spaces.Box(0, 255, (16, 16), dtype)})
    with pytest.raises(ValueError, match=r"obs.depth.*\(16, 16, 1\)"):
        DrQV2(space, TORQUE)


def test_it_takes_another_encoder():
    network = partial(Impala, width=1, pool_size=None, hidden=[7])
    agent = DrQV2(ROBOT, TORQUE, network=network, hidden=[8])
    assert agent.actor.projection.sizes == [7]
    assert agent.act(robot_observations(), None, None, explore=True)[0].shape == (8, 1)


@pytest.mark.parametrize(
    ("observations", "actions", "other"),
    [(SCALAR, TORQUE, "agent=flashsac"), (CAMERA, spaces.Discrete(2), "agent=dqn")],
)
def test_spaces_that_it_cannot_use_name_another_agent(observations, actions, other):
    with pytest.raises(ValueError, match=other):
        DrQV2(observations, actions)
