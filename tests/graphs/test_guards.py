"""Python state that a captured function reads or changes. Every program gives its plain result."""

import argparse
import collections
import contextvars
import copy
import dataclasses
import functools
import gc
import itertools
import multiprocessing
import operator
import os
import queue
import random
import threading
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn
from torch.utils.checkpoint import checkpoint

from rlbuffers import Hindsight, ReplayBuffer, capture
from tests.graphs.test_capture import both, filled_buffer, network, stepper

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

CALLS = 60
ROUNDING = {"rtol": 1e-3, "atol": 1e-5}
SCALE = 1.0
GET_VALUE = operator.attrgetter("value")


def stays_eager(program, device, *words):
    """`program(wrap)` has its plain result, after one warning that has these words."""
    outcomes, functions = [], []

    def captured(function):
        functions.append(capture(function, device=device))
        return functions[-1]

    with warnings.catch_warnings(record=True, action="always") as caught:
        for wrap in (lambda function: function, captured):
            torch.manual_seed(0), random.seed(0), np.random.seed(0)
            outcomes.append((program(wrap), torch.rand(2, device=device), random.random()))
    torch.testing.assert_close(*outcomes, **ROUNDING)
    (message,) = (str(w.message) for w in caught if "is not captured" in str(w.message))
    assert all(word in message for word in words), message
    assert not any(function.captured for function in functions)
    return message


def fused(function):
    """As the trainer and the SB3 classes capture, and as every function is on a GPU."""
    function._fuse = True
    return function


class Plain:
    value = 1.0

    def get(self):
        return self.value

    @property
    def through_property(self):
        return self.value


class Slotted:
    __slots__ = ("value",)


class Items(dict):
    __getattr__ = dict.__getitem__


@dataclasses.dataclass
class Settings:
    value: float = 1.0


def in_attribute(owner, read):
    """A function that reads a value, and one that sets it."""
    owner.value = 1.0
    return functools.partial(read, owner), functools.partial(setattr, owner, "value")


def in_item(container, key, read):
    container[key] = 1.0
    return functools.partial(read, container), functools.partial(container.__setitem__, key)


def in_closure():
    value = 1.0

    def put(new):
        nonlocal value
        value = new

    return lambda: value, put


def in_global():
    globals()["SCALE"] = 1.0
    return lambda: SCALE, functools.partial(globals().__setitem__, "SCALE")


def in_class():
    kind = type("Kind", (Plain,), {})
    return lambda: kind().value, functools.partial(setattr, kind, "value")


def in_default(box=[1.0]):  # noqa: B006
    box[0] = 1.0
    return lambda held=box: held[0], functools.partial(box.__setitem__, 0)


def in_method():
    owner = Plain()
    return lambda: owner.get(), lambda new: setattr(owner, "get", lambda: new)


def in_code():
    def read():
        return 1.0

    return read, lambda new: setattr(read, "__code__", eval(f"lambda: {new}").__code__)


def in_cached_config():
    config = functools.cache(Plain)
    return lambda: config().value, functools.partial(setattr, config(), "value")


def in_context():
    variable = contextvars.ContextVar("variable")
    variable.set(1.0)
    return lambda: variable.get(), variable.set


def in_environment():
    def put(new):
        os.environ["RLBUFFERS_TEST_VALUE"] = str(new)

    put(1.0)
    return lambda: float(os.environ.get("RLBUFFERS_TEST_VALUE")), put


def in_base_class():
    class Base:
        value = 1.0

    class Derived(Base):
        def get(self):
            return super().value

    return Derived().get, functools.partial(setattr, Base, "value")


def in_optimizer():
    optimizer = torch.optim.SGD([torch.ones(1)], 1.0)

    def read():
        return sum((lambda lr, **_: lr)(**group) for group in optimizer.param_groups)

    return read, functools.partial(optimizer.param_groups[0].__setitem__, "lr")


def by_pattern(settings):
    match settings:
        case Settings(value=value):
            return value


def in_object_of(nest, read, name="value", owner=None):
    owner = Plain() if owner is None else owner
    return functools.partial(read, nest(owner)), functools.partial(setattr, owner, name)


def by_local(owner):
    alias = owner
    return alias.value


def by_name(owners, name="value"):
    for owner in owners:
        return getattr(owner, name, 1.0)


def by_generator(owners):
    def each():
        yield from owners

    return sum(owner.value for owner in each())


Named = collections.namedtuple("Named", "owner")
PLACES = {
    "global": in_global,
    "closure": in_closure,
    "class": in_class,
    "default": in_default,
    "method": in_method,
    "code": in_code,
    "cached config": in_cached_config,
    "context variable": in_context,
    "environment": in_environment,
    "attribute": lambda: in_attribute(Plain(), lambda o: o.value),
    "helper": lambda: in_attribute(Plain(), lambda o: o.get()),
    "property": lambda: in_attribute(Plain(), lambda o: o.through_property),
    "local alias": lambda: in_attribute(Plain(), by_local),
    "getattr": lambda: in_attribute(Plain(), lambda o: getattr(o, "VALUE".lower())),
    "vars": lambda: in_attribute(Plain(), lambda o: vars(o)["value"]),
    "__dict__": lambda: in_attribute(Plain(), lambda o: o.__dict__.get("value")),
    "slots": lambda: in_attribute(Slotted(), lambda o: o.value),
    "namespace": lambda: in_attribute(argparse.Namespace(), lambda o: o.value),
    "simple namespace": lambda: in_attribute(types.SimpleNamespace(), lambda o: o.value),
    "module": lambda: in_attribute(types.ModuleType("settings"), lambda o: o.value),
    "function attribute": lambda: in_attribute(lambda: None, lambda o: o.value),
    "tensor attribute": lambda: in_attribute(torch.ones(1), by_local),
    "parameter attribute": lambda: in_object_of(
        lambda o: [o], lambda ps: by_name(ps, "x"), "x", nn.Parameter(torch.ones(1))
    ),
    "super": in_base_class,
    "match": lambda: in_attribute(Settings(), by_pattern),
    "globals()": lambda: (lambda: globals()["SCALE"], in_global()[1]),
    "dotted name": lambda: in_object_of(
        lambda o: types.SimpleNamespace(a=types.SimpleNamespace(b=o)),
        lambda config: functools.reduce(getattr, ["a", "b", "value"], config),
        owner=Settings(),
    ),
    "attrgetter": lambda: in_attribute(Settings(), lambda o: GET_VALUE(o)),
    "shared value": lambda: in_attribute(multiprocessing.Value("d"), lambda o: o.value),
    "group as keywords": in_optimizer,
    "thread local": lambda: in_attribute(threading.local(), lambda o: o.value),
    "asdict": lambda: in_attribute(Settings(), lambda o: dataclasses.asdict(o)["value"]),
    "copy": lambda: in_attribute(Settings(), lambda o: copy.copy(o).value),
    "OmegaConf": lambda: in_attribute(OmegaConf.create(), lambda o: o.value),
    "weak reference": lambda: in_attribute(Plain(), lambda o: weakref.ref(o)().value),
    "key": lambda: in_item({}, "a", lambda d: d["a"]),
    "get": lambda: in_item({}, "a", lambda d: d.get("a")),
    "keywords": lambda: in_item({}, "a", lambda d: (lambda a: a)(**d)),
    "item as attribute": lambda: in_item(Items(), "a", lambda d: d.a),
    "UserDict": lambda: in_item(collections.UserDict(), "a", lambda d: d["a"]),
    "last of a list": lambda: in_item([0, 0], 1, lambda items: items[-1]),
    "sum of a deque": lambda: in_item(collections.deque([0]), 0, sum),
    "array": lambda: in_item(np.ones(3), 1, lambda array: float(array[1])),
    "comprehension": lambda: in_object_of(lambda o: [o], lambda os: [o.value for o in os][0]),  # noqa: RUF015
    "getattr in a loop": lambda: in_object_of(lambda o: [o], by_name),
    "getattr of what is missing": lambda: in_object_of(
        lambda o: [o], lambda os: by_name(os, "x"), "x"
    ),
    "generator": lambda: in_object_of(lambda o: [o], by_generator),
    "values": lambda: in_object_of(lambda o: {1: o}, lambda d: next(iter(d.values())).value),
    "named tuple": lambda: in_object_of(Named, lambda named: named.owner.value),
    "set": lambda: in_object_of(lambda o: {o}, lambda owners: max(o.value for o in owners)),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_value_that_changes_is_captured_anew_wherever_it_lives(device, place):
    (read, put), one = PLACES[place](), torch.ones((), device=device)
    function = capture(lambda: one * read(), device=device, strict=True)
    for value in (1.0, 3.0, 0.25):
        if value != 1:
            put(value)
        assert [function().item() for _ in range(7)] == [value] * 7
        assert function.captured


def test_a_change_is_seen_in_an_object_that_is_written_all_the_time(device):
    """Python rewrites a hot loop's assignments, and the guards treat a busy object differently."""
    busy, quiet, one = Plain(), Plain(), torch.ones((), device=device)
    function = capture(lambda: one * busy.value * quiet.value, device=device, strict=True)
    for call in range(600):
        busy.calls, busy.value, quiet.value = call, 1 + call // 200, 1 + call // 150
        assert function().item() == busy.value * quiet.value
    assert function.captured


def test_a_gate_on_the_buffers_length_opens_and_then_replays(device):
    def program(wrap):
        buffer, model = filled_buffer(device), network(device)
        step = stepper(model, torch.optim.Adam(model.parameters(), 0.01))

        @wrap
        def update():
            if len(buffer) < 20:
                return None
            return step(buffer.sample(4).obs if buffer.capturable else torch.randn(4, 3))

        for n in range(9, 9 + CALLS):
            buffer.add([n] * 3, n, n, [n + 1] * 3, False, False)
            loss = update()
        return loss, model.state_dict()

    both(program, device, **ROUNDING)


@pytest.mark.parametrize(
    "read",
    [len, lambda b: b.stats()["added"], lambda b: b.gamma, lambda b: b.sampler.beta],
    ids=["len", "stats", "gamma", "beta"],
)
def test_a_number_of_the_buffers_is_guarded(device, read):
    from rlbuffers import Prioritized

    buffer, one = filled_buffer(device, sampler=Prioritized()), torch.ones(1, device=device)
    function = capture(lambda: one * read(buffer), device=device, strict=True)
    for n in (9, 10):
        assert [function().item() for _ in range(6)] == pytest.approx([read(buffer)] * 6)
        assert function.captured
        buffer.add([n] * 3, n, n, [n + 1] * 3, False, False)
        buffer.gamma = buffer.sampler.beta = 0.5


def test_a_counter_outside_chooses_among_graphs_by_its_tests(device):
    def program(wrap):
        agent = types.SimpleNamespace(step=0, total=torch.zeros(3, device=device))
        optimizers = [types.SimpleNamespace(step=lambda: agent.total[0].add_(1))]

        @wrap
        def update():
            for optimizer in optimizers:  # this `step` is not the counter
                optimizer.step()
            if agent.step % 4 == 0:
                agent.total[1] += agent.total[0]
            if not agent.step % 3 and agent.step > 30:
                agent.total[2] += 1

        for agent.step in range(200):
            update()
        return agent.total

    both(program, device)


def test_a_config_argument_is_guarded_and_a_numpy_number_is_an_input(device):
    @capture(device=device, strict=True)
    def function(x, config, scale):
        return x * config.value * scale

    one = torch.ones((), device=device)
    for config in (Plain(), types.SimpleNamespace(), Settings()):
        for config.value in (2.0, 3.0):
            for kind in (np.float32, np.float16):
                found = [function(one, config, kind(n)) for n in range(40)]
                assert torch.stack(found).tolist() == [config.value * n for n in range(40)]
                assert (function.captured, found[-1].dtype) == (True, torch.float32)


@pytest.mark.parametrize(
    "change",
    ["dropout", "list", "dict", "forward", "class", "hook", "pre-hook", "global", "grad", "step"],
)
def test_a_changed_module_or_a_new_hook_is_captured_anew(device, change):
    def program(wrap):
        model = network(device, nn.Dropout(0.1))
        listed, named = [nn.Linear(3, 3).to(device)], {"a": nn.Tanh()}
        step = stepper(model, optimizer := torch.optim.SGD(model.parameters(), 0.1))
        update, old = wrap(lambda x: step(named["a"](listed[0](x)))), [*listed, *named.values()]

        def halve(optimizer, *_):
            model[0].bias.data.mul_(0.5)

        changes = {
            "dropout": lambda: setattr(model[1], "p", 0.8),
            "list": lambda: listed.__setitem__(0, nn.Linear(3, 3).to(device)),
            "dict": lambda: named.update(a=nn.ReLU()),
            "forward": lambda: setattr(old[1], "forward", torch.sin),
            "class": lambda: setattr(old[1], "__class__", nn.Sigmoid),
            "hook": lambda: model[2].register_forward_hook(lambda m, x, y: 2 * y),
            "pre-hook": lambda: model.register_forward_pre_hook(lambda m, x: -x[0]),
            "global": lambda: nn.modules.module.register_module_forward_hook(lambda m, x, y: -y),
            "grad": lambda: model[0].weight.register_hook(lambda grad: -grad),
            "step": lambda: optimizer.register_step_post_hook(halve),
        }
        [update(torch.randn(4, 3, device=device)) for _ in range(10)]
        handle = changes[change]()
        [update(torch.randn(4, 3, device=device)) for _ in range(10)]
        if handle:
            handle.remove()
        return model.state_dict()

    both(program, device, **ROUNDING)


@pytest.mark.parametrize("change", ["module", "one more", "none", "parameter", "attribute"])
def test_a_change_deep_in_a_model_that_is_only_walked_is_seen(device, change):
    def program(wrap):
        inner = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Dropout(0.5))
        model = nn.Sequential(nn.Sequential(inner)).to(device)
        changes = {
            "module": (0, nn.Linear(2, 2).to(device)),
            "one more": (3, nn.Linear(2, 2).to(device)),
            "none": (1, None),
        }
        size = wrap(lambda: sum(weight.detach().sum() for weight in model.parameters()))
        ones = torch.ones((), device=device)
        rates = wrap(lambda: ones * sum(m.p for m in model.modules() if type(m) is nn.Dropout))
        found = [size() + rates() for _ in range(8)]
        if change == "parameter":
            inner[1].bias = nn.Parameter(torch.ones(2, device=device))
        elif change == "attribute":
            inner[2].p = 0.25
        else:
            inner.add_module(str(changes[change][0]), changes[change][1])
        return found + [size() + rates() for _ in range(8)]

    both(program, device)


def test_what_a_gradient_hook_reads_is_guarded(device):
    def program(wrap):
        model, (read, put) = network(device), in_closure()
        model[0].weight.register_hook(lambda grad: grad * read())
        update = wrap(stepper(model, torch.optim.SGD(model.parameters(), 0.1)))
        for call in range(16):
            put(1.0 if call < 8 else -3.0)
            update(torch.randn(4, 3, device=device))
        return model.state_dict()

    both(program, device, **ROUNDING)


@pytest.mark.gpu
def test_what_a_sampler_or_a_reward_function_reads_is_guarded():
    class Aged:
        age = 0

        def pick(self, buffer, count):
            return buffer.key_at(0, torch.full((count,), self.age, device="cuda")), None

    (read, put), sampler, steps = in_closure(), Aged(), np.arange(9.0)
    obs = {"achieved_goal": steps[:, None], "desired_goal": -steps[:, None]}
    relabel = Hindsight(lambda achieved, desired: achieved[:, 0] * read(), ratio=1)
    after = {name: goal + 1 for name, goal in obs.items()}
    flags = steps < 0
    buffer = ReplayBuffer.from_transitions(
        obs, steps, steps, after, flags, flags, sampler=sampler, relabel=relabel
    )
    draw = capture(lambda: buffer.sample(2).reward, strict=True)
    for sampler.age, scale, reward in [(0, 1.0, 9), (2, 1.0, 7), (2, 2.0, 14)]:
        put(scale)
        assert ([draw()[0].item() for _ in range(7)], draw.captured) == ([reward] * 7, True)


def test_a_size_that_grows_now_and_then_is_followed(device):
    def program(wrap):
        memory = types.SimpleNamespace(size=1)
        draw = wrap(lambda: torch.randint(memory.size, (9,), device=device))
        return [draw() for memory.size in (1 + call // 10 for call in range(CALLS))]

    both(program, device)


def test_sgd_with_momentum_takes_a_layer_that_is_unfrozen_later(device):
    def program(wrap):
        model = network(device)
        model[0].requires_grad_(False)
        update = wrap(stepper(model, torch.optim.SGD(model.parameters(), 0.1, 0.9)))
        for call in range(20):
            model[0].requires_grad_(call >= 10)
            update(torch.randn(4, 3, device=device))
        return model.state_dict()

    both(lambda wrap: program(lambda f: fused(wrap(f))), device, **ROUNDING)


def test_a_number_that_changes_its_type_is_captured_anew(device):
    settings, count = Plain(), torch.ones((), dtype=torch.int64, device=device)
    function = capture(lambda: count * settings.value, device=device, strict=True)
    for settings.value, dtype in [(2, torch.int64), (2.0, torch.float32)]:
        assert {function().dtype for _ in range(6)} == {dtype}


def test_a_float64_argument_keeps_its_precision_and_an_object_is_not_kept_alive(device):
    one, config = torch.ones((), dtype=torch.float64, device=device), Plain()
    function = capture(lambda scale, config: one * scale * config.value, device=device, strict=True)
    assert {function(np.float64(0.1), config).item() for _ in range(6)} == {0.1}
    reference = weakref.ref(config)
    del config
    assert reference() is None


def test_a_setting_of_a_scripted_module_is_guarded(device):
    with warnings.catch_warnings(action="ignore"):
        scripted, one = torch.jit.script(Scaling()), torch.ones((), device=device)
    function = capture(lambda: scripted(one), device=device, strict=True)
    for scripted.scale in (2.0, 3.0):
        assert {function().item() for _ in range(7)} == {scripted.scale}


@pytest.mark.parametrize("member", ["weight", "running_mean"])
@pytest.mark.parametrize("way", ["call", "walk", "attribute"])
def test_a_replaced_tensor_of_a_scripted_module_is_seen(device, way, member):
    def program(wrap):
        with warnings.catch_warnings(action="ignore"):
            model = torch.jit.script(nn.Sequential(nn.BatchNorm1d(2)).to(device).eval())
        norm, x = getattr(model, "0"), torch.ones(3, 2, device=device)
        ways = {
            "call": lambda: model(x).detach(),
            "walk": lambda: sum(t.detach() for t in [*model.parameters(), *model.buffers()]),
            "attribute": lambda: (norm.weight + norm.running_mean).detach(),
        }
        function = wrap(ways[way])
        found = [function() for _ in range(7)]
        setattr(norm, member, nn.Parameter(5 * x[0]) if member == "weight" else 5 * x[0])
        return found + [function() for _ in range(7)]

    both(program, device)


class Scaling(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = 1.0

    def forward(self, x):
        return x * self.scale


class Counting:
    def __init__(self, device):
        self.calls, self.losses, self.device = 0, [], device
        self.generator, self.own_random = np.random.default_rng(0), random.Random(0)
        self.actor, self.critics = network(device), [network(device) for _ in range(10)]
        self.optimizer = torch.optim.SGD(self.actor.parameters(), 0.1)
        self.step = stepper(self.actor, self.optimizer)
        self.plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(self.optimizer, patience=9)
        self.noise, self.cycle = nn.Dropout(), itertools.cycle([1.0] * 7 + [2.0])
        self.queue = queue.SimpleQueue()
        self.visits, self.state = np.zeros(2), torch.zeros(4, 3, device=device)

    def counter(self, x):
        self.calls += 1
        return self.step(x * (self.calls % 25 == 0))

    def python_random(self, x):
        return self.step(-x if random.random() < 0.1 else x)

    def own_generators(self, x):
        return self.step(
            -x if self.generator.random() < 0.1 else x * self.own_random.choice([1] * 9 + [2])
        )

    def numpy_choice(self, x):
        return sum(self.critics[i](x).detach() for i in np.random.choice(10, 2))

    def append(self, x):
        self.losses.append(self.step(x))
        return x * len(self.losses)

    def array(self, x):
        self.visits[0] += 1
        return x * float(self.visits[0] > 20)

    def iterator(self, x):
        return x * next(self.cycle)

    def recurrent(self, x):
        self.state = self.state + x
        return self.state

    def checkpointed(self, x):
        self.optimizer.zero_grad()
        checkpoint(lambda x: self.noise(self.actor(x)), x, use_reentrant=False).sum().backward()
        return self.actor[0].weight.grad.clone()

    def forked(self, x):
        with torch.random.fork_rng([0] if x.is_cuda else []):
            torch.manual_seed(1)
            return torch.rand_like(x)

    def own_seed(self, x):
        return torch.rand(3, device=x.device, generator=torch.Generator(x.device).manual_seed(1))

    def scheduled(self, x):
        self.plateau.step(1.0)
        return self.step(x)

    def given_rate(self, x):
        self.optimizer.param_groups[0]["lr"] = x.abs().mean() / 10
        return self.step(x)

    def passing_rate(self, x):
        self.optimizer.param_groups[0]["lr"] = 0.01
        loss = self.step(x)
        self.optimizer.param_groups[0]["lr"] = 0.1
        return loss

    def own_optimizer(self, x):
        return stepper(self.actor, torch.optim.Adam(self.actor.parameters()))(x)

    def clipped_data(self, x):
        self.optimizer.zero_grad(set_to_none=False)
        self.actor(x).sum().backward()
        for parameter in self.actor.parameters():
            parameter.grad.data = parameter.grad.clamp(-0.1, 0.1)
        self.optimizer.step()

    def queued(self, x):
        self.queue.put(self.step(x))

    def caught_error(self, x):
        try:
            return torch.linalg.cholesky(x[:1, :1])
        except RuntimeError:
            return x[:1, :1] * 0

    def rate(self, x):
        for group in self.optimizer.param_groups:
            group["lr"] *= 0.9
        return self.step(x)


CHANGES = {
    "counter": "changes self.calls",
    "python_random": "draws from random",
    "own_generators": "draws from self.",
    "numpy_choice": "draws from np.random",
    "append": "changes len(self.losses)",
    "array": "changes self.visits",
    "iterator": "takes from the iterator self.cycle",
    "recurrent": "reads the tensor in self.state, and then replaces it",
    "checkpointed": "preserve_rng_state=False",
    "forked": "with get_rng_state()",
    "own_seed": "with manual_seed()",
    "scheduled": "steps a learning rate's scheduler",
    "rate": "['lr'] within the call",
    "given_rate": "['lr'] within the call",
    "passing_rate": "lr within the call",
    "own_optimizer": "makes an optimiser",
    "clipped_data": "assigns to a tensor's .data",
    "queued": "calls put()",
    "caught_error": "linalg_cholesky",
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_function_that_changes_python_state_stays_eager(device, name):
    def program(wrap):
        agent = Counting(device)
        update = wrap(getattr(agent, name))
        results = [update(torch.randn(4, 3, device=device)) for _ in range(CALLS)]
        return results, agent.actor.state_dict(), agent.losses, agent.queue.qsize()

    stays_eager(program, device, CHANGES[name], ".py:")


def test_a_value_that_never_settles_is_named_and_takes_bounded_memory(device):
    schedule, one = types.SimpleNamespace(epsilon=0.0), torch.ones(1, device=device)
    function = capture(lambda: one * schedule.epsilon, device=device)
    with pytest.warns(RuntimeWarning, match="schedule.epsilon, which keeps changing") as caught:
        for schedule.epsilon in map(float, range(1000)):
            assert function().item() == schedule.epsilon
            assert sum(len(each.entries) for each in function._caches.values()) <= 3
    assert (len(caught), function.captured) == (1, False)
    assert ({function().item() for _ in range(1000)}, function.captured) == ({999}, True)


def test_a_hook_that_counts_is_called_and_its_removal_lets_replays_go_on(device):
    model, seen, x = network(device), [], torch.ones(1, 3, device=device)
    forward = capture(torch.no_grad()(lambda: model(x)), device=device)
    [forward() for _ in range(10)]
    hook = model[0].register_forward_hook(lambda *_: seen.append(None))
    with hook, pytest.warns(RuntimeWarning, match="changes seen"):
        [forward() for _ in range(50)]
    forward()
    assert (len(seen), forward.captured) == (50, True)


def test_a_dropped_owner_is_freed_without_another_call(device):
    agent = types.SimpleNamespace(inner=Counting(device))
    function = capture(lambda x: agent.inner.step(x), device=device, strict=True)
    [function(torch.ones(4, 3, device=device)) for _ in range(6)]
    references = [weakref.ref(each) for each in (agent.inner, agent.inner.critics[0])]
    agent.inner = None
    gc.collect()
    assert [reference() for reference in references] == [None, None]
