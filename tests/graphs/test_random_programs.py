"""Random programs over every kind of Python state, which is changed at random calls.

Each runs plainly and captured, from the same seeds. An audit that fails would raise.
"""

import copy
import random
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from rlbuffers import capture
from tests.graphs.test_capture import filled_buffer
from tests.graphs.test_guards import PLACES
from tests.graphs.test_kept_tensors import Remembering

pytestmark = pytest.mark.filterwarnings("ignore:.*is not captured")

CALLS, WIDTH = 70, 3


def layer(device):
    return nn.Linear(WIDTH, WIDTH).to(device)


# A part is built for a `World`. It gives a function of a tensor, and one that changes its state.


def value_part(world):
    read, put = PLACES[world.choose.choice(sorted(PLACES))]()
    return lambda x: x * read(), lambda: put(world.choose.choice([0.5, 0.75, 1.25]))


def flag_part(world):
    box = types.SimpleNamespace(on=False)
    return lambda x: x.sin() if box.on else x, lambda: setattr(box, "on", not box.on)


def outer_counter_part(world):
    period = world.choose.randint(2, 9)
    return lambda x: -x if world.call % period == 0 else x, lambda: None


def buffer_part(world):
    buffer, least = filled_buffer(world.device), world.choose.randint(9, 12)

    def add():
        buffer.add([0] * 3, 0, 0, [0] * 3, True, False)

    return lambda x: x if len(buffer) < least else x + 0.5, add


def size_part(world):
    memory = types.SimpleNamespace(size=1, rows=torch.randn(99, WIDTH, device=world.device))

    def draw(x):
        return x + memory.rows[torch.randint(memory.size, (len(x),), device=world.device)]

    return draw, lambda: setattr(memory, "size", memory.size + 1)


def dropout_part(world):
    dropout = nn.Dropout(0.1)

    def change():
        if world.choose.random() < 0.5:
            dropout.p = world.choose.random() / 2
        else:
            dropout.train(not dropout.training)

    return dropout, change


def replaced_part(world):
    held, old = world.choose.choice([[None], {}]), []

    def replace():
        old.append(layer(world.device).requires_grad_(False))
        held[0] = old[-1]

    replace()
    return lambda x: held[0](x), replace


def hook_part(world):
    module, handles = world.learned(), []
    hooks = [
        lambda: module.register_forward_hook(lambda m, x, y: y / 2),
        lambda: module.register_forward_pre_hook(lambda m, x: x[0] + 1),
        lambda: module.weight.register_hook(lambda grad: -grad),
    ]

    def change():
        handles.pop().remove() if handles else handles.append(world.choose.choice(hooks)())

    return module, change


def frozen_part(world):
    module = world.learned().requires_grad_(False)
    return module, lambda: module.requires_grad_(not module.weight.requires_grad)


def storing_part(world):
    module = Remembering()
    world.probes.append(lambda: module.last)

    def forward(x):
        return x + module(x.detach()) / 8

    return forward, lambda: setattr(module, "last", world.choose.choice([None, torch.zeros(1)]))


def config_part(world):
    return lambda x: x + world.given.shift, lambda: setattr(world.config, "shift", random.random())


def rate_part(world):
    def change():
        world.optimizer.param_groups[0][world.choose.choice(["lr", "weight_decay"])] *= 0.5

    return lambda x: x, change


def inner_counter_part(world):
    agent = types.SimpleNamespace(calls=0, period=world.choose.choice([4, 25]))

    def forward(x):
        agent.calls += 1
        return -x if agent.calls % agent.period == 0 else x

    return forward, lambda: None


def random_part(world):
    draw = world.choose.choice([random.random, np.random.rand, np.random.default_rng(0).random])
    return lambda x: -x if draw() < 0.1 else x, lambda: None


def list_part(world):
    kept = []
    world.probes.append(lambda: len(kept))
    return lambda x: (kept.append(x.detach()), x)[1], kept.clear


def switched_effect_part(world):
    box = types.SimpleNamespace(on=False, count=0)
    world.probes.append(lambda: box.count)

    def forward(x):
        if box.on:
            box.count += 1
        return x

    return forward, lambda: setattr(box, "on", not box.on)


def checkpoint_part(world):
    block = nn.Sequential(world.learned(), nn.Dropout(0.2))
    return lambda x: checkpoint(block, x, use_reentrant=False), lambda: None


def scheduler_part(world):
    def forward(x):
        world.plateau.step(1.0)
        return x

    return forward, lambda: None


READERS = [value_part] * 4 + [flag_part, outer_counter_part, buffer_part, size_part, dropout_part]
READERS += [replaced_part, hook_part, hook_part, frozen_part, storing_part, config_part, rate_part]
READERS += [switched_effect_part]
WRITERS = [inner_counter_part, random_part, list_part, checkpoint_part, scheduler_part]


class World:
    def __init__(self, seed, device):
        torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)
        self.choose, self.device, self.call = random.Random(seed), device, 0
        self.modules, self.probes = nn.ModuleList(), []
        self.config = self.given = types.SimpleNamespace(shift=0.0)
        kinds = self.choose.choices(READERS, k=self.choose.randint(2, 4))
        kinds += [self.choose.choice(WRITERS)] * (seed % 4 == 0)
        self.parts, self.changes = zip(*(kind(self) for kind in kinds), strict=True)
        self.last_layer = self.learned()
        self.target = copy.deepcopy(self.last_layer).requires_grad_(False)
        self.optimizer = torch.optim.SGD(self.modules.parameters(), 0.02, 0.5, weight_decay=0.1)
        self.plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(self.optimizer, factor=0.5)

    def learned(self):
        return self.modules.append(layer(self.device))[-1]

    def update(self, x, config, scale):
        for part in self.parts:
            x = part(x)
        loss = (
            (self.last_layer(x.tanh()) * scale - self.target(x).detach() - config.shift)
            .square()
            .mean()
        )
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def run(self, update):
        """The results, and how many calls had a graph."""
        seen, replays = [], 0
        for self.call in range(CALLS):
            x = torch.randn(4, WIDTH, device=self.device)
            loss = update(x, self.config, np.float32(self.choose.random()))
            seen.append([loss, *(probe() for probe in self.probes)])
            replays += getattr(update, "captured", False)
            if self.choose.random() < 0.1:
                self.choose.choice(self.changes)()
        grads = [p.grad for p in self.modules.parameters()]
        draws = torch.rand(2, device=self.device), random.random(), np.random.rand()
        return (seen, self.modules.state_dict(), grads, draws), replays


@pytest.mark.parametrize("first_seed", range(0, 40, 10))
def test_captured_results_are_the_plain_ones(device, first_seed):
    replays = 0
    for seed in range(first_seed, first_seed + 10):
        world = World(seed, device)
        plain, _ = world.run(world.update)
        world = World(seed, device)
        captured, count = world.run(capture(world.update, device=device))
        torch.testing.assert_close(
            captured, plain, rtol=1e-3, atol=1e-5, msg=f"seed {seed}: {{}}".format
        )
        replays += count
    assert replays > 10 * CALLS / 4  # or staying eager would pass
