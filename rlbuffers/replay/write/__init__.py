"""From a `Step`, as `add` gets it, to rows in the rings.

`HostWriter.add` has `Staging` check and convert the arguments. A kernel of `kernels_cpu` then calls
`judge`, which gives each step an `outcome`, and `apply`, which carries that out in the index.
`device/` does the same on a GPU, and `datasets/` feeds the host's kernel many steps at a time.
"""
