"""Builds every kernel of the buffer for an H100, without a GPU, and prints their names.

It runs in a process of its own, since the interpreter changes Triton for the whole process.
"""

from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

from rlbuffers.ops.launch import Launcher
from tests.replay.support.exercise import exercise


def compile_only(self, programs, *arguments, reads=()):
    compiled = self._kernel.warmup(
        *arguments, *self._constants, grid=(1,), num_warps=self._num_warps
    )
    # A launcher keeps the first form that it gets, so no later call may need another.
    assert self._compiled in (None, compiled)
    self._compiled = compiled
    assert compiled.asm["cubin"]
    print(compiled.name)


def main():
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
        )
    )
    Launcher.__call__ = compile_only
    exercise("interpreted")


if __name__ == "__main__":
    main()
