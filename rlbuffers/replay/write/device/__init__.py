"""`writer="device"`: kernels check a step and write it, so that `add` never waits for the GPU.

`writer` checks shapes and launches, and `constants` says what the first kernel is compiled for.
That is `judge_gpu`, which reads the arguments with `values_gpu`, and writes with `rows_gpu`. The
second, `apply_gpu`, then enters the outcomes in the index.
"""
