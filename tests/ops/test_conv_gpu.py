"""What only a real GPU can show: streams, graphs, workspaces and very large tensors."""

import re

import pytest
import torch
from torch import nn

from rlbuffers.ops import CudnnConv2d
from rlbuffers.ops.conv import tuning
from tests.ops.conftest import forget_plans, run_python
from tests.ops.test_conv import assert_matches_float64, assert_near

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cudnn")]

BF16 = {"device": "cuda", "dtype": torch.bfloat16, "memory_format": torch.channels_last}


def nature_cnn():
    return nn.Sequential(
        CudnnConv2d(4, 32, 8, 4, activation="relu", input_scale=1 / 255),
        CudnnConv2d(32, 64, 4, 2, activation="relu"),
        CudnnConv2d(64, 64, 3, activation="relu"),
    ).cuda()


def frames(batch):
    return torch.randint(256, (batch, 4, 84, 84), dtype=torch.uint8, device="cuda")


def step(net, input):
    with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
        output = net(input).flatten(1)
    return output.detach(), *torch.autograd.grad(output.float().square().sum(), net.parameters())


def replayed(net, input):
    """The results of a captured step, after one eager step."""
    step(net, input)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(net, input)
    graph.replay()
    return [result.clone() for result in results]


def assert_same(found, expected):
    for have, want in zip(found, expected, strict=True):
        assert_near(have, want.double().cpu(), torch.bfloat16)


@pytest.mark.parametrize("batch", [10, 256])
def test_each_layer_of_the_nature_cnn_matches_float64(batch):
    input = frames(batch)
    for conv in nature_cnn():
        run = torch.autocast("cuda", torch.bfloat16)(conv.forward)
        input = assert_matches_float64(conv, input, run=run).detach().requires_grad_()
        assert conv.explain().startswith("cudnn:"), conv.explain()


@pytest.mark.parametrize("warm", [True, False])
def test_a_replay_sees_new_frames_and_weights(warm):
    net, input = nature_cnn(), frames(32)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    state = torch.cuda.get_rng_state()
    with torch.cuda.stream(stream):
        step(net, input if warm else input[:2])
    assert torch.equal(torch.cuda.get_rng_state(), state)
    with torch.cuda.graph(graph, stream=stream):
        captured = step(net, input)
    for conv in net:
        assert conv.explain().startswith("cudnn:" if warm else "torch: this shape was first met")
    forget_plans()
    input.copy_(frames(32))
    net[0].weight.data.mul_(-2)
    graph.replay()
    assert_same(captured, step(net, input))


def test_a_new_process_captures_a_new_shape_even_with_cudnn_benchmark():
    step(nature_cnn(), frames(2))  # so that the process finds its plans on disk, and tries none
    printed = run_python(
        """
        import torch
        from rlbuffers.ops.conv import choice
        from tests.ops.test_conv_gpu import assert_same, frames, nature_cnn, step

        choice._MARGIN = 1e9
        net, input, graph = nature_cnn(), frames(5), torch.cuda.CUDAGraph()
        step(net, input[:2])
        torch.backends.cudnn.benchmark = True
        with torch.cuda.graph(graph):
            captured = step(net, input)
        print(net[0].explain())
        graph.replay()
        assert_same(captured, step(net, input))
        """
    )
    assert "first met during graph capture" in printed


def test_a_new_process_builds_stored_plans_within_its_capture(monkeypatch):
    monkeypatch.setattr(tuning, "host_time", lambda job: 1e15)
    step(nature_cnn(), frames(32))
    printed = run_python(
        """
        import sys
        from rlbuffers.ops.conv import choice
        from tests.ops.test_conv_gpu import *

        choice._MARGIN = 1e9
        torch.backends.cudnn.allow_tf32 = False
        net, input = nature_cnn(), frames(32)
        expected = step(net, input)
        print(*(conv.explain()[:6] for conv in net), "rlbuffers.ops.conv.kernels" in sys.modules)
        assert_same(replayed(net, input), expected)
        print(*(conv.explain()[:6] for conv in net))
        """
    )
    assert printed.splitlines() == ["torch: torch: torch: False", "cudnn: cudnn: cudnn:"]


def test_it_runs_on_the_current_stream_without_waiting():
    net, input, later = nature_cnn(), frames(8), frames(8)
    expected = step(net, later)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        input.copy_(later)
        torch.cuda.set_sync_debug_mode("error")
        try:
            found = step(net, input)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert_same(found, expected)
    assert all(conv.explain().startswith("cudnn:") for conv in net)


def test_it_runs_in_the_graphs_of_the_compiler():
    net = nature_cnn()
    compiled = torch.compile(net, fullgraph=True, mode="reduce-overhead")
    for _ in range(3):
        input = frames(8)
        found = [tensor.clone() for tensor in step(compiled, input)]
        assert all(conv.explain().startswith("cudnn:") for conv in net)
        assert_same(found, step(net, input))


def test_a_large_workspace_is_given_and_a_limit_picks_another_plan(monkeypatch):
    # Rank plans by their appetite, so that the test does not depend on which is fastest here.
    def by_workspace(jobs):
        return [-getattr(getattr(job.func, "__self__", None), "workspace", -1) for job in jobs]

    monkeypatch.setattr(tuning, "race", by_workspace)
    input = torch.randn(512, 32, 20, 20).to(**BF16).requires_grad_()
    results, largest, limit = [], [], None
    for _ in range(2):
        torch.manual_seed(1)
        conv = CudnnConv2d(32, 64, 4, 2, workspace_limit=limit).to(**BF16)
        output = conv(input)
        results.append(
            [output.detach(), *torch.autograd.grad(output, [input, conv.weight], output)]
        )
        sizes = re.findall(r"workspace ([\d,]+) bytes", conv.explain())
        assert len(sizes) == 3, conv.explain()
        largest.append(max(int(size.replace(",", "")) for size in sizes))
        # Plans differ by card. An H100 has one of over 10 MB; on another, rule out its largest.
        limit = min(10_000_000, largest[0] - 1)
    assert largest[0] > limit >= largest[1]
    assert_same(*results)


def test_deterministic_runs_agree_bit_for_bit(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    net, input = nature_cnn(), frames(64)
    first = replayed(net, input)
    forget_plans()
    monkeypatch.setenv("RLBUFFERS_CACHE_DIR", str(tmp_path / "another"))
    torch.testing.assert_close(replayed(net, input), first, rtol=0, atol=0)
    assert all(conv.explain().startswith("cudnn: deterministic") for conv in net)


def test_tf32_follows_the_switch(monkeypatch):
    conv = CudnnConv2d(64, 64, 3, bias=False).to("cuda", memory_format=torch.channels_last)
    nn.init.ones_(conv.weight)
    input = torch.full((64, 64, 16, 16), 1 + 2**-12, device="cuda")  # 1 in TF32
    assert conv(input).unique().tolist() == [576 * (1 + 2**-12)]
    assert conv.explain().startswith("cudnn:")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    if torch.cuda.get_device_capability() >= (8, 0):
        assert conv(input).unique().tolist() == [576]
        assert conv.explain().startswith("cudnn:")


def test_plans_come_back_from_disk(monkeypatch):
    net, input = nature_cnn(), frames(8)
    first, explained = step(net, input), [conv.explain() for conv in net]
    forget_plans()
    monkeypatch.delattr(tuning, "race")
    assert_same(step(net, input), first)
    assert [conv.explain() for conv in net] == explained


@torch.no_grad()
def test_an_output_of_more_than_2_to_the_31_elements_is_right_to_the_end():
    if torch.cuda.mem_get_info()[0] < 16 * 2**30:
        pytest.skip("needs 16 GiB of free GPU memory")
    conv = CudnnConv2d(8, 128, 1, activation="relu").to(**BF16)
    input = torch.randn(65, 512, 512, 8, device="cuda", dtype=torch.bfloat16).permute(0, 3, 1, 2)
    output = conv(input)
    assert output.numel() > 2**31
    assert "too large for 32-bit indices" in conv.explain()
    for image in (0, 63, 64):
        pixels = input[image].flatten(1).double()
        expected = (conv.weight.flatten(1).double() @ pixels + conv.bias[:, None]).relu()
        assert (output[image].flatten(1) - expected).abs().max() < 0.03
    del output
    torch.cuda.empty_cache()
