"""`capture(compile=True)` gives the plain function's results, or falls back to the plain graph."""

import copy
import functools
import types
from unittest import mock

import gymnasium as gym
import pytest
import torch
from torch import nn

from rlbuffers import ReplayBuffer, capture
from rlbuffers.agents import DQN, SAC, TD3
from rlbuffers.graphs import compiling
from tests.graphs.test_random_programs import World

pytestmark = pytest.mark.filterwarnings("error:.*not compiled")

ROUNDING = {"rtol": 1e-3, "atol": 1e-5}
compiled = functools.partial(capture, device="cpu", compile=True)


def regression(wrap, calls=10):
    """Its update has random numbers, statistics, a constant, a result and a stored tensor."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1))
    optimizer, state = torch.optim.SGD(model.parameters(), 0.003), types.SimpleNamespace()

    @wrap
    def update(x):
        optimizer.zero_grad()
        error = model(x + torch.randn_like(x)) - torch.tensor([2.0]).add_(x.sum())
        state.largest = error.detach().abs().max()
        (loss := error.square().mean()).backward()
        optimizer.step()
        return loss.detach()

    losses = [(update(torch.rand(6, 3)), state.largest) for _ in range(calls)]
    gradients = [parameter.grad for parameter in model.parameters()]
    return update, (losses, model.state_dict(), gradients, torch.rand(2))


def test_results_state_gradients_and_random_numbers_are_the_plain_ones():
    update, outcome = regression(compiled, calls=20)  # past the first audit
    assert update.compiled
    torch.testing.assert_close(outcome, regression(lambda function: function, 20)[1], **ROUNDING)


@pytest.mark.parametrize(
    ("agent_class", "task"), [(SAC, "Pendulum-v1"), (TD3, "Pendulum-v1"), (DQN, "CartPole-v1")]
)
def test_compiled_updates_of_an_agent_give_the_eager_weights(agent_class, task):
    env = gym.make(task)
    buffer, (obs, _) = ReplayBuffer.for_env(env, 99, device="cpu"), env.reset(seed=0)
    for _ in range(8):
        next_obs, reward, terminated, truncated, _ = env.step(action := env.action_space.sample())
        buffer.add(obs, action, reward, next_obs, terminated, truncated)
        obs = next_obs
    batches = [buffer.sample(16) for _ in range(22)]
    agents = [agent := agent_class(env.observation_space, env.action_space), copy.deepcopy(agent)]
    updates = [agents[0].update, compiled(agents[1].update, strict=True)]
    for agent, update in zip(agents, updates, strict=True):
        torch.manual_seed(0)
        for batch in batches:
            update(batch, **agent.next_variant())
    assert updates[1].compiled
    torch.testing.assert_close(*(agent.state_dict() for agent in agents), rtol=1e-3, atol=1e-4)


@pytest.mark.filterwarnings("ignore:.*is not captured")
@pytest.mark.parametrize("seed", [1, 2, 3])
def test_a_random_program_gives_its_plain_results(seed):
    world = World(seed, torch.device("cpu"))
    plain, _ = world.run(world.update)
    world = World(seed, torch.device("cpu"))
    update, compiler = compiled(world.update), mock.Mock(wraps=compiling.compile_operators)
    with mock.patch.object(compiling, "compile_operators", compiler):
        torch.testing.assert_close(world.run(update)[0], plain, **ROUNDING)
    assert compiler.called


def without_a_compiler(function, tensors):
    raise RuntimeError("no C++ compiler\nand a long log")


def with_a_wrong_result(function, tensors):
    return lambda *arguments: (function(*arguments), arguments[-1].add_(1))


def with_other_random_numbers(function, tensors):
    return lambda *arguments: (function(*arguments), torch.rand(1))


@pytest.mark.parametrize(
    ("compiler", "cause"),
    [
        (without_a_compiler, r"RuntimeError: no C\+\+ compiler$"),
        (with_a_wrong_result, "other results than the trace"),
        (with_other_random_numbers, "other results than the trace"),
    ],
)
def test_the_plain_graph_serves_after_one_warning(monkeypatch, compiler, cause):
    monkeypatch.setattr(compiling, "compile_operators", compiler)
    with pytest.warns(RuntimeWarning, match=cause) as caught:
        update, outcome = regression(compiled)
    assert (len(caught), update.captured, update.compiled) == (1, True, False)
    torch.testing.assert_close(outcome, regression(lambda function: function)[1])


def test_ctrl_c_while_compiling_leaves_the_call_undone(monkeypatch):
    total = torch.zeros(2)
    count = compiled(lambda: total.add_(1).mul_(2).div_(2).clone())
    with monkeypatch.context() as patch:
        patch.setattr(compiling, "compile_operators", mock.Mock(side_effect=KeyboardInterrupt))
        calls = 0
        with pytest.raises(KeyboardInterrupt):
            for calls in range(9):  # noqa: B007
                count()
    assert (count().tolist(), count.compiled) == ([calls + 1] * 2, True)


def test_a_value_that_has_changed_is_compiled_again_only_once_it_lasts(monkeypatch):
    compiler = mock.Mock(side_effect=lambda function, tensors: function)
    monkeypatch.setattr(compiling, "compile_operators", compiler)
    monkeypatch.setattr("rlbuffers.graphs.captured._REPLAYS_BEFORE_RECOMPILING", 50)
    settings = types.SimpleNamespace()
    scale = compiled(lambda x: (x * settings.factor + 1).relu())
    for settings.factor, calls in ((1.0, 30), (2.0, 30), (3.0, 30), (4.0, 70)):
        assert [scale(torch.ones(())).item() for _ in range(calls)] == [settings.factor + 1] * calls
    assert (compiler.call_count, scale.compiled) == (2, True)
