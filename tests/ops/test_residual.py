"""The layers of residual encoders against torch's in float64: on their kernels, and elsewhere."""

import copy
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

from rlbuffers import capture
from rlbuffers.ops import AdaptiveMaxPool, ConvPool, CudnnConv2d, ResidualBlock
from rlbuffers.ops.conv import direct
from rlbuffers.ops.residual import layers
from tests.ops.conftest import needs_interpreter

LAST = torch.channels_last


class Kernels:
    """Where the kernels run, and the names of those that have been launched."""

    def __init__(self, device):
        self.device = torch.device(device)
        self.dtypes = [torch.float16] + [torch.bfloat16] * (device == "cuda")
        self.launched = set()


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def kernels(request, monkeypatch):
    if request.param == "interpreter":
        needs_interpreter()
        monkeypatch.setattr(layers, "_has_kernels", lambda device: True)
    found, launch = Kernels("cuda" if request.param == "cuda" else "cpu"), direct.launch

    def noted(kernel, *arguments, **constants):
        found.launched.add(kernel.fn.__name__)
        launch(kernel, *arguments, **constants)

    monkeypatch.setattr(direct, "launch", noted)
    return found


def reference(layer, input):
    """`layer` is a copy in float64, on which only torch's functions are used."""

    def conv(part, input):
        return F.conv2d(input * part.input_scale, part.weight, part.bias, padding=1)

    if isinstance(layer, ResidualBlock):
        return input + conv(layer.second, conv(layer.first, input.relu()).relu())
    if isinstance(layer, ConvPool):
        return F.max_pool2d(conv(layer.conv, input), 3, 2, 1)
    return F.adaptive_max_pool2d(input, layer.output_size)


def outcome(function, layer, input, grad=None):
    input = input.detach().requires_grad_(input.is_floating_point())
    output = function(input)
    grad = small_integers(output.shape, output.device) if grad is None else grad
    leaves = [input] * input.requires_grad + list(layer.parameters())
    return grad, [output.detach(), *torch.autograd.grad(output, leaves, grad.to(output.dtype))]


def both(layer, input, dtype, call=None):
    """Our output and gradients, and the reference's."""
    exact = copy.deepcopy(layer).double().cpu()
    with torch.autocast(input.device.type, dtype):
        grad, found = outcome(call or layer, layer, input)
    wide = input.cpu().double()
    _, expected = outcome(lambda x: reference(exact, x), exact, wide, grad.cpu())
    return [x.cpu().double() for x in found], expected[:1] + expected[
        2 - input.is_floating_point() :
    ]


def small_integers(shape, device, share=1.0):
    values = torch.randint(-1, 2, shape) * (torch.rand(shape) < share)
    return values.float().to(device)


def with_integers(layer):
    """No sum is then rounded, so results are exact, and a pool has many ties."""
    for parameter in layer.parameters():
        share = min(1, 6 / parameter[0].numel())
        parameter.data = small_integers(parameter.shape, parameter.device, share)
    return layer


def random_shape(choose, kernels, channels):
    most = 40 if kernels.device.type == "cuda" else 7
    return choose.randint(1, most // 2), channels, choose.randint(1, most), choose.randint(1, most)


@pytest.mark.parametrize("seed", range(6))
def test_a_block_is_exact_on_small_integers(kernels, monkeypatch, seed):
    choose, channels = random.Random(seed), direct.CHANNELS[seed % 3]
    monkeypatch.setattr(direct, "_PROGRAMS_BY_ROW", choose.randint(1, 6))
    monkeypatch.setattr(direct, "_FEWEST_BAND_ROWS", 1 if seed < 3 else 99)
    dtype = choose.choice(kernels.dtypes)
    block = with_integers(ResidualBlock(channels).to(kernels.device))
    input = small_integers(random_shape(choose, kernels, channels), kernels.device).to(dtype)
    found, expected = both(block, input.to(memory_format=LAST) if seed % 2 else input, dtype)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert kernels.launched == {
        "convolve_by_row" if seed < 2 else "convolve_by_tap",
        "parameter_gradients",
    }


@pytest.mark.parametrize("seed", range(6))
def test_bytes_are_convolved_and_pooled_exactly_with_torchs_ties(kernels, seed):
    choose, channels = random.Random(seed), (1, 3, 4, 4, 2, 8)[seed]
    layer = ConvPool(channels, direct.CHANNELS[seed % 3], input_scale=0.5)
    layer = with_integers(layer.to(kernels.device))
    images, _, height, width = random_shape(choose, kernels, channels)
    input = torch.randint(3, (images, channels, height, width + 1), dtype=torch.uint8)
    input = input.to(kernels.device, memory_format=LAST if seed % 2 else torch.contiguous_format)
    found, expected = both(layer, input[..., 1:], choose.choice(kernels.dtypes))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert kernels.launched == {"convolve_and_pool", "gradients_of_pooled"}


@pytest.mark.parametrize("seed", range(4))
def test_a_pool_takes_ties_nan_and_infinity_as_torchs_does(kernels, seed):
    choose = random.Random(seed)
    shape = random_shape(choose, kernels, choose.choice([3, 16, 40]))
    values = torch.tensor([0, 1, 1, 2, -torch.inf, -torch.inf, torch.inf] * 4 + [torch.nan])
    input = values[torch.randint(len(values), shape)].to(memory_format=LAST)
    dtype = choose.choice([*kernels.dtypes, torch.float32])
    grad, found = outcome(layers.autograd.Pool.apply, nn.Module(), input.to(kernels.device, dtype))
    _, expected = outcome(layers.pool_in_torch, nn.Module(), input.contiguous(), grad.cpu())
    found = [each.cpu().float() for each in found]
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("size", "is_fused"), [((3, 4), True), ((3, 3), False), ((3, None), False)]
)
def test_an_adaptive_pool_is_fused_where_its_windows_are_a_plain_pools(kernels, size, is_fused):
    input = small_integers((2, 8, 5, 7), kernels.device).half().to(memory_format=LAST)
    torch.testing.assert_close(*both(AdaptiveMaxPool(size), input, torch.float16))
    assert kernels.launched == ({"pool", "unpool"} if is_fused else set())


def encoder(device):
    first = ConvPool(4, 16, input_scale=1 / 255)
    parts = first, ResidualBlock(16), ConvPool(16, 32), ResidualBlock(32), AdaptiveMaxPool(2)
    return nn.Sequential(*parts).to(device)


def frames(device, count=2):
    return torch.randint(256, (count, 4, 11, 12), dtype=torch.uint8).to(device)


def relative(found, expected):
    return max(((a - b).norm() / b.norm()).item() for a, b in zip(found, expected, strict=True))


def test_random_weights_give_the_reference_within_rounding(kernels):
    for layer, input in (
        (ResidualBlock(32), torch.randn(3, 32, 6, 5).half()),
        (ConvPool(4, 32, input_scale=1 / 255), frames("cpu")),
        (ConvPool(32, 64), torch.randn(3, 32, 6, 5).half().to(memory_format=LAST)),
    ):
        found, expected = both(layer.to(kernels.device), input.to(kernels.device), torch.float16)
        assert relative(found[:1], expected[:1]) < 1e-3
        assert relative(found, expected) < 0.05  # rounding moves a few maxima and signs


def test_nan_spreads_as_in_torch(kernels):
    block = with_integers(ResidualBlock(16).to(kernels.device))
    input = small_integers((2, 16, 7, 7), kernels.device).half()
    input[0, 3, 3, 3] = torch.nan
    found, expected = both(block, input, torch.float16)
    assert found[0].isnan().sum() == 16 * 25
    torch.testing.assert_close(found, expected, equal_nan=True)


def test_an_empty_batch_gives_an_empty_result_and_gradients_of_zero(kernels):
    model = encoder(kernels.device)
    with torch.autocast(kernels.device.type, torch.float16):
        output = model(frames(kernels.device, 0))
    output.sum().backward()
    assert output.shape == (0, 32, 2, 2)
    assert not any(parameter.grad.any() for parameter in model.parameters())


@pytest.mark.parametrize("layer", [ResidualBlock(16), ConvPool(3, 16)], ids=["block", "pool"])
def test_wrong_channels_are_refused_with_the_shapes(kernels, layer):
    input = torch.zeros(1, 5, 4, 4, device=kernels.device)
    input = input.byte() if isinstance(layer, ConvPool) else input.half()
    with pytest.raises(ValueError, match="It has 5 channels"):
        copy.deepcopy(layer).to(kernels.device).half()(input)


def test_replaced_weights_are_taken_as_they_are(kernels):
    def replace(layer, name, *shape):
        setattr(layer, name, nn.Parameter(small_integers(shape, kernels.device, 0.05).half()))

    block = with_integers(ResidualBlock(16).to(kernels.device)).half()
    replace(block.first, "weight", 16, 16, 5, 5)
    replace(block.second, "weight", 16, 16, 1, 1)
    input = small_integers((1, 16, 4, 4), kernels.device).half()
    assert torch.equal(block(input), input + block.second(block.first(input.relu())))
    for name, shape in (("weight", (16, 3, 3, 3)), ("bias", (8,))):
        pool = ConvPool(4, 16).to(kernels.device).half()
        replace(pool.conv, name, *shape)
        with pytest.raises(ValueError, match="cannot take an input"):
            pool(frames(kernels.device))


def test_a_blocks_input_may_be_written_and_its_gradients_batched(kernels):
    block = with_integers(ResidualBlock(16).to(kernels.device)).half()
    input = small_integers((1, 16, 3, 3), kernels.device).half().requires_grad_()
    hidden = input * 1
    hidden += block(hidden)
    grads = small_integers((2, *input.shape), kernels.device).half()
    each = [torch.autograd.grad(hidden, input, grad, retain_graph=True)[0] for grad in grads]
    (batched,) = torch.autograd.grad(hidden, input, grads, is_grads_batched=True)
    assert torch.equal(batched, torch.stack(each)) and "convolve_by_tap" in kernels.launched


def test_a_hook_on_a_part_is_called_and_a_parametrisation_runs_once(kernels):
    block, calls = ResidualBlock(16).to(kernels.device), []
    input = torch.randn(1, 16, 3, 3, device=kernels.device).half()
    spectral_norm(block.first).parametrizations.weight.register_forward_hook(
        lambda *_: calls.append("weight")
    )
    with torch.autocast(kernels.device.type, torch.float16):
        block(input)
        assert (calls, kernels.launched) == (["weight"], {"convolve_by_tap"})
        block.second.register_forward_hook(lambda *_: calls.append("hook"))
        block(input).relu_()
    assert calls == ["weight", "weight", "hook"]


def test_a_second_derivative_and_a_write_to_the_output(kernels, monkeypatch):
    def penalty_gradients():
        with torch.autocast(kernels.device.type, torch.float16):
            output = model(input).relu_().float().square().sum()
        grads = torch.autograd.grad(output, weights, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads) / 100, weights)

    model, input = encoder(kernels.device), frames(kernels.device)
    weights = list(model.parameters())
    found = penalty_gradients()
    assert "convolve_and_pool" in kernels.launched
    monkeypatch.setattr(layers, "_has_kernels", lambda device: False)
    assert relative(found, penalty_gradients()) < 0.1


def test_elsewhere_they_are_torchs_layers(device):
    model, input = encoder(device).double(), frames(device)
    expected = input.double()
    for layer in model:
        expected = reference(layer, expected)
    torch.testing.assert_close(model(input), expected)
    torch.testing.assert_close(model(input[0]), expected[0])
    torch.testing.assert_close(torch.export.export(model, (input,)).module()(input), expected)
    torch.testing.assert_close(torch.jit.script(model)(input), expected)


def test_torch_compile_takes_the_kernels_in_one_graph(kernels):
    model, input = encoder(kernels.device), frames(kernels.device)
    backend = "inductor" if kernels.device.type == "cuda" else "aot_eager"
    with torch.autocast(kernels.device.type, torch.float16):
        grad, found = outcome(torch.compile(model, fullgraph=True, backend=backend), model, input)
        assert {"gradients_of_pooled", "parameter_gradients", "unpool"} <= kernels.launched
        assert relative(found, outcome(model, model, input, grad)[1]) < 0.05


@pytest.mark.gpu
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("compiles", [False, True])
def test_captured_gradients_are_the_eager_ones(compiles):
    model = encoder("cuda")

    def gradients(input):
        with torch.autocast("cuda", torch.float16):
            loss = model(input).float().square().sum()
        return torch.autograd.grad(loss, list(model.parameters()))

    captured = capture(gradients, compile=compiles)
    for _ in range(12):
        input = frames("cuda", 16)
        assert relative(captured(input), gradients(input)) < 0.05
    assert (captured.captured, captured.compiled) == (True, compiles)


@pytest.mark.parametrize("padding", [0, 1])
@pytest.mark.parametrize(("ins", "outs"), [(16, 32), (64, 16), (32, 64)])
def test_the_direct_plans_give_each_pass_exactly(kernels, monkeypatch, ins, outs, padding):
    from rlbuffers.ops.conv import geometry, tuning

    monkeypatch.setattr(direct, "_FEWEST_BAND_ROWS", 1)
    shapes = (3, ins, 5, 6), (outs, ins, 3, 3)
    window = (1, 1), (padding, padding), (1, 1), 1
    for which in ("forward pass", "input gradient", "weight gradient"):
        rest = *(which == "forward pass",) * 2, torch.float16, None, None
        problem = geometry.Problem(kernels.device, *shapes, *window, *rest)
        *read, written = (
            small_integers(shape, kernels.device).half().to(memory_format=LAST)
            for shape in problem.shapes(which)
        )
        direct.DirectPlan(problem, which).run([*read, written])
        assert torch.equal(written.double(), tuning._reference(problem, which, read).round())


@pytest.mark.gpu
def test_a_narrow_convolution_races_the_direct_plans(cudnn, monkeypatch):
    monkeypatch.setattr("rlbuffers.ops.conv.tuning._MOST_CANDIDATES", 1)
    conv = CudnnConv2d(32, 32, 3, workspace_limit=1 << 30).cuda().bfloat16()
    conv(torch.randn(4, 32, 9, 9, device="cuda").bfloat16().requires_grad_()).sum().backward()
    assert conv.explain().count("plan direct") == 3


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_compute_sanitizer_finds_nothing(monkeypatch):
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")  # or a pool would hide an overrun
    command = ["compute-sanitizer", "--error-exitcode=9", sys.executable, "-m", "pytest", "-q"]
    command += [__file__, "-m", "gpu", "-k", "exact or a_pool_takes", "-p", "no:cacheprovider"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0 and "ERROR SUMMARY: 0 errors" in done.stdout, done.stdout[-3000:]
