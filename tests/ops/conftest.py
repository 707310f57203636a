import contextlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

from rlbuffers.ops import check
from rlbuffers.ops.conv import autograd, choice, layer, plans, tuning
from rlbuffers.ops.indexing import screening
from tests.ops.stand_in import Frontend


def forget_plans():
    """Leaves only what a new process would find."""
    choice._choices.clear()
    choice.shortcuts.clear()
    choice._budgets.clear()
    tuning._best_plan.cache_clear()
    autograd.compiled_runs.clear()


def run_python(source, **environment):
    """Runs a script in a process of its own, and returns what it printed."""
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source)],
        env={**os.environ, **environment},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def needs_interpreter():
    pytest.importorskip("triton")
    if os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("runs kernels on the CPU, which takes Triton's interpreter")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.setenv("RLBUFFERS_CACHE_DIR", str(tmp_path / "cache"))
    forget_plans()
    torch.manual_seed(0)
    yield
    forget_plans()
    with contextlib.suppress(IndexError):
        check()


@pytest.fixture
def stand_in(monkeypatch):
    """Sends CPU tensors down the GPU's path, with a stand-in for cuDNN."""
    needs_interpreter()
    frontend = Frontend()
    monkeypatch.setattr(layer, "_obstacle", lambda device, dtype: None)
    monkeypatch.setattr(choice, "_broken_install", lambda: None)
    monkeypatch.setattr(choice, "triton_obstacle", lambda: None)
    monkeypatch.setattr(choice, "is_capturing", lambda device: frontend.capturing)
    monkeypatch.setattr(layer, "is_current_stream_capturing", lambda: frontend.capturing)
    monkeypatch.setattr(plans, "frontend", lambda: frontend)
    monkeypatch.setattr(plans, "_handle", lambda device: 1)
    monkeypatch.setattr(plans, "_stream", lambda device: (0, frontend.capturing))
    monkeypatch.setattr(tuning, "_platform", lambda device: "stand-in")
    monkeypatch.setattr(tuning, "_time", frontend.time)
    monkeypatch.setattr(tuning, "host_time", lambda job: frontend.host_microseconds)
    return frontend


@pytest.fixture
def cudnn(monkeypatch, without_tf32):
    """The real thing, which wins its race with torch however slow it is."""
    if choice.MISSING:
        pytest.skip(choice.MISSING)
    monkeypatch.setattr(choice, "_MARGIN", 1e9)


class ConvPath:
    def __init__(self, name):
        self.device = torch.device("cuda" if name == "cudnn" else "cpu")
        self.name = name

    def ran(self, conv):
        expected = "torch:" if self.name == "torch" else "cudnn:"
        assert conv.explain().startswith(expected), conv.explain()


@pytest.fixture(params=["torch", "stand_in", pytest.param("cudnn", marks=pytest.mark.gpu)])
def path(request):
    """Each way that a convolution runs. `path.ran(conv)` asserts that it did run that way."""
    if request.param != "torch":
        request.getfixturevalue(request.param)
    return ConvPath(request.param)


@pytest.fixture(params=["cpu", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def index_device(request, monkeypatch):
    """Each way that indexing runs. "interpreter" takes the GPU's path on CPU tensors."""
    if request.param == "interpreter":
        needs_interpreter()
        monkeypatch.setattr(screening, "uses_kernel", lambda index: True)
    return torch.device("cuda" if request.param == "cuda" else "cpu")
