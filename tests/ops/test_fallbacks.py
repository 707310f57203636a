"""Machines that lack something: a C compiler for Triton, or bfloat16."""

import sys
import warnings
from types import SimpleNamespace

import pytest
import torch

from rlbuffers.ops import BadIndexError, CudnnConv2d, check, eager, safe_gather
from rlbuffers.ops.conv import choice
from rlbuffers.ops.indexing import screening
from tests.ops.conftest import run_python
from tests.ops.test_conv import assert_matches_float64


@pytest.fixture
def no_compiler(monkeypatch, tmp_path):
    pytest.importorskip("triton")
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    eager.triton_obstacle.cache_clear()
    yield
    eager.triton_obstacle.cache_clear()


def test_without_a_compiler_torch_runs_after_one_warning(stand_in, no_compiler, monkeypatch):
    monkeypatch.setattr(choice, "triton_obstacle", eager.triton_obstacle)
    conv = CudnnConv2d(2, 2, 1)
    with pytest.warns(RuntimeWarning, match="needs a C compiler") as caught:
        assert not screening.uses_kernel(SimpleNamespace(is_cuda=True))
        for batch in (1, 2):
            assert_matches_float64(conv, torch.randn(batch, 2, 2, 2))
    assert len(caught) == 1
    assert conv.explain().startswith("torch: Triton cannot run here")


def test_a_compiler_that_fails_counts_as_none(no_compiler, monkeypatch):
    import triton

    def fail():
        raise OSError("Python.h is missing")

    monkeypatch.setenv("CC", sys.executable)
    driver = SimpleNamespace(active=SimpleNamespace(get_current_target=fail))
    monkeypatch.setattr(triton.runtime, "driver", driver)
    with pytest.warns(RuntimeWarning, match="Python.h is missing"):
        assert eager.triton_obstacle() is not None


def test_a_capture_without_the_kernel_notes_the_first_bad_index(monkeypatch):
    monkeypatch.setattr(screening, "is_capturing", lambda device: True)
    monkeypatch.setattr(
        screening.faults.of_layers, "poll", lambda device: None
    )  # a replay runs no Python
    values = torch.tensor([1.0, 2])
    assert safe_gather(values, 0, torch.tensor([1, 0])).tolist() == [2, 1]
    check()
    assert safe_gather(values, 0, torch.tensor([1, -7, 9]), name="first").tolist() == [2, 0, 0]
    safe_gather(values, 0, torch.tensor([1]))
    safe_gather(values, 0, torch.tensor([5]))
    with pytest.raises(BadIndexError, match=r"first got index -7 at position \[1\].* 0 to 1"):
        check()
    check()


@pytest.mark.gpu
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_gpu_without_a_compiler_trains_in_a_graph_and_reports(tmp_path, deterministic):
    printed = run_python(
        f"""
        import warnings, torch
        from rlbuffers.ops import BadIndexError, CudnnConv2d, SafeEmbedding, check, safe_gather

        torch.use_deterministic_algorithms({deterministic})
        table = SafeEmbedding(3, 1, _weight=torch.ones(3, 1), name="state").cuda()
        conv = CudnnConv2d(1, 1, 1, bias=False, activation="relu").cuda()
        torch.nn.init.constant_(conv.weight, 2)
        ids, graph = torch.tensor([0, 0, 0], device="cuda"), torch.cuda.CUDAGraph()

        def step():
            values = conv(table(ids).view(3, 1, 1, 1)).flatten()
            total = values.sum() + safe_gather(values, 0, ids, on_bad_index="zero").sum()
            return total.detach(), torch.autograd.grad(total, table.weight)[0]

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            step()
            with torch.cuda.graph(graph):
                total, grad = step()
        print(sum("needs a C compiler" in str(warning.message) for warning in caught))
        for value in (1, 7, 2):
            ids[1:] = value
            graph.replay()
            try:
                check()
            except BadIndexError as error:
                print(error.name, error.index, error.position, end=" ")
            print(total.item(), grad.flatten().tolist())
        """,
        CC=str(tmp_path / "no-compiler"),
        TRITON_CACHE_DIR=str(tmp_path / "triton"),
    )
    assert printed.splitlines() == [
        "1",
        "12.0 [4.0, 8.0, 0.0]",
        "state 7 (1,) 4.0 [4.0, 0.0, 0.0]",
        "12.0 [4.0, 0.0, 8.0]",
    ]


@pytest.mark.parametrize(("capability", "notes"), [((7, 5), 1), ((8, 0), 0)])
def test_a_gpu_without_bfloat16_computes_in_float32_with_one_note(monkeypatch, capability, notes):
    spaces = pytest.importorskip("gymnasium.spaces")
    from rlbuffers.agents import encoder

    class OnGpu(torch.Tensor):
        device = torch.device("cuda", 0)

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(encoder, "_bfloat16", lambda: torch.autocast("cpu", torch.bfloat16))
    encoder._note_float32.cache_clear()
    network = encoder.Encoder(spaces.Box(-2, 2, (1,)), hidden=[1], precision="bfloat16")
    network.load_state_dict({"hidden.0.weight": torch.ones(1, 1), "hidden.0.bias": torch.zeros(1)})
    value = torch.tensor([[1 + 2**-12]]).as_subclass(OnGpu)  # 1 in bfloat16
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert network(value).item() == network(value).item() == 1 + notes * 2**-12
    assert ["sm_75" in str(warning.message) for warning in caught] == [True] * notes
