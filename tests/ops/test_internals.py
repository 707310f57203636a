"""Notices when Triton changes the private call that `Launcher` makes."""

import pytest

from tests.ops.conftest import run_python

# Triton itself compiles and launches here, on a driver that only notes what it is given.
LAUNCHES = """
from types import SimpleNamespace

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from rlbuffers.ops import launch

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

@launch.kernel()
def fill(out_ptr: tl.tensor, value: tl.int64, SIZE: tl.constexpr):
    tl.store(out_ptr + tl.arange(0, SIZE), value)

launcher = launch.Launcher(fill, torch.device("cuda", 0), SIZE=4)
out = torch.zeros(4, dtype=torch.int64)
def call():
    launcher(3, out, 7)
    return [id(x) if isinstance(x, torch.Tensor) else x for x in launches[-1]]

public, direct = call(), call()
assert direct[6:9] == [None] * 3 and None not in public[7:9], "the hooks have moved"
assert direct[:6] + direct[9:] == public[:6] + public[9:], (direct, public)
print(len(launches))
"""


def test_a_direct_launch_passes_what_triton_passes(tmp_path):
    pytest.importorskip("triton")
    (script := tmp_path / "launches.py").write_text(LAUNCHES)  # Triton reads a kernel's source
    code = f"import runpy; runpy.run_path({str(script)!r})"
    assert run_python(code, TRITON_INTERPRET="0") == "2\n"
