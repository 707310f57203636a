"""Tensors that outlive a captured call: those it stores or returns, and its gradients."""

import functools
import types

import pytest
import torch
from torch import nn

from rlbuffers import capture
from rlbuffers.graphs.trace import Trace
from tests.graphs.test_capture import both, network, stepper
from tests.graphs.test_guards import CALLS, ROUNDING, stays_eager

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


class Remembering(nn.Module):
    last = None

    def forward(self, x):
        self.last, self.policy = x + 1, torch.distributions.Categorical(logits=x)
        return self.last * 2


def test_a_stored_tensor_is_stored_again_and_is_the_callers(device):
    def program(wrap):
        module, history = Remembering(), []
        forward = wrap(lambda x: module(x))
        for call in range(20):
            forward(torch.randn(3, device=device))
            history.append((module.last, module.policy.probs))
            module.last = torch.zeros(3, device=device) if call % 2 else module.last
        return history

    both(program, device)


def test_a_function_may_look_at_what_it_has_stored(device):
    def program(wrap):
        state, total = types.SimpleNamespace(last=None), torch.zeros((), device=device)

        @wrap
        def function():
            total.add_(100 if state.last is None else 1)
            state.last = total * 2

        for call in range(CALLS):
            state.last = None if call % 3 == 0 else state.last
            function()
        return total, state.last

    both(program, device)


@pytest.mark.parametrize("keep", [lambda g: g, lambda g: g.flatten()], ids=["itself", "view"])
@pytest.mark.parametrize("zeroes", [False, True])
def test_a_gradient_that_the_caller_keeps_stays_as_it_was(device, keep, zeroes):
    def program(wrap):
        model, kept = network(device), []
        update = wrap(stepper(model, optimizer := torch.optim.SGD(model.parameters(), 0.1)))
        for call in range(24):
            update(torch.randn(4, 3, device=device))
            kept += [keep(model[0].weight.grad)] if call > 8 else []
            if zeroes:
                optimizer.zero_grad()
        return kept

    both(program, device, **ROUNDING)


@pytest.mark.parametrize("period", [1, 3])
def test_an_audit_finds_the_gradients_as_the_caller_has_left_them(device, period):
    def program(wrap):
        torch.manual_seed(0)
        model = nn.Linear(2, 1).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        backward = wrap(lambda x: model(x).square().mean().backward())
        for call in range(1, 121):
            backward(torch.randn(4, 2).to(device))
            if call % period == 0:
                optimizer.step()
                optimizer.zero_grad()
        return model.state_dict()

    captured = program(functools.partial(capture, device=device, strict=True))
    torch.testing.assert_close(captured, program(lambda function: function), **ROUNDING)


def test_an_audit_whose_trace_lingers_does_not_cost_the_graph(device, monkeypatch):
    """Autograd's thread for a GPU has the trace as its dispatch mode, and may let go of it late."""
    lingering = []

    def kept_trace(*arguments):
        lingering.append(Trace(*arguments))
        return lingering[-1]

    monkeypatch.setattr("rlbuffers.graphs.cache.Trace", kept_trace)
    model = network(device)
    update = capture(stepper(model, torch.optim.SGD(model.parameters(), 0.1)), device=device)
    for call in range(24):
        update(torch.randn(4, 3, device=device))
        assert update.captured or call < 6
    assert lingering


def test_gradients_add_up_in_the_callers_own_tensor(device):
    def program(wrap):
        weight, sums = torch.ones(2, device=device, requires_grad=True), []
        backward = wrap(lambda x: (weight * x).sum().backward())
        for _ in range(4):
            sums.append(torch.zeros(2, device=device))
            weight.grad = sums[-1]
            for _ in range(4):
                backward(torch.randn(2, device=device))
        return sums

    both(program, device)


def test_outputs_share_memory_where_the_plain_ones_do(device):
    def program(wrap):
        state, given = torch.zeros(2, device=device), torch.zeros(2, device=device)
        kept, seen = types.SimpleNamespace(), []

        @wrap
        def function(x):
            kept.input, kept.new = x, x * 2
            kept.pair = (both := state + x), both[1:]
            return state.add_(x), kept.new

        for _ in range(20):
            returned, new = function(given.normal_())
            returned.mul_(0.5), new.neg_(), given.add_(1), kept.pair[0].mul_(3)
            seen.append([t.clone() for t in (state, kept.input, kept.new, kept.pair[1])])
        return seen

    both(program, device)


@pytest.mark.parametrize("first_call", [0, 8])
def test_an_input_may_be_the_state_that_the_function_writes(device, first_call):
    def program(wrap):
        state = torch.ones(2, device=device)
        function = wrap(lambda x: state.mul_(0.9) + x)
        return [function(state if call >= first_call else state.clone()) for call in range(16)]

    stays_eager(program, device, "in place")
