"""An agent's `next_variant` chooses the keywords of each update, and so its graph."""

from unittest import mock

import pytest
import torch

from rlbuffers.graphs.cache import CacheEntry
from rlbuffers.graphs.captured import Captured
from rlbuffers.graphs.guards.checks import Guards
from rlbuffers.training import load_policy
from rlbuffers.training.learner import GuardCache
from tests.training.conftest import charts
from tests.training.outside import ThreeOptimizers, callback

pytestmark = pytest.mark.filterwarnings("error:.*not captured")


class Delayed(ThreeOptimizers):
    """Each update trains the first network, and every third the second too."""

    capturable = steady = True

    def __init__(self, observation_space, action_space, fault: float = 0.0):
        super().__init__(observation_space, action_space)
        self.count, self.fault = 0, fault
        self.register_buffer("steps", torch.zeros(()))

    def get_extra_state(self):
        return self.count

    def set_extra_state(self, count):
        self.count = count

    def next_variant(self):
        self.count += 1
        return {"step": True} if self.count % 3 == 0 else {}

    def update(self, batch, step=False):
        for net, optimizer in zip(self.nets[: 1 + step], self.all, strict=False):
            optimizer.zero_grad()
            (net(batch.obs)[:, 0] - batch.reward).square().mean().backward()
            optimizer.step()
        if not step:
            return {"always": batch.reward.new_ones(())}
        self.steps += 1
        return {"seldom": self.steps * 0 + 5 + self.fault, "always": batch.reward.new_full((), 4)}


class Sly(ThreeOptimizers):
    """It is not steady: `next_variant` changes a number that `update` reads."""

    capturable, count, scale = True, 0, 1.0

    def next_variant(self):
        self.count += 1
        self.scale = 1.0 if self.count <= 102 else 3.0
        return {}

    def update(self, batch):
        return {"scale": batch.reward.new_full((), self.scale)}


def agent(name):
    return ["~agent", f"+agent._target_=tests.training.test_variants.{name}"]


@pytest.mark.parametrize("num_envs", [1, 4])  # one update in a vector step, and several
def test_variants_learn_with_graphs_what_they_do_without(command, tmp_path, device, num_envs):
    kept = {}
    for capture in (True, False):
        folder = tmp_path / str(capture)
        settings = [f"env.num_envs={num_envs}", f"total_steps={220 + num_envs}", "replay_ratio=1"]
        settings += ["log_every=1000", "eval.every=null", f"trainer.accelerator={device.type}"]
        settings += [callback("Keep", folder=folder), f"hydra.run.dir={folder}"]
        with mock.patch.object(
            CacheEntry, "__call__", autospec=True, side_effect=CacheEntry.__call__
        ) as run:
            code, output = command(*agent("Delayed"), *settings, f"capture={capture}")
        assert code == 0, output
        kept[capture] = torch.load(folder / "kept_0.pt")
        found = charts(folder)
        assert (found["losses/always"][0][1], found["losses/seldom"][0][1]) == (2, 5)
        entries = {call.args[0] for call in run.call_args_list}
        replayed = [each.callee.start for each in entries if each.replays > 30]
        assert sum("learner.py" in start for start in replayed) == (2 if capture else 0)
    assert (kept[True]["captured"], kept[True]["weights"]["steps"]) == (True, 60)
    torch.testing.assert_close(kept[True]["weights"], kept[False]["weights"], rtol=0, atol=1e-5)


def test_the_count_goes_on_after_a_resume(command, tmp_path):
    command(*agent("Delayed"), "total_steps=60")  # 4 updates
    command(f"resume={tmp_path}", "total_steps=68")
    resumed = load_policy(tmp_path).agent
    assert (resumed.count, resumed.steps) == (6, 2)


def test_a_loss_that_only_one_variant_returns_is_checked(command):
    code, output = command(*agent("Delayed"), "+agent.fault=inf")
    assert (code, "At step 80, seldom is inf" in output) == (1, True), output


def test_what_next_variant_changes_reaches_the_very_next_update(run, tmp_path, device):
    settings = ["total_steps=248", "log_every=1000", "eval.every=null", "replay_ratio=1"]
    assert run(*agent("Sly"), *settings, f"trainer.accelerator={device.type}")["updates"] == 204
    assert charts(tmp_path)["losses/scale"] == [(248, 2)]


def test_a_call_without_arguments_never_repeats_the_graph_of_one_with_them(device):
    total, guards = torch.zeros((), device=device), GuardCache()

    def add(amount=1):
        total.add_(amount)

    function = Captured(add, device)
    for _ in range(20):
        guards.call(function, amount=100)
        guards.call(function)
        guards.call(function)
    assert (function.captured, total) == (True, 2040)


def test_variants_in_turn_seldom_check_their_guards_and_each_leaves_its_gradient(device):
    weight, guards = torch.ones((), device=device, requires_grad=True), GuardCache()

    def backward(factor):
        weight.grad = None
        (factor * weight).backward()

    function = Captured(backward, device)
    for factor in [2, 3] * 20:
        guards.call(function, factor=factor)
    with mock.patch.object(Guards, "hold", autospec=True, side_effect=Guards.hold) as hold:
        for factor in [2, 3, 3] * 20:
            guards.call(function, factor=factor)
            assert weight.grad == factor
    assert hold.call_count < 5


def test_a_variant_that_drops_a_gradient_has_the_others_check_again(device):
    weight, guards = torch.ones((), device=device, requires_grad=True), GuardCache()

    def accumulate(drop):
        if drop:
            weight.data.add_(0)
            weight.grad = None
        else:
            weight.clone().backward()

    function = Captured(accumulate, device)
    for _ in range(30):
        for drop in (True, False, False, False):
            guards.call(function, drop=drop)
        assert (weight.grad, weight) == (3, 1)
    assert function.captured
