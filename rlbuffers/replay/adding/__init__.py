"""From the arguments of `add` to rows in the rings.

`Writer` has `Staging` check and convert the arguments. `write_cpu` then applies the episode rule,
and notes what it changes in a `Journal`, which `write_gpu` repeats on a GPU.
"""
