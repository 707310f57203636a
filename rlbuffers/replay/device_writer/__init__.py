"""`writer="device"`: kernels check a step and write it, so that `add` never waits for the GPU.

`writer` checks shapes and launches, and `form` says what the first kernel is compiled for. That is
in `write_gpu`, which reads the arguments with `values_gpu`, and writes with `rows_gpu`. The second,
in `index_gpu`, then enters the steps in the index. Both apply the episode rule, by `rings_gpu`.
"""
