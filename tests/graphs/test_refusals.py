"""What a refusal says, what audits find, and that watching disturbs nothing."""

import cProfile
import datetime
import decimal
import inspect
import logging
import pstats
import sys
import time
import types

import pytest
import torch

from rlbuffers import capture
from tests.graphs.test_capture import filled_buffer, network, stepper

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def refusal(function, device, arguments=lambda call: ()):
    """The causes, with each one's line counted from the function's first."""
    captured, first = (
        capture(function, device=device, strict=True),
        inspect.getsourcelines(function)[1],
    )
    with pytest.raises(RuntimeError, match="cannot be captured") as error:
        for call in range(60):
            captured(*arguments(call))
    causes = [
        line.strip().removeprefix("test_refusals.py:") for line in str(error.value).splitlines()[1:]
    ]
    return [
        (int(line) - first, text.split(". ")[0]) for line, text in (c.split(" ", 1) for c in causes)
    ]


def test_one_message_has_every_cause_with_its_line(device):
    model, log = network(device), {}
    step = stepper(model, torch.optim.Adam(model.parameters()))
    agent = types.SimpleNamespace(updates=0, noise=0.0)

    def update():
        agent.updates += 1
        loss = step(torch.ones(4, 3, device=device) * agent.noise)
        log["loss"] = loss.item()
        size = loss.abs().item()
        if agent.updates % 2 == 0:
            size += float(loss)

    def arguments(call):
        agent.noise = call / 100
        return ()

    assert sorted(refusal(update, device, arguments)) == [
        (1, "changes agent.updates"),
        (2, "reads agent.noise, which keeps changing"),
        (3, "changes log['loss']"),
        (3, "reads a tensor on the host, with item()"),
        (4, "reads a tensor on the host, with item()"),
        (6, "reads a tensor on the host, with float()"),
    ]


def test_an_argument_that_keeps_changing_is_named_with_the_other_causes(device):
    def update(x, step, flag):
        return x.sum().item() * step

    assert refusal(update, device, lambda call: (torch.ones(1), call, True)) == [
        (0, "has had 32 different shapes, values or modes, last through step"),
        (1, "reads a tensor on the host, with item()"),
    ]


def test_effects_on_the_world_are_refused_only_where_they_run(device, capsys, tmp_path):
    x, verbose, logger = torch.ones(1, device=device), False, logging.getLogger("test")

    def update():
        if verbose:
            print("step")
            time.perf_counter()
            logger.error("step")
            datetime.datetime.now()
            (tmp_path / "log").write_text("step")
        logger.debug("step")
        return x + 1

    quiet = capture(update, device=device, strict=True)
    assert [quiet() for _ in range(6)] and quiet.captured
    verbose = True
    found = refusal(update, device)
    assert [line for line, _ in found] == [2, 3, 4, 5, 6]
    assert found[0][1] == "calls print(), which a replay would not"


def test_a_read_within_a_backward_pass_is_refused(device):
    weight = torch.ones(2, device=device, requires_grad=True)

    def update():
        weight.grad, scaled = None, weight * 2
        scaled.register_hook(lambda grad: grad * grad.tolist()[0])
        scaled.sum().backward()

    assert (2, "reads a tensor on the host, with tolist()") in refusal(update, device)


def test_a_stored_tensor_that_could_still_be_differentiated_is_refused(device):
    model, kept = network(device), {}

    def forward():
        kept["output"] = model(torch.ones(3, device=device))

    assert refusal(forward, device) == [(1, "stores a tensor that requires grad in kept['output']")]


def test_too_much_state_to_check_is_refused(device):
    table, x = list(range(5000)), torch.ones(1, device=device)

    def update():
        return x * sum(table)

    assert refusal(update, device) == [(1, "reads table, which is too large to check at each call")]


def test_the_cpu_warns_unless_the_only_cause_is_a_buffer_in_host_memory():
    buffer = filled_buffer("cpu")
    quiet = capture(lambda: buffer.sample(4).reward.sum(), device="cpu")
    assert [quiet() for _ in range(9)] and not quiet.captured

    @capture(device="cpu")
    def loud():
        batch = buffer.sample(4)
        return batch.reward.sum().item()

    with pytest.warns(RuntimeWarning, match=r'(?s)storage="host".*with item\(\)'):
        [loud() for _ in range(9)]


@pytest.mark.parametrize("changes_at", [7, 50, 700])
def test_an_audit_finds_hidden_state_and_later_calls_are_right(device, changes_at):
    hidden, total = decimal.Context(), torch.zeros((), device=device)
    function = capture(lambda: total.add_(hidden.prec), device=device)
    with pytest.raises(
        RuntimeError, match=r"(?s)replays may have been wrong.*test_refusals.py:\d+"
    ):
        for call in range(1100):
            hidden.prec, before = 1 if call < changes_at else 2, total.clone()
            function()
    assert total - before == 2  # the audit was a real step
    hidden.prec = 5
    with pytest.warns(RuntimeWarning, match="hidden in C"):
        assert (function() - before, function.captured) == (7, False)


def test_an_audit_finds_a_changed_constant_in_the_result(device):
    hidden, x = decimal.Context(), torch.ones(1, device=device)
    function = capture(lambda: (x + 1, hidden.prec), device=device)
    [function() for _ in range(6)]
    hidden.prec = 2
    with pytest.raises(RuntimeError, match="at the result"):
        [function() for _ in range(12)]


@pytest.mark.parametrize("calls", [20, 90], ids=["by itself", "at an audit"])
def test_an_unchecked_repeat_finds_a_broken_promise(device, calls):
    settings, x = {"scale": 1}, torch.ones(1, device=device)
    function = capture(lambda: x * settings["scale"], device=device)
    [function() for _ in range(calls)]
    settings["scale"] = 2
    with pytest.raises(RuntimeError, match=r"reads settings\['scale'\]"):
        [function.repeat_unchecked() for _ in range(64)]


def test_watching_runs_no_property_or_other_hook_of_the_users(device):
    class Counted(dict):
        reads = 0

        @property
        def scale(self):
            Counted.reads += 1
            return 2

        def __getattr__(self, name):
            Counted.reads += 1
            return 3

        def __getitem__(self, key):
            Counted.reads += 1
            return 5

        def __len__(self):
            Counted.reads += 1
            return 7

    owner, x = Counted(), torch.ones((), device=device)
    function = capture(lambda: x * owner.scale * owner.other * owner[0] * len(owner), device=device)
    with pytest.warns(RuntimeWarning, match="changes Counted.reads"):
        assert [function().item() for _ in range(20)] == [210] * 20
    assert Counted.reads == 80


def guarded_calls(device):
    settings, x = {"scale": 1}, torch.ones((), device=device)

    def read_scale():
        return settings["scale"]

    function, results = capture(lambda: x * read_scale(), device=device, strict=True), []
    for settings["scale"] in (1, 2):
        results += [function().item() for _ in range(6)]
    assert (results, function.captured) == ([1] * 6 + [2] * 6, True)


def python_runs(device):
    """For each of the two values: a warm-up, two traces, and on a GPU two more."""
    return 2 * (5 if device.type == "cuda" else 3)


def test_a_tracer_such_as_a_debugger_or_coverage_sees_every_line(device):
    lines, before = [], sys.gettrace()

    def tracer(frame, event, _):
        if frame.f_code.co_name == "read_scale":
            lines.append(event)
            return tracer

    sys.settrace(tracer)
    try:
        guarded_calls(device)
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(before)
    assert lines.count("line") == python_runs(device)


@pytest.mark.skipif(sys.gettrace() is not None, reason="a tracer has the other hook")
def test_a_profiler_sees_every_call(device):
    with cProfile.Profile() as profile:
        guarded_calls(device)
    counts = {name: row[0] for (_, _, name), row in pstats.Stats(profile).stats.items()}
    assert counts["read_scale"] == python_runs(device)
    assert (sys.getprofile(), sys.gettrace()) == (None, None)
