"""Builds every kernel of the buffer for an H100, without a GPU, and prints their names.

It runs in a process of its own, since the interpreter changes Triton for the whole process.
"""

from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from rlbuffers import Field, Hindsight, Prioritized
from rlbuffers.ops.launch import Launcher
from tests.replay.conftest import build
from tests.replay.world import GOALS, LAYOUTS, World


def compile_only(self, programs, *arguments):
    compiled = self._kernel.warmup(*arguments, *self._constants, grid=(1,), num_warps=self._num_warps)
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
    for sampler in (None, Prioritized()):
        world = World("interpreted", LAYOUTS["nested"], 0, ring=30, sampler=sampler).run(20)
        buffer = world.buffer
        keys = buffer.keys()
        buffer.sample(16)
        buffer.get(keys[1:4])
        buffer.update(keys[0], state=world.fresh("state"))
        buffer.sample_sequences(1, 4)
        buffer.sample_sequences(16, 2, across_episodes=True, full=True, final_step=True)
    buffer.update_priorities(keys[1:2], torch.ones(1))
    buffer.update_priorities(keys.repeat(100), torch.ones(100 * len(keys), dtype=torch.float64))
    for strategy in ("final", "episode"):
        build("interpreted", 64, GOALS, relabel=Hindsight(torch.sub, strategy=strategy))
    build("interpreted", 64, {"obs": Field((4, 84, 84), "uint8", stack=4), "action": Field((), "int64")})


if __name__ == "__main__":
    main()
