"""Notices when torch, Triton or Numba moves a private name, and tries the fallbacks."""

import importlib.util
import pkgutil
import re
from pathlib import Path
from unittest import mock

import pytest
import torch

from rlbuffers.ops import torch_internals
from tests.ops.conftest import run_python


def without_private_names(module):
    """A fresh copy of the module, for which every name that it looks up has moved."""
    spec = importlib.util.spec_from_file_location("copy", module.__file__)
    copy = importlib.util.module_from_spec(spec)
    with mock.patch.object(pkgutil, "resolve_name", side_effect=AttributeError):
        spec.loader.exec_module(copy)
    return copy


def test_torch_has_every_private_name_that_is_used():
    missing = torch_internals.moved
    if not torch.backends.cuda.is_built():  # such a build still lists its CUDA functions
        listing = (Path(torch.__file__).parent / "_dynamo" / "trace_rules.py").read_text()
        declared = [f"torch:{name}" for name in re.findall(r'"torch\.(_C\._cuda_\w+)"', listing)]
        missing = [name for name in missing if name not in declared]
    assert missing == []


def test_torchs_public_fallbacks_give_the_same_answers():
    public = without_private_names(torch_internals)
    for name in ("cudnn_enabled", "cudnn_deterministic", "cudnn_benchmark"):
        assert getattr(public, name)() == getattr(torch_internals, name)()
    assert public.fp32_precision("cuda", "conv") == torch_internals.fp32_precision("cuda", "conv")
    assert (public.is_traced(), torch_internals.is_traced()) == (True, False)
    assert (public.CAN_RECORD_OPERATORS, torch_internals.CAN_RECORD_OPERATORS) == (False, True)

    for internals in (public, torch_internals):
        base = torch.arange(6.0)
        first, second = (internals.independent_view(base, (2,), (1,), at) for at in (0, 4))
        internals.foreach_copy([first], [torch.tensor([10.0, 20.0])])
        internals.foreach_lerp([first], [second], 0.5)
        assert (base.tolist(), second._version) == ([7, 12.5, 2, 3, 4, 5], 0)


@pytest.mark.gpu
def test_torchs_public_cuda_fallbacks_give_the_same_answers():
    public = without_private_names(torch_internals)
    with torch.cuda.stream(torch.cuda.Stream()):
        gpu = torch_internals.current_device()
        assert public.current_device() == gpu
        assert public.current_raw_stream(gpu) == torch_internals.current_raw_stream(gpu)


def test_a_name_without_a_fallback_raises_with_that_name():
    with pytest.raises(RuntimeError, match=r"needs torch\.nn:Conv2d\._conv_forward, which torch"):
        without_private_names(torch_internals).conv2d_forward()


def test_numba_has_every_undocumented_option_that_is_used():
    from rlbuffers.replay import jit

    assert jit.moved == []
    assert without_private_names(jit)._NO_ENTRY_POINTS == {}


# Triton itself compiles and launches here, on a driver that only notes what it is given.
LAUNCHES = """
import warnings
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from rlbuffers.ops import launch
from rlbuffers.replay.store.journal_gpu import Rewrite

launches = []
triton.runtime.driver.set_active(SimpleNamespace(
    get_current_device=lambda: 0,
    get_current_stream=lambda device: "stream",
    get_current_target=lambda: GPUTarget("cuda", 90, 32),
    launcher_cls=lambda *_: lambda *arguments: launches.append(arguments),
    utils=SimpleNamespace(
        get_device_properties=lambda device: {"max_shared_mem": 1 << 20},
        load_binary=lambda *_: ("module", "function", 0, 0, 1024),
        unload_module=lambda module: None,
    ),
))
launch.current_device, launch.current_raw_stream = lambda: 0, lambda gpu: "stream"

rewrite = Rewrite(8, torch.device("cuda", 0))
arena, words = torch.zeros(4, 8, dtype=torch.uint8), torch.zeros(4, dtype=torch.int64)
def call():
    rewrite(arena, words, words, arena, 0)
    return [id(x) if isinstance(x, torch.Tensor) else x for x in launches[-1]]

public, direct = call(), call()
assert direct[6:9] == [None] * 3 and None not in public[7:9], "the hooks have moved"
assert direct[:6] + direct[9:] == public[:6] + public[9:], (direct, public)

rewrite._launch._compiled = SimpleNamespace()  # as if Triton had renamed its members
with warnings.catch_warnings(record=True) as caught:
    assert call()[7:] == call()[7:] == public[7:]
print(len(launches), *(warning.message for warning in caught))
"""


def test_a_direct_launch_passes_what_triton_passes_and_can_fall_back():
    pytest.importorskip("triton")
    output = run_python(LAUNCHES, TRITON_INTERPRET="0")
    assert output.startswith("4 rlbuffers cannot launch the kernels of Triton")
    assert output.count("cannot launch") == 1
