"""`writer="device"`: kernels check a step and write it, so that `add` never waits for the GPU.

`writer` checks shapes and launches, and `form` says what the kernel is compiled for. That is in
`write_gpu`, which applies the episode rule. It reads the arguments with `values_gpu`, and writes
with `rows_gpu` and `index_gpu`.
"""
