import copy
import decimal

import pytest
import torch
from torch import nn

from rlbuffers import capture
from rlbuffers.ops import BadIndexError, CudnnConv2d, check, safe_gather

pytestmark = pytest.mark.filterwarnings("ignore:.*is not captured")


def replayed(function):
    return capture(function, device="cpu")


class Sequence(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layer = kind(5, 4, batch_first=True)

    def forward(self, x):
        return self.layer(x.flatten(1, 2))[0]


MODELS = {
    "conv": lambda: nn.Sequential(
        CudnnConv2d(3, 4, 2, activation="relu"), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.Flatten()
    ),
    "noise": lambda: nn.Sequential(nn.Linear(5, 6), nn.Dropout(), nn.LayerNorm(6), nn.RReLU()),
    "lstm": lambda: Sequence(nn.LSTM),
    "gru": lambda: Sequence(nn.GRU),
    "attention": lambda: nn.Sequential(
        nn.Flatten(1, 2), nn.TransformerEncoderLayer(5, 1, 8, batch_first=True)
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_replayed_update_is_the_eager_one(name):
    def trained(model, wrap):
        torch.manual_seed(0)
        optimizer, x = torch.optim.Adam(model.parameters(), fused=True), torch.zeros(2, 3, 5, 5)

        def update():
            optimizer.zero_grad()
            loss = (model(x) - 1).square().mean()
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            return loss.detach()

        step = wrap(update)
        losses = [(x.normal_(), step().item())[1] for _ in range(9)]
        return step, losses, model.state_dict()

    model = MODELS[name]()
    _, *eager = trained(copy.deepcopy(model), lambda update: update)
    step, *recorded = trained(model, replayed)
    assert step.captured
    torch.testing.assert_close(recorded, eager, rtol=1e-5, atol=1e-5)


def test_constants_and_shapes_that_change_in_place_start_afresh():
    x = torch.zeros(2)

    def function():
        total = torch.tensor([1.0, 2.0])
        total += x
        total.unsqueeze_(0)
        return total.t_() * x[torch.tensor([1, 0])]

    step = replayed(function)
    for n in range(8):
        x.copy_(torch.tensor([n, 10.0]))
        assert step().tolist() == [[10 * (1 + n), n * (1 + n)], [120, 12 * n]]
    assert step.captured


def test_python_runs_for_a_warm_up_and_two_traces_and_then_only_in_audits():
    total, calls = torch.zeros(()), decimal.Context(Emax=0)  # no guard sees into it

    def function():
        calls.Emax += 1
        return total.add_(1)

    step = replayed(function)
    assert ([step().item() for _ in range(8)], calls.Emax) == ([1, 2, 3, 4, 5, 6, 7, 8], 3)
    assert ([step() for _ in range(2000)][-1], calls.Emax) == (2008, 6)


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.sum().item(),
        lambda x: sum(x.tolist()),
        lambda x: float(x.numpy().sum()),
        lambda x: len(x[x > 0]),
        lambda x: len(x.nonzero()),
        lambda x: torch.tensor([x.sum()]),
        lambda x: torch.FloatTensor([x.sum()]),
        lambda x: torch.ones(9).tensor_split(x.sum().long()[None])[0].sum(),
        lambda x: float(f"{x.sum()}"),
        lambda x: nn.functional.one_hot(2 * x.long()).shape[1] - 1,
    ],
    ids="item tolist numpy mask nonzero tensor FloatTensor tensor_split format one_hot".split(),  # noqa: SIM905
)
def test_a_function_that_reads_values_stays_eager(read):
    x = torch.zeros(9)
    step = replayed(lambda: torch.ones(()) * read(x))
    # Both recordings see the same values, so comparing them cannot reveal the read.
    assert [step().item() for _ in range(6)] == [0] * 6
    x[:2] = 1
    assert (step().item(), step.captured) == (2, False)


# A loss's `out=` overload resizes its output at each replay. torch reports that as a Python
# warning or straight on stderr, depending on how the operator was called.
@pytest.mark.filterwarnings("error:.*was resized")
@pytest.mark.parametrize("loss", [nn.BCELoss(), nn.MSELoss(), nn.HuberLoss(), nn.SoftMarginLoss()])
def test_a_reduced_loss_keeps_its_value_and_resizes_nothing(loss, capfd):
    x, y = torch.rand(6), torch.rand(6)
    step = replayed(lambda: 2 * loss(x, y))
    for _ in range(8):
        x.uniform_()
        assert step() == 2 * loss(x, y)
    assert step.captured
    assert "was resized" not in capfd.readouterr().err


def test_state_that_is_replaced_or_kept_in_python_stays_eager():
    total, counter = torch.zeros(()), iter(range(1, 9))

    def rebind():
        total.data = total.data + 1
        return total

    for step in (replayed(rebind), replayed(lambda: torch.ones(()) * next(counter))):
        assert [step().item() for _ in range(8)] == list(range(1, 9))
        assert not step.captured


@pytest.mark.parametrize(
    ("loss", "gradients"),
    [
        (lambda x: x.sgn() * x, [[-1, 1], [1, -1]]),
        (lambda x: x.sgn(), [[0, 0], [0, 0]]),
    ],
    ids=["in_a_sum", "alone"],
)
def test_a_gradient_that_is_known_to_be_zero_stays_eager(loss, gradients):
    # The gradient of sgn is a ZeroTensor, which has no memory for a replay to use.
    x = torch.tensor([-2.0, 3.0], requires_grad=True)
    step = replayed(lambda: torch.autograd.grad(loss(x).sum(), x)[0].clone())
    assert [step().tolist() for _ in range(6)] == [gradients[0]] * 6
    x.data.neg_()
    assert (step().tolist(), step.captured) == (gradients[1], False)


def test_a_precision_that_is_set_inside_is_not_replayed_without():
    def product():
        torch.set_float32_matmul_precision("medium")
        result = square @ square
        torch.set_float32_matmul_precision("highest")
        return result

    square, step = torch.ones(2, 2), replayed(product)
    assert [(step()[0, 0].item(), step.captured) for _ in range(8)] == [(2, False)] * 8


def test_a_collective_is_replayed(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    total, gathered = torch.zeros(1), [torch.zeros(1)]
    step = replayed(lambda: torch.distributed.all_gather(gathered, total.add_(1)))
    try:
        assert [step() or gathered[0].item() for _ in range(6)] == [1, 2, 3, 4, 5, 6]
        assert step.captured
    finally:
        torch.distributed.destroy_process_group()


def test_a_bad_index_in_a_replay_is_reported():
    values, index = torch.tensor([5.0, 6.0]), torch.tensor([1])
    step = replayed(lambda: safe_gather(values, 0, index, name="picked"))
    assert [step().item() for _ in range(6)] == [6] * 6
    index.fill_(2)
    assert (step().item(), step.captured) == (0, True)
    with pytest.raises(BadIndexError, match="picked got index 2"):
        check()
