"""A captured function beside the plain one, on the CPU and on a GPU."""

import collections
import copy
import dataclasses
import gc
import pickle
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from rlbuffers import Field, Prioritized, ReplayBuffer, capture
from rlbuffers.graphs.captured import MAX_GRAPHS, Captured
from tests.gpu_tools import keep_busy, profiled
from tests.ops.conftest import run_python

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def both(program, device, **tolerance):
    """Runs `program(wrap)` plainly and captured, and compares what it returns and draws."""
    outcomes, functions = [], []

    def captured(function):
        functions.append(capture(function, device=device, strict=True))
        return functions[-1]

    for wrap in (lambda function: function, captured):
        torch.manual_seed(0)
        outcomes.append((program(wrap), torch.rand(2, device=device), torch.rand(2)))
    torch.testing.assert_close(*outcomes, **tolerance)
    assert all(function.captured for function in functions)


def network(device, *middle):
    return nn.Sequential(nn.Linear(3, 8), *middle, nn.Tanh(), nn.Linear(8, 1)).to(device)


def stepper(model, optimizer):
    def update(x):
        loss = (model(x) - torch.randn_like(x[:, :1])).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return update


OPTIMIZERS = {
    "Adam": torch.optim.Adam,
    "fused": lambda parameters, lr: torch.optim.Adam(parameters, lr, fused=True),
    "AdamW": lambda parameters, lr: torch.optim.AdamW(parameters, lr, weight_decay=0.5),
    "SGD": lambda parameters, lr: torch.optim.SGD(parameters, lr, momentum=0.9),
    "RMSprop": torch.optim.RMSprop,
    "NAdam": torch.optim.NAdam,
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_update_follows_its_schedule_and_its_optimizer_saves_as_a_plain_one(device, name):
    def program(wrap):
        model = network(device)
        optimizer = OPTIMIZERS[name](model.parameters(), 0.01)
        own = {**optimizer.param_groups[0], "params": [0, 1, 2, 3]}
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
        update, losses = wrap(stepper(model, optimizer)), []
        for _ in range(12):
            losses.append(update(torch.randn(4, 3, device=device)))
            schedule.step()
        assert optimizer.state_dict()["param_groups"] == [
            own | {"lr": 0.000625, "initial_lr": 0.01}
        ]
        return losses, model.state_dict(), [p.grad for p in model.parameters()]

    both(program, device, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    "change", ["state", "betas", "optimizer", "model", "weights", "tensor", "layer"]
)
def test_whatever_is_replaced_is_captured_anew(device, change):
    def program(wrap):
        model, scale = network(device), torch.ones((), device=device)
        optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=True)
        target = copy.deepcopy(model).requires_grad_(False)
        update = wrap(lambda x: stepper(model, optimizer)(x * scale) + target(x).mean())
        losses = []
        for step in range(16):
            losses.append(update(torch.randn(4, 3, device=device)))
            if step == 1:
                early = copy.deepcopy(optimizer.state_dict())
            if step != 8:
                continue
            kept = optimizer.state_dict(), optimizer, target, target[0], scale  # these live on
            if change == "state":
                optimizer.load_state_dict(early)
            elif change == "betas":
                optimizer.param_groups[0]["betas"] = (0.1, 0.5)
            elif change == "optimizer":
                optimizer = torch.optim.SGD(model.parameters(), 0.1)
            elif change == "model":
                target = copy.deepcopy(model).requires_grad_(False)
            elif change == "layer":
                target[0] = nn.Linear(3, 8).to(device).requires_grad_(False)
            elif change == "weights":
                target[0].weight.data = torch.ones(8, 3, device=device)
            else:
                scale = scale * 3
        return losses, model.state_dict(), len(kept)

    both(program, device, rtol=1e-3, atol=1e-5)


def test_each_training_flag_has_its_graph_and_flags_set_inside_are_set_again(device):
    def program(wrap):
        model, seen = network(device, nn.BatchNorm1d(8), nn.Dropout()), []
        forward = wrap(torch.no_grad()(lambda x: model(x)))
        act = wrap(torch.no_grad()(lambda x: model.eval()(x)))
        for step in range(16):
            model.train(step % 2 == 0)
            seen += [f(torch.randn(4, 3, device=device)) for f in (forward, act)]
            assert not any(module.training for module in model)
        return seen, model.state_dict()

    both(program, device)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_reach_an_optimizer_outside_and_add_up_over_calls(device, set_to_none):
    def program(wrap):
        model, log_scale = network(device), torch.zeros((), device=device, requires_grad=True)
        optimizer = torch.optim.SGD([*model.parameters(), log_scale], 0.1)
        backward = wrap(lambda x: (model(x) * log_scale.exp()).square().mean().backward())
        for _ in range(10):
            optimizer.zero_grad(set_to_none)
            for _ in range(3):
                backward(torch.randn(4, 3, device=device))
            optimizer.step()
        return model.state_dict(), log_scale

    both(program, device)


def test_a_flag_chooses_the_graph_and_gradients_left_by_another_harm_nothing(device):
    def program(wrap):
        actor, critic = nn.Linear(3, 3).to(device), network(device)
        actor_optimizer = torch.optim.Adam(actor.parameters(), 0.01)
        update_critic = stepper(critic, torch.optim.Adam(critic.parameters(), 0.01))

        @wrap
        def update(x, with_actor):
            if with_actor:  # it adds to the gradients that the critic got in the call before
                actor_optimizer.zero_grad()
                critic(actor(x)).mean().backward()
                actor_optimizer.step()
            return update_critic(x)

        losses = [update(torch.randn(4, 3, device=device), i % 2 == 0) for i in range(20)]
        return losses, actor.state_dict(), critic.state_dict()

    both(program, device, rtol=1e-3, atol=1e-5)


def test_distributions_generators_autocast_and_inner_captures_work(device, validating):
    def program(wrap):
        model, generator = network(device), torch.Generator(device).manual_seed(1)
        inner = capture(lambda x: x + 1, device=device)

        @wrap
        @torch.no_grad()
        def act(x):
            normal = torch.distributions.Normal(model(inner(x)).float(), torch.ones_like(x))
            noise = torch.rand(3, device=device, generator=generator)
            return normal.log_prob(normal.rsample()) + noise

        results = []
        for _ in range(8):
            with torch.autocast(device.type, torch.bfloat16):
                results.append(act(torch.ones(2, 3, device=device)))
            model[0].weight.data.mul_(2)
        return results

    both(program, device)
    with pytest.raises(ValueError, match="scale"):
        torch.distributions.Normal(0.0, -1.0)


def test_inference_mode_works_inside_and_outside(device):
    def program(wrap):
        model = network(device)
        inside, outside = wrap(torch.inference_mode()(lambda x: model(x))), wrap(lambda x: model(x))
        results = [inside(torch.randn(2, 3, device=device)) for _ in range(7)]
        with torch.inference_mode():
            return results + [outside(torch.randn(2, 3, device=device)) for _ in range(7)]

    both(program, device)


@dataclasses.dataclass
class Pair:
    first: object
    second: object


def test_any_nest_of_arrays_goes_in_and_results_are_the_callers(device):
    Point = collections.namedtuple("Point", "x name")

    @capture(device=device, strict=True)
    def function(obs, *, more):
        assert (obs["a"].device.type, more.name) == (device.type, "text")
        return Pair({"same": obs["a"]}, obs["b"].first + obs["b"].second + more.x)

    results = []
    for n in range(8):
        backwards, constant = np.array([n, 0.5])[::-1], np.broadcast_to(np.int16(n), 2)
        nest = {"a": backwards, "b": Pair(constant, torch.tensor(n, device=device))}
        results.append(function(nest, more=Point(torch.ones(1), "text")))
    assert function.captured
    assert [r.first["same"].tolist() for r in results] == [[0.5, n] for n in range(8)]
    assert [r.second.tolist() for r in results] == [[2 * n + 1] * 2 for n in range(8)]


@pytest.mark.parametrize("convert", [np.ones, torch.ones])
def test_a_change_to_a_container_reaches_the_caller(device, convert):
    @capture(device=device)
    def function(x, state, log):
        state["pair"].first = state["pair"].first + x
        log.append(len(log))

    state, log = {"pair": Pair(torch.zeros(1, device=device), "kept")}, []
    pair = state["pair"]
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(8):
            function(convert(1), state, log)
    assert (pair.first.item(), pair.second, state["pair"] is pair) == (8, "kept", True)
    assert (log, function.captured) == (list(range(8)), False)
    assert not caught  # a list that grows is a new kind of call each time
    advance = capture(lambda state: state.update(h=state["h"] + 1), device=device, strict=True)
    state = {"h": torch.zeros((), device=device)}
    with pytest.raises(RuntimeError, match="changes a dict"):
        for _ in range(8):
            advance(state)
    assert state["h"] == 4


def test_a_method_follows_its_modules_flag_and_attributes(device):
    class Noisy(nn.Module):
        def act(self, x):
            return nn.functional.dropout(x, 0.5, self.training) + self.offset

    def program(wrap):
        module, results = Noisy(), []
        offsets = [torch.full((9,), n, device=device) for n in (1.0, 2.0, 3.0)]
        act = wrap(module.act)
        for offset, training in zip(offsets, (True, True, False), strict=True):
            module.offset = offset
            results += [act(offsets[0]) for _ in range(6)]
            module.train(training)
            results += [act(offsets[0]) for _ in range(6)]
        return results

    both(program, device)


class Scaler(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale = torch.tensor(scale)

    @capture(device="cpu")
    def scaled(self, x):
        return x * self.scale


def test_each_instance_and_each_copy_has_its_own_graphs():
    first, second, one = Scaler(2.0), Scaler(3.0), torch.ones(())
    assert [(first.scaled(one), second.scaled(one)) for _ in range(6)] == [(2, 3)] * 6
    assert first.scaled.captured
    for twin in (copy.copy(first), copy.deepcopy(first), pickle.loads(pickle.dumps(first))):
        twin.scale = torch.tensor(5.0)
        assert (twin.scaled(one), first.scaled(one)) == (5, 2)


def test_ever_new_shapes_and_values_stay_right_with_few_graphs(device):
    function = capture(lambda x, scale: x.sum() * scale, device=device)
    for _ in range(6):
        function(np.ones(1), 7)
    with pytest.warns(RuntimeWarning, match="32 different shapes") as caught:
        assert all(function(np.ones(n), n / 2) == n * n / 2 for n in range(200))
    assert (len(caught), len(function._caches), function.captured) == (1, MAX_GRAPHS, False)
    assert (function(np.ones(1), 7), function.captured) == (7, True)


def filled_buffer(device, **options):
    fields = {"obs": Field((3,), "float32"), "action": Field((), "int64")}
    buffer = ReplayBuffer(99, fields, device=device, seed=0, **options)
    for n in range(9):
        buffer.add([n] * 3, n, n, [n + 1] * 3, False, False)
    return buffer


def obstacles(device):
    """For each: the words of its reason, and a function of `x` that does some work."""
    total, array, counter = torch.zeros((), device=device), np.ones(1), iter(range(99))
    elsewhere, host = torch.zeros(1), filled_buffer(device, storage="host")
    buffer, state = filled_buffer(device), [torch.zeros(1, device=device)]
    model = network(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    update = stepper(model, optimizer)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [7])

    def rebind(x):
        state[0] = state[0] + 1
        return state[0]

    def add(x):
        buffer.add([0] * 3, 0, 0, [0] * 3, True, False)
        return total.add_(1) + 0

    return {
        "item": ("on the host, with item()", lambda x: x * update(x).item()),
        "mask": ("indexes with a mask", lambda x: x[x > 0].sum()),
        "numpy": ("NumPy array", lambda x: x + torch.from_numpy(array).to(device)),
        "counter": ("the iterator counter", lambda x: x * next(counter)),
        "rebind": ("tensor in state[0], and then replaces it", rebind),
        "host storage": ('storage="host"', lambda x: host.sample(4).reward),
        "add": ("Adding to a buffer", add),
        "in place": ("argument x in place", lambda x: x.data.mul_(2) + 0),
        "grad": ("requires grad", lambda x: model(x)),
        "schedule": ("learning rate", lambda x: (update(x), schedule.step())[0]),
        "other device": ("works on cpu", lambda x: (elsewhere.add_(1), x + 0)[1]),
        "unseen wait": ("capture failed", lambda x: (update(x), torch.cuda.synchronize())[0]),
    }


ON_ANY = "item,mask,numpy,counter,rebind,host storage,add,in place,grad,schedule".split(",")  # noqa: SIM905


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *(("cpu", name) for name in ON_ANY),
        *(
            pytest.param("cuda", name, marks=pytest.mark.gpu)
            for name in (*ON_ANY, "other device", "unseen wait")
        ),
    ],
)
def test_what_cannot_be_captured_runs_as_the_plain_function_and_says_why(kind, name):
    def outcome(wrap):
        torch.manual_seed(0)
        reason, function = obstacles(torch.device(kind))[name]
        function, inputs = wrap(function), [torch.randn(4, 3, device=kind) for _ in range(9)]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            results = [function(x).detach().clone() for x in inputs]
        ours = [str(w.message) for w in caught if "is not captured" in str(w.message)]
        return (results, inputs, torch.rand(2, device=kind)), [reason in text for text in ours]

    (plain, _), (ours, warned) = outcome(lambda f: f), outcome(capture(device=kind))
    torch.testing.assert_close(ours, plain, rtol=1e-4, atol=1e-5)
    assert warned == ([] if kind == "cpu" and name in ("host storage", "add") else [True])
    with pytest.raises(RuntimeError, match="cannot be captured") as error:
        outcome(capture(device=kind, strict=True))
    assert obstacles(torch.device(kind))[name][0] in str(error.value)
    both(lambda wrap: [f() for f in [wrap(lambda: torch.rand(2, device=kind))] * 7], kind)


def test_settings_that_change_at_every_step_are_given_up(device):
    model = network(device)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 99)  # it moves the betas too
    update = capture(stepper(model, optimizer), device=device, strict=True)
    with pytest.raises(RuntimeError, match=r"keeps changing.*cycle_momentum=False"):
        for _ in range(20):
            update(torch.ones(4, 3, device=device))
            schedule.step()


@pytest.mark.parametrize("reads_old_gradients", [False, True])
def test_an_unchecked_repeat_is_a_call(device, reads_old_gradients):
    def program(wrap):
        model, x = network(device), torch.ones(4, 3, device=device)
        optimizer, seen = torch.optim.Adam(model.parameters(), 0.01, fused=True), x.new_zeros(1)

        @wrap
        def update():
            if reads_old_gradients and model[-1].bias.grad is not None:
                seen.add_(model[-1].bias.grad)
            return stepper(model, optimizer)(x)

        losses, repeat = [], update.repeat_unchecked if isinstance(update, Captured) else update
        for step in range(20):
            optimizer.param_groups[0]["lr"] = 0.001 * step
            losses.append(repeat())
        return losses, seen

    both(program, device, rtol=1e-3, atol=1e-5)


def test_an_error_inside_leaves_the_optimizer_as_it_was(device):
    model = network(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.01, fused=True)
    optimizer.register_step_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        capture(stepper(model, optimizer), device=device)(np.ones((4, 3), np.float32))
    assert [optimizer.param_groups[0][key] for key in ("lr", "capturable")] == [0.01, False]


@pytest.mark.gpu
def test_replays_draw_and_set_priorities_and_do_not_hold_the_buffer():
    def program(wrap):
        buffer = filled_buffer("cuda", sampler=Prioritized())

        @wrap
        def update():
            batch = buffer.sample(8)
            buffer.update_priorities(batch.key, batch.reward * torch.rand(8, device="cuda"))
            return batch

        batches = []
        for n in range(9, 19):
            batches.append(dict(update()))
            buffer.add([n] * 3, n, n, [n + 1] * 3, False, False)
        storage = weakref.ref(buffer._storage.engine)
        buffer = None
        gc.collect()
        assert storage() is None
        return batches

    both(program, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("size", [4, 100_000])
def test_a_replay_is_one_copy_and_its_arguments_may_change_at_once(size):
    function = capture(lambda a, b: a.sum() + b.sum())
    a, b = np.zeros(size, np.float32), torch.zeros(2, dtype=torch.int64)
    for _ in range(6):
        function(a, b)
    assert profiled(lambda: function(a, b)) == (1, [])
    keep_busy(100)
    results = [function(a.__iadd__(1), b.add_(1)) for _ in range(3)]
    assert torch.stack(results).tolist() == [n * (size + 2) for n in (1, 2, 3)]


@pytest.mark.gpu
def test_a_write_to_an_array_reaches_the_caller():
    function, array = capture(lambda x: x.add_(1).sum()), np.zeros(2)
    with pytest.warns(RuntimeWarning, match="argument x in place"):
        assert [function(array).item() for _ in range(6)] == [2, 4, 6, 8, 10, 12]


@pytest.mark.gpu
def test_cuda_malloc_async_stays_eager_and_torchs_own_graphs_work():
    program = """
import torch, warnings
from rlbuffers import capture
from tests.gpu_tools import capture as graph_of
from tests.graphs.test_capture import filled_buffer
buffer = filled_buffer("cuda")
draw = capture(lambda: buffer.sample(4).steps.sum())
with warnings.catch_warnings(record=True) as caught:
    print([draw().item() for _ in range(7)], *(w.message for w in caught))
graph, batch = graph_of(lambda: buffer.sample(4))
graph.replay()
print(batch.steps.tolist())
"""
    output = run_python(program, PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")
    assert output.startswith(str([4] * 7))
    assert "cudaMallocAsync" in output
    assert output.strip().endswith("[1, 1, 1, 1]")
