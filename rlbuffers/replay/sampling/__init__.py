"""The kernels that make a batch. Each job has a `_cpu` form in Numba and a `_gpu` form in Triton.

    pick        chooses transitions: uniformly, by priority or by episode
    plan        turns a choice into rows to read, and works out rewards and flags
    sequences   the GPU's plan for sequences
    gather      copies those rows into the batch's block
    priorities  changes the priority tree

`batch_cpu` runs the CPU's plan and gather on a `team` of threads.

Importing a kernel loads its compiler, so nothing does until a buffer is built.
"""
