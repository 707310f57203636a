"""TD3's delayed actor, as variants of `update`."""

import copy
from functools import partial

import pytest
import torch
from gymnasium import spaces

from rlbuffers import Batch, capture
from rlbuffers.agents import DQN, TD3, Encoder, FastTD3, learning

SPACE = spaces.Box(-1, 1, (2,))


def build(kind=TD3, **options):
    torch.manual_seed(0)
    return kind(SPACE, SPACE, network=partial(Encoder, hidden=[8]), **options)


def some_batch():
    obs, action, next_obs = torch.linspace(-1, 1, 24).view(3, 4, 2)
    numbers = {name: torch.full((4,), 0.5) for name in ("reward", "discount", "weight")}
    return Batch(obs=obs, action=action, next_obs=next_obs, **numbers)


def actor_steps(agent):
    return int(agent.actor_optimizer.state[agent.actor[1].bias]["step"])


def test_an_agent_has_no_variants_by_default():
    assert DQN(SPACE, spaces.Discrete(2)).next_variant() == {}


def test_a_skipped_step_does_not_run_the_actor():
    agent = build(policy_delay=3)
    calls = []
    agent.actor.register_forward_hook(lambda *_: calls.append(1))
    metrics = [agent.update(some_batch(), **agent.next_variant()) for _ in range(6)]
    assert ["actor_loss" in each for each in metrics] == [False, False, True] * 2
    assert len(calls) == actor_steps(agent) == 2


@pytest.mark.parametrize("kind", [TD3, FastTD3])
@pytest.mark.parametrize("atoms", [1, 5])
def test_a_graph_for_each_variant_learns_what_plain_calls_do(device, kind, atoms):
    batch = some_batch().to(device)
    plain = build(kind, atoms=atoms).to(device)
    for _ in range(150):
        plain.update(batch)

    agent = build(kind, atoms=atoms).to(device)
    assert agent.steady
    graphs = {
        step: capture(partial(agent.update, batch, step_actor=step), device=device, strict=True)
        for step in (False, True)
    }
    for _ in range(150):  # enough for each graph to check once that the agent has been steady
        graph = graphs[agent.next_variant()["step_actor"]]
        graph.repeat_unchecked() if all(each.captured for each in graphs.values()) else graph()
    assert all(graph.captured for graph in graphs.values())
    assert actor_steps(agent) == 75
    torch.testing.assert_close(agent.state_dict(), plain.state_dict(), rtol=1e-3, atol=1e-3)


def test_the_count_is_saved_and_loaded_under_its_key(device):
    agent = build(policy_delay=3).to(device)
    agent.next_variant()
    agent.next_variant()
    state = copy.deepcopy(agent.state_dict())
    calls = state["policy_due.calls"]
    assert (calls.item(), calls.device.type) == (2, device.type)  # ranks broadcast it from there
    resumed = build(policy_delay=3).to(device)
    resumed.load_state_dict(state)
    assert [resumed.next_variant()["step_actor"] for _ in range(4)] == [True, False, False, True]


class Plain(TD3):
    def update(self, batch):
        return super().update(batch)


class DropsKeywords(TD3):
    def update(self, batch, **ignored):
        return super().update(batch)


class PassesOn(TD3):
    def update(self, batch, step_actor=None):
        return super().update(batch, step_actor)


@pytest.mark.parametrize(("kind", "variants"), [(Plain, 1), (DropsKeywords, 1), (PassesOn, 2)])
def test_a_subclass_that_overrides_update_keeps_the_delay(kind, variants):
    agent = build(kind)
    seen = set()
    for _ in range(6):
        variant = agent.next_variant()
        seen.add(tuple(variant.items()))
        agent.update(some_batch(), **variant)
    assert (actor_steps(agent), len(seen)) == (3, variants)


def test_capture_leaves_a_call_that_counts_eager():
    agent = build()
    update = capture(agent.update, device="cpu")
    with pytest.warns(RuntimeWarning, match=r"changes self\.policy_due\.count"):
        for _ in range(20):
            update(some_batch())
    assert actor_steps(agent) == 10


def test_a_hand_made_graph_of_a_call_that_counts_is_refused(monkeypatch):
    monkeypatch.setattr(learning, "capturing", lambda: True)
    with pytest.raises(RuntimeError, match=r"next_variant\(\) outside"):
        build().update(some_batch())
