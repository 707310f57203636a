"""The interpreter accepts code that the compiler refuses, so compile each kernel for a GPU too."""

import pytest

from tests.ops.conftest import run_python

SCRIPT = """
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from rlbuffers.ops import faults
from rlbuffers.ops.conv import kernels as conv
from rlbuffers.ops.conv.geometry import Fold
from rlbuffers.ops.indexing import kernels as indexing

triton.runtime.driver.set_active(SimpleNamespace(
    get_current_device=lambda: 0,
    get_current_stream=lambda device: 0,
    get_current_target=lambda: GPUTarget("cuda", 90, 32),
))

def compile_only(kernel, grid):
    def launch(*arguments, **named):
        assert kernel.warmup(*arguments, grid=grid, **named).asm["cubin"]
        print(kernel.__name__)
    return launch

triton.JITFunction.__getitem__ = compile_only

half, bias = torch.empty(2, 64, 6, 6, dtype=torch.bfloat16), torch.empty(64)
fold = Fold((2, 4, 20, 20), (2, 64, 6, 6), (4, 4), (2, 2))
conv.move(torch.empty(fold.plain, dtype=torch.uint8), half, fold, 0.5)
conv.move(torch.empty(fold.plain), half, fold, 1.0, unfold=True, parts=bias, total=bias)
conv.gate(half, half, sums=True)
conv.gate(half[:1, :1, :1, :1], None, sums=True)

site, index = faults.register(ValueError), torch.zeros(4, dtype=torch.int64)
indexing.screen(index.int(), 1, site)
indexing.read(torch.empty(4, 3), 1, index[:, None], site, False, -1)
indexing.read(half.view(-1, 32), 0, index, None, True, 2)

from rlbuffers.ops.residual import operators

for channels, images in ((16, 1), (32, 2999), (64, 1)):
    image = torch.empty(images, 9, 9, channels, dtype=torch.bfloat16)
    weight = image.new_empty(channels, 3, 3, channels)
    operators.convolve_3x3(image, weight, bias, None, image, True, False)
    operators.convolve_3x3(image, weight, None, image, None, False, True)
    operators.gradients_of_3x3(image, image)
operators.max_unpool(*operators.max_pool(image), 9, 9)
frames = torch.empty(2, 9, 9, 3, dtype=torch.uint8)
pooled = operators.convolve_and_pool(frames, weight[:16, :, :, :3], bias, 0.5)
operators.gradients_of_pooled(frames, *pooled)
"""


def test_every_kernel_compiles_for_sm_90():
    pytest.importorskip("triton")
    assert set(run_python(SCRIPT, TRITON_INTERPRET="0").split()) == {
        *("_fold_kernel", "_gate_kernel", "_index_kernel"),
        *("convolve_by_tap", "convolve_by_row", "parameter_gradients"),
        *("pool", "unpool", "convolve_and_pool", "gradients_of_pooled"),
    }
