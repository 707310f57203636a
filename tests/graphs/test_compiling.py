"""`capture(compile=True)` gives the plain function's results."""

import functools
import gc
import types
import weakref

import pytest
import torch
from torch import nn

from rlbuffers import Field, Prioritized, ReplayBuffer, capture
from rlbuffers.ops import BadIndexError, CudnnConv2d, SafeEmbedding, check
from rlbuffers.ops.inductor import compile_operators
from tests.graphs.test_capture import filled_buffer
from tests.graphs.test_random_programs import World

pytestmark = pytest.mark.filterwarnings("error:.*not compiled")

ROUNDING = {"rtol": 1e-3, "atol": 1e-5}
CALLS = 12  # enough for several compiled replays


def compiled(function, device):
    return capture(function, device=device, compile=True)


def plain(function, device):
    return function


def assert_plain_results(program, device, **tolerances):
    """`program(wrap)` returns its wrapped function and its outcome."""
    outcomes = []
    for wrap in (plain, compiled):
        torch.manual_seed(0)
        function, outcome = program(functools.partial(wrap, device=device))
        outcomes.append(outcome)
    assert function.compiled
    torch.testing.assert_close(*outcomes, **ROUNDING | tolerances)


def regression(wrap, device, calls=CALLS):
    """Its update has random numbers, statistics, a constant, a result and a stored tensor."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.to(device).parameters(), 0.003)
    state = types.SimpleNamespace()

    @wrap
    def update(x):
        optimizer.zero_grad()
        error = model(x + torch.randn_like(x)) - torch.tensor(2.0).add_(1) * x.sum()
        state.largest = error.detach().abs().max()
        (loss := error.square().mean()).backward()
        optimizer.step()
        return loss.detach()

    losses = [(update(torch.rand(6, 3).to(device)), state.largest) for _ in range(calls)]
    gradients = [parameter.grad for parameter in model.parameters()]
    return update, (losses, model.state_dict(), gradients, torch.rand(2, device=device))


def test_results_state_gradients_and_random_numbers_are_the_plain_ones(device):
    past_an_audit = 20
    assert_plain_results(lambda wrap: regression(wrap, device, past_an_audit), device, atol=1e-4)


@pytest.mark.filterwarnings("ignore:.*is not captured")
@pytest.mark.parametrize("seed", [1, 2, 3])
def test_a_random_program_gives_its_plain_results(device, compiler, seed):
    compiler.compile = compile_operators
    world = World(seed, device)
    expected, _ = world.run(world.update)
    world = World(seed, device)
    torch.testing.assert_close(world.run(compiled(world.update, device))[0], expected, **ROUNDING)
    assert compiler.count


@pytest.mark.filterwarnings("ignore:.*is not captured")
def test_segments_of_many_random_programs_give_the_plain_results(device, compiler):
    for seed in range(20):
        world = World(seed, device)
        expected, _ = world.run(world.update)
        world = World(seed, device)
        found, _ = world.run(compiled(world.update, device))
        torch.testing.assert_close(found, expected, **ROUNDING, msg=f"seed {seed}: {{}}".format)
    assert compiler.count > 10


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.Adam, {"weight_decay": 0.5, "betas": (0.5, 0.9), "eps": 0.01}),
        (torch.optim.AdamW, {"weight_decay": 0.5}),
        (torch.optim.Adam, {"amsgrad": True, "maximize": True}),
    ],
)
def test_adam_takes_its_own_steps_at_a_changing_rate(device, compiler, kind, options):
    def program(wrap):
        weight = torch.randn(5, device=device, requires_grad=True)
        optimizer = kind([weight], fused=True, **options)

        @wrap
        def update(x):
            optimizer.zero_grad()
            (weight * x).sin().sum().backward()
            optimizer.step()

        for call in range(CALLS):
            optimizer.param_groups[0]["lr"] = 0.1 / (1 + call)
            update(torch.randn(5).to(device))
        return update, (weight, optimizer.state[weight])

    assert_plain_results(program, device, rtol=1e-5, atol=1e-6)


def test_views_of_one_block_are_read_and_written(device):
    def program(wrap):
        block = torch.zeros(64, dtype=torch.uint8, device=device)
        floats, count = block[:32].view(torch.float32), block[32:40].view(torch.int64)
        first, second = floats[:6], floats[2:]

        @wrap
        def work(x):
            first.add_(x.sum())
            second[1::2].mul_(0.5)
            count.add_(1)
            return (first * second).view(2, 3).t_().add_(1).sin() * count + 1

        return work, ([work(torch.rand(2).to(device)) for _ in range(CALLS)], floats, count)

    assert_plain_results(program, device)


@pytest.mark.parametrize(
    "saved",
    [torch.clone, lambda x: x.clone().t()],
    ids=["clone", "view"],
)
def test_an_old_value_is_kept_though_the_state_is_still_when_it_is_checked(device, saved):
    def program(wrap):
        done, was_done = torch.zeros(2, 2, device=device), torch.zeros(2, 2, device=device)

        @wrap
        def step(now):
            old = saved(done)
            done.copy_(now)
            was_done.copy_(old)

        flags = (torch.full((2, 2), float(call == 9), device=device) for call in range(CALLS))
        return step, [(step(now), was_done.clone()) for now in flags]

    assert_plain_results(program, device)


TICKS = {}


@torch.library.custom_op("tests::tick", mutates_args=())
def tick(device: str) -> None:
    TICKS[device].add_(1)


def test_an_operator_without_tensors_and_an_assertion_are_kept(device, compiler):
    TICKS[device.type] = ticks = torch.zeros((), device=device)

    def work(x):
        tick(device.type)
        torch._assert_async((x.abs() * 2 + 1 < 100).all())

    work = compiled(work, device)
    [work(torch.ones(2, device=device)) for _ in range(CALLS)]
    assert (ticks.item(), work.compiled) == (CALLS, True)
    if device.type == "cpu":  # on a GPU, it would end the context
        with pytest.raises(RuntimeError, match=r"nonzero|ssert"):
            work(torch.full((2,), 99.0))


def test_a_gradient_that_is_only_rounding_does_not_fail_the_check(device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 1)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def update(x):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    update = compiled(update, device)
    [update(torch.randn(32, 3, device=device)) for _ in range(CALLS)]
    assert update.compiled


def test_batch_norm_of_an_input_that_needs_no_gradient(device):
    def program(wrap):
        torch.manual_seed(0)
        norm = nn.BatchNorm1d(3).to(device)
        weights = list(norm.parameters())
        update = wrap(lambda x: torch.autograd.grad((x * norm(x)).sum(), weights))
        return update, [update(torch.rand(4, 3).to(device)) for _ in range(CALLS)]

    assert_plain_results(program, device)


def test_a_function_that_already_calls_torch_compile(device):
    def program(wrap):
        inner = torch.compile(lambda x: (x.sin() + 1).square())
        outer = wrap(lambda x: inner(x * 2).sum(0))
        return outer, [outer(torch.rand(4, 3).to(device)) for _ in range(CALLS)]

    assert_plain_results(program, device)


def test_a_recurrent_layer_stays_as_it_is(device, compiler):
    def program(wrap):
        lstm = nn.LSTM(3, 4).to(device)
        optimizer = torch.optim.Adam(lstm.parameters(), 0.01, fused=True)

        @wrap
        def update(x):
            optimizer.zero_grad()
            (lstm(x.sin() * 2 + 1)[0] - 1).square().mean().backward()
            optimizer.step()

        [update(torch.rand(5, 2, 3).to(device)) for _ in range(CALLS)]
        return update, lstm.state_dict()

    assert_plain_results(program, device, atol=1e-4)


@pytest.mark.gpu
def test_the_draw_our_layers_and_the_priorities_stay_in_the_one_graph():
    fields = {"obs": Field((4, 20, 20), "uint8"), "action": Field((), "int64")}

    def program(wrap):
        buffer = ReplayBuffer(99, fields, device="cuda", seed=0, sampler=Prioritized())
        frames = torch.randint(256, (31, 4, 20, 20), dtype=torch.uint8)
        for n in range(30):
            buffer.add(frames[n], n % 5, n / 30, frames[n + 1], False, False)
        conv = CudnnConv2d(
            4, 8, 8, 4, activation="relu", input_scale=1 / 255, workspace_limit=2**24
        )
        model = nn.ModuleList([conv, SafeEmbedding(5, 128)]).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)

        @wrap
        def update():
            batch = buffer.sample(16)
            error = (conv(batch.obs).flatten(1) * model[1](batch.action)).mean(1) - batch.reward
            optimizer.zero_grad()
            (batch.weight * error.square()).mean().backward()
            optimizer.step()
            buffer.update_priorities(batch.key, error.detach())
            return batch.key

        keys = [update() for _ in range(CALLS)]
        assert conv.explain().startswith("cudnn:")
        return update, (keys, model.state_dict(), buffer.priorities(buffer.keys()))

    assert_plain_results(program, "cuda", atol=1e-3)


@pytest.mark.gpu
def test_a_bad_index_is_reported_from_compiled_code():
    table = SafeEmbedding(5, 2).cuda().requires_grad_(False)
    look_up = compiled(lambda x: table(x * 2 + 1 - x).sin().sum() * 2, "cuda")
    [look_up(torch.tensor([0, 3], device="cuda")) for _ in range(CALLS)]
    assert look_up.compiled
    look_up(torch.tensor([0, 4], device="cuda"))
    with pytest.raises(BadIndexError, match="5"):
        check()


@pytest.mark.gpu
def test_a_device_writer_stores_what_compiled_code_has_made():
    def program(wrap):
        buffer = filled_buffer("cuda", storage="device", writer="device")
        obs = torch.full((3,), 9.0, device="cuda")

        @wrap
        def step():
            following, never = (obs + 1).sqrt().square(), obs.sum() < 0
            buffer.add(obs, obs.argmax() * 0, obs.sum() * 2, following, never, never)
            obs.copy_(following)

        [step() for _ in range(CALLS)]
        batch = buffer.get(buffer.keys())
        return step, (batch.obs, batch.next_obs, batch.reward)

    assert_plain_results(program, "cuda")


def test_a_gradient_that_the_caller_holds_is_not_overwritten(device, compiler):
    compiler.compile = compile_operators
    weight = torch.ones(2, device=device, requires_grad=True)

    def differentiate(x):
        weight.grad = None
        (weight * x).square().sum().backward()

    differentiate = compiled(differentiate, device)
    [differentiate(torch.ones(2, device=device)) for _ in range(CALLS)]
    gc.collect()
    assert differentiate.compiled and compiler.count == 1
    held = weight.grad.view(2)
    differentiate(torch.full((2,), 3.0, device=device))
    assert (held.tolist(), weight.grad.tolist()) == ([2, 2], [18, 18])


@pytest.mark.gpu
def test_compiled_code_does_not_keep_a_buffer_alive():
    buffers = [filled_buffer("cuda", storage="device")]
    total = compiled(lambda: (buffers[0].sample(4).obs.sin() + 1).sum(), "cuda")
    [total() for _ in range(CALLS)]
    assert total.compiled
    dropped = weakref.ref(buffers.pop())
    gc.collect()
    assert dropped() is None


def test_a_value_that_has_changed_is_compiled_again_once_it_lasts(device, compiler, monkeypatch):
    monkeypatch.setattr("rlbuffers.graphs.captured.REPLAYS_THAT_REPAY_COMPILING", 50)
    settings, one = types.SimpleNamespace(), torch.ones((), device=device)
    scale = compiled(lambda x: (x * settings.factor + 1).relu(), device)
    for settings.factor, calls in ((1.0, 30), (2.0, 30), (3.0, 30), (4.0, 30), (5.0, 70)):
        assert [scale(one).item() for _ in range(calls)] == [settings.factor + 1] * calls
    assert (compiler.count, scale.compiled) == (3, True)


def test_a_second_process_finds_the_code_on_disk(device):
    from torch._dynamo.utils import counters

    for _ in range(2):
        counters.clear()
        work = compiled(lambda x: (x.cos() + 3).square(), device)
        [work(torch.ones(7, device=device)) for _ in range(CALLS)]
    assert (counters["inductor"]["fxgraph_cache_hit"], work.compiled) == (1, True)
