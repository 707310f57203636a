"""CudnnConv2d gives nn.Conv2d's values, shapes and errors, whichever path it takes."""

import copy
import pickle
import random

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from rlbuffers.ops import CudnnConv2d

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")

TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
LAST = torch.channels_last


def assert_near(found, expected, dtype):
    assert found.shape == expected.shape
    error = (found.detach().double().cpu() - expected).abs().max()
    assert error <= TOLERANCE[dtype] * expected.abs().max()


def assert_matches_float64(conv, input, *, run=None):
    """Compares the output and every gradient with those of nn.Conv2d in float64 on the CPU."""
    reference = nn.Conv2d(
        *(conv.in_channels, conv.out_channels, conv.kernel_size, conv.stride, conv.padding),
        *(conv.dilation, conv.groups, conv.bias is not None, conv.padding_mode),
        dtype=torch.float64,
    )
    reference.load_state_dict(conv.state_dict())
    wide = input.detach().double().cpu().contiguous().requires_grad_()
    output = conv(input) if run is None else run(input)
    expected = reference(wide * conv.input_scale)
    if conv.activation:
        assert_near(output, expected.detach().relu(), output.dtype)
        expected = expected * (output > 0).cpu()  # rounding decides the values next to zero
    assert_near(output, expected.detach(), output.dtype)
    pairs = zip([input, *conv.parameters()], [wide, *reference.parameters()], strict=True)
    ours, theirs = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
    grad = (torch.randn(output.shape) + 0.5).to(output)
    found = torch.autograd.grad(output, ours, grad)
    wanted = torch.autograd.grad(expected, theirs, grad.double().cpu())
    for leaf, have, want in zip(ours, found, wanted, strict=True):
        assert have.dtype == leaf.dtype
        assert_near(have, want, output.dtype)
    return output


def ones(conv):
    nn.init.ones_(conv.weight)
    return conv


@pytest.mark.parametrize("view", ["permuted", "sliced", "expanded", "odd address"])
def test_a_view_is_read_by_its_strides(path, view):
    conv = ones(CudnnConv2d(4, 8, 3, bias=False, device=path.device))
    block = torch.full((3000,), 7.0, device=path.device)
    input = {
        "permuted": block[:200].view(5, 2, 5, 4).permute(1, 3, 0, 2),
        "sliced": block[:800].view(2, 8, 5, 10)[:, 1::2, :, 3:8],
        "expanded": block[:1],
        "odd address": block[1:201].view(2, 5, 5, 4).permute(0, 3, 1, 2),
    }[view]
    output = conv(input.fill_(1).expand(2, 4, 5, 5))
    assert output.shape == (2, 8, 3, 3)
    assert output.unique().tolist() == [36]
    path.ran(conv)


def test_same_padding_puts_the_odd_pixel_last(path):
    conv = ones(CudnnConv2d(1, 1, 2, padding="same", bias=False, device=path.device))
    output = conv(torch.ones(1, 1, 3, 3, device=path.device))
    assert output[0, 0].tolist() == [[4, 4, 2], [4, 4, 2], [2, 2, 1]]
    path.ran(conv)


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": (3, 5), "dilation": (2, 3), "padding": "same"},
        {"kernel_size": (2, 4), "padding": "same"},
        {"kernel_size": 3, "dilation": 2, "groups": 2},
        {"kernel_size": 3, "padding": 1, "groups": 8},
        {"kernel_size": 3, "padding": "valid", "activation": "relu", "input_scale": 0.3},
        {"kernel_size": 3, "padding": (1, 2), "padding_mode": "reflect"},
        {"kernel_size": 4, "stride": 2, "padding": 1, "padding_mode": "replicate"},
        {"kernel_size": 2, "padding": "same", "padding_mode": "circular"},
    ],
    ids=str,
)
def test_paddings_dilations_and_groups_match_float64(path, options):
    conv = CudnnConv2d(8, 8, **options, device=path.device)
    assert_matches_float64(conv, torch.randn(2, 8, 9, 11, device=path.device, requires_grad=True))
    path.ran(conv)


@pytest.mark.parametrize("seed", range(24))
def test_random_geometries_match_float64(path, seed):
    draw = random.Random(seed)
    dtype = draw.choice([torch.float32, torch.float16, torch.bfloat16])

    def pair(*values):
        return draw.choice(values), draw.choice(values)

    folds = seed % 2 == 0
    groups = 1 if folds else draw.choice([1, 1, 2, 4])
    conv = CudnnConv2d(
        groups * draw.choice([1, 3, 4, 9] if folds else [1, 3, 8, 20]),
        groups * draw.choice([1, 5, 8, 16]),
        pair(2, 4, 6) if folds else pair(1, 2, 3, 5),
        stride=pair(2, 4) if folds else pair(1, 1, 2, 3),
        padding=pair(0, 0, 1, 3),
        dilation=1 if folds else pair(1, 1, 2),
        groups=groups,
        bias=draw.random() < 0.7,
        activation=draw.choice([None, "relu"]),
        input_scale=draw.choice([1, 0.37]),
    )
    conv.to(path.device, dtype, memory_format=draw.choice([LAST, torch.contiguous_format]))
    input = torch.randn(draw.choice([1, 3]), conv.in_channels, *pair(9, 12, 13, 15))
    input = input.to(path.device, dtype, memory_format=draw.choice([LAST, torch.contiguous_format]))
    assert_matches_float64(conv, input.requires_grad_())
    path.ran(conv)
    assert "space-to-depth" in conv.explain() or not folds or path.name == "torch"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, None], ids=str)
def test_bytes_are_scaled_and_come_out_channels_last(path, dtype):
    conv = CudnnConv2d(4, 32, 8, 4, activation="relu", input_scale=1 / 255, device=path.device)
    frames = torch.randint(256, (2, 4, 20, 24), dtype=torch.uint8, device=path.device)

    def run(input):
        with torch.autocast(path.device.type, dtype, enabled=dtype is not None):
            return conv(input)

    output = assert_matches_float64(conv, frames, run=run)
    assert output.dtype == (dtype or torch.float32)
    assert output.is_contiguous(memory_format=LAST)
    assert conv.weight.shape == (32, 4, 8, 8)
    path.ran(conv)


@pytest.mark.parametrize("trained", ["input", "weight", "bias"])
def test_any_one_gradient_can_be_asked_for(path, trained):
    conv = CudnnConv2d(8, 136, 3, activation="relu", device=path.device).requires_grad_(False)
    input = torch.randn(2, 8, 6, 6, device=path.device)
    (input if trained == "input" else getattr(conv, trained)).requires_grad_()
    assert_matches_float64(conv, input)
    path.ran(conv)


@pytest.mark.parametrize("shape", [(0, 4, 6, 6), (4, 6, 6), (2, 4, 6, 6)], ids=str)
@pytest.mark.parametrize("autocast", [False, True])
def test_shapes_and_dtypes_are_those_of_torch(path, shape, autocast):
    conv, theirs = (kind(4, 8, 3, device=path.device) for kind in (CudnnConv2d, nn.Conv2d))
    input = torch.randn(shape, device=path.device)
    with torch.autocast(path.device.type, torch.bfloat16, enabled=autocast):
        output, expected = conv(input), theirs(input)
    assert (output.shape, output.dtype) == (expected.shape, expected.dtype)
    output.sum().backward()
    assert conv.bias.grad.unique().tolist() == [output.numel() // 8]
    if input.numel():
        path.ran(conv)


@pytest.mark.parametrize("input_format", [LAST, torch.contiguous_format], ids=str)
@pytest.mark.parametrize("weight_format", [LAST, torch.contiguous_format], ids=str)
def test_the_output_has_the_layout_of_torch(path, input_format, weight_format):
    conv = CudnnConv2d(4, 8, 4, 2).to(path.device, memory_format=weight_format)
    input = torch.randn(2, 4, 8, 8).to(path.device, memory_format=input_format)
    assert conv(input).stride() == torch.conv2d(input, conv.weight, stride=2).stride()
    path.ran(conv)


def test_the_output_may_be_changed_in_place(path):
    conv = CudnnConv2d(8, 8, 3).to(path.device, memory_format=LAST)
    output = conv(torch.randn(2, 8, 5, 5, device=path.device)).relu_()
    output.sum().backward()
    assert conv.bias.grad.tolist() == (output > 0).sum((0, 2, 3)).tolist()
    path.ran(conv)


@pytest.mark.parametrize(
    ("kernel", "stride", "padding", "size"),
    [
        (3, 2, 0, (12, 12)),  # the last row and column are in no window
        (3, 2, 0, (11, 13)),  # the last blocks reach past the image
        (7, 2, 3, (12, 15)),
        ((5, 2), (3, 3), (1, 0), (13, 9)),
        ((6, 3), (4, 1), 2, (14, 7)),
    ],
)
def test_bytes_fold_whatever_the_kernel_and_the_stride(path, kernel, stride, padding, size):
    conv = CudnnConv2d(9, 8, kernel, stride, padding, input_scale=1 / 255, device=path.device)
    frames = torch.randint(256, (2, 9, *size), dtype=torch.uint8, device=path.device)
    assert_matches_float64(conv, frames)
    path.ran(conv)
    assert "space-to-depth" in conv.explain() or path.name == "torch"


def test_a_nan_beside_a_window_stays_out_of_it(path):
    conv = CudnnConv2d(9, 8, 3, 2, device=path.device)
    input = torch.randn(1, 9, 8, 8, device=path.device)
    input[0, 0, 3, 3] = torch.nan
    assert conv(input)[0, 0].isnan().nonzero().tolist() == [[1, 1]]
    path.ran(conv)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_nan_passes_the_relu_and_spreads_no_further(path, dtype):
    conv = CudnnConv2d(4, 32, 4, 2, activation="relu", device=path.device, dtype=dtype)
    input = torch.randn(2, 4, 10, 10, device=path.device, dtype=dtype)
    input[1, 2, 0, 2] = torch.nan
    expected = torch.zeros(2, 32, 4, 4, dtype=torch.bool)
    expected[1, :, 0, :2] = True
    assert torch.equal(conv(input).isnan().cpu(), expected)
    path.ran(conv)


@pytest.mark.parametrize("layout", [LAST, torch.contiguous_format], ids=str)
def test_a_second_derivative_is_right(path, layout):
    conv = CudnnConv2d(4, 8, 4, 2, 1, activation="relu", input_scale=0.5, device=path.device)
    reference = nn.Conv2d(4, 8, 4, 2, 1, dtype=torch.float64)
    reference.load_state_dict(conv.state_dict())
    data = torch.randn(2, 4, 8, 8).contiguous(memory_format=layout)

    def penalty_gradients(function, module, input):
        input.requires_grad_()
        (slope,) = torch.autograd.grad(function(input).square().sum(), input, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), [input, *module.parameters()])

    expected = penalty_gradients(lambda x: reference(x * 0.5).relu(), reference, data.double())
    found = penalty_gradients(conv, conv, data.to(path.device))
    for have, want in zip(found, expected, strict=True):
        assert_near(have, want, torch.float32)
    path.ran(conv)


def test_activation_checkpointing_works(path):
    conv = CudnnConv2d(4, 8, 4, 2, activation="relu", input_scale=0.5, device=path.device)
    input = torch.randn(2, 4, 8, 8, device=path.device, requires_grad=True)
    assert_matches_float64(conv, input, run=lambda x: checkpoint(conv, x, use_reentrant=False))
    path.ran(conv)


def test_function_transforms_work(path):
    conv = CudnnConv2d(4, 8, 3, device=path.device)
    inputs = torch.randn(3, 2, 4, 5, 5, device=path.device)
    torch.testing.assert_close(torch.vmap(conv)(inputs)[1], conv(inputs[1]))


@pytest.mark.parametrize("tracer", ["export", "make_fx"])
def test_tracers_see_the_convolution_of_torch(stand_in, tracer):
    conv, input = CudnnConv2d(4, 8, 3, activation="relu"), torch.randn(2, 4, 5, 5)
    if tracer == "export":
        traced = torch.export.export(conv, (input,)).module()
    else:
        traced = make_fx(conv)(input)
    output = traced(-input)
    assert stand_in.launched == []
    torch.testing.assert_close(output, conv(-input))


@pytest.mark.parametrize("dynamic", [False, True])
def test_it_compiles_into_one_graph(path, dynamic):
    torch.compiler.reset()
    conv = CudnnConv2d(4, 8, 4, 2, 1, activation="relu", input_scale=0.5, device=path.device)
    backend = "inductor" if path.name == "cudnn" else "aot_eager"
    compiled = torch.compile(conv, fullgraph=True, dynamic=dynamic, backend=backend)
    for batch, layout in ((2, LAST), (3, torch.contiguous_format)):
        input = torch.randn(batch, 4, 9, 8).to(path.device, memory_format=layout)
        assert_matches_float64(conv, input.requires_grad_(), run=compiled)
        path.ran(conv)


@pytest.mark.parametrize(
    ("make_input", "cause"),
    [
        (lambda d: torch.ones(2, 3, 8, 8, device=d), "3 channels, not 4"),
        (lambda d: torch.ones(8, 8, device=d), r"\[batch, channels, height, width\]"),
        (lambda d: torch.ones(2, 4, 8, 8, device=d).half(), "torch.float16, but must be"),
        (lambda d: torch.ones(2, 4, 8, 8, device=d).long(), "torch.int64, but must be"),
        (lambda d: torch.ones(2, 4, 8, 8, device="meta"), "on meta, but the weight is on"),
        (lambda d: torch.ones(2, 4, 8, 2, device=d), "spans 5x5, but .* only 10x4"),
    ],
)
def test_bad_input_raises_with_the_shapes_and_the_layer_works_on(path, make_input, cause):
    conv = CudnnConv2d(4, 8, 3, padding=1, dilation=2, groups=2, device=path.device)
    with pytest.raises(ValueError, match=rf"weight of shape \(8, 2, 3, 3\).*{cause}"):
        conv(make_input(path.device))
    assert_matches_float64(conv, torch.randn(2, 4, 8, 8, device=path.device))


def test_replaced_parameters_are_checked(path):
    conv = CudnnConv2d(4, 8, 3, groups=2, device=path.device)
    input = torch.ones(1, 4, 5, 5, device=path.device)
    conv.bias = nn.Parameter(torch.ones(7, device=path.device))
    with pytest.raises(ValueError, match=r"bias, torch.float32 of shape \(7,\)"):
        conv(input)
    conv.weight = nn.Parameter(torch.ones(7, 2, 3, 3, device=path.device))
    with pytest.raises(ValueError, match="2 equal groups"):
        conv(input)


@pytest.mark.parametrize(
    "option", [{"activation": "gelu"}, {"workspace_limit": -1}, {"input_scale": float("nan")}]
)
def test_a_bad_option_is_refused(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        CudnnConv2d(1, 1, 1, **option)


def test_parameters_and_initialisation_are_those_of_torch():
    theirs = nn.Conv2d(4, 8, 3)
    torch.manual_seed(0)
    torch.testing.assert_close(
        CudnnConv2d(4, 8, 3).state_dict(), theirs.state_dict(), rtol=0, atol=0
    )


def test_a_layer_that_has_run_can_be_copied(path):
    conv = CudnnConv2d(4, 8, 3, activation="relu", input_scale=2, device=path.device)
    input = torch.randn(1, 4, 5, 5, device=path.device)
    output = conv(input)
    for twin in (copy.deepcopy(conv), pickle.loads(pickle.dumps(conv))):
        torch.testing.assert_close(twin(input), output)
        assert "activation='relu', input_scale=2.0" in repr(twin)
