"""Where compiling fails, disagrees or is interrupted, the plain results stand."""

import copy
import functools
import signal

import pytest
import torch

from tests.graphs.test_compiling import CALLS, ROUNDING, compiled, regression

pytestmark = pytest.mark.filterwarnings("error:.*not compiled")


def test_a_precision_that_is_set_inside_keeps_the_plain_graph(device, compiler):
    def product(x):
        torch.set_float32_matmul_precision("high")
        result = (x @ x).sin() + 1
        torch.set_float32_matmul_precision("highest")
        return result

    product = compiled(product, device)
    with pytest.warns(RuntimeWarning, match="a flag of torch.backends"):
        [product(torch.ones(2, 2, device=device)) for _ in range(CALLS)]


def test_ctrl_c_during_the_check_lets_the_call_end(device, compiler):
    first, second = torch.zeros(2, device=device), torch.zeros(2, device=device)

    def interrupting(function, tensors):
        compiler.compile = lambda function, tensors: function
        return lambda *arguments: (signal.raise_signal(signal.SIGINT), function(*arguments))

    def count():
        noise = torch.bernoulli(first.add_(1).mul(0).add(0.5))  # between two segments
        second.add_(noise * 0 + 1)

    count, compiler.compile = compiled(count, device), interrupting
    with pytest.raises(KeyboardInterrupt):
        [count() for _ in range(CALLS)]
    assert (compiler.count, first.tolist()) == (2, second.tolist())


@pytest.mark.gpu
def test_a_kernel_without_an_operator_keeps_the_plain_graph():
    import triton
    import triton.language as tl

    @triton.jit
    def count(total_ptr):
        tl.store(total_ptr, tl.load(total_ptr) + 1)

    total = torch.zeros(1, device="cuda")
    kernel = count[(1,)]

    def work(x):
        kernel(total)
        return (x.sin() + 1).square()

    work = compiled(work, "cuda")
    with pytest.warns(RuntimeWarning, match="a kernel without an operator"):
        [work(torch.ones(2, device="cuda")) for _ in range(20)]
    assert (total.item(), work.captured, work.compiled) == (20, True, False)


def without_a_compiler(function, tensors):
    raise RuntimeError("no C++ compiler\nand a long log")


def with_a_wrong_result(function, tensors):
    return lambda *arguments: (function(*arguments), arguments[-1].add_(1))


def without_any_work(function, tensors):
    return lambda *arguments: None


def with_a_crash(function, tensors):
    return lambda *arguments: 1 / 0


@pytest.mark.parametrize(
    ("faulty", "cause"),
    [
        (without_a_compiler, r"RuntimeError: no C\+\+ compiler$"),
        (with_a_wrong_result, "other results than the trace"),
        (without_any_work, "other results than the trace"),
        (with_a_crash, "ZeroDivisionError"),
    ],
)
def test_the_plain_graph_serves_after_one_warning(device, compiler, faulty, cause):
    compiler.compile = faulty
    with pytest.warns(RuntimeWarning, match=cause) as caught:
        update, outcome = regression(functools.partial(compiled, device=device), device, 15)
    assert (len(caught), update.captured, update.compiled) == (1, True, False)
    torch.testing.assert_close(outcome, regression(lambda f: f, device, 15)[1], **ROUNDING)


def test_a_step_that_is_off_by_a_tenth_fails_the_check(device, compiler):
    def overshooting(function, tensors):
        def run(weight):
            before = weight.clone()
            function(weight)
            weight.lerp_(before, -0.1)

        return run

    compiler.compile = overshooting
    weight = torch.randn(99, device=device)
    expected = copy.deepcopy(weight)

    def step(weight):
        weight.sub_(weight.sin() * 1e-4)

    update = compiled(lambda: step(weight), device)
    with pytest.warns(RuntimeWarning, match="other results"):
        [(update(), step(expected)) for _ in range(CALLS)]
    assert torch.equal(weight, expected)


def test_ctrl_c_while_compiling_leaves_the_call_undone(device, compiler):
    total = torch.zeros(2, device=device)
    count = compiled(lambda: total.add_(1).mul_(2).div_(2).clone(), device)
    compiler.compile = lambda *_: signal.raise_signal(signal.SIGINT)
    calls = 0
    with pytest.raises(KeyboardInterrupt):
        for calls in range(9):  # noqa: B007
            count()
    compiler.compile = lambda function, tensors: function
    assert [count()[0].item() for _ in range(3)] == [calls + 1, calls + 2, calls + 3]
    assert count.compiled
