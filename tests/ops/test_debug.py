from types import SimpleNamespace

import pytest
import torch

from rlbuffers.ops import CudnnConv2d, debug, debug_enabled, safe_gather, set_debug
from rlbuffers.ops.debug import checked
from tests.ops.conftest import run_python


@pytest.fixture
def gpu(monkeypatch):
    """Debug mode, on a pretended GPU whose errors are sticky like a real one's."""
    state = SimpleNamespace(broken=False, capturing=False, waits=0)

    def synchronize(index):
        state.waits += 1
        if state.broken:
            raise RuntimeError("illegal memory access")

    cuda = SimpleNamespace(
        is_initialized=lambda: True,
        is_current_stream_capturing=lambda: state.capturing,
        device_count=lambda: 2,
        synchronize=synchronize,
    )
    monkeypatch.setattr(debug, "torch", SimpleNamespace(cuda=cuda, compiler=torch.compiler))
    monkeypatch.setattr(debug, "has_cuda_context", lambda index: index == 0)
    monkeypatch.setattr(debug, "_enabled", True)
    return state


@pytest.mark.parametrize("surfaces_inside", [False, True])
def test_the_innermost_op_is_blamed(gpu, surfaces_inside):
    @checked("inner")
    def inner():
        gpu.broken = True
        if surfaces_inside:
            raise RuntimeError("launch failed")

    with pytest.raises(RuntimeError, match=r"^inner caused a CUDA error: illegal memory access$"):
        checked("outer")(inner)()


def test_an_earlier_error_is_not_blamed_on_the_op(gpu):
    gpu.broken = True
    with pytest.raises(RuntimeError, match="pending before safe_gather began"):
        safe_gather(torch.ones(1), 0, torch.tensor([0]))
    with pytest.raises(RuntimeError, match="pending before CudnnConv2d began"):
        CudnnConv2d(1, 1, 1)(torch.ones(1, 1, 1))


@pytest.mark.parametrize("error", [ValueError("shape"), RuntimeError("dtype")])
def test_other_errors_pass_unchanged(gpu, error):
    def op():
        raise error

    with pytest.raises(type(error)) as caught:
        checked("op")(op)()
    assert caught.value is error


def test_it_waits_twice_and_never_in_capture_or_when_off(gpu):
    op = checked("op")(lambda value: value + 1)
    assert (op(1), gpu.waits) == (2, 2)
    gpu.capturing = True
    assert (op(2), gpu.waits) == (3, 2)
    gpu.capturing = False
    set_debug(False)
    assert (op(3), gpu.waits, debug_enabled()) == (4, 2, False)


def test_debug_mode_compiles(monkeypatch):
    monkeypatch.setattr(debug, "_enabled", True)
    gather = torch.compile(safe_gather, fullgraph=True, backend="eager")
    assert gather(torch.tensor([4, 5]), 0, torch.tensor([1])).tolist() == [5]


def test_importing_reads_the_variable_and_loads_nothing_heavy():
    printed = run_python(
        """
        import sys, torch, rlbuffers.ops
        heavy = {"triton", "cudnn", "numba", "torch._dynamo"} & set(sys.modules)
        print(rlbuffers.ops.debug_enabled(), heavy, torch.cuda.is_initialized())
        """,
        RLBUFFERS_DEBUG="1",
    )
    assert printed == "True set() False\n"


@pytest.mark.gpu
def test_a_real_device_assert_is_located():
    printed = run_python(
        """
        import os, torch
        from rlbuffers.ops import safe_gather
        from rlbuffers.ops.debug import checked

        values, index = torch.ones(2, device="cuda"), torch.tensor([9], device="cuda")
        for op in (checked("unchecked gather")(torch.gather), safe_gather):
            try:
                op(values, 0, index)
            except RuntimeError as error:
                print(str(error).partition(":")[0], flush=True)
        os._exit(0)
        """,
        RLBUFFERS_DEBUG="1",
    )
    assert "unchecked gather caused a CUDA error" in printed
    assert "A CUDA error was pending before safe_gather began" in printed
