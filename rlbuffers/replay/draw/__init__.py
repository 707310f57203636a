"""The kernels that make a batch, in Numba under `cpu/` and in Triton under `gpu/`.

    pick        chooses transitions: uniformly, by priority or by episode
    plan        turns a choice into rows to read, and works out rewards and flags
    gather      copies those rows into the batch's block
    priorities  changes the priority tree

Two files of one name compute the same thing, by different algorithms, so change both.
"""
